"""Every task, callback and stored file of version 0.1 still opens and resumes."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch

from evalcallbacks import evaluate
from evalcallbacks.cli.main import main
from evalcallbacks.reports.store import open_run
from tests.stored import scenarios
from tests.stored.make_snapshots import JSON_COMMANDS, run_json_command
from tests.stored.snapshots import SNAPSHOT_DIRECTORY, get_key_names, restore_snapshot
from tests.support.tiny_models import build_tiny_tokenizer

#: The tasks of `all_tasks` whose fingerprints have changed intentionally since 0.1. CHANGELOG.md gives the reasons.
CHANGED_TASKS = {"code", "pairwise", "expectations", "pass_at_2"}


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_metrics(task, step):
    """The stored values by metric, read without the package."""
    (path,) = Path().glob(f"evaluations/*/results/{task}-*/step-{step:08d}.json")
    return {name: estimate["value"] for name, estimate in json.loads(path.read_bytes())["metrics"].items()}


def find_checkpoint(prefix):
    (path,) = Path.cwd().glob(f"checkpoints/{prefix}*.ckpt")
    return path


def get_checkpoint_step(path):
    return int(re.search(r"step=(\d+)", path.name)[1])


def get_stored_steps():
    return {task: series.steps for task, series in open_run(".").series().items()}


def test_snapshots_hold_no_absolute_paths_but_the_placeholder():
    for path in filter(Path.is_file, SNAPSHOT_DIRECTORY.rglob("*")):
        assert not re.search(rb"(?<!\w)/(tmp|home|root|work|Users|var)/", path.read_bytes()), path


def test_resume_continues_the_curves_of_unchanged_tasks_only(capsys):
    restore_snapshot("all_tasks")
    callbacks = scenarios.create_all_callbacks()
    scenarios.fit_module(callbacks, 8, "last.ckpt")
    names = [task.name for task in callbacks[0].tasks]
    expected_steps = {name: [4, 8] if name in CHANGED_TASKS else [0, 4, 8] for name in names}
    assert get_stored_steps() == expected_steps
    assert {tag.split("/")[0]: list(points) for tag, points in callbacks[0].history.items()} == expected_steps
    announcements = [line for line in capsys.readouterr().out.splitlines() if "new curve" in line]
    announced = {name for name in names if any(re.match(rf"{name}\b", line) for line in announcements)}
    assert announced == CHANGED_TASKS


def test_unchanged_tasks_give_the_stored_scores():
    restore_snapshot("all_tasks")
    module = scenarios.LanguageModule.load_from_checkpoint("last.ckpt", weights_only=True, map_location="cpu")
    # The scripted task is a function of the step, which `evaluate` does not have.
    tasks = [task for task in scenarios.create_tasks() if task.name not in CHANGED_TASKS | {"scripted", "pairwise"}]
    for name, result in evaluate(module.gpt, build_tiny_tokenizer(), tasks).items():
        actual = {metric: estimate.value for metric, estimate in result.metrics.items()}
        assert actual == pytest.approx(read_metrics(name, 4), rel=1e-4), name


@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_json_output_keeps_its_keys(command):
    restore_snapshot("all_tasks")
    expected = set(json.loads(Path("json_keys.json").read_bytes())[command])
    assert expected - get_key_names(run_json_command(command)) == set()


def test_report_reads_the_gate_settings_and_the_ratings():
    restore_snapshot("all_tasks")
    Path("gate.yaml").unlink()
    assert main(["report", ".", "--out", "report.html"]) == 0
    page = Path("report.html").read_text("utf-8")
    assert "held_out_perplexity" in page
    assert "perplexity_gap" not in page
    assert main(["rate", ".", "--task", "judge", "--sheet", "again.csv", "--rater", "model"]) == 0
    with Path("again.csv").open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    assert [list(map(float, row[3:])) for row in rows] == [[4, 3, 2, 1, 0, 5]] * len(scenarios.JUDGE_PROMPTS)


def test_best_checkpoint_restores_its_best_score():
    restore_snapshot("all_tasks")
    callbacks = scenarios.create_all_callbacks()
    callbacks[0].tasks[-1].get_score = lambda step: 0.5 if step == 4 else 0.25
    best_path = find_checkpoint("best-")
    scenarios.fit_module(callbacks, 8, "last.ckpt")
    assert (callbacks[1].best_model_path, callbacks[1].best_model_score) == (str(best_path), 0.5)
    assert best_path.exists()


def test_judge_grades_the_ungraded_step_and_keeps_its_cache_and_spending():
    restore_snapshot("ungraded")
    (spending_path,) = Path().glob("evaluations/*/work/judge-*/spending.jsonl")
    stored_dollars = sum(json.loads(line).get("dollars", 0) for line in spending_path.read_text().splitlines())
    (cache_path,) = Path().glob("evaluations/*/work/judge-*/cache.jsonl")
    cache_path.write_text(cache_path.read_text().replace("By length.", "From the cache."))
    (ungraded_path,) = Path().glob("evaluations/*/work/ungraded/*/4.json")
    document = json.loads(ungraded_path.read_bytes())
    # A completion of step 0, whose grade is in the cache.
    document["outputs"]["rows"][0]["completions"] = open_run(".").records("judge")[0].result.items[0]["completions"]
    ungraded_path.write_text(json.dumps(document))
    assert get_stored_steps() == {"judge": [0]}

    judge = scenarios.create_judge(max_dollars=stored_dollars)
    scenarios.fit_module([scenarios.create_benchmark([judge])], 8, "last.ckpt")

    assert get_stored_steps() == {"judge": [0, 4, 8]}
    result = open_run(".").records("judge")[1].result
    assert result.items[0]["reason"] == "From the cache."
    assert result.details["dollars"] == pytest.approx(stored_dollars)


def test_interrupted_cooldown_ends_at_the_stored_step_with_the_stored_weights():
    restore_snapshot("plateau")
    cooled_path = find_checkpoint("cooled-")
    expected = torch.load(cooled_path, weights_only=True)
    callbacks = scenarios.create_plateau_callbacks()
    trainer = scenarios.fit_module(callbacks, scenarios.PLATEAU_MAX_STEPS, find_checkpoint("plateau-"))
    assert trainer.global_step == callbacks[1].stopped_step == get_checkpoint_step(cooled_path)
    torch.testing.assert_close(trainer.lightning_module.state_dict(), expected["state_dict"])


def test_plateau_checkpoint_of_a_completed_stop_trains_further():
    restore_snapshot("plateau")
    path = find_checkpoint("plateau-")
    Path(f"{path}.stopping").unlink()
    cooled_step = get_checkpoint_step(find_checkpoint("cooled-"))
    callbacks = scenarios.create_plateau_callbacks()
    assert scenarios.fit_module(callbacks, scenarios.PLATEAU_MAX_STEPS, path).global_step > cooled_step
    assert min(callbacks[0].history["scripted/accuracy"]) == 0


def test_run_that_stopped_on_a_plateau_stays_stopped():
    restore_snapshot("plateau")
    path = find_checkpoint("cooled-")
    trainer = scenarios.fit_module(scenarios.create_plateau_callbacks(), scenarios.PLATEAU_MAX_STEPS, path)
    assert trainer.global_step == get_checkpoint_step(path)


def test_run_that_stopped_on_forgetting_stays_stopped():
    restore_snapshot("forgetting")
    callbacks = scenarios.create_forgetting_callbacks()
    assert scenarios.fit_module(callbacks, 20, "last.ckpt").global_step == callbacks[1].stopped_step == 2


@pytest.mark.parametrize(
    ("snapshot", "create_tasks", "tag"),
    [
        ("tracker", scenarios.create_tracker_tasks, "choices/bits_per_byte"),
        pytest.param("lm_eval", lambda: [scenarios.create_lm_eval_task()], "quiz/acc", marks=pytest.mark.external),
    ],
)
def test_tracker_resumes_from_its_state(snapshot, create_tasks, tag):
    restore_snapshot(snapshot)
    task, metric = tag.split("/")
    expected = read_metrics(task, 0)[metric]
    archived = {path: path.read_bytes() for path in Path().glob("evaluations/*/set-aside/*/*/*.json")}
    tracker = scenarios.run_tracker(create_tasks(), 8, torch.load("tracker.pt", weights_only=True))
    actual = {step: estimate.value for step, estimate in tracker.history[tag].items()}
    assert actual == pytest.approx(dict.fromkeys([0, 4, 8], expected), rel=1e-4)
    assert get_stored_steps() == {task: [0, 4, 8]}
    assert all(path.read_bytes() == content for path, content in archived.items())


def test_train_command_resumes_from_its_run_directory_and_config():
    restore_snapshot("train_command")
    assert main(["train", "--ckpt_path", "output/stories/version_0", "--trainer.max_steps", "8"]) == 0
    assert [path.name for path in Path("output/stories").iterdir()] == ["version_0"]
    assert get_stored_steps() == {task: [0, 4, 8] for task in ("choices", "words", "held_out")}
