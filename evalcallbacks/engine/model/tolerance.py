"""Per-dtype tolerances, which distinguish rounding error from a different computation."""

import torch
from torch import Tensor

#: The accumulated fp32 rounding error of a deep model.
_FP32_TOLERANCE = 2e-5
TF32_TOLERANCE = torch.finfo(torch.float16).eps


def get_tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Return the relative tolerance of `dtype` under the current matmul precision of `device`."""
    if torch.finfo(dtype).bits < 32:
        return torch.finfo(dtype).eps
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = backend.matmul.fp32_precision
    return {"tf32": TF32_TOLERANCE, "bf16": torch.finfo(torch.bfloat16).eps}.get(precision, _FP32_TOLERANCE)


def logits_are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the relative error of every row is within `tolerance`.

    >>> row = torch.linspace(-5, 5, 100)[None]
    >>> logits_are_close(row * 1.00001, row, 2e-5), logits_are_close(row * 1.01, row, 2e-5)
    (True, False)
    """
    return actual.shape == expected.shape and bool((compute_relative_error(actual, expected) <= tolerance).all())


def compute_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each row's error, relative to the magnitude and the spread of its expected values."""
    actual = actual.float().flatten(1)
    expected = expected.float().flatten(1)
    error = (actual - expected).masked_fill_(actual == expected, 0)
    values = expected.masked_fill(expected < -1e4, 0)  # Masked tokens would dominate the scale.
    magnitude = values.norm(dim=1)
    spread = (values - values.mean(1, keepdim=True)).norm(dim=1)
    return torch.div(error.norm(dim=1), (magnitude / 2 + 8 * spread).clamp_(min=torch.finfo(torch.float32).tiny))
