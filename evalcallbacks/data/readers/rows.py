"""Reads numbered rows from an item source: a file of any supported format, or an iterable."""

import os
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from evalcallbacks.data.readers.files import JSON_SUFFIXES, MAX_ROWS, get_format_suffix
from evalcallbacks.data.readers.json_rows import read_json
from evalcallbacks.data.readers.tables import read_table
from evalcallbacks.data.readers.workbooks import WORKBOOK_SUFFIXES
from evalcallbacks.data.readers.yaml_rows import read_yaml
from evalcallbacks.errors import RowErrors, SetupError

Source = str | Path | Iterable[Any]

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOK_SUFFIXES)


def get_file_stem(source: Source | None) -> str | None:
    """Return the file name without its format suffix, or None if `source` is not a path.

    >>> get_file_stem("sets/quiz.v2.jsonl.gz")
    'quiz.v2'
    """
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem


def is_table(source: Source) -> bool:
    """Return whether `source` is a delimited text file or a workbook."""
    return isinstance(source, str | os.PathLike) and get_format_suffix(Path(source)) in _TABLE_SUFFIXES


def is_untyped(source: Source) -> bool:
    """Return whether `source` is read as strings only, so that empty and missing values are indistinguishable."""
    return isinstance(source, str | os.PathLike) and get_format_suffix(Path(source)) not in JSON_SUFFIXES


def read_rows(source: Source, columns: Collection[str] = ()) -> tuple[list[tuple[int, Any]], RowErrors]:
    """Return the rows with their one-based numbers, and the parse errors. `columns` identify a table's header."""
    if isinstance(source, str | os.PathLike):
        errors = RowErrors(os.fspath(source))
        rows = _read_file(Path(source).expanduser(), columns, errors)
    else:
        errors = RowErrors("items")
        rows = list(enumerate(islice(_convert_to_iterable(source), MAX_ROWS + 1), 1))
    if len(rows) > MAX_ROWS:
        raise SetupError(f"{errors.source} has more than {MAX_ROWS:,} rows, which is the limit. Use a subset.")
    if not rows and not errors.entries:
        raise SetupError(f"{errors.source} is empty: a task needs at least one item.")
    return rows, errors


def _read_file(path: Path, columns: Collection[str], errors: RowErrors) -> list[tuple[int, Any]]:
    suffix = get_format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return read_json(path, errors)
    if suffix in (".yaml", ".yml"):
        return read_yaml(path)
    if suffix in _TABLE_SUFFIXES:
        return read_table(path, columns, errors, allow_headerless=True)
    raise SetupError(f"{path}: unsupported item file format. Save it as .jsonl, .json, .yaml, .csv, .tsv or .xlsx.")


def _convert_to_iterable(source: Any) -> Iterable[Any]:
    if hasattr(source, "iterrows"):  # A pandas DataFrame iterates over its column names.
        return list(source.to_dict("records"))
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise SetupError(
            f"items must be a path or an iterable of dicts, got {type(source).__name__}. "
            "Wrap a single item in a list; for a dataset, select one split."
        )
    return source
