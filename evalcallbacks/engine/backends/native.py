"""The native backend: tree attention over packed prefix trees, and decoding with a key-value cache."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evalcallbacks.engine.backends.base import Backend, Decoder, get_even_chunk_size, split_range
from evalcallbacks.engine.backends.kv_cache import CacheAdapter, KeyValueCache, PrefixCache, StaticKeyValueCache
from evalcallbacks.engine.backends.transformers_adapter import find_adapter
from evalcallbacks.engine.model.lm_head import LMHead, Logits
from evalcallbacks.engine.model.runner import ModelRunner, copy_to_device
from evalcallbacks.engine.planning.batches import PackedBatch, plan_packed_batches
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Tokens, get_common_prefix_length

#: Attention also processes the masked tokens of the other samples in a row, so their number is limited.
MAX_SAMPLES_PER_ROW = 16
#: A shorter prefix of all prompts does not justify a separate forward pass.
MIN_SHARED_PREFIX_LENGTH = 8


class NativeBackend(Backend[PackedBatch]):
    """Runs the model through its `CacheAdapter`."""

    name = "native"
    has_decoding_assumptions = False

    def __init__(self, model: ModelRunner, head: LMHead, adapter: CacheAdapter) -> None:
        super().__init__(model, head)
        self.adapter = adapter
        self.max_length = adapter.longest

    @classmethod
    def build_variants(cls, model: ModelRunner, head: LMHead, probe_tokens: Tensor) -> list[Backend]:
        adapter = find_adapter(model.spec)
        return [] if adapter is None else [cls(model, head, adapter)]

    def plan_batches(self, tree: PrefixTree, limits: BatchLimits) -> Iterable[PackedBatch]:
        return plan_packed_batches(tree, limits)

    def build_scorer(self, limits: BatchLimits) -> Callable[[PackedBatch], Logits]:
        caches: dict[tuple[int, ...], KeyValueCache] = {}

        def score_batch(batch: PackedBatch) -> Logits:
            slots = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
            mask = (slots <= slots[:, None]) & (slots[:, None] < batch.subtree_ends[:, None, None, :])
            cache = None
            if batch.prefix:
                if batch.prefix not in caches:
                    caches.clear()
                    caches[batch.prefix] = KeyValueCache(1, len(batch.prefix))
                    self.fill_prefix(caches[batch.prefix], batch.prefix, limits)
                cache = PrefixCache(caches[batch.prefix])
                mask = F.pad(mask, (len(batch.prefix), 0), value=True)
            return self.run_adapter(batch.tokens, batch.positions, mask, cache, batch.logit_indices, limits)

        return score_batch

    def build_decoder(self, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits) -> Decoder:
        return CachedDecoder(self, prompts, samples, steps, limits)

    def get_decode_batch_shape(self, length: int, samples: int, steps: int, limits: BatchLimits) -> tuple[int, int]:
        samples = get_even_chunk_size(samples, min(MAX_SAMPLES_PER_ROW, limits.max_cached_tokens // steps))
        row_count = min(limits.max_cached_tokens // (length + samples * steps), limits.max_tokens // samples)
        return max(row_count, 1), samples

    def run_adapter(
        self,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: KeyValueCache | None,
        logit_indices: Tensor,
        limits: BatchLimits,
    ) -> Logits:
        """Run one forward pass, advance `cache`, and return the logits at `logit_indices`."""
        forward = partial(self.adapter.forward, tokens, positions, mask, cache)
        logits = self.compute_logits(lambda _: self.model.run(forward), logit_indices, limits)
        if cache is not None:
            cache.advance(tokens.shape[1])
        return logits

    def fill_prefix(self, cache: KeyValueCache, prefix: Sequence[int], limits: BatchLimits) -> None:
        """Write the keys and values of `prefix` to every row of the empty `cache`."""
        tokens = copy_to_device(np.array([prefix], dtype=np.int64), self.model.device)
        slots = torch.arange(len(prefix), device=tokens.device)
        for chunk in split_range(0, len(prefix), limits.max_tokens):
            mask = slots[: chunk.stop] <= slots[None, None, chunk, None]
            self.run_adapter(tokens[:, chunk], slots[None, chunk], mask, cache, slots[:1], limits)


class CachedDecoder(Decoder):
    """Uses one row per prompt: the shared prefix, padding, the rest of the prompt, then the samples of each step.

    The keys and values of a prompt are stored once for all its samples.
    """

    def __init__(
        self, backend: NativeBackend, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits
    ) -> None:
        self._backend = backend
        self._samples = samples
        self._limits = limits
        self._prefix = _find_shared_prefix(prompts)
        prefix_length = len(self._prefix)
        self._length = max(map(len, prompts))
        capacity = -(-(self._length + samples * (steps - 1)) // limits.pad_to_multiple_of) * limits.pad_to_multiple_of
        tokens, positions, filled = grid = np.zeros((3, len(prompts), self._length), dtype=np.int64)
        filled[:, :prefix_length] = 1
        for row, prompt in enumerate(prompts):
            suffix = np.s_[row, self._length - len(prompt) + prefix_length :]
            tokens[suffix] = prompt[prefix_length:]
            positions[suffix] = np.arange(prefix_length, len(prompt))
            filled[suffix] = 1
        self._tokens, self._prompt_positions, self._filled = copy_to_device(grid, backend.model.device)
        self._slots = torch.arange(capacity, device=backend.model.device)
        self._cache = KeyValueCache(len(prompts), capacity)
        sample_indices = torch.arange(samples, device=backend.model.device)
        own_sample = self._slots[: capacity - self._length] % samples == sample_indices[:, None]
        in_prompt = self._filled.bool()[:, None, None].expand(-1, 1, samples, -1)
        self._visible = torch.cat([in_prompt, own_sample.expand(len(prompts), 1, -1, -1)], dim=3)
        self._positions = self._prompt_positions[:, -1:].repeat(1, samples)
        self._logit_indices = torch.arange(len(prompts) * samples, device=backend.model.device)

    def prefill(self) -> Logits:
        backend = self._backend
        rows = self._cache.rows
        if self._prefix:
            backend.fill_prefix(self._cache, self._prefix, self._limits)
        for chunk in split_range(len(self._prefix), self._length, self._limits.max_tokens // rows):
            keys = self._slots[: chunk.stop]
            queries = self._slots[chunk, None]
            mask = (keys <= queries) & self._filled[:, None, None, : chunk.stop].bool() | (keys == queries)
            last = (self._logit_indices[:rows] + 1) * len(queries) - 1
            tokens = self._tokens[:, chunk].contiguous()
            positions = self._prompt_positions[:, chunk].contiguous()
            logits = backend.run_adapter(tokens, positions, mask, self._cache, last, self._limits)
        return logits

    def use_static_shapes(self) -> None:
        self._cache = StaticKeyValueCache(self._cache, self._samples, self._slots.device)

    def decode_step(self, tokens: Tensor) -> Logits:
        cache = self._cache
        self._positions += 1
        if isinstance(cache, StaticKeyValueCache):
            mask = self._visible & (self._slots <= cache.write_indices[:, None])
        else:
            mask = self._visible[..., : cache.length + self._samples]
        logit_indices = self._logit_indices[: tokens.numel()]
        return self._backend.run_adapter(tokens, self._positions, mask, cache, logit_indices, self._limits)

    def select_rows(self, prompts: Tensor) -> None:
        self._cache.select_rows(prompts)
        self._visible = self._visible[prompts]
        self._positions = self._positions[prompts]


def _find_shared_prefix(prompts: Sequence[Tokens]) -> list[int]:
    """Return the common proper prefix of all prompts, if it is long enough for a separate forward pass."""
    prefix = prompts[0].tobytes() if len(prompts) > 1 else b""
    for prompt in prompts:
        prefix = prefix[: get_common_prefix_length(prefix, prompt[:-1].tobytes())]
        if len(prefix) < MIN_SHARED_PREFIX_LENGTH * prompt.itemsize:
            return []
    return list(prompts[0][: len(prefix) // prompts[0].itemsize].tolist())
