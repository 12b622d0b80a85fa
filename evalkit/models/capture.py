"""The application's own calls to models: whose they are, and each one followed to its last byte.

`hooks.py` shows this module the HTTP requests that any SDK sends. A `Watch` drives a `Call` for
each that asks a model for something.
"""

import atexit
import contextlib
import json
import logging
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from evalkit.core.credentials import (
    credentials_in,
    hide_credentials,
    public_url,
)
from evalkit.core.errors import NotFoundError, StopError, describe
from evalkit.core.internals import raw_stream
from evalkit.core.sessions import session_in
from evalkit.models.cache import key_digest, routing
from evalkit.models.call import Call, Route
from evalkit.models.caller import Scope
from evalkit.models.context import Logging, captures, current_context, scope_now
from evalkit.models.endpoint import is_unreachable
from evalkit.models.prices import provider_of
from evalkit.models.privacy import Privacy
from evalkit.models.providers import provider_at, read_events
from evalkit.models.providers.openai import UNFINISHED
from evalkit.models.providers.provider import BROKEN_STREAM, Exchange, Json, Provider
from evalkit.models.steps import current_span, innermost, model_step, tracing

log = logging.getLogger("evalkit")

CLOSED_EARLY = "The application closed the stream before the reply was complete."
_POLL = re.compile(r"/responses/([^/?]+)(?:/cancel)?/?(?:\?|$)")
_MOST_REMEMBERED = 10_000

# Background responses by id, oldest first. Each is logged when a poll finds that it has ended.
_in_background: dict[str, "Watch"] = {}


# Finding the log of a call


# Beside the replies, not in them: an attribute would change how they compare and serialize.
_log_of_object: dict[int, str] = {}
_log_of_reply_id: OrderedDict[str, str] = OrderedDict()


def log_id(reply: object) -> str:
    """The id of a call's log, from the reply, stream or error that the SDK gave.

    >>> ws.feedback(ek.log_id(reply), 1)
    """
    found = _log_of_object.get(id(raw_stream(reply)))
    found = found or _log_of_reply_id.get(getattr(reply, "response_id", None) or "")
    if found is None:
        raise NotFoundError(
            f"This {type(reply).__name__} did not come straight from a logged call. Pass what the "
            "SDK returned, or collect the ids: `with ek.log_context() as ids:`."
        )
    return found


# Following a call


