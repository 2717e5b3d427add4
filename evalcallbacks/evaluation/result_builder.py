"""Aggregates graded rows into a `Result`, with an estimate of each metric overall and by item type."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import UNMEASURED, Estimate, Metric, Result, Row
from evalcallbacks.stats.columns import Column, extract_column
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.tasks.base import Graded, Task

#: The rounding error by which a score may exceed its metric's bounds.
BOUNDS_TOLERANCE = 1e-6


class ResultBuilder:
    """Builds the results of one task."""

    def __init__(self, task: Task, tokenizer_fingerprint: str) -> None:
        self.task = task
        self.fingerprint = task.fingerprint() | {"tokenizer": tokenizer_fingerprint}
        self._questions = task.questions()

    def build_result(self, outputs: Any) -> Result:
        """Grade the `outputs` of `Task.run`, and aggregate the scores."""
        task = self.task
        graded = task.grade(outputs)
        graded = graded if isinstance(graded, Graded) else Graded(graded)
        rows = _validate_rows(task, graded.items)
        codes: dict[str, int] = {}
        types = np.array(
            [-1 if row.get("type") is None else codes.setdefault(str(row["type"]), len(codes)) for row in rows]
        )
        metrics: dict[str, Estimate] = {}
        by_type: dict[str, dict[str, Estimate]] = {name: {} for name in codes}
        for metric in task.metrics:
            scores = _extract_scores(task, metric, rows)
            metrics[metric.name] = _estimate_subset(metric, scores, slice(None)) if len(scores.rows) else UNMEASURED
            for name, indices in zip(codes, _group_indices(types[scores.rows], len(codes)), strict=True):
                if len(indices):
                    by_type[name][metric.name] = _estimate_subset(metric, scores, indices)
        cut_off = [row["cut_off"] for row in rows if "cut_off" in row]
        return Result(
            task.name,
            tuple(task.metrics),
            metrics,
            by_type,
            rows,
            self._questions if len(self._questions) == len(rows) else [],
            self.fingerprint,
            truncated=sum(bool(row.get("truncated")) for row in rows),
            cut_off=sum(cut_off) / len(cut_off) if cut_off else None,
            details=graded.details,
            warnings=graded.warnings,
        )

    def build_failed_result(self, error: Exception) -> Result:
        """Return a result with NaN metrics that records `error`."""
        metrics = {metric.name: UNMEASURED for metric in self.task.metrics}
        message = f"{type(error).__name__}: {error}"
        return Result(self.task.name, tuple(self.task.metrics), metrics, fingerprint=self.fingerprint, error=message)


def _validate_rows(task: Task, graded: Any) -> list[Row]:
    name = task.metrics[0].name
    rows = [] if graded is None or isinstance(graded, Mapping) else list(graded)
    if not all(isinstance(row, dict) for row in rows) or not any(name in row for row in rows):
        raise SetupError(f'{task.name}: `grade` must return one dict per item, such as [{{"{name}": 1.0}}, ...].')
    return rows


def _extract_scores(task: Task, metric: Metric, rows: list[Row]) -> Column:
    try:
        column = extract_column(metric, rows)
    except (TypeError, ValueError, KeyError) as error:
        keys = " and ".join(f'"{name}"' for name in (metric.name, metric.weight) if name)
        raise SetupError(f"{task.name}: `grade` must return a number for {keys} in each item ({error!r}).") from error
    if metric.bounds is not None:
        low, high = metric.bounds
        is_out_of_bounds = (column.scores < low - BOUNDS_TOLERANCE) | (column.scores > high + BOUNDS_TOLERANCE)
        if is_out_of_bounds.any():
            raise SetupError(
                f'{task.name}: `grade` returned {column.scores[is_out_of_bounds][0]:g} for "{metric.name}", outside '
                f"bounds=({low:g}, {high:g}). Rescale the scores or change `bounds`."
            )
    return column


def _group_indices(type_codes: Any, type_count: int) -> list[Any]:
    """Return the item indices of each type. It sorts once, because there may be as many types as items."""
    order = np.argsort(type_codes, kind="stable")
    return np.split(order, np.searchsorted(type_codes[order], np.arange(type_count)))[1:]


def _estimate_subset(metric: Metric, column: Column, indices: Any) -> Estimate:
    weights, groups = (None if array is None else array[indices] for array in (column.weights, column.groups))
    return estimate_metric(metric, column.scores[indices], weights=weights, groups=groups)
