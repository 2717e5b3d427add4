"""The logger interface. To support a logger, subclass `LoggerAdapter` and list it in `collection.py`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalcallbacks.errors import reraise_internal_error
from evalcallbacks.schema import Metric, Result
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import Verdict

Curves = Mapping[str, Curve]
Verdicts = Mapping[str, Verdict]


@dataclass(frozen=True)
class LogEntry:
    """The data to log at one step. `results` is keyed by task name, and the other mappings by tag."""

    step: int
    results: Mapping[str, Result]
    curves: Curves
    verdicts: Verdicts
    scores: dict[str, float]
    supporting_scalars: dict[str, float]


class LoggerAdapter:
    """Sends scalars to any object with `log_metrics(metrics, step)`. `LoggerCollection` documents the methods."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def declare_hparams_metrics(self, tags: Sequence[str], hyperparameters: Mapping[str, Any]) -> None: ...

    def begin(self, definitions: Mapping[str, Sequence[Metric]], resume_step: int | None) -> None: ...

    def log(self, entry: LogEntry) -> None:
        self.logger.log_metrics(entry.scores | entry.supporting_scalars, step=entry.step)

    def finish(self, step: int, curves: Curves, verdicts: Verdicts, hyperparameters: Mapping[str, Any]) -> None: ...


def call_all(functions: Iterable[Callable[[], object]]) -> None:
    """Call every function even if some raise, and then raise the first exception."""
    errors = []
    for function in functions:
        try:
            function()
        except Exception as error:
            reraise_internal_error(error)
            errors.append(error)
    if errors:
        raise errors[0]
