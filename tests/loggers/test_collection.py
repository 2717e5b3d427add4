"""Logs through `LoggerCollection`, and reads the events back with TensorBoard's Python loader."""

import csv
import html
import math
import random
import re

import numpy as np
import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.util.tensor_util import make_ndarray

from evalcallbacks.loggers import tensorboard
from evalcallbacks.loggers.collection import LoggerCollection
from evalcallbacks.loggers.tensorboard import create_tensorboard_logger
from evalcallbacks.reports.figures import draw_saturation_figure
from evalcallbacks.schema import Estimate
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.stats.saturation.verdict import Verdict
from tests.support.stored_runs import (
    ACCURACY,
    ESCAPED_INJECTION_TEXT,
    INJECTION_TEXT,
    LOSS,
    STEPS,
    build_failed_result,
    build_result,
    get_scores_at_step,
    log_results,
)


@pytest.fixture
def logger(tmp_path):
    logger = TensorBoardLogger(tmp_path, version=0)
    yield logger
    logger.finalize("success")


def start_collection(logger, task="quiz", resumed_from=None):
    collection = LoggerCollection([logger])
    collection.begin({task: [ACCURACY, LOSS]}, resumed_from)
    return collection


def load_events(logger):
    return EventAccumulator(logger.log_dir, size_guidance={"tensors": 0}).Reload()


def read_points(logger, tag):
    return [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in load_events(logger).Tensors(tag)]


def read_steps(logger, tag):
    return [step for step, _ in read_points(logger, tag)]


def read_texts(logger, tag):
    return [text.decode() for _, text in read_points(logger, tag)]


def read_charts(logger):
    layout = Layout.FromString(read_points(logger, "custom_scalars__config__")[-1][1])
    return {category.title: list(category.chart) for category in layout.category}


def test_every_tag_has_one_point_per_step_in_one_run(logger, tmp_path):
    collection = start_collection(logger)
    curves, verdicts = log_results(collection, STEPS)
    log_results(LoggerCollection([logger]), STEPS[-1:])  # As when `validate` follows `fit`.
    collection.finish(STEPS[-1], curves, verdicts, {"width": 8})
    for tag in ["quiz/accuracy", "quiz/loss", "uncertainty/quiz/accuracy/low", "types/quiz/odd", "samples/quiz"]:
        assert read_steps(logger, tag) == STEPS
    assert read_points(logger, "quiz/accuracy")[-1][1] == 0.75
    assert len({path.parent for path in tmp_path.rglob("*tfevents*")}) == 1


def test_the_main_score_sorts_first_and_the_task_group_has_metrics_and_details(logger):
    task_result = build_result(
        [1, 0], details={"cost": 3, "loss": 9, "model": "text"}, truncated=2, cut_off=0.5, seconds=4.0
    )
    log_results(start_collection(logger), [1], make=lambda step: task_result)
    tags = load_events(logger).PluginTagToContent("scalars")
    assert sorted(tags)[:4] == ["at_a_glance/quiz", "quiz/accuracy", "quiz/cost", "quiz/loss"]
    assert sum(tag.startswith("quiz/") for tag in tags) == 3
    expected = {"at_a_glance/quiz": 0.5, "quiz/loss": 1.5}
    expected |= {"work/quiz/seconds": 4, "work/quiz/truncated": 2, "work/quiz/cut_off": 0.5}
    assert {tag: read_points(logger, tag)[0][1] for tag in expected} == expected


@pytest.mark.parametrize("prefix", ["", "eval"])
def test_every_chart_references_existing_tags(tmp_path, prefix):
    logger = TensorBoardLogger(tmp_path, prefix=prefix)
    log_results(start_collection(logger), STEPS)
    bands = [band for group in read_charts(logger).values() for chart in group for band in chart.margin.series]
    assert len(bands) == 5  # Accuracy and chance, gain and threshold, and loss.
    assert {tag for band in bands for tag in (band.value, band.lower, band.upper)} <= set(
        load_events(logger).Tags()["tensors"]
    )


def test_a_chart_regex_matches_only_its_own_task(logger):
    names = ["a.b(1)", "axb1", "a.b(1)_more"]
    for name in names:
        log_results(start_collection(logger, name), [0], make=lambda step, name=name: build_result([1, 0], task=name))
    (expression,) = read_charts(logger)["By type"][-1].multiline.tag
    matched = [tag for tag in load_events(logger).Tags()["tensors"] if re.match(expression, tag)]
    assert matched == ["types/a.b(1)/odd", "types/a.b(1)/even"]


