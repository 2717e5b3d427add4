"""Classifies a learning curve and decides whether training can stop early."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from evalcallbacks.errors import SetupError
from evalcallbacks.stats.columns import Floats, Labels
from evalcallbacks.stats.saturation.change import estimate_noise_variance
from evalcallbacks.stats.saturation.fit import CurveFit
from evalcallbacks.stats.saturation.series import NormalizedSeries, Scale, build_series
from evalcallbacks.stats.saturation.verdict import DEFAULT_MIN_GAIN, State, Verdict

#: The minimum numbers of evaluations after step 0 for a state and for a stop.
MIN_EVALUATIONS_FOR_STATE = 3
MIN_EVALUATIONS_TO_STOP = 6


def saturation(
    steps: ArrayLike,
    scores: ArrayLike,
    *,
    last_step: float | None = None,
    chance: float | None = None,
    min_gain: float = DEFAULT_MIN_GAIN,
    higher_is_better: bool = True,
    relative: bool = False,
    groups: Labels | None = None,
    learning_rates: ArrayLike | None = None,
) -> Verdict:
    """Classify a learning curve and forecast its gain. `stop` is calibrated for a call after every evaluation.

    Args:
        steps: The step of each evaluation, in any order. For a duplicate step, the last score is used.
        scores: `[evaluations]`, or `[evaluations, items]` with the same items in every row. NaN is ignored.
        last_step: The final step of the run (`max_steps`). If None, `stop` considers doubling the steps.
        chance: The random baseline score.
        min_gain: The minimum improvement that justifies further training (Lightning's `min_delta`).
        higher_is_better: False for a loss.
        relative: Measure gains as fractions of the score, which suits a loss.
        groups: One cluster label per item. Items with the same label are not treated as independent.
        learning_rates: The learning rate at each step.

    >>> steps = np.arange(500, 8001, 500)
    >>> verdict = saturation(steps, 0.7 - 0.45 * np.exp(-steps / 1000), last_step=12_000, chance=0.25)
    >>> verdict.state, verdict.stop
    ('saturated', True)
    """
    if not 0 < min_gain < math.inf:
        raise SetupError(f"min_gain must be a finite number > 0 (0.02 is two percentage points), got {min_gain}.")
    if last_step is not None and last_step <= 0:
        raise SetupError(f"last_step must be > 0, or None if the run's length is unknown, got {last_step}.")
    series = build_series(steps, scores, Scale(higher_is_better, relative), groups, learning_rates)
    return classify_series(series, last_step=last_step, chance=chance, min_gain=min_gain)


def classify_series(
    series: NormalizedSeries, *, last_step: float | None, chance: float | None, min_gain: float
) -> Verdict:
    """Compute the verdict for a validated, normalized series."""
    scale = series.scale
    verdict = Verdict("too_early", min_gain=min_gain, relative=scale.relative, higher_is_better=scale.higher_is_better)
    if np.count_nonzero(series.steps) < MIN_EVALUATIONS_FOR_STATE:
        return verdict
    fit = CurveFit(series, chance, scale.normalize_gain(min_gain))
    horizon, decay = fit.progress.get_horizon(last_step)
    doubling_gains = fit.sample_gains(*fit.progress.get_horizon(None))
    remaining_gains = fit.sample_gains(horizon, decay)
    state = _classify_state(fit, doubling_gains)
    return replace(
        verdict,
        state=state,
        since=fit.find_saturation_step() if state == "saturated" else None,
        gain_per_doubling=fit.summarize_gains(doubling_gains),
        stop=series.is_current and _should_stop(fit, remaining_gains, horizon),
        gain_left=fit.summarize_gains(remaining_gains),
        items_needed=_estimate_items_needed(series.item_count, doubling_gains, fit.min_gain)
        if state == "too_noisy"
        else None,
        fitted=tuple(zip(fit.steps.tolist(), scale.denormalize(fit.fitted).tolist(), strict=True)),
    )


def _classify_state(fit: CurveFit, doubling_gains: Floats) -> State:
    """Classify the curve. The forecast is conservative; the thresholds are tuned in benchmarks/state_study.py."""

    def get_probability(multiple: float) -> float:
        return float(np.mean(doubling_gains >= multiple * fit.min_gain))

    if fit.has_declined_from_peak and (get_probability(1) < 0.8 or fit.is_at_chance):
        return "falling"
    if fit.has_relative_growth:
        return "rising"
    if not fit.is_above_chance:
        return "at_chance" if fit.is_at_chance else "too_noisy"
    # A long curve is tested repeatedly, so `saturated` needs more evidence. Its trend is also easier to detect.
    saturated_threshold, rising_threshold = (0.33, 0.68) if len(fit.steps) < MIN_EVALUATIONS_TO_STOP else (0.2, 0.5)
    if get_probability(1) < saturated_threshold and get_probability(4) < 0.08:
        return "too_early" if fit.progress.is_warming_up else "saturated"
    # The second condition accepts a significant gain too close to `min_gain` for more items to separate them.
    if (get_probability(1) > rising_threshold and np.mean(fit.last_doubling_gains > 0) > 0.95) or get_probability(
        0.5
    ) > 0.9:
        return "rising"
    return "too_noisy"


def _should_stop(fit: CurveFit, remaining_gains: Floats, horizon: float) -> bool:
    # Limit extrapolation from few points: a horizon of n times the completed steps requires 2n evaluations.
    if len(fit.steps) < max(MIN_EVALUATIONS_TO_STOP, 2 * horizon) or not fit.is_forecast_reliable:
        return False
    # On real curves, a forecast slightly below `min_gain` is often exceeded, so require a margin.
    is_small = np.median(remaining_gains) < 0.55 * fit.min_gain
    return bool(is_small and np.mean(remaining_gains >= fit.min_gain) < _compute_risk_threshold(fit, horizon))


def _compute_risk_threshold(fit: CurveFit, horizon: float) -> float:
    """Return the forecast probability of gaining `min_gain` below which the run may stop.

    The constants are tuned in benchmarks/stopping_study.py. The threshold decreases with a longer horizon or a smaller
    observed gain, which make the forecast less reliable. It increases with noise, since more evaluations help less.
    """
    observed_gain = np.clip(fit.observed_gain / fit.gain_unit, 2.5, 20) / 10
    noise = np.clip(math.sqrt(estimate_noise_variance(fit.series.values)[0]) / fit.gain_unit, 0.2, 1.25) * 2
    odds = 0.12 * observed_gain**1.25 * noise**0.55 / horizon**0.6
    return float(odds / (1 + odds))


def _estimate_items_needed(item_count: int | None, doubling_gains: Floats, min_gain: float) -> int | None:
    """Return the item count at which the gain's 95% interval would exclude `min_gain`, rounded up to two digits."""
    if item_count is None:
        return None
    low, median, high = np.quantile(doubling_gains, [0.025, 0.5, 0.975])
    required_count = item_count * max(((high - low) / 2 / max(abs(median - min_gain), min_gain / 2)) ** 2, 1.5)
    rounding_unit = 10 ** max(int(math.log10(required_count)) - 1, 0)
    return int(math.ceil(required_count / rounding_unit) * rounding_unit)
