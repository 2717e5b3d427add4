"""Reads JSON and JSON Lines. The content determines the format, because tools save both as `.json`."""

import json
import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

from evalcallbacks.data.readers.files import MAX_DEPTH, MAX_ROWS, read_text
from evalcallbacks.errors import InvalidRowError, RowErrors, SetupError, format_value

DEPTH_LIMIT_MESSAGE = f"nested more than {MAX_DEPTH} levels deep, which is the limit."

#: An array or a multi-line object, optionally after a comment. Any other text is parsed as JSON Lines.
_DOCUMENT_START = re.compile(r"\s*+(?:[/#`].*\n\s*+)?(?:\[|(?:\{|\{.*[\[{])[ \t]*\n)")


def read_json(path: Path, errors: RowErrors) -> list[tuple[int, Any]]:
    """Return the rows, numbered by line for JSON Lines and by array position otherwise."""
    text = read_text(path)
    try:
        return list(enumerate(extract_rows(_parse_json(text)), 1))
    except InvalidRowError as error:
        if _DOCUMENT_START.match(text):
            raise SetupError(f"{path}: {error}") from None
    if text.count("\n") > 2 * MAX_ROWS:
        raise SetupError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Split it.")
    rows = []
    for row, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows.append((row, _parse_json(line)))
        except InvalidRowError as error:
            errors.add(row, error)
    return rows


def extract_rows(document: Any) -> list[Any]:
    """Return the document if it is a list, or its only list of mappings, as in `{"items": [...]}`."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and "messages" not in document:
        lists = [value for value in document.values() if isinstance(value, list) and value and type(value[0]) is dict]
        if len(lists) == 1:
            return lists[0]
    return [document]


def _parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise InvalidRowError(DEPTH_LIMIT_MESSAGE) from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        excerpt = format_value(text[max(error.pos - 20, 0) : error.pos + 20].strip())
        raise InvalidRowError(f"not valid JSON at {line}column {error.colno}, near {excerpt}: {error.msg}.") from None
    except ValueError:
        raise InvalidRowError("a number has too many digits. Quote it.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise InvalidRowError(DEPTH_LIMIT_MESSAGE)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for child in chain.from_iterable(children) if type(child) in (dict, list)]
    return bool(level)


def _build_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise InvalidRowError(f"{format_value(Counter(key for key, _ in pairs).most_common(1)[0][0])} is given twice.")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_build_mapping)
