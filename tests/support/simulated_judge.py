"""Simulated judges with configurable biases. Each simulated completion starts with its true quality."""

import zlib
from collections import Counter

import numpy as np

from evalcallbacks.tasks.judge.grading import TEST_COMPLETION
from evalcallbacks.tasks.judge.task import Judge
from tests.support.judging import build_prompts, get_warning_kinds, run_judge, start_judge

#: The standard deviations of true quality and of the judge's per-request noise, in grades.
QUALITY_STD = 0.8
NOISE_STD = 0.4
MEAN_LENGTH = 400
LENGTH_STD = 100


def get_true_quality(completion):
    """Parse the quality from `completion`. The completion of the test request has none."""
    return 0.0 if completion == TEST_COMPLETION else float(completion.split()[0])


class SimulatedJudge:
    """Biases are in grades: `position` for the first completion, `length` per standard deviation, `drift` for all."""

    def __init__(self, seed, position=0.0, length=0.0, drift=0.0):
        self.seed = seed
        self.request_counts = Counter()
        self.position = position
        self.length = length
        self.drift = drift

    def __call__(self, question):
        rng = self._create_rng(question)
        scores = [self._sample_score(text, rng) for text in question.completions]
        if len(scores) == 2:
            margin = scores[0] + self.position - scores[1]
            return "tie" if abs(margin) < 0.2 else "first" if margin > 0 else "second"
        grades = scores[0] + self.drift + rng.normal(0, NOISE_STD, len(question.rubric))
        return dict(zip(question.rubric, grades.round().clip(0, 5), strict=True))

    def _create_rng(self, question):
        """Seed by question: requests are shuffled, so a shared generator would not be reproducible."""
        key = zlib.crc32(question.material.encode())
        self.request_counts[key] += 1
        return np.random.default_rng([self.seed, 1, key, self.request_counts[key]])

    def _sample_score(self, text, rng):
        length_bias = self.length * (len(text) - MEAN_LENGTH) / LENGTH_STD
        return get_true_quality(text) + length_bias + rng.normal(0, NOISE_STD)


def create_completion_function(seed, step, quality=2.5, length=MEAN_LENGTH):
    def complete(index):
        rng = np.random.default_rng([seed, 2, step, index])
        return f" {rng.normal(quality, QUALITY_STD):.3f} ".ljust(int(rng.normal(length, LENGTH_STD)), "x")

    return complete


def start_function_judge(grader, count=100, **options):
    return start_judge(Judge(build_prompts(count), grader=grader, background=False, **options))


def simulate_warning_kinds(seed, evaluation_count=2, drift=0.0, **biases):
    """Return the kinds of warning over one simulated run. `drift` applies after the first evaluation."""
    grader = SimulatedJudge(seed, **biases)
    judge = start_function_judge(grader, against=0)
    warning_kinds = set()
    for step in range(evaluation_count):
        warning_kinds |= get_warning_kinds(run_judge(judge, create_completion_function(seed, step), step))
        grader.drift = drift
    return warning_kinds
