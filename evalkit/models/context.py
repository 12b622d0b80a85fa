"""Labelling single calls of a logging client, and finding their logs."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from evalkit.core.credentials import without_credentials
from evalkit.core.errors import InputError, NotFoundError
from evalkit.core.values import plain


@dataclass(frozen=True)
class Labels:
    """What the enclosing `log_context` blocks say, and their lists of log ids."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    event_id: str | None = None
    id_lists: tuple[list[str], ...] = ()

    def note(self, log_id: str) -> None:
        """Tell each block of a call that was made within it."""
        for ids in self.id_lists:
            ids.append(log_id)


_labels: ContextVar[Labels] = ContextVar("evalkit_labels")
# Beside the replies, not in them: an attribute would change how they compare and serialize.
_log_ids: dict[int, str] = {}


@contextlib.contextmanager
def log_context(
    *, metadata: Mapping[str, Any] | None = None, event_id: str | None = None
) -> Iterator[list[str]]:
    """Label the calls that any `ws.client` makes within the block, in this thread or task.

    Args:
        metadata: Joins the client's metadata, and that of enclosing blocks.
        event_id: Groups the calls, such as those that serve one request of a user.

    Yields:
        The ids of the calls' logs, in a list that grows as they are made.
    """
    outer, ids = current(), list[str]()
    token = _labels.set(
        Labels(
            {**outer.metadata, **check_metadata(metadata)},
            outer.event_id if event_id is None else str(event_id),
            (*outer.id_lists, ids),
        )
    )
    try:
        yield ids
    finally:
        _labels.reset(token)


def log_id(reply: object) -> str:
    """The id of a call's log, from the reply, stream or error that a `ws.client` gave."""
    reply = getattr(reply, "_raw_stream", reply)  # The SDK's `.stream()` helpers wrap theirs.
    if id(reply) not in _log_ids:
        raise NotFoundError(
            f"This {type(reply).__name__} did not come straight from a ws.client. Pass what the "
            "call returned, or collect the ids: `with ek.log_context() as ids:`."
        )
    return _log_ids[id(reply)]


def current() -> Labels:
    """The labels for a call that is made now."""
    return _labels.get(None) or Labels()


def remember(reply: object, log_id: str) -> None:
    """Note a reply's log for as long as the reply lives."""
    with contextlib.suppress(TypeError):  # A plain dict or string cannot be watched.
        weakref.finalize(reply, _log_ids.pop, id(reply), None).atexit = False
        _log_ids[id(reply)] = log_id


def check_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of the user's metadata without credentials, refused unless it is a dict."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InputError(f"metadata= takes a dict such as {{'app': 'support'}}, not {metadata!r}.")
    return dict(without_credentials(plain(metadata or {})))
