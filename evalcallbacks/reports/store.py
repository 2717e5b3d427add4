"""Finds and opens stored runs."""

import filecmp
from collections.abc import Iterable
from pathlib import Path

from evalcallbacks.errors import SetupError
from evalcallbacks.store.run_store import ARCHIVE_DIRECTORY, SERIES_GLOB, RunStore, StoredSeries, find_step_files
from evalcallbacks.store.serialization import read_document


def find_runs(path: str | Path) -> list[RunStore]:
    """Return the runs with results at or below `path`, except copies that a resume superseded."""
    series_directories = Path(path).resolve().glob(f"**/{SERIES_GLOB}")
    directories = {directory.parents[1] for directory in series_directories if any(find_step_files(directory))}
    directories = {directory for directory in directories if not directory.name.startswith(".")}  # Partial copies.
    stores: list[RunStore] = []
    for store in map(RunStore, sorted(directories, key=_get_modification_time, reverse=True)):
        if store.get_successor() not in directories and not any(_is_contained_in(store, newer) for newer in stores):
            stores.append(store)
    return sorted(stores, key=lambda store: store.folder)


def open_run(path: str | Path) -> RunStore:
    """Open the stored results of one run.

    Args:
        path: A run directory, or any ancestor of it that contains no other run.
    """
    if not Path(path).is_dir():
        problem = "not a directory" if Path(path).exists() else "no such directory"
        raise SetupError(f"{path}: {problem}. Specify the output directory of a run.")
    runs = find_runs(path)
    if not runs:
        raise SetupError(f"{path}: no stored results found. Specify the directory that contains evaluations/.")
    if len(runs) > 1:
        listing = "".join(f"\n  {run.folder}" for run in runs)
        raise SetupError(f"{path} holds {len(runs)} runs. Specify one of them:{listing}")
    return runs[0]


def validate_step(run_name: str, step: int, all_series: Iterable[StoredSeries]) -> None:
    """Raise `SetupError` if none of `all_series` has a result at `step`."""
    steps = {stored_step for series in all_series for stored_step in series.files}
    if step not in steps:
        nearest = sorted(sorted(steps, key=lambda other: (abs(other - step), other))[:4])
        raise SetupError(f"{run_name}: no evaluation at step {step}. The nearest are {', '.join(map(str, nearest))}.")


def _is_contained_in(store: RunStore, other: RunStore) -> bool:
    """Return whether `other` has the run id and all results of `store`. Forks from version 0.1 share a run id."""
    if store.folder.name != other.folder.name:
        return False
    roots = [other.folder / "results", *other.folder.glob(f"{ARCHIVE_DIRECTORY}/*/")]
    for path, _ in store.get_result_files():
        copies = (root / path.parent.name / path.name for root in roots)
        if not any(copy.is_file() and _has_same_scores(path, copy) for copy in copies):
            return False
    return True


def _has_same_scores(first: Path, second: Path) -> bool:
    """A resume may evaluate its first step again, which changes the file but not the scores."""
    return filecmp.cmp(first, second) or repr(read_document(first)["metrics"]) == repr(read_document(second)["metrics"])


def _get_modification_time(directory: Path) -> float:
    return max(path.stat().st_mtime for path in [*directory.glob("run.json"), *directory.glob("results/*/*.json")])
