import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from torch import nn

from evalcallbacks import LanguageModel
from tests.support import model_zoo as zoo
from tests.support.oracle import compute_reference_logits
from tests.support.tiny_models import EOS_TOKEN, TEXT, build_tiny_tokenizer

LONG_TEXT = " ".join(TEXT)


def build_bos_tokenizer():
    tokenizer = build_tiny_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{EOS_TOKEN} $A", special_tokens=[(EOS_TOKEN, 0)])
    return tokenizer


@pytest.mark.parametrize(
    ("build_tokenizer", "prefix"),
    [(build_bos_tokenizer, ""), (build_tiny_tokenizer, EOS_TOKEN)],
    ids=["tokenizer", "template"],
)
def test_a_truncated_context_keeps_its_bos_token(build_tokenizer, prefix):
    model = zoo.build_native_gpt(block_size=16)
    tokenizer = build_tiny_tokenizer()
    lm = LanguageModel(model, build_tokenizer())
    ids = tokenizer.encode(LONG_TEXT).ids
    (target,) = tokenizer.encode(" the").ids
    expected = compute_reference_logits(model, [0, *ids[-15:]])[-1].log_softmax(0)[target].item()
    assert lm.score([(prefix + LONG_TEXT, " the")]) == pytest.approx([expected], abs=5e-4)
    inputs = []
    with lm.evaluating():
        lm.generate([prefix + LONG_TEXT], max_new_tokens=4)
        model.embedding.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0].tolist()))
        lm.generate([prefix + LONG_TEXT], max_new_tokens=4)
    assert inputs[0] == [0, *ids[-11:]]


@given(st.integers(2, 40), st.integers(1, len(LONG_TEXT)))
def test_windows_start_with_bos_and_score_each_token_once(max_length, character_count):
    text = LONG_TEXT[:character_count]
    (spans,) = LanguageModel(nn.Embedding(352, 352), build_bos_tokenizer(), max_length=max_length).split_into_windows(
        [text]
    )
    assert all(span.tokens[0] == 0 and len(span.tokens) - 1 <= max_length for span in spans)
    scored_ids = [int(token) for span in spans for token in span.tokens[span.start :]]
    assert scored_ids == build_tiny_tokenizer().encode(text).ids


@pytest.mark.parametrize(
    ("options", "max_window", "expected"), [({}, None, 1024), ({"max_length": 2000}, None, 2000), ({}, 100, 100)]
)
def test_the_capacity_of_a_config_is_not_the_window_size(options, max_window, expected):
    lm = LanguageModel(zoo.build_native_gpt(block_size=131_072), build_tiny_tokenizer(), **options)
    (spans,) = lm.split_into_windows([LONG_TEXT * 40], max_window)
    assert {len(span.tokens) - 1 for span in spans} == {expected}
