"""Matches a completion against an item's expectations, after normalizing both to lowercase words."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from evalcallbacks.data.patterns import RegexRule
from evalcallbacks.schema import Row
from evalcallbacks.tasks.matching.final_answer import AnswerRule
from evalcallbacks.tasks.matching.inflection import get_inflected_forms
from evalcallbacks.tasks.matching.numeric import Number, build_number_pattern, format_tokens, tokenize_with_numbers
from evalcallbacks.tasks.matching.option_letters import find_option_letters, get_leading_letter, get_option_letter
from evalcallbacks.tasks.prompts import get_prompt_text
from evalcallbacks.utils.normalization import DIGIT, fold_text, normalize_text, normalize_unicode

Rule = Callable[[str], bool]

_WORD_FIELDS = ("expect", "expect_exact", "expect_keywords")

# Korean attaches particles and endings to the word. Any suffix may follow a copula or a tense marker.
_PARTICLES = (
    "이|가|은|는|을|를|의|에|서|게|께|한테|와|과|랑|하고|도|만|로|으로|부터|까지|처럼|보다|마다|밖에|조차|마저|끼리|"
    "같이|들|님|나|든|야|아|어|요|다|라|란|고|며|면|죠|네|인|일|임|예요"
)
_KOREAN_ENDING = f"(?:{_PARTICLES}){{0,4}}(?:(?:[였었았했하한할함합해입습겠]|이[었지잖]|잖아)\\S*)?"


class Matcher:
    """The compiled expectations of one item. A completion passes if it satisfies every `expect*` field."""

    def __init__(self, item: Row) -> None:
        prompt = get_prompt_text(item)
        rules = [
            _build_phrase_rule(field, _to_phrase_list(item[field]), prompt) for field in _WORD_FIELDS if field in item
        ]
        if "expect_regex" in item:
            rules.append(RegexRule(item["expect_regex"]))
        if "expect_answer" in item:
            rules.append(AnswerRule(_to_phrase_list(item["expect_answer"]), prompt))
        self._rule = rules[0] if len(rules) == 1 else functools.partial(_matches_all, rules)

    def __call__(self, completion: str) -> bool:
        return self._rule(completion)


def _build_phrase_rule(field: str, phrases: list[str], prompt: str) -> Rule:
    """Return a rule that passes if any of `phrases` matches."""
    groups: dict[type[_PhraseRule], list[str]] = {}
    for phrase in phrases:
        groups.setdefault(_select_rule_type(phrase, phrases, prompt), []).append(phrase)
    rules: list[Rule] = [rule_type(field, group).matches for rule_type, group in groups.items()]
    return rules[0] if len(rules) == 1 else functools.partial(_matches_any, rules)


def _matches_all(rules: list[Rule], completion: str) -> bool:
    return bool(rules) and all(rule(completion) for rule in rules)


def _matches_any(rules: list[Rule], completion: str) -> bool:
    return any(rule(completion) for rule in rules)


def _select_rule_type(phrase: str, alternatives: list[str], prompt: str) -> type[_PhraseRule]:
    words = normalize_text(phrase)
    if not words:
        return _SymbolRule
    if DIGIT.search(words):
        return _NumberRule
    return _LetterRule if get_option_letter(phrase, alternatives, prompt) else _WordRule


class _PhraseRule(ABC):
    """Matches one of `phrases` at the start of a completion, or anywhere for `expect_keywords`."""

    def __init__(self, field: str, phrases: list[str]) -> None:
        self._phrases = phrases
        self._anywhere = field == "expect_keywords"
        self._inflect = field != "expect_exact"

    @abstractmethod
    def matches(self, completion: str) -> bool: ...

    def _compile(self, pattern: str) -> Callable[[str], re.Match[str] | None]:
        compiled = re.compile(pattern)
        return compiled.search if self._anywhere else compiled.match


class _WordRule(_PhraseRule):
    """Phrases without digits.

    Tokenizing a completion is the main cost of matching. ASCII phrases are first searched in the folded text, with
    any other character as a separator. That finds every match, and is exact if the text up to the match is ASCII.
    """

    def __init__(self, field: str, phrases: list[str]) -> None:
        super().__init__(field, [normalize_text(phrase) for phrase in phrases])
        self._find_ascii = self._compile(self._build_ascii_pattern()) if "".join(self._phrases).isascii() else None

    def matches(self, completion: str) -> bool:
        if self._find_ascii is not None:
            needs_case_only = completion.isascii() and "'" not in completion
            folded_text = completion.lower() if needs_case_only else fold_text(completion)
            match = self._find_ascii(folded_text)
            if match is None:
                return False
            if needs_case_only or folded_text[: match.end() + 1].isascii():
                return True
        return self._find_words(f" {normalize_text(completion)} ") is not None

    @functools.cached_property
    def _find_words(self) -> Callable[[str], re.Match[str] | None]:
        patterns = []
        for phrase in self._phrases:
            *head, last = phrase.split()
            patterns.append(" ".join([*map(re.escape, head), _build_last_word_pattern(last, self._inflect)]))
        return self._compile(f" (?:{'|'.join(patterns)}) ")

    def _build_ascii_pattern(self) -> str:
        patterns = []
        for phrase in self._phrases:
            *head, last = phrase.split()
            for form in get_inflected_forms(last) if self._inflect else [last]:
                text = "[^a-z0-9]++".join([*head, form])
                # The word boundary follows the first letter, so that `search` can skip to that letter.
                patterns.append(f"{text[0]}(?<![a-z].){text[1:]}")
        return f"{'' if self._anywhere else '[^a-z0-9]*+'}(?:{'|'.join(patterns)})(?![a-z0-9])"


class _NumberRule(_PhraseRule):
    """Phrases with digits, whose numbers match by value."""

    def __init__(self, field: str, phrases: list[str]) -> None:
        super().__init__(field, phrases)
        patterns = [self._build_pattern(tokens) for phrase in phrases for tokens in tokenize_with_numbers(phrase)]
        self._find = self._compile(f" (?:{'|'.join(patterns)}) ")

    def matches(self, completion: str) -> bool:
        if not DIGIT.search(normalize_unicode(completion)):
            return False
        return any(self._find(f" {format_tokens(tokens)} ") for tokens in tokenize_with_numbers(completion))

    def _build_pattern(self, tokens: list[str | Number]) -> str:
        parts = [re.escape(token) if isinstance(token, str) else build_number_pattern(token) for token in tokens]
        if isinstance(tokens[-1], str):
            parts[-1] = _build_last_word_pattern(tokens[-1], self._inflect)
        return " ".join(parts)


class _LetterRule(_PhraseRule):
    """Option letters, such as "(A)"."""

    def __init__(self, field: str, phrases: list[str]) -> None:
        super().__init__(field, [normalize_text(phrase) for phrase in phrases])

    def matches(self, completion: str) -> bool:
        text = normalize_unicode(completion)
        if self._anywhere:
            return any(match[0].lower() in self._phrases for match in find_option_letters(text))
        return get_leading_letter(text) in self._phrases


class _SymbolRule(_PhraseRule):
    """Phrases without a word, such as an emoji, which match literally."""

    def __init__(self, field: str, phrases: list[str]) -> None:
        super().__init__(field, phrases)
        self._find = self._compile("|".join(re.escape(normalize_unicode(phrase).strip()) for phrase in phrases))

    def matches(self, completion: str) -> bool:
        return self._find(normalize_unicode(completion).lstrip()) is not None


def get_grading_revision(item: Row) -> int:
    """Return the revision of the rules that grade `item`, for the task's fingerprint.

    Revision 1 changed numbers, option letters, symbols and regexes, and added `expect_answer`.

    >>> get_grading_revision({"expect": ["three"]}), get_grading_revision({"expect": ["three", "3"]})
    (0, 1)
    """
    if "expect_regex" in item or "expect_answer" in item:
        return 1
    prompt = get_prompt_text(item)
    phrase_lists = [_to_phrase_list(item[field]) for field in _WORD_FIELDS if field in item]
    rule_types = {_select_rule_type(phrase, phrases, prompt) for phrases in phrase_lists for phrase in phrases}
    return int(bool(rule_types - {_WordRule}))


def _to_phrase_list(expected: str | list[str]) -> list[str]:
    return [expected] if isinstance(expected, str) else expected


def _build_last_word_pattern(word: str, inflect: bool) -> str:
    forms = "|".join(map(re.escape, get_inflected_forms(word) if inflect else [word]))
    ending = _KOREAN_ENDING if "가" <= word[-1] <= "힣" else ""
    return f"(?:{forms}){ending}"
