import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn

from evalcallbacks import HellaSwagTiny, MultipleChoice, Perplexity, Probes, SetupError, evaluate
from tests.support.text_fixtures import OpaqueTokenizer, build_wrapper, train_sentencepiece
from tests.support.tiny_models import build_seeded

TEXT = "the cat sat on a mat"


def train_tokenizer(model, trainer_class, pre_tokenizer=None, texts=(TEXT,), **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainer_class(special_tokens=["<unk>"], show_progress=False, **options))
    return tokenizer


BUILDERS = {
    "sentencepiece": train_sentencepiece,
    "word_level": lambda: train_tokenizer(models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer),
    "wordpiece": lambda: train_tokenizer(models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer),
    "unigram": lambda: train_tokenizer(models.Unigram(), trainers.UnigramTrainer, unk_token="<unk>"),
    "bpe": lambda: train_tokenizer(models.BPE(unk_token="<unk>"), trainers.BpeTrainer),
    "opaque": lambda: OpaqueTokenizer(BUILDERS["bpe"]()),
    "bpe_that_drops": lambda: train_tokenizer(models.BPE(), trainers.BpeTrainer),
    "incomplete_byte_level": lambda: train_tokenizer(models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
}


def build_bigram_model(vocab_size=64):
    return build_seeded(lambda: nn.Sequential(nn.Embedding(vocab_size, 4), nn.Linear(4, vocab_size)))


@pytest.mark.parametrize("family", BUILDERS)
def test_text_outside_the_vocabulary_is_an_error_that_quotes_it(family):
    wrapper = build_wrapper(BUILDERS[family]())
    with pytest.raises(SetupError, match=r"cannot encode 'the <unk> 猫 sat': .*'猫'"):
        list(wrapper.encode([TEXT, "the <unk> 猫 sat"]))


@pytest.mark.parametrize("family", [family for family in BUILDERS if family not in ("sentencepiece", "opaque")])
def test_a_literal_unknown_token_is_encoded(family):
    tokenizer = BUILDERS[family]()
    assert list(build_wrapper(tokenizer).encode(["the <unk> sat"])) == [tokenizer.encode("the <unk> sat").ids]


@pytest.mark.parametrize(
    "task",
    [
        Perplexity(["the 猫 sat"]),
        MultipleChoice([{"context": "the", "choices": ["cat", "猫"], "answer": 0}]),
        Probes([{"prompt": "the 猫", "expect": "sat"}]),
    ],
)
def test_no_task_scores_unknown_text(task):
    with pytest.raises(SetupError, match="unknown token"):
        evaluate(build_bigram_model(), train_sentencepiece(), [task])


def test_built_in_items_stay_as_written_for_a_word_vocabulary_that_covers_them():
    task = HellaSwagTiny(limit=8)
    texts = [text for item in task.items for text in (item["context"], *item["choices"])]
    split = pre_tokenizers.BertPreTokenizer()
    tokenizer = train_tokenizer(models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer, split, texts)
    result = evaluate(build_bigram_model(tokenizer.get_vocab_size()), tokenizer, [task])[task.name]
    assert all(re.search("[A-Z]", question["prompt"]) for question in result.questions)
