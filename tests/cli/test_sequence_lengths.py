"""Scores at different effective lengths are not compared or gated, and the message names the lengths."""

import json

import pytest

from evalcallbacks import Perplexity, Tracker
from evalcallbacks.cli.main import main
from tests.integrations.lightning.test_batches import build_short_and_long_tasks
from tests.support.lightning_runs import build_gpt
from tests.support.tiny_models import TEXT, build_tiny_tokenizer


def store_run(directory, max_length, tasks=None):
    tasks = tasks or build_short_and_long_tasks()
    model = build_gpt(block_size=256)
    with Tracker(model, build_tiny_tokenizer(), tasks, dirpath=directory, loggers=[], max_length=max_length) as tracker:
        return tracker.folder


def run_gate(run, capsys, config, *options):
    (run / "gate.yaml").write_text(config)
    capsys.readouterr()
    main(["gate", str(run), "--config", str(run / "gate.yaml"), "--json", *map(str, options)])
    return {check["name"]: check for check in json.loads(capsys.readouterr().out)["lines"]}


@pytest.mark.parametrize(("task", "lengths"), [("long", (16, 24)), ("long", (256, 24)), ("text", (16, 24))])
@pytest.mark.parametrize("records_length", [True, False])
def test_compare_and_gate_reject_other_lengths(tmp_path, capsys, task, lengths, records_length):
    baseline, candidate = (store_run(tmp_path / str(length), length) for length in lengths)
    for path in [] if records_length else candidate.rglob("step-*.json"):  # As version 0.1 writes it.
        document = json.loads(path.read_text())
        del document["max_length"]
        path.write_text(json.dumps(document))
    expected = f"max_length is {lengths[0]} against {lengths[1]}"
    assert main(["compare", str(baseline), str(candidate), "--tasks", task]) == 2
    assert expected in capsys.readouterr().err
    name = f"{task}/bits_per_byte"
    check = run_gate(candidate, capsys, f"{name}: {{at_most: baseline + 5}}", "--baseline", baseline)[name]
    assert check["status"] == "not measured"
    assert expected in check["note"]


def test_items_that_fit_both_lengths_are_compared(tmp_path):
    runs = [str(store_run(tmp_path / str(length), length)) for length in (16, 24)]
    assert main(["compare", *runs, "--tasks", "short"]) == 0


def test_the_perplexity_gap_needs_equal_windows(tmp_path, capsys):
    run = store_run(tmp_path / "run", 16, [Perplexity(TEXT, name="held_out")])
    other = store_run(tmp_path / "other", 24, [Perplexity(TEXT, name="out_of_domain")])
    for path in (other / "results").iterdir():
        path.rename(run / "results" / path.name)
    check = run_gate(run, capsys, "perplexity_gap: {at_most: 2}")["perplexity_gap"]
    assert check["status"] == "not measured"
    assert "max_length is 24 against 16" in check["note"]
