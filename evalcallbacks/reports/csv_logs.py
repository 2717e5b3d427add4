"""Reads curves from a CSV file: wide or long format, Lightning's metrics.csv, or a TensorBoard export."""

import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from evalcallbacks.data.readers.tables import read_table
from evalcallbacks.errors import RowErrors, SetupError, format_value
from evalcallbacks.reports.external_logs import LoggedRun

#: Candidate names of the step column, in order of precedence.
STEP_NAMES = (
    *("step", "steps", "global_step", "trainer/global_step", "_step"),
    *("iteration", "iter", "tokens", "epoch", "checkpoint"),
)
#: Columns that identify a curve, even if their cells are numeric.
LABEL_NAMES = ("run", "model", "name", "version", "seed", "size", "benchmark", "task", "split", "tag", "metric", "key")
_IGNORED = re.compile(r"(wall_)?time(stamp)?|date|notes?|comments?|unnamed.*|index|#|.*_(min|max)")
_MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none", "no log"}
_SUFFIXES = {"%": "e-2", "k": "e3", "K": "e3", "M": "e6", "B": "e9"}

NumberedRows = list[tuple[int, dict[str, str]]]
Parser = Callable[[str], float | None]


def read_csv_runs(path: Path) -> list[LoggedRun]:
    """Read one run per combination of label values, with one scalar per numeric column."""
    table = read_table(path, columns=(*STEP_NAMES, *LABEL_NAMES, "value", "score"))
    names = list(table[0][1]) if table else []
    if len(table) > 1 and _normalize_label(table[-1][1][names[0]]) in ("total", "totals", "sum"):
        table.pop()
    step_name = next((name for name in STEP_NAMES if name in names), None)
    if step_name is None:
        problem = f"its columns are {', '.join(map(format_value, names))}" if names else "it has no rows"
        raise SetupError(f'{path}: {problem}. A "step" column and at least one score column are required.')
    labels, scores = _classify_columns(table, [name for name in names if name != step_name])
    parse = _select_number_parser(path, table, step_name, scores)
    # A logger repeats steps after a resume, and the later row is valid. In other files a duplicate step is an error.
    from_logger = not labels and ("wall_time" in names or "epoch" in names or path.name == "metrics.csv")
    errors = RowErrors(str(path))
    runs = dict[str, LoggedRun]()
    for row_number, row in table:
        if (step := parse(row[step_name])) is None or not _is_step(step):
            errors.add(row_number, f"the {step_name} {format_value(row[step_name])} is not an integer >= 0.")
            continue
        if empty_labels := [name for name in labels if not row[name].strip()]:
            errors.add(
                row_number, f"{format_value(empty_labels[0])} is empty, but a label column needs a value in every row."
            )
            continue
        label = "/".join(row[name].strip() for name in labels) or (path.stem if scores == ["value"] else "")
        scalars = runs.setdefault(_normalize_label(label), LoggedRun(label)).scalars
        for name in (name for name in scores if not _is_missing(row[name])):
            values = scalars.setdefault(name, {})
            value = parse(row[name])
            if value is None:
                errors.add(row_number, f"{format_value(name)} is {format_value(row[name])}, which is not a number.")
            elif from_logger or math.isnan(value) or values.get(int(step), value) == value:
                values[int(step)] = value
            else:
                errors.add(row_number, f'duplicate {format_value(name)} at step {step:,.0f}. Add a "run" column.')
    errors.raise_if_any()
    return list(runs.values())


def _classify_columns(table: NumberedRows, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the label and score columns. Text that is constant or mostly unique, like a file name, is no label."""
    labels = []
    scores = []
    for name in names:
        cells = [row[name] for _, row in table if not _is_missing(row[name])]
        if not cells or _IGNORED.fullmatch(name):
            continue
        numeric_count = sum(
            _parse_decimal_point(cell) is not None or _parse_decimal_comma(cell) is not None for cell in cells[:100]
        )
        if name not in LABEL_NAMES and 2 * numeric_count >= len(cells[:100]):
            scores.append(name)
        elif name in LABEL_NAMES or (len(cells) == len(table) and 1 < len(set(cells)) <= len(cells) / 2):
            labels.append(name)
    return sorted(labels, key=lambda name: LABEL_NAMES.index(name) if name in LABEL_NAMES else -1), scores


def _normalize_label(label: str) -> str:
    """Normalize case, whitespace and trailing periods, so that variants of a label map to one curve.

    >>> _normalize_label("Small\N{NO-BREAK SPACE}model./PIQA")
    'small model/piqa'
    """
    parts = unicodedata.normalize("NFKC", label).casefold().split("/")
    return "/".join(" ".join(part.split()).rstrip(".") for part in parts)


def _select_number_parser(path: Path, table: NumberedRows, step_name: str, scores: list[str]) -> Parser:
    """Return the parser, for decimal points or decimal commas, that fails on fewer cells."""
    cells = [(row_number, row[name]) for row_number, row in table for name in scores if not _is_missing(row[name])]
    ambiguous = [(row_number, cell) for row_number, cell in cells if "," in cell]
    if not ambiguous and all(_is_step(_parse_decimal_point(row[step_name])) for _, row in table):
        return _parse_decimal_point

    def count_failures(parse: Parser) -> int:
        invalid_steps = sum(not _is_step(parse(row[step_name])) for _, row in table)
        return invalid_steps + sum(parse(cell) is None for _, cell in cells)

    point_failures = count_failures(_parse_decimal_point)
    comma_failures = count_failures(_parse_decimal_comma)
    if ambiguous and point_failures == comma_failures == 0:
        row_number, cell = ambiguous[0]
        problem = f"the comma in {format_value(cell)} may be a decimal or thousands separator"
        raise SetupError(f"{path}, row {row_number}: {problem}. Write numbers as 1234.5.")
    return _parse_decimal_comma if comma_failures < point_failures else _parse_decimal_point


def _parse_decimal_point(cell: str) -> float | None:
    """Parse a number with a decimal point, or return None.

    >>> [_parse_decimal_point(cell) for cell in ["1,234.5", "1e-3", "45 %", "1.1K", "0,25"]]
    [1234.5, 0.001, 0.45, 1100.0, None]
    """
    text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?", text):
        text = re.sub(r"[,'\s]", "", text)
    try:
        return float(text[:-1].rstrip() + _SUFFIXES[text[-1]]) if text[-1:] in _SUFFIXES else float(text)
    except ValueError:
        return None


def _parse_decimal_comma(cell: str) -> float | None:
    return _parse_decimal_point(cell.translate({ord(","): ".", ord("."): ","}))


def _is_step(number: float | None) -> bool:
    return number is not None and 0 <= number < 2**63 and number.is_integer()


def _is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING
