"""Pulling logs, feedback and saved datasets from Cloudflare AI Gateway's API."""

import itertools
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2

from evalkit.core.errors import EvalkitError, InputError
from evalkit.core.progress import progress
from evalkit.core.values import Row
from evalkit.importers.context import FileRecord, ImportOptions
from evalkit.importers.formats.cloudflare import GATEWAY, NAME, Cloudflare, add_dataset, log
from evalkit.importers.formats.format import FormatReader
from evalkit.importers.pipeline import ImportOutcome, Pipeline
from evalkit.store import filters
from evalkit.store.selection import Selection
from evalkit.store.staging import staging
from evalkit.store.store import Store

# Requests to one gateway's API, within its rate limit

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


# An incremental pull. Logs are walked by time, since numbered pages shift as the log grows

_TICK = timedelta(milliseconds=1)
# A log is dated by its call's start but stored after its end, so it can appear behind newer ones.
_LATENESS = timedelta(hours=1)
_BATCH = 1000


def pull(store: Store, gateway: Gateway, *, bodies: bool) -> ImportOutcome:
    """Fetch new logs, then feedback and datasets. What arrived stays if the pull is cut short."""
    outcome = ImportOutcome("logs", sources={gateway.key: NAME})
    start, known = _resume(store, gateway)
    batch: list[Row] = []
    try:
        with progress("Pulling", None, "logs") as bar:
            for item in _walk(gateway, start):
                if item["id"] not in known:
                    batch.append(_with_bodies(gateway, item) if bodies else item)
                    bar.update()
                if len(batch) == _BATCH:
                    full, batch = batch, []
                    _land(store, gateway, full, outcome)
    finally:
        _land(store, gateway, batch, outcome)
    if changed := _pull_feedback(store, gateway):
        outcome.beside["feedback"] = changed
    try:
        listed = [{**dataset, "gateway_id": gateway.name} for dataset in _datasets(gateway)]
    except PullError as error:  # They are deprecated, and newer accounts do not have them.
        outcome.notes.append(f"No datasets were fetched. {error}")
    else:
        _import(store, gateway, listed, outcome)
    return outcome


def _resume(store: Store, gateway: Gateway) -> tuple[datetime | None, set[str]]:
    """The time after which to list, and the ids after it that are stored already."""
    state = store.documents.get("pulls", gateway.key)
    if not state or "newest" not in state:
        return None, set()
    newest = datetime.fromisoformat(state["newest"])
    earlier = newest - _LATENESS
    rows = Selection(store, "logs").where(
        metadata={GATEWAY: gateway.name}, created_at=filters.gt(earlier)
    )
    known = set(rows.query("select id from rows")["id"].to_pylist())
    # One request tells whether any log came late, which spares listing the last hour again.
    _, there = gateway.page("logs", 1, filters=[_time("gt", earlier), _time("lt", newest + _TICK)])
    return newest - _TICK if there == len(known) else earlier, known


def _walk(gateway: Gateway, after: datetime | None, *conditions: Row) -> Iterator[Row]:
    """Every log after a time that meets the conditions, oldest first, each once."""
    seen: dict[str, datetime] = {}
    page = 1
    while True:
        rows, _ = gateway.page(
            "logs",
            page,
            order_by="created_at",
            order_by_direction="asc",
            filters=[*conditions, *([_time("gt", after)] if after else [])],
        )
        times = _checked_times(rows, after)
        yield from (row for row in rows if row["id"] not in seen)
        if len(rows) < PAGE_SIZE:
            return
        seen |= {row["id"]: time for row, time in zip(rows, times, strict=True)}
        # Ask again from just before the last row, since others may share its millisecond.
        if after is None or times[-1] - _TICK > after:
            after, page = times[-1] - _TICK, 1
            seen = {key: time for key, time in seen.items() if time >= after - _TICK}
        elif page * PAGE_SIZE <= len(seen):
            page += 1
        else:
            raise PullError("Cloudflare's pages repeat rows. Pull again to go on from here.")


