"""Saves, finds and loads the checkpoints of `evalcallbacks train`."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from evalcallbacks.errors import SetupError
from evalcallbacks.utils.io import write_atomically


class PeriodicCheckpoint(Checkpoint):
    """Saves a checkpoint at step 0, every `every_n_steps` steps, and at the final step."""

    def __init__(self, directory: Path, every_n_steps: int) -> None:
        self.directory = directory
        self.every_n_steps = every_n_steps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = trainer.global_step or None  # A resumed step already has its checkpoint.
        self._save_checkpoint(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step % self.every_n_steps == 0:
            self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_checkpoint(trainer)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        """Save at most once per optimizer step. All ranks must call this, and rank 0 writes."""
        if trainer.global_step != self._saved_step:
            self._saved_step = trainer.global_step
            trainer.save_checkpoint(self.directory / f"step-{self._saved_step:06d}.ckpt", weights_only=False)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes atomically. Lightning moves the file from the temporary directory, which copies across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_atomically(Path(path), content.getvalue())


def find_checkpoints(path: Path) -> dict[int, Path]:
    """Return the checkpoint files by ascending step. `path` is one file, or a directory that contains one run."""
    files = sorted(path.rglob("*.ckpt")) if path.is_dir() else [path]
    if not (files and path.exists()):
        problem = "no checkpoints found" if path.exists() else "no such file or directory"
        raise SetupError(f"{path}: {problem}. Pass a .ckpt file or a run directory.")
    if len(runs := sorted({file.parent for file in files})) > 1:
        raise SetupError(f"{path} holds {len(runs)} runs. Pass one of them:" + "".join(f"\n  {run}" for run in runs))
    return dict(sorted({read_checkpoint(file)["global_step"]: file for file in files}.items()))


def read_checkpoint(file: Path) -> dict[str, Any]:
    """Load a tinylm checkpoint with `weights_only=True` and memory-mapped tensors."""
    try:
        checkpoint: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        _ = checkpoint["hyper_parameters"]["tokenizer"], checkpoint["state_dict"]["gpt.head.weight"]
    except Exception as error:  # A corrupt or incompatible file can raise any exception type.
        raise SetupError(
            f"{file}: not a valid checkpoint of `evalcallbacks train` ({type(error).__name__}). "
            "To evaluate another model, load it and call evalcallbacks.evaluate."
        ) from error
    return checkpoint
