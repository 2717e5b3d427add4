"""Logs to Lightning's `MLFlowLogger`, and reads the metrics back from MLflow's file store."""

import pytest
from lightning.pytorch.loggers import MLFlowLogger

from evalcallbacks.loggers.collection import LoggerCollection
from tests.support.stored_runs import INJECTION_TEXT, build_result

pytestmark = [pytest.mark.external, pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")]

TYPES = [
    *["plain", "数学", "物理", "é", "e", "C++", "C#", "C", "C_u0023", "😀", "a:b", "ab", INJECTION_TEXT],
    *["math/algebra", "math", "math/algebra/linear", "a//b", "/a", "a/", ".", "..", "x/../y", "", " "],
    *["long" * 100 + "1", "long" * 100 + "2", "長" * 100],
]


@pytest.fixture(params=["", "train"], ids=["no_prefix", "prefix"])
def logger(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri(), prefix=request.param)


def read_metrics(logger):
    """Return each metric's `(step, value)` points, by its name without the logger's prefix."""
    client = logger.experiment
    histories = {
        name: client.get_metric_history(logger.run_id, name) for name in client.get_run(logger.run_id).data.metrics
    }
    return {
        name.removeprefix("train-"): [(point.step, point.value) for point in history]
        for name, history in histories.items()
    }


def log_result(collection, step, task_result):
    collection.log(step, {task_result.task: task_result}, {}, {})


def test_each_type_keeps_a_separate_curve_across_a_resume(logger):
    scores = [index / 64 for index in range(len(TYPES))]
    log_result(LoggerCollection([logger]), 0, build_result(scores, types=TYPES))
    log_result(LoggerCollection([logger]), 1, build_result(scores[::-1], types=TYPES[::-1]))
    metrics = read_metrics(logger)
    curves = sorted(points for name, points in metrics.items() if name.startswith("types/"))
    assert curves == [[(0, score), (1, score)] for score in scores]
    assert [step for step, _ in metrics["quiz/accuracy"]] == [0, 1]
    assert metrics["types/quiz/plain"] == [(0, 0.0), (1, 0.0)]
    assert metrics["types/quiz/C_u002b_u002b"][0] == (0, TYPES.index("C++") / 64)


def test_the_main_score_is_logged_for_any_task_name(logger):
    logger.log_metrics({"perplexity": 9.0}, step=0)
    names = ["测验", "考试", "C++", "C#", "quiz", "quiz/accuracy", "a/loss", "a", "..", "..x", "perplexity", "x" * 300]
    scores = [(index + 1) / 128 for index in range(len(names))]
    collection = LoggerCollection([logger])
    for name, score in zip(names, scores, strict=True):
        log_result(collection, 0, build_result([score] * 2, task=name))
    metrics = read_metrics(logger)
    main_curves = [points for name, points in metrics.items() if not name.startswith(("types", "uncertainty", "work"))]
    assert [main_curves.count([(0, score)]) for score in scores] == [1] * len(names)


def test_main_scores_are_logged_when_the_supporting_batch_is_rejected(logger, monkeypatch):
    log_metrics = logger.log_metrics

    def reject_types(metrics, step):
        if any(name.startswith("types/") for name in metrics):
            raise RuntimeError("rejected")
        log_metrics(metrics, step)

    monkeypatch.setattr(logger, "log_metrics", reject_types)
    with pytest.raises(RuntimeError, match="rejected"):
        log_result(LoggerCollection([logger]), 3, build_result([0, 1]))
    assert read_metrics(logger)["quiz/accuracy"] == [(3, 0.5)]
