"""The client that stays with one result, on whichever thread it is used."""

import functools
import os
import re
from dataclasses import replace
from typing import Any

from evalkit.models.caller import Scope
from evalkit.models.capture import Logging, captures
from evalkit.models.hooks import logging_client, logging_of

# The environment variables that a client reads as it is made.
_SETTING = re.compile(r"^OPENAI_|^SSL_|_proxy$", re.IGNORECASE)


class ScenarioClient:
    """An `OpenAI()` whose calls are cached and linked to one result, from any thread.

    Call it to get the same for a client of your own: `scenario.client(OpenAI(base_url=...))`.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __call__(self, client: Any = None) -> Any:
        """A copy of a client that belongs to this result. One that logs keeps its settings.

        >>> claude = scenario.client(anthropic.Anthropic())
        """
        scope = self._scope
        scope.call_started(0.0)
        try:
            client = _default_client() if client is None else client
            how = logging_of(client) or next(reversed(captures), None) or Logging(scope.sink)
            return logging_client(client, replace(how, scope=scope))
        finally:  # Loading the SDK and the prices is our time, not the answer's.
            scope.extra_ms -= scope.call_ended()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._default, name)

    @functools.cached_property
    def _default(self) -> Any:
        return self()


def _default_client() -> Any:
    """One `OpenAI()` for all results: a new one would add its setup to each result's duration."""
    variables = tuple((name, os.environ[name]) for name in os.environ if _SETTING.search(name))
    if _client_for(os.getpid(), variables).is_closed():
        _client_for.cache_clear()
    return _client_for(os.getpid(), variables)


@functools.lru_cache(maxsize=1)
def _client_for(pid: int, variables: object) -> Any:
    import openai

    client = openai.OpenAI()
    client.chat.completions  # noqa: B018  # The SDK imports these on first use, which is slow.
    return client
