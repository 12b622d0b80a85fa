"""An incremental pull. Logs are walked by time, since numbered pages shift as the log grows."""

import itertools
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from evalkit.core.progress import progress
from evalkit.importers.cloudflare.client import PAGE_SIZE, Gateway, PullError
from evalkit.importers.cloudflare.datasets import GATEWAY, save_datasets
from evalkit.importers.formats import cloudflare
from evalkit.importers.formats.format import Json, Row
from evalkit.importers.importing import add_rows
from evalkit.importers.job import Job, Outcome
from evalkit.importers.options import Options
from evalkit.importers.problems import Place, Problems
from evalkit.store import filters
from evalkit.store.selection import Selection
from evalkit.store.store import Store

_TICK = timedelta(milliseconds=1)
# A log is dated by its call's start but stored after its end, so it can appear behind newer ones.
_LATENESS = timedelta(hours=1)
_BATCH = 1000


def pull(store: Store, gateway: Gateway, *, bodies: bool) -> Outcome:
    """Fetch new logs, then feedback and datasets. What arrived stays if the pull is cut short."""
    problems = Problems(skip=None)
    outcome = Outcome("logs", sources={gateway.key: cloudflare.NAME}, notes=problems.notes)
    start, known = _resume(store, gateway)
    batch: list[Json] = []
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
        outcome.datasets = save_datasets(store, listed, problems)
    except PullError as error:  # They are deprecated, and newer accounts do not have them.
        problems.note(f"No datasets were fetched. {error}")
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


def _walk(gateway: Gateway, after: datetime | None, *conditions: Json) -> Iterator[Json]:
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


def _checked_times(rows: list[Json], after: datetime | None) -> list[datetime]:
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


def _time(operator: str, moment: datetime) -> Json:
    text = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {"key": "created_at", "operator": operator, "value": [text]}


def _with_bodies(gateway: Gateway, item: Json) -> Json:
    if item.get("collect_log_payload") is False:
        return item
    return item | {
        f"{side}_head": gateway.body(item["id"], side) for side in ("request", "response")
    }


def _land(store: Store, gateway: Gateway, items: list[Json], outcome: Outcome) -> None:
    """Store logs, and only then how far the pull has come."""
    if not items:
        return
    rows = (
        Row(
            "logs",
            cloudflare.log(item) | {GATEWAY: gateway.name},
            Place(gateway.key, f"log {item['id']}"),
        )
        for item in items
    )
    with store.staging() as stage:
        job = Job(store, stage, "logs", Options(skip_bad_rows=True))
        with job.work.naming(gateway.key):
            add_rows(job, gateway.key, cloudflare.CLOUDFLARE, rows)
            done = job.publish()
    outcome.added += done.added
    outcome.duplicates += done.duplicates
    outcome.skipped += done.skipped
    outcome.notes += [note for note in done.notes if note not in outcome.notes]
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
