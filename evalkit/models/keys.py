"""What makes two requests the same to the cache."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from evalkit.core.values import to_json

_INCIDENTAL = re.compile(
    r"^(accept|connection|content-|host$|user-agent|x-stainless|baggage)"
    r"|trace|request-id|correlation|idempotency"
    # Only at the end: every header of the gateway Portkey has "key" in its name.
    r"|(auth|authorization|key|token|secret|cookie|signature|password)$",
    re.IGNORECASE,
)


def encode_request(request: Mapping[str, Any]) -> bytes:
    """A request as it is sent and hashed. The order of a schema's fields matters, so it stays."""
    return to_json(dict(sorted(request.items()))).encode()


def routing(url: str, headers: Iterable[tuple[str, str]]) -> str:
    """A digest of the query and headers that may change the answer; empty if there are none.

    Gateways choose the model by such things. Keys and tracing ids are left out.
    """
    pairs = sorted(
        (name.lower(), value)
        for name, value in (*parse_qsl(urlsplit(url).query), *headers)
        if not _INCIDENTAL.search(name)
    )
    return hashlib.sha256(to_json(pairs).encode()).hexdigest()[:12] if pairs else ""
