"""Paired comparison of runs or steps. The first one is the baseline."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from evalcallbacks.errors import SetupError
from evalcallbacks.reports.items import Changes, find_changed_items, get_item_scores
from evalcallbacks.reports.store import open_run, validate_step
from evalcallbacks.schema import UNMEASURED, Estimate, Metric, Record, Result, Row
from evalcallbacks.stats.columns import extract_column
from evalcallbacks.stats.intervals import estimate_paired_difference
from evalcallbacks.store.comparability import describe_differences, get_differing_keys
from evalcallbacks.store.run_store import StoredSeries

Axis = Literal["step", "tokens"]
#: With `by="tokens"`, evaluations match if their token counts differ by at most this fraction.
TOKEN_TOLERANCE = 0.05


class RunSelection(NamedTuple):
    """A run and an optional step, parsed from RUN, RUN@STEP or RUN@last."""

    name: str
    series: dict[str, StoredSeries]
    step: int | Literal["last"] | None


@dataclass(frozen=True)
class Difference:
    """Candidate minus baseline: for each metric, for the main metric of each type, and the changed items."""

    metrics: dict[str, Estimate]
    by_type: dict[str, Estimate]
    changes: Changes


@dataclass
class Comparison:
    """Per task, one record for each of `sides` and one difference for each side after the baseline."""

    sides: list[str]
    records: dict[str, list[Record]] = field(default_factory=dict)
    differences: dict[str, list[Difference]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def build_comparison(names: Sequence[str], by: Axis = "step", tasks: Sequence[str] = ()) -> Comparison:
    """Compare runs with the first. Runs without an explicit step use their latest common step or token count."""
    if len(names) < 2:
        raise SetupError("compare requires two or more runs, or steps of one run such as RUN@4000 RUN@8000.")
    runs = [_parse_selection(name) for name in names]
    comparison = Comparison(list(names))
    for task in tasks or dict.fromkeys(task for run in runs for task in run.series):
        if missing := next((run for run in runs if _find_record(run, task) is None), None):
            comparison.notes.append(f"{task} is skipped: {missing.name} has no result for it.")
            continue
        for run in runs[1:]:
            _require_same_task(task, runs[0], run, runs[0].series[task].describe_differences(run.series[task]))
        records = comparison.records[task] = _select_records(task, runs, by)
        for run, record in zip(runs[1:], records[1:], strict=True):
            _require_same_task(task, runs[0], run, describe_differences(records[0].result, record.result))
        comparison.differences[task] = [compute_difference(records[0].result, record.result) for record in records[1:]]
        for run, record in zip(runs, records, strict=True):
            if run.step is None and (last_step := run.series[task].steps[-1]) > record.step:
                comparison.notes.append(f"{run.name} continues to step {last_step:,}; use {run.name}@last for it.")
    if not comparison.records:
        raise SetupError("\n".join(["No task has results in every run.", *comparison.notes]))
    comparison.notes = list(dict.fromkeys(comparison.notes))
    return comparison


def compute_difference(before: Result, after: Result) -> Difference:
    """Compute the paired differences `after - before`. A metric whose own fingerprint differs is NaN."""
    if len(before.items) != len(after.items):
        raise SetupError(f"{before.task}: {len(before.items):,} items cannot be paired with {len(after.items):,}.")
    pairs = list(zip(before.items, after.items, strict=True))
    pairs_by_type: dict[str, list[tuple[Row, Row]]] = {}
    for pair in pairs:
        if pair[0].get("type") is not None:
            pairs_by_type.setdefault(str(pair[0]["type"]), []).append(pair)
    incomparable = {
        metric.name
        for metric in before.definitions
        if get_differing_keys(before.fingerprint, after.fingerprint, metric.name)
        != get_differing_keys(before.fingerprint, after.fingerprint)
    }
    metrics = {
        metric.name: UNMEASURED if metric.name in incomparable else _estimate_difference(metric, pairs)
        for metric in before.definitions
    }
    return Difference(
        metrics,
        {item_type: _estimate_difference(before.main, members) for item_type, members in pairs_by_type.items()},
        find_changed_items(get_item_scores(before), get_item_scores(after), before.main.higher_is_better),
    )


def _estimate_difference(metric: Metric, pairs: list[tuple[Row, Row]]) -> Estimate:
    complete_pairs = [pair for pair in pairs if metric.name in pair[0] and metric.name in pair[1]]
    if not complete_pairs:
        return UNMEASURED
    before, after = (extract_column(metric, rows) for rows in zip(*complete_pairs, strict=True))
    return estimate_paired_difference(metric, before.scores, after.scores, weights=before.weights, groups=before.groups)


def _parse_selection(name: str) -> RunSelection:
    match = None if Path(name).exists() else re.fullmatch(r"(.+)@(last|\d[\d_,]*)", name)
    store = open_run(match[1] if match else name)
    if match is None or match[2] == "last":
        return RunSelection(name, store.series(), "last" if match else None)
    step = int(re.sub("[_,]", "", match[2]))
    all_series = store.list_series()
    validate_step(name, step, all_series)
    return RunSelection(name, {series.task: series for series in all_series if step in series.files}, step)


def _find_record(run: RunSelection, task: str) -> Record | None:
    """Return the record at the selected step, or the latest if there is none. Failed evaluations are skipped."""
    if task not in run.series:
        return None
    steps = [run.step] if isinstance(run.step, int) else reversed(run.series[task].steps)
    return next((record for record in map(run.series[task].read_record, steps) if record.result.error is None), None)


def _require_same_task(task: str, first: RunSelection, second: RunSelection, differences: str) -> None:
    if differences:
        raise SetupError(
            f"{task} is not the same task in {first.name} and {second.name}: {differences}. "
            "Evaluate both with the same task and max_length, or select the other tasks with --tasks."
        )


def _select_records(task: str, runs: Sequence[RunSelection], by: Axis) -> list[Record]:
    unpinned = [run for run in runs if run.step is None]
    common_records = iter(_find_common_records(task, unpinned, by) if unpinned else [])
    records = [next(common_records) if run.step is None else _find_record(run, task) for run in runs]
    return [record for record in records if record is not None]


def _find_common_records(task: str, runs: Sequence[RunSelection], by: Axis) -> list[Record]:
    step_maps = [_map_positions_to_steps(run, task, by) for run in runs]
    tolerance = TOKEN_TOLERANCE if by == "tokens" else 0
    for target in sorted(min(step_maps, key=max), reverse=True):
        nearest = [min(step_map, key=lambda position: abs(position - target)) for step_map in step_maps]
        # Every run has step 0, but a match there compares untrained models.
        if np.ptp(nearest) <= tolerance * target and (target > 0 or max(map(max, step_maps)) == 0):
            steps = [step_map[position] for step_map, position in zip(step_maps, nearest, strict=True)]
            records = [run.series[task].read_record(step) for run, step in zip(runs, steps, strict=True)]
            if all(record.result.error is None for record in records):
                return records
    raise SetupError(
        f"{task}: the runs were never evaluated at the same {'step' if by == 'step' else 'number of tokens'}. "
        f"Specify the steps as RUN@4000 or RUN@last{', or use --by tokens' if by == 'step' else ''}."
    )


def _map_positions_to_steps(run: RunSelection, task: str, by: Axis) -> dict[int, int]:
    """Map each evaluation's position on the axis `by` to its step."""
    if by == "step":
        return {step: step for step in run.series[task].steps}
    steps = {record.tokens: record.step for record in run.series[task] if record.tokens is not None}
    if not steps:
        raise SetupError(f"{run.name} has no recorded token counts. Use --by step.")
    return steps
