"""Tests the HTML report in Chromium."""

import math

import pytest

from evalcallbacks.cli.main import main
from evalcallbacks.reports import item_pack
from tests.support.browser import launch_chromium, new_page
from tests.support.stored_runs import (
    ESCAPED_INJECTION_TEXT,
    INJECTION_TEXT,
    STEPS,
    build_failed_result,
    build_result,
    get_scores_at_step,
    write_run,
)

pytestmark = pytest.mark.external
expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens a report. Fails on any page error, console message or external request."""
    page = new_page(browser)
    path = tmp_path / "page.html"
    errors = []
    requests = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(source=tmp_path):
        assert main(["report", str(source), "--out", str(path)]) == 0
        page.goto(path.as_uri())
        expect(page.locator(".chart svg").first).to_be_visible()
        return page

    yield open_page
    page.close()
    assert errors == []
    assert requests == [path.as_uri()]


def expect_prompts(page, *indices):
    expect(page.locator(".item td:first-child span:last-child")).to_have_text(
        [f"question {index}" for index in indices]
    )


def test_chart_shows_interval_chance_fit_and_saturation_step(tmp_path, open_report):
    write_run(tmp_path, [(step, build_result(get_scores_at_step(step))) for step in STEPS])
    page = open_report()
    for part in ["path.band", "path.chance", "path.fit", "path.since"]:
        expect(page.locator(f".chart {part}")).to_have_count(1)
    expect(page.locator(".readout")).to_contain_text("step 2,000: 0.750")
    page.locator(".chart").hover(position={"x": 46, "y": 100})
    expect(page.locator(".readout")).to_contain_text("step 0: 0.250")
    page.get_by_role("button", name="loss").click()
    expect(page.locator(".readout")).to_contain_text("step 2,000: 1.250")
    expect(page.locator("#checklist")).to_contain_text("not measured")


def test_step_axis_is_logarithmic_until_unchecked(tmp_path, open_report):
    write_run(tmp_path, [(step, build_result([1, 0])) for step in (1, 10, 100)])
    page = open_report()

    def get_middle_position():
        first, second, third = (float(dot.get_attribute("cx")) for dot in page.locator(".chart .dot").all()[:3])
        return (second - first) / (third - first)

    assert get_middle_position() == pytest.approx(1 / 2)
    page.uncheck("#logarithmic")
    assert get_middle_position() == pytest.approx(9 / 99)


def test_items_are_filtered_by_change_type_text_and_step(tmp_path, open_report):
    scores = {1: [1, 1, 0, 0], 2: [0, 1, 0, 1], 3: [0, 0, 1, 1]}
    write_run(tmp_path, [(step, build_result(scores[step], completion=f"output at {step}:")) for step in scores])
    page = open_report()
    for show, items in {
        "won": [2],
        "lost": [1],
        "forgotten": [0, 1],
        "worst": [0, 1, 2, 3],
        "best": [3, 2, 1, 0],
    }.items():
        page.select_option("#show", show)
        expect_prompts(page, *items)
    page.select_option("#type", "even")
    expect_prompts(page, 3, 1)
    page.fill("#search", "OUTPUT at 3: 1")
    expect_prompts(page, 1)
    page.fill("#search", "")
    page.fill("#step", "0")
    expect(page.locator(".item .sample")).to_have_text(["output at 1: 1", "output at 1: 3"])


def test_item_in_later_block_shows_its_answer_at_every_step(tmp_path, open_report):
    completions = {0: "first", 10: "second", 20: "second"}
    write_run(tmp_path, [(step, build_result([1] * 1200, completion=completions[step])) for step in completions])
    page = open_report()
    page.click("#next")
    expect_prompts(page, *range(20, 40))
    page.fill("#search", "question 1199")
    expect_prompts(page, 1199)
    page.click(".item")
    expect(page.locator(".answers td td")).to_have_text(
        ["step 0", "1", "first 1199", "steps 10 to 20", "1", "second 1199"]
    )


def test_choice_is_shown_as_text_with_pass_status(tmp_path, open_report):
    task_result = build_result([1, 0, 0.5], task="choose")
    for row, question, prediction in zip(task_result.items, task_result.questions, [1, 0, None], strict=True):
        row["prediction"] = prediction
        question |= {"choices": ["cat", "dog"], "answer": 1}
    write_run(tmp_path, [(1, build_result([1])), (1, task_result)])
    page = open_report()
    page.select_option("#task", label="choose")
    expect(page.locator(".item .sample")).to_have_text(["dog", "cat", "(no single choice)"])
    expect(page.locator(".item .sample")).to_have_class(["sample passed", "sample failed", "sample"])


def test_row_shows_passing_sample_first_and_click_shows_all(tmp_path, open_report):
    task_result = build_result([1])
    task_result.items[0] |= {"completions": ["a", "b", "c"], "passed": [False, False, True]}
    write_run(tmp_path, [(1, task_result)])
    page = open_report()
    expect(page.locator(".item td").nth(1).locator("div > div")).to_have_text(["c", "a", "1 of 3 samples pass"])
    page.click(".item")
    expect(page.locator(".answers .sample")).to_have_text(["a", "b", "c"])


def test_answers_above_size_limit_are_marked_omitted_except_at_last_step(tmp_path, open_report, monkeypatch):
    monkeypatch.setattr(item_pack, "MAX_BYTES", 1)
    write_run(tmp_path, [(step, build_result([1], completion=f"at {step}:")) for step in range(3)])
    page = open_report()
    page.click(".item")
    expect(page.locator(".answers .sample")).to_contain_text(["at 0: 0", "omitted", "at 2: 0"])


def test_injected_markup_is_escaped(tmp_path, open_report):
    task_result = build_result(
        [1], task=INJECTION_TEXT, types=[INJECTION_TEXT], completion=INJECTION_TEXT, warnings=[INJECTION_TEXT]
    )
    task_result.questions[0] |= {"prompt": INJECTION_TEXT, "expected": INJECTION_TEXT, "choices": [INJECTION_TEXT]}
    # The credential filter hides this hyperparameter, so `weights` carries the text to the metadata list.
    nested = {INJECTION_TEXT: INJECTION_TEXT}
    write_run(tmp_path, [(1, task_result)], stop_reason=INJECTION_TEXT, hyperparameters=nested, weights=nested)
    page = open_report()
    page.click(".item")
    expect(page.locator(".answers .sample")).to_have_text([ESCAPED_INJECTION_TEXT, f"{ESCAPED_INJECTION_TEXT} 0"])
    assert page.locator(".item").inner_text().count(ESCAPED_INJECTION_TEXT) == 4
    for selector in [
        "header .callout",
        "#verdicts .name",
        ".curve h3",
        ".curve .callout",
        ".types .name",
        "#task",
        "dl",
    ]:
        expect(page.locator(selector)).to_contain_text(ESCAPED_INJECTION_TEXT)
    assert page.evaluate("[window.hacked, document.querySelector('img, strong')]") == [None, None]


@pytest.mark.parametrize(
    "results",
    [
        [(0, build_result([1]))],
        [(0, build_failed_result()), (5, build_failed_result())],
        [
            (0, build_result([1, 0])),
            (5, build_failed_result()),
            (9, build_result([math.nan, 1])),
            (12, build_result([0, 0])),
        ],
        [(0, build_result([1])), (5, build_result([1], fingerprint="v2"))],
    ],
    ids=["one point", "all failed", "gaps", "changed task"],
)
def test_edge_case_histories_render(tmp_path, open_report, results):
    write_run(tmp_path, results)
    page = open_report()
    page.uncheck("#logarithmic")
    expect(page.locator("#verdicts tbody tr")).to_have_count(1)


def test_csv_report_has_curves_and_no_items(tmp_path, open_report):
    (tmp_path / "scores.csv").write_text("step,acc,loss,flat\n0,0.1,inf,0\n1,0.2,1e30,0\n2,nan,3,0\n3,0.4,2,0\n")
    page = open_report(tmp_path / "scores.csv")
    expect(page.locator(".readout")).to_have_text(["step 3: 0.400", "step 3: 2.000", "step 3: 0.000"])
    expect(page.locator("#items, #checklist")).to_have_count(0)
