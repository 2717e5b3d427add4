import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evalcallbacks.schema import Metric
from evalcallbacks.stats.intervals import compute_minimum_detectable_effect, estimate_metric, estimate_paired_difference
from tests.support.curves import ACCURACY, BITS


@given(correct_count=st.integers(0, 200), incorrect_count=st.integers(1, 200))
def test_binary_scores_use_wilson_interval(correct_count, incorrect_count):
    expected = stats.binomtest(correct_count, correct_count + incorrect_count).proportion_ci(method="wilson")
    assert estimate_metric(ACCURACY, [1] * correct_count + [0] * incorrect_count)[1:] == pytest.approx(
        tuple(expected), abs=1e-9
    )


def test_loss_uses_t_interval_and_perplexity_uses_it_in_log_space():
    losses = np.random.default_rng(0).gamma(9, 0.3, 40)
    expected = (losses.mean(), *stats.ttest_1samp(losses, 0).confidence_interval())
    assert estimate_metric(BITS, losses) == pytest.approx(expected)
    assert estimate_metric(Metric("perplexity", False, geometric=True), np.exp(losses)) == pytest.approx(
        np.exp(expected)
    )


def test_weighted_metric_is_ratio_of_sums():
    assert estimate_metric(BITS, [1, 4], weights=[30, 10]).value == pytest.approx(70 / 40)


def test_duplicates_in_one_group_count_as_one_item():
    losses = np.random.default_rng(0).gamma(9, 0.3, 40)
    assert estimate_metric(BITS, losses.repeat(5), groups=np.arange(200) // 5) == pytest.approx(
        estimate_metric(BITS, losses)
    )


@pytest.mark.parametrize("item_count", [100, 500])
@pytest.mark.parametrize("group_size", [1, 4])
def test_coverage_is_93_to_97_percent_for_rates_from_10_to_90_percent(item_count, group_size):
    rng = np.random.default_rng(0)
    covered = []
    groups = np.arange(item_count) // group_size if group_size > 1 else None
    for rate in np.linspace(0.1, 0.9, 2_000):
        group_rates = rng.beta(2 * rate, 2 * (1 - rate), item_count // group_size).repeat(group_size)
        estimate = estimate_metric(ACCURACY, rng.random(item_count) < group_rates, groups=groups)
        covered.append(estimate.low <= rate <= estimate.high)
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize("metric", [ACCURACY, BITS, Metric("score", bounds=(0, 5))])
@pytest.mark.parametrize("scores", [[1], [0] * 30, [1] * 30, [0.25] * 30])
def test_no_interval_has_zero_width(metric, scores):
    for estimate in estimate_metric(metric, scores), estimate_paired_difference(metric, scores, scores):
        assert estimate.low <= estimate.value <= estimate.high
        assert estimate.low < estimate.high


def test_metric_is_nan_above_max_missing():
    scores = [1, 0, 1, math.nan]
    assert all(map(math.isnan, estimate_metric(ACCURACY, scores) + estimate_metric(ACCURACY, [])))
    assert estimate_metric(Metric("score", max_missing=0.25), scores).value == pytest.approx(2 / 3)


def test_paired_difference_of_losses_matches_paired_t_interval():
    before, after = np.random.default_rng(0).gamma(9, 0.3, (2, 40))
    expected = ((after - before).mean(), *stats.ttest_rel(after, before).confidence_interval())
    assert estimate_paired_difference(BITS, before, after) == pytest.approx(expected)


def test_minimum_detectable_effect_has_80_percent_power():
    effect = compute_minimum_detectable_effect(500)
    rng = np.random.default_rng(0)
    changes = rng.choice([1, -1, 0], (600, 500), p=[0.1 + effect / 2, 0.1 - effect / 2, 0.8])
    detected = [estimate_paired_difference(ACCURACY, change < 0, change > 0).low > 0 for change in changes]
    assert np.mean(detected) == pytest.approx(0.8, abs=0.05)
