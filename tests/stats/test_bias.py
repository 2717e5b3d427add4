import numpy as np
import pytest
from scipy.special import expit

from evalcallbacks.stats.correlation import estimate_length_adjusted_win_rate, has_mean_shift, is_correlated


def test_adjusted_win_rate_equals_raw_rate_for_equal_lengths():
    assert estimate_length_adjusted_win_rate([1] * 70 + [0] * 30, [0] * 100).value == pytest.approx(0.7, abs=0.002)


def test_adjusted_win_rate_covers_true_rate_when_raw_rate_is_biased():
    rng = np.random.default_rng(0)
    length_differences = rng.normal(80, 100, (300, 100))
    wins = rng.random(length_differences.shape) < expit(length_differences / 100)
    estimates = [estimate_length_adjusted_win_rate(*pair) for pair in zip(wins, length_differences, strict=True)]
    assert wins.mean() > 0.64
    assert np.mean([low <= 0.5 <= high for _, low, high in estimates]) >= 0.92


def test_interval_is_wide_when_one_side_is_always_longer():
    _, low, high = estimate_length_adjusted_win_rate([1] * 100, [200] * 100)
    assert low < 0.05 < 0.95 < high


def test_noise_has_low_false_positive_rate():
    noise = np.random.default_rng(0).normal(size=(1000, 2, 12))
    assert sum(has_mean_shift(first, min_effect=0.25) for first, _ in noise) <= 4
    assert sum(is_correlated(first, second, min_effect=0.3) for first, second in noise) <= 4


def test_significant_shift_below_minimum_effect_is_not_flagged():
    assert not has_mean_shift([0.1] * 10_000, min_effect=0.25)
