"""Infers the `max_length` of a run's evaluations from its training data, once per run.

A model that trains on packed fixed-length batches is evaluated at that length, even if its context length is larger.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from evalcallbacks.engine.planning.spans import DEFAULT_WINDOW
from evalcallbacks.training.batch_statistics import TokenBatch

#: Data is packed if this fraction of its rows has the full length...
MIN_FULL_ROW_FRACTION = 0.9
#: ...or, in batches of one width, if this fraction of the positions is not padding.
MIN_FILL_FRACTION = 0.95
#: A lone row counts as a packed block only at a multiple of this length.
BLOCK_SIZE_MULTIPLE = 32
#: Text can also end in a repeated token, so a shorter repeat is not padding.
MIN_PADDING_LENGTH = 3
IGNORE_INDEX = -100


@dataclass(frozen=True)
class LengthSample:
    """What one rank knows of the training data before the first step.

    Args:
        row_lengths: Of the rows of the batches fetched so far, without padding.
        widths: Of those batches.
        example_lengths: Of a sample of the whole dataset, without padding; empty if it cannot be read.
        has_mask: Whether the batches have an attention mask.
        target_token_count: 1 if a row ends with a token that is only a target, else 0.
    """

    row_lengths: list[int]
    widths: list[int]
    example_lengths: list[int]
    has_mask: bool
    target_token_count: int

    @classmethod
    def from_batches(cls, batches: Sequence[TokenBatch], example_lengths: list[int]) -> Self:
        """Create the sample from the fetched batches and the lengths of the stored examples."""
        first = batches[0]
        row_lengths = [length for batch in batches for length in _get_row_lengths(batch)]
        if set(example_lengths) == {first.ids.shape[1]} and min(row_lengths) < first.ids.shape[1]:
            example_lengths = []  # The examples are stored with their padding.
        widths = [batch.ids.shape[1] for batch in batches]
        return cls(
            row_lengths, widths, example_lengths, first.attention_mask is not None, int(not first.is_model_input)
        )


@dataclass(frozen=True)
class LengthLimit:
    """The inferred `max_length` (None keeps the model's), and the model's context length at that time."""

    max_length: int | None
    capacity: int | None


def choose_limit(samples: Sequence[LengthSample], capacity: int | None) -> LengthLimit:
    """Infer the limit from the samples of all ranks. `capacity` is the model's context length, if it is known."""
    if not samples:
        return LengthLimit(None, capacity)
    example_lengths = [length for sample in samples for length in sample.example_lengths]
    row_lengths = [length for sample in samples for length in sample.row_lengths]
    widths = {width for sample in samples for width in sample.widths}
    lengths = example_lengths or row_lengths
    max_row_length = max(lengths)
    if len(lengths) == 1 and not example_lengths:
        is_packed = not samples[0].has_mask and (capacity is None or max_row_length % BLOCK_SIZE_MULTIPLE <= 1)
    elif lengths.count(max_row_length) >= MIN_FULL_ROW_FRACTION * len(lengths):
        is_packed = True
    else:
        is_packed = len(widths) == 1 and sum(lengths) >= MIN_FILL_FRACTION * max(max_row_length, *widths) * len(lengths)
        max_row_length = max(max_row_length, *widths) if is_packed else max_row_length
    if capacity is not None and is_packed and max_row_length >= capacity:
        return LengthLimit(capacity, capacity)
    if is_packed or (example_lengths and capacity is None):
        return LengthLimit(max(max_row_length - samples[0].target_token_count, 2), capacity)
    return LengthLimit(DEFAULT_WINDOW if capacity is None else None, capacity)


def restore_limit(saved: Mapping[str, Any], capacity: int | None) -> LengthLimit:
    """Return the limit of the run that saved the batch state `saved`."""
    if "length_limit" in saved:
        max_length = saved["length_limit"]["max_length"]
        if max_length is not None and max_length == saved["length_limit"]["capacity"]:
            max_length = capacity or max_length  # The model's block size may have been raised.
    elif capacity is None:
        max_length = max(saved.get("limits", [saved["longest"]]), default=0) or None
    else:
        # Version 0.1 saves no limit. If all batches had one width, that width divides the token count.
        length = saved["longest"]
        width = next((width for width in (length, length + 1) if length and saved["tokens"] % width == 0), 0)
        is_packed = width > 0 and saved.get("limits", [length]) == [length]
        max_length = (capacity if width >= capacity else max(length, 2)) if is_packed else None
    return LengthLimit(max_length and min(max_length, capacity or max_length), capacity)


def _get_row_lengths(batch: TokenBatch) -> list[int]:
    """Without a mask, padding shows as trailing ignored labels, or as a repeated last token that rows share."""
    if batch.attention_mask is not None:
        lengths: list[int] = batch.attention_mask.count_nonzero(dim=1).tolist()
        return lengths
    width = batch.ids.shape[1]
    last_ids = batch.ids[:, -1:]
    repeat_counts = _count_trailing(batch.ids == last_ids)
    is_padding = batch.ids == last_ids[repeat_counts.argmax()]
    for labels in batch.others:
        if labels.dtype == batch.ids.dtype:
            is_padding |= (labels == IGNORE_INDEX).to(is_padding.device)
    return [
        width - count if MIN_PADDING_LENGTH <= count < width else width
        for count in _count_trailing(is_padding).tolist()
    ]


def _count_trailing(flags: torch.Tensor) -> torch.Tensor:
    return flags.flip(1).long().cumprod(dim=1).sum(dim=1)
