"""Reads CSV, TSV and workbook tables as strings, and detects the delimiter and the header row."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from evalcallbacks.data.readers import headerless
from evalcallbacks.data.readers.files import MAX_BYTES, MAX_ROWS, read_text
from evalcallbacks.data.readers.workbooks import Records, is_workbook, read_sheets
from evalcallbacks.errors import RowErrors, SetupError, format_value
from evalcallbacks.utils.text import normalize_column_name

DELIMITERS = ",;\t|"
#: The header must be within this many non-empty rows and this many characters.
HEADER_SEARCH_ROW_COUNT = 30
HEADER_SEARCH_LENGTH = 2**20


class Header(NamedTuple):
    """The location and CSV dialect of a header row."""

    known_name_count: int
    width: int
    row: int
    #: Empty for a workbook.
    delimiter: str
    #: A space follows each delimiter, so cells are stripped.
    is_padded: bool
    #: The table has no header, and `row` is its first row of data.
    is_data: bool = False


def read_table(
    path: str | Path,
    columns: Collection[str] = (),
    errors: RowErrors | None = None,
    *,
    allow_headerless: bool = False,
) -> list[tuple[int, dict[str, str]]]:
    """Return the rows below the header, keyed by normalized column name, with their spreadsheet row numbers.

    Args:
        path: The file. Empty rows and titles above the header are skipped.
        columns: Optional column names that distinguish the header from a title.
        errors: Collects the malformed rows. If None, they are raised in one `SetupError`.
        allow_headerless: If the first row is data, return it too, and key the rows by column index.
    """
    row_errors = errors or RowErrors(str(path))
    records: Iterable[tuple[int, list[str]]]
    if is_workbook(Path(path)):
        header, records = _select_sheet(Path(path), columns, allow_headerless)
    else:
        text = read_text(Path(path))
        header = find_header(Path(path), text, columns, allow_headerless=allow_headerless)
        records = _parse_records(text, header, row_errors) if header else []
    if header is None:
        return []
    body = dropwhile(lambda record: record[0] < header.row, records)
    if header.is_data:
        names = headerless.get_index_names(header.width)
    else:
        row, cells = next(body, (header.row, []))
        names = _parse_column_names(path, header.row, cells if row == header.row else [])
    rows = []
    for row, cells in body:
        if normalize_column_name(cells[0]) == names[0] and [normalize_column_name(cell) for cell in cells] == names:
            continue  # Concatenated files repeat the header.
        # In a workbook, a cell beyond the header is a note, never the remainder of a split cell.
        if (header.delimiter or header.is_data) and "".join(cells[header.width :]).strip():
            expected = "the other rows have" if header.is_data else "the header has columns"
            remedy = f"Quote cells that contain {header.delimiter!r}" if header.delimiter else "Add a header row"
            row_errors.add(row, f"more cells than {expected}. {remedy}.")
            continue
        cells += [""] * (len(names) - len(cells))
        rows.append((row, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
        if len(rows) > MAX_ROWS:
            raise SetupError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Split it.")
    if errors is None:
        row_errors.raise_if_any()
    return rows


def find_header(path: Path, text: str, columns: Collection[str], *, allow_headerless: bool = False) -> Header | None:
    """Return the row with the most names from `columns`, or else the first row of the most common width."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    candidates = []
    # The first delimiter wins a tie, as in a file with one column.
    for delimiter in "\t" * (".tsv" in path.name.lower()) + DELIMITERS:
        reader = csv.reader(io.StringIO(text[:HEADER_SEARCH_LENGTH]), delimiter=delimiter)
        records = ((row, cells) for row, cells in enumerate(reader, 1) if _get_width(cells))
        if first_rows := list(islice(records, HEADER_SEARCH_ROW_COUNT)):
            header = _select_header(first_rows, columns, delimiter, allow_headerless)
            width = min(_get_common_width(first_rows), header.width)
            candidates.append(((header.known_name_count, width, -header.row), header))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def create_csv_reader(lines: Iterable[str], header: Header) -> Any:
    """Return a strict `csv.reader` with the dialect of `header`."""
    return csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)


