"""Forward hooks that are registered once per evaluation, and enabled for single forward passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

#: Maps a module's index and its first input, or its output, to the replacement.
Transform = Callable[[int, Tensor], Tensor]


class Interceptor:
    """Replaces the inputs and outputs of `modules` inside `apply`. Closing `cleanup` removes the hooks."""

    def __init__(self, modules: Sequence[nn.Module], cleanup: ExitStack) -> None:
        self._transform_input: Transform | None = None
        self._transform_output: Transform | None = None
        for index, module in enumerate(modules):
            cleanup.enter_context(module.register_forward_pre_hook(partial(self._on_input, index), prepend=True))
            cleanup.enter_context(module.register_forward_hook(partial(self._on_output, index)))

    @contextmanager
    def apply(self, transform_input: Transform, transform_output: Transform | None = None) -> Iterator[None]:
        """Enable the transforms inside this context."""
        self._transform_input = transform_input
        self._transform_output = transform_output
        try:
            yield
        finally:
            self._transform_input = self._transform_output = None

    def _on_input(self, index: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return None if self._transform_input is None else (self._transform_input(index, args[0]), *args[1:])

    def _on_output(self, index: int, _: nn.Module, args: Any, output: Any) -> Tensor | None:
        return None if self._transform_output is None else self._transform_output(index, output)
