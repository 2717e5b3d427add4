import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from evalcallbacks.errors import RAISE_INTERNAL_ERRORS_VARIABLE

# A bug must not pass as a handled failure. Subprocesses inherit the variable.
os.environ[RAISE_INTERNAL_ERRORS_VARIABLE] = "1"

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def hide_api_credentials(request, monkeypatch):
    """Hide the Anthropic API key and endpoint from tests that are not marked `api`."""
    if not request.node.get_closest_marker("api"):
        for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(Path(__file__).parent / "nonexistent_directory"))


@pytest.fixture(scope="session")
def data_dir():
    """The directory of public data that docs/development.md describes."""
    if "EVALCALLBACKS_DATA" not in os.environ:
        pytest.skip("EVALCALLBACKS_DATA is not set")
    return Path(os.environ["EVALCALLBACKS_DATA"])
