"""Training time with a background judge: the real client against a loopback server whose replies take 0 s or 2 s.

python -m benchmarks.judge_speed [--steps 1000]
"""

import argparse
import contextlib
import io
import logging
import tempfile
import time

from evalcallbacks import BenchmarkCallback
from tests.support.anthropic_server import build_grade_response, serve_mock_api
from tests.support.lightning_runs import Module, StepActionCallback, build_gpt, fit, have_equal_weights
from tests.support.tiny_models import build_tiny_tokenizer


def train(steps, delay):
    """The weights, the seconds from the first step to the last, and the seconds until step 0 had its grades."""
    times, graded = {}, {}

    def record_grades(step, results):
        graded[step] = time.perf_counter(), sum("missing" not in item for item in results["judge"].items)

    timers = [
        StepActionCallback(step, lambda _, step=step: times.update({step: time.perf_counter()}))
        for step in (0, steps - 1)
    ]
    with serve_mock_api() as api, tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        api.reply = lambda request: api.hang(delay) or build_grade_response(request)
        judging = (
            []
            if delay is None
            else [
                BenchmarkCallback(build_tiny_tokenizer(), [api.create_judge()], steps=[steps], on_result=record_grades)
            ]
        )
        module = Module(build_gpt(width=64, layers=2, block_size=256, dropout=0.1), rate=1e-3)
        fit(directory, *judging, *timers, module=module, max_steps=steps)
    arrival = f"{graded[0][1]} grades after {graded[0][0] - times[0]:.1f} s" if graded else ""
    return module.state_dict(), times[steps - 1] - times[0], arrival


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    logging.disable(logging.WARNING)
    train(20, None)  # The first run of a process is slower.
    runs = {name: train(steps, delay) for name, delay in {"no judge": None, "instant": 0.0, "2 s": 2.0}.items()}
    for name, (weights, seconds, arrival) in runs.items():
        ratio, has_equal_weights = seconds / runs["instant"][1], have_equal_weights(weights, runs["no judge"][0])
        print(
            f"{name:<9} training {seconds:5.1f} s ({ratio:.2f}x instant)  same weights: {has_equal_weights}  {arrival}"
        )
