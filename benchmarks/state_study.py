"""Measures how often `state` is conclusive, and how often it is wrong, given only steps 4,000, 8,000 and 12,000.

    python -m benchmarks.state_study [--half tuning] [--items 500]

The reference is the true curve's gain from step 12,000 to 24,000. `saturated` is wrong if it is at least 0.02, and
`rising` is wrong otherwise. The last column accepts `rising` for a curve that gained 0.02 since step 6,000.
"""

import argparse

import numpy as np

from benchmarks.simulated_curves import CHANCE, LAST_STEP, SHAPES, sample_true_curve, simulate_item_scores
from evalcallbacks.stats.saturation.classification import saturation

STEPS = np.array([4_000, 8_000, 12_000])
MIN_GAIN = 0.02


def simulate_trial(shape: str, item_count: int, rng: np.random.Generator) -> list[bool]:
    curve = sample_true_curve(shape, rng)
    verdict = saturation(STEPS, simulate_item_scores(curve(STEPS), item_count, rng), chance=CHANCE)
    previous, current, doubled = curve(LAST_STEP * np.array([0.5, 1, 2]))
    is_wrong = {
        "saturated": doubled - current >= MIN_GAIN,
        "rising": doubled - current < MIN_GAIN,
        "falling": current >= curve(STEPS).max(),
        "at_chance": current > CHANCE + 0.05,
    }.get(verdict.state, False)
    has_recent_gain = verdict.state == "rising" and current - previous >= MIN_GAIN
    covered = verdict.gain_per_doubling.low <= doubled - current <= verdict.gain_per_doubling.high
    return [verdict.state != "too_noisy", covered, is_wrong, is_wrong and not has_recent_gain]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--items", type=int, default=500)
    parser.add_argument("--runs", type=int, default=1_000, help="runs per shape")
    options = parser.parse_args()
    rng = np.random.default_rng(2 * (options.half == "held-out"))

    def measure_rates(shape: str) -> np.ndarray:
        return np.mean([simulate_trial(shape, options.items, rng) for _ in range(options.runs)], axis=0)

    rows = {shape: measure_rates(shape) for shape in SHAPES}
    rows["**mean of the four**"] = np.mean(list(rows.values()), axis=0)
    rows |= {shape: measure_rates(shape) for shape in ("logarithmic", "flat")}
    print("| Shape | conclusive | interval coverage | error rate | error rate, excluding recent gains |")
    print("|---|---|---|---|---|")
    for shape, row in rows.items():
        print(f"| {shape} |", *(f"{rate:.1%} |" for rate in row))


if __name__ == "__main__":
    main()
