import json

import numpy as np
import pytest
from scipy import stats

from evalcallbacks.cli.main import main
from tests.support.stored_runs import (
    ESCAPED_INJECTION_TEXT,
    INJECTION_TEXT,
    build_failed_result,
    build_result,
    write_run,
)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_compare_json(capsys, *arguments):
    assert main(["compare", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def get_compared_steps(capsys, *arguments):
    return [side["step"] for side in run_compare_json(capsys, *arguments)["tasks"]["quiz"]["results"]]


def get_error_message(capsys, *arguments):
    assert main(["compare", *arguments]) == 2
    return capsys.readouterr().err


def test_differences_are_paired_item_by_item(tmp_path, capsys):
    rng = np.random.default_rng(0)
    before = rng.uniform(0.1, 0.8, 200)
    after = before + rng.normal(0.02, 0.02, 200)
    write_run(tmp_path / "a", [(10, build_result(before)), (20, build_result(after))])
    (difference,) = run_compare_json(capsys, "a@10", "a@20")["tasks"]["quiz"]["differences"]
    interval = stats.ttest_rel(2 - after, 2 - before).confidence_interval()
    assert list(difference["metrics"]["loss"].values()) == pytest.approx([(before - after).mean(), *interval])
    assert difference["by_type"]["even"]["value"] == pytest.approx((after - before)[1::2].mean())
    assert main(["compare", "a@10", "a@20", "--items", "0"]) == 0
    assert capsys.readouterr().out.count("better") == 4  # accuracy, its two types, and the loss, which decreased


def test_changed_items_are_listed_with_both_answers(tmp_path, capsys):
    write_run(tmp_path / "a", [(1, build_result([0, 1, 1, 0], completion="old"))])
    write_run(tmp_path / "b", [(1, build_result([0, 0, 1, 1], completion="new"))])
    changed = run_compare_json(capsys, "a", "b")["tasks"]["quiz"]["differences"][0]["changed"]
    assert [(item["change"], item["prompt"], item["before"], item["after"]) for item in changed] == [
        ("won", "question 3", "old 3", "new 3"),
        ("lost", "question 1", "old 1", "new 1"),
    ]


def test_runs_are_compared_at_their_latest_common_step_or_token_count(tmp_path, capsys):
    write_run(tmp_path / "a", [(step, build_result([1])) for step in (0, 10, 20, 30, 40, 50)], tokens_per_step=100)
    write_run(
        tmp_path / "b",
        [*((step, build_result([0])) for step in (0, 10, 20, 27)), (30, build_failed_result())],
        tokens_per_step=201,
    )
    assert get_compared_steps(capsys, "a", "b") == [20, 20]
    assert get_compared_steps(capsys, "a", "b", "--by", "tokens") == [40, 20]
    assert get_compared_steps(capsys, "a@last", "b@last", "a@10") == [50, 27, 10]
    assert "a continues to step 50" in run_compare_json(capsys, "a", "b")["notes"][0]


def test_runs_that_share_only_step_0_are_not_compared_there(tmp_path, capsys):
    for name, last_step in [("a", 10), ("b", 15)]:
        write_run(tmp_path / name, [(0, build_result([0])), (last_step, build_result([1]))])
    assert "never evaluated at the same step" in get_error_message(capsys, "a", "b")
    assert "The nearest are 0, 10." in get_error_message(capsys, "a@11", "b")
    assert "two or more" in get_error_message(capsys, "a")


def test_different_fingerprints_are_rejected_with_the_differing_keys(tmp_path, capsys):
    shared_result = (1, build_result([1], task="alike"))
    write_run(tmp_path / "a", [(1, build_result([1])), shared_result])
    write_run(tmp_path / "b", [(1, build_result([1], fingerprint="v2")), shared_result])
    message = get_error_message(capsys, "a", "b")
    assert "items is 'v1' against 'v2'" in message
    assert "tokenizer" not in message
    assert list(run_compare_json(capsys, "a", "b", "--tasks", "alike")["tasks"]) == ["alike"]


def test_steps_with_different_task_fingerprints_are_rejected(tmp_path, capsys):
    write_run(tmp_path / "a", [(1, build_result([1])), (2, build_result([1], fingerprint="v2"))])
    assert "not the same task" in get_error_message(capsys, "a@1", "a@2")


def test_task_missing_from_one_run_is_skipped_with_a_note(tmp_path, capsys):
    write_run(tmp_path / "a", [(1, build_result([1])), (1, build_result([1], task="extra"))])
    write_run(tmp_path / "b", [(1, build_result([1]))])
    assert run_compare_json(capsys, "a", "b")["notes"] == ["extra is skipped: b has no result for it."]


def test_control_characters_and_markup_are_escaped(tmp_path, capsys):
    write_run(
        tmp_path / "a",
        [
            (step, build_result([step], task=INJECTION_TEXT, types=[INJECTION_TEXT], completion=INJECTION_TEXT))
            for step in (0, 1)
        ],
    )
    assert main(["compare", "a@0", "a@1"]) == 0
    text = capsys.readouterr().out
    assert ESCAPED_INJECTION_TEXT in text
    assert "\x1b" not in text
    assert list(run_compare_json(capsys, "a@0", "a@1")["tasks"]) == [INJECTION_TEXT.replace("\ud800", r"\ud800")]


def test_file_argument_is_reported_as_a_file(tmp_path, capsys):
    (tmp_path / "scores.csv").write_text("step,acc")
    assert "scores.csv: not a directory" in get_error_message(capsys, "scores.csv", "scores.csv")


def test_item_without_an_answer_is_listed_with_its_scores(tmp_path, capsys):
    results = [build_result([0.125, 1]), build_result([0.875, 1])]
    for item in (item for task_result in results for item in task_result.items):
        del item["completions"]
    write_run(tmp_path / "a", list(enumerate(results)))
    assert main(["compare", "a@0", "a@1"]) == 0
    assert ["improved", "question", "0", "0.125", "0.875"] in map(str.split, capsys.readouterr().out.splitlines())
