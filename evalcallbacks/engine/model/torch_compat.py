"""Every use of a private attribute of torch. Each has a test that fails when the attribute disappears."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves

COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
FLAT_PARAMETER_NAME = "_flat_param"


def is_dynamo_imported() -> bool:
    """Return whether any model can have been compiled."""
    return "torch._dynamo" in sys.modules


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether `module` has a forward hook or a forward pre-hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def get_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the mutable mapping of the direct buffers of `module`, including those that are None."""
    return module._buffers


def get_version(tensor: Tensor) -> int:
    """Return a counter that each in-place write to `tensor` increments."""
    return tensor._version


def run_onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Return `F.linear(rows, weight, bias)`, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def detach_allocator_from_pool(device_index: int, pool_id: tuple[int, int]) -> None:
    """Stop allocating from the memory pool of a CUDA graph, and release the capture's reference to it."""
    torch._C._cuda_endAllocateToPool(device_index, pool_id)
    torch._C._cuda_releasePool(device_index, pool_id)
