"""Formats results for the terminal. All strings are wrapped in `Text`, so none is interpreted as Rich markup."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from evalcallbacks.schema import Estimate, Result
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.utils.text import escape_control_characters

console = Console(markup=False, emoji=False, highlight=False)

_STATE_STYLES = {"rising": "green", "saturated": "blue", "falling": "red"}


def format_estimate(estimate: Estimate, *, signed: bool = False) -> str:
    """Format a value with its confidence interval, if it has one.

    >>> format_estimate(Estimate(0.64, 0.6, 0.681)), format_estimate(Estimate(1234.56, math.nan, math.nan))
    ('0.640 (0.600 to 0.681)', '1,235')
    """
    if math.isnan(estimate.value):
        return "not measured"
    magnitude = abs(estimate.value)
    number_format = ".2e" if magnitude >= 1e9 else ",.0f" if magnitude >= 1000 else ".1f" if magnitude >= 100 else ".3f"
    value, low, high = (format(number, ("+" if signed else "") + number_format) for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def build_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None) -> Table:
    """Build a table with escaped headers and cells."""
    heading = None if title is None else Text(escape_control_characters(title), "bold")
    table = Table(title=heading, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(escape_control_characters(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    return table


def get_result_notes(result: Result) -> list[str]:
    """Return the errors and warnings to display with a result's scores."""
    failed = [] if result.error is None else [f"failed: {result.error}"]
    truncated = [f"{result.truncated:,} items were left-truncated to max_length"] if result.truncated else []
    return [*failed, *get_nan_notes(result), *truncated, *result.warnings]


def get_nan_notes(result: Result) -> list[str]:
    """Explain a NaN main metric in a result that has no error or warning."""
    name = result.main.name
    if result.error is not None or result.warnings or not math.isnan(result.metrics[name].value):
        return []
    nan_count = sum(not math.isfinite(float(row[name])) for row in result.items if row.get(name) is not None)
    note = f"{nan_count:,} of {len(result.items):,} items scored NaN or infinity, as when a model has diverged"
    return [note] if nan_count else []


def format_evaluation(step: int | None, results: Mapping[str, Result]) -> Group:
    """Format one line per task, main metric first, followed by its notes. Print the result with `console.print`."""
    lines = [] if step is None else [Text(f"Step {step:,}", "bold")]
    tags = {name: escape_control_characters(result.tag(result.main.name)) for name, result in results.items()}
    width = max(map(len, tags.values()), default=0)
    for name, result in results.items():
        secondary = [
            f"{escape_control_characters(metric.name)} {result.metrics[metric.name].value:.4g}"
            for metric in result.definitions[1:]
            if metric.name in result.metrics
        ]
        score = format_estimate(result.metrics[result.main.name])
        lines.append(Text.assemble(f"  {tags[name]:<{width}}  ", (score, "bold"), ("  " + "  ".join(secondary), "dim")))
        style = "yellow" if result.error is None else "red"
        lines += [Text(f"    {escape_control_characters(note)}", style) for note in get_result_notes(result)]
    return Group(*lines)


def format_verdicts(estimates: Mapping[str, Estimate], verdicts: Mapping[str, Verdict]) -> Group:
    """Format one line per tag in `verdicts`, with its latest estimate and its verdict."""
    width = max((len(escape_control_characters(tag)) for tag in verdicts), default=0)
    lines = []
    for tag, verdict in verdicts.items():
        prefix = f"{escape_control_characters(tag):<{width}}  {format_estimate(estimates[tag])}  "
        lines.append(Text.assemble(prefix, (verdict.sentence(), _STATE_STYLES.get(verdict.state, ""))))
    return Group(*lines)