def test_callbacks_share_one_layout_with_the_user(logger):
    logger.experiment.add_custom_scalars({"User": {"losses": ["Multiline", ["loss"]]}})
    log_results(start_collection(logger), [0])
    start_collection(logger, "other")
    start_collection(logger, resumed_from=0)
    titles = [[chart.title for chart in group] for group in read_charts(logger).values()]
    assert titles[:2] == [["losses"], ["other/accuracy", "quiz/accuracy"]]
    assert read_steps(logger, "quiz/accuracy") == [0]


def test_a_resume_duplicates_no_point_and_keeps_a_late_result(logger):
    def build_judge_result(step):
        return build_result([1], task="judge")

    first = start_collection(logger)
    log_results(first, [0, 10, 20, 30])
    log_results(first, [0, 10], make=build_judge_result)
    resumed = start_collection(logger, resumed_from=20)
    log_results(resumed, [20, 25, 30])
    log_results(resumed, [10, 20, 30], make=build_judge_result)
    assert read_steps(logger, "quiz/accuracy") == read_steps(logger, "samples/quiz") == [0, 10, 20, 25, 30]
    assert read_steps(logger, "judge/accuracy") == [0, 10, 20, 30]


def test_a_new_run_in_a_used_directory_hides_the_old_points(logger):
    log_results(start_collection(logger), [0, 10, 20])
    log_results(start_collection(logger), [0, 15], make=lambda step: build_result([1]))
    assert read_points(logger, "quiz/accuracy") == [(0, 1), (15, 1)]


def test_text_summaries_have_the_verdict_sorted_types_and_changed_items(logger):
    scores = {1: [1, 0, 0, 0], 2: [0, 1, 0, 1]}
    log_results(
        start_collection(logger),
        scores,
        make=lambda step: build_result(scores[step], completion=f"at {step}", warnings=["a warning"]),
    )
    first, second = read_texts(logger, "at_a_glance/quiz/verdict")
    assert "too early to tell" in first
    assert "a warning" in first
    assert first.index(">even<") < first.index(">odd<")
    assert second.index(">odd<") < second.index(">even<")
    (changes,) = read_texts(logger, "won_and_lost/quiz")
    assert "2 items improved and 1 regressed since step 1" in changes
    assert "<td>regressed</td><td>question 0</td><td>at 2 0</td><td>truth 0</td><td>1 → 0</td>" in changes
    samples = [re.findall(r"question \d", text) for text in read_texts(logger, "samples/quiz")]
    assert samples[0] == samples[1] != []


def test_an_item_with_several_samples_shows_the_one_that_passed(logger):
    task_result = build_result([1])
    task_result.items[0] |= {"completions": ["wrong", "right"], "passed": [False, True]}
    log_results(start_collection(logger), [1], make=lambda step: task_result)
    assert re.search("best sample.*<td>right</td>", read_texts(logger, "samples/quiz")[0])


