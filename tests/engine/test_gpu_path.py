"""The parts of the GPU path that a CPU can test: weight casts, static shapes, token padding and attention kernels."""

from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from evalcallbacks import LanguageModel
from evalcallbacks.engine.model.distributed import ExecutionContext
from evalcallbacks.engine.model.state import avoid_cudnn_attention
from evalcallbacks.engine.planning.limits import get_batch_limits
from tests.engine.backends.test_transformers import build_tiny_model
from tests.support import model_zoo as zoo
from tests.support.oracle import (
    PAIRS,
    PROMPTS,
    assert_matches_reference,
    compute_reference_logits,
    compute_reference_scores,
    perturb_weights,
)
from tests.support.tiny_models import TEXT, build_tiny_tokenizer

LIGHTNING_AUTOCAST = ExecutionContext(autocast=partial(torch.autocast, "cpu", torch.bfloat16, cache_enabled=False))


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **kwargs or {})

    def count_casts(self):
        casts = (args[0] for operator, args in self.calls if operator is torch.ops.aten._to_copy.default)
        return Counter(id(tensor) for tensor in casts if isinstance(tensor, nn.Parameter))

    def describe(self):
        """Return every property of the calls that a CUDA graph would record."""

        def describe_argument(value):
            if isinstance(value, list | tuple):
                return list(map(describe_argument, value))
            return (value.shape, value.stride(), value.storage_offset()) if isinstance(value, torch.Tensor) else value

        return [(operator, describe_argument(args)) for operator, args in self.calls]


@pytest.mark.parametrize("build", [zoo.build_native_gpt, zoo.build_custom_gpt])
@pytest.mark.parametrize("trainable", [True, False])
def test_each_weight_is_cast_once_per_evaluation_and_never_reused_in_the_next(build, trainable):
    model = build().requires_grad_(trainable)
    lm = LanguageModel(model, build_tiny_tokenizer(), execution_context=LIGHTNING_AUTOCAST)
    lm.score(PAIRS)  # The hooked backend discovers its modules.
    lm.generate(PROMPTS)
    for seed in (1, 2):
        expected = compute_reference_scores(perturb_weights(model, seed=seed), PAIRS)
        with OperatorLog() as log, lm.evaluating():
            scores = lm.score(PAIRS)
            lm.generate(PROMPTS, max_new_tokens=4)
        assert scores == pytest.approx(expected, rel=0.02)
        casts = log.count_casts()
        assert {casts[id(layer.weight)] for layer in model.modules() if isinstance(layer, nn.Linear)} == {1}
    assert {weight.requires_grad for weight in model.parameters()} == {trainable}


def test_casts_are_not_kept_after_running_out_of_memory():
    model = zoo.build_native_gpt()
    errors = [torch.OutOfMemoryError("out of memory")]
    lm = LanguageModel(model, build_tiny_tokenizer(), execution_context=LIGHTNING_AUTOCAST)

    def raise_once(*_):
        if errors:
            raise errors.pop()

    model.norm.register_forward_hook(raise_once)
    with OperatorLog() as log:
        lm.score(PAIRS)
    assert log.count_casts()[id(model.blocks[0].mlp_in.weight)] > 2


