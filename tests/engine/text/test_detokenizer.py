import pickle

import numpy as np
import pytest
from tokenizers import decoders

from evalcallbacks.engine.planning.prefix_tree import get_common_prefix_length
from evalcallbacks.engine.text.detokenizer import PADDING_ID
from tests.support.text_fixtures import (
    OpaqueTokenizer,
    build_byte_fallback_tokenizer,
    build_byte_level_tokenizer,
    build_wrapper,
    run_probe,
    train_sentencepiece,
)
from tests.support.tiny_models import build_tiny_tokenizer

MULTIBYTE_PAIRS = [
    ("我的猫叫", "小白"),
    ("오늘 날씨", "가 좋다"),
    ("party 🎉🎉", "🎂 now"),
    ("aé日", "本"),
    ("a", " 猫"),
]


@pytest.fixture(params=["tokenizers", "opaque", "byte_level", "sentencepiece"])
def wrapper(request):
    if request.param == "sentencepiece":
        return build_wrapper(train_sentencepiece(byte_fallback=True, vocab_size=300))
    if request.param == "byte_level":
        return build_wrapper(build_byte_level_tokenizer())
    tokenizer = build_byte_fallback_tokenizer()
    return build_wrapper(OpaqueTokenizer(tokenizer) if request.param == "opaque" else tokenizer)


def split_ids(wrapper, prompt, completion):
    prompt_ids, all_ids = wrapper.encode([prompt, prompt + completion])
    return prompt_ids, all_ids[len(prompt_ids) :]


@pytest.mark.parametrize(("prompt", "completion"), MULTIBYTE_PAIRS)
def test_multibyte_characters_are_decoded_after_any_prompt(wrapper, prompt, completion):
    prompt_ids, new_ids = split_ids(wrapper, prompt, completion)
    assert wrapper.decode_after([prompt_ids], [new_ids]) == [completion]


def test_a_completion_that_ends_inside_a_character_keeps_the_preceding_characters(wrapper):
    prompt_ids, new_ids = split_ids(wrapper, "我的猫叫", "小白猫")
    assert wrapper.decode_after([prompt_ids] * 2, [new_ids[:-1], new_ids[:-2]]) == ["小白\ufffd"] * 2


def test_an_invalid_byte_does_not_replace_its_neighbors():
    wrapper = build_wrapper(build_byte_fallback_tokenizer())
    prompt_ids, new_ids = split_ids(wrapper, "猫", "小白")
    assert wrapper.decode_after([prompt_ids], [[*new_ids[:3], new_ids[1], *new_ids[3:]]]) == ["小\ufffd白"]


def build_metaspace_tokenizer():
    tokenizer = build_byte_fallback_tokenizer()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def build_wordpiece_tokenizer():
    tokenizer = build_byte_fallback_tokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


@pytest.mark.parametrize(
    ("build", "first_id"),
    [
        (build_tiny_tokenizer, 0),
        (build_metaspace_tokenizer, 0),
        (build_wordpiece_tokenizer, 0),
        (build_byte_fallback_tokenizer, 260),  # Excludes byte tokens, which the library decodes incorrectly.
    ],
)
def test_decoding_equals_the_librarys_on_random_ids(build, first_id):
    tokenizer = build()
    tokenizer.add_tokens(["é猫"])
    ids = np.random.default_rng(0).integers(first_id, tokenizer.get_vocab_size(), (600, 10))
    ids[::3, :4] = 0  # A prompt of special tokens only, after which a leading space may be removed.
    prompts = ids[:, :4].tolist()
    texts = zip(tokenizer.decode_batch(prompts), tokenizer.decode_batch(ids.tolist()), strict=True)
    expected = [text[get_common_prefix_length(prompt, text) :] for prompt, text in texts]
    assert build_wrapper(tokenizer).decode_after(prompts, ids[:, 4:].tolist()) == expected


def test_padded_rows_decode_as_lists_do(wrapper):
    rng = np.random.default_rng(0)
    for max_id in (100, 250):  # The second iteration adds ids that are not yet in the byte table.
        ids = rng.integers(0, max_id, (50, 9))
        lengths = rng.integers(0, 10, 50)
        prompts = rng.integers(0, max_id, (50, 2)).tolist()
        sequences = [row[:length] for row, length in zip(ids.tolist(), lengths, strict=True)]
        padded = np.where(np.arange(9) < lengths[:, None], ids, PADDING_ID)
        expected = wrapper.decode_after(prompts, sequences, keep_special_tokens=True)
        assert wrapper.decode_generated(prompts, padded) == expected


@pytest.mark.parametrize("tokenizer", [build_byte_fallback_tokenizer(), build_byte_level_tokenizer((), ["<sep>"])])
def test_a_special_token_stays_in_the_completion_and_can_be_a_stop_string(tokenizer):
    item = {"prompt": "pets", "expect_keywords": "dog"}
    (row,) = run_probe(item, " cat<sep>dog", tokenizer).items
    assert (row["completions"], row["pass_rate"]) == ([" cat<sep>dog"], 1)
    (row,) = run_probe(item, " cat<sep>dog", tokenizer, stop="<sep>").items
    assert (row["completions"], row["cut_off"]) == ([" cat"], 0)


def test_special_tokens_of_other_tokenizer_classes_stay_in_the_completion():
    sentencepiece = train_sentencepiece(control_symbols=["<sep>"])
    opaque = OpaqueTokenizer(build_byte_fallback_tokenizer())
    for tokenizer, separator_id in ((sentencepiece, sentencepiece.piece_to_id("<sep>")), (opaque, 3)):
        wrapper = build_wrapper(tokenizer)
        prompt_ids, new_ids = split_ids(wrapper, "the", " cat")
        prompt_ids.append(separator_id)
        new_ids.insert(2, separator_id)
        assert wrapper.decode_after([prompt_ids], [new_ids], keep_special_tokens=True) == [" c<sep>at"]


def test_only_tasks_with_affected_text_get_a_new_fingerprint():
    def get_revisions(expected_text, tokenizer):
        fingerprint = run_probe({"prompt": "say", "expect_keywords": expected_text}, " a", tokenizer).fingerprint
        return fingerprint.keys() & {"byte_fallback", "special_tokens"}

    assert get_revisions("猫", build_byte_fallback_tokenizer()) == {"byte_fallback"}
    assert get_revisions("a<sep>b", build_byte_fallback_tokenizer()) == {"special_tokens"}
    assert get_revisions("cat", build_byte_fallback_tokenizer()) == set()
    assert get_revisions("猫", build_byte_level_tokenizer()) == set()


def test_a_tokenizer_wrapper_can_be_pickled_after_decoding():
    wrapper = build_wrapper(build_byte_level_tokenizer())
    prompt_ids, new_ids = split_ids(wrapper, "a", " b")
    wrapper.decode_after([prompt_ids], [new_ids[:1]])
    assert pickle.loads(pickle.dumps(wrapper)).decode_after([prompt_ids], [new_ids]) == [" b"]
