"""Selects the weights that a Trainer's benchmarks score, and makes ranked checkpoints hold those weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from evalcallbacks.errors import SetupError
from evalcallbacks.integrations.lightning import compat
from evalcallbacks.integrations.lightning.trainer_info import get_callbacks, log_rank_zero
from evalcallbacks.training.schedule_free import is_schedule_free, use_evaluation_point
from evalcallbacks.utils.introspection import has_base_class_named
from evalcallbacks.utils.overrides import override_attribute

UNSCORED_WEIGHTS_KEY = "unscored_state_dict"


class WeightSelector:
    """Selects the raw or the averaged weights. `averaged` is the argument of `BenchmarkCallback`."""

    def __init__(self, averaged: bool) -> None:
        self.averaged = averaged
        self._has_reported_replacement = False

    def get_averager(self, trainer: Trainer) -> Any:
        """Return the `WeightAveraging` callback whose weights are scored, or None."""
        return next(iter(get_callbacks(trainer, "WeightAveraging")), None) if self.averaged else None

    def validate(self, trainer: Trainer) -> None:
        """Check `averaged` against the trainer, and report which weights are scored. Needs the optimizers."""
        if self.averaged and not (self.get_averager(trainer) or _has_schedule_free_optimizer(trainer)):
            raise SetupError(
                "averaged=True, but the Trainer has no WeightAveraging callback and no schedule-free optimizer. "
                "Add one, or set averaged=False."
            )
        if _has_schedule_free_optimizer(trainer) and not self.get_averager(trainer):
            log_rank_zero(trainer, "Benchmarks measure the averaged weights (the schedule-free optimizer's eval mode).")
        elif get_callbacks(trainer, "WeightAveraging", "StochasticWeightAveraging"):
            kind = self.get_kind(trainer)
            log_rank_zero(trainer, f"Benchmarks measure the {kind} weights (averaged={self.averaged}).")

    def validate_ranking(self, trainer: Trainer, callback_name: str, *, weights_only: bool = False) -> None:
        """Reject ranking by raw scores under `WeightAveraging`, which saves its average unless `weights_only`."""
        if get_callbacks(trainer, "WeightAveraging") and not self.averaged and not weights_only:
            raise SetupError(
                f"{callback_name}: under WeightAveraging a checkpoint holds the averaged weights, but the benchmarks "
                "measure the raw ones. Set BenchmarkCallback(averaged=True)."
            )

    def get_kind(self, trainer: Trainer) -> str:
        """Return "averaged" or "raw"."""
        return "averaged" if self.averaged or _has_schedule_free_optimizer(trainer) else "raw"

    def get_update_count(self, trainer: Trainer) -> int | None:
        """Return the update count of the scored `WeightAveraging`; None if none is scored."""
        averager = self.get_averager(trainer)
        return None if averager is None else compat.get_average_update_count(averager)

    def has_weights_to_score(self, trainer: Trainer) -> bool:
        """Return False after step 0 while the average is still a copy of the initial weights."""
        return trainer.global_step == 0 or self.get_update_count(trainer) != 0

    def is_update_pending(self, trainer: Trainer) -> bool:
        """After a batch, return whether the epoch ends here and the average will be updated again at this step."""
        averager = self.get_averager(trainer)
        if averager is None or not compat.is_last_batch(trainer):
            return False
        return compat.will_update_average(averager, trainer.current_epoch)

    @contextmanager
    def use_for_evaluation(self, trainer: Trainer) -> Iterator[None]:
        """Swap the scored weights into the module for this block."""
        averager = self.get_averager(trainer)
        if averager is None:
            with use_evaluation_point(trainer.optimizers, trainer.strategy.model or trainer.lightning_module):
                yield
        elif not self.get_update_count(trainer):
            yield
        else:
            averager.on_validation_epoch_start(trainer, trainer.lightning_module)
            try:
                yield
            finally:
                averager.on_validation_epoch_end(trainer, trainer.lightning_module)

    @contextmanager
    def use_for_checkpoint(self, trainer: Trainer, *, weights_only: bool) -> Iterator[None]:
        """Make a checkpoint that is saved in this block hold the scored weights as its `state_dict`."""
        module = trainer.lightning_module
        save_hook = module.on_save_checkpoint

        def save_scored_weights(checkpoint: dict[str, Any]) -> None:
            save_hook(checkpoint)
            self._undo_replacement(trainer, checkpoint)

        with ExitStack() as stack:
            if weights_only or self.get_averager(trainer) is None:
                stack.enter_context(self.use_for_evaluation(trainer))
                if has_base_class_named(trainer.strategy, "SingleDeviceStrategy", "DDPStrategy"):
                    stack.enter_context(override_attribute(module, "on_save_checkpoint", save_scored_weights))
            yield

    def _undo_replacement(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """A user's `on_save_checkpoint` may put its own average into `state_dict`. That one was never scored."""
        saved = checkpoint.get("state_dict", {})
        scored = {
            name: parameter.detach().to(saved[name])
            for name, parameter in trainer.lightning_module.named_parameters(remove_duplicate=False)
            if _is_replaced(saved.get(name), parameter)
        }
        if not scored:
            return
        checkpoint[UNSCORED_WEIGHTS_KEY] = saved
        checkpoint["state_dict"] = {**saved, **scored}
        if not self._has_reported_replacement:
            self._has_reported_replacement = True
            log_rank_zero(
                trainer,
                "on_save_checkpoint replaces the weights that the benchmarks score. Ranked checkpoints hold the "
                "scored weights as state_dict, and the replacement as unscored_state_dict.",
            )


def _has_schedule_free_optimizer(trainer: Trainer) -> bool:
    return any(map(is_schedule_free, trainer.optimizers))


def _is_replaced(saved: Any, parameter: torch.Tensor) -> bool:
    """A cast or a copy to another device does not count as a replacement."""
    if not isinstance(saved, torch.Tensor) or saved.shape != parameter.shape or not saved.is_floating_point():
        return False
    return saved.data_ptr() != parameter.data_ptr() and not torch.equal(saved, parameter.detach().to(saved))
