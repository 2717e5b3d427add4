"""Validates, sorts and normalizes a curve, so that it has no missing values and higher is better."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalcallbacks.errors import SetupError
from evalcallbacks.stats.columns import Floats, Labels, encode_groups

#: Residuals are sketched to at most this many values per evaluation, which bounds the checkpoint size.
MAX_GROUPS = 512


class Scale(NamedTuple):
    """Maps scores to normalized values, in which a gain is a difference. Relative scores are log-transformed."""

    higher_is_better: bool = True
    relative: bool = False
    offset: float = 0.0
    span: float = 1.0

    @property
    def sign(self) -> float:
        return 1.0 if self.higher_is_better else -1.0

    def normalize(self, scores: ArrayLike) -> Floats:
        """Convert scores to normalized values."""
        array = np.asarray(scores, dtype=float)
        # The floor avoids log(0) for a loss of exactly zero.
        unsigned = np.log(np.maximum(array, 1e-12)) if self.relative else (array - self.offset) / self.span
        # The square of a diverged loss must not overflow.
        return np.asarray(self.sign * np.clip(unsigned, -1e100, 1e100))

    def denormalize(self, values: Floats) -> Floats:
        """Convert normalized values to scores."""
        unsigned = self.sign * values
        return np.exp(np.minimum(unsigned, 700)) if self.relative else self.offset + self.span * unsigned

    def denormalize_gain(self, difference: float) -> float:
        """Convert a normalized difference to the units of `min_gain`: a fraction of the initial score if `relative`."""
        return float(self.sign * np.expm1(min(self.sign * difference, 50.0))) if self.relative else float(difference)

    def normalize_gain(self, gain: float) -> float:
        """Convert a gain in the units of `min_gain` to a normalized difference."""
        return float(self.sign * np.log1p(max(self.sign * gain, -1 + 1e-12))) if self.relative else gain


@dataclass(frozen=True)
class NormalizedSeries:
    """A normalized curve with one point per evaluation.

    Args:
        steps: Unique and ascending.
        values: The mean scores, normalized by `scale`.
        scale: The normalization.
        residuals: `[evaluations, groups]`, if the item scores are known. The dot product of two rows is the
            covariance of their values under item sampling.
        item_count: The number of items, if known.
        learning_rates: The learning rate at each step, if known.
        is_current: Whether the latest evaluation has a finite value, and is therefore the last point.
    """

    steps: Floats
    values: Floats
    scale: Scale
    residuals: Floats | None = None
    item_count: int | None = None
    learning_rates: Floats | None = None
    is_current: bool = True

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """Return the points at which `mask` is True."""
        residuals, rates = (None if rows is None else rows[mask] for rows in (self.residuals, self.learning_rates))
        steps = self.steps[mask]
        return replace(self, steps=steps, values=self.values[mask], residuals=residuals, learning_rates=rates)


def build_series(
    steps: ArrayLike, scores: ArrayLike, scale: Scale, groups: Labels | None, learning_rates: ArrayLike | None
) -> NormalizedSeries:
    """Validate and sort the arguments of `saturation`. For a duplicate step, the last finite score is used."""
    step_array = _to_array("steps", steps)
    matrix = _to_array("scores", scores)
    rates = np.full(step_array.shape, np.nan) if learning_rates is None else _to_array("learning_rates", learning_rates)
    _validate_shapes(step_array, matrix, rates, groups)
    per_item = matrix.ndim == 2 and matrix.shape[1] > 1
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    measured = np.isfinite(matrix)
    usable = np.flatnonzero(measured.any(axis=1))[::-1]
    order = usable[np.unique(step_array[usable], return_index=True)[1]]
    measured = measured[order]
    matrix = np.where(measured, matrix[order], 0.0)
    counts = measured.sum(axis=1, keepdims=True)
    means = matrix.sum(axis=1, keepdims=True) / counts
    if scale.relative and (means < 0).any():
        raise SetupError("relative=True requires scores >= 0. Use relative=False for scores that can be negative.")
    residuals = sketch_residuals(_sum_by_group((matrix - means) * measured / counts, groups)) if per_item else None
    item_count = matrix.shape[1] if per_item else None
    series = normalize_series(step_array[order], means[:, 0], scale, residuals, item_count, rates[order])
    return replace(series, is_current=bool(order.size and step_array[order[-1]] == step_array.max()))


def normalize_series(
    steps: Floats,
    scores: Floats,
    scale: Scale,
    residuals: Floats | None,
    item_count: int | None,
    learning_rates: Floats,
) -> NormalizedSeries:
    """Normalize sorted, finite scores and their residuals, and interpolate missing learning rates."""
    if residuals is not None:
        residuals = residuals / (np.maximum(scores, 1e-12)[:, None] if scale.relative else scale.span)
    known = np.isfinite(learning_rates) & (learning_rates >= 0)
    rates = None
    if known[-1:].all() and learning_rates[known & (steps > 0)].any():
        rates = np.interp(steps, steps[known], learning_rates[known])
    return NormalizedSeries(steps, scale.normalize(scores), scale, residuals, item_count, rates)


def sketch_residuals(residuals: Floats) -> Floats:
    """Reduce to at most `MAX_GROUPS` columns with a count sketch, which approximately preserves row dot products."""
    column_count = residuals.shape[-1]
    if column_count <= MAX_GROUPS:
        return residuals
    signed = np.zeros((*residuals.shape[:-1], column_count + -column_count % MAX_GROUPS))
    signed[..., :column_count] = residuals * _get_random_signs(column_count)
    return np.asarray(signed.reshape(*residuals.shape[:-1], signed.shape[-1] // MAX_GROUPS, MAX_GROUPS).sum(axis=-2))


@lru_cache(maxsize=8)
def _get_random_signs(column_count: int) -> Floats:
    # RandomState's stream is stable across NumPy versions, so a run can resume after an upgrade.
    return np.asarray(np.random.RandomState(0).choice([-1.0, 1.0], column_count))


def _to_array(name: str, values: ArrayLike) -> Floats:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise SetupError(f"{name} must be a rectangular array of numbers: {error}") from error


def _validate_shapes(steps: Floats, scores: Floats, learning_rates: Floats, groups: Labels | None) -> None:
    if steps.ndim != 1 or not (np.isfinite(steps) & (steps >= 0)).all():
        raise SetupError("steps must be a one-dimensional array of finite numbers >= 0.")
    if scores.ndim not in (1, 2) or len(scores) != len(steps):
        raise SetupError(f"scores must have shape [{len(steps)}] or [{len(steps)}, items], got {list(scores.shape)}.")
    if learning_rates.shape != steps.shape:
        raise SetupError(f"learning_rates must have one value per step ({len(steps)}), got {learning_rates.size}.")
    if groups is not None and scores.shape[1:] != (len(groups),):
        raise SetupError(f"groups has {len(groups)} labels, not one per item of scores (shape {list(scores.shape)}).")


def _sum_by_group(residuals: Floats, groups: Labels | None) -> Floats:
    if groups is not None:
        codes = encode_groups(groups)
        order = np.argsort(codes, kind="stable")
        starts = np.unique(codes[order], return_index=True)[1]
        if len(starts) > 1:
            residuals = np.add.reduceat(residuals[:, order], starts, axis=1)
    group_count = residuals.shape[1]
    return residuals * float(np.sqrt(group_count / (group_count - 1)))
