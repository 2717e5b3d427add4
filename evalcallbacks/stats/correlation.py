"""Correlations with 95% confidence intervals, and the significance tests for judge bias."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, ndtri, stdtrit

from evalcallbacks.schema import UNMEASURED, Estimate
from evalcallbacks.stats.columns import Floats
from evalcallbacks.stats.intervals import RELATIVE_TOLERANCE, Z_95

#: The significance level of one test. Four tests at each of 25 evaluations flag an unbiased judge in 2% of runs.
FALSE_POSITIVE_RATE = 0.0002
#: Weak normal priors that keep the intercept and slope finite when length separates the outcomes perfectly.
PRIOR_PRECISION = np.diag([1 / 5.0**2, 1 / 10.0**2])


def estimate_pearson(first: ArrayLike, second: ArrayLike, *, z: float = Z_95) -> Estimate:
    """Estimate Pearson's r with a Fisher interval of `z` standard errors. NaN for under 4 pairs or constant input.

    >>> [round(end, 2) for end in estimate_pearson([1, 2, 3, 4, 5, 6], [2, 1, 4, 3, 6, 5])]
    [0.83, 0.05, 0.98]
    """
    x, y = select_complete_pairs(first, second)
    return _compute_fisher_interval(_compute_correlation(x, y, ranked=False), len(x), z)


def estimate_spearman(first: ArrayLike, second: ArrayLike, *, z: float = Z_95) -> Estimate:
    """Estimate Spearman's rho, with average ranks for ties and the Bonett-Wright interval."""
    x, y = select_complete_pairs(first, second)
    rho = _compute_correlation(x, y, ranked=True)
    return _compute_fisher_interval(rho, len(x), z * math.sqrt(1 + rho**2 / 2))


def select_complete_pairs(first: ArrayLike, second: ArrayLike) -> tuple[Floats, Floats]:
    """Return both arrays at the indices where both are finite."""
    x = np.asarray(first, dtype=float)
    y = np.asarray(second, dtype=float)
    complete = np.isfinite(x) & np.isfinite(y)
    return x[complete], y[complete]


def _compute_correlation(x: Floats, y: Floats, *, ranked: bool) -> float:
    if len(x) < 4 or np.ptp(x) == 0 or np.ptp(y) == 0:
        return math.nan
    from scipy.stats import pearsonr, spearmanr  # scipy.stats is slow to import.

    return float((spearmanr if ranked else pearsonr)(x, y).statistic)


def _compute_fisher_interval(r: float, pair_count: int, z: float) -> Estimate:
    if math.isnan(r):
        return UNMEASURED
    center = math.atanh(min(max(r, RELATIVE_TOLERANCE - 1), 1 - RELATIVE_TOLERANCE))
    margin = z / math.sqrt(pair_count - 3)
    return Estimate(r, min(math.tanh(center - margin), r), max(math.tanh(center + margin), r))


def has_mean_shift(differences: ArrayLike, *, min_effect: float) -> bool:
    """Test whether the mean of the finite `differences` is significant and at least `min_effect` in magnitude.

    >>> has_mean_shift([1] * 11 + [0], min_effect=0.25), has_mean_shift([1, -1, 0, 1, 0, 1], min_effect=0.25)
    (True, False)
    """
    values = np.asarray(differences, dtype=float)
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return False
    # Integer grades can all change equally by chance, so the standard deviation has a floor of `min_effect`.
    error = max(float(values.std(ddof=1)), min_effect) / math.sqrt(len(values))
    return bool(abs(values.mean()) >= max(min_effect, error * stdtrit(len(values) - 1, 1 - FALSE_POSITIVE_RATE / 2)))


def is_correlated(first: ArrayLike, second: ArrayLike, *, min_effect: float) -> bool:
    """Test whether Spearman's rho is significantly nonzero and at least `min_effect` in magnitude."""
    rho = estimate_spearman(first, second, z=float(ndtri(1 - FALSE_POSITIVE_RATE / 2)))
    return abs(rho.value) >= min_effect and (rho.low > 0 or rho.high < 0)


def estimate_length_adjusted_win_rate(wins: ArrayLike, extra_length: ArrayLike) -> Estimate:
    """Estimate the length-controlled win rate: the intercept of a logistic regression on tanh(length difference).

    `wins` holds 1, 0, or a fraction for a tie. If one side is always longer, length is confounded with quality and
    the interval is wide.
    """
    outcomes, length_differences = select_complete_pairs(wins, extra_length)
    if not len(outcomes):
        return UNMEASURED
    root_mean_square = math.sqrt(length_differences @ length_differences / len(length_differences)) or 1.0
    design = np.column_stack([np.ones(len(length_differences)), np.tanh(length_differences / root_mean_square)])
    weights = np.zeros(2)
    for _ in range(50):  # Damped Newton's method.
        expected = expit(design @ weights)
        covariance = np.linalg.inv((design.T * expected * (1 - expected)) @ design + PRIOR_PRECISION)
        step = covariance @ (design.T @ (outcomes - expected) - PRIOR_PRECISION @ weights)
        weights += step / max(1.0, np.abs(step).max() / 2)
        if np.abs(step).max() < 1e-8:
            break
    margin = Z_95 * math.sqrt(covariance[0, 0])
    return Estimate(*expit(weights[0] + np.array([0, -margin, margin])).tolist())
