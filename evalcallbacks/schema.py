"""The value types that all layers share."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Row = dict[str, Any]


class Estimate(NamedTuple):
    """A value with its 95% confidence interval. All fields are NaN if the metric could not be measured.

    Args:
        value: The point estimate.
        low: The lower bound of the interval.
        high: The upper bound of the interval.
    """

    value: float
    low: float
    high: float


UNMEASURED = Estimate(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Metric:
    """The definition of one metric of a task.

    Args:
        name: The key of the score in each graded item, and the second part of the tag `<task>/<metric>`.
        higher_is_better: False for a loss.
        chance: The score of a random baseline, if known.
        bounds: The minimum and maximum score. If None, and `higher_is_better`, scores in [0, 1] are treated as a rate.
        weight: The key of each graded item's weight, such as its byte count.
        geometric: Use the geometric mean, as perplexity does.
        max_missing: The maximum fraction of NaN scores to ignore. Above it, the metric is NaN.
    """

    name: str
    higher_is_better: bool = True
    chance: float | None = None
    bounds: tuple[float, float] | None = None
    weight: str | None = None
    geometric: bool = False
    max_missing: float = 0.0


@dataclass(frozen=True)
class Result:
    """The scores of one task on one set of weights.

    Args:
        task: The task name.
        definitions: The metric definitions. The first is the main metric.
        metrics: The estimate of each metric over all items.
        by_type: The estimates for each item `type`.
        items: One graded row per item, in input order.
        questions: Each item's prompt and expected answer, in the same order. Empty if the task provides none.
        fingerprint: Identifies the items, settings, template and tokenizer. Comparable results have equal ones.
        truncated: The number of items whose context was left-truncated.
        cut_off: The fraction of completions that reached the token limit. None if the task does not generate.
        seconds: The time for which the task blocked training.
        details: Additional JSON-serializable data about the evaluation.
        warnings: Caveats to display with the scores.
        error: The error message if the task failed. `metrics` are then NaN, and `items` is empty.
        max_length: The input length limit in tokens. None if there was no limit or it was not recorded.
    """

    task: str
    definitions: Sequence[Metric]
    metrics: dict[str, Estimate]
    by_type: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    items: list[Row] = field(default_factory=list, repr=False)
    questions: list[Row] = field(default_factory=list, repr=False)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    truncated: int = 0
    cut_off: float | None = None
    seconds: float = 0.0
    details: Row = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    max_length: int | None = None

    @property
    def main(self) -> Metric:
        """The main metric."""
        return self.definitions[0]

    def tag(self, metric: str) -> str:
        """Return the logged tag of `metric`."""
        return f"{self.task}/{metric}"


@dataclass(frozen=True)
class Record:
    """A result with the step, training token count, learning rate and Unix time at which it was measured."""

    step: int
    result: Result
    tokens: int | None = None
    learning_rate: float | None = None
    time: float = field(default_factory=time.time, compare=False)
