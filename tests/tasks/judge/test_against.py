"""Each `win_rate` curve has a single baseline."""

import math
from pathlib import Path

import pytest

from evalcallbacks import Judge
from evalcallbacks.reports.comparison import build_comparison
from tests.support.judging import build_prompts, run_judge, start_judge
from tests.support.lightning_runs import DeterministicModule, build_callback, fit


def prefer_longer(question):
    lengths = [len(completion) for completion in question.completions]
    return 3 if len(lengths) == 1 else "first" if lengths[0] > lengths[1] else "second"


def create_judge(against=None):
    return Judge(build_prompts(2), grader=prefer_longer, against=against, max_new_tokens=2, background=False)


@pytest.mark.parametrize(("against", "expected_steps"), [(0, [0, 2, 4]), (2, [2, 4])])
def test_resume_starts_a_new_curve_only_with_another_baseline(tmp_path, capsys, against, expected_steps):
    first = build_callback([create_judge(0)], every_n_steps=2)
    trainer = fit(tmp_path, first, module=DeterministicModule(), max_steps=2)
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    resumed = build_callback([create_judge(against)], every_n_steps=2)
    fit(tmp_path, resumed, module=DeterministicModule(), max_steps=4, ckpt_path=tmp_path / "last.ckpt")
    assert list(resumed.history["judge/win_rate"]) == expected_steps
    assert ("new curve" in capsys.readouterr().out) == (against != 0)


def test_fingerprint_distinguishes_baselines_but_not_spellings_of_a_path():
    fingerprints = [str(create_judge(against).fingerprint()) for against in (None, 0, 4, "4", "runs/a", "runs/b")]
    assert len(set(fingerprints)) == len(fingerprints)
    assert create_judge("./runs/a/").fingerprint() == create_judge(Path("runs/a")).fingerprint()


def test_baseline_stays_the_same_if_its_run_trains_further(tmp_path):
    baseline = start_judge(create_judge(), tmp_path / "baseline")
    run_judge(baseline, lambda _: " Short.", step=1)
    start_judge(create_judge(tmp_path / "baseline"), tmp_path / "run")
    run_judge(baseline, lambda _: " A very much longer completion.", step=2)
    resumed = start_judge(create_judge(tmp_path / "baseline"), tmp_path / "run")
    assert [item["win_rate"] for item in run_judge(resumed, lambda _: " Medium length.").items] == [1, 1]


def test_runs_with_different_baselines_compare_in_score_but_not_in_win_rate(tmp_path):
    for against in (0, 2):
        fit(
            tmp_path / str(against),
            build_callback([create_judge(against)], every_n_steps=2),
            module=DeterministicModule(),
        )
    (difference,) = build_comparison([str(tmp_path / "0"), str(tmp_path / "2")]).differences["judge"]
    assert difference.metrics["score"].value == 0
    assert math.isnan(difference.metrics["win_rate"].value)
