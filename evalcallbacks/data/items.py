"""Loads items from any source, validates them, and returns dicts in the documented form.

A multiple-choice item has `context`, `choices` and `answer` (an index); a probe has `prompt` and its expectations.
Either may have `messages` instead of its text. `id`, `type`, `group` and `reference` are strings, or absent.
"""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evalcallbacks.data.choices import AnswerFormat, RawAnswer, parse_choices, resolve_answer_indices
from evalcallbacks.data.expectations import parse_expectations
from evalcallbacks.data.fields import (
    LABEL_FIELDS,
    PROMPT_FIELDS,
    Fields,
    find_choice_columns,
    get_known_columns,
    is_blank,
    map_fields,
    parse_list,
    parse_text,
)
from evalcallbacks.data.layouts import get_cloze_sentence, infer_positional_fields, validate_spreadsheet_answers
from evalcallbacks.data.readers.rows import Source, is_table, is_untyped, read_rows
from evalcallbacks.errors import InvalidRowError, RowErrors, SetupError, format_value
from evalcallbacks.schema import Row
from evalcallbacks.utils.io import suspend_garbage_collection

_INPUT_FIELDS = frozenset((*PROMPT_FIELDS, "messages"))


class _SourceRows(NamedTuple):
    source: Source
    rows: list[tuple[int, Any]]
    errors: RowErrors
    #: The caller's mapping, or the one inferred for a headerless table.
    fields: Fields | None


@suspend_garbage_collection()
def load_choice_items(
    source: Source, *, fields: Fields | None = None, answer_format: AnswerFormat | None = None
) -> list[Row]:
    """Load multiple-choice items. Raises one `SetupError` that lists the invalid rows."""
    return _build_choice_items(_read_source(source, fields), answer_format)


@suspend_garbage_collection()
def load_probe_items(source: Source, *, fields: Fields | None = None, need_expectation: bool = True) -> list[Row]:
    """Load generation items. With `need_expectation=False`, a prompt or a plain string is a valid item."""
    return _build_probe_items(_read_source(source, fields), need_expectation, use_answer=need_expectation)


def load_items(source: Source, *, fields: Fields | None = None, answer_format: AnswerFormat | None = None) -> list[Row]:
    """Load multiple-choice items if the first row has choices, and otherwise probes with optional expectations."""
    return load_numbered_items(source, fields=fields, answer_format=answer_format)[0]


@suspend_garbage_collection()
def load_numbered_items(
    source: Source, *, fields: Fields | None = None, answer_format: AnswerFormat | None = None
) -> tuple[list[Row], list[int]]:
    """Return the items of `load_items` and their row numbers."""
    source_rows = _read_source(source, fields)
    try:
        first_item = map_fields(source_rows.rows[0][1], source_rows.fields) if source_rows.rows else {}
        has_choices = "choices" in first_item or bool(find_choice_columns(tuple(first_item))[0])
    except InvalidRowError:
        has_choices = False
    if has_choices:
        items = _build_choice_items(source_rows, answer_format)
    else:
        items = _build_probe_items(source_rows, need_expectation=False, use_answer=True)
    return items, [row for row, _ in source_rows.rows]


def _read_source(source: Source, fields: Fields | None) -> _SourceRows:
    rows, errors = read_rows(source, get_known_columns(fields))
    if fields is None:
        fields = infer_positional_fields([record for _, record in rows], errors.source)
    return _SourceRows(source, rows, errors, fields)


def _build_choice_items(source_rows: _SourceRows, answer_format: AnswerFormat | None) -> list[Row]:
    answers: list[RawAnswer] = []
    items = _parse_rows(source_rows, "context", lambda row, item: answers.append(parse_choices(row, item)))
    for item, index in zip(items, resolve_answer_indices(answers, answer_format, source_rows.errors), strict=True):
        item["answer"] = index
    source_rows.errors.raise_if_any()
    return items


def _build_probe_items(source_rows: _SourceRows, need_expectation: bool, use_answer: bool) -> list[Row]:
    items_by_row: dict[int, Row] = {}

    def parse_item(row: int, item: Row) -> None:
        parse_expectations(item, required=need_expectation, use_answer=use_answer)
        items_by_row[row] = item

    items = _parse_rows(source_rows, "prompt", parse_item, allow_strings=not need_expectation)
    if is_table(source_rows.source):
        validate_spreadsheet_answers(items_by_row, source_rows.errors)
    source_rows.errors.raise_if_any()
    return items


