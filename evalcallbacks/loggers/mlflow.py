"""Writes scalars to MLflow, mapping each tag to a valid and unique metric name.

Lightning's logger deletes characters outside ASCII, MLflow rejects a whole batch for one invalid name, and its file
store cannot hold both `a` and `a/b`.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from evalcallbacks.loggers.base import LogEntry, LoggerAdapter, call_all
from evalcallbacks.loggers.compat import get_tag_prefix
from evalcallbacks.utils.io import compute_digest

MAX_NAME_LENGTH = 250

_NEEDS_ESCAPE = re.compile(
    r"""
    [^A-Za-z0-9_/. -]
    | _(?=u[0-9a-f]{4}|U[0-9a-f]{8})  # Literal text that looks like an escape.
    | ^\.(?=\.) | (?<![^/])\.(?=\.?(/|\Z))  # The path segments "." and "..".
    | (?<![^/])/ | /\Z  # Empty path segments.
    """,
    re.VERBOSE,
)


class MLflowAdapter(LoggerAdapter):
    """Writes scalars to an `MLFlowLogger`."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._prefix = get_tag_prefix(logger)
        self._names_by_tag: dict[str, str] = {}

    def log(self, entry: LogEntry) -> None:
        # MLflow accepts or rejects a batch as a whole, so the scores are sent separately.
        call_all(partial(self._log_batch, batch, entry.step) for batch in (entry.scores, entry.supporting_scalars))

    def _log_batch(self, values: Mapping[str, float], step: int) -> None:
        if new_tags := values.keys() - self._names_by_tag.keys():
            self._assign_names(new_tags)
        self.logger.log_metrics({self._names_by_tag[tag]: value for tag, value in values.items()}, step=step)

    def _assign_names(self, tags: set[str]) -> None:
        """Choose metric names for `tags` that conflict with no name in the run, whichever code logged it."""
        logged_names = self.logger.experiment.get_run(self.logger.run_id).data.metrics
        names = {name.removeprefix(self._prefix) for name in logged_names if name.startswith(self._prefix)}
        names.update(self._names_by_tag.values())
        directories = {directory for name in names for directory in _get_directories(name)}
        for tag in sorted(tags):
            name = escape_metric_name(tag)
            if name not in names:
                name = _resolve_path_conflicts(name, names, directories)
            name = self._names_by_tag[tag] = _truncate_name(name, MAX_NAME_LENGTH - len(self._prefix))
            names.add(name)
            directories.update(_get_directories(name))


def escape_metric_name(tag: str) -> str:
    """Replace each character that MLflow rejects with its code point.

    >>> escape_metric_name("types/quiz/C#"), escape_metric_name("quiz/accuracy")
    ('types/quiz/C_u0023', 'quiz/accuracy')
    """
    return _NEEDS_ESCAPE.sub(lambda match: _escape_character(match[0]), tag)


def _escape_character(character: str) -> str:
    code_point = ord(character)
    return f"_u{code_point:04x}" if code_point <= 0xFFFF else f"_U{code_point:08x}"


def _resolve_path_conflicts(name: str, names: set[str], directories: set[str]) -> str:
    path, *segments = name.split("/")
    for segment in segments:
        path += (_escape_character("/") if path in names else "/") + segment
    # No tag contains a NUL, so this suffix cannot collide with another tag's name.
    return path + _escape_character("\0") if path in directories else path


def _get_directories(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "/"]


def _truncate_name(name: str, max_length: int) -> str:
    suffix = f"_{compute_digest(name)}"
    return name if len(name) <= max_length else name[: max_length - len(suffix)] + suffix
