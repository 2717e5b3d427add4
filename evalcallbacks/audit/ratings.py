"""Human ratings of completions: sampling, storage, and agreement with the judge."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from evalcallbacks.audit.gate.thresholds import Status, compare_to_threshold
from evalcallbacks.errors import InvalidRowError, SetupError, format_value
from evalcallbacks.schema import Estimate, Metric, Result, Row
from evalcallbacks.stats.correlation import estimate_pearson, estimate_spearman, select_complete_pairs
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.store.jsonl_log import JsonlLog
from evalcallbacks.store.run_store import RunStore, StoredSeries
from evalcallbacks.tasks.judge.prompt import MAX_GRADE, STORY_RUBRIC, Rubric
from evalcallbacks.utils.io import compute_digest

RATINGS_FILE = "ratings.jsonl"
DEFAULT_SAMPLE_COUNT = 50
DEFAULT_RATER = "default"
MIN_CORRELATION = 0.7
#: With fewer integer grades, the confidence intervals are unreliable.
MIN_RATED_SAMPLES = 20
RATING = Metric("rating", bounds=(0.0, MAX_GRADE), max_missing=1.0)

Grades = dict[str, float]


class Sample(NamedTuple):
    """A completion to rate. `id` is a content hash, so it reveals no step or grade and never refers to another text."""

    id: str
    prompt: str
    completion: str
    item: Row


class Agreement(NamedTuple):
    """Mean human and judge grades on one rubric axis, and their correlation, over the samples that have both."""

    pair_count: int
    human: Estimate
    judge: Estimate
    pearson: Estimate
    spearman: Estimate
    status: Status


def compute_agreement(human_grades: Sequence[float], judge_grades: Sequence[float]) -> Agreement:
    """Correlate paired grades. `status` compares Pearson's r with `MIN_CORRELATION`."""
    human, judge = select_complete_pairs(human_grades, judge_grades)
    pearson = estimate_pearson(human, judge)
    count = len(human)
    status = compare_to_threshold(pearson, at_least=MIN_CORRELATION) if count >= MIN_RATED_SAMPLES else "not measured"
    human_mean = estimate_metric(RATING, human if count else human_grades)
    judge_mean = estimate_metric(RATING, judge)
    return Agreement(count, human_mean, judge_mean, pearson, estimate_spearman(human, judge), status)


def parse_grade(text: str) -> float:
    """Parse a grade with a decimal point or a decimal comma.

    >>> parse_grade(" 3,5 ")
    3.5
    """
    try:
        grade = float(text.replace(",", "."))
    except ValueError:
        grade = math.nan
    if not 0 <= grade <= MAX_GRADE:
        raise InvalidRowError(f"{format_value(text)} is not a grade from 0 to {MAX_GRADE}.")
    return grade


