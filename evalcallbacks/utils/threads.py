"""Runs host work on another thread while training continues."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_running_futures: set[Future[Any]] = set()


def run_in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a new thread. The interpreter waits for it before exiting or forking."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    _running_futures.add(future)
    future.add_done_callback(_running_futures.discard)
    threading.Thread(target=run, name="evalcallbacks store").start()
    return future


if hasattr(os, "register_at_fork"):
    # A DataLoader forks its workers, and OpenBLAS can deadlock if another thread is using it then.
    os.register_at_fork(before=lambda: wait(list(_running_futures)))
