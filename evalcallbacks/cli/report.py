"""`evalcallbacks report`: prints the saturation verdicts of a run and writes the HTML report."""

import math
from pathlib import Path

from rich.text import Text

from evalcallbacks.audit.gate.checklist import get_gate_rows
from evalcallbacks.cli.main import run_command
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.reports.external_logs import ExternalLogOptions
from evalcallbacks.reports.html import render_page
from evalcallbacks.reports.report import Report
from evalcallbacks.reports.sources import read_report
from evalcallbacks.reports.terminal import console, format_verdicts
from evalcallbacks.store.serialization import to_strict_json
from evalcallbacks.utils.io import write_atomically
from evalcallbacks.utils.text import escape_control_characters


def main(argv: list[str]) -> int:
    """Run the command and return its exit status."""
    return run_command("report", report, argv, example="evalcallbacks report lightning_logs/version_0")


def report(
    run: Path,
    *,
    out: Path | None = None,
    json: bool = False,
    tags: list[str] | None = None,
    min_gain: float | None = None,
    last_step: int | None = None,
    chance: float | None = None,
    lower_is_better: list[str] | None = None,
    higher_is_better: list[str] | None = None,
) -> None:
    """Print where each curve of a run saturates, and write the curves, types and items as one HTML page.

    Args:
        run: A run directory, any TensorBoard log directory, or a CSV file of steps and scores.
        out: The HTML output file. Defaults to report.html in the directory, or NAME.report.html next to the CSV file.
        json: Print the curves and verdicts as JSON, and write the HTML file only if --out is set.
        tags: Glob patterns of the curves to read, such as 'val/*'. Defaults to all tags that are recognized as scores.
        min_gain: The gain below which a curve is saturated (min_delta). Defaults to the run's value, else 0.02.
        last_step: The planned final step of the run (max_steps). Defaults to the run's value.
        chance: The chance level of scores from TensorBoard or CSV.
        lower_is_better: The TensorBoard or CSV curves to treat as losses, regardless of their names.
        higher_is_better: The TensorBoard or CSV curves to treat as scores, regardless of their names.
    """
    if min_gain is not None and not 0 < min_gain < math.inf:
        raise SetupError(f"--min_gain must be a finite number > 0, got {min_gain}.")
    if last_step is not None:
        validate_int("--last_step", last_step, 1)
    if chance is not None and not math.isfinite(chance):
        raise SetupError(f"--chance must be a finite number such as 0.25, got {chance}.")
    if out is not None and out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"--out would overwrite {out}, which is not an HTML file. Use a name that ends in .html.")
    options = ExternalLogOptions(tags or (), lower_is_better or (), higher_is_better or (), chance)
    run_report = read_report(run, options, items=out is not None or not json)
    run_report.min_gain = min_gain or run_report.min_gain
    run_report.last_step = last_step or run_report.last_step
    if json:
        print(to_strict_json(run_report.to_dict(), indent=True))
    else:
        _print_verdicts(run_report)
        out = out or (run / "report.html" if run.is_dir() else run.with_suffix(".report.html"))
    if out is not None:
        # The gate uses the run's stored settings, so it reloads the curves if an option overrides them.
        gate_report = None if tags or min_gain or last_step else run_report
        gate_rows = get_gate_rows(run_report.store, str(run), gate_report) if run_report.store else []
        write_atomically(out, render_page(run_report, gate_rows).encode())
        if not json:
            console.print(f"\nWrote {escape_control_characters(out)}", soft_wrap=True)


def _print_verdicts(run_report: Report) -> None:
    curves = {history.tag: history.curve for history in run_report.current}
    estimates = {tag: curve.estimates[-1] for tag, curve in curves.items()}
    verdicts = {tag: run_report.get_verdict(curve) for tag, curve in curves.items()}
    console.print(format_verdicts(estimates, verdicts), soft_wrap=True)
    for history in run_report.histories:
        outlook = None if history.superseded else run_report.format_forecast(history.curve)
        for note in filter(None, [*history.notes, outlook]):
            style = "" if note is outlook else "yellow"
            console.print(Text(escape_control_characters(f"{history.name}: {note}"), style), soft_wrap=True)
    if reason := run_report.facts.get("stop_reason"):
        console.print(escape_control_characters(reason, keep_lines=True), soft_wrap=True)
