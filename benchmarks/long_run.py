"""Memory, time per evaluation and checkpoint size over 1,000 evaluations of the built-in tasks, with TensorBoard.

python -m benchmarks.long_run [--evaluations 1000]

The model is minimal, so that any growth is visible. Times are the process's CPU time.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from evalcallbacks import BenchmarkCallback, HellaSwagTiny, PassAtK, PlateauStopping, Probes
from tests.support.lightning_runs import Module, build_gpt, fit
from tests.support.tiny_models import build_tiny_tokenizer


class LargeBatchModule(Module):
    def train_dataloader(self):
        return iter(lambda: list(torch.randint(352, (2, 32, 128))), None)

    def training_step(self, batch, batch_idx):
        return self.loss([part[:2, :16] for part in batch])


def main(directory: Path, evaluations: int) -> None:
    timestamps, memory = [], []

    def record_usage(step, results):
        assert all(result.error is None for result in results.values())
        timestamps.append(time.process_time())
        memory.append(psutil.Process().memory_info().rss / 2**20)

    # Two new tokens instead of twenty: the same items and rows, at a tenth of the sampling.
    tasks = [HellaSwagTiny(), Probes(max_new_tokens=2), PassAtK(max_new_tokens=2)]
    benchmark = BenchmarkCallback(build_tiny_tokenizer(), tasks, every_n_steps=1, on_result=record_usage)
    sizes = []
    for callbacks, steps in ([], 1), ([benchmark, PlateauStopping(advise_only=True)], evaluations):
        module, logger = LargeBatchModule(build_gpt(width=8, heads=1, block_size=128)), TensorBoardLogger(directory)
        with Path(os.devnull).open("w") as null_output, contextlib.redirect_stdout(null_output):
            fit(directory, *callbacks, module=module, logger=logger, max_steps=steps).save_checkpoint(
                directory / "end.ckpt"
            )
        sizes.append((directory / "end.ckpt").stat().st_size)
    tenth = evaluations // 10
    for first in range(0, evaluations, tenth):
        seconds = statistics.median(timestamps[n + 1] - timestamps[n] for n in range(first, first + tenth))
        resident = statistics.median(memory[first : first + tenth])
        print(f"evaluations {first + 1:5,} to {first + tenth:5,}: {seconds * 1e3:4.0f} ms each, {resident:5.0f} MiB")
    print(f"Added to a checkpoint: {(sizes[1] - sizes[0]) / 1e6:.2f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=1_000)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().evaluations)
