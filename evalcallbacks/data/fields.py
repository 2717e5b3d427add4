"""Maps source columns to the standard field names, and converts field values to strings and lists."""

import ast
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalcallbacks.data.readers.workbooks import UnreliableCell
from evalcallbacks.errors import InvalidRowError, SetupError, format_value
from evalcallbacks.schema import Row
from evalcallbacks.utils.text import normalize_column_name

#: Maps each standard field to a dotted source path or a list of paths. Alternatively, a function from row to item.
Fields = dict[str, str | list[str]] | Callable[[Row], Row]

PROMPT_FIELDS = ("context", "prompt", "question")
EXPECTATION_FIELDS = ("expect", "expect_exact", "expect_keywords", "expect_regex", "expect_answer")
LABEL_FIELDS = ("id", "type", "group")
STANDARD_FIELDS = frozenset(
    (*PROMPT_FIELDS, *EXPECTATION_FIELDS, *LABEL_FIELDS, "messages", "choices", "answer", "reference")
)

_CHOICE_COLUMN = re.compile(r"(?:choice|option|answer|ending)_?(\d{1,3}|[a-z])|\(?([a-z])[.)]?")


class CaseInsensitiveRow(dict[str, Any]):
    """A row whose lookups fall back to normalized column names, so that `Choice 1` finds `choice_1`."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if normalize_column_name(str(key)) == normalize_column_name(str(name)):
                return value
        raise KeyError(name)


def get_known_columns(fields: Fields | None) -> set[str]:
    """Return the column names that identify a table's header row."""
    if fields is not None and not callable(fields) and not isinstance(fields, Mapping):
        raise SetupError(f"fields must be a function or a dict from field name to column, got {format_value(fields)}.")
    sources = fields.values() if isinstance(fields, Mapping) else ()
    path_lists = ([source] if isinstance(source, str | int) else source for source in sources)
    return {*STANDARD_FIELDS, *(str(path) for paths in path_lists for path in paths)}


def map_fields(row: Any, fields: Fields | None) -> Row:
    """Return a copy of `row` with the standard field names. Other fields are kept for templates and checks."""
    if type(row) is not dict and not isinstance(row, Mapping):
        raise InvalidRowError(f"an item must be a mapping of fields, got {format_value(row)}.")
    if callable(fields):
        try:
            row = dict(fields(CaseInsensitiveRow(row)))
        except Exception as error:
            raise InvalidRowError(f"the `fields` function failed: {error!r}.") from error
    item = dict(zip(_normalize_keys(tuple(row)), row.values(), strict=True))
    if fields and not callable(fields):
        for field, source in fields.items():
            is_path = isinstance(source, str | int)
            value = _resolve_path(row, str(source)) if is_path else [_resolve_path(row, str(path)) for path in source]
            item[normalize_column_name(field)] = value
    return item


@functools.lru_cache(maxsize=256)
def _normalize_keys(keys: tuple[Any, ...]) -> list[str]:
    names = [name if (name := normalize_column_name(key)) in STANDARD_FIELDS else key for key in map(str, keys)]
    if len(set(names)) < len(names):
        raise InvalidRowError(f"{format_value(max(names, key=names.count))} is given twice, in two spellings.")
    return names


def _resolve_path(row: Mapping[str, Any], path: str) -> Any:
    value: Any = row
    try:
        for name in [path] if path in row else path.split("."):
            value = CaseInsensitiveRow(value)[name] if isinstance(value, Mapping) else value[int(name)]
    except LookupError, TypeError, ValueError:
        names = format_value(list(row))
        raise InvalidRowError(f"`fields` refers to {format_value(path)}, but the row has only {names}.") from None
    return value


@functools.lru_cache(maxsize=256)
def find_choice_columns(keys: tuple[str, ...]) -> tuple[list[str], bool]:
    """Return the keys that each contain one choice, in order, and whether they are numbered from 1."""
    groups: dict[tuple[str, bool], dict[int, str]] = {}
    for key in keys:
        if match := _CHOICE_COLUMN.fullmatch(normalize_column_name(key)):
            label = match[1] or match[2]
            prefix = match[0][:6] if match[1] else ""
            index = int(label) if label.isdigit() else ord(label) - ord("a")
            groups.setdefault((prefix, label.isdigit()), {})[index] = key
    candidates = [(group, columns) for group, columns in groups.items() if len(columns) > 1 and min(columns) <= 1]
    if len(candidates) != 1:
        return [], False
    (_, is_numeric), columns = candidates[0]
    first_index = min(columns) if is_numeric else 0
    if len(columns) <= max(columns) - first_index:
        names = format_value(list(columns.values()))
        raise InvalidRowError(f"the choice columns {names} are not consecutive. Map them with `fields`.")
    return [columns[index] for index in sorted(columns)], first_index == 1


def is_blank(value: Any) -> bool:
    """Return whether `value` is None, whitespace, or the NaN that pandas uses for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def parse_text(value: Any, field: str) -> str:
    """Convert `value` to a string, or raise an `InvalidRowError` that names `field`."""
    if isinstance(value, str):
        if type(value) is UnreliableCell:
            raise InvalidRowError(f'"{field}" contains {value.cause}.')
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise InvalidRowError(f'"{field}" contains a lone surrogate: {format_value(value)}.')
        return value
    value = to_python_value(value)
    if is_blank(value):
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise InvalidRowError(f'"{field}" must be text, got {format_value(value)}.')


def parse_list(value: Any, field: str, separator: re.Pattern[str] | None) -> Sequence[Any]:
    """Convert `value` to a list. A string is parsed as a JSON or Python list, or split at `separator`."""
    value = to_python_value(value)
    if isinstance(value, list | tuple):
        return value
    text = parse_text(value, field).strip()
    if not (text.startswith("[") and text.endswith("]")):
        return [part for part in (separator.split(text) if separator else [text]) if part]
    try:
        return list(json.loads(text, parse_int=str, parse_float=str))
    except ValueError, RecursionError:
        pass
    try:
        # Require a round trip: NumPy's ['a' 'b'] would otherwise be parsed as ['ab'].
        if repr(parsed := ast.literal_eval(text)).replace(" ", "") == text.replace(" ", ""):
            return list(parsed)
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        pass
    raise InvalidRowError(f'"{field}" is {format_value(text)}, not a list. Write it as ["one", "two"] or as one|two.')


def to_python_value(value: Any) -> Any:
    """Convert a NumPy array or scalar to its Python equivalent."""
    return value.tolist() if hasattr(value, "tolist") else value
