"""Perplexity and bits per byte on held-out or out-of-domain text."""

import heapq
import math
import os
import random
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalcallbacks.data.documents import read_documents
from evalcallbacks.errors import SetupError, validate_int
from evalcallbacks.schema import Metric, Row
from evalcallbacks.tasks.base import Task
from evalcallbacks.tasks.item_task import BITS_PER_BYTE, BITS_PER_NAT
from evalcallbacks.utils.io import compute_digest

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel
    from evalcallbacks.engine.planning.prefix_tree import Span
    from evalcallbacks.engine.requests import Score

PERPLEXITY = Metric("perplexity", higher_is_better=False, weight="tokens", geometric=True)
#: An upper bound on a tokenizer's mean, which limits how much text is kept and tokenized.
MAX_CHARACTERS_PER_TOKEN = 8
#: At least this many documents are kept, however long, so that the windows cover several parts of the corpus.
MIN_DOCUMENT_COUNT = 4
#: With at least this many documents, the confidence interval clusters the windows by document.
MIN_GROUP_COUNT = 20


class Perplexity(Task):
    """Scores each document from its start, in windows of `max_length` tokens. Each window is an item.

    If `max_length` is neither set nor inferred from the training batches, a window has at most 1,024 tokens.

    Args:
        text: The path of a text file, a JSON Lines file or a directory of such files, or an iterable of documents.
        name: The task name. Defaults to the file's stem.
        max_tokens: The maximum number of scored tokens, and of tokens per window. A longer text is subsampled.
        seed: The seed for subsampling.
    """

    metrics = (BITS_PER_BYTE, PERPLEXITY)

    def __init__(
        self,
        text: str | os.PathLike[str] | Iterable[str],
        *,
        name: str | None = None,
        max_tokens: int = 65_536,
        seed: int = 0,
    ) -> None:
        if isinstance(text, str) and ("\n" in text or len(text) > 1024):
            raise SetupError("Perplexity treats a string as a path. Pass literal text in a list: Perplexity([text]).")
        path = Path(text) if isinstance(text, str | os.PathLike) else None
        self.name = name or (Path(path.name.removesuffix(".gz")).stem if path else "") or "perplexity"
        validate_int(f"{self.name}: max_tokens", max_tokens, 1)
        self.max_tokens = max_tokens
        self.seed = seed
        self.documents = self._sample_documents(read_documents(path) if path else text)  # type: ignore[arg-type]
        if not self.documents:
            raise SetupError(f"{text if path else self.name}: the input contains no text.")
        #: The maximum input length, set by `prepare`. None if every document fits into one window.
        self.window_length: int | None = None
        self._spans: list[Span] = []
        self._rows: list[Row] = []
        self._previews: list[str] = []

    def _sample_documents(self, documents: Iterable[str]) -> list[str]:
        """Reservoir sampling in one pass: keep the documents with the highest random keys."""
        rng = random.Random(self.seed)
        excess_characters = -MAX_CHARACTERS_PER_TOKEN * self.max_tokens
        heap: list[tuple[float, int, str]] = []
        for number, document in enumerate(documents, 1):
            if not isinstance(document, str):
                raise SetupError(f"{self.name}, document {number}: expected a string, got {type(document).__name__}.")
            if document.strip():
                heapq.heappush(heap, (rng.random(), number, document))
                excess_characters += len(document)
            while len(heap) > MIN_DOCUMENT_COUNT and excess_characters > len(heap[0][2]):
                excess_characters -= len(heapq.heappop(heap)[2])
        return [document for _, _, document in sorted(heap, key=lambda entry: entry[1])]

    def prepare(self, lm: LanguageModel) -> None:
        """Select the windows that every evaluation scores."""
        windows = lm.split_into_windows(self.documents, self.max_tokens)
        # A key is a document index and a window index.
        keys = [(document, index) for document, spans in enumerate(windows) for index in range(len(spans))]
        selected = {}
        remaining_tokens = self.max_tokens
        for document, index in random.Random(self.seed).sample(keys, len(keys)):
            span = windows[document][index]
            if remaining_tokens > 0:
                selected[document, index] = span._replace(tokens=span.tokens[: span.start + remaining_tokens].copy())
            remaining_tokens -= len(span.tokens) - span.start
        if not selected:
            raise SetupError(f"{self.name}: the tokenizer returned no tokens for the text.")
        keys = sorted(selected)
        self._spans = [selected[key] for key in keys]
        self.window_length = max((len(spans[0].tokens) - 1 for spans in windows if len(spans) > 1), default=None)
        texts = _decode_spans(lm, self._spans)
        document_indices = {document for document, _ in keys}
        scales = {index: _compute_byte_scale(lm, self.documents[index], windows[index]) for index in document_indices}
        is_grouped = MIN_GROUP_COUNT <= len(scales) < len(keys)
        self._rows = [
            {"bytes": _count_bytes(text) * scales[document], **({"group": str(document)} if is_grouped else {})}
            for (document, _), text in zip(keys, texts, strict=True)
        ]
        self._previews = [text[:200] for text in texts]

    def run(self, lm: LanguageModel) -> list[Score]:
        if not self._spans:
            self.prepare(lm)
        return lm.score_spans(self._spans)

    def grade(self, outputs: list[Score]) -> list[Row]:
        return [
            {
                **row,
                "logprob": score.logprob,
                "tokens": score.tokens,
                "bits_per_byte": -score.logprob * BITS_PER_NAT / row["bytes"],
                "perplexity": math.exp(min(-score.logprob / score.tokens, 700)),
            }
            for row, score in zip(self._rows, outputs, strict=True)
        ]

    def questions(self) -> list[Row]:
        return [{"prompt": preview} for preview in self._previews]

    def fingerprint(self) -> dict[str, Any]:
        windows = compute_digest([(len(span.tokens), span.start) for span in self._spans])
        settings = {"max_tokens": self.max_tokens, "seed": self.seed, "windows": windows}
        if self.window_length == self.max_tokens:  # Version 0.1 chose other text for windows of the same shape.
            settings["max_window"] = self.max_tokens
        return {"task": type(self).__name__, "items": compute_digest(self.documents), **settings}


def _compute_byte_scale(lm: LanguageModel, document: str, spans: list[Span]) -> float:
    """Decoding may add or drop bytes, so the windows' byte counts are scaled to sum to the document's."""
    return _count_bytes(document) / sum(map(_count_bytes, _decode_spans(lm, spans)))


def _decode_spans(lm: LanguageModel, spans: list[Span]) -> list[str]:
    contexts = [span.tokens[: span.start].tolist() for span in spans]
    return lm.tokenizer.decode_after(contexts, [span.tokens[span.start :].tolist() for span in spans])


def _count_bytes(text: str) -> int:
    return max(len(text.encode(errors="replace")), 1)
