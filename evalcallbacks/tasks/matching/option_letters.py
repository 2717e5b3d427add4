"""Distinguishes an option letter from the article "a", the pronoun "I" and a letter inside an abbreviation."""

import re
from collections.abc import Iterator, Sequence

from evalcallbacks.utils.normalization import normalize_unicode

_LABEL = re.compile(r"[(\[*]*([A-Za-z])[)\].:*]*")

# Chinese and Korean text adjoins a Latin letter without a space, so only alphabetic scripts continue a word.
_WORD_CHARACTER = r"[A-Za-z\d\u00c0-\u052f]"
_SINGLE_LETTER = re.compile(
    rf"(?<!{_WORD_CHARACTER})(?<!{_WORD_CHARACTER}['-])(?<!\b[A-Za-z]\.)[A-Za-z]"
    rf"(?!['-]?{_WORD_CHARACTER}|\.[A-Za-z]\b|\+\+|#)"
)
_LEADING_PUNCTUATION = re.compile(r"^[\W_]+")
_NEXT_WORD = re.compile(r"""[ \t]+["'“*_$€£#]*(\w+)""")
_AFTER_WORD = re.compile(r"\w,?[ \t]+$")
_CUE = re.compile(r"\b(?:answer is|answer|option|choice|letter)\W+$", re.IGNORECASE)
_CONTEXT_LENGTH = 24
#: These follow an option letter, but not the article.
_CONNECTIVES = frozenset(("is", "and", "or", "because", "since", "as", "but", "which", "seems", "the", "a", "an"))


def get_option_letter(phrase: str, alternatives: Sequence[str] = (), prompt: str = "") -> str | None:
    """Return the lower-case letter if the expected `phrase` is an option label, else None.

    A bare lower-case letter, "I", and "A" beside another article are words unless `prompt` lists that option.

    >>> get_option_letter("(A)"), get_option_letter("a"), get_option_letter("a", prompt="a) red b) blue")
    ('a', None, 'a')
    """
    match = _LABEL.fullmatch(normalize_unicode(phrase).strip())
    if match is None:
        return None
    letter = match[1]
    is_article = letter == "A" and any(other.lower() in ("an", "the") for other in alternatives)
    is_word = match[0] == letter and (letter.islower() or letter == "I" or is_article)
    return None if is_word and not _lists_option(prompt, letter) else letter.lower()


def _lists_option(prompt: str, letter: str) -> bool:
    neighbor = "b" if letter in "aA" else chr(ord(letter) - 1)
    return all(re.search(rf"(?<![\w'.]){label}[).:\]]\s", prompt, re.IGNORECASE) for label in (letter, neighbor))


def find_option_letters(text: str) -> Iterator[re.Match[str]]:
    """Yield each letter of `text` that can name an option. `text` is the output of `normalize_unicode`.

    >>> [match[0] for match in find_option_letters("A girl, e.g. a pupil, said I'd pick A or (b).")]
    ['A', 'b']
    """
    return (match for match in _SINGLE_LETTER.finditer(text) if _is_option_letter(text, match.start()))


def get_leading_letter(text: str) -> str | None:
    """Return the lower-case option letter that precedes every word of `text`, or None."""
    match = _SINGLE_LETTER.match(text, len(text) - len(_LEADING_PUNCTUATION.sub("", text)))
    return match[0].lower() if match and _is_option_letter(text, match.start()) else None


def _is_option_letter(text: str, index: int) -> bool:
    letter = text[index]
    if letter not in "aAiI":
        return True
    before = text[max(index - _CONTEXT_LENGTH, 0) : index]
    has_cue = bool(_CUE.search(before))
    next_word = _NEXT_WORD.match(text, index + 1)
    if next_word is None:
        # A completion that max_new_tokens truncated may end in the article.
        is_marked = text.startswith((")", "]", "*"), index + 1) or not _AFTER_WORD.search(before)
        return letter == "A" or is_marked or has_cue
    if next_word[1].lower() in _CONNECTIVES:
        return letter == "A" or has_cue or not _AFTER_WORD.search(before)
    return letter == "A" and bool(_AFTER_WORD.search(before))  # the article is capitalized only at a sentence start
