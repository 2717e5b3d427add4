import pytest
import torch

from evalcallbacks import LanguageModel
from evalcallbacks.engine.backends.cuda_graph import record_synchronizations
from tests.engine.backends.test_transformers import build_tiny_model
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, PROMPTS, assert_matches_reference, compute_reference_scores
from tests.support.tiny_models import build_tiny_tokenizer

pytestmark = pytest.mark.cuda
BACKEND_NAMES = ["native", "hooked", "plain"]


def build_pairs(count):
    return [(f"{number} {context}", end) for number in range(count) for context, end in PAIRS]


def count_synchronizations(work):
    """Return how often `work` makes the host wait for the device."""
    with record_synchronizations() as synchronizations:
        work()
    return len(synchronizations)


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_each_backend_matches_cpu_scores_and_samples(way):
    settings = {"samples": 3, "temperature": 0.8, "max_new_tokens": 12}
    expected = LanguageModel(zoo.build_native_gpt(), build_tiny_tokenizer()).generate(PROMPTS, **settings)
    assert (
        assert_matches_reference(zoo.build_native_gpt().cuda(), way, way=way).generate(PROMPTS, **settings) == expected
    )


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", "mixtral"])
def test_transformers_models_run_natively(model_type):
    assert_matches_reference(build_tiny_model(model_type).cuda(), "native")


@pytest.mark.parametrize("way", BACKEND_NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_passes_the_parity_check(way, dtype):
    model = zoo.build_native_gpt().cuda()
    expected = compute_reference_scores(model, PAIRS)
    with torch.autocast("cuda", dtype):
        lm = LanguageModel(model, build_tiny_tokenizer(), way=way)
        assert lm.score(PAIRS) == pytest.approx(expected, rel=0.02)
        assert len(lm.generate(PROMPTS, samples=2, temperature=1.0)[0]) == 2


@pytest.mark.parametrize("way", BACKEND_NAMES)
def test_the_host_synchronizes_once_per_scoring_call_and_rarely_while_decoding(way):
    lm = LanguageModel(zoo.build_native_gpt().cuda(), build_tiny_tokenizer(), way=way)
    pairs = build_pairs(50)
    lm.token_budget = 512
    with lm.evaluating():
        lm.score(pairs)
        lm.generate(PROMPTS, max_new_tokens=64)
        assert count_synchronizations(lambda: lm.score(pairs)) == 1
        lm.token_budget = 4096
        assert 0 < count_synchronizations(lambda: lm.generate(PROMPTS, max_new_tokens=64)) <= 16


def test_ten_times_the_items_take_about_the_same_memory():
    model = zoo.build_native_gpt().cuda()
    peaks = []
    for count in (300, 3000):
        torch.cuda.reset_peak_memory_stats()
        lm = LanguageModel(model, build_tiny_tokenizer())
        lm.token_budget = 4096
        lm.score(build_pairs(count))
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] <= peaks[0] + 2**24  # Up to 2**20 scores wait on the device, in two copies.
