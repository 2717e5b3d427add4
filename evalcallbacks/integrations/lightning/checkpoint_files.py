"""Locates and saves a run's checkpoints, which may be remote. Call each function that takes a trainer on every rank."""

from pathlib import Path

import fsspec
from lightning.pytorch import Trainer
from torch.distributed.checkpoint.api import CheckpointException

from evalcallbacks.integrations.lightning.trainer_info import get_callbacks
from evalcallbacks.utils.console import log_and_suppress_errors
from evalcallbacks.utils.introspection import has_base_class_named

#: Marks a plateau checkpoint whose stop is not complete.
STOP_MARKER_SUFFIX = ".stopping"


def get_output_directory(trainer: Trainer) -> Path:
    """Return the first logger's directory, else the trainer's root. Remote paths are skipped."""
    return Path(next((path for path in _get_output_paths(trainer) if "://" not in path), "."))


def get_checkpoint_directory(trainer: Trainer) -> str:
    """Return the directory of the run's other checkpoints."""
    candidates = [callback.dirpath for callback in get_callbacks(trainer, "ModelCheckpoint") if callback.dirpath]
    candidates = candidates or [
        f"{path.rstrip('/')}/checkpoints" for path in _get_output_paths(trainer) if "://" in path
    ]
    directory = candidates[0] if candidates else get_output_directory(trainer).absolute() / "checkpoints"
    return trainer.strategy.broadcast(str(directory))


def locate_checkpoint(trainer: Trainer, path: str) -> str | None:
    """Return `path`, or its new location if it was moved together with the resumed checkpoint."""
    directory, _, name = path.rpartition("/")
    resumed_directory = str(trainer.ckpt_path or "").rpartition("/")[0] or "."
    sibling_directory = f"{resumed_directory.rpartition('/')[0] or '.'}/{directory.rpartition('/')[2]}"
    directories = (directory, resumed_directory, get_checkpoint_directory(trainer), sibling_directory)
    paths = (f"{directory}/{name}" for directory in directories)
    return trainer.strategy.broadcast(next(filter(path_exists, paths), None) if path else None)


def path_exists(path: str) -> bool:
    """Return whether a local or remote path exists."""
    file_system, name = fsspec.url_to_fs(path)
    return bool(file_system.exists(name))


def save_checkpoint(trainer: Trainer, path: str) -> bool:
    """Save a checkpoint, and return whether all ranks succeeded. A full disk does not end the run."""
    is_saved = False
    with log_and_suppress_errors(f"{path} could not be saved"):
        try:
            # Before its first step, a sharded optimizer takes a step to create its state.
            trainer.save_checkpoint(path, weights_only=trainer.global_step == 0)
        except CheckpointException as error:
            raise OSError(error) from error
        is_saved = True
    if not is_saved:
        trainer.strategy.barrier()  # The ranks that had nothing to write wait at the end of `save_checkpoint`.
    return trainer.strategy.reduce_boolean_decision(is_saved, all=True)


def save_resume_checkpoint(trainer: Trainer, path: str) -> bool:
    """Save a checkpoint together with its stop marker, and return whether that succeeded."""
    marker_path = path + STOP_MARKER_SUFFIX
    if trainer.is_global_zero:
        with log_and_suppress_errors(f"{marker_path} could not be written"), fsspec.open(marker_path, "wt") as marker:
            marker.write("While this file exists, resuming from the checkpoint of the same name completes the stop.\n")
    if not (is_saved := save_checkpoint(trainer, path)):
        remove_stop_marker(trainer, path)
    return is_saved


def has_stop_marker(trainer: Trainer, path: str) -> bool:
    """Return whether the stop that saved the checkpoint `path` is still incomplete."""
    return trainer.strategy.broadcast(trainer.is_global_zero and path_exists(path + STOP_MARKER_SUFFIX))


def remove_stop_marker(trainer: Trainer, path: str) -> None:
    """Mark the stop as complete, so that a resume from `path` continues training."""
    marker_path = path + STOP_MARKER_SUFFIX
    with log_and_suppress_errors(f"{marker_path} could not be removed"):
        if trainer.is_global_zero and path_exists(marker_path):
            file_system, name = fsspec.url_to_fs(marker_path)
            file_system.rm(name)


def _get_output_paths(trainer: Trainer) -> list[str]:
    loggers = (logger for logger in trainer.loggers if has_base_class_named(logger, "TensorBoardLogger", "CSVLogger"))
    log_directory = next((logger.log_dir for logger in loggers), None)
    return [str(path) for path in (log_directory, trainer.default_root_dir) if path]
