"""A Triton kernel that reduces logits in one pass. `reduction.reduce_logits` is its reference.

Import this module only when the kernel is needed: Triton is absent from some builds of torch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 4096


def reduce_logits_fused(logits: Tensor) -> Tensor:
    """Return `[3, rows]`: each row's maximum, its sum of `exp(logit - maximum)`, and how many logits equal it."""
    row_count, column_count = logits.shape
    statistics = logits.new_empty(3, row_count, dtype=torch.float32)
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    with torch.cuda.device_of(logits):
        _reduce_rows[(row_count,)](logits, statistics, logits.stride(0), row_count, column_count, _BLOCK_SIZE)
    return statistics


# Triton would compile again for a row count that is 1 or a multiple of 16.
@triton.jit(do_not_specialize=["row_count"])  # type: ignore[untyped-decorator]
def _reduce_rows(logits, statistics, row_stride, row_count, column_count, block_size: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    maximum = tl.full([], -3.4028234663852886e38, tl.float32)  # Finite, since a block may hold only -inf.
    total = tl.zeros([], tl.float32)
    tie_count = tl.zeros([], tl.float32)
    for start in range(0, column_count, block_size):
        columns = start + tl.arange(0, block_size)
        values = tl.load(logits + row * row_stride + columns, columns < column_count, float("-inf")).to(tl.float32)
        new_maximum = tl.maximum(maximum, tl.max(values))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(values - new_maximum))
        tie_count = tl.where(new_maximum == maximum, tie_count, 0.0) + tl.sum((values == new_maximum).to(tl.float32))
        maximum = new_maximum
    tl.store(statistics + row, maximum)
    tl.store(statistics + row_count + row, total)
    tl.store(statistics + 2 * row_count + row, tie_count)
