import csv
import json
import re

import pytest
from scipy import stats

from evalcallbacks.audit.ratings import open_ratings
from evalcallbacks.cli.main import main
from tests.support.candidate_runs import build_judge_result, build_rate_result, extract_grade
from tests.support.stored_runs import INJECTION_TEXT, write_run


@pytest.fixture
def store(tmp_path):
    return write_run(tmp_path, [(step, build_judge_result(step)) for step in (0, 1000, 2000)])


@pytest.fixture
def run_rate(tmp_path, capsys, monkeypatch):
    """A function that runs `rate` with `respond(output)` as the input, and returns the exit status and the output."""

    def run(*options, respond=None):
        outputs = []

        def fake_input(_prompt):
            outputs.append(capsys.readouterr().out)
            return respond(outputs[-1])

        monkeypatch.setattr("builtins.input", fake_input)
        status = main(["rate", str(tmp_path), *map(str, options)])
        return status, "".join([*outputs, *capsys.readouterr()])

    return run


def script_answers(*answers):
    """Return a `respond` function that enters `answers` in order and then raises KeyboardInterrupt."""
    remaining = list(answers)

    def respond(_output):
        if not remaining:
            raise KeyboardInterrupt
        return remaining.pop(0)

    return respond


def fill_sheet(sheet, grade, output_path=None):
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with (output_path or sheet).open("w", newline="") as file:
        csv.writer(file).writerows([header, *([*row[:3], *[grade(row[2])] * 6] for row in rows)])
    return [row[2] for row in rows]


def test_matching_grades_pass_on_fifty_shuffled_samples_of_the_last_step(store, run_rate):
    status, text = run_rate(respond=lambda output: f"{extract_grade(output):g}" * 6)
    sample_numbers = [int(number) for number in re.findall(r"Take (\d+)", text)]
    assert (status, len(set(sample_numbers)), min(sample_numbers) >= 2000) == (0, 50, True)
    assert abs(stats.spearmanr(sample_numbers, range(50)).statistic) < 0.4
    assert "r is above 0.7" in text


def test_sheet_does_not_depend_on_the_judge_grades(tmp_path):
    def export_sheet(name, grades):
        store = write_run(tmp_path / name, [(10, build_judge_result(10, grades, [f" Text {n}" for n in range(60)]))])
        main(["rate", str(store.folder), "--sheet", str(tmp_path / f"{name}.csv")])
        return (tmp_path / f"{name}.csv").read_bytes()

    assert export_sheet("low", [0, 1] * 30) == export_sheet("high", [5, 4] * 30)


def test_grades_are_saved_immediately_and_rating_resumes(store, run_rate):
    _, text = run_rate(respond=script_answers("1 1 1 1 1 1", "b", "1 2", "999999", "2,2,2,2,2,2", "s", "333333"))
    assert "Type 6 grades" in text
    assert "'9' is not a grade" in text
    assert sorted(open_ratings(store).compute_mean_grades("score").values()) == [2, 3]
    assert "3 of 50" in run_rate(respond=script_answers("q"))[1]


def test_sheet_correlations_match_scipy_and_a_disagreeing_judge_fails(store, run_rate, tmp_path):
    def compute_grade(text):
        return (len(text) + int(re.search(r"\d+", text)[0])) % 5

    assert "Wrote 50 samples" in run_rate("--sheet", tmp_path / "mine.csv")[1]
    texts = fill_sheet(tmp_path / "mine.csv", compute_grade)
    assert "is below 0.7" in run_rate("--sheet", tmp_path / "mine.csv")[1]
    agreement = json.loads(run_rate("--json")[1], parse_constant=pytest.fail)["axes"]["coherence"]
    pairs = list(map(compute_grade, texts)), list(map(extract_grade, texts))
    assert agreement["pearson"]["value"] == pytest.approx(stats.pearsonr(*pairs).statistic)
    assert agreement["spearman"]["value"] == pytest.approx(stats.spearmanr(*pairs).statistic)


def test_second_sheet_cannot_overwrite_grades_without_a_rater_name(store, run_rate, tmp_path):
    first = tmp_path / "first.csv"
    second = tmp_path / "second.csv"
    run_rate("--sheet", first)
    fill_sheet(first, lambda _: 4, second)
    for correction in (1, 2):
        fill_sheet(first, lambda _, grade=correction: grade)
        assert run_rate("--sheet", first)[0] == 0
    status, text = run_rate("--sheet", second)
    assert (status, "add --rater NAME" in text) == (2, True)
    run_rate("--sheet", second, "--rater", "second")
    assert set(open_ratings(store).compute_mean_grades("score").values()) == {3}


def test_samples_can_come_from_several_steps(store, run_rate, tmp_path):
    run_rate("--sheet", tmp_path / "mixed.csv", "--steps", 1000, 2000, "--samples", 30)
    texts = fill_sheet(tmp_path / "mixed.csv", extract_grade)
    assert (len(texts), {text[6] for text in texts}) == (30, {"1", "2"})


def test_completion_is_escaped_in_the_terminal(tmp_path, run_rate):
    write_run(tmp_path, [(5, build_judge_result(5, [3], [INJECTION_TEXT]))])
    text = run_rate(respond=script_answers("q"))[1]
    assert "[red]x[/red]" in text
    assert "\x1b" not in text


def test_completions_can_be_rated_without_a_judge(tmp_path, run_rate):
    store = write_run(tmp_path, [(5, build_rate_result("probes", "pass_rate", 0.5))])
    assert "has no judge. Select a task with --task: probes" in run_rate()[1]
    assert run_rate("--task", "probes", respond=script_answers("444444"))[0] == 0
    assert open_ratings(store, "probes").compute_axis_agreement("score").human.value == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "5"], "no completions at step 5"),
        (["--steps", "last"], "must be integers"),
        (["--samples", "0"], "--samples"),
        (["--sheet", "ratings.ods"], "must be .xlsx or .csv"),
    ],
)
def test_invalid_option_exits_with_an_error(store, run_rate, options, message):
    status, text = run_rate(*options)
    assert (status, message in text) == (2, True)


def test_task_without_completions_is_not_suggested(tmp_path, run_rate):
    choices = build_rate_result("quiz", "accuracy", 0.5)
    for item in choices.items:
        del item["completions"]
    write_run(tmp_path, [(5, choices)])
    assert "has no judge. No task has completions to rate." in run_rate()[1]
