"""Defers Lightning's signal handlers until an evaluation has ended or aborted.

The SIGTERM handler broadcasts: if it ran while another rank waits for this rank's items, both would deadlock. The
SLURM requeue handler saves a checkpoint: inside an evaluation, raw and averaged weights may be swapped.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from evalcallbacks.engine.model.distributed import DistributedContext
from evalcallbacks.integrations.lightning import compat


class SignalDeferral:
    """Records signals during `defer`. Without a trainer, it defers nothing."""

    def __init__(self, trainer: Trainer | None = None, ranks: DistributedContext | None = None) -> None:
        self._trainer = trainer
        self._ranks = ranks or DistributedContext()
        self._received: set[int] = set()
        #: Whether the latest `defer` block ended by running the requeue handler.
        self.was_requeued = False

    def is_interrupted(self) -> bool:
        """Return whether the evaluation should abort as soon as possible."""
        return bool(self._received or (self._trainer and self._trainer.received_sigterm))

    @contextmanager
    def defer(self) -> Iterator[None]:
        """On exit, handle on every rank each signal that any rank received in the block. Enter it on every rank."""
        self.was_requeued = False
        if (trainer := self._trainer) is None:
            yield
            return
        handlers = self._get_handlers(trainer)
        for number in handlers:
            signal.signal(number, lambda number, _: self._received.add(number))
        received_anywhere: set[int] = set()
        try:
            yield
            if handlers:
                received_anywhere = set().union(*self._ranks.all_gather(set(self._received)))
        finally:
            for number, handler in handlers.items():
                if number == signal.SIGTERM and number in received_anywhere:
                    # All ranks know, so no broadcast is needed. The recording handler stays, for a signal in transit.
                    compat.set_sigterm_received(trainer)
                elif number in received_anywhere - self._received:
                    _ignore_once(number, handler)
                else:
                    signal.signal(number, handler)
            pending = received_anywhere | self._received
            self._received = set()
        for number, handler in handlers.items():
            if number in pending:
                self.was_requeued |= number != signal.SIGTERM
                handler(number, None)

    def _get_handlers(self, trainer: Trainer) -> dict[int, Callable[..., Any]]:
        if threading.current_thread() is not threading.main_thread():
            return {}
        environment = compat.get_cluster_environment(trainer)
        numbers = [getattr(environment, "requeue_signal", getattr(signal, "SIGUSR1", None))]
        if self._ranks.world_size > 1:
            numbers.append(signal.SIGTERM)
        return {number: handler for number in numbers if number and callable(handler := signal.getsignal(number))}


def _ignore_once(number: int, handler: Callable[..., Any]) -> None:
    """SLURM signals every rank. This rank's signal is still in transit, and its handler must not run twice."""
    signal.signal(number, lambda *_: signal.signal(number, handler))
