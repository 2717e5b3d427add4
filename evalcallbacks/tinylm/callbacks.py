"""The callbacks of `evalcallbacks train`: config saving, the contamination check and progress lines."""

import json
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, SaveConfigCallback

from evalcallbacks.audit.contamination.items import find_contamination, to_run_metadata
from evalcallbacks.integrations.lightning.benchmark import BenchmarkCallback
from evalcallbacks.integrations.lightning.trainer_info import log_rank_zero
from evalcallbacks.tinylm.corpus import Corpus
from evalcallbacks.tinylm.data import TextData
from evalcallbacks.tinylm.run_directory import RunDirectory
from evalcallbacks.utils.console import print_message
from evalcallbacks.utils.io import compute_digest, get_or_build_file

PROGRESS_INTERVAL_SECONDS = 20


class RunConfigCallback(SaveConfigCallback):
    """Prints the run's size. Saves the config after the first batch, so a rejected resume does not overwrite it."""

    def __init__(self, parser: LightningArgumentParser, config: Namespace, run: RunDirectory, data: TextData) -> None:
        super().__init__(parser, config)
        self.run = run
        self.data = data
        self.config_yaml = parser.dump(config, skip_unset=False)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        parameter_count = sum(parameter.numel() for parameter in pl_module.parameters())
        tokens_per_step = self.data.windows_per_step * self.data.block_size
        epochs = trainer.max_steps * tokens_per_step / self.data.token_count
        devices = f"{trainer.world_size} x {trainer.strategy.root_device.type} ({trainer.precision})"
        log_rank_zero(
            trainer,
            f"Training {parameter_count / 1e6:.2f}M parameters on {devices}: {trainer.max_steps:,} steps of "
            f"{tokens_per_step:,} tokens, {epochs:,.2f} epochs over {self.data.token_count:,} tokens.\n"
            f"Run directory: {self.run}",
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero and not self.already_saved:
            self.run.save_inputs(self.config_yaml, self.data.corpus.held_out_sections)
            self.already_saved = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.already_saved:
            message = f"The run is already at step {trainer.global_step:,}. Increase --trainer.max_steps to continue."
            log_rank_zero(trainer, message)


class ContaminationCallback(Callback):
    """Reports the task items that occur in `corpus`. Searches in `__init__`, so no rank blocks in a collective."""

    def __init__(self, benchmark: BenchmarkCallback, corpus: Corpus) -> None:
        def write_matches(file: Path) -> None:
            corpus.log_slow_operation("Searching for the tasks' items in")
            results = find_contamination(benchmark.tasks, corpus.path)
            lines = [f"{name}: {result.format_summary()}" for name, result in results.items()]
            file.write_text(json.dumps([lines, to_run_metadata(results)]))

        self.benchmark = benchmark
        cache_key = compute_digest([corpus.path, [(task.name, task.questions()) for task in benchmark.tasks]])
        file = get_or_build_file(corpus.cache_directory / f"leaks-{cache_key}.json", write_matches)
        self.lines, self.run_metadata = json.loads(file.read_text())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for line in self.lines:
            log_rank_zero(trainer, line)
        self._metadata_is_pending = trainer.is_global_zero

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._metadata_is_pending:  # The store is not open before the first batch.
            self.benchmark.session.update_run_metadata(self.run_metadata)
            self._metadata_is_pending = False


class ProgressCallback(Callback):
    """Prints the loss, the throughput and the remaining time every `PROGRESS_INTERVAL_SECONDS`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.last_time = time.monotonic()
        self.last_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        elapsed = time.monotonic() - self.last_time
        step = trainer.global_step
        if trainer.is_global_zero and elapsed > PROGRESS_INTERVAL_SECONDS and step > self.last_step:
            speed = (step - self.last_step) / elapsed
            eta = timedelta(seconds=round((trainer.max_steps - step) / speed))
            loss = float(trainer.callback_metrics["train/loss"])
            print_message(f"step {step:,} of {trainer.max_steps:,}: loss {loss:.3f}, {speed:.3g} steps/s, ETA {eta}")
            self.last_time += elapsed
            self.last_step = step
