"""`evalcallbacks compare`: prints paired differences between runs or steps."""

from collections.abc import Iterator
from typing import Literal

from evalcallbacks.cli.main import run_command
from evalcallbacks.reports import comparison
from evalcallbacks.reports.comparison import Comparison, Difference
from evalcallbacks.reports.items import format_item, sort_types_by_score
from evalcallbacks.reports.terminal import build_table, console, format_estimate, get_result_notes
from evalcallbacks.schema import UNMEASURED, Estimate, Metric, Record, Result, Row
from evalcallbacks.store.run_store import serialize_estimates
from evalcallbacks.store.serialization import to_strict_json
from evalcallbacks.utils.text import escape_control_characters, truncate_text

#: The `change` values of the JSON output, in the order of `Difference.changes`, with their terminal labels.
CHANGE_LABELS = {"won": "improved", "lost": "regressed"}


def main(argv: list[str]) -> int:
    """Run the command and return its exit status."""
    return run_command("compare", compare, argv, example="evalcallbacks compare runs/base runs/wider runs/wider@4000")


def compare(
    runs: list[str],
    *,
    by: Literal["step", "tokens"] = "step",
    tasks: list[str] | None = None,
    items: int = 3,
    json: bool = False,
) -> None:
    """Compare runs or steps with the first one: paired differences with 95% intervals, by type, and changed items.

    Args:
        runs: Two or more of RUN, RUN@STEP and RUN@last.
        by: Runs without a step are compared at the latest step, or token count, at which all were evaluated.
        tasks: The tasks to compare. Defaults to those that every run has.
        items: The number of improved items, and of regressed items, to print.
        json: Print the comparison as JSON, with all changed items.
    """
    result = comparison.build_comparison(runs, by, tasks or ())
    if json:
        print(to_strict_json(_serialize_comparison(result), indent=True))
        return
    labels = [chr(ord("A") + index) if index < 26 else f"#{index + 1}" for index in range(len(result.sides))]
    for label, name in zip(labels, result.sides, strict=True):
        console.print(f"{label} = {escape_control_characters(name)}", soft_wrap=True)
    for task, records in result.records.items():
        for index, difference in enumerate(result.differences[task], 1):
            _print_difference(records[0], records[index], labels[index], difference, max(items, 0))
    console.print("\nIntervals cover the choice of items, not the training seed.", style="dim", soft_wrap=True)
    for note in result.notes:
        console.print(escape_control_characters(note), style="yellow", soft_wrap=True)


def _print_difference(before: Record, after: Record, label: str, difference: Difference, item_count: int) -> None:
    title = f"{before.result.task}: A at {_format_step(before)}, {label} at {_format_step(after)}"
    console.print(f"\n{escape_control_characters(title)}", style="bold", soft_wrap=True)
    score_rows = _format_score_rows(before.result, after.result, difference)
    console.print(build_table(["", "A", label, f"{label} - A, paired", ""], score_rows))
    for record_label, record in (("A", before), (label, after)):
        for note in get_result_notes(record.result):
            console.print(escape_control_characters(f"{record_label}: {note}"), style="yellow", soft_wrap=True)
    improved, regressed = map(len, difference.changes)
    console.print(f"{label} improved on {improved:,} items and regressed on {regressed:,}.")
    if item_count and (improved or regressed) and before.result.questions:
        changed_items = _list_changed_items(before.result, after.result, difference, item_count)
        console.print(build_table(["", "prompt", "A", label], map(_format_item_row, changed_items)))


def _format_step(record: Record) -> str:
    return f"step {record.step:,}" + ("" if record.tokens is None else f" ({record.tokens:,} tokens)")


def _format_score_rows(before: Result, after: Result, difference: Difference) -> Iterator[list[str]]:
    for metric in before.definitions:
        estimates = [result.metrics.get(metric.name, UNMEASURED) for result in (before, after)]
        yield _format_score_row(metric.name, metric, estimates, difference.metrics[metric.name])
        if metric is before.main:
            after_by_type = dict(sort_types_by_score(after))
            for name, estimate in sort_types_by_score(before):
                estimates = [estimate, after_by_type.get(name, UNMEASURED)]
                yield _format_score_row(f"  {name}", metric, estimates, difference.by_type.get(name, UNMEASURED))


def _format_score_row(name: str, metric: Metric, estimates: list[Estimate], change: Estimate) -> list[str]:
    values = [format_estimate(UNMEASURED._replace(value=estimate.value)) for estimate in estimates]
    direction = "better" if (change.low > 0) == metric.higher_is_better else "worse"
    is_significant = change.low > 0 or change.high < 0
    return [name, *values, format_estimate(change, signed=True), direction if is_significant else ""]


def _format_item_row(item: Row) -> list[str]:
    answers = [item["before"], item["after"]]
    cells = [truncate_text(text, 80) for text in answers] if any(answers) else map("{:.4g}".format, item["scores"])
    return [CHANGE_LABELS[item["change"]], truncate_text(item["prompt"], 120, keep_end=True), *cells]


def _list_changed_items(before: Result, after: Result, difference: Difference, limit: int | None) -> Iterator[Row]:
    for change, indices in zip(CHANGE_LABELS, difference.changes, strict=True):
        for index in indices[:limit].tolist():
            prompt, expected, answer = format_item(before, index)
            yield {
                "change": change,
                "item": index,
                "prompt": prompt,
                "expected": expected,
                "before": answer,
                "after": format_item(after, index).answer,
                "scores": [result.items[index][before.main.name] for result in (before, after)],
            }


def _serialize_comparison(result: Comparison) -> Row:
    tasks = {}
    for task, records in result.records.items():
        differences = [
            {
                "side": result.sides[index],
                "metrics": serialize_estimates(difference.metrics),
                "by_type": serialize_estimates(difference.by_type),
                "changed": list(_list_changed_items(records[0].result, records[index].result, difference, None)),
            }
            for index, difference in enumerate(result.differences[task], 1)
        ]
        results = [
            {
                "step": record.step,
                "tokens": record.tokens,
                "metrics": serialize_estimates(record.result.metrics),
                "notes": get_result_notes(record.result),
            }
            for record in records
        ]
        tasks[task] = {"results": results, "differences": differences}
    return {"sides": result.sides, "tasks": tasks, "notes": result.notes}
