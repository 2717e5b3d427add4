"""Sums the log-probabilities of each request over planned batches, with one host synchronization at the end."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evalcallbacks.engine.backends.base import Backend, get_even_chunk_size
from evalcallbacks.engine.model.lm_head import Logits
from evalcallbacks.engine.planning.batches import Batch
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.scoring.reduction import Reduction

#: Scores stay on the device until there are this many.
_MAX_PENDING_SCORES = 1 << 20


def score_batches(
    backend: Backend,
    plan: Sequence[Batch],
    request_count: int,
    limits: BatchLimits,
    reduce: Reduction,
    progress: Callable[[float], None],
) -> NDArray[np.float64]:
    """Return `[2, request_count]`: the summed log-probabilities, and how many tokens were not the argmax."""
    totals = np.zeros((2, request_count))
    compute_logits = backend.build_scorer(limits)
    pending: list[Tensor] = []
    request_indices = []
    for batch_count, planned in enumerate(plan, 1):
        batch = planned.to(backend.model.device)
        pending.append(_score_batch(compute_logits(batch), batch, backend.model.vocab_size, limits, reduce))
        request_indices.append(batch.request_indices)
        if batch_count == len(plan) or len(request_indices) * limits.max_tokens > _MAX_PENDING_SCORES:
            for total, values in zip(totals, torch.cat(pending, dim=1).cpu().numpy(), strict=True):
                total += np.bincount(np.concatenate(request_indices), values, request_count)
            pending = []
            request_indices = []
        progress(batch_count / len(plan))
    return totals


def _score_batch(logits: Logits, batch: Batch, vocab_size: int, limits: BatchLimits, reduce: Reduction) -> Tensor:
    """Return `[2, targets]`: each target's log-probability, and whether it is not the unique argmax."""
    height = limits.get_max_logit_rows(vocab_size)
    width = vocab_size
    if logits.linear is not None:
        height = get_even_chunk_size(logits.row_count, limits.tile_shape[0])
        width = limits.tile_shape[1]
    statistics = []
    target_logits = []
    for rows in logits.split_rows(height):
        scored = slice(batch.target_offsets[rows.start], batch.target_offsets[rows.stop])
        logit_rows = batch.logit_rows[scored] - rows.start
        targets = batch.targets[scored]
        if width >= vocab_size:
            block = logits.compute_block(rows, slice(vocab_size))
            target_logits.append(block[logit_rows, targets])
            statistics.append(reduce(block))
            del block  # Before the next block is allocated.
            continue
        candidates = []
        tile_statistics = []
        for start in range(0, vocab_size, width):
            tile = logits.compute_block(rows, slice(start, start + width))
            candidates.append(tile[logit_rows, (targets - start).clamp_(0, tile.shape[1] - 1)])
            tile_statistics.append(reduce(tile))
        target_logits.append(torch.stack(candidates).gather(0, (targets // width)[None])[0])
        statistics.append(_merge_tiles(torch.stack(tile_statistics, dim=1)))
    maximum, total, tie_count = torch.cat(statistics, dim=1)[:, batch.logit_rows]
    below_maximum = torch.cat(target_logits).float() - maximum
    # If all logits are equal, as under a zero-initialized head, no token is the argmax.
    return torch.stack([below_maximum - total.log(), (below_maximum != 0) | (tie_count != 1)])


def _merge_tiles(statistics: Tensor) -> Tensor:
    """Combine `[3, tiles, rows]` statistics into those of whole rows."""
    maxima, totals, tie_counts = statistics
    maximum = maxima.amax(0)
    return torch.stack([maximum, (totals * (maxima - maximum).exp()).sum(0), (tie_counts * (maxima == maximum)).sum(0)])
