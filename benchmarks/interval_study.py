"""Measures the coverage of the 95% intervals, averaged over true rates from 0.1 to 0.9.

python -m benchmarks.interval_study
"""

from collections.abc import Callable

import numpy as np

from evalcallbacks.schema import Estimate, Metric
from evalcallbacks.stats.intervals import compute_pass_at_k, estimate_metric, estimate_paired_difference

RATE = Metric("rate", bounds=(0, 1))
PASS_AT_5 = np.array([compute_pass_at_k(10, pass_count, 5) for pass_count in range(11)])
Trial = Callable[[float, int, np.random.Generator], tuple[Estimate, float]]


def simulate_binary_scores(rate, item_count, rng):
    return estimate_metric(RATE, rng.random(item_count) < rate), rate


def simulate_grouped_scores(rate, item_count, rng):
    latent_rates = rng.beta(2 * rate, 2 * (1 - rate), item_count // 4).repeat(4)
    return estimate_metric(RATE, rng.random(item_count) < latent_rates, groups=np.arange(item_count) // 4), rate


def simulate_pass_at_5(rate, item_count, rng):
    # If each sample passes with probability Beta(1, b), five samples all fail with probability b / (b + 5).
    latent_rates = rng.beta(1, 5 * (1 - rate) / rate, item_count)
    return estimate_metric(RATE, PASS_AT_5[rng.binomial(10, latent_rates)]), rate


def simulate_weighted_loss(rate, item_count, rng):
    loss = Metric("bits_per_byte", higher_is_better=False, weight="bytes")
    return estimate_metric(loss, rng.gamma(4, rate, item_count), weights=rng.integers(5, 80, item_count)), 4 * rate


def simulate_paired_difference(rate, item_count, rng):
    difficulty = rng.random(item_count)
    later_difficulty = np.where(rng.random(item_count) < 0.3, rng.random(item_count), difficulty)
    return estimate_paired_difference(RATE, difficulty < rate, later_difficulty < rate + 0.03), 0.03


TRIALS: dict[str, Trial] = {
    "binary scores": simulate_binary_scores,
    "correlated groups of four": simulate_grouped_scores,
    "pass@5 from 10 samples": simulate_pass_at_5,
    "loss, weighted by bytes": simulate_weighted_loss,
    "paired difference": simulate_paired_difference,
}


def measure_coverage(trial: Trial, item_count: int, trial_count: int) -> float:
    rng = np.random.default_rng(item_count)
    outcomes = (trial(rate, item_count, rng) for rate in np.linspace(0.1, 0.9, trial_count))
    return float(np.mean([estimate.low <= true_value <= estimate.high for estimate, true_value in outcomes]))


def main() -> None:
    sizes = (100, 500, 2_000)
    print("| Scores |", *(f"{item_count:,} items |" for item_count in sizes))
    print("|---" * (len(sizes) + 1) + "|")
    for name, trial in TRIALS.items():
        print(f"| {name} |", *(f"{measure_coverage(trial, item_count, 5_000):.1%} |" for item_count in sizes))


if __name__ == "__main__":
    main()
