"""Tests of the judge in a training run, with the Anthropic SDK client and the mock server."""

import json
import math
import os
import threading

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pandas import read_csv

from evalcallbacks import SetupError, evaluate
from evalcallbacks.tasks.judge.grading import TEST_COMPLETION
from tests.support.anthropic_server import DUMMY_API_KEY, build_error_response, build_grade_response, get_user_message
from tests.support.judging import build_prompts
from tests.support.lightning_runs import (
    DeterministicModule,
    Module,
    SimulatedCrash,
    StepActionCallback,
    build_callback,
    build_gpt,
    fit,
    get_curve_values,
    have_equal_weights,
    read_stored_curve,
)
from tests.support.tiny_models import build_tiny_tokenizer


def build_judge_callback(api, **options):
    return build_callback([api.create_judge(build_prompts(4), max_new_tokens=6)], steps=[3], **options)


def delay_responses_until(event):
    return lambda request: (
        (TEST_COMPLETION in get_user_message(request) or event.wait(60)) and build_grade_response(request)
    )


def test_training_does_not_wait_for_grades_and_logs_each_at_its_evaluation_step(api, tmp_path):
    last_batch = threading.Event()
    logger = CSVLogger(tmp_path)
    api.reply = delay_responses_until(last_batch)
    arrivals = []
    callback = build_judge_callback(api, on_result=lambda step, _: arrivals.append((step, last_batch.is_set())))
    trainer = fit(
        tmp_path,
        callback,
        StepActionCallback(5, lambda _: last_batch.set()),
        module=Module(build_gpt(dropout=0.5)),
        logger=logger,
    )
    assert arrivals == [(0, True), (3, True), (6, True)]
    logged = read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="judge/score")
    assert logged[["step", "judge/score", "judge/missing"]].to_numpy().tolist() == [[0, 4, 0], [3, 4, 0], [6, 4, 0]]
    assert logged["judge/dollars"].iloc[-1] == pytest.approx(len(api.requests) * 0.001)
    baseline_trainer = fit(tmp_path, module=Module(build_gpt(dropout=0.5)))
    assert have_equal_weights(trainer.lightning_module.state_dict(), baseline_trainer.lightning_module.state_dict())


def test_completions_ungraded_at_a_crash_are_graded_on_the_resume(api, tmp_path):
    api.reply = delay_responses_until(api.shutdown_event)
    crashed = build_judge_callback(api)
    with pytest.raises(SimulatedCrash):
        fit(
            tmp_path,
            crashed,
            ModelCheckpoint(tmp_path, "saved", every_n_train_steps=4),
            StepActionCallback(5),
            module=DeterministicModule(),
        )
    assert read_stored_curve(crashed.folder, "judge") == {}
    api.reply = build_grade_response
    resumed = build_judge_callback(api)
    fit(tmp_path, resumed, module=DeterministicModule(), ckpt_path=tmp_path / "saved.ckpt")
    assert get_curve_values(resumed, "judge/score") == read_stored_curve(resumed.folder, "judge") == {0: 4, 3: 4, 6: 4}
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and DUMMY_API_KEY.encode() in path.read_bytes()]
    assert DUMMY_API_KEY not in json.dumps(
        torch.load(tmp_path / "saved.ckpt", weights_only=True)["callbacks"], default=str
    )


def test_end_of_training_waits_at_most_grading_deadline(api, tmp_path, capsys):
    api.reply = delay_responses_until(api.shutdown_event)
    assert fit(tmp_path, build_judge_callback(api, grading_deadline=0.1)).global_step == 6
    assert "still ungraded" in "".join(capsys.readouterr())


def test_a_rejected_key_ends_the_run_before_its_first_step(api, tmp_path):
    os.environ["ANTHROPIC_API_KEY"] = "a-wrong-key"
    module = Module()
    with pytest.raises(SetupError, match="the key was rejected"):
        fit(tmp_path, build_judge_callback(api), module=module)
    assert module.seen == []


@pytest.mark.parametrize(("failure_count", "score"), [(2, 4), (3, math.nan)])
def test_evaluate_waits_for_the_grades_and_gives_nan_where_over_a_fifth_are_missing(api, failure_count, score):
    failing_prompts = build_prompts(failure_count)
    api.reply = lambda request: (
        build_error_response(529, "overloaded_error")
        if any(prompt in get_user_message(request) for prompt in failing_prompts)
        else build_grade_response(request)
    )
    result = evaluate(build_gpt(), build_tiny_tokenizer(), [api.create_judge(build_prompts(10), max_new_tokens=4)])[
        "judge"
    ]
    assert result.metrics["score"].value == pytest.approx(score, nan_ok=True)
    assert result.details["missing"] == failure_count
