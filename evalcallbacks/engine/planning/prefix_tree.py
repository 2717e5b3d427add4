"""A prefix tree (trie), stored as sorted token sequences, which is its depth-first order."""

from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]


class Span(NamedTuple):
    """A sequence whose tokens from index `start` are scored. All tokens but the last are the model's input."""

    tokens: Tokens
    start: int


class PrefixGroup(NamedTuple):
    """The subtree of the spans in `[start, end)`."""

    start: int
    end: int
    node_count: int
    leaf_count: int
    max_length: int


class Nodes(NamedTuple):
    """Nodes in depth-first order. `ends` has the index after each subtree, and `paths` the nodes of each span."""

    tokens: Tokens
    depths: Indices
    ends: Indices
    paths: list[Indices]


class PrefixTree:
    """The prefix tree of the inputs of `spans`. `request_indices` has the request of each span."""

    def __init__(self, spans: Sequence[Span], request_indices: Sequence[int], *, is_sorted: bool = False) -> None:
        # In byte order, a prefix directly precedes the sequences that extend it.
        keys = [np.asarray(span.tokens[:-1], dtype=np.int32).tobytes() for span in spans]
        order = range(len(spans)) if is_sorted else sorted(range(len(spans)), key=keys.__getitem__)
        self.spans = [spans[index] for index in order]
        self.request_indices = [request_indices[index] for index in order]
        self.lengths = np.array([len(span.tokens) - 1 for span in self.spans], dtype=np.int64)
        byte_counts = [get_common_prefix_length(keys[first], keys[second]) for first, second in pairwise(order)]
        #: The number of input tokens that each span shares with the previous one.
        self.shared_lengths = np.array([0, *byte_counts], dtype=np.int64)[: len(spans)] // np.int32().itemsize

    def __len__(self) -> int:
        return len(self.spans)

    def select(self, indices: Sequence[int]) -> PrefixTree:
        """Return the tree of the spans at the ascending `indices`."""
        spans = [self.spans[index] for index in indices]
        return PrefixTree(spans, [self.request_indices[index] for index in indices], is_sorted=True)

    def select_shard(self, shard_index: int, shard_count: int) -> PrefixTree:
        """Return one of `shard_count` contiguous ranges of spans of about equal cost."""
        if shard_count == 1 or not self.spans:
            return self
        cost = self.lengths - self.shared_lengths + 1
        midpoints = np.cumsum(cost) - cost / 2
        return self.select(np.flatnonzero(midpoints * shard_count // cost.sum() == shard_index).tolist())

    @property
    def shared_fraction(self) -> float:
        """The fraction of the input tokens that prefix sharing saves."""
        return int(self.shared_lengths.sum()) / max(int(self.lengths.sum()), 1)

    def build_groups(
        self, should_merge: Callable[[PrefixGroup, PrefixGroup, PrefixGroup], bool], skip: int = 0
    ) -> list[PrefixGroup]:
        """Merge adjacent groups where `should_merge(left, right, merged)`, longest shared prefix first.

        The first `skip` tokens of each span are not counted.
        """
        lengths = (self.lengths - skip).tolist()
        shared = (self.shared_lengths - skip).tolist()
        by_start = {index: PrefixGroup(index, index + 1, length, 1, length) for index, length in enumerate(lengths)}
        by_end = {group.end: group for group in by_start.values()}
        for index in (np.argsort(-self.shared_lengths[1:], kind="stable") + 1).tolist():
            left = by_end[index]
            right = by_start[index]
            leaf_count = left.leaf_count + right.leaf_count - (shared[index] == lengths[index - 1])
            node_count = left.node_count + right.node_count - shared[index]
            merged = PrefixGroup(left.start, right.end, node_count, leaf_count, max(left.max_length, right.max_length))
            if should_merge(left, right, merged):
                del by_start[index], by_end[index]
                by_start[merged.start] = by_end[merged.end] = merged
        return list(by_start.values())

    def build_nodes(self, start: int, end: int, skip: int = 0) -> Nodes:
        """Return the nodes of the spans in `[start, end)`, without their first `skip` tokens."""
        lengths = self.lengths[start:end] - skip
        shared = self.shared_lengths[start:end] - skip
        shared[0] = 0
        totals = np.cumsum(lengths - shared)
        indices = np.arange(totals[-1])
        depths = indices - np.repeat(totals - lengths, lengths - shared)
        ends = indices.copy()
        path = indices[:0]
        paths = []
        tokens = []
        for span, shared_count, total in zip(self.spans[start:end], shared.tolist(), totals.tolist(), strict=True):
            tokens.append(span.tokens[skip + shared_count : -1])
            path = np.concatenate([path[:shared_count], indices[total - len(tokens[-1]) : total]])
            ends[path] = total
            paths.append(path)
        return Nodes(np.concatenate(tokens), depths + skip, ends, paths)


def get_common_prefix_length[S: Sequence[Any]](first: S, second: S) -> int:
    """Return the length of the common prefix of two strings, lists or byte strings.

    >>> get_common_prefix_length("carpet", "card"), get_common_prefix_length([4], [4, 5])
    (3, 1)
    """
    if first[: len(second)] == second:
        return len(second)
    return bisect(range(1, min(len(first), len(second)) + 1), False, key=lambda end: first[:end] != second[:end])
