"""Measures the CPU time of a verdict, and the update time and checkpoint size of a long run's curves.

OMP_NUM_THREADS=1 python -m benchmarks.verdict_cost
"""

import pickle
import time

import numpy as np

from benchmarks.simulated_curves import CHANCE, simulate_item_scores
from evalcallbacks import HellaSwagTiny, PassAtK, Probes, saturation
from evalcallbacks.schema import Estimate
from evalcallbacks.stats.saturation.curve import Curve


def measure_verdict_milliseconds(evaluation_count: int, item_count: int) -> float:
    steps = np.linspace(0, 12_000, evaluation_count)
    scores = simulate_item_scores(0.7 - 0.45 * np.exp(-steps / 2_000), item_count, np.random.default_rng(0))
    times = []
    for _ in range(15):
        start_time = time.process_time()
        saturation(steps, scores, last_step=20_000, chance=CHANCE)
        times.append(time.process_time() - start_time)
    return 1_000 * float(np.median(times))


def measure_long_run() -> None:
    """Use every metric of the built-in tasks with ungrouped items, which gives the largest state."""
    rng = np.random.default_rng(0)
    curves = []
    for task in (HellaSwagTiny(), Probes(), PassAtK()):
        for metric in task.metrics:
            rows = [{metric.name: rng.random(), str(metric.weight): 20} for _ in task.items]
            curves.append((Curve(metric), rows, metric is task.metrics[0]))
    for step in range(1, 1_001):
        start_time = time.process_time()
        for curve, rows, is_main in curves:
            curve.add(step, Estimate(rng.normal(0.5, 0.01), 0.4, 0.6), rows, 1e-3)
            if is_main and step % 50 == 0:
                curve.get_verdict(2_000)
        if step in (100, 1_000):
            elapsed = time.process_time() - start_time
            size = len(pickle.dumps([curve.state_dict() for curve, *_ in curves]))
            print(f"evaluation {step:,}: {1_000 * elapsed:.0f} ms, and {size / 1e6:.2f} MB for {len(curves)} curves")


if __name__ == "__main__":
    for evaluation_count, item_count in ((64, 1_000), (64, 10_000), (640, 1_000)):
        milliseconds = measure_verdict_milliseconds(evaluation_count, item_count)
        print(f"{evaluation_count} evaluations of {item_count:,} items: {milliseconds:.1f} ms")
    measure_long_run()
