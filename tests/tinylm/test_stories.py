"""The story generator and the demo corpus."""

import re

import pytest

from evalcallbacks import HellaSwagTiny, Probes
from evalcallbacks.audit.contamination.items import find_contamination
from evalcallbacks.tinylm.data import build_demo_corpus
from evalcallbacks.tinylm.story_generator import generate_stories, inflect_verb


def normalize_words(text):
    return " " + " ".join(re.findall(r"[a-z]+", text.lower())) + " "


def test_stories_are_deterministic_and_contain_no_template_syntax():
    generated = list(generate_stories(1_000))
    assert generated == list(generate_stories(1_000))
    assert len(set(generated)) > 990
    assert [story for story in generated if re.search(r"[\[\]{}|]|  |\n", story) or story[0].islower()] == []


@pytest.mark.parametrize(
    ("verb", "past", "ing"),
    [("tie", "tied", "tying"), ("play", "played", "playing"), ("see", "saw", "seeing"), ("be", "was", "being")],
)
def test_verbs_are_inflected_as_in_a_dictionary(verb, past, ing):
    assert [inflect_verb(verb, form, {"see": "saw", "be": "was"}) for form in ("past", "ing")] == [past, ing]


def test_no_built_in_item_occurs_in_the_generated_stories():
    corpus = normalize_words(" ".join(generate_stories()))
    items = [f"{item['context']} {item['choices'][item['answer']]}" for item in HellaSwagTiny().items]
    items += [f"{item['prompt']} {item['reference']}" for item in Probes().items]
    assert normalize_words(next(generate_stories())) in corpus
    assert [item for item in items if normalize_words(item) in corpus] == []


@pytest.mark.slow
def test_the_demo_corpus_contains_no_near_duplicate_of_a_built_in_item(tmp_path):
    file = build_demo_corpus(tmp_path)
    assert file.read_text().count("<|endoftext|>") > 15_900
    assert [result.leaked for result in find_contamination([HellaSwagTiny(), Probes()], file).values()] == [{}, {}]
