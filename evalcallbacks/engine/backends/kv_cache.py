"""The `CacheAdapter` interface, through which the native backend runs a model, and the key-value caches."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from evalcallbacks.engine.model.weight_casts import get_compute_dtype


class KeyValueCache:
    """The keys and values of earlier tokens, in preallocated slots."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows = rows
        self.capacity = capacity
        self.length = 0  #: The number of filled slots.
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values, `[batch, heads, length, size]`, and return those of all tokens."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate(keys), self._allocate(values)
        all_keys, all_values = self.layers[layer]
        return self._write(all_keys, keys), self._write(all_values, values)

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        """Return the number of filled slots, as transformers' `Cache` does."""
        return self.length

    def advance(self, token_count: int) -> None:
        """Move the write position past the `token_count` slots that a forward pass has filled."""
        self.length += token_count

    def select_rows(self, rows: Tensor) -> None:
        """Drop all rows except those at these indices."""
        self.rows = len(rows)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = keys[rows], values[rows]

    def _allocate(self, template: Tensor) -> Tensor:
        # In a wider dtype than autocast's, attention would cast the whole cache at every step.
        dtype = get_compute_dtype(template.device, template.dtype)
        # Zeros, since a mask does not hide a NaN.
        return template.new_zeros(self.rows, template.shape[1], self.capacity, template.shape[3], dtype=dtype)

    def _write(self, buffer: Tensor, new: Tensor) -> Tensor:
        end = self.length + new.shape[2]
        buffer[:, :, self.length : end] = new  # A single row is a prefix of all rows.
        return buffer[: len(new), :, :end]


class StaticKeyValueCache(KeyValueCache):
    """Continues `source` with static shapes: it writes at device-side indices, and returns all slots."""

    def __init__(self, source: KeyValueCache, tokens_per_step: int, device: torch.device) -> None:
        super().__init__(source.rows, source.capacity)
        self.length = source.length
        self.layers = source.layers
        #: The slots that the next forward pass fills.
        self.write_indices = torch.arange(source.length, source.length + tokens_per_step, device=device)

    def advance(self, token_count: int) -> None:
        self.write_indices += token_count

    def _write(self, buffer: Tensor, new: Tensor) -> Tensor:
        return buffer.index_copy_(2, self.write_indices, new.to(buffer.dtype))


class PrefixCache(KeyValueCache):
    """Prepends the cache of one row to every row of a batch, and stores no new tokens."""

    def __init__(self, prefix: KeyValueCache) -> None:
        super().__init__(1, prefix.capacity)
        self.length = prefix.length
        self.layers = prefix.layers

    def _write(self, buffer: Tensor, new: Tensor) -> Tensor:
        joined = buffer.new_empty(*new.shape[:2], self.length + new.shape[2], new.shape[3])
        joined[:, :, : self.length] = buffer
        joined[:, :, self.length :] = new
        return joined


class CacheAdapter(ABC):
    """Runs a model on given positions, under a given mask, with a cache. A model's `cache_adapter()` returns one."""

    #: The maximum sequence length at which the mask fully determines attention, such as a sliding window's size.
    longest: int | None = None

    @abstractmethod
    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor, cache: KeyValueCache | None) -> Tensor:
        """Return logits `[batch, length, vocab_size]`.

        Args:
            tokens: `[batch, length]`.
            positions: `[batch, length]`, the position ids: each token's index in its own sequence.
            mask: `[batch, 1, length, keys]`, True where a token may attend. It replaces the causal mask. `keys` is the
                length of what `cache.update` returns.
            cache: If given, each attention layer calls `keys, values = cache.update(keys, values, layer)`.
        """


def to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean attention mask to the additive form, which attention otherwise builds in every layer.

    `dtype` is that of the weights; under autocast the mask takes autocast's.
    """
    dtype = get_compute_dtype(mask.device, dtype)
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
