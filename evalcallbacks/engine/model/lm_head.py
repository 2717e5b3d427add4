"""Runs the LM head only at the positions whose logits are needed, one block at a time.

A hook selects those rows from the input of the output module. If that is a plain linear layer with nothing after it,
its weight is applied directly. Otherwise the rows pass through the rest of the model's code, so a logit soft cap still
applies. If neither reproduces the logits, the model computes them at all positions.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalcallbacks.engine.model.inspection import get_hookable_modules
from evalcallbacks.engine.model.runner import ModelRunner
from evalcallbacks.engine.model.tolerance import get_tolerance, logits_are_close
from evalcallbacks.engine.model.torch_compat import has_forward_hooks
from evalcallbacks.engine.model.weight_casts import get_compute_dtype
from evalcallbacks.utils.overrides import override_attribute

#: A forward pass. It receives the first two sizes of its logits if a hook changes them.
Forward = Callable[[tuple[int, ...] | None], Tensor]
#: cuBLAS uses its fastest half-precision kernels only if the output width is a multiple of this. GPT-2's is not.
_ALIGNMENT = 8


class LinearOperands(NamedTuple):
    """The operands of a linear LM head, for kernels that fuse it with a reduction."""

    hidden: Tensor  #: `[rows, hidden_size]`, in the compute dtype.
    weight: Tensor  #: It may have another dtype, and padding rows beyond the vocabulary.
    bias: Tensor | None


class Logits(NamedTuple):
    """The lazily computed logits of some positions."""

    row_count: int
    #: Maps row and column slices to logits in the model's dtype. The caller reads a block once, and may overwrite it.
    compute_block: Callable[[slice, slice], Tensor]
    #: Set if the head is linear. The cost of a block is then proportional to its column count.
    linear: LinearOperands | None = None

    def split_rows(self, size: int) -> Iterator[slice]:
        """Yield consecutive slices of up to `size` rows."""
        return (slice(start, min(start + size, self.row_count)) for start in range(0, self.row_count, size))

    def materialize(self) -> Tensor:
        """Return all logits in fp32."""
        return self.compute_block(slice(0, self.row_count), slice(None)).float()


class LMHead:
    """Detects the output module on the small batch `tokens`, and computes logits at selected positions."""

    def __init__(self, model: ModelRunner, tokens: Tensor) -> None:
        self._model = model
        self.output_module: nn.Module | None = None
        self._is_linear = False
        self._cast_weights: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}
        logits, candidates = self._find_candidates(tokens)
        indices = torch.arange(tokens.numel(), device=tokens.device).flip(0)[1:]
        expected = logits.flatten(0, 1)[indices]
        for self.output_module in candidates:
            with suppress(Exception):
                self._is_linear = self._is_plain_linear()
                actual = self.compute_logits(partial(model.forward, tokens), indices, len(indices)).materialize()
                matches = logits_are_close(actual, expected, self.tolerance) or bool(expected.isnan().any())
                if matches and (self._is_linear or self._is_row_wise()):
                    return
        self.output_module = None
        self._is_linear = False

    def compute_logits(self, forward: Forward, logit_indices: Tensor, max_rows: int) -> Logits:
        """Return the logits at `logit_indices` of the flattened batch, in blocks of up to `max_rows` rows."""
        module = self.output_module
        if module is None:
            selected = forward(None).flatten(0, 1)[logit_indices]
            return Logits(len(logit_indices), lambda rows, columns: selected[rows, columns])
        first_row_count = 1 if self._is_linear else min(max_rows, len(logit_indices))
        captured: list[Tensor] = []
        dtypes: list[torch.dtype] = []

        def capture_hidden(hidden: Tensor) -> Tensor:
            captured.append(hidden.flatten(0, 1).index_select(0, logit_indices))
            return captured[0][:first_row_count]

        def skip_linear(hidden: Tensor) -> Tensor:
            """Even for one row, the layer would read its whole weight."""
            assert isinstance(module, nn.Linear)
            dtypes.append(get_compute_dtype(hidden.device, module.weight.dtype))
            return hidden.new_zeros(1, 1, module.out_features, dtype=dtypes[0])

        with override_attribute(module, "forward", skip_linear) if self._is_linear else nullcontext():
            first_block = self._run_with_head_input(forward, capture_hidden, first_row_count)
        (hidden,) = captured
        if self._is_linear:
            operands = LinearOperands(hidden.to(dtypes[0]), *self._get_weights(dtypes[0]))
            return Logits(len(logit_indices), partial(self._project, operands), operands)

        def compute_block(rows: slice, columns: slice) -> Tensor:
            return (first_block if rows == slice(0, first_row_count) else self._run_head(hidden[rows]))[:, columns]

        return Logits(len(logit_indices), compute_block)

    def _project(self, operands: LinearOperands, rows: slice, columns: slice) -> Tensor:
        hidden, weight, bias = operands
        start, stop, _ = columns.indices(self._model.vocab_size)
        aligned = slice(start, stop + (start - stop) % _ALIGNMENT)
        bias = None if bias is None else bias[aligned].to(hidden.dtype)
        return F.linear(hidden[rows], weight[aligned].to(hidden.dtype), bias)[:, : stop - start]

    def _get_weights(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Return the linear layer's weight and bias, cast and aligned once per evaluation if memory allows."""
        assert isinstance(self.output_module, nn.Linear)
        weight: Tensor = self.output_module.weight
        bias: Tensor | None = self.output_module.bias
        if not self._model.caches_casts:
            self._cast_weights.clear()
            return weight, bias
        if dtype not in self._cast_weights:
            self._model.cleanup.callback(self._cast_weights.clear)
            weight = weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
            if weight.is_cuda and (padding := -len(weight) % _ALIGNMENT):
                weight = F.pad(weight, (0, 0, 0, padding))
                bias = None if bias is None else F.pad(bias, (0, padding))
            self._cast_weights[dtype] = weight, bias
        return self._cast_weights[dtype]

    def _run_with_head_input(self, forward: Forward, transform: Callable[[Tensor], Tensor], row_count: int) -> Tensor:
        assert self.output_module is not None
        with self._model.get_interceptor((self.output_module,)).apply(lambda _, hidden: transform(hidden)[None]):
            logits = forward((1, row_count)).flatten(0, 1)
        if len(logits) != row_count:
            raise RuntimeError(f"The output module received {row_count} rows, but the model returned {len(logits)}.")
        return logits

    def _run_head(self, hidden: Tensor) -> Tensor:
        """Return the logits of `hidden`, at the cost of a forward pass on the shortest input."""
        forward = partial(self._model.forward, self._model.build_dummy_input())
        return self._run_with_head_input(forward, lambda _: hidden, len(hidden))

    def _find_candidates(self, tokens: Tensor) -> tuple[Tensor, list[nn.Module]]:
        """Return the logits, and the last leaf module and the last module that take one vector per position."""
        inputs: dict[nn.Module, Tensor] = {}  # In the order in which the modules returned.
        dtypes = set()

        def record_call(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            if isinstance(output, Tensor) and output.is_floating_point():
                dtypes.add(output.dtype)
            if args and isinstance(args[0], Tensor) and args[0].ndim == 3 and args[0].shape[:2] == tokens.shape:
                inputs.pop(module, None)
                inputs[module] = args[0][0]

        with ExitStack() as hooks:
            for module in get_hookable_modules(self._model.module):
                hooks.enter_context(module.register_forward_hook(record_call))
            logits = self._model.forward(tokens)
        #: The tolerance of the least precise dtype that the model computes in.
        self.tolerance = max(get_tolerance(dtype, tokens.device) for dtype in {logits.dtype, *dtypes})
        leaves = [module for module in inputs if not any(module.children())]
        self._probe_inputs = {module: inputs[module] for module in leaves[-1:] + list(inputs)[-1:]}
        return logits, list(self._probe_inputs)

    def _is_plain_linear(self) -> bool:
        """Probe with large values, since a soft cap barely changes the small logits of an untrained model."""
        layer = self.output_module
        if type(layer) is not nn.Linear or self._model.ranks.sharded or "forward" in vars(layer):
            return False
        if has_forward_hooks(layer) or type(layer.weight) is not nn.Parameter:
            return False
        large = torch.arange(layer.out_features, device=self._model.device) % 201 - 100
        with layer.register_forward_hook(lambda _, args, output: large.to(output.dtype).expand_as(output).clone()):
            (logits,) = self._run_head(self._probe_inputs[layer][:1])
        return torch.equal(logits.float(), large[: len(logits)].float())

    def _is_row_wise(self) -> bool:
        """Probe with NaN, which propagates even through zero-initialized weights."""
        assert self.output_module is not None
        hidden = self._probe_inputs[self.output_module].clone()
        hidden[1] = torch.nan
        return self._run_head(hidden).isnan().any(1).tolist() == [row == 1 for row in range(len(hidden))]
