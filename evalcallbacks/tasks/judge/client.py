"""Sends concurrent requests to a grader, with a response cache, retries, a spending limit and a timeout."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from evalcallbacks.schema import Row
from evalcallbacks.store.jsonl_log import JsonlLog
from evalcallbacks.tasks.judge.budget import SpendTracker
from evalcallbacks.tasks.judge.graders import Grader, TokenUsage
from evalcallbacks.tasks.judge.prompt import GradingError, Question
from evalcallbacks.utils.io import compute_digest

#: Applies to outages and timeouts. A rate-limited request is retried until the deadline.
MAX_ATTEMPTS = 4
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 16.0
MAX_REQUEST_SECONDS = 60.0


class JudgeClient:
    """Answers `Question`s with rows of grades or a `winner`, plus `reason` and `model`; or of a `missing` cause.

    At most `concurrency` requests are in flight. With None, they run sequentially on the calling thread.
    """

    def __init__(self, grader: Grader, spend: SpendTracker, cache_path: Path | None, concurrency: int | None) -> None:
        self._grader = grader
        self._spend = spend
        self._concurrency = concurrency
        self._cache_log = JsonlLog(cache_path)
        self._cache: dict[str | None, Row] = {}
        self._cache_lock = threading.Lock()
        # A request that outlives its deadline keeps its slot, so that later calls cannot exceed `concurrency`.
        self._slots = threading.Semaphore(concurrency or 1)
        self._rng = random.Random()

    def request_answers(self, questions: Sequence[Question], timeout: float, *, uncached_count: int = 0) -> list[Row]:
        """Return one answer per question within `timeout` seconds. The first `uncached_count` bypass the cache."""
        deadline = time.monotonic() + timeout
        with self._cache_lock:
            self._cache |= {entry["key"]: entry["answer"] for entry in self._cache_log.read_new()}
        keys = [None] * uncached_count + [self._compute_cache_key(question) for question in questions[uncached_count:]]
        answers = [self._cache.get(key, {"missing": "timeout"}) for key in keys]
        pending_indices = [index for index, answer in enumerate(answers) if "missing" in answer]
        # Requests that the spending limit or the deadline drops must be a random sample, not the file's last rows.
        self._rng.shuffle(pending_indices)
        queue = iter(pending_indices)

        def run_worker() -> None:
            for index in queue:
                if time.monotonic() >= deadline:
                    return
                answers[index] = self._request_answer(questions[index], keys[index], deadline)

        if self._concurrency is None:
            run_worker()
            return answers
        # Daemon threads, unlike an executor's, do not keep an interrupted process alive.
        count = min(self._concurrency, len(pending_indices))
        threads = [threading.Thread(target=run_worker, name="evalcallbacks-judge", daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0.0))
        return list(answers)

    def _compute_cache_key(self, question: Question) -> str:
        # Keys are stored in cache files, so their inputs are fixed.
        return compute_digest([self._grader.model, question.instructions, question.material])

    def _request_answer(self, question: Question, cache_key: str | None, deadline: float) -> Row:
        try:
            answer = self._send_with_retries(question, deadline)
        except GradingError as error:
            return {"missing": error.cause, "config_error": error.config_error, "detail": error.detail}
        except OSError as error:  # No request is sent unless its cost can be recorded.
            return {"missing": "error", "config_error": f"cannot record spending: {error}"}
        if cache_key is not None:
            with self._cache_lock, contextlib.suppress(OSError):
                self._cache[cache_key] = answer
                self._cache_log.append({"key": cache_key, "answer": answer})
        return answer

    def _send_with_retries(self, question: Question, deadline: float) -> Row:
        attempts = itertools.count(1)
        backoff = INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return self._send_once(question, deadline)
            except GradingError as error:
                if error.retry_after is None or (error.cause != "rate_limit" and next(attempts) == MAX_ATTEMPTS):
                    raise
                delay = max(error.retry_after, 0.0) + backoff * self._rng.uniform(0.5, 1.0)
                if time.monotonic() + delay >= deadline:
                    raise
            time.sleep(delay)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)

    def _send_once(self, question: Question, deadline: float) -> Row:
        if not self._slots.acquire(timeout=max(deadline - time.monotonic(), 0.0)):
            raise GradingError("timeout")
        try:
            reserved_dollars = self._spend.reserve(self._grader.get_max_usage(question), deadline)
            usage = None
            try:
                timeout = min(max(deadline - time.monotonic(), 0.1), MAX_REQUEST_SECONDS)
                response = self._grader.send_request(question, timeout)
                usage = response.usage
            except GradingError as error:
                usage = None if error.billed else TokenUsage(0, 0)
                raise
            finally:
                self._spend.settle(reserved_dollars, usage)
        finally:
            self._slots.release()
        if response.failure_reason:
            raise GradingError(response.failure_reason)
        return question.parse_response(response.content) | {"model": response.model}
