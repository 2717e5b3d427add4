import math

import numpy as np
import pytest

from evalcallbacks.stats.saturation.classification import saturation
from tests.support.curves import LOGARITHMIC_SCORES, LOSS, SATURATING_SCORES, STEPS, sample_item_scores


def test_plateau_is_saturated_from_first_step_where_doubling_gains_less_than_min_gain():
    verdict = saturation(STEPS, SATURATING_SCORES, last_step=12_000, chance=0.25)
    doubling = 0.45 * (np.exp(-STEPS / 1000) - np.exp(-STEPS / 500))
    assert (verdict.state, verdict.stop, verdict.since) == ("saturated", True, STEPS[doubling < 0.02][0])
    assert np.array(verdict.fitted) == pytest.approx(np.c_[STEPS, SATURATING_SCORES], abs=0.005)


def test_logarithmic_curve_is_rising_with_accurate_gains():
    verdict = saturation(STEPS, LOGARITHMIC_SCORES, last_step=12_000, chance=0.25)
    assert (verdict.state, verdict.stop, verdict.since) == ("rising", False, None)
    assert verdict.gain_per_doubling.value == pytest.approx(0.05, abs=0.005)
    assert verdict.gain_left.value == pytest.approx(0.05 * math.log2(1.5), abs=0.003)


@pytest.mark.parametrize(("last_step", "stop"), [(None, False), (12_000, False), (8_500, True), (8_000, True)])
def test_rising_curve_stops_only_near_last_step(last_step, stop):
    verdict = saturation(STEPS, LOGARITHMIC_SCORES, last_step=last_step)
    assert (verdict.state, verdict.stop) == ("rising", stop)


def test_min_gain_is_threshold_between_rising_and_saturated():
    assert saturation(STEPS, LOGARITHMIC_SCORES, min_gain=0.1).state == "saturated"
    assert saturation(STEPS, 0.5 + LOGARITHMIC_SCORES / 5, min_gain=0.002).state == "rising"


def test_gain_of_loss_is_relative():
    verdict = saturation(STEPS, 40 * STEPS**-0.1, **LOSS)
    assert verdict.state == "rising"
    assert verdict.gain_per_doubling.value == pytest.approx(1 - 2**-0.1, abs=0.007)


@pytest.mark.parametrize(
    ("scores", "options"),
    [(SATURATING_SCORES - (STEPS - 4000).clip(0) / 40_000, {}), (2 + 3 * np.exp(-STEPS / 700) + STEPS / 20_000, LOSS)],
)
def test_overfitting_is_falling_and_stops(scores, options):
    verdict = saturation(STEPS, scores, last_step=12_000, **options)
    assert (verdict.state, verdict.stop) == ("falling", True)


def test_collapse_to_chance_is_falling():
    assert saturation(STEPS, np.where(STEPS < 5000, SATURATING_SCORES, 0.25), chance=0.25).state == "falling"


