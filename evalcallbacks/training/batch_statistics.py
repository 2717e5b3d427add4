"""Statistics of the training batches: the tokens seen, and the largest number of tokens in one batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from evalcallbacks.engine.model.distributed import DistributedContext

_TOKEN_TYPES = (torch.int64, torch.int32)


class TokenBatch(NamedTuple):
    """The token tensors of one training batch.

    Args:
        ids: The widest integer matrix.
        attention_mask: Zero at padding positions, if the batch has one.
        others: The other matrices with the shape of `ids`, such as the labels.
        is_model_input: False for a lone unnamed tensor, which usually holds the inputs and one more target token.
    """

    ids: torch.Tensor
    attention_mask: torch.Tensor | None
    others: list[torch.Tensor]
    is_model_input: bool


class BatchStatistics:
    """Counts training tokens. After the first batch it never synchronizes with the device: mask sums stay there.

    Args:
        replica_count: The number of different batches per step.
        state: What `state_dict` returned, to resume a run.
    """

    def __init__(self, replica_count: int = 1, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self.max_sequence_length: int = state.get("longest", 0)
        #: Including padding.
        self.max_batch_tokens: int = state.get("largest", 0)
        self._replica_count = replica_count
        self._synchronized_tokens: int = state.get("tokens", 0)
        #: This rank's tokens since `synchronize`.
        self._local_tokens: int | torch.Tensor = 0
        self._has_seen_batch = False
        self._mask_index: int | None = None

    @property
    def tokens(self) -> int:
        """The tokens seen, without padding. Since `synchronize`, every replica is assumed to have seen as many."""
        return self._synchronized_tokens + int(self._local_tokens) * self._replica_count

    def measure_batch(self, batch: Any) -> TokenBatch | None:
        """Update the maximum sizes, and return the batch's token tensors."""
        if (token_batch := parse_batch(batch)) is None:
            return None
        row_count, width = token_batch.ids.shape
        self.max_batch_tokens = max(self.max_batch_tokens, row_count * width)
        self.max_sequence_length = max(self.max_sequence_length, width if token_batch.is_model_input else width - 1)
        if token_batch.attention_mask is None:
            if not self._has_seen_batch:
                self._mask_index = _find_unnamed_mask(token_batch)
            if self._mask_index is not None and self._mask_index < len(token_batch.others):
                token_batch = token_batch._replace(attention_mask=token_batch.others[self._mask_index])
        self._has_seen_batch = True
        return token_batch

    def count_tokens(self, batch: Any) -> None:
        """Add a batch that has been trained on."""
        if (token_batch := self.measure_batch(batch)) is not None:
            mask = token_batch.attention_mask
            # Not `sum`: the mask of a packed row may number its documents.
            token_count = token_batch.ids.numel() if mask is None else mask.count_nonzero()
            self._local_tokens = self._local_tokens + token_count

    def synchronize(self, ranks: DistributedContext) -> None:
        """Combine the statistics of all ranks. Call it on every rank."""
        local = (int(self._local_tokens), self.max_sequence_length, self.max_batch_tokens)
        token_counts, sequence_lengths, batch_sizes = zip(*ranks.all_gather(local), strict=True)
        # Under tensor parallelism several ranks see the same batch.
        self._synchronized_tokens += sum(token_counts) * self._replica_count // ranks.world_size
        self._local_tokens = 0
        self.max_sequence_length = max(sequence_lengths)
        self.max_batch_tokens = max(batch_sizes)

    def state_dict(self) -> dict[str, Any]:
        """Return plain data for a checkpoint."""
        return {"tokens": self.tokens, "longest": self.max_sequence_length, "largest": self.max_batch_tokens}


def parse_batch(batch: Any) -> TokenBatch | None:
    """Find the token tensors by shape and name only. Return None if the batch has none."""
    matrices = _find_matrices(batch, "")
    widths = [
        tensor.shape[1] if tensor.dtype in _TOKEN_TYPES and name != "attention_mask" else 0 for name, tensor in matrices
    ]
    if not any(widths):
        return None
    # The widest, as a label or a length may come first.
    ids_name, ids = matrices.pop(widths.index(max(widths)))
    same_shape = [(name, tensor) for name, tensor in matrices if tensor.shape == ids.shape]
    mask = next((tensor for name, tensor in same_shape if name == "attention_mask"), None)
    others = [tensor for name, tensor in same_shape if name != "attention_mask"]
    has_targets = any(tensor.dtype in _TOKEN_TYPES for tensor in others)
    return TokenBatch(ids, mask, others, ids_name == "input_ids" or has_targets)


def _find_matrices(batch: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    """The 2-D tensors of a nested batch, each with its key ("" if it has none)."""
    if isinstance(batch, torch.Tensor):
        return [(name, batch)] if batch.ndim == 2 else []
    if isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], int | float):
            return []
        entries = list(zip(getattr(batch, "_fields", None) or [""] * len(batch), batch, strict=True))
    elif isinstance(batch, Mapping):
        keys = ("input_ids", "labels", "attention_mask") if "input_ids" in batch else batch.keys()
        entries = [(key, batch[key]) for key in keys if key in batch]
    elif dataclasses.is_dataclass(batch):
        entries = [(field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch)]
    else:
        return []
    return [matrix for key, part in entries for matrix in _find_matrices(part, key)]


def _find_unnamed_mask(batch: TokenBatch) -> int | None:
    """The index in `others` of a 0/1 matrix that is 0 only at one token id. A loss mask also covers prompt tokens."""
    if not batch.ids.numel() or batch.ids.max() <= 1:
        return None
    for index, tensor in enumerate(batch.others):
        is_binary = bool(((tensor == 0) | (tensor == 1)).all()) and bool(tensor.any(dim=1).all())
        if is_binary and len(batch.ids[(tensor == 0).to(batch.ids.device)].unique()) <= 1:
            return index
    return None
