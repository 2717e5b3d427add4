import contextlib
import datetime

import pytest
from openpyxl import Workbook, load_workbook

from evalcallbacks.data.items import load_items
from evalcallbacks.data.readers import workbooks
from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.multiple_choice import MultipleChoice

HEADER = ["Question", "A", "B", "Answer"]
ROWS = [["Is ice cold?", "yes", "no", "A"], ["What is 1 + 1?", 1, 2.0, "B"]]
EXPECTED = [("Is ice cold?", ["yes", "no"], 0), ("What is 1 + 1?", ["1", "2"], 1)]


def build_workbook(**sheets):
    workbook = Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


def load_workbook_items(tmp_path, workbook):
    workbook.save(tmp_path / "quiz.xlsx")
    return load_items(tmp_path / "quiz.xlsx")


@pytest.mark.parametrize(
    "sheets",
    [
        {"quiz": [HEADER, *ROWS]},
        {"quiz": ROWS},
        {"quiz": [["My quiz"], [], [None, *HEADER], [None, *ROWS[0], "check this"], [], [None, *ROWS[1]]]},
        {"notes": [["question", "The text."], ["answer", "A letter."]], "quiz": [HEADER, *ROWS]},
        {"quiz": [[*HEADER, "edited"], *([*row, datetime.date(2024, 1, 2)] for row in ROWS)]},
    ],
)
def test_workbook_layout_does_not_change_the_items(tmp_path, sheets):
    items = load_workbook_items(tmp_path, build_workbook(**sheets))
    assert [(item["context"], item["choices"], item["answer"]) for item in items] == EXPECTED


def test_two_sheets_of_items_are_ambiguous_unless_one_is_hidden(tmp_path):
    workbook = build_workbook(train=[HEADER, *ROWS], test=[["id", *HEADER], ["q1", *ROWS[0]]])
    with pytest.raises(SetupError, match=r"'train', 'test'"):
        load_workbook_items(tmp_path, workbook)
    workbook["train"].sheet_state = "hidden"
    assert [item["id"] for item in load_workbook_items(tmp_path, workbook)] == ["q1"]


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (0.07, "0%", "7%"),
        (0.125, "0%", "12.5%"),
        (7, "000", "007"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (0.75, "# ?/?", "3/4"),
        (True, "General", "True"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
        (datetime.date(2024, 1, 2), "yyyy-mm-dd", "2024-01-02"),
        (datetime.time(9, 30), "h:mm", "9:30"),
    ],
)
def test_a_cell_is_read_as_displayed_without_rounding(tmp_path, value, number_format, expected):
    workbook = build_workbook(quiz=[HEADER, ["Which?", value, "other", "A"]])
    workbook["quiz"]["B2"].number_format = number_format
    assert load_workbook_items(tmp_path, workbook)[0]["choices"][0] == expected


@pytest.mark.parametrize("row", [HEADER, ["question", "answer"], ["prompt", "expect"]])
@pytest.mark.parametrize(
    ("value", "cause"), [(datetime.date(2024, 1, 2), "date"), ("=1+1", "formula without"), ("#NAME?", "error #NAME")]
)
def test_an_unreliable_cell_in_a_used_column_is_rejected(tmp_path, row, value, cause):
    workbook = build_workbook(quiz=[row, ["Which?", value, "other", "A"][: len(row)]])
    workbook["quiz"]["B2"].number_format = "d-mmm"
    with pytest.raises(SetupError, match=f"quiz.xlsx, row 2: .*{cause}"):
        load_workbook_items(tmp_path, workbook)


def test_a_merged_cell_applies_to_each_of_its_rows(tmp_path):
    workbook = build_workbook(quiz=[[*HEADER, "type"], [*ROWS[0], "easy"], ROWS[1], ROWS[1]])
    workbook["quiz"].merge_cells("E2:E3")
    assert [item.get("type") for item in load_workbook_items(tmp_path, workbook)] == ["easy", "easy", None]


def test_openpyxl_exposes_the_xml_of_a_read_only_sheet(tmp_path):
    """`workbooks` finds merged ranges and formulas through this private method."""
    build_workbook(quiz=ROWS).save(tmp_path / "quiz.xlsx")
    with contextlib.closing(load_workbook(tmp_path / "quiz.xlsx", read_only=True)) as workbook:
        with workbook["quiz"]._get_source() as source:
            xml = source.read()
        assert b"<sheetData>" in xml


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("MAX_WORKBOOK_BYTES", 50_000, "unpacks to more"), ("MAX_CELL_COUNT", 99, "99 cells")]
)
def test_an_oversized_workbook_is_rejected(tmp_path, monkeypatch, limit, value, cause):
    monkeypatch.setattr(workbooks, limit, value)
    with pytest.raises(SetupError, match=cause):
        load_workbook_items(tmp_path, build_workbook(quiz=[HEADER, *ROWS * 300]))


def test_a_template_cannot_show_a_formula_without_a_value(tmp_path):
    build_workbook(quiz=[[*HEADER, "hint"], [*ROWS[0], "=A2"]]).save(tmp_path / "quiz.xlsx")
    with pytest.raises(SetupError, match="formula without"):
        MultipleChoice(tmp_path / "quiz.xlsx", template="{hint} {question}")
