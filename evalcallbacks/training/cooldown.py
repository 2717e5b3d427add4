"""Decays the learning rate linearly to zero, with any scheduler or none.

A scheduler overwrites or compounds a rate that is set externally, so the rate is scaled only during `optimizer.step`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class Cooldown:
    """Scales the optimizer steps from `start_step` to `end_step`. `get_step()` returns the completed step count."""

    def __init__(
        self, start_step: int, end_step: int, optimizers: Iterable[Optimizer], get_step: Callable[[], int]
    ) -> None:
        self._get_factor: Callable[[], float] = lambda: max(end_step - get_step(), 0) / (end_step - start_step)
        self._applied_rate: Any = None
        # A stack of the scheduler's rates per optimizer: a subclass that calls `super().step()` is hooked twice.
        self._unscaled_rates: dict[Optimizer, list[list[Any]]] = {optimizer: [] for optimizer in optimizers}
        self._hooks: list[RemovableHandle] = []
        for optimizer in self._unscaled_rates:
            self._hooks.append(optimizer.register_step_pre_hook(self._scale_rates))
            self._hooks.append(optimizer.register_step_post_hook(self._restore_rates))
            self._hooks.append(optimizer.register_state_dict_post_hook(self._save_unscaled_rates))

    def get_applied_rate(self) -> float | None:
        """Return the rate of the first optimizer's first parameter group in its latest step."""
        return None if self._applied_rate is None else float(self._applied_rate)

    def remove_hooks(self) -> None:
        """Restore the optimizers, also after an exception during a step."""
        for hook in self._hooks:
            hook.remove()
        for optimizer, stack in self._unscaled_rates.items():
            while stack:
                self._restore_rates(optimizer)

    def _scale_rates(self, optimizer: Optimizer, *_: Any) -> None:
        stack = self._unscaled_rates[optimizer]
        stack.append([group.get("lr") for group in optimizer.param_groups])
        factor = self._get_factor()
        _set_rates(optimizer.param_groups, [None if rate is None else rate * factor for rate in stack[0]])
        if optimizer is next(iter(self._unscaled_rates)):
            self._applied_rate = optimizer.param_groups[0].get("lr")

    def _restore_rates(self, optimizer: Optimizer, *_: Any) -> None:
        _set_rates(optimizer.param_groups, self._unscaled_rates[optimizer].pop())

    def _save_unscaled_rates(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """A signal or an exception can trigger a checkpoint during a step."""
        if stack := self._unscaled_rates[optimizer]:
            _set_rates(state["param_groups"], stack[0])


def _set_rates(groups: list[dict[str, Any]], rates: list[Any]) -> None:
    for group, rate in zip(groups, rates, strict=True):
        if rate is not None:
            group["lr"] = rate
