"""`EvaluationSession`: one run's evaluations and state. `BenchmarkCallback`, `Tracker` and `eval` are its adapters."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from evalcallbacks.engine.model.unwrapping import broadcast_from_rank_zero
from evalcallbacks.schema import Record, Result
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN
from evalcallbacks.store.lineage import RunAttempt
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.tasks.base import Task
from evalcallbacks.training.evaluator import Evaluator
from evalcallbacks.training.history import MetricHistory
from evalcallbacks.training.resume import load_missing_results, reset_curves_if_length_changed, restore_curves
from evalcallbacks.training.schedule import EvaluationSchedule, OverheadTracker
from evalcallbacks.training.writer import ResultWriter
from evalcallbacks.utils.console import log_and_suppress_errors, print_message
from evalcallbacks.utils.rng import preserve_rng_state

DEFAULT_GRADING_TIMEOUT = 300.0
#: Short enough to react to a signal, and to keep the other ranks' collectives from timing out.
_GRADE_POLL_SECONDS = 0.25

ResultCallback = Callable[[int, dict[str, Result]], Any]


class StopReason(NamedTuple):
    """Why a policy ended the run. After a regression, the final weights must not be kept as the best."""

    message: str
    is_regression: bool = False


class EvaluationSession:
    """Owns a run's history, store, loggers, run id and checkpoint state. Only rank 0 holds results.

    An adapter calls `claim_run`, `start`, `evaluate` whenever `is_due`, `finish` and `release_run`, on every rank.

    Args:
        state: What `state_dict` returned, to resume a run.
        weights_kind: "raw" or "averaged"; None if the adapter does not know.
        create_writer: Creates the `ResultWriter` of the session's history.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        schedule: EvaluationSchedule,
        *,
        last_step: int | None = None,
        min_gain: float = DEFAULT_MIN_GAIN,
        on_result: ResultCallback | None = None,
        state: Mapping[str, Any] | None = None,
        weights_kind: str | None = None,
        create_writer: Callable[[MetricHistory], ResultWriter] = ResultWriter,
    ) -> None:
        self.schedule = schedule
        self.weights_kind = weights_kind
        self.history = MetricHistory(tasks, last_step, min_gain)
        self.writer = create_writer(self.history)
        self.run_id: str | None = None
        self.last_evaluated_step = -1
        #: Each tag's latest value, the same on every rank.
        self.latest_values: dict[str, float] = {}
        self.has_pending_grades = False
        self.stop_reason: StopReason | None = None
        self._on_result = on_result
        self._saved_state = dict(state or {})
        self._attempt: RunAttempt | None = None
        self._is_released = False
        self._evaluator: Evaluator | None = None
        self._learning_rate_source: Callable[[], float | None] | None = None
        self._overhead = OverheadTracker(0)
        self._next_due_step = 0.0
        # A task failure raises in the first evaluation, where it is probably a configuration error.
        self._is_strict = False
        self._has_reported_backend = False
        self._unpublished_results: list[tuple[int, dict[str, Result]]] = []
        # The token count and learning rate of each step with pending grades.
        self._pending_step_metadata: dict[int, tuple[int | None, float | None]] = {}
        # By step and task: outputs that were generated before a resume keep the `max_length` of that time.
        self._pending_max_lengths: dict[tuple[int, str], int | None] = {}

    @property
    def is_running(self) -> bool:
        """Whether the session has started and still holds the model."""
        return self._evaluator is not None

    @property
    def evaluator(self) -> Evaluator:
        """The evaluator of a running session."""
        assert self._evaluator is not None, "The session is not running."
        return self._evaluator

    # The interface for stopping policies and other callbacks.

    def register_monitor(self, tags: Iterable[str], min_gain: float | None = None) -> None:
        """Also log the verdicts of those `tags` that this session produces, and compute verdicts with `min_gain`."""
        tags = [*self.writer.verdict_tags, *(tag for tag in tags if tag in self.history.curves)]
        self.writer.verdict_tags = list(dict.fromkeys(tags))
        self.history.min_gain = min_gain or self.history.min_gain

    def set_learning_rate_source(self, source: Callable[[], float | None] | None) -> None:
        """Record `source()` as the learning rate where it gives one, in place of the adapter's."""
        self._learning_rate_source = source

    def update_run_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Merge `metadata` into `run.json`. It has no effect before `start` or on other ranks than 0."""
        self.writer.update_run_metadata(metadata)

    def record_stop(self, reason: StopReason) -> None:
        """Record why the run ends. `finish` stores the reason."""
        if self.stop_reason is None or not self.stop_reason.is_regression:
            self.stop_reason = reason

    # The interface for adapters.

    def claim_run(
        self,
        parent_directory: Path,
        step: int,
        broadcast: Callable[[Callable[[], Any]], Any],
        *,
        checkpoint_path: str | Path | None = None,
        peers: Iterable[EvaluationSession] = (),
    ) -> str:
        """Start, continue or fork the run in `parent_directory`, and return its id.

        Args:
            broadcast: Calls its argument on rank 0 and returns the value on every rank.
            peers: The other sessions of the same trainer, which share one run id.
        """

        def create_attempt() -> dict[str, Any]:
            owner = next((peer._attempt for peer in peers if peer._attempt), None)
            attempt = self._attempt = RunAttempt(parent_directory, self._saved_state, step, checkpoint_path, owner)
            return {"run_id": attempt.run_id, "attempt": attempt.id, "folder": str(attempt.directory)}

        self._saved_state = {"tasks": {}, "moments": {}} | self._saved_state | broadcast(create_attempt)
        self.run_id = str(self._saved_state["run_id"])
        return self.run_id

    def start(
        self,
        evaluator: Evaluator,
        step: int,
        *,
        dry_run: bool = False,
        planned_count: int | None = None,
        background: bool = True,
    ) -> None:
        """Start or resume at `step`. An evaluation is then due, unless the curves of all tasks were restored.

        Args:
            dry_run: Create no run directory.
            planned_count: The number of evaluations, if it does not follow from the schedule.
            background: Whether background tasks are graded on a worker thread.
        """

        def open_run() -> int | None:
            is_restored = self._restore_run(evaluator, step, None if dry_run else self._attempt)
            count = self.schedule.count_evaluations(step, self.history.last_step)
            count = planned_count or (None if count is None else count + (not is_restored))
            store = self.writer.store
            evaluator.runner.begin(store.folder / "work" if store else None, count, background=background)
            evaluator.runner.resume(step)
            return self._saved_state["evaluated"] if is_restored else None

        self._is_released = False
        self._overhead = OverheadTracker(step)
        restored_step = broadcast_from_rank_zero(evaluator.ranks, open_run)
        self._evaluator = evaluator
        self._is_strict = restored_step is None
        self.has_pending_grades = evaluator.runner.has_pending
        if restored_step is not None:
            self.last_evaluated_step = restored_step
            self.skip_evaluation(restored_step)
        self._publish_results()

    def set_last_step(self, last_step: int | None) -> None:
        """Update the run's expected last step, on which the schedule and the verdicts depend."""
        self.history.last_step = last_step

    def is_due(self, step: int) -> bool:
        """Return whether a scheduled step lies between the latest evaluation and `step`."""
        if step < self._next_due_step:
            return False
        max_overhead = self.schedule.max_overhead
        last_step = self.history.last_step
        if max_overhead is None or self._is_strict or step == last_step:
            return True
        delay = broadcast_from_rank_zero(self.evaluator.ranks, lambda: self._overhead.get_delay(step, max_overhead))
        self._next_due_step = step + delay if last_step is None or step > last_step else min(step + delay, last_step)
        return delay == 0

    def evaluate(self, step: int, tokens: int | None, learning_rate: float | None) -> None:
        """Evaluate the current weights, unless `step` was already evaluated."""
        if step == self.last_evaluated_step:
            return
        lm = self.evaluator.lm
        if lm.device.type == "cuda":
            torch.cuda.synchronize(lm.device)  # Queued training kernels must not count as evaluation time.
        start_time = time.perf_counter()
        with preserve_rng_state():
            if (results := self.evaluator.run_tasks(step, strict=self._is_strict)) is None:
                return
            if not self._has_reported_backend:
                self._has_reported_backend = True
                self.writer.report_backend(lm)
            if lm.ranks.rank == 0:
                self._record_evaluation(step, results, tokens, learning_rate, time.perf_counter() - start_time)
            self.last_evaluated_step = step
            self.skip_evaluation(step)
            self._overhead.add_evaluation(time.perf_counter() - start_time)
            self._publish_results()

    def skip_evaluation(self, step: int) -> None:
        """Make no evaluation due before the first scheduled step after `step`."""
        self._is_strict = False
        self._next_due_step = self.schedule.get_next_step(step, self.history.last_step)

    def flush(self) -> None:
        """Store and log the latest results, if that is still pending. A rank may call it alone."""
        start_time = time.perf_counter()
        self.writer.flush()
        self._overhead.extend_latest(time.perf_counter() - start_time)

    def poll_grades(self) -> bool:
        """Record finished background grades. Return whether `latest_values` changed, which needs a single rank."""
        self._collect_grades()
        if not self._unpublished_results or self.evaluator.ranks.world_size > 1:
            return False
        with preserve_rng_state():
            self._publish_results()
        return True

    def wait_for_grades(self, timeout: float) -> None:
        """Block until all background grades are recorded, `timeout` seconds pass or a signal arrives."""
        deadline = time.monotonic() + timeout

        def poll() -> bool:
            self._collect_grades(min(max(deadline - time.monotonic(), 0.0), _GRADE_POLL_SECONDS))
            return self.has_pending_grades and time.monotonic() < deadline and not self.evaluator.is_interrupted()

        while broadcast_from_rank_zero(self.evaluator.ranks, poll):
            pass
        with preserve_rng_state():
            self._publish_results()

    def finish(self, step: int, grading_timeout: float, hyperparameters: Mapping[str, Any]) -> None:
        """Wait for pending grades, write the summary and close the session."""
        if self.has_pending_grades:
            print_message(f"Waiting up to {grading_timeout:g} s for grades.")
        try:
            self.wait_for_grades(grading_timeout)
            if self.has_pending_grades:
                print_message("Some completions are still ungraded. Resume from the last checkpoint to grade them.")
            if self.evaluator.ranks.rank == 0:
                with preserve_rng_state():
                    self.writer.write_summary(step, hyperparameters)
            if self.stop_reason is not None:
                self.update_run_metadata({"stop_reason": self.stop_reason.message})
        finally:
            self.close()

    def close(self) -> None:
        """Flush the results and stop background grading."""
        if self.is_running:
            self.flush()
            with log_and_suppress_errors("Background grading did not shut down cleanly"):
                self.evaluator.runner.close()

    def release_model(self) -> None:
        """Close the session and free the engine's memory. `state_dict` then returns the last loaded state."""
        self.close()
        self._evaluator = None

    def record_checkpoint(self, step: int) -> None:
        """Record that a checkpoint of `step` exists, so that a resume from an earlier one forks the run."""
        if self._attempt is not None:
            self._attempt.record_step("checkpoint_step", int(step))

    def release_run(self, end_step: int | None = None) -> None:
        """Unlock the run directory. `end_step` marks the run as completed at that step."""
        if self._attempt is not None and not self._is_released:
            if end_step is not None:
                self._attempt.record_step("end_step", int(end_step))
            self._attempt.close()
        self._is_released = True

    def state_dict(self) -> dict[str, Any]:
        """Return plain data for a checkpoint. Only rank 0's contains the curves."""
        if not self.is_running:
            return self._saved_state
        state = {"run_id": self.run_id, "attempt": self._saved_state["attempt"], "evaluated": self.last_evaluated_step}
        if self.evaluator.ranks.rank > 0:
            return state | {"tasks": {}, "moments": {}}
        self.flush()  # A checkpoint is never ahead of the store or the loggers.
        return state | {
            "folder": None if self.writer.store is None else str(self.writer.store.folder.absolute()),
            "moments": {step: list(metadata) for step, metadata in self._pending_step_metadata.items()},
            "tasks": {name: task | {"weights": self.weights_kind} for name, task in self.history.state_dict().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the state from which `claim_run` and `start` resume."""
        self._saved_state = dict(state)

    def load_saved_curves(self) -> None:
        """Fill `history` from the loaded state, for a resume that has nothing left to train or grade."""
        self.history.load_state_dict(self._saved_state.get("tasks", {}))

    def export_results(self) -> dict[str, Any]:
        """Return the curves and the run directory as plain data for another process."""
        return self.history.export_curves() | {"directory": self.writer.store and str(self.writer.store.folder)}

    def import_results(self, exported: Mapping[str, Any]) -> None:
        """Load what `export_results` returned in another process."""
        self.history.import_curves(exported)
        self.writer.store = exported["directory"] and RunStore(exported["directory"])

    def _restore_run(self, evaluator: Evaluator, step: int, attempt: RunAttempt | None) -> bool:
        """Open the store and load the saved state, on rank 0. Return whether every task continues its curves."""
        history = self.history
        if late_steps := self.schedule.get_steps_after(history.last_step):
            warnings.warn(f"steps={late_steps} are after the run's last step, {history.last_step:,}.", stacklevel=2)
        if attempt is not None:
            attempt.open()
        self.writer.open(attempt.directory if attempt else None, step)
        store = self.writer.store
        is_restored = restore_curves(history, store, evaluator, self._saved_state.get("tasks", {}), self.weights_kind)
        saved_metadata = self._saved_state.get("moments", {}).items()
        pending = {int(key): (values[0], values[1]) for key, values in saved_metadata if str(key).isdecimal()}
        self._pending_step_metadata = pending
        self._pending_max_lengths = {
            (pending_step, name): status.max_length
            for pending_step in pending
            for name, status in history.statuses.items()
            if status.max_length
        }
        if store is not None:
            load_missing_results(history, store, evaluator.runner.fingerprints, pending)
        return is_restored

    def _record_evaluation(
        self, step: int, results: dict[str, Result], tokens: int | None, learning_rate: float | None, seconds: float
    ) -> None:
        if self._learning_rate_source is not None:
            learning_rate = self._learning_rate_source() or learning_rate
        tokens = None if tokens is None else int(tokens)
        learning_rate = None if learning_rate is None else float(learning_rate)
        self._pending_step_metadata[step] = (tokens, learning_rate)
        scalars = {
            "evaluation/seconds": seconds,
            "evaluation/share_of_run": self._overhead.get_fraction(seconds),
            "evaluation/tokens_seen": tokens,
            "evaluation/learning_rate": learning_rate,
        }
        self._record_results(step, results, {tag: value for tag, value in scalars.items() if value is not None})
        self._collect_grades()

    def _record_results(self, step: int, results: dict[str, Result], extra_scalars: Mapping[str, float]) -> None:
        max_lengths = self.evaluator.max_lengths
        results = {
            name: replace(result, max_length=self._pending_max_lengths.pop((step, name), max_lengths[name]))
            for name, result in results.items()
        }
        if results:
            self._unpublished_results.append((step, results))
        tokens, learning_rate = self._pending_step_metadata.get(step, (None, None))
        records = [Record(step, result, tokens, learning_rate) for result in results.values()]
        self.writer.flush()  # The worker thread reads the curves.
        for record in records:
            with log_and_suppress_errors(f"Step {step:,} could not be added to the curves of {record.result.task}"):
                reset_curves_if_length_changed(self.history, self.writer.store, record.result)
                self.history.add_record(record)
        self.writer.write(step, records, extra_scalars)

    def _collect_grades(self, timeout: float = 0.0) -> None:
        """Record each finished background result at the step that it belongs to."""
        runner = self.evaluator.runner
        graded: list[tuple[int, Result]] = []
        with log_and_suppress_errors("Grades could not be collected"):
            graded = runner.collect(timeout)
        for step, result in graded:
            with preserve_rng_state(), log_and_suppress_errors(f"Step {step:,} may be graded again after a resume"):
                self._record_results(step, {result.task: result}, {})
                if self.writer.flush():
                    runner.acknowledge(step, result.task)
        self.has_pending_grades = runner.has_pending
        if not self.has_pending_grades:
            self._pending_step_metadata.clear()

    def _publish_results(self) -> None:
        """Call `on_result` on rank 0, and broadcast `latest_values`."""

        def publish() -> dict[str, float]:
            while self._unpublished_results:
                step, results = self._unpublished_results.pop(0)
                if self._on_result is not None:
                    self.flush()  # `on_result` may read the store, or raise.
                    self._on_result(step, results)
            latest = self.history.get_latest_estimates()
            return {tag: latest[tag].value if tag in latest else math.nan for tag in self.history.curves}

        self.latest_values = broadcast_from_rank_zero(self.evaluator.ranks, publish)
