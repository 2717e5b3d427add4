import io
import unicodedata

from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from evalcallbacks.reports.terminal import build_table, format_evaluation, format_verdicts
from evalcallbacks.schema import Estimate
from evalcallbacks.stats.saturation.verdict import Verdict
from evalcallbacks.utils.text import escape_control_characters
from tests.support.stored_runs import ESCAPED_INJECTION_TEXT, INJECTION_TEXT, build_failed_result, build_result


def render_text(renderable):
    console = Console(file=io.StringIO(), width=400)
    console.print(renderable)
    return console.file.getvalue()


@given(st.text(st.characters(exclude_categories=())))
def test_escaped_text_has_no_control_character_or_surrogate(text):
    assert not {unicodedata.category(character) for character in escape_control_characters(text)} & {"Cc", "Cs"}


def test_escaping_preserves_all_scripts():
    text = "친구 朋友 می\u200cروم 👩\u200d🔬"
    assert escape_control_characters(text) == text


def test_names_and_notes_are_not_interpreted_as_markup():
    table = format_evaluation(1, {INJECTION_TEXT: build_result([1], task=INJECTION_TEXT, warnings=[INJECTION_TEXT])})
    assert render_text(table).count(ESCAPED_INJECTION_TEXT) == 2
    assert (
        render_text(build_table([INJECTION_TEXT], [[INJECTION_TEXT]], title=INJECTION_TEXT)).count(
            ESCAPED_INJECTION_TEXT
        )
        == 3
    )
    assert ESCAPED_INJECTION_TEXT in render_text(
        format_verdicts({INJECTION_TEXT: Estimate(1, 0, 1)}, {INJECTION_TEXT: Verdict("too_early")})
    )


def test_evaluation_shows_interval_warnings_and_errors():
    text = render_text(
        format_evaluation(4000, {"quiz": build_result([1] * 8 + [0] * 2, truncated=3), "b": build_failed_result("b")})
    )
    assert "Step 4,000" in text
    assert "quiz/accuracy  0.800 (0.490 to 0.943)  loss 1.2" in text  # Wilson's interval for 8 of 10
    assert "3 items were left-truncated" in text
    assert "not measured" in text
    assert "failed: out of memory" in text
