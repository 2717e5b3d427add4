"""Normalizes text for matching: Unicode form, case and punctuation."""

import re
import unicodedata

from evalcallbacks.utils.text import UNSPACED_SCRIPT

DIGIT = re.compile(r"\d")
_NUMBER = re.compile(r"((?:(?<![a-z\d-])-)?(?:\d+|(?<![\w.])(?=\.\d))(?:[.,:/]\d+)*)")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def normalize_unicode(text: str) -> str:
    """Return `text` in NFKC, with an ASCII apostrophe and minus sign."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", text).replace("\u2019", "'").replace("\u2212", "-")


def fold_text(text: str) -> str:
    """Normalize the Unicode form and case. "can't" becomes one word, so that it does not match "can"."""
    return normalize_unicode(text).casefold().replace("n't", "nt")


def blank_punctuation(folded_text: str) -> str:
    """Replace punctuation with spaces. In a script without spaces, each character becomes a word."""
    return folded_text.translate(_WORD_CHARACTERS)


def normalize_text(text: str) -> str:
    """Return the words of `text`, without case or punctuation. Numbers keep their sign and decimal point.

    >>> normalize_text("It's -3.5, or 1,000... isn't it?")
    'it s -3.5 or 1000 isnt it'
    """
    text = fold_text(text)
    if not DIGIT.search(text):
        return " ".join(blank_punctuation(text).split())
    parts = _NUMBER.split(text)
    parts[::2] = map(blank_punctuation, parts[::2])
    parts[1::2] = [_normalize_number(number) + " " for number in parts[1::2]]
    return " ".join("".join(parts).replace("-", " -").split())


def _normalize_number(number: str) -> str:
    if _THOUSANDS.fullmatch(number):
        return number.replace(",", "")
    return number.replace(",", " ") if number.count(",") > 1 else number  # One comma is a decimal point.


class _WordCharacters(dict[int, str]):
    """A table for `str.translate`, filled lazily."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        if unicodedata.category(character)[0] not in "LMN":
            character = " "
        elif UNSPACED_SCRIPT.match(character):
            character = f" {character} "
        self[code_point] = character
        return character


_WORD_CHARACTERS = _WordCharacters()
