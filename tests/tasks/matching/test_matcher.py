import itertools
import pickle
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalcallbacks.tasks.matching.matcher import Matcher, get_grading_revision
from evalcallbacks.utils.normalization import normalize_text
from tests.support.matching import is_match


@pytest.mark.parametrize(
    ("word", "accepted", "rejected"),
    [
        ("play", ["Played.", "they play", "PLAYING", "plays"], ["display", "player", "playground"]),
        ("cat", ["a cat's tail", "(cats)", "cat-like"], ["catch", "scat"]),
        ("hop", ["hopped", "hopping"], ["hoped", "hoping", "hope"]),
        ("cry", ["cried", "cries", "crying"], ["crystal"]),
        ("bake", ["baked", "baking"], ["baker"]),
        ("box", ["boxes"], ["boxer"]),
        ("see", ["sees", "seeing"], ["seed"]),
        ("the", ["The"], ["thing", "then"]),
        ("a", ["a dog"], ["as", "an"]),
        ("can", ["I can."], ["can't", "can\u2019t"]),
        ("don't", ["dont", "Don\u2019t"], ["don"]),
        ("ice cream", ["ice-cream", "Ice\ncreams"], ["nice cream"]),
        ("café", ["cafe\u0301", "CAFÉ"], ["cafeteria"]),
        ("친구", ["친구와 놀았다", "내 친구들에게는", "친구였습니다"], ["여자친구"]),
        ("물", ["물을"], ["물고기", "눈물"]),
        ("朋友", ["他是我的朋友。", "朋友们"], ["朋克"]),
        ("कम", ["बहुत कम है"], ["कमी"]),
        ("3.14", ["is 3.14.", "(3.14)"], ["314", "3.141", "3 14", "-3.14", "13.14"]),
        (
            "1",
            ["1.", "page 1, then", "1 - 2", "1개", "是1个"],
            ["-1", "12", "1.5", "0.1", ".1", "1,000", "1/2", "是-1"],
        ),
        ("-1", ["x = -1", "\u22121"], ["1", "2-1"]),
        ("1000", ["$1,000"], ["1,0001", "1.000"]),
    ],
)
def test_a_keyword_respects_words_and_numbers(word, accepted, rejected):
    assert [text for text in accepted + rejected if is_match({"expect_keywords": [word]}, text)] == accepted


def test_expect_matches_only_at_the_start():
    item = {"expect": ["milk", "fish"]}
    assert is_match(item, ' "Fish!" she said')
    assert not is_match(item, " warm milk")


def test_an_exact_phrase_is_whole_and_uninflected():
    item = {"expect_exact": "a time"}
    assert is_match(item, " A time, there was")
    assert not any(is_match(item, text) for text in (" a timer", " a times", " just a time", " a"))


def test_an_emoji_matches_literally():
    texts = [" Dog.", " 🐶!", " a 🐶", " 🐱", ""]
    assert [text for text in texts if is_match({"expect_exact": ["dog", "🐶"]}, text)] == texts[:2]
    assert [text for text in texts if is_match({"expect_keywords": ["dog", "🐶"]}, text)] == texts[:3]


def test_a_regex_is_sensitive_to_case_and_punctuation():
    item = {"expect_regex": r"^C\+\+$"}
    assert is_match(item, " C++")
    assert not any(is_match(item, text) for text in (" c++", " C"))


def test_every_kind_of_expectation_must_hold():
    item = {"expect": ["he"], "expect_keywords": ["ran"], "expect_regex": "!"}
    assert [is_match(item, text) for text in ("He ran!", "He sat!", "She ran!", "He ran.")] == [
        True,
        False,
        False,
        False,
    ]


@given(st.text(), st.text(st.characters(categories=["Ll", "Lo", "Nd"]), min_size=1), st.text())
def test_a_space_delimited_keyword_matches_in_any_text(before, word, after):
    assert is_match({"expect_keywords": [word]}, f"{before} {word} {after}")


