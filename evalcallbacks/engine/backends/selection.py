"""Selects the fastest backend that passes the parity check for this model, with its current weights."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from evalcallbacks.engine.backends.base import Backend
from evalcallbacks.engine.backends.parity import SHORT_LENGTH, FixedRouting, ParityCheck
from evalcallbacks.engine.backends.plain import PlainBackend, UnbatchedBackend
from evalcallbacks.engine.backends.registry import build_candidates
from evalcallbacks.engine.model.distributed import PeerFailure, ShardedFailure
from evalcallbacks.engine.model.lm_head import LMHead
from evalcallbacks.engine.model.runner import ModelRunner
from evalcallbacks.engine.model.tolerance import TF32_TOLERANCE
from evalcallbacks.engine.planning.limits import BatchLimits, MemoryBudget
from evalcallbacks.engine.planning.prefix_tree import Tokens
from evalcallbacks.errors import SetupError

#: The full check runs at evaluations 1 and 2, and then whenever the count has grown by this factor.
FULL_CHECK_GROWTH = 4
_UNSUPPORTED_REASON = "the backend does not support this model"

_log = logging.getLogger("evalcallbacks")


class ParityStatus(IntEnum):
    """The outcome of a parity check. Across ranks, the highest value applies."""

    PASSED = 0
    FAILED = 1
    INCONCLUSIVE = 2


class ParityResult(NamedTuple):
    """A status, with the reason for a failure."""

    status: ParityStatus
    reason: str = ""


@dataclass
class _ParityRecord:
    """One backend's results since the latest scheduled full check, by input length."""

    passed_length: int = 0
    failed_length: float = math.inf
    reason: str = ""


class _InconclusiveError(Exception):
    """The reference logits contain NaN, so no backend can be checked."""


