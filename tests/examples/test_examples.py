"""Runs each example at a small size, as its user would, and reads what it stored."""

import importlib
from pathlib import Path

import pytest
import torch

from evalcallbacks.reports.store import find_runs, open_run
from evalcallbacks.tinylm.story_generator import generate_stories

TINY = ["stories.txt", "--width", "32", "--layers", "1"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    Path("stories.txt").write_text("\n\n".join(generate_stories(600)))


def read_curve(run, task, metric):
    return {record.step: record.result.metrics[metric].value for record in run.records(task)}


@pytest.mark.slow
def test_three_added_lines_benchmark_a_character_model():
    example = importlib.import_module("nanogpt")
    example.main([*TINY, "--steps", "3"])
    run = open_run("lightning_logs")
    assert Path(example.__file__).read_text().count("  # added\n") == 3
    assert set(run.series()) == {"hellaswag_tiny", "probes", "pass_at_5"}
    assert [record.result.error for record in run.records() if record.result.error] == []
    bits = read_curve(run, "hellaswag_tiny", "bits_per_byte")
    assert bits[3] < bits[0]


@pytest.mark.external
def test_the_sweep_prunes_a_trial_early_and_compares_the_two_best(capfd):
    pytest.importorskip("optuna")
    study = importlib.import_module("sweep").main([*TINY, "--steps", "50", "--trials", "5", "--items", "60"])
    ends = sorted(run.series()["endings"].steps[-1] for run in find_runs("sweep"))
    pruned = sum(trial.state.name == "PRUNED" for trial in study.trials)
    assert pruned == sum(end < 50 for end in ends) > 0
    compared = capfd.readouterr().out.rpartition("A = ")[2]
    assert "B - A, paired" in compared
    assert Path(study.best_trial.user_attrs["run"]).name in compared


@pytest.mark.external
def test_fine_tuning_learns_the_domain_and_keeps_its_best_checkpoint():
    pytest.importorskip("transformers")
    path = importlib.import_module("finetune").main(["--steps", "12", "--every", "6", "--general", "16"])
    rates = read_curve(open_run("lightning_logs"), "kiln_probes", "pass_rate")
    best = max([6, 12], key=rates.get)
    assert rates[best] > rates[0]
    assert torch.load(path, mmap=True)["global_step"] == best
    Path(path).unlink()  # It has 1.6 GB, and pytest keeps its directories.
