"""Parses the choices of multiple-choice items and resolves each `answer` to an index.

An answer may be an index, a letter or a choice's text, and "2" or "A" is valid in two of these formats. The format is
therefore detected for the whole file. If it remains ambiguous, the error asks for `answer_format`.
"""

import functools
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from evalcallbacks.data.fields import find_choice_columns, is_blank, parse_list, parse_text, to_python_value
from evalcallbacks.errors import InvalidRowError, RowErrors, SetupError, format_value
from evalcallbacks.schema import Row
from evalcallbacks.utils.normalization import fold_text

AnswerFormat = Literal["index", "index_from_1", "letter", "text"]
#: The choice index of each answer, or None where the answer selects no choice.
_Indices = list[int | None]

#: A sample of this many zero-based indices almost certainly contains a 0.
_MIN_ONE_BASED_SAMPLE_SIZE = 20
_CHOICE_SEPARATOR = re.compile(r"\s*[|\n]\s*")


class RawAnswer(NamedTuple):
    """An item's unresolved `answer`, with the evidence for its format."""

    row: int
    value: Any
    choices: list[str]
    #: An integer among string choices, so its type rules out the text format.
    is_typed_index: bool
    has_one_based_columns: bool


def parse_choices(row: int, item: Row) -> RawAnswer:
    """Set `item["choices"]` to a validated list of strings, and return the unresolved answer."""
    raw_choices, is_one_based = _extract_choices(item)
    item["choices"] = choices = [parse_text(choice, "choices") for choice in raw_choices]
    if len(choices) < 2:
        raise InvalidRowError(f'"choices" must have at least two entries, got {format_value(choices)}.')
    if not all(map(str.strip, choices)):
        raise InvalidRowError(f'"choices" has an empty choice: {format_value(choices)}.')
    value = to_python_value(item.get("answer"))
    if is_blank(value):
        raise InvalidRowError('"answer" is missing. Set it to the zero-based index, letter or text of a choice.')
    if not isinstance(value, str | int | float):
        raise InvalidRowError(f'"answer" must be one index, letter or text, got {format_value(value)}.')
    if isinstance(value, str):
        parse_text(value, "answer")
    return RawAnswer(row, value, choices, type(value) is int and isinstance(raw_choices[0], str), is_one_based)


def _extract_choices(item: Row) -> tuple[list[Any], bool]:
    """Return the choices, and whether they came from columns that are numbered from 1."""
    choices = item.get("choices")
    if type(choices) is list:
        return choices, False
    if not is_blank(choices) and not isinstance(choices, Mapping):
        return list(parse_list(choices, "choices", _CHOICE_SEPARATOR)), False
    mapping = {str(key): value for key, value in choices.items()} if isinstance(choices, Mapping) else item
    columns, is_one_based = find_choice_columns(tuple(mapping))
    if not columns:
        raise InvalidRowError(
            f'no "choices" among {format_value(list(mapping))}. '
            'Provide a list, or one set of columns such as A, B or "choice 1", "choice 2", or map them with `fields`.'
        )
    cells = [mapping.pop(column) for column in columns]
    while cells and is_blank(cells[-1]):  # An item may have fewer choices than the table has columns.
        cells.pop()
    return [parse_text(cell, "choices").rstrip() if isinstance(cell, str) else cell for cell in cells], is_one_based


def resolve_answer_indices(answers: list[RawAnswer], answer_format: AnswerFormat | None, errors: RowErrors) -> _Indices:
    """Return the index of each correct choice. If any is None, `errors` contains the cause."""
    if answer_format is not None:
        if answer_format not in _PARSERS:
            raise SetupError(f"answer_format must be one of {', '.join(_PARSERS)}, got {format_value(answer_format)}.")
        formats = [answer_format, "letter"] if answer_format.startswith("index") else [answer_format]
        return _merge_candidates(answers, {name: _parse_indices(answers, name) for name in formats}, errors)
    candidates = {"index": _parse_indices(answers, "index"), "letter": _parse_indices(answers, "letter")}
    candidates["text"] = [None if answer.is_typed_index else _find_choice_by_text(answer) for answer in answers]
    numbers = [_parse_number(answer.value) for answer in answers]
    if _appears_one_based(answers, numbers):
        if None in candidates["text"] and _matches_column_numbers(answers, numbers):
            return resolve_answer_indices(answers, "index_from_1", errors)
        if None in candidates["text"]:
            numeric_indices = [index for index, number in enumerate(numbers) if number is not None]
            index = next((index for index in numeric_indices if candidates["index"][index] is None), numeric_indices[0])
            errors.add(answers[index].row, _format_one_based_error(answers[index], candidates["index"][index]))
            return [None] * len(answers)
        candidates["index_from_1"] = _parse_indices(answers, "index_from_1")
    complete_candidates = {name: indices for name, indices in candidates.items() if None not in indices}
    if not complete_candidates and None not in numbers:  # Numeric answers are all indices or all text, never mixed.
        best_format = min(candidates, key=lambda name: candidates[name].count(None))
        complete_candidates = {best_format: candidates[best_format]}
    return _merge_candidates(answers, complete_candidates or candidates, errors)


