"""Returns results to the parent process under `ddp_spawn`, whose child processes train on copies of the callbacks."""

import secrets
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from evalcallbacks.integrations.lightning.compat import is_spawned
from evalcallbacks.utils.console import log_and_suppress_errors


class SpawnResultFile:
    """A temporary file whose name both processes know. It exists only after a spawned run, until it is read."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"evalcallbacks-{secrets.token_hex(8)}.pt"
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def send(self, trainer: Trainer, state: dict[str, Any]) -> None:
        """Write `state`, if this is rank 0 of a spawned run."""
        if trainer.is_global_zero and is_spawned(trainer):
            with log_and_suppress_errors("The history will be missing in the parent process"):
                self._path.touch(mode=0o600)
                torch.save(state, self._path)

    def receive(self) -> dict[str, Any] | None:
        """Read and delete the file, if it exists."""
        if not self._path.exists():
            return None
        state: dict[str, Any] = torch.load(self._path, weights_only=True)
        self._path.unlink()
        return state