def _checked_times(rows: list[Row], after: datetime | None) -> list[datetime]:
    try:
        times = [datetime.fromisoformat(row["created_at"]) for row in rows if row["id"]]
    except (KeyError, TypeError, ValueError) as error:
        raise PullError(f"Cloudflare listed a log with no id or time: {error!r}.") from None
    if times != sorted(times) or (after and times and times[0] < after - _TICK):
        raise PullError(
            "Cloudflare did not filter and order the logs by time as it is documented to, so a "
            "pull could miss some. Save its replies to files and import those."
        )
    return times


def _time(operator: str, moment: datetime) -> Row:
    text = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {"key": "created_at", "operator": operator, "value": [text]}


def _with_bodies(gateway: Gateway, item: Row) -> Row:
    if item.get("collect_log_payload") is False:
        return item
    return item | {
        f"{side}_head": gateway.body(item["id"], side) for side in ("request", "response")
    }


class _Pulled(Cloudflare):
    """Logs or datasets that came from the API and are in no file."""

    def __init__(self, gateway: Gateway, items: list[Row]) -> None:
        self.gateway, self.items = gateway, items

    def read(self, reader: FormatReader) -> None:
        for item in self.items:
            with reader.reading(FileRecord(item, self.gateway.key, f"id {item.get('id')}")):
                if "filters" in item:
                    add_dataset(reader, item)
                else:
                    reader.add_log(log(item) | {GATEWAY: self.gateway.name})


def _import(store: Store, gateway: Gateway, items: list[Row], outcome: ImportOutcome) -> None:
    if not items:
        return
    with staging(store) as stage:
        pipeline = Pipeline(store, stage, "logs", ImportOptions(skip_bad_rows=True))
        pipeline.add_format(_Pulled(gateway, items), [Path(gateway.key)])
        with pipeline.ctx.naming(gateway.key):
            done = pipeline.publish()
    outcome.added += done.added
    outcome.duplicates += done.duplicates
    outcome.skipped += done.skipped
    outcome.datasets += done.datasets
    outcome.notes += [note for note in done.notes if note not in outcome.notes]


def _land(store: Store, gateway: Gateway, items: list[Row], outcome: ImportOutcome) -> None:
    """Store logs, and only then how far the pull has come."""
    if not items:
        return
    _import(store, gateway, items, outcome)
    state = store.documents.get("pulls", gateway.key) or {}
    times = [items[-1]["created_at"], *filter(None, [state.get("newest")])]
    store.documents.put(
        "pulls", gateway.key, state | {"newest": max(times, key=datetime.fromisoformat)}
    )


def _pull_feedback(store: Store, gateway: Gateway) -> int:
    """Store the thumbs that changed at Cloudflare since the last pull. Ours otherwise stand."""
    up, down = (
        {
            row["id"]
            for row in _walk(gateway, None, {"key": "feedback", "operator": "eq", "value": [thumb]})
        }
        for thumb in (1, -1)
    )
    if len(up) > 1 and up == down:
        raise PullError("Cloudflare did not filter the logs by feedback, so it cannot be read.")
    now = dict.fromkeys(up, 1) | dict.fromkeys(down, -1)
    state = store.documents.get("pulls", gateway.key) or {}
    before: dict[str, int] = state.get("feedback", {})
    changed = [key for key in now if now[key] != before.get(key)]
    changed += _still_there(store, gateway, before.keys() - now.keys())
    store.append(
        feedback=[
            {"row_id": key, "row_table": "logs", "feedback": now.get(key, 0)} for key in changed
        ]
    )
    store.documents.put("pulls", gateway.key, state | {"feedback": now})
    return len(changed)


def _still_there(store: Store, gateway: Gateway, ids: set[str]) -> list[str]:
    """Of logs that are no longer rated, those whose thumb was cleared. The rest were deleted."""
    oldest = next(_walk(gateway, None), None) if ids else None
    if oldest is None:
        return []
    since = filters.ge(oldest["created_at"])
    rows = Selection(store, "logs").where(id=sorted(ids), created_at=since)
    return [key for key in rows.query("select id from rows")["id"].to_pylist() if gateway.has(key)]


def _datasets(gateway: Gateway) -> Iterator[dict[str, Any]]:
    for page in itertools.count(1):
        rows, _ = gateway.page("datasets", page)
        yield from rows
        if len(rows) < PAGE_SIZE:
            return
