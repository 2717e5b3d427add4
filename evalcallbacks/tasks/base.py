"""The base class of every task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalcallbacks.engine.requests import Request
from evalcallbacks.schema import Metric, Row
from evalcallbacks.utils.io import compute_digest

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel


@dataclass
class Graded:
    """The return value of `Task.grade` for a task that reports more than per-item rows.

    Args:
        items: One row per item.
        details: JSON data about the whole evaluation. Its numbers are logged with the metrics.
        warnings: Messages that are reported with the scores.
    """

    items: list[Row]
    details: Row = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Task(ABC):
    """A benchmark: `run` queries the model, and `grade` converts its outputs to per-item scores."""

    name: str
    #: The first is the main metric.
    metrics: Sequence[Metric]
    #: Whether `grade` runs on a background thread during training. `run` must then return JSON data.
    background = False
    #: Whether `PlateauStopping` monitors this task by default.
    votes = True

    @abstractmethod
    def run(self, lm: LanguageModel) -> Any:
        """Query `lm` and return the outputs to grade. Every rank calls it and must make the same requests."""

    @abstractmethod
    def grade(self, outputs: Any) -> list[Row] | Graded:
        """Convert the `outputs` of `run` to one row per item, in input order. Runs on one rank, and may be slow.

        A row maps each metric's name to a score, and may also hold `id`, `type`, `group`, `completions` and other JSON
        data. Omit a metric that does not apply to the item, and use NaN for one that could not be measured.
        """

    def prepare(self, lm: LanguageModel) -> None:  # noqa: B027
        """Set up for `lm`, on every rank before the first step. Raise `SetupError` for what would fail later."""

    def get_requests(self) -> Sequence[Request]:
        """Return the requests that `run` will make, if they are known after `prepare`.

        The engine computes the requests of all tasks in shared batches, and `run` then receives the cached results.
        """
        return ()

    def begin(self, folder: Path | None, evaluations: int | None) -> None:  # noqa: B027
        """Set up grading. Called once after `prepare`, on the rank that grades.

        Args:
            folder: The task's working directory, which persists across resumes. None outside a run.
            evaluations: The planned number of evaluations, if known.
        """

    def questions(self) -> list[Row]:
        """Return one row per item for reports, with its `prompt` and either `choices` and `answer` or `expected`."""
        return []

    def fingerprint(self) -> dict[str, Any]:
        """Return the settings, as short JSON values, that must be equal for two scores to be comparable."""
        # The class name is stored data: renaming a task class restarts its curves.
        return {"task": type(self).__name__, "items": compute_digest(self.questions())}


def get_task_max_length(task: Task, lm: LanguageModel) -> int | None:
    """Return the maximum input length of a prepared task: its `window_length` if it has one, else `lm.max_length`."""
    return getattr(task, "window_length", lm.max_length)
