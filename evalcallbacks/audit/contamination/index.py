"""A bigram index over word hashes that finds the candidate ranges for all phrases in a block of text.

A missing word breaks at most two bigrams of a phrase, and an insertion breaks one. So a match contains at least
`min_hits` of the phrase's `2 * max_missing + max_insertions + min_hits` rarest bigrams (its anchors), close together.
"""

import functools
import itertools
import sys
import unicodedata
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from evalcallbacks.utils.text import UNSPACED_SCRIPT

Hashes = NDArray[np.uint32]
Ints = NDArray[np.intp]

#: The maximum length of a near match, as a multiple of the phrase length.
MAX_SPAN_FACTOR = 2
#: A block with more anchor hits is split in two, which bounds memory.
MAX_HITS = 1 << 19
#: Longer phrases skip the word overlap filter: they require so many anchor hits that false positives are rare.
MAX_FILTERED_LENGTH = 48

SEPARATOR, LETTER, UNSPACED, MARK, UNCLASSIFIED = range(5)
# Lookup tables indexed by code point, filled lazily.
_CHARACTER_CLASSES = np.full(sys.maxunicode + 1, UNCLASSIFIED, dtype=np.uint8)
_CHARACTER_HASHES = np.zeros(sys.maxunicode + 1, dtype=np.uint32)


class HashedText:
    """A text with the character offset (`starts`) and the hash of each word.

    A word hash is the sum of its character hashes, so composed and decomposed forms agree without a normalization
    pass. Anagrams collide, so candidates must be verified with `get_normalized_words`.

    >>> HashedText("It's ÉTÉ, 你好!").get_normalized_words(0, 5) == ["it", "s", "e\\u0301te\\u0301", "你", "好"]
    True
    """

    def __init__(self, text: str) -> None:
        code_points = np.frombuffer(f" {text}".encode("utf-32-le", "surrogatepass"), dtype=np.uint32).astype(np.intp)
        classes = _CHARACTER_CLASSES.take(code_points)
        if classes.max() == UNCLASSIFIED:
            _classify_characters(np.unique(code_points[classes == UNCLASSIFIED]).tolist())
            classes = _CHARACTER_CLASSES.take(code_points)
        follows_boundary = (classes[:-1] == SEPARATOR) | (classes[:-1] == UNSPACED)
        self.text = text
        self.starts = np.flatnonzero((classes[1:] == UNSPACED) | ((classes[1:] == LETTER) & follows_boundary))
        prefix_sums = np.cumsum(_CHARACTER_HASHES.take(code_points), dtype=np.uint32)
        self.hashes = np.diff(prefix_sums.take(self.starts), append=prefix_sums[-1:])

    def __len__(self) -> int:
        return len(self.starts)

    def get_normalized_words(self, start: int, end: int) -> list[str]:
        """Return the words at indices `[start, end)`, case-folded and without punctuation."""
        offsets = [*self.starts[start : end + 1].tolist(), len(self.text)][: end - start + 1]
        return ["".join(map(_normalize_character, self.text[low:high])) for low, high in itertools.pairwise(offsets)]


