"""Loads a resumed run in TensorBoard's Python and Rust servers, and checks the pages in Chromium."""

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from evalcallbacks.loggers.collection import LoggerCollection
from tests.support.browser import launch_chromium, new_page, query_tensorboard, serve_tensorboard, wait_for_scalar
from tests.support.stored_runs import (
    ACCURACY,
    ESCAPED_INJECTION_TEXT,
    INJECTION_TEXT,
    LOSS,
    build_result,
    get_scores_at_step,
    log_results,
)

pytestmark = pytest.mark.external
expect = pytest.importorskip("playwright.sync_api").expect

INITIAL_STEPS = list(range(0, 3001, 200))
RESUME_STEP = 1000
RESUMED_STEPS = list(range(1100, 2001, 100))


def create_step_result(step):
    return build_result(get_scores_at_step(step), completion=INJECTION_TEXT)


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    """A run that reached step 3,000, resumed from step 1,000 and ended at step 2,000."""
    directory = tmp_path_factory.mktemp("logs")
    for part, (steps, resumed_from) in enumerate([(INITIAL_STEPS, None), (RESUMED_STEPS, RESUME_STEP)]):
        logger = TensorBoardLogger(directory, version=0, filename_suffix=str(part))
        collection = LoggerCollection([logger])
        collection.declare_hparams_metrics(["quiz/accuracy"], {"width": 8})
        logger.log_hyperparams({"width": 8})
        collection.begin({"quiz": [ACCURACY, LOSS]}, resumed_from)
        restored_steps = [step for step in INITIAL_STEPS if resumed_from and step <= resumed_from]
        curves, _ = log_results(LoggerCollection([]), restored_steps, None, create_step_result)
        _, verdicts = log_results(collection, steps, curves, create_step_result)
        collection.finish(steps[-1], curves, verdicts, {"width": 8})
        logger.log_metrics({f"end of part {part}": 1}, steps[-1])
        logger.finalize("success")
    return directory


@pytest.fixture(scope="module")
def page(log_directory):
    with serve_tensorboard(log_directory) as address, launch_chromium() as browser:
        wait_for_scalar(address, "end of part 1")
        page = new_page(browser)
        page.goto(address)
        yield page


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


@pytest.mark.parametrize("load_fast", [True, False])
def test_a_resume_neither_duplicates_nor_drops_points(log_directory, load_fast):
    expected = [step for step in INITIAL_STEPS if step <= RESUME_STEP] + RESUMED_STEPS
    with serve_tensorboard(log_directory, load_fast=load_fast) as address:
        run = wait_for_scalar(address, "end of part 1")
        for tag in ["quiz/accuracy", "at_a_glance/quiz", "uncertainty/quiz/accuracy/low", "types/quiz/odd"]:
            assert [
                step for _, step, _ in query_tensorboard(address, "plugin/scalars/scalars", run=run, tag=tag)
            ] == expected
        texts = query_tensorboard(address, "plugin/text/text", run=run, tag="samples/quiz")
        assert texts[-1]["step"] == RESUMED_STEPS[-1]
        figures = query_tensorboard(address, "plugin/images/images", run=run, tag="at_a_glance/quiz/saturation")
        assert [figure["step"] for figure in figures] == RESUMED_STEPS[-1:]


def test_the_first_screen_has_the_main_score_and_its_figure(page):
    open_tab(page, "Time Series")
    cards = page.locator("card-view")
    expect(cards.nth(0)).to_contain_text("at_a_glance/quiz")
    expect(cards.nth(0)).to_contain_text("0.75")
    expect(cards.nth(1).locator("img")).to_have_js_property("naturalWidth", 670)
    assert cards.count() < 10


def test_the_score_and_its_gain_are_drawn_with_bands(page):
    open_tab(page, "Custom Scalars")
    charts = page.locator("tf-custom-scalar-margin-chart-card:visible")
    expect(charts).to_have_count(2)
    for chart in charts.all():
        expect(chart).to_contain_text("Matches (2)")  # the curve, and chance or min_gain
        expect(chart.locator("path.area[d^='M']")).to_have_count(2)


def test_the_text_tab_shows_the_verdict_and_escapes_markup_in_completions(page):
    open_tab(page, "Text")
    cards = page.locator("tf-text-loader")
    expect(cards.filter(has_text="at_a_glance/quiz/verdict")).to_contain_text("saturated since step")
    samples = cards.filter(has_text="samples/quiz")
    expect(samples.locator("tbody td").nth(1)).to_have_text(f"{ESCAPED_INJECTION_TEXT} 0")
    expect(samples.locator("table :is(script, img, strong, code)")).to_have_count(0)
    assert page.evaluate("window.hacked") is None


def test_hparams_has_the_final_score(page):
    open_tab(page, "HParams")
    table = page.locator("tf-hparams-table-view")
    expect(table).to_contain_text("quiz/accuracy")
    expect(table).to_contain_text("0.75000")
