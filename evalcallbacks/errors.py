"""Exception types, argument validation and per-row error collection."""

import os
import reprlib
import sys
import traceback
from typing import Any

MAX_LISTED_ROWS = 100
#: If this environment variable is "1", handlers that log and continue re-raise this package's own bugs.
RAISE_INTERNAL_ERRORS_VARIABLE = "EVALCALLBACKS_RAISE_INTERNAL_ERRORS"
_PROGRAMMING_ERRORS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
_SHORT_REPR = reprlib.Repr(maxlevel=2, maxlist=16, maxstring=60, maxother=60)


class SetupError(ValueError):
    """Invalid input or configuration. The message gives the location, the cause and the remedy."""


class InvalidRowError(Exception):
    """An error in one row. The handler adds the file name and the row number."""


class RowErrors:
    """Collects the row errors of `source`, to report them together."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.entries: list[tuple[int, str]] = []

    def add(self, row_number: int, cause: object) -> None:
        """Record an error in the row `row_number`."""
        self.entries.append((row_number, str(cause)))

    def raise_if_any(self) -> None:
        """Raise a `SetupError` that lists the collected errors, if there are any."""
        lines = [f"{self.source}, row {number}: {cause}" for number, cause in sorted(self.entries)[:MAX_LISTED_ROWS]]
        if len(self.entries) > MAX_LISTED_ROWS:
            lines.append(f"... and {len(self.entries) - MAX_LISTED_ROWS:,} more.")
        if lines:
            raise SetupError("\n".join(lines))


def make_missing_package_error(feature: str, requirement: str, error: ImportError) -> SetupError:
    """Return an error with an install command that works from any directory, without activating the environment."""
    command = f'"{sys.executable}" -m pip install "{requirement}"'
    return SetupError(f"{feature} needs {requirement} ({error}). Install it with: {command}")


def validate_int(name: str, value: Any, minimum: int) -> None:
    """Raise `SetupError` unless the argument `name` is an integer >= `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise SetupError(f"{name} must be an integer >= {minimum}, got {value!r}.")


def format_value(value: Any) -> str:
    """Return a truncated `repr` of `value`, for an error message."""
    return _SHORT_REPR.repr(value)


def reraise_internal_error(error: Exception) -> None:
    """Re-raise a programming error whose innermost frame is in this package, if the environment enables that."""
    if os.environ.get(RAISE_INTERNAL_ERRORS_VARIABLE) == "1" and isinstance(error, _PROGRAMMING_ERRORS):
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if modules and modules[-1].partition(".")[0] == __package__:
            raise error
