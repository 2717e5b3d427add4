"""Resuming from a checkpoint restores the curves and reconciles them with the store."""

import threading

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from evalcallbacks import BestCheckpoint, ForgettingStopping, PlateauStopping
from evalcallbacks.reports.store import open_run
from evalcallbacks.store.run_store import RunStore
from tests.support.lightning_runs import (
    DeterministicModule,
    ScriptedTask,
    SimulatedCrash,
    StepActionCallback,
    build_callback,
    build_real_tasks,
    fit,
    get_curve_values,
    read_stored_curve,
)


def train_until_crash(directory, *callbacks, **options):
    """Train until a simulated crash after step 7, and return the path of the checkpoint of step 4."""
    checkpointer = ModelCheckpoint(directory, every_n_train_steps=4)
    with pytest.raises(SimulatedCrash):
        fit(
            directory,
            *callbacks,
            checkpointer,
            StepActionCallback(7),
            module=DeterministicModule(),
            max_steps=10,
            **options,
        )
    return checkpointer.best_model_path


def resume_training(directory, path, *callbacks, **options):
    return fit(directory, *callbacks, module=DeterministicModule(), ckpt_path=path, **{"max_steps": 10} | options)


def test_a_resumed_run_has_the_curves_of_the_uninterrupted_run(tmp_path):
    uninterrupted, first, second = (build_callback(build_real_tasks(), every_n_steps=2) for _ in range(3))
    resume_training(tmp_path / "uninterrupted", None, uninterrupted)
    resume_training(tmp_path / "run", train_until_crash(tmp_path / "run", first), second)
    assert repr(second.history) == repr(uninterrupted.history)

    def read_records(directory):
        return [(record.step, record.tokens, record.result.items) for record in open_run(directory).records()]

    assert read_records(tmp_path / "run") == read_records(tmp_path / "uninterrupted")


def test_a_checkpoint_from_before_the_first_evaluation_resumes_the_same_run(tmp_path):
    initial_checkpointer = LambdaCallback(
        on_train_start=lambda trainer, _: trainer.save_checkpoint(tmp_path / "untrained.ckpt")
    )
    train_until_crash(tmp_path, build_callback(every_n_steps=3), initial_checkpointer)
    resume_training(tmp_path, tmp_path / "untrained.ckpt", build_callback(every_n_steps=5))
    assert list(read_stored_curve(open_run(tmp_path).folder)) == [0, 5, 10]


def test_results_after_the_resumed_step_are_archived(tmp_path):
    resume_training(
        tmp_path,
        train_until_crash(tmp_path, build_callback(every_n_steps=3)),
        callback := build_callback(every_n_steps=5),
    )
    assert list(get_curve_values(callback)) == list(read_stored_curve(callback.folder)) == [0, 3, 5, 10]
    assert [path.name for path in callback.folder.glob("set-aside/*/*/*")] == ["step-00000006.json"]


def test_a_resume_into_a_new_logger_directory_copies_the_results(tmp_path):
    path = train_until_crash(tmp_path, build_callback(every_n_steps=2), logger=CSVLogger(tmp_path))
    resume_training(tmp_path, path, callback := build_callback(every_n_steps=2), logger=CSVLogger(tmp_path))
    assert "version_1" in callback.folder.parts
    assert list(read_stored_curve(open_run(tmp_path).folder)) == [0, 2, 4, 6, 8, 10]


def test_an_added_or_changed_task_starts_a_new_curve_and_the_others_continue(tmp_path, capsys):
    path = train_until_crash(
        tmp_path, build_callback([ScriptedTask(), ScriptedTask("changed"), ScriptedTask("dropped")], every_n_steps=4)
    )
    callback = build_callback(
        [ScriptedTask("added"), ScriptedTask("changed", items=100), ScriptedTask()], every_n_steps=4
    )
    resume_training(tmp_path, path, callback)
    for task, steps in {"skill": [0, 4, 8, 10], "changed": [4, 8, 10], "added": [4, 8, 10]}.items():
        assert (
            list(get_curve_values(callback, f"{task}/accuracy"))
            == list(read_stored_curve(callback.folder, task))
            == steps
        )
    assert "changed has changed since the checkpoint" in capsys.readouterr().out


