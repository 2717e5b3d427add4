"""Synthetic learning curves with closed-form true values."""

import numpy as np
from scipy.special import ndtri

from evalcallbacks.schema import Metric
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.stats.saturation.curve import Curve

STEPS = np.arange(500, 8001, 500)
SATURATING_SCORES = 0.7 - 0.45 * np.exp(-STEPS / 1000)
LOGARITHMIC_SCORES = 0.25 + 0.05 * np.log2(STEPS / 250)
ACCURACY = Metric("accuracy", chance=0.25)
BITS = Metric("bits_per_byte", higher_is_better=False)
LOSS = {"higher_is_better": False, "relative": True}


def sample_item_scores(rates, items=500, seed=0):
    """Sample binary scores, `[evaluations, items]`. Item difficulty is strongly correlated across evaluations."""
    rng = np.random.default_rng(seed)
    difficulty = 0.96 * rng.standard_normal(items) + 0.28 * rng.standard_normal((len(rates), items))
    return (difficulty < ndtri(rates)[:, None]).astype(float)


def build_curve(metric, scores, steps=STEPS):
    """Build a curve from one score per step, or from one row of item scores per step."""
    curve = Curve(metric)
    for step, row in zip(steps, scores, strict=True):
        row = np.atleast_1d(row)
        curve.add(step, estimate_metric(metric, row), [{metric.name: score} for score in row.tolist()])
    return curve


def truncate_curve(curve, step):
    """Remove the evaluations after `step` in place, as restoring that step's checkpoint would."""
    state = curve.state_dict()
    state["points"] = [point for point in state["points"] if point[0] <= step]
    vars(curve).update(vars(Curve.from_state_dict(state)))
