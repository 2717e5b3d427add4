"""A common interface for all supported tokenizers. It encodes and decodes without adding special tokens."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from tokenizers import Tokenizer, models

from evalcallbacks.engine.planning.prefix_tree import get_common_prefix_length
from evalcallbacks.engine.text.byte_decoding import build_token_converter, convert_piece
from evalcallbacks.errors import SetupError
from evalcallbacks.utils.introspection import get_int_attribute, get_parameter_names

Ids = list[int]

_UNKNOWN_TOKENS = ("<unk>", "<UNK>", "[UNK]", "<|unk|>")


class TokenizerAdapter(ABC):
    """The operations that the engine needs from a tokenizer."""

    size: int | None  #: The number of ids that have a text, if the tokenizer reports it.
    #: The minimum vocabulary size of the model. Trailing special tokens, such as padding, may exceed it.
    min_model_vocab_size: int | None
    special_tokens: dict[int, str]  #: The text of each id that `decode` omits unless `keep_special` is set.
    unknown_id: int | None  #: The id that replaces text outside the vocabulary.
    has_byte_fallback = False  #: Whether `decode` is known to use `tokenizers.decoders.ByteFallback`.

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids of each text."""

    @abstractmethod
    def decode(self, sequences: Sequence[Ids], keep_special: bool = False) -> list[str]:
        """Return the text of each sequence."""

    def build_byte_converter(self) -> Callable[[int], bytes] | None:
        """Return a function from an id to its bytes, or None if a text is not the concatenation of those."""
        return None

    def find_dropped_characters(self, texts: Sequence[str]) -> set[str]:
        """Return the characters of `texts` that `encode` omits without an error or an unknown token."""
        return set()

    @abstractmethod
    def get_special_id(self, token: str) -> int | None:
        """Return the id of `token` if it is a single special token."""

    @abstractmethod
    def get_default_prefix(self) -> Ids:
        """Return the ids that the tokenizer prepends to a text by default."""


def build_tokenizer_adapter(tokenizer: Any) -> TokenizerAdapter:
    """Return the adapter for a tokenizer object or the path of a tokenizer JSON file."""
    if isinstance(tokenizer, str | os.PathLike):
        try:
            return _TokenizersAdapter(Tokenizer.from_file(os.fspath(tokenizer)))
        except Exception as error:  # tokenizers raises no specific exception type.
            raise SetupError(f"Cannot read {tokenizer} as a tokenizer JSON file: {error}.") from error
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(backend, Tokenizer):
        return _TokenizersAdapter(backend)
    if not (hasattr(tokenizer, "encode") and hasattr(tokenizer, "decode")):
        raise SetupError(f"tokenizer must have `encode` and `decode` methods, got {type(tokenizer).__name__}.")
    return _SentencePieceAdapter(tokenizer) if hasattr(tokenizer, "is_control") else _GenericTokenizerAdapter(tokenizer)


class _TokenizersAdapter(TokenizerAdapter):
    def __init__(self, tokenizer: Any) -> None:
        self._original = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        base = tokenizer.get_vocab_size(with_added_tokens=False)
        self.size = max([base, *(index + 1 for index in added)])
        self.min_model_vocab_size = max([base, *(index + 1 for index, token in added.items() if not token.special)])
        self._added_tokens = [token.content for token in added.values()]
        self.special_tokens = {index: token.content for index, token in added.items() if token.special}
        model = tokenizer.model
        if isinstance(model, models.Unigram):
            self.unknown_id = json.loads(model.__getstate__())["unk_id"]
        else:
            unknown_token = getattr(model, "unk_token", None)
            self.unknown_id = tokenizer.token_to_id(unknown_token) if unknown_token else None
        self.has_byte_fallback = tokenizer.token_to_id("<0x80>") is not None
        self._may_drop_characters = isinstance(model, models.BPE) and not model.unk_token
        self._known_characters: set[str] = set()

    @property
    def _tokenizer(self) -> Any:
        # Checked on each access, since transformers sets both on its backend during calls that request them.
        return self._copy if self._original.truncation or self._original.padding else self._original

    @cached_property
    def _copy(self) -> Any:
        copy = Tokenizer.from_str(self._original.to_str())
        copy.no_truncation()
        copy.no_padding()
        return copy

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, sequences: Sequence[Ids], keep_special: bool = False) -> list[str]:
        texts: list[str] = self._original.decode_batch(sequences, skip_special_tokens=not keep_special)
        return texts

    def build_byte_converter(self) -> Callable[[int], bytes] | None:
        convert_token = build_token_converter(self._original.decoder)
        return None if convert_token is None else partial(self._convert_id, convert_token)

    def _convert_id(self, convert_token: Callable[[str], bytes], index: int) -> bytes:
        return convert_token(self._original.id_to_token(index) or "")

    def find_dropped_characters(self, texts: Sequence[str]) -> set[str]:
        if not self._may_drop_characters:
            return set()
        text = "".join(texts)
        characters = set(text) - self._known_characters
        dropped = set(filter(self._is_dropped, characters))
        self._known_characters |= characters - dropped
        for token in self._added_tokens if dropped else ():  # These are matched before the BPE model runs.
            text = text.replace(token, "")
        return {character for character in dropped if character in text}

    def _is_dropped(self, character: str) -> bool:
        normalizer = self._original.normalizer
        pre_tokenizer = self._original.pre_tokenizer
        text = normalizer.normalize_str(character) if normalizer else character
        pieces = [piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]
        return any(
            sum(len(token.value) for token in self._original.model.tokenize(piece)) < len(piece) for piece in pieces
        )

    def get_special_id(self, token: str) -> int | None:
        index: int | None = self._original.token_to_id(token)
        return index if index is not None and (_is_bracketed(token) or not self._original.decode([index])) else None

    def get_default_prefix(self) -> Ids:
        processed = self._tokenizer.encode("a")
        added = processed.special_tokens_mask
        return list(processed.ids[: added.index(0) if 0 in added else 1])


