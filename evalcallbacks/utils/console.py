"""Console output: messages above a progress bar, progress lines and suppressed errors."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich
from rich.console import RenderableType
from rich.text import Text
from tqdm import tqdm

from evalcallbacks.errors import reraise_internal_error
from evalcallbacks.utils.text import escape_control_characters

SECONDS_BETWEEN_PROGRESS_LINES = 10.0

_log = logging.getLogger("evalcallbacks")


@contextmanager
def log_and_suppress_errors(message: str) -> Iterator[None]:
    """Log an `Exception` from the block with `message`, and continue. `KeyboardInterrupt` propagates."""
    try:
        yield
    except Exception as error:
        reraise_internal_error(error)
        _log.error("%s. Training continues.", escape_control_characters(f"{message} ({type(error).__name__}: {error})"))
        _log.debug("Traceback:", exc_info=True)


def print_message(message: RenderableType) -> None:
    """Print `message` above any progress bar."""
    # A rich progress bar redraws itself below output on the global console. A tqdm bar must be cleared first.
    with log_and_suppress_errors("A message could not be printed"), tqdm.external_write_mode(nolock=True):
        text = Text(escape_control_characters(message, keep_lines=True)) if isinstance(message, str) else message
        rich.get_console().print(text, soft_wrap=True)


class ProgressReporter:
    """Prints rate-limited progress lines during an evaluation. Unlike a progress bar, they need no TTY."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._last_print_time = time.monotonic()

    def __call__(self, task: str, fraction: float) -> None:
        if time.monotonic() - self._last_print_time >= SECONDS_BETWEEN_PROGRESS_LINES:
            self._last_print_time = time.monotonic()
            print_message(f"Step {self._step:,}: evaluating {task}, {fraction:.0%}")
