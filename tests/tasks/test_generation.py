import functools
import itertools
import json
import math

import numpy as np
import pytest

from evalcallbacks import PassAtK, Probes, SetupError
from tests.support.scripted_model import ScriptedModel, run_and_grade

ITEMS = [
    {"prompt": "Cats drink", "expect": ["milk"], "reference": "milk"},
    {"prompt": "A long tale", "expect": ["end"]},
]


def is_longer_than(item, completion, length=3):
    return len(completion) > length


def test_probes_decode_greedily_and_store_completions():
    lm = ScriptedModel(lambda *_: math.log(2**-10), lambda *_: " Milk...")
    first, second = run_and_grade(Probes(ITEMS, stop="\n\n"), lm)
    assert (lm.settings["temperature"], lm.settings["stop"]) == (0, ("\n\n",))
    assert (first["pass_rate"], first["completions"], first["cut_off"]) == (1, [" Milk..."], 1)
    assert first["bits_per_byte"] == pytest.approx(10 / len(" milk"))
    assert (second["pass_rate"], second["truncated"]) == (0, True)
    assert "bits_per_byte" not in second


def test_bits_per_byte_is_a_metric_only_with_references():
    assert [metric.name for metric in Probes(ITEMS).metrics] == ["pass_rate", "bits_per_byte"]
    assert [metric.name for metric in PassAtK(ITEMS[1:]).metrics] == ["pass_rate", "pass_at_1", "distinct"]


@pytest.mark.parametrize("pass_count", range(7))
def test_pass_at_k_equals_the_mean_over_all_subsets_of_k_samples(pass_count):
    lm = ScriptedModel(complete=lambda _, sample: " milk" if sample < pass_count else f" tea {sample}")
    row = run_and_grade(PassAtK(ITEMS, k=3, samples=6), lm)[0]
    subsets = list(itertools.combinations(range(6), 3))
    assert row["pass_rate"] == pytest.approx(sum(min(subset) < pass_count for subset in subsets) / len(subsets))
    assert row["pass_at_1"] == pass_count / 6
    assert row["distinct"] == (6 - max(pass_count - 1, 0)) / 6


def test_a_check_replaces_the_expectations_and_receives_all_item_fields():
    task = Probes([{"prompt": "2+2=", "Sum": 4}], check=lambda item, completion: int(completion) == item["Sum"])
    assert run_and_grade(task, ScriptedModel(complete=lambda *_: "4"))[0]["pass_rate"] == 1
    assert not task.background


class BatchedCheck:
    background = True

    def __call__(self, item, completion):
        raise AssertionError("expected a call to many()")

    def many(self, samples):
        return [item["prompt"] == "Cats drink" and completion == "0" for item, completion in samples]

    def validate(self, item):
        if "expect" not in item:
            raise SetupError("no tests.")


def test_a_background_check_grades_stored_outputs_in_one_call():
    task = PassAtK(ITEMS, k=1, samples=2, check=BatchedCheck())
    outputs = json.loads(json.dumps(task.run(ScriptedModel(complete=lambda _, sample: str(sample)))))
    assert task.background
    assert [row["passed"] for row in task.grade(outputs)] == [[True, False], [False, False]]


def test_a_check_can_reject_an_item_at_construction():
    with pytest.raises(SetupError, match="row 3: no tests"):
        Probes([*ITEMS, {"prompt": "x"}], check=BatchedCheck())


def test_a_check_is_in_the_fingerprint_by_a_name_without_an_address():
    checks = [is_longer_than, functools.partial(is_longer_than, length=5), BatchedCheck()]
    names = [Probes(ITEMS, check=check).fingerprint()["check"] for check in checks]
    assert names == ["is_longer_than", "is_longer_than(length=5)", "BatchedCheck"]


def test_a_changed_expectation_changes_the_fingerprint():
    assert Probes(ITEMS).fingerprint() != Probes([ITEMS[0] | {"expect": ["tea"]}, ITEMS[1]]).fingerprint()


def test_default_names_come_from_the_file_and_k(tmp_path):
    path = tmp_path / "pets.jsonl"
    path.write_text(json.dumps(ITEMS[0]))
    tasks = [Probes(ITEMS), Probes(path), PassAtK(ITEMS, k=3), PassAtK(path)]
    assert [task.name for task in tasks] == ["probes", "pets", "pass_at_3", "pets_pass_at_5"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 11}, "k is 11, but samples is 10"),
        ({"k": 0}, r"\bk\b.*\b0"),
        ({"temperature": 0}, "temperature.*greedy"),
        ({"temperature": math.nan}, "temperature"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"stop": [""]}, "stop"),
        ({"check": "exact"}, "check"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(SetupError, match=message):
        PassAtK(ITEMS, **options)


@pytest.mark.parametrize("value", [0.3, np.float32(0.3), math.nan, (False, "too short")])
def test_a_non_boolean_check_result_is_rejected(value):
    with pytest.raises(SetupError, match="must return True or False"):
        run_and_grade(Probes(ITEMS, check=lambda item, completion: value), ScriptedModel())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_check_is_rejected():
    async def check(item, completion):
        return False

    with pytest.raises(SetupError, match="got <coroutine"):
        run_and_grade(Probes(ITEMS, check=check), ScriptedModel())


def test_expect_answer_is_the_reference_answer_and_is_in_the_fingerprint():
    def build_task(answer):
        return Probes([{"prompt": "6 * 7 =", "expect_answer": answer}])

    assert build_task("42").questions()[0]["reference"] == "42"
    assert build_task("42").fingerprint()["grading"] != build_task("41").fingerprint()["grading"]


def test_the_grading_revision_is_in_the_fingerprint_only_if_it_affects_an_item():
    assert "grading_revision" not in Probes(ITEMS).fingerprint()
    assert Probes([*ITEMS, {"prompt": "1 + 2 =", "expect": "3"}]).fingerprint()["grading_revision"] == 1
