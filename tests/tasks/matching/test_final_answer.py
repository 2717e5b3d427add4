import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.data.items import load_probe_items
from tests.support.matching import is_match

ANSWERS_18 = [
    " 18",
    "She has 9 boxes of 2, so 18.",
    r"First \boxed{7}, no: \boxed{18}. That took 3 steps.",
    r"\boxed{x = 18.0} #### 7",
    r"$\boxed{\$18 \text{ a day}}$",
    r"\boxed{18^\circ} or \boxed{7",
    "The answer is 7.\n#### 18\nChecked 2 times.",
    "The answer is 7. No, the answer is **18**, after 3 steps.",
    "The answer is: $18.00 for 2 days",
    "The answer is 9 * 2 = 18.",
    "The answer is 18 (9 * 2 = 18, not 9 + 2 = 11).",
    "The answer is\n\\[\n18\n\\]",
    "The answer is as follows:\n9 and 9 make 18",
    "The answer is not 7. It is 18.",
    "#### Step 1\nTake 9.\n#### 2. Double it\nThat makes 18",
    "Final answer: 18 eggs in 2 boxes",
    "Answer: She has 9 boxes.\nSo she has 18 eggs.",
    "Answer: 18\nThat took 3 steps.",
    "#### 18 eggs\nThat took 3 steps.",
    "9 * 2 = 18. This answer is correct.",
    r"\boxed{\text{18}}",
    "That makes 18. The answer is",
    "It is 18.\n\nQuestion: And 3 + 4?\nThe answer is 7.",
    " 18\nWhat is 3 + 4? 7",
]
OTHER_ANSWERS = [
    "",
    "18 boxes of 2 make 36.",
    r"The answer is 18, so \boxed{36}",
    r"\boxed{18\sqrt{2}}",
    r"\boxed{\frac{18}{5}}",
    "#### 180",
    "The answer is -18.",
    "The answer is 18 or 19.",
    "The answer is 18^2.",
    "The answer is not 18",
    "The answer is 7. There were 18.",
]


@pytest.mark.parametrize("expected", ["18", "$18.00", "9 * 2 = 18, in 2 steps\n#### 18", r"So $\boxed{18}$ in 2 steps"])
def test_only_the_final_number_counts(expected):
    assert [text for text in ANSWERS_18 + OTHER_ANSWERS if is_match({"expect_answer": expected}, text)] == ANSWERS_18


@pytest.mark.parametrize(
    ("expected", "accepted", "rejected"),
    [
        (
            "Paris",
            [" paris.", "Paris\nIt has 2 million people", "The answer is Paris, of course.", r"\boxed{\text{Paris}}"],
            ["Not Paris", "Paris or Rome", "Paris? The answer is Rome.", "Parisian"],
        ),
        ("no", ["No, it is not."], ["Yes, no doubt.", "No one knows."]),
        ("the Nile", ["Nile", "#### The Nile"], ["the"]),
        ("St. Louis", ["The answer is St. Louis. It is in Missouri."], ["St. Paul"]),
        ("Apollo 11", ["The answer is Apollo 11."], ["11", "Apollo 12"]),
        ("B", ["The answer is option (B).", r"\boxed{B}", "b) an ant"], ["The answer is B or C", "B? The answer is C"]),
        ("A", ["The answer is A because it is."], ["The answer is a dog."]),
        ("x+1", [r"\boxed{x + 1}", "The answer is $x+1$."], [r"\boxed{x-1}"]),
        ("x", [r"\boxed{x}"], [r"\boxed{x+1}", r"\boxed{-x}"]),
        (r"\frac{\pi}{2}", [r"\boxed{\dfrac{\pi}{2}}"], [r"\boxed{\frac{2}{\pi}}", "2"]),
        ("[0, 1)", [r"\boxed{\left[0,1\right)}"], [r"\boxed{(0, 1)}"]),
        ("50%", ["It is 50 %"], ["5%"]),
        (["NYC", "New York"], ["nyc", "New York."], ["York"]),
    ],
)
def test_a_final_answer_may_be_text_a_letter_or_a_formula(expected, accepted, rejected):
    assert [text for text in accepted + rejected if is_match({"expect_answer": expected}, text)] == accepted


def test_an_echoed_prompt_is_not_an_answer():
    item = {"prompt": "Tom has 6 pens and gives away 3. How many are left?", "expect_answer": "3"}
    assert not is_match(item, f" {item['prompt']}")
    assert is_match(item, f" {item['prompt']} He has 3.")


def test_an_answer_is_not_split_at_commas():
    values = [18.0, "1,000", "[0, 1]", '["NYC", "New York"]']
    items = load_probe_items([{"prompt": "Q", "Expect Answer": value} for value in values])
    assert [item["expect_answer"] for item in items] == ["18.0", "1,000", "[0, 1]", ["NYC", "New York"]]


FRAGMENTS = [r"\boxed{", "}", "####", "answer is", "e999", "½", "²", "/0", *" \n\\-$.,=:1aA"]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_a_last_box_overrides_any_text_before_it(noise):
    item = {"expect_answer": ["18", "x+1", "B", "Paris"]}
    assert is_match(item, noise) in (True, False)
    assert is_match(item, noise + r" \boxed{18}")
