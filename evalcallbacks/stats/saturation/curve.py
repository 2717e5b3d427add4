"""One metric's history over a run. Training and reports both compute verdicts from it, so they agree."""

import base64
import bisect
import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evalcallbacks.schema import Estimate, Metric
from evalcallbacks.stats.columns import Floats, extract_column
from evalcallbacks.stats.intervals import compute_group_residuals, get_score_range
from evalcallbacks.stats.saturation.change import has_changed_from_baseline
from evalcallbacks.stats.saturation.classification import classify_series
from evalcallbacks.stats.saturation.series import NormalizedSeries, Scale, normalize_series, sketch_residuals
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN, Verdict

#: Verdicts and checkpoints use at most this many evaluations, always including the first and the most recent ones.
MAX_RETAINED_POINTS = 64
RECENT_POINT_COUNT = 4
#: The logging thread and a stopping callback request the same verdict concurrently; the lock avoids computing it twice.
_VERDICT_LOCK = threading.Lock()
#: Checkpoint keys, each of which holds the `Metric` field of the same name.
_METRIC_KEYS = ("name", "higher_is_better", "chance", "bounds", "weight", "geometric", "max_missing")


class Point(NamedTuple):
    """One evaluation. The per-group residuals are sufficient for a paired comparison, so item scores are not kept."""

    step: int
    estimate: Estimate
    learning_rate: float
    item_count: int
    residuals: NDArray[np.float32]


class Curve:
    """The evaluations of one metric, sorted by step.

    `steps` and `estimates` hold every evaluation, for plots. `from_state_dict` restores only the retained ones.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.steps: list[int] = []
        self.estimates: list[Estimate] = []
        self._points: list[Point] = []
        self._dropped_point_count = 0
        self._verdict_cache: dict[tuple[float | None, float], Verdict] = {}

    def add(
        self,
        step: int,
        estimate: Estimate,
        rows: Sequence[Mapping[str, Any]] | None = None,
        learning_rate: float | None = None,
    ) -> None:
        """Add an evaluation, replacing any at the same step. `rows` are its graded items, if available."""
        step = int(step)
        estimate = Estimate(*map(float, estimate))
        position = slice(bisect.bisect_left(self.steps, step), bisect.bisect_right(self.steps, step))
        self.steps[position] = [step]
        self.estimates[position] = [estimate]
        item_count = 0
        residuals = np.zeros(0, dtype=np.float32)
        if rows and math.isfinite(estimate.value) and (column := extract_column(self.metric, rows)).scores.size > 1:
            item_count = column.scores.size
            residuals = sketch_residuals(compute_group_residuals(self.metric, column)).astype(np.float32)
        rate = math.nan if learning_rate is None else float(learning_rate)
        point = Point(step, estimate, rate, item_count, residuals)
        self._points = [existing for existing in self._points if existing.step != step]
        bisect.insort(self._points, point, key=lambda existing: existing.step)
        if len(self._points) > MAX_RETAINED_POINTS:
            self._downsample()
        self._verdict_cache.clear()

    def get_verdict(self, last_step: float | None = None, min_gain: float = DEFAULT_MIN_GAIN) -> Verdict:
        """Return the current verdict. `stop` is False while the latest evaluation is NaN.

        `min_gain` is a fraction of the range for a bounded metric, and a fraction of the value otherwise.
        """
        with _VERDICT_LOCK:
            if (last_step, min_gain) not in self._verdict_cache:
                verdict = classify_series(
                    self.get_series(), last_step=last_step, chance=self.metric.chance, min_gain=min_gain
                )
                self._verdict_cache[last_step, min_gain] = verdict
        return self._verdict_cache[last_step, min_gain]

    @property
    def is_measured(self) -> bool:
        """Whether the latest evaluation has a finite value."""
        return bool(self.estimates) and math.isfinite(self.estimates[-1].value)

    @property
    def has_risen(self) -> bool:
        """Whether the metric is significantly better than at the first evaluation."""
        return has_changed_from_baseline(self.get_series(), self._evaluation_count, direction=1)

    def has_fallen(self, margin: float = 0.0) -> bool:
        """Test whether the metric is worse than at the first evaluation by more than `margin` (units of `min_gain`).

        The false positive rate is below 5% per run, regardless of the number of calls.
        """
        return self.is_measured and has_changed_from_baseline(
            self.get_series(), self._evaluation_count, direction=-1, margin=margin
        )

    def get_series(self) -> NormalizedSeries:
        """Return the retained evaluations with finite values as a normalized series."""
        points = [point for point in self._points if math.isfinite(point.estimate.value)]
        scores = np.array([point.estimate.value for point in points])
        is_paired = len({point.residuals.size for point in points}) == 1 and points[0].residuals.size > 1
        series = normalize_series(
            np.array([point.step for point in points], dtype=float),
            scores,
            self._infer_scale(scores),
            np.array([point.residuals for point in points], dtype=float) if is_paired else None,
            points[-1].item_count if is_paired else None,
            np.array([point.learning_rate for point in points]),
        )
        return dataclasses.replace(series, is_current=self.is_measured)

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint state, from which `from_state_dict` restores a curve with identical verdicts."""
        bounds = self.metric.bounds and [float(bound) for bound in self.metric.bounds]
        chance = None if self.metric.chance is None else float(self.metric.chance)
        return {
            "metric": {key: getattr(self.metric, key) for key in _METRIC_KEYS} | {"bounds": bounds, "chance": chance},
            "thinned_out": self._dropped_point_count,
            "points": [
                [step, list(estimate), rate, item_count, base64.b64encode(residuals.astype("<f4").tobytes()).decode()]
                for step, estimate, rate, item_count, residuals in self._points
            ],
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Restore a curve from its checkpoint state, ignoring unknown keys."""
        fields = {key: value for key, value in state["metric"].items() if key in _METRIC_KEYS}
        fields["bounds"] = fields["bounds"] and tuple(fields["bounds"])
        curve = cls(Metric(**fields))
        curve._dropped_point_count = state["thinned_out"]
        curve._points = [
            Point(step, Estimate(*estimate), rate, item_count, np.frombuffer(base64.b64decode(residuals), dtype="<f4"))
            for step, estimate, rate, item_count, residuals in state["points"]
        ]
        curve.steps = [point.step for point in curve._points]
        curve.estimates = [point.estimate for point in curve._points]
        return curve

    @property
    def _evaluation_count(self) -> int:
        return len(self._points) + self._dropped_point_count

    def _downsample(self) -> None:
        """Drop a NaN evaluation if any, else the one with the closest neighbors. Early steps stay slightly denser."""
        positions = [point.step**0.75 for point in self._points]

        def get_removal_cost(index: int) -> tuple[bool, float]:
            return math.isfinite(self._points[index].estimate.value), positions[index + 1] - positions[index - 1]

        del self._points[min(range(1, len(positions) - RECENT_POINT_COUNT), key=get_removal_cost)]
        self._dropped_point_count += 1

    def _infer_scale(self, scores: Floats) -> Scale:
        if bounds := get_score_range(self.metric, scores):
            return Scale(self.metric.higher_is_better, offset=bounds[0], span=bounds[1] - bounds[0])
        return Scale(self.metric.higher_is_better, relative=bool((scores >= 0).all()))
