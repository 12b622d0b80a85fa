"""The path of evalkit's own calls: the cache, then the budget, then attempts at the endpoint."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evalkit.models.bodies import Call, read_call
from evalkit.models.channel import Channel, is_transient
from evalkit.models.errors import EndpointError, StopError
from evalkit.models.exchange import Exchange
from evalkit.models.model import Model, as_response_format
from evalkit.store.cache import Entry

if TYPE_CHECKING:
    from evalkit.models.scope import Scope

CHAT = "/chat/completions"


@dataclass(slots=True)
class Reply:
    """A model's answer. From the cache, it has the cost and duration of the original call.

    Attributes:
        body: The whole response.
        parsed: What the caller's `parse` function made of it.
    """

    text: str | None
    tool_calls: list[dict[str, Any]] | None
    refusal: str | None
    finish_reason: str | None
    body: Mapping[str, Any]
    tokens_in: int | None
    tokens_out: int | None
    cost: float | None
    duration_ms: float
    cached: bool
    log_id: str
    parsed: Any = None

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next turn of the conversation."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text or self.refusal or self.text, **calls}


def chat_request(
    model: Model, messages: Sequence[Mapping[str, Any]], params: Mapping[str, Any]
) -> dict[str, Any]:
    """The body of a chat request."""
    request = {**params, **model.fields, "model": model.name, "messages": list(messages)}
    if "response_format" in request:
        request["response_format"] = as_response_format(request["response_format"])
    return request


def read_vectors(reply: Reply) -> list[list[float]]:
    """The vectors of an embeddings reply, in the order of the texts."""
    items = sorted(reply.body["data"], key=lambda item: item.get("index") or 0)
    return [item["embedding"] for item in items]


def peek(scope: "Scope", channel: Channel, request: Mapping[str, Any]) -> Reply | None:
    """The cached reply to a chat request, leaving no trace."""
    exchange = _exchange(scope, channel, CHAT, request)
    hit = exchange.lookup()
    exchange.discard()
    return _reply(exchange, hit[0], None) if hit else None


async def call(
    scope: "Scope",
    channel: Channel,
    path: str,
    request: Mapping[str, Any],
    parse: Callable[[Reply], Any] | None,
) -> Reply:
    """Get a reply, log it, and cache it unless `parse` rejects it."""
    exchange = _exchange(scope, channel, path, request)
    try:
        if twin := exchange.twin():
            await asyncio.wrap_future(twin)
        if hit := exchange.lookup():
            channel.succeeded()
            if cached := _accept(exchange, hit[0], parse):
                await _replay(scope, exchange, hit)
                return cached
        answer, response = await _send(exchange, channel, path)
        reply = _reply(exchange, answer, parse)
    except BaseException as error:
        exchange.discard()
        if isinstance(error, StopError):
            scope.stopped = error
        raise
    exchange.keep(response)
    return reply


def _accept(exchange: Exchange, answer: Call, parse: Callable[[Reply], Any] | None) -> Reply | None:
    """A cached answer as a reply, unless `parse` has grown stricter since it was kept."""
    try:
        return _reply(exchange, answer, parse)
    except Exception:
        return None


async def _replay(scope: "Scope", exchange: Exchange, hit: tuple[Call, Entry]) -> None:
    exchange.replay(*hit)
    try:
        await asyncio.sleep(0)  # Other tasks add their hits, and one transaction stores them all.
    finally:
        scope.caller.write_hits()


async def _send(exchange: Exchange, channel: Channel, path: str) -> tuple[Call, str]:
    """Try until there is a good reply or no point in going on. It all makes one log."""
    post, answer, duration_ms = channel.open(), None, 0.0
    try:
        while True:
            if granted := exchange.reserve():
                await asyncio.wrap_future(granted)
            async with channel.throttle:
                if channel.dead:
                    raise EndpointError(channel.dead)
                exchange.start_attempt()
                answer, started = None, time.perf_counter()
                attempt = await post(path, exchange.payload)
                duration_ms = (time.perf_counter() - started) * 1000
                answer = _read(exchange, attempt.status, attempt.text)
                if answer.error is None:
                    channel.succeeded()
                    channel.throttle.lift()
                    break
                if is_transient(attempt, answer):
                    channel.throttle.lower(started)
                # An attempt that timed out may be billed, so the next needs money of its own.
                billed = attempt.status is None and not attempt.unreachable
                exchange.free_budget(None if billed else 0.0)
                pause = channel.pause_before_retry(attempt, answer, exchange.attempts)
            await asyncio.sleep(pause)
    except BaseException as error:
        if answer is None:
            exchange.fail(error)
        else:
            exchange.free_budget(0.0)
            exchange.finish(answer, duration_ms)
        raise
    exchange.finish(answer, duration_ms)
    return answer, attempt.text


def _read(exchange: Exchange, status: int | None, text: str) -> Call:
    answer = read_call(exchange.request, None if status is None else text, status, exchange.url)
    if status is None:
        answer.error = text
    elif answer.error is None and not (answer.body.get("choices") or answer.body.get("data")):
        answer.error = f"The reply holds no answer: {text[:500]}"
    return answer


def _exchange(scope: "Scope", channel: Channel, path: str, request: Mapping[str, Any]) -> Exchange:
    return Exchange(
        scope.caller.store,
        scope,
        channel.endpoint + path,
        request,
        provider=channel.provider,
        routing=channel.routing,
        key_digest=channel.key_digest,
        label=channel.model.label,
        prices=channel.prices,
    )


def _reply(exchange: Exchange, answer: Call, parse: Callable[[Reply], Any] | None) -> Reply:
    reply = Reply(
        text=answer.text,
        tool_calls=answer.tool_calls,
        refusal=answer.refusal,
        finish_reason=answer.finish_reason,
        body=answer.body,
        tokens_in=answer.usage.tokens_in,
        tokens_out=answer.usage.tokens_out,
        cost=exchange.cost,
        duration_ms=exchange.duration_ms,
        cached=exchange.attempts == 0,
        log_id=exchange.log_id,
    )
    if parse is not None:
        reply.parsed = parse(reply)
    return reply
