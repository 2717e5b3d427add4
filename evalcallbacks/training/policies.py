"""Early-stopping and best-checkpoint policies. They read curves and return decisions, and need no trainer."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalcallbacks.errors import SetupError
from evalcallbacks.reports.terminal import format_estimate
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN
from evalcallbacks.tasks.base import Task
from evalcallbacks.training.history import get_main_tag, get_task_tags

#: A smooth metric that shows progress while a task's main metric is still flat.
PROXY_METRIC = "bits_per_byte"
#: A plateau stop must save this fraction of the run, after its cooldown.
MIN_SAVED_FRACTION = 0.1


class Decision(NamedTuple):
    """Whether to stop, and the reason as a clause with no final period."""

    stop: bool
    reason: str


class PendingStop(NamedTuple):
    """A plateau stop whose cooldown ends at `end_step`."""

    reason: str
    end_step: int


@dataclass
class PlateauPolicy:
    """Stops a run after a cooldown, once no monitored metric has `min_gain` left. See `PlateauStopping`."""

    monitor: Sequence[str] | None = None
    min_gain: float = DEFAULT_MIN_GAIN
    cooldown: float = 0.1
    plateau_step: int | None = None
    pending_stop: PendingStop | None = None

    def __post_init__(self) -> None:
        validate_min_gain(self.min_gain)
        if not 0 <= self.cooldown <= 1:
            raise SetupError(f"cooldown must be a fraction of the completed steps in [0, 1], got {self.cooldown}.")

    def get_end_step(self, step: int) -> int:
        """Return the last step of a cooldown that starts at `step`.

        >>> [PlateauPolicy(cooldown=0.1).get_end_step(step) for step in (30, 31)]
        [33, 35]
        """
        return step + math.ceil(round(self.cooldown * step, 6))

    def can_stop(self, step: int, last_step: int | None) -> bool:
        """Return whether a stop may start at `step`, regardless of the curves."""
        # A run that continues past a plateau does so on purpose, so it is checked again only after twice the steps.
        if self.pending_stop or step < 2 * (self.plateau_step or 0):
            return False
        return last_step is None or last_step - self.get_end_step(step) >= MIN_SAVED_FRACTION * last_step - 1e-9

    def find_stop_reason(self, tasks: Sequence[Task], curves: Mapping[str, Curve], last_step: int | None) -> str | None:
        """Return why the curves call for a stop, or None if they do not."""
        held_out_tag = next((get_main_tag(task) for task in tasks if task.metrics[0].name == PROXY_METRIC), None)
        tags = get_monitored_tags(tasks, self.monitor)
        decision = decide_plateau_stop(
            curves,
            tags,
            explicit=bool(self.monitor),
            held_out=held_out_tag,
            last_step=last_step,
            min_gain=self.min_gain,
        )
        return decision.reason if decision.stop else None

    def start_cooldown(self, step: int, reason: str) -> None:
        """Record a plateau at `step`, and schedule the stop."""
        self.plateau_step = step
        self.pending_stop = PendingStop(reason, self.get_end_step(step))

    def is_stop_due(self, step: int) -> bool:
        """Return whether a cooldown has ended by `step`."""
        return self.pending_stop is not None and step >= self.pending_stop.end_step


@dataclass(frozen=True)
class ForgettingPolicy:
    """Stops a run once a monitored metric is significantly worse than at the start. See `ForgettingStopping`."""

    monitor: Sequence[str] | None = None
    tolerance: float = 0.02

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < 1:
            raise SetupError(f"tolerance must be in [0, 1), such as 0.02 for two points, got {self.tolerance}.")

    def find_stop_reason(self, tasks: Sequence[Task], curves: Mapping[str, Curve]) -> str | None:
        """Return which metrics have regressed, or None if none has."""
        regressions = []
        for tag in get_monitored_tags(tasks, self.monitor):
            if curves[tag].has_fallen(self.tolerance):
                first, latest = (format_estimate(curves[tag].estimates[index]) for index in (0, -1))
                regressions.append(f"{tag} has worsened from {first} to {latest}")
        return "; ".join(regressions) or None


class BestScore(NamedTuple):
    """The best-checkpoint policy's state: the best score so far, its step and its checkpoint."""

    path: str = ""
    score: float | None = None
    step: int | None = None

    def compare(self, curve: Curve, step: int) -> tuple[BestScore, float | None]:
        """Return the best score that still applies, and the score at `step` if it is better.

        A curve that starts at `step` belongs to a changed task, so the earlier best is not comparable.
        """
        best = BestScore() if curve.steps == [step] else self
        score = curve.estimates[-1].value if curve.steps[-1:] == [step] else math.nan
        sign = 1 if curve.metric.higher_is_better else -1
        is_better = math.isfinite(score) and (best.score is None or sign * score > sign * best.score)
        return best, score if is_better else None


