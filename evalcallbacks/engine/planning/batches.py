"""Splits a prefix tree into batches: packed rows under a tree attention mask, or one padded row per leaf."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from evalcallbacks.engine.model.runner import MIN_INPUT_LENGTH, copy_to_device
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import Indices, PrefixGroup, PrefixTree

#: The keys and values of a prefix are cached if it is this long, and enough tokens follow it.
MIN_CACHED_PREFIX_LENGTH = 48
MIN_TOKENS_AFTER_PREFIX = 512


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of one forward pass. A slot is an index into the flattened `tokens`."""

    tokens: Tensor  #: `[rows, length]`.
    logit_indices: Tensor  #: The slots whose logits are needed, in ascending order.
    targets: Tensor  #: The scored tokens, ordered by the slot that predicts them.
    logit_rows: Tensor  #: For each target, its index into `logit_indices`.
    target_offsets: Indices  #: For each logit row, the index of its first target; then the target count.
    request_indices: Indices  #: For each target, the index of its request.

    def to(self, device: torch.device) -> Self:
        """Return the batch with int64 tensors on `device`, transferred in one asynchronous copy."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        buffer = copy_to_device(np.concatenate([tensor.numpy().ravel() for tensor in tensors.values()]), device).long()
        chunks = buffer.split([tensor.numel() for tensor in tensors.values()])
        views: Any = {name: chunk.view(tensors[name].shape) for name, chunk in zip(tensors, chunks, strict=True)}
        return replace(self, **views)


@dataclass(frozen=True)
class PackedBatch(Batch):
    """Each row holds a prefix tree in depth-first order."""

    positions: Tensor  #: `[rows, length]`, each token's position in its own sequence.
    subtree_ends: Tensor  #: `[rows, length]`, the column after each token's last descendant.
    prefix: tuple[int, ...] = ()  #: The tokens that precede every row, from a key-value cache.


@dataclass(frozen=True)
class PaddedBatch(Batch):
    """Each row holds the right-padded path to one leaf, so a node may fill several slots."""

    slot_by_node: Tensor
    node_by_slot: Tensor


def plan_packed_batches(tree: PrefixTree, limits: BatchLimits) -> Iterator[PackedBatch]:
    """Yield batches with one prefix group per row. Groups merge while that saves more than their attention costs."""

    def estimate_cost(skip: int, group: PrefixGroup) -> float:
        return group.node_count * (1 + (skip + group.node_count) / limits.attention_break_even)

    def should_merge(skip: int, left: PrefixGroup, right: PrefixGroup, merged: PrefixGroup) -> bool:
        fits = merged.node_count <= max(limits.max_tokens, 1.25 * merged.max_length)
        return fits and estimate_cost(skip, merged) < estimate_cost(skip, left) + estimate_cost(skip, right)

    def get_shape(skip: int, group: PrefixGroup) -> tuple[int, int]:
        # Each row gets a copy of the prefix's keys and values, one layer at a time.
        return 1, group.node_count + skip // 4

    for subtree, skip in _split_by_cached_prefix(tree, limits):
        all_groups = subtree.build_groups(partial(should_merge, skip), skip)
        for groups in _fill_batches(all_groups, limits, partial(get_shape, skip)):
            yield _build_packed_batch(subtree, groups, skip, limits.pad_to_multiple_of)


def plan_padded_batches(tree: PrefixTree, limits: BatchLimits, group_by_prefix: bool) -> Iterator[PaddedBatch]:
    """Yield batches with one row per leaf. `group_by_prefix` keeps shared prefixes in one batch, with more padding."""

    def should_merge(left: PrefixGroup, right: PrefixGroup, merged: PrefixGroup) -> bool:
        if merged.leaf_count < left.leaf_count + right.leaf_count and min(left.leaf_count, right.leaf_count) == 1:
            return True
        shared_count = left.node_count + right.node_count - merged.node_count
        is_similar = 4 * shared_count >= min(left.max_length, right.max_length)
        return group_by_prefix and is_similar and merged.leaf_count * merged.max_length <= limits.max_tokens

    all_groups = tree.build_groups(should_merge)
    for groups in _fill_batches(all_groups, limits, lambda group: (group.leaf_count, group.max_length)):
        indices = sorted(index for group in groups for index in range(group.start, group.end))
        yield build_padded_batch(tree.select(indices))


def build_padded_batch(tree: PrefixTree) -> PaddedBatch:
    """Return all of `tree` as one batch."""
    nodes = tree.build_nodes(0, len(tree))
    leaves = np.flatnonzero(np.append(tree.shared_lengths[1:] < tree.lengths[:-1], True))
    grid = np.empty((len(leaves), max(int(tree.lengths.max()), MIN_INPUT_LENGTH)), dtype=np.int64)
    slots = np.empty(len(nodes.tokens), dtype=np.int64)
    for row, leaf in reversed(list(enumerate(leaves.tolist()))):  # Reversed, so that slots ascend along every path.
        path = nodes.paths[leaf]
        grid[row, : len(path)] = path
        grid[row, len(path) :] = path[0]
        slots[path] = row * grid.shape[1] + np.arange(len(path))
    scored_slots = [slots[path[span.start - 1 :]] for span, path in zip(tree.spans, nodes.paths, strict=True)]
    fields = _build_common_fields(nodes.tokens[grid], tree, range(len(tree)), scored_slots)
    # Nodes are numbered in reverse, so that even one row exposes a module that reads earlier positions.
    return PaddedBatch(*fields, _to_tensor(slots[::-1]), _to_tensor(len(slots) - 1 - grid.ravel()))


def _build_packed_batch(tree: PrefixTree, groups: list[PrefixGroup], skip: int, multiple: int) -> PackedBatch:
    length = -(-(skip + max(groups[0].node_count, MIN_INPUT_LENGTH)) // multiple) * multiple - skip
    tokens, positions = np.zeros((2, len(groups), length), dtype=np.int64)
    ends = np.tile(np.arange(1, length + 1), (len(groups), 1))  # Padding attends to itself.
    span_indices = []
    scored_slots = []
    for row, group in enumerate(groups):
        nodes = tree.build_nodes(group.start, group.end, skip)
        filled = np.s_[row, : group.node_count]
        tokens[filled] = nodes.tokens
        positions[filled] = nodes.depths
        ends[filled] = nodes.ends
        for index, path in enumerate(nodes.paths, group.start):
            span_indices.append(index)
            scored_slots.append(path[tree.spans[index].start - 1 - skip :] + row * length)
    fields = _build_common_fields(tokens, tree, span_indices, scored_slots)
    return PackedBatch(*fields, _to_tensor(positions), _to_tensor(ends), tuple(tree.spans[0].tokens[:skip].tolist()))


def _build_common_fields(
    tokens: Any, tree: PrefixTree, span_indices: Sequence[int], scored_slots: list[Indices]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Indices, Indices]:
    slots = np.concatenate(scored_slots)
    targets = np.concatenate([tree.spans[index].tokens[tree.spans[index].start :] for index in span_indices])
    request_indices = np.repeat([tree.request_indices[index] for index in span_indices], list(map(len, scored_slots)))
    order = np.argsort(slots, kind="stable")
    logit_indices, offsets, logit_rows = np.unique(slots[order], return_index=True, return_inverse=True)
    tensors = _to_tensor(tokens), _to_tensor(logit_indices), _to_tensor(targets[order]), _to_tensor(logit_rows)
    return *tensors, np.append(offsets, len(slots)), request_indices[order]


def _to_tensor(array: Any) -> Tensor:
    return torch.from_numpy(array.astype(np.int32))


def _fill_batches(
    groups: list[PrefixGroup], limits: BatchLimits, get_shape: Callable[[PrefixGroup], tuple[int, int]]
) -> Iterator[list[PrefixGroup]]:
    """Yield batches of groups of similar length, longest first, so that an out-of-memory error occurs early."""
    batch: list[PrefixGroup] = []
    row_count = length = padding = 0
    for group in sorted(groups, key=lambda group: -get_shape(group)[1]):
        group_row_count, group_length = get_shape(group)
        row_count += group_row_count
        padding += group_row_count * (length - group_length)
        if batch and (row_count * length > limits.max_tokens or padding > limits.max_padding):
            yield batch
            batch = []
        if not batch:
            row_count = group_row_count
            length = group_length
            padding = 0
        batch.append(group)
    if batch:
        yield batch


def _split_by_cached_prefix(tree: PrefixTree, limits: BatchLimits) -> Iterator[tuple[PrefixTree, int]]:
    """Yield each subtree with a prefix to cache, such as few-shot examples, and that length; then the other spans."""
    min_length = 1 if limits.always_cache_prefix else MIN_CACHED_PREFIX_LENGTH
    min_following = 0 if limits.always_cache_prefix else MIN_TOKENS_AFTER_PREFIX
    boundaries = [*np.flatnonzero(tree.shared_lengths < min_length).tolist(), len(tree)]
    totals = np.cumsum(tree.lengths - tree.shared_lengths).tolist()
    remaining: list[int] = []
    for start, end in pairwise(boundaries):
        node_count = totals[end - 1] - totals[start] + int(tree.lengths[start])
        skip = 0
        if node_count >= min_length + min_following:
            unscored_lengths = (span.start - 1 for span in tree.spans[start:end])
            skip = min([*tree.shared_lengths[start + 1 : end].tolist(), *unscored_lengths])
        if skip >= min_length and node_count - skip >= min_following:
            yield tree.select(range(start, end)), skip
        else:
            remaining += range(start, end)
    if remaining:
        yield tree if len(remaining) == len(tree) else tree.select(remaining), 0
