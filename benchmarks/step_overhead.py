"""What the callbacks add to a training step at which no evaluation is due, Lightning's cost of calling them included.

python -m benchmarks.step_overhead

One run has all the callbacks, and changes every five steps which of them the Trainer calls, so that drift cancels.
The step itself is minimal. Times are the thread's CPU time.
"""

import itertools
import statistics
import tempfile
import time
from collections import defaultdict

import torch
from lightning.pytorch import Callback

from evalcallbacks import PlateauStopping
from tests.support.lightning_runs import Module, build_callback, build_token_windows, fit

BLOCK, ROUNDS = 5, 1_500


class Alternating(Module):
    def __init__(self, choices):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.configurations, self.times, self.name, self.start_time = (
            itertools.cycle(choices.items()),
            defaultdict(list),
            None,
            0,
        )
        self.all_callbacks = list(dict.fromkeys(itertools.chain(*choices.values())))

    def training_step(self, batch, batch_idx):
        now = time.thread_time()
        if batch_idx % BLOCK == 1:
            self.name, self.trainer.callbacks = next(self.configurations)
            self.times[self.name].append([])
        elif batch_idx > 1 and batch_idx % BLOCK != 2:
            self.times[self.name][-1].append((now - self.start_time) * 1e6)
        self.start_time = time.thread_time()
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0)

    def train_dataloader(self):
        return itertools.repeat(list(build_token_windows()[:4]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    benchmark, stopper = build_callback(every_n_steps=10**6), PlateauStopping()
    choices = {
        "no callback": [],
        "a callback that does nothing": [Callback()],
        "BenchmarkCallback": [benchmark],
        "BenchmarkCallback and PlateauStopping": [benchmark, stopper],
    }
    with tempfile.TemporaryDirectory() as directory:
        module = Alternating(choices)
        fit(directory, *module.all_callbacks, module=module, max_steps=BLOCK * ROUNDS * len(choices) + 1)
    medians = {name: list(map(statistics.median, blocks)) for name, blocks in module.times.items()}
    baseline = medians.pop("no callback")
    print(f"A step with no callback: {statistics.median(baseline):.0f} us")
    for name, times in medians.items():
        low, median, high = statistics.quantiles([a - b for a, b in zip(times, baseline, strict=True)])
        print(f"{name}: {median:+.1f} us (quartiles {low:+.1f} and {high:+.1f})")
