"""The data model of a report: a run's curves and their verdicts."""

import math
from dataclasses import dataclass, field

from evalcallbacks.reports.item_pack import ItemPack
from evalcallbacks.reports.terminal import get_result_notes
from evalcallbacks.schema import UNMEASURED, Estimate, Result, Row
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN, Verdict
from evalcallbacks.store.hyperparameters import filter_hyperparameters
from evalcallbacks.store.run_store import RunStore, StoredSeries
from evalcallbacks.utils.io import suspend_garbage_collection

#: The `--json` keys of a verdict that hold the `Verdict` field of the same name, in output order.
_VERDICT_KEYS = (
    *("state", "since", "gain_per_doubling", "stop", "gain_left", "items_needed"),
    *("min_gain", "relative", "higher_is_better", "fitted"),
)


@dataclass
class TaskHistory:
    """The results of one task with one fingerprint, or one curve from an external log.

    Args:
        name: The name of the task or curve.
        curves: The curves by tag; the first is the main metric.
        notes: Warnings to display with the scores.
        types: The main metric of each type, by step.
        latest: The latest successful result.
        items: The compressed item data for the HTML page.
        superseded: Whether the task's fingerprint changed later in the run.
    """

    name: str
    curves: dict[str, Curve]
    notes: list[str] = field(default_factory=list)
    types: dict[str, dict[int, Estimate]] = field(default_factory=dict)
    latest: Result | None = None
    items: ItemPack | None = None
    superseded: bool = False

    @property
    def tag(self) -> str:
        return next(iter(self.curves))

    @property
    def curve(self) -> Curve:
        return self.curves[self.tag]


@dataclass
class Report:
    """The task histories of a run, the parameters of their verdicts, and the run metadata (`facts`)."""

    title: str
    histories: list[TaskHistory]
    last_step: int | None = None
    min_gain: float = DEFAULT_MIN_GAIN
    facts: Row = field(default_factory=dict)
    store: RunStore | None = None

    @property
    def current(self) -> list[TaskHistory]:
        return [history for history in self.histories if not history.superseded]

    def get_verdict(self, curve: Curve) -> Verdict:
        """Return the curve's verdict under this report's `last_step` and `min_gain`."""
        return curve.get_verdict(self.last_step, self.min_gain)

    def format_forecast(self, curve: Curve) -> str | None:
        """Describe the forecast gain from the remaining steps, or return None if there is no such forecast."""
        verdict = self.get_verdict(curve)
        if self.last_step is None or curve.steps[-1] >= self.last_step or math.isnan(verdict.gain_left.value):
            return None
        gain, low, high = map(verdict.format_gain, verdict.gain_left)
        advice = "stopping is recommended" if verdict.stop else "the stopping criterion is not met"
        return f"training until step {self.last_step:,} has an estimated gain of {gain} ({low} to {high}): {advice}"

    def to_dict(self) -> Row:
        """Return the `--json` output, which includes everything except the items."""
        curves = [self._serialize_curve(history, tag) for history in self.histories for tag in history.curves]
        return {
            "run": self.title,
            "last_step": self.last_step,
            "min_gain": self.min_gain,
            "facts": self.facts,
            "curves": curves,
        }

    def _serialize_curve(self, history: TaskHistory, tag: str) -> Row:
        curve = history.curves[tag]
        is_main = tag == history.tag
        verdict = self.get_verdict(curve)
        gains = {key: _serialize_estimate(getattr(verdict, key)) for key in ("gain_per_doubling", "gain_left")}
        name = curve.metric.name
        points = zip(curve.steps, curve.estimates, strict=True)
        by_type = history.latest.by_type if history.latest else {}
        return {
            "tag": tag,
            "main": is_main,
            "superseded": history.superseded,
            "higher_is_better": curve.metric.higher_is_better,
            "chance": curve.metric.chance,
            "verdict": {key: getattr(verdict, key) for key in _VERDICT_KEYS} | gains | {"sentence": verdict.sentence()},
            "points": [{"step": step, **_serialize_estimate(estimate)} for step, estimate in points],
            "by_type": {key: _serialize_estimate(metrics[name]) for key, metrics in by_type.items() if name in metrics},
            "notes": history.notes if is_main else [],
        }


@suspend_garbage_collection()
def build_report(store: RunStore, title: str, *, items: bool = True) -> Report:
    """Rebuild the curves from the stored results. `items` includes the item data, which only the HTML page needs."""
    all_series = store.list_series()
    latest = {series.task: series for series in all_series}
    histories = [_build_history(series, latest[series.task], items) for series in all_series]
    metadata = store.read_run_metadata()
    if "hyperparameters" in metadata:  # A run.json written by version 0.1 may contain credentials.
        metadata["hyperparameters"] = filter_hyperparameters(metadata["hyperparameters"])
    histories.sort(key=lambda history: history.superseded)
    return Report(
        title, histories, metadata.get("last_step"), metadata.get("min_gain", DEFAULT_MIN_GAIN), metadata, store
    )


def _serialize_estimate(estimate: Estimate) -> Row:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high}


def _build_history(series: StoredSeries, latest: StoredSeries, items: bool) -> TaskHistory:
    history = TaskHistory(
        series.task, {}, items=ItemPack(len(series.steps)) if items else None, superseded=series is not latest
    )
    failures = {}
    for record in series:
        step = record.step
        result = record.result
        for metric in result.definitions:
            curve = history.curves.setdefault(result.tag(metric.name), Curve(metric))
            curve.add(step, result.metrics.get(metric.name, UNMEASURED), result.items, record.learning_rate)
        for item_type, metrics in result.by_type.items():
            history.types.setdefault(str(item_type), {})[step] = metrics.get(result.main.name, UNMEASURED)
        if result.error is not None:
            failures[step] = result.error
            continue
        history.latest = result
        if history.items is not None:
            history.items.add(step, result)
    history.notes = get_result_notes(history.latest) if history.latest else []
    if failures:
        step = max(failures)
        history.notes.append(
            f"failed in {len(failures)} of {len(series.steps)} evaluations, last at step {step:,}: {failures[step]}"
        )
    if history.superseded:
        history.notes.append(
            f"the task changed later, which started a new curve: {series.describe_differences(latest)}"
        )
    return history
