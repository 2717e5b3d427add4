"""Maps evaluation steps to training progress and learning-rate decay."""

import math
from typing import NamedTuple

import numpy as np

from evalcallbacks.stats.columns import Floats

#: A relative increase of the learning rate below this threshold does not count as warmup.
WARMUP_THRESHOLD = 0.001


class TrainingProgress(NamedTuple):
    """The progress axis of the evaluations after step 0.

    Args:
        steps: The evaluation steps.
        decay: The fraction of the peak learning rate that has decayed at each step. Decay gives a one-time gain.
        origin: The step at which progress is 0. Progress is 1 at the last evaluation.
        is_warming_up: Whether the learning rate is higher at the last evaluation than at all earlier ones.
    """

    steps: Floats
    decay: Floats
    origin: float
    is_warming_up: bool

    def normalize_steps[Progress: (float, Floats)](self, steps: Progress) -> Progress:
        """Convert steps to progress."""
        return (steps - self.origin) / float(self.steps[-1] - self.origin)

    def get_horizon(self, last_step: float | None) -> tuple[float, float]:
        """Return the progress at `last_step` and the remaining decay, extrapolated linearly.

        If `last_step` is unknown, assume twice the completed steps at a constant learning rate.
        """
        current_step = float(self.steps[-1])
        if last_step is None or not math.isfinite(last_step):
            return self.normalize_steps(2 * current_step), 0.0
        remaining_steps = max(last_step - current_step, 0)
        decay_per_step = max(self.decay[-1] - self.decay[-2], 0) / (current_step - self.steps[-2])
        return self.normalize_steps(current_step + remaining_steps), float(
            min(remaining_steps * decay_per_step, 1 - self.decay[-1])
        )


def compute_progress(steps: Floats, learning_rates: Floats | None) -> TrainingProgress:
    """Build the progress axis. A learning-rate schedule with restarts is not predictive and is ignored.

    >>> compute_progress(np.array([10.0, 20.0, 30.0]), np.array([4.0, 4.0, 3.0])).get_horizon(last_step=45)
    (1.5, 0.375)
    """
    is_trained = steps > 0
    rates = (
        np.ones(is_trained.sum())
        if learning_rates is None
        else learning_rates[is_trained] / learning_rates[is_trained].max()
    )
    decay = np.maximum.accumulate(rates) - rates
    if (decay < np.maximum.accumulate(decay) - 0.1).any():
        decay = np.zeros(len(decay))
    # A curve whose first step is late may have started there, as in continued training on new data.
    origin = steps[0] - (steps[-1] - steps[0]) / (len(steps) - 1) if steps[0] > steps[-1] / 2 else 0.0
    return TrainingProgress(
        steps[is_trained], decay, float(origin), bool(rates[-1] > rates[:-1].max(initial=0) * (1 + WARMUP_THRESHOLD))
    )
