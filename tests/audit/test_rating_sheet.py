import csv
import shutil
import subprocess

import pytest
from openpyxl import load_workbook

from evalcallbacks.audit.rating_sheet import read_sheet, write_sheet
from evalcallbacks.audit.ratings import Sample
from evalcallbacks.errors import SetupError

RUBRIC = {"score": "Overall.", "rhyme": "=It rhymes."}
TEXTS = [
    "=1+1",
    "+1+1",
    "-1+1",
    "@SUM(1,1)",
    " =1+1",
    "a;=1+1",
    "a\n=1+1",
    '"=1+1"',
    "007",
    "친구, é",
    "\t=1",
    "\x00\ud800",
]
SAMPLES = [Sample(f"s{n:010x}", text, text, {}) for n, text in enumerate(TEXTS)]
IDS = [sample.id for sample in SAMPLES]
GRADES = {key: {"score": n % 6, "rhyme": 2.5} for n, key in enumerate(IDS)}
ESCAPED_TEXTS = [*TEXTS[:-2], r"\t=1", r"\x00\ud800"]


def write_test_sheet(path):
    write_sheet(path, SAMPLES, RUBRIC, GRADES)
    return path


def read_completion_cells(workbook):
    return [row[2] for row in load_workbook(workbook).worksheets[0].iter_rows(min_row=2)]


def convert_with_libreoffice(path, output_format, *options):
    output_directory = path.parent / "saved"
    profile = f"-env:UserInstallation={(path.parent / 'profile').as_uri()}"
    command = [
        "soffice",
        profile,
        "--headless",
        *options,
        "--convert-to",
        output_format,
        "--outdir",
        output_directory,
        path,
    ]
    subprocess.run(command, check=True, capture_output=True, timeout=200)
    return output_directory / f"{path.stem}.{output_format.partition(':')[0]}"


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_grades_round_trip(tmp_path, suffix):
    assert read_sheet(write_test_sheet(tmp_path / f"sheet{suffix}"), RUBRIC, IDS) == GRADES


def test_every_completion_is_a_text_cell_in_a_workbook(tmp_path):
    cells = read_completion_cells(write_test_sheet(tmp_path / "sheet.xlsx"))
    assert [(cell.data_type, cell.value) for cell in cells] == [("s", text) for text in ESCAPED_TEXTS]


@pytest.mark.parametrize("separator", [",", ";"])
def test_no_csv_cell_starts_a_formula_with_either_separator(tmp_path, separator):
    with write_test_sheet(tmp_path / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]


def test_edited_and_reordered_sheet_is_read(tmp_path):
    rows = ["My ratings;;", "", "Rhyme;notes; SAMPLE ;Score", f"2,5;fine;{IDS[1].upper()};4", ";;;", f";;{IDS[0]}; 0 "]
    (tmp_path / "sheet.csv").write_text("\r\n".join([*rows, f";later;{IDS[2]};"]))
    assert read_sheet(tmp_path / "sheet.csv", RUBRIC, IDS) == {IDS[1]: {"score": 4, "rhyme": 2.5}, IDS[0]: {"score": 0}}


def test_all_invalid_rows_are_reported_together(tmp_path):
    rows = [f"{IDS[0]},7,1", f"{IDS[1]},1,good", "s999,1,1", f"{IDS[2]},1,1", f"{IDS[2]},2,1"]
    (tmp_path / "sheet.csv").write_text("\n".join(["sample,score,rhyme", *rows]))
    message = r"row 2: in \"score\", '7'.*\n.*row 3: in \"rhyme\".*\n.*row 4: 's999' is not.*\n.*row 6: .*earlier"
    with pytest.raises(SetupError, match=message):
        read_sheet(tmp_path / "sheet.csv", RUBRIC, IDS)


@pytest.mark.parametrize(("name", "message"), [("sheet.csv", "column 'rhyme'"), ("sheet.xlsx", "as a workbook")])
def test_unrelated_file_is_rejected(tmp_path, name, message):
    (tmp_path / name).write_text(f"sample,score\n{IDS[0]},1")
    with pytest.raises(SetupError, match=message):
        read_sheet(tmp_path / name, RUBRIC, IDS)


@pytest.mark.external
@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
class TestLibreOffice:
    def test_workbook_round_trip_preserves_texts_and_grades(self, tmp_path):
        converted = convert_with_libreoffice(write_test_sheet(tmp_path / "sheet.xlsx"), "xlsx")
        assert [(cell.data_type, cell.value) for cell in read_completion_cells(converted)] == [
            ("s", text) for text in ESCAPED_TEXTS
        ]
        assert read_sheet(converted, RUBRIC, IDS) == GRADES
        with_semicolons = convert_with_libreoffice(tmp_path / "sheet.xlsx", "csv:Text - txt - csv (StarCalc):59,34,76")
        assert read_sheet(with_semicolons, RUBRIC, IDS) == GRADES

    def test_only_the_unescaped_csv_cell_becomes_a_formula(self, tmp_path):
        with write_test_sheet(tmp_path / "sheet.csv").open("a") as file:
            file.write('"","","=1+1"\n')
        converted = convert_with_libreoffice(tmp_path / "sheet.csv", "xlsx", "--infilter=CSV:44,34,76")
        assert [cell.data_type for cell in read_completion_cells(converted)] == ["s"] * len(TEXTS) + ["f"]
        assert read_sheet(converted, RUBRIC, IDS) == GRADES
        converted_csv = convert_with_libreoffice(
            tmp_path / "sheet.csv", "csv:Text - txt - csv (StarCalc):44,34,76", "--infilter=CSV:44,34,76"
        )
        assert read_sheet(converted_csv, RUBRIC, IDS) == GRADES
