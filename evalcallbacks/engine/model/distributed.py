"""The ranks that evaluate together, and their communication.

Every message is an all-gather. A rank that fails sends its error as its next message, so no rank blocks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed


class PeerFailure(RuntimeError):
    """Another rank failed. Every rank raises, so they stay synchronized and can continue."""


class ShardedFailure(RuntimeError):
    """A forward pass over sharded weights failed. The ranks are desynchronized, so the run must end."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's membership in the default process group."""

    rank: int = 0
    world_size: int = 1
    sharded: bool = False  #: Whether each forward pass needs all ranks.
    is_data_parallel: bool = True  #: Whether ranks may process different inputs; False under tensor parallelism.

    @property
    def work_shard(self) -> tuple[int, int]:
        """The index of this rank's shard of the work, and the shard count."""
        return (self.rank, self.world_size) if self.is_data_parallel else (0, 1)

    def all_gather[T](self, value: T) -> list[T]:
        """Return the value of every rank. Raise `PeerFailure` if a rank sent an error."""
        messages = self._gather((value, None))
        for rank, (_, error) in enumerate(messages):
            if error is not None:
                raise PeerFailure(f"rank {rank}: {error}")
        return [value for value, _ in messages]

    def gather_shards[T](self, value: T) -> list[T]:
        """Return one value per shard of the work."""
        return self.all_gather(value)[: self.work_shard[1]]

    def report_failure(self, error: BaseException) -> None:
        """Send `error` to the other ranks, unless they have already raised it."""
        if not isinstance(error, PeerFailure | ShardedFailure):
            self._gather((None, f"{type(error).__name__}: {error}"))

    def _gather(self, message: tuple[Any, str | None]) -> list[Any]:
        messages = [message] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(messages, message)
        return messages


@dataclass(frozen=True)
class ExecutionContext:
    """The precision, ranks and device with which the model runs."""

    #: Returns the context manager of each forward pass.
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: Calls its argument, a forward pass, while sharded weights are gathered.
    run_unsharded: Callable[[Callable[[], Any]], Any] | None = None
    ranks: DistributedContext = field(default_factory=DistributedContext)
    device: torch.device | None = None  #: The input device. The default is that of the model's first parameter.
