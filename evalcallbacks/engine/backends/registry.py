"""The list of backends. To add one, subclass `Backend` in a new module and add it to `FAST_BACKENDS`."""

from torch import Tensor

from evalcallbacks.engine.backends.base import Backend
from evalcallbacks.engine.backends.cuda_graph import add_graph_variant
from evalcallbacks.engine.backends.hooked import HookedBackend
from evalcallbacks.engine.backends.native import NativeBackend
from evalcallbacks.engine.backends.plain import PlainBackend
from evalcallbacks.errors import SetupError

#: In the order in which they are tried. The plain backend follows them.
FAST_BACKENDS: list[type[Backend]] = [NativeBackend, HookedBackend]
#: Automatic selection, with graph replay among the candidates. It is opt-in until its tests have passed on a GPU.
CUDA_GRAPH = "cuda_graph"


def build_candidates(plain: PlainBackend, probe_tokens: Tensor, way: str | None) -> tuple[list[Backend], str | None]:
    """Return the backends that the argument `way` allows, fastest first, and the name that it forces, if any."""
    names = [*(backend_type.name for backend_type in FAST_BACKENDS), plain.name, CUDA_GRAPH]
    if way not in (None, *names):
        raise SetupError(f"way must be one of {', '.join(names)}, or None, got {way!r}.")
    forced = None if way == CUDA_GRAPH else way
    backends = []
    for backend_type in FAST_BACKENDS:
        for backend in backend_type.build_variants(plain.model, plain.head, probe_tokens):
            backends += add_graph_variant(backend) if way == CUDA_GRAPH else [backend]
    return [backend for backend in (*backends, plain) if forced in (None, backend.name)], forced
