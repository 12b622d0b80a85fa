"""Whose a call or a step made here is: which workspace, result, event and session it belongs to."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from evalkit.core.credentials import without_credentials
from evalkit.core.errors import InputError
from evalkit.core.values import plain
from evalkit.models.call import LogSink
from evalkit.models.caller import Scope, current_scope
from evalkit.models.prices import Price
from evalkit.models.privacy import Privacy


@dataclass(frozen=True, eq=False)
class Logging:
    """How the calls of a `ws.client`, or those under `ws.capture`, are logged.

    Attributes:
        scope: The result that they belong to, whatever thread they are made on.
    """

    sink: LogSink
    metadata: Mapping[str, Any] = field(default_factory=dict)
    prices: Mapping[str, Price] = field(default_factory=dict)
    provider: str | None = None
    privacy: Privacy = field(default_factory=Privacy)
    scope: Scope | None = None


# The captures that are on, of which the newest gets the calls.
captures: list[Logging] = []


@dataclass(frozen=True)
class LogContext:
    """What the enclosing `log_context` blocks say, and their lists of log ids."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    event_id: str | None = None
    session_id: str | None = None
    id_lists: tuple[list[str], ...] = ()


_NO_CONTEXT = LogContext()
current_context: ContextVar[LogContext] = ContextVar("evalkit_context", default=_NO_CONTEXT)


@contextlib.contextmanager
def log_context(
    *,
    metadata: Mapping[str, Any] | None = None,
    event_id: str | None = None,
    session_id: str | None = None,
) -> Iterator[list[str]]:
    """Label the calls that are logged within the block, in this thread or task.

    >>> with ek.log_context(event_id="ticket-812", metadata={"plan": "pro"}) as log_ids:
    ...     my_app("Where is my order?")

    Args:
        metadata: Joins the client's metadata, and that of enclosing blocks.
        event_id: Groups the calls, such as those that serve one request of a user.
        session_id: The conversation that they are part of.

    Yields:
        The ids of the calls' logs, in a list that grows as they are made.
    """
    outer, ids = current_context.get(), list[str]()
    token = current_context.set(
        LogContext(
            {**outer.metadata, **check_metadata(metadata)},
            outer.event_id if event_id is None else str(event_id),
            outer.session_id if session_id is None else str(session_id),
            (*outer.id_lists, ids),
        )
    )
    try:
        yield ids
    finally:
        current_context.reset(token)


def check_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of the user's metadata without credentials, refused unless it is a dict."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InputError(f"metadata= takes a dict such as {{'app': 'support'}}, not {metadata!r}.")
    return dict(without_credentials(plain(metadata or {})))


def scope_now() -> Scope | None:
    """The result that a call made here belongs to."""
    scope = current_scope.get()
    if scope is None or scope in scope.caller.answering:
        return scope
    # A worker thread or task that an earlier case started. With one case under way, it works
    # for that one. With several there is no telling, but the run's budget must still see it.
    match list(scope.caller.answering):
        case []:
            return None
        case [only]:
            return only
    return scope
