"""Detects a table whose first row is data, not a header."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

#: The fraction of cells that must be of one kind for their column to be of that kind.
_MIN_KIND_FRACTION = 0.6
_MIN_SENTENCE_WORD_COUNT = 4


class _CellKind(Enum):
    #: One letter or digit, as in a column of answers.
    LABEL = auto()
    NUMBER = auto()
    SENTENCE = auto()
    #: Anything that could name a column.
    NAME = auto()


def get_index_names(column_count: int) -> list[str]:
    """Return the column names of a headerless table: the indices from 0, as pandas names them."""
    return [str(index) for index in range(column_count)]


def ends_in_answer_label(cells: Sequence[str], other_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the last of `cells` is one letter or digit, like the rest of its column."""
    index = len(cells) - 1
    return _classify_cell(cells[index]) is _CellKind.LABEL and (
        not other_rows or _classify_column(other_rows, index) is _CellKind.LABEL
    )


def ends_in_label_sequence(cells: Sequence[str]) -> bool:
    """Return whether `cells` end like the header "question,answer,A,B"."""
    return len(cells) > 2 and all(_classify_cell(cell) is _CellKind.LABEL for cell in cells[-2:])


def resembles_data(cells: Sequence[str], other_rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `cells` end in an answer, or resemble their columns' values more than column names."""
    if list(cells) == get_index_names(len(cells)):
        return False
    if ends_in_answer_label(cells, other_rows):
        return True
    vote_count = 0
    for index, cell in enumerate(cells):
        column_kind = _classify_column(other_rows, index)
        if column_kind is not _CellKind.NAME:
            cell_kind = _classify_cell(cell)
            vote_count += (cell_kind is column_kind) - (cell_kind is _CellKind.NAME)
    return vote_count > 0


def _classify_column(rows: Sequence[Sequence[str]], index: int) -> _CellKind:
    kinds = Counter(_classify_cell(cells[index]) for cells in rows if index < len(cells))
    return next((kind for kind in kinds if kinds[kind] >= _MIN_KIND_FRACTION * kinds.total()), _CellKind.NAME)


def _classify_cell(cell: str) -> _CellKind:
    text = cell.strip()
    if re.fullmatch(r"\(?[A-Za-z\d][.)]?|\d\.0+", text):
        return _CellKind.LABEL
    if re.fullmatch(r"\W*+\d[\d\W]*", text):
        return _CellKind.NUMBER
    if text.endswith((*".?!=。\uff1f",)) or len(text.split()) >= _MIN_SENTENCE_WORD_COUNT:
        return _CellKind.SENTENCE
    return _CellKind.NAME
