"""`make_items`: generates a multiple-choice benchmark from held-out text, in which the task is to select the ending.

The contexts of a group share their endings, so each ending is correct exactly once. A model that ignores the context
therefore scores exactly chance, whatever its bias for length, wording or position.
"""

import bisect
import heapq
import itertools
import random
import re
from collections.abc import Iterator
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

from evalcallbacks.audit.contamination.items import search_training_text
from evalcallbacks.audit.contamination.search import ProgressCallback
from evalcallbacks.data.documents import read_sections
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Row
from evalcallbacks.utils.normalization import normalize_text
from evalcallbacks.utils.text import UNSPACED_SCRIPT

MAX_ITEMS = 100_000
MIN_GROUPS = 5
MIN_CONTEXT_BYTES = 24
MAX_SECTION_CHARACTERS = 2_000
#: The minimum and maximum size of an ending, by item type. A phrase starts inside a sentence.
ENDING_BYTES = {"phrase": (16, 48), "sentence": (16, 80)}
#: The maximum ratio of the longest to the shortest ending in a group.
MAX_LENGTH_RATIO = 1.2
#: Pairs sampled per requested item: some fit no group, and some are in the training text.
OVERSAMPLING_FACTOR = 4
#: The number of incomplete groups that each pair is tested against, which keeps grouping linear in time.
MAX_OPEN_GROUPS = 32

# After whitespace, or between two characters of a script without spaces, but never before a combining mark.
_WORD_START = re.compile(rf"(?<!\S)(?=\S)|(?<={UNSPACED_SCRIPT.pattern})(?={UNSPACED_SCRIPT.pattern})(?=\w)")
_SENTENCE_START = re.compile(r"""[.!?…।؟\u0589።]["'”\u2019»)]*\s+|[。\uff01\uff1f][」』”\uff09]*\s*|\n\s*\n\s*""")
_LETTER = re.compile(r"[^\W\d_]")


class _Pair(NamedTuple):
    """A context and its ending. `context` keeps its trailing whitespace, so `context + ending` is the source text."""

    type: str
    context: str
    ending: str


