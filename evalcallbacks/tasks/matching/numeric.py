"""Parses the numbers in a text, so that equal values compare equal in any usual notation."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from evalcallbacks.utils.normalization import DIGIT, blank_punctuation, fold_text

CURRENCY_SYMBOLS = "$€£¥₹₩₽₺₪₫฿₣¢"
_CODES_BY_SYMBOL = {"$": "usd cad aud", "€": "eur", "£": "gbp", "¥": "jpy cny", "₹": "inr rs", "₩": "krw", "₣": "chf"}
_CURRENCY_CODES = {code: symbol for symbol, codes in _CODES_BY_SYMBOL.items() for code in codes.split()}
_CURRENCY_WORDS = {"dollar": "$", "euro": "€", "pound": "£", "yen": "¥", "rupee": "₹", "cent": "¢"}
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
#: Longer numerals are compared as text: Python limits the digits of an integer conversion.
_MAX_NUMERAL_LENGTH = 1_000

_LETTER = "a-z\u00c0-\u052f"
_SIGN = rf"(?<![{_LETTER}\d)\]%+-])[-+\u2013]|\bnegative\ |(?:(?<![a-z\d)]\ )|(?<=\bis\ ))\bminus\ "
_CODE = "|".join(_CURRENCY_CODES)
_LEADING_GROUP = r"(?<!\d[,.])(?!0)\d{1,3}"

# These run before NFKC, which would turn 1½ into 11/2, 10² into 102, and a thin space into a word boundary.
_REWRITES = [
    (re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])"), " "),
    (re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])"), "^"),
    (re.compile(r"(?<=\d)[\u00a0\u2007\u2009\u202f\u066c](?=\d{3}(?!\d))"), "'"),
    (re.compile(r"(?<=\d)\u066b(?=\d)"), "."),
    (re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d)"), ","),
    (re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))"), r"\1\2/\3\4"),
    (re.compile(r"[\u2010-\u2012]"), "-"),
]


def _compile_number_pattern(join_words: bool) -> re.Pattern[str]:
    only_if_joined = "" if join_words else "(?!)"
    # "100 101" may be two numbers. "100 001" is one.
    space_groups = ("" if join_words else r"(?=(?:\ \d{3}){0,4}\ 0\d\d)") + r"(?:\ \d{3}(?!\d))++"
    return re.compile(
        rf"""
        (?<=[{_LETTER}])(?P<identifier>\d+(?:[.,:/]\d+)*)
        |(?P<sign>{_SIGN})?
        (?:(?:\b(?:us|ca?|au?|nz|hk|r)(?=\$))?\\?(?P<prefix>[{CURRENCY_SYMBOLS}]|\b(?:{_CODE}))(?:(?<=rs)\.)?\ ?
           (?P<inner_sign>[-\u2013])?)?
        (?:
            (?:(?P<grouped>{_LEADING_GROUP}(?:(?:,\d{{2,3}})*,\d{{3}}|(?:['_]\d{{3}})++|{space_groups})(?:\.\d+)?)
              |(?P<decimal_comma>{_LEADING_GROUP}(?:(?:[.']\d{{3}})+|{space_groups}),\d+
                  |{_LEADING_GROUP}(?:\.\d{{3}}){{2,}}
                  |(?<!\d,)(?<![(\[])\d+,\d+)
              |{only_if_joined}(?P<integer_part>\d{{1,9}})\ (?P<fraction_part>\d/[2-9])
            )(?![.,:/]?\d)
            |(?P<plain>(?:\d+|(?<![\w.])(?=\.\d))(?:[.:/]\d+)*)
        )
        (?:e(?P<exponent>[-+]?\d{{1,3}})(?![a-z\d]))?
        (?:{only_if_joined}\ (?P<scale>{"|".join(_SCALES)})\b)?
        (?:\ ?(?:(?P<suffix>[{CURRENCY_SYMBOLS}]|(?:{_CODE})\b)(?!\ ?-?\d)|(?P<word>{"|".join(_CURRENCY_WORDS)})s?\b))?
        """,
        re.VERBOSE,
    )


_NUMBER_PATTERNS = {join_words: _compile_number_pattern(join_words) for join_words in (False, True)}


class Number(NamedTuple):
    """A number at `text[start:end]`. `value` is the same string for equal values, such as "15/2" for 7.50."""

    start: int
    end: int
    value: str
    #: One of `CURRENCY_SYMBOLS`, or "".
    currency: str = ""
    has_currency_word: bool = False
    #: Digits that continue a word, as in "E04". They are compared as text.
    is_identifier: bool = False


def fold_numeric_text(text: str) -> str:
    """`fold_text`, with typographic and LaTeX number notations rewritten in ASCII."""
    if not text.isascii() or "\\" in text or "{" in text:
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text)
    return fold_text(text).replace("\u2044", "/")


def find_numbers(folded_text: str, *, join_words: bool = True) -> Iterator[Number]:
    """Yield the numbers in the output of `fold_numeric_text`.

    With `join_words`, each of "12 345", "1 1/2" and "5 million" is one number.

    >>> [number.value for number in find_numbers("-$1,000.00 or .50")]
    ['-1000', '1/2']
    """
    for match in _NUMBER_PATTERNS[join_words].finditer(folded_text):
        if match["identifier"]:
            yield Number(*match.span(), match[0], is_identifier=True)
            continue
        name = match["prefix"] or match["suffix"] or ""
        currency = _CURRENCY_WORDS[match["word"]] if match["word"] else _CURRENCY_CODES.get(name, name)
        yield Number(*match.span(), _get_value(match), currency, has_currency_word=bool(match["word"]))


def _get_value(match: re.Match[str]) -> str:
    if match[0].isascii() and match[0].isdigit():  # the common case needs no Fraction
        return match[0].lstrip("0") or "0"
    sign = -1 if match["inner_sign"] or match["sign"] not in (None, "+") else 1
    if match["grouped"]:
        numeral = re.sub("[,'_ ]", "", match["grouped"])
    elif match["decimal_comma"]:
        numeral = re.sub("[.' ]", "", match["decimal_comma"]).replace(",", ".")
    else:
        numeral = match["fraction_part"] or match["plain"]
    value = _parse_numeral(numeral)
    if value is None:
        return "-" * (sign < 0) + numeral
    value += int(match["integer_part"] or 0)
    return str(sign * value * Fraction(10) ** int(match["exponent"] or 0) * _SCALES.get(match["scale"], 1))


def _parse_numeral(numeral: str) -> Fraction | None:
    """Return None for a time, date or version, and for a division such as 6/3, which states a problem."""
    if len(numeral) > _MAX_NUMERAL_LENGTH:
        return None
    try:
        value = Fraction(numeral)
    except ValueError, ZeroDivisionError:
        return None
    return None if "/" in numeral and value.is_integer() else value


def tokenize_with_numbers(text: str) -> list[list[str | Number]]:
    """Return the distinct tokenizations of `text` into words and numbers: one, or two if `join_words` matters."""
    folded_text = fold_numeric_text(text)
    if not DIGIT.search(folded_text):
        return [[*blank_punctuation(folded_text).split()]]
    joined = _tokenize(folded_text, join_words=True)
    separate = _tokenize(folded_text, join_words=False)
    return [joined] if joined == separate else [joined, separate]


def _tokenize(folded_text: str, join_words: bool) -> list[str | Number]:
    tokens: list[str | Number] = []
    offset = 0
    for number in find_numbers(folded_text, join_words=join_words):
        words = blank_punctuation(folded_text[offset : number.start]).split()
        if number.is_identifier:
            tokens += [*words[:-1], "".join(words[-1:]) + number.value]
        else:
            tokens += [*words, number]
        offset = number.end
    return [*tokens, *blank_punctuation(folded_text[offset:]).split()]


def format_tokens(tokens: list[str | Number]) -> str:
    """Join the tokens with single spaces. A number is its value followed by its currency symbol."""
    return " ".join([token if isinstance(token, str) else token.value + token.currency for token in tokens])


def build_number_pattern(expected: Number) -> str:
    """Return a regex for `expected` in the output of `format_tokens`.

    A currency symbol is optional on either side, but two currencies must agree. A currency word is required, because
    "5 pounds" must not match "5 kg".
    """
    currency = f"[{expected.currency or CURRENCY_SYMBOLS}]"
    return re.escape(expected.value) + currency + ("" if expected.has_currency_word else "?")