class _GenericTokenizerAdapter(TokenizerAdapter):
    """Adapts any object with `encode` and `decode`, such as a tiktoken encoding or a character table."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._uses_tensors = False
        self._encode_options = _filter_supported_options(tokenizer.encode, allowed_special="all")
        self._decode_options = {
            keep: _filter_supported_options(tokenizer.decode, skip_special_tokens=not keep) for keep in (False, True)
        }
        special_ids = getattr(tokenizer, "all_special_ids", ())
        self.special_tokens = dict(zip(special_ids, getattr(tokenizer, "all_special_tokens", ()), strict=False))
        self.size = get_int_attribute(tokenizer, "n_vocab", "__len__", "vocab_size", "get_vocab_size")
        self.min_model_vocab_size = self.size
        self._prefix_ids = []
        self._suffix_length = 0
        with suppress(Exception):  # A tokenizer that rejects an empty text is assumed to add no tokens.
            added = self._encode("")
            self._prefix_ids = added[: get_common_prefix_length(added, self._encode("a"))] if added else []
            self._suffix_length = len(added) - len(self._prefix_ids)
        unknown_ids = [get_int_attribute(tokenizer, "unk_token_id", "unk_id"), *map(self._find_token, _UNKNOWN_TOKENS)]
        self.unknown_id = next((index for index in unknown_ids if index is not None), None)

    def _encode(self, text: str) -> Ids:
        ids = self._tokenizer.encode(text, **self._encode_options)
        self._uses_tensors = isinstance(ids, torch.Tensor)
        return list(ids.reshape(-1).tolist() if hasattr(ids, "tolist") else getattr(ids, "ids", ids))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [ids[len(self._prefix_ids) : len(ids) - self._suffix_length] for ids in map(self._encode, texts)]

    def decode(self, sequences: Sequence[Ids], keep_special: bool = False) -> list[str]:
        wrap = torch.tensor if self._uses_tensors else list
        options = self._decode_options[keep_special]
        return [self._tokenizer.decode(wrap(ids), **options) if ids else "" for ids in sequences]

    def get_special_id(self, token: str) -> int | None:
        return self._find_token(token, keep_special=False) if _is_bracketed(token) else None

    def _find_token(self, token: str, keep_special: bool = True) -> int | None:
        with suppress(Exception):
            (ids,) = self.encode([token])
            if len(ids) == 1 and self.decode([ids], keep_special) == [token]:
                return ids[0]
        return None

    def get_default_prefix(self) -> Ids:
        return self._prefix_ids


class _SentencePieceAdapter(_GenericTokenizerAdapter):
    """A `SentencePieceProcessor`, whose `decode` always omits control tokens."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        control_ids = filter(tokenizer.is_control, range(self.size or 0))
        self.special_tokens = {index: tokenizer.id_to_piece(index) for index in control_ids}

    def build_byte_converter(self) -> Callable[[int], bytes]:
        return self._convert_id

    def _convert_id(self, index: int) -> bytes:
        return convert_piece(self._tokenizer.id_to_piece(int(index)))


def _is_bracketed(token: str) -> bool:
    return len(token) > 2 and token[0] + token[-1] in ("<>", "[]")


def _filter_supported_options(function: Any, **options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in get_parameter_names(function)}
