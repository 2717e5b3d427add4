"""The optimizer steps at which to evaluate, and the fraction of the run's time that evaluation has taken."""

import bisect
import math
import time
from collections.abc import Sequence
from numbers import Integral

from evalcallbacks.errors import SetupError, validate_int

DEFAULT_EVALUATION_COUNT = 24
#: The default interval in steps for a run of unknown length.
DEFAULT_INTERVAL = 500


class EvaluationSchedule:
    """Listed steps, a fixed interval, or a limit on the time overhead. By default, evenly spaced steps."""

    def __init__(
        self, steps: Sequence[int] | None = None, every_n_steps: int | None = None, max_overhead: float | None = None
    ) -> None:
        arguments = {"steps": steps, "every_n_steps": every_n_steps, "max_overhead": max_overhead}
        #: The argument that was set, if any. It is part of a callback's `state_key`.
        self.arguments = {name: value for name, value in arguments.items() if value is not None}
        if len(self.arguments) > 1:
            raise SetupError(f"{' and '.join(self.arguments)} are mutually exclusive. Set only one of them.")
        if isinstance(steps, Integral | str):
            raise SetupError(f"steps must be a list, got {steps!r}. For an interval, use every_n_steps.")
        self.steps = None if steps is None else sorted({_parse_step("Each of steps", step, 0) for step in steps})
        self.every_n_steps = None if every_n_steps is None else _parse_step("every_n_steps", every_n_steps, 1)
        if max_overhead is not None and not 0 < max_overhead < 1:
            raise SetupError(f"max_overhead must be a fraction of the run's time in (0, 1), got {max_overhead}.")
        self.max_overhead = max_overhead

    def get_next_step(self, step: int, last_step: int | None) -> float:
        """Return the first step after `step` at which an evaluation may be due; infinity if there is none.

        >>> EvaluationSchedule().get_next_step(0, 12_000)
        500
        >>> EvaluationSchedule(every_n_steps=700).get_next_step(11_900, 12_000)
        12000
        """
        if self.max_overhead is not None:
            next_step: float = step + 1
        elif self.steps is not None:
            next_step = _find_first_after(step, self.steps)
        elif self.every_n_steps is None and last_step is not None and step < last_step:
            next_step = _find_first_after(step, _get_default_steps(last_step))
        else:
            interval = self.every_n_steps or DEFAULT_INTERVAL
            next_step = (step // interval + 1) * interval
        return next_step if last_step is None or step >= last_step else min(next_step, last_step)

    def count_evaluations(self, start_step: int, last_step: int | None) -> int | None:
        """Return the number of evaluations after `start_step`, including the final one; None if it is unknown."""
        if self.steps is not None:
            return 1 + sum(start_step < step < (math.inf if last_step is None else last_step) for step in self.steps)
        if last_step is None or self.max_overhead is not None:
            return None
        if self.every_n_steps is not None:
            return math.ceil(last_step / self.every_n_steps) - start_step // self.every_n_steps
        return len({step for step in _get_default_steps(last_step) if step > start_step})

    def get_earliest_step(self, evaluation_count: int, last_step: int | None) -> float:
        """Return the earliest step by which `evaluation_count` evaluations can have followed that of step 0."""
        step: float = 0
        for _ in range(evaluation_count):
            step = step if math.isinf(step) else self.get_next_step(int(step), last_step)
        return step

    def get_steps_after(self, last_step: int | None) -> list[int]:
        """Return the listed steps that a run which ends at `last_step` never reaches."""
        return [step for step in self.steps or () if last_step is not None and step > last_step]


class OverheadTracker:
    """Times evaluation against training, since this process started or resumed the run at `start_step`."""

    def __init__(self, start_step: int) -> None:
        self._start_step = start_step
        self._start_time = time.perf_counter()
        self._total_seconds = 0.0
        self._expected_seconds = 0.0

    def add_evaluation(self, seconds: float) -> None:
        """Count an evaluation. The first includes one-time setup, so it does not predict the next one's time."""
        self._expected_seconds = seconds if self._total_seconds else 0.0
        self._total_seconds += seconds

    def extend_latest(self, seconds: float) -> None:
        """Count work that the latest evaluation deferred."""
        if self._total_seconds:
            self._total_seconds += seconds
            self._expected_seconds += seconds if self._expected_seconds else 0.0

    def get_fraction(self, uncounted_seconds: float) -> float:
        """Return evaluation's fraction of the elapsed time, including an evaluation that is not counted yet."""
        return (self._total_seconds + uncounted_seconds) / (time.perf_counter() - self._start_time)

    def get_delay(self, step: int, max_overhead: float) -> int:
        """Return 0 if one more evaluation stays within `max_overhead`, else the steps until the next check."""
        training_seconds = time.perf_counter() - self._start_time - self._total_seconds
        required_seconds = (self._total_seconds + self._expected_seconds) * (1 - max_overhead) / max_overhead
        if required_seconds <= training_seconds:
            return 0
        step_count = max(step - self._start_step, 1)
        # The step time may change, so wait for half of the estimate, and for no more steps than were timed.
        return min(math.ceil((required_seconds - training_seconds) / training_seconds * step_count / 2), step_count)


def _get_default_steps(last_step: int) -> list[int]:
    return [math.ceil(last_step * (index + 1) / DEFAULT_EVALUATION_COUNT) for index in range(DEFAULT_EVALUATION_COUNT)]


def _find_first_after(step: int, steps: list[int]) -> float:
    index = bisect.bisect_right(steps, step)
    return steps[index] if index < len(steps) else math.inf


def _parse_step(name: str, value: int, minimum: int) -> int:
    validate_int(name, value, minimum)
    return int(value)
