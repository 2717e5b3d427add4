"""How often simulated judges are flagged: those with an injected bias, and an unbiased one over whole runs.

python -m benchmarks.judge_pitfalls [--runs 50]
"""

import argparse
import logging

from tests.support.simulated_judge import simulate_warning_kinds

BIASES = {
    "position": ("Position bias", [0.15, 0.3, 0.5]),
    "length": ("Length", [0.2, 0.4, 0.6]),
    "drift": ("Drift", [0.5, 0.75, 1.0]),
}
EVALUATIONS = 25

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    seeds = range(parser.parse_args().runs)
    logging.disable(logging.WARNING)
    for bias, (flag, sizes) in BIASES.items():
        for size in sizes:
            detected_count = sum(flag in simulate_warning_kinds(seed, **{bias: size}) for seed in seeds)
            print(f"{bias} of {size} grades: detected in {detected_count} of {len(seeds)} runs", flush=True)
    flagged = [flags for seed in seeds if (flags := simulate_warning_kinds(seed, EVALUATIONS))]
    print(f"unbiased: flagged at any of {EVALUATIONS} evaluations in {len(flagged)} of {len(seeds)} runs {flagged}")
