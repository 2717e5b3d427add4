"""The parity check: compares a backend with the model's own forward pass on one unpadded sequence at a time."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evalcallbacks.engine.backends.base import Backend
from evalcallbacks.engine.backends.plain import UnbatchedBackend
from evalcallbacks.engine.model.inspection import get_hookable_modules
from evalcallbacks.engine.model.runner import MIN_INPUT_LENGTH, copy_to_device
from evalcallbacks.engine.model.tolerance import TF32_TOLERANCE, compute_relative_error, logits_are_close
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Span, Tokens

#: The input length of a short check, and the number of positions that a long check compares.
SHORT_LENGTH = 12
_LEADING_POSITIONS = 8
#: A prefill, a warm-up step and two replays of a CUDA graph.
_DECODE_STEPS = 4
_QUICK_DECODE_STEPS = 2
#: Rounding errors are heavy-tailed, so the model's noise is measured at several perturbations and given a margin.
_FP32_PERTURBATION_ULPS = (1, -1, 4, -4, 16, -16)
_NOISE_MARGIN = 5
#: In reduced precision, the measured noise raises the tolerance by at most this factor. On pretrained models in bf16,
#: rounding alone needed up to 3.7, and a wrong mask 39 or more.
_MAX_TOLERANCE_FACTOR = 8


class ParityCheck:
    """The reference logits of one input. A short input branches, to test prefix sharing and padding.

    Args:
        reference: The backend whose logits define the expected values.
        tokens: The input.
        limits: The batch limits of the backends under test.
        quick: Compare only the branch that is packed last, which takes one reference pass.
    """

    def __init__(
        self, reference: UnbatchedBackend, tokens: Tokens, limits: BatchLimits, *, quick: bool = False
    ) -> None:
        self._reference = reference
        self._quick = quick
        self._limits = replace(limits, always_cache_prefix=len(tokens) > SHORT_LENGTH)
        self._inputs = [tokens]
        self._branch_index = len(tokens) // 3
        if len(tokens) <= SHORT_LENGTH:
            self._inputs.append(np.concatenate([tokens[: self._branch_index], tokens[: self._branch_index : -1] // 2]))
        if quick:
            self._inputs.sort(key=np.ndarray.tobytes, reverse=True)
        self._compared_count = 1 if quick else len(self._inputs)
        self._expected = self._compute_reference_logits()
        self._noise_by_perturbation: dict[float, float] = {}
        self.reference_has_nan = bool(torch.cat(self._expected).isnan().any())

    def is_non_causal(self) -> bool:
        """Return whether later tokens change all logits before the branch point. Expert routing may change a few."""
        if len(self._expected) == 1 or not self._branch_index or self.reference_has_nan:
            return False
        first, second = (logits[: self._branch_index, None] for logits in self._expected)
        return not any(self._are_close(*rows) for rows in zip(first, second, strict=True)) and self._is_deterministic()

    def is_length_dependent(self) -> bool:
        """Return whether the leading logits differ from those of a shorter input, so that padding changes scores."""
        (short_logits,) = self._compute_reference_logits([self._inputs[0][:_LEADING_POSITIONS]])
        return not self._are_close(self._expected[0][:_LEADING_POSITIONS], short_logits)

    def check_scoring(self, backend: Backend) -> bool:
        """Return whether the scorer of `backend` matches the reference."""
        actual = self._compute_logits(backend)[: self._compared_count]
        expected = [logits[-len(rows) :] for logits, rows in zip(self._expected, actual, strict=True)]
        return self._are_close(torch.cat(actual), torch.cat(expected))

    def check_decoding(self, backend: Backend) -> bool:
        """Return whether the decoder of `backend` matches the reference under teacher forcing."""
        inputs = self._inputs
        steps = min(_QUICK_DECODE_STEPS if self._quick else _DECODE_STEPS, len(inputs[0]) // 2)
        prompts = [(len(inputs[0]) - steps + 1, [0])]  # A length, and the index of the input that each sample follows.
        if len(inputs) > 1:
            second_input_index = int(self._branch_index > 0 and not self._quick)
            prompts = [(prompts[0][0], [0, 0]), (max(self._branch_index, 1), [0, second_input_index])]
        samples = len(prompts[0][1])
        forced = [
            [[inputs[index][length + step] for index in input_indices] for length, input_indices in prompts]
            for step in range(steps - 1)
        ]
        prompt_tokens = [inputs[0][:length] for length, _ in prompts]
        with closing(backend.build_decoder(prompt_tokens, samples, steps, self._limits)) as decoder:
            actual = [decoder.prefill().materialize().repeat_interleave(samples, 0)]
            for tokens in copy_to_device(np.array(forced, dtype=np.int64), backend.model.device):
                actual.append(decoder.decode_step(tokens).materialize().clone())  # A graph reuses its output buffer.
        expected = [
            self._expected[index][length - 1 + step - len(inputs[index])]
            for step in range(steps)
            for length, input_indices in prompts
            for index in input_indices
        ]
        return self._are_close(torch.cat(actual), torch.stack(expected))

    def _are_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Many pretrained models amplify rounding, so above the dtype's tolerance their measured noise applies."""
        tolerance = self._reference.head.tolerance
        if logits_are_close(actual, expected, tolerance):
            return True
        if tolerance < TF32_TOLERANCE:
            max_tolerance = TF32_TOLERANCE
            perturbations = [ulps * torch.finfo(torch.float32).eps for ulps in _FP32_PERTURBATION_ULPS]
        else:
            max_tolerance = _MAX_TOLERANCE_FACTOR * tolerance
            perturbations = [tolerance, -tolerance]
        return logits_are_close(actual, expected, max_tolerance) and any(
            logits_are_close(actual, expected, _NOISE_MARGIN * self._get_noise(perturbation))
            for perturbation in perturbations
        )

    def _get_noise(self, perturbation: float) -> float:
        """Return the relative error of the logits if each embedding value changes by the fraction `perturbation`."""

        def perturb(_: nn.Module, args: object, output: Tensor) -> Tensor:
            # The signs alternate because normalization would cancel a uniform scale.
            signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
            return output * (1 + perturbation * signs).to(output.dtype)

        if perturbation not in self._noise_by_perturbation:
            with ExitStack() as hooks:
                for module in get_hookable_modules(self._reference.model.module):
                    if isinstance(module, nn.Embedding):
                        hooks.enter_context(module.register_forward_hook(perturb))
                perturbed = torch.cat(self._compute_reference_logits())
            errors = compute_relative_error(perturbed, torch.cat(self._expected))
            self._noise_by_perturbation[perturbation] = float(errors.max())
        return self._noise_by_perturbation[perturbation]

    def _is_deterministic(self) -> bool:
        """Return False if, for example, the model applies dropout in evaluation mode."""
        return all(map(torch.equal, self._compute_reference_logits(), self._expected, strict=True))

    def _compute_reference_logits(self, inputs: list[Tokens] | None = None) -> list[Tensor]:
        """Return the logits at the leading and the last positions of each input, by default the compared ones."""
        model = self._reference.model
        logits = []
        for tokens in inputs or self._inputs[: self._compared_count]:
            positions = np.arange(len(tokens))
            logit_indices = positions[(positions < _LEADING_POSITIONS) | (positions >= len(tokens) - SHORT_LENGTH)]
            padded = np.pad(tokens.astype(np.int64), (0, max(MIN_INPUT_LENGTH - len(tokens), 0)))
            forward = partial(model.forward, copy_to_device(padded[None], model.device))
            device_indices = copy_to_device(logit_indices, model.device)
            logits.append(self._reference.compute_logits(forward, device_indices, self._limits).materialize())
        return logits

    def _compute_logits(self, backend: Backend) -> list[Tensor]:
        """Return the logits at the last `SHORT_LENGTH` positions of each input."""
        spans = [Span(np.append(tokens, tokens[0]), max(len(tokens) + 1 - SHORT_LENGTH, 1)) for tokens in self._inputs]
        compute_logits = backend.build_scorer(self._limits)
        by_span = {}
        for planned in backend.plan_batches(PrefixTree(spans, range(len(spans))), self._limits):
            logits = compute_logits(planned.to(backend.model.device)).materialize()
            for index in set(planned.request_indices.tolist()):
                rows = planned.logit_rows.numpy()[planned.request_indices == index]
                by_span[index] = logits[copy_to_device(rows, logits.device)]
        return [by_span[index] for index in range(len(spans))]


class FixedRouting(TorchFunctionMode):
    """Fixes mixture-of-experts routing: `topk` and `argmax` of floats select the first entries of their dimension.

    In half precision, rounding routes some token to another expert, and its logits then differ far beyond rounding.
    With fixed routing the model is continuous, so the check can test masks, caches and hooks at the usual tolerance.
    """

    def __init__(self) -> None:
        super().__init__()
        self.call_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_topk = func in (torch.topk, Tensor.topk)
        if not (is_topk or func in (torch.argmax, Tensor.argmax)) or not args or not args[0].is_floating_point():
            return result
        self.call_count += 1
        if not is_topk:
            return torch.zeros_like(result)
        dim = kwargs.get("dim", args[2] if len(args) > 2 else -1)
        indices = torch.ones_like(result.indices).cumsum(dim) - 1
        return type(result)((args[0].gather(dim, indices), indices))
