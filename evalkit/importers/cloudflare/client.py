"""Requests to one gateway's API, within its rate limit."""

import json
import os
import time
from collections import deque
from typing import Any
from urllib.parse import quote

import httpx2

from evalkit.core.errors import EvalkitError, InputError

PAGE_SIZE = 50
_API = "https://api.cloudflare.com/client/v4"
# The limit is 1,200 for each user, dashboard included, and passing it blocks all of them.
_REQUESTS, _WINDOW_SECONDS = 1100, 300
_ATTEMPTS = 5


class PullError(EvalkitError):
    """Cloudflare's API refused a request, or did not answer as documented."""


class Pace:
    """Keeps requests within the rate limit."""

    def __init__(self) -> None:
        self._sent: deque[float] = deque(maxlen=_REQUESTS)

    def wait(self) -> None:
        """Wait until one more request may be sent."""
        if len(self._sent) == _REQUESTS:
            time.sleep(max(0, self._sent[0] + _WINDOW_SECONDS - time.monotonic()))
        self._sent.append(time.monotonic())


_paces: dict[str, Pace] = {}


class Gateway:
    """The API of one gateway."""

    def __init__(self, account: str, name: str, token: str | None, base_url: str | None) -> None:
        token = (token or os.environ.get("CLOUDFLARE_API_TOKEN") or "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise InputError(
                "Pass token=, or set CLOUDFLARE_API_TOKEN, to an API token with the permission "
                "AI Gateway Read."
            )
        if not all(isinstance(part, str) and part.strip(". ") for part in (account, name)):
            raise InputError("Give the account's id and the gateway's name, both as text.")
        base = (base_url or os.environ.get("CLOUDFLARE_BASE_URL") or _API).rstrip("/")
        self.name = name
        self.key = f"{account}/{name}"
        self._url = (
            f"{base}/accounts/{quote(account, safe='')}/ai-gateway/gateways/{quote(name, safe='')}"
        )
        self._http = httpx2.Client(headers={"Authorization": f"Bearer {token}"}, timeout=60)
        self._pace = _paces.setdefault(base, Pace())

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def page(self, path: str, page: int, **query: Any) -> tuple[list[dict[str, Any]], int | None]:
        """One page of a list, and the length of the whole list if the reply gives it."""
        params = {key: x if isinstance(x, str) else json.dumps(x) for key, x in query.items() if x}
        reply = self._get(path, {"page": page, "per_page": PAGE_SIZE, **params})
        try:
            body = reply.raise_for_status().json()
            rows = [dict(row) for row in body["result"]]
            return rows, (body.get("result_info") or {}).get("total_count")
        except (httpx2.HTTPStatusError, KeyError, TypeError, ValueError):
            raise self._refusal(path, reply) from None

    def has(self, log_id: str) -> bool:
        """Whether the gateway still holds a log."""
        return self._part(log_id, "") is not None

    def body(self, log_id: str, side: str) -> str | None:
        """A log's "request" or "response", or None if it was not stored or is not text."""
        reply = self._part(log_id, f"/{side}")
        if reply is None or reply.headers.get("content-type", "").startswith(("audio/", "image/")):
            return None
        return reply.text

    def _part(self, log_id: str, part: str) -> httpx2.Response | None:
        path = f"logs/{quote(log_id, safe='')}{part}"
        reply = self._get(path, {})
        if reply.status_code not in (200, 404):
            raise self._refusal(path, reply)
        return reply if reply.status_code == 200 else None

    def _get(self, path: str, params: dict[str, Any]) -> httpx2.Response:
        for attempt in range(1, _ATTEMPTS + 1):
            self._pace.wait()
            try:
                reply = self._http.get(f"{self._url}/{path}", params=params)
            except (httpx2.RequestError, httpx2.InvalidURL) as error:
                if attempt == _ATTEMPTS:
                    raise PullError(f"{self._url} cannot be reached: {error}.") from None
            else:
                if attempt == _ATTEMPTS or not (reply.is_server_error or reply.status_code == 429):
                    break
                if reply.status_code == 429:
                    asked = reply.headers.get("retry-after", "")
                    time.sleep(
                        min(float(asked), 3600)
                        if asked.replace(".", "", 1).isdigit()
                        else _WINDOW_SECONDS
                    )
                    continue
            time.sleep(2**attempt / 8)
        return reply

    def _refusal(self, path: str, reply: httpx2.Response) -> PullError:
        mend = {
            401: "Check the token.",
            403: "The token needs the permission AI Gateway Read on this account.",
            404: "Check the account's id and the gateway's name.",
        }.get(reply.status_code, "Pull again to go on from here.")
        return PullError(
            f"Cloudflare answered {reply.status_code} for the {path} of {self.key}: "
            f"{reply.text[:300]}. {mend}"
        )
