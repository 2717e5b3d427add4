"""Detects DDP, FSDP and tensor parallelism, and runs forward passes inside their wrappers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import distributed, nn

from evalcallbacks.engine.model.distributed import DistributedContext, ExecutionContext
from evalcallbacks.utils.overrides import override_attribute


def build_execution_context(
    root: nn.Module,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    device: torch.device | None = None,
    *,
    local_only: bool = False,
) -> ExecutionContext:
    """Return the context of `root`, the outermost trained module. `local_only` ignores other ranks unless sharded."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return ExecutionContext(autocast=autocast, device=device)
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    wrappers = _find_outermost(root, (FSDPModule, FullyShardedDataParallel))
    dtensors = [parameter for parameter in root.parameters() if isinstance(parameter, DTensor)]
    sharded_dim_counts = [sum(not layout.is_replicate() for layout in tensor.placements) for tensor in dtensors]
    # FSDP shards a weight along one mesh dimension. Any other is tensor parallelism, which needs equal inputs.
    tensor_parallel = max(sharded_dim_counts, default=0) > bool(wrappers)
    sharded = bool(wrappers or sharded_dim_counts)
    if local_only and not sharded:
        return ExecutionContext(autocast=autocast, device=device)
    ranks = DistributedContext(distributed.get_rank(), distributed.get_world_size(), sharded, not tensor_parallel)
    return ExecutionContext(autocast, partial(_run_unsharded, wrappers) if wrappers else None, ranks, device)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside a DDP or FSDP wrapper. DDP's own forward pass would wait for the other ranks."""
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel")
    while type(model).__name__ in wrappers:
        model = model.get_submodule("module")
    return model


def broadcast_from_rank_zero[T](ranks: DistributedContext, compute: Callable[[], T]) -> T:
    """Call `compute` on rank 0 and return its result on every rank. If it raises, every rank raises."""
    try:
        value = compute() if ranks.rank == 0 else None
    except Exception as error:
        ranks.report_failure(error)
        raise
    return cast(T, ranks.all_gather(value)[0])


def _find_outermost(module: nn.Module, module_types: tuple[type, ...]) -> list[nn.Module]:
    if isinstance(module, module_types):
        return [module]
    return [match for child in module.children() for match in _find_outermost(child, module_types)]


def _run_unsharded[T](wrappers: list[nn.Module], function: Callable[[], T]) -> T:
    """Call `function` while the root's weights are gathered. Sibling FSDP modules gather their own."""
    from torch.distributed.fsdp import FSDPModule

    try:
        return _call_as_forward(wrappers[0], function) if len(wrappers) == 1 else function()
    finally:
        # FSDP2 keeps gathered weights for the backward pass, and a checkpoint would contain them.
        for module in (inner for wrapper in wrappers for inner in wrapper.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()


def _call_as_forward[T](wrapper: nn.Module, function: Callable[[], T]) -> T:
    results: list[T] = []

    def forward(_: None) -> None:
        override.close()  # `function` may call the module's real forward pass.
        results.append(function())

    with ExitStack() as override:
        override.enter_context(override_attribute(unwrap_model(wrapper), "forward", forward))
        wrapper(None)  # On an accelerator, FSDP2 in torch 2.9 fails on a call with no arguments.
    return results[0]
