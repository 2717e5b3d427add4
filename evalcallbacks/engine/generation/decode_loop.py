"""The decode loop, which runs on batches of prompts of similar length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evalcallbacks.engine.backends.base import Backend, get_even_chunk_size
from evalcallbacks.engine.generation.sampling import GREEDY_TEMPERATURE, MIN_UNIFORM, generate_uniforms, sample_tokens
from evalcallbacks.engine.model.lm_head import Logits
from evalcallbacks.engine.model.runner import ModelRunner, copy_to_device
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import Indices, Tokens

#: Steps between two checks for finished sequences. On an accelerator, each check synchronizes with the device.
CPU_POLL_INTERVAL = 2
ACCELERATOR_POLL_INTERVAL = 8


class DecodeJob(NamedTuple):
    """A prompt, and the indices of the sequences that continue it."""

    prompt: Tokens
    sequences: Sequence[int]


@dataclass(frozen=True)
class SamplingParams:
    """The settings of a set of sequences. Each array has one entry per sequence.

    Args:
        temperatures: 0 selects greedy decoding.
        seeds: With `items`, `samples` and the position, determines the random numbers.
        items: The index of the prompt in its request.
        samples: The index of the sequence among those of its prompt and request.
        top_k: Applies to all sequences.
        vocab_size: Only lower ids are sampled, since a model's vocabulary may be padded with ids that have no text.
    """

    temperatures: NDArray[np.float32]
    seeds: NDArray[np.uint64]
    items: Indices
    samples: Indices
    top_k: int | None
    vocab_size: int


#: Maps sequence indices and their generated `[sequences, tokens]` to whether each has finished.
IsFinished = Callable[[Indices, Indices], NDArray[np.bool_]]


def run_decode_loop(
    backend: Backend,
    jobs: Sequence[DecodeJob],
    positions: range,
    params: SamplingParams,
    is_finished: IsFinished,
    limits: BatchLimits,
    progress: Callable[[float], None],
) -> list[tuple[Indices, Indices]]:
    """Return, per batch, sequence indices and their tokens at `positions`. Tokens after an end are arbitrary."""
    batches = list(_plan_batches(backend, jobs, len(positions), limits))
    results = []
    for prompts, sequences in batches:
        results.append((sequences, _sample_batch(backend, prompts, sequences, positions, params, is_finished, limits)))
        progress(len(results) / len(batches))
    return results


def _plan_batches(
    backend: Backend, jobs: Sequence[DecodeJob], steps: int, limits: BatchLimits
) -> Iterator[tuple[list[Tokens], Indices]]:
    """Yield prompts and their `[prompts, samples]` sequence indices. A short row repeats its sequences."""
    for sample_count, group in _group_by_sample_count(jobs, limits.max_padding):
        group.sort(key=lambda job: -len(job.prompt))
        sequences = np.array([(list(job.sequences) * sample_count)[:sample_count] for job in group])
        start = 0
        while start < len(group):
            row_count, width = backend.get_decode_batch_shape(len(group[start].prompt), sample_count, steps, limits)
            rows = slice(start, start + get_even_chunk_size(len(group) - start, row_count))
            for column in range(0, sample_count, width):
                yield [job.prompt for job in group[rows]], sequences[rows, column : column + width]
            start = rows.stop


def _group_by_sample_count(jobs: Sequence[DecodeJob], max_padding: int) -> list[tuple[int, list[DecodeJob]]]:
    """Jobs with fewer samples join a larger group if that pads each step by at most `max_padding` tokens."""
    groups: list[tuple[int, list[DecodeJob]]] = []
    ordered = sorted(jobs, key=lambda job: -len(job.sequences))
    for sample_count, members in groupby(ordered, lambda job: len(job.sequences)):
        group = list(members)
        if groups and len(group) * (groups[-1][0] - sample_count) <= max_padding:
            groups[-1][1].extend(group)
        else:
            groups.append((sample_count, group))
    return groups


def _sample_batch(
    backend: Backend,
    prompts: list[Tokens],
    sequences: Indices,
    positions: range,
    params: SamplingParams,
    is_finished: IsFinished,
    limits: BatchLimits,
) -> Indices:
    device = backend.model.device
    steps = len(positions)
    state = _BatchState(sequences, positions, params, backend.model, limits)
    tokens = np.zeros((*sequences.shape, steps), dtype=np.int64)
    active_rows = np.arange(len(prompts))
    poll_interval = ACCELERATOR_POLL_INTERVAL if limits.launch_bound else CPU_POLL_INTERVAL
    with closing(backend.build_decoder(prompts, sequences.shape[1], steps, limits)) as decoder:
        state.sample_first_step(decoder.prefill())
        for step in range(1, steps):
            if step % poll_interval == 0:
                tokens[active_rows, :, :step] = generated_ids = state.read_tokens(step)
                ended = is_finished(sequences[active_rows].ravel(), generated_ids.reshape(-1, step))
                finished_rows = ended.reshape(len(active_rows), -1).all(1)
                if finished_rows.all():
                    break
                if decoder.should_drop_rows(finished_rows.mean(), steps - step):
                    kept = copy_to_device(np.flatnonzero(~finished_rows), device)
                    decoder.select_rows(kept)
                    state.select_rows(kept)
                    active_rows = active_rows[~finished_rows]
            state.sample_step(step, decoder.decode_step(state.tokens[step - 1]))
        tokens[active_rows] = state.read_tokens(steps)
    return tokens


class _BatchState:
    """The device tensors of one batch. `tokens` is `[steps, prompts, samples]`."""

    def __init__(
        self, sequences: Indices, positions: range, params: SamplingParams, model: ModelRunner, limits: BatchLimits
    ) -> None:
        self._params = params
        self._max_rows = limits.get_max_logit_rows(model.vocab_size)
        self._launch_bound = limits.launch_bound
        device = model.device
        is_greedy = params.temperatures[sequences] == 0
        steps = np.array(positions)[:, None, None]
        uniforms = generate_uniforms(params.seeds[sequences], params.items[sequences], params.samples[sequences], steps)
        uniforms[:, is_greedy] = MIN_UNIFORM
        temperatures = np.maximum(params.temperatures[sequences], np.float32(GREEDY_TEMPERATURE))
        self._uniforms = copy_to_device(uniforms, device)
        self._temperatures = None if is_greedy.all() else copy_to_device(temperatures, device)
        # Adjacent samples with equal temperatures share one distribution in the first step.
        changes = np.flatnonzero((temperatures[:, 1:] != temperatures[:, :-1]).any(0)) + 1
        self._column_bounds = [0, *changes.tolist(), sequences.shape[1]]
        self.tokens = torch.zeros(uniforms.shape, dtype=torch.long, device=device)
        self._validity: list[Tensor] = []

    def sample_first_step(self, logits: Logits) -> None:
        """`logits` has one row per prompt."""
        for rows, block in self._read_blocks(logits):
            for start, stop in pairwise(self._column_bounds):
                temperatures = None if self._temperatures is None else self._temperatures[rows, start : start + 1]
                copy = block if stop == self._column_bounds[-1] else block.clone()
                self.tokens[0, rows, start:stop] = self._sample(copy, self._uniforms[0, rows, start:stop], temperatures)

    def sample_step(self, step: int, logits: Logits) -> None:
        """`logits` has one row per sequence."""
        for rows, block in self._read_blocks(logits):
            temperatures = None if self._temperatures is None else self._temperatures.view(-1, 1)[rows]
            uniforms = self._uniforms[step].view(-1, 1)[rows]
            self.tokens[step].view(-1, 1)[rows] = self._sample(block, uniforms, temperatures)

    def read_tokens(self, step_count: int) -> Indices:
        """Copy the first steps to the host, as `[prompts, samples, steps]`. Raise if any logits were invalid."""
        if self._validity and not torch.cat(self._validity).isfinite().all():
            raise FloatingPointError("The model's logits are NaN or infinite, so no token can be sampled.")
        self._validity.clear()
        return self.tokens[:step_count].cpu().numpy().transpose(1, 2, 0)

    def select_rows(self, rows: Tensor) -> None:
        self.tokens = self.tokens.index_select(1, rows)
        self._uniforms = self._uniforms.index_select(1, rows)
        self._temperatures = None if self._temperatures is None else self._temperatures[rows]

    def _read_blocks(self, logits: Logits) -> Iterator[tuple[slice, Tensor]]:
        size = self._max_rows if logits.linear is None else get_even_chunk_size(logits.row_count, self._max_rows)
        return ((rows, logits.compute_block(rows, slice(self._params.vocab_size))) for rows in logits.split_rows(size))

    def _sample(self, logits: Tensor, uniforms: Tensor, temperatures: Tensor | None) -> Tensor:
        tokens, validity = sample_tokens(
            logits, uniforms, temperatures, self._params.top_k, launch_bound=self._launch_bound
        )
        self._validity.append(validity.flatten())
        return tokens
