"""Reduces logits to the statistics of their log-softmax, with a fused kernel if the run amortizes compiling it."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

#: Maps `[rows, columns]` logits, which it may overwrite, to `[3, rows]` statistics.
Reduction = Callable[[Tensor], Tensor]

#: The logit count at which the fused kernel has saved the time that importing and compiling it takes.
FUSION_THRESHOLD = 10**11
_VERIFIED_ROW_COUNT = 8

_log = logging.getLogger("evalcallbacks")


def reduce_logits(logits: Tensor) -> Tensor:
    """Return `[3, rows]`: each row's maximum, its sum of `exp(logit - maximum)`, and how many logits equal it."""
    logits = logits.float()
    maximum = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)  # A tile may hold nothing but -inf.
    total = logits.sub_(maximum[:, None]).exp_().sum(1)
    return torch.stack([maximum, total, logits.floor_().sum(1)])


def select_reduction(device: torch.device, expected_logit_count: int) -> Reduction:
    """Return the fastest reduction for a run that scores `expected_logit_count` logits, compile time included."""
    if device.type != "cuda" or expected_logit_count < FUSION_THRESHOLD:
        return reduce_logits
    return _load_fused_reduction(device)


@cache
def _load_fused_reduction(device: torch.device) -> Reduction:
    """The result falls back to `reduce_logits` if the kernel cannot be built, or fails its first comparison."""
    is_available = True
    verified_dtypes: set[torch.dtype] = set()

    def reduce(logits: Tensor) -> Tensor:
        nonlocal is_available
        if is_available:
            try:
                from evalcallbacks.engine.scoring.fused_reduction import reduce_logits_fused

                statistics = reduce_logits_fused(logits)
                if logits.dtype not in verified_dtypes:
                    expected = reduce_logits(logits[-_VERIFIED_ROW_COUNT:].clone())
                    if expected.isnan().any():
                        return reduce_logits(logits)
                    torch.testing.assert_close(statistics[:, -_VERIFIED_ROW_COUNT:], expected, rtol=1e-4, atol=0)
                    verified_dtypes.add(logits.dtype)
                return statistics
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                is_available = False
                _log.warning("The fused logit reduction is unavailable on %s (%r). Scoring is slower.", device, error)
        return reduce_logits(logits)

    return reduce
