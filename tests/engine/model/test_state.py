import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

from evalcallbacks import LanguageModel
from tests.support import model_zoo as zoo
from tests.support.oracle import PAIRS, PROMPTS
from tests.support.tiny_models import build_tiny_tokenizer


class StatefulLayer(nn.Module):
    """Uses every global RNG, increments a buffer and caches a table by length, also in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.length = 0
        self.table = None
        self.fails = False

    def forward(self, x):
        torch.rand(1), np.random.rand(), random.random()
        self.calls += 1
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.table = torch.zeros(x.shape[1], 1)
        if self.fails and len(x) > 4:
            raise RuntimeError("broken")
        return x + self.table[: x.shape[1]]


def get_state(model):
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), m.training, set(vars(m))) for m in model.modules()]
    layer = model.blocks[0].attention_norm
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1:3][1], random.getstate()
    return hooks, generators, layer.calls.item(), layer.length, layer.table, torch.is_grad_enabled()


@pytest.mark.parametrize("fails", [False, True])
def test_hooks_modes_rng_state_and_caches_are_restored_even_after_an_exception(fails):
    model = zoo.build_custom_gpt(dropout=0.5)
    model.blocks[0].attention_norm = StatefulLayer()
    model.train().blocks[1].eval()
    model.blocks[0].attention_norm.fails = fails
    before = get_state(model)
    lm = LanguageModel(model, build_tiny_tokenizer())
    if fails:
        with pytest.raises(RuntimeError, match="broken"):
            lm.score(PAIRS)
    else:
        assert lm.score(PAIRS) == lm.score(PAIRS)
        lm.generate(PROMPTS, temperature=1.0, max_new_tokens=3)
    assert lm.way == "hooked"
    assert get_state(model) == before


def test_a_tensor_cached_outside_the_model_does_not_break_the_backward_pass():
    model = zoo.build_custom_gpt()
    table = functools.cache(torch.ones)
    model.blocks[0].attention_norm.register_forward_hook(lambda _, args, output: output * table(output.shape[-1]))
    LanguageModel(model, build_tiny_tokenizer()).score(PAIRS)
    model(torch.ones(1, 4, dtype=torch.long)).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_training_step_in_the_same_autocast_still_gets_its_gradients():
    model = zoo.build_custom_gpt()
    with torch.autocast("cpu", torch.bfloat16):
        LanguageModel(model, build_tiny_tokenizer()).score(PAIRS)
        model(torch.arange(8)[None]).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
