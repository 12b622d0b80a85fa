"""The model calls of one result."""

import hashlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, Self

from evalkit.core.credentials import public_url
from evalkit.core.values import to_json
from evalkit.models import calling
from evalkit.models.bodies import request_type_of
from evalkit.models.calling import Reply
from evalkit.models.errors import CHECK_SERVER, EndpointError, StopError, fatal_advice
from evalkit.models.estimate import Estimate, estimate_call
from evalkit.models.model import Model
from evalkit.models.totals import Totals
from evalkit.models.transport import is_unreachable

if TYPE_CHECKING:
    from evalkit.models.caller import Caller
    from evalkit.models.watch import Watch

Messages = Sequence[Mapping[str, Any]]
current_scope: ContextVar["Scope | None"] = ContextVar("evalkit_scope", default=None)


class Scope(Totals):
    """Makes calls for one result, and adds them up. `Caller.scope` makes one.

    Within `with scope:`, the calls of any `ws.client` belong to it too.

    Attributes:
        stopped: The StopError that a call raised, even if the target swallowed it.
        label: The name of the variant that makes the calls.
        dry: Whether it belongs to a dry run, in which a logging client may send nothing.
        open_calls: The streams and background responses of logging clients that have not ended.
    """

    def __init__(
        self,
        caller: "Caller",
        salt: Sequence[Any],
        result_id: str | None,
        table: str,
        metadata: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self.caller = caller
        self.result_id = result_id
        self.table = table
        self.metadata = metadata
        self.stopped: StopError | None = None
        self.label = ""
        self.dry = False
        self.open_calls: set[Watch] = set()
        self._salt = salt
        self._keys: set[bytes] = set()
        self._tokens: list[Token[Scope | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(current_scope.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        current_scope.reset(self._tokens.pop())
        while self.open_calls and not self._tokens:
            self.open_calls.pop().close()

    def client(self, client: Any = None) -> Any:
        """A logging copy of a client (by default `OpenAI()`) that belongs here in any thread."""
        self.call_started(0.0)
        try:
            from evalkit.models.client import pinned_client

            return pinned_client(client, self)
        finally:  # Loading the SDK and the prices is our time, not the answer's.
            self.extra_ms -= self.call_ended()

    async def chat(
        self,
        model: Model | str,
        messages: Messages,
        parse: Callable[[Reply], Any] | None = None,
        **params: Any,
    ) -> Reply:
        """Ask a model, or the cache.

        Args:
            model: Its own parameters win over `params`.
            messages: The conversation.
            parse: Gives `Reply.parsed`. If it raises, the reply is not cached.
            **params: Other fields of the request.

        Raises:
            CallError: This call failed.
            StopError: No further call should be made.
        """
        channel = self.caller.channel(model)
        request = calling.chat_request(channel.model, messages, params)
        return await calling.call(self, channel, calling.CHAT, request, parse)

    async def embed(self, model: Model | str, texts: Sequence[str]) -> list[list[float]]:
        """The embedding of each text, in one call."""
        channel = self.caller.channel(model)
        request = {**channel.model.fields, "model": channel.model.name, "input": list(texts)}
        reply = await calling.call(self, channel, "/embeddings", request, calling.read_vectors)
        return list(reply.parsed)

    def peek(self, model: Model | str, messages: Messages, **params: Any) -> Reply | None:
        """The cached reply to a chat request, if there is one. Nothing is sent or logged."""
        channel = self.caller.channel(model)
        return calling.peek(self, channel, calling.chat_request(channel.model, messages, params))

    def estimate(
        self, model: Model | str, messages: Messages, expect_out: int | None = None, **params: Any
    ) -> Estimate:
        """What `chat` would take, if the reply were `expect_out` tokens long."""
        if self.peek(model, messages, **params):
            return Estimate(cached=1)
        model = self.caller.channel(model).model
        request = calling.chat_request(model, messages, params)
        return estimate_call(request, model.find_price(), expect_out)

    def stop_cause(self, error: BaseException | None) -> StopError | None:
        """Why the run must stop, if it must, after the user's function returned or raised."""
        self.caller.has_worked |= error is None
        seen = set()
        while self.stopped is None and error is not None and id(error) not in seen:
            if stop := _as_stop(error, self.caller.has_worked):
                return stop
            seen.add(id(error))
            grouped = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
            error = grouped or error.__cause__ or error.__context__
        return self.stopped

    def claim_key(self, url: str, payload: bytes) -> bytes:
        """A request's cache key. Its repeats within the result each get another."""
        digest = hashlib.sha256(to_json([url, self._salt]).encode() + payload).digest()[:20]
        with self._lock:
            keys = (b"%b%d" % (digest, number) for number in itertools.count())
            key = next(key for key in keys if key not in self._keys)
            self._keys.add(key)
        return key

    def release_key(self, key: bytes) -> None:
        """Give back the key of a request that left nothing in the cache."""
        self._keys.discard(key)


def _as_stop(error: BaseException, has_worked: bool) -> StopError | None:
    if isinstance(error, StopError):
        return error
    openai = sys.modules.get("openai")  # If it was never imported, the error is not its.
    if openai is None or not isinstance(error, openai.APIError):
        return None
    url = public_url(str(error.request.url))
    status = getattr(error, "status_code", None)
    advice = fatal_advice(status, str(error), has_worked=has_worked)
    if is_unreachable(error):
        advice = CHECK_SERVER
    # A 404 for a file or a thread is one case's trouble, not the run's.
    if advice is None or (status == 404 and not request_type_of(url)):
        return None
    # A refusal may quote the key, which is not at hand here to be blanked out.
    text = f"HTTP {status}." if status in (401, 403) else str(error)
    return EndpointError(f"Stopped, because {url} cannot be used. {text}\n{advice}")
