"""Formats individual items and item types for display, and finds the items that changed."""

import math
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from evalcallbacks.schema import Estimate, Result, Row
from evalcallbacks.stats.columns import Codes, Floats

#: The maximum number of types that get a curve. Further types, as when `type` is unique per item, are still stored.
MAX_TYPES = 200


class Changes(NamedTuple):
    """The indices of the items that improved (`won`) and regressed (`lost`), largest change first."""

    won: Codes
    lost: Codes


class FormattedItem(NamedTuple):
    """One item as text. `answer` is the predicted choice, else the first passing completion, else the first one."""

    prompt: str
    expected: str
    answer: str


def get_item_scores(result: Result) -> Floats:
    """Return each item's main score, or NaN where it is missing."""
    name = result.main.name
    return np.array([row.get(name) for row in result.items], dtype=float)


def find_changed_items(before: Floats, after: Floats, higher_is_better: bool) -> Changes:
    """Find the items whose score improved or regressed.

    >>> find_changed_items(np.array([0, 1, 0.5, 0]), np.array([0.2, 0, 1, 0]), True)
    Changes(won=array([2, 0]), lost=array([1]))
    """
    with np.errstate(invalid="ignore"):
        gains = after - before if higher_is_better else before - after
    order = np.argsort(-abs(gains), kind="stable")
    return Changes(order[gains[order] > 0], order[gains[order] < 0])


def has_item_text(result: Result) -> bool:
    """Return whether the items have text to display. Perplexity windows, for example, have only scores."""
    return bool(result.items) and (bool(result.questions) or "completions" in result.items[0])


def format_item(result: Result, index: int) -> FormattedItem:
    """Format the item at `index`."""
    row = result.items[index]
    question = result.questions[index] if index < len(result.questions) else {}
    candidates = [*compress(get_completions(row), get_pass_flags(row)), *get_completions(row), ""]
    answer = _get_choice_text(question, row["prediction"]) if "prediction" in row else candidates[0]
    return FormattedItem(get_prompt_text(question, row, index), get_expected_text(question), answer)


def get_prompt_text(question: Row, row: Row, index: int) -> str:
    """Return the item's prompt, or a label with its id if no prompt is stored."""
    return str(question.get("prompt") or row.get("prompt") or f"item {row.get('id', index)}")


def get_expected_text(question: Row) -> str:
    """Return the correct choice, or the accepted answers joined by " | "."""
    if "answer" in question:
        return _get_choice_text(question, question["answer"])
    return " | ".join(_to_strings(question.get("expected")))


def _get_choice_text(question: Row, choice: Any) -> str:
    choices = question.get("choices") or []
    if isinstance(choice, int | np.integer) and 0 <= choice < len(choices):
        return str(choices[choice])
    return "(no single choice)" if choice is None else str(choice)


def get_completions(row: Row) -> list[str]:
    """Return the item's completions, if any."""
    return _to_strings(row.get("completions"))


def get_pass_flags(row: Row) -> list[bool]:
    """Return whether each completion passed, or an empty list if the task does not record it."""
    passed = row.get("passed")
    return list(map(bool, passed)) if isinstance(passed, (list, tuple)) else []


def sort_types_by_score(result: Result) -> list[tuple[str, Estimate]]:
    """Return each type's main metric, from worst to best. Types with a NaN value come last."""
    sign = 1 if result.main.higher_is_better else -1
    name = result.main.name
    types = [(str(item_type), metrics[name]) for item_type, metrics in result.by_type.items() if name in metrics]
    return sorted(types, key=lambda entry: math.inf if math.isnan(entry[1].value) else sign * entry[1].value)


def _to_strings(value: Any) -> list[str]:
    if isinstance(value, (list, tuple)):
        return list(map(str, value))
    return [] if value is None else [str(value)]
