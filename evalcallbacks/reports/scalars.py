"""Maps results to logged scalar tags.

TensorBoard groups tags by prefix and expands only the alphabetically first groups. So main scores and figures get a
prefix that sorts first, metrics use the task name, and auxiliary scalars get prefixes that sort last.
"""

import math
from collections.abc import Mapping
from itertools import islice
from numbers import Real

from evalcallbacks.reports.items import MAX_TYPES
from evalcallbacks.schema import Result
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.utils.text import escape_control_characters

SUMMARY_PREFIX = "at_a_glance/"
TREND_PREFIX = "trend/"
TYPES_PREFIX = "types/"
UNCERTAINTY_PREFIX = "uncertainty/"
WORK_PREFIX = "work/"
AUXILIARY_PREFIXES = (SUMMARY_PREFIX, TREND_PREFIX, TYPES_PREFIX, UNCERTAINTY_PREFIX, WORK_PREFIX)


def get_metric_scalars(result: Result) -> dict[str, float]:
    """Return the `<task>/<metric>` scalars, including the numeric entries of `result.details`."""
    details = {name: value for name, value in result.details.items() if isinstance(value, Real)}
    values = details | {name: estimate.value for name, estimate in result.metrics.items()}
    return {escape_control_characters(result.tag(name)): float(value) for name, value in values.items()}


def get_auxiliary_scalars(result: Result, verdicts: Mapping[str, Verdict]) -> dict[str, float]:
    """Return the auxiliary scalars: intervals, chance levels, gains, types and costs. Non-finite values are omitted."""
    values: dict[str, float | None] = {}
    for metric in result.definitions:
        tag = result.tag(metric.name)
        if estimate := result.metrics.get(metric.name):
            values |= zip(get_band_tags(tag), (estimate.low, estimate.high, metric.chance), strict=True)
    verdict = verdicts.get(tag := result.tag(result.main.name))
    if verdict and result.error is None and math.isfinite(verdict.gain_per_doubling.value):
        values |= zip(get_gain_tags(tag), (*verdict.gain_per_doubling, verdict.min_gain), strict=True)
    for item_type, metrics in islice(result.by_type.items(), MAX_TYPES):
        if estimate := metrics.get(result.main.name):
            values[f"{TYPES_PREFIX}{result.task}/{item_type}"] = estimate.value
    for name in ("seconds", "truncated", "cut_off"):
        values[f"{WORK_PREFIX}{result.tag(name)}"] = getattr(result, name)
    return {
        escape_control_characters(tag): float(value)
        for tag, value in values.items()
        if value is not None and math.isfinite(value)
    }


def get_band_tags(tag: str) -> list[str]:
    """Return the tags of a metric's confidence bounds and chance level."""
    return [f"{UNCERTAINTY_PREFIX}{tag}/{part}" for part in ("low", "high", "chance")]


def get_gain_tags(tag: str) -> list[str]:
    """Return the tags of a metric's forecast gain, its confidence bounds and `min_gain`."""
    return [f"{TREND_PREFIX}{tag}/{part}" for part in ("gain_per_doubling", "gain_low", "gain_high", "min_gain")]
