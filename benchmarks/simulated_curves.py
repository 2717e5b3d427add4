"""Simulated training runs with a known true curve, scored on a fixed set of items."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

SHAPES = ("exponential", "power-law", "late-rising", "overfitting")
#: Held-out shapes, which were not used for tuning.
HELD_OUT_SHAPES = ("logarithmic", "slow start", "two rises", "flat")
LAST_STEP = 12_000
CHANCE = 0.25


class Run(NamedTuple):
    """One curve. `true_scores` are the population scores; `items` is `[evaluations, items]`, if known."""

    name: str
    steps: np.ndarray
    scores: np.ndarray
    true_scores: np.ndarray
    chance: float
    items: np.ndarray | None = None
    learning_rates: np.ndarray | None = None


def sample_true_curve(shape: str, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """Sample the parameters of a curve of this shape, and return it as a function of the step."""

    def sample_log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    amplitude = rng.uniform(0.15, 0.6)
    tau = sample_log_uniform(0.04, 0.35)
    shift = sample_log_uniform(0.01, 0.08)
    power = sample_log_uniform(0.3, 1.2)
    midpoint = rng.uniform(0.2, 0.6)
    width = midpoint * sample_log_uniform(0.08, 0.25)
    peak = rng.uniform(0.25, 0.6)
    decline = rng.uniform(0.1, 0.4)
    unit_curve = {
        "exponential": lambda progress: 1 - np.exp(-progress / tau),
        "power-law": lambda progress: 1 - (1 + progress / shift) ** -power,
        "late-rising": lambda progress: expit((progress - midpoint) / width),
        "overfitting": lambda progress: 1 - np.exp(-progress / (peak / 3)) - decline * np.clip(progress - peak, 0, 1),
        "logarithmic": lambda progress: np.log1p(progress / shift) / np.log1p(2 / shift),
        "slow start": lambda progress: np.exp(-5 * np.exp(-progress / tau)),
        "two rises": lambda progress: (
            0.7 * (1 - np.exp(-progress / (peak / 3))) + 0.3 * expit((progress - midpoint) / width)
        ),
        "flat": lambda progress: np.sign(progress),
    }[shape]
    return lambda steps: CHANCE + amplitude * unit_curve(np.asarray(steps) / LAST_STEP)


def simulate_item_scores(
    true_scores: np.ndarray, item_count: int, rng: np.random.Generator, persistence: float | None = None
) -> np.ndarray:
    """Sample a binary score for each evaluation and item.

    An item is correct if its difficulty is below the model's skill. The fraction `persistence` of the difficulty's
    variance is fixed per item; the rest is AR(1) noise across checkpoints. By default `persistence` is sampled from
    [0.5, 0.98], which flips about 30% to 7% of the items between checkpoints. The skill has its own noise.
    """
    persistence = rng.uniform(0.5, 0.98) if persistence is None else persistence
    autocorrelation = rng.uniform(0, 0.5)
    skill_noise = rng.uniform(0, 0.015)
    transient = rng.standard_normal((len(true_scores), item_count))
    for index in range(1, len(true_scores)):
        transient[index] = autocorrelation * transient[index - 1] + np.sqrt(1 - autocorrelation**2) * transient[index]
    difficulty = np.sqrt(persistence) * rng.standard_normal(item_count) + np.sqrt(1 - persistence) * transient
    skill = ndtri(true_scores) + skill_noise * rng.standard_normal(len(true_scores))
    return (difficulty < skill[:, None]).astype(float)


def simulate_runs(count: int, item_count: int, seed: int, shapes: Sequence[str] = SHAPES) -> list[Run]:
    """Simulate `count` runs, cycling through `shapes`, each with 24, 48 or 64 evaluations after step 0."""
    rng = np.random.default_rng([seed, item_count])
    runs = []
    for index in range(count):
        shape = shapes[index % len(shapes)]
        steps = np.linspace(0, LAST_STEP, rng.choice([24, 48, 64]) + 1).round()
        true_scores = sample_true_curve(shape, rng)(steps)
        scores = simulate_item_scores(true_scores, item_count, rng)
        runs.append(Run(shape, steps, scores.mean(axis=1), true_scores, CHANCE, scores))
    return runs
