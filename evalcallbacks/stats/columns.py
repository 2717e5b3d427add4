"""Converts graded rows to NumPy arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalcallbacks.schema import Metric

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]
Labels = Sequence[Any] | NDArray[Any]


class Column(NamedTuple):
    """One metric's values in the rows that have it. `rows` holds their indices; `groups` is None if ungrouped."""

    scores: Floats
    weights: Floats | None
    groups: Codes | None
    rows: Codes


def extract_column(metric: Metric, rows: Sequence[Mapping[str, Any]]) -> Column:
    """Extract the scores, weights and groups of `metric`. None, the JSON encoding of NaN, becomes NaN.

    >>> extract_column(Metric("right"), [{"right": True}, {}, {"right": None}]).scores.tolist()
    [1.0, nan]
    """
    name = metric.name
    indices = [index for index, row in enumerate(rows) if name in row]
    graded = rows if len(indices) == len(rows) else [rows[index] for index in indices]
    scores = np.array([row[name] for row in graded], dtype=float)
    weights = None if metric.weight is None else np.array([row[metric.weight] for row in graded], dtype=float)
    labels = [row.get("group") for row in graded]
    groups = None if labels.count(None) == len(labels) else encode_groups(labels)
    return Column(scores, weights, groups, np.array(indices, dtype=np.intp))


def encode_groups(labels: Labels) -> Codes:
    """Encode group labels as small integers. Each item labeled None or NaN forms its own group.

    >>> encode_groups(["b", None, "b", None]).tolist()
    [0, 1, 0, 3]
    """
    if isinstance(labels, np.ndarray):
        if labels.dtype.kind in "iu" and labels.size and labels.min() >= 0 and labels.max() < 64 * labels.size:
            return labels.astype(np.intp, copy=False)
        labels = labels.tolist()
    first_indices: dict[Any, int] = {}
    if set(map(type, labels)) <= {str, int}:  # No label is missing, so no Python-level loop is needed.
        return np.array(list(map(first_indices.setdefault, labels, range(len(labels)), strict=True)), dtype=np.intp)
    codes = [
        index
        if label is None or (isinstance(label, float) and math.isnan(label))
        else first_indices.setdefault(label, index)
        for index, label in enumerate(labels)
    ]
    return np.array(codes, dtype=np.intp)
