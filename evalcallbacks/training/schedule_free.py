"""Schedule-free optimizers train at one point and are evaluated at another: the average of their iterates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from evalcallbacks.utils.introspection import has_base_class_named


def is_schedule_free(optimizer: Any) -> bool:
    """Return whether `optimizer` has the train and eval modes of the `schedulefree` package."""
    has_modes = callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None))
    return has_modes and _get_train_mode(optimizer) is not None


@contextmanager
def use_evaluation_point(optimizers: Iterable[Any], root: torch.nn.Module) -> Iterator[None]:
    """Put schedule-free optimizers in eval mode. `root` is the outermost module that is trained.

    `eval()` followed by `train()` rounds the weights, so they are restored from a copy in host memory.
    """
    schedule_free = filter(is_schedule_free, optimizers)
    active = [optimizer for optimizer in schedule_free if _get_train_mode(optimizer) and optimizer.state]
    parameters = [tensor for optimizer in active for group in optimizer.param_groups for tensor in group["params"]]
    copies = [_get_local_data(parameter).to("cpu", copy=True) for parameter in parameters]
    try:
        for optimizer in active:
            optimizer.eval()
        yield
    finally:
        for optimizer in active:
            optimizer.train()
        for parameter, copy in zip(parameters, copies, strict=True):
            _get_local_data(parameter).copy_(copy)
        if active:
            _free_gathered_weights(root)


def _free_gathered_weights(root: torch.nn.Module) -> None:
    """FSDP1 keeps its root's gathered weights after a forward pass, and the next training step would reuse them."""
    for module in root.modules():
        handle = vars(module).get("_handle") if has_base_class_named(module, "FullyShardedDataParallel") else None
        if handle is not None and handle.uses_sharded_strategy:
            handle.reshard(free_unsharded_flat_param=True)


def _get_train_mode(optimizer: Any) -> bool | None:
    groups = getattr(optimizer, "param_groups", None) or [{}]
    train_mode: bool | None = getattr(optimizer, "train_mode", groups[0].get("train_mode"))
    return train_mode


def _get_local_data(parameter: torch.Tensor) -> torch.Tensor:
    data = parameter.detach()
    return data.to_local() if hasattr(data, "to_local") else data
