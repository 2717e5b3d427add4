"""Evaluates saved checkpoints through an `EvaluationSession`, into a store that may already hold results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from evalcallbacks.engine.language_model import LanguageModel
from evalcallbacks.reports.terminal import format_evaluation
from evalcallbacks.schema import Record
from evalcallbacks.store.comparability import describe_length_mismatch
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.training.evaluator import Evaluator
from evalcallbacks.training.history import MetricHistory
from evalcallbacks.training.schedule import EvaluationSchedule
from evalcallbacks.training.session import EvaluationSession
from evalcallbacks.training.writer import ResultWriter
from evalcallbacks.utils.console import print_message
from evalcallbacks.utils.io import compute_digest


class CheckpointSource(Protocol):
    """A series of checkpoints that are loaded into one model in turn."""

    steps: list[int]

    def load_weights(self, step: int) -> tuple[int | None, float | None]:
        """Load the weights of `step`. Return the token count and the learning rate, where they are known."""


def evaluate_checkpoints(source: CheckpointSource, evaluator: Evaluator, store: RunStore) -> None:
    """Evaluate every step of `source`, whose model `evaluator` holds. A stored score is never replaced."""
    session = EvaluationSession(evaluator.tasks, EvaluationSchedule(), create_writer=partial(_AppendOnlyWriter, store))
    session.start(evaluator, source.steps[0], planned_count=len(source.steps), background=False)
    for step in source.steps:
        session.evaluate(step, *source.load_weights(step))
    session.close()


class _AppendOnlyWriter(ResultWriter):
    """Leaves `run.json` to the training run. It writes synchronously and raises, as there is no training to protect."""

    store: RunStore

    def __init__(self, store: RunStore, history: MetricHistory) -> None:
        super().__init__(history)
        self.store = store

    def report_backend(self, lm: LanguageModel) -> None:
        pass

    def write(self, step: int, records: Sequence[Record], extra_scalars: Mapping[str, float]) -> None:
        print_message(format_evaluation(step, {record.result.task: record.result for record in records}))
        stored = {(series.task, compute_digest(series.fingerprint)): series for series in self.store.list_series()}
        for record in records:
            result = record.result
            series = stored.get((result.task, compute_digest(result.fingerprint)))
            if series and (mismatch := describe_length_mismatch(result, series.get_latest_result())):
                print_message(f"    {result.task} is stored as a separate curve: {mismatch} in the stored results.")
                result = replace(result, fingerprint=result.fingerprint | {"max_length": result.max_length})
                series = stored.get((result.task, compute_digest(result.fingerprint)))
            stored_value = math.nan
            if series and step in series.steps:
                stored_value = series.read_record(step).result.metrics[result.main.name].value
            if math.isnan(stored_value):
                self.store.write(replace(record, result=result))
            elif stored_value != result.metrics[result.main.name].value:
                print_message(
                    f"    {result.task}: the stored result, {stored_value:.6g}, is kept. "
                    "To store the new one, set another --out."
                )
