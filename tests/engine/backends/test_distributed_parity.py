import pytest
import torch
from torch import distributed

from evalcallbacks import LanguageModel
from evalcallbacks.engine.model.unwrapping import build_execution_context
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, compute_reference_scores
from tests.support.ranks import run_on_ranks
from tests.support.tiny_models import build_tiny_tokenizer

pytestmark = pytest.mark.slow

PASS_COUNT = 8


def score_with_one_oom_error_per_pass():
    """Score once for each forward pass of a first evaluation, with that pass out of memory on rank 1."""
    model = zoo.build_native_gpt()
    results = []
    countdown = [-1]

    def raise_at_zero(*_):
        countdown[0] -= 1
        if countdown[0] == 0 and distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("out of memory")

    model.embedding.register_forward_hook(raise_at_zero)
    for failing_pass in range(1, PASS_COUNT + 1):
        countdown[0] = -1
        lm = LanguageModel(model, build_tiny_tokenizer(), execution_context=build_execution_context(model))
        countdown[0] = failing_pass
        results.append((lm.score(PAIRS), lm.way))
    return results


def test_an_oom_error_on_one_rank_during_the_parity_check_keeps_the_ranks_synchronized():
    expected = (pytest.approx(compute_reference_scores(zoo.build_native_gpt(), PAIRS), abs=5e-4), "native")
    assert run_on_ranks(2, score_with_one_oom_error_per_pass) == [[expected] * PASS_COUNT] * 2
