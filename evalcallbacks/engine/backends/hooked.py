"""The hooked backend: prefix sharing for an unmodified model, whose position-wise modules process each token once.

Hooks reduce the input of such a module to the distinct positions, and expand its output again. Attention, and any
other operation that mixes positions, runs unchanged on right-padded rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from evalcallbacks.engine.backends.activation_cache import ActivationCacheDecoder, ActivationProfile
from evalcallbacks.engine.backends.base import Backend, Decoder
from evalcallbacks.engine.backends.plain import PlainBackend
from evalcallbacks.engine.backends.position_wise import (
    PositionWiseModule,
    find_position_wise_modules,
    intercept_modules,
)
from evalcallbacks.engine.model.lm_head import LMHead, Logits
from evalcallbacks.engine.model.runner import ModelRunner
from evalcallbacks.engine.planning.batches import PaddedBatch, plan_padded_batches
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Tokens


class HookedBackend(PlainBackend):
    """Hooks the position-wise modules that it finds on `probe_tokens`. `activation_cache.py` has its decoder."""

    name = "hooked"

    def __init__(self, model: ModelRunner, head: LMHead, probe_tokens: Tensor, last_position_only: bool) -> None:
        super().__init__(model, head)
        self._probe_tokens = probe_tokens
        self._last_position_only = last_position_only
        self._modules: list[PositionWiseModule] = []
        self._profile = ActivationProfile()
        self._is_prepared = False

    @classmethod
    def build_variants(cls, model: ModelRunner, head: LMHead, probe_tokens: Tensor) -> list[Backend]:
        if model.ranks.sharded:  # Sharded submodules cannot be called individually.
            return []
        return [cls(model, head, probe_tokens, last_position_only) for last_position_only in (True, False)]

    def prepare(self) -> bool:
        if self._is_prepared:
            return False
        self.discover_modules()
        self._is_prepared = True
        return True

    def discover_modules(self) -> bool:
        previous = self._modules
        self._modules = find_position_wise_modules(self.model, self.head, self._probe_tokens)
        self._profile = ActivationProfile()
        return self._modules != previous

    def is_supported(self) -> bool:
        return any(module.has_weight_matrix for module in self._modules)

    def plan_batches(self, tree: PrefixTree, limits: BatchLimits) -> Iterable[PaddedBatch]:
        max_tokens = self.get_max_forward_tokens(limits, 1 if self.model.device.type != "cpu" else 2)
        # Padding skips the hooked modules, so it costs less.
        limits = replace(limits, max_tokens=max_tokens, max_padding=4 * limits.max_padding)
        return plan_padded_batches(tree, limits, group_by_prefix=True)

    def build_scorer(self, limits: BatchLimits) -> Callable[[PaddedBatch], Logits]:
        modules = [module for module in self._modules if module.has_weight_matrix]

        def forward(batch: PaddedBatch, shape: tuple[int, ...] | None) -> Tensor:
            with intercept_modules(
                self.model,
                modules,
                lambda hidden: hidden.flatten(0, 1).index_select(0, batch.slot_by_node)[None],
                lambda output: output[0].index_select(0, batch.node_by_slot).unflatten(0, batch.tokens.shape),
            ):
                return self.model.forward(batch.tokens, shape)

        return lambda batch: self.compute_logits(partial(forward, batch), batch.logit_indices, limits)

    def build_decoder(self, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits) -> Decoder:
        return ActivationCacheDecoder(
            self, self._modules, self._last_position_only, self._profile, prompts, samples, steps, limits
        )

    def get_max_decode_tokens(self, limits: BatchLimits) -> int:
        # A training step stores every hooked output. Caching only some of them leaves memory for more tokens.
        cache_factor = limits.max_cached_tokens // limits.max_tokens
        factor = max(cache_factor // 3, min(self._profile.compression, cache_factor), 1)
        return self.get_max_forward_tokens(limits, factor)
