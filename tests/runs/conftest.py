import pytest

import evalkit as ek
from evalkit.models import endpoint
from tests.support.openai_server import OpenAIServer


@pytest.fixture
def server(monkeypatch):
    """A model that answers in capitals, and the default endpoint. Retries barely pause."""
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0.002)
    with OpenAIServer(lambda request: request.text.upper()) as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test-key")
        yield running


@pytest.fixture
def build(ws):
    return ws.execution("build", [ek.ExactMatch()])
