"""The real local model, which `make model` serves."""

import os

import pytest

from evalkit import Model


@pytest.fixture(scope="session")
def local_model():
    """Makes a Model for the server: `local_model()`, or `local_model(max_tokens=8)`."""
    url = os.environ.get("EVALKIT_MODEL_URL")
    if not url:
        pytest.skip("EVALKIT_MODEL_URL is not set; `make model` serves the local model")

    def model(**options):
        defaults = {"base_url": url, "api_key": "none", "temperature": 0, "max_tokens": 200}
        return Model("smollm2-360m", **{**defaults, **options})

    return model
