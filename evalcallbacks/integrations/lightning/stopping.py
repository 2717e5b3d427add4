"""The base class of the early-stopping callbacks, and `ForgettingStopping`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from evalcallbacks.integrations.lightning.base import OrderedCallback, Priority
from evalcallbacks.integrations.lightning.benchmark import BenchmarkCallback, get_benchmarks
from evalcallbacks.integrations.lightning.trainer_info import get_last_step, log_rank_zero
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.tasks.base import Task
from evalcallbacks.training.policies import ForgettingPolicy, get_monitored_tags, parse_monitor, validate_tags
from evalcallbacks.training.session import StopReason
from evalcallbacks.utils.console import log_and_suppress_errors


class StoppingCallback(OrderedCallback):
    """Calls `check_stop_condition` on every rank after each evaluation, and keeps a stop in force across a resume."""

    #: Whether a stop means that the final weights are worse than earlier ones.
    stops_on_regression = False
    #: The `min_gain` of the logged verdicts, if this callback sets it.
    min_gain: float | None = None

    def __init__(self, monitor: str | Sequence[str] | None) -> None:
        self.monitor = parse_monitor(monitor)
        super().__init__(monitor=self.monitor)
        self._benchmarks: list[BenchmarkCallback] = []
        self._tasks: list[Task] = []
        self.reset_state()

    def reset_state(self) -> None:
        """Discard the state of an earlier run."""
        #: Why, and at which step, this callback ended the run; None if it has not.
        self.reason: str | None = None
        self.stopped_step: int | None = None
        self._planned_last_step: int | None = None
        self._last_checked_step = 0

    def check_stop_condition(self, trainer: Trainer) -> None:
        """Apply the policy to the current curves."""
        raise NotImplementedError

    def get_resume_hint(self, trainer: Trainer) -> str:
        """Return instructions for training past the stop."""
        raise NotImplementedError

    def get_priority(self, trainer: Trainer) -> Priority:
        return Priority.STOPPING

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._benchmarks = get_benchmarks(trainer)
            self._tasks = [task for benchmark in self._benchmarks for task in benchmark.tasks]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for benchmark in self._benchmarks:
            benchmark.session.register_monitor(get_monitored_tags(self._tasks, self.monitor), self.min_gain)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.reset_state()
        elif self.reason is not None:
            # Lightning does not save `should_stop`. The stop stays in force unless the run was extended.
            if (get_last_step(trainer) or math.inf) > (self._planned_last_step or math.inf):
                self.reason = self.stopped_step = None
            else:
                self._request_stop(trainer, self.reason)
                log_rank_zero(trainer, f"This run has already stopped: {self.reason}.\n{self.get_resume_hint(trainer)}")
        self._check_if_evaluated(trainer)  # A resume repeats an evaluation that a signal interrupted.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._check_if_evaluated(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "reason": self.reason,
            "stopped_step": self.stopped_step,
            "planned_end": self._planned_last_step,
            "looked": self._last_checked_step,
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Not `load_state_dict`, which Lightning also calls when it tests an earlier checkpoint.
        if trainer.state.fn == "fit":
            self.reset_state()
            if state := checkpoint["callbacks"].get(self.state_key):
                self._restore_state(state)

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.reason = state["reason"]
        self.stopped_step = state["stopped_step"]
        self._planned_last_step = state["planned_end"]
        self._last_checked_step = state["looked"]

    def _check_if_evaluated(self, trainer: Trainer) -> None:
        for benchmark in self._benchmarks:
            if benchmark.session.last_evaluated_step > self._last_checked_step and self.reason is None:
                self._last_checked_step = trainer.global_step
                self.check_stop_condition(trainer)

    def _broadcast_stop_reason(self, trainer: Trainer, find: Callable[[dict[str, Curve]], str | None]) -> str | None:
        """Call `find` with all curves on rank 0, and return its reason on every rank. An error gives None."""
        reason = None
        if trainer.is_global_zero:
            histories = [benchmark.session.history for benchmark in self._benchmarks]
            with log_and_suppress_errors(f"{type(self).__name__} could not read the curves"):
                reason = find({tag: curve for history in histories for tag, curve in history.curves.items()})
        return trainer.strategy.broadcast(reason)

    def _stop_run(self, trainer: Trainer, reason: str) -> None:
        """End the run at this step, after a final evaluation."""
        for benchmark in self._benchmarks:
            benchmark.evaluate(trainer)
        self.reason = reason
        self.stopped_step = trainer.global_step
        self._planned_last_step = get_last_step(trainer)
        self._request_stop(trainer, reason)

    def _request_stop(self, trainer: Trainer, reason: str) -> None:
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = _get_min_epochs(trainer)
        for benchmark in self._benchmarks:
            benchmark.session.record_stop(StopReason(reason, self.stops_on_regression))


class ForgettingStopping(StoppingCallback):
    """Stops training when a monitored metric is significantly worse than at the start (catastrophic forgetting).

    Args:
        monitor: The tags to monitor. By default the main metric of each task except a judge.
        tolerance: The allowed regression: absolute for a score in [0, 1], relative for a loss.
    """

    STATE_NAME = "ForgettingStopping"
    stops_on_regression = True

    def __init__(self, monitor: str | Sequence[str] | None = None, *, tolerance: float = 0.02) -> None:
        self.tolerance = tolerance
        super().__init__(monitor)

    def reset_state(self) -> None:
        super().reset_state()
        self._policy = ForgettingPolicy(self.monitor, self.tolerance)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            validate_tags("ForgettingStopping", get_monitored_tags(self._tasks, self.monitor), self._tasks)

    def check_stop_condition(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if not meets_minimum_duration(trainer, step):
            return
        if reason := self._broadcast_stop_reason(trainer, partial(self._policy.find_stop_reason, self._tasks)):
            self._stop_run(trainer, reason)
            log_rank_zero(trainer, f"Stopped at step {step:,}: {reason}.\n{self.get_resume_hint(trainer)}")

    def get_resume_hint(self, trainer: Trainer) -> str:
        return "To continue training, resume without ForgettingStopping. A lower learning rate reduces forgetting."


def meets_minimum_duration(trainer: Trainer, step: int) -> bool:
    """Return whether `min_steps` and `min_epochs` allow the run to end at `step`."""
    return step >= (trainer.min_steps or 0) and trainer.current_epoch >= _get_min_epochs(trainer)


def _get_min_epochs(trainer: Trainer) -> int:
    """Lightning sets `min_epochs=1` along with `min_steps`, which a run of one long epoch would never meet."""
    return 0 if trainer.min_steps is not None and trainer.min_epochs == 1 else trainer.min_epochs or 0
