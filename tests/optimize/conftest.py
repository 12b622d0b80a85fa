import pytest

from tests.support import quiz
from tests.support.openai_server import OpenAIServer


@pytest.fixture
def server():
    with OpenAIServer(quiz.script) as server:
        yield server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("evalkit.models.endpoint.FIRST_PAUSE_SECONDS", 0.001)