class BackendSelector:
    """Selects a backend for each request. All ranks call it with the same arguments, and get the same backend."""

    def __init__(
        self, model: ModelRunner, budget: MemoryBudget, input_vocab_size: int, max_length: int | None, way: str | None
    ) -> None:
        self._model = model
        self._budget = budget
        self._input_vocab_size = input_vocab_size
        length = min(5, max_length or 5)
        tokens = torch.arange(1, 2 * length + 1, device=model.device).view(2, length) % input_vocab_size
        with model.defer_errors():
            head = LMHead(model, tokens)
        routing = FixedRouting()
        if head.tolerance >= TF32_TOLERANCE:
            with routing:
                model.forward(tokens)
        self._fixes_routing = routing.call_count > 0
        self._plain = PlainBackend(model, head)
        self.reference = UnbatchedBackend(model, head)
        self._backends, self._forced = build_candidates(self._plain, tokens, way)
        self._records: dict[tuple[Backend, bool], _ParityRecord] = defaultdict(_ParityRecord)
        self._used: set[tuple[Backend, bool]] = set()
        self._next_full_check = 1
        # These three hold for the current evaluation only.
        self._checks: dict[tuple[int, bool, BatchLimits], ParityCheck] = {}
        self._passed_this_evaluation: set[tuple[Backend, bool]] = set()
        self._has_begun = False
        self.evaluation_count = 0  #: The number of evaluations that have selected a backend.
        self.latest: Backend | None = None  #: The backend of the latest request.

    def end_evaluation(self) -> None:
        """Discard the results that depend on the current weights."""
        self._checks.clear()
        self._passed_this_evaluation.clear()
        self._has_begun = False

    def select(
        self, longest_input: Tokens, max_length: int | None, *, steps: int = 0, shares_prefixes: bool = True
    ) -> Backend:
        """Return the backend for inputs up to `longest_input`, on whose tokens the checks run.

        Args:
            steps: The number of tokens to decode after each input; 0 for scoring.
            shares_prefixes: Whether the inputs share prefixes. If not, the model's own causal attention is the fastest.
        """
        self._begin_evaluation()
        filler = np.arange(1, SHORT_LENGTH + 1, dtype=np.int32) % self._input_vocab_size
        tokens = np.concatenate([longest_input, filler])
        short_length = min(SHORT_LENGTH, max_length or SHORT_LENGTH)
        length = len(longest_input) + max(steps - 1, 0)
        try:
            self.latest = self._find_backend(tokens, short_length, length, steps, shares_prefixes or bool(self._forced))
        except _InconclusiveError:
            return self._plain
        return self.latest if shares_prefixes or self._forced or self.latest is self.reference else self._plain

    def _begin_evaluation(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.evaluation_count += 1
            if self.evaluation_count == self._next_full_check:
                self._next_full_check *= 2 if self.evaluation_count == 1 else FULL_CHECK_GROWTH
                self._records.clear()  # This also retries the backends that failed.

    def _find_backend(
        self, tokens: Tokens, short_length: int, length: int, steps: int, shares_prefixes: bool
    ) -> Backend:
        decoding = steps > 0
        # The reference's record is for the comparison of a long input with a short one.
        record = self._records[self.reference, False]
        if length <= SHORT_LENGTH or self._check_length(self.reference, False, tokens, length):
            length = length if shares_prefixes else 0
            for backend in self._backends:
                if not backend.is_applicable(length, steps):
                    continue
                record = self._records[backend, decoding]
                if self._check_short_input(backend, decoding, tokens, short_length) and (
                    length <= SHORT_LENGTH or self._check_length(backend, decoding, tokens, length)
                ):
                    self._used.add((backend, decoding))
                    return backend
        if self._forced not in (None, self._plain.name):
            raise SetupError(
                f"way={self._forced!r} failed the parity check at sequence length {length}: "
                f"{record.reason or _UNSUPPORTED_REASON}. Set way=None for automatic selection."
            )
        return self.reference

    def _check_short_input(self, backend: Backend, decoding: bool, tokens: Tokens, length: int) -> bool:
        """Run at least the quick check in every evaluation, since zero-initialized weights can hide a mismatch."""
        record = self._records[backend, decoding]
        if record.failed_length == 0:
            return False
        quick_key = backend.unwrapped, decoding and backend.unwrapped.has_decoding_assumptions
        if record.passed_length and (
            quick_key in self._passed_this_evaluation
            or self._check_backend_parity(*quick_key, tokens, length, quick=True).status == ParityStatus.PASSED
        ):
            self._passed_this_evaluation.add(quick_key)
            return True
        result = self._check_backend_parity(backend, decoding, tokens, length)
        if result.status == ParityStatus.FAILED:
            self._record_failure(backend, decoding, 0, result.reason)
            return False
        record.passed_length = SHORT_LENGTH
        self._passed_this_evaluation.add(quick_key)
        return True

    def _check_length(self, backend: Backend, decoding: bool, tokens: Tokens, length: int) -> bool:
        record = self._records[backend, decoding]
        if record.passed_length < length < record.failed_length:
            result = self._check_backend_parity(backend, decoding, tokens, length)
            if result.status == ParityStatus.FAILED:
                self._record_failure(backend, decoding, length, result.reason)
            else:
                record.passed_length = length
        return length < record.failed_length

    def _record_failure(self, backend: Backend, decoding: bool, length: int, reason: str) -> None:
        record = self._records[backend, decoding]
        record.failed_length = length
        record.reason = reason
        was_used = (backend, decoding) in self._used and backend.unwrapped is backend
        self._used.discard((backend, decoding))
        _log.log(
            logging.WARNING if was_used else logging.DEBUG,
            "The %s backend failed the parity check for %s at length %d: %s. It is retried at evaluation %d.",
            backend.name,
            "decoding" if decoding else "scoring",
            length or SHORT_LENGTH,
            reason,
            self._next_full_check,
        )

    def _check_backend_parity(
        self, backend: Backend, decoding: bool, tokens: Tokens, length: int, *, quick: bool = False
    ) -> ParityResult:
        """Compare `backend` with the reference on all ranks. An out-of-memory retry involves only its own rank."""

        def compare_locally(limits: BatchLimits) -> ParityResult:
            with FixedRouting() if self._fixes_routing else nullcontext():
                check = self._get_check(tokens, length, quick, limits)
                if check.reference_has_nan:
                    return ParityResult(ParityStatus.INCONCLUSIVE)
                if backend is self.reference:
                    self._get_check(tokens, SHORT_LENGTH, False, limits)  # Raises if the model is non-causal.
                    reason = "the model's logits depend on the input length"
                    return _to_result(not check.is_length_dependent(), reason)
                test = check.check_decoding if decoding else check.check_scoring
                with self._model.defer_errors():
                    may_be_stale = not backend.prepare()
                    result = _test_backend(backend, test)
                    # Training can change which modules are position-wise.
                    if result.status == ParityStatus.FAILED and may_be_stale and not quick:
                        return _test_backend(backend, test) if backend.discover_modules() else result
                return result

        with self._model.synchronize_forward_passes():
            local_result = self._budget.run_with_retries(compare_locally)
        result = max(self._model.ranks.all_gather(local_result))
        if result.status == ParityStatus.INCONCLUSIVE:
            raise _InconclusiveError
        return result

    def _get_check(self, tokens: Tokens, length: int, quick: bool, limits: BatchLimits) -> ParityCheck:
        key = length, quick, limits
        if key not in self._checks:
            check = ParityCheck(self.reference, np.resize(tokens, length), limits, quick=quick)
            if check.is_non_causal():
                raise SetupError(
                    f"{type(self._model.module).__name__} is not causal when called with only token ids: its logits "
                    "depend on later tokens, which would leak the answers. Apply the causal mask in `forward`."
                )
            self._checks[key] = check
        return self._checks[key]


def _test_backend(backend: Backend, test: Callable[[Backend], bool]) -> ParityResult:
    if not backend.is_supported():
        return ParityResult(ParityStatus.FAILED, _UNSUPPORTED_REASON)
    try:
        return _to_result(test(backend), "its logits differ from those of the model's own forward pass")
    except PeerFailure, ShardedFailure, torch.OutOfMemoryError:
        raise
    except Exception as error:
        return ParityResult(ParityStatus.FAILED, f"it raised {error!r}")


def _to_result(passed: bool, failure_reason: str) -> ParityResult:
    return ParityResult(ParityStatus.PASSED) if passed else ParityResult(ParityStatus.FAILED, failure_reason)
