"""The gate on a real run of train.py, with a judge on the loopback server."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from openpyxl import load_workbook

from evalcallbacks import Judge
from evalcallbacks.cli.main import main
from tests.support.anthropic_server import DUMMY_API_KEY, build_grade_response, get_user_message, serve_mock_api

RUN = "runs/demo/version_0"
#: Thresholds that a model passes after 150 steps, and fails when untrained.
LENIENT_CONFIG = f"""
baseline: {RUN}
baseline_step: 0
held_out_perplexity: {{at_most: [100, baseline - 50%]}}
out_of_domain_perplexity: {{at_most: baseline - 10%}}
perplexity_gap: {{at_most: 100}}
hellaswag_tiny: {{at_least: 0.2}}
ratings: {{at_least: 0.5}}
judge: {{at_least: baseline + 0.25}}
"""


def compute_grade(completion):
    """Return the grade of both the simulated judge and the simulated rater, based on the sentence count."""
    return min(completion.count(". "), 10) // 2


@pytest.mark.slow
def test_trained_run_fails_the_defaults_and_passes_a_lenient_config(tmp_path, monkeypatch, capsys):
    def run_gate(*options):
        capsys.readouterr()
        status = main(["gate", RUN, "--json", *options])
        return status, {check["name"]: check for check in json.loads(capsys.readouterr().out)["lines"]}

    def run_hint(check, *options):
        assert check["status"] == "not measured"
        assert main([*shlex.split(check["command"])[1:], *options]) == 0

    monkeypatch.chdir(tmp_path)
    with serve_mock_api() as api:
        api.reply = lambda request: build_grade_response(
            request, compute_grade(get_user_message(request).partition("<completion>")[2])
        )
        judge = {"class_path": "evalcallbacks.Judge", "init_args": {"base_url": api.url, "max_new_tokens": 60}}
        settings = {"tasks": ["hellaswag_tiny", "probes", "pass_at_5"], "benchmark": {"steps": [], "tasks": [judge]}}
        Path("train.yaml").write_text(yaml.safe_dump(settings | {"trainer": {"max_steps": 150}}))
        subprocess.run([sys.executable, Path(__file__).parents[2] / "train.py", "--config", "train.yaml"], check=True)
    assert not [path for path in Path(RUN).rglob("*") if path.is_file() and DUMMY_API_KEY.encode() in path.read_bytes()]

    status, checks = run_gate()
    assert (status, checks["hellaswag_tiny"]["status"], checks["contamination: probes"]["status"]) == (
        1,
        "fail",
        "pass",
    )
    Path("TEXT").write_text("\n\n".join(question["prompt"] for question in Judge().questions()))
    run_hint(checks["out_of_domain_perplexity"])
    run_hint(checks["ratings"], "--sheet", "ratings.xlsx")
    workbook = load_workbook("ratings.xlsx")
    for row in workbook.worksheets[0].iter_rows(min_row=2):
        row[3].value = compute_grade(row[2].value)
    workbook.save("ratings.xlsx")
    run_hint(checks["ratings"], "--sheet", "ratings.xlsx")

    Path("gate.yaml").write_text(LENIENT_CONFIG)
    run_hint(run_gate("--config", "gate.yaml")[1]["out_of_domain_perplexity"])  # Now missing in the baseline.
    status, checks = run_gate("--config", "gate.yaml")
    assert status == 0, [check for check in checks.values() if check["required"] and check["status"] != "pass"]
    status, checks = run_gate("--config", "gate.yaml", "--step", "0")
    assert (status, checks["held_out_perplexity"]["status"], checks["judge"]["status"]) == (1, "fail", "fail")
