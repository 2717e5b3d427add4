import html
import json
import re

import pytest

from evalcallbacks.audit.gate.config import DEFAULT_THRESHOLDS
from evalcallbacks.cli.main import main
from tests.support.candidate_runs import build_rate_result, store_candidate_run


@pytest.fixture
def run_gate(tmp_path, capsys):
    """A function that gates a passing run with the given config text, and returns the exit status and the output."""
    store_candidate_run(tmp_path / "run")

    def run(config, *options):
        (tmp_path / "gate.yaml").write_bytes(config.encode())
        status = main(["gate", str(tmp_path / "run"), "--config", str(tmp_path / "gate.yaml"), *options])
        return status, "".join(capsys.readouterr())

    return run


def test_exit_status_is_zero_only_if_every_required_check_passes(run_gate):
    assert run_gate("judge: {at_least: 3.5}")[0] == 0
    assert run_gate("judge: {at_least: 4}")[0] == 1
    assert run_gate("judge: {at_least: 4.5}")[0] == 1
    assert run_gate("judge: {task: absent}")[0] == 1
    assert run_gate("judge: {at_least: 4.5, required: false}")[0] == 0


def test_json_and_html_report_list_the_same_checks(run_gate, tmp_path):
    report = json.loads(run_gate("hellaswag_tiny: {at_least: 0.9}", "--json")[1], parse_constant=pytest.fail)
    check = next(check for check in report["lines"] if check["name"] == "hellaswag_tiny")
    assert (report["passed"], report["step"]) == (False, 1000)
    assert (check["status"], check["estimate"]["value"], check["threshold"]) == ("fail", 0.8, "at least 0.9")
    assert main(["report", str(tmp_path / "run")]) == 0
    page = (tmp_path / "run" / "report.html").read_text().partition('id="checklist"')[2].partition("</section>")[0]
    rows = [html.unescape(re.sub(r"<.*?>", " ", row)) for row in page.split("<tr")[1:]]
    for check in report["lines"]:
        assert any(re.search(rf"{check['name']}\s.*{check['status']}", row, re.DOTALL) for row in rows)


@pytest.mark.parametrize(
    "config",
    [
        "\ufeffpass_at_5:\r\n  at_least: 0.9\r\n",
        "---\n# Ours\nPass@5:\n\n    At Least: 90 %  # high\n    required: Yes\n",
        '{"pass-at-5": {"at_least": 9e-1}}',
        "pass_at_5: {at_least: '.9'}",
    ],
)
def test_equivalent_config_spellings_give_the_same_result(run_gate, config):
    assert [
        check["name"] for check in json.loads(run_gate(config, "--json")[1])["lines"] if check["status"] == "fail"
    ] == ["pass_at_5"]


def test_baseline_is_relative_to_the_config_and_overridden_by_the_option(run_gate, tmp_path):
    store_candidate_run(tmp_path / "better", accuracy=1.0)
    assert run_gate("baseline: better")[0] == 1
    assert run_gate("baseline: better", "--baseline", str(tmp_path / "run"))[0] == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "expected one mapping"),
        ("- judge", "expected one mapping"),
        ("helaswag_tiny: off", "Did you mean hellaswag_tiny?"),
        ("judge: {atleast: 3}", "Did you mean at_least?"),
        ("judge: off\nJudge: on", "duplicate key"),
        ("judge: 3.5", "options such as `at_least: 0.6`"),
        ("judge:\nat_least: 3", "unknown key 'at_least'"),
        ("judge:\n  at_least: 3,5", "decimal point"),
        ("judge:\n  at_least: 3 5", "decimal point"),
        ("judge:\n  at_least:", "decimal point"),
        ("judge: {at_least: .nan}", "decimal point"),
        ("judge: {at_least: baseline 5%}", "decimal point"),
        ("judge: {at_least: 70%}", "not a rate"),
        ("judge: {at_least: baseline}", "requires a baseline"),
        ("judge: {required: maybe}", "true or false"),
        ("judge: {task: [a, b]}", "task must be a single name"),
        ("judge/score: {required: true}", "at_least or at_most is required"),
        ("contamination: {at_most: 5}", "[0, 1]"),
        ("held_out_perplexity: {at_least: 12}", "at_most is required"),
        ("probes_by_type: {types: {needs: off}}", "no type 'needs', only need, feeling"),
        ("saturation: {task: quiz}", "no task 'quiz'"),
        ("baseline_step: 5", "and a baseline"),
        ("\n".join(f"{name}: off" for name in DEFAULT_THRESHOLDS), "no check is required"),
    ],
)
def test_invalid_config_exits_with_an_error(run_gate, config, message):
    status, text = run_gate(config)
    assert (status, "gate.yaml" in text, message in text) == (2, True, True), text


def test_type_names_are_escaped_in_the_terminal(tmp_path, capsys):
    store_candidate_run(tmp_path, probes=build_rate_result("probes", "pass_rate", 0.8, types=("[/red]\x1b[2J",)))
    assert main(["gate", str(tmp_path)]) == 0
    assert r"[/red]\x1b[2J" in capsys.readouterr().out
