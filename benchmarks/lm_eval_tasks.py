"""Runs standard benchmarks through `LMEval` and through lm-eval by itself, and compares their metrics and time.

    EVALCALLBACKS_DATA=data OMP_NUM_THREADS=1 python -m benchmarks.lm_eval_tasks [TASK ...] [--items 200]

Each side is timed in process CPU time, from the task's name to its metrics, on a model that is already loaded. The
time of `LMEval` includes building the prompts and the full parity check, as in a run's first evaluation.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time
from pathlib import Path

from benchmarks.public_data import get_data_directory
from evalcallbacks import LMEval
from tests.support.lm_eval_peer import CASES, build_local_overrides, load_model, run_evalcallbacks, run_lm_eval


def measure_cpu_seconds(work, *args):
    with contextlib.redirect_stderr(io.StringIO()):
        start = time.process_time()
        return work(*args), time.process_time() - start


def compare(name: str, overrides: dict, batch_sizes: list[int]) -> None:
    case = CASES[name]
    load_model(case.model)
    measure_cpu_seconds(
        lambda: LMEval(case.task, overrides=overrides, limit=1)
    )  # indexes lm-eval and caches the file, for both
    result, seconds = measure_cpu_seconds(run_evalcallbacks, case, overrides)
    runs = {size: measure_cpu_seconds(run_lm_eval, case, overrides, size) for size in batch_sizes}
    (metrics, outputs), best = min(runs.values(), key=lambda run: run[1])
    print(f"{name}, {len(result.items)} items: {seconds:.1f} s, {best / seconds:.2f}x as fast as lm-eval")
    print("  lm-eval by batch size:", ", ".join(f"{size}: {run[1]:.1f} s" for size, run in runs.items()))
    for metric, value in metrics.items():
        print(f"  {metric}: {result.metrics[metric].value:.4f}, lm-eval {value:.4f}")
    pairs = list(zip(result.items, outputs, strict=True))
    if "completions" in result.items[0]:
        print(f"  equal completions: {sum(row['completions'] == texts for row, texts in pairs)}", flush=True)
    else:
        gap = max(abs(a - b) for row, logprobs in pairs for a, b in zip(row["logprobs"], logprobs, strict=True))
        print(f"  largest difference in a log-probability: {gap:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32], help="lm-eval's best one counts")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.tasks:
        with tempfile.TemporaryDirectory() as directory:
            compare(
                name,
                build_local_overrides(CASES[name], get_data_directory(), options.items, Path(directory)),
                options.batch_sizes,
            )


if __name__ == "__main__":
    main()
