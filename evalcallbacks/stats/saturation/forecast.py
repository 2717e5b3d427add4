"""Forecasts a learning curve by Bayesian model averaging over basis functions and noise kernels.

The model is `value = intercept + coefficient * basis + GP deviation + noise`. The intercept, coefficient, deviation and
noise scale are marginalized in closed form, which leaves a weighted sum over a grid and no optimizer that could fail.
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr, stdtrit

from evalcallbacks.stats.columns import Floats
from evalcallbacks.stats.saturation import priors

#: No basis function extrapolates exactly, so a forecast gain has at least this relative standard deviation.
EXTRAPOLATION_ERROR = 0.1
#: Degrees of freedom of the noise variance prior: when it is assumed, and when it is estimated from the items.
ASSUMED_NOISE_DOF = 2
MEASURED_NOISE_DOF = 8
#: The prior scale of the gain from a complete learning-rate decay, in noise standard deviations.
DECAY_GAIN = 4
#: If the first point is later than this progress, models that start below chance are penalized.
LATE_START_THRESHOLD = 0.2
#: Consecutive Fibonacci numbers, which give the most uniform rank-1 lattice.
LATTICE_STRIDE = 987
SAMPLE_COUNT = 1597


class Forecast:
    """The posterior of the noise-free curve, given three or more points. Arrays are `[kernels, basis functions]`.

    Args:
        progress: Each point's fraction of the completed steps, in (0, 1]; the last is 1.
        decay: The fraction of the peak learning rate that has decayed at each point.
        values: The normalized scores.
        noise_std: The prior standard deviation of checkpoint noise.
        item_noise: The item sampling variance of the difference between adjacent points, if known.
        floor: A lower bound on the untrained model's normalized score, if known.
    """

    def __init__(
        self,
        progress: Floats,
        decay: Floats,
        values: Floats,
        noise_std: float,
        item_noise: float | None,
        floor: float | None,
    ) -> None:
        self._first_position = progress[0]
        self._decay = DECAY_GAIN * (decay - decay[-1])
        self._doublings = np.log2(progress / self._first_position)
        basis = priors.evaluate_basis(progress)
        # Scale each basis function to a range of 1, so that one flat prior on the coefficient applies to all.
        self._basis_offset = basis[-1]
        self._basis_range = np.ptp(basis, axis=0) + 1e-9
        basis = (basis - self._basis_offset) / self._basis_range
        covariance = priors.compute_noise_covariance(progress)
        covariance += priors.compute_gp_covariance(self._doublings[:, None], self._doublings)
        difference_variance = covariance[:, -1, -1] + covariance[:, -2, -2] - 2 * covariance[:, -1, -2]
        covariance += np.outer(self._decay, self._decay)

        # Generalized least squares with a free intercept, for each basis function and noise kernel.
        inverse = np.linalg.inv(covariance)
        totals = inverse.sum(axis=2)
        intercept_weights = totals / totals.sum(axis=1, keepdims=True)
        self._precision = inverse - totals[:, :, None] * intercept_weights[:, None, :]
        offsets = values - values[-1]
        self._weighted_basis = self._precision @ basis
        self._weighted_offsets = self._precision @ offsets
        self._information = np.einsum("kps,ps->ks", self._weighted_basis, basis).clip(1e-12)
        self._coefficients = self._weighted_offsets @ basis / self._information
        total_sum_of_squares = (self._weighted_offsets @ offsets)[:, None]
        residual_sum_of_squares = (total_sum_of_squares - self._coefficients**2 * self._information).clip(0)

        prior_dof = ASSUMED_NOISE_DOF
        noise_prior = np.full((len(covariance), 1), noise_std**2)
        if item_noise is not None:
            prior_dof = MEASURED_NOISE_DOF
            noise_prior = (item_noise + 2 * noise_std**2) / difference_variance[:, None]
        self._dof = prior_dof + len(progress) - 2
        self._variance = (prior_dof * noise_prior + residual_sum_of_squares) / self._dof
        log_determinant = np.linalg.slogdet(covariance)[1] + np.log(totals.sum(axis=1))
        deviance = log_determinant[:, None] + np.log(self._information) + self._dof * np.log(self._variance)
        deviance -= prior_dof * np.log(noise_prior)
        weights = np.exp((deviance.min() - deviance) / 2) * priors.BASIS_PRIOR * priors.NOISE_PRIOR[:, None]
        if floor is not None and self._first_position > LATE_START_THRESHOLD:
            leverage = self._evaluate_scaled_basis(np.zeros(1)) - intercept_weights @ basis
            start = (intercept_weights @ values)[:, None] + self._coefficients * leverage
            start_std = np.sqrt(leverage**2 / self._information * self._variance + (8 * noise_std) ** 2)
            weights *= ndtr((start - floor) / start_std + 1) + 0.01
        self._weights = weights / weights.sum()

        # Averaged over the basis functions, each noise kernel is one linear predictor.
        kernel_weights = self._weights.sum(axis=1, keepdims=True)
        self._mean_coefficients = self._weights * self._coefficients
        weighted_trend = np.einsum("kps,ks->kp", self._weighted_basis, self._mean_coefficients)
        self._dual_weights = kernel_weights * self._weighted_offsets - weighted_trend
        residuals = kernel_weights * offsets - self._mean_coefficients @ basis.T
        self._intercept = values[-1] + (intercept_weights * residuals).sum()

        #: The effect of the learning-rate decay on each point, relative to the last point.
        self.decay_effect = self._decay * (self._dual_weights @ self._decay).sum()

    def predict(self, positions: Floats) -> Floats:
        """Return the posterior mean at the progress values `positions`, at the current learning rate."""
        deviations = priors.compute_gp_covariance(np.log2(positions / self._first_position)[:, None], self._doublings)
        trend = self._evaluate_scaled_basis(positions) @ self._mean_coefficients.sum(axis=0)
        return np.asarray(self._intercept + trend + np.einsum("kap,kp->a", deviations, self._dual_weights))

    def sample_gains(self, position: float, decay: float = 0.0) -> Floats:
        """Return equally probable samples of the change from now to the progress `position`, with `decay` more decay.

        The samples lie on a fixed lattice, so verdicts are deterministic and use no random number generator.
        """
        target = np.log2(position / self._first_position)
        current = self._doublings[-1]
        kernel = priors.compute_gp_covariance
        cross_covariance = kernel(target, self._doublings) - kernel(current, self._doublings)
        cross_covariance += DECAY_GAIN * decay * self._decay
        prior_variance = kernel(target, target) + kernel(current, current) - 2 * kernel(target, current)
        explained = np.einsum("kp,kpq,kq->k", cross_covariance, self._precision, cross_covariance)
        unexplained = (prior_variance + (DECAY_GAIN * decay) ** 2 - explained).clip(0)
        target_basis = self._evaluate_scaled_basis(np.array([position]))
        leverage = target_basis - (cross_covariance[:, None, :] @ self._weighted_basis)[:, 0]
        means = leverage * self._coefficients + (cross_covariance * self._weighted_offsets).sum(axis=1, keepdims=True)
        variances = (unexplained[:, None] + leverage**2 / self._information) * self._variance
        if position > 1:
            variances += (EXTRAPOLATION_ERROR * means) ** 2
        indices = np.searchsorted(np.cumsum(self._weights), (np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT)
        return np.asarray(means.ravel()[indices] + np.sqrt(variances.ravel()[indices]) * _get_t_quantiles(self._dof))

    def _evaluate_scaled_basis(self, positions: Floats) -> Floats:
        return np.asarray((priors.evaluate_basis(positions) - self._basis_offset) / self._basis_range)


@lru_cache(maxsize=256)
def _get_t_quantiles(dof: int) -> Floats:
    return np.asarray(stdtrit(dof, (np.arange(SAMPLE_COUNT) * LATTICE_STRIDE % SAMPLE_COUNT + 0.5) / SAMPLE_COUNT))
