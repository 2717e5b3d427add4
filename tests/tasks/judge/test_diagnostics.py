import math

import numpy as np
import pytest

from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.judge.task import Judge
from tests.support.anthropic_server import build_grade_response
from tests.support.judging import build_prompts, get_prompt_index, get_warning_kinds, run_judge, start_judge
from tests.support.simulated_judge import (
    SimulatedJudge,
    create_completion_function,
    get_true_quality,
    simulate_warning_kinds,
    start_function_judge,
)


def compute_win_rate(result):
    return np.mean([item["win_rate"] for item in result.items])


def compare_by_quality(question):
    qualities = list(map(get_true_quality, question.completions))
    return 3 if len(qualities) == 1 else "first" if qualities[0] > qualities[1] else "second"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("bias", "expected_kind"),
    [({"position": 0.5}, "Position bias"), ({"length": 0.6}, "Length"), ({"drift": 1.0}, "Drift")],
)
def test_injected_bias_produces_only_its_own_warning(bias, expected_kind, seed):
    assert simulate_warning_kinds(seed, **bias) == {expected_kind}


@pytest.mark.parametrize("seed", range(3))
def test_unbiased_judge_produces_no_warning(seed):
    assert simulate_warning_kinds(seed, evaluation_count=6) == set()


def test_request_order_does_not_change_the_results():
    def run_second_evaluation():
        judge = start_function_judge(SimulatedJudge(0), 30, against=0)
        result = [run_judge(judge, create_completion_function(0, step), step) for step in range(2)][-1]
        return result.items, result.details["drift"], result.details["first_place_wins"]

    assert run_second_evaluation() == run_second_evaluation()


def test_a_judge_that_always_picks_the_first_gives_an_even_win_rate_and_is_flagged():
    judge = start_function_judge(lambda question: "first" if len(question.completions) == 2 else 3, 20, against=0)
    run_judge(judge, create_completion_function(0, 0))
    result = run_judge(judge, create_completion_function(0, 1, quality=4), 1)
    assert (compute_win_rate(result), result.details["order_changed"], result.details["first_place_wins"]) == (
        0.5,
        1,
        1,
    )
    assert get_warning_kinds(result) == {"Position bias"}


def test_win_rate_is_the_fraction_of_prompts_won_and_identical_completions_tie():
    judge = start_function_judge(compare_by_quality, 8, against=100)
    assert "win_rate" not in run_judge(judge, lambda _: " 9", 50).items[0]
    run_judge(judge, lambda _: " 2", 100)
    result = run_judge(judge, lambda index: f" {index}", 200)
    assert [item["win_rate"] for item in result.items] == [0, 0, 0.5, 1, 1, 1, 1, 1]
    assert (result.details["order_changed"], result.details["against"]) == (0, "step 100 of this run")


def test_a_pair_that_lacks_either_order_is_missing():
    def refuse_one_order(question):
        return (
            None
            if get_prompt_index(question.prompt) == 1 and question.completions[1:] == (" 3",)
            else compare_by_quality(question)
        )

    judge = start_function_judge(refuse_one_order, 2, against=0)
    run_judge(judge, lambda _: " 2")
    first, second = (item["win_rate"] for item in run_judge(judge, lambda _: " 3", 1).items)
    assert first == 1
    assert math.isnan(second)


def test_baseline_persists_across_a_resume_and_is_usable_by_another_run(tmp_path):
    def run_steps(directory, against, texts):
        judge = start_judge(
            Judge(build_prompts(4), grader=compare_by_quality, against=against), tmp_path / directory / "work"
        )
        return [run_judge(judge, lambda _, text=text: text, step) for step, text in texts.items()][-1]

    run_steps("old", 0, {0: " 2"})
    assert compute_win_rate(run_steps("old", 0, {10: " 4"})) == 1
    assert compute_win_rate(run_steps("new", tmp_path / "old", {0: " 3"})) == 0
    with pytest.raises(SetupError, match=r"no other run in .* had a judge with these prompts"):
        start_judge(Judge(build_prompts(5), grader=compare_by_quality, against=tmp_path / "old"))


def test_length_adjusted_win_rate_removes_length_effects_but_not_quality_effects():
    def run_comparison(**options):
        judge = start_function_judge(SimulatedJudge(0, length=1.0), 300, against=0)
        run_judge(judge, create_completion_function(0, 0))
        return run_judge(judge, create_completion_function(0, 1, **options), 1)

    longer = run_comparison(length=500)
    better = run_comparison(quality=3.5)
    assert min(compute_win_rate(longer), compute_win_rate(better)) > 0.65
    assert longer.details["length_adjusted_win_rate_low"] < 0.5 < longer.details["length_adjusted_win_rate_high"]
    assert better.details["length_adjusted_win_rate_low"] > 0.65


def test_drift_check_bypasses_the_cache_and_persists_across_a_resume(api, tmp_path):
    run_judge(start_judge(api.create_judge(build_prompts(12)), tmp_path))
    api.reply = lambda request: build_grade_response(request, 3)
    result = run_judge(start_judge(api.create_judge(build_prompts(12)), tmp_path), step=10)
    assert {item["score"] for item in result.items} == {4}
    assert result.details["drift"] == -1
    assert "12 fixed samples 1.00 lower than at step 0" in result.warnings[0]


def test_drift_is_detected_if_the_first_completions_were_noise():
    grader = SimulatedJudge(0)
    judge = start_function_judge(grader, 24)
    run_judge(judge, create_completion_function(0, 0, quality=-5))
    run_judge(judge, create_completion_function(0, 1), 1)
    grader.drift = 1.5
    assert get_warning_kinds(run_judge(judge, create_completion_function(0, 2), 2)) == {"Drift"}


def test_change_of_the_model_behind_an_alias_is_flagged(api):
    judge = start_judge(api.create_judge(build_prompts(2), model="claude-haiku-4-5"))
    run_judge(judge)
    api.reply = lambda request: build_grade_response(request, model="claude-haiku-4-5-later")
    warning = run_judge(judge, lambda _: " New.", 1).warnings[0]
    assert warning.startswith("Drift: the responding model changed")
    assert "claude-haiku-4-5-later" in warning


@pytest.mark.parametrize(
    ("model", "written_by", "is_flagged"),
    [
        ("claude-haiku-4-5", "Anthropic", True),
        ("gpt-4o-mini", ["claude", "GPT-3.5"], True),
        ("meta-llama/Llama-3.1-8B", "llama", True),
        ("claude-haiku-4-5", "gpt-4", False),
        ("claude-haiku-4-5", None, False),
    ],
)
def test_a_judge_of_the_family_that_wrote_the_data_is_flagged_in_every_result(model, written_by, is_flagged):
    judge = start_function_judge(lambda _: 3, 2, model=model, data_written_by=written_by)
    assert ["Self-preference" in get_warning_kinds(run_judge(judge, step=step)) for step in range(3)] == [
        is_flagged
    ] * 3
