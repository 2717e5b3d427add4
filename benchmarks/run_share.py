"""The fraction of the reference run that 25 evaluations of the three built-in tasks take.

    python -m benchmarks.run_share [--evaluations 25] [--interval 40] [--way cuda_graph]

The run trains the reference model on TinyStories with `--interval` steps between evaluations, and its step time is
scaled to the reference run's length. Every hook of the callback is counted: start-up, parity checks, grading, storing,
logging, the idle steps and the closing figures. With fewer evaluations, the mean of the later ones is scaled too.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer

from benchmarks.against_loops import train_story_tokenizer
from benchmarks.public_data import get_data_directory
from benchmarks.timing import describe_hardware, measure_seconds
from evalcallbacks import BenchmarkCallback
from evalcallbacks.tinylm.model import GPT
from evalcallbacks.tinylm.module import select_precision, silence_lightning
from evalcallbacks.utils.threads import run_in_thread

CONFIG = yaml.safe_load((Path(__file__).parents[1] / "configs" / "tinystories_10m.yaml").read_text())
EVALUATIONS = 25


class ReferenceModule(LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = (CONFIG["model"][name] for name in ("width", "layers", "heads", "block_size"))
        self.model = GPT(CONFIG["data"]["vocab_size"], *sizes)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


class TimedCallback(BenchmarkCallback):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.hook_seconds = Counter()
        self.evaluation_seconds, self.step_seconds, self.idle_seconds = [], [], []
        self.logging_seconds = []
        self._interval_start = None

    def setup(self, *args, **kwargs):
        self.hook_seconds["start-up"] += measure_seconds(lambda: super(TimedCallback, self).setup(*args, **kwargs))[0]

    def on_fit_start(self, *args):
        self.hook_seconds["start-up"] += measure_seconds(lambda: super(TimedCallback, self).on_fit_start(*args))[0]

    def on_train_start(self, *args):
        self.hook_seconds["start-up"] += measure_seconds(lambda: super(TimedCallback, self).on_train_start(*args))[0]

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == 0:
            seconds, _ = measure_seconds(lambda: super(TimedCallback, self).on_train_batch_start(trainer, *args))
            self.hook_seconds["start-up"] += seconds - sum(self.evaluation_seconds)

    def on_train_batch_end(self, trainer, *args):
        start_time, evaluated, pending = (
            time.perf_counter(),
            self.session.last_evaluated_step,
            self.session.writer.pending_write,
        )
        super().on_train_batch_end(trainer, *args)
        seconds = time.perf_counter() - start_time
        if self.session.last_evaluated_step == evaluated:
            (self.idle_seconds if self.session.writer.pending_write is pending else self.logging_seconds).append(
                seconds
            )

    def evaluate(self, trainer):
        if self.session.last_evaluated_step == trainer.global_step:
            return
        measure_seconds(lambda: None)
        if self._interval_start:
            start_time, start_step = self._interval_start
            self.step_seconds.append((time.perf_counter() - start_time) / (trainer.global_step - start_step))
        self.evaluation_seconds.append(measure_seconds(lambda: super(TimedCallback, self).evaluate(trainer))[0])
        self._interval_start = time.perf_counter(), trainer.global_step

    def on_train_end(self, *args):
        self.hook_seconds["closing"] = measure_seconds(lambda: super(TimedCallback, self).on_train_end(*args))[0]


@contextlib.contextmanager
def time_worker_thread():
    """Yield the CPU seconds of each job on the worker thread. It holds the GIL, so they may all delay training."""
    seconds = []

    def run_timed(work):
        result = work()
        seconds.append(time.thread_time())
        return result

    with patch("evalcallbacks.training.writer.run_in_thread", lambda work: run_in_thread(partial(run_timed, work))):
        yield seconds


def build_batches(tokenizer, step_count):
    text = (get_data_directory() / "tinystories" / "train.txt").read_text()[:3_000_000]
    ids = torch.tensor([index for story in tokenizer.encode_batch_fast(text.splitlines(True)) for index in story.ids])
    windows = ids.unfold(0, CONFIG["model"]["block_size"] + 1, 1)
    generator = torch.Generator().manual_seed(0)
    return list(windows[torch.randint(len(windows), (step_count, CONFIG["data"]["batch_size"]), generator=generator)])


def train(batches, callbacks):
    """Return the trained module."""
    module = ReferenceModule()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        settings = {"devices": 1, "precision": select_precision("auto"), "max_steps": len(batches)}
        Trainer(callbacks=callbacks, default_root_dir=directory, **quiet, **settings).fit(module, iter(batches))
    return module


def print_overhead(tokenizer, evaluation_count, interval, way):
    batches = build_batches(tokenizer, (evaluation_count - 1) * interval)
    callback = TimedCallback(tokenizer, every_n_steps=interval, way=way)
    with time_worker_thread() as worker_seconds:
        train(batches, [callback])
    first, *later = callback.evaluation_seconds
    step_count, step_seconds = CONFIG["trainer"]["max_steps"], median(callback.step_seconds)
    idle_seconds = median(callback.idle_seconds) * step_count if interval > 2 else 0.0
    deferred_seconds = (sum(callback.logging_seconds) + sum(worker_seconds)) * EVALUATIONS / evaluation_count
    total = callback.hook_seconds.total() + first + (EVALUATIONS - 1) * mean(later) + deferred_seconds + idle_seconds
    print(
        f"A step: {step_seconds * 1e3:,.1f} ms. Start-up: {callback.hook_seconds['start-up']:.2f} s; "
        f"the first evaluation: {first:.2f} s; later ones: {sum(later):.2f} s, median {median(later) * 1e3:,.0f} ms; "
        f"deferred storing and logging: {deferred_seconds:.2f} s; "
        f"idle steps: {idle_seconds:.2f} s; closing: {callback.hook_seconds['closing']:.2f} s. "
        f"In all {total:.2f} s, {total / (total + step_seconds * step_count):.2%} of the run."
    )
    print("Each evaluation, in ms:", *(f"{seconds * 1e3:.0f}" for seconds in callback.evaluation_seconds))


if __name__ == "__main__":
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=EVALUATIONS if has_gpu else 4)
    parser.add_argument("--interval", type=int, default=40 if has_gpu else 1)
    parser.add_argument("--way")
    options = parser.parse_args()
    silence_lightning()
    print_overhead(
        train_story_tokenizer(CONFIG["data"]["vocab_size"]), options.evaluations, options.interval, options.way
    )
    print(describe_hardware("cuda" if has_gpu else "cpu"))
