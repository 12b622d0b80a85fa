"""The client that stays with one result, on whichever thread it is used."""

import functools
from typing import Any

from evalkit.models.scope import Scope


class ScenarioClient:
    """An `OpenAI()` whose calls are cached and linked to one result, from any thread.

    Call it to get the same for a client of your own: `scenario.client(OpenAI(base_url=...))`.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __call__(self, client: Any = None) -> Any:
        """A copy of an OpenAI or Azure client, sync or async, that belongs to this result."""
        return self._scope.client(client)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._default, name)

    @functools.cached_property
    def _default(self) -> Any:
        return self()
