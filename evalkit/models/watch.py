"""One call of a logging client, followed through the SDK's retries to its last byte."""

import atexit
import contextlib
import json
import logging
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from evalkit.core.credentials import credentials_in, hide_credentials, public_url
from evalkit.core.errors import describe
from evalkit.models import context
from evalkit.models.bodies import Call, read_call, request_type_of
from evalkit.models.errors import StopError
from evalkit.models.exchange import Exchange
from evalkit.models.keys import key_digest, routing
from evalkit.models.prices import Price, provider_of
from evalkit.models.privacy import Privacy
from evalkit.models.scope import Scope, current_scope
from evalkit.models.streams import CUT_OFF, is_stream
from evalkit.models.tap import Tap
from evalkit.store.store import Store

log = logging.getLogger("evalkit")

# Background responses by id, oldest first. Each is logged when a poll finds that it has ended.
_in_background: dict[str, "Watch"] = {}
_MOST_IN_BACKGROUND = 1000
_NOT_ENDED = ("queued", "in_progress")


@dataclass(frozen=True)
class Settings:
    """How a client logs. `scope` pins it to one result, whatever thread it is used in."""

    store: Store
    metadata: Mapping[str, Any] = field(default_factory=dict)
    prices: Mapping[str, Price] = field(default_factory=dict)
    provider: str | None = None
    privacy: Privacy = field(default_factory=Privacy)
    scope: Scope | None = None


