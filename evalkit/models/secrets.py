"""Keeping credentials out of everything that is stored or shown."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

# The names of fields that surely hold a credential, in a pattern that DuckDB reads too.
SECRET_NAME = (
    r"(?:[\w.-]*api[-_ ]?key|(?:proxy-|cf-aig-|[\w.]*header\.)?authorization|(?:set-)?cookie"
    r"|(?:access|aws_session|azure_ad)[-_ ]?token|(?:aws_)?secret[-_ ]?(?:access[-_ ]?)?key"
    r"|client_secret|vertex_credentials)"
)
# Headers and query parameters are the user's plumbing, not their data, so a hint is enough.
_CREDENTIAL = re.compile(r"auth|key|token|secret|cookie|signature|password", re.IGNORECASE)
_HEADERS = ("headers", "extra_headers")
_SHORTEST_SECRET = 8  # Anything shorter is a placeholder such as "none", and a common word.


@functools.lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Whether a field or a column of this name holds credentials."""
    return re.fullmatch(SECRET_NAME, name.strip(), re.IGNORECASE) is not None


def public_url(url: str) -> str:
    """A URL without its user, password and query, any of which may be a key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def hide_keys(text: str, headers: Iterable[tuple[str, str]]) -> str:
    """A text without the credentials in these headers, which some servers quote in errors."""
    for name, value in headers:
        secret = value.rpartition(" ")[2]
        if len(secret) >= _SHORTEST_SECRET and _CREDENTIAL.search(name):
            text = text.replace(secret, "[key]")
    return text


def without_secrets(body: Mapping[str, Any]) -> Mapping[str, Any]:
    """A body without the credentials that gateways, remote tools and data sources take."""
    for name in ("tools", "data_sources"):
        if isinstance(body.get(name), list):
            body = {**body, name: [_public_tool(item) for item in body[name]]}
    return {key: value for key, value in body.items() if not (key in _HEADERS or is_secret(key))}


def _public_tool(tool: Any) -> Any:
    if not isinstance(tool, Mapping) or tool.get("type") == "function":
        return tool
    secret = ("authorization", "headers", "authentication")
    return {key: _public_tool(value) for key, value in tool.items() if key not in secret}
