"""The forecast's basis functions and noise kernels, with their prior probabilities.

A basis function maps progress `x`, the fraction of the completed steps, to a value; the fit supplies its intercept and
coefficient. The parameter grids are fine because a small mismatch on a curve's steep start would be fitted as noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evalcallbacks.stats.columns import Floats


class CurveFamily(NamedTuple):
    """A parametric curve with its prior probability. `parameters` is `[parameters, basis functions]`."""

    prior: float
    formula: Callable[..., Floats]
    parameters: Floats


def _build_grid(*axes: ArrayLike) -> Floats:
    return np.array([axis.ravel() for axis in np.meshgrid(*axes)])


#: The priors were tuned on the first half of the runs in benchmarks/stopping_study.py.
FAMILIES = {
    "unbounded power law": CurveFamily(0.04, lambda x, power: x**power, _build_grid([1, 0.8, 0.6, 0.45, 0.3, 0.15])),
    "logarithm": CurveFamily(0.09, lambda x, shift: np.log(x + shift), _build_grid(np.geomspace(0.003, 1, 12))),
    "exponential with a logarithmic tail": CurveFamily(
        0.3,
        lambda x, tau, tail: np.exp(-x / tau) - tail * np.log1p(x / tau),
        _build_grid(np.geomspace(0.03, 0.6, 20), [0.05, 0.1, 0.2, 0.4]),
    ),
    "bounded power law": CurveFamily(
        0.07,
        lambda x, shift, power: (x + shift) ** -power,
        _build_grid(np.geomspace(0.015, 0.6, 12), [0.25, 0.5, 0.8, 1.2, 2]),
    ),
    "exponential": CurveFamily(0.21, lambda x, tau: np.exp(-x / tau), _build_grid(np.geomspace(0.02, 1, 48))),
    "sigmoid": CurveFamily(
        0.12,
        lambda x, midpoint, width: np.tanh((x - midpoint) / (2 * width)),
        _build_grid(np.linspace(0.1, 1, 31), np.geomspace(0.015, 0.15, 6)),
    ),
    # The decline is bounded for x > 1, where a cubic would diverge.
    "overfitting": CurveFamily(
        0.17,
        lambda x, tau, decline: np.exp(-x / tau) + decline * (np.minimum(x, 1) ** 3 + 3 - 3 / np.maximum(x, 1)),
        _build_grid(np.geomspace(0.06, 0.6, 16), [0.02, 0.06, 0.15, 0.3]),
    ),
}
BASIS_PRIOR = np.concatenate(
    [np.full(parameters.shape[1], prior / parameters.shape[1]) for prior, _, parameters in FAMILIES.values()]
)
#: One row per kernel: its prior, then the scales of autocorrelated noise, extra noise on early points, a random
#: walk of the curve over log2(step), and a random walk of its slope.
NOISE_PRIOR, CORRELATED_NOISE, EARLY_NOISE, LEVEL_DRIFT, SLOPE_DRIFT = np.array(
    [
        (0.06, 0, 0, 0, 0),
        (0.16, 1, 0, 0, 0),
        (0.32, 1, 3, 0, 0),
        (0.26, 0, 0, 1, 0),
        (0.05, 0, 0, 2.5, 0),
        (0.13, 0, 0, 1, 2),
        (0.02, 0, 3, 1, 10),
    ]
).T
#: The length scale of the autocorrelated noise, in units of progress.
CORRELATION_LENGTH = 0.08


def evaluate_basis(progress: Floats) -> Floats:
    """Evaluate every basis function at `progress`. The result is `[points, basis functions]`."""
    return np.hstack([formula(progress[:, None], *parameters) for _, formula, parameters in FAMILIES.values()])


def compute_noise_covariance(progress: Floats) -> Floats:
    """Return the covariance of the observation noise, as `[kernels, points, points]`."""
    early_noise = EARLY_NOISE[:, None] * (1 - progress) / (4 * progress)
    white_noise = np.eye(len(progress)) * (1 + early_noise[:, :, None] ** 2)
    autocorrelation = np.exp(-abs(progress[:, None] - progress) / CORRELATION_LENGTH)
    return np.asarray(white_noise + CORRELATED_NOISE[:, None, None] ** 2 * autocorrelation)


def compute_gp_covariance(first: Floats, second: Floats) -> Floats:
    """Return the GP covariance `[kernels, ...]` of deviations from the basis at two positions in log2 progress."""
    early = np.minimum(first, second)
    late = np.maximum(first, second)
    slope_covariance = np.multiply.outer(SLOPE_DRIFT**2, early**2 * (3 * late - early) / 6)
    return np.asarray(np.multiply.outer(LEVEL_DRIFT**2, early) + slope_covariance)
