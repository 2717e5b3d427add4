import pytest

pytestmark = pytest.mark.external


@pytest.mark.parametrize("name", ["hellaswag", "arc_easy", "piqa", "mmlu", "lambada", "triviaqa", "chat"])
def test_a_public_model_matches_standalone_lm_eval(name, data_dir, tmp_path):
    from tests.support.lm_eval_peer import CASES, build_local_overrides, run_evalcallbacks, run_lm_eval

    overrides = build_local_overrides(CASES[name], data_dir, 3, tmp_path)
    result = run_evalcallbacks(CASES[name], overrides)
    metrics, outputs = run_lm_eval(CASES[name], overrides, 1)
    assert metrics
    assert {metric: result.metrics[metric].value for metric in metrics} == pytest.approx(metrics, rel=1e-3)
    for row, expected in zip(result.items, outputs, strict=True):
        assert row.get("completions", row.get("logprobs")) == pytest.approx(expected, abs=2e-3)