class Watch:
    """One call of the application's. Nothing but a StopError ever comes out of it.

    Attributes:
        call: The call, whose `hit` is the reply if the cache had one.
        awaits_sdk: Whether an SDK may still make another attempt, or reject the reply.
    """

    def __init__(
        self,
        how: Logging | None,
        scope: Scope | None,
        api: Provider,
        url: str,
        request: Json,
        headers: Mapping[str, str],
    ) -> None:
        is_handed_over = how is not None
        if how is None:  # Nobody said that it may be stored, so it is only counted.
            assert scope
            how = Logging(scope.sink, privacy=Privacy(store_text=False))
        address, context = public_url(url), current_context.get()
        route = Route(
            api=api,
            url=address,
            provider=how.provider or provider_of(address),
            routing=routing(url, headers.items()) if scope else "",
            key_digest=key_digest(url, headers.items()) if scope else "",
            label=scope.label if scope else "",
            prices={**((scope and scope.prices) or {}), **how.prices},
        )
        metadata = {**how.metadata, **context.metadata}
        session_id = context.session_id or session_in(metadata) or session_in(request)
        columns = {"event_id": context.event_id, "session_id": session_id, "metadata": metadata}
        self._step = innermost(current_span(), scope)
        self._traced = tracing[0].sending(self._step, scope) if tracing else None
        if self._step:
            self._step.has_steps = True
            trace = self._step.trace
            trace.how = trace.how or (how if is_handed_over else None)
            trace.session_id = columns["session_id"] = session_id or trace.session_id
            columns["event_id"] = context.event_id or trace.id
        sink = scope.sink if scope else how.sink
        if self._traced and not is_handed_over:
            sink = self._traced.holding(sink)
        self.call = Call(sink, scope, route, request, columns, how.privacy, is_handed_over)
        if self._traced:
            self._traced.named(self.call.log_id)
        self.awaits_sdk = False
        self._scope = scope
        self._privacy = how.privacy
        self._sent = (headers, dict(parse_qsl(urlsplit(url).query)) if "?" in url else {}, request)
        self._lock = threading.RLock()
        self._body: Body | None = None
        self._failure: Exchange | None = None
        for ids in context.id_lists:
            ids.append(self.call.log_id)
        # A stream that this same target has open cannot end while the target waits.
        for other in list(scope.open_calls if scope else ()):
            other.step_aside()

    @classmethod
    def of(
        cls, how: Logging | None, url: str, headers: Mapping[str, str], content: bytes
    ) -> "Watch | None":
        """A watch on a request that was posted, if it asks a model and is evalkit's to log."""
        how = how or next(reversed(captures), None)
        scope = (how and how.scope) or scope_now()
        if not (how or scope) or (api := provider_at(url)) is None:
            return None
        try:
            request = json.loads(content)
        except (ValueError, RecursionError):
            return None
        if not (isinstance(request, dict) and api.is_request(request)):
            return None
        return cls(how, scope, api, url, request, headers)

    def admission(self, *, may_wait: bool) -> Iterator[Future[Any]]:
        """Before each attempt: what to wait for. See `Call.admission`."""
        if self._scope and self._scope.dry:
            raise StopError("A dry run makes no calls.")
        with self._harmless():
            if self.call.attempts:
                self._failure = self._outcome()
                self._body = None
                self.call.retry(self._failure)
            yield from self.call.admission(may_wait=may_wait)
            if self._scope and self.call.hit:
                self._scope.transcript.add(self.call.hit.exchange, self._privacy)
                self._scope.caller.write_hits()
                self._remember_id(self.call.hit.exchange)
                self._record_step()

    def sending(self) -> None:
        """An attempt starts."""
        self._failure = None
        self.call.sending()

    def receive(self, status: int) -> "Body":
        """An attempt has got a response. Its body is to be fed to what this returns."""
        self._body = Body(status, self.call.route.api, self.call.elapsed_ms, self._body_ended)
        if self._scope:
            self._scope.open_calls.add(self)
        return self._body

    def raised(self, error: BaseException) -> None:
        """An attempt got no response, or was not allowed."""
        if self._scope and isinstance(error, StopError):
            self._scope.stopped = error
        if self.call.attempts and self._failure is None and self._body is None:
            self._failure = self.call.no_reply(error, unreachable=is_unreachable(error))
        if not self.awaits_sdk:
            self._log(error=error)

    def sdk_returned(self, result: Any, error: BaseException | None = None) -> None:
        """The SDK is about to hand the application a result, or to raise an error in it."""
        self.awaits_sdk = False
        with contextlib.suppress(TypeError):  # A plain dict or string cannot be watched.
            handed = result if error is None else error
            weakref.finalize(handed, _log_of_object.pop, id(handed), None).atexit = False
            _log_of_object[id(handed)] = self.call.log_id
        if error is not None or self._body is None or self._body.has_ended:
            self._log(error=error)

    def step_aside(self) -> None:
        """Let the calls that wait for this open one go ahead."""
        self.call.step_aside()

    def close(self) -> None:
        """Log an open call as far as it has got."""
        self.awaits_sdk = False
        self._log(is_final=True)

    def _body_ended(self, body: "Body") -> None:
        if body is self._body and not self.awaits_sdk:
            self._log()

    def _outcome(self) -> Exchange:
        """What the latest attempt came to."""
        body = self._body
        if body is None:
            assert self._failure
            return self._failure
        exchange = self.call.read(body.text, body.status)
        if exchange.error:
            text = hide_credentials(body.text, credentials_in(list(self._sent)))
            exchange = self.call.read(text, body.status)
            if (
                body.status < 300
                and not body.exhausted
                and (exchange.error == BROKEN_STREAM or not exchange.streamed)
            ):
                exchange.error = body.interruption
        return exchange

    def _log(self, *, error: BaseException | None = None, is_final: bool = False) -> None:
        with self._lock, self._harmless():
            call, body, scope = self.call, self._body, self._scope
            if call.has_ended:
                return
            if not call.attempts:
                call.fail(error or StopError())
                if self._traced:
                    self._traced.named(None)
                return
            exchange = self._outcome()
            if exchange.body.get("status") in UNFINISHED and not (exchange.error or is_final):
                self._wait_for_poll(exchange.body["id"])
                return
            if body is None and isinstance(error, Exception) and not isinstance(error, StopError):
                exchange.error = describe(error)  # The SDK's words, which the application saw.
            if scope:
                scope.open_calls.discard(self)
                scope.transcript.add(exchange, self._privacy)
                if exchange.error:
                    scope.credentials.update(credentials_in(list(self._sent)))
            self._remember_id(exchange)
            if body is None:
                call.finish(exchange, None, call.elapsed_ms())
            else:
                may_keep = (
                    error is None
                    and body.is_whole
                    and exchange.body.get("status") not in UNFINISHED
                )
                call.finish(
                    exchange,
                    body.text if may_keep else None,
                    body.last_byte_ms,
                    body.first_token_ms,
                )
            self._record_step()

    def _record_step(self) -> None:
        if self._traced:
            self._traced.ended(self.call.row)
        if self._step and (self._traced is None or self._traced.needs_step):
            self._step.trace.record(model_step(self.call.row, self._step.id))

    def _wait_for_poll(self, response_id: str) -> None:
        self.step_aside()
        _in_background[response_id] = self
        if len(_in_background) > _MOST_REMEMBERED:
            _in_background.pop(next(iter(_in_background))).close()

    def _remember_id(self, exchange: Exchange) -> None:
        # Google's SDK builds its reply outside the call, so that one is known by its id.
        if isinstance(reply_id := exchange.body.get("responseId"), str):
            _log_of_reply_id[reply_id] = self.call.log_id
            if len(_log_of_reply_id) > _MOST_REMEMBERED:
                _log_of_reply_id.popitem(last=False)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except StopError:
            raise
        except Exception as error:
            log.warning("A call was not logged: %s", describe(error))
            self.step_aside()