def decide_plateau_stop(
    curves: Mapping[str, Curve],
    tags: Sequence[str],
    *,
    explicit: bool = False,
    held_out: str | None = None,
    last_step: float | None = None,
    min_gain: float = DEFAULT_MIN_GAIN,
) -> Decision:
    """Stop if some metric has improved, each that has is within `min_gain` of its limit, and no proxy metric blocks.

    Args:
        curves: Every curve by tag, including each task's proxy metric.
        tags: The monitored tags.
        explicit: The user named `tags`, so each counts whether or not it has improved.
        held_out: The tag of a held-out loss: the proxy metric of a task that has none of its own.
        last_step: The run's last step. Without it, the gain from doubling the steps is estimated.
    """
    for tag in tags:
        if tag not in curves or not curves[tag].is_measured:
            return Decision(False, f"{tag} has no result at its latest evaluation")
    deciding_tags = [tag for tag in tags if explicit or _has_improved(curves[tag], last_step, min_gain)]
    if not deciding_tags:
        return Decision(False, "no monitored metric has improved significantly")
    for tag in tags:
        if tag in deciding_tags and not curves[tag].get_verdict(last_step, min_gain).stop:
            return Decision(False, f"{tag} may have more to gain")
        proxy_tag = next(
            (name for name in (f"{tag.rpartition('/')[0]}/{PROXY_METRIC}", held_out) if name in curves), None
        )
        if proxy_tag is None or curves[proxy_tag].get_verdict(last_step, min_gain).stop:
            continue
        if tag not in deciding_tags:
            return Decision(False, f"{tag} has not improved yet, and {proxy_tag} is still improving")
        if _does_proxy_predict_gain(curves[tag], curves[proxy_tag], last_step, min_gain):
            return Decision(False, f"{tag} is flat, but it correlates with {proxy_tag}, which is still improving")
    return Decision(True, f"{', '.join(deciding_tags)}: less than {min_gain:g} left to gain")


def validate_min_gain(min_gain: float) -> None:
    """Raise `SetupError` unless `min_gain` is in (0, 1)."""
    if not 0 < min_gain < 1:
        raise SetupError(f"min_gain is {min_gain}, but must be in (0, 1), such as 0.02 for two points.")


def parse_monitor(monitor: str | Sequence[str] | None) -> list[str] | None:
    """Validate a `monitor` argument and convert it to a list."""
    if not isinstance(monitor, Iterable | None):
        raise SetupError(f'monitor must be a tag such as "probes/pass_rate" or a list of tags, got {monitor!r}.')
    if monitor is not None and not monitor:
        raise SetupError("monitor is empty. Pass a tag, or None for the default.")
    return None if monitor is None else [monitor] if isinstance(monitor, str) else list(monitor)


def get_monitored_tags(tasks: Sequence[Task], monitor: Sequence[str] | None) -> list[str]:
    """Return `monitor`, or by default the main tag of each task with `votes=True`."""
    return [get_main_tag(task) for task in tasks if task.votes] if monitor is None else list(monitor)


def validate_tags(caller: str, tags: Sequence[str], tasks: Sequence[Task], hint: str = "") -> None:
    """Raise `SetupError`, ending with `hint`, unless there are `tags` and `tasks` produce all of them."""
    if not tags:
        raise SetupError(f"{caller} has no metric to monitor. Add a BenchmarkCallback, or set monitor.")
    known_tags = get_task_tags(*tasks)
    for tag in tags:
        if tag not in known_tags:
            listing = ", ".join(known_tags) or "none: there is no BenchmarkCallback"
            raise SetupError(f"{caller}: no task produces {tag!r}. The tags are {listing}. {hint}".rstrip())


def _has_improved(curve: Curve, last_step: float | None, min_gain: float) -> bool:
    return curve.has_risen and curve.get_verdict(last_step, min_gain).state != "at_chance"


def _does_proxy_predict_gain(curve: Curve, proxy: Curve, last_step: float | None, min_gain: float) -> bool:
    """Return whether the proxy's remaining gain may still improve `curve` by `min_gain`.

    The gain is converted at the ratio of the two curves' gains over the last two doublings of the steps. A score at
    its ceiling has a ratio of 0, so a loss that keeps falling does not block the stop.
    """
    proxy_verdict = proxy.get_verdict(last_step, min_gain)
    if not proxy_verdict.fitted:
        return False
    gain = _compute_recent_gain(curve, last_step, min_gain)
    proxy_gain = _compute_recent_gain(proxy, last_step, min_gain)
    return proxy_gain > min_gain and gain / proxy_gain * proxy_verdict.gain_left.high >= min_gain


def _compute_recent_gain(curve: Curve, last_step: float | None, min_gain: float) -> float:
    steps, scores = np.array(curve.get_verdict(last_step, min_gain).fitted).T
    scale = curve.get_series().scale
    normalized_scores = scale.normalize(scores)
    return scale.denormalize_gain(normalized_scores[-1] - np.interp(steps[-1] / 4, steps, normalized_scores))
