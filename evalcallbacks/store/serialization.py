"""Reads and writes versioned JSON documents that pandas can load as tables.

Strict JSON has no NaN, infinity or lone surrogate. Such a value is replaced by null or an escaped string, and is listed
with its key path under "exact". Any JSON parser can then read the file, and `read_document` is lossless.
"""

import functools
import inspect
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Row
from evalcallbacks.utils.io import write_atomically

VERSION = 1

KeyPath = tuple[str | int, ...]
EscapedValues = list[tuple[KeyPath, str]]


def write_document(path: Path, header: Row, rows: list[Row] | None = None, float_columns: Sequence[str] = ()) -> None:
    """Atomically write `header`, and `rows` in the layout of `pandas.read_json(orient="table")`."""
    escaped_values: EscapedValues = []
    document = {"format": "evalcallbacks", "version": VERSION, **_encode_value(header, (), escaped_values)}
    if rows is not None:
        columns = dict.fromkeys([*float_columns, *(rows[0] if rows else ()), *sorted(set().union(*rows), key=str)])
        fields = [
            {"name": _escape_surrogates(str(name)), "type": "number" if name in float_columns else "any"}
            for name in columns
        ]
        document |= {"schema": {"fields": fields}, "data": _encode_rows(rows, escaped_values)}
    write_atomically(path, orjson.dumps(document | {"exact": escaped_values}))


def read_document(path: Path) -> Row:
    """Return the header that `write_document` wrote, with the rows under "data"."""
    try:
        document: Row = orjson.loads(path.read_bytes())
        if document["version"] <= VERSION:
            for (*parent_keys, key), value in document.pop("exact"):
                functools.reduce(operator.getitem, parent_keys, document)[key] = json.loads(value)
            return document
    except (ValueError, LookupError, TypeError) as error:
        raise make_corrupt_file_error(path, error) from error
    raise SetupError(
        f"{path}: written in format version {document['version']}, but this release reads up to {VERSION}. "
        "Upgrade evalcallbacks."
    )


def select_fields(constructor: Callable[..., Any], fields: Mapping[str, Any]) -> Row:
    """Return the entries of `fields` that `constructor` accepts, ignoring any that a later release added."""
    return {name: fields[name] for name in inspect.signature(constructor).parameters if name in fields}


def make_corrupt_file_error(path: Path, cause: Exception) -> SetupError:
    """Return the error for a stored file that cannot be parsed."""
    return SetupError(f"{path}: cannot parse the file ({type(cause).__name__}: {cause}). Restore it or delete it.")


def to_strict_json(data: Any, *, indent: bool = False) -> str:
    r"""Serialize `data` as strict ASCII JSON, with null for NaN and infinity.

    >>> to_strict_json({"score": math.nan, "text": "é"})
    '{"score": null, "text": "\\u00e9"}'
    """
    return json.dumps(_encode_value(data, (), []), indent=2 if indent else None)


def _encode_rows(rows: list[Row], escaped_values: EscapedValues) -> Any:
    """Encode `rows` with orjson, and fall back to Python only for the rows that need escaping."""
    return _try_encode_natively(rows) or [
        _try_encode_natively(row) or _encode_value(row, ("data", index), escaped_values)
        for index, row in enumerate(rows)
    ]


def _try_encode_natively(data: Any) -> orjson.Fragment | None:
    try:
        text = orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        return None
    return None if b"null" in text else orjson.Fragment(text)  # orjson writes NaN and infinity as null.


def _encode_value(value: Any, key_path: KeyPath, escaped_values: EscapedValues) -> Any:
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        placeholder = None
    elif isinstance(value, str):
        if (placeholder := _escape_surrogates(value)) == value:
            return placeholder
    elif value is None or isinstance(value, int):
        if value is None or abs(value) < 2**63:
            return value
        placeholder = str(value)
    elif isinstance(value, Mapping):
        entries = ((_escape_surrogates(str(key)), entry) for key, entry in value.items())
        return {key: _encode_value(entry, (*key_path, key), escaped_values) for key, entry in entries}
    elif isinstance(value, list | tuple | set):
        return [_encode_value(entry, (*key_path, index), escaped_values) for index, entry in enumerate(value)]
    else:
        return _encode_value(value.tolist() if hasattr(value, "tolist") else str(value), key_path, escaped_values)
    escaped_values.append((key_path, json.dumps(value)))
    return placeholder


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
