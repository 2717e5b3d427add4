"""The base class of this package's callbacks: their checkpoint key, and their order among a trainer's callbacks."""

from enum import IntEnum
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from evalcallbacks.integrations.lightning.compat import Callback
from evalcallbacks.integrations.lightning.trainer_info import get_callbacks
from evalcallbacks.utils.introspection import has_base_class_named

#: The hooks in which averaging callbacks swap or overwrite the module's weights.
_SWAP_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_train_epoch_end", "on_train_end")


class Priority(IntEnum):
    """When a callback runs. All but the first follow the other callbacks, and precede Lightning's checkpoints."""

    #: Before the first callback that may replace the weights.
    RAW_EVALUATION = 0
    AVERAGED_EVALUATION = 1
    STOPPING = 2
    #: Other checkpoints then contain the latest best score, and `ckpt_path="best"` resolves to this callback.
    BEST_CHECKPOINT = 3


class OrderedCallback(Callback):
    """A callback with a declared `Priority`. `key_arguments` tell two instances apart in a checkpoint."""

    def __init__(self, **key_arguments: Any) -> None:
        # As in Lightning, a user's subclass is saved under its own name. Lightning reads the key at every hook.
        self._state_key = f"{vars(type(self)).get('STATE_NAME', type(self).__qualname__)}{key_arguments!r}"

    @property
    def state_key(self) -> str:
        return self._state_key

    def get_priority(self, trainer: Trainer) -> Priority:
        """Return this callback's position in the order of `reorder_callbacks`."""
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            reorder_callbacks(trainer)


def reorder_callbacks(trainer: Trainer) -> None:
    """Order this package's callbacks by priority. It is idempotent, and keeps the order of all other callbacks."""
    callbacks = get_callbacks(trainer)
    others = [callback for callback in callbacks if not isinstance(callback, OrderedCallback)]
    checkpoint_index = next(
        (callbacks.index(other) for other in others if has_base_class_named(other, "Checkpoint")), len(callbacks)
    )
    swap_index = next((callbacks.index(other) for other in others if _may_swap_weights(other)), len(callbacks))

    def get_sort_key(index: int) -> tuple[int, int]:
        if not isinstance(callbacks[index], OrderedCallback):
            return index, len(Priority)
        priority = callbacks[index].get_priority(trainer)
        return min(index, swap_index) if priority == Priority.RAW_EVALUATION else checkpoint_index, priority

    # A new list, because Lightning is iterating over the old one.
    vars(trainer)["callbacks"] = [callbacks[index] for index in sorted(range(len(callbacks)), key=get_sort_key)]


def _may_swap_weights(callback: Any) -> bool:
    if has_base_class_named(callback, "Checkpoint", "ProgressBar", "EarlyStopping", "Timer"):
        return False
    return any(getattr(getattr(callback, name), "__qualname__", "") != f"Callback.{name}" for name in _SWAP_HOOKS)
