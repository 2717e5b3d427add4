"""Ends a completion at an EOS token, at a stop string after the reasoning block, or at the token limit."""

import re
from collections.abc import Sequence
from itertools import compress, count

import numpy as np

from evalcallbacks.engine.planning.prefix_tree import Indices
from evalcallbacks.engine.requests import Completion, DelayedStop
from evalcallbacks.engine.text.adapters import Ids
from evalcallbacks.engine.text.detokenizer import PADDING_ID
from evalcallbacks.engine.text.reasoning import (
    HARMONY_CHANNEL_END,
    LEADING_START_TAG,
    BlockFormat,
    find_answer_start,
    may_open_block,
)
from evalcallbacks.engine.text.tokenizer import TokenizerWrapper


class StoppingCriteria:
    """Applies the tokenizer's EOS tokens and the strings in `stops` to generated ids."""

    def __init__(self, tokenizer: TokenizerWrapper, stops: Sequence[str | DelayedStop]) -> None:
        strings = [entry.string if isinstance(entry, DelayedStop) else entry for entry in stops]
        if tokenizer.is_harmony:
            strings.append(HARMONY_CHANNEL_END)
        self._tokenizer = tokenizer
        self._stop = re.compile("|".join(map(re.escape, strings))) if strings else None
        self._stop_offset = max((entry.offset for entry in stops if isinstance(entry, DelayedStop)), default=0)

    def find_finished_rows(self, ids: Indices, prompts: Sequence[Ids]) -> list[bool]:
        """Return whether each row of `ids`, `[samples, tokens]`, has ended. `prompts` has one entry per row."""
        ended = np.asarray(np.isin(ids, self._tokenizer.eos_token_ids).any(1))
        if self._stop is not None:
            rows = np.flatnonzero(~ended).tolist()
            row_prompts = [prompts[row] for row in rows]
            texts = self._tokenizer.decode_generated(row_prompts, ids[rows])
            open_blocks = self._tokenizer.find_open_blocks(row_prompts)
            for index in compress(count(), map(self._stop.search, texts)):
                answer_start, stop_index = self._find_answer(texts[index], open_blocks[index])
                # A stop string in the whitespace before a start tag must not end the row.
                ended[rows[index]] = stop_index is not None and not may_open_block(texts[index][answer_start:])
        return list(ended.tolist())

    def build_completions(self, prompts: Sequence[Ids], ids: Indices, truncated: Sequence[bool]) -> list[Completion]:
        """Decode each row of `ids` up to its EOS token or first stop string."""
        has_ended = np.logical_or.accumulate(np.isin(ids, self._tokenizer.eos_token_ids), axis=1)
        texts = self._tokenizer.decode_generated(prompts, np.where(has_ended, PADDING_ID, ids))
        cut_off = (~has_ended[:, -1]).tolist()
        answer_starts = [0] * len(texts)
        open_blocks = self._tokenizer.find_open_blocks(prompts)
        # Most rows have neither a block nor a stop string, and are filtered out without a Python loop.
        conditions = [
            open_blocks,
            map(LEADING_START_TAG.match, texts),
            map(self._stop.search, texts) if self._stop else (),
        ]
        for row in set().union(*(compress(count(), condition) for condition in conditions)):
            answer_starts[row], stop_index = self._find_answer(texts[row], open_blocks[row])
            if stop_index is not None:
                texts[row] = texts[row][:stop_index]
                cut_off[row] = False
        return list(map(Completion._make, zip(texts, cut_off, truncated, answer_starts, strict=True)))

    def _find_answer(self, text: str, open_block: BlockFormat | None) -> tuple[int, int | None]:
        """Return the index at which the answer starts, and that of its first stop string if it has one."""
        answer_start = find_answer_start(text, open_block)
        if answer_start is None:
            return len(text), None
        match = self._stop and self._stop.search(text, answer_start or self._stop_offset)
        return answer_start, match.start() if match else None
