"""Builds the held-out split, the tokenizer and the token file of a text corpus, each cached by content hash."""

import hashlib
import heapq
import itertools
import json
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from evalcallbacks.data.documents import END_OF_TEXT, is_json_lines, is_table, list_document_files, read_sections
from evalcallbacks.errors import SetupError
from evalcallbacks.utils.console import print_message
from evalcallbacks.utils.io import compute_digest, get_or_build_file

CACHE_VERSION = 1  # Increment this when the same corpus would produce different cached files.
SECTION_CHARACTERS = 4_000  # The split assigns whole documents, or sections of those that are longer than this.
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_CHARACTERS = 400_000
TOKENIZER_SAMPLE_CHARACTERS = 50_000_000  # The approximate size of the evenly strided sample that trains BPE.
MIN_VOCAB_SIZE = 257  # 256 bytes and the EOS token.
SLOW_OPERATION_BYTES = 20_000_000  # A pass over a larger corpus is logged.


class Corpus:
    """The text at `path` and its cached files. All methods stream the text."""

    def __init__(self, path: Path, cache_dir: Path) -> None:
        self.path = path
        file_keys = [_compute_file_key(file) for file in list_document_files(path)]
        self.cache_directory = cache_dir / compute_digest([CACHE_VERSION, file_keys])

    @property
    def held_out_sections(self) -> list[str]:
        """The sections that are excluded from training."""
        return [text.strip() for text in self._split["held_out"]]

    def load_tokenizer_json(self, vocab_size: int) -> str:
        """Return a byte-level BPE tokenizer as JSON. On a cache miss, train it on the training split."""
        if vocab_size < MIN_VOCAB_SIZE:
            raise SetupError(f"data.vocab_size must be >= {MIN_VOCAB_SIZE} for byte-level BPE, got {vocab_size}.")
        file = self.cache_directory / f"tokenizer-{vocab_size}.json"
        return get_or_build_file(file, lambda target: self._train_tokenizer(vocab_size).save(str(target))).read_text(
            "utf-8"
        )

    def load_tokens(self, tokenizer_json: str) -> NDArray[np.unsignedinteger]:
        """Return the training split as a memory-mapped array of token ids, with an EOS token before each document."""
        tokenizer = Tokenizer.from_str(tokenizer_json)
        dtype = np.min_scalar_type(tokenizer.get_vocab_size() - 1)

        def write_tokens(target: Path) -> None:
            self.log_slow_operation("Tokenizing")
            texts = (END_OF_TEXT * starts_document + text for text, starts_document in self._read_training_sections())
            with target.open("wb") as file:
                for batch in itertools.batched(texts, 2_048, strict=False):
                    ids = (encoding.ids for encoding in tokenizer.encode_batch_fast(list(batch)))
                    file.write(np.fromiter(itertools.chain.from_iterable(ids), dtype).tobytes())

        # Hash the re-serialized JSON, because a checkpoint formats it differently from the cached tokenizer file.
        token_file = self.cache_directory / f"tokens-{compute_digest(tokenizer.to_str())}.bin"
        return np.memmap(get_or_build_file(token_file, write_tokens), dtype, mode="r")

    def log_slow_operation(self, description: str) -> None:
        """Print `description` and the corpus path if the corpus is larger than `SLOW_OPERATION_BYTES`."""
        if sum(file.stat().st_size for file in list_document_files(self.path)) > SLOW_OPERATION_BYTES:
            print_message(f"{description} {self.path}. The result is cached.")

    @cached_property
    def _split(self) -> Any:
        return json.loads(get_or_build_file(self.cache_directory / "split.json", self._write_split).read_text())

    def _read_training_sections(self) -> Iterator[tuple[str, bool]]:
        held_out = set(self._split["held_out"])
        return (section for section in read_sections(self.path, SECTION_CHARACTERS) if section[0] not in held_out)

    def _write_split(self, target: Path) -> None:
        """Hold out the sections with the highest checksums: an unbiased sample that includes all their duplicates."""
        self.log_slow_operation("Selecting the held-out split of")
        heap: list[tuple[int, str]] = []
        selected: set[str] = set()
        total_characters = selected_characters = 0

        def shrink_selection(limit: float) -> None:
            nonlocal selected_characters
            while len(heap) > 1 and selected_characters - len(heap[0][1]) >= limit:
                _, dropped = heapq.heappop(heap)
                selected.remove(dropped)
                selected_characters -= len(dropped)

        for text, _ in read_sections(self.path, SECTION_CHARACTERS):
            total_characters += len(text)
            if text not in selected and not text.isspace():
                heapq.heappush(heap, (zlib.crc32(text.encode()), text))
                selected.add(text)
                selected_characters += len(text)
                shrink_selection(MAX_HELD_OUT_CHARACTERS)
        if len(heap) < 2:
            raise SetupError(
                f"{self.path}: too short to train on. {total_characters:,} characters leave no text after the held-out "
                f"split. Provide at least two distinct documents, or one of over {SECTION_CHARACTERS:,} characters."
            )
        # The fraction applies to the deduplicated size, which the lowest selected checksum estimates.
        distinct_characters = min(selected_characters / (1 - heap[0][0] / 2**32), total_characters)
        shrink_selection(min(HELD_OUT_FRACTION * distinct_characters, selected_characters - len(heap[0][1])))
        held_out = [text for _, text in sorted(heap, reverse=True)]
        target.write_text(json.dumps({"characters": total_characters, "held_out": held_out}))

    def _train_tokenizer(self, vocab_size: int) -> Tokenizer:
        self.log_slow_operation("Training a tokenizer on")
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
        )
        stride = 1 + self._split["characters"] // TOKENIZER_SAMPLE_CHARACTERS
        sample = itertools.islice(self._read_training_sections(), 0, None, stride)
        tokenizer.train_from_iterator((text for text, _ in sample), trainer)
        return tokenizer


def _compute_file_key(file: Path) -> tuple[bool, str]:
    with file.open("rb") as stream:
        return is_json_lines(file) or is_table(file), hashlib.file_digest(stream, "sha256").hexdigest()
