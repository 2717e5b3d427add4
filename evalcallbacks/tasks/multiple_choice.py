"""Multiple-choice tasks, scored by the log-likelihood of each choice."""

from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from evalcallbacks.data.choices import AnswerFormat
from evalcallbacks.data.fields import Fields
from evalcallbacks.data.items import load_choice_items
from evalcallbacks.data.readers.rows import Source, get_file_stem
from evalcallbacks.engine.requests import Request, Score, ScoringRequest
from evalcallbacks.errors import SetupError
from evalcallbacks.schema import Metric, Row
from evalcallbacks.tasks import builtin_items
from evalcallbacks.tasks.item_task import BITS_PER_BYTE, BITS_PER_NAT, ItemTask
from evalcallbacks.tasks.prompts import Prompt

if TYPE_CHECKING:
    from evalcallbacks.engine.language_model import LanguageModel
    from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

Normalize = Literal["tokens", "characters", "none"]

#: Scores within this relative tolerance differ only by the rounding error of a float32 sum.
TIE_TOLERANCE = 5e-7


class MultipleChoice(ItemTask):
    """Measures `accuracy`, and the correct choice's normalized probability (`correct_prob`) and `bits_per_byte`.

    Args:
        items: A file path, or an iterable of dicts.
        name: The task name. Defaults to the file's stem.
        normalize: The length normalization. "characters" gives lm-eval's `acc_norm`, and "none" gives its `acc`.
        delimiter: The separator between context and choice (lm-eval's `target_delimiter`).
        answer_format: The format of the `answer` field, if it cannot be detected from the items.
        options: See `ItemTask`: `fields`, `template`, `chat`, `chat_template_kwargs`, `system`, `prefill`, `shots`,
            `examples`, `limit`, `seed`.
    """

    def __init__(
        self,
        items: Source,
        *,
        name: str | None = None,
        normalize: Normalize = "tokens",
        delimiter: str = " ",
        answer_format: AnswerFormat | None = None,
        **options: Any,
    ) -> None:
        self.name = name or get_file_stem(items) or "multiple_choice"
        if normalize not in get_args(Normalize):
            raise SetupError(f"{self.name}: normalize must be one of {get_args(Normalize)}, got {normalize!r}.")
        self.normalize = normalize
        self.delimiter = delimiter
        self.answer_format = answer_format
        super().__init__(items, **options)
        self._choice_counts = np.array([len(item["choices"]) for item in self.items])
        self._offsets = np.cumsum(self._choice_counts) - self._choice_counts
        self._gold_indices = self._offsets + [item["answer"] for item in self.items]
        chance = float(np.mean(1 / self._choice_counts))
        rates = [Metric(name, chance=chance, bounds=(0.0, 1.0)) for name in ("accuracy", "correct_prob")]
        self.metrics = [*rates, BITS_PER_BYTE]

    def _load_items(self, source: Source, fields: Fields | None) -> list[Row]:
        return load_choice_items(source, fields=fields, answer_format=self.answer_format)

    def _build_requests(self, prompts: list[Prompt], tokenizer: TokenizerWrapper) -> None:
        self._pairs: list[tuple[str, str]] = []
        scored_texts = []
        for prompt, item in zip(prompts, self.items, strict=True):
            if cloze := self._prompt_builder.find_cloze(item):
                pairs = cloze.build_pairs(
                    item["choices"], prompt.text.removesuffix(self._prompt_builder.format_question(item))
                )
                scored_texts += [continuation.strip() for _, continuation in pairs]
            else:
                pairs = [prompt.build_pair(choice, self.delimiter) for choice in item["choices"]]
                scored_texts += item["choices"]
            self._pairs += pairs
        self._character_counts = np.array([len(text) for text in scored_texts])
        self._byte_counts = np.array([len(self._pairs[index][1].encode()) for index in self._gold_indices])

    def _find_revisions(self, prompts: list[Prompt], tokenizer: TokenizerWrapper) -> dict[str, int]:
        has_blank = any(map(self._prompt_builder.find_cloze, chain(self.items, *(self._examples or ()))))
        return super()._find_revisions(prompts, tokenizer) | {"blank_filling": has_blank}

    def get_requests(self) -> list[Request]:
        return [ScoringRequest(tuple(self._pairs))]

    def run(self, lm: LanguageModel) -> list[Score]:
        self.prepare(lm)
        return lm.score_details(self._pairs)

    def grade(self, outputs: list[Score]) -> list[Row]:
        logprob_list = [score.logprob for score in outputs]
        logprobs = np.array(logprob_list, dtype=float)
        lengths: Any = self._character_counts if self.normalize == "characters" else 1
        if self.normalize == "tokens":
            lengths = np.maximum([score.tokens for score in outputs], 1)
        accuracies, predictions = self._predict_choices(logprobs / lengths)
        bits = -logprobs[self._gold_indices] * BITS_PER_NAT / self._byte_counts
        with np.errstate(invalid="ignore"):
            correct_probs = np.exp(logprobs[self._gold_indices] - np.logaddexp.reduceat(logprobs, self._offsets))
        columns = (self._offsets, self._choice_counts, predictions, accuracies, correct_probs, bits, self._byte_counts)
        rows = [
            {
                **labels,
                "logprobs": logprob_list[offset : offset + count],
                "prediction": None if prediction < 0 else prediction,
                "accuracy": accuracy,
                "correct_prob": correct_prob,
                "bits_per_byte": bits_per_byte,
                "bytes": byte_count,
            }
            for labels, offset, count, prediction, accuracy, correct_prob, bits_per_byte, byte_count in zip(
                self._labels, *(column.tolist() for column in columns), strict=True
            )
        ]
        for index in np.flatnonzero(np.logical_or.reduceat([score.truncated for score in outputs], self._offsets)):
            rows[index]["truncated"] = True
        return rows

    def _predict_choices(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each item's accuracy and argmax. An n-way tie earns 1/n, a NaN gives NaN, and both predict -1."""
        best = np.repeat(np.maximum.reduceat(scores, self._offsets), self._choice_counts)
        is_best = np.isclose(scores, best, rtol=TIE_TOLERANCE, atol=0)
        tie_counts = np.add.reduceat(is_best, self._offsets, dtype=int)
        best_indices = np.add.reduceat(is_best * np.arange(len(scores)), self._offsets) - self._offsets
        accuracies = np.where(tie_counts > 0, is_best[self._gold_indices] / np.maximum(tie_counts, 1), np.nan)
        return accuracies, np.where(tie_counts == 1, best_indices, -1)

    def questions(self) -> list[Row]:
        return [
            {"prompt": self._prompt_builder.format_question(item), "choices": item["choices"], "answer": item["answer"]}
            for item in self.items
        ]

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"normalize": self.normalize}


class HellaSwagTiny(MultipleChoice):
    """Commonsense sentence completion in a children's vocabulary, in groups of four contexts that share four endings.

    Args:
        name: The task name. Defaults to "hellaswag_tiny".
        options: The keyword arguments of `MultipleChoice`.
    """

    version = builtin_items.VERSION

    def __init__(self, *, name: str | None = None, **options: Any) -> None:
        super().__init__(builtin_items.HELLASWAG_TINY, name=name, **options)
