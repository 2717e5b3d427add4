"""Finds exact and near matches of phrases in a corpus, in one pass and with constant memory."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq

from evalcallbacks.audit.contamination.index import MAX_SPAN_FACTOR, BigramIndex, HashedText
from evalcallbacks.data.documents import Passage, is_json_lines, read_passages
from evalcallbacks.errors import SetupError

BLOCK_CHARACTERS = 1 << 18
#: The length of the corpus prefix from which bigram frequencies are estimated.
SAMPLE_CHARACTERS = 1 << 21
#: Longer phrases are left-truncated to this many words.
MAX_PHRASE_WORDS = 200

#: Called with the number of characters searched since the previous call.
ProgressCallback = Callable[[int], None] | None


class Phrase(NamedTuple):
    """Two or more words to search for. A near match has 80% of them in order, within twice the phrase length."""

    text: str
    allow_near_match: bool = True


class Match(NamedTuple):
    """The location of the first exact match of a phrase, or of its first near match if none is exact."""

    file: str
    line: int
    exact: bool


def find_phrases(phrases: Sequence[Phrase], path: str | Path, progress: ProgressCallback = None) -> list[Match | None]:
    """Return the match of each phrase in the corpus at `path`, or None for a phrase without a match."""
    blocks = _group_into_blocks(read_passages(path))
    first_blocks = list(itertools.islice(blocks, max(SAMPLE_CHARACTERS // BLOCK_CHARACTERS, 1)))
    sample = HashedText(" ".join(passage.text for block in first_blocks for passage in block)[:SAMPLE_CHARACTERS])
    if not len(sample):
        raise SetupError(f"{path} contains no text to search. Pass the path of the training text.")
    if not phrases:
        return []
    scanner = _PhraseScanner(phrases, sample)
    for block in itertools.chain(first_blocks, blocks):
        scanner.scan_block(block)
        if progress:
            progress(sum(len(passage.text) for passage in block))
    return scanner.matches


def _group_into_blocks(passages: Iterator[Passage]) -> Iterator[list[Passage]]:
    """Group short passages and split long ones. Only the first passage of a block can continue a document."""
    block: list[Passage] = []
    size = 0
    for passage in passages:
        for chunk in _split_passage(passage) if len(passage.text) > BLOCK_CHARACTERS else [passage]:
            if block and (size >= BLOCK_CHARACTERS or chunk.is_continuation):
                yield block
                block = []
                size = 0
            block.append(chunk)
            size += len(chunk.text)
    if block:
        yield block


def _split_passage(passage: Passage) -> Iterator[Passage]:
    line = passage.line
    for start in range(0, len(passage.text), BLOCK_CHARACTERS):
        text = passage.text[start : start + BLOCK_CHARACTERS]
        chunk = Passage(text, passage.file, line, passage.is_continuation or start > 0)
        line = _get_line_number(chunk, BLOCK_CHARACTERS)
        yield chunk


def _get_line_number(passage: Passage, offset: int) -> int:
    return passage.line if is_json_lines(passage.file) else passage.line + passage.text.count("\n", 0, offset)


class _ConcatenatedText(HashedText):
    """Several texts hashed as one. Text `i` begins at character `offsets[i]` and at word `bounds[i]`."""

    def __init__(self, texts: list[str]) -> None:
        super().__init__(" ".join(texts))
        self.offsets = np.cumsum([0, *(len(text) + 1 for text in texts)])
        self.bounds: list[int] = np.searchsorted(self.starts, self.offsets).tolist()


class _PhraseScanner:
    """Verifies the candidates of a `BigramIndex` block by block, and keeps the best match of each phrase."""

    def __init__(self, phrases: Sequence[Phrase], sample: HashedText) -> None:
        self.matches: list[Match | None] = [None] * len(phrases)
        self._phrases = _ConcatenatedText([phrase.text for phrase in phrases])
        self._allow_near_match = [phrase.allow_near_match for phrase in phrases]
        lengths = np.minimum(np.diff(self._phrases.bounds), MAX_PHRASE_WORDS)
        starts = np.array(self._phrases.bounds[1:]) - lengths
        max_missing = np.where(self._allow_near_match, lengths // 5, 0)
        max_insertions = np.where(self._allow_near_match, 1 + lengths // 10, 0)
        self._index = BigramIndex(self._phrases.hashes, starts, lengths, max_missing, max_insertions, sample.hashes)
        self._lengths = lengths.tolist()
        self._min_common = (lengths - max_missing).tolist()
        self._tail: Passage | None = None

    def scan_block(self, block: list[Passage]) -> None:
        if block[0].is_continuation and self._tail:
            block = [self._tail._replace(text=self._tail.text + block[0].text), *block[1:]]
        words = _ConcatenatedText([passage.text for passage in block])
        bounds = words.bounds
        for phrase, start, end in self._index.find_candidates(words.hashes):
            # A candidate range can overlap several documents, but a match must lie within one.
            for index in range(bisect.bisect(bounds, start) - 1, bisect.bisect_left(bounds, end)):
                if match := self._verify_range(phrase, words, max(start, bounds[index]), min(end, bounds[index + 1])):
                    match_start, is_exact = match
                    line = _get_line_number(block[index], words.starts[match_start] - words.offsets[index])
                    self.matches[phrase] = Match(str(block[index].file), line, is_exact)
                    (self._index.remove_phrase if is_exact else self._index.require_exact_match)(phrase)
        # The tail is prepended to the next block, to find matches that cross the block boundary.
        last = block[-1]
        tail_start = max(len(words) - self._index.max_span, bounds[-2])
        offset = int(words.starts[tail_start] - words.offsets[-2]) if tail_start < len(words) else len(last.text)
        self._tail = Passage(last.text[offset:][-BLOCK_CHARACTERS * 4 :], last.file, _get_line_number(last, offset))

    def _verify_range(self, phrase: int, words: HashedText, start: int, end: int) -> tuple[int, bool] | None:
        """Return `(word index, is_exact)` if `words[start:end]` improves on the current match of the phrase."""
        current = self.matches[phrase]
        if current and current.exact:
            return None
        length = self._lengths[phrase]
        phrase_end = self._phrases.bounds[phrase + 1]
        min_common = length if current else self._min_common[phrase]
        phrase_hashes = self._phrases.hashes[phrase_end - length : phrase_end].tolist()
        if LCSseq.similarity(phrase_hashes, words.hashes[start:end].tolist()) < min_common:
            return None
        expected = self._phrases.get_normalized_words(phrase_end - length, phrase_end)
        window = words.get_normalized_words(start, end)
        offsets = [offset for offset, word in enumerate(window) if word in expected[: length - min_common + 1]]
        for offset in offsets:
            if window[offset : offset + length] == expected:
                return start + offset, True
        if current or not self._allow_near_match[phrase]:
            return None
        span = MAX_SPAN_FACTOR * length
        common = {offset: LCSseq.similarity(expected, window[offset : offset + span]) for offset in offsets}
        offsets = [offset for offset in offsets if common[offset] >= min_common]
        # Prefer later offsets: an isolated phrase word well before the others is a coincidence, not the match start.
        return (start + max(offsets, key=lambda offset: 4 * common[offset] + offset), False) if offsets else None
