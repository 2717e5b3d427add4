"""`expect_answer`: extracts the final answer of a completion and compares it with the expected one."""

import re
from collections.abc import Sequence

from evalcallbacks.tasks.matching.numeric import (
    Number,
    find_numbers,
    fold_numeric_text,
    format_tokens,
    tokenize_with_numbers,
)
from evalcallbacks.tasks.matching.option_letters import get_leading_letter, get_option_letter
from evalcallbacks.utils.normalization import normalize_unicode

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_MARKER = re.compile(
    r"""(?:
        # GSM8K's marker precedes a number or is on the last line. A Markdown heading does neither.
        \#{4}(?=[^\n]*+\s*+\Z|[^\na-z\d]*+\d)(?![ *]*(?:step\ \d|\d+\.\ \w))
        |\banswer\s+is\b(?!\s+(?:correct|consistent|reasonable)\b)
        # "Answer:" also introduces reasoning, so it counts only on the last line or before at most three words.
        |\banswer\**\s*:(?=[^\n]*+\s*+\Z|(?:[ *]*+[^\s:]++){1,3}[ ]*+\n)
    )[\s:*]*""",
    re.IGNORECASE | re.VERBOSE,
)
_NEGATED_ANSWER = re.compile(r"\banswer is not \S+", re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"(?<=\S)[ \t]*\n\s*(?:Q|Question|Problem) ?\d*:")
_SENTENCE_END = re.compile(r"\n|。|(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Rs))(?<!\bMrs)[.!?][*\"']*(?=\s)")
_CLAUSE_END = re.compile(r"[,;]\s|\s(?:because|since|\()")
_LATEX_TEXT = re.compile(r"\\(?:text\w*|math\w\w|mbox)\s*\{([^{}]*)\}")
_LATEX_LAYOUT = re.compile(r"\\(?:left|right|displaystyle|[,;!()\[\] ])|\\?\$|\*\*(?!\w)|(?<!\w)\*\*|`|\s")
_UNIT = re.compile(r"\\(?:text\w*|math\w\w|mbox)\s*\{[^{}\d]*\}(?:\^\d)?|\^\{?\\circ\}?|\\?%|°|(?<=\d) [a-z]{2}[a-z ]*")
_FORMULA = re.compile(r"[\\^=+<>*#√π]|^[(\[{].*[)\]}]$|(?:^|\b[a-z]|\d) ?[-/] ?(?:[a-z]\b|\d)")
_FORMULA_CONTINUES = re.compile(r"\\(?:sqrt|pi|times|cdot)|[\^√π]|[a-z]\b(?<![gmshl])|\s*[-+*/\u00d7]\s*\d")
_ALTERNATIVE = re.compile(r"\W*\bor\b\W*")
_OPTION_PREFIX = re.compile(r"^\W*(?:option|choice)\b", re.IGNORECASE)
# "B or C", "-x" and "x + 1" start with a letter, but do not equal it.
_MORE_THAN_A_LETTER = re.compile(r"\W*\w\W+(?:or|and)\W+[B-Z]\b|[\s$]*(?:-[a-z]|[a-z]\s*[-+^_/]\s*[\w{\\])")
_YES_OR_NO = re.compile(r"\W*(?:yes|no|true|false)(?=,)", re.IGNORECASE)
_ARTICLES = ("a", "an", "the")
#: A shorter prompt may also be the start of a genuine answer.
_MIN_ECHO_WORD_COUNT = 4


