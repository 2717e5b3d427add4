import pytest
import torch
from torch.nn import functional as F

from evalcallbacks.engine.model.distributed import ExecutionContext
from evalcallbacks.engine.model.lm_head import LMHead
from evalcallbacks.engine.model.runner import ModelRunner
from tests.support import model_zoo as zoo
from tests.support.tiny_models import build_seeded

TOKENS = torch.arange(1, 11).view(2, 5)
LOGIT_INDICES = torch.tensor([1, 4, 8])


def compute_head_logits(model):
    runner = ModelRunner(model, ExecutionContext())
    with torch.no_grad(), runner.evaluating():
        head = LMHead(runner, TOKENS)
        return head.compute_logits(lambda shape: runner.forward(TOKENS, shape), LOGIT_INDICES, 8)


def test_a_linear_head_exposes_operands_that_reproduce_the_logits():
    model = zoo.build_custom_gpt()
    model.head = build_seeded(torch.nn.Linear, zoo.WIDTH, 352)
    hidden, weight, bias = compute_head_logits(model).linear
    torch.testing.assert_close(F.linear(hidden, weight, bias), model(TOKENS).flatten(0, 1)[LOGIT_INDICES])


@pytest.mark.parametrize("model_type", [zoo.NanochatLike, zoo.FunctionalHead, zoo.CopyHead])
def test_other_heads_expose_no_operands(model_type):
    assert compute_head_logits(build_seeded(model_type).eval()).linear is None
