"""Writes and reads rating spreadsheets (XLSX and CSV). Completions are escaped against formula injection."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from evalcallbacks.audit.ratings import Grades, Sample, parse_grade
from evalcallbacks.data.readers.tables import read_table
from evalcallbacks.data.readers.workbooks import read_sheets
from evalcallbacks.errors import InvalidRowError, RowErrors, SetupError, format_value
from evalcallbacks.tasks.judge.prompt import SCALE, Rubric
from evalcallbacks.utils.io import write_atomically
from evalcallbacks.utils.text import escape_control_characters, normalize_column_name

TEXT_COLUMNS = ("sample", "prompt", "completion")
# An application that expects semicolons splits quoted cells, so a cell can also start after ";" or a newline.
_FORMULA_START = re.compile(r"""(^|[\n;])(?=[ "]*[-=+@])|^(?= *\d)""")


def write_sheet(path: Path, samples: Sequence[Sample], rubric: Rubric, grades: Mapping[str, Grades]) -> None:
    """Write one row per sample, prefilled with `grades` by sample id. The suffix of `path` selects the format."""
    rows: list[list[str | float | None]] = [[*TEXT_COLUMNS, *rubric]]
    for sample in samples:
        texts = [_escape_text(sample.prompt), _escape_text(sample.completion)]
        rows.append([sample.id, *texts, *map(grades.get(sample.id, {}).get, rubric)])
    write_atomically(path, _encode_workbook(rows, rubric) if _is_workbook(path) else _encode_csv(rows))


def read_sheet(path: Path, rubric: Rubric, sample_ids: Collection[str]) -> dict[str, Grades]:
    """Return the grades by sample id, for the rows that have any. Rows may have been reordered or deleted."""
    columns = ["sample", *map(normalize_column_name, rubric)]
    table = _read_workbook(path) if _is_workbook(path) else read_table(path, [*TEXT_COLUMNS, *rubric])
    if missing := [name for name in columns if not table or name not in table[0][1]]:
        raise SetupError(f"{path}: column {missing[0]!r} is missing or has no rows. Keep the original header.")
    ratings: dict[str, Grades] = {}
    errors = RowErrors(str(path))
    for row_number, cells in table:
        sample_id = cells["sample"].strip().lower()
        texts = {axis: text for axis in rubric if (text := cells[normalize_column_name(axis)].strip())}
        try:
            if texts and sample_id not in sample_ids:
                hint = "Delete the row, or select the run that the sheet was written for."
                raise InvalidRowError(f"{format_value(sample_id)} is not a sample of this run and task. {hint}")
            grades = {axis: _parse_cell(axis, text) for axis, text in texts.items()}
            if grades and ratings.setdefault(sample_id, grades) != grades:
                raise InvalidRowError(f"{sample_id} has different grades in an earlier row. Delete one of the rows.")
        except InvalidRowError as error:
            errors.add(row_number, error)
    errors.raise_if_any()
    return ratings


def _parse_cell(axis: str, text: str) -> float:
    try:
        return parse_grade(text)
    except InvalidRowError as error:
        raise InvalidRowError(f'in "{axis}", {error} Correct the value or leave the cell empty.') from None


def _is_workbook(path: Path) -> bool:
    if path.suffix.lower() not in (".xlsx", ".csv") and not (path.exists() and path.suffix.lower() in (".tsv", ".txt")):
        raise SetupError(f"{path}: a sheet must be .xlsx or .csv. Save it in one of these formats.")
    return path.suffix.lower() == ".xlsx"


def _escape_text(text: str) -> str:
    """Escape control characters, and replace U+FFFE and U+FFFF, which are invalid in XML."""
    return re.sub("[\ufffe\uffff]", "\ufffd", escape_control_characters(text, keep_lines=True))


def _encode_csv(rows: Sequence[Sequence[object]]) -> bytes:
    """CSV has no cell types, so text that would parse as a formula or a number gets a leading apostrophe."""
    buffer = io.StringIO()
    escaped = ([_FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows(escaped)
    return buffer.getvalue().encode("utf-8-sig")


def _encode_workbook(rows: Sequence[Sequence[object]], rubric: Rubric) -> bytes:
    from openpyxl import Workbook
    from openpyxl.styles import Alignment

    workbook = Workbook()
    ratings_sheet = workbook.worksheets[0]
    ratings_sheet.title = "ratings"
    ratings_sheet.freeze_panes = "A2"
    rubric_rows = [("scale", SCALE), *((axis, _escape_text(description)) for axis, description in rubric.items())]
    for sheet, sheet_rows in ((ratings_sheet, rows), (workbook.create_sheet("rubric"), rubric_rows)):
        for row in sheet_rows:
            sheet.append(list(row))
        for column, width in {"A": 14, "B": 45, "C": 70}.items():
            sheet.column_dimensions[column].width = width
        for cell in (cell for cells in sheet.iter_rows() for cell in cells if isinstance(cell.value, str)):
            cell.data_type = "s"  # Otherwise text that starts with "=" is saved as a formula.
            cell.quotePrefix = True  # Keeps the cell as text after an edit.
            cell.alignment = Alignment(wrap_text=True, vertical="top")
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _read_workbook(path: Path) -> list[tuple[int, dict[str, str]]]:
    for records in read_sheets(path).values():
        for index, (_, cells) in enumerate(records):
            if "sample" in (names := [normalize_column_name(cell) for cell in cells]):
                return [(row, dict(zip_longest(names, cells, fillvalue=""))) for row, cells in records[index + 1 :]]
    return []
