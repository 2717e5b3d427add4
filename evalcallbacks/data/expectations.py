"""Parses and formats the expectation fields of a probe."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from evalcallbacks.data.fields import EXPECTATION_FIELDS, is_blank, parse_list, parse_text
from evalcallbacks.data.layouts import has_choice_like_columns
from evalcallbacks.data.patterns import RegexRule
from evalcallbacks.errors import InvalidRowError, format_value
from evalcallbacks.schema import Row

#: One per expectation field. Do not reword: this text is an input to task fingerprints.
_VERBS = ("opens with", "opens with", "contains", "matches", "answers")
_WORD_SEPARATOR = re.compile(r"\s*(?:[|;\n]|,(?!\d)|(?<!\d),)\s*")
_SINGLE_PHRASE_FIELDS = ("expect_exact", "expect_answer")
_ALTERNATIVES = re.compile(r"[^|\\(){}=\n]+(?:\|[^|\\(){}=\n]+)+")
_ALPHANUMERIC = re.compile(r"[^\W_]")


def parse_expectations(item: Row, *, required: bool, use_answer: bool) -> None:
    """Convert each expectation of `item` to its documented form in place, and remove the empty ones.

    With `use_answer`, the `answer` of an item without expectations or choices becomes its `expect_answer`.
    """
    if use_answer and all(is_blank(item.get(field)) for field in EXPECTATION_FIELDS):
        answer = item.get("answer")
        if not is_blank(answer) and not isinstance(answer, Mapping) and not has_choice_like_columns(item):
            item["expect_answer"] = _parse_answers(answer, "answer")
    for field in EXPECTATION_FIELDS:
        value = item.pop(field, None)
        if is_blank(value):
            continue
        if field == "expect_regex":
            item[field] = _validate_regex(parse_text(value, field))
            continue
        separator = None if field in _SINGLE_PHRASE_FIELDS else _WORD_SEPARATOR
        values = _parse_answers(value, field) if field == "expect_answer" else parse_list(value, field, separator)
        words = [text for word in values if (text := parse_text(word, field)).strip()]
        if words and not any(map(_ALPHANUMERIC.search, words)):  # Usually a dash that marks an empty cell.
            raise InvalidRowError(f'"{field}" is {format_value(value)}, with no letter or digit. Use "expect_regex".')
        if words:
            item[field] = words[0] if field in _SINGLE_PHRASE_FIELDS and len(words) == 1 else words
    if required and item.keys().isdisjoint(EXPECTATION_FIELDS):
        raise InvalidRowError(f"no expectation. Set one of {json.dumps(EXPECTATION_FIELDS)[1:-1]}, or pass `check`.")


def _parse_answers(value: Any, field: str) -> Sequence[Any]:
    """Split a quoted list or "nine|9", but not a formula such as "[0, 1]" or "|x|"."""
    if isinstance(value, str) and not re.match(r"""\s*\[\s*["']""", value):
        text = parse_text(value, field).strip()
        return [part.strip() for part in text.split("|")] if _ALTERNATIVES.fullmatch(text) else [text]
    return parse_list(value, field, None)


def _validate_regex(pattern: str) -> str:
    try:
        RegexRule(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidRowError(f'"expect_regex" is {format_value(pattern)}, an invalid regex: {error}.') from None
    return pattern


def format_expectations(item: Row) -> str:
    """Describe the expectations of `item`. The result is an input to task fingerprints, so its format is fixed."""
    parts = [
        f"{verb} {item[field] if isinstance(item[field], str) else ' or '.join(item[field])}"
        for verb, field in zip(_VERBS, EXPECTATION_FIELDS, strict=True)
        if field in item
    ]
    return "; ".join(parts) or str(item.get("reference", ""))
