"""Loads recorded training runs from the data directory: Pythia, the OLMo ladder, and three small story models."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.public_data import get_data_directory
from benchmarks.simulated_curves import Run
from evalcallbacks.schema import Metric
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.stats.saturation.curve import Curve

SCHEDULES = ("constant", "cosine", "wsd")


def get_curves_directory() -> Path:
    return get_data_directory() / "curves"


def compute_moving_average(scores: np.ndarray) -> np.ndarray:
    """Average over a window of three points, or two at the endpoints."""
    window = np.ones(3)
    return np.convolve(scores, window, "same") / np.convolve(np.ones(len(scores)), window, "same")


def load_runs(file: str, column: str, half: int | None, first_step: int = 0) -> list[Run]:
    """Load the curves that exceed chance by 0.05. `half` (0 or 1) selects every other run, sorted by name."""
    curves = defaultdict(list)
    with (get_curves_directory() / file).open(newline="") as lines:
        for row in csv.DictReader(lines):
            if int(row["step"]) >= first_step:
                curves[row["run"], row["benchmark"]].append(row)
    names = sorted({name for name, _ in curves})
    runs = []
    for (name, benchmark), rows in sorted(curves.items()):
        steps, scores, chance, rates = (
            np.array([float(row.get(key) or "nan") for row in rows])
            for key in ("step", column, "chance", "learning_rate")
        )
        true_scores = compute_moving_average(scores)
        if half in (None, names.index(name) % 2) and true_scores.max() > chance[0] + 0.05:
            runs.append(Run(f"{name} {benchmark}", steps, scores, true_scores, chance[0], learning_rates=rates))
    return runs


def load_pythia(half: int | None) -> list[Run]:
    return load_runs("pythia.csv", "value", half, first_step=1_000)


def load_olmo_ladder(half: int | None) -> list[Run]:
    return load_runs("olmo_ladder.csv", "accuracy", half)


def replay_story_run(schedule: str) -> Iterator[tuple[int, dict[str, Curve]]]:
    """Yield each step of a story model's run with its curves up to that step."""
    run = dict(np.load(get_curves_directory() / f"tinystories_{schedule}.npz"))
    byte_counts = run["bytes"][:, 0]
    accuracy = Metric("accuracy", chance=0.25)
    bits = Metric("bits_per_byte", higher_is_better=False, weight="bytes")
    curves = {f"stories/{metric.name}": Curve(metric) for metric in (accuracy, bits)}
    for step, logprobs, rate in zip(run["step"], run["logprob"], run["learning_rate"], strict=True):
        correct = (logprobs / run["tokens"]).argmax(axis=1) == 0
        bits_per_byte = -logprobs[:, 0] / np.log(2) / byte_counts
        rows = [
            dict(zip(("accuracy", "bits_per_byte", "bytes"), row, strict=True))
            for row in zip(correct, bits_per_byte, byte_counts, strict=True)
        ]
        curves["stories/accuracy"].add(step, estimate_metric(accuracy, correct), rows, rate)
        curves["stories/bits_per_byte"].add(step, estimate_metric(bits, bits_per_byte, weights=byte_counts), rows, rate)
        yield int(step), curves
