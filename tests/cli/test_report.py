import json
import re
import subprocess
import sys

import pytest
from torch.utils.tensorboard import SummaryWriter

from evalcallbacks.cli.main import main
from evalcallbacks.reports.html import GateRow, render_page
from evalcallbacks.reports.report import build_report
from evalcallbacks.stats.saturation.curve import Curve
from tests.support.lightning_runs import Module, build_callback, fit
from tests.support.stored_runs import (
    ACCURACY,
    ESCAPED_INJECTION_TEXT,
    INJECTION_TEXT,
    STEPS,
    build_failed_result,
    build_result,
    get_scores_at_step,
    write_run,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    write_run(
        directory, [(step, build_result(get_scores_at_step(step))) for step in STEPS], last_step=4000, min_gain=0.03
    )
    return directory


def run_report_json(capsys, *arguments):
    assert main(["report", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_report_prints_the_verdict_and_writes_a_self_contained_page(run, capsys):
    assert main(["report", str(run)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"quiz/accuracy  0\.750 \(0\.70\d to 0\.79\d\)  saturated since step", text)
    assert "training until step 4,000" in text
    page = (run / "report.html").read_text("utf-8")
    assert "saturated since step" in page
    assert "Release checklist" in page
    assert not re.search(r'src=|<link|url\(|@import|href="[^#]|fetch\(', page)


def test_verdict_equals_that_of_the_live_run(run, capsys):
    live_curve = Curve(ACCURACY)
    for step in STEPS:
        task_result = build_result(get_scores_at_step(step))
        live_curve.add(step, task_result.metrics["accuracy"], task_result.items, 1e-3)
    curve = run_report_json(capsys, run)["curves"][0]
    assert [point["step"] for point in curve["points"]] == STEPS
    assert curve["verdict"]["sentence"] == live_curve.get_verdict(4000, 0.03).sentence()
    assert curve["verdict"]["gain_left"] == pytest.approx(live_curve.get_verdict(4000, 0.03).gain_left._asdict())
    assert run_report_json(capsys, run, "--min-gain", 0.1)["curves"][0]["verdict"]["min_gain"] == 0.1


def test_failures_are_reported_and_changed_tasks_are_separate_curves(tmp_path, capsys):
    write_run(
        tmp_path,
        [
            (0, build_result([0])),
            (1, build_failed_result()),
            (2, build_result([1], fingerprint="v2")),
            (2, build_failed_result("never")),
        ],
    )
    assert main(["report", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "quiz: failed in 1 of 2 evaluations, last at step 1: out of memory" in text
    assert "items is 'v1' against 'v2'" in text
    curves = [curve for curve in run_report_json(capsys, tmp_path)["curves"] if curve["tag"] == "quiz/accuracy"]
    assert [[point["value"] for point in curve["points"]] for curve in curves] == [[1], [0, None]]


def test_tags_add_a_logged_curve_to_the_stored_curves(tmp_path, capsys):
    write_run(tmp_path, [(0, build_result([1]))])
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("val_loss", 2, 0)
        writer.add_scalar("quiz/accuracy", 1, 0)
    curves = run_report_json(capsys, tmp_path, "--tags", "val_loss", "quiz/*")["curves"]
    assert [curve["tag"] for curve in curves] == ["quiz/accuracy", "quiz/loss", "val_loss"]


def test_untrusted_text_is_escaped_in_the_terminal_and_the_page(tmp_path, capsys):
    task_result = build_result(
        [1], task=INJECTION_TEXT, types=[INJECTION_TEXT], completion=INJECTION_TEXT, warnings=[INJECTION_TEXT]
    )
    store = write_run(
        tmp_path, [(1, task_result)], stop_reason=INJECTION_TEXT, hyperparameters={INJECTION_TEXT: INJECTION_TEXT}
    )
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(ESCAPED_INJECTION_TEXT) == 4
    page = render_page(
        build_report(store, INJECTION_TEXT), [GateRow(INJECTION_TEXT, '"><img', INJECTION_TEXT, INJECTION_TEXT)]
    )
    assert "Release checklist" in page
    assert page.count("<script") == page.count("</script") == 3
    assert not re.search("<img|\x1b|\ud800", page)


def test_secrets_in_hyperparameters_are_not_stored_or_reported(tmp_path, capsys):
    module = Module()
    page = tmp_path / "page.html"
    module.save_hyperparameters({"api_key": "sk-123", "data": {"hf_token": "sk-123", 0: "no"}, "width": 77})
    fit(tmp_path, callback := build_callback(steps=[]), module=module)
    assert main(["report", str(tmp_path), "--json", "--out", str(page)]) == 0
    for text in (capsys.readouterr().out, page.read_text("utf-8"), (callback.folder / "run.json").read_text()):
        assert "sk-123" not in text
        assert re.search("width.{2,9}77", text)


def test_page_reports_omitted_types(tmp_path):
    store = write_run(tmp_path, [(0, build_result([1] * 299 + [0], types=[f"kind {n}" for n in range(300)]))])
    page = render_page(build_report(store, ""))
    assert "200 of 300 types" in page
    assert re.search(r"kind \d+", page)[0] == "kind 299"


def test_page_never_overwrites_the_input_file(tmp_path, capsys):
    (scores := tmp_path / "scores.csv").write_text("step,acc\n1,0.5\n")
    assert main(["report", str(scores), "--out", str(scores)]) == 2
    assert main(["report", str(scores)]) == 0
    assert scores.read_text() == "step,acc\n1,0.5\n"
    assert (tmp_path / "scores.report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo"], "no such file or directory"),
        (["."], "no stored results"),
        ([".", "--min_gain", "0"], "--min_gain must be"),
    ],
)
def test_invalid_arguments_print_one_error_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert re.fullmatch(f"evalcallbacks report: .*{message}.*\n", capsys.readouterr().err)


def test_reading_results_never_imports_torch(run):
    script = f"""
import contextlib, sys
from evalcallbacks.cli.main import main
run = {str(run)!r}
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "numpy" not in sys.modules
assert main(["report", run, "--tags", "*"]) == main(["compare", run + "@100", run]) == 0
assert not {{"torch", "matplotlib"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
