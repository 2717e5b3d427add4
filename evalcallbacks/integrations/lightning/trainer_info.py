"""Queries on a `Trainer` that need only its public attributes."""

import math
from typing import Any

from lightning.pytorch import Trainer

from evalcallbacks.errors import SetupError
from evalcallbacks.utils.console import print_message
from evalcallbacks.utils.introspection import has_base_class_named

_SUPPORTED_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")
_UNSUPPORTED_SUBCLASSES = ("DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def get_callbacks(trainer: Trainer, *class_names: str) -> list[Any]:
    """Return the callbacks that inherit from one of `class_names`; by default all."""
    callbacks = vars(trainer)["callbacks"]
    return [callback for callback in callbacks if not class_names or has_base_class_named(callback, *class_names)]


def is_dev_run(trainer: Trainer) -> bool:
    """Return whether `fast_dev_run` is set."""
    return bool(vars(trainer)["fast_dev_run"])


def is_out_of_time(trainer: Trainer) -> bool:
    """Return whether `max_time` has elapsed."""
    remaining = [timer.time_remaining() for timer in get_callbacks(trainer, "Timer")]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)


def get_last_step(trainer: Trainer) -> int | None:
    """Return the run's last optimizer step, if it is known. It sets up the data loader, so never call it early."""
    last_step: float = trainer.estimated_stepping_batches
    batch_count = (trainer.max_epochs or -1) * trainer.num_training_batches
    if (
        not trainer.lightning_module.automatic_optimization
        and (trainer.max_epochs or -1) > 0
        and batch_count < math.inf
    ):
        # Lightning's estimate counts batches, but here a batch may take several optimizer steps, or none.
        processed = vars(trainer.fit_loop.epoch_loop.batch_progress.total)["processed"]
        steps_per_batch = (
            trainer.global_step / processed if trainer.global_step and processed else len(trainer.optimizers)
        )
        last_step = min(round(batch_count * steps_per_batch), math.inf if trainer.max_steps < 0 else trainer.max_steps)
    return int(last_step) if 0 <= last_step < math.inf else None


def get_learning_rate(trainer: Trainer) -> float | None:
    """Return the learning rate of the first optimizer's first parameter group."""
    groups = trainer.optimizers[0].param_groups if trainer.optimizers else []
    return None if not groups or groups[0].get("lr") is None else float(groups[0]["lr"])


def validate_strategy(trainer: Trainer) -> None:
    """Raise `SetupError` if the engine cannot run under the trainer's strategy."""
    strategy = trainer.strategy
    if has_base_class_named(strategy, *_UNSUPPORTED_SUBCLASSES) or not has_base_class_named(
        strategy, *_SUPPORTED_STRATEGIES
    ):
        raise SetupError(
            f"BenchmarkCallback cannot evaluate under {type(strategy).__name__}. It supports a single device, DDP, "
            "FSDP and ModelParallelStrategy. Use one of them, or run `evalcallbacks eval` on the checkpoints."
        )


def log_rank_zero(trainer: Trainer, message: str) -> None:
    """Print `message` on rank 0."""
    if trainer.is_global_zero:
        print_message(message)
