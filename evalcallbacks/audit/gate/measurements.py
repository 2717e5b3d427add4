"""Reads the values that the gate checks from the stored results of a run at one step."""

import math
import shlex
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from evalcallbacks.audit.gate.thresholds import divide_estimates
from evalcallbacks.audit.ratings import DEFAULT_SAMPLE_COUNT, MIN_RATED_SAMPLES, RATING, RATINGS_FILE, Ratings, is_judge
from evalcallbacks.reports.store import validate_step
from evalcallbacks.schema import UNMEASURED, Estimate, Metric, Result, Row
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.store.comparability import format_length_mismatch
from evalcallbacks.store.run_store import RunStore

CORRELATION = Metric("r", bounds=(-1.0, 1.0))
PERPLEXITY_GAP = Metric("gap", higher_is_better=False)
LEAKED_FRACTION = Metric("leaked", higher_is_better=False, bounds=(0.0, 1.0))


class Measurement(NamedTuple):
    """The input of one check."""

    estimate: Estimate = UNMEASURED
    metric: Metric | None = None
    results: tuple[Result, ...] = ()  #: The source results. A baseline's must have the same fingerprints.
    item_type: str | None = None
    note: str = ""  #: Warnings, or the reason why the value is missing.
    command: str = ""  #: The command that measures the value or narrows its interval.


