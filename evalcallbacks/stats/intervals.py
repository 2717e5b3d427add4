"""95% confidence intervals for a metric and for its paired difference between two evaluations.

The intervals cover item sampling, not the training seed. Groups are the independent clusters, and a weighted metric
is a ratio of sums.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import UNMEASURED, Estimate, Metric
from evalcallbacks.stats.columns import Column, Floats, Labels, encode_groups

Z_95 = float(ndtri(0.975))
#: Scores are computed in float32, so no interval is narrower than this fraction of its value.
RELATIVE_TOLERANCE = 1e-6


class WeightedMean(NamedTuple):
    """A weighted mean with its variance, its effective number of clusters, and one residual per cluster."""

    value: float
    variance: float
    cluster_count: float
    residuals: Floats


def estimate_metric(
    metric: Metric, scores: ArrayLike, *, weights: ArrayLike | None = None, groups: Labels | None = None
) -> Estimate:
    """Estimate the metric over its items, with a Wilson interval for bounded scores and a t interval otherwise.

    >>> [round(end, 3) for end in estimate_metric(Metric("accuracy"), [1] * 8 + [0] * 2)]
    [0.8, 0.49, 0.943]
    """
    values = _to_additive_scale(metric, scores)
    weights = _mask_weights(metric, np.isfinite(values), weights)
    if weights is not None and not weights.any():
        return UNMEASURED
    values = values if weights is None else np.where(weights > 0, values, 0.0)
    mean = _compute_mean(values, weights, groups)
    if metric.geometric:
        return _clip_estimate(metric, *(float(end) for end in np.exp(np.minimum(_compute_t_interval(mean), 700.0))))
    if bounds := get_score_range(metric, values):
        minimum = bounds[0]
        span = bounds[1] - bounds[0]
        is_bernoulli = weights is None and groups is None and np.count_nonzero((values - minimum) % span) == 0
        rate = mean._replace(value=(mean.value - minimum) / span, variance=mean.variance / span**2)
        low, high = _compute_wilson_interval(rate, is_bernoulli)
        return _clip_estimate(metric, mean.value, minimum + low * span, minimum + high * span)
    value, low, high = _compute_t_interval(mean)
    return _clip_estimate(metric, value, max(low, 0.0) if metric.bounds is None and values.min() >= 0 else low, high)


def estimate_paired_difference(
    metric: Metric,
    before: ArrayLike,
    after: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    groups: Labels | None = None,
) -> Estimate:
    """Estimate `after - before` in the metric's units, over the items that have both scores."""
    first = _to_additive_scale(metric, before)
    second = _to_additive_scale(metric, after)
    measured = np.isfinite(first) & np.isfinite(second)
    weights = _mask_weights(metric, measured, weights)
    if weights is not None and not weights.any():
        return UNMEASURED
    first = np.where(measured, first, 0.0)
    second = np.where(measured, second, 0.0)
    changes = second - first
    mean = _compute_mean(changes, weights, groups)
    bounds = None if metric.geometric else get_score_range(metric, np.concatenate([first, second]))
    span = bounds[1] - bounds[0] if bounds else math.inf
    if bounds:
        # The sample variance is too low if few items change, so add one pseudo-observation in each direction.
        squares = changes**2
        pseudo_variance = float(squares @ squares / squares.sum()) if squares.any() else span**2
        mean = mean._replace(variance=mean.variance + 2 * pseudo_variance / np.count_nonzero(measured) ** 2)
    interval = np.array(_compute_t_interval(mean))
    if metric.geometric:
        interval = math.exp(np.average(first, weights=weights)) * np.expm1(np.minimum(interval, 300.0))
    return Estimate(*np.clip(interval, -span, span).tolist())


def compute_minimum_detectable_effect(item_count: float, *, changed_fraction: float = 0.2, power: float = 0.8) -> float:
    """Return the smallest difference in a rate that a paired comparison detects with the given `power`.

    `item_count` counts independent items, and the two models disagree on `changed_fraction` of them.

    >>> round(compute_minimum_detectable_effect(500), 3)
    0.056
    """
    return min(1.0, (Z_95 + float(ndtri(power))) * math.sqrt(changed_fraction / item_count))


def compute_group_residuals(metric: Metric, column: Column) -> Floats:
    """Return each group's residual in the metric's units. Their squares sum to the variance of the metric."""
    values = _to_additive_scale(metric, column.scores)
    measured = np.isfinite(values)
    weights = _mask_weights(metric, measured, column.weights)
    mean = _compute_mean(np.where(measured, values, 0.0), weights, column.groups)
    residuals = mean.residuals * (math.exp(mean.value) if metric.geometric else 1.0)
    group_codes = None if column.groups is None else np.unique(column.groups)
    return (
        residuals
        if group_codes is None or len(group_codes) == 1 or group_codes[-1] >= len(residuals)
        else residuals[group_codes]
    )