def test_markup_and_control_characters_are_escaped(logger):
    task_result = build_result(
        [1],
        task=INJECTION_TEXT,
        types=[INJECTION_TEXT],
        completion=f"\n\n```\n# {INJECTION_TEXT}",
        warnings=[INJECTION_TEXT],
    )
    collection = start_collection(logger, INJECTION_TEXT)
    collection.finish(1, *log_results(collection, [1], make=lambda step: task_result), {INJECTION_TEXT: INJECTION_TEXT})
    rendered = markdown_to_safe_html(read_texts(logger, f"at_a_glance/{ESCAPED_INJECTION_TEXT}/verdict")[0])
    rendered += markdown_to_safe_html(read_texts(logger, f"samples/{ESCAPED_INJECTION_TEXT}")[0])
    assert set(re.findall(r"<(\w+)", rendered)) == {
        "h3",
        "p",
        "blockquote",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert html.unescape(rendered).count(ESCAPED_INJECTION_TEXT) == 4
    assert read_steps(logger, f"at_a_glance/{ESCAPED_INJECTION_TEXT}/saturation") == [1]


def test_the_number_of_logged_types_is_limited(logger):
    log_results(
        start_collection(logger), [1], make=lambda step: build_result([1] * 300, types=list(map(str, range(300))))
    )
    assert sum(tag.startswith("types/") for tag in load_events(logger).Tags()["tensors"]) == 200


def test_a_failed_task_logs_nan_and_its_error(logger):
    collection = start_collection(logger)
    collection.finish(1, *log_results(collection, [1], make=lambda step: build_failed_result()), {})
    assert math.isnan(read_points(logger, "quiz/accuracy")[0][1])
    assert "failed: out of memory" in read_texts(logger, "at_a_glance/quiz/verdict")[0]


@pytest.mark.parametrize("default_hp_metric", [True, False])
def test_hparams_lists_the_main_scores_with_or_without_default_hp_metric(tmp_path, default_hp_metric):
    logger = TensorBoardLogger(tmp_path, default_hp_metric=default_hp_metric)
    settings = {"model": {"width": 8}, "folder": tmp_path, "clip": math.inf}
    LoggerCollection([logger]).declare_hparams_metrics(["quiz/accuracy"], settings)
    logger.log_hyperparams(settings)
    collection = start_collection(logger)
    collection.finish(0, *log_results(collection, [0]), settings)
    content = load_events(logger).PluginTagToContent("hparams")
    experiment = hparams.parse_experiment_plugin_data(content[hparams.EXPERIMENT_TAG])
    assert experiment.metric_infos[0].name.tag == "quiz/accuracy"
    assert [info.name for info in experiment.hparam_infos] == ["model/width", "folder", "clip"]


def test_figures_are_rate_limited_and_leave_the_rng_state_unchanged(logger, monkeypatch):
    collection = start_collection(logger)
    curves, _ = log_results(collection, [0, 100])
    rng_states = random.getstate(), np.random.get_state()[1].tolist()
    with monkeypatch.context() as patch:
        patch.setattr(tensorboard, "SECONDS_PER_FIGURE", 0)
        log_results(collection, [200], curves)
    collection.finish(400, *log_results(collection, [300, 400], curves), {})
    assert read_steps(logger, "at_a_glance/quiz/saturation") == [200, 400]
    assert read_points(logger, "at_a_glance/quiz/saturation")[0][1][2].startswith(b"\x89PNG")
    assert rng_states == (random.getstate(), np.random.get_state()[1].tolist())


def test_the_figure_marks_the_fit_chance_and_saturation_on_logarithmic_steps():
    curve = Curve(ACCURACY)
    for step in (0, 10, 100):
        curve.add(step, Estimate(0.5, 0.4, 0.6))
    verdict = Verdict("saturated", since=10, fitted=((10, 0.45), (100, 0.55)))
    (axes,) = draw_saturation_figure("quiz/accuracy", curve, verdict).axes
    lines = {line.get_label(): line for line in axes.lines}
    assert axes.get_xscale() == "log"
    assert list(lines["fit"].get_ydata()) == [0.45, 0.55]
    assert lines["chance"].get_ydata()[0] == 0.25
    assert lines["saturated"].get_xdata()[0] == 10
    assert lines["step 0"].get_ydata()[0] == 0.5


def test_other_loggers_get_the_scalars_after_one_fails(tmp_path):
    class FailingLogger:
        def log_metrics(self, metrics, step):
            raise OSError("quota")

    logger = CSVLogger(tmp_path)
    with pytest.raises(OSError, match="quota"):
        LoggerCollection([FailingLogger(), logger]).log(
            7, {"quiz": build_result(get_scores_at_step(2000))}, {}, {}, {"extra": 2.0}
        )
    logger.save()
    (row,) = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert [row[name] for name in ("step", "quiz/accuracy", "extra")] == ["7", "0.75", "2.0"]
    assert float(row["uncertainty/quiz/accuracy/low"]) < 0.75


def test_hparams_have_the_names_and_values_that_lightning_logs(tmp_path):
    settings = {"model": {"width": 8, "layers": [{"size": 1}, {"size": 2}]}, "betas": [0.9], "tags": [], "clip": None}
    reference = TensorBoardLogger(tmp_path, name="reference")
    reference.log_hyperparams(settings)
    reference.finalize("success")
    candidate = create_tensorboard_logger(tmp_path / "candidate")
    LoggerCollection([candidate]).finish(0, {}, {}, settings)
    candidate.finalize("success")
    expected, actual = (
        hparams.parse_session_start_info_plugin_data(content[hparams.SESSION_START_INFO_TAG]).hparams
        for content in (load_events(logger).PluginTagToContent("hparams") for logger in (reference, candidate))
    )
    assert dict(actual) == dict(expected)
    assert "model/layers/1/size" in actual


def test_the_default_logger_writes_directly_into_its_directory_and_resumes(tmp_path):
    create_tensorboard_logger(tmp_path / "unused").finalize("success")
    logger = create_tensorboard_logger(tmp_path / "run")
    log_results(start_collection(logger), [0, 10, 20])
    log_results(start_collection(logger, resumed_from=10), [15])
    logger.finalize("success")
    assert read_steps(logger, "quiz/accuracy") == read_steps(logger, "samples/quiz") == [0, 10, 15]
    assert "By type" in read_charts(logger)
    assert {path.parent for path in tmp_path.glob("*/*")} == {tmp_path / "run"}


def test_a_pytorch_lightning_logger_also_gets_charts(tmp_path):
    logger = pytest.importorskip("pytorch_lightning.loggers").TensorBoardLogger(tmp_path)
    log_results(start_collection(logger), [0])
    assert "By type" in read_charts(logger)
