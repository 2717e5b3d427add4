"""Replays real and simulated runs, and compares false stops and saved steps with Lightning's `EarlyStopping`.

    EVALCALLBACKS_DATA=data python -m benchmarks.stopping_study [--half tuning] [--runs 300] [--extras]

A rule is applied after each evaluation, and the run ends at its first stop. A stop is false if the true curve later
gains more than 0.02, and a false stop counts as saving no steps. The constants of `saturation` were tuned on the runs
of `--half tuning`.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.recorded_curves import load_olmo_ladder, load_pythia
from benchmarks.simulated_curves import HELD_OUT_SHAPES, Run, simulate_runs
from evalcallbacks.stats.saturation.classification import saturation

MIN_GAIN = 0.02
Rule = Callable[[Run], int | None]


def compute_remaining_gain(run: Run) -> np.ndarray:
    return np.maximum.accumulate(run.true_scores[::-1])[::-1] - run.true_scores


def find_oracle_stop(run: Run) -> int:
    return int(np.argmax(compute_remaining_gain(run) <= MIN_GAIN))


def find_early_stopping_stop(run: Run, patience: int) -> int | None:
    """Apply the rule of `EarlyStopping(mode="max", patience=patience)`: stop after that many non-improvements."""
    best_index = 0
    for index, score in enumerate(run.scores):
        if score > run.scores[best_index]:
            best_index = index
        elif index - best_index >= patience:
            return index
    return None


def find_first_stop(run: Run, extras: bool = False) -> int | None:
    """Return the index of the first stop. `extras` also passes item scores and learning rates, if available."""
    scores = run.items if extras and run.items is not None else run.scores
    for count in range(1, len(run.steps)):
        rates = run.learning_rates[:count] if extras and run.learning_rates is not None else None
        steps = run.steps[:count]
        if saturation(steps, scores[:count], last_step=run.steps[-1], chance=run.chance, learning_rates=rates).stop:
            return count - 1
    return None


def evaluate_rule(rule: Rule, runs: list[Run]) -> tuple[float, float]:
    """Return the false stop rate and the mean fraction of steps saved."""
    stops = [(run, stop) for run in runs if (stop := rule(run)) is not None]
    saved = [
        1 - run.steps[stop] / run.steps[-1] for run, stop in stops if compute_remaining_gain(run)[stop] <= MIN_GAIN
    ]
    return (len(stops) - len(saved)) / len(runs), sum(saved) / len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half", choices=["tuning", "report"], default="report")
    parser.add_argument("--runs", type=int, default=300, help="simulated runs in each column")
    parser.add_argument("--extras", action="store_true", help="add a row with item scores and learning rates")
    parser.add_argument("--other-shapes", action="store_true", help="simulate shapes that were not used for tuning")
    options = parser.parse_args()
    half = int(options.half == "report")
    shapes = {"shapes": HELD_OUT_SHAPES} if options.other_shapes else {}
    columns = {} if options.other_shapes else {"Pythia": load_pythia(half), "OLMo ladder": load_olmo_ladder(half)}
    columns |= {
        f"simulated, {items} items": simulate_runs(options.runs, items, 2 * half, **shapes) for items in (100, 500)
    }
    rules: dict[str, Rule] = {
        f"`EarlyStopping`, patience {patience}": partial(find_early_stopping_stop, patience=patience)
        for patience in (3, 6, 12, 30)
    }
    rules["`saturation`"] = find_first_stop
    if options.extras:
        rules["the same, with items or learning rates"] = partial(find_first_stop, extras=True)
    rules["oracle"] = find_oracle_stop

    print(
        "| False stops / steps saved |", *(f"{name} ({len(runs)}) |" for name, runs in columns.items()), "mean saved |"
    )
    print("|---" * (len(columns) + 2) + "|")
    for name, rule in rules.items():
        outcomes = [evaluate_rule(rule, runs) for runs in columns.values()]
        cells = (f"{false_stop_rate:.1%} / {saved:.1%} |" for false_stop_rate, saved in outcomes)
        print(f"| {name} |", *cells, f"{np.mean(outcomes, axis=0)[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