def _merge_candidates(answers: list[RawAnswer], candidates: dict[str, _Indices], errors: RowErrors) -> _Indices:
    """Resolve each answer for which the candidate formats select exactly one choice."""
    resolved = []
    for answer, indices in zip(answers, zip(*candidates.values(), strict=True), strict=True):
        matches = set(indices) - {None}
        if not matches:
            errors.add(answer.row, _format_no_match_error(answer, list(candidates)))
        elif len(matches) > 1:
            errors.add(answer.row, _format_ambiguity_error(answer, dict(zip(candidates, indices, strict=True))))
        resolved.append(matches.pop() if len(matches) == 1 else None)
    return resolved


def _appears_one_based(answers: list[RawAnswer], numbers: list[int | None]) -> bool:
    """Return whether no answer is 0 and other evidence also suggests one-based indices."""
    numeric = [(answer, number) for answer, number in zip(answers, numbers, strict=True) if number is not None]
    if not numeric or any(number == 0 for _, number in numeric):
        return False
    if 2 * len(numeric) < len(answers):
        # A few numerals among letters are choice labels too: ARC has both A to D and 1 to 4.
        letter_count = sum(_parse_letter(answer.value) is not None for answer in answers)
        return letter_count + len(numeric) == len(answers) and not any(answer.is_typed_index for answer, _ in numeric)
    if any(number == len(answer.choices) or answer.has_one_based_columns for answer, number in numeric):
        return True
    in_range = (isinstance(answer.value, str) and 0 < number < len(answer.choices) for answer, number in numeric)
    return len(numeric) >= _MIN_ONE_BASED_SAMPLE_SIZE and all(in_range)


def _matches_column_numbers(answers: list[RawAnswer], numbers: list[int | None]) -> bool:
    """Return whether the columns are numbered from 1 and some answer is the number of the last column."""
    is_numbered = None not in numbers and all(answer.has_one_based_columns for answer in answers)
    return is_numbered and any(number == len(answer.choices) for answer, number in zip(answers, numbers, strict=True))


def _parse_indices(answers: list[RawAnswer], answer_format: str) -> _Indices:
    pairs = zip(answers, map(_PARSERS[answer_format], answers), strict=True)
    return [index if index is not None and 0 <= index < len(answer.choices) else None for answer, index in pairs]


@functools.lru_cache(maxsize=1024, typed=True)
def _parse_number(value: Any, base_index: int = 0) -> int | None:
    match = re.fullmatch(r"\s*(-?\d{1,9})(?:[.,]0{1,2})?(?:[eE]\+?0+)?\s*", str(value))
    return int(match[1]) - base_index if match else None


@functools.lru_cache(maxsize=1024, typed=True)
def _parse_letter(value: Any) -> int | None:
    match = re.fullmatch(r"\s*\(?([a-z])[.)]?\s*", str(value).lower())
    return ord(match[1]) - ord("a") if match else None


def _find_choice_by_text(answer: RawAnswer) -> int | None:
    text = str(answer.value).strip()
    choices = [choice.strip() for choice in answer.choices]
    if text in choices:
        return choices.index(text)
    for normalize in (functools.partial(unicodedata.normalize, "NFC"), str.casefold, fold_text):
        indices = [index for index, choice in enumerate(choices) if normalize(choice) == normalize(text)]
        if len(indices) == 1:
            return indices[0]
    return None


_PARSERS: dict[str, Callable[[RawAnswer], int | None]] = {
    "index": lambda answer: _parse_number(answer.value),
    "index_from_1": lambda answer: _parse_number(answer.value, 1),
    "letter": lambda answer: _parse_letter(answer.value),
    "text": _find_choice_by_text,
}


def _format_one_based_error(answer: RawAnswer, index: int | None) -> str:
    cause = _format_no_match_error(answer, ["index"]) if index is None else f'"answer" is {answer.value}.'
    return (
        f"{cause} No answer is 0, so the indices appear to be one-based. "
        'Pass answer_format="index_from_1" if they are, or answer_format="index" if not.'
    )


def _format_no_match_error(answer: RawAnswer, formats: list[str]) -> str:
    count = len(answer.choices)
    if (number := _parse_number(answer.value)) is not None and formats[0].startswith("index"):
        first = int(formats[0] == "index_from_1")
        hint = "" if _find_choice_by_text(answer) is None else ' If it is a choice\'s text, pass answer_format="text".'
        return f'"answer" is {number}, but there are {count} choices, numbered {first} to {count - 1 + first}.{hint}'
    return f'"answer" is {format_value(answer.value)}, not the {" or ".join(formats)} of any of the {count} choices.'


def _format_ambiguity_error(answer: RawAnswer, indices: dict[str, int | None]) -> str:
    matches = {name: answer.choices[index] for name, index in indices.items() if index is not None}
    meanings = " and ".join(f"{format_value(choice)} as {name}" for name, choice in matches.items())
    options = " or ".join(f'answer_format="{name}"' for name in matches)
    return f'"answer" is {format_value(answer.value)}, which is ambiguous: it selects {meanings}. Pass {options}.'
