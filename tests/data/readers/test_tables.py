import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.data.readers.tables import read_table
from evalcallbacks.errors import SetupError

ROWS = [{"step": "100", "run_name": "a, b"}, {"step": "007", "run_name": "no"}]


def write_and_read_table(tmp_path, text, columns=(), encoding="utf-8"):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode(encoding))
    return read_table(path, columns)


@pytest.mark.parametrize("columns", [(), ("step", "run name")])
@pytest.mark.parametrize(
    "text",
    [
        'step,run_name\n100,"a, b"\n007,no',
        '\ufeff Step ,RUN NAME\r\n100,"a, b"\r\n007,no\r\n',
        "step;run_name\r100;a, b\r007;no\r",
        "sep=;\nstep;run_name\n100;a, b\n007;no\n",
        "step\trun_name\n100\ta, b\n007\tno\n",
        'step, run_name\n100, "a, b"\n007, no\n',
        'My runs,\n,\n\nstep,run_name\n,\n100,"a, b"\n\n007,no\n,\n',
        ',step,run_name,,\n0,100,"a, b",,\n1,007,no,,\n',
        'step,run_name\n100,"a, b"\nstep,run_name\n007,no\n',
    ],
)
def test_csv_dialect_and_layout_do_not_change_the_rows(tmp_path, text, columns):
    assert [row for _, row in write_and_read_table(tmp_path, text, columns)] == ROWS


def test_excel_utf16_export_is_read(tmp_path):
    assert write_and_read_table(tmp_path, "a\tb\r\n친구\té\r\n", encoding="utf-16") == [(2, {"a": "친구", "b": "é"})]


def test_legacy_encoding_is_rejected_with_its_line_number(tmp_path):
    with pytest.raises(SetupError, match=r"line 2: not UTF-8"):
        write_and_read_table(tmp_path, "a,b\ncafé,x\n", encoding="cp1252")


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    rows = write_and_read_table(tmp_path, 'Title, with a comma\n\na,b\n"two\nlines",x\ny,z\n', ["a"])
    assert rows == [(4, {"a": "two\nlines", "b": "x"}), (5, {"a": "y", "b": "z"})]


def test_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    rows = write_and_read_table(tmp_path, 'a\tb\n"Hi," she said\tx\n"Thank\tyou\n')
    assert [row["a"] for _, row in rows] == ['"Hi," she said', '"Thank']


def test_malformed_rows_are_reported_together(tmp_path):
    with pytest.raises(SetupError, match=r"(?s)row 2: more cells.*row 4: a quotation mark"):
        write_and_read_table(tmp_path, 'a,b\none, two,three\nx,y\n"open,z\n', ["a"])


def test_duplicate_column_is_rejected(tmp_path):
    with pytest.raises(SetupError, match="'a' twice"):
        write_and_read_table(tmp_path, "a,A\n1,2\n")


def test_cell_may_exceed_the_default_csv_field_limit(tmp_path):
    assert write_and_read_table(tmp_path, f"a,b\n{'x' * 300_000},y\n")[0][1]["a"] == "x" * 300_000


CELLS = st.text(st.sampled_from('x1 ,;\t|"\n친'), max_size=6)


@given(st.lists(st.tuples(CELLS.map("w{}".format), CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("a", "b"), *rows])
    actual = write_and_read_table(tmp_path_factory.mktemp("table"), text.getvalue(), ["a", "b"])
    assert [(row["a"], row["b"]) for _, row in actual] == rows
