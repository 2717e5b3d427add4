"""Truncates and windows token sequences to `max_length`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Span, Tokens
from evalcallbacks.engine.text.adapters import Ids
from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

#: The maximum window length, unless `max_length` is explicit. A config's context length is only a capacity.
DEFAULT_WINDOW = 1024


class ScoringPlan(NamedTuple):
    """Scoring requests as prefix trees, with each request's scored token count and truncation flag.

    `trees` holds the spans up to the model's `max_batched_length`, and then any longer ones.
    """

    trees: list[PrefixTree]
    token_counts: list[int]
    truncated: list[bool]


def count_bos_tokens(ids: Sequence[int] | Tokens, context_length: int, tokenizer: TokenizerWrapper) -> int:
    """Return how many leading `ids` are the BOS token, from the tokenizer or written by a chat template."""
    bos_ids = tokenizer.prefix_ids or tokenizer.start_ids
    is_empty_context_filler = not tokenizer.prefix_ids and context_length <= len(bos_ids)
    return len(bos_ids) if list(ids[: len(bos_ids)]) == bos_ids and not is_empty_context_filler else 0


def build_scoring_plan(
    sequences: Iterable[tuple[Ids, int] | Span],
    tokenizer: TokenizerWrapper,
    max_length: int | None,
    max_batched_length: int | None,
) -> ScoringPlan:
    """Left-truncate each context after its BOS token. An overlong continuation is scored in overlapping parts."""
    groups: dict[bool, tuple[list[Span], list[int]]] = {False: ([], []), True: ([], [])}
    counts = []
    truncated = []
    for request_index, (ids, start) in enumerate(sequences):
        limit = max_length or len(ids)
        counts.append(len(ids) - start)
        truncated.append(len(ids) > limit + 1)
        bos_count = min(count_bos_tokens(ids, start, tokenizer), limit - 1) if truncated[-1] else 0
        capacity = limit - bos_count
        stride = capacity if counts[-1] <= capacity else max(capacity // 2, 1)
        for span in _split_span(Span(np.asarray(ids, dtype=np.int32), start), limit, stride, bos_count):
            is_unbatchable = max_batched_length is not None and len(span.tokens) - 1 > max_batched_length
            spans, request_indices = groups[is_unbatchable]
            spans.append(span)
            request_indices.append(request_index)
    return ScoringPlan([PrefixTree(spans, indices) for spans, indices in groups.values() if spans], counts, truncated)


def build_windows(start: Ids, ids: Ids, window_size: int, *, repeat_start: bool) -> list[Span]:
    """Return spans that score each token of a text once. The last has the longest possible context, as in lm-eval.

    >>> [(span.tokens.tolist(), span.start) for span in build_windows([0], [1, 2, 3, 4], 3, repeat_start=False)]
    [([0, 1, 2, 3], 1), ([1, 2, 3, 4], 3)]
    >>> [(span.tokens.tolist(), span.start) for span in build_windows([0], [1, 2, 3, 4], 3, repeat_start=True)]
    [([0, 1, 2], 1), ([0, 2, 3, 4], 2)]
    """
    bos_count = min(len(start), window_size - 1) if repeat_start and len(start + ids) > window_size + 1 else 0
    text = Span(np.array(start + ids, dtype=np.int32), len(start))
    return list(_split_span(text, window_size, window_size - bos_count, bos_count))


def _split_span(span: Span, limit: int, stride: int, bos_count: int) -> Iterator[Span]:
    """Yield spans of up to `limit` input tokens that score `stride` tokens each, and keep the first `bos_count`."""
    for start in range(span.start, len(span.tokens), stride):
        end = min(start + stride, len(span.tokens))
        dropped = max(end - limit - 1, 0)
        tokens = span.tokens[dropped:end]
        if dropped and bos_count:
            tokens = np.concatenate([span.tokens[:bos_count], tokens[bos_count:]])
        yield Span(tokens, start - dropped)
