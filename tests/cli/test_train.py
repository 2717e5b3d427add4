"""`evalcallbacks train`: its outputs, resuming, config validation and the bundled configs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evalcallbacks.cli.main import main
from evalcallbacks.cli.train import TrainCLI
from evalcallbacks.reports.store import open_run
from evalcallbacks.tinylm.model import GPT
from tests.support.tinylm_runs import (
    ITEMS,
    RUN_DIRECTORY,
    TEXT,
    get_checkpoint_path,
    load_flat_weights,
    read_stored_records,
    run_train_command,
    write_inputs,
)

ROOT = Path(__file__).parents[2]
NEXT_RUN = RUN_DIRECTORY.with_name("version_1")


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # Lightning sets both variables, and monkeypatch restores them.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    write_inputs()


def run_train_script(*options):
    process = subprocess.run([sys.executable, ROOT / "train.py", *map(str, options)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_scalars(run, tag):
    return {event.step: event.value for event in EventAccumulator(str(run)).Reload().Scalars(tag)}


def test_a_run_reports_contamination_first_and_writes_curves_and_checkpoints(capsys):
    leak = f"{ITEMS[0]['context']} {ITEMS[0]['choices'][0]}".replace("zebra", "ZEBRA, yes,")
    Path("mine.jsonl").write_text("\n".join(map(json.dumps, [*ITEMS, ITEMS[0] | {"context": leak[:-9]}])))
    Path("text.txt").write_text(TEXT + leak)
    assert run_train_command("--data.out_of_domain", "mine.jsonl") == 0
    output = capsys.readouterr().out
    assert output.index("mine: 1 of 4 items are in the training text") < output.index("Step 0")
    assert open_run(RUN_DIRECTORY).read_run_metadata()["contamination"]["mine"]["leaked"] == [3]
    assert output.endswith(f"tensorboard --logdir {RUN_DIRECTORY}\n")
    assert set(read_stored_records(RUN_DIRECTORY)) == {
        (task, step) for task in ("mine", "held_out", "out_of_domain") for step in (0, 4, 8)
    }
    assert read_stored_records(RUN_DIRECTORY)["mine", 8].tokens == 8 * 4 * 32
    curve = read_scalars(RUN_DIRECTORY, "held_out/bits_per_byte")
    assert curve[0] > curve[4] > curve[8]
    assert sorted((RUN_DIRECTORY / "checkpoints").iterdir()) == [
        get_checkpoint_path(RUN_DIRECTORY, step) for step in (0, 4, 8)
    ]


@pytest.mark.parametrize("step", [4, pytest.param(0, marks=pytest.mark.slow)])
def test_a_resume_from_another_directory_is_bit_identical_and_overwrites_nothing(monkeypatch, tmp_path, step):
    run_train_command("--model.dropout", 0.2, "--trainer.accumulate_grad_batches", 2)
    modification_time = get_checkpoint_path(RUN_DIRECTORY, 8).stat().st_mtime_ns
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert main(["train", "--ckpt_path", str(tmp_path / get_checkpoint_path(RUN_DIRECTORY, step))]) == 0
    monkeypatch.chdir(tmp_path)
    assert torch.equal(load_flat_weights(NEXT_RUN, 8), load_flat_weights(RUN_DIRECTORY, 8))
    assert (
        read_stored_records(NEXT_RUN)["held_out", 8].result.metrics
        == read_stored_records(RUN_DIRECTORY)["held_out", 8].result.metrics
    )
    assert get_checkpoint_path(RUN_DIRECTORY, 8).stat().st_mtime_ns == modification_time
    assert len(list(Path("runs/.cache").glob("*/tokens-*"))) == 1


@pytest.mark.slow
def test_the_same_command_starts_a_run_resumes_it_and_detects_its_completion():
    run_train_command("--name", "uninterrupted", "--model.schedule", "constant")
    for steps in (5, 8, 8):
        assert (
            run_train_command("--ckpt_path", "last", "--model.schedule", "constant", "--trainer.max_steps", steps) == 0
        )
    assert not NEXT_RUN.exists()
    assert torch.equal(load_flat_weights(RUN_DIRECTORY, 8), load_flat_weights("runs/uninterrupted/version_0", 8))
    assert list(read_scalars(RUN_DIRECTORY, "mine/accuracy")) == [0, 4, 5, 8]


@pytest.mark.slow
def test_a_resume_on_another_text_keeps_the_tokenizer_and_gets_a_new_directory():
    run_train_command()
    Path("other.txt").write_text(TEXT.upper())
    assert run_train_command("--ckpt_path", RUN_DIRECTORY, "--data.path", "other.txt", "--trainer.max_steps", 12) == 0
    saved = [
        torch.load(file)["hyper_parameters"]
        for file in (get_checkpoint_path(RUN_DIRECTORY, 8), get_checkpoint_path(NEXT_RUN, 12))
    ]
    assert saved[0]["tokenizer"] == saved[1]["tokenizer"]


@pytest.mark.slow
def test_a_two_device_run_resumes_exactly_and_on_one_device():
    run_train_script("--config", "small.yaml", "--trainer.devices", 2)
    run_train_script("--ckpt_path", get_checkpoint_path(RUN_DIRECTORY, 4))
    assert torch.equal(load_flat_weights(NEXT_RUN, 8), load_flat_weights(RUN_DIRECTORY, 8))
    main(
        [
            "train",
            "--ckpt_path",
            str(get_checkpoint_path(RUN_DIRECTORY, 4)),
            "--trainer.devices=1",
            "--data.batch_size=8",
        ]
    )
    torch.testing.assert_close(
        load_flat_weights(RUN_DIRECTORY.with_name("version_2"), 8),
        load_flat_weights(RUN_DIRECTORY, 8),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.path missing.txt", "missing.txt: there is no such file"),
        ("--data.path hf://datasets/owner/name", "name one file"),
        ("--data.batch_size 5000", "too short to train on"),
        ("--model.widht 3", "--model.widht"),
        ("--model.schedule linear", "cosine"),
        ("--model.heads 3", "a multiple of 2 * heads"),
        ("--model.dropout 1", "model.dropout must be in [0, 1), got 1.0"),
        ("--trainer.max_epochs 2", "trainer.max_steps"),
        ("--trainer.accelerator abacus", "trainer: "),
        ("--benchmark.steps [2]", "mutually exclusive"),
        ("--tasks hellaswag", "hellaswag_tiny, probes"),
        ("--tasks mine.jsonl mine.jsonl", "Two tasks are named 'mine'"),
        ("--benchmark.tasks+=PassAtK --benchmark.tasks.k=20", "train: pass_at_20: k is 20"),
        ("--plateau.min_gain 5", "train: min_gain is 5"),
        ("--seed_everything=-1", "seed_everything must be in [0, 4294967295], got -1"),
        ("--config mine.jsonl", "mine.jsonl: not YAML"),
        ("--config nothing.yaml", "tinystories_10m, tinystories_plateau"),
        ("--ckpt_path text.txt", "not a valid checkpoint"),
        ("--plateau.monitor mine/acuracy", "mine/accuracy"),
    ],
)
def test_an_invalid_option_prints_one_message_and_leaves_no_run_directory(capsys, options, message):
    assert run_train_command(*options.split()) == 2
    assert message in capsys.readouterr().err
    assert not RUN_DIRECTORY.exists()


@pytest.mark.slow
def test_a_resume_with_another_architecture_is_rejected(capsys):
    run_train_command()
    assert run_train_command("--ckpt_path", RUN_DIRECTORY, "--model.width", 32) == 2
    assert "model.width is 32, but the checkpoint's is 16" in capsys.readouterr().err


def test_the_reference_config_has_its_documented_size_and_schedule():
    config = yaml.safe_load((ROOT / "configs/tinystories_10m.yaml").read_text())
    shape = [config["model"][name] for name in ("width", "layers", "heads", "block_size")]
    with torch.device("meta"):
        parameter_count = sum(weight.numel() for weight in GPT(config["data"]["vocab_size"], *shape).parameters())
    assert 9.5e6 < parameter_count < 10.5e6
    assert (config["trainer"], config["benchmark"]) == ({"max_steps": 12_000}, {"steps": [4_000, 8_000, 12_000]})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stops"), [("configs/tinystories_10m.yaml", False), ("tinystories_plateau", True)])
def test_a_bundled_config_is_found_from_any_directory_and_downloads_its_text(monkeypatch, name, stops):
    requests = []

    def download(repository, file, repo_type):
        requests.append((repository, file, repo_type))
        return "text.txt"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    cli = TrainCLI(["--config", name, "--data.batch_size=1"])
    assert requests == [("roneneldan/TinyStories", "TinyStoriesV2-GPT4-train.txt", "dataset")]
    assert any(type(callback).__name__ == "PlateauStopping" for callback in cli.trainer.callbacks) == stops


@pytest.mark.slow
def test_a_plateau_ends_the_run_early_and_the_run_can_be_resumed(capsys):
    constant_rate_options = [
        "--model.schedule=constant",
        "--model.learning_rate=1e-7",
        "--plateau.monitor=held_out/bits_per_byte",
    ]
    assert run_train_command(*constant_rate_options, "--trainer.max_steps=200", "--checkpoint_every=1000") == 0
    assert "Stopped on a plateau" in capsys.readouterr().out
    final_step = max(step for _, step in read_stored_records(RUN_DIRECTORY))
    assert final_step < 180
    [plateau] = RUN_DIRECTORY.glob("checkpoints/plateau*")
    assert main(["train", "--ckpt_path", str(plateau), "--plateau=null", f"--trainer.max_steps={final_step + 9}"]) == 0
    assert get_checkpoint_path(NEXT_RUN, final_step + 9).exists()


@pytest.mark.slow
def test_the_wheel_contains_the_configs_and_the_demo_corpus(tmp_path):
    for name in ("evalcallbacks", "configs"):
        shutil.copytree(ROOT / name, Path("source", name), symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), "wheel", "zip")
    for directory in ("configs", "data"):
        source, packaged = (Path(root, "evalcallbacks/tinylm", directory) for root in ("source", "wheel"))
        assert (
            sorted(file.name for file in packaged.rglob("*.*"))
            == sorted(file.name for file in source.rglob("*.*"))
            != []
        )


@pytest.mark.slow
def test_the_demo_improves_all_three_curves():
    output = run_train_script()
    run = Path("runs/demo/version_0")
    assert output.endswith(f"tensorboard --logdir {run}\n")
    results = read_stored_records(run)
    for task in ("hellaswag_tiny", "probes", "pass_at_5"):
        first, last = (results[task, step].result for step in (0, 960))
        assert last.metrics[last.main.name].low > first.metrics[first.main.name].high
    accuracy = read_scalars(run, "hellaswag_tiny/accuracy")
    assert abs(accuracy[0] - 0.25) < 0.04
    assert accuracy[960] >= 0.30


@pytest.mark.cuda
def test_a_run_selects_the_gpu_and_mixed_precision_and_resumes():
    assert run_train_command("--trainer.accelerator=auto", "--model.dropout=0.1") == 0
    assert torch.load(get_checkpoint_path(RUN_DIRECTORY, 8))["precision"] in ("bf16-mixed", "16-mixed")
    assert main(["train", "--ckpt_path", str(get_checkpoint_path(RUN_DIRECTORY, 4))]) == 0
    torch.testing.assert_close(load_flat_weights(NEXT_RUN, 8), load_flat_weights(RUN_DIRECTORY, 8), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("{k: 20}", "pass_at_20: k is 20, but samples is 10."), ("{attempts: 20}", "Option 'attempts' is not accepted")],
)
def test_an_error_in_a_configured_task_is_reported_on_one_line(capsys, arguments, cause):
    Path("bad.yaml").write_text(
        f"benchmark: {{tasks: [{{class_path: evalcallbacks.PassAtK, init_args: {arguments}}}]}}"
    )
    assert run_train_command("--config", "bad.yaml") == 2
    error = capsys.readouterr().err
    assert cause in error.splitlines()[0]
    assert "NoneType" not in error
