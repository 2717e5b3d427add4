"""Flushes buffered loggers, so that a failed write cannot raise later, inside a call from the trainer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from evalcallbacks.loggers.compat import get_existing_writer
from evalcallbacks.loggers.tensorboard import flush_or_reset_writer
from evalcallbacks.utils.console import log_and_suppress_errors
from evalcallbacks.utils.introspection import has_base_class_named


@contextmanager
def guard_logger_writes(loggers: Sequence[Any], message: str) -> Iterator[None]:
    """Like `log_and_suppress_errors`, and flush `loggers` afterwards. Data that cannot be flushed is discarded."""
    buffered_row_counts = {
        index: len(writer.metrics) if (writer := get_existing_writer(logger)) else 0
        for index, logger in enumerate(loggers)
        if has_base_class_named(logger, "CSVLogger")
    }
    with log_and_suppress_errors(message):
        yield
    for index, logger in enumerate(loggers):
        if has_base_class_named(logger, "CSVLogger", "TensorBoardLogger") and (writer := get_existing_writer(logger)):
            with log_and_suppress_errors(message):
                if index in buffered_row_counts:
                    _save_or_discard_rows(writer, buffered_row_counts[index])
                else:
                    flush_or_reset_writer(writer)


def _save_or_discard_rows(csv_writer: Any, first_row_index: int) -> None:
    try:
        csv_writer.save()
    except Exception:
        del csv_writer.metrics[first_row_index:]
        raise