class Watch:
    """The client's hooks tell it what happens. Nothing but a StopError ever comes out of it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scope = settings.scope or current_scope.get()
        self._exchange: Exchange | None = None
        self._sent: list[Mapping[str, Any]] = []
        self._response: Any = None
        self._status: int | None = None
        self._text = ""
        self._tap: Tap | None = None
        self._duration_ms = 0.0
        self._began = self._reserved = self._logged = False

    def begin(self, request: Any) -> Future[None] | None:
        """Before each attempt. If an identical call is in flight, a future for its end."""
        if self._scope and self._scope.dry:
            raise StopError("A dry run makes no calls.")
        if self._exchange and self._response is None:
            # An attempt that timed out may be billed, so the next needs money of its own.
            self._exchange.free_budget(None)
            self._reserved = False
        self._response = None
        if self._began:
            return None
        self._began = True
        with self._harmless():
            url = public_url(str(request.url))
            if request.method == "POST" and request_type_of(url):
                self._exchange = self._open(url, request)
                # A stream that this same target has open cannot end while the target waits.
                for other in list(self._scope.open_calls if self._scope else ()):
                    other.step_aside()
                return self._exchange.twin()
        return None

    def cached(self, request: Any) -> Any:
        """The cached response, if there is one."""
        with self._harmless():
            if not (self._scope and self._exchange) or self._exchange.attempts:
                return None
            if hit := self._exchange.lookup():
                self._logged = True
                self._exchange.replay(*hit)
                self._scope.caller.write_hits()
                return _cached_response(request, hit[1].response)
        return None

    def reserve(self, *, may_wait: bool) -> Future[None] | None:
        """If the attempt must wait for the budget, a future that is done when it may start."""
        with self._harmless():
            if self._exchange and not self._reserved:
                self._reserved = True
                return self._exchange.reserve(may_wait=may_wait)
        return None

    def sending(self) -> None:
        """An attempt starts."""
        if self._exchange:
            self._exchange.start_attempt()

    def received(self, response: Any) -> None:
        """An attempt has got a response, whose body may be still to come."""
        self._response = response
        if self._exchange:
            self._duration_ms = self._exchange.elapsed_ms()
            if response.is_success and not response.is_closed:
                self._tap = Tap(response, self._exchange.elapsed_ms, self._stream_ended)

    def returned(self, result: Any) -> None:
        """The SDK is about to hand the application its result."""
        with self._harmless():
            if self._exchange is None:
                self._polled()
                return
            context.remember(result, self._exchange.log_id)
            if self._tap is None:
                self._take_response()
                self._replied()
            elif self._scope and not self._logged:
                self._scope.open_calls.add(self)
        self._response = None  # So that a stream which the application drops can be collected.

    def raised(self, error: BaseException) -> None:
        """The SDK is about to raise an error in the application."""
        if self._scope and isinstance(error, StopError):
            self._scope.stopped = error
        if self._exchange is None or self._logged:
            return
        with self._harmless():
            context.remember(error, self._exchange.log_id)
            if self._response is None:
                self._logged = True
                self._exchange.discard()
                self._exchange.fail(error)
            else:  # An HTTP error, or a good reply that `parse` would not take.
                self._take_response()
                self._log(self._read(), keep=False)

    def step_aside(self) -> None:
        """Let the calls that wait for this open one go ahead."""
        if self._exchange:
            self._exchange.step_aside()

    def close(self) -> None:
        """Log an open call as far as it has got."""
        with self._harmless():
            if self._tap:
                self._tap.end()
            else:
                self._log(self._read(), keep=False)

    def _open(self, url: str, request: Any) -> Exchange:
        settings, scope, labels = self._settings, self._scope, context.current()
        headers = request.headers.items()
        self._sent = [dict(headers), dict(request.url.params)]
        exchange = Exchange(
            scope.caller.store if scope else settings.store,
            scope,
            url,
            json.loads(request.content),
            provider=settings.provider or provider_of(url),
            routing=routing(str(request.url), headers) if scope else "",
            key_digest=key_digest(str(request.url), headers) if scope else "",
            label=scope.label if scope else "",
            prices=settings.prices,
            privacy=settings.privacy,
            metadata={**settings.metadata, **labels.metadata},
            event_id=labels.event_id,
        )
        labels.note(exchange.log_id)
        return exchange

    def _take_response(self) -> None:
        if self._response is not None:
            self._status = self._response.status_code
            with contextlib.suppress(RuntimeError):  # The SDK may give up on a body unread.
                self._text = self._response.text

    def _read(self) -> Call:
        assert self._exchange
        url, request = self._exchange.url, self._exchange.request
        call = read_call(request, self._text, self._status, url)
        if call.error:
            text = hide_credentials(self._text, credentials_in([*self._sent, request]))
            call = read_call(request, text, self._status, url)
        return call

    def _replied(self) -> None:
        if self._logged:
            return
        call = self._read()
        if call.body.get("status") not in _NOT_ENDED:
            self._log(call, keep=True)
            return
        self.step_aside()
        _in_background[call.body["id"]] = self
        if self._scope:
            self._scope.open_calls.add(self)
        if len(_in_background) > _MOST_IN_BACKGROUND:
            _in_background.pop(next(iter(_in_background))).close()

    def _polled(self) -> None:
        response = self._response
        if not (_in_background and response is not None and response.is_closed):
            return
        name = response.url.path.removesuffix("/cancel").rpartition("/responses/")[2]
        if name in _in_background and response.json().get("status") not in (*_NOT_ENDED, None):
            started = _in_background.pop(name)
            assert started._exchange
            started._text, started._duration_ms = response.text, started._exchange.elapsed_ms()
            started.close()

    def _stream_ended(self, tap: Tap) -> None:
        with self._harmless():
            self._status, self._text, self._duration_ms = 200, tap.text(), tap.last_byte_ms
            call = self._read()
            if call.error and (call.error == CUT_OFF or not self._text):
                call.error = tap.interruption or CUT_OFF
            # A chat stream has its finish reason before its usage, so an early close loses some.
            whole = tap.exhausted or "[DONE]" in self._text[-32:] or call.request_type != "chat"
            self._log(call, keep=whole, ttft_ms=tap.first_token_ms)

    def _log(self, call: Call, *, keep: bool, ttft_ms: float | None = None) -> None:
        assert self._exchange
        if self._logged:
            return
        self._logged = True
        if self._scope:
            self._scope.open_calls.discard(self)
        self._exchange.finish(call, self._duration_ms, ttft_ms)
        if keep and call.error is None:
            self._exchange.keep(self._text)
        else:
            self._exchange.discard()

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except StopError:
            raise
        except Exception as error:
            log.warning("A call was not logged: %s", describe(error))
            self.step_aside()


def _cached_response(request: Any, text: str) -> Any:
    # The SDK runs on httpx2 or on httpx, and wants a response of the request's own library.
    library = sys.modules[type(request).__module__.partition(".")[0]]
    kind = "text/event-stream" if is_stream(text) else "application/json"
    response = library.Response(200, headers={"content-type": kind}, text=text, request=request)
    response.elapsed = timedelta(0)
    return response


@atexit.register
def _log_what_is_in_background() -> None:
    while _in_background:
        _in_background.popitem()[1].close()