class AnswerRule:
    """Passes a completion whose final answer equals one of `answers`. An answer may be a whole worked solution."""

    def __init__(self, answers: Sequence[str], prompt: str = "") -> None:
        self._prompt = normalize_unicode(prompt).strip() if len(prompt.split()) >= _MIN_ECHO_WORD_COUNT else ""
        self._numbers: list[Number] = []
        self._letters: set[str] = set()
        self._formulas: set[str] = set()
        self._texts: set[str] = set()
        for answer in map(get_expected_answer, answers):
            unwrapped = _LATEX_TEXT.sub(r"\1", answer)
            if number := _parse_single_number(re.sub(r"\^\{?\\circ\}?|\\?%|°", "", answer)):
                self._numbers.append(number)
            elif letter := get_option_letter(unwrapped) or get_option_letter(f"({unwrapped})"):
                self._letters.add(letter)
            elif _FORMULA.search(normalize_unicode(unwrapped)) or not _normalize_words(answer):
                self._formulas.add(_normalize_formula(answer))
            else:
                self._texts.add(_normalize_words(unwrapped))

    def __call__(self, completion: str) -> bool:
        # Ignore an echo of the prompt, and any further question that the model generates.
        text = completion.strip()
        if self._prompt and (normalized := normalize_unicode(text)).startswith(self._prompt):
            text = normalized.removeprefix(self._prompt).strip()
        text = _NEGATED_ANSWER.sub("", _NEXT_QUESTION.split(text, maxsplit=1)[0])
        if (boxed := _get_boxed_text(text)) is not None:
            number = _parse_single_number(_LATEX_TEXT.sub(r"\1", _UNIT.sub("", boxed.rpartition("=")[2])))
            return self._matches_number(number) or self._matches_text(boxed)
        if (marked := _get_marked_text(text)) is not None:
            sentence = _get_first_sentence(marked)
            candidates = (marked, sentence, _CLAUSE_END.split(sentence, maxsplit=1)[0])
            number = _get_last_number(marked) if sentence.endswith(":") else _get_stated_number(sentence)
            return self._matches_number(number) or any(map(self._matches_text, candidates))
        first_line, _, remainder = text.partition("\n")
        number = ("?" in remainder and _parse_single_number(first_line)) or _get_last_number(text)
        sentence = reply[0] if (reply := _YES_OR_NO.match(text)) else _get_first_sentence(text)
        return self._matches_number(number) or any(map(self._matches_text, (text, sentence)))

    def _matches_number(self, actual: Number | None) -> bool:
        return actual is not None and any(
            expected.value == actual.value and len({expected.currency, actual.currency} - {""}) < 2
            for expected in self._numbers
        )

    def _matches_text(self, text: str) -> bool:
        unwrapped = _LATEX_TEXT.sub(r"\1", text)
        if self._letters:
            option = _OPTION_PREFIX.sub("", normalize_unicode(unwrapped))
            if get_leading_letter(option) in self._letters and not _MORE_THAN_A_LETTER.match(option):
                return True
        if self._formulas and {_normalize_formula(text), _normalize_formula(text.rpartition("=")[2])} & self._formulas:
            return True
        return bool(self._texts) and _normalize_words(unwrapped) in self._texts


def get_expected_answer(answer: str) -> str:
    r"""Return the final answer of a worked solution, or `answer` itself.

    >>> get_expected_answer("She has 9 * 2 = 18 eggs.\n#### 18"), get_expected_answer(r"So $\boxed{\frac{1}{2}}$.")
    ('18', '\\frac{1}{2}')
    """
    return (_get_boxed_text(answer) or answer.rpartition("####")[2] or answer).strip()


def _get_boxed_text(text: str) -> str | None:
    """Return the content of the last `\\boxed{}` that is closed and not empty."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
        end = box.start()
    return None


def _get_marked_text(text: str) -> str | None:
    """Return the text after the last answer marker that has any."""
    offsets = [marker.end() for marker in _MARKER.finditer(text) if marker.end() < len(text)]
    return text[offsets[-1] :] if offsets else None


def _get_first_sentence(text: str) -> str:
    return _SENTENCE_END.split(re.sub(r"^(?:\$\$|\\\[)\s*", "", text), maxsplit=1)[0].strip()


def _find_values(folded_text: str) -> list[Number]:
    return [number for number in find_numbers(folded_text) if not number.is_identifier]


def _parse_single_number(text: str) -> Number | None:
    """Return the number if `text` holds nothing else."""
    folded_text = fold_numeric_text(text).strip()
    numbers = _find_values(folded_text)
    if len(numbers) != 1 or (folded_text[: numbers[0].start] + folded_text[numbers[0].end :]).strip("\\()$*. "):
        return None
    return numbers[0]


def _get_last_number(text: str) -> Number | None:
    numbers = _find_values(fold_numeric_text(text))
    return numbers[-1] if numbers else None


def _get_stated_number(sentence: str) -> Number | None:
    """Return the first number, or the result of an equation. "5 or 6" and "2^10" state no single number."""
    clause = _CLAUSE_END.split(sentence, maxsplit=1)[0]
    folded_text = fold_numeric_text(clause.rpartition("=")[2] if "=" in clause else sentence)
    numbers = _find_values(folded_text)
    if not numbers or _FORMULA_CONTINUES.match(folded_text, numbers[0].end):
        return None
    if len(numbers) > 1 and _ALTERNATIVE.fullmatch(folded_text, numbers[0].end, numbers[1].start):
        return None
    return numbers[0]


def _normalize_formula(text: str) -> str:
    text = _LATEX_LAYOUT.sub("", _LATEX_TEXT.sub(r"\1", normalize_unicode(text)))
    text = re.sub(r"([\^_])\{(\w)\}", r"\1\2", re.sub(r"\\[dt]frac", r"\\frac", text))
    return text.casefold().replace("\u2013", "-").rstrip(".")


def _normalize_words(text: str) -> str:
    tokens = tokenize_with_numbers(text)[0]
    return format_tokens(tokens[1:] if len(tokens) > 1 and tokens[0] in _ARTICLES else tokens)
