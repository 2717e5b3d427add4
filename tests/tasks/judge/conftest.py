import pytest

from evalcallbacks.tasks.judge import client
from tests.support.anthropic_server import serve_mock_api


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 0.001)
    with serve_mock_api() as server:
        yield server
