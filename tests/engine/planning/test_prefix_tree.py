from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Span, get_common_prefix_length

# 1 and 257 have the same first byte, but are different tokens.
sequences = st.lists(st.sampled_from([0, 1, 257]), max_size=6)


def count_equal_prefixes(first, second):
    return sum(first[:end] == second[:end] for end in range(1, min(len(first), len(second)) + 1))


@given(sequences, sequences)
def test_the_common_prefix_length_matches_a_brute_force_count(first, second):
    assert get_common_prefix_length(first, second) == count_equal_prefixes(first, second)


@given(st.lists(sequences, max_size=6))
def test_shared_lengths_count_the_tokens_in_common_with_the_previous_span(inputs):
    tree = PrefixTree([Span(np.array([*ids, 9], dtype=np.int32), 1) for ids in inputs], range(len(inputs)))
    ordered = [[], *(span.tokens[:-1].tolist() for span in tree.spans)]
    assert tree.shared_lengths.tolist() == [count_equal_prefixes(*pair) for pair in pairwise(ordered)]
