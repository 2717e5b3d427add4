"""The held-out split, the token file and their cache."""

import json

import pytest
from tokenizers import Tokenizer

from evalcallbacks.errors import SetupError
from evalcallbacks.tinylm.corpus import Corpus
from evalcallbacks.utils.io import get_or_build_file

DOCUMENTS = [f"Story number {number} is about 고양이 {number * 7}." for number in range(400)]


def create_corpus(directory, documents, name="text.txt"):
    lines = "\n".join(map(json.dumps, documents)) if name.endswith("jsonl") else "<|endoftext|>".join(documents)
    (directory / name).write_text(lines, encoding="utf-8")
    return Corpus(directory / name, directory / "cache")


def decode_training_documents(corpus):
    tokenizer = corpus.load_tokenizer_json(300)
    text = Tokenizer.from_str(tokenizer).decode(corpus.load_tokens(tokenizer).tolist(), skip_special_tokens=False)
    return text.split("<|endoftext|>")[1:]


@pytest.mark.parametrize("name", ["text.txt", "text.jsonl"])
def test_the_token_file_contains_the_training_documents_in_order(tmp_path, name):
    corpus = create_corpus(tmp_path, DOCUMENTS, name)
    assert 10 <= len(corpus.held_out_sections) <= 30
    assert decode_training_documents(corpus) == [
        document for document in DOCUMENTS if document not in corpus.held_out_sections
    ]


def test_no_duplicate_of_a_held_out_document_is_trained_on(tmp_path):
    corpus = create_corpus(tmp_path, DOCUMENTS * 10)
    assert 10 <= len(corpus.held_out_sections) <= 30
    assert set(decode_training_documents(corpus)) == set(DOCUMENTS) - set(corpus.held_out_sections)


def test_a_single_long_document_is_split_into_sections(tmp_path):
    book = "\n".join(f"Line {number} of the book." for number in range(5_000))
    corpus = create_corpus(tmp_path, [book])
    lines = [
        line
        for text in decode_training_documents(corpus) + corpus.held_out_sections
        for line in text.strip().split("\n")
    ]
    assert sorted(lines) == sorted(book.split("\n"))
    assert 0.02 < sum(map(len, corpus.held_out_sections)) / len(book) < 0.1


def test_a_changed_text_invalidates_the_cache(tmp_path):
    decode_training_documents(create_corpus(tmp_path, DOCUMENTS))
    corpus = create_corpus(tmp_path, [document.replace("고양이", "dog") for document in DOCUMENTS])
    assert all("dog" in text for text in decode_training_documents(corpus))


@pytest.mark.parametrize("documents", [[], ["One."], ["Same."] * 50])
def test_a_text_with_an_empty_training_split_is_rejected(tmp_path, documents):
    with pytest.raises(SetupError, match=r"text\.txt: too short"):
        create_corpus(tmp_path, documents).load_tokenizer_json(300)


def test_a_failed_build_leaves_no_partial_file_in_the_cache(tmp_path):
    def write_and_fail(file):
        file.write_text("partial")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_or_build_file(tmp_path / "file", write_and_fail)
    assert get_or_build_file(tmp_path / "file", lambda file: file.write_text("complete")).read_text() == "complete"
