"""Batch size limits, and their reduction after an out-of-memory error."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from evalcallbacks.engine.model.runner import ModelRunner

#: The batch size in tokens on an accelerator, until that of a training batch is known.
DEFAULT_BATCH_TOKENS = 4096
#: The number of hidden-state elements that fit in the CPU caches.
CPU_ELEMENTS = 3 << 18
CPU_PADDING = 96
MIN_BATCH_TOKENS = 16
MAX_OOM_RETRIES = 8
#: Outside a training run, a batch has one token for this many bytes of GPU memory, up to `MAX_STANDALONE_TOKENS`.
GPU_BYTES_PER_TOKEN = 2 << 20
MAX_STANDALONE_TOKENS = 32_768


@dataclass(frozen=True)
class BatchLimits:
    """The size limits of a batch, in tokens unless stated otherwise."""

    max_tokens: int  #: In one forward pass.
    max_padding: int  #: More padding than this costs more than another forward pass.
    max_cached_tokens: int  #: In the key-value cache of one decoder.
    max_logits: int  #: The number of logit values in memory at once.
    tile_shape: tuple[int, int]  #: The rows and columns of logits to reduce together, if the head is linear.
    attention_break_even: int  #: The row length at which attention costs as much as all other layers.
    pad_to_multiple_of: int
    launch_bound: bool = False  #: Whether launching an operator costs more than its work on a small tensor.
    always_cache_prefix: bool = False  #: Cache even a short shared prefix, so that the parity check covers that path.

    def get_max_logit_rows(self, vocab_size: int) -> int:
        """Return the number of logit rows that fit in `max_logits`."""
        return max(self.max_logits // vocab_size, 1)


def get_batch_limits(
    device: torch.device, hidden_size: int, vocab_size: int, training_tokens: int | None, oom_retry_count: int
) -> BatchLimits:
    """Return limits that need less memory than a training step of `training_tokens`, halved `oom_retry_count` times."""
    if device.type == "cpu":
        tokens = min(max(CPU_ELEMENTS // hidden_size, 1024), 8192) >> oom_retry_count
        logits = max(7 << 20, 128 * vocab_size) >> oom_retry_count
        tile = max(1024 >> oom_retry_count, 1), 1024
        return BatchLimits(tokens, CPU_PADDING, 12 * tokens, logits, tile, 3 * hidden_size, 1)
    tokens = max((training_tokens or DEFAULT_BATCH_TOKENS) >> oom_retry_count, MIN_BATCH_TOKENS)
    logits = min(tokens * vocab_size // 2, 1 << 26 >> oom_retry_count)
    padding = max(tokens // 16, (tokens - DEFAULT_BATCH_TOKENS) // 2)
    tile = max(logits // vocab_size, 1), vocab_size
    return BatchLimits(tokens, padding, 4 * tokens, logits, tile, 16 * hidden_size, 8, launch_bound=True)


class MemoryBudget:
    """The batch limits of one model. If it is `standalone` (outside a training run), GPU memory determines them."""

    def __init__(self, model: ModelRunner, *, standalone: bool) -> None:
        self._model = model
        self._standalone = standalone
        #: The number of tokens in a training batch, which determines the batch size on an accelerator.
        self.training_tokens: int | None = None
        self._oom_retry_count = 0

    def run_with_retries[T](self, work: Callable[[BatchLimits], T]) -> T:
        """Call `work`, halving the limits after each out-of-memory error. They stay halved only if it succeeds."""
        model = self._model
        tokens = self.training_tokens
        if tokens is None and self._standalone and model.device.type == "cuda":
            memory = torch.cuda.get_device_properties(model.device).total_memory
            tokens = min(memory // GPU_BYTES_PER_TOKEN, MAX_STANDALONE_TOKENS)
        for oom_retry_count in range(self._oom_retry_count, MAX_OOM_RETRIES + 1):
            if oom_retry_count:
                model.release_casts()
            limits = get_batch_limits(model.device, model.spec.hidden_size, model.vocab_size, tokens, oom_retry_count)
            try:
                result = work(limits)
            except torch.OutOfMemoryError:
                if oom_retry_count == MAX_OOM_RETRIES:
                    raise
            else:
                break
        self._oom_retry_count = oom_retry_count
        return result
