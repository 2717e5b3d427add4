"""`LanguageModel`, the public interface of the engine."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from evalcallbacks.engine.backends.base import Backend
from evalcallbacks.engine.backends.selection import BackendSelector
from evalcallbacks.engine.generation.decode_loop import DecodeJob, IsFinished, SamplingParams, run_decode_loop
from evalcallbacks.engine.generation.plan import GenerationPlan
from evalcallbacks.engine.model.distributed import ExecutionContext
from evalcallbacks.engine.model.inspection import get_config_eos_ids
from evalcallbacks.engine.model.kernels import select_linear_kernel
from evalcallbacks.engine.model.runner import ModelRunner, get_input_device
from evalcallbacks.engine.model.state import preserve_training_state
from evalcallbacks.engine.planning.cache import PlanCache
from evalcallbacks.engine.planning.limits import BatchLimits, MemoryBudget
from evalcallbacks.engine.planning.prefix_tree import Indices, PrefixTree, Span, Tokens
from evalcallbacks.engine.planning.spans import DEFAULT_WINDOW, build_scoring_plan, build_windows
from evalcallbacks.engine.requests import Completion, GenerationRequest, Request, Response, Score, ScoringRequest
from evalcallbacks.engine.scoring.reduction import select_reduction
from evalcallbacks.engine.scoring.scorer import score_batches
from evalcallbacks.engine.text.healing import HealedGeneration
from evalcallbacks.engine.text.tokenizer import TokenizerWrapper
from evalcallbacks.errors import SetupError, validate_int

#: The minimum fraction of shared-prefix tokens at which prefix sharing is faster than the plain backend.
SHARING_THRESHOLD = 0.08


class LanguageModel:
    """Scores and generates text with a causal model. Each call reads the current weights and preserves training state.

    Args:
        model: Maps token ids `[batch, length]` to logits, or has exactly one child that does.
        tokenizer: A `tokenizers.Tokenizer` or the path of its JSON file, a transformers tokenizer, or any object with
            `encode` and `decode`.
        max_length: The maximum input length in tokens. The default is the model's context length.
        bos: Whether to prepend a BOS token, or the id or text of that token. The default follows the tokenizer.
        way: The backend: "native", "hooked" or "plain". The default is the fastest that passes the parity check.
            "cuda_graph" also selects automatically, and replays decode steps as CUDA graphs.
        execution_context: The trainer's autocast context, device and ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        bos: bool | int | str | None = None,
        way: str | None = None,
        execution_context: ExecutionContext | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SetupError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        self._root = model
        self._context = execution_context or ExecutionContext()
        self.ranks = self._context.ranks
        self.tokenizer = TokenizerWrapper(tokenizer, bos)
        self.step = 0  #: The training step of the current evaluation.
        #: The number of planned evaluations, if known. Kernel compile time is amortized over them.
        self.planned_evaluation_count: int | None = None
        #: Called with the completed fraction of each call.
        self.progress: Callable[[float], None] = _ignore_progress
        #: Results of `compute_responses`. Calls with equal arguments return them until the evaluation ends.
        self.responses: dict[Request, Response] = {}
        self._plans = PlanCache()
        self._evaluating = False
        with preserve_training_state(model, self.device, self.ranks.sharded):
            self._model = ModelRunner(model, self._context)
            self._budget = MemoryBudget(self._model, standalone=execution_context is None)
            spec = self._model.spec
            self.tokenizer.bind_to_model(spec.input_vocab_size, get_config_eos_ids(spec.module))
            self._max_length = _resolve_max_length(max_length, spec.config_max_length, spec.position_count)
            self._is_max_length_explicit = max_length is not None
            input_vocab_size = self.tokenizer.size or spec.input_vocab_size
            with self._model.evaluating():
                self._selector = BackendSelector(self._model, self._budget, input_vocab_size, self._max_length, way)

    @property
    def device(self) -> torch.device:
        """The device that receives the inputs."""
        return get_input_device(self._root, self._context)

    @property
    def max_length(self) -> int | None:
        """The maximum input length: the value that was passed or assigned, or else the model's context length."""
        return self._max_length

    @max_length.setter
    def max_length(self, value: int | None) -> None:
        self._max_length = value
        self._is_max_length_explicit = value is not None

    @property
    def token_budget(self) -> int | None:
        """The number of tokens in a training batch, which determines the batch size on an accelerator."""
        return self._budget.training_tokens

    @token_budget.setter
    def token_budget(self, value: int | None) -> None:
        self._budget.training_tokens = value

    @property
    def way(self) -> str:
        """The name of the backend that was selected for the latest call."""
        if self._selector.latest is None:
            with self.evaluating():
                return self._selector.select(np.zeros(0, dtype=np.int32), self.max_length).name
        return self._selector.latest.name

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """Return the summed log-probability of each continuation.

        Args:
            pairs: (context, continuation) texts. Each pair is concatenated without a separator.
        """
        return [result.logprob for result in self.score_details(pairs)]

    def generate(
        self,
        prompts: Iterable[str],
        *,
        samples: int = 1,
        max_new_tokens: int = 20,
        temperature: float = 0.0,
        top_k: int | None = None,
        stop: str | Sequence[str] = (),
        seed: int = 0,
    ) -> list[list[str]]:
        """Return the completions of each prompt. Token healing applies to a prompt that ends in whitespace.

        Args:
            prompts: The texts to continue.
            samples: The number of completions per prompt (transformers' `num_return_sequences`).
            max_new_tokens: The maximum length of a completion, which also ends at an EOS token.
            temperature: The sampling temperature. 0 selects greedy decoding.
            top_k: If given, sample from the `top_k` most probable tokens only.
            stop: Stop strings. A completion ends before the first match.
            seed: Determines the random numbers, together with the prompt index, sample index and position.
        """
        request = _build_request(prompts, samples, max_new_tokens, temperature, top_k, stop, seed)
        healed = HealedGeneration(request, self.tokenizer, [False] * len(request.prompts))
        with self.evaluating():
            return [[completion.text for completion in row] for row in healed.run(self.generate_details)]

    def score_details(self, pairs: Iterable[tuple[str, str]]) -> list[Score]:
        """Like `score`, but return a `Score` for each pair."""
        request = ScoringRequest(tuple((context, continuation) for context, continuation in pairs))
        response = self.responses.get(request)
        return self._score_requests((request,))[0] if response is None else list(response.results)

    def split_into_windows(self, documents: Sequence[str], max_window: int | None = None) -> list[list[Span]]:
        """Split each document into spans that score each token once. Each starts with the BOS token, if there is one.

        A span has at most `max_window` input tokens, and at most `max_length` (capped at 1,024 unless it is explicit).
        """
        default = None if self._is_max_length_explicit else DEFAULT_WINDOW
        size = min(filter(None, (self.max_length, default, max_window)))
        repeat_start = bool(self.tokenizer.prefix_ids)
        start = self.tokenizer.start_ids
        return [build_windows(start, ids, size, repeat_start=repeat_start) for ids in self.tokenizer.encode(documents)]

    def score_spans(self, spans: Sequence[Span]) -> list[Score]:
        """Return the score of each tokenized span."""
        return self._score(("spans", tuple((span.tokens.tobytes(), span.start) for span in spans)), lambda: spans)

    def score_text(self, documents: Sequence[str]) -> list[list[Score]]:
        """Return the scores of each document's windows, which are those of lm-eval's `loglikelihood_rolling`."""

        def split_documents() -> list[list[Span]]:
            size = self.max_length or DEFAULT_WINDOW
            start = self.tokenizer.start_ids
            return [build_windows(start, ids, size, repeat_start=False) for ids in self.tokenizer.encode(documents)]

        spans = self._plans.get(("text", tuple(documents)), split_documents, self.max_length)
        scores = iter(self.score_spans([span for document in spans for span in document]))
        return [[next(scores) for _ in document] for document in spans]

    def generate_details(
        self,
        prompts: Iterable[str],
        *,
        samples: int = 1,
        max_new_tokens: int = 20,
        temperature: float = 0.0,
        top_k: int | None = None,
        stop: str | Sequence[str] = (),
        seed: int = 0,
    ) -> list[list[Completion]]:
        """Like `generate`, but return `Completion` objects and apply no token healing."""
        request = _build_request(prompts, samples, max_new_tokens, temperature, top_k, stop, seed)
        response = self.responses.get(request)
        return self._generate_requests((request,))[0] if response is None else list(map(list, response.results))

    def compute_responses(self, requests: Iterable[Request]) -> dict[Request, Response]:
        """Compute `requests` together: in one scoring call, and one decode loop per `max_new_tokens` and `top_k`."""
        groups: dict[Hashable, list[Any]] = defaultdict(list)
        for request in dict.fromkeys(requests):
            key: Hashable = None if isinstance(request, ScoringRequest) else (request.max_new_tokens, request.top_k)
            groups[key].append(request)
        responses = {}
        with self.evaluating():
            for key, group in groups.items():
                start_time = time.perf_counter()
                compute = self._score_requests if key is None else self._generate_requests
                results: list[list[Any]] = compute(tuple(group))
                seconds_per_size = (time.perf_counter() - start_time) / max(sum(request.size for request in group), 1)
                for request, result in zip(group, results, strict=True):
                    responses[request] = Response(result, seconds_per_size * request.size)
        return responses

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Open an evaluation. Its calls share one parity check and one weight cast, so the weights must not change."""
        if self._evaluating:
            yield
            return
        model = self._model
        model.device = self.device
        self._evaluating = True
        try:
            kernel = select_linear_kernel(model.device, model.spec.hidden_size)
            with preserve_training_state(self._root, model.device, self.ranks.sharded), model.evaluating(), kernel:
                yield
        finally:
            self._evaluating = False
            self.progress = _ignore_progress
            self.responses = {}
            self._selector.end_evaluation()

    def _score_requests(self, requests: tuple[ScoringRequest, ...]) -> list[list[Score]]:
        def encode() -> Iterable[Any]:
            return self.tokenizer.encode_pairs(list(chain.from_iterable(request.pairs for request in requests)))

        scores = iter(self._score(requests, encode))
        return [list(islice(scores, len(request.pairs))) for request in requests]

    def _score(self, key: Hashable, encode: Callable[[], Iterable[Any]]) -> list[Score]:
        lengths = self.max_length, self._model.spec.max_batched_length
        plan = self._plans.get(key, lambda: build_scoring_plan(encode(), self.tokenizer, *lengths), self.max_length)
        counts = plan.token_counts
        totals = np.zeros((2, len(counts)))
        with self.evaluating():
            for tree in plan.trees:
                totals += self._score_tree(tree, len(counts), sum(counts))
        return list(map(Score, totals[0].tolist(), counts, (totals[1] == 0).tolist(), plan.truncated, strict=True))

    def _score_tree(self, tree: PrefixTree, request_count: int, scored_token_count: int) -> NDArray[np.float64]:
        longest_input = tree.spans[tree.lengths.argmax()].tokens[:-1]
        shares_prefixes = tree.shared_fraction >= SHARING_THRESHOLD
        backend = self._select_backend(longest_input, steps=0, shares_prefixes=shares_prefixes)
        evaluation_count = self.planned_evaluation_count or self._selector.evaluation_count
        logit_count = evaluation_count * scored_token_count * self._model.vocab_size // self.ranks.work_shard[1]
        reduce = select_reduction(self._model.device, logit_count)

        def score_shard(limits: BatchLimits) -> NDArray[np.float64]:
            def build_plan() -> list[Any]:
                return list(backend.plan_batches(tree.select_shard(*self.ranks.work_shard), limits))

            plan = self._plans.get(tree, build_plan, (backend, limits))
            return score_batches(backend, plan, request_count, limits, reduce, self.progress)

        totals: NDArray[np.float64] = np.sum(self._run_on_each_rank(score_shard), axis=0)
        return totals

    def _generate_requests(self, requests: tuple[GenerationRequest, ...]) -> list[list[list[Completion]]]:
        plan = self._plans.get(
            requests, lambda: GenerationPlan(requests, self.tokenizer, self.max_length), self.max_length
        )
        with self.evaluating():
            return plan.run(self._sample_jobs)

    def _sample_jobs(
        self, jobs: list[DecodeJob], positions: range, params: SamplingParams, is_finished: IsFinished
    ) -> list[tuple[Indices, Indices]]:
        results: list[tuple[Indices, Indices]] = []
        rank, rank_count = self.ranks.work_shard
        ordered = sorted(jobs, key=lambda job: -len(job.prompt))
        for _, members in groupby(ordered, lambda job: self._is_batchable(len(job.prompt) + len(positions) - 1)):
            group = list(members)
            backend = self._select_backend(group[0].prompt, steps=len(positions), shares_prefixes=True)
            shard = group[rank::rank_count]
            work = partial(run_decode_loop, backend, shard, positions, params, is_finished, progress=self.progress)
            results += chain.from_iterable(self._run_on_each_rank(work))
        return results

    def _is_batchable(self, length: int) -> bool:
        limit = self._model.spec.max_batched_length
        return limit is None or length <= limit

    def _select_backend(self, longest_input: Tokens, *, steps: int, shares_prefixes: bool) -> Backend:
        if not self._is_batchable(len(longest_input) + max(steps - 1, 0)):
            return self._selector.reference
        return self._selector.select(longest_input, self.max_length, steps=steps, shares_prefixes=shares_prefixes)

    def _run_on_each_rank[T](self, work: Callable[[BatchLimits], T]) -> list[T]:
        with self._model.synchronize_forward_passes():
            local_result = self._budget.run_with_retries(work)
        return self.ranks.gather_shards(local_result)


def _build_request(
    prompts: Iterable[str],
    samples: int,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    stop: str | Sequence[str],
    seed: int,
) -> GenerationRequest:
    if isinstance(prompts, str):
        raise SetupError("prompts must be a list of strings, got one string.")
    stop = (stop,) if isinstance(stop, str) else tuple(stop)
    return GenerationRequest(tuple(prompts), samples, max_new_tokens, temperature, top_k, stop, seed)


def _resolve_max_length(
    max_length: int | None, config_max_length: int | None, position_count: int | None
) -> int | None:
    if max_length is None:
        return min(filter(None, (config_max_length, position_count)), default=None)
    validate_int("max_length", max_length, 2)
    if position_count is not None and max_length > position_count:
        raise SetupError(f"max_length is {max_length:,}, but the model has only {position_count:,} positions.")
    return max_length


def _ignore_progress(_: float) -> None:
    pass
