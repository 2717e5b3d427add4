"""Stores the results of a run: one directory per curve, and one file per step."""

import re
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from evalcallbacks.schema import Estimate, Metric, Record, Result, Row
from evalcallbacks.store.comparability import describe_differences
from evalcallbacks.store.serialization import make_corrupt_file_error, read_document, write_document
from evalcallbacks.utils.io import compute_digest

ARCHIVE_DIRECTORY = "set-aside"
ATTEMPTS_FILE = "attempts.json"
#: Requiring the digest excludes the `results/` directories of other programs.
SERIES_GLOB = f"results/*-{'[0-9a-f]' * 16}/"

# Each table maps a Python field to its stored key. The stored keys must not change. Readers ignore unlisted keys.
_RECORD_KEYS = {"step": "step", "tokens": "tokens", "learning_rate": "learning_rate", "time": "time"}
_ESTIMATE_KEYS = {"value": "value", "low": "low", "high": "high"}
_RESULT_KEYS = {
    "task": "task",
    "fingerprint": "fingerprint",
    "truncated": "truncated",
    "cut_off": "cut_off",
    "seconds": "seconds",
    "details": "details",
    "warnings": "warnings",
    "error": "error",
    "max_length": "max_length",
}
_METRIC_KEYS = {
    "name": "name",
    "higher_is_better": "higher_is_better",
    "chance": "chance",
    "bounds": "bounds",
    "weight": "weight",
    "geometric": "geometric",
    "max_missing": "max_missing",
}


class StoredSeries:
    """The stored results of one task with one fingerprint, which form one curve."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.files = dict(sorted(find_step_files(directory)))

    @property
    def steps(self) -> list[int]:
        return list(self.files)

    @cached_property
    def _questions_document(self) -> Row:
        """The task's name, fingerprint and questions."""
        path = self.directory / "questions.json"
        if path.exists():
            return read_document(path)
        return read_document(self.files[self.steps[0]]) | {"data": []}  # Every evaluation of the task failed.

    @property
    def task(self) -> str:
        return str(self._questions_document["task"])

    @property
    def fingerprint(self) -> Row:
        return dict(self._questions_document["fingerprint"])

    def describe_differences(self, other: StoredSeries) -> str:
        """Describe how the two fingerprints differ. Return an empty string if they are equal."""
        if self.fingerprint == other.fingerprint:
            return ""
        return describe_differences(self.get_latest_result(), other.get_latest_result())

    def get_latest_result(self) -> Result:
        """Return the latest result that did not fail, or the last one if all failed."""
        results = (self.read_record(step).result for step in reversed(self.steps))
        return (
            next((result for result in results if result.error is None), None)
            or self.read_record(self.steps[-1]).result
        )

    def read_record(self, step: int) -> Record:
        """Read the record at `step`."""
        document = read_document(self.files[step])
        questions = self._questions_document["data"]
        if "max_length" not in document:
            document["max_length"] = self._run_max_length if document.get("truncated") else None
        try:
            return _parse_record(document, questions)
        except (LookupError, TypeError, AttributeError) as error:
            raise make_corrupt_file_error(self.files[step], error) from error

    @cached_property
    def _run_max_length(self) -> int | None:
        """Version 0.1 stores `max_length` only for the run as a whole."""
        return RunStore(self.directory.parents[1]).read_run_metadata().get("max_length")

    def __iter__(self) -> Iterator[Record]:
        """Read one file at a time, so that a long run need not fit in memory."""
        return map(self.read_record, self.files)


