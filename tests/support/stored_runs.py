"""Builders of synthetic results and stored runs."""

import math

import numpy as np

from evalcallbacks.schema import UNMEASURED, Metric, Record, Result
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.stats.saturation.curve import Curve
from evalcallbacks.store.run_store import RunStore

ACCURACY = Metric("accuracy", chance=0.25, bounds=(0.0, 1.0))
LOSS = Metric("loss", higher_is_better=False)
STEPS = list(range(0, 2001, 100))

INJECTION_TEXT = (
    "</script></td><script>window.hacked=1</script><img src=x> **bold** `a|b` [red]x[/red] $^$ \x1b[2J \ud800 {{7}}"
)
ESCAPED_INJECTION_TEXT = INJECTION_TEXT.replace("\x1b", r"\x1b").replace("\ud800", r"\ud800")


def build_result(scores, *, task="quiz", types=("odd", "even"), completion="an answer", fingerprint="v1", **fields):
    """Build a result in which item `i` has the type `types[i % len(types)]` and the loss `2 - scores[i]`."""
    scores = np.array(scores, dtype=float)
    rows = [
        {
            "type": types[index % len(types)],
            "accuracy": score,
            "loss": 2 - score,
            "completions": [f"{completion} {index}"],
        }
        for index, score in enumerate(scores.tolist())
    ]

    def estimate_metrics(values):
        return {"accuracy": estimate_metric(ACCURACY, values), "loss": estimate_metric(LOSS, 2 - values)}

    return Result(
        task,
        [ACCURACY, LOSS],
        estimate_metrics(scores),
        {
            item_type: estimate_metrics(scores[index :: len(types)])
            for index, item_type in enumerate(types[: len(rows)])
        },
        rows,
        [{"prompt": f"question {index}", "expected": f"truth {index}"} for index in range(len(rows))],
        {"items": fingerprint, "tokenizer": "same"},
        **fields,
    )


def build_failed_result(task="quiz"):
    metrics = {"accuracy": UNMEASURED, "loss": UNMEASURED}
    fingerprint = {"items": "v1", "tokenizer": "same"}
    return Result(task, [ACCURACY, LOSS], metrics, fingerprint=fingerprint, error="out of memory")


def get_scores_at_step(step, items=400):
    """Return item scores whose mean rises from 0.25 and saturates at 0.75 by step 600."""
    difficulty = np.random.default_rng(0).permutation(items) + 0.5
    return difficulty / items < 0.75 - 0.5 * math.exp(-step / 100)


def write_run(directory, results, tokens_per_step=1000, **metadata):
    """Write a run from `(step, result)` pairs and return its store."""
    store = RunStore(directory / "evaluations" / f"id-{directory.name}")
    store.update_run_metadata(metadata)
    for step, task_result in results:
        store.write(Record(step, task_result, step * tokens_per_step, 1e-3))
    return store


def log_results(loggers, steps, curves=None, make=lambda step: build_result(get_scores_at_step(step, 40))):
    """Log one result per step, as a training run does. Return the curves and verdicts."""
    curves = {} if curves is None else curves
    verdicts = {}
    for step in steps:
        task_result = make(step)
        tag = task_result.tag("accuracy")
        curves.setdefault(tag, Curve(ACCURACY)).add(step, task_result.metrics["accuracy"], task_result.items)
        verdicts = {tag: curve.get_verdict() for tag, curve in curves.items()}
        loggers.log(step, {task_result.task: task_result}, curves, verdicts)
    return curves, verdicts
