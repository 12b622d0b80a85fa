"""Keeping credentials out of everything that is stored or shown."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

_CREDENTIAL = re.compile(r"auth|key|token|secret|cookie|signature|password", re.IGNORECASE)
_SHORTEST_SECRET = 8  # Anything shorter is a placeholder such as "none", and a common word.


def is_credential(name: str) -> bool:
    """Whether a header or a query parameter of this name is likely to hold a secret."""
    return bool(_CREDENTIAL.search(name))


def public_url(url: str) -> str:
    """A URL without its user, password and query, any of which may be a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def hide_keys(text: str, headers: Iterable[tuple[str, str]]) -> str:
    """A text without the credentials in these headers, which some servers quote in errors."""
    for name, value in headers:
        secret = value.rpartition(" ")[2]
        if len(secret) >= _SHORTEST_SECRET and is_credential(name):
            text = text.replace(secret, "[key]")
    return text


def without_secrets(body: Mapping[str, Any]) -> Mapping[str, Any]:
    """A body without the credentials that gateways, remote tools and data sources take."""
    for name in ("tools", "data_sources"):
        if isinstance(body.get(name), list):
            body = {**body, name: [_public_tool(item) for item in body[name]]}
    return {key: value for key, value in body.items() if key != "api_key"}


def _public_tool(tool: Any) -> Any:
    if not isinstance(tool, Mapping) or tool.get("type") == "function":
        return tool
    secret = ("authorization", "headers", "authentication")
    return {key: _public_tool(value) for key, value in tool.items() if key not in secret}
