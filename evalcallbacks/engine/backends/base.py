"""The `Backend` and `Decoder` interfaces, through which scoring and generation run a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from evalcallbacks.engine.model.lm_head import Forward, LMHead, Logits
from evalcallbacks.engine.model.runner import ModelRunner
from evalcallbacks.engine.planning.batches import Batch
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Tokens

#: Dropping rows copies the cache, so it waits until this fraction of them has finished.
MIN_DROP_FRACTION = 0.2


class Decoder(ABC):
    """The decoding state of a batch of prompts, each with the same number of samples."""

    @abstractmethod
    def prefill(self) -> Logits:
        """Return the logits after each prompt."""

    @abstractmethod
    def decode_step(self, tokens: Tensor) -> Logits:
        """Append `[prompts, samples]` tokens. Return the logits after each, prompt by prompt."""

    @abstractmethod
    def select_rows(self, prompts: Tensor) -> None:
        """Drop all prompts except those at these indices."""

    def should_drop_rows(self, finished_fraction: float, remaining_steps: int) -> bool:
        """Return whether `select_rows` would save more time than it costs."""
        return finished_fraction >= MIN_DROP_FRACTION

    def use_static_shapes(self) -> None:
        """Call after `prefill`. Later steps have equal shapes, and keep all state that changes in device tensors."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what garbage collection does not. Logits from this decoder must no longer be referenced."""


class Backend[B: Batch = Any](ABC):
    """One method of running the model, on batches of type `B`. `registry.py` lists the implementations."""

    name: str
    #: The maximum input length that it supports, if known.
    max_length: int | None = None
    #: Whether its decoder relies on properties of the weights that its scorer does not.
    has_decoding_assumptions = True

    def __init__(self, model: ModelRunner, head: LMHead) -> None:
        self.model = model
        self.head = head

    @classmethod
    def build_variants(cls, model: ModelRunner, head: LMHead, probe_tokens: Tensor) -> list[Backend]:
        """Return the instances to try for `model`, fastest first. Expensive inspection belongs in `prepare`."""
        return [cls(model, head)]

    @property
    def unwrapped(self) -> Backend:
        """The backend that this one wraps, or itself. The quick parity check runs on it."""
        return self

    def prepare(self) -> bool:
        """Inspect the model, unless that is done. Called before each parity check. Return whether it ran now."""
        return False

    def discover_modules(self) -> bool:
        """Inspect the model again after a failed parity check. Return whether the result changed."""
        return False

    def is_supported(self) -> bool:
        """Return whether `prepare` found what the backend needs."""
        return True

    def is_applicable(self, length: int, steps: int) -> bool:
        """Return whether to try it for inputs of `length` tokens and `steps` decode steps. All ranks must agree."""
        return length <= (self.max_length or length)

    @abstractmethod
    def plan_batches(self, tree: PrefixTree, limits: BatchLimits) -> Iterable[B]:
        """Split `tree` into scoring batches."""

    @abstractmethod
    def build_scorer(self, limits: BatchLimits) -> Callable[[B], Logits]:
        """Return a function from a batch to the logits at its `logit_indices`. It is called on one plan, in order."""

    @abstractmethod
    def build_decoder(self, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits) -> Decoder:
        """Return a decoder for up to `steps` new tokens."""

    @abstractmethod
    def get_decode_batch_shape(self, length: int, samples: int, steps: int, limits: BatchLimits) -> tuple[int, int]:
        """Return how many prompts of `length` tokens, and how many samples of each, fit in one decoder."""

    def compute_logits(self, forward: Forward, logit_indices: Tensor, limits: BatchLimits) -> Logits:
        """Run `forward` and return its logits at `logit_indices`."""
        return self.head.compute_logits(forward, logit_indices, limits.get_max_logit_rows(self.model.vocab_size))

    def get_max_forward_tokens(self, limits: BatchLimits, factor: float = 1) -> int:
        """Return `factor` times the token limit, or less if the model computes logits at every position."""
        max_tokens = int(limits.max_tokens * factor)
        if self.head.output_module is None:
            return min(max_tokens, 4 * limits.get_max_logit_rows(self.model.vocab_size))
        return max_tokens


def get_even_chunk_size(total: int, max_size: int) -> int:
    """Return the chunk size that splits `total` evenly into the fewest chunks of at most `max_size`.

    >>> get_even_chunk_size(10, 16), get_even_chunk_size(20, 16)
    (10, 10)
    """
    chunk_count = -(-total // max(max_size, 1))
    return -(-total // chunk_count)


def split_range(start: int, end: int, max_size: int) -> Iterator[slice]:
    """Split `[start, end)` evenly into slices of at most `max_size`."""
    size = get_even_chunk_size(max(end - start, 1), max_size)
    return (slice(offset, min(offset + size, end)) for offset in range(start, end, size))
