"""Dispatches large fp32 linear layers to oneDNN on AMD CPUs, where torch's default, MKL, does not use AVX-512."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from evalcallbacks.engine.model.torch_compat import run_onednn_linear

#: oneDNN compiles a kernel for each new shape, which a smaller matrix product does not amortize.
MIN_MULTIPLICATIONS = 1 << 23
#: The minimum hidden size. Below it, intercepting every operator costs more than it saves.
MIN_HIDDEN_SIZE = 128


def select_linear_kernel(device: torch.device, hidden_size: int) -> AbstractContextManager[Any]:
    """Return a context in which linear layers use the fastest kernel for `device`."""
    is_eligible = device.type == "cpu" and hidden_size >= MIN_HIDDEN_SIZE and torch.backends.mkldnn.enabled
    return OneDnnLinearMode() if is_eligible and _is_mkl_slow() else nullcontext()


class OneDnnLinearMode(TorchFunctionMode):
    """Runs `F.linear` and `torch.addmm` with oneDNN where their operands allow it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is F.linear or func is torch.addmm) and not kwargs:
            # GPT-2's layers call addmm, on a transposed weight.
            operands: Any = (*args, None) if func is F.linear else (args[1], args[2].t(), args[0])
            rows, weight, bias = operands[:3]
            if _can_use_onednn(rows, weight, bias):
                return run_onednn_linear(rows, weight, bias)
        return func(*args, **kwargs or {})


def _can_use_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        all(_is_plain_fp32(operand) for operand in (rows, weight, bias) if operand is not None)
        and rows.ndim >= weight.ndim == 2
        and rows.numel() * len(weight) >= MIN_MULTIPLICATIONS
        and rows.shape[-1] == weight.shape[1]
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def _is_plain_fp32(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and tensor.dtype == torch.float32


@cache
def _is_mkl_slow() -> bool:
    """Decide by CPU features: a timing could select another kernel, with other rounding, in each run."""
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # Older releases lack it.
    return bool(features.get("sse4a") and features.get("avx512_f")) and bool(torch.backends.mkldnn.is_available())
