"""Checks the studies in benchmarks/ against their targets."""

import numpy as np
import pytest

from benchmarks import recorded_curves, state_study, stopping_study
from evalcallbacks.training.policies import decide_plateau_stop


@pytest.mark.external
@pytest.mark.usefixtures("data_dir")
@pytest.mark.parametrize("source", ["pythia", "olmo_ladder"])
def test_real_runs_have_few_false_stops_and_save_20_percent_of_steps(source):
    error_rate, saved_fraction = stopping_study.evaluate_rule(
        stopping_study.find_first_stop, getattr(recorded_curves, f"load_{source}")(half=None)
    )
    assert error_rate <= 0.05
    assert saved_fraction >= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("items", [100, 500])
def test_simulated_runs_have_few_false_stops_and_save_20_percent_of_steps(items):
    error_rate, saved_fraction = stopping_study.evaluate_rule(
        stopping_study.find_first_stop, stopping_study.simulate_runs(300, items, seed=2)
    )
    assert error_rate <= 0.05
    assert saved_fraction >= 0.2


@pytest.mark.slow
def test_three_evaluations_of_500_items_are_mostly_conclusive_and_correct():
    rng = np.random.default_rng(2)
    conclusive_rate, _, error_rate, _ = np.mean(
        [state_study.simulate_trial(shape, 500, rng) for shape in state_study.SHAPES for _ in range(1_000)], 0
    )
    assert conclusive_rate >= 0.7
    assert error_rate <= 0.05


@pytest.mark.external
@pytest.mark.usefixtures("data_dir")
@pytest.mark.parametrize("schedule", ["constant", "cosine", "wsd"])
def test_story_model_is_never_saturated_or_stopped_on_its_temporary_plateau(schedule):
    for step, curves in recorded_curves.replay_story_run(schedule):
        states = {curve.get_verdict(12_000).state for curve in curves.values()}
        assert not states & {"saturated", "falling"}
        assert step > 9_000 or not decide_plateau_stop(curves, ["stories/accuracy"], last_step=12_000).stop
    assert states == {"rising"}
