import numpy as np
import pytest

from evalcallbacks.stats.saturation.forecast import Forecast

PROGRESS = np.linspace(0.05, 1, 20)
CURVES = {
    "logarithm": lambda x: 0.05 * np.log2(x),
    "exponential": lambda x: -0.4 * np.exp(-x / 0.35),
    "power": lambda x: -0.1 * (x + 0.1) ** -0.6,
    "sigmoid": lambda x: 0.3 / (1 + np.exp((0.6 - x) / 0.1)),
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_noise_free_curve_is_fitted_and_extrapolated(curve):
    forecast = Forecast(PROGRESS, np.zeros(20), curve(PROGRESS), 0.002, None, None)
    positions = np.array([0.33, 1, 1.5])
    assert forecast.predict(positions) == pytest.approx(curve(positions), abs=0.005)
    assert forecast.sample_gains(1.5).mean() == pytest.approx(curve(1.5) - curve(1), abs=0.005)


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_interval_covers_true_gain_of_noisy_curve(curve):
    noisy = curve(PROGRESS) + np.random.default_rng(0).normal(0, 0.01, (50, 20))
    samples = [Forecast(PROGRESS, np.zeros(20), values, 0.006, None, None).sample_gains(1.5) for values in noisy]
    low, high = np.quantile(samples, [0.025, 0.975], axis=1)
    assert np.mean(abs(curve(1.5) - curve(1) - (low + high) / 2) < (high - low) / 2) >= 0.92
    assert np.median(high - low) < 0.08
