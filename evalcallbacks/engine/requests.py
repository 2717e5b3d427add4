"""Requests that tasks submit to the engine. They are hashable, so that equal requests are computed once."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalcallbacks.errors import SetupError, validate_int


class DelayedStop(NamedTuple):
    """A stop string that is ignored in the first `offset` characters, which repeat the end of the prompt."""

    string: str
    offset: int


@dataclass(frozen=True)
class ScoringRequest:
    """The arguments of one `LanguageModel.score` call: (context, continuation) pairs."""

    pairs: tuple[tuple[str, str], ...]

    @property
    def size(self) -> int:
        """The cost, relative to other scoring requests."""
        return len(self.pairs)


@dataclass(frozen=True)
class GenerationRequest:
    """The arguments of one `LanguageModel.generate` call."""

    prompts: tuple[str, ...]
    samples: int = 1
    max_new_tokens: int = 20
    temperature: float = 0.0
    top_k: int | None = None
    stop: tuple[str | DelayedStop, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        validate_int("samples", self.samples, 1)
        validate_int("max_new_tokens", self.max_new_tokens, 1)
        if self.top_k is not None:
            validate_int("top_k", self.top_k, 1)
        strings = [entry.string if isinstance(entry, DelayedStop) else entry for entry in self.stop]
        if not all(isinstance(string, str) and string for string in strings):
            raise SetupError(f"stop must contain only non-empty strings, got {self.stop!r}.")
        if not 0 <= self.temperature < math.inf:
            raise SetupError(f"temperature must be a finite number >= 0, got {self.temperature!r}.")

    @property
    def size(self) -> int:
        """The cost, relative to other requests with the same `max_new_tokens`."""
        return len(self.prompts) * self.samples


type Request = ScoringRequest | GenerationRequest


class Response(NamedTuple):
    """One result per pair or prompt of a request, and the batch time that is attributed to the request."""

    results: list[Any]
    seconds: float


class Score(NamedTuple):
    """A continuation's summed log-probability and token count.

    It is `greedy` if every token is the unique argmax, and `truncated` if its context was left-truncated.
    """

    logprob: float
    tokens: int
    greedy: bool
    truncated: bool


class Completion(NamedTuple):
    """The text that was generated for a prompt.

    It is `cut_off` if it reached `max_new_tokens`, and `truncated` if its prompt was left-truncated.
    `text[:answer_start]` is its reasoning block, if it has one.
    """

    text: str
    cut_off: bool
    truncated: bool
    answer_start: int = 0

    @property
    def answer(self) -> str:
        """The text after the reasoning block. It is empty if the block was never closed."""
        return self.text[self.answer_start :]
