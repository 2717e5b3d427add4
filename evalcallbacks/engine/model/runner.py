"""Runs every forward pass: in the model's precision, and synchronized with the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from evalcallbacks.engine.model.distributed import ExecutionContext, ShardedFailure
from evalcallbacks.engine.model.inspection import inspect_model
from evalcallbacks.engine.model.interceptor import Interceptor
from evalcallbacks.engine.model.token_padding import find_failed_layer_type, pad_layer_inputs
from evalcallbacks.engine.model.weight_casts import can_cache_casts, retain_autocast_cache, set_autocast_cache

#: nanochat rejects a single token.
MIN_INPUT_LENGTH = 2


def get_input_device(model: nn.Module, context: ExecutionContext) -> torch.device:
    """Return the device of `context`, or else that of the model's first parameter or buffer."""
    first = next(chain(model.parameters(), model.buffers()), None)
    return context.device or (torch.device("cpu") if first is None else first.device)


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy through pinned memory: a copy from pageable memory waits for all queued kernels."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class ModelRunner:
    """Runs the forward passes of the language model in `root`."""

    def __init__(self, root: nn.Module, context: ExecutionContext) -> None:
        self.context = context
        self.ranks = context.ranks
        self.device = get_input_device(root, context)
        self.caches_casts = False  #: Whether this evaluation may keep half-precision copies of the weights.
        self.cleanup = ExitStack()  #: The callbacks that run when the current evaluation ends.
        self._root = root
        self._interceptors: dict[tuple[nn.Module, ...], Interceptor] = {}
        self._padded_layer_types: set[type[nn.Module]] = set()
        self._defers_errors = False
        with self.defer_errors():
            self.spec = inspect_model(root, self.build_dummy_input(2, 3), self._run_with_padding_detection)
        self.module = self.spec.module
        self.vocab_size = self.spec.vocab_size

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Open the scope of the hooks and weight casts that forward passes share. The weights must not change."""
        parameters = list(self.module.parameters())
        self.caches_casts = not self.ranks.sharded and can_cache_casts(parameters, self.device)
        with self.cleanup:
            self.cleanup.callback(self._interceptors.clear)
            self.cleanup.enter_context(pad_layer_inputs(self._root, self._padded_layer_types))
            if self.caches_casts:
                self.cleanup.enter_context(retain_autocast_cache(parameters))
            yield

    def release_casts(self) -> None:
        """Free the weight casts, and disable their cache for the rest of this evaluation."""
        self.caches_casts = False
        torch.clear_autocast_cache()

    def get_interceptor(self, modules: tuple[nn.Module, ...]) -> Interceptor:
        """Return this evaluation's interceptor for `modules`."""
        if modules not in self._interceptors:
            self._interceptors[modules] = Interceptor(modules, self.cleanup)
        return self._interceptors[modules]

    def build_dummy_input(self, rows: int = 1, length: int = MIN_INPUT_LENGTH) -> Tensor:
        """Return a batch of token id 0."""
        return torch.zeros(rows, length, dtype=torch.long, device=self.device)

    def forward(self, tokens: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """Run the model's own forward pass. `shape` is the first two sizes of the logits, if a hook changes them."""
        return self.run(lambda: self.spec.call(tokens, shape or tuple(tokens.shape)))

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call `forward` under autocast, with sharded weights gathered."""
        if self.ranks.sharded:
            self.ranks.all_gather(True)
        return self._run(forward)

    @contextmanager
    def synchronize_forward_passes(self) -> Iterator[None]:
        """Allow sharded ranks different numbers of forward passes. A finished rank runs dummy passes until all are."""
        yield
        while self.ranks.sharded and any(self.ranks.all_gather(False)):
            self._run(lambda: self.spec.call(self.build_dummy_input(), (1, MIN_INPUT_LENGTH)))

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Make errors recoverable under FSDP, for forward passes that all ranks run, and so fail, identically."""
        self._defers_errors = True
        try:
            yield
        finally:
            self._defers_errors = False

    def _run_with_padding_detection(self, forward: Callable[[], Tensor]) -> Tensor:
        """If a layer raises, retry with padded input for its class. Keep the classes only if the pass then succeeds."""
        layer_types = set(self._padded_layer_types)
        errors: list[Exception] = []
        while True:
            try:
                with pad_layer_inputs(self._root, layer_types):
                    logits = self.run(forward)
            except Exception as error:
                errors.append(error)
                layer_type = find_failed_layer_type(error)
                if layer_type is None or layer_type in layer_types:
                    break
                layer_types.add(layer_type)
            else:
                self._padded_layer_types = layer_types
                return logits
        raise errors[0]

    def _run(self, forward: Callable[[], Tensor]) -> Tensor:
        def run_guarded() -> Tensor | Exception:
            try:
                with self.context.autocast(), set_autocast_cache(self.caches_casts):
                    return forward()
            except Exception as error:
                if not self._defers_errors or isinstance(error, torch.OutOfMemoryError):  # OOM may be rank-local.
                    raise
                return error  # It is raised below, so that FSDP's forward pass completes.

        try:
            run_unsharded = self.context.run_unsharded
            outcome = run_guarded() if run_unsharded is None else run_unsharded(run_guarded)
        except Exception as error:
            if not self.ranks.sharded:
                raise
            raise ShardedFailure(
                f"A sharded forward pass failed on rank {self.ranks.rank}, or on a rank that it waited for: {error!r}"
            ) from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
