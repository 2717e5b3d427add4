import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.training.schedule import EvaluationSchedule
from tests.support.lightning_runs import Module, ScriptedTask, build_callback, fit, get_curve_values

SCHEDULES = st.one_of(
    st.builds(EvaluationSchedule),
    st.builds(EvaluationSchedule, steps=st.lists(st.integers(0, 300))),
    st.builds(EvaluationSchedule, every_n_steps=st.integers(1, 300)),
)


def iterate_steps(schedule, step, last_step):
    while step < last_step:
        yield (step := schedule.get_next_step(step, last_step))


@given(SCHEDULES, st.integers(0, 100), st.integers(1, 200))
def test_evaluation_count_equals_the_number_of_scheduled_steps(schedule, step, remaining_steps):
    steps = list(iterate_steps(schedule, step, step + remaining_steps))
    assert steps[-1] == step + remaining_steps
    assert schedule.count_evaluations(step, step + remaining_steps) == len(steps)


def test_default_is_24_evenly_spaced_steps_or_every_500():
    assert list(iterate_steps(EvaluationSchedule(), 0, 12_000)) == list(range(500, 12_001, 500))
    assert [EvaluationSchedule().get_next_step(step, None) for step in (0, 499, 500)] == [500, 500, 1_000]


def test_max_overhead_evaluates_as_often_as_the_limit_allows(tmp_path, monkeypatch):
    class FakeClock:
        now = 0.0

        def perf_counter(self):
            return self.now

    class TimedModule(Module):
        def on_before_backward(self, loss):
            clock.now += 1

    def score_in_one_second(step):
        clock.now += 1
        return 0.5

    clock = FakeClock()
    monkeypatch.setattr("time.perf_counter", clock.perf_counter)
    fit(
        tmp_path,
        callback := build_callback([ScriptedTask(level=score_in_one_second)], max_overhead=0.1),
        module=TimedModule(),
        max_steps=95,
    )
    steps = list(get_curve_values(callback))
    assert all(count / (count + step) <= 0.1 + 1e-9 for count, step in enumerate(steps[2:-1], 3))
    assert [later - earlier for earlier, later in itertools.pairwise(steps[2:-1])] == pytest.approx([9] * 7, abs=1)
