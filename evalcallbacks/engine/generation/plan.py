"""Merges generation requests into one decode loop, within `max_length`.

A prompt is left-truncated so that the new tokens fit. They take at most half of `max_length`: a longer completion is
generated in several rounds, each conditioned on a suffix of the preceding tokens.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from evalcallbacks.engine.generation.decode_loop import DecodeJob, IsFinished, SamplingParams
from evalcallbacks.engine.planning.prefix_tree import Indices
from evalcallbacks.engine.planning.spans import count_bos_tokens
from evalcallbacks.engine.requests import Completion, GenerationRequest
from evalcallbacks.engine.text.adapters import Ids
from evalcallbacks.engine.text.stopping import StoppingCriteria
from evalcallbacks.engine.text.tokenizer import TokenizerWrapper

#: Samples the jobs at these positions, and returns sequence indices with their tokens, in any number of parts.
SampleJobs = Callable[[list[DecodeJob], range, SamplingParams, IsFinished], list[tuple[Indices, Indices]]]


class GenerationPlan:
    """The sequences of `requests`, which must have equal `max_new_tokens` and `top_k`. It holds no results.

    Sequences are numbered by request, then prompt, then sample. Requests share the prefill of equal prompts.
    """

    def __init__(
        self, requests: Sequence[GenerationRequest], tokenizer: TokenizerWrapper, max_length: int | None
    ) -> None:
        self._requests = requests
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._max_new_tokens = requests[0].max_new_tokens
        self._criteria = [StoppingCriteria(tokenizer, request.stop) for request in requests]
        texts = list(dict.fromkeys(text for request in requests for text in request.prompts))
        encoded = dict(zip(texts, tokenizer.encode_prompts(texts), strict=True))
        self._prompts: list[Ids] = []
        self._request_bounds = [0]
        rows: dict[tuple[str, int], list[int]] = {}
        for request in requests:
            occurrences: Counter[str] = Counter()  # Duplicates in one request stay separate, to be sharded over ranks.
            for text in request.prompts:
                occurrences[text] += 1
                first = len(self._prompts)
                self._prompts += [encoded[text]] * _count_distinct_samples(request)
                rows.setdefault((text, occurrences[text]), []).extend(range(first, len(self._prompts)))
            self._request_bounds.append(len(self._prompts))
        self._params = _build_params(requests, tokenizer.size or 0)
        self._truncated = np.zeros(len(self._prompts), dtype=bool)
        self._first_jobs = [self._build_job(self._prompts[row[0]], row, 0, self._truncated) for row in rows.values()]

    def run(self, sample_jobs: SampleJobs) -> list[list[list[Completion]]]:
        """Return the completions by request, prompt and sample."""
        tokens = np.zeros((len(self._prompts), self._max_new_tokens), dtype=np.int64)
        truncated = self._truncated.copy()
        completions: dict[int, Completion] = {}
        jobs = self._first_jobs
        unfinished = np.arange(len(self._prompts))
        position = 0

        def is_finished(sequences: Indices, new_tokens: Indices) -> NDArray[np.bool_]:
            ids = np.concatenate([tokens[sequences, :position], new_tokens], axis=1)
            finished = np.zeros(len(sequences), dtype=bool)
            for criteria, members in self._split_by_request(sequences):
                finished[members] = criteria.find_finished_rows(ids[members], self._get_prompts(sequences[members]))
            return finished

        while jobs:
            end = position + self._get_step_count(position)
            for sequences, sampled in sample_jobs(jobs, range(position, end), self._params, is_finished):
                tokens[sequences, position:end] = sampled
            position = end
            for criteria, members in self._split_by_request(unfinished):
                sequences = unfinished[members]
                decoded = criteria.build_completions(
                    self._get_prompts(sequences), tokens[sequences, :end], truncated[sequences].tolist()
                )
                completions.update(zip(sequences.tolist(), decoded, strict=True))
            if end == self._max_new_tokens:
                break
            unfinished = unfinished[[completions[index].cut_off for index in unfinished.tolist()]]
            jobs = [
                self._build_job(self._prompts[index] + tokens[index, :end].tolist(), [index], end, truncated)
                for index in unfinished.tolist()
            ]
        ordered = list(completions.values())
        return [
            _group_by_prompt(request, ordered[start:stop])
            for request, (start, stop) in zip(self._requests, pairwise(self._request_bounds), strict=True)
        ]

    def _get_step_count(self, position: int) -> int:
        remaining = self._max_new_tokens - position
        return remaining if self._max_length is None else min(remaining, max(self._max_length // 2, 1))

    def _build_job(self, ids: Ids, sequences: list[int], position: int, truncated: NDArray[np.bool_]) -> DecodeJob:
        """Left-truncate `ids` after its BOS token to fit the round at `position`, and record that in `truncated`."""
        if self._max_length is not None:
            capacity = max(self._max_length, 2) - self._get_step_count(position)
            if len(ids) > capacity:
                bos_count = min(count_bos_tokens(ids, len(self._prompts[sequences[0]]), self._tokenizer), capacity - 1)
                ids = ids[:bos_count] + ids[bos_count - capacity :]
                truncated[sequences] = True
        return DecodeJob(np.array(ids, dtype=np.int32), sequences)

    def _split_by_request(self, sequences: Indices) -> list[tuple[StoppingCriteria, Indices]]:
        """Return each request's stop criteria, with the indices into `sequences` that belong to it."""
        members = (
            np.flatnonzero((start <= sequences) & (sequences < stop)) for start, stop in pairwise(self._request_bounds)
        )
        return [(criteria, indices) for criteria, indices in zip(self._criteria, members, strict=True) if len(indices)]

    def _get_prompts(self, sequences: Indices) -> list[Ids]:
        return list(map(self._prompts.__getitem__, sequences.tolist()))


def _count_distinct_samples(request: GenerationRequest) -> int:
    return request.samples if request.temperature else 1


def _build_params(requests: Sequence[GenerationRequest], vocab_size: int) -> SamplingParams:
    sizes = [len(request.prompts) * _count_distinct_samples(request) for request in requests]
    indices = np.concatenate([np.arange(size) for size in sizes])
    items, samples = np.divmod(indices, np.repeat([_count_distinct_samples(request) for request in requests], sizes))
    temperatures = np.repeat(np.array([request.temperature for request in requests], dtype=np.float32), sizes)
    seeds = np.repeat(np.array([request.seed % 2**64 for request in requests], dtype=np.uint64), sizes)
    return SamplingParams(temperatures, seeds, items, samples, requests[0].top_k, vocab_size)


def _group_by_prompt(request: GenerationRequest, completions: list[Completion]) -> list[list[Completion]]:
    count = _count_distinct_samples(request)
    repeats = request.samples // count
    return [completions[start : start + count] * repeats for start in range(0, len(completions), count)]
