"""The protocol of a user-defined `check`: a function that takes an item and a completion and returns a bool.

A callable object may also define `many(samples)` to check a list of such pairs in one call, `validate(item)`,
`fingerprint()`, and `background = True` to run on a background thread during training.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from evalcallbacks.errors import RowErrors, SetupError
from evalcallbacks.schema import Row
from evalcallbacks.utils.io import compute_digest

Check = Callable[[Row, str], bool]


def validate_items(check: Check | None, items: list[Row], task_name: str) -> None:
    """Call `check.validate`, if defined, on each item, and raise one `SetupError` for all invalid items."""
    if validate := getattr(check, "validate", None):
        errors = RowErrors(task_name)
        for row_number, item in enumerate(items, 1):
            try:
                validate(item)
            except SetupError as error:
                errors.add(row_number, error)
        errors.raise_if_any()


def run_check(check: Check, samples: list[tuple[Row, str]]) -> list[bool]:
    """Return whether each (item, completion) pair passes `check`."""
    check_batch = getattr(check, "many", None)
    return list(map(_convert_to_bool, check_batch(samples) if check_batch else [check(*pair) for pair in samples]))


def _convert_to_bool(value: Any) -> bool:
    """Accept a regex match or None. Reject truthy values that are not a pass: 0.3, `(False, reason)`, a coroutine."""
    is_score = isinstance(value, float | np.floating) and value not in (0, 1)
    if is_score or isinstance(value, tuple | Awaitable):
        raise SetupError(f"check must return True or False, got {value!r}. For partial credit, subclass Task.")
    return bool(value)


def get_stable_name(check: Any) -> str:
    """Return a name for fingerprints, without a memory address or a module: a spawned process renames `__main__`."""
    if isinstance(check, functools.partial):
        bound_arguments = [*enumerate(check.args), *sorted(check.keywords.items())]
        scalars = [f"{key}={value!r}" for key, value in bound_arguments if isinstance(value, str | int | float)]
        return f"{get_stable_name(check.func)}({', '.join(scalars)})"
    if hasattr(check, "fingerprint"):
        return f"{type(check).__qualname__} {compute_digest(check.fingerprint())}"
    return str(getattr(check, "__qualname__", type(check).__qualname__))
