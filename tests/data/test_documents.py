import gzip
import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.data import documents
from evalcallbacks.data.documents import read_documents, read_passages
from evalcallbacks.errors import SetupError

STORIES = ["One cat.\nTwo cats.", "고양이", "The end."]
TEXT = "".join(f"{story}\n<|endoftext|>\n" for story in STORIES)
LINES = "".join(json.dumps({"id": 1, "text": story}) + "\n" for story in STORIES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("inline", "<|endoftext|>".join(STORIES).encode()),
        ("packed.txt.gz", gzip.compress(TEXT.encode())),
        ("plain.jsonl", LINES.encode()),
        ("LOOSE.JSONL", LINES.replace('"text"', '"Story"').replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("blanks.jsonl", f'{{"text": null}}\n{LINES}{{"text": ""}}'.encode()),
        ("strings.jsonl", "\n".join(map(json.dumps, STORIES)).encode()),
        ("shard.json.gz", gzip.compress(LINES.encode())),
        ("array.json", json.dumps([{"story": story, "summary": "x"} for story in STORIES]).encode()),
        ("export.csv", 'id,Text\r\n1,"One cat.\nTwo cats."\r\n2,고양이\r\n\r\n3,\r\n4,The end.'.encode("utf-8-sig")),
        ("german.csv", 'text;id\n"One cat.\nTwo cats.";1\n고양이;2\nThe end.;3\n'.encode()),
        ("titled.csv", 'Stories, 2024\n\nid|text\n1|"One cat.\nTwo cats."\nid|text\n2|고양이\n3|The end.'.encode()),
        ("typed.csv", 'id, text\n1, "One cat.\nTwo cats."\n2, 고양이\n3, The end.'.encode()),
        ("table.tsv.gz", gzip.compress('story\n"One cat.\nTwo cats."\n고양이\nThe end.\n'.encode())),
        ("indented.json", json.dumps(STORIES, indent=2).encode()),
    ],
)
def test_every_format_gives_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_documents(tmp_path / name)) == STORIES


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]},
        {"messages": [{"content": [{"type": "text", "text": "Why?"}, {"type": "image"}]}, {"content": "Because."}]},
        {"prompt": "Why?", "chosen": "Because.", "rejected": "No."},
        {"completion": "Because.", "prompt": "Why?"},
        {"instruction": "Why?", "input": "", "output": "Because."},
    ],
)
def test_fine_tuning_example_is_one_document(tmp_path, record):
    (tmp_path / "chat.jsonl").write_text(json.dumps(record))
    assert list(read_documents(tmp_path / "chat.jsonl")) == ["Why?\nBecause."]


def test_directory_with_only_json_arrays_is_read(tmp_path):
    (tmp_path / "data00.json").write_text(json.dumps([{"story": story} for story in STORIES]))
    assert list(read_documents(tmp_path)) == STORIES


@pytest.mark.parametrize(("name", "content"), [("data.json", '["The end."]'), ("train.csv", "text\nThe end.")])
def test_readme_is_skipped_if_the_directory_has_data_files(tmp_path, name, content):
    (tmp_path / "README.md").write_text("A data set.")
    assert list(read_documents(tmp_path)) == ["A data set."]
    (tmp_path / "train.parquet").write_bytes(b"PAR1")
    with pytest.raises(SetupError, match=r"train\.parquet: unsupported format"):
        list(read_documents(tmp_path))
    (tmp_path / name).write_text(content)
    assert list(read_documents(tmp_path)) == ["The end."]


def test_directory_yields_its_non_hidden_text_files_in_sorted_order(tmp_path):
    for name in ["b.txt", "a/deep.md", ".git/c.txt", "picture.png", "info.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(read_documents(tmp_path)) == ["a/deep.md", "b.txt"]


@given(st.lists(st.text("ab \n", max_size=200), max_size=6))
def test_chunks_concatenate_to_the_documents_and_have_correct_line_numbers(tmp_path_factory, texts):
    file = tmp_path_factory.getbasetemp() / "chunks.txt"
    content = "<|endoftext|>".join(texts)
    file.write_text(content)
    joined = []
    with mock.patch.object(documents, "CHUNK_LENGTH", 32):
        for passage in read_passages(file):
            joined.append(joined.pop() + passage.text if passage.is_continuation else passage.text)
            assert passage.text.split("\n")[0] in content.split("\n")[passage.line - 1]
    assert [text.rstrip() for text in joined] == [text.strip() for text in texts if text.strip()]


def test_very_long_line_is_read_in_bounded_memory(tmp_path):
    (tmp_path / "line.txt").write_text("x" * 40_000_000)
    tracemalloc.start()
    character_count = sum(map(len, read_documents(tmp_path / "line.txt")))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert character_count == 40_000_000
    assert peak_bytes < 12_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n<|endoftext|>\ncaf\xe9", "a.txt, line 3: not UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), "a.txt, line 1: not UTF-8"),
        ("a.jsonl", b'"fine"\n"caf\xe9"', "a.jsonl, line 2: not UTF-8"),
        ("a.jsonl", b'"fine"\n\n{"text": ', "a.jsonl, line 3: not JSON"),
        ("a.json", b'[\n"fine",\n"open\n]', "a.json, line 3: not JSON"),
        ("a.json", b'["fine", {"body": "x"}]', "a.json, entry 2: no text"),
        ("a.jsonl", b'{"body": "x"}', r"a.jsonl, line 1: no text. Its fields are \['body'\]"),
        ("a.csv", b"id,body\n1,x", r"a.csv, line 1: no text column among \['id', 'body'\]"),
        ("a.csv", b'text\n"two\nlines"\nWell, no', "a.csv, line 4: more cells than the header"),
        ("a.csv", b'text\nfine\n"open\nfine', "a.csv, line 3: unexpected end of data"),
        ("a.csv", b"text\ncaf\xe9", "a.csv, line 2: not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], "a.txt.gz cannot be read"),
    ],
)
def test_invalid_file_is_rejected_with_its_location_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        list(read_documents(tmp_path / name))


def test_missing_path_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(SetupError, match="no such file"):
        list(read_documents(tmp_path / "missing.txt"))
    with pytest.raises(SetupError, match="no file ends in"):
        list(read_documents(tmp_path))
