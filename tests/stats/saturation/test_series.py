"""Edge cases and invalid input for `saturation`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.errors import SetupError
from evalcallbacks.stats.saturation.classification import saturation
from evalcallbacks.stats.saturation.series import MAX_GROUPS, sketch_residuals
from tests.support.curves import LOGARITHMIC_SCORES, LOSS, SATURATING_SCORES, STEPS, sample_item_scores

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("steps", "scores"),
    [
        ([], []),
        ([5], [0.5]),
        ([5], [[0, 1]]),
        ([0, 1, 2], [0.2, 0.4, 0.6]),
        ([7, 7, 7], [0.1] * 3),
        ([1, 2, 3], [None] * 3),
    ],
)
def test_fewer_than_three_finite_scores_after_step_0_are_too_early(steps, scores):
    verdict = saturation(steps, scores, last_step=10)
    assert (verdict.state, verdict.stop) == ("too_early", False)


@pytest.mark.parametrize("scores", [np.full(16, 0.6), np.ones(16), np.ones((16, 50)), np.ones((16, 1), dtype=bool)])
def test_constant_scores_are_saturated_with_nonzero_interval_width(scores):
    verdict = saturation(STEPS, scores, last_step=12_000)
    assert (verdict.state, verdict.since, verdict.stop) == ("saturated", 500, True)
    assert verdict.gain_per_doubling.low < verdict.gain_per_doubling.high


@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_non_finite_score_is_ignored(missing):
    mask = STEPS % 1500 != 0
    assert saturation(STEPS, np.where(mask, LOGARITHMIC_SCORES, missing)) == saturation(
        STEPS[mask], LOGARITHMIC_SCORES[mask]
    )


def test_missing_latest_score_blocks_stop():
    verdict = saturation(STEPS, [*SATURATING_SCORES[:-1], np.nan], last_step=12_000)
    assert (verdict.state, verdict.stop) == ("saturated", False)


def test_missing_item_is_excluded_from_its_evaluation():
    scores = sample_item_scores(LOGARITHMIC_SCORES)
    with_nan = np.c_[scores, np.full(16, np.nan)]
    assert saturation(STEPS, with_nan).gain_per_doubling == pytest.approx(
        saturation(STEPS, scores).gain_per_doubling, abs=1e-3
    )


def test_steps_are_sorted_and_last_duplicate_is_used():
    assert saturation([3000, *STEPS[::-1]], [0.9, *LOGARITHMIC_SCORES[::-1]]) == saturation(STEPS, LOGARITHMIC_SCORES)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"steps": [1, 2]}, r"scores must have shape \[2\].* got \[3\]"),
        ({"steps": [-1, 2, 3]}, "steps .* >= 0"),
        ({"steps": [1, np.nan, 3]}, "finite"),
        ({"scores": [[1], [1, 0], [1]]}, "scores must be a rectangular"),
        ({"scores": ["a", "b", "c"]}, "scores must .* numbers"),
        ({"groups": [1, 2]}, "groups has 2 labels"),
        ({"learning_rates": [0.1]}, "learning_rates .* got 1"),
        ({"scores": [1, 0, -1], **LOSS}, "relative=False"),
        ({"min_gain": 0}, "min_gain .* got 0"),
        ({"last_step": -1}, "last_step .* got -1"),
    ],
)
def test_invalid_arguments_raise_and_name_the_parameter(overrides, pattern):
    with pytest.raises(SetupError, match=pattern):
        saturation(**{"steps": [1, 2, 3], "scores": [0.1, 0.2, 0.3]} | overrides)


@given(
    points=st.lists(
        st.tuples(st.integers(0, 10**9), st.floats(0, 1) | st.floats(0) | st.none(), st.floats(0, 1) | st.none()),
        min_size=5,
        max_size=20,
    ),
    last_step=st.none() | st.integers(1, 10**10),
    chance=st.none() | st.floats(0, 1),
    higher_is_better=st.booleans(),
    relative=st.booleans(),
)
def test_any_curve_gives_consistent_verdict(points, **options):
    steps, scores, rates = zip(*points, strict=True)
    verdict = saturation(steps, scores, learning_rates=rates, **options)
    assert verdict.sentence()
    assert (verdict.since is not None) == (verdict.state == "saturated")
    if verdict.state != "too_early":
        assert all(gain.low < gain.value < gain.high for gain in (verdict.gain_per_doubling, verdict.gain_left))
    if verdict.stop:
        assert verdict.state != "at_chance"
        assert verdict.gain_left.value < verdict.min_gain


def test_sketch_preserves_variance_of_periodic_residuals():
    residuals = np.tile([1.0, -1.0, 2.0, -2.0], (2, 2_500))
    sketch = sketch_residuals(residuals)
    assert sketch.shape == (2, MAX_GROUPS)
    assert sketch @ sketch.T == pytest.approx(residuals @ residuals.T, rel=0.15)
