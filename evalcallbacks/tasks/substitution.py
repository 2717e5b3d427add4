"""Adapts the built-in items to a character-level tokenizer that lacks uppercase letters or some punctuation."""

import string
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Row

if TYPE_CHECKING:
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

#: The fields that are tokenized, besides `choices`. Expectations already ignore case and punctuation.
_TEXT_KEYS = ("context", "prompt", "reference")
_REPLACEMENTS = {'"': "'", "!": ".", "?": ".", ":": ","}


def find_substitutions(items: Iterable[Row], tokenizer: TokenizerWrapper) -> dict[str, str]:
    """Return a replacement for each uppercase letter and punctuation mark of `items` that `tokenizer` cannot encode."""

    def can_encode(*texts: str) -> bool:
        with suppress(SetupError):
            list(tokenizer.encode(texts))
            return True
        return False

    texts = [text for item in items for text in (*(item.get(key, "") for key in _TEXT_KEYS), *item.get("choices", ()))]
    substitutions = {}
    for character in sorted(set("".join(texts)) & set(string.ascii_uppercase + string.punctuation)):
        if not can_encode(character):
            replacement = _REPLACEMENTS.get(character, character.lower())
            # A letter is never dropped, so that a missing one still raises when the items are tokenized.
            substitutions[character] = replacement if replacement.isalpha() or can_encode(replacement) else ""
    # A word-level vocabulary may lack a single letter and still cover every word.
    return {} if substitutions and can_encode(*texts) else substitutions


def substitute_characters(items: list[Row], substitutions: dict[str, str]) -> list[Row]:
    """Return `items` with `substitutions` applied to their tokenized fields.

    >>> substitute_characters([{"context": '"Hi," said Tom', "choices": ["to me!"]}], {'"': "'", "!": ""})
    [{'context': "'Hi,' said Tom", 'choices': ['to me']}]
    """
    table = str.maketrans(substitutions)
    return [
        item
        | {key: item[key].translate(table) for key in _TEXT_KEYS if key in item}
        | ({"choices": [choice.translate(table) for choice in item["choices"]]} if "choices" in item else {})
        for item in items
    ]
