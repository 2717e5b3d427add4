"""Cloze items: a context with one blank, such as WinoGrande's `_`, that each choice fills."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from evalcallbacks.utils.text import UNSPACED_SCRIPT

# A run of underscores that is not part of an identifier or a LaTeX subscript.
_BLANK = re.compile(rf"(?:(?<![\w\\.)\]}}])|(?<={UNSPACED_SCRIPT.pattern}))_+(?![A-Za-z0-9_{{(\\])")
_THROWAWAY_VARIABLE = re.compile(r"\bfor _ in [\w.]+[(:\]]|\b_, \w+ (?:=|in \w+[(.:])|\w, _ (?:=|in \w+[(.:])|case _:")
_NEXT_SENTENCE = re.compile(r"(?:[.!?]\s|[\n。\uff01\uff1f])\s*\w")
_ENDS_STATEMENT = re.compile(r"""[.!。\uff01]["'\u2019”)]*$""")
_OPTION_LABEL = re.compile(r"\s*\(?([A-Za-z]|\d+)[.)]?\s*")
_WORD_CHARACTER = re.compile(r"\w")


class Cloze(NamedTuple):
    """The text on both sides of a blank."""

    before: str
    after: str

    def fill(self, choice: str) -> str:
        """Return the text with `choice` in the blank."""
        return self.before + choice.strip() + self.after

    def build_pairs(self, choices: Sequence[str], preamble: str = "") -> list[tuple[str, str]]:
        """Return the context and the continuation to score for each choice. `preamble` precedes the context.

        If the text mentions a choice, only the suffix is scored, as is standard for WinoGrande: the frequency of a
        name is irrelevant to coreference. Otherwise the choice is scored too.

        >>> Cloze("Al met Bo, and ", " waved.").build_pairs(["Al", "Bo"])
        [('Al met Bo, and Al', ' waved.'), ('Al met Bo, and Bo', ' waved.')]
        >>> Cloze("Ice melts at ", " degrees.").build_pairs(["0", "9"])
        [('Ice melts at', ' 0 degrees.'), ('Ice melts at', ' 9 degrees.')]
        """
        if _WORD_CHARACTER.search(self.after) and any(map(self._is_mentioned, choices)):
            return [(preamble + self.before + choice.strip(), self.after) for choice in choices]
        context = (preamble + self.before).rstrip()
        return [(context, (preamble + self.fill(choice))[len(context) :]) for choice in choices]

    def _is_mentioned(self, choice: str) -> bool:
        pattern = re.escape(choice.strip())
        if not UNSPACED_SCRIPT.search(choice):
            pattern = rf"\b{pattern}\b" if choice.isascii() else rf"\b{pattern}"  # Korean attaches particles.
        return re.search(pattern, f"{self.before}\n{self.after}", re.IGNORECASE) is not None


def find_cloze(text: str, choices: Sequence[str]) -> Cloze | None:
    """Split `text` at its only blank. Return None if there is none, or if the choices answer a question about it.

    >>> find_cloze("The _ broke.", ["jar", "rug"]), find_cloze("The _ broke. Which word fits?", ["jar", "rug"])
    (Cloze(before='The ', after=' broke.'), None)
    """
    if "_" not in text:
        return None
    blanks = list(_BLANK.finditer(text))
    if len(blanks) != 1 or _THROWAWAY_VARIABLE.search(text) or _are_option_labels(choices, text):
        return None
    after = text[blanks[0].end() :].rstrip()
    if after.endswith((":", "\uff1a")) or (_NEXT_SENTENCE.search(after) and not _ENDS_STATEMENT.search(after)):
        return None
    return Cloze(text[: blanks[0].start()], after)


def _are_option_labels(choices: Sequence[str], text: str) -> bool:
    """Return whether `text` lists the options itself, as in `A. jar`, and `choices` are their labels."""
    labels = [_OPTION_LABEL.fullmatch(choice) for choice in choices]
    return all(label and re.search(rf"(?<!\w){label[1]}[.):]\s*\S", text) for label in labels)
