import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from evalcallbacks.audit.gate.checklist import get_gate_rows, run_gate, save_settings
from evalcallbacks.audit.gate.thresholds import divide_estimates
from evalcallbacks.errors import SetupError
from evalcallbacks.schema import UNMEASURED, Record
from evalcallbacks.stats.intervals import estimate_metric
from tests.support.candidate_runs import PERPLEXITY, STEP, build_judge_result, build_rate_result, store_candidate_run
from tests.support.stored_runs import STEPS, build_result, get_scores_at_step, write_run


def run_checklist(store, step=None, **settings):
    return run_gate(store, "my run", settings, source="gate.yaml", step=step)


def get_checks(store, **settings):
    return {check.name: check for check in run_checklist(store, **settings).checks}


def get_unpassed_checks(store, **settings):
    return {
        name: check.status
        for name, check in get_checks(store, **settings).items()
        if check.required and check.status != "pass"
    }


@pytest.fixture(scope="module")
def passing_run(tmp_path_factory):
    return store_candidate_run(tmp_path_factory.mktemp("passing"))


def test_passing_run_passes_every_check(passing_run):
    checks = get_checks(passing_run)
    assert list(dict.fromkeys(name.partition(":")[0] for name in checks)) == [
        *["held_out_perplexity", "out_of_domain_perplexity", "perplexity_gap", "hellaswag_tiny", "probes"],
        *["probes_by_type", "pass_at_5", "ratings", "judge", "judge_agreement", "contamination", "saturation"],
    ]
    assert run_checklist(passing_run).passed
    assert checks["perplexity_gap"].estimate.value == pytest.approx(50 / 10)
    assert {"probes_by_type: need", "probes_by_type: feeling"} < checks.keys()


@pytest.mark.parametrize(
    ("threshold", "status"), [("0.75", "pass"), ("0.78", "undecided"), ("83%", "undecided"), ("0.85", "fail")]
)
def test_status_depends_on_the_whole_interval(passing_run, threshold, status):
    # Wilson's interval for 320 of 400 is 0.758 to 0.836.
    settings = {"hellaswag_tiny": {"at_least": threshold}}
    assert get_checks(passing_run, **settings)["hellaswag_tiny"].status == status
    assert run_checklist(passing_run, **settings).passed == (status == "pass")


@pytest.mark.parametrize(
    ("overrides", "failing"),
    [
        ({"perplexity": 20}, {"held_out_perplexity"}),
        ({"out_of_domain": 125}, {"perplexity_gap"}),
        ({"out_of_domain": 500}, {"out_of_domain_perplexity", "perplexity_gap"}),
        ({"leaked": 5}, {"contamination: hellaswag_tiny", "contamination: probes", "contamination: pass_at_5"}),
        ({"judge": build_judge_result(STEP, [0, 1, 2, 3] * 25)}, {"judge", "ratings"}),
        ({"judge": build_judge_result(STEP, texts=[f" {n} {4 + n % 2}" for n in range(100)])}, {"judge_agreement"}),
    ],
)
def test_each_defect_fails_only_its_checks(tmp_path, overrides, failing):
    assert get_unpassed_checks(store_candidate_run(tmp_path, **overrides)) == dict.fromkeys(failing, "fail")


def test_one_weak_type_fails_although_the_mean_passes(tmp_path):
    probes = build_rate_result("probes", "pass_rate", 1.0, types=("need", "feeling"))
    weak = build_rate_result("probes", "pass_rate", 0.0, types=("need", "feeling")).by_type["need"]
    store = store_candidate_run(tmp_path, probes=replace(probes, by_type=probes.by_type | {"need": weak}))
    assert get_unpassed_checks(store) == {"probes_by_type: need": "fail"}
    assert run_checklist(store, probes_by_type={"types": {"need": {"required": "no"}}}).passed
    assert run_checklist(store, probes_by_type={"types": {"need": "off"}}).passed


def test_missing_result_is_not_measured_and_has_a_command(tmp_path):
    store = store_candidate_run(tmp_path, out_of_domain=math.nan, judge=None, leaked=None, rated=0)
    commands = {name: check.command for name, check in get_checks(store).items() if check.status == "not measured"}
    assert commands == {
        "out_of_domain_perplexity": "evalcallbacks eval 'my run' --step 1000 --out_of_domain TEXT",
        "perplexity_gap": "evalcallbacks eval 'my run' --step 1000 --out_of_domain TEXT",
        "ratings": "evalcallbacks rate 'my run' --task probes --steps 1000",
        "judge": "evalcallbacks eval 'my run' --step 1000 --tasks judge",
        "judge_agreement": "evalcallbacks eval 'my run' --step 1000 --tasks judge",
        "contamination: hellaswag_tiny": "evalcallbacks check 'my run' --train TEXT",
        "contamination: probes": "evalcallbacks check 'my run' --train TEXT",
        "contamination: pass_at_5": "evalcallbacks check 'my run' --train TEXT",
    }
    assert not run_checklist(store).passed


def test_too_few_ratings_are_not_measured(tmp_path):
    assert get_unpassed_checks(store_candidate_run(tmp_path, rated=19)) == {
        "ratings": "not measured",
        "judge_agreement": "not measured",
    }


