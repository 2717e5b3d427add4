"""Saves and restores the global random number generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and, if it is already imported, torch on exit."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            # A CUDA generator's state is in host memory, so reading it creates no context on its device.
            cuda_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
            for generator in (torch.default_generator, *cuda_generators):
                stack.callback(generator.set_state, generator.get_state())
        yield
