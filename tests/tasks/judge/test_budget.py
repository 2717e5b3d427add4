import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalcallbacks.tasks.judge.budget import Prices, SpendTracker
from evalcallbacks.tasks.judge.graders import TokenUsage
from evalcallbacks.tasks.judge.prompt import GradingError
from evalcallbacks.tasks.judge.task import Judge
from tests.support.anthropic_server import DOLLARS_PER_REQUEST, build_error_response, build_grade_response
from tests.support.judging import build_prompts, run_judge, start_judge


def test_tokens_and_dollars_match_the_usage_that_the_api_reported(api):
    details = run_judge(start_judge(api.create_judge(build_prompts(5)))).details
    assert len(api.requests) == 6  # Includes the test request.
    assert (details["input_tokens"], details["output_tokens"]) == (3600, 480)
    assert details["dollars"] == pytest.approx(6 * DOLLARS_PER_REQUEST)


def test_cost_is_estimated_at_setup_and_max_dollars_has_a_default(api, caplog):
    start_judge(api.create_judge(), evaluation_count=100)
    cost_per_evaluation, total = map(
        float, re.search(r"about \$([\d.]+) per evaluation, \$([\d.]+) for 100", caplog.text).groups()
    )
    assert cost_per_evaluation == pytest.approx(125 * DOLLARS_PER_REQUEST, rel=0.3)
    assert total == pytest.approx(100 * cost_per_evaluation, rel=0.05)
    assert "max_dollars=5," in caplog.text
    assert "grading may stop after" in caplog.text


def test_concurrent_requests_use_most_of_max_dollars_without_exceeding_it(api):
    result = run_judge(start_judge(api.create_judge(build_prompts(60), max_dollars=0.03, concurrency=32)))
    assert 0.02 < len(api.requests) * DOLLARS_PER_REQUEST <= 0.03
    assert result.details["missing_causes"] == {"spending_cap": 61 - len(api.requests)}
    assert "Increase max_dollars" in result.warnings[0]


def test_max_dollars_covers_all_resumes_from_one_checkpoint_into_new_directories(api, tmp_path):
    run_judge(start_judge(api.create_judge(build_prompts(5), max_dollars=0.025), tmp_path / "first"))
    copies = [shutil.copytree(tmp_path / "first", tmp_path / name) for name in ("second", "third")]
    for step, directory in enumerate([*copies, tmp_path / "first"], 1):
        run_judge(
            start_judge(api.create_judge(build_prompts(5), max_dollars=0.025), directory),
            lambda _, step=step: f" Take {step}.",
            step,
        )
    assert 0.015 < len(api.requests) * DOLLARS_PER_REQUEST <= 0.025


def test_unlisted_model_is_charged_at_the_assumed_prices(api, caplog):
    result = run_judge(start_judge(api.create_judge(build_prompts(30), model="claude-next", max_dollars=1.0)))
    assert "prices are unknown" in caplog.text
    assert result.details["dollars"] == pytest.approx(len(api.requests) * 30 * DOLLARS_PER_REQUEST)
    assert 1 < len(api.requests) < 31
    assert result.details["dollars"] <= 1.0


def test_lost_response_counts_as_spent_but_a_rejected_request_does_not(api):
    judge = start_judge(api.create_judge(build_prompts(1)))
    api.reply = lambda _: build_error_response(529, "overloaded_error")
    assert run_judge(judge).details["dollars"] == pytest.approx(DOLLARS_PER_REQUEST)
    api.reply = lambda _: None
    assert run_judge(judge).details["dollars"] > 5 * DOLLARS_PER_REQUEST


def test_reservation_of_a_killed_process_counts_in_full(tmp_path):
    path = tmp_path / "spending.jsonl"
    SpendTracker(path, Prices(1, 0), max_dollars=1.0).reserve(TokenUsage(600_000, 0), time.monotonic())
    with path.open("a") as file:
        file.write('{"dollars": -0.')
    resumed = SpendTracker(path, Prices(1, 0), max_dollars=1.0)
    with pytest.raises(GradingError, match="spending_cap"):
        resumed.reserve(TokenUsage(600_000, 0), time.monotonic())
    resumed.reserve(TokenUsage(300_000, 0), time.monotonic())
    assert SpendTracker(path, Prices(1, 0), max_dollars=1.0).dollars == pytest.approx(0.9)


def test_trackers_that_share_a_file_share_max_dollars(tmp_path):
    def spend_until_limit(tracker):
        for request_count in range(100):
            try:
                tracker.settle(tracker.reserve(TokenUsage(1, 0), time.monotonic()), TokenUsage(1, 0))
            except GradingError:
                return request_count
        return 100

    trackers = [SpendTracker(tmp_path / "spending.jsonl", Prices(1e6, 0), max_dollars=50) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert 46 <= sum(pool.map(spend_until_limit, trackers)) <= 50


def test_max_dollars_applies_to_a_function_grader_with_prices():
    result = run_judge(start_judge(Judge(build_prompts(50), grader=lambda _: 3, prices=(10, 10), max_dollars=0.1)))
    assert 0 < result.details["missing_causes"]["spending_cap"] < 50
    assert result.details["dollars"] <= 0.1


def test_resume_requests_only_the_uncached_grades(api, tmp_path):
    judge = start_judge(api.create_judge(build_prompts(40)), tmp_path)
    api.reply = lambda request: (
        build_error_response(400, "invalid_request_error")
        if "Story 7 " in str(request)
        else build_grade_response(request)
    )
    run_judge(judge)
    api.reply = build_grade_response
    api.requests = []
    assert run_judge(start_judge(api.create_judge(build_prompts(40)), tmp_path)).details["missing"] == 0
    assert len(api.requests) == 1 + 25 + 1  # The test request, the drift samples, and story 7.


def test_a_shared_cache_serves_another_run_but_no_other_model_or_rubric(api, tmp_path):
    def count_requests(run, **options):
        api.requests = []
        run_judge(
            start_judge(api.create_judge(build_prompts(3), cache_dir=tmp_path / "cache", **options), tmp_path / run)
        )
        return len(api.requests) - 1

    assert [count_requests("a"), count_requests("b")] == [3, 0]
    assert [count_requests("c", model="claude-opus-5"), count_requests("d", rubric="It rhymes.")] == [3, 3]


def test_judges_of_one_run_track_spending_separately(api, tmp_path):
    judges = [start_judge(api.create_judge(build_prompts(2), name=name), tmp_path) for name in ("first", "second")]
    assert [run_judge(judge).details["dollars"] for judge in judges] == pytest.approx([3 * DOLLARS_PER_REQUEST] * 2)
