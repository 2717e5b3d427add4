"""`expect_regex`: searches a completion with the pattern and the text in the same Unicode normalization form."""

import re
import unicodedata
from typing import Literal

_CLASS_OR_ESCAPE = re.compile(
    r"(?P<character_class>\[\^?\]?(?:\\.|[^\]\\])*\])|\\u(?P<code>[0-9a-fA-F]{4})|\\.", re.DOTALL
)
_CODE_POINT_ESCAPE = re.compile(r"\\[uUxN]")


class RegexRule:
    """Accepts a completion in which `re.search` finds `pattern`, with or without the surrounding whitespace."""

    def __init__(self, pattern: str) -> None:
        pattern = unicodedata.normalize("NFC", _CLASS_OR_ESCAPE.sub(_rewrite_escapes, pattern))
        # NFKC would make a metacharacter of a full-width parenthesis. A pattern that names such a character, or may
        # do so by code point, distinguishes it on purpose.
        is_compatible = unicodedata.is_normalized("NFKC", pattern) and not _CODE_POINT_ESCAPE.search(pattern)
        self._form: Literal["NFC", "NFKC"] = "NFKC" if is_compatible else "NFC"
        self._pattern = re.compile(pattern)

    def __call__(self, completion: str) -> bool:
        text = unicodedata.normalize(self._form, completion)
        return bool(self._pattern.search(text) or self._pattern.search(text.strip()))


def _rewrite_escapes(match: re.Match[str]) -> str:
    """Expand an escape so that NFC composes it. In a class, escape each range bound that NFC would replace."""
    if match["character_class"]:
        return "".join(
            character if unicodedata.is_normalized("NFC", character) else f"\\U{ord(character):08x}"
            for character in match[0]
        )
    if match["code"] and int(match["code"], 16) > 0x7F:
        return chr(int(match["code"], 16))
    return match[0]