def test_scores_and_ratings_of_earlier_steps_are_not_used(tmp_path):
    store = store_candidate_run(tmp_path)
    store.write(Record(2 * STEP, build_judge_result(2 * STEP)))
    store.write(
        Record(
            2 * STEP,
            replace(
                build_rate_result("probes", "pass_rate", 0.5),
                items=[],
                by_type={},
                metrics={"pass_rate": UNMEASURED},
                error="out of memory",
            ),
        )
    )
    checks = get_checks(store)
    assert {checks[name].status for name in ("hellaswag_tiny", "ratings", "probes")} == {"not measured"}
    assert "last step: 1,000" in checks["hellaswag_tiny"].note
    assert "out of memory" in checks["probes"].note
    assert run_checklist(store, step=STEP).passed
    with pytest.raises(SetupError, match="The nearest are 1000, 2000"):
        run_checklist(store, step=1500)


def test_baseline_comparison_is_paired_by_item(passing_run, tmp_path):
    # The two intervals overlap widely, but 12 of 400 items regressed and none improved.
    store = store_candidate_run(tmp_path, accuracy=0.77)
    settings = {"baseline": str(passing_run.folder)}
    check = get_checks(store, **settings, hellaswag_tiny={"at_least": "baseline"})["hellaswag_tiny"]
    assert check.status == "fail"
    assert check.baseline.value == 0.8
    expected = stats.ttest_1samp([-1] * 12 + [0] * 388, 0).confidence_interval()
    assert check.change == pytest.approx((-0.03, *expected), abs=0.002)
    assert run_checklist(store, **settings).passed
    both = {"at_least": ["baseline - 0.05", "0.9"]}
    assert get_unpassed_checks(store, **settings, hellaswag_tiny=both) == {"hellaswag_tiny": "fail"}


@pytest.mark.parametrize(
    ("changes", "failing"),
    [
        ({"perplexity": 10.4}, []),
        ({"perplexity": 10.6}, ["held_out_perplexity"]),
        ({"perplexity": 9.2}, []),
        ({"perplexity": 9.0}, ["perplexity_gap"]),
    ],
)
def test_relative_percentage_refers_to_the_baseline_score(passing_run, tmp_path, changes, failing):
    assert (
        list(get_unpassed_checks(store_candidate_run(tmp_path, **changes), baseline=str(passing_run.folder))) == failing
    )


def test_missing_or_different_baseline_task_is_not_measured(passing_run, tmp_path):
    other = replace(build_rate_result("probes", "pass_rate", 0.1), fingerprint={"items": "others"})
    checks = get_checks(passing_run, baseline=str(store_candidate_run(tmp_path, probes=other, pass_at_5=None).folder))
    assert (checks["probes"].status, checks["pass_at_5"].status) == ("not measured", "not measured")
    assert "differs in items" in checks["probes"].note
    assert str(tmp_path) in checks["pass_at_5"].command


def test_any_metric_or_detail_can_be_checked(passing_run):
    settings = {"judge/ending": {"at_least": "4.5"}, "judge/dollars": {"at_most": "1"}, "judge/typo": {"at_most": "1"}}
    assert get_unpassed_checks(passing_run, **settings) == {"judge/ending": "fail", "judge/typo": "not measured"}


def test_judge_warnings_appear_in_the_check_details(tmp_path):
    store = store_candidate_run(
        tmp_path, judge=replace(build_judge_result(STEP), warnings=["Self-preference: the same family."])
    )
    assert "Self-preference" in get_checks(store)["judge"].format_details()


@pytest.mark.parametrize(("last_step", "status"), [(2000, "pass"), (300, "fail"), (100, "undecided")])
def test_saturation_check_follows_the_verdict(tmp_path, last_step, status):
    steps = STEPS if last_step == 2000 else range(0, last_step + 1, 100 if last_step == 100 else 20)
    check = get_checks(write_run(tmp_path, [(step, build_result(get_scores_at_step(step))) for step in steps]))[
        "saturation: quiz"
    ]
    assert (check.status, check.required) == (status, False)
    assert ("saturated since step" in check.note) == (status == "pass")


def test_perplexity_gap_interval_covers_the_true_ratio():
    logs = np.random.default_rng(0).normal([[2], [4]], [[0.3], [0.6]], (1000, 2, 30))
    ratios = [
        divide_estimates(estimate_metric(PERPLEXITY, numerator), estimate_metric(PERPLEXITY, denominator))
        for denominator, numerator in np.exp(logs)
    ]
    assert 0.93 <= np.mean([low <= math.e**2 <= high for _, low, high in ratios]) <= 0.97


def test_deleted_baseline_does_not_break_the_html_report(tmp_path):
    store = store_candidate_run(tmp_path / "new")
    baseline = store_candidate_run(tmp_path / "old")
    save_settings(store, {"baseline": str(baseline.folder)}, "gate.yaml", None)
    assert get_gate_rows(store, "new")[-1].status == "pass"
    shutil.rmtree(baseline.folder)
    (row,) = get_gate_rows(store, "new")
    assert (row.status, "no such" in row.text) == ("not measured", True)
