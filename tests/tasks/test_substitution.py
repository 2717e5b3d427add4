import string

import pytest
from torch import nn

from evalcallbacks import HellaSwagTiny, MultipleChoice, Probes, SetupError, evaluate

SHAKESPEARE = "\n !$&',-.3:;?" + string.ascii_letters
TEXT8 = " " + string.ascii_lowercase


class CharacterTokenizer:
    def __init__(self, alphabet):
        self.alphabet = alphabet

    def encode(self, text):
        return [self.alphabet.index(character) for character in text]

    def decode(self, ids):
        return "".join(self.alphabet[index] for index in ids)


def evaluate_tasks(alphabet, *tasks):
    bigrams = nn.Sequential(nn.Embedding(len(alphabet), 4), nn.Linear(4, len(alphabet)))
    return evaluate(bigrams, CharacterTokenizer(alphabet), tasks)


def get_prompts(result):
    return [question["prompt"] for question in result.questions]


@pytest.mark.parametrize(
    ("alphabet", "prefix"), [(SHAKESPEARE, "'Boo!' said Pip to"), (TEXT8, "boo said pip to")], ids=["65", "27"]
)
def test_built_in_items_are_adapted_to_a_character_tokenizer(alphabet, prefix, capsys):
    results = evaluate_tasks(alphabet, HellaSwagTiny(), Probes(max_new_tokens=2))
    assert [len(result.items) for result in results.values()] == [560, 180]
    assert any(prompt.startswith(prefix) for prompt in get_prompts(results["hellaswag_tiny"]))
    assert "hellaswag_tiny: substituted the characters" in capsys.readouterr().err


def test_the_original_items_are_restored_for_a_complete_tokenizer():
    task = HellaSwagTiny(limit=8)
    substituted = evaluate_tasks(TEXT8, task)[task.name]
    original = evaluate_tasks(string.printable, task)[task.name]
    assert (
        get_prompts(original) == [item["context"] for item in HellaSwagTiny(limit=8).items] != get_prompts(substituted)
    )
    assert original.fingerprint["items"] != substituted.fingerprint["items"]


def test_a_missing_letter_and_user_items_are_not_substituted():
    with pytest.raises(SetupError, match="cannot encode"):
        evaluate_tasks(TEXT8.replace("e", ""), HellaSwagTiny(limit=8))
    with pytest.raises(SetupError, match="cannot encode 'Hi"):
        evaluate_tasks(TEXT8, MultipleChoice([{"context": "Hi", "choices": ["a", "b"], "answer": 0}]))
