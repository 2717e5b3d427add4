import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks import MultipleChoice, SetupError
from tests.support.scripted_model import ScriptedModel, run_and_grade


def grade_item(logprobs, answer=0, context="x", **options):
    task = MultipleChoice([{"context": context, "choices": list(logprobs), "answer": answer}], **options)
    return run_and_grade(task, ScriptedModel(lambda _, choice: logprobs[choice.strip()]))[0]


@pytest.mark.parametrize(("normalize", "prediction"), [("none", 0), ("tokens", 1), ("characters", 2)])
def test_each_normalization_divides_by_its_length(normalize, prediction):
    row = grade_item({"a": -2.0, "b c d": -3.0, "efghijklmn": -4.0}, normalize=normalize)
    assert (row["prediction"], row["logprobs"]) == (prediction, [-2.0, -3.0, -4.0])


def test_a_tie_earns_fractional_credit():
    row = grade_item({"a": -1.0, "b": -1.0, "c": -1.0, "d": -1.0})
    assert (row["accuracy"], row["prediction"]) == (0.25, None)
    assert grade_item({"a": -2.0, "b": -1.0, "c": -1.0})["accuracy"] == 0


def test_rounding_does_not_break_the_tie_of_a_uniform_model():
    assert grade_item({"a": -0.1, "b c d": -0.1 - 0.1 - 0.1})["accuracy"] == 0.5


def test_a_nan_logprob_gives_nan_scores_and_no_prediction():
    row = grade_item({"a": -1.0, "b": math.nan})
    assert row["prediction"] is None
    assert math.isnan(row["accuracy"])
    assert math.isnan(row["correct_prob"])


def test_a_choice_with_zero_probability_is_not_predicted():
    row = grade_item({"a": -1.0, "b": -math.inf})
    assert (row["accuracy"], row["correct_prob"]) == (1, 1)


def test_probability_and_bits_follow_their_definitions():
    row = grade_item({"né": math.log(1 / 256), "b": math.log(3 / 256)})
    assert row["correct_prob"] == pytest.approx(1 / 4)
    assert (row["bytes"], row["bits_per_byte"]) == (4, pytest.approx(8 / 4))


def test_a_left_truncated_item_is_flagged():
    assert grade_item({"a": -1.0, "b": -2.0}, context="long")["truncated"] is True
    assert "truncated" not in grade_item({"a": -1.0, "b": -2.0})


@given(st.lists(st.lists(st.integers(-4, -1), min_size=2, max_size=5), min_size=1, max_size=6))
def test_vectorized_grading_matches_a_loop_for_any_choice_count(scores):
    items = [{"context": "x", "choices": [f"={score}" for score in row], "answer": 0} for row in scores]
    task = MultipleChoice(items)
    for row, item_scores in zip(
        run_and_grade(task, ScriptedModel(lambda _, choice: float(choice[2:]))), scores, strict=True
    ):
        best = [index for index, score in enumerate(item_scores) if score == max(item_scores)]
        assert row["accuracy"] == (0 in best) / len(best)
        assert row["prediction"] == (best[0] if len(best) == 1 else None)
    assert task.metrics[0].chance == pytest.approx(sum(1 / len(row) for row in scores) / len(scores))


def test_the_fingerprint_depends_on_items_and_settings_but_not_the_file(tmp_path):
    item = {"context": "x", "choices": ["a", "b"], "answer": 0}
    (tmp_path / "quiz.jsonl").write_text(json.dumps(item))
    (tmp_path / "other.csv").write_text("Question;A;B;Answer;Note\nx;a;b;A;fine\n")
    tasks = [MultipleChoice(source) for source in ([item], tmp_path / "quiz.jsonl", str(tmp_path / "other.csv"))]
    assert [task.name for task in tasks] == ["multiple_choice", "quiz", "other"]
    assert tasks[0].fingerprint() == tasks[1].fingerprint() == tasks[2].fingerprint()
    settings = [{"normalize": "none"}, {"delimiter": ""}, {"template": "Q: {context}"}, {"system": "S"}]
    changed = [MultipleChoice([item | {"answer": 1}]), *(MultipleChoice([item], **options) for options in settings)]
    assert all(task.fingerprint() != tasks[0].fingerprint() for task in changed)


def test_an_unknown_normalization_is_rejected():
    with pytest.raises(SetupError, match=r"normalize.*'bytes'"):
        grade_item({"a": -1.0, "b": -2.0}, normalize="bytes")
