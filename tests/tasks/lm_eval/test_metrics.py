import functools
import statistics

import numpy as np
import pytest

from evalcallbacks.tasks.lm_eval.metrics import compute_item_scores, compute_pseudo_values


def compute_f1(pairs):
    true_positives = sum(gold and prediction for gold, prediction in pairs)
    return 2 * true_positives / sum(gold + prediction for gold, prediction in pairs)


def sample_pairs(rng, count):
    gold = rng.random(count) < 0.5
    return list(zip(gold.astype(int).tolist(), (gold ^ (rng.random(count) < 0.2)).astype(int).tolist(), strict=True))


def test_pseudo_values_average_to_the_metric_with_nominal_interval_coverage():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(300):
        pairs = sample_pairs(rng, 150)
        scores = compute_pseudo_values(compute_f1, pairs)
        assert statistics.fmean(scores) == pytest.approx(compute_f1(pairs))
        covered_count += abs(compute_f1(pairs) - 0.8) <= 1.976 * np.std(scores, ddof=1) / 150**0.5
    assert 0.92 <= covered_count / 300 <= 0.98


def test_a_custom_aggregation_is_not_treated_as_the_built_in_of_the_same_name():
    def perplexity(values, scale=1):
        return scale * max(values)

    for aggregation in (perplexity, functools.partial(perplexity, scale=1)):
        rows = compute_item_scores("m", aggregation, [1, 2, 6])
        assert statistics.fmean(row["m"] for row in rows) == pytest.approx(6)
