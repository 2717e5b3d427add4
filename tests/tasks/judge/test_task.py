import math
import threading
from collections import Counter

import pytest
from jsonargparse import ArgumentParser

from evalcallbacks.errors import SetupError
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.judge.task import Judge
from tests.support.judging import build_prompts, get_prompt_index, run_judge, start_judge


def test_default_prompts_are_100_distinct_story_openings():
    judge = Judge()
    assert len({question["prompt"] for question in judge.questions()}) == 100
    assert min(Counter(item["type"] for item in judge.items).values()) >= 10
    assert (judge.name, judge.votes, judge.background) == ("judge", False, True)


def test_custom_rubric_defines_the_metrics_and_is_in_the_system_prompt(api):
    judge = start_judge(api.create_judge(build_prompts(1), rubric={"rhyme": "The lines rhyme."}, against=0))
    assert [metric.name for metric in judge.metrics] == ["score", "rhyme", "win_rate"]
    run_judge(judge)
    assert run_judge(judge, lambda _: " Other.", 1).items[0]["rhyme"] == 4
    assert all("rhyme: The lines rhyme." in request["system"] for request in api.requests)


def test_fingerprint_depends_on_model_and_rubric_but_not_on_max_dollars():
    default_fingerprint = Judge().fingerprint()
    assert Judge(max_dollars=50, concurrency=2).fingerprint() == default_fingerprint
    changes = [{"model": "claude-opus-5"}, {"rubric": "Funny."}, {"temperature": 1}, {"max_new_tokens": 9}]
    assert all(Judge(**change).fingerprint() != default_fingerprint for change in changes)


def test_grader_exception_affects_only_its_own_completion():
    result = run_judge(
        start_judge(Judge(build_prompts(3), grader=lambda question: 2 / (2 - get_prompt_index(question.prompt))))
    )
    assert [item["score"] for item in result.items[:2]] == [1, 2]
    assert math.isnan(result.items[2]["score"])
    assert "ZeroDivisionError" in result.warnings[0]


def test_grader_with_the_wrong_signature_fails_the_setup():
    with pytest.raises(SetupError, match="the grader raised TypeError"):
        start_judge(Judge(build_prompts(1), grader=lambda prompt, completion: 3))


def test_a_grader_in_the_foreground_stays_on_the_training_thread():
    threads = set()
    run_judge(
        start_judge(Judge(build_prompts(3), grader=lambda _: threads.add(threading.get_ident()) or 3, background=False))
    )
    assert threads == {threading.get_ident()}


def test_judge_prompt_contains_every_chat_turn():
    turns = [("user", "Who is Ada?"), ("assistant", "A cat."), ("user", "Go on.")]
    judge = Judge([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    assert judge.questions() == [{"prompt": "user: Who is Ada?\n\nassistant: A cat.\n\nuser: Go on."}]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"rubric": {}}, "rubric must be"),
        ({"rubric": ["grammar"]}, "rubric must be"),
        ({"rubric": {"two words": "x"}}, "invalid axis name"),
        ({"rubric": {"Prompt": "x"}}, "invalid axis name"),
        ({"rubric": {"Score": "x"}}, "differ only in case"),
        ({"max_dollars": math.nan}, "max_dollars"),
        ({"max_dollars": None}, "max_dollars"),
        ({"prices": (1, -5)}, "prices"),
        ({"concurrency": 0}, "concurrency"),
        ({"deadline": 0}, "deadline"),
        ({"against": -1}, "against"),
        ({"temperature": -1}, "temperature"),
        ({"grader": "gpt-4"}, "grader must be a function"),
        ({"grader": len, "data_written_by": "gpt"}, "data_written_by requires `model`"),
        ({"grader": len, "cache_dir": "cache"}, "cache_dir requires `model`"),
        ({"base_url": "http://me:secret@127.0.0.1"}, "no password"),
        ({"check": len}, "does not accept `check`"),
    ],
)
def test_invalid_argument_is_named_in_the_error(options, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        Judge(["Once"], **options)


def return_constant_grade(question):
    return 3 if len(question.completions) == 1 else "tie"


def test_a_judge_is_built_from_yaml_and_from_the_config_that_is_saved():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--task", type=Task)
    parsed = parser.parse_string("""
        task:
          class_path: evalcallbacks.Judge
          init_args:
            prompts: [Story 0 begins.]
            grader: tests.tasks.judge.test_task.return_constant_grade
            rubric: {rhyme: The lines rhyme.}
            against: 4000
            prices: [1, 5]
            max_dollars: .inf
    """)
    for config in (parsed, parser.parse_string(parser.dump(parsed))):
        judge = parser.instantiate(config).task
        assert (judge.config.against, list(judge.config.rubric)) == (4000, ["score", "rhyme"])
        assert run_judge(start_judge(judge)).items[0]["score"] == 3
