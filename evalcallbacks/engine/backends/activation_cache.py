"""The hooked backend's decoder: position-wise modules compute the last position, and earlier outputs are cached.

`last_position_only` also assumes that only attention reads earlier positions. Attention and residual sums then run at
the last position, and only outputs that other operators read are cached. The parity check verifies the assumption.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from evalcallbacks.engine.backends.base import Backend
from evalcallbacks.engine.backends.kv_cache import to_additive_mask
from evalcallbacks.engine.backends.plain import PaddedDecoder
from evalcallbacks.engine.backends.position_wise import PositionWiseModule, intercept_modules
from evalcallbacks.engine.model.torch_compat import tree_leaves

_SUMS = (Tensor.add, Tensor.__add__, torch.add)


@dataclass
class ActivationProfile:
    """The hooked outputs that need caching, as measured in the first prefill. Later decoders reuse it."""

    #: The indices of the hooked calls whose outputs at earlier positions are read; None means all.
    cached_calls: set[int] | None = None
    #: The bytes of all hooked outputs per byte of cached ones.
    compression: float = 1.0


class ActivationCacheDecoder(PaddedDecoder):
    """Caches the outputs of the position-wise `modules` between decode steps."""

    def __init__(
        self,
        backend: Backend,
        modules: list[PositionWiseModule],
        last_position_only: bool,
        profile: ActivationProfile,
        *args: Any,
    ) -> None:
        super().__init__(backend, *args)
        self._modules = [module for module in modules if module.has_weight_matrix or last_position_only]
        self._last_position_only = last_position_only
        self._profile = profile
        #: For each hooked call in order, its output at all positions, or None if earlier positions are never read.
        self._caches: list[Tensor | None] = []

    def _forward_prefill(self, tokens: Tensor, shape: tuple[int, ...] | None) -> Tensor:
        profile = self._profile
        model = self._backend.model
        is_batch_first = not any(module.time_first for module in self._modules)
        needs_profile = self._last_position_only and profile.cached_calls is None and is_batch_first

        def store_output(output: Tensor) -> Tensor:
            cache = None
            if profile.cached_calls is None or len(self._caches) in profile.cached_calls:
                cache = output.new_zeros(*self._tokens.shape, *output.shape[2:])
                cache[:, : tokens.shape[1]] = output
            self._caches.append(cache)
            return tracker.on_output(output) if needs_profile else output

        tracker = _ReadTracker()
        tracking = tracker if needs_profile else nullcontext()
        with intercept_modules(model, self._modules, tracker.on_input, store_output), tracking:
            logits = model.forward(tokens, shape)
        if needs_profile:
            sizes = [0 if cache is None else cache.nbytes for cache in self._caches]
            profile.cached_calls = tracker.read_calls
            profile.compression = sum(sizes) / max(sum(sizes[index] for index in tracker.read_calls), 1)
            self._caches = [cache if index in tracker.read_calls else None for index, cache in enumerate(self._caches)]
        return logits

    def _forward_step(self, tokens: Tensor, shape: tuple[int, ...] | None) -> Tensor:
        model = self._backend.model
        mode = _LastPositionMode(self._last_positions, tokens.shape[1])
        caches = iter(self._caches)

        def update_cache(output: Tensor) -> Tensor:
            if (cache := next(caches)) is None:
                return mode.broadcast(output)
            cache[mode.indices] = output[:, 0]
            filled = cache[:, : tokens.shape[1]]
            return filled if self._last_position_only else filled.clone(memory_format=torch.contiguous_format)

        hooks = intercept_modules(model, self._modules, mode.select_last, update_cache)
        with hooks, mode if self._last_position_only else nullcontext():
            return model.forward(tokens, shape)

    def _select_sequences(self, rows: Tensor) -> None:
        super()._select_sequences(rows)
        for index, cache in enumerate(self._caches):
            self._caches[index] = None if cache is None else cache.index_select(0, rows)


class _ReadTracker(TorchFunctionMode):
    """Records the hooked outputs that are read by anything other than a sum or another hooked module."""

    def __init__(self) -> None:
        self.read_calls: set[int] = set()
        self._outputs: list[Tensor] = []  # Referenced, so that no other tensor gets the same id.
        self._call_by_id: dict[int, int] = {}
        self._is_in_module = False

    def on_input(self, hidden: Tensor) -> Tensor:
        self._is_in_module = True
        return hidden

    def on_output(self, output: Tensor) -> Tensor:
        self._call_by_id[id(output)] = len(self._outputs)
        self._is_in_module = False
        self._outputs.append(output)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_ignored = self._is_in_module or func in _SUMS or (func is F.dropout and result is args[0])
        if not is_ignored and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            input_ids = self._call_by_id.keys() & map(id, tree_leaves((args, kwargs)))
            self.read_calls.update(self._call_by_id[input_id] for input_id in input_ids)
        return result


class _LastPositionMode(TorchFunctionMode):
    """Computes causal attention and sums at each row's last position, and broadcasts the result to all positions."""

    def __init__(self, last_positions: Tensor, length: int) -> None:
        self.indices = torch.arange(len(last_positions), device=last_positions.device), last_positions
        self._shape = len(last_positions), length
        self._mask = torch.arange(length, device=last_positions.device) <= last_positions[:, None, None, None]

    def select_last(self, tensor: Tensor) -> Tensor:
        return tensor[:, :1] if tensor.stride(1) == 0 else tensor[self.indices][:, None]

    def broadcast(self, tensor: Tensor) -> Tensor:
        return tensor.expand(*self._shape, *tensor.shape[2:])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SUMS and all(isinstance(operand, Tensor) and operand.shape[:-1] == self._shape for operand in args):
            if any(operand.stride(1) == 0 for operand in args):
                return self.broadcast(func(*map(self.select_last, args), **kwargs))
        elif func is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("is_causal"):
            queries, keys, values = args
            if queries.ndim == 4 and queries.shape[::2] == self._shape:
                if self._mask.dtype == torch.bool:
                    self._mask = to_additive_mask(self._mask, queries.dtype)
                query = self.select_last(queries.transpose(1, 2)).transpose(1, 2)
                output = func(query, keys, values, **kwargs | {"is_causal": False, "attn_mask": self._mask})
                return self.broadcast(output.transpose(1, 2)).transpose(1, 2)
        return func(*args, **kwargs)
