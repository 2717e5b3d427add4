"""Builds curves from scalars that other programs logged, inferring each metric's direction from its name."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import numpy as np

from evalcallbacks.errors import SetupError
from evalcallbacks.reports.event_reader import EventLog, is_event_file
from evalcallbacks.reports.report import TaskHistory
from evalcallbacks.reports.scalars import AUXILIARY_PREFIXES, WORK_PREFIX
from evalcallbacks.schema import Estimate, Metric
from evalcallbacks.stats.intervals import Z_95
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.utils.text import normalize_column_name

_LOSS = re.compile(r"(?<!g)loss(?!less)|perplexity")
_OTHER_LOSSES = "ppl|bpb|bpc|bits|nll|ce|cross.?entropy|err|error|wer|cer|mse|rmse|mae"
_RATES = "acc|f1|em|exact|pass|precision|recall|auc|auroc"
_KEYWORD = re.compile(rf"accuracy|(?<![a-z])(?:(?P<loss>{_OTHER_LOSSES})|{_RATES})(?![a-z])")
#: A longer curve, such as a training loss, is subsampled to this many evenly spaced points, including the last.
MAX_POINTS = 500
_LEARNING_RATE = re.compile(r"(^|/)lr(?![a-z])|_lr$|learning_rate")
_OPTIMIZER = re.compile(r"momentum|weight_decay|grad.*norm|loss_scale")
_NON_METRIC = re.compile(
    r"(^|/)(epoch|hp_metric|chance|seconds|share_of_run|(global_)?steps?)$"
    r"|(^|/|_)(tokens|tokens_seen|time|runtime|timestamp|flos|flops|mfu)$|per_sec|throughput|stderr"
)
#: Generic column names, as in long format, where the label columns name the curve.
_GENERIC_NAMES = ("value", "score")
_UNKNOWN_DIRECTION_NOTE = "assuming that higher is better. If this is a loss, pass it to --lower_is_better."


@dataclass
class LoggedRun:
    """The scalars of one run, by tag and step. `name` is empty if the source contains a single run."""

    name: str
    scalars: dict[str, dict[int, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class ExternalLogOptions:
    """The user's options for external curves. Each sequence holds glob patterns such as `val/*`."""

    tags: Sequence[str] = ()
    lower_is_better: Sequence[str] = ()
    higher_is_better: Sequence[str] = ()
    chance: float | None = None


def infer_metric_kind(name: str) -> Literal["loss", "rate"] | None:
    """Infer the kind of a metric from the last component of `name` that contains a known keyword.

    >>> list(map(infer_metric_kind, ["val/ppl", "loss_f1", "losses/accuracy", "error_finding_acc", "glossary"]))
    ['loss', 'loss', 'rate', 'rate', None]
    """
    for part in reversed(name.casefold().split("/")):
        if _LOSS.search(part):
            return "loss"
        if words := list(_KEYWORD.finditer(part)):
            return "loss" if words[-1]["loss"] else "rate"
    return None


