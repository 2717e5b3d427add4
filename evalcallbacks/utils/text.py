"""Escapes, truncates and classifies text."""

import functools
import re

#: Scripts without word spacing, and their punctuation: Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese.
UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3000-\u312f\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff01-\uff9f\U00020000-\U000323af]"
)
# Control characters, lone surrogates, bidirectional controls and line separators.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(value: object, *, keep_lines: bool = False) -> str:
    r"""Return `str(value)` with the characters escaped that a terminal would interpret or an encoder reject.

    >>> print(escape_control_characters("\x1b[2J \ud800\n"))
    \x1b[2J \ud800\n
    """
    text = str(value)
    if (text.replace("\n", "") if keep_lines else text).isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: "\n" if keep_lines and match[0] == "\n" else ascii(match[0])[1:-1], text)


def truncate_text(text: str, length: int, *, keep_end: bool = False) -> str:
    """Keep the first `length` characters, or the last if `keep_end`, and mark the omission with an ellipsis.

    >>> truncate_text("Once upon a time", 8), truncate_text("Once upon a time", 8, keep_end=True)
    ('Once upo…', '…n a time')
    """
    if len(text) <= length:
        return text
    return "…" + text[-length:] if keep_end else text[:length] + "…"


@functools.lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Normalize the case and separators of a column name.

    >>> normalize_column_name(" Expect  Keywords ")
    'expect_keywords'
    """
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