class Body:
    """A copy of a response's body, taken as the application reads it.

    Attributes:
        exhausted: Whether it was read to its end.
        interruption: If not, why not.
    """

    def __init__(
        self,
        status: int,
        api: Provider,
        clock_ms: Callable[[], float],
        on_end: Callable[["Body"], None],
    ) -> None:
        self.status = status
        self.first_token_ms: float | None = None
        self.last_byte_ms = clock_ms()
        self.has_ended = self.exhausted = False
        self.interruption = CLOSED_EARLY
        self._api = api
        self._clock_ms = clock_ms
        self._on_end = on_end
        self._content = bytearray()
        self._searched = 0

    @property
    def text(self) -> str:
        """The body so far."""
        return self._content.decode(errors="replace")

    @property
    def is_whole(self) -> bool:
        """Whether nothing can be missing. A chat stream sends its usage after its finish reason."""
        return self.exhausted or self._api.name != "openai" or b"[DONE]" in self._content[-32:]

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of a response that is streamed."""
        self.last_byte_ms = self._clock_ms()
        self._content += chunk
        if self.first_token_ms is None:
            lines_end = self._content.rfind(b"\n") + 1
            lines = self._content[self._searched : lines_end].decode(errors="replace")
            if any(map(self._api.is_token, read_events(lines))):
                self.first_token_ms = self.last_byte_ms
            self._searched = lines_end

    def end(self, *, rest: bytes | None = None, error: BaseException | None = None) -> None:
        """The body ends with the bytes `rest`, on an error, or because it was closed."""
        if self.has_ended:
            return
        self.has_ended, self.exhausted = True, rest is not None
        self._content += rest or b""
        if isinstance(error, Exception):
            self.interruption = f"The stream broke off: {describe(error)}"
        self._on_end(self)


def polled(url: str, content: Callable[[], bytes]) -> None:
    """Log a background response, if this reply to another request says that it has ended."""
    found = _POLL.search(url) if _in_background else None
    if found and found[1] in _in_background:
        with contextlib.suppress(ValueError, AttributeError, RuntimeError):
            if json.loads(content()).get("status") not in (*UNFINISHED, None):
                _in_background.pop(found[1]).receive(200).end(rest=content())


@atexit.register
def _log_what_is_in_background() -> None:
    while _in_background:
        _in_background.popitem()[1].close()