class Ratings:
    """The human ratings of one task's completions, stored in the run directory."""

    def __init__(self, store: RunStore, series: StoredSeries) -> None:
        self.task = series.task
        self._results = {record.step: record.result for record in series if record.result.items}
        if not self._results or not all(map(_has_completions, self._results.values())):
            raise SetupError(f"{store.folder}: {self.task} has no completions to rate. Select another with --task.")
        self.rubric: Rubric = self._results[max(self._results)].details.get("rubric", STORY_RUBRIC)
        self._log = JsonlLog(store.folder / RATINGS_FILE)
        self._rows: dict[tuple[str, str], Row] = {}  # The latest row per (sample id, rater).
        self._load_new_rows()

    @cached_property
    def samples(self) -> dict[str, Sample]:
        """The samples of all steps, by id."""
        return {sample.id: sample for step in self._results for sample in self.get_samples(step)}

    def get_samples(self, step: int) -> list[Sample]:
        """Return the first completion of each item at `step`."""
        result = self._results.get(step)
        pairs = zip(result.questions, result.items, strict=True) if result else ()
        entries = [(str(question["prompt"]), item["completions"][0], item) for question, item in pairs]
        return [Sample("s" + compute_digest([self.rubric, *entry[:2]])[:10], *entry) for entry in entries]

    def select_samples(self, count: int, steps: Sequence[int] | None = None) -> list[Sample]:
        """Select `count` samples in hash order, which is random but repeatable, from `steps` or the latest steps."""
        if unknown := [step for step in steps or () if step not in self._results]:
            raise SetupError(f"{self.task} has no completions at step {unknown[0]}, only at {list(self._results)}.")
        # Step 0 is excluded by default: all graders agree on an untrained model, which inflates the correlation.
        latest_first = [[step] for step in reversed(self._results) if step > 0] or [[0]]
        selected: dict[str, Sample] = {}
        for step_group in [steps] if steps else latest_first:
            pool = {sample.id: sample for step in step_group for sample in self.get_samples(step)}
            selected |= {key: pool[key] for key in sorted(pool.keys() - selected.keys())[: count - len(selected)]}
        return [selected[key] for key in sorted(selected)]

    def get_grades(self, rater: str | None) -> dict[str, Grades]:
        """Return the grades of `rater` by sample id."""
        return {key: row["grades"] for (key, name), row in self._rows.items() if name == (rater or DEFAULT_RATER)}

    def save_grades(self, rater: str | None, grades: Mapping[str, Grades], source: str) -> None:
        """Store `grades` by sample id, replacing the rater's earlier ones (from `source` only, if `rater` is None)."""
        name = rater or DEFAULT_RATER
        previous = self.get_grades(rater)
        changed = [key for key in grades if previous.get(key) != grades[key]]
        other_sources = {self._rows[key, name]["source"] for key in changed if key in previous} - {source}
        if other_sources and rater is None:
            raise SetupError(
                f"{source} would overwrite grades from {' and '.join(sorted(other_sources))}. For a different rater, "
                f"add --rater NAME. To overwrite them, add --rater {DEFAULT_RATER}."
            )
        self._log.append(*({"sample": key, "rater": name, "source": source, "grades": grades[key]} for key in changed))
        self._load_new_rows()

    def compute_mean_grades(self, axis: str) -> dict[str, float]:
        """Return the mean grade over raters on `axis`, by sample id."""
        grades = defaultdict(list)
        for (sample_id, _), row in self._rows.items():
            if axis in row["grades"] and sample_id in self.samples:
                grades[sample_id].append(row["grades"][axis])
        return {sample_id: statistics.fmean(values) for sample_id, values in grades.items()}

    def compute_axis_agreement(self, axis: str) -> Agreement:
        """Compare the mean human grades on `axis` with the judge's grades."""
        means = self.compute_mean_grades(axis)
        return compute_agreement(list(means.values()), [self.samples[key].item.get(axis, math.nan) for key in means])

    def compute_length_correlations(self) -> tuple[Estimate, Estimate]:
        """Return the Spearman correlation of `score` with completion length, for the raters and for the judge."""
        means = self.compute_mean_grades("score")
        lengths = [len(self.samples[key].completion) for key in means]
        judge_grades = [self.samples[key].item.get("score", math.nan) for key in means]
        return estimate_spearman(list(means.values()), lengths), estimate_spearman(judge_grades, lengths)

    def _load_new_rows(self) -> None:
        self._rows |= {(row["sample"], row["rater"]): row for row in self._log.read_new()}


def is_judge(series: StoredSeries) -> bool:
    """Return whether `series` holds the results of a `Judge` task."""
    return "judge" in series.fingerprint


def open_ratings(store: RunStore, task: str | None = None) -> Ratings:
    """Open the ratings of `task`, which defaults to the only judge of the run."""
    series_by_task = store.series()
    names = [task] if task else [name for name, series in series_by_task.items() if is_judge(series)]
    if len(names) == 1 and names[0] in series_by_task:
        return Ratings(store, series_by_task[names[0]])
    problem = f"no task {task!r}" if task else "several judges" if names else "no judge"
    ratable = [name for name, series in series_by_task.items() if any(_has_completions(r.result) for r in series)]
    hint = f"Select a task with --task: {', '.join(ratable)}." if ratable else "No task has completions to rate."
    raise SetupError(f"{store.folder} has {problem}. {hint}")


def _has_completions(result: Result) -> bool:
    prompt_count = sum("prompt" in question for question in result.questions)
    return 0 < prompt_count == len(result.items) and all(item.get("completions") for item in result.items)