FORMS = ("NFC", "NFD", "NFKC", "NFKD")
WORD_FIELDS = ("expect", "expect_exact", "expect_keywords")
EQUAL_NUMBERS = [
    ["24", "24.00", "024", "+24", "$24", "24 USD", "24,0", "2.4e1", "\uff12\uff14", "\u0662\u0664"],
    ["0.25", ".25", "0,25", "1/4", "¼", r"\frac{1}{4}", "$.25"],
    ["-5", "\u22125", "\u20135", "-5.0", "-$5", "$-5", "-US$ 5", "USD -5", "negative 5", "minus 5"],
    ["5", "€5", "5,00 €", "EUR5"],
    ["1000", "1,000", "1 000", "1\u202f000", "CHF 1'000", "1_000", "1{,}000", r"1\,000", "1,000.00"],
    ["1234567.5", "1,234,567.50", "1.234.567,5", "12,34,567.5", "1\u00a0234\u00a0567,50"],
    ["0", "-0", "0.00"],
]


@pytest.mark.parametrize("field", [*WORD_FIELDS, "expect_answer"])
@pytest.mark.parametrize("notations", EQUAL_NUMBERS, ids=lambda notations: notations[0])
def test_a_number_matches_exactly_the_notations_of_its_value(field, notations):
    for expected in notations:
        matcher = Matcher({field: [expected]})
        assert [text for group in EQUAL_NUMBERS for text in group if matcher(f" {text} in all")] == notations, expected


