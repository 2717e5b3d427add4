import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks import MultipleChoice, SetupError
from evalcallbacks.tasks.subsampling import sample_indices
from tests.support.scripted_model import ScriptedModel, run_and_grade

ITEMS = [{"context": f"<{index}>", "choices": ["a", "b"], "answer": 0, "group": index // 2} for index in range(40)]


def get_contexts(**options):
    lm = ScriptedModel()
    run_and_grade(MultipleChoice(ITEMS, **options), lm)
    return [context for context, _ in lm.pairs[::2]]


def test_items_are_sampled_uniformly():
    selected = Counter(index for seed in range(1000) for index in sample_indices([None] * 10, 3, seed))
    assert all(240 < selected[index] < 360 for index in range(10))


@given(st.lists(st.none() | st.integers(0, 5), min_size=1, max_size=30), st.integers(0, 9))
def test_a_limit_preserves_groups_and_item_order(groups, seed):
    limit = max(Counter(groups).values())
    selected = sample_indices(groups, limit, seed)
    assert selected == sorted(set(selected))
    assert 0 < len(selected) <= limit
    selected_groups = {groups[index] for index in selected} - {None}
    assert all(index in selected for index, group in enumerate(groups) if group in selected_groups)


def test_sampling_is_seeded_and_preserves_the_global_rng_state():
    state = random.getstate()
    assert get_contexts(limit=10, shots=2) == get_contexts(limit=10, shots=2) != get_contexts(limit=10, shots=2, seed=1)
    assert random.getstate() == state


def test_examples_are_shared_but_never_from_the_items_own_group():
    examples_by_item = [context.split("\n\n")[:-1] for context in get_contexts(shots=3)]
    for index, examples in enumerate(examples_by_item):
        assert len(examples) == 3
        assert not {f"<{index}> a", f"<{index ^ 1}> a"} & set(examples)
    assert Counter(map(tuple, examples_by_item)).most_common(1)[0][1] >= 40 - 6


def test_an_item_is_excluded_from_a_separate_example_pool():
    assert get_contexts(shots=1, examples=ITEMS[:2])[:2] == ["<1> a\n\n<0>", "<0> a\n\n<1>"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 39}, "only 38 examples"),
        ({"limit": 1}, "smallest group has 2"),
        ({"limit": 0.1}, r"limit.*0\.1"),
        ({"shots": -1}, "shots.*-1"),
        ({"examples": ITEMS}, "shots is 0"),
    ],
)
def test_invalid_sampling_arguments_are_rejected(options, message):
    with pytest.raises(SetupError, match=message):
        MultipleChoice(ITEMS, **options)
