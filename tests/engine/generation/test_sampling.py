import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evalcallbacks import LanguageModel, SetupError
from evalcallbacks.engine.generation.sampling import GREEDY_TEMPERATURE, MIN_UNIFORM, generate_uniforms, sample_tokens
from tests.support import model_zoo as zoo
from tests.support.oracle import PROMPTS, generate_reference_completion
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

BACKEND_NAMES = ["native", "hooked", "plain"]


def build_inverse_cdf_sampler(seed, item, sample, temperature):
    def choose(logits, position):
        (number,) = generate_uniforms(seed, *(np.array([part]) for part in (item, sample, position)))
        return int(np.searchsorted((logits / temperature).softmax(0).cumsum(0).numpy(), number))

    return choose


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_each_sample_matches_inverse_cdf_sampling_with_its_random_numbers(way):
    model = zoo.build_native_gpt()
    actual = LanguageModel(model, build_tiny_tokenizer(), way=way).generate(
        PROMPTS[:2], samples=18, temperature=0.7, max_new_tokens=3, seed=5
    )
    for item, prompt in enumerate(PROMPTS[:2]):
        choices = [build_inverse_cdf_sampler(5, item, sample, 0.7) for sample in range(18)]
        assert actual[item] == [generate_reference_completion(model, prompt, 3, choose=choose) for choose in choices]


@pytest.mark.parametrize("launch_bound", [False, True])
@pytest.mark.parametrize("size", [5, 1024, 1100, 9000])
def test_sampled_tokens_partition_the_unit_interval_by_probability(size, launch_bound):
    logits = torch.from_numpy(np.random.default_rng(size).normal(0, 2, (1, size))).float()
    numbers = (torch.arange(20_000)[None] + 0.5) / 20_000
    tokens, _ = sample_tokens(logits.clone(), numbers, torch.tensor([[0.8]]), None, launch_bound=launch_bound)
    counts = tokens[0].bincount(minlength=size)
    assert (counts - 20_000 * (logits[0] / 0.8).softmax(0)).abs().max() <= 1.01


@given(st.integers(4, 1500), st.integers(1, 3))
def test_top_k_holds_at_both_ends_of_the_unit_interval(size, k):
    logits = torch.from_numpy(np.random.default_rng(size).normal(0, 1, (1, size))).float()
    tokens, _ = sample_tokens(logits.clone(), torch.tensor([[2**-24, 0.5, 1.0]]), torch.ones(1, 1), k)
    assert set(tokens[0].tolist()) <= set(logits[0].topk(k).indices.tolist())


@given(st.integers(2, 10_000), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_greedy_temperature_selects_the_first_argmax(size, launch_bound, dtype):
    values = np.random.default_rng(size).normal(0, 3, (4, size))
    values[1] = values[1].round()
    values[2] = 0
    values[3] = 1e4 + values[3] * 1e-3
    logits = torch.from_numpy(values).to(dtype)
    ones = torch.ones(4, 1)
    tokens, _ = sample_tokens(
        logits.clone(), ones * MIN_UNIFORM, ones * GREEDY_TEMPERATURE, None, launch_bound=launch_bound
    )
    assert tokens[:, 0].tolist() == logits.float().numpy().argmax(1).tolist()


def test_the_random_numbers_are_uniform_and_uncorrelated():
    numbers = generate_uniforms(0, np.arange(200)[:, None, None], np.arange(10)[:, None], np.arange(20))
    assert stats.kstest(numbers.ravel(), "uniform").pvalue > 0.01
    for axis in range(3):
        assert abs(np.corrcoef(numbers.ravel(), np.roll(numbers, 1, axis).ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_a_stop_string_truncates_its_row_without_affecting_other_rows(way):
    lm = LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer(), way=way)
    prompts = TEXT * 4
    settings = {"temperature": 1.0, "max_new_tokens": 16}
    unstopped = lm.generate_details(prompts, **settings)
    for (full,), (stopped,) in zip(unstopped, lm.generate_details(prompts, stop=["e", "a"], **settings), strict=True):
        assert stopped.text == full.text.split("e")[0].split("a")[0]
        assert stopped.cut_off == (full.cut_off and stopped.text == full.text)


def test_decoding_stops_when_every_row_has_finished():
    model = zoo.build_native_gpt()
    passes = []
    lm = LanguageModel(model, build_tiny_tokenizer())
    model.embedding.register_forward_hook(lambda *_: passes.append(1))
    lm.generate(["It"], temperature=1.0, max_new_tokens=60, stop=list("aeiou"))
    assert len(passes) < 35


@pytest.mark.parametrize("build", [zoo.build_native_gpt, zoo.build_custom_gpt])
def test_a_long_prompt_is_left_truncated_and_flagged(build):
    model = build(block_size=16)
    tokenizer = build_tiny_tokenizer()
    (long,), (short,) = LanguageModel(model, tokenizer).generate_details([TEXT[0], "It"], max_new_tokens=4)
    assert long.text == generate_reference_completion(model, tokenizer.decode(tokenizer.encode(TEXT[0]).ids[-12:]), 4)
    assert (long.truncated, short.truncated) == (True, False)


def test_a_completion_may_exceed_max_length():
    model = zoo.build_custom_gpt(block_size=16)
    settings = {"samples": 2, "temperature": 1.0}
    lm = LanguageModel(model, build_tiny_tokenizer())
    fitting = [
        generate_reference_completion(model, "It", 12, choose=build_inverse_cdf_sampler(0, 0, sample, 1.0))
        for sample in range(2)
    ]
    assert lm.generate(["It"], max_new_tokens=12, **settings) == [fitting]
    assert max(map(len, lm.generate(["It"], max_new_tokens=60, **settings)[0])) > 40


@pytest.mark.parametrize(
    "settings", [{"samples": 0}, {"max_new_tokens": 0}, {"temperature": -1}, {"top_k": 0}, {"stop": [""]}]
)
def test_the_error_names_an_invalid_sampling_parameter(settings):
    with pytest.raises(SetupError, match=next(iter(settings))):
        LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer()).generate(["It"], **settings)
