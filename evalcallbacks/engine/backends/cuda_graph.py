"""A backend that replays another backend's decode step as a CUDA graph, since a small model's step is launch-bound.

Each graph lasts for one batch, in a private memory pool that is then returned to the driver.
"""

import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from evalcallbacks.engine.backends.base import Backend, Decoder
from evalcallbacks.engine.model.lm_head import Logits
from evalcallbacks.engine.model.torch_compat import detach_allocator_from_pool
from evalcallbacks.engine.planning.batches import Batch
from evalcallbacks.engine.planning.limits import BatchLimits
from evalcallbacks.engine.planning.prefix_tree import PrefixTree, Tokens

#: Capturing costs about two eager steps, so shorter completions do not use a graph.
MIN_GRAPH_STEPS = 6
#: Dropping finished rows needs a new graph, so it must save this many steps of the whole batch.
MIN_STEPS_SAVED_BY_DROPPING = 16

_log = logging.getLogger("evalcallbacks")


def add_graph_variant(backend: Backend) -> list[Backend]:
    """Return `backend`, preceded by its CUDA graph variant if the model is unsharded and on a CUDA device."""
    can_capture = backend.model.device.type == "cuda" and not backend.model.ranks.sharded
    return [CudaGraphBackend(backend), backend] if can_capture else [backend]


class CudaGraphBackend(Backend):
    """Wraps the backend `eager`, and replays its decode steps as CUDA graphs."""

    def __init__(self, eager: Backend) -> None:
        super().__init__(eager.model, eager.head)
        self.eager = eager
        self.name = eager.name
        self.is_capturable = True
        #: The shapes that have run eagerly. A first run may autotune kernels or build tables, which capture forbids.
        self.warm_shapes: set[Hashable] = set()
        self.capture_stream = torch.cuda.Stream(eager.model.device)

    @property
    def unwrapped(self) -> Backend:
        return self.eager

    def prepare(self) -> bool:
        return self.eager.prepare()

    def is_applicable(self, length: int, steps: int) -> bool:
        is_useful = self.eager.is_applicable(length, steps) and steps >= MIN_GRAPH_STEPS
        return is_useful and all(self.model.ranks.all_gather(self.is_capturable))  # Capture can fail on one rank only.

    def plan_batches(self, tree: PrefixTree, limits: BatchLimits) -> Iterable[Batch]:
        return self.eager.plan_batches(tree, limits)

    def build_scorer(self, limits: BatchLimits) -> Callable[[Batch], Logits]:
        return self.eager.build_scorer(limits)

    def build_decoder(self, prompts: Sequence[Tokens], samples: int, steps: int, limits: BatchLimits) -> Decoder:
        eager_decoder = self.eager.build_decoder(prompts, samples, steps, limits)
        return _GraphDecoder(self, eager_decoder, max(map(len, prompts)) + steps)

    def get_decode_batch_shape(self, length: int, samples: int, steps: int, limits: BatchLimits) -> tuple[int, int]:
        return self.eager.get_decode_batch_shape(length, samples, steps, limits)

    def discover_modules(self) -> bool:
        self.warm_shapes.clear()
        return self.eager.discover_modules()

    def is_supported(self) -> bool:
        return self.eager.is_supported()

    def disable_capture(self, reason: str) -> None:
        """Decode eagerly from now on, and log `reason`."""
        self.is_capturable = False
        _log.info("Decoding without CUDA graphs: %s.", reason)


class _GraphDecoder(Decoder):
    """Runs the same static-shape step eagerly where it cannot be captured."""

    def __init__(self, backend: CudaGraphBackend, eager: Decoder, total_length: int) -> None:
        self._backend = backend
        self._eager = eager
        self._total_length = total_length
        self._graph: _StepGraph | None = None

    def prefill(self) -> Logits:
        logits = self._eager.prefill()
        self._eager.use_static_shapes()
        return logits

    def decode_step(self, tokens: Tensor) -> Logits:
        backend = self._backend
        if self._graph is None and backend.is_capturable:
            shape = (*tokens.shape, self._total_length)
            if shape not in backend.warm_shapes:
                logits = self._warm_up(tokens)
                backend.warm_shapes.add(shape)
                return logits
            self._graph = _StepGraph(tokens)
            if (reason := self._graph.capture(self._eager.decode_step, backend.capture_stream)) is not None:
                torch.clear_autocast_cache()  # A cast that was only captured has never been computed.
                self.close()
                backend.disable_capture(f"capture raised {reason}")
        return self._eager.decode_step(tokens) if self._graph is None else self._graph.replay(tokens)

    def should_drop_rows(self, finished_fraction: float, remaining_steps: int) -> bool:
        return finished_fraction * remaining_steps >= MIN_STEPS_SAVED_BY_DROPPING and finished_fraction >= 0.5

    def select_rows(self, prompts: Tensor) -> None:
        self.close()
        self._eager.select_rows(prompts)

    def close(self) -> None:
        if self._graph is not None:
            self._graph.release()
            self._graph = None

    def _warm_up(self, tokens: Tensor) -> Logits:
        with record_synchronizations() as synchronizations:
            logits = self._eager.decode_step(tokens)
        if synchronizations:
            self._backend.disable_capture("the forward pass synchronizes with the host")
        return logits


class _StepGraph:
    """One captured step, with its input buffer, its output and its memory pool."""

    def __init__(self, tokens: Tensor) -> None:
        self._tokens = torch.empty_like(tokens, memory_format=torch.contiguous_format)
        self._logits: Logits | None = None
        with torch.cuda.device(tokens.device):
            self._pool = torch.cuda.MemPool()
            self._graph = torch.cuda.CUDAGraph()

    def capture(self, step: Callable[[Tensor], Logits], stream: torch.cuda.Stream) -> str | None:
        """Record `step` without running it. Return the error's description if that fails."""
        try:
            with torch.cuda.stream(stream), _isolate_capture(self._tokens.device):
                # Other threads, such as a data loader's or NCCL's, may keep calling CUDA.
                self._graph.capture_begin(self._pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]
                try:
                    self._logits = step(self._tokens)
                finally:
                    self._end_capture()
        except Exception as error:
            return repr(error.__context__ or error)  # Not the error: its traceback holds tensors of the pool.
        return None

    def replay(self, tokens: Tensor) -> Logits:
        assert self._logits is not None
        self._tokens.copy_(tokens)
        self._graph.replay()
        return self._logits

    def release(self) -> None:
        """The order matters: a pool frees its memory only if no tensor or graph still uses it."""
        self._logits = None
        self._graph.reset()
        del self._graph, self._pool

    def _end_capture(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, torch leaves the allocator attached to the pool.
            with suppress(RuntimeError):
                detach_allocator_from_pool(self._tokens.device.index, self._pool.id)
            raise


@contextmanager
def _isolate_capture(device: torch.device) -> Iterator[None]:
    """Copy the RNG state, which a failed capture corrupts. Disable GC, since a finalizer can invalidate a capture."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    was_collecting = gc.isenabled()
    generator.graphsafe_set_state(generator.clone_state())
    gc.disable()
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
        if was_collecting:
            gc.enable()


@contextmanager
def record_synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that, after the block, has one entry for each time that the host waited for a CUDA device."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")  # The mode is global, and "error" would raise in other threads too.
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    caught[:] = [warning for warning in caught if "synchronizing CUDA operation" in str(warning.message)]
