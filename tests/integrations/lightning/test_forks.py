"""A resume loses no result and no checkpoint: forks, moved directories, and state with unknown keys."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from evalcallbacks import BestCheckpoint, ForgettingStopping, PlateauStopping, Tracker
from evalcallbacks.cli.main import main
from evalcallbacks.reports.store import find_runs, open_run
from evalcallbacks.store.run_store import RunStore
from tests.support.lightning_runs import (
    DeterministicModule,
    ScriptedTask,
    SimulatedCrash,
    StepActionCallback,
    build_callback,
    build_gpt,
    build_real_tasks,
    fit,
    get_curve_values,
    read_stored_curve,
)
from tests.support.tiny_models import build_tiny_tokenizer


def train(directory, score, max_steps, checkpoint=None, *callbacks, crash_step=None, **options):
    """Every evaluation gives `score`. Checkpoints are `<directory>/<score>/step=<step>.ckpt`."""
    callback = build_callback([ScriptedTask(level=score if callable(score) else lambda step: score)], every_n_steps=2)
    name = "checkpoints" if callable(score) else str(score)
    checkpointer = ModelCheckpoint(directory / name, "{step}", every_n_train_steps=4, save_top_k=-1)
    options |= {"module": DeterministicModule(), "max_steps": max_steps, "ckpt_path": checkpoint}
    if crash_step is None:
        fit(directory, callback, checkpointer, *callbacks, **options)
    else:
        with pytest.raises(SimulatedCrash):
            fit(directory, callback, checkpointer, *callbacks, StepActionCallback(crash_step), **options)
    return callback


def create_curve(*scores):
    return {2 * index: score for index, score in enumerate(scores)}


@pytest.mark.parametrize("has_versions", [False, True])
@pytest.mark.parametrize("parent_steps", [4, 8])
def test_each_fork_is_its_own_run_with_the_shared_history(tmp_path, capsys, has_versions, parent_steps):
    def train_run(score, max_steps, checkpoint=None):
        return train(tmp_path, score, max_steps, checkpoint, logger=has_versions and CSVLogger(tmp_path))

    parent = train_run(0.1, parent_steps)
    forks = [train_run(score, 8, tmp_path / "0.1/step=4.ckpt") for score in (0.2, 0.3)]
    expected = {
        parent.run_id: create_curve(0.1, 0.1, 0.1, 0.1, 0.1),
        forks[0].run_id: create_curve(0.1, 0.1, 0.1, 0.2, 0.2),
        forks[1].run_id: create_curve(0.1, 0.1, 0.1, 0.3, 0.3),
    }
    # A resume from the parent's last step extends the parent.
    assert len(expected) == len(find_runs(tmp_path)) == (2 if parent_steps == 4 else 3)
    assert {run.folder.name: read_stored_curve(run.folder) for run in find_runs(tmp_path)} == expected
    assert RunStore(forks[1].folder).read_run_metadata()["forked_from"] == {"run_id": parent.run_id, "step": 4}
    capsys.readouterr()
    main(["report", str(tmp_path)])
    message = capsys.readouterr().err
    assert all(run_id in message for run_id in expected)


def test_repeated_crashes_without_a_new_checkpoint_remain_one_run(tmp_path):
    train(tmp_path, 0.1, 10, crash_step=7, logger=CSVLogger(tmp_path))
    train(tmp_path, 0.2, 10, tmp_path / "0.1/step=4.ckpt", crash_step=7, logger=CSVLogger(tmp_path))
    train(tmp_path, 0.3, 10, tmp_path / "0.1/step=4.ckpt", logger=CSVLogger(tmp_path))
    assert read_stored_curve(open_run(tmp_path).folder) == create_curve(0.1, 0.1, 0.1, 0.3, 0.3, 0.3)


def test_an_interrupted_branch_with_its_own_checkpoint_is_not_overwritten(tmp_path):
    train(tmp_path, 0.1, 12, crash_step=5)
    first = train(tmp_path, 0.2, 12, tmp_path / "0.1/step=4.ckpt", crash_step=9)
    second = train(tmp_path, 0.3, 8, tmp_path / "0.1/step=4.ckpt")
    assert read_stored_curve(first.folder) == create_curve(0.1, 0.1, 0.1, 0.2, 0.2)
    assert read_stored_curve(second.folder) == create_curve(0.1, 0.1, 0.1, 0.3, 0.3)


def test_a_checkpoint_of_an_abandoned_branch_restores_its_own_history(tmp_path):
    train(tmp_path, 0.1, 12, crash_step=9)
    rollback = train(tmp_path, 0.2, 10, tmp_path / "0.1/step=4.ckpt")
    resumed = train(tmp_path, 0.3, 10, tmp_path / "0.1/step=8.ckpt")
    assert read_stored_curve(rollback.folder) == create_curve(0.1, 0.1, 0.1, 0.2, 0.2, 0.2)
    assert read_stored_curve(resumed.folder) == get_curve_values(resumed) == create_curve(0.1, 0.1, 0.1, 0.1, 0.1, 0.3)


def create_tracker(directory, score, state=None):
    tasks = [ScriptedTask(level=lambda step: score)]
    return Tracker(
        build_gpt(), build_tiny_tokenizer(), tasks, every_n_steps=2, dirpath=directory, loggers=[], state=state
    )


def test_a_resume_of_a_run_that_is_still_training_forks_it(tmp_path):
    with create_tracker(tmp_path, 0.1) as parent:
        parent.update(2)
        state = parent.state_dict()
        parent.update(4)
        with create_tracker(tmp_path, 0.2, state) as fork:
            fork.update(4)
    assert read_stored_curve(parent.folder) == create_curve(0.1, 0.1, 0.1)
    assert read_stored_curve(fork.folder) == create_curve(0.1, 0.1, 0.2)


def test_copies_with_one_run_id_and_different_results_are_both_found(tmp_path):
    with create_tracker(tmp_path / "first", 0.1) as tracker:
        state = tracker.state_dict()
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    for name, score in ("first", 0.2), ("second", 0.3):
        with create_tracker(tmp_path / name, score, state) as tracker:
            tracker.update(2)
    assert [read_stored_curve(run.folder)[2] for run in find_runs(tmp_path)] == [0.2, 0.3]


def test_a_copy_whose_first_step_was_evaluated_again_still_replaces_its_source(tmp_path):
    train(tmp_path, 0.1, 4, logger=CSVLogger(tmp_path))
    callback = build_callback([ScriptedTask(level=lambda step: 0.1), ScriptedTask("added")])
    fit(
        tmp_path,
        callback,
        module=DeterministicModule(),
        ckpt_path=tmp_path / "0.1/step=4.ckpt",
        logger=CSVLogger(tmp_path),
    )
    assert open_run(tmp_path).folder == callback.folder
    for path in list(tmp_path.rglob("attempts.json")):  # As version 0.1 leaves it.
        path.unlink()
    assert open_run(tmp_path).folder == callback.folder


@pytest.mark.parametrize("output_name", ["moved", "elsewhere"])
def test_a_moved_run_directory_keeps_its_results_and_its_best_checkpoint(tmp_path, output_name):
    def get_score(step):
        return 0.9 if step == 2 else 0.5

    first = train(tmp_path / "original", get_score, 4, None, BestCheckpoint(), logger=CSVLogger(tmp_path / "original"))
    moved = (tmp_path / "original").rename(tmp_path / "moved")
    output_directory = tmp_path / output_name
    checkpoint = moved / "checkpoints/step=4.ckpt"
    second = train(
        output_directory, get_score, 8, checkpoint, best := BestCheckpoint(), logger=CSVLogger(output_directory)
    )
    assert second.run_id == first.run_id
    assert read_stored_curve(open_run(tmp_path).folder) == create_curve(0.5, 0.9, 0.5, 0.5, 0.5)
    assert (best.best_step, Path(best.best_model_path).parent) == (2, moved / "checkpoints")


@pytest.mark.parametrize(("peak_step", "crash_step"), [(6, None), (6, 7), (2, None)])
def test_best_checkpoint_keeps_the_first_runs_file_after_a_resume_from_an_earlier_step(tmp_path, peak_step, crash_step):
    first = BestCheckpoint()
    train(tmp_path, lambda step: 0.5 - abs(step - peak_step) / 20, 8, None, first, crash_step=crash_step)
    expected = Path(first.best_model_path).read_bytes()
    second = BestCheckpoint()
    train(tmp_path, lambda step: step / 10, 10, tmp_path / "checkpoints/step=4.ckpt", second)
    assert Path(first.best_model_path).read_bytes() == expected
    assert sorted(map(str, tmp_path.rglob("best-*"))) == sorted([first.best_model_path, second.best_model_path])


def test_best_checkpoint_saves_under_a_remote_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = f"memory://{tmp_path.name}"
    fit(root, build_callback(every_n_steps=2), best := BestCheckpoint())
    assert best.best_model_path.startswith(f"{root}/checkpoints/")
    assert len(fsspec.filesystem("memory").glob(f"{root}/checkpoints/*.ckpt")) == 1
    assert not list(tmp_path.rglob("*.ckpt"))
    fsspec.filesystem("memory").rm(root, recursive=True)


def add_unknown_keys(value):
    """Add a key to every mapping except fingerprints, whose keys are all significant."""
    if isinstance(value, dict):
        entries = {key: entry if key == "fingerprint" else add_unknown_keys(entry) for key, entry in value.items()}
        return entries | {"added_later": 1}
    return list(map(add_unknown_keys, value)) if isinstance(value, list) else value


def test_unknown_keys_are_ignored_at_every_level(tmp_path, capsys):
    class LossLoggingModule(DeterministicModule):
        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := super().training_step(batch, batch_idx))
            return loss

    def train_run(max_steps, checkpoint=None):
        callback = build_callback(build_real_tasks(), every_n_steps=2)
        other_callbacks = BestCheckpoint(), PlateauStopping("train_loss"), ForgettingStopping()
        checkpointer = ModelCheckpoint(tmp_path, "last", every_n_train_steps=4)
        fit(
            tmp_path,
            callback,
            *other_callbacks,
            checkpointer,
            module=LossLoggingModule(),
            max_steps=max_steps,
            ckpt_path=checkpoint,
        )
        return callback

    def read_report():
        capsys.readouterr()
        assert main(["report", str(tmp_path), "--json", "--out", str(tmp_path / "report.html")]) == 0
        return json.loads(capsys.readouterr().out)["curves"]

    directory = train_run(4).folder
    expected = read_report()
    for path in directory.rglob("*.json"):
        path.write_text(json.dumps(add_unknown_keys(json.loads(path.read_text()))))
    checkpoint = torch.load(tmp_path / "last.ckpt")
    for key in [key for key in checkpoint["callbacks"] if not key.startswith("ModelCheckpoint")]:
        checkpoint["callbacks"][key] = add_unknown_keys(checkpoint["callbacks"][key])
    torch.save(checkpoint, tmp_path / "last.ckpt")
    assert read_report() == expected
    resumed = train_run(6, tmp_path / "last.ckpt")
    assert (
        list(get_curve_values(resumed, "quiz/accuracy")) == list(read_stored_curve(directory, "quiz")) == [0, 2, 4, 6]
    )
