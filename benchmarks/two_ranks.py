"""One evaluation of the built-in tasks on one rank and on two, each with one thread. Run it on two idle cores.

python -m benchmarks.two_ranks

The model is the reference GPT at 10M parameters. The time is how long training is blocked, grading included.
"""

import contextlib
import io
import itertools
import statistics
import tempfile
import time

import torch
from tokenizers import Tokenizer
from torch import distributed

from evalcallbacks import BenchmarkCallback
from evalcallbacks.tinylm.data import TextData
from evalcallbacks.tinylm.model import GPT
from tests.support.lightning_runs import Module, fit
from tests.support.ranks import run_on_ranks
from tests.support.tiny_models import build_seeded

EVALUATIONS = 5


class TimedCallback(BenchmarkCallback):
    def evaluate(self, trainer):
        start_time, before = time.perf_counter(), self.session.last_evaluated_step
        super().evaluate(trainer)
        if self.session.last_evaluated_step > before >= 0:
            self.times.append(time.perf_counter() - start_time)


class SlicingModule(Module):
    """Gets batches of the reference run's size, and trains on a small slice of each."""

    def train_dataloader(self):
        return itertools.repeat(list(torch.ones(2, 64, 256, dtype=torch.long)))

    def training_step(self, batch, batch_idx):
        return self.loss([part[:1, :8] for part in batch])


def measure_evaluation_seconds(tokenizer):
    callback, size = TimedCallback(tokenizer, every_n_steps=1), distributed.get_world_size()
    callback.times = []
    module = SlicingModule(build_seeded(GPT, 4_096, 320, 7, 5, 256, 0.0), rate=1e-5)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        fit(directory, callback, module=module, max_steps=EVALUATIONS, strategy="ddp", devices=size)
    return statistics.median(callback.times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        (demo := TextData(vocab_size=4_096, cache_dir=cache)).prepare(block_size=256, seed=0)
    tokenizer = Tokenizer.from_str(demo.tokenizer)
    one, two = (run_on_ranks(size, measure_evaluation_seconds, tokenizer)[0] for size in (1, 2))
    print(f"one rank {one:.2f} s, two ranks {two:.2f} s: {one / two:.2f}x")
