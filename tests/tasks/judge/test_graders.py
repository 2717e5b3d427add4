"""Tests of the Anthropic SDK client against the mock server."""

import json
import logging
import math
import os
import pickle
import random
import threading
import traceback

import pytest

from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.judge.task import Judge
from tests.support.anthropic_server import (
    DUMMY_API_KEY,
    HAIKU,
    build_error_response,
    build_grade_response,
    build_message_response,
    get_user_message,
    validate_request,
)
from tests.support.judging import build_prompts, run_judge, start_judge

AXES = ["score", "grammar", "coherence", "vocabulary", "creativity", "ending"]


def override_story_1(respond):
    return lambda request: (
        respond(request) if "Story 1 " in get_user_message(request) else build_grade_response(request)
    )


def test_a_pinned_haiku_grades_each_completion_on_six_axes(api):
    result = run_judge(start_judge(api.create_judge(build_prompts(3))))
    assert [[item[axis] for axis in AXES] for item in result.items] == [[4] * 6] * 3
    assert {request["model"] for request in api.requests} == {HAIKU}
    assert result.details["answered_by"] == [HAIKU]
    assert not result.warnings


@pytest.mark.parametrize(
    "invalid_fields",
    [{"temperature": 0}, {"messages": [{"role": "judge", "content": "x"}]}, {"output_config": {"format": {}}}],
)
def test_mock_server_rejects_a_request_that_violates_the_sdk_types(invalid_fields):
    request = {"model": HAIKU, "max_tokens": 5, "messages": [{"role": "user", "content": "x"}]}
    validate_request(request)
    with pytest.raises(ValueError, match="validation error"):
        validate_request(request | invalid_fields)


def test_nothing_is_sent_until_a_run_begins(api):
    api.create_judge()
    assert not api.requests


@pytest.mark.parametrize(
    ("respond", "cause", "attempt_count"),
    [
        (lambda request: build_grade_response(request, stop_reason="refusal"), "refusal", 1),
        (lambda request: build_grade_response(request, stop_reason="max_tokens"), "cut_off", 1),
        (lambda request: build_grade_response(request, stop_reason="schema_enforcement_failed"), "unparseable", 1),
        (lambda request: build_grade_response(request, 9), "unparseable", 1),
        (lambda _: build_message_response("I would give it 4 out of 5."), "unparseable", 1),
        (lambda _: build_message_response('{"score": 4}'), "unparseable", 1),
        (lambda _: (200, "<html>Sign in</html>", {"content-type": "text/html"}), "unparseable", 1),
        (lambda _: (200, '{"content": 7}', {}), "unparseable", 1),
        (lambda _: (200, '{"content": [', {}), "unparseable", 1),
        (lambda _: build_error_response(429, "rate_limit_error", retry_after="3600"), "rate_limit", 1),
        (lambda _: build_error_response(529, "overloaded_error"), "outage", 4),
        (lambda _: None, "outage", 4),
        (lambda _: build_error_response(401, "authentication_error"), "rejected", 1),
    ],
)
def test_a_failed_request_is_a_missing_grade_with_its_cause_never_a_zero(api, respond, cause, attempt_count):
    judge = start_judge(api.create_judge(build_prompts(3)))
    api.reply = override_story_1(respond)
    result = run_judge(judge)
    assert all(math.isnan(result.items[1][axis]) for axis in AXES)
    assert [result.items[0]["score"], result.items[2]["score"]] == [4, 4]
    assert (result.details["missing"], result.details["missing_causes"]) == (1, {cause: 1})
    assert "1 of 3 grades are missing" in result.warnings[0]
    assert sum("Story 1 " in get_user_message(request) for request in api.requests) == attempt_count


def test_hanging_request_times_out_at_the_deadline(api):
    judge = start_judge(api.create_judge(build_prompts(2), deadline=2.0))
    api.reply = override_story_1(lambda _: api.hang())
    result = run_judge(judge)
    assert (result.items[0]["score"], result.items[1]["missing"]) == (4, "timeout")


def test_transient_errors_are_retried_without_changing_the_global_rng_state(api):
    judge = start_judge(api.create_judge(build_prompts(1)))
    failures = [build_error_response(429, "rate_limit_error", retry_after="0.01")] * 5 + [
        build_error_response(529, "overloaded_error")
    ] * 2
    api.reply = lambda request: failures.pop() if failures else build_grade_response(request)
    rng_state = random.getstate()
    assert run_judge(judge).items[0]["score"] == 4
    assert not failures
    assert random.getstate() == rng_state


@pytest.mark.parametrize("background", [True, False])
def test_requests_run_in_parallel_up_to_concurrency(api, background):
    judge = start_judge(api.create_judge(build_prompts(12), concurrency=4, background=background))
    barrier = threading.Barrier(4, timeout=20)
    in_flight = []
    in_flight_counts = []

    def reply(request):
        in_flight.append(1)
        barrier.wait()
        in_flight_counts.append(len(in_flight))
        in_flight.pop()
        return build_grade_response(request)

    api.reply = reply
    assert run_judge(judge).details["missing"] == 0
    assert max(in_flight_counts) == 4


@pytest.mark.parametrize(
    ("key", "expected_message"),
    [(None, "ANTHROPIC_API_KEY is not set"), ("a-wrong-key", "rejected"), (DUMMY_API_KEY + "\n", "whitespace")],
)
def test_invalid_key_fails_the_setup_without_appearing_in_the_error(api, key, expected_message):
    del os.environ["ANTHROPIC_API_KEY"]
    os.environ.update({"ANTHROPIC_API_KEY": key} if key else {})
    with pytest.raises(SetupError, match=expected_message) as exception_info:
        start_judge(api.create_judge(build_prompts(1)))
    assert (key or DUMMY_API_KEY).strip() not in "".join(traceback.format_exception(exception_info.value))


def test_unknown_model_fails_the_setup(api):
    api.reply = lambda _: build_error_response(404, "not_found_error")
    with pytest.raises(SetupError, match="there is no model 'claude-haiku-0'"):
        start_judge(api.create_judge(build_prompts(1), model="claude-haiku-0"))


def test_outage_at_setup_is_a_warning_not_an_error(api, caplog):
    api.reply = lambda _: build_error_response(529, "overloaded_error")
    start_judge(api.create_judge(build_prompts(1)))
    assert "the test request returned no grade (outage)" in caplog.text


def test_key_appears_in_no_log_file_result_or_pickle(api, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    judge = start_judge(api.create_judge(build_prompts(3)), tmp_path)
    api.reply = override_story_1(
        lambda _: build_error_response(400, "invalid_request_error", f"you sent {DUMMY_API_KEY}")
    )
    result = run_judge(judge)
    assert "you sent <key>" in result.warnings[0]
    stored_text = "".join(path.read_text() for path in tmp_path.rglob("*.jsonl"))
    assert DUMMY_API_KEY not in caplog.text + stored_text + repr(result) + json.dumps(judge.fingerprint())
    assert DUMMY_API_KEY.encode() not in pickle.dumps(judge)


@pytest.mark.api
@pytest.mark.skipif("ANTHROPIC_API_KEY" not in os.environ, reason="ANTHROPIC_API_KEY is not set")
def test_the_real_judge_ranks_a_story_above_noise():
    endings = [" A small fox lost her way in the snow, but an owl led her home. She slept well.", " the the of xq ,, a"]
    result = run_judge(start_judge(Judge(build_prompts(2), max_dollars=0.05)), endings.__getitem__)
    assert result.items[0]["score"] > result.items[1]["score"]
    assert result.details["answered_by"] == [HAIKU]
    assert 0 < result.details["dollars"] < 0.05
