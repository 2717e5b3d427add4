import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from evalcallbacks.stats.correlation import estimate_pearson, estimate_spearman


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=4, max_size=60))
def test_correlations_match_numpy_and_scipy_on_grades_with_ties(pairs):
    first, second = zip(*pairs, strict=True)
    assume(len(set(first)) > 1 and len(set(second)) > 1)
    expected = stats.pearsonr(first, second)
    assume(abs(expected.statistic) < 0.999)
    assert estimate_pearson(first, second) == pytest.approx((expected.statistic, *expected.confidence_interval()))
    assert estimate_pearson(first, second).value == pytest.approx(np.corrcoef(first, second)[0, 1])
    ranks = [[sum((other < x) + (other == x) / 2 for other in grades) for x in grades] for grades in (first, second)]
    assert estimate_spearman(first, second).value == pytest.approx(np.corrcoef(ranks)[0, 1])


@pytest.mark.parametrize("correlation", [estimate_pearson, estimate_spearman])
def test_interval_covers_true_correlation_of_fifty_integer_grades(correlation):
    latent = np.random.default_rng(0).multivariate_normal([2.5, 2.5], [[1.2, 0.9], [0.9, 1.2]], (1000, 50))
    grades = latent.round().clip(0, 5)
    true_value = correlation(*grades.reshape(-1, 2).T).value
    estimates = [correlation(*sample.T) for sample in grades]
    assert 0.93 <= np.mean([low <= true_value <= high for _, low, high in estimates]) <= 0.98


def test_pairs_with_nan_are_dropped():
    assert estimate_pearson([1, 2, math.nan, 3, 5, 0], [2, 1, 0, 4, 5, math.nan]) == estimate_pearson(
        [1, 2, 3, 5], [2, 1, 4, 5]
    )


@pytest.mark.parametrize(("first", "second"), [([], []), ([1, 2, 3], [1, 2, 3]), ([3] * 9, range(9))])
def test_too_few_or_constant_grades_give_nan(first, second):
    assert math.isnan(estimate_pearson(first, second).value)
    assert math.isnan(estimate_spearman(first, second).value)
