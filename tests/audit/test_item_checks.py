import random

import pytest

from evalcallbacks import HellaSwagTiny, Probes
from evalcallbacks.audit.item_checks import check_items


def build_unbiased_items(count, seed=0):
    rng = random.Random(seed)
    return [
        {"context": f"q{n}", "choices": [letter * rng.randint(1, 9) for letter in "wxyz"], "answer": rng.randrange(4)}
        for n in range(count)
    ]


def find_flaws(items):
    return {flaw.kind: sorted(flaw.remarks) for flaw in check_items(items).flaws}


def find_notes(items):
    return {finding.kind: finding for finding in check_items(items).findings if not finding.is_flaw}


@pytest.mark.parametrize("task", [HellaSwagTiny, Probes])
def test_the_built_in_items_have_no_flaw(task):
    assert find_flaws(task().items) == {}


def test_duplicates_ignore_case_spacing_and_choice_order():
    items = [
        {"context": "What is 2+2?", "choices": ["four", "zero"], "answer": 0},
        {"context": "What is 2-2?", "choices": ["four", "zero"], "answer": 1},
        {"context": "what  is 2+2", "choices": ["Zero", "Four."], "answer": 1},
        {"context": "What is 2+2?", "choices": ["four", "five"], "answer": 0},
    ]
    assert find_flaws(items) == {"duplicates": [2]}


def test_all_conflicting_duplicates_are_removed():
    items = [{"context": c, "choices": ["x", "y"], "answer": a} for c, a in (("a", 0), ("b", 0), ("a", 1))]
    assert [item["context"] for item in check_items(items).clean] == ["b"]


def test_minimal_pairs_that_differ_in_case_alone_are_neither_duplicates_nor_repeats():
    pairs = [["I met Bill.", "I met bill."], ["I met bill.", "I met bill."], ["We saw Rome.", "We saw rome."]]
    flaws = find_flaws([{"context": "", "choices": pair, "answer": 0} for pair in pairs])
    assert flaws["repeated_choices"] == [1]
    assert 2 not in flaws.get("duplicates", [])


@pytest.mark.parametrize(("correct_choice", "heuristic"), [("v" * 10, "longest"), ("v", "shortest")])
def test_length_bias_is_reported_with_its_score(correct_choice, heuristic):
    items = [
        {
            "context": f"q{n}",
            "choices": [correct_choice if index == n % 4 else letter * 5 for index, letter in enumerate("wxyz")],
        }
        | {"answer": n % 4}
        for n in range(40)
    ]
    (flaw,) = check_items(items).flaws
    assert f"the {heuristic} choice scores 1.000, where chance is 0.250" in flaw.summary


def test_position_bias_is_reported():
    items = [item | {"answer": 2} if n % 4 == 0 else item for n, item in enumerate(build_unbiased_items(200))]
    (flaw,) = check_items(items).flaws
    assert f"index 2 scores {sum(item['answer'] == 2 for item in items) / 200:.3f}" in flaw.summary


def test_answer_bias_has_a_low_false_positive_rate():
    assert sum(bool(find_flaws(build_unbiased_items(60, seed))) for seed in range(200)) <= 4


def test_trivial_and_unpassable_probes_are_flaws():
    probes = [
        {"prompt": "The cat wanted milk, so she got some", "expect_keywords": ["milk"]},
        {"prompt": "The cat wanted milk, so she got some more", "expect": ["milk"]},
        {"prompt": "Count:", "expect_regex": r"\d*"},
        {"prompt": "Once upon", "expect_exact": "a time", "reference": "the time"},
        {"prompt": "Forgotten"},
    ]
    assert find_flaws(probes) == {"own_prompt": [0], "empty_passes": [2], "reference_fails": [3], "no_expectation": [4]}
    assert find_flaws([{"prompt": "For a judge"}]) == {}


def test_missing_and_small_types_are_notes_and_remove_no_item():
    labels = [{"type": "many"}] * 20 + [{"type": "few"}] * 19 + [{}]
    items = [item | label for item, label in zip(build_unbiased_items(40), labels, strict=True)]
    assert list(find_notes(items)["missing_types"].remarks) == [39]
    assert find_notes(items)["thin_types"].summary.endswith(": 'few' (19).")
    assert len(check_items(items).clean) == 40


def test_detectable_difference_accounts_for_groups():
    summary = find_notes([item | {"group": n // 4} for n, item in enumerate(build_unbiased_items(400))])[
        "smallest_difference"
    ].summary
    by_items, by_groups = ((1.96 + 0.8416) * (0.2 / count) ** 0.5 for count in (400, 100))
    assert f"{by_items:.3f}, or {by_groups:.3f} if" in summary