def is_loss(name: str) -> bool:
    """Return whether the metric's name indicates that lower is better."""
    return infer_metric_kind(name) == "loss"


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Return whether any glob pattern matches the full name or its trailing components.

    >>> [matches_any(name, ["val/*", "acc"]) for name in ("version_0/val/Loss", "test/acc", "test_acc")]
    [True, True, False]
    """
    name = normalize_column_name(name)
    globs = (prefix + normalize_column_name(pattern) for pattern in patterns for prefix in ("", "*/"))
    return any(fnmatchcase(name, glob) for glob in globs)


def read_event_runs(path: Path) -> list[LoggedRun]:
    """Read the TensorBoard runs at or below a directory, or the run in one event file."""
    logs: dict[Path, EventLog] = {}
    for file_path in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if is_event_file(file_path.name) and file_path.is_file():
            with file_path.open("rb") as file:
                logs.setdefault(file_path.parent, EventLog()).read(file)
    runs = []
    for directory, log in logs.items():
        scalars = {
            tag: {step: value for step, value in points if value is not None} for tag, points in log.points.items()
        }
        name = "/".join(directory.relative_to(path).parts) if len(logs) > 1 else ""
        runs.append(LoggedRun(name, {tag: values for tag, values in scalars.items() if values}))
    return runs


def build_histories(runs: Sequence[LoggedRun], options: ExternalLogOptions) -> list[TaskHistory]:
    """Build the curves that match `options.tags`, or all that appear to be scores if no tags are given."""
    histories = []
    for run in runs:
        is_evalcallbacks_run = any(tag.startswith(WORK_PREFIX) and tag.endswith("/seconds") for tag in run.scalars)
        for tag in run.scalars:
            name = run.name if run.name and tag in _GENERIC_NAMES else "/".join(filter(None, [run.name, tag]))
            metric_name = normalize_column_name(name.split("/")[-1] if tag in _GENERIC_NAMES else tag)
            is_score = _is_score(metric_name) and not (is_evalcallbacks_run and tag.startswith(AUXILIARY_PREFIXES))
            if matches_any(name, options.tags) if options.tags else is_score:
                curve = _build_curve(run, tag, _infer_metric(name, run, tag, options))
                kind = infer_metric_kind(_get_metric_name(run, tag))
                has_known_direction = kind is not None or matches_any(name, options.higher_is_better)
                may_be_loss = curve.metric.higher_is_better and not has_known_direction and curve.has_fallen()
                histories.append(TaskHistory(name, {name: curve}, [_UNKNOWN_DIRECTION_NOTE] if may_be_loss else []))
    return histories


def _get_metric_name(run: LoggedRun, tag: str) -> str:
    """Return the normalized metric name. The run name, such as `loss_ablation`, is used only for a generic tag."""
    return normalize_column_name(run.name if tag in _GENERIC_NAMES else tag)


def _is_score(name: str) -> bool:
    return not any(pattern.search(name) for pattern in (_LEARNING_RATE, _OPTIMIZER, _NON_METRIC))


def _infer_metric(name: str, run: LoggedRun, tag: str, options: ExternalLogOptions) -> Metric:
    kind = infer_metric_kind(_get_metric_name(run, tag))
    lower_is_better = matches_any(name, options.lower_is_better) or kind == "loss"
    if lower_is_better and not matches_any(name, options.higher_is_better):
        return Metric(name, higher_is_better=False)
    values = [value for value in run.scalars[tag].values() if math.isfinite(value)]
    is_percentage = kind == "rate" and values and min(values) >= 0 and 1 < max(values) <= 100
    chance = next(iter(run.scalars.get("chance", {}).values()), None) if options.chance is None else options.chance
    if chance is not None and chance > 1 >= max(values, default=2):
        raise SetupError(f"{name} has values in [0, 1], but chance is {chance:g}. Use {chance / 100:g} instead.")
    if is_percentage and chance is not None and 0 < chance < 1:
        chance *= 100  # Accept a fraction, such as 0.25 for four choices.
    return Metric(name, chance=chance, bounds=(0.0, 100.0) if is_percentage else None)


def _build_curve(run: LoggedRun, tag: str, metric: Metric) -> Curve:
    values = run.scalars[tag]
    steps = np.array(sorted(values))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), MAX_POINTS)).round().astype(int)]
    errors = run.scalars.get(f"{tag}_stderr") or (run.scalars.get("stderr", {}) if tag in _GENERIC_NAMES else {})
    curve = Curve(metric)
    for step, rate in zip(steps.tolist(), _interpolate_learning_rates(run, steps), strict=True):
        value = values[step]
        margin = Z_95 * errors.get(step, math.nan)
        curve.add(step, Estimate(value, value - margin, value + margin), learning_rate=rate)
    return curve


def _interpolate_learning_rates(run: LoggedRun, steps: np.ndarray) -> list[float | None]:
    for tag, rates in run.scalars.items():
        name = normalize_column_name(tag)
        if rates and _LEARNING_RATE.search(name) and not _OPTIMIZER.search(name):
            return list(np.interp(steps, *np.array(sorted(rates.items())).T))
    return [None] * len(steps)
