"""Dispatches evaluation results to all loggers of a run."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from evalcallbacks.loggers.base import Curves, LogEntry, LoggerAdapter, Verdicts, call_all
from evalcallbacks.loggers.mlflow import MLflowAdapter
from evalcallbacks.loggers.tensorboard import TensorBoardAdapter
from evalcallbacks.reports.scalars import get_auxiliary_scalars, get_metric_scalars
from evalcallbacks.schema import Metric, Result
from evalcallbacks.utils.introspection import has_base_class_named

#: Keyed by the name of a base class of the logger. The first match is used.
_ADAPTERS = {"TensorBoardLogger": TensorBoardAdapter, "MLFlowLogger": MLflowAdapter, "object": LoggerAdapter}


class LoggerCollection:
    """Sends results to every logger, on rank 0. A logger's error is raised after the others have been called."""

    def __init__(self, loggers: Iterable[Any]) -> None:
        self._adapters = [
            next(adapter(logger) for name, adapter in _ADAPTERS.items() if has_base_class_named(logger, name))
            for logger in loggers
        ]

    def declare_hparams_metrics(self, tags: Sequence[str], hyperparameters: Mapping[str, Any]) -> None:
        """Declare `tags` as the metrics of the HParams tab. Call it before the trainer logs the hyperparameters."""
        call_all(partial(adapter.declare_hparams_metrics, tags, hyperparameters) for adapter in self._adapters)

    def begin(self, definitions: Mapping[str, Sequence[Metric]], resumed_from: int | None = None) -> None:
        """Prepare for a run with the given metrics by task name. `resumed_from` is the checkpoint's step."""
        call_all(partial(adapter.begin, definitions, resumed_from) for adapter in self._adapters)

    def log(
        self,
        step: int,
        results: Mapping[str, Result],
        curves: Curves,
        verdicts: Verdicts,
        extra: Mapping[str, float] | None = None,
    ) -> None:
        """Log `results` and the `extra` scalars. For a background task, `step` may precede the latest step."""
        entry = LogEntry(step, results, curves, verdicts, scores=dict(extra or {}), supporting_scalars={})
        for result in results.values():
            entry.scores.update(get_metric_scalars(result))
            entry.supporting_scalars.update(get_auxiliary_scalars(result, verdicts))
        call_all(partial(adapter.log, entry) for adapter in self._adapters)

    def finish(self, step: int, curves: Curves, verdicts: Verdicts, hyperparameters: Mapping[str, Any]) -> None:
        """Write the hyperparameters and the final figures, after the last `log` call."""
        call_all(partial(adapter.finish, step, curves, verdicts, hyperparameters) for adapter in self._adapters)
