"""The price table and the default model, against the installed SDK."""

import json
import typing

import anthropic.types
import pytest
from anthropic._data import DEPRECATED_MODELS

from tests.support.anthropic_server import build_grade_response
from tests.support.judging import build_prompts, run_judge, start_judge

SDK_MODELS = typing.get_args(typing.get_args(anthropic.types.Model)[0])


@pytest.mark.filterwarnings("ignore:The model:DeprecationWarning")
@pytest.mark.parametrize("model", SDK_MODELS)
def test_every_model_of_the_sdk_has_a_price(api, caplog, model):
    start_judge(api.create_judge(build_prompts(1), model=model))
    assert "will cost" in caplog.text
    assert "prices are unknown" not in caplog.text


def test_default_model_is_offered_and_not_deprecated(api):
    start_judge(api.create_judge(build_prompts(1)))
    assert api.requests[0]["model"] in set(SDK_MODELS) - DEPRECATED_MODELS.keys()


@pytest.mark.parametrize(
    "options", [{"model": "claude-haiku-5-5"}, {"model": "claude-next", "prices": (0.1, 0.5)}], ids=["listed", "given"]
)
def test_cheap_model_grades_everything_with_a_small_max_dollars(api, options):
    result = run_judge(start_judge(api.create_judge(build_prompts(30), max_dollars=0.05, **options)))
    assert result.details["missing"] == 0
    assert result.details["dollars"] == pytest.approx(31 * (600 * 0.1 + 80 * 0.5) / 1e6)


def test_long_request_is_charged_at_the_long_context_price(api):
    judge = start_judge(api.create_judge(build_prompts(1), model="claude-haiku-5-5"))

    def reply_with_long_usage(request):
        status, body, headers = build_grade_response(request)
        return (
            status,
            json.dumps(json.loads(body) | {"usage": {"input_tokens": 200_000, "output_tokens": 1000}}),
            headers,
        )

    api.reply = reply_with_long_usage
    assert run_judge(judge).details["dollars"] == pytest.approx(0.0001 + (200_000 * 0.5 + 1000 * 2.5) / 1e6)
