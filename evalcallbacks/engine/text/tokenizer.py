"""`TokenizerWrapper`: BOS and EOS handling, pair encoding, chat rendering and input validation."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from evalcallbacks.engine.planning.prefix_tree import Indices, get_common_prefix_length
from evalcallbacks.engine.text.adapters import Ids, build_tokenizer_adapter
from evalcallbacks.engine.text.chat_date import build_fixed_date_options
from evalcallbacks.engine.text.detokenizer import Detokenizer, group_rows
from evalcallbacks.engine.text.reasoning import (
    FORMATS,
    HARMONY_CHANNEL,
    HARMONY_CHANNEL_END,
    HARMONY_TURN_ENDS,
    START_TAG,
    BlockFormat,
    find_open_block,
)
from evalcallbacks.errors import SetupError
from evalcallbacks.utils.introspection import get_int_attribute

_BOS_TOKENS = ("<|begin_of_text|>", "<|startoftext|>", "<|bos|>", "<bos>", "<s>", "[BOS]")
_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<|eos|>", "<eos>", "<EOS>", "</s>", "[EOS]", "<eot>")
_END_OF_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>", "<|assistant_end|>")
_ENCODE_BATCH_SIZE = 512
#: An open reasoning block is searched for in this many last tokens of a prompt.
_OPEN_BLOCK_TOKEN_COUNT = 256
_OPEN_BLOCK_CACHE_SIZE = 8192


class TokenizerWrapper:
    """Adds the encoding rules of evaluation to a tokenizer. The arguments are those of `LanguageModel`."""

    def __init__(self, tokenizer: Any, bos: bool | int | str | None = None) -> None:
        self._original = tokenizer
        self._adapter = build_tokenizer_adapter(tokenizer)
        self.size = self._adapter.size
        eos_id = get_int_attribute(tokenizer, "eos_token_id", "eot_token", "eos_id")
        eos_ids = dict.fromkeys([eos_id, *map(self.get_special_id, _EOS_TOKENS + _END_OF_TURN_TOKENS)])
        self.eos_token_ids = [index for index in eos_ids if index is not None]
        bos_id = get_int_attribute(tokenizer, "bos_token_id", "bos_id", "get_bos_token_id")
        default_prefix = self._adapter.get_default_prefix()
        candidates = (*default_prefix, bos_id, *map(self.get_special_id, _BOS_TOKENS), *self.eos_token_ids)
        bos_ids = [index for index in candidates if index is not None]
        if bos is None or bos is False:
            self.prefix_ids = default_prefix if bos is None else []  #: The ids that precede every text.
        else:
            explicit_id = self.get_special_id(bos) if isinstance(bos, str) else bos
            bos_id = next(iter(bos_ids), None) if bos is True else explicit_id
            if bos_id is None:
                raise SetupError(f"bos={bos!r}, but the tokenizer has no such token. Pass the token id as `bos`.")
            self.prefix_ids = [bos_id]
        self._bos_ids = self.prefix_ids or bos_ids[:1]
        self.chat_template: str | None = tokenizer.get_chat_template() if _has_template(tokenizer) else None
        self._date_options = build_fixed_date_options(self.chat_template)
        self.chat_template_reads_date = bool(self._date_options)
        if self.chat_template is not None:
            self.eos_token_ids += self._find_end_of_turn_ids()
        self.is_harmony = self.get_special_id(HARMONY_CHANNEL) is not None
        if self.is_harmony:
            self.eos_token_ids += [index for index in map(self.get_special_id, HARMONY_TURN_ENDS) if index is not None]
        self._detokenizer = Detokenizer(self._adapter)
        self._open_blocks: dict[tuple[int, ...], BlockFormat | None] = {}

    def bind_to_model(self, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        """Validate the tokenizer against the model's `vocab_size`, and add the model's EOS token ids."""
        if (token_count := self._adapter.min_model_vocab_size or 0) > vocab_size:
            raise SetupError(
                f"The tokenizer has {token_count:,} tokens, but the model's vocabulary has only {vocab_size:,}. "
                "Pass the tokenizer that the model was trained with."
            )
        self._model_vocab_size = vocab_size
        if self.size is None:
            self.size = next((size for size in range(vocab_size, 1, -1) if self._decode_id(size - 1) is not None), 1)
        self.size = min(self.size, vocab_size)
        channel_end = self.get_special_id(HARMONY_CHANNEL_END) if self.is_harmony else None
        eos_ids = dict.fromkeys([*self.eos_token_ids, *eos_token_ids])
        self.eos_token_ids = [index for index in eos_ids if index < self.size and index != channel_end]

    def get_special_id(self, token: str) -> int | None:
        """Return the id of `token` if it is a single special token."""
        return self._adapter.get_special_id(token)

    @cached_property
    def start_ids(self) -> Ids:
        """The ids that replace an empty context: a BOS or EOS token, or else a line break."""
        with suppress(SetupError):
            return self._bos_ids or self._encode(["\n"])[0][:1] or [0]
        return [0]

    def encode(self, texts: Sequence[str]) -> Iterator[Ids]:
        """Yield the ids of each text, without BOS. Raise `SetupError` if the vocabulary cannot represent a text."""
        for offset in range(0, len(texts), _ENCODE_BATCH_SIZE):
            batch = texts[offset : offset + _ENCODE_BATCH_SIZE]
            encoded = self._encode(batch)
            self._require_known_text(batch, encoded)
            for text, ids in zip(batch, encoded, strict=True):
                if ids and max(ids) >= self._model_vocab_size:
                    raise SetupError(
                        f"The tokenizer returns id {max(ids):,} for {text[:60]!r}, "
                        f"but the model's vocabulary has only {self._model_vocab_size:,} tokens."
                    )
                yield ids

    def encode_prompts(self, prompts: Sequence[str]) -> Iterator[Ids]:
        """Yield the ids of each prompt, after `prefix_ids`."""
        return (self._get_missing_prefix(ids) + ids or self.start_ids for ids in self.encode(prompts))

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[Ids, int]]:
        """Yield the ids of each concatenated pair and its continuation's index. A token that spans both is scored."""
        for offset in range(0, len(pairs), _ENCODE_BATCH_SIZE):
            batch = pairs[offset : offset + _ENCODE_BATCH_SIZE]
            contexts = list(dict.fromkeys(context for context, _ in batch))
            context_ids = dict(zip(contexts, self.encode(contexts), strict=True))
            for (context, _), ids in zip(batch, self.encode([first + second for first, second in batch]), strict=True):
                start = get_common_prefix_length(ids, context_ids[context])
                prefix = self._get_missing_prefix(ids) if start else self.start_ids
                yield prefix + ids, len(prefix) + start

    def decode(self, sequences: Sequence[Ids]) -> list[str]:
        """Return the text of each sequence, without special tokens."""
        return self._adapter.decode(sequences)

    def decode_after(
        self, prompts: Sequence[Ids], continuations: Sequence[Ids], *, keep_special_tokens: bool = False
    ) -> list[str]:
        """Return the text that each continuation adds to its prompt."""
        return self._detokenizer.decode_after(prompts, continuations, keep_special_tokens)

    def decode_generated(self, prompts: Sequence[Ids], ids: Indices) -> list[str]:
        """Return the text, with special tokens, of `[rows, tokens]` ids. `PADDING_ID` fills a row after its end."""
        return self._detokenizer.decode_generated(prompts, ids)

    def remove_special_tokens(self, text: str) -> str:
        """Return `text` without the special tokens that a completion can contain."""
        return self._special_token_pattern.sub("", text)

    def uses_byte_fallback(self, text: str) -> bool:
        """Return whether a character of `text` is encoded as several byte-fallback tokens."""
        if text.isascii() or not self._adapter.has_byte_fallback:
            return False
        encoded = self._encode([character for character in set(text) if not character.isascii()])
        return "\ufffd" in self.decode([ids[-1:] for ids in encoded])

    def find_open_blocks(self, prompts: Sequence[Ids]) -> list[BlockFormat | None]:
        """Return the reasoning block that each prompt ends in, or None."""
        blocks = []
        for prompt, rows in group_rows(prompts):
            blocks += [self._find_open_block(tuple(prompt[-_OPEN_BLOCK_TOKEN_COUNT:]))] * len(rows)
        return blocks

    @cached_property
    def has_reasoning_tags(self) -> bool:
        """Whether the vocabulary or the chat template has a tag that opens a reasoning block."""
        has_token = any(self.get_special_id(block_format.start_tag) is not None for block_format in FORMATS)
        return has_token or START_TAG.search(self.chat_template or "") is not None

    def render_chat(
        self, messages: Sequence[Any], arguments: Mapping[str, Any] | None = None, *, add_generation_prompt: bool = True
    ) -> str:
        """Render `messages` up to the start of the assistant's next reply. `arguments` are template variables."""
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt, **(arguments or {})}
        return str(self._original.apply_chat_template(list(messages), **options | self._date_options))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of decoded ids, so that it does not depend on the class that wraps a tokenizer."""
        size = self.size or 0
        texts = [self._decode_id(index) for index in range(size - 1, -1, -max(size // 512, 1))]
        return hashlib.sha256(ascii([size, self.prefix_ids, texts]).encode()).hexdigest()[:16]

    def _get_missing_prefix(self, ids: Ids) -> Ids:
        """Return `prefix_ids`, unless a chat template has already written them."""
        return [] if ids[: len(self.prefix_ids)] == self.prefix_ids else self.prefix_ids

    def _encode(self, texts: Sequence[str]) -> list[Ids]:
        try:
            return self._adapter.encode(texts)
        except Exception as error:
            if len(texts) > 1:  # Retry individually, so that the error quotes the text.
                return [ids for text in texts for ids in self._encode([text])]
            raise SetupError(
                f"The tokenizer cannot encode {texts[0][:200]!r}: {error!r}. Use a tokenizer that covers the text, "
                "or items in the tokenizer's alphabet, such as those from `evalcallbacks make`."
            ) from error

    def _require_known_text(self, texts: Sequence[str], encoded: list[Ids]) -> None:
        """One unknown token can replace any amount of text, so its log-probability is not that of the text."""
        dropped = self._adapter.find_dropped_characters(texts)
        unknown_id = self._adapter.unknown_id
        for text, ids in zip(texts, encoded, strict=True):
            if dropped and (character := min(dropped.intersection(text), key=text.index, default=None)):
                cause = f"it has no token for {character!r}, and would drop it"
            elif unknown_id is not None and unknown_id in ids and (part := self._find_unknown_part(text, unknown_id)):
                cause = f"it maps {part[:60]!r} to the unknown token (id {unknown_id})"
            else:
                continue
            raise SetupError(
                f"The tokenizer cannot encode {text[:200]!r}: {cause}. "
                "Remove that text from the task, or use a tokenizer that covers it."
            )

    def _find_unknown_part(self, text: str, unknown_id: int) -> str | None:
        """Return a part of `text` that maps to `unknown_id`. A literal `<unk>`, as in WikiText, does not count."""
        (literal,) = self.decode_after([[]], [[unknown_id]], keep_special_tokens=True)
        parts = text.split(literal.strip()) if literal.strip() else [text]
        part = next((part for part, ids in zip(parts, self._encode(parts), strict=True) if unknown_id in ids), None)
        if part is None:
            return None
        words = list(dict.fromkeys(part.split()))
        return next((word for word, ids in zip(words, self._encode(words), strict=True) if unknown_id in ids), part)

    def _find_open_block(self, ids: tuple[int, ...]) -> BlockFormat | None:
        if ids not in self._open_blocks:
            if len(self._open_blocks) >= _OPEN_BLOCK_CACHE_SIZE:
                self._open_blocks.clear()
            (text,) = self.decode_after([[]], [list(ids)], keep_special_tokens=True)
            self._open_blocks[ids] = find_open_block(text)
        return self._open_blocks[ids]

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        tokens = [token for index, token in self._adapter.special_tokens.items() if index not in self.eos_token_ids]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

    def _decode_id(self, index: int) -> str | None:
        with suppress(Exception):
            return self.decode([[index]])[0]
        return None

    def _find_end_of_turn_ids(self) -> Ids:
        """Return the special token that the chat template writes directly after a reply."""
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        with suppress(Exception):  # If the template rejects this conversation, chat tasks report the error.
            after = self.render_chat([*turns, turns[0]]).rpartition("Hello")[2].lstrip()
            return [index for index in self._encode([after])[0][:1] if self._decode_id(index) == ""]
        return []


def _has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None)) and hasattr(tokenizer, "get_chat_template")
