import itertools

import pytest

from evalcallbacks.errors import SetupError
from evalcallbacks.stats.intervals import compute_pass_at_k


@pytest.mark.parametrize("sample_count", range(1, 11))
def test_pass_at_k_matches_enumeration_of_all_subsets(sample_count):
    for pass_count, k in itertools.product(range(sample_count + 1), range(1, sample_count + 1)):
        outcomes = [
            any(subset)
            for subset in itertools.combinations([True] * pass_count + [False] * (sample_count - pass_count), k)
        ]
        assert compute_pass_at_k(sample_count, pass_count, k) == pytest.approx(sum(outcomes) / len(outcomes))


def test_large_sample_count_does_not_overflow():
    assert compute_pass_at_k(sample_count=4_000, pass_count=1, k=2_000) == pytest.approx(0.5)


@pytest.mark.parametrize("k", [0, 11])
def test_k_out_of_range_raises(k):
    with pytest.raises(SetupError, match=f"k must be .* got {k}"):
        compute_pass_at_k(10, 3, k)
