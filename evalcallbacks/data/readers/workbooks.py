"""Reads Excel workbooks with every cell as a string. This module contains all private openpyxl access."""

import datetime
import io
import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from evalcallbacks.data.readers.files import read_bytes
from evalcallbacks.errors import SetupError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_WORKBOOK_BYTES = 128 * 2**20
#: Includes the empty cells and rows that precede a used one.
MAX_CELL_COUNT = 10_000_000

#: Non-empty rows with their one-based numbers.
Records = list[tuple[int, list[str]]]

_FORMULA_TAG = re.compile(rb"<(?:\w+:)?f[ >]")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_FORMAT_DECORATION = re.compile(r'\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]')
_NUMBER_FORMAT = re.compile(r"([^#0?@]*)([#,]*)(0+)(?:\.(0+))?([^#0?@,.E]*)")


class UnreliableCell(str):
    """A cell whose value may differ from what was entered. Using it raises an error that reports `cause`."""

    cause = ""

    def __format__(self, format_spec: str) -> str:
        raise ValueError(f"the cell contains {self.cause}")  # Called by templates.


def is_workbook(path: Path) -> bool:
    """Return whether `path` has an Excel suffix."""
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def read_sheets(path: Path) -> dict[str, Records]:
    """Return the visible worksheets that are not empty, by title."""
    data = read_bytes(path, MAX_WORKBOOK_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise SetupError(
                    f"{path} unpacks to more than {MAX_WORKBOOK_BYTES // 2**20} MiB, the limit for a workbook. "
                    'Save it as "CSV UTF-8".'
                )
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of each feature that it would not save
            sheets = {sheet.title: _read_records(path, sheet, data) for sheet in _load_sheets(data, data_only=True)}
    except SetupError:
        raise
    except Exception as error:  # openpyxl propagates whatever its zip and XML parsers raise
        raise SetupError(
            f"{path} cannot be read as a workbook ({type(error).__name__}). Save it again as .xlsx, without a password."
        ) from None
    return {title: records for title, records in sheets.items() if records}


def _load_sheets(data: bytes, data_only: bool) -> list[Any]:
    from openpyxl import load_workbook

    sheets: list[Any] = load_workbook(io.BytesIO(data), read_only=True, data_only=data_only).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs write incorrect dimensions, which would truncate the sheet.
    return [sheet for sheet in sheets if sheet.sheet_state == "visible"]


def _read_records(path: Path, sheet: Any, data: bytes) -> Records:
    with sheet._get_source() as source:  # Read-only mode has no public access to merged ranges.
        xml = source.read()
    formulas = _find_formulas(path, sheet.title, data) if _FORMULA_TAG.search(xml) else set()
    rows = {}
    for row, cells in _iterate_rows(path, sheet):
        texts = [_format_cell(cell, (row, index) in formulas) for index, cell in enumerate(cells)]
        if "".join(texts).strip():
            rows[row] = texts
    for reference in _MERGED_RANGE.findall(xml):
        _fill_merged_rows(rows, reference.decode())
    return list(rows.items())


def _iterate_rows(path: Path, sheet: Any) -> Iterator[tuple[int, Any]]:
    cell_count = 0
    for row, cells in enumerate(sheet.iter_rows(), 1):
        cell_count += len(cells) or 1
        if cell_count > MAX_CELL_COUNT:
            raise SetupError(
                f"{path}, sheet {sheet.title!r} spans more than {MAX_CELL_COUNT:,} cells, which is the limit. "
                'Delete unused rows and columns, or save it as "CSV UTF-8".'
            )
        yield row, cells


def _find_formulas(path: Path, title: str, data: bytes) -> set[tuple[int, int]]:
    """Return the row number and column index of each formula."""
    sheet = next(sheet for sheet in _load_sheets(data, data_only=False) if sheet.title == title)
    rows = _iterate_rows(path, sheet)
    return {(row, index) for row, cells in rows for index, cell in enumerate(cells) if cell.data_type == "f"}


def _fill_merged_rows(rows: dict[int, list[str]], reference: str) -> None:
    """A vertically merged cell applies to each of its rows, but only the first one stores the value."""
    from openpyxl.worksheet.cell_range import CellRange

    merged = CellRange(reference)
    index = merged.min_col - 1
    first_cells = rows.get(merged.min_row, [])
    if index >= len(first_cells):
        return
    for row in range(merged.min_row + 1, min(merged.max_row, next(reversed(rows))) + 1):
        if cells := rows.get(row):
            cells += [""] * (index + 1 - len(cells))
            cells[index] = first_cells[index]


def _format_cell(cell: Any, is_formula: bool) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        if is_formula and cell.data_type not in ("s", "str"):  # These types mean a computed empty string.
            return _mark_unreliable("=", "a formula without a stored value. Open the workbook in Excel and save it")
        return ""
    if cell.data_type == "e":
        return _mark_unreliable(value, f"the spreadsheet error {value}. Correct the formula")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float):
        return _format_number(value, cell.number_format)
    return _format_date(value, cell.number_format.replace("\\", "").lower())


def _format_number(value: float, number_format: str) -> str:
    """Apply a percent, currency, fraction or zero-padded format, but never round."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's precision: 0.1 + 0.2 is 0.3
    layout = _FORMAT_DECORATION.sub(r"\1", number_format.partition(";")[0]).strip()
    if "?/" in layout and math.isclose(fraction := Fraction(value).limit_denominator(999), value):
        return str(fraction)
    match = _NUMBER_FORMAT.fullmatch(layout)
    if match is None:
        return f"{number:f}"
    prefix, grouping, integer_zeros, decimal_zeros, suffix = match.groups("")
    magnitude = abs(number) * (100 if "%" in suffix else 1)
    integer_part, _, decimals = f"{magnitude:{',' if ',' in grouping else ''}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(len(decimal_zeros), "0")
    digits = integer_part.zfill(len(integer_zeros)) + (f".{decimals}" if decimals else "")
    return f"{'-' if number < 0 else ''}{prefix}{digits}{suffix}"


def _format_date(value: datetime.date | datetime.time | datetime.timedelta, number_format: str) -> str:
    text = str(value).removesuffix(" 00:00:00")
    if number_format.startswith("yyyy-mm-dd") or (isinstance(value, datetime.time) and number_format == "hh:mm:ss"):
        return text
    if isinstance(value, datetime.time) and number_format in ("h:mm", "hh:mm"):
        return f"{value.hour:0{number_format.index(':')}}:{value.minute:02}"
    hint = "possibly auto-converted from text such as 1/2. Format the cell as text and retype it"
    return _mark_unreliable(text, f"the date or time {text}, {hint}")


def _mark_unreliable(text: str, cause: str) -> UnreliableCell:
    cell = UnreliableCell(text)
    cell.cause = cause
    return cell
