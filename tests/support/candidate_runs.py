"""Builds synthetic stored runs with all the results that `gate` and `rate` read."""

from dataclasses import replace

import numpy as np

from evalcallbacks.audit.ratings import open_ratings
from evalcallbacks.schema import Metric, Result
from evalcallbacks.stats.intervals import estimate_metric
from evalcallbacks.tasks.judge.prompt import STORY_RUBRIC
from tests.support.stored_runs import write_run

PERPLEXITY = Metric("perplexity", higher_is_better=False, geometric=True)
STEP = 1000


def build_result(task, metrics, scores, *, types=(), texts=None):
    """Build a result in which every metric has the same scores. Item `n` has the type `types[n % len(types)]`."""
    scores = np.array(scores, dtype=float)
    texts = texts or [f" answer {n}" for n in range(len(scores))]
    rows = [
        {metric.name: score for metric in metrics} | {"completions": [text]}
        for score, text in zip(scores.tolist(), texts, strict=True)
    ]
    for n, row in enumerate(rows if types else ()):
        row["type"] = types[n % len(types)]

    def estimate_metrics(values):
        return {metric.name: estimate_metric(metric, values) for metric in metrics}

    by_type = {item_type: estimate_metrics(scores[index :: len(types)]) for index, item_type in enumerate(types)}
    questions = [{"prompt": f"Prompt {n}"} for n in range(len(rows))]
    return Result(task, metrics, estimate_metrics(scores), by_type, rows, questions, {"items": task})


def build_rate_result(task, metric, rate, count=400, **options):
    """Build a result with exactly this pass rate. An item that passes at one rate passes at all higher rates."""
    passed = np.random.default_rng(0).permutation(count) < round(rate * count)
    return build_result(task, [Metric(metric, chance=0.0, bounds=(0.0, 1.0))], passed, **options)


def build_perplexity_result(task, value):
    """Build a result whose geometric mean over documents is exactly `value`."""
    task_result = build_result(task, [PERPLEXITY], value * np.exp(np.linspace(-0.5, 0.5, 40)))
    return replace(task_result, fingerprint={"task": "Perplexity"})


def build_judge_result(step, grades=None, texts=None):
    """Build a judge result in which each completion ends with its grade, for `extract_grade`."""
    grades = [3 + n % 3 for n in range(100)] if grades is None else grades
    texts = texts or [f" Take {n + step}, worth {grade}" for n, grade in enumerate(grades)]
    metrics = [Metric(axis, bounds=(0.0, 5.0), max_missing=0.2) for axis in STORY_RUBRIC]
    task_result = build_result("judge", metrics, grades, texts=texts)
    return replace(
        task_result, fingerprint={"task": "Judge", "judge": "a judge"}, details={"rubric": STORY_RUBRIC, "dollars": 0.5}
    )


def extract_grade(completion):
    return float(completion.split()[-1])


def store_candidate_run(
    directory, *, accuracy=0.8, perplexity=10.0, out_of_domain=50.0, leaked=0, rated=50, **overrides
):
    """Store a run that passes every check at `STEP`. `overrides` replace a task's result, or remove it with None."""
    results = {
        "held_out": build_perplexity_result("held_out", perplexity),
        "out_of_domain": build_perplexity_result("out_of_domain", out_of_domain),
        "hellaswag_tiny": build_rate_result("hellaswag_tiny", "accuracy", accuracy),
        "probes": build_rate_result("probes", "pass_rate", accuracy, types=("need", "feeling")),
        "pass_at_5": build_rate_result("pass_at_5", "pass_rate", accuracy),
        "judge": build_judge_result(STEP),
    } | overrides
    entry = {"text": "train.txt", "items": 400, "leaked": list(range(leaked or 0)), "short": 0}
    contamination = {} if leaked is None else dict.fromkeys(["hellaswag_tiny", "probes", "pass_at_5"], entry)
    store = write_run(
        directory, [(STEP, task_result) for task_result in results.values() if task_result], contamination=contamination
    )
    if rated:
        ratings = open_ratings(store)
        ratings.save_grades(
            None,
            {sample.id: {"score": extract_grade(sample.completion)} for sample in ratings.select_samples(rated)},
            "a test",
        )
    return store
