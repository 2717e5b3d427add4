"""Makes autocast cast each weight once per evaluation instead of once per forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

BYTES_PER_CAST_ELEMENT = 2


def get_compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a matrix product of `dtype` inputs runs under the current autocast state."""
    is_cast = torch.is_autocast_enabled(device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(device.type) if is_cast else dtype


def can_cache_casts(parameters: Sequence[nn.Parameter], device: torch.device) -> bool:
    """Return whether half-precision copies of the fp32 `parameters` fit under the peak memory of training."""
    if any(parameter.device.type != device.type for parameter in parameters):
        return False  # Offloaded weights are new tensors in each forward pass, so the cache would only grow.
    if device.type != "cuda":
        return True
    weights = [parameter for parameter in parameters if parameter.dtype == torch.float32]
    future_gradient_bytes = sum(weight.nbytes for weight in weights if weight.requires_grad and weight.grad is None)
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    # The other half of the headroom is for activations.
    budget: int = max((allocated["peak"] - allocated["current"]) // 2, future_gradient_bytes)
    return BYTES_PER_CAST_ELEMENT * sum(weight.numel() for weight in weights) <= budget


@contextmanager
def retain_autocast_cache(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Keep autocast's cache across autocast regions. Use it under `no_grad`.

    Autocast caches only weights that require gradients, so frozen ones require them inside this context.
    """
    frozen = [
        parameter
        for parameter in parameters
        if parameter.dtype == torch.float32 and not parameter.requires_grad and not parameter.is_inference()
    ]
    torch.autocast_increment_nesting()  # The cache is cleared when the outermost region ends.
    try:
        for parameter in frozen:
            parameter.requires_grad = True
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


@contextmanager
def set_autocast_cache(enabled: bool) -> Iterator[None]:
    """Override `cache_enabled` of the enclosing autocast region. Lightning disables it."""
    previous = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(enabled)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(previous)
