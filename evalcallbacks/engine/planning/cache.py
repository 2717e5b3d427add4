"""Caches tokenized requests and their batches in host memory, since every evaluation repeats the same requests."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

#: A task whose requests depend on the model's answers adds new entries at every evaluation.
MAX_ENTRIES = 256


class PlanCache:
    """A least-recently-used cache with one value per key."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Hashable, Any]] = OrderedDict()

    def get[T](self, key: Hashable, build: Callable[[], T], settings: Hashable = None) -> T:
        """Return the value for `key`. Call `build` if there is none, or if it was built for other `settings`."""
        entry = self._entries.pop(key, None)
        if entry is None or entry[0] != settings:
            entry = settings, build()
        self._entries[key] = entry
        if len(self._entries) > MAX_ENTRIES:
            self._entries.popitem(last=False)
        value: T = entry[1]
        return value
