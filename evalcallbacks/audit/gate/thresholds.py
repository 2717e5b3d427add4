"""Parses and validates thresholds, and compares confidence intervals with them."""

import math
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from evalcallbacks.errors import SetupError, format_value
from evalcallbacks.schema import UNMEASURED, Estimate, Metric

Status = Literal["pass", "fail", "undecided", "not measured"]
Direction = Literal["at_least", "at_most"]

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_THRESHOLD = re.compile(rf"(?:(?P<relative>baseline)(?=[-+]|$))?(?:(?P<value>[-+]?{_NUMBER})(?P<percent>%)?)?")


class GateConfigError(SetupError):
    """An invalid entry in the gate config. The caller adds the file and the entry name to the message."""


class Threshold(NamedTuple):
    """A bound on a score. If `is_relative`, `value` is an offset from the baseline's score."""

    direction: Direction
    value: float
    is_relative: bool = False
    is_percent: bool = False

    def __str__(self) -> str:
        text = f"{abs(self.value) if self.is_relative else self.value:g}{'%' * self.is_percent}"
        if self.is_relative:
            text = f"baseline {'-' if self.value < 0 else '+'} {text}" if self.value else "baseline"
        return f"{self.direction.replace('_', ' ')} {text}"

    def get_status(self, estimate: Estimate, baseline: Estimate, change: Estimate) -> Status:
        """Test `estimate`, or `change` if the threshold is relative. A relative percentage refers to `baseline`."""
        scale = abs(baseline.value) if self.is_relative else 1.0
        bound = self.value * scale / 100 if self.is_percent else self.value
        return compare_to_threshold(change if self.is_relative else estimate, **{self.direction: bound})


def parse_threshold(direction: Direction, text: object) -> Threshold:
    """Parse the value of an `at_least` or `at_most` option.

    >>> print(parse_threshold("at_most", "Baseline+5 %"))
    at most baseline + 5%
    """
    compact = re.sub(r"(?<![\d.])\s+|\s+(?![\d.])", "", text).lower() if isinstance(text, str) else ""
    match = _THRESHOLD.fullmatch(re.sub("[\u2212\u2013]", "-", compact))
    if not compact or not match or math.isinf(value := float(match["value"] or 0)):
        raise GateConfigError(
            f"{direction} must be a number with a decimal point and no separators (0.6, 60%), or relative to the "
            f'baseline ("baseline", "baseline - 0.02", "baseline + 5%"), got {format_value(text)}.'
        )
    return Threshold(direction, value, bool(match["relative"]), bool(match["percent"]))


def validate_thresholds(thresholds: tuple[Threshold, ...], metric: Metric) -> None:
    """Raise `GateConfigError` for thresholds that every model, or no model, would pass."""
    required, better = ("at_least", "higher") if metric.higher_is_better else ("at_most", "lower")
    if all(threshold.direction != required for threshold in thresholds):
        raise GateConfigError(f"{better} is better for this metric, so {required} is required.")
    minimum, maximum = metric.bounds or (-math.inf, math.inf)
    for threshold in (threshold for threshold in thresholds if not threshold.is_relative):
        if threshold.is_percent and (minimum, maximum) != (0, 1):
            raise GateConfigError(f'"{threshold}" is a percentage, but the metric is not a rate. Remove the "%".')
        if not minimum <= threshold.value / (100 if threshold.is_percent else 1) <= maximum:
            raise GateConfigError(f'"{threshold}" is outside the range of the metric, [{minimum:g}, {maximum:g}].')


def compare_to_threshold(estimate: Estimate, *, at_least: float = -math.inf, at_most: float = math.inf) -> Status:
    """Return "pass" or "fail" only if the whole confidence interval is inside or outside the bounds.

    >>> [compare_to_threshold(Estimate(0.6, 0.5, 0.7), at_least=bound) for bound in (0.5, 0.55, 0.75)]
    ['pass', 'undecided', 'fail']
    """
    if any(map(math.isnan, (*estimate, at_least, at_most))):
        return "not measured"
    if estimate.high < at_least or estimate.low > at_most:
        return "fail"
    return "pass" if at_least <= estimate.low and estimate.high <= at_most else "undecided"


def get_worst_status(statuses: Iterable[Status]) -> Status:
    """Return the most severe status.

    >>> get_worst_status(["pass", "undecided", "not measured"])
    'not measured'
    """
    return min(statuses, key=["fail", "not measured", "undecided", "pass"].index)


def subtract_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Return the difference of two independent estimates, with a MOVER interval (Zou and Donner).

    >>> subtract_estimates(Estimate(10, 7, 13), Estimate(4, 0, 8))
    Estimate(value=6, low=1.0, high=11.0)
    """
    value = first.value - second.value
    low = value - math.hypot(first.value - first.low, second.high - second.value)
    return Estimate(value, low, value + math.hypot(first.high - first.value, second.value - second.low))


def divide_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Return the ratio of two independent estimates, or `UNMEASURED` unless both intervals are positive."""
    if not all(value > 0 for value in (*first, *second)):
        return UNMEASURED
    log_ratio = subtract_estimates(Estimate(*map(math.log, first)), Estimate(*map(math.log, second)))
    return Estimate(*(math.exp(min(value, 700.0)) for value in log_ratio))
