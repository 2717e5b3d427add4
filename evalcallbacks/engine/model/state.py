"""Runs a model in evaluation mode, and restores its state and the random number generators afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from evalcallbacks.engine.model.torch_compat import get_buffers, get_version, is_dynamo_imported
from evalcallbacks.utils.rng import preserve_rng_state

#: Buffers up to this many elements are copied, in case a forward pass writes into them.
MAX_COPIED_BUFFER_SIZE = 1 << 16


@contextmanager
def preserve_training_state(model: nn.Module, device: torch.device, sharded: bool) -> Iterator[None]:
    """Disable gradients and training mode. On exit, restore modes, cached tensors, buffers and RNG state."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())  # Tensors cached under inference_mode break the next backward pass.
        stack.enter_context(preserve_rng_state())
        if device.type not in ("cpu", "cuda"):
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        # Inside a caller's autocast region, the next training step would reuse these casts, which have no gradients.
        stack.callback(torch.clear_autocast_cache)
        if is_dynamo_imported():  # Otherwise nothing is compiled, and the import takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device.type == "cuda":
            stack.enter_context(avoid_cudnn_attention())
        for module in model.modules():
            stack.callback(_ModuleSnapshot(module, sharded).restore)
            module.training = False  # Not `eval()`: some LoRA layers merge their weights there, which rounds them.
        yield


@contextmanager
def avoid_cudnn_attention() -> Iterator[None]:
    """Disable cuDNN attention if the user allows another kernel. It builds a plan for each new shape, which is slow."""
    cuda = torch.backends.cuda
    was_enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(was_enabled and not (cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()))
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


class _ModuleSnapshot:
    """One module's training flag, buffers and cached tensors, such as rotary tables."""

    def __init__(self, module: nn.Module, sharded: bool) -> None:
        self._module = module
        self._sharded = sharded
        self._training = module.training
        self._attributes = dict(vars(module))
        self._buffers = dict(get_buffers(module).items())
        buffers = (buffer for buffer in self._buffers.values() if buffer is not None)
        small = (buffer for buffer in buffers if buffer.numel() <= MAX_COPIED_BUFFER_SIZE)
        self._copies = [(buffer, get_version(buffer), buffer.clone()) for buffer in small if not buffer.is_inference()]

    def restore(self) -> None:
        module = self._module
        for buffer, version, copy in self._copies:
            if get_version(buffer) != version:
                buffer.copy_(copy)
        buffers_replaced = _tensors_differ(self._buffers, dict(get_buffers(module).items()))
        # FSDP swaps its own tensors in and out of a module's attributes.
        if buffers_replaced or (not self._sharded and _tensors_differ(self._attributes, vars(module))):
            for current, saved in ((vars(module), self._attributes), (get_buffers(module), self._buffers)):
                current.clear()
                current.update(saved)
        module.training = self._training


def _tensors_differ(saved: dict[str, Any], current: dict[str, Any]) -> bool:
    return any(saved.get(name) is not value and _contains_tensor(value) for name, value in current.items())


def _contains_tensor(value: Any) -> bool:
    return any(isinstance(element, Tensor) for element in (value if isinstance(value, tuple) else [value]))