class RunSnapshot:
    """The results of a run at `step`, by default its last. Other steps have other weights, so they are never used."""

    def __init__(self, store: RunStore, name: str, step: int | None = None) -> None:
        all_series = store.list_series()
        self.store = store
        self.quoted_name = shlex.quote(name)
        self.step = all_series[-1].steps[-1] if step is None else step
        validate_step(name, self.step, all_series)
        self.eval_command = f"evalcallbacks eval {self.quoted_name} --step {self.step}"
        # If a task has several series, one that contains the step takes precedence.
        self.series = {series.task: series for series in sorted(all_series, key=lambda entry: self.step in entry.files)}
        self.judge_tasks = [task for task, series in self.series.items() if is_judge(series)]
        self._results: dict[str, Result] = {}

    def get_result(self, task: str) -> Result | None:
        """Return the result of `task` at this step, if there is one."""
        if task not in self._results and task in self.series and self.step in self.series[task].files:
            self._results[task] = self.series[task].read_record(self.step).result
        return self._results.get(task)

    def measure_score(self, task: str, name: str, item_type: str | None = None) -> Measurement:
        """Return the metric `name` of `task`, or else the number of that name in the result's details."""
        if task not in self.series:
            return Measurement(note=f"no task {task!r}")
        if (result := self.get_result(task)) is None:
            return Measurement(note=f"{task} has no result at this step; last step: {self.series[task].steps[-1]:,}")
        metric = next((metric for metric in result.definitions if metric.name == name), None)
        note = f"failed: {result.error}" if result.error else " ".join(result.warnings if item_type is None else ())
        if metric is not None:
            estimates = result.metrics if item_type is None else result.by_type.get(item_type, {})
            estimate = estimates.get(name, UNMEASURED)
        elif item_type is None and isinstance(value := result.details.get(name), int | float):
            estimate = Estimate(value, *(result.details.get(f"{name}_{bound}", value) for bound in ("low", "high")))
        else:
            estimate = UNMEASURED
            note = note or f"{task} has no metric {name!r}, only {', '.join(result.metrics)}"
        return Measurement(estimate, metric, (result,), item_type, note)

    def measure_perplexity_gap(self, held_out: str, out_of_domain: str) -> Measurement:
        """Return the perplexity of the task `out_of_domain` divided by that of the task `held_out`."""
        numerator = self.measure_score(out_of_domain, "perplexity")
        denominator = self.measure_score(held_out, "perplexity")
        estimate = divide_estimates(numerator.estimate, denominator.estimate)
        note = "requires both perplexities" if math.isnan(estimate.value) else ""
        results = numerator.results + denominator.results
        lengths = [result.max_length for result in results if result.max_length is not None]
        longest_window = max((row.get("tokens", 0) for result in results for row in result.items), default=0)
        if len(set(lengths)) > 1 and longest_window > min(lengths):
            estimate = UNMEASURED
            note = f"{out_of_domain} and {held_out} have different windows: {format_length_mismatch(*lengths)}"
        command = f"{self.eval_command} --out_of_domain TEXT"
        return Measurement(estimate, PERPLEXITY_GAP, results, note=note, command=command)

    def measure_human_rating(self, task: str) -> Measurement:
        """Return the mean human `score` of the completions at this step."""
        grades = []
        if ratings := self._open_ratings(task):
            means = ratings.compute_mean_grades("score")
            grades = [means[key] for key in {sample.id for sample in ratings.get_samples(self.step)} & means.keys()]
        command = f"{self._format_rate_command(task, len(grades))} --steps {self.step}"
        note = f"{len(grades)} samples rated"
        if len(grades) < MIN_RATED_SAMPLES:
            return Measurement(metric=RATING, note=f"{note} at this step; needs {MIN_RATED_SAMPLES}", command=command)
        return Measurement(estimate_metric(RATING, sorted(grades)), RATING, note=note, command=command)

    def measure_judge_agreement(self, task: str) -> Measurement:
        """Return Pearson's r between judge and human grades, over the rated samples of all steps."""
        agreement = ratings.compute_axis_agreement("score") if (ratings := self._open_ratings(task)) else None
        pair_count = agreement.pair_count if agreement else 0
        command = self._format_rate_command(task, pair_count)
        if agreement is None or agreement.status == "not measured":
            note = f"{pair_count} pairs of grades; requires {MIN_RATED_SAMPLES} with nonzero variance"
            return Measurement(metric=CORRELATION, note=note, command=command)
        return Measurement(agreement.pearson, CORRELATION, note=f"{pair_count} pairs", command=command)

    def list_tasks_with_answers(self) -> list[str]:
        """Return the tasks whose answers could have leaked into the training text."""
        classes = {task: series.fingerprint.get("task") for task, series in self.series.items()}
        tasks = [task for task, class_name in classes.items() if class_name not in ("Judge", "Perplexity")]
        return [task for task in tasks if (result := self.get_result(task)) and result.questions]

    def measure_contamination(self, task: str) -> Measurement:
        """Return the fraction of items that `check` found in the training text. It is exact and has no interval."""
        command = f"evalcallbacks check {self.quoted_name} --train TEXT"
        entry = self._contamination.get(task)
        if not entry or ((result := self.get_result(task)) and entry["items"] != len(result.questions)):
            return Measurement(metric=LEAKED_FRACTION, note="the training text was not searched", command=command)
        fraction = len(entry["leaked"]) / entry["items"]
        note = f"{len(entry['leaked']):,} of {entry['items']:,} items ({fraction:.1%}) in {Path(entry['text']).name}"
        note += f"; {entry['short']:,} are too short to count" if entry["short"] else ""
        estimate = Estimate(fraction, fraction, fraction) if entry["short"] < entry["items"] else UNMEASURED
        return Measurement(estimate, LEAKED_FRACTION, note=note, command=command)

    @cached_property
    def _contamination(self) -> dict[str, Row]:
        return dict(self.store.read_run_metadata().get("contamination", {}))

    def _open_ratings(self, task: str) -> Ratings | None:
        has_ratings = task in self.series and (self.store.folder / RATINGS_FILE).exists()
        return Ratings(self.store, self.series[task]) if has_ratings else None

    def _format_rate_command(self, task: str, rated_count: int) -> str:
        option = f" --samples {2 * rated_count}" if 2 * rated_count > DEFAULT_SAMPLE_COUNT else ""
        return f"evalcallbacks rate {self.quoted_name} --task {shlex.quote(task)}{option}"
