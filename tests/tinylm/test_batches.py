"""The order of the training windows, within an epoch and across ranks."""

from itertools import islice

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from evalcallbacks.tinylm.data import WindowSampler

TOKENS = np.arange(203, dtype=np.uint16)


def take_inputs(iterator, count):
    return [batch[0] for batch in islice(iterator, count)]


def test_each_target_is_the_token_after_its_input():
    for inputs, targets in islice(WindowSampler(TOKENS, 10, seed=0).iter_batches(3, 0), 30):
        assert inputs.shape == (3, 10)
        assert torch.equal(targets, inputs + 1)


def test_an_epoch_covers_nearly_every_token_once_and_the_next_is_reshuffled():
    first, second = take_inputs(WindowSampler(TOKENS, 10, seed=0).iter_batches(19, 0), 2)
    assert len(first.unique()) == len(second.unique()) == 190
    assert not torch.equal(first[:, 0].argsort(), second[:, 0].argsort())


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 50))
def test_ranks_partition_the_same_order_from_any_start_index(world_size, batch_size, start_index):
    [all_windows] = take_inputs(WindowSampler(TOKENS, 10, seed=1).iter_batches(100, 0), 1)
    batches_by_rank = [
        take_inputs(WindowSampler(TOKENS, 10, seed=1).iter_batches(batch_size, start_index, rank, world_size), 3)
        for rank in range(world_size)
    ]
    interleaved = torch.cat([batch for step in zip(*batches_by_rank, strict=True) for batch in step])
    assert torch.equal(interleaved, all_windows[start_index : start_index + 3 * world_size * batch_size])
