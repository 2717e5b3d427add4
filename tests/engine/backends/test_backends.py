from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from evalcallbacks import CacheAdapter, LanguageModel, SetupError
from evalcallbacks.engine.backends import hooked, registry
from evalcallbacks.engine.backends.plain import PlainBackend
from tests.support import model_zoo as zoo
from tests.support.oracle import (
    PAIRS,
    PROMPTS,
    assert_matches_reference,
    compute_reference_scores,
    generate_reference_completion,
    perturb_weights,
)
from tests.support.tiny_models import TEXT, build_seeded, build_tiny_tokenizer

BACKEND_NAMES = ["native", "hooked", "plain"]
phrases = st.lists(st.sampled_from([" cat", " the", " dog", " went", "."]), min_size=1, max_size=7).map("".join)


def record_token_counts(module):
    counts = []
    module.register_forward_hook(lambda _, args, output: counts.append(args[0].shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_each_backend_matches_the_reference(way):
    assert_matches_reference(zoo.build_native_gpt(), way, way=way)


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_scores_match_the_reference_for_any_prefix_tree(way):
    model = zoo.build_native_gpt()
    lm = LanguageModel(model, build_tiny_tokenizer(), way=way)

    @settings(max_examples=20)
    @given(st.lists(st.tuples(phrases, phrases), min_size=1, max_size=12))
    def check(pairs):
        assert lm.score(pairs) == pytest.approx(compute_reference_scores(model, pairs), abs=5e-4)

    check()


@pytest.mark.parametrize("way", ["native", "hooked"])
def test_a_context_is_computed_once_for_all_its_choices(way):
    model = zoo.build_native_gpt()
    counts = record_token_counts(model.blocks[0].mlp_in)
    lm = LanguageModel(model, build_tiny_tokenizer(), way=way)
    pairs = [(TEXT[0], end) for end in (" cat.", " dog.", " red.")]
    with lm.evaluating():
        lm.score(pairs)
        counts.clear()
        lm.score(pairs)
    context = len(build_tiny_tokenizer().encode(TEXT[0]).ids)
    assert context < sum(counts) < context + 10


def test_a_few_shot_prefix_is_computed_once_and_cached():
    model = zoo.build_native_gpt(block_size=256)
    shots = " ".join(TEXT)
    pairs = [(f"{shots} {number} was the", end) for number in range(100, 300) for end in (" cat.", " dog.")]
    lm = LanguageModel(model, build_tiny_tokenizer())
    counts = record_token_counts(model.blocks[0].mlp_in)
    scores = lm.score(pairs)
    assert lm.way == "native"
    assert sum(counts) < 200 * 16
    assert scores[::40] == pytest.approx(compute_reference_scores(model, pairs[::40]), abs=5e-4)


def test_completions_of_prompts_with_a_shared_prefix_match_the_reference():
    model = zoo.build_native_gpt()
    prompts = [TEXT[0] + end for end in (" Tom", " It began to rain", "")]
    actual = LanguageModel(model, build_tiny_tokenizer(), way="native").generate(prompts, max_new_tokens=4)
    assert actual == [[generate_reference_completion(model, prompt, 4)] for prompt in prompts]


@pytest.mark.parametrize("build", [zoo.build_custom_gpt, zoo.build_native_gpt, lambda: build_seeded(zoo.NanochatLike)])
def test_the_head_never_runs_on_the_context(build):
    model = build()
    lm = LanguageModel(model, build_tiny_tokenizer())
    counts = record_token_counts(model.head)
    lm.score([(" ".join(TEXT), " cat"), (" ".join(TEXT), " dog")])
    assert max(counts) < 24


@pytest.mark.parametrize("model_type", [zoo.NanochatLike, zoo.FunctionalHead, zoo.CopyHead, zoo.TimeFirstEncoder])
def test_unusual_heads_and_layouts_match_the_reference_on_the_hooked_backend(model_type):
    assert_matches_reference(perturb_weights(build_seeded(model_type)), "hooked")


def test_a_nanogpt_needs_no_wrapper():
    model = perturb_weights(build_seeded(zoo.NanoGPTLike))
    assert_matches_reference(model, "hooked", forward=lambda ids: model(ids, ids)[0])


@pytest.mark.parametrize("model_type", [zoo.Convolution, zoo.TokenShift, zoo.Recurrence, zoo.ManualAttention])
def test_a_module_that_mixes_positions_is_not_hooked(model_type):
    assert_matches_reference(zoo.build_gpt_with_mlp(model_type), "hooked")


def test_experts_with_a_capacity_limit_use_the_unbatched_backend():
    assert_matches_reference(zoo.build_gpt_with_mlp(zoo.CapacityLimitedExperts), "plain", unbatched=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_non_causal_model_is_rejected(autocast):
    with torch.autocast("cpu", enabled=autocast), pytest.raises(SetupError, match="NonCausalEncoder is not causal"):
        LanguageModel(perturb_weights(build_seeded(zoo.NonCausalEncoder)), build_tiny_tokenizer()).score(PAIRS)


def test_dropout_in_evaluation_mode_is_not_reported_as_non_causal():
    model = zoo.build_gpt_with_mlp(zoo.AlwaysOnDropout)
    assert LanguageModel(model, build_tiny_tokenizer()).score(PAIRS) == pytest.approx(
        compute_reference_scores(model, PAIRS), rel=0.2
    )


def test_long_range_mixing_is_detected_by_the_length_check():
    model = zoo.build_gpt_with_mlp(zoo.LongRangeShift)
    pairs = [(" ".join(TEXT), end) for end in (" the cat", " a dog")]
    lm = LanguageModel(model, build_tiny_tokenizer())
    assert lm.score(pairs) == pytest.approx(compute_reference_scores(model, pairs), abs=5e-4)
    assert lm.way == "plain"


@pytest.mark.parametrize("model_type", [zoo.TokenShift, zoo.LearnedPositions])
def test_modules_are_rediscovered_when_zero_initialized_weights_change(model_type):
    model = zoo.build_gpt_with_mlp(model_type)
    nn.init.zeros_(model.blocks[0].mlp.down.weight)
    lm = assert_matches_reference(model, "hooked")
    perturb_weights(model, seed=1)
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)
    assert lm.generate(PROMPTS, max_new_tokens=5) == [
        [generate_reference_completion(model, text, 5)] for text in PROMPTS
    ]
    assert lm.way == "hooked"


def test_a_soft_cap_is_detected_under_a_zero_initialized_head():
    model = build_seeded(zoo.NanochatLike).eval()
    nn.init.zeros_(model.head.weight)
    lm = LanguageModel(model, build_tiny_tokenizer())
    assert not any(score.greedy for score in lm.score_details(PAIRS))
    perturb_weights(model, 0.5)
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)


class MaskIgnoringAdapter(CacheAdapter):
    def __init__(self, model):
        self.model = model

    def forward(self, tokens, positions, mask, cache):
        return self.model(tokens)


def test_an_incorrect_adapter_is_rejected_once_the_logits_are_not_uniform():
    model = zoo.build_custom_gpt()
    model.cache_adapter = lambda: MaskIgnoringAdapter(model)
    nn.init.zeros_(model.head.weight)
    lm = LanguageModel(model, build_tiny_tokenizer())
    lm.score(PAIRS)
    assert lm.way == "native"
    perturb_weights(model, seed=1)
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)
    assert lm.way == "hooked"
    with pytest.raises(SetupError, match=r"way='native' failed the parity check.*differ"):
        LanguageModel(model, build_tiny_tokenizer(), way="native").score(PAIRS)


