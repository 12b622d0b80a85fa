import pytest

import evalkit as ek
from tests.support.openai_server import OpenAIServer


@pytest.fixture
def server():
    with OpenAIServer() as running:
        yield running


@pytest.fixture(scope="module")
def shared_ws(tmp_path_factory):
    """One workspace for a module's tests that store nothing."""
    return ek.open(tmp_path_factory.mktemp("evals"))