class BigramIndex:
    """An inverted index from anchor bigrams to phrases.

    Args:
        hashes: The word hashes of all phrases. Phrase `i` has `lengths[i]` words and begins at `starts[i]`.
        max_missing: Per phrase, the number of words that a match may lack.
        max_insertions: Per phrase, the number of insertions up to which a match is guaranteed to be found.
        sample: Word hashes from the text to search, used to estimate bigram frequencies.
    """

    def __init__(
        self, hashes: Hashes, starts: Ints, lengths: Ints, max_missing: Ints, max_insertions: Ints, sample: Hashes
    ) -> None:
        self._hashes = hashes
        self._starts = starts
        self._lengths = lengths
        self._max_missing = max_missing.copy()
        self._bucket_bits = int(np.clip(len(hashes).bit_length() + 4, 16, 23))
        bigram_counts = np.maximum(lengths - 1, 0)
        max_broken = 2 * max_missing + max_insertions
        self._min_hits = np.clip(bigram_counts - max_broken, 1, 2 + lengths // 8)
        self._anchor_counts = np.minimum(max_broken + self._min_hits, bigram_counts)
        self._max_shift = np.where(max_broken > 0, (MAX_SPAN_FACTOR - 1) * lengths + 2 * max_missing, 0)
        #: The maximum length of a candidate range, in words.
        self.max_span = (MAX_SPAN_FACTOR + 3) * int(lengths.max())

        phrases = np.repeat(np.arange(len(lengths)), bigram_counts)
        offsets = _concatenate_ranges(np.zeros_like(bigram_counts), bigram_counts)
        buckets = self._hash_bigrams(hashes)[starts[phrases] + offsets]
        counts = np.bincount(np.concatenate([buckets, self._hash_bigrams(sample)]), minlength=1 << self._bucket_bits)
        anchors = np.argsort((phrases << 32) + counts[buckets], kind="stable")[offsets < self._anchor_counts[phrases]]
        anchors = anchors[np.argsort(buckets[anchors])]
        # key + text position = the phrase index in the high 32 bits, and its start + max_span in the low 32 bits.
        self._keys = (phrases[anchors] << 32) + self.max_span - offsets[anchors]
        self._bucket_sizes = np.bincount(buckets[anchors], minlength=1 << self._bucket_bits).astype(np.int32)
        self._bucket_ends = np.cumsum(self._bucket_sizes, dtype=np.int32)
        self._is_occupied = self._bucket_sizes > 0

    def require_exact_match(self, phrase_index: int) -> None:
        """Restrict later searches for a phrase to exact matches."""
        self._min_hits[phrase_index] = self._anchor_counts[phrase_index]
        self._max_shift[phrase_index] = self._max_missing[phrase_index] = 0

    def remove_phrase(self, phrase_index: int) -> None:
        """Exclude a phrase from later searches, by requiring an unreachable number of hits."""
        self._min_hits[phrase_index] = 1 << 30

    def find_candidates(self, text: Hashes, offset: int = 0) -> Iterator[tuple[int, int, int]]:
        """Yield `(phrase_index, start, end)` for each word range of `text` that may match, shifted by `offset`."""
        buckets = self._hash_bigrams(text)
        positions = np.flatnonzero(self._is_occupied.take(buckets))
        buckets = buckets.take(positions)
        sizes = self._bucket_sizes.take(buckets)
        if sizes.sum() > MAX_HITS and len(text) > 4 * self.max_span:
            middle = len(text) // 2
            yield from self.find_candidates(text[: middle + self.max_span], offset)
            yield from self.find_candidates(text[middle:], offset + middle)
            return
        keys = self._keys.take(_concatenate_ranges(self._bucket_ends.take(buckets) - sizes, sizes))
        phrases, phrase_starts = self._cluster_hits(keys + np.repeat(positions, sizes))
        starts = phrase_starts - self._max_shift[phrases]
        ends = phrase_starts + self._lengths[phrases] + self._max_shift[phrases]
        mask = self._has_word_overlap(text, phrases, starts, ends)
        columns = (phrases[mask], offset + np.maximum(starts[mask], 0), offset + np.minimum(ends[mask], len(text)))
        yield from zip(*(column.tolist() for column in columns), strict=True)

    def _hash_bigrams(self, hashes: Hashes) -> Ints:
        mixed = hashes[:-1] * np.uint32(0x9E3779B1) + hashes[1:] * np.uint32(0x85EBCA77)
        return (mixed >> np.uint32(32 - self._bucket_bits)).astype(np.intp)

    def _cluster_hits(self, hits: Ints) -> tuple[Ints, Ints]:
        """Return the phrase indices and start positions that have `min_hits` hits within `max_shift` words."""
        hits.sort()
        phrases = hits >> 32
        last_indices = np.arange(-1, len(hits) - 1) + self._min_hits.take(phrases)
        spread = np.append(hits, np.iinfo(np.intp).max).take(last_indices, mode="clip") - hits
        clusters = np.unique(hits[spread <= self._max_shift.take(phrases)])
        return clusters >> 32, (clusters & 0xFFFFFFFF) - self.max_span

    def _has_word_overlap(self, text: Hashes, phrases: Ints, starts: Ints, ends: Ints) -> NDArray[np.bool_]:
        """Return whether each range has enough words of its phrase, in any order. Rejects most common idioms."""
        mask = np.ones(len(phrases), dtype=bool)
        lengths = self._lengths[phrases]
        for length in np.unique(lengths[lengths <= MAX_FILTERED_LENGTH]).tolist():
            indices = np.flatnonzero(lengths == length)
            for batch in np.array_split(indices, 1 + len(indices) // 1024):
                width = (ends[batch] - starts[batch]).max()
                windows = text.take(starts[batch] + np.arange(width)[:, None], mode="clip").astype(np.uint16)
                words = self._hashes.take(self._starts[phrases[batch]] + np.arange(length)[:, None]).astype(np.uint16)
                overlap = (windows[:, None] == words).any(axis=0).sum(axis=0)
                mask[batch] = overlap >= length - self._max_missing[phrases[batch]]
        return mask


def _concatenate_ranges(starts: NDArray[np.integer], sizes: NDArray[np.integer]) -> Ints:
    """
    >>> _concatenate_ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    return np.asarray(np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum()))


@functools.cache
def _normalize_character(character: str) -> str:
    """Return the case-folded NFKD form, or "" for punctuation, whitespace and variation selectors."""
    if unicodedata.category(character)[0] not in "LMN" or "\ufe00" <= character <= "\ufe0f":
        return ""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())


def _classify_characters(code_points: list[int]) -> None:
    for code_point in code_points:
        normalized = _normalize_character(chr(code_point))
        # Squared, because sums of CRCs that differ in a few bits often collide.
        _CHARACTER_HASHES[code_point] = sum(zlib.crc32(letter.encode()) ** 2 >> 16 for letter in normalized) % 2**32
        if not normalized:
            _CHARACTER_CLASSES[code_point] = MARK if chr(code_point) == "\N{SOFT HYPHEN}" else SEPARATOR
        elif unicodedata.category(normalized[0])[0] == "M":
            _CHARACTER_CLASSES[code_point] = MARK
        else:
            _CHARACTER_CLASSES[code_point] = UNSPACED if UNSPACED_SCRIPT.match(normalized) else LETTER
