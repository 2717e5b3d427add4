import pytest

from evalcallbacks.schema import Estimate
from evalcallbacks.stats.saturation.verdict import Verdict

WIDE_INTERVAL = Estimate(0.004, -0.02, 0.035)


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (
            Verdict("saturated", 7500, Estimate(-0.01, -0.02, -0.001)),
            "since step 7,500: twice the training adds at most 0.000",
        ),
        (Verdict("saturated", 7500, WIDE_INTERVAL), "adds about 0.004 (-0.020 to 0.035)"),
        (
            Verdict("rising", None, WIDE_INTERVAL, relative=True, higher_is_better=False),
            "improving: twice the training adds about 0.4%",
        ),
        (Verdict("too_noisy", None, WIDE_INTERVAL, items_needed=2400), "about 2,400 items would settle it"),
        (Verdict("too_noisy", None, WIDE_INTERVAL), "more evaluations would settle it"),
    ],
)
def test_sentence_is_consistent_with_interval(verdict, expected):
    assert expected in verdict.sentence()