def test_two_callbacks_each_restore_their_own_history(tmp_path):
    def build_callbacks():
        return build_callback(every_n_steps=2), build_callback([ScriptedTask("other")], every_n_steps=3)

    dense, sparse = build_callbacks()
    resume_training(tmp_path, train_until_crash(tmp_path, *build_callbacks()), sparse, dense)
    assert list(get_curve_values(dense)) == [0, 2, 4, 6, 8, 10]
    assert list(get_curve_values(sparse, "other/accuracy")) == [0, 3, 6, 9, 10]


def test_a_checkpoint_holds_plain_data_and_the_evaluation_of_its_own_step(tmp_path):
    callback = build_callback(build_real_tasks(), every_n_steps=2)
    path = train_until_crash(tmp_path, callback, PlateauStopping(), ForgettingStopping(), BestCheckpoint())
    assert torch.load(path, weights_only=True)["callbacks"][callback.state_key]["evaluated"] == 4


def test_a_finished_run_that_is_resumed_keeps_its_history(tmp_path):
    resume_training(tmp_path, None, build_callback(steps=[]), checkpointer := ModelCheckpoint(tmp_path), max_steps=3)
    resume_training(tmp_path, checkpointer.best_model_path, callback := build_callback(steps=[]), max_steps=3)
    assert list(get_curve_values(callback)) == [0, 3]


class BlockingTask(ScriptedTask):
    """Graded in the background, after `release_event` is set."""

    background = True

    def __init__(self):
        super().__init__(level=lambda step: step / 10)
        self.release_event = threading.Event()

    def grade(self, outputs):
        assert self.release_event.wait(20)
        return super().grade(outputs)


def test_delayed_grades_are_recorded_at_the_evaluated_step(tmp_path):
    task = BlockingTask()
    fit(
        tmp_path,
        callback := build_callback([task], every_n_steps=2),
        StepActionCallback(5, lambda _: task.release_event.set()),
    )
    assert (
        get_curve_values(callback)
        == read_stored_curve(callback.folder)
        == pytest.approx({0: 0, 2: 0.2, 4: 0.4, 6: 0.6})
    )
    assert [record.tokens for record in RunStore(callback.folder).records()] == [0, 192, 384, 576]


def test_grades_completed_between_the_checkpoint_and_the_crash_are_kept(tmp_path):
    delayed_task = BlockingTask()
    released_task = BlockingTask()
    released_task.release_event.set()

    def release_grades(trainer):
        delayed_task.release_event.set()
        first.wait_for_grades(trainer)

    path = train_until_crash(
        tmp_path, first := build_callback([delayed_task], every_n_steps=2), StepActionCallback(5, release_grades)
    )
    resume_training(tmp_path, path, callback := build_callback([released_task], every_n_steps=2))
    assert (
        get_curve_values(callback)
        == read_stored_curve(callback.folder)
        == pytest.approx({step: step / 10 for step in range(0, 11, 2)})
    )


def test_grades_pending_at_the_end_of_a_run_are_completed_on_resume(tmp_path):
    blocked_task = BlockingTask()
    released_task = BlockingTask()
    checkpointer = ModelCheckpoint(tmp_path)
    released_task.release_event.set()
    resume_training(
        tmp_path,
        None,
        first := build_callback([blocked_task], steps=[2], grading_deadline=0),
        checkpointer,
        max_steps=4,
    )
    assert first.history == {}
    resume_training(
        tmp_path, checkpointer.best_model_path, callback := build_callback([released_task], steps=[2]), max_steps=4
    )
    blocked_task.release_event.set()
    assert get_curve_values(callback) == read_stored_curve(callback.folder) == pytest.approx({0: 0, 2: 0.2, 4: 0.4})
