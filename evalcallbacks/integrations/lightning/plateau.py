"""`PlateauStopping`: on a plateau, saves a resume checkpoint, decays the learning rate to zero, and stops."""

import math
import shlex
import sys
import warnings
from collections.abc import Sequence
from copy import copy
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from evalcallbacks.errors import SetupError
from evalcallbacks.integrations.lightning import checkpoint_files
from evalcallbacks.integrations.lightning.logged_metrics import LoggedCurves
from evalcallbacks.integrations.lightning.stopping import StoppingCallback, meets_minimum_duration
from evalcallbacks.integrations.lightning.trainer_info import get_callbacks, get_last_step, is_dev_run, log_rank_zero
from evalcallbacks.loggers.failures import guard_logger_writes
from evalcallbacks.reports.external_logs import is_loss
from evalcallbacks.stats.saturation.classification import MIN_EVALUATIONS_TO_STOP
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN
from evalcallbacks.store.lineage import generate_run_id
from evalcallbacks.training import policies
from evalcallbacks.training.cooldown import Cooldown
from evalcallbacks.training.history import get_task_tags


class PlateauStopping(StoppingCallback):
    """Stops training early once no monitored metric has `min_gain` left to gain.

    Args:
        monitor: Tags, or names of logged metrics such as `val_loss`. By default the main metric of each task.
        min_gain: The smallest gain that is worth training for (Lightning's `min_delta`): absolute for a score in
            [0, 1], relative for a loss.
        cooldown: The fraction of the completed steps over which the learning rate decays to zero. 0 stops at once.
        advise_only: A dry run: report when it would stop, and change nothing.
        mode: Whether a logged metric is best at its "min" or its "max". A loss is always best at its "min".
    """

    STATE_NAME = "PlateauStopping"
    min_gain: float

    def __init__(
        self,
        monitor: str | Sequence[str] | None = None,
        *,
        min_gain: float = DEFAULT_MIN_GAIN,
        cooldown: float = 0.1,
        advise_only: bool = False,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise SetupError(f'mode must be "min" or "max", got {mode!r}.')
        self.min_gain = min_gain
        self.cooldown = cooldown
        self.advise_only = advise_only
        self.mode = mode
        self._logged_curves = LoggedCurves([])
        self._active_cooldown: Cooldown | None = None
        super().__init__(monitor)

    @property
    def plateau_step(self) -> int | None:
        """The step at which the plateau was detected."""
        return self._policy.plateau_step

    def reset_state(self) -> None:
        super().reset_state()
        #: The checkpoint of `plateau_step`, from which training can continue.
        self.resume_path: str | None = None
        self._policy = policies.PlateauPolicy(self.monitor, self.min_gain, self.cooldown)
        # True only in the checkpoint at `resume_path`.
        self._is_resume_checkpoint = False
        self._logged_curves.clear()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        tasks = self._tasks
        if self.monitor is None:
            policies.validate_tags("PlateauStopping", policies.get_monitored_tags(tasks, None), tasks)
        logged_names = [name for name in self.monitor or () if name not in get_task_tags(*tasks)]
        for name in logged_names:
            if name.rpartition("/")[0] in [task.name for task in tasks] or not (self.mode or is_loss(name)):
                hint = 'For a metric that the module logs, set mode="max" or mode="min".'
                policies.validate_tags("PlateauStopping", [name], tasks, hint)
        if logged_names != list(self._logged_curves.curves):
            self._logged_curves = LoggedCurves(logged_names, self.mode)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_curves.validate(trainer)
        if self.resume_path is not None:
            self.resume_path = checkpoint_files.locate_checkpoint(trainer, self.resume_path) or self.resume_path
        if self._is_resume_checkpoint and not checkpoint_files.has_stop_marker(trainer, str(self.resume_path)):
            self._policy.pending_stop = None
        self._is_resume_checkpoint = False
        super().on_train_start(trainer, pl_module)
        self._logged_curves.schedule_next_sample(trainer)
        if self._policy.pending_stop is not None:
            self._advance_cooldown(trainer)
        elif trainer.global_step == 0 and trainer.is_global_zero and not is_dev_run(trainer):
            self._warn_if_schedule_too_sparse(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._active_cooldown is not None:
            self._log_learning_rate(trainer, self._active_cooldown.get_applied_rate())
            self._advance_cooldown(trainer)
        elif self._logged_curves.sample_training_metrics(trainer):
            self._last_checked_step = trainer.global_step
            self.check_stop_condition(trainer)
        else:
            super().on_train_batch_end(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._logged_curves.stash_metrics(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and self._logged_curves.collect_validation_metrics(trainer):
            self.check_stop_condition(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_cooldown(None)
        if self._policy.pending_stop is None and self.resume_path is not None:
            checkpoint_files.remove_stop_marker(trainer, self.resume_path)
        for name, curve in self._logged_curves.curves.items():
            if not curve.steps and not is_dev_run(trainer):
                log_rank_zero(trainer, f"PlateauStopping monitored {name!r}, but nothing was logged under that name.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._set_cooldown(None)

    def check_stop_condition(self, trainer: Trainer) -> None:
        step = trainer.global_step
        last_step = get_last_step(trainer)
        end_step = self._policy.get_end_step(step)
        can_stop = self._policy.can_stop(step, last_step) and meets_minimum_duration(trainer, end_step)
        if self.reason or trainer.should_stop or not can_stop:
            return

        def find_reason(curves: dict[str, Curve]) -> str | None:
            if self._logged_curves.may_be_at_chance:
                return None
            return self._policy.find_stop_reason(self._tasks, curves | self._logged_curves.curves, last_step)

        if (reason := self._broadcast_stop_reason(trainer, find_reason)) is None:
            return
        message = f"Plateau at step {step:,} ({reason})."
        if self.advise_only:
            self._policy.plateau_step = step
            log_rank_zero(trainer, f"{message} A stop would end the run at {_format_saving(end_step, last_step)}.")
        elif self._start_stop(trainer, reason):
            if end_step > step:
                log_rank_zero(trainer, f"{message} Cooling down until step {end_step:,}.")
            self._advance_cooldown(trainer)

    def get_resume_hint(self, trainer: Trainer) -> str:
        command = f"trainer.fit(module, ckpt_path={self.resume_path!r})"
        if get_callbacks(trainer, "SaveConfigCallback"):  # The run uses LightningCLI.
            command = shlex.join(["python", *sys.orig_argv[1:], f"--ckpt_path={self.resume_path}"])
        return f"To resume training: {command}"

    def state_dict(self) -> dict[str, Any]:
        pending_stop = self._policy.pending_stop
        return super().state_dict() | {
            "plateau_step": None if self.advise_only else self.plateau_step,
            "resume_path": self.resume_path,
            "pending": pending_stop and [pending_stop.reason, pending_stop.end_step],
            "from_way_back": self._is_resume_checkpoint,
            "logged": self._logged_curves.state_dict(),
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        super()._restore_state(state)
        self.resume_path = state["resume_path"]
        self._policy.plateau_step = state["plateau_step"]
        self._policy.pending_stop = state["pending"] and policies.PendingStop(*state["pending"][:2])
        self._is_resume_checkpoint = state["from_way_back"]
        self._logged_curves.load_state_dict(state["logged"])

    def _start_stop(self, trainer: Trainer, reason: str) -> bool:
        """Schedule the stop and save the resume checkpoint. If the save fails, roll back and return False."""
        previous_state = (copy(self._policy), self.resume_path)
        self._policy.start_cooldown(trainer.global_step, reason)
        self.resume_path = self._get_checkpoint_path(trainer, "plateau")
        self._is_resume_checkpoint = True
        is_saved = checkpoint_files.save_resume_checkpoint(trainer, self.resume_path)
        self._is_resume_checkpoint = False
        if not is_saved:
            self._policy, self.resume_path = previous_state
        return is_saved

    def _advance_cooldown(self, trainer: Trainer) -> None:
        """Stop the run if the cooldown has ended, else make sure that its hooks are installed."""
        pending_stop = self._policy.pending_stop
        assert pending_stop is not None
        assert self.plateau_step is not None
        if self._policy.is_stop_due(trainer.global_step):
            self._complete_stop(trainer, pending_stop.reason)
        elif self._active_cooldown is None:
            cooldown = Cooldown(
                self.plateau_step, pending_stop.end_step, trainer.optimizers, lambda: trainer.global_step
            )
            self._set_cooldown(cooldown)

    def _complete_stop(self, trainer: Trainer, reason: str) -> None:
        step = trainer.global_step
        self._stop_run(trainer, reason)
        self._policy.pending_stop = None
        self._set_cooldown(None)
        lines = [f"Stopped on a plateau ({reason}) at {_format_saving(step, self._planned_last_step)}."]
        if step != self.plateau_step:
            path = self._get_checkpoint_path(trainer, "cooled")
            if checkpoint_files.save_checkpoint(trainer, path):
                lines.append(f"The final weights: {path}")
        log_rank_zero(trainer, "\n".join([*lines, self.get_resume_hint(trainer)]))

    def _set_cooldown(self, cooldown: Cooldown | None) -> None:
        if self._active_cooldown is not None:
            self._active_cooldown.remove_hooks()
        self._active_cooldown = cooldown
        for benchmark in self._benchmarks:
            benchmark.session.set_learning_rate_source(cooldown.get_applied_rate if cooldown else None)

    def _log_learning_rate(self, trainer: Trainer, rate: float | None) -> None:
        step = trainer.global_step
        interval = vars(trainer)["log_every_n_steps"] or math.inf
        if step > self._last_checked_step and rate is not None and step % interval == 0:
            self._last_checked_step = step
            for logger in trainer.loggers:
                with guard_logger_writes([logger], "The cooldown's learning rate could not be logged"):
                    logger.log_metrics({"cooldown/learning_rate": rate}, step=step)

    def _get_checkpoint_path(self, trainer: Trainer, prefix: str) -> str:
        run_id = next((benchmark.run_id for benchmark in self._benchmarks), None) or generate_run_id()
        directory = checkpoint_files.get_checkpoint_directory(trainer)
        return trainer.strategy.broadcast(f"{directory}/{prefix}-step={trainer.global_step}-{run_id}.ckpt")

    def _warn_if_schedule_too_sparse(self, trainer: Trainer) -> None:
        last_step = get_last_step(trainer)
        tags = set(policies.get_monitored_tags(self._tasks, self.monitor))
        earliest_step = self._logged_curves.get_earliest_step(trainer, MIN_EVALUATIONS_TO_STOP)
        for session in (benchmark.session for benchmark in self._benchmarks):
            if tags & session.history.curves.keys():
                earliest_step = max(
                    earliest_step, session.schedule.get_earliest_step(MIN_EVALUATIONS_TO_STOP, last_step)
                )
        if math.isinf(earliest_step) or not self._policy.can_stop(int(earliest_step), last_step):
            warnings.warn(
                f"PlateauStopping can never stop this run: its schedule is too sparse. A stop needs "
                f"{MIN_EVALUATIONS_TO_STOP} evaluations, early enough to save {policies.MIN_SAVED_FRACTION:.0%} of the "
                "steps. Evaluate more often, as BenchmarkCallback does by default.",
                stacklevel=2,
            )


def _format_saving(end_step: int, last_step: int | None) -> str:
    if last_step is None:
        return f"step {end_step:,}"
    return f"step {end_step:,} of {last_step:,}, saving {last_step - end_step:,} steps ({1 - end_step / last_step:.0%})"
