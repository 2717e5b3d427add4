import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.data.items import load_choice_items
from evalcallbacks.errors import SetupError

PETS = ["cat", "dog", "fish"]


def load_answer_indices(rows, **options):
    items = [{"context": "x", "choices": choices, "answer": answer} for choices, answer in rows]
    return [item["answer"] for item in load_choice_items(items, **options)]


def test_index_letter_and_text_may_be_mixed():
    assert load_answer_indices([(PETS, answer) for answer in (0, "1", "c", "B.", "Dog ", "fish")]) == [0, 1, 2, 1, 1, 2]


@pytest.mark.parametrize(
    ("choices", "answer", "by_format"),
    [
        (["1", "2", "3"], "1", {"index": 1, "text": 0}),
        ([1, 2, 3], 1, {"index": 1, "text": 0}),
        (["B", "A"], "A", {"letter": 0, "text": 1}),
    ],
)
def test_ambiguous_answer_error_suggests_each_answer_format(choices, answer, by_format):
    with pytest.raises(SetupError, match="ambiguous") as error:
        load_answer_indices([(choices, answer)])
    for answer_format, index in by_format.items():
        assert f'answer_format="{answer_format}"' in str(error.value)
        assert load_answer_indices([(choices, answer)], answer_format=answer_format) == [index]


def test_other_rows_resolve_an_ambiguous_answer():
    assert load_answer_indices([(["1", "2", "3"], "1"), (PETS, "0")]) == [1, 0]
    assert load_answer_indices([(["1", "2", "3"], "1"), (PETS, "fish")]) == [0, 2]
    assert load_answer_indices([(["B", "A"], "A"), (PETS, "C")]) == [0, 2]


def test_a_json_number_beside_string_choices_is_an_index():
    assert load_answer_indices([(["1", "2", "3"], 1)]) == [1]


@pytest.mark.parametrize("answers", [[1, 2, 3], ["1"] * 20])
def test_apparently_one_based_answers_require_answer_format(answers):
    rows = [(PETS, answer) for answer in answers]
    with pytest.raises(SetupError, match=r'one-based.*answer_format="index_from_1"'):
        load_answer_indices(rows)
    assert load_answer_indices(rows, answer_format="index_from_1") == [int(answer) - 1 for answer in answers]


def test_numeral_among_letters_is_not_a_zero_based_index():
    rows = [(PETS, answer) for answer in "AC2B"]
    with pytest.raises(SetupError, match=r"row 3: .*one-based"):
        load_answer_indices(rows)
    assert load_answer_indices(rows, answer_format="index_from_1") == [0, 2, 1, 1]


def test_one_based_columns_without_a_zero_answer_require_answer_format():
    with pytest.raises(SetupError, match="one-based"):
        load_choice_items([{"context": "x", "choice 1": "a", "choice 2": "b", "answer": "1"}])


def test_out_of_range_index_does_not_fall_back_to_text():
    with pytest.raises(SetupError, match=r"row 3: .* numbered 0 to 1"):
        load_answer_indices([(PETS, "0"), (PETS, "1"), (["5", "6"], "5")])


@pytest.mark.parametrize("answer", [-1, 1.5, True, "D", "bird"])
def test_answer_that_matches_no_choice_is_rejected(answer):
    with pytest.raises(SetupError, match='row 2: "answer" is'):
        load_answer_indices([(PETS, 0), (PETS, answer)])


ANSWER_FORMATTERS = [
    lambda choices, index: str(index),
    lambda choices, index: "ABC"[index],
    lambda choices, index: choices[index],
]
CHOICES = st.lists(st.sampled_from([*"0123ABC", "cat"]), min_size=3, max_size=3, unique=True)


@given(st.lists(st.tuples(CHOICES, st.integers(0, 2)), min_size=1, max_size=4), st.sampled_from(ANSWER_FORMATTERS))
def test_single_format_answers_are_resolved_correctly_or_rejected(rows, format_answer):
    try:
        actual = load_answer_indices([(choices, format_answer(choices, index)) for choices, index in rows])
    except SetupError as error:
        actual = "rejected" if "answer_format" in str(error) else None
    assert actual in ("rejected", [index for _, index in rows])
