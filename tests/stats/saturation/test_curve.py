import json

import numpy as np
import pytest

from evalcallbacks.schema import UNMEASURED, Metric
from evalcallbacks.stats.saturation.classification import saturation
from evalcallbacks.stats.saturation.curve import MAX_RETAINED_POINTS, Curve
from tests.support.curves import (
    ACCURACY,
    BITS,
    LOGARITHMIC_SCORES,
    SATURATING_SCORES,
    STEPS,
    build_curve,
    sample_item_scores,
    truncate_curve,
)


def test_checkpoint_keys_are_fixed_and_unknown_ones_are_ignored():
    state = build_curve(ACCURACY, LOGARITHMIC_SCORES).state_dict()
    assert list(state) == ["metric", "thinned_out", "points"]
    assert " ".join(state["metric"]) == "name higher_is_better chance bounds weight geometric max_missing"
    state["metric"]["added_later"] = 1
    assert Curve.from_state_dict(state).metric == ACCURACY


@pytest.mark.parametrize("items", [200, 2_000])
def test_curve_verdict_matches_saturation_on_same_scores(items):
    scores = sample_item_scores(LOGARITHMIC_SCORES, items)
    actual = build_curve(ACCURACY, scores).get_verdict(12_000)
    expected = saturation(STEPS, scores, last_step=12_000, chance=0.25)
    assert (actual.state, actual.stop) == (expected.state, expected.stop)
    assert actual.gain_left == pytest.approx(expected.gain_left, abs=1e-3)


def test_bounded_metric_is_scaled_to_its_range_and_loss_is_relative():
    grade = build_curve(Metric("score", bounds=(0, 5)), 5 * LOGARITHMIC_SCORES).get_verdict()
    loss = build_curve(BITS, 40 * STEPS**-0.1).get_verdict()
    assert grade.gain_per_doubling.value == pytest.approx(0.05, abs=0.005)
    assert loss.gain_per_doubling.value == pytest.approx(1 - 2**-0.1, abs=0.007)


def test_restored_curve_gives_same_verdict_as_uninterrupted_curve():
    steps = np.arange(100) * 100
    scores = sample_item_scores(np.linspace(0.3, 0.6, 100), 50)
    uninterrupted = build_curve(ACCURACY, scores, steps)
    early = build_curve(ACCURACY, scores[:80], steps[:80])
    restored = Curve.from_state_dict(json.loads(json.dumps(early.state_dict())))
    for step, estimate, row in zip(steps[80:], uninterrupted.estimates[80:], scores[80:], strict=True):
        restored.add(step, estimate, [{"accuracy": score} for score in row])
    assert restored.get_verdict(12_000) == uninterrupted.get_verdict(12_000)


def test_downsampling_keeps_endpoints_and_even_spacing():
    curve = build_curve(ACCURACY, np.full(1_000, 0.5), np.arange(1_000))
    retained_steps = Curve.from_state_dict(curve.state_dict()).steps
    assert (len(curve.steps), len(retained_steps), retained_steps[0], retained_steps[-4:]) == (
        1_000,
        MAX_RETAINED_POINTS,
        0,
        [996, 997, 998, 999],
    )
    assert np.diff(retained_steps).max() < 3 * 1_000 / MAX_RETAINED_POINTS


def test_state_size_is_bounded():
    curve = build_curve(ACCURACY, sample_item_scores(np.full(80, 0.5), 3_000), np.arange(80))
    assert len(json.dumps(curve.state_dict())) < 2e6 / 9  # The built-in tasks have nine curves.


def test_failed_evaluation_blocks_stop_until_it_is_removed():
    curve = build_curve(ACCURACY, SATURATING_SCORES)
    curve.add(8_500, UNMEASURED)
    assert not curve.get_verdict(12_000).stop
    truncate_curve(curve, 8_000)
    assert curve.get_verdict(12_000).stop


def test_duplicate_step_replaces_earlier_evaluation():
    curve = build_curve(ACCURACY, [0.9, *LOGARITHMIC_SCORES], [4000, *STEPS])
    expected = build_curve(ACCURACY, LOGARITHMIC_SCORES)
    assert (curve.steps, curve.estimates, curve.get_verdict()) == (
        expected.steps,
        expected.estimates,
        expected.get_verdict(),
    )


def test_has_risen_and_has_fallen_detect_direction():
    rising, falling = (
        build_curve(ACCURACY, sample_item_scores(rates)) for rates in (LOGARITHMIC_SCORES, LOGARITHMIC_SCORES[::-1])
    )
    assert (rising.has_risen, rising.has_fallen(), falling.has_risen, falling.has_fallen(0.1)) == (
        True,
        False,
        False,
        True,
    )
    assert not falling.has_fallen(0.25)


@pytest.mark.parametrize("per_item", [False, True])
def test_has_fallen_false_positive_rate_is_below_5_percent_under_repeated_testing(per_item):
    false_positive_count = 0
    for seed in range(100):
        scores = sample_item_scores(np.full(16, 0.6), 100, seed)
        curve = build_curve(ACCURACY, scores if per_item else scores.mean(axis=1))
        has_fallen = False
        for step in STEPS[::-1]:
            truncate_curve(curve, step)
            has_fallen |= curve.has_fallen()
        false_positive_count += has_fallen
    assert false_positive_count < 5
