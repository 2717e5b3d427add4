"""Failures that a retry cannot fix: the judge does not retry, and reports the cause."""

import json
import re

import pytest

from evalcallbacks import Judge, SetupError
from tests.support.anthropic_server import build_error_response, build_grade_response
from tests.support.judging import build_prompts, run_judge, start_judge


def create_coded_error(status, kind, code):
    body = {"type": "error", "error": {"type": kind, "message": "Try later.", "details": {"error_code": code}}}
    return status, json.dumps(body), {}


SPEND_LIMIT_ERRORS = {
    "enforced_spend_limit_reached": create_coded_error(429, "rate_limit_error", "enforced_spend_limit_reached"),
    "contract_spend_limit_reached": create_coded_error(429, "rate_limit_error", "contract_spend_limit_reached"),
    "linked_organization": create_coded_error(402, "billing_error", "linked_organization_spend_limit_reached"),
    "monthly spend limit": build_error_response(429, "rate_limit_error", "This would exceed your monthly spend limit."),
    "No credit": build_error_response(402, "billing_error", "No credit."),
}


@pytest.mark.parametrize(
    ("reply", "cause", "quoted"),
    [
        *((reply, "spend_limit", quoted) for quoted, reply in SPEND_LIMIT_ERRORS.items()),
        (
            build_error_response(429, "rate_limit_error", "Quota is 0.", x_should_retry="false"),
            "rate_limit",
            "Quota is 0.",
        ),
        (build_error_response(500, "api_error", "Broken.", x_should_retry="false"), "outage", "Broken."),
    ],
)
def test_permanent_error_is_sent_once_and_named(api, reply, cause, quoted):
    judge = start_judge(api.create_judge(build_prompts(2), deadline=30))
    # A retry would succeed, and so fail this test without waiting for the deadline.
    replies = [reply, reply]
    api.reply = lambda request: replies.pop() if replies else build_grade_response(request)
    result = run_judge(judge)
    assert len(api.requests) == 1 + 2
    assert result.details["missing_causes"] == {cause: 2}
    assert quoted in result.warnings[0]


def test_error_marked_as_retryable_is_retried(api):
    judge = start_judge(api.create_judge(build_prompts(1)))
    replies = [build_error_response(400, "invalid_request_error", x_should_retry="true")]
    api.reply = lambda request: replies.pop() if replies else build_grade_response(request)
    assert run_judge(judge).items[0]["score"] == 4


def test_spend_limit_fails_the_setup_of_a_new_run_but_not_of_a_resumed_one(api, tmp_path, caplog):
    start_judge(api.create_judge(build_prompts(1)), tmp_path / "resumed")
    api.reply = lambda _: SPEND_LIMIT_ERRORS["enforced_spend_limit_reached"]
    with pytest.raises(SetupError, match="spend limit"):
        start_judge(api.create_judge(build_prompts(1), deadline=5), tmp_path / "new")
    start_judge(api.create_judge(build_prompts(1)), tmp_path / "resumed")
    assert "enforced_spend_limit_reached" in caplog.text


def test_unretryable_outage_at_setup_is_a_warning_with_its_cause(api, caplog):
    api.reply = lambda _: build_error_response(500, "api_error", "Broken.", x_should_retry="false")
    start_judge(api.create_judge(build_prompts(1)))
    assert "Broken." in caplog.text


@pytest.mark.parametrize("reply", ["I'd say 4 out of 5.", "", 8, True, [4], {"rating": 4}, '{"score": "4"}'])
def test_unusable_reply_fails_the_setup_with_the_reply_and_the_accepted_form(reply):
    judge = Judge(build_prompts(1), grader=lambda _: reply, rubric={"rhyme": "It rhymes."})
    with pytest.raises(SetupError, match=rf'{re.escape(repr(reply))}.*"score", "rhyme".*0 to 5'):
        start_judge(judge)


def test_grader_that_cannot_compare_fails_the_setup_of_a_pairwise_judge():
    with pytest.raises(SetupError, match=r'3.*"first", "second" or "tie"'):
        start_judge(Judge(build_prompts(1), grader=lambda _: 3, against=100))


def test_reply_is_read_after_its_reasoning():
    reply = '<think>Perhaps {"score": 1}? No.</think>\n{"score": 4}'
    assert (
        run_judge(start_judge(Judge(build_prompts(1), grader=lambda _: reply, rubric="Good."))).items[0]["score"] == 4
    )
