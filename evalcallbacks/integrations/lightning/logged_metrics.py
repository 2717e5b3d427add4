"""Curves of the metrics that a LightningModule logs, such as `val_loss`."""

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from evalcallbacks.errors import SetupError
from evalcallbacks.integrations.lightning.trainer_info import get_last_step, get_learning_rate, log_rank_zero
from evalcallbacks.reports.external_logs import is_loss
from evalcallbacks.schema import Estimate, Metric
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.training.history import load_curves
from evalcallbacks.training.schedule import EvaluationSchedule


class LoggedCurves:
    """Samples a validation metric at each validation, and a training metric at 24 evenly spaced steps.

    `trainer.callback_metrics` keeps a value until it is logged again, and a stale value would look like a plateau.
    `mode` is the direction of the `names` that are not losses.
    """

    def __init__(self, names: Sequence[str], mode: str | None = None) -> None:
        if mode == "max" and names and all(map(is_loss, names)):
            raise SetupError(f'PlateauStopping: {names[0]!r} is a loss by its name, which conflicts with mode="max".')
        self.curves = {name: Curve(Metric(name, mode == "max" and not is_loss(name))) for name in names}
        self._validation_names: set[str] = set()
        self._stashed_metrics: dict[str, Any] = {}
        self._sanity_check_names: list[str] | None = None
        self._next_sample_step = 1.0
        self._has_validated = False

    @property
    def may_be_at_chance(self) -> bool:
        """Whether a score has never changed. Its chance level is unknown, so it may still start to improve."""
        scores = [curve for curve in self.curves.values() if curve.metric.higher_is_better]
        return not all(curve.has_risen or curve.has_fallen() for curve in scores)

    def clear(self) -> None:
        """Remove all points."""
        self.curves = {name: Curve(curve.metric) for name, curve in self.curves.items()}

    def stash_metrics(self, trainer: Trainer) -> None:
        """Before a validation, remove the old values, to detect which ones it logs."""
        metrics = trainer.callback_metrics
        self._stashed_metrics = {name: metrics.pop(name) for name in self.curves if name in metrics}

    def collect_validation_metrics(self, trainer: Trainer) -> bool:
        """After a validation, add the values that it logged. Return whether there were any on rank 0."""
        metrics = trainer.callback_metrics
        names = [name for name in self.curves if name in metrics]
        self._validation_names.update(names)
        if not trainer.sanity_checking:
            for name in [] if self._has_validated else self._get_missing_names():
                log_rank_zero(trainer, f"{_format_missing(name, list(metrics))} The run cannot stop without it.")
            self._has_validated = True
            for name in names:
                self._add_point(trainer, name)
        elif len(trainer.num_sanity_val_batches) == 1:  # With several loaders, Lightning drops sanity-check metrics.
            self._sanity_check_names = list(metrics)
        for name, value in self._stashed_metrics.items():
            metrics.setdefault(name, value)
        return bool(self.curves) and not trainer.sanity_checking and trainer.strategy.broadcast(bool(names))

    def schedule_next_sample(self, trainer: Trainer) -> None:
        """Set the next step at which the training metrics are sampled."""
        self._next_sample_step = EvaluationSchedule().get_next_step(trainer.global_step, get_last_step(trainer))

    def sample_training_metrics(self, trainer: Trainer) -> bool:
        """After a step, sample the training metrics if that is due. Return whether it was, the same on every rank."""
        if not self.curves or trainer.global_step < self._next_sample_step:
            return False
        self.schedule_next_sample(trainer)
        metrics = trainer.callback_metrics
        for name, curve in self.curves.items():
            is_training_metric = name in metrics and name not in self._validation_names
            if is_training_metric and (not curve.estimates or curve.estimates[-1].value != float(metrics[name])):
                self._add_point(trainer, name)
        return trainer.strategy.broadcast(len(self._validation_names) < len(self.curves))

    def validate(self, trainer: Trainer) -> None:
        """Raise `SetupError` for a validation metric that will not be logged. Training metrics are not known yet."""
        for name in trainer.strategy.broadcast(self._get_missing_names()):
            if not trainer.enable_validation:
                raise SetupError(_format_missing(name, []))
            if self._sanity_check_names is not None:
                hint = "If the module omits it only in the sanity check, set num_sanity_val_steps=0."
                raise SetupError(f"{_format_missing(name, self._sanity_check_names)} {hint}")

    def get_earliest_step(self, trainer: Trainer, point_count: int) -> float:
        """Return the earliest step by which the validation metrics have `point_count` points; 0 if it is unknown."""
        interval = trainer.val_check_batch
        if not self._validation_names or not interval or math.isinf(interval):
            return 0
        if interval == trainer.num_training_batches:
            interval *= trainer.check_val_every_n_epoch or 1
        return point_count * interval / trainer.accumulate_grad_batches

    def state_dict(self) -> dict[str, Any]:
        """Return plain data for a checkpoint."""
        curves = {name: curve.state_dict() for name, curve in self.curves.items()}
        return {"curves": curves, "from_validation": sorted(self._validation_names)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.curves |= load_curves(state["curves"], self.curves)
        self._validation_names = set(state["from_validation"])

    def _get_missing_names(self) -> list[str]:
        return sorted(name for name in self.curves.keys() - self._validation_names if name.lower().startswith("val"))

    def _add_point(self, trainer: Trainer, name: str) -> None:
        estimate = Estimate(float(trainer.callback_metrics[name]), math.nan, math.nan)
        self.curves[name].add(trainer.global_step, estimate, None, get_learning_rate(trainer))


def _format_missing(name: str, logged_names: Sequence[str]) -> str:
    return f"PlateauStopping: {name!r} is not logged. Validation logs {', '.join(logged_names) or 'nothing'}."
