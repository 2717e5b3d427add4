"""Finds the position-wise submodules, whose output at a position depends only on their input at that position."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evalcallbacks.engine.model.inspection import get_hookable_modules
from evalcallbacks.engine.model.lm_head import LMHead
from evalcallbacks.engine.model.runner import ModelRunner
from evalcallbacks.engine.model.tolerance import logits_are_close

TensorTransform = Callable[[Tensor], Tensor]
_Call = tuple[Tensor, Tensor]  # A module's input and output.

#: This many copies of one position exceed the capacity limit of an expert.
_DUPLICATE_COUNT = 32
_POSITION_WISE_TYPES = (nn.Linear, nn.LayerNorm, nn.RMSNorm)


class PositionWiseModule(NamedTuple):
    """A position-wise module. With a weight matrix, it costs more than indexing its input and output does."""

    module: nn.Module
    time_first: bool  #: Whether its input is `[length, batch, ...]`.
    has_weight_matrix: bool

    def convert_layout(self, tensor: Tensor) -> Tensor:
        """Convert between the module's layout and `[batch, length, ...]`, in either direction."""
        return tensor.transpose(0, 1) if self.time_first else tensor


def find_position_wise_modules(model: ModelRunner, head: LMHead, tokens: Tensor) -> list[PositionWiseModule]:
    """Return the outermost position-wise modules with parameters. `tokens` is a small batch that is not square."""
    calls = _record_calls(model, tokens)
    matches: list[PositionWiseModule] = []

    def search_children(parent: nn.Module) -> None:
        for module in parent.children():
            ndims = [parameter.ndim for parameter in module.parameters()]
            if ndims and head.output_module not in set(module.modules()) and calls[module]:
                for time_first in (False, True):
                    candidate = PositionWiseModule(module, time_first, max(ndims) > 1)
                    if all(_is_position_wise(candidate, call, model, tokens, head.tolerance) for call in calls[module]):
                        matches.append(candidate)
            if not matches or matches[-1].module is not module:
                search_children(module)

    search_children(model.module)
    # A module with two parents may be nested in another match, whose input is already reduced.
    nested = {inner for outer in matches for inner in outer.module.modules() if inner is not outer.module}
    return [match for match in dict.fromkeys(matches) if match.module not in nested]


def intercept_modules(
    model: ModelRunner, modules: list[PositionWiseModule], select: TensorTransform, expand: TensorTransform
) -> AbstractContextManager[None]:
    """Pass each module's input through `select` and its output through `expand`. Both are batch-first."""

    def transform_input(index: int, hidden: Tensor) -> Tensor:
        return select(hidden.transpose(0, 1)).transpose(0, 1) if modules[index].time_first else select(hidden)

    def transform_output(index: int, output: Tensor) -> Tensor:
        is_time_first = modules[index].time_first
        return expand(output.transpose(0, 1)).transpose(0, 1).contiguous() if is_time_first else expand(output)

    return model.get_interceptor(tuple(match.module for match in modules)).apply(transform_input, transform_output)


def _record_calls(model: ModelRunner, tokens: Tensor) -> dict[nn.Module, list[_Call | None]]:
    """Return each module's calls, with None for a call that does not map a single float tensor to a tensor."""
    calls: dict[nn.Module, list[_Call | None]] = defaultdict(list)
    inputs: dict[nn.Module, Tensor | None] = {}

    def record_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_supported = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].is_floating_point()
        inputs[module] = args[0].clone() if is_supported else None

    def record_output(module: nn.Module, _: Any, output: Any) -> None:
        hidden = inputs[module]
        calls[module].append(None if hidden is None or not isinstance(output, Tensor) else (hidden, output.clone()))

    with ExitStack() as stack:
        for module in get_hookable_modules(model.module):
            stack.enter_context(module.register_forward_pre_hook(record_input, with_kwargs=True, prepend=True))
            stack.enter_context(module.register_forward_hook(record_output))
        model.forward(tokens)
    return calls


def _is_position_wise(
    candidate: PositionWiseModule, call: _Call | None, model: ModelRunner, tokens: Tensor, tolerance: float
) -> bool:
    if call is None or any(tensor.ndim < 3 for tensor in call):
        return False
    hidden, expected = (candidate.convert_layout(tensor) for tensor in call)
    if hidden.shape[:2] != tokens.shape or expected.shape[:2] != tokens.shape:
        return False
    if type(candidate.module) in _POSITION_WISE_TYPES and len(getattr(candidate.module, "normalized_shape", [0])) == 1:
        return True

    def run_module(rows: Tensor) -> Tensor:
        module_input = candidate.convert_layout(rows[None])
        return candidate.convert_layout(model.run(lambda: candidate.module(module_input)))[0]

    order = torch.tensor([0] * _DUPLICATE_COUNT + [*reversed(range(tokens.numel()))], device=tokens.device)
    rows = hidden.flatten(0, 1)[order]
    nan_index = _DUPLICATE_COUNT + tokens.numel() // 2
    try:
        if not logits_are_close(run_module(rows.clone()), expected.flatten(0, 1)[order], tolerance):
            return False
        rows[nan_index] = torch.nan  # NaN propagates even through zero-initialized weights.
        return run_module(rows).flatten(1).isnan().any(1).nonzero().flatten().tolist() in ([], [nan_index])
    except Exception:
        return False