def get_score_range(metric: Metric, scores: Floats) -> tuple[float, float] | None:
    """Return the finite range of the metric's scores, or None if they are unbounded."""
    if metric.bounds is not None:
        return metric.bounds if math.isfinite(metric.bounds[1] - metric.bounds[0]) else None
    is_rate = metric.higher_is_better and scores.size > 0 and scores.min() >= 0 and scores.max() <= 1
    return (0.0, 1.0) if is_rate else None


def _to_additive_scale(metric: Metric, scores: ArrayLike) -> Floats:
    values = np.asarray(scores, dtype=float)
    return np.log(np.where(values > 0, values, np.nan)) if metric.geometric else values


def _mask_weights(metric: Metric, measured: np.ndarray, weights: ArrayLike | None) -> Floats | None:
    """Return weights that are zero for missing scores, or all zero above `max_missing`. None means uniform."""
    missing = measured.size - np.count_nonzero(measured)
    if missing == measured.size or missing > metric.max_missing * measured.size + 1e-9:
        return np.zeros(measured.size)
    if weights is None:
        return measured.astype(float) if missing else None
    return np.where(measured, np.asarray(weights, dtype=float), 0.0)


def _compute_mean(values: Floats, weights: Floats | None, groups: Labels | None) -> WeightedMean:
    """Compute the mean and its cluster-robust variance, with the Bell-McCaffrey correction for large clusters."""
    weights = np.ones(values.size) if weights is None else weights
    total = weights.sum()
    value = float(weights @ values / total)
    fractions = weights / total
    residuals = fractions * (values - value)
    if groups is not None:
        codes = encode_groups(groups)
        group_fractions = np.bincount(codes, fractions)
        # A single group has no between-group variance, so its items are treated as independent.
        if np.count_nonzero(group_fractions) > 1:
            fractions = group_fractions
            residuals = np.bincount(codes, residuals)
    residuals = residuals / np.sqrt(np.maximum(1 - fractions, RELATIVE_TOLERANCE))
    return WeightedMean(value, float(residuals @ residuals), float(1 / (fractions @ fractions)), residuals)


def _compute_t_interval(mean: WeightedMean) -> tuple[float, float, float]:
    if mean.cluster_count < 1 + RELATIVE_TOLERANCE:
        margin = abs(mean.value) or 1.0  # One item has no sample variance.
    else:
        margin = max(
            _get_t_quantile(mean.cluster_count) * math.sqrt(mean.variance),
            RELATIVE_TOLERANCE * (abs(mean.value) or 1.0),
        )
    return mean.value, mean.value - margin, mean.value + margin


def _compute_wilson_interval(mean: WeightedMean, is_bernoulli: bool) -> tuple[float, float]:
    """Compute the Wilson interval at the effective sample size (Korn and Graubard)."""
    rate = min(max(mean.value, 0.0), 1.0)
    bernoulli_variance = rate * (1 - rate)
    sample_size = mean.cluster_count
    if not is_bernoulli and bernoulli_variance > RELATIVE_TOLERANCE**2 and mean.cluster_count > 1 + RELATIVE_TOLERANCE:
        design_effect = (
            mean.variance * mean.cluster_count / bernoulli_variance * (_get_t_quantile(mean.cluster_count) / Z_95) ** 2
        )
        # Bound the design effect from below: identical scores do not rule out a rare different one.
        min_design_effect = 0.25 / (mean.cluster_count * bernoulli_variance + 0.25)
        sample_size = max(mean.cluster_count / max(design_effect, min_design_effect), 1.0)
    shrinkage = Z_95**2 / sample_size
    center = (rate + shrinkage / 2) / (1 + shrinkage)
    margin = math.sqrt(shrinkage * bernoulli_variance + shrinkage**2 / 4) / (1 + shrinkage)
    return max(center - margin, 0.0), min(center + margin, 1.0)


@lru_cache(maxsize=1024)
def _get_t_quantile(cluster_count: float) -> float:
    return float(stdtrit(max(cluster_count - 1, 1.0), 0.975))


def _clip_estimate(metric: Metric, value: float, low: float, high: float) -> Estimate:
    minimum, maximum = metric.bounds or (-math.inf, math.inf)
    if minimum - RELATIVE_TOLERANCE <= value <= maximum + RELATIVE_TOLERANCE:
        value = float(min(max(value, minimum), maximum))
    return Estimate(value, float(min(max(low, minimum), value)), float(max(min(high, maximum), value)))


def compute_pass_at_k(sample_count: int, pass_count: int, k: int) -> float:
    """Return the unbiased pass@k estimate: the probability that a random subset of `k` samples has a passing one.

    >>> compute_pass_at_k(sample_count=4, pass_count=1, k=2)
    0.5
    """
    if not 1 <= k <= sample_count:
        raise SetupError(f"k must be between 1 and the number of samples ({sample_count}), got {k}.")
    return 1 - math.comb(sample_count - pass_count, k) / math.comb(sample_count, k)