def _select_header(first_rows: Records, columns: Collection[str], delimiter: str, allow_headerless: bool) -> Header:
    known_names = {name for name in map(normalize_column_name, columns) if not name.isdigit()}
    common_width = _get_common_width(first_rows)
    wide_rows = {row: cells for row, cells in first_rows if 2 * _get_width(cells) > common_width}

    def get_other_rows(row: int) -> list[list[str]]:
        return [cells for other_row, cells in wide_rows.items() if other_row != row]

    def count_known_names(row: int, cells: list[str]) -> int:
        names = [normalize_column_name(cell).strip('"') for cell in cells[: _get_width(cells)]]
        count = len(known_names.intersection(names))
        # A data row may contain a known name, such as the choice "type".
        if not count or not allow_headerless or names[0] in known_names or headerless.ends_in_label_sequence(names):
            return count
        return 0 if headerless.ends_in_answer_label(names, get_other_rows(row)) else count

    counts = {row: count_known_names(row, cells) for row, cells in first_rows}
    row, cells = max(first_rows, key=lambda record: (counts[record[0]], _get_width(record[1]) >= common_width))
    cells = cells[: _get_width(cells)]
    is_padded = "".join(cells[1:]).startswith(" ")
    if allow_headerless and not counts[row] and headerless.resembles_data(cells, get_other_rows(row)):
        return Header(0, common_width, min(wide_rows), delimiter, is_padded, is_data=True)
    return Header(counts[row], len(cells), row, delimiter, is_padded)


def _select_sheet(path: Path, columns: Collection[str], allow_headerless: bool) -> tuple[Header | None, Records]:
    """Return the header and records of the one worksheet that contains a table. Others may contain notes."""
    sheets = read_sheets(path)
    if not sheets:
        return None, []
    headers = {
        title: _select_header(records[:HEADER_SEARCH_ROW_COUNT], columns, "", allow_headerless)
        for title, records in sheets.items()
    }
    # A sheet of notes may mention one known name, and has few columns.
    counts = {title: min(header.known_name_count, 2) for title, header in headers.items()}
    ranks = {title: (count, count > 1 or headers[title].width > 2) for title, count in counts.items()}
    titles = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    if len(titles) > 1:
        raise SetupError(f"{path}: the sheets {format_value(titles)} each contain a table. Hide or move all but one.")
    return headers[titles[0]], sheets[titles[0]]


def _get_common_width(records: Records) -> int:
    widths = Counter(_get_width(cells) for _, cells in records)
    return max(widths, key=lambda width: (widths[width], width))


def _get_width(cells: list[str]) -> int:
    return max((position for position, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _parse_records(text: str, header: Header, errors: RowErrors) -> Iterator[tuple[int, list[str]]]:
    """Yield the non-empty rows with their numbers."""
    lines = io.StringIO(text)
    reader = create_csv_reader(lines, header)
    row = 0
    while (start := lines.tell()) < len(text):
        row += 1
        try:
            cells = next(reader)
        except csv.Error:
            lines.seek(start)
            cells = lines.readline().rstrip("\n").split(header.delimiter)
            # Hand-written TSV has no quoting, so a quotation mark is part of the text.
            if header.delimiter != "\t" and row >= header.row:
                errors.add(row, 'a quotation mark is not closed. Inside a quoted cell, escape " as "".')
                continue
        if "".join(cells).strip():
            yield row, [cell.strip() for cell in cells] if header.is_padded else cells


def _parse_column_names(path: str | Path, row: int, cells: list[str]) -> list[str]:
    names = [normalize_column_name(cell) for cell in cells]
    if not any(names):
        raise SetupError(f"{path}, row {row}: the header cannot be parsed. Check its quotation marks.")
    for name, count in Counter(names).items():
        if name and count > 1:
            raise SetupError(f"{path}, row {row}: the header has {format_value(name)} twice. Rename or remove one.")
    return names
