"""Builds a task's summaries for TensorBoard's Text tab: the verdict, sample items and changed items.

TensorBoard renders text as Markdown but passes HTML blocks through, so each summary consists of single-line HTML
blocks with escaped values.
"""

from collections.abc import Iterable, Sequence
from html import escape

from evalcallbacks.reports.items import (
    find_changed_items,
    format_item,
    get_item_scores,
    get_pass_flags,
    has_item_text,
    sort_types_by_score,
)
from evalcallbacks.reports.scalars import SUMMARY_PREFIX
from evalcallbacks.reports.terminal import format_estimate, get_result_notes
from evalcallbacks.schema import Result
from evalcallbacks.stats.columns import Floats
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.utils.text import escape_control_characters, truncate_text

SAMPLE_COUNT = 4
MAX_CHANGED_ITEMS = 4
MAX_TYPES = 20
MAX_PROMPT_LENGTH = 160
MAX_ANSWER_LENGTH = 400


class TextSummaryBuilder:
    """Builds the text summaries of one task, and keeps its previous item scores for comparison."""

    def __init__(self) -> None:
        self._previous: tuple[int, Floats] | None = None

    def build_summaries(self, step: int, result: Result, verdict: Verdict | None) -> dict[str, str]:
        """Return the HTML of each summary, by tag."""
        summaries = {f"{SUMMARY_PREFIX}{result.task}/verdict": _format_overview(result, verdict)}
        if has_item_text(result):
            scores = get_item_scores(result)
            summaries[f"samples/{result.task}"] = _format_samples(result, scores)
            if self._previous is not None and len(self._previous[1]) == len(scores):
                summaries[f"won_and_lost/{result.task}"] = _format_changes(result, scores, *self._previous)
            self._previous = (step, scores)
        return summaries


def _format_overview(result: Result, verdict: Verdict | None) -> str:
    name = result.main.name
    blocks = [_format_element("h3", f"{result.tag(name)}: {format_estimate(result.metrics[name])}")]
    blocks += [_format_element("p", verdict.sentence())] if verdict else []
    blocks += [_format_element("blockquote", note) for note in get_result_notes(result)]
    if types := sort_types_by_score(result)[:MAX_TYPES]:
        rows = [(item_type, format_estimate(estimate)) for item_type, estimate in types]
        blocks.append(_format_table(["type, worst first", name], rows))
    return "\n\n".join(blocks)


def _format_samples(result: Result, scores: Floats) -> str:
    indices = sorted({sample * len(scores) // SAMPLE_COUNT for sample in range(SAMPLE_COUNT)})
    rows = [(*_format_cells(result, index), f"{scores[index]:.3g}") for index in indices]
    return _format_table(_get_headers(result), rows)


def _format_changes(result: Result, scores: Floats, previous_step: int, previous_scores: Floats) -> str:
    improved, regressed = find_changed_items(previous_scores, scores, result.main.higher_is_better)
    rows = [
        (label, *_format_cells(result, index), f"{previous_scores[index]:.3g} → {scores[index]:.3g}")
        for label, indices in (("improved", improved), ("regressed", regressed))
        for index in indices[:MAX_CHANGED_ITEMS]
    ]
    counts = f"{len(improved):,} items improved and {len(regressed):,} regressed since step {previous_step:,}"
    heading = _format_element("h4", counts)
    return f"{heading}\n\n{_format_table(['', *_get_headers(result)], rows)}" if rows else heading


def _get_headers(result: Result) -> list[str]:
    has_multiple_samples = len(get_pass_flags(result.items[0])) > 1
    return ["prompt", "best sample" if has_multiple_samples else "answer", "expected", result.main.name]


def _format_cells(result: Result, index: int) -> tuple[str, str, str]:
    prompt, expected, answer = format_item(result, index)
    prompt = truncate_text(prompt, MAX_PROMPT_LENGTH, keep_end=True)
    return prompt, truncate_text(answer, MAX_ANSWER_LENGTH), truncate_text(expected, MAX_PROMPT_LENGTH)


def _format_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(_format_element("th", header) for header in headers)
    body = "".join("<tr>" + "".join(_format_element("td", cell) for cell in row) + "</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _format_element(name: str, text: str) -> str:
    return f"<{name}>{escape(escape_control_characters(text), quote=False)}</{name}>"
