"""Logging a client's calls."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from evalkit.api.base import WorkspaceBase
from evalkit.core.errors import InputError
from evalkit.models.context import Logging as How
from evalkit.models.context import check_metadata
from evalkit.models.hooks import Capture, logging_client
from evalkit.models.prices import Price, check_prices
from evalkit.models.privacy import Privacy

Client = TypeVar("Client")


class Logging(WorkspaceBase):
    """Logging an application's calls."""

    def capture(
        self,
        metadata: Mapping[str, Any] | None = None,
        *,
        prices: Mapping[str, Price] | None = None,
        provider: str | None = None,
        store_text: bool = True,
        redact: Callable[[str], str] | None = None,
    ) -> Capture:
        """Log every call to a model that this process makes, by any SDK on httpx or aiohttp.

        Inside a run, a scenario or an evaluation the calls are also cached, budgeted and linked to
        their result. A failure to log is a warning on the `evalkit` logger, never an exception.

        >>> ws.capture()  # From now on.
        >>> with ws.capture(store_text=False):  # Or just for a block.
        ...     my_app("Where is my order?")

        Args:
            metadata: Stored with every log. `ek.log_context` adds to it for single calls.
            prices: Your own prices, by the model's name.
            provider: What logs call the provider; by default it is told from the URL.
            store_text: False keeps tokens, cost and time, but no request or response.
            redact: Each text of a request or response passes through it before it is stored.
        """
        return Capture(self._logging(metadata, prices, provider, store_text, redact))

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
        """What `capture` does, for one client of the openai, anthropic or google-genai package.

        It returns a copy with the same settings and connections. The original stays unlogged.

        >>> client = ws.client(OpenAI(), metadata={"app": "support"})
        """
        return logging_client(client, self._logging(metadata, prices, provider, store_text, redact))

    def _logging(
        self,
        metadata: Mapping[str, Any] | None,
        prices: Mapping[str, Price] | None,
        provider: str | None,
        store_text: bool,
        redact: Callable[[str], str] | None,
    ) -> How:
        if redact is not None and not callable(redact):
            raise InputError(f"redact= takes a function from text to text, not {redact!r}.")
        privacy = Privacy(store_text, redact)
        return How(self._store, check_metadata(metadata), check_prices(prices), provider, privacy)
