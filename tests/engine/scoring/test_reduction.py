import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from evalcallbacks import LanguageModel
from evalcallbacks.engine.scoring.reduction import FUSION_THRESHOLD, reduce_logits, select_reduction
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, compute_reference_scores
from tests.support.tiny_models import build_tiny_tokenizer


def assert_matches_closed_form(reduce, device, dtype):
    """Rows: random, tied across blocks, all equal, a block of -inf, and one NaN. They are slices of wider rows."""
    logits = (4 * torch.randn(5, 9_008, generator=torch.Generator().manual_seed(0))).to(device, dtype)[:, :9_001]
    logits[1, [3, 9_000]] = 40
    logits[2] = 0
    logits[3, :8_192] = -torch.inf
    logits[4, 5_000] = torch.nan
    exact = logits[:4].to(torch.float64, copy=True)
    maximum, total, tie_count = reduce(logits).double()
    assert torch.equal(maximum[:4], exact.amax(1))
    assert torch.allclose((maximum + total.log())[:4], exact.logsumexp(1), rtol=0, atol=1e-5)
    assert tie_count[:4].tolist() == (exact == exact.amax(1, keepdim=True)).sum(1).tolist()
    assert total[4].isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_reduction_matches_the_closed_form(dtype):
    assert_matches_closed_form(reduce_logits, "cpu", dtype)


@pytest.mark.slow
def test_the_fused_kernel_matches_the_closed_form_in_the_triton_interpreter():
    pytest.importorskip("triton")
    code = (
        "import torch; from evalcallbacks.engine.scoring.fused_reduction import reduce_logits_fused as reduce;"
        "from tests.engine.scoring.test_reduction import assert_matches_closed_form as check;"
        "check(reduce, 'cpu', torch.float32)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "1"}).returncode == 0


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_kernel_matches_the_closed_form(dtype):
    from evalcallbacks.engine.scoring.fused_reduction import reduce_logits_fused

    assert_matches_closed_form(reduce_logits_fused, "cuda", dtype)


@pytest.mark.cuda
def test_a_run_with_many_evaluations_scores_with_the_fused_kernel(monkeypatch, caplog):
    from evalcallbacks.engine.scoring import fused_reduction

    monkeypatch.setattr(
        fused_reduction, "reduce_logits_fused", kernel := Mock(wraps=fused_reduction.reduce_logits_fused)
    )
    model = zoo.build_native_gpt(vocab=357).cuda()
    lm = LanguageModel(model, build_tiny_tokenizer())
    lm.planned_evaluation_count = FUSION_THRESHOLD
    assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)
    assert kernel.called
    assert not caplog.records


def test_nothing_is_compiled_for_a_short_run_or_a_cpu():
    assert select_reduction(torch.device("cuda"), FUSION_THRESHOLD - 1) is reduce_logits
    assert select_reduction(torch.device("cpu"), FUSION_THRESHOLD) is reduce_logits


def test_a_missing_triton_falls_back_to_the_reference(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "evalcallbacks.engine.scoring.fused_reduction", None)
    assert_matches_closed_form(select_reduction(torch.device("cuda", 99), FUSION_THRESHOLD), "cpu", torch.float32)
    assert "fused logit reduction is unavailable" in caplog.text


def test_a_kernel_that_disagrees_with_the_reference_is_never_used(monkeypatch, caplog):
    wrong_kernel = SimpleNamespace(reduce_logits_fused=lambda logits: reduce_logits(logits.clone()) * 1.01)
    monkeypatch.setitem(sys.modules, "evalcallbacks.engine.scoring.fused_reduction", wrong_kernel)
    reduce = select_reduction(torch.device("cuda", 98), FUSION_THRESHOLD)
    assert reduce(torch.zeros(2, 5)).tolist() == [[0, 0], [5, 5], [5, 5]]
    assert "fused logit reduction is unavailable" in caplog.text