@pytest.mark.parametrize(
    "build",
    [zoo.build_native_gpt, zoo.build_custom_gpt, partial(build_tiny_model, "gemma2", sliding_window=8)],
    ids=["native", "hooked", "gemma2"],
)
def test_static_steps_repeat_the_same_operators_without_hook_registration_or_host_reads(build, monkeypatch):
    model = build()
    prompts = [np.array(build_tiny_tokenizer().encode(text).ids, dtype=np.int32) for text in PROMPTS]
    lm = LanguageModel(model, build_tiny_tokenizer())
    logs = []
    tokens = torch.randint(352, (4, len(prompts), 2), generator=torch.Generator().manual_seed(0))
    with lm.evaluating():
        lm.generate(PROMPTS, max_new_tokens=5)
        limits = get_batch_limits(torch.device("cuda"), zoo.WIDTH, 352, 4096, 0)
        with closing(lm._selector.latest.build_decoder(prompts, 2, 5, limits)) as decoder:
            decoder.prefill()
            decoder.use_static_shapes()
            monkeypatch.delattr(nn.Module, "register_forward_hook")
            monkeypatch.delattr(nn.Module, "register_forward_pre_hook")
            for step_tokens in tokens:
                with OperatorLog() as log:
                    logits = decoder.decode_step(step_tokens.clone())
                logs.append(log)
            actual = logits.materialize().view(len(prompts), 2, -1)
    described = [[call for call in log.describe() if "clone" not in str(call[0])] for log in logs]
    assert all(calls == described[0] for calls in described)
    assert not any(torch.Tag.data_dependent_output in operator.tags for operator, _ in logs[0].calls)
    for row, prompt in enumerate(prompts):
        for sample in range(2):
            expected = compute_reference_logits(model, prompt.tolist() + tokens[:, row, sample].tolist())[-1]
            assert torch.allclose(actual[row, sample].double(), expected, atol=5e-4)


class AlignedLinear(nn.Linear):
    def forward(self, hidden):
        if hidden.shape[:-1].numel() % 8:
            raise AssertionError("FP8 execution requires the product of all dimensions except the last to be 8n")
        return super().forward(hidden)


@pytest.mark.parametrize(("build", "way"), [(zoo.build_native_gpt, "native"), (zoo.build_custom_gpt, "hooked")])
def test_layers_that_need_a_multiple_of_8_tokens_keep_the_fast_backend(build, way):
    model = build()
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        layer.__class__ = AlignedLinear
    assert_matches_reference(model, way, forward=build())
    assert not any("forward" in vars(layer) for layer in layers)


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ([SDPBackend.MATH], (False, False, True, False)),
        ([SDPBackend.CUDNN_ATTENTION], (False, False, False, True)),
        ([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], (False, True, False, False)),
    ],
)
def test_no_attention_kernel_that_the_user_disabled_is_enabled(allowed, expected):
    def get_flags():
        names = ("flash", "mem_efficient", "math", "cudnn")
        return tuple(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in names)

    with sdpa_kernel(allowed):
        before = get_flags()
        with avoid_cudnn_attention():
            assert get_flags() == expected
        assert get_flags() == before


def test_a_backend_that_failed_is_reported_and_retried_at_the_next_full_check(caplog):
    model = zoo.build_native_gpt()
    names = []
    adapter = model.cache_adapter()
    model.cache_adapter = lambda: adapter
    lm = LanguageModel(model, build_tiny_tokenizer())
    for evaluation in range(1, 10):
        adapter.model = perturb_weights(zoo.build_native_gpt(), seed=1) if evaluation == 4 else model
        assert lm.score(PAIRS) == pytest.approx(compute_reference_scores(model, PAIRS), abs=5e-4)
        names.append(lm.way)
    assert names == ["native"] * 3 + ["hooked"] * 4 + ["native"] * 2
    assert [(record.levelname, "native backend failed" in record.message) for record in caplog.records] == [
        ("WARNING", True)
    ]


class LengthScaledLayer(nn.Module):
    def forward(self, hidden):
        return hidden * max(hidden.shape[1] / 24, 1)


def test_a_model_whose_logits_depend_on_the_input_length_is_never_padded():
    model = zoo.build_custom_gpt()
    model.positions.register_forward_hook(lambda _, args, output: LengthScaledLayer()(output[None])[0])
    pairs = [(text[:length], " cat") for text in (" ".join(TEXT), TEXT[1]) for length in (30, 60, 120)]
    assert LanguageModel(model, build_tiny_tokenizer()).score(pairs) == pytest.approx(
        compute_reference_scores(model, pairs), abs=5e-4
    )