def make_items(
    text: str | Path,
    *,
    count: int = 500,
    choices: int = 4,
    context_bytes: int = 160,
    train: str | Path | None = None,
    seed: int = 0,
    progress: ProgressCallback = None,
) -> list[Row]:
    """Generate items for `MultipleChoice` from passages sampled across a corpus.

    Args:
        text: The file or directory of the held-out text.
        count: The maximum number of items. It is rounded down to a multiple of `choices`.
        choices: The number of endings per item, and of items per group.
        context_bytes: The maximum context size, in UTF-8 bytes.
        train: The file or directory of the training text. Passages that occur in it are excluded.
        seed: The random seed for sampling and grouping.
        progress: Called with the number of characters of `train` searched since the previous call.
    """
    validate_int("choices", choices, 2)
    validate_int("count", count, choices)
    validate_int("context_bytes", context_bytes, 2 * MIN_CONTEXT_BYTES)
    if count > MAX_ITEMS or choices > len(ascii_lowercase):
        raise SetupError(f"count must be <= {MAX_ITEMS:,} and choices <= 26, got count={count:,}, choices={choices}.")
    rng = random.Random(f"make {seed}")
    pairs = _sample_pairs(text, OVERSAMPLING_FACTOR * max(count, 100), context_bytes, rng)
    leaked = {}
    if train is not None and pairs:
        leaked = search_training_text({"": [pair.context + pair.ending for pair in pairs]}, train, progress)[""].leaked
    unseen = [pair for index, pair in enumerate(pairs) if index not in leaked]
    by_type = [list(_group_pairs([pair for pair in unseen if pair.type == name], choices)) for name in ENDING_BYTES]
    groups = _shuffle_and_interleave(by_type, rng)[: count // choices]
    if len(groups) < min(MIN_GROUPS, count // choices):
        overlap = f"{len(leaked):,} of its {len(pairs):,} passages are in {train}"
        cause = overlap if leaked else "it is too short or too repetitive"
        hint = "Provide more held-out text, about 100 bytes per item."
        raise SetupError(f"{text} yields only {len(groups) * choices} items: {cause}. {hint}")
    return [item for number, group in enumerate(groups, 1) for item in _build_items(group, number, rng)]


def _sample_pairs(path: str | Path, count: int, context_bytes: int, rng: random.Random) -> list[_Pair]:
    """Sample up to `count` pairs with distinct contexts, holding at most `count` sections in memory."""
    all_sections = (section for section, _ in read_sections(path, MAX_SECTION_CHARACTERS))
    sections = heapq.nsmallest(count, all_sections, key=lambda _: rng.random())
    pairs = _shuffle_and_interleave([list(_split_section(section, context_bytes, rng)) for section in sections], rng)
    distinct: dict[str, _Pair] = {}
    # Short contexts come last, because documents tend to start with formulaic phrases.
    for pair in sorted(pairs, key=lambda pair: 2 * len(pair.context.encode()) < context_bytes):
        distinct.setdefault(normalize_text(pair.context), pair)
        if len(distinct) == count:
            break
    return list(distinct.values())


def _shuffle_and_interleave[T](lists: list[list[T]], rng: random.Random) -> list[T]:
    """Shuffle each list in place, then merge the lists round-robin."""
    for entries in lists:
        rng.shuffle(entries)
    return [entry for entries in itertools.zip_longest(*lists) for entry in entries if entry is not None]


def _split_section(section: str, context_bytes: int, rng: random.Random) -> Iterator[_Pair]:
    """Yield pairs with disjoint endings: about one per sentence, or one every few words in text without sentences."""
    sentence_starts = sorted({0, len(section), *(match.end() for match in _SENTENCE_START.finditer(section))})
    word_starts = sorted({*sentence_starts, *(match.start() for match in _WORD_START.finditer(section))})
    for start, end in itertools.pairwise(sentence_starts):
        offsets = word_starts[bisect.bisect_left(word_starts, start) : bisect.bisect_right(word_starts, end)]
        index = 0 if start and rng.random() < 0.5 else 1 + rng.randrange(max(min(len(offsets) // 2, 8), 1))
        while index < len(offsets) - 1:
            item_type = "phrase" if index else "sentence"
            ending = _extract_ending(section, offsets[index:], item_type)
            context = _extract_context(section, offsets[index], context_bytes, sentence_starts, word_starts)
            if ending and len(context.encode()) >= MIN_CONTEXT_BYTES:
                yield _Pair(item_type, context, ending)
            index = bisect.bisect(offsets, offsets[index] + len(ending)) + 8 + rng.randrange(8)


def _extract_ending(section: str, word_starts: list[int], item_type: str) -> str:
    """Return the shortest valid phrase or the longest valid sentence at `word_starts[0]`, or "" if there is none."""
    min_bytes, max_bytes = ENDING_BYTES[item_type]
    endings = (section[word_starts[0] : end].rstrip() for end in word_starts[1:max_bytes])
    valid = [text for text in endings if min_bytes <= len(text.encode()) <= max_bytes and _LETTER.search(text[:2])]
    return valid[0 if item_type == "phrase" else -1] if valid else ""


def _extract_context(section: str, end: int, max_bytes: int, sentence_starts: list[int], word_starts: list[int]) -> str:
    """Return up to `max_bytes` before `end`: from a sentence start if that keeps half of it, else from a word start."""
    earliest = end - len(section[max(end - max_bytes, 0) : end].encode()[-max_bytes:].decode(errors="ignore"))
    start = sentence_starts[bisect.bisect_left(sentence_starts, earliest)]
    if start > (earliest + end) / 2:
        start = word_starts[bisect.bisect_left(word_starts, earliest)]
    return section[start:end].lstrip()


def _group_pairs(pairs: list[_Pair], group_size: int) -> Iterator[list[_Pair]]:
    """Greedily group compatible pairs whose endings have similar lengths."""
    groups: list[list[_Pair]] = []
    for pair in sorted(pairs, key=lambda pair: len(pair.ending)):
        length = len(pair.ending)
        groups = [group for group in groups[-MAX_OPEN_GROUPS:] if length <= MAX_LENGTH_RATIO * len(group[0].ending)]
        group = next((group for group in groups if all(_are_compatible(pair, other) for other in group)), None)
        if group is None:
            groups.append([pair])
        elif len(group) + 1 < group_size:
            group.append(pair)
        else:
            groups.remove(group)
            yield [*group, pair]


def _are_compatible(first: _Pair, second: _Pair) -> bool:
    """Return whether each ending is a valid distractor for the other context."""
    if first.ending in second.context or second.ending in first.context:
        return False
    # If the contexts end alike or the endings start alike, both endings may be plausible.
    if normalize_text(first.context[-40:]).split()[-2:] == normalize_text(second.context[-40:]).split()[-2:]:
        return False
    return normalize_text(first.ending).split()[:1] != normalize_text(second.ending).split()[:1]


def _build_items(group: list[_Pair], group_number: int, rng: random.Random) -> Iterator[Row]:
    endings = rng.sample([pair.ending for pair in group], len(group))
    for letter, pair in zip(ascii_lowercase, group, strict=False):
        labels = {"id": f"{group_number}{letter}", "group": str(group_number), "type": pair.type}
        yield labels | {"context": pair.context, "choices": list(endings), "answer": endings.index(pair.ending)}
