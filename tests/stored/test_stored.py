"""A run and a checkpoint written by version 0.1 still open. A failure here also affects users' stored results."""

import json
import shutil

import pandas as pd
import pytest

from evalcallbacks.cli.main import main
from evalcallbacks.reports.store import open_run
from tests.stored.make import STORED_DIRECTORY, run_train_command

TASKS = ["choices", "words", "held_out"]


def get_result_path(task, step):
    (path,) = STORED_DIRECTORY.glob(f"run/results/{task}-*/step-{step:08d}.json")
    return path


def read_bits_per_byte(task, step):
    return json.loads(get_result_path(task, step).read_bytes())["metrics"]["bits_per_byte"]["value"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_run_is_reported_and_compared(capsys):
    assert main(["report", str(STORED_DIRECTORY / "run"), "--json", "--out", "page.html"]) == 0
    curves = {curve["tag"]: curve["points"] for curve in json.loads(capsys.readouterr().out)["curves"]}
    for task in TASKS:
        points = {point["step"]: point["value"] for point in curves[f"{task}/bits_per_byte"]}
        assert points == {step: read_bits_per_byte(task, step) for step in (0, 4, 8)}
    assert main(["compare", f"{STORED_DIRECTORY / 'run'}@0", f"{STORED_DIRECTORY / 'run'}@8", "--json"]) == 0
    (difference,) = json.loads(capsys.readouterr().out)["tasks"]["choices"]["differences"]
    gain = read_bits_per_byte("choices", 8) - read_bits_per_byte("choices", 0)
    assert difference["metrics"]["bits_per_byte"]["value"] == pytest.approx(gain)


def test_pandas_opens_a_result_file():
    assert list(pd.read_json(get_result_path("choices", 8), orient="table")["type"]) == [
        "cause",
        "cause",
        "place",
        "place",
    ]


def test_the_checkpoint_reproduces_the_stored_scores_and_fingerprints():
    tasks = [str(STORED_DIRECTORY / "input" / f"{task}.jsonl") for task in ("choices", "words")]
    assert (
        main(
            ["eval", str(STORED_DIRECTORY / "step-8.ckpt"), "--tasks", *tasks, "--out", "again", "--accelerator", "cpu"]
        )
        == 0
    )
    actual_series = open_run("again").series()
    stored_series = open_run(STORED_DIRECTORY / "run").series()
    for task in ("choices", "words"):
        assert actual_series[task].describe_differences(stored_series[task]) == ""
        score = actual_series[task].read_record(8).result.metrics["bits_per_byte"].value
        assert score == pytest.approx(read_bits_per_byte(task, 8), rel=1e-4)


def test_training_resumes_from_the_checkpoint_with_its_curves(tmp_path, capsys):
    shutil.copytree(STORED_DIRECTORY / "run", tmp_path / "run")
    run_train_command("--ckpt_path", STORED_DIRECTORY / "step-8.ckpt", "--trainer.max_steps", 12)
    assert "starts a new curve" not in capsys.readouterr().out
    steps = {task: series.steps for task, series in open_run("runs").series().items()}
    assert steps == {task: [0, 4, 8, 12] for task in TASKS}
