"""Wrote `run/` and `step-8.ckpt` beside this file: `python -m tests.stored.make`.

The files of a released version are never rewritten, and later versions must open them.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import torch

from evalcallbacks.cli.main import main

STORED_DIRECTORY = Path(__file__).parent
TRAIN_OPTIONS = """
    --data.path stories.txt --data.vocab_size 270 --data.batch_size 4 --tasks choices.jsonl words.jsonl
    --model.width 4 --model.layers 1 --model.heads 1 --model.block_size 48 --model.warmup_steps 2
    --benchmark.every_n_steps 4 --plateau.min_gain 0.02 --perplexity_tokens 64 --trainer.accelerator cpu
""".split()  # noqa: SIM905


def run_train_command(*options):
    """Run `evalcallbacks train` on a copy of `input/` in the working directory."""
    shutil.copytree(STORED_DIRECTORY / "input", ".", dirs_exist_ok=True)
    assert main(["train", *TRAIN_OPTIONS, *map(str, options)]) == 0


def make_paths_relative(value, run):
    """Replace the store's path in `value` with "run", and make the other paths relative to the working directory."""
    if isinstance(value, dict):
        return {key: make_paths_relative(entry, run) for key, entry in value.items()}
    return value.replace(str(run.absolute()), "run").replace(f"{Path.cwd()}/", "") if isinstance(value, str) else value


def write_stored_files():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_train_command("--trainer.max_steps", 8)
        (run,) = Path("runs").glob("*/version_0/evaluations/*")
        shutil.rmtree(STORED_DIRECTORY / "run", ignore_errors=True)
        shutil.copytree(run, STORED_DIRECTORY / "run")
        for path in (STORED_DIRECTORY / "run").rglob("*.json"):
            path.write_text(make_paths_relative(path.read_text("utf-8"), run), "utf-8")
        checkpoint = torch.load(max(Path("runs").rglob("*.ckpt")), weights_only=True)
        torch.save(make_paths_relative(checkpoint, run), STORED_DIRECTORY / "step-8.ckpt")


if __name__ == "__main__":
    write_stored_files()