def test_nan_logits_give_nan_scores_and_disable_no_backend():
    model = zoo.build_native_gpt()
    lm = LanguageModel(model, build_tiny_tokenizer())
    weight = model.norm.weight.data.clone()
    model.norm.weight.data[0] = torch.nan
    assert torch.tensor(lm.score(PAIRS)).isnan().all()
    for temperature in (0, 1):
        with pytest.raises(FloatingPointError, match="NaN"):
            lm.generate(PROMPTS, temperature=temperature)
    model.norm.weight.data = weight
    lm.score(PAIRS)
    assert lm.way == "native"


@pytest.mark.parametrize("way", BACKEND_NAMES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_passes_the_parity_check_and_is_close_to_fp32(way, autocast):
    model = zoo.build_native_gpt()
    expected = compute_reference_scores(model, PAIRS)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        lm = LanguageModel(model if autocast else model.bfloat16(), build_tiny_tokenizer(), way=way)
        assert lm.score(PAIRS) == pytest.approx(expected, rel=0.02)
        assert len(lm.generate(PROMPTS, samples=2, temperature=1, max_new_tokens=4)[0]) == 2


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_oom_retries_do_not_change_the_results(way):
    model = zoo.build_native_gpt()
    pairs = [(f"{number} {context}", end) for number in range(8) for context, end in PAIRS]
    settings = {"samples": 3, "temperature": 1.0, "max_new_tokens": 4}
    unconstrained_lm = LanguageModel(model, build_tiny_tokenizer(), way=way)
    scores = unconstrained_lm.score(pairs)
    texts = unconstrained_lm.generate(PROMPTS * 4, **settings)

    def raise_oom_on_large_input(_, args):
        if args[0].numel() > 150:
            raise torch.OutOfMemoryError("out of memory")

    model.embedding.register_forward_pre_hook(raise_oom_on_large_input)
    assert LanguageModel(model, build_tiny_tokenizer(), way=way).score(pairs) == pytest.approx(scores, abs=5e-4)
    assert LanguageModel(model, build_tiny_tokenizer(), way=way).generate(PROMPTS * 4, **settings) == texts


@pytest.mark.parametrize(("build", "expected_count"), [(zoo.build_native_gpt, 0), (zoo.build_custom_gpt, 1)])
def test_modules_are_discovered_once_and_only_if_the_hooked_backend_is_tried(build, expected_count, monkeypatch):
    find_modules = Mock(wraps=hooked.find_position_wise_modules)
    monkeypatch.setattr(hooked, "find_position_wise_modules", find_modules)
    lm = LanguageModel(build(), build_tiny_tokenizer())
    for _ in range(3):
        lm.score(PAIRS)
        lm.generate(PROMPTS, max_new_tokens=2)
    assert find_modules.call_count == expected_count


def test_a_registered_backend_is_prepared_checked_and_selected(monkeypatch):
    class CustomBackend(PlainBackend):
        name = "custom"
        is_prepared = False

        def prepare(self):
            was_prepared = self.is_prepared
            self.is_prepared = True
            return not was_prepared

        def is_supported(self):
            return self.is_prepared

    monkeypatch.setattr(registry, "FAST_BACKENDS", [CustomBackend, *registry.FAST_BACKENDS])
    assert_matches_reference(zoo.build_native_gpt(), "custom")
    assert_matches_reference(zoo.build_native_gpt(), "custom", way="custom")
    with pytest.raises(SetupError, match="way must be one of custom, native"):
        LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer(), way="unknown")


def test_the_cuda_graph_option_selects_an_eager_backend_on_a_cpu():
    assert_matches_reference(zoo.build_native_gpt(), "native", way="cuda_graph")
