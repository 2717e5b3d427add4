import json

import pytest

from evalcallbacks import MultipleChoice
from evalcallbacks.cli.main import main
from evalcallbacks.schema import Record, Result
from evalcallbacks.store.run_store import RunStore
from evalcallbacks.tinylm.story_generator import generate_stories

QUIZ = """Quiz of May

id;Question;A;B;Answer
q1;Mia left her yellow boots beside the pond, so;it rained.;the frogs moved in.;B

\x1b[2J[red]q2;The baker ran out of flour on Monday and;closed early.;sang all night.;A
q3;THE BAKER ran out of flour on Monday and;sang all night.;closed early.;B
q4;The cat;flew.;sat down.;B
"""


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quiz.csv").write_text(QUIZ)
    (tmp_path / "train.txt").write_text(
        "The cat sat down.\n\nSue left her yellow boots beside the pond, so the frogs moved in."
    )
    (tmp_path / "held_out.txt").write_text("\n\n".join(generate_stories(60)))


def test_check_reports_rows_files_and_lines_and_writes_the_clean_subset(capsys):
    assert main(["check", "quiz.csv", "--train", "train.txt", "--clean", "clean.jsonl"]) == 1
    text = capsys.readouterr().out
    assert "row 4 (q1): near match in train.txt, line 3" in text
    assert "row 7 (q3): same question as row 6" in text
    assert "row 8 (q4): exact match in train.txt, line 1" in text
    clean_items = MultipleChoice("clean.jsonl").items
    assert [item["choices"][item["answer"]] for item in clean_items] == ["closed early.", "sat down."]
    assert main(["check", "clean.jsonl", "--train", "train.txt"]) == 0


def test_item_id_is_escaped_in_the_terminal(tmp_path, capsys):
    (tmp_path / "train.txt").write_text("The baker ran out of flour on Monday and closed early.")
    main(["check", "quiz.csv", "--train", "train.txt"])
    assert r"(\x1b[2J[red]q2)" in capsys.readouterr().out


def test_json_lists_every_finding_and_notes_the_skipped_search(capsys):
    assert main(["check", "quiz.csv", "--json"]) == 1
    findings = {finding["kind"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert [item["row"] for item in findings["duplicates"]["items"]] == [7]
    assert "not checked" in findings["overlap"]["summary"]


def test_built_in_items_are_checked_by_name(capsys):
    assert main(["check", "hellaswag_tiny", "--train", "train.txt"]) == 0
    assert "No flaw found" in capsys.readouterr().out


def test_run_stores_its_contamination_for_the_gate(tmp_path):
    task = MultipleChoice("quiz.csv")
    store = RunStore(tmp_path / "run/evaluations/one")
    rows = [{} for _ in task.items]
    store.write(Record(0, Result(task="quiz", definitions=[], metrics={}, items=rows, questions=task.questions())))
    store.update_run_metadata({"last_step": 9})
    assert main(["check", "run", "--train", "train.txt"]) == 1
    assert store.read_run_metadata()["contamination"]["quiz"]["leaked"] == [0]
    assert store.read_run_metadata()["last_step"] == 9


def test_make_writes_loadable_items_and_reports_a_shortfall(capsys):
    assert main(["make", "held_out.txt"]) == 0
    count = len(MultipleChoice("held_out_endings.jsonl").items)
    assert f"Wrote {count} items to held_out_endings.jsonl. Chance is 0.250. The text is too short" in (
        capsys.readouterr().out
    )
    assert main(["make", "held_out.txt", "--count", "40", "--overwrite"]) == 0
    assert len(MultipleChoice("held_out_endings.jsonl").items) == 40


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("check quiz.csv --clean old.jsonl", "old.jsonl exists"),
        ("check old.jsonl --clean old.jsonl --overwrite", "would change the input"),
        ("check quiz.csv --train . --clean new.jsonl", "would change the input"),
        ("check quiz.csv --clean new.csv", "ends in .jsonl"),
        ("check quiz.csv --train gone.txt", "no such file"),
        ("check gone.csv", "gone.csv cannot be read"),
        ("check .", "requires --train"),
        ("make held_out.txt --out old.jsonl", "old.jsonl exists"),
        ("make held_out.txt --choices 1", "choices"),
        ("make train.txt", "too short"),
    ],
)
def test_invalid_arguments_print_an_error_and_change_no_file(tmp_path, capsys, command, cause):
    (tmp_path / "old.jsonl").write_text('{"prompt": "Keep me"}')
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