@pytest.mark.parametrize(
    ("expected", "accepted", "rejected"),
    [
        ("$5", ["5", "5 dollars", "USD 5"], ["€5", "5 cents", "$50", "-$5"]),
        ("500", ["Rs. 500", "CAD 500"], []),
        ("5 pounds", ["£5", "5.0 pounds"], ["5 kg"]),
        ("7.5 apple", ["7.50 apples"], ["7.5 pears", "75 apples"]),
        ("15", ["$10-$15", "10%-15%", "10\u201315", "20 minus 15", "14,15,16"], ["1.5", "15:30", "1.15", "B15"]),
        ("100", ["99 100 101"], ["100 000", "100\u202f101"]),
        ("12345", ["12 345"], ["12, 345"]),
        ("1500000", ["1.5 million"], ["1.5 billion"]),
        ("1.5", ["1½", "1 1/2", "3/2"], ["11/2"]),
        ("102", [], ["10²"]),
        ("2", ["(1,2)"], ["6/3", "2/0"]),
        ("E4", ["e4."], ["E04", "E40"]),
        ("1.2.3", ["1.2.3."], ["1.2.30"]),
        ("9" * 5000, ["9" * 5000], ["9" * 5001]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_number_parsing_depends_on_context(expected, accepted, rejected):
    assert [text for text in accepted + rejected if is_match({"expect_keywords": [expected]}, text)] == accepted


@pytest.mark.parametrize("field", [*WORD_FIELDS, "expect_answer"])
@pytest.mark.parametrize("expected", ["(A)", "A", "A.", "a)", "[A]", "\uff08\uff21\uff09"])
def test_an_option_letter_is_not_the_article(field, expected):
    accepted = [" (A)", "A", " a", "A. An elephant", "**A**", "a) yes", "A\nNext", "A is right", "A because", "A입니다"]
    rejected = [
        " a little girl",
        " A little girl",
        'A "big" dog',
        "a 5-year-old",
        "A.M. is early",
        "A-list",
        " (B)",
        "An",
    ]
    assert [text for text in accepted + rejected if is_match({field: [expected]}, text)] == accepted


@pytest.mark.parametrize(
    ("expected", "accepted", "rejected"),
    [
        ("A", ["I pick A today", "the answer is a", "答案是A。"], ["It is a dog", "No. A dog", "she saw a"]),
        ("(D)", ["so d."], ["I'd go", "3-D"]),
        ("(I)", ["It is (I).", "I"], ["I think so", "so I went"]),
        ("E", ["E."], ["e.g. this", "i.e. that"]),
    ],
)
def test_an_option_letter_is_found_inside_a_completion(expected, accepted, rejected):
    assert [text for text in accepted + rejected if is_match({"expect_keywords": [expected]}, text)] == accepted


def test_the_prompt_and_alternatives_decide_whether_a_bare_letter_is_a_word():
    assert is_match({"prompt": "She saw", "expect": ["a"]}, " a dog")
    assert is_match({"prompt": "Then", "expect": ["I"]}, " I went")
    assert is_match({"prompt": "The end.", "expect": ["A", "The"]}, " A dog")
    assert not is_match({"prompt": "Which?\na) red\nb) blue\n", "expect": ["a"]}, " a dog")


@pytest.mark.parametrize(("pattern_form", "text_form"), [*itertools.product(FORMS, repeat=2)])
@pytest.mark.parametrize(
    ("field", "expected", "accepted", "rejected"),
    [
        ("expect_regex", "^café$", "café", "cafe"),
        ("expect_regex", "cafe", "cafe", "café"),
        ("expect_regex", r"^cafe\u0301$", "café", "cafe"),
        ("expect_regex", "^[가-힣]{2}$", "친구", "친구들"),
        ("expect_regex", r"^\w{3}$", "été", "étés"),
        ("expect_regex", "^42$", "\uff14\uff12", "43"),
        ("expect_keywords", "≠", "x ≠ y", "x = y"),
        ("expect_keywords", "=", "x = y", "x ≠ y"),
        ("expect_exact", "한글", "한글", "한국"),
        ("expect_answer", "São Paulo", "The answer is São Paulo.", "The answer is Sao Paulo."),
    ],
)
def test_the_normalization_form_is_ignored(field, expected, accepted, rejected, pattern_form, text_form):
    item = {field: unicodedata.normalize(pattern_form, expected)}
    assert [is_match(item, unicodedata.normalize(text_form, text)) for text in (accepted, rejected)] == [True, False]


def test_normalization_does_not_change_the_syntax_of_a_regex():
    assert [is_match({"expect_regex": "\uff08A\uff09"}, text) for text in ("\uff08A\uff09", "A")] == [True, False]
    assert [is_match({"expect_regex": "[\uf900-\ufaff]"}, text) for text in ("\ufa0e", "한")] == [True, False]
    assert is_match({"expect_regex": r"[^\x00-\x7f]"}, "\uff21")


@pytest.mark.parametrize(
    ("item", "revision"),
    [
        ({"expect": ["milk", "a"], "expect_exact": "Mr. Brown", "expect_keywords": ["친구"]}, 0),
        ({"expect": ["three", "3"]}, 1),
        ({"expect_exact": "(A)"}, 1),
        ({"expect_keywords": ["dog", "≠"]}, 1),
        ({"expect_regex": "e"}, 1),
        ({"expect_answer": "Paris"}, 1),
    ],
)
def test_only_items_with_changed_rules_have_a_new_grading_revision(item, revision):
    assert get_grading_revision(item) == revision


FRAGMENTS = [
    *"abnt",
    "ab",
    "N'T",
    "n\u2019t",
    *" \n'-.,_1",
    "\uff41",
    "é",
    "\u0301",
    "“",
    "\ufffd",
    "是",
    "\u0662",
    "ß",
]
PHRASES = ["a", "b", "ab", "a b", "an't", "ab a", "ss", "é"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.sampled_from(PHRASES))
def test_the_ascii_search_agrees_with_comparing_word_lists(noise, inserted):
    for completion in (noise, noise + inserted, inserted + noise, noise[:2] + inserted + noise[2:]):
        words = normalize_text(completion).split()
        for phrase in PHRASES:
            expected = normalize_text(phrase).split()
            offsets = [index for index in range(len(words)) if words[index : index + len(expected)] == expected]
            assert is_match({"expect_exact": phrase}, completion) == (0 in offsets)
            if phrase != "an't":  # long enough to inflect
                assert is_match({"expect_keywords": [phrase]}, completion) == bool(offsets)


def test_a_matcher_survives_pickling():
    matcher = Matcher({"expect": ["café", "3"], "expect_regex": "c", "expect_answer": "café"})
    assert matcher("café")
    assert pickle.loads(pickle.dumps(matcher))("café")
