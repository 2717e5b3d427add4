import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from evalcallbacks.utils.rng import preserve_rng_state


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_generators_are_restored_even_after_an_exception(device):
    def sample():
        return random.random(), np.random.random(), torch.rand(1, device=device).item()

    def sample_and_raise():
        with preserve_rng_state():
            raise ValueError(sample())

    sample()  # Initializes CUDA.
    with pytest.raises(ValueError, match="0") as error:
        sample_and_raise()
    assert sample() == error.value.args[0]


def test_cuda_is_not_initialized(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "default_generators", None)
    with preserve_rng_state():
        pass


def test_torch_is_not_imported():
    code = "import sys, evalcallbacks.utils.rng as r\nwith r.preserve_rng_state(): assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
