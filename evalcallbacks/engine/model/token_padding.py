"""Pads the input of layers that reject most token counts, as FP8 linear layers do."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from evalcallbacks.utils.overrides import override_attribute

#: Transformer Engine needs a multiple of 8, and `torch._scaled_mm` one of 16.
TOKEN_MULTIPLE = 16


def find_failed_layer_type(error: Exception) -> type[nn.Module] | None:
    """Return the class of the innermost module in the traceback of `error`, if it has its own weight matrix."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    layer = next((owner for owner in reversed(owners) if isinstance(owner, nn.Module)), None)
    if layer is None or isinstance(layer, nn.Embedding):
        return None
    tensors = (*layer.parameters(recurse=False), getattr(layer, "weight", None))  # FSDP unregisters parameters.
    return type(layer) if any(isinstance(tensor, Tensor) and tensor.ndim == 2 for tensor in tensors) else None


@contextmanager
def pad_layer_inputs(root: nn.Module, layer_types: set[type[nn.Module]]) -> Iterator[None]:
    """Inside this context, each layer of `layer_types` in `root` receives a multiple of `TOKEN_MULTIPLE` tokens."""
    with ExitStack() as stack:
        for module in root.modules() if layer_types else ():
            if type(module) in layer_types:
                stack.enter_context(override_attribute(module, "forward", partial(_forward_padded, module.forward)))
        yield


def _forward_padded(forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    token_count = hidden.shape[:-1].numel()
    if token_count % TOKEN_MULTIPLE == 0:
        return forward(hidden, *args, **kwargs)
    padded = F.pad(hidden.reshape(token_count, -1), (0, 0, 0, -token_count % TOKEN_MULTIPLE))

    def remove_padding(output: Any) -> Any:
        is_per_token = isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(padded)
        return output[:token_count].unflatten(0, hidden.shape[:-1]) if is_per_token else output

    outputs = forward(padded, *args, **kwargs)
    return tuple(map(remove_padding, outputs)) if isinstance(outputs, tuple) else remove_padding(outputs)
