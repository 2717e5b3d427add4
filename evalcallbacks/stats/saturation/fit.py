"""Fits a curve and computes the diagnostics that classify it. All values are normalized, so higher is better."""

import math
from functools import cached_property

import numpy as np

from evalcallbacks.schema import Estimate
from evalcallbacks.stats.columns import Floats
from evalcallbacks.stats.intervals import RELATIVE_TOLERANCE
from evalcallbacks.stats.saturation.change import estimate_noise_variance
from evalcallbacks.stats.saturation.forecast import Forecast
from evalcallbacks.stats.saturation.progress import compute_progress
from evalcallbacks.stats.saturation.series import NormalizedSeries

#: Points in this initial fraction of the completed steps fit no basis function and are excluded.
WARMUP_FRACTION = 1 / 200
#: Longer curves are downsampled to this many points, which bounds the cost of a verdict.
MAX_POINTS = 128
#: The `min_gain` at which the constants were tuned.
TUNING_MIN_GAIN = 0.02
#: Rates below this threshold are tested for relative growth.
LOW_RATE_THRESHOLD = 0.1


class CurveFit:
    """The fit and forecast of a series with at least three points after step 0. `min_gain` is normalized."""

    def __init__(self, series: NormalizedSeries, chance: float | None, min_gain: float) -> None:
        self.series = series = _remove_spikes(series, min_gain)
        self.min_gain = min_gain
        scale = series.scale
        self._is_rate = not scale.relative and scale.higher_is_better and bool(abs(series.values - 0.5).max() <= 0.5)
        #: The magnitude of a meaningful gain, which makes the tuned constants independent of the score's scale.
        self.gain_unit = min(min_gain, TUNING_MIN_GAIN) if self._is_rate or scale.relative else min_gain
        self._chance = float(scale.normalize(chance)) if chance is not None and math.isfinite(chance) else None

        self.progress = compute_progress(series.steps, series.learning_rates)
        points = np.array([self.progress.steps, self.progress.decay, series.values[series.steps > 0]])
        warmup_count = np.count_nonzero(self.progress.normalize_steps(points[0]) < WARMUP_FRACTION)
        points = points[:, min(warmup_count, points.shape[1] - 3) :]
        self.steps, self._decay, values = _downsample(points)
        self._positions = self.progress.normalize_steps(self.steps)
        self._positions = (self._positions / self._positions[-1]).clip(WARMUP_FRACTION**2)
        item_noise = self._estimate_item_noise() if len(values) == points.shape[1] else None
        self._forecast = Forecast(self._positions, self._decay, values, 0.3 * self.gain_unit, item_noise, self._chance)
        self._trend = self._forecast.predict(self._positions)
        self.fitted = self._trend + self._forecast.decay_effect
        if self._is_rate:
            self.fitted = self.fitted.clip(0, 1)
        self.level = float(self.fitted[-1])

    def sample_gains(self, horizon: float, decay: float = 0.0) -> Floats:
        """Return equally probable samples of the gain from training until the progress `horizon`."""
        gains = self._forecast.sample_gains(horizon, decay)
        return gains.clip(-self.level, 1 - self.level) if self._is_rate else gains

    def summarize_gains(self, gains: Floats) -> Estimate:
        """Return the median and 95% interval of the samples `gains`, in the units of the user's `min_gain`."""
        value, low, high = map(self.series.scale.denormalize_gain, np.quantile(gains, [0.5, 0.025, 0.975]))
        min_margin = RELATIVE_TOLERANCE * max(abs(value), 1)
        return Estimate(value, min(low, value - min_margin), max(high, value + min_margin))

    def find_saturation_step(self) -> int:
        """Return the first step from which no doubling of the steps adds `min_gain` to the fitted curve."""
        doubled = self._forecast.predict(self.progress.normalize_steps(2 * self.steps))
        unsaturated = np.flatnonzero(doubled - self._trend >= self.min_gain)
        return round(float(self.steps[min(unsaturated[-1] + 1, len(self.steps) - 1) if unsaturated.size else 0]))

    @cached_property
    def last_doubling_gains(self) -> Floats:
        """Equally probable samples of the gain over the second half of the completed steps."""
        half_step = self.steps[-1] / 2
        position, decay = (float(np.interp(half_step, self.steps, values)) for values in (self._positions, self._decay))
        return -self._forecast.sample_gains(position, decay - self._decay[-1])

    @property
    def observed_gain(self) -> float:
        """The gain over both chance and the step-0 score, or over the first point if chance is unknown."""
        first = float(self.series.values[0])
        if self._chance is None:
            return self.level - first
        return self.level - (max(first, self._chance) if self.series.steps[0] == 0 else self._chance)

    @property
    def is_forecast_reliable(self) -> bool:
        """False if a later gain is plausible that these points cannot predict."""
        is_transient = self.has_relative_growth or self._has_recent_drop or self.progress.is_warming_up
        return self.is_above_chance and not is_transient

    @property
    def is_above_chance(self) -> bool:
        """Whether the current level is significantly above chance."""
        return self.level > self._get_chance_threshold(2.5)

    @property
    def is_at_chance(self) -> bool:
        """Whether the current level is near chance. If this and `is_above_chance` are False, it is inconclusive."""
        return self.level <= self._get_chance_threshold(1.75)

    @cached_property
    def has_relative_growth(self) -> bool:
        """Whether a low rate grew significantly, by a fifth or more, in the last doubling of the steps."""
        if not self._is_rate or self.level >= LOW_RATE_THRESHOLD:
            return False
        gains = self.last_doubling_gains
        return bool(self.level > (self._chance or 0) and np.median(gains) > self.level / 5 and np.mean(gains > 0) > 0.9)

    @property
    def has_declined_from_peak(self) -> bool:
        """Whether the current level is significantly, and at least `min_gain`, below a peak that exceeded chance."""
        peak_index = int(self.fitted.argmax())
        peak = self.fitted[peak_index]
        if peak - self.level < self.min_gain or peak <= self._get_chance_threshold(2.5):
            return False
        return bool(np.mean(self._sample_drops_from(peak_index) > 0) > 0.99)

    def _get_chance_threshold(self, z: float) -> float:
        """Return chance plus `z` standard errors. For a rate with no known chance level, chance is zero."""
        if self._chance is None and not self._is_rate:
            return -math.inf
        if self.series.residuals is None:
            # Item sampling error is not visible in the curve of a fixed item set, but it exceeds the checkpoint noise.
            variance, dof = estimate_noise_variance(self.series.values)
            error = 1.2 * math.sqrt((dof * variance + 2 * self.gain_unit**2) / (dof + 2))
        else:
            error = float(np.linalg.norm(self.series.residuals[-1]))
        return (self._chance or 0.0) + max(z * error, 2 * self.gain_unit)

    @property
    def _has_recent_drop(self) -> bool:
        """Whether the latest point is far below the preceding ones, as after a recoverable loss spike."""
        values = self.series.values
        return bool(np.median(values[-6:-1]) - values[-1] > self.min_gain + _compute_spike_threshold(values))

    def _sample_drops_from(self, index: int) -> Floats:
        return self._forecast.sample_gains(self._positions[index], self._decay[index] - self._decay[-1])

    def _estimate_item_noise(self) -> float | None:
        if self.series.residuals is None:
            return None
        changes = np.diff(self.series.residuals[-max(len(self.steps) // 2, 3) :], axis=0)
        return float((changes**2).sum(axis=1).mean())


def _compute_spike_threshold(values: Floats) -> float:
    """Return the smallest drop that the typical change between evaluations cannot explain."""
    return 5 * float(np.median(abs(np.diff(values[len(values) // 3 :]))))


def _remove_spikes(series: NormalizedSeries, min_gain: float) -> NormalizedSeries:
    """Remove each isolated point far below both neighbors: a loss spike from which the run recovered."""
    values = series.values
    if len(values) < 8:
        return series
    depths = np.minimum(values[:-2], values[2:]) - values[1:-1]
    return series.select(np.pad(depths, 1) <= min_gain + _compute_spike_threshold(values))


def _downsample(points: Floats) -> Floats:
    """Average each row of `points` over equal windows, aligned so that the last window ends at the last point."""
    window_size = math.ceil(points.shape[1] / MAX_POINTS)
    return np.asarray(points[:, points.shape[1] % window_size :].reshape(len(points), -1, window_size).mean(axis=2))
