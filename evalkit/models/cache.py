"""What makes two requests the same, and what a call asks of a cache of their replies."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit

from evalkit.core.values import to_json
from evalkit.store.cache import Entry

Headers = Iterable[tuple[str, str]]

# Both lists name what cannot change the answer. Any header that they do not know counts.
_PLUMBING = re.compile(
    r"accept(-encoding)?|connection|content-(type|length|encoding)|host|user-agent|x-stainless-.*"
    r"|baggage|trace(parent|state)|b3|x-b3-.*|x-datadog-.*|sentry-trace|x-cloud-trace-context"
    r"|(.*-)?((trace|span|request|correlation)-?id|idempotency-key)|x-amz-date"
)
_API_KEY = re.compile(
    r"(proxy-|cf-aig-)?authorization|helicone-auth|cookie|(x-)?(key|token)|sig"
    r"|(x-(goog-|portkey-|litellm-)?)?api[-_]?key|x-(auth|access|amz-security)-token"
    r"|(ocp-apim-)?subscription-key"
)


class Cache(Protocol):
    """What a `Call` asks of a cache."""

    def join(self, key: bytes) -> tuple[bool, Future[Any] | None]:
        """Whether a call is the first in flight with its key, and what to wait for before `get`."""

    def leave(self, key: bytes) -> None:
        """Let the calls that wait for the first one with this key go ahead."""

    def get(self, key: bytes) -> Entry | None:
        """The reply under a key."""

    def put(self, key: bytes, entry: Entry, log_id: str, result_id: str | None) -> None:
        """Keep a reply, and note the log and result that it belongs to."""

    def link(self, key: bytes, log_id: str, result_id: str | None) -> None:
        """Note, by the next `write_links`, one more log and result that a reply belongs to."""

    def write_links(self) -> None:
        """Store the links that have been noted."""


def encode_request(request: Mapping[str, Any]) -> bytes:
    """A request as it is sent and hashed. The order of a schema's fields matters, so it stays."""
    return to_json(dict(sorted(request.items()))).encode()


def routing(url: str, headers: Headers) -> str:
    """A digest of the query and headers that may change the answer; empty if there are none.

    Gateways choose the model by such things. API keys and tracing ids are left out.
    """
    return _digest(
        (name, value)
        for name, value in _sent(url, headers)
        if not (_PLUMBING.fullmatch(name) or _API_KEY.fullmatch(name))
    )


def key_digest(url: str, headers: Headers) -> str:
    """A digest of the API keys in a request, too short to find them by."""
    keys = [pair for pair in _sent(url, headers) if _API_KEY.fullmatch(pair[0])]
    return _digest([*keys, ("user", urlsplit(url).netloc.rpartition("@")[0])])[:8]


def may_share(asker: str | None, other: str) -> bool:
    """Whether a reply that one caller got may answer another. Each is `<key digest> <label>`.

    A gateway may choose the model by the API key. But keys are also rotated, so a new key alone
    does not make a new caller: it takes a new key under another label.
    """
    if asker is None:
        return True
    (key, _, label), (other_key, _, other_label) = asker.partition(" "), other.partition(" ")
    return key == other_key or label == other_label


def _sent(url: str, headers: Headers) -> list[tuple[str, str]]:
    return [(name.lower(), value) for name, value in (*parse_qsl(urlsplit(url).query), *headers)]


def _digest(pairs: Headers) -> str:
    listed = sorted(pairs)
    return hashlib.sha256(to_json(listed).encode()).hexdigest()[:12] if listed else ""
