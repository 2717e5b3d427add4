import numpy as np
import pytest

from evalcallbacks.schema import UNMEASURED, Estimate
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.training.policies import BestScore, ForgettingPolicy, PlateauPolicy, decide_plateau_stop
from tests.support.curves import (
    ACCURACY,
    BITS,
    LOGARITHMIC_SCORES,
    SATURATING_SCORES,
    STEPS,
    build_curve,
    sample_item_scores,
)

SATURATED = build_curve(ACCURACY, sample_item_scores(SATURATING_SCORES))
IMPROVING = build_curve(ACCURACY, sample_item_scores(LOGARITHMIC_SCORES + STEPS / 80_000))
AT_CHANCE = build_curve(ACCURACY, sample_item_scores(np.full(16, 0.25)))
CONSTANT = build_curve(ACCURACY, sample_item_scores(np.full(16, 0.7), 2_000))
FALLING_LOSS = build_curve(BITS, 4 * STEPS**-0.12)
FLAT_LOSS = build_curve(BITS, 1 + np.exp(-STEPS / 700))


def get_decision(curves, **options):
    return decide_plateau_stop(curves, [tag for tag in curves if tag.endswith("accuracy")], last_step=12_000, **options)


def test_every_improved_metric_must_be_saturated():
    assert get_decision({"a/accuracy": SATURATED, "b/accuracy": SATURATED}).stop
    assert get_decision({"a/accuracy": SATURATED, "b/accuracy": IMPROVING}) == (
        False,
        "b/accuracy may have more to gain",
    )


@pytest.mark.parametrize("curve", [AT_CHANCE, CONSTANT])
def test_run_continues_if_no_metric_has_improved(curve):
    assert not get_decision({"a/accuracy": curve, "a/bits_per_byte": FLAT_LOSS}).stop


@pytest.mark.parametrize(("curve", "stop"), [(CONSTANT, True), (AT_CHANCE, False)])
def test_explicit_tag_counts_without_improving_but_never_stops_at_chance(curve, stop):
    assert get_decision({"a/accuracy": curve}, explicit=True).stop == stop


@pytest.mark.parametrize(
    ("task_loss", "held_out", "stop"),
    [
        (FALLING_LOSS, None, False),
        (FLAT_LOSS, None, True),
        (None, FALLING_LOSS, False),
        (None, FLAT_LOSS, True),
        (FLAT_LOSS, FALLING_LOSS, True),
        (None, None, True),
    ],
)
def test_task_at_chance_blocks_the_stop_while_its_proxy_metric_improves(task_loss, held_out, stop):
    curves = {
        "a/accuracy": SATURATED,
        "b/accuracy": AT_CHANCE,
        "b/bits_per_byte": task_loss,
        "text/bits_per_byte": held_out,
    }
    curves = {tag: curve for tag, curve in curves.items() if curve}
    assert get_decision(curves, held_out="text/bits_per_byte").stop == stop


def test_flat_score_that_correlates_with_a_falling_loss_blocks_the_stop():
    paused = build_curve(ACCURACY, 0.7 - 0.45 * np.exp(-STEPS / 2000))
    assert get_decision({"a/accuracy": paused}).stop
    stop, reason = get_decision({"a/accuracy": paused, "a/bits_per_byte": FALLING_LOSS})
    assert not stop
    assert "is flat" in reason


def test_falling_loss_does_not_block_the_stop_of_a_score_at_its_ceiling():
    early = build_curve(ACCURACY, 0.9 - 0.65 * np.exp(-STEPS / 500))
    assert get_decision({"a/accuracy": early, "a/bits_per_byte": FALLING_LOSS}).stop


def test_failed_latest_evaluation_blocks_the_stop():
    failed = build_curve(ACCURACY, SATURATING_SCORES)
    failed.add(8_500, UNMEASURED)
    assert not get_decision({"a/accuracy": SATURATED, "b/accuracy": failed}).stop


def test_plateau_policy_stops_after_its_cooldown():
    policy = PlateauPolicy(["a/accuracy"], cooldown=0.25)
    assert policy.find_stop_reason([], {"a/accuracy": IMPROVING}, 12_000) is None
    policy.start_cooldown(8_000, policy.find_stop_reason([], {"a/accuracy": SATURATED}, 12_000))
    assert "a/accuracy" in policy.pending_stop.reason
    assert [policy.is_stop_due(step) for step in (9_999, 10_000)] == [False, True]
    assert not policy.can_stop(20_000, None)


def test_plateau_policy_checks_again_after_twice_the_steps():
    policy = PlateauPolicy(plateau_step=100)
    assert [policy.can_stop(step, 1_000) for step in (199, 200)] == [False, True]


def test_forgetting_policy_names_only_the_regressed_metric():
    regressed = build_curve(ACCURACY, sample_item_scores(np.linspace(0.8, 0.4, 16)))
    curves = {"a/accuracy": SATURATED, "b/accuracy": regressed}
    assert ForgettingPolicy(list(curves)).find_stop_reason([], curves).startswith("b/accuracy has worsened")
    assert ForgettingPolicy(list(curves), tolerance=0.5).find_stop_reason([], curves) is None


@pytest.mark.parametrize(
    ("metric", "scores", "expected"),
    [
        (ACCURACY, {0: 0.5, 2: 0.6}, (0.5, 0.6)),
        (ACCURACY, {0: 0.5, 2: 0.5}, (0.5, None)),
        (BITS, {0: 0.5, 2: 0.4}, (0.5, 0.4)),
        (ACCURACY, {0: 0.5, 2: np.nan}, (0.5, None)),
        (ACCURACY, {0: 0.5, 1: 0.9}, (0.5, None)),  # The score belongs to other weights.
        (ACCURACY, {2: 0.1}, (None, 0.1)),  # The task has started a new curve.
    ],
)
def test_best_score_improves_only_on_a_comparable_score_of_the_same_step(metric, scores, expected):
    curve = Curve(metric)
    for step, score in scores.items():
        curve.add(step, Estimate(score, score, score))
    best, improved_score = BestScore("best.ckpt", 0.5, 0).compare(curve, 2)
    assert (best.score, improved_score) == expected
