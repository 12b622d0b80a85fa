"""Logging a client's calls."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from evalkit.api.base import WorkspaceBase
from evalkit.core.errors import InputError
from evalkit.models.context import check_metadata
from evalkit.models.prices import Price, check_prices
from evalkit.models.privacy import Privacy

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI

Client = TypeVar("Client", bound="OpenAI | AsyncOpenAI")


class Logging(WorkspaceBase):
    """Logging a client's calls."""

    def client(
        self,
        client: Client,
        metadata: Mapping[str, Any] | None = None,
        *,
        prices: Mapping[str, Price] | None = None,
        provider: str | None = None,
        store_text: bool = True,
        redact: Callable[[str], str] | None = None,
    ) -> Client:
        """A copy of an OpenAI or Azure client, sync or async, that logs each call to a model.

        Inside a target or a scenario its calls are also cached, budgeted and linked to that
        result. A failure to log is a warning on the `evalkit` logger, never an exception.

        Args:
            client: It keeps its type and settings. The original stays unlogged.
            metadata: Stored with every log. `ek.log_context` adds to it for single calls.
            prices: Your own prices, by the model's name.
            provider: What logs call the provider; by default it is told from the URL.
            store_text: False keeps tokens, cost and time, but no request or response.
            redact: Each text of a request or response passes through it before it is stored.
        """
        from evalkit.models.client import logging_client
        from evalkit.models.watch import Settings

        if redact is not None and not callable(redact):
            raise InputError(f"redact= takes a function from text to text, not {redact!r}.")
        privacy = Privacy(store_text, redact)
        return logging_client(
            client,
            Settings(
                self._store, check_metadata(metadata), check_prices(prices), provider, privacy
            ),
        )
