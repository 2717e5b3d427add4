"""Builds a report from a path: stored results, a TensorBoard directory or a CSV file."""

from pathlib import Path

from evalcallbacks.errors import SetupError
from evalcallbacks.reports.csv_logs import read_csv_runs
from evalcallbacks.reports.event_reader import is_event_file
from evalcallbacks.reports.external_logs import (
    ExternalLogOptions,
    LoggedRun,
    build_histories,
    matches_any,
    read_event_runs,
)
from evalcallbacks.reports.report import Report, build_report
from evalcallbacks.reports.scalars import AUXILIARY_PREFIXES
from evalcallbacks.reports.store import find_runs, open_run


def read_report(path: Path, options: ExternalLogOptions, *, items: bool = True) -> Report:
    """Read stored results if there are any, else external logs. `options.tags` selects curves from both."""
    if not path.exists():
        raise SetupError(f"{path}: no such file or directory. Pass a run or TensorBoard directory, or a CSV file.")
    has_store = path.is_dir() and bool(find_runs(path))
    title = "/".join(path.resolve().parts[1:][-2:])  # The page may be shared, so omit the full path.
    report = build_report(open_run(path), title, items=items) if has_store else Report(title, [])
    if has_store and not options.tags:
        return report
    runs = _read_logged_runs(path)
    stored_tags = [tag for history in report.histories for tag in history.curves]
    selected = [entry for entry in report.histories if any(matches_any(tag, options.tags) for tag in entry.curves)]
    logged = build_histories(runs, options)
    external = [entry for entry in logged if not any(f"/{entry.tag}".endswith(f"/{tag}") for tag in stored_tags)]
    report.histories = selected + external
    if not report.histories:
        names = list(dict.fromkeys([*stored_tags, *(tag for run in runs for tag in run.scalars)]))
        names = [name for name in names if not name.startswith(AUXILIARY_PREFIXES)] or names
        if not names:
            raise SetupError(f"{path}: no stored results, TensorBoard scalars or score columns were found.")
        raise SetupError(f"{path}: no curve was selected. Pass --tags with any of: {', '.join(names[:30])}.")
    return report


def _read_logged_runs(path: Path) -> list[LoggedRun]:
    if path.is_file():
        return read_event_runs(path) if is_event_file(path.name) else read_csv_runs(path)
    if runs := read_event_runs(path):
        return runs
    files = sorted(path.rglob("metrics.csv"))
    for file in files:
        directories = file.parent.relative_to(path).parts if len(files) > 1 else ()
        runs += [
            LoggedRun("/".join(filter(None, [*directories, run.name])), run.scalars) for run in read_csv_runs(file)
        ]
    return runs