class RunStore:
    """Reads and writes the run directory `folder`, `evaluations/<run id>`. The first write creates it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._directories_with_questions: set[Path] = set()

    def write(self, record: Record) -> Path:
        """Store `record`, replacing any with the same task, fingerprint and step. Return the file's path."""
        result = record.result
        directory = self._get_series_directory(result.task, result.fingerprint)
        if directory not in self._directories_with_questions and result.error is None:
            header = {"task": result.task, "fingerprint": result.fingerprint}
            write_document(directory / "questions.json", header, result.questions)
            self._directories_with_questions.add(directory)
        path = directory / f"step-{record.step:08d}.json"
        write_document(path, _serialize_record(record), result.items, [metric.name for metric in result.definitions])
        return path

    def update_run_metadata(self, metadata: Row) -> None:
        """Merge `metadata` into `run.json`. Reports read `last_step`, `min_gain` and `stop_reason`."""
        write_document(self.folder / "run.json", {"run": self.read_run_metadata() | metadata})

    def read_run_metadata(self) -> Row:
        """Return the metadata in `run.json`, or an empty dict if there is no such file."""
        path = self.folder / "run.json"
        return dict(read_document(path)["run"]) if path.exists() else {}

    def get_successor(self) -> Path | None:
        """Return the directory to which a resume copied this run, if it still exists."""
        path = self.folder / ATTEMPTS_FILE
        relative_path = read_document(path).get("continued_in") if path.is_file() else None
        successor = (self.folder / relative_path).resolve() if relative_path else None
        return successor if successor and successor.is_dir() else None

    def get_result_files(self) -> list[tuple[Path, int]]:
        """Return the path and step of every result that is not archived."""
        return [(path, step) for series in self.folder.glob(SERIES_GLOB) for step, path in find_step_files(series)]

    def archive_results_after(self, step: int, archive_id: str | None = None) -> None:
        """Move the results after `step` to the archive, because a resume from `step` discards their weights."""
        later_paths = [path for path, result_step in self.get_result_files() if result_step > step]
        self._archive_files(later_paths, f"after-{step}-{archive_id or time.time_ns()}")

    def restore_archive(self, step: int, archive_id: str) -> None:
        """Undo `archive_results_after(step, archive_id)`."""
        for path in list((self.folder / ARCHIVE_DIRECTORY / f"after-{step}-{archive_id}").glob("*/step-*.json")):
            path.replace(self.folder / "results" / path.parent.name / path.name)

    def archive_curve(self, task: str, fingerprint: Row, reason: str) -> None:
        """Archive a task's results under `fingerprint`, so that its next result starts a new curve."""
        series = StoredSeries(self._get_series_directory(task, fingerprint))
        self._archive_files(series.files.values(), f"{reason}-{time.time_ns()}")

    def list_series(self) -> list[StoredSeries]:
        """Return all series, ordered by their latest record. A task has one series per fingerprint."""
        all_series = [series for series in map(StoredSeries, sorted(self.folder.glob(SERIES_GLOB))) if series.files]
        return sorted(all_series, key=lambda series: (series.steps[-1], series.read_record(series.steps[-1]).time))

    def series(self) -> dict[str, StoredSeries]:
        """Return each task's latest series, by task name."""
        return {series.task: series for series in self.list_series()}

    def records(self, task: str | None = None) -> list[Record]:
        """Return the records of each task's latest series, sorted by step.

        Args:
            task: The name of the only task to read. By default, all tasks are read.
        """
        selected = [series for name, series in self.series().items() if task in (None, name)]
        return sorted((record for series in selected for record in series), key=lambda record: record.step)

    def _archive_files(self, paths: Iterable[Path], archive_name: str) -> None:
        target = self.folder / ARCHIVE_DIRECTORY / archive_name
        for path in paths:
            (target / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.replace(target / path.parent.name / path.name)

    def _get_series_directory(self, task: str, fingerprint: Row) -> Path:
        # The name is valid on any file system. The digest distinguishes tasks with the same sanitized name.
        sanitized_name = re.sub(r"[^A-Za-z0-9_-]+", "_", task)[:60]
        return self.folder / "results" / f"{sanitized_name}-{compute_digest([task, fingerprint])}"


def find_step_files(directory: Path) -> Iterator[tuple[int, Path]]:
    """Yield the step and path of each result file in a series directory."""
    for path in directory.glob("step-*.json"):
        if match := re.fullmatch(r"step-(\d+)\.json", path.name):
            yield int(match[1]), path


def _serialize_record(record: Record) -> Row:
    result = record.result
    by_type = [{"type": name, "metrics": serialize_estimates(metrics)} for name, metrics in result.by_type.items()]
    return {
        **_serialize_fields(record, _RECORD_KEYS),
        **_serialize_fields(result, _RESULT_KEYS),
        "definitions": [_serialize_fields(metric, _METRIC_KEYS) for metric in result.definitions],
        "metrics": serialize_estimates(result.metrics),
        "by_type": by_type,
    }


def _parse_record(document: Row, questions: list[Row]) -> Record:
    definitions = list(map(_parse_metric, document["definitions"]))
    result = Result(
        definitions=definitions,
        metrics=_parse_estimates(document["metrics"], definitions),
        by_type={entry["type"]: _parse_estimates(entry["metrics"], definitions) for entry in document["by_type"]},
        items=document["data"],
        questions=questions,
        **_parse_fields(document, _RESULT_KEYS),
    )
    return Record(result=result, **_parse_fields(document, _RECORD_KEYS))


def serialize_estimates(estimates: dict[str, Estimate]) -> Row:
    """Return `estimates` with each one as a dict of its stored keys."""
    return {name: _serialize_fields(estimate, _ESTIMATE_KEYS) for name, estimate in estimates.items()}


def _parse_estimates(stored: Row, definitions: list[Metric]) -> dict[str, Estimate]:
    names = [metric.name for metric in definitions if metric.name in stored]
    return {name: Estimate(**_parse_fields(stored[name], _ESTIMATE_KEYS)) for name in names}


def _parse_metric(stored: Row) -> Metric:
    fields = {field: stored[key] for field, key in _METRIC_KEYS.items() if key in stored}
    bounds = fields.pop("bounds")
    return Metric(bounds=None if bounds is None else (bounds[0], bounds[1]), **fields)


def _serialize_fields(instance: object, keys: dict[str, str]) -> Row:
    return {key: getattr(instance, field) for field, key in keys.items()}


def _parse_fields(stored: Row, keys: dict[str, str]) -> Row:
    return {field: stored[key] for field, key in keys.items()}
