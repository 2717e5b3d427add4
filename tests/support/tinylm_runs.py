"""Runs a small `evalcallbacks train` in the working directory, and reads its outputs."""

import json
from pathlib import Path

import torch

from evalcallbacks.cli.main import main
from evalcallbacks.reports.store import open_run
from evalcallbacks.tinylm.story_generator import generate_stories

ITEMS = [
    {"context": "A zebra stood there. It was", "choices": ["striped.", "a spoon."], "answer": 0},
    {"context": "Quinn dropped a teacup and it", "choices": ["sang.", "broke."], "answer": 1},
    {"context": "Snow is", "choices": ["cold.", "loud."], "answer": 0},
]
SMALL_CONFIG = {
    "data": {"path": "text.txt", "vocab_size": 300, "batch_size": 4},
    "model": {"width": 16, "layers": 1, "heads": 2, "block_size": 32, "warmup_steps": 2},
    "trainer": {"max_steps": 8, "accelerator": "cpu"},
    "benchmark": {"every_n_steps": 4},
    "tasks": ["mine.jsonl"],
    "checkpoint_every": 4,
    "perplexity_tokens": 200,
}
RUN_DIRECTORY = Path("runs/text/version_0")
TEXT = "".join(f"{story}\n<|endoftext|>\n" for story in generate_stories(60))


def write_inputs():
    Path("text.txt").write_text(TEXT)
    Path("mine.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    Path("small.yaml").write_text(json.dumps(SMALL_CONFIG))


def run_train_command(*options):
    return main(["train", "--config", "small.yaml", *map(str, options)])


def get_checkpoint_path(run, step):
    return Path(run) / "checkpoints" / f"step-{step:06d}.ckpt"


def load_flat_weights(run, step):
    state = torch.load(get_checkpoint_path(run, step), map_location="cpu")["state_dict"]
    return torch.cat([weight.flatten() for weight in state.values()])


def read_stored_records(run):
    return {(record.result.task, record.step): record for record in open_run(run).records()}
