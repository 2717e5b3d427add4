"""Samples tokens by inverse CDF, with counter-based random numbers that do not depend on batching."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evalcallbacks.engine.planning.prefix_tree import Indices

#: A cumulative sum is slow, so above these vocabulary sizes a block is sampled first, and then a token within it.
_MAX_CPU_SCAN = 512
_MAX_ACCELERATOR_SCAN = 8192
_BLOCK_SIZE = 128
#: Dividing by this power of two is exact, and leaves probability on the highest logits only. With the lowest random
#: number, sampling then returns the argmax, so that greedy and sampled rows can share a batch.
GREEDY_TEMPERATURE = 2.0**-60
MIN_UNIFORM = 2.0**-24


def generate_uniforms(
    seeds: int | NDArray[np.uint64], items: Indices, samples: Indices, positions: Indices
) -> NDArray[np.float32]:
    """Return one deterministic number in (0, 1] for each element of the broadcast arguments."""
    state = np.array(seeds, dtype=np.uint64, ndmin=1)
    for counter in (np.zeros(1), items, samples, positions):
        state = _split_mix(state + counter.astype(np.uint64))
    return (((state >> np.uint64(40)) + np.uint64(1)) * MIN_UNIFORM).astype(np.float32)


def sample_tokens(
    logits: Tensor, uniforms: Tensor, temperatures: Tensor | None, top_k: int | None, *, launch_bound: bool = False
) -> tuple[Tensor, Tensor]:
    """Sample one token per entry of `uniforms`, `[rows, samples]`. `logits` is overwritten.

    Args:
        temperatures: fp32, `[rows, 1]`. None selects the argmax of every row.
        launch_bound: Minimize the operator count rather than arithmetic and allocations, for an accelerator.

    Returns:
        The tokens, and values that are finite only if the distributions are valid.
    """
    if temperatures is None:
        max_logits, argmax = logits.max(1, keepdim=True)
        return argmax.expand_as(uniforms), max_logits
    if top_k is not None and top_k < logits.shape[1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if launch_bound:
        weights = (logits / temperatures).softmax(1, dtype=torch.float32)
    else:
        weights = logits.float()
        weights.sub_(weights.amax(1, keepdim=True)).div_(temperatures).exp_()
    size = weights.shape[1]
    if size <= (_MAX_ACCELERATOR_SCAN if launch_bound else _MAX_CPU_SCAN):
        return _invert_cdf(weights.cumsum(1), uniforms)
    full_size = size - size % _BLOCK_SIZE
    block_weights = weights[:, :full_size].unflatten(1, (-1, _BLOCK_SIZE)).sum(2)
    if full_size < size:
        block_weights = torch.cat([block_weights, weights[:, full_size:].sum(1, keepdim=True)], dim=1)
    cdf = block_weights.cumsum(1)
    blocks, quantiles = _invert_cdf(cdf, uniforms)
    within_block = (quantiles - cdf.gather(1, blocks)).div_(block_weights.gather(1, blocks)).add_(1)
    columns = torch.arange(_BLOCK_SIZE, device=blocks.device).add(blocks[..., None], alpha=_BLOCK_SIZE)
    token_weights = weights.gather(1, columns.clamp(max=size - 1).flatten(1)).view_as(columns)
    if full_size < size:
        token_weights *= columns < size
    offsets, _ = _invert_cdf(token_weights.cumsum(2), within_block.clamp_(MIN_UNIFORM, 1)[..., None])
    return offsets[..., 0].add_(blocks, alpha=_BLOCK_SIZE).clamp_(max=size - 1), quantiles


def _invert_cdf(cdf: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first index at which the unnormalized `cdf` reaches each fraction of its total, and that value."""
    quantiles = fractions * cdf[..., -1:]
    return torch.searchsorted(cdf, quantiles).clamp_(max=cdf.shape[-1] - 1), quantiles


def _split_mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply one step of SplitMix64, which decorrelates consecutive inputs."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
