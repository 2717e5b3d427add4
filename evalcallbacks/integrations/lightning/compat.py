"""Every access to Lightning's private attributes, and base classes that work with both of its packages.

`lightning` and `pytorch_lightning` hold separate copies of each class, so their classes are matched by name.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer, callbacks

from evalcallbacks.utils.introspection import has_base_class_named
from evalcallbacks.utils.overrides import override_attribute

if TYPE_CHECKING:  # To mypy, the two packages' hooks conflict.
    Callback = callbacks.Callback
    Checkpoint = callbacks.Checkpoint
else:
    from pytorch_lightning import callbacks as standalone_callbacks

    class Callback(callbacks.Callback, standalone_callbacks.Callback):
        """Passes the `isinstance` checks of both packages."""

    class Checkpoint(callbacks.Checkpoint, standalone_callbacks.Checkpoint):
        """Passes both packages' checks for a callback that runs last and provides `best_model_path`."""


def is_last_epoch(trainer: Trainer) -> bool:
    """At the end of an epoch, return whether the run ends with it."""
    return trainer.current_epoch + 1 == trainer.max_epochs or (trainer.should_stop and trainer.fit_loop._can_stop_early)


def is_last_batch(trainer: Trainer) -> bool:
    """After a batch, return whether the epoch ends with it."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached() or trainer.global_step == trainer.max_steps


def is_spawned(trainer: Trainer) -> bool:
    """Return whether the strategy trains in child processes, as `ddp_spawn` does."""
    return has_base_class_named(trainer.strategy.launcher, "_MultiProcessingLauncher")


def get_prefetched_batches(trainer: Trainer) -> list[Any]:
    """Return the batch that Lightning fetches ahead from a loader with no length."""
    return [entry[0] for entry in getattr(trainer.fit_loop._data_fetcher, "batches", ())]


def get_hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """Return the hyperparameters that Lightning logs."""
    owners = (getattr(trainer, "datamodule", None), trainer.lightning_module)
    logged_owners = [owner for owner in owners if owner is not None and owner._log_hyperparams]
    return {name: value for owner in logged_owners for name, value in owner.hparams.items()}


def get_cluster_environment(trainer: Trainer) -> Any:
    """Return the cluster environment, which a single-device strategy does not expose."""
    return trainer._accelerator_connector.cluster_environment


def set_sigterm_received(trainer: Trainer) -> None:
    """Mark SIGTERM as received, so that Lightning's handler does not broadcast it."""
    trainer._signal_connector.received_sigterm = True


def get_step_interval(monitor: Any) -> int:
    """Return the `every_n_train_steps` of a `ModelCheckpoint`; 0 if it has none, or for an `EarlyStopping`."""
    return int(monitor._every_n_train_steps) if has_base_class_named(monitor, "ModelCheckpoint") else 0


def has_time_interval(monitor: Any) -> bool:
    """Return whether `monitor` is a `ModelCheckpoint` with a `train_time_interval`."""
    return has_base_class_named(monitor, "ModelCheckpoint") and monitor._train_time_interval is not None


def is_checked_after_validation(trainer: Trainer, monitor: Any) -> bool:
    """Return whether `monitor` reads its metric when a validation ends, rather than when the epoch does."""
    if has_base_class_named(monitor, "ModelCheckpoint"):
        return not get_step_interval(monitor) and not monitor._should_save_on_train_epoch_end(trainer)
    return not monitor._check_on_train_epoch_end


def wrap_top_k_save(checkpointer: Any, wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Route the ranked saves of a `ModelCheckpoint` through `wrapper(save, trainer, *args)`."""
    save = partial(wrapper, checkpointer._save_topk_checkpoint)
    return override_attribute(checkpointer, "_save_topk_checkpoint", save)


def get_average_update_count(averager: Any) -> int:
    """Return how many updates a `WeightAveraging` callback has applied."""
    return int(averager._average_model.n_averaged)


def will_update_average(averager: Any, epoch: int) -> bool:
    """Return whether a `WeightAveraging` callback will update its average at the end of `epoch`."""
    return bool(epoch > averager._latest_update_epoch and averager.should_update(epoch_idx=epoch))
