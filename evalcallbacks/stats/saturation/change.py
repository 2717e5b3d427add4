"""A sequential test for a change from a curve's first evaluation, with one false positive rate per run."""

import math

import numpy as np
from scipy.special import stdtrit

from evalcallbacks.stats.columns import Floats
from evalcallbacks.stats.saturation.series import NormalizedSeries

#: The false positive rate of a run. Test number k spends the fraction 1 / (k (k + 1)) of it (alpha spending).
FALSE_POSITIVE_RATE = 0.05


def has_changed_from_baseline(
    series: NormalizedSeries, evaluation_count: int, *, direction: int, margin: float = 0.0
) -> bool:
    """Test whether the latest score, or the mean of the last quarter, differs from the first by more than `margin`.

    `direction` is 1 for better and -1 for worse, `margin` has the units of `min_gain`, and `evaluation_count`
    includes the evaluations that `series` omits.
    """
    point_count = len(series.steps)
    if point_count < 2:
        return False
    threshold = direction * series.scale.normalize_gain(direction * margin)
    windows = {1, max(point_count // 4, 1)}
    alpha = FALSE_POSITIVE_RATE / (evaluation_count * (evaluation_count - 1)) / len(windows)
    noise_variance, noise_dof = estimate_noise_variance(series.values)
    for window in windows:
        contrast = np.zeros(point_count)
        contrast[0] = -1
        contrast[-window:] = 1 / window
        variance = noise_variance * float(contrast @ contrast)
        dof = noise_dof
        if series.residuals is not None:
            residuals = contrast @ series.residuals
            variance = max(float(residuals @ residuals), variance)
            dof = residuals.size - 1
        change = direction * (contrast @ series.values)
        if dof > 0 and change > threshold - stdtrit(dof, alpha) * math.sqrt(variance) + 1e-9:
            return True
    return False


def estimate_noise_variance(values: Floats) -> tuple[float, float]:
    """Estimate the checkpoint noise variance from the last two thirds. Return it and its degrees of freedom."""
    second_differences = np.diff(values[(len(values) + 2) // 3 :], 2)
    if second_differences.size < 2:
        return 0.0, 0.0
    return float(second_differences @ second_differences / (6 * second_differences.size)), second_differences.size / 2