def _parse_rows(
    source_rows: _SourceRows, text_field: str, parse_item: Callable[[int, Row], None], allow_strings: bool = False
) -> list[Row]:
    """Parse the fields that all items have, then call `parse_item(row, item)` for the task-specific ones."""
    source, rows, errors, fields = source_rows
    items = []
    empty_rows = []
    is_tabular = is_table(source)
    for row, record in rows:
        try:
            item = map_fields({text_field: record} if allow_strings and isinstance(record, str) else record, fields)
            _parse_prompt(item, text_field, is_mapped=fields is not None)
            _parse_labels(item)
            parse_item(row, item)
        except InvalidRowError as error:
            errors.add(row, (is_tabular and _describe_single_cell_row(record)) or error)
            continue
        items.append(item)
        text = item.get(text_field)
        if is_tabular and text and text[0].isspace() and "\n" not in text:  # Invisible in a cell, but changes tokens.
            item[text_field] = text = text.lstrip()
        if text == "":
            empty_rows.append(row)
    if empty_rows and is_untyped(source):  # In these formats an empty value is usually unintended.
        if text_field != "context" or len(empty_rows) < len(items):
            for row in empty_rows:
                errors.add(row, f'"{text_field}" is empty.')
        elif not callable(fields):
            raise SetupError(
                f'{errors.source}: "context" is empty in every row. '
                'If the choices are complete texts, pass fields=lambda row: row | {"context": ""}.'
            )
    _normalize_type_labels(items)
    causes = {cause for _, cause in errors.entries}
    if not items and len(causes) == 1 and len(errors.entries) > 1:
        raise SetupError(f"{errors.source}, row {errors.entries[0][0]} and every row after it: {causes.pop()}")
    return items


def _describe_single_cell_row(cells: Row) -> str | None:
    values = [cell for cell in cells.values() if cell.strip()]
    if len(values) == 1 and len(cells) > 3:
        return f"the row contains only {format_value(values[0])}. Fill in its other cells, or delete it."
    return None


def _normalize_type_labels(items: list[Row]) -> None:
    """Replace variants of a `type` label, such as `Cause.` and `cause`, with the most frequent one."""
    labels_by_key: dict[str, str] = {}
    canonical_labels = {
        label: labels_by_key.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        for label, _ in Counter(item["type"] for item in items if "type" in item).most_common()
    }
    for item in items if len(labels_by_key) < len(canonical_labels) else ():
        if "type" in item:
            item["type"] = canonical_labels[item["type"]]


def _parse_prompt(item: Row, field: str, is_mapped: bool) -> None:
    """Store the model input in `item[field]` or `item["messages"]`, whichever field the source uses for it."""
    if _INPUT_FIELDS.intersection(item) == {field} and isinstance(item[field], str):
        parse_text(item[field], field)
        return
    messages = item.pop("messages", None)
    present = [name for name in PROMPT_FIELDS if isinstance(item.get(name), str) or not is_blank(item.get(name))]
    filled = [name for name in present if not is_blank(item[name])]
    if not is_blank(messages):
        if field in filled:
            raise InvalidRowError(f'"messages" and "{field}" are both given. Remove one.')
        item.pop(field, None)
        item["messages"] = _parse_messages(messages)
    elif len(filled) > 1 and field not in filled:
        raise InvalidRowError(f'"{filled[0]}" and "{filled[1]}" are both given. Map one to "{field}" with `fields`.')
    elif not present and (null_name := next((name for name in (field, *PROMPT_FIELDS) if name in item), None)):
        raise InvalidRowError(f'"{null_name}" must be text, got {item[null_name]}.')
    elif not present and field == "context" and (sentence := get_cloze_sentence(item)):
        item[field] = parse_text(sentence, "sentence")
    elif not present:
        raise InvalidRowError(f'"{field}" is missing from {format_value(list(item))}. Rename a field, or use `fields`.')
    else:
        name = field if field in filled else (filled or present)[0]
        item[field] = parse_text(item[name], name)
        if field == "context" and "prompt" in item:  # Only probes have a "prompt".
            prompt = item.pop("prompt")
            if "prompt" in filled and name != "prompt" and prompt != item[field] and not is_mapped:
                raise InvalidRowError('"context" and "prompt" are both given. Map one to "context" with `fields`.')


def _parse_messages(value: Any) -> list[Row]:
    turns = parse_list(value, "messages", None)
    if not turns or not all(isinstance(turn, Mapping) and {"role", "content"} <= turn.keys() for turn in turns):
        raise InvalidRowError(f'"messages" must list turns with "role" and "content", got {format_value(value)}.')
    messages = [dict(turn) for turn in turns]
    for message in messages:
        message["role"] = parse_text(message["role"], "role").strip().lower()
        message["content"] = parse_text(message["content"], "content")
    if not any(message["role"] == "user" for message in messages):
        raise InvalidRowError('"messages" has no turn whose "role" is "user".')
    return messages


def _parse_labels(item: Row) -> None:
    for field in LABEL_FIELDS:
        if field in item:
            item[field] = parse_text(item[field], field).strip()
            if not item[field]:
                del item[field]
    if "reference" in item:
        item["reference"] = parse_text(item["reference"], "reference")
        if not item["reference"].strip():
            del item["reference"]
