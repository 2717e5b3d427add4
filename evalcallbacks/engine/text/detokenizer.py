"""Decodes generated ids to the text that they add to a prompt."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from evalcallbacks.engine.planning.prefix_tree import Indices, get_common_prefix_length
from evalcallbacks.engine.text.adapters import Ids, TokenizerAdapter

#: New tokens are decoded after this many prompt tokens, or they could lose a leading space or split a character.
CONTEXT_TOKEN_COUNT = 4
REPLACEMENT_CHARACTER = "\ufffd"
#: Marks the positions after the end of a row of generated ids.
PADDING_ID = -1
_MAX_CONTINUATION_BYTES = 3


class _ByteTable:
    """The bytes of each id, converted on first use."""

    def __init__(self, convert: Callable[[int], bytes], overrides: dict[int, bytes]) -> None:
        self._convert = convert
        self._bytes = dict(overrides)
        # The same for array indexing, which is twice as fast. The last entry is that of `PADDING_ID`.
        self._array = np.array([b""], dtype=object)
        self._is_in_array = np.array([True])

    def join_rows(self, ids: Indices) -> list[bytes]:
        if (missing_count := int(ids.max(initial=0)) + 2 - len(self._array)) > 0:
            self._array = np.insert(self._array, -1, np.full(missing_count, None))
            self._is_in_array = np.insert(self._is_in_array, -1, np.zeros(missing_count, dtype=bool))
        new_ids = np.unique(ids[~self._is_in_array[ids]])
        self._array[new_ids] = np.array(self.join_each(new_ids[:, None].tolist()), dtype=object)
        self._is_in_array[new_ids] = True
        return list(map(b"".join, self._array[ids].tolist()))

    def join_each(self, sequences: Sequence[Ids]) -> list[bytes]:
        table = self._bytes
        try:
            return [b"".join([table[index] for index in ids]) for ids in sequences]
        except KeyError:
            table |= {index: self._convert(index) for index in set().union(*sequences) - table.keys()}
            return self.join_each(sequences)


def group_rows(prompts: Sequence[Ids]) -> list[tuple[Ids, range]]:
    """Return each run of one prompt object with its rows. The samples of a prompt are adjacent."""
    starts = [row for row, prompt in enumerate(prompts) if row == 0 or prompt is not prompts[row - 1]]
    return [(prompts[start], range(start, stop)) for start, stop in pairwise([*starts, len(prompts)])]


class Detokenizer:
    """Concatenates token bytes if the adapter provides them, and calls the tokenizer's `decode` otherwise.

    Joining is several times as fast. It also keeps the valid characters next to an invalid byte, all of which
    `tokenizers.decoders.ByteFallback` replaces.
    """

    def __init__(self, adapter: TokenizerAdapter) -> None:
        self._adapter = adapter
        #: By the value of `keep_special_tokens`.
        self._tables: dict[bool, _ByteTable] = {}
        if (convert := adapter.build_byte_converter()) is not None:
            special_bytes = {index: token.encode() for index, token in adapter.special_tokens.items()}
            self._tables[True] = _ByteTable(convert, special_bytes)
            self._tables[False] = _ByteTable(convert, dict.fromkeys(special_bytes, b""))

    def decode_after(self, prompts: Sequence[Ids], continuations: Sequence[Ids], keep_special: bool) -> list[str]:
        """Return the text that each continuation adds to its prompt."""
        if not self._tables:
            return self._decode_with_tokenizer(prompts, continuations, keep_special)
        return self._decode_bytes(prompts, continuations, self._tables[keep_special].join_each(continuations))

    def decode_generated(self, prompts: Sequence[Ids], ids: Indices) -> list[str]:
        """Like `decode_after` with special tokens, for `[rows, tokens]` ids that are padded with `PADDING_ID`."""
        if not self._tables:
            continuations = [[index for index in row if index != PADDING_ID] for row in ids.tolist()]
            return self._decode_with_tokenizer(prompts, continuations, keep_special=True)
        return self._decode_bytes(prompts, ids[:, :1].tolist(), self._tables[True].join_rows(ids))

    def _decode_bytes(self, prompts: Sequence[Ids], leading_ids: Sequence[Ids], new_bytes: list[bytes]) -> list[str]:
        """`leading_ids` holds at least the first id of each continuation."""
        texts = [data.decode("utf-8", "replace") for data in new_bytes]
        groups = group_rows(prompts)
        contexts = self._tables[False].join_each([prompt[-CONTEXT_TOKEN_COUNT:] for prompt, _ in groups])
        for context_bytes, (_, rows) in zip(contexts, groups, strict=True):
            context = context_bytes.decode("utf-8", "replace")
            if context.endswith(REPLACEMENT_CHARACTER):  # The prompt ends inside a character.
                for row in rows:
                    text = (context_bytes + new_bytes[row]).decode("utf-8", "replace")
                    texts[row] = text[get_common_prefix_length(text, context) :]
            elif not context:
                for row in rows:
                    texts[row] = self._strip_as_tokenizer(texts[row], leading_ids[row])
        return texts

    def _strip_as_tokenizer(self, text: str, ids: Ids) -> str:
        """Remove the spaces that the tokenizer's own `decode` removes from the start of a text."""
        if not text.startswith(" "):
            return text
        (first_token,) = self._tables[False].join_each([ids[:1]])
        (decoded,) = self._adapter.decode([ids[:1]])
        space_count = len(first_token) - len(first_token.lstrip(b" "))
        return text[space_count - (len(decoded) - len(decoded.lstrip(" "))) :]

    def _decode_with_tokenizer(
        self, prompts: Sequence[Ids], continuations: Sequence[Ids], keep_special: bool
    ) -> list[str]:
        tails = [tuple(prompt[-CONTEXT_TOKEN_COUNT - _MAX_CONTINUATION_BYTES :]) for prompt in prompts]
        contexts = {tail: self._select_context(tail, keep_special) for tail in dict.fromkeys(tails)}
        sequences = [[*contexts[tail][0], *ids] for tail, ids in zip(tails, continuations, strict=True)]
        texts = []
        for tail, ids, text in zip(tails, sequences, self._adapter.decode(sequences, keep_special), strict=True):
            if text.endswith(2 * REPLACEMENT_CHARACTER):
                text = self._decode_complete_characters(ids, text, keep_special)
            texts.append(text[get_common_prefix_length(text, contexts[tail][1]) :])
        return texts

    def _select_context(self, tail: Sequence[int], keep_special: bool) -> tuple[Ids, str]:
        """Return the ids and text of a suffix of `tail` that starts at a character boundary, if there is one."""
        for token_count in range(CONTEXT_TOKEN_COUNT, CONTEXT_TOKEN_COUNT + _MAX_CONTINUATION_BYTES + 1):
            ids = [index for index in tail[-token_count:] if index not in self._adapter.special_tokens]
            (text,) = self._adapter.decode([ids], keep_special)
            if REPLACEMENT_CHARACTER not in text:
                break
        return ids, text

    def _decode_complete_characters(self, ids: Ids, text: str, keep_special: bool) -> str:
        """Recover the characters that byte fallback replaced in `text` because `ids` ends inside a character."""
        prefixes = [ids[:-count] for count in range(1, _MAX_CONTINUATION_BYTES + 1)]
        for prefix_text in self._adapter.decode(prefixes, keep_special):
            if len(prefix_text.rstrip(REPLACEMENT_CHARACTER)) > len(text.rstrip(REPLACEMENT_CHARACTER)):
                return prefix_text + REPLACEMENT_CHARACTER
        return text
