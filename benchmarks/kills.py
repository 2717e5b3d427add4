"""Kills `evalcallbacks train` at random moments, resumes it each time, and compares with an uninterrupted run.

python -m benchmarks.kills [--kills 50] [--seed 0]

The kill is an unhandled timer signal: as abrupt as SIGKILL, but scheduled in CPU time, and with a stack trace.
"""

import argparse
import contextlib
import faulthandler
import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from evalcallbacks import HellaSwagTiny, Probes
from evalcallbacks.cli.train import main as train
from evalcallbacks.reports.store import open_run
from tests.support.browser import TIMEOUT_SECONDS, query_tensorboard, serve_tensorboard

SETTINGS = """
--model.width 32 --model.layers 1 --model.heads 2 --model.block_size 48 --model.dropout 0.1 --model.schedule constant
--model.warmup_steps 5 --model.learning_rate 0.02 --data.vocab_size 400 --data.batch_size 4 --perplexity_tokens 512
--trainer.max_steps 160 --trainer.accelerator cpu --trainer.precision 32-true --checkpoint_every 7 --ckpt_path last
--tasks choices.jsonl probes.jsonl --benchmark.every_n_steps 5
--plateau.monitor held_out/bits_per_byte --plateau.min_gain 0.2 --plateau.cooldown 0.5
"""
TAG = "held_out/bits_per_byte"
# The first key that occurs in the stack trace names the phase.
PHASES = {
    "in save_checkpoint": "saving a checkpoint",
    "store/run_store.py": "writing the store",
    "loggers/collection.py": "writing to TensorBoard",
    "training/session.py": "evaluating",
    "training_epoch_loop.py": "training",
    "": "starting or ending",
}


def run(name: str, seconds: float = 0) -> None:
    with Path("output.txt").open("w", buffering=1) as output, contextlib.redirect_stdout(output):
        if seconds:
            faulthandler.register(signal.SIGPROF, output, chain=True)
            signal.setitimer(signal.ITIMER_PROF, seconds)
        train([*SETTINGS.split(), "--name", name])
        signal.setitimer(signal.ITIMER_PROF, 0)


def run_until_killed(name: str, seconds: float) -> str | None:
    """Return the phase in which the run was killed, or None if it completed."""
    process = multiprocessing.get_context("fork").Process(target=run, args=(name, seconds))
    process.start()
    process.join()
    if process.exitcode == 0:
        return None
    assert process.exitcode == -signal.SIGPROF, f"{name} could not be resumed"
    output = Path("output.txt").read_text()
    cooling = any(Path("runs", name).glob("*/checkpoints/*.stopping"))
    return next(phase for text, phase in PHASES.items() if text in output) + (", in the cooldown" if cooling else "")


def read_outcome(name: str) -> tuple[Path, str, list[tuple[int, float]]]:
    """Return the run directory; its stored results and final weights, as text; and one curve."""
    (cooled,) = Path("runs", name).glob("*/checkpoints/cooled*.ckpt")
    weights = [weight.tolist() for weight in torch.load(cooled, weights_only=True)["state_dict"].values()]
    records = sorted(open_run(cooled.parents[1]).records(), key=lambda record: (record.step, record.result.task))
    results = [(r.step, r.tokens, r.learning_rate, r.result.metrics, r.result.items) for r in records]
    curve = [(r.step, r.result.metrics["bits_per_byte"].value) for r in records if r.result.task == "held_out"]
    return cooled.parents[1], repr((results, weights)), curve


def read_tensorboard_curve(address: str, directory: Path, last_step: int) -> list[tuple[int, float]]:
    name, deadline, points = str(directory.relative_to("runs")), time.monotonic() + TIMEOUT_SECONDS, []
    while time.monotonic() < deadline and not (points and points[-1][0] >= last_step):
        time.sleep(0.2)
        if TAG in query_tensorboard(address, "plugin/scalars/tags").get(name, {}):
            points = [
                (step, value)
                for _, step, value in query_tensorboard(address, "plugin/scalars/scalars", run=name, tag=TAG)
            ]
    return points


def main(kills: int, seed: int) -> bool:
    for file, items in {"choices.jsonl": HellaSwagTiny().items[:8], "probes.jsonl": Probes().items[:4]}.items():
        Path(file).write_text("".join(json.dumps(item) + "\n" for item in items))
    run("warm_up")
    start_time = time.process_time()
    run("uninterrupted")
    seconds, (_, expected, curve) = time.process_time() - start_time, read_outcome("uninterrupted")
    gc.freeze()  # Or each fork spends its first seconds copying the heap.
    generator, kills_by_phase, names = random.Random(seed), Counter(), []
    while kills_by_phase.total() < kills:
        names.append(f"killed_{len(names)}")
        while phase := run_until_killed(
            names[-1], generator.uniform(0, seconds / 2) if kills_by_phase.total() < kills else 0
        ):
            kills_by_phase[phase] += 1
    print(f"{kills_by_phase.total()} kills in {len(names)} runs, which stop at step {curve[-1][0]}:")
    for phase, count in kills_by_phase.most_common():
        print(f"  {count:3}  {phase}")
    outcomes = [read_outcome(name) for name in names]
    equal_counts = {"store, stop step and weights": sum(actual == expected for _, actual, _ in outcomes)}
    in_float32 = [(step, torch.tensor(value, dtype=torch.float32).item()) for step, value in curve]
    for load_fast in (True, False):
        with serve_tensorboard("runs", load_fast=load_fast) as address:
            curves = [read_tensorboard_curve(address, directory, curve[-1][0]) for directory, _, _ in outcomes]
        equal_counts[f"TensorBoard with --load_fast={load_fast}"] = curves.count(in_float32)
    for name, count in equal_counts.items():
        print(f"{name}: {count} of {len(names)} runs equal the uninterrupted one")
    return set(equal_counts.values()) == {len(names)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        sys.exit(0 if main(options.kills, options.seed) else 1)
