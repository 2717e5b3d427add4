"""`BestCheckpoint`, `ForgettingStopping`, and Lightning's callbacks that monitor benchmark tags."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from evalcallbacks import BestCheckpoint, ForgettingStopping
from tests.support.lightning_runs import (
    ScriptedTask,
    ValidatedModule,
    build_callback,
    build_real_tasks,
    fit,
    get_curve_values,
    have_equal_weights,
)

TAG = "skill/accuracy"


def build_tasks_with_peak(peak_step):
    return [ScriptedTask(level=lambda step: 0.9 - abs(step - peak_step) / 20)]


def load_global_step(path):
    return torch.load(path, weights_only=True)["global_step"]


def test_the_best_checkpoint_holds_the_weights_that_scored_best(tmp_path):
    callbacks = best, _ = BestCheckpoint(), build_callback(build_tasks_with_peak(7), every_n_steps=3)
    trainer = fit(tmp_path, *callbacks, module=ValidatedModule(), max_steps=12)
    assert [str(path) for path in tmp_path.rglob("*.ckpt")] == [best.best_model_path]
    assert (best.best_step, best.best_model_score) == (6, pytest.approx(0.85))
    trainer.test(ckpt_path="best", verbose=False)
    assert have_equal_weights(
        trainer.lightning_module.state_dict(), fit(tmp_path, module=ValidatedModule()).model.state_dict()
    )


def test_the_best_loss_is_the_lowest(tmp_path):
    fit(
        tmp_path,
        callback := build_callback(build_real_tasks()[:1], every_n_steps=2),
        best := BestCheckpoint("quiz/bits_per_byte"),
    )
    losses = get_curve_values(callback, "quiz/bits_per_byte")
    assert load_global_step(best.best_model_path) == min(losses, key=losses.get) == 6


def test_the_initial_weights_remain_the_best_if_the_score_never_improves(tmp_path, capsys):
    fit(tmp_path, build_callback([ScriptedTask(level=lambda step: 0.0)]), best := BestCheckpoint())
    assert have_equal_weights(torch.load(best.best_model_path)["state_dict"], ValidatedModule().state_dict())
    assert "The best skill/accuracy, 0 before the first step" in capsys.readouterr().out


def test_weights_that_triggered_forgetting_stopping_are_never_the_best(tmp_path):
    tasks = [ScriptedTask(), ScriptedTask("old", level=lambda step: 0.8 - 0.5 * (step >= 4))]
    trainer = fit(tmp_path, best := BestCheckpoint(), ForgettingStopping(), build_callback(tasks, every_n_steps=2))
    assert (trainer.global_step, best.best_step) == (4, 2)


def test_a_failed_evaluation_is_never_the_best(tmp_path):
    fit(
        tmp_path,
        build_callback([ScriptedTask(level=lambda step: step / 10 + 0 / (step < 4))]),
        best := BestCheckpoint(),
    )
    assert load_global_step(best.best_model_path) == 3


def test_the_best_checkpoint_is_restored_on_resume(tmp_path):
    for last_step, path in (4, None), (8, tmp_path / "last.ckpt"):
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=4)
        best = BestCheckpoint()
        fit(
            tmp_path,
            build_callback(build_tasks_with_peak(2), every_n_steps=1),
            checkpointer,
            best,
            max_steps=last_step,
            ckpt_path=path,
        )
    assert [load_global_step(path) for path in tmp_path.glob("best*")] == [best.best_step] == [2]


def test_a_task_that_changes_on_a_resume_is_not_ranked_against_its_earlier_scores(tmp_path):
    easy = build_tasks_with_peak(2)
    hard = [ScriptedTask(level=lambda step: 0.5 - abs(step - 6) / 20, items=100)]
    for tasks, last_step, path in (easy, 4, None), (hard, 8, tmp_path / "last.ckpt"):
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=4)
        best = BestCheckpoint()
        fit(tmp_path, build_callback(tasks, every_n_steps=1), checkpointer, best, max_steps=last_step, ckpt_path=path)
    assert (best.best_step, best.best_model_score) == (6, pytest.approx(0.5))
    assert sorted(load_global_step(path) for path in tmp_path.glob("best*")) == [2, 6]


@pytest.mark.parametrize(("interval", "expected"), [({"every_n_train_steps": 3}, 9), ({}, 8)])
def test_model_checkpoint_with_another_interval_ranks_weights_by_their_own_score(tmp_path, interval, expected):
    checkpointer = ModelCheckpoint(tmp_path, monitor=TAG, mode="max", **interval)
    fit(tmp_path, build_callback(build_tasks_with_peak(9), steps=[10]), checkpointer, max_steps=16)
    assert load_global_step(checkpointer.best_model_path) == expected
    assert checkpointer.best_model_score == pytest.approx(0.9 - (9 - expected) / 20)


def test_early_stopping_reads_a_current_score_at_each_validation(tmp_path):
    stopper = EarlyStopping(TAG, mode="max", patience=1)
    trainer = fit(
        tmp_path,
        stopper,
        build_callback(build_tasks_with_peak(6), steps=[]),
        module=ValidatedModule(),
        val_check_interval=2,
        max_steps=20,
    )
    assert trainer.global_step == 8


def test_early_stopping_does_not_end_a_run_on_a_failed_evaluation(tmp_path):
    task = ScriptedTask(level=lambda step: step / 20 + 0 / (step != 4))
    assert (
        fit(tmp_path, EarlyStopping(TAG, mode="max"), build_callback([task], steps=[]), max_steps=12).global_step == 12
    )


@pytest.mark.parametrize(("score_drop", "stops"), [(0.3, True), (0.015, False)])
def test_a_significant_drop_below_the_initial_score_stops_the_run(tmp_path, capsys, score_drop, stops):
    callback = build_callback([ScriptedTask(level=lambda step: 0.8 - score_drop * (step >= 4))], every_n_steps=2)
    trainer = fit(tmp_path, callback, ForgettingStopping(), max_steps=16)
    assert trainer.global_step in ((4, 6) if stops else (16,))
    assert ("skill/accuracy has worsened from 0.800" in capsys.readouterr().out) == stops
