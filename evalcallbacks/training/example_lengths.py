"""Reads the lengths of training examples that a loader holds in memory.

It never iterates a loader and calls no `__getitem__` or `collate_fn` of the user's: each may advance a random generator
or a stream, which would change the training run.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, default_convert

from evalcallbacks.training.batch_statistics import TokenBatch
from evalcallbacks.utils.introspection import has_base_class_named

MAX_SAMPLED_EXAMPLES = 1024
MAX_COMPARED_ROWS = 32

Rows = list[np.ndarray[Any, Any]]


def read_example_lengths(loader: Any, first_batch: TokenBatch) -> list[int]:
    """Return the unpadded lengths of evenly spaced examples, in any order; empty if they cannot be read."""
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    has_default_collation = not isinstance(loader, DataLoader) or loader.collate_fn in (
        default_collate,
        default_convert,
    )
    rows = _read_rows(dataset)
    if rows and has_default_collation:
        return [len(row) for row in rows]
    # User code may crop or pack the examples. They count only if the first batch contains a complete one.
    batch_rows = _get_rows({"input_ids": first_batch.ids, "attention_mask": first_batch.attention_mask})
    for examples in [rows] if rows else map(_read_rows, getattr(dataset, "__dict__", {}).values()):
        extra_token_counts = [
            len(example) - len(row)
            for row in batch_rows[:MAX_COMPARED_ROWS]
            for example in examples
            if _is_padded_copy(row, example)
        ]
        if extra_token_counts:
            target_token_count = max(0, *extra_token_counts)
            return [len(example) - target_token_count for example in examples]
    return []


def _read_rows(dataset: Any) -> Rows:
    indices: Sequence[int] | None = None
    while type(dataset) is Subset:
        indices = (
            dataset.indices if indices is None else [dataset.indices[index] for index in _subsample_indices(indices)]
        )
        dataset = dataset.dataset
    if type(dataset).__module__.startswith("datasets.") and has_base_class_named(dataset, "Dataset"):
        dataset = dataset.with_format(None)  # Without the user's transform.
    elif type(dataset) not in (list, tuple, torch.Tensor, TensorDataset) or getattr(dataset, "ndim", 2) < 2:
        return []
    rows = []
    for index in _subsample_indices(range(len(dataset)) if indices is None else indices):
        if not (example_rows := _get_rows(dataset[index])):
            return []
        rows += example_rows
    return rows


def _subsample_indices(indices: Sequence[int]) -> list[int]:
    positions = np.linspace(0, len(indices) - 1, min(len(indices), MAX_SAMPLED_EXAMPLES), dtype=int)
    return [int(indices[position]) for position in positions.tolist()]


def _get_rows(example: Any) -> Rows:
    """The token ids, without padding, of an example or of each row of a pre-collated batch."""
    mask = None
    if isinstance(example, Mapping):
        mask = example.get("attention_mask")
        parts = [example["input_ids"]] if "input_ids" in example else list(example.values())
    elif isinstance(example, list | tuple) and example and not isinstance(example[0], int):
        parts = list(example)
    else:
        parts = [example]
    matrices = [matrix for matrix in map(_to_matrix, parts) if matrix is not None and matrix.dtype.kind in "iu"]
    if not matrices:
        return []
    ids = max(matrices, key=lambda matrix: matrix.shape[1])
    mask = _to_matrix(mask)
    if mask is None or mask.shape != ids.shape:
        return list(ids)
    return [row[row_mask != 0] for row, row_mask in zip(ids, mask, strict=True)]


def _to_matrix(value: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], int):
        value = np.array(value)
    return np.atleast_2d(value) if isinstance(value, np.ndarray) and value.ndim in (1, 2) else None


def _is_padded_copy(batch_row: np.ndarray[Any, Any], example: np.ndarray[Any, Any]) -> bool:
    """The example may have one more token, which the batch holds as a target."""
    length = min(len(batch_row), len(example))
    if length == 0 or len(example) > len(batch_row) + 1 or example[0] != batch_row[0]:
        return False
    return np.array_equal(batch_row[:length], example[:length]) and len(set(batch_row[length:].tolist())) <= 1
