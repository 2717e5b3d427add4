"""The plain backend, which runs the model's own forward pass on right-padded rows, and the unbatched reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from evalcallbacks.engine.backends.base import Backend, Decoder, get_even_chunk_size
from evalcallbacks.engine.model.lm_head import Forward, Logits
from evalcallbacks.engine.model.runner import MIN_INPUT_LENGTH, copy_to_device
from evalcallbacks.engine.planning.batches import PaddedBatch, build_padded_batch, plan_padded_batches
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Tokens


class PlainBackend(Backend[PaddedBatch]):
    """Batches sequences without prefix sharing or a cache."""

    name = "plain"

    def plan_batches(self, tree: PrefixTree, limits: BatchLimits) -> Iterable[PaddedBatch]:
        limits = replace(limits, max_tokens=self.get_max_forward_tokens(limits))
        return plan_padded_batches(tree, limits, group_by_prefix=False)

    def build_scorer(self, limits: BatchLimits) -> Callable[[PaddedBatch], Logits]:
        return lambda batch: self.compute_logits(partial(self.model.forward, batch.tokens), batch.logit_indices, limits)

    def build_decoder(self, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits) -> Decoder:
        return PaddedDecoder(self, prompts, samples, steps, limits)

    def get_decode_batch_shape(self, length: int, samples: int, steps: int, limits: BatchLimits) -> tuple[int, int]:
        rows = max(self.get_max_decode_tokens(limits) // (length + steps), 1)
        samples = get_even_chunk_size(samples, rows)
        return rows // samples, samples

    def get_max_decode_tokens(self, limits: BatchLimits) -> int:
        """Return the maximum number of tokens in one decoder."""
        return self.get_max_forward_tokens(limits)


class UnbatchedBackend(PlainBackend):
    """Runs one unpadded sequence per forward pass. It is the reference of the parity check.

    It also runs models whose rows affect each other, as under expert routing with a capacity limit.
    """

    def plan_batches(self, tree: PrefixTree, limits: BatchLimits) -> Iterable[PaddedBatch]:
        return (build_padded_batch(tree.select([index])) for index in range(len(tree)))

    def get_max_decode_tokens(self, limits: BatchLimits) -> int:
        return 1

    def compute_logits(self, forward: Forward, logit_indices: Tensor, limits: BatchLimits) -> Logits:
        if self.model.spec.has_dynamic_rope:
            self.model.forward(self.model.build_dummy_input())  # A short input resets the RoPE scale.
        return super().compute_logits(forward, logit_indices, limits)


class PaddedDecoder(Decoder):
    """Uses one row per sample, and recomputes the whole sequence at each step."""

    def __init__(
        self, backend: Backend, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits
    ) -> None:
        self._backend = backend
        self._samples = samples
        self._limits = limits
        self._length = max(map(len, prompts))
        grid = np.zeros((len(prompts), max(self._length + steps - 1, MIN_INPUT_LENGTH)), dtype=np.int64)
        for row, prompt in zip(grid, prompts, strict=True):
            row[: len(prompt)] = prompt
        self._tokens = copy_to_device(grid, backend.model.device)
        self._last_positions = copy_to_device(np.array([len(prompt) - 1 for prompt in prompts]), backend.model.device)

    def prefill(self) -> Logits:
        logits = self._compute_last_logits(self._forward_prefill)
        sequences = torch.arange(len(self._tokens) * self._samples, device=self._tokens.device)
        self._select_sequences(sequences // self._samples)
        return logits

    def use_static_shapes(self) -> None:
        self._length = self._tokens.shape[1]

    def decode_step(self, tokens: Tensor) -> Logits:
        self._last_positions += 1
        self._length = min(self._length + 1, self._tokens.shape[1])
        self._tokens.scatter_(1, self._last_positions[:, None], tokens.reshape(-1, 1))
        return self._compute_last_logits(self._forward_step)

    def select_rows(self, prompts: Tensor) -> None:
        sequences = prompts[:, None] * self._samples + torch.arange(self._samples, device=prompts.device)
        self._select_sequences(sequences.flatten())

    def _select_sequences(self, rows: Tensor) -> None:
        self._tokens = self._tokens[rows]
        self._last_positions = self._last_positions[rows]

    def _compute_last_logits(self, forward: Callable[[Tensor, tuple[int, ...] | None], Tensor]) -> Logits:
        tokens = self._tokens[:, : max(self._length, MIN_INPUT_LENGTH)].contiguous()
        logit_indices = torch.arange(len(tokens), device=tokens.device) * tokens.shape[1] + self._last_positions
        return self._backend.compute_logits(partial(forward, tokens), logit_indices, self._limits)

    def _forward_prefill(self, tokens: Tensor, shape: tuple[int, ...] | None) -> Tensor:
        return self._backend.model.forward(tokens, shape)

    _forward_step = _forward_prefill
