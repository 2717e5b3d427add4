import math
import threading

import pytest

from evalcallbacks import LanguageModel, Metric, MultipleChoice, SetupError, Task, evaluate
from evalcallbacks.evaluation.runner import TaskRunner
from tests.support import model_zoo
from tests.support.tiny_models import TEXT, build_tiny_tokenizer


class FixedRowsTask(Task):
    """Grades to fixed rows. As a background task, it blocks until `released` is set."""

    metrics = (Metric("accuracy"),)

    def __init__(self, rows, name="fixed", background=False):
        self.rows = rows
        self.name = name
        self.background = background
        self.released = threading.Event()

    def run(self, lm):
        return {"step": lm.step}

    def grade(self, outputs):
        assert not self.background or self.released.wait(30)
        return [row | outputs for row in self.rows]


def start_runner(tasks, work_directory=None):
    runner = TaskRunner(LanguageModel(model_zoo.build_native_gpt(), build_tiny_tokenizer()), tasks)
    runner.begin(work_directory, None)
    return runner


def test_each_type_has_its_own_mean_and_untyped_items_count_overall():
    rows = [{"accuracy": 1, "type": "b"}, {"accuracy": 0, "type": "a"}, {"accuracy": 0, "type": "b"}]
    rows += [{"accuracy": 1}, {"type": "c"}]
    result = evaluate(model_zoo.build_native_gpt(), build_tiny_tokenizer(), [FixedRowsTask(rows)])["fixed"]
    assert result.metrics["accuracy"].value == 0.5
    assert {name: scores["accuracy"].value for name, scores in result.by_type.items() if scores} == {"b": 0.5, "a": 0.0}


def test_truncated_items_are_counted():
    items = [{"context": context, "choices": ["cat", "dog"], "answer": 0} for context in (*TEXT, "It")]
    results = evaluate(model_zoo.build_native_gpt(), build_tiny_tokenizer(), MultipleChoice(items), max_length=8)
    assert results["multiple_choice"].truncated == 3


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "empty"),
        ([FixedRowsTask], r"tasks\[0\]"),
        ([FixedRowsTask([], "A"), FixedRowsTask([], "a")], "Two tasks are named"),
        ([FixedRowsTask([{"other": 1}])], "one dict per item"),
        ([FixedRowsTask([{"accuracy": "yes"}])], 'a number for "accuracy"'),
    ],
)
def test_an_invalid_task_raises_setup_error(tasks, message):
    with pytest.raises(SetupError, match=message):
        evaluate(model_zoo.build_native_gpt(), build_tiny_tokenizer(), tasks)


def test_a_failure_affects_only_its_task_and_keeps_the_fingerprint():
    runner = start_runner([FixedRowsTask(None, "broken"), FixedRowsTask([{"accuracy": 1}])])
    results = runner.run(5)
    assert math.isnan(results["broken"].metrics["accuracy"].value)
    assert "TypeError" in results["broken"].error
    assert results["broken"].fingerprint == runner.fingerprints["broken"]
    assert results["fixed"].metrics["accuracy"].value == 1


def test_ungraded_outputs_up_to_the_resume_step_are_graded_after_a_crash(tmp_path):
    blocked_task, resumed_task = (FixedRowsTask([{"accuracy": 1}], background=True) for _ in range(2))
    crashed = start_runner([blocked_task], tmp_path)
    assert [crashed.run(step) for step in (2, 10, 30)] == [{}, {}, {}]
    assert (crashed.collect(), crashed.has_pending) == ([], True)
    crashed.acknowledge(2, "fixed")
    crashed.close()
    for task in (blocked_task, resumed_task):
        task.released.set()
    resumed = start_runner([resumed_task], tmp_path)
    resumed.resume(20)
    ((step, result),) = resumed.collect(30)
    assert (step, result.items[0]["step"], resumed.has_pending) == (10, 10, False)
    assert [file.name for file in tmp_path.rglob("*.json")] == ["10.json"]


def test_a_score_outside_the_metric_bounds_is_rejected():
    task = FixedRowsTask([{"accuracy": 1.0}, {"accuracy": 50.0}])
    task.metrics = (Metric("accuracy", bounds=(0, 1)),)
    with pytest.raises(SetupError, match=r'50 for "accuracy", outside bounds=\(0, 1\)'):
        evaluate(model_zoo.build_native_gpt(), build_tiny_tokenizer(), task)
