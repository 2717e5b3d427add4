"""`ResultWriter`: writes a run's results to its store, its loggers and the terminal."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.errors import SetupError
from evalcallbacks.loggers.collection import LoggerCollection
from evalcallbacks.loggers.failures import guard_logger_writes
from evalcallbacks.reports.terminal import format_evaluation, format_verdicts
from evalcallbacks.schema import Record, Result
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.training.history import MetricHistory, get_main_tag
from evalcallbacks.utils.console import log_and_suppress_errors, print_message
from evalcallbacks.utils.rng import preserve_rng_state
from evalcallbacks.utils.threads import run_in_thread


class PendingWrite(NamedTuple):
    """Results that are not logged yet. `future` gives whether all were stored, and the verdicts that include them."""

    step: int
    results: dict[str, Result]
    extra_scalars: Mapping[str, float]
    future: Future[tuple[bool, dict[str, Verdict]]]


class ResultWriter:
    """Used on rank 0. After `open`, a disk, logger or terminal error is logged and never raised."""

    def __init__(self, history: MetricHistory) -> None:
        self.store: RunStore | None = None
        self.pending_write: PendingWrite | None = None
        #: The tags whose verdicts are logged and printed.
        self.verdict_tags = [get_main_tag(task) for task in history.tasks.values()]
        self._history = history
        self.set_loggers([])

    def set_loggers(self, loggers: Sequence[Any]) -> None:
        """Send results to `loggers`. Call it before the session starts."""
        self._loggers = loggers
        self._collection = LoggerCollection(loggers)

    def register_hparams(self, tags: Sequence[str], hyperparameters: Mapping[str, Any]) -> None:
        """List `tags` as the metrics of TensorBoard's HParams tab, before the trainer logs the hyperparameters."""
        with preserve_rng_state(), guard_logger_writes(self._loggers, "The final scores will be missing from HParams"):
            self._collection.declare_hparams_metrics(tags, hyperparameters)

    def open(self, directory: Path | None, step: int) -> None:
        """Open the store in `directory`, if one is given, and prepare the loggers for a run that starts at `step`."""
        history = self._history
        if directory is not None:
            self.store = RunStore(directory)
            metadata = {"last_step": history.last_step, "min_gain": history.min_gain, "stop_reason": None}
            try:
                self.store.update_run_metadata(metadata)
            except OSError as error:
                message = f"{directory}: results cannot be stored here ({error}). Set another dirpath."
                raise SetupError(message) from error
        with guard_logger_writes(self._loggers, "A logger could not be prepared"):
            self._collection.begin({name: task.metrics for name, task in history.tasks.items()}, step or None)

    def report_backend(self, lm: LanguageModel) -> None:
        """Print and store the backend and `max_length`. Call it on every rank: backend selection is collective."""
        backend = lm.way
        if lm.ranks.rank == 0:
            print_message(f"Evaluating with the {backend} backend, max_length={lm.max_length}.")
            self.update_run_metadata({"way": backend, "max_length": lm.max_length})

    def write(self, step: int, records: Sequence[Record], extra_scalars: Mapping[str, float]) -> None:
        """Print the results of one step and store them on a worker thread. The next `flush` logs them."""
        results = {record.result.task: record.result for record in records}
        if results:
            with log_and_suppress_errors(f"The results of step {step:,} could not be printed"):
                print_message(format_evaluation(step, results))
        with log_and_suppress_errors(f"The results of step {step:,} could not be stored or logged"):
            future = run_in_thread(
                lambda: (self._store_records(records), self._history.compute_verdicts(self.verdict_tags))
            )
            self.pending_write = PendingWrite(step, results, extra_scalars, future)

    def flush(self) -> bool:
        """Wait for the pending results, and log them. Return whether there were any, and all were stored.

        Loggers are not thread-safe, so only the training thread calls this.
        """
        if self.pending_write is None:
            return False
        step, results, extra_scalars, future = self.pending_write
        is_stored, verdicts = future.result()
        self.pending_write = None
        message = f"The results of step {step:,} did not reach every logger"
        with preserve_rng_state(), guard_logger_writes(self._loggers, message):
            self._collection.log(step, results, self._history.curves, verdicts, extra_scalars)
        return is_stored

    def update_run_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Merge `metadata` into the store's `run.json`."""
        with log_and_suppress_errors("The run metadata could not be stored"):
            if self.store is not None:
                self.store.update_run_metadata(dict(metadata))

    def write_summary(self, step: int, hyperparameters: Mapping[str, Any]) -> None:
        """Log the final scores, and print each verdict and each task's failure count."""
        self.flush()
        verdicts = self._history.compute_verdicts(self.verdict_tags)
        with guard_logger_writes(self._loggers, "The final scores did not reach every logger"):
            self._collection.finish(step, self._history.curves, verdicts, hyperparameters)
        print_message(format_verdicts(self._history.get_latest_estimates(), verdicts))
        for name, status in self._history.statuses.items():
            if status.failure_count:
                counts = f"{status.failure_count:,} of {status.evaluation_count:,}"
                print_message(f"{name} failed in {counts} evaluations, last with: {status.last_error}")

    def _store_records(self, records: Sequence[Record]) -> bool:
        stored_count = 0
        for record in records:
            message = f"The result of {record.result.task} at step {record.step:,} could not be stored"
            with log_and_suppress_errors(message):
                if self.store is not None:
                    self.store.write(record)
                stored_count += 1
        return stored_count == len(records)