@pytest.mark.parametrize("per_item", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_curve_at_chance_never_stops(seed, per_item):
    scores = sample_item_scores(np.full(16, 0.25), seed=seed)
    scores = scores if per_item else scores.mean(axis=1)
    verdicts = [saturation(STEPS[:count], scores[:count], last_step=8_000, chance=0.25) for count in range(6, 17)]
    assert not any(verdict.stop for verdict in verdicts)
    assert verdicts[-1].state == "at_chance"


def test_zero_rate_is_at_chance_without_explicit_chance():
    verdict = saturation(STEPS, np.zeros(16), last_step=9_000)
    assert (verdict.state, verdict.stop) == ("at_chance", False)


@pytest.mark.parametrize("last", [0.02, 0.08])
def test_low_rate_with_relative_growth_never_stops(last):
    verdict = saturation(STEPS, last * STEPS / 8000, last_step=8_500, chance=0)
    assert (verdict.state, verdict.stop) == ("rising", False)


def test_flat_curve_during_warmup_is_not_saturated():
    def classify(warmup_steps):
        verdict = saturation(
            STEPS, SATURATING_SCORES, last_step=12_000, learning_rates=np.minimum(STEPS / warmup_steps, 1)
        )
        return verdict.state, verdict.stop

    assert classify(warmup_steps=10_000) == ("too_early", False)
    assert classify(warmup_steps=1_000) == ("saturated", True)


def test_stop_requires_six_evaluations_after_step_0():
    stops = [saturation(range(0, 100 * n + 1, 100), [0.25] + [0.7] * n, last_step=700).stop for n in (5, 6)]
    assert stops == [False, True]


def test_extrapolation_horizon_is_limited_by_point_count():
    assert [
        saturation(STEPS[:7], SATURATING_SCORES[-7:], last_step=last, chance=0.25).stop for last in (12_000, 13_000)
    ] == [
        True,
        False,
    ]


def test_gain_slightly_below_min_gain_does_not_stop():
    verdict = saturation(STEPS, LOGARITHMIC_SCORES, last_step=9_700)
    assert verdict.gain_left.high < 0.02
    assert not verdict.stop


def test_recent_loss_spike_does_not_stop():
    assert not saturation(STEPS, [*LOGARITHMIC_SCORES[:-1], 0.35], last_step=12_000).stop


def test_recovered_spike_is_excluded():
    spiked = np.where(STEPS == 5000, 0.3, SATURATING_SCORES)
    mask = STEPS != 5000
    assert saturation(STEPS, spiked) == saturation(STEPS[mask], SATURATING_SCORES[mask])


def test_three_evaluations_of_many_items_give_state_but_no_stop():
    flat, rising = (
        saturation([4000, 8000, 12_000], sample_item_scores(np.array(rates), 3000), last_step=13_000, chance=0.25)
        for rates in ([0.6, 0.6, 0.6], [0.45, 0.52, 0.56])
    )
    assert (flat.state, flat.stop, rising.state) == ("saturated", False, "rising")


def test_few_items_are_too_noisy_and_items_needed_is_sufficient():
    steps = [4000, 8000, 12_000]
    rates = np.full(3, 0.6)
    noisy = [saturation(steps, sample_item_scores(rates, 30, seed)) for seed in range(20)]
    item_counts = [verdict.items_needed for verdict in noisy if verdict.state == "too_noisy"]
    assert len(item_counts) >= 10
    is_saturated = [
        saturation(steps, sample_item_scores(rates, items, seed)).state == "saturated"
        for seed, items in enumerate(item_counts)
    ]
    assert np.mean(is_saturated) >= 0.8


def test_duplicates_in_one_group_do_not_narrow_interval():
    steps = [4000, 8000, 12_000]
    scores = sample_item_scores(np.array([0.5, 0.55, 0.56]), 100)
    duplicates = scores.repeat(5, axis=1)
    original, grouped, ungrouped = (
        saturation(steps, matrix, groups=groups).gain_per_doubling
        for matrix, groups in ((scores, None), (duplicates, np.arange(500) // 5), (duplicates, None))
    )
    assert grouped == pytest.approx(original, abs=1e-3)
    assert ungrouped.high - ungrouped.low < 0.8 * (original.high - original.low)


def test_paired_items_give_narrower_interval_than_unpaired():
    steps = [4000, 8000, 12_000]
    scores = sample_item_scores(np.full(3, 0.6))
    shuffled = np.random.default_rng(0).permuted(scores, axis=1)
    paired, unpaired = (saturation(steps, matrix).gain_per_doubling for matrix in (scores, shuffled))
    assert paired.high - paired.low < 0.7 * (unpaired.high - unpaired.low)


def test_onset_of_learning_rate_decay_blocks_stop():
    rates = np.minimum(1, (12_000 - STEPS) / 4_500)
    scores = sample_item_scores(SATURATING_SCORES).mean(axis=1)
    assert saturation(STEPS, scores, last_step=12_000, learning_rates=np.ones(16)).stop
    assert not saturation(STEPS, scores, last_step=12_000, learning_rates=rates).stop


def test_gain_from_learning_rate_decay_is_not_extrapolated():
    rates = np.minimum(1, (8000 - STEPS) / 2000)
    scores = SATURATING_SCORES + 0.05 * (1 - rates)
    assert saturation(STEPS, scores).state == "rising"
    assert saturation(STEPS, scores, learning_rates=rates).gain_per_doubling.value < 0.01


def test_learning_rate_with_restarts_is_ignored():
    assert saturation(STEPS, LOGARITHMIC_SCORES, learning_rates=[4, 3, 2, 1] * 4) == saturation(
        STEPS, LOGARITHMIC_SCORES
    )


def test_curve_with_late_first_step_is_forecast_from_that_step():
    verdict = saturation(100_000 + STEPS, LOGARITHMIC_SCORES, last_step=112_000)
    assert not verdict.stop
    assert verdict.gain_left.value == pytest.approx(0.05 * math.log2(1.5), abs=0.005)


def test_percentages_and_fractions_give_equivalent_gains():
    percent = saturation(STEPS, 100 * LOGARITHMIC_SCORES, min_gain=2)
    fraction = saturation(STEPS, LOGARITHMIC_SCORES)
    assert percent.gain_per_doubling == pytest.approx([100 * value for value in fraction.gain_per_doubling])


def test_curve_of_100_000_points_has_accurate_saturation_step():
    steps = np.arange(1, 100_001)
    scores = 0.7 - 0.45 * np.exp(-steps / 10_000) + np.random.default_rng(0).normal(0, 0.02, len(steps))
    assert saturation(steps, scores).since == pytest.approx(10_000 * math.log(0.45 / 0.021), rel=0.1)
