import contextlib
import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from evalcallbacks import Estimate, MultipleChoice, evaluate
from evalcallbacks.cli.main import main
from evalcallbacks.reports.store import open_run
from tests.support.tiny_models import EOS_TOKEN, build_seeded, build_tiny_tokenizer
from tests.support.tinylm_runs import (
    ITEMS,
    RUN_DIRECTORY,
    get_checkpoint_path,
    read_stored_records,
    run_train_command,
    write_inputs,
)

PASS_AT_K_CONFIG = {
    "class_path": "evalcallbacks.PassAtK",
    "init_args": {"items": "probes.jsonl", "k": 2, "samples": 3, "max_new_tokens": 4},
}


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("trained")), mock.patch.dict(os.environ):
        write_inputs()
        Path("probes.jsonl").write_text('{"prompt": "A cat", "expect": ["sat"]}\n{"prompt": "He", "expect": ["was"]}')
        assert run_train_command("--benchmark.tasks", json.dumps([PASS_AT_K_CONFIG])) == 0
        return Path.cwd()


@pytest.fixture(autouse=True)
def use_copy_of_run(trained_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_directory, tmp_path / "copy"))


def run_eval(*options):
    return main(["eval", *map(str, options)])


def read_results(run):
    return {
        key: (record.tokens, record.learning_rate, record.result.fingerprint, record.result.items)
        for key, record in read_stored_records(run).items()
    }


def test_checkpoint_directory_reproduces_the_callback_results():
    assert run_eval(RUN_DIRECTORY, "--out", "again", "--accelerator", "cpu") == 0
    assert len(read_results(RUN_DIRECTORY)) == 9
    assert read_results("again") == read_results(RUN_DIRECTORY)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_precision_defaults_to_that_of_the_run(device):
    with mock.patch.dict(os.environ):
        run_train_command("--name=half", "--trainer.precision=bf16-mixed", f"--trainer.accelerator={device}")
    run_eval("runs/half", "--out=half", f"--accelerator={device}")
    run_eval("runs/half", "--out=full", f"--accelerator={device}", "--precision=32")
    assert read_results("half") == read_results("runs/half") != read_results("full")


def test_new_tasks_are_added_to_the_run_store_and_no_file_is_modified():
    before = {file: file.read_bytes() for file in RUN_DIRECTORY.glob("evaluations/**/*.json")}
    shutil.copy("mine.jsonl", "later.jsonl")
    options = ["--tasks", "mine.jsonl", "later.jsonl", "--out_of_domain", "text.txt", "--precision", "bf16-mixed"]
    assert run_eval(RUN_DIRECTORY, "--step", 8, *options) == 0
    assert {("later", 8), ("out_of_domain", 8), ("mine", 0)} <= read_stored_records(RUN_DIRECTORY).keys()
    assert ("later", 4) not in read_stored_records(RUN_DIRECTORY)
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.slow
def test_background_task_runs_only_with_an_explicit_config(monkeypatch, capsys):
    monkeypatch.setattr(MultipleChoice, "background", True)
    run_eval(RUN_DIRECTORY, "--step=8", "--out=default")
    run_eval(RUN_DIRECTORY, "--step=8", "--out=explicit", "--config", RUN_DIRECTORY / "config.yaml")
    assert read_stored_records("explicit").keys() - read_stored_records("default").keys() == {("mine", 8)}
    assert capsys.readouterr().out.count("mine is skipped") == 1


def test_stored_nan_score_is_replaced():
    record = read_stored_records(RUN_DIRECTORY)["mine", 8]
    missing = dict.fromkeys(record.result.metrics, Estimate(math.nan, math.nan, math.nan))
    open_run(RUN_DIRECTORY).write(replace(record, result=replace(record.result, metrics=missing)))
    run_eval(get_checkpoint_path(RUN_DIRECTORY, 8), "--tasks", "mine.jsonl", "--accelerator", "cpu")
    assert read_stored_records(RUN_DIRECTORY)["mine", 8].result.metrics == record.result.metrics


def test_checkpoint_is_evaluated_without_its_run_directory():
    shutil.move(get_checkpoint_path(RUN_DIRECTORY, 4), "alone.ckpt")
    assert run_eval("alone.ckpt", "--tasks", "mine.jsonl", "--accelerator", "cpu") == 0
    assert read_results("runs/eval-alone") == {("mine", 4): read_results(RUN_DIRECTORY)["mine", 4]}


@pytest.mark.slow
def test_transformers_trainer_checkpoints_give_a_curve():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=352, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=build_tiny_tokenizer(), eos_token=EOS_TOKEN)
    tokenizer.save_pretrained("tuned")
    expected = {}
    for step in (20, 100):
        model = build_seeded(transformers.GPT2LMHeadModel, config, seed=step)
        model.save_pretrained(f"tuned/checkpoint-{step}")
        expected[step] = evaluate(model, tokenizer, [MultipleChoice(ITEMS, name="mine")])["mine"].items
    assert run_eval("tuned", "--tasks", "mine.jsonl", "--accelerator", "cpu") == 0
    assert {
        step: record.result.items for (_, step), record in read_stored_records("runs/eval-tuned").items()
    } == expected


@pytest.mark.external
def test_hub_model_selects_the_correct_ending():
    assert run_eval("distilbert/distilgpt2", "--tasks", "mine.jsonl") == 0
    [record] = read_stored_records("runs/eval-distilgpt2").values()
    assert record.result.items[1]["prediction"] == 1  # A dropped teacup breaks.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("runs/txet", "runs/txet: no such file"),
        ("text.txt", "not a valid checkpoint"),
        (f"{RUN_DIRECTORY}/evaluations", "no checkpoint"),
        (f"{RUN_DIRECTORY} --step 5", "Its steps: 0, 4, 8"),
        (f"{RUN_DIRECTORY} --precision 12", "Precision '12' is invalid"),
        (f"{RUN_DIRECTORY} --config mine.jsonl", "mine.jsonl: not YAML"),
        (f"{RUN_DIRECTORY} --tasks missing.csv", "neither a task nor a file"),
    ],
)
def test_invalid_argument_exits_with_an_error_message(capsys, options, message):
    assert run_eval(*options.split()) == 2
    assert message in capsys.readouterr().err


def test_checkpoints_of_different_runs_are_rejected(capsys):
    other = torch.load(get_checkpoint_path(RUN_DIRECTORY, 4))
    other["hyper_parameters"]["heads"] = 4
    torch.save(other, get_checkpoint_path(RUN_DIRECTORY, 4))
    assert run_eval(RUN_DIRECTORY) == 2
    assert "different models" in capsys.readouterr().err
    shutil.copytree(RUN_DIRECTORY, RUN_DIRECTORY.with_name("version_1"))
    assert run_eval(RUN_DIRECTORY.parent) == 2
    assert "holds 2 runs" in capsys.readouterr().err


def test_results_at_another_max_length_are_stored_as_a_separate_curve(capsys):
    Path("long.jsonl").write_text(json.dumps({"context": "The cat sat. " * 9, "choices": [" a", " b"], "answer": 0}))
    for step, max_length in (4, 4), (8, 6):
        Path("length.yaml").write_text(f"tasks: [long.jsonl]\nbenchmark: {{max_length: {max_length}}}")
        assert (
            run_eval(RUN_DIRECTORY, "--config", "length.yaml", "--step", step, "--out", "again", "--accelerator", "cpu")
            == 0
        )
    assert "long is stored as a separate curve: max_length is 6 against 4" in capsys.readouterr().out
    assert [series.steps for series in open_run("again").list_series() if series.task == "long"] == [[4], [8]]
