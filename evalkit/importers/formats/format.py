"""What a reader of another tool's files is, and the helpers that such readers share."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.core.values import to_json
from evalkit.importers.context import ImportContext, Location
from evalkit.importers.files import Document, documents
from evalkit.models.prices import Usage, find_price
from evalkit.models.providers.provider import Exchange
from evalkit.store import schema

Json = dict[str, Any]


class Row(NamedTuple):
    """A log, a result or a saved filter, by our names for its columns.

    Its table may also be "repeats", for a second record of a row that was merged into the first.
    A result may also have `metric_details` (a list of what `score` returns), `usual_execution`
    (its execution unless the user names one) and `source_id` (its logs' `result_id`).
    """

    table: str
    values: Json
    place: Location


class Format(NamedTuple):
    """A format of another tool.

    Attributes:
        name: What the summary calls it.
        table: Whether it is about "logs" or "results".
        recognizes: Whether a file whose first JSON object is this one has the format.
        read: Finds the rows in all the import's files of this format.
        open_ended: Whether its rows may have fields of the user's own, to be matched by name.
    """

    name: str
    table: str
    recognizes: Callable[[Json], bool]
    read: Callable[[Sequence[Path], ImportContext], Iterable[Row]]
    open_ended: bool = False


def read_documents(paths: Iterable[Path], ctx: ImportContext) -> Iterator[Document]:
    """The JSON objects of several files."""
    for path in paths:
        yield from documents(path, ctx.options.encoding, ctx.problems)


def parsed(value: Any) -> Any:
    """What a string of JSON holds. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def instant(value: str | float | None) -> datetime | None:
    """A time from ISO text or Unix seconds. One without a zone is in UTC."""
    if value is None or value == "":
        return None
    if not isinstance(value, str):
        return datetime.fromtimestamp(value, UTC)
    moment = datetime.fromisoformat(value)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def elapsed_ms(start: datetime | None, end: datetime | None) -> float | None:
    """The milliseconds between two times, if both are known."""
    return milliseconds((end - start).total_seconds()) if start and end else None


def milliseconds(seconds: float | None) -> float | None:
    """Seconds as milliseconds."""
    return None if seconds is None else round(float(seconds) * 1000, 6)


def total(counts: Iterable[float | None]) -> float | None:
    """The sum of the counts that are known, or None if none is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def digest(*values: Any) -> str:
    """An id that depends on these values alone."""
    return hashlib.sha256(to_json(values, sort_keys=True).encode()).hexdigest()[:26]


def present(**values: Any) -> Json:
    """The entries that hold something."""
    return {key: value for key, value in values.items() if value not in (None, "", [], {})}


def call_columns(
    ctx: ImportContext, call: Exchange, provider: str | None, at: datetime | None
) -> Json:
    """The columns of a log that an OpenAI-style call decides, with its cost."""
    usage = call.body.get("usage") or {}
    if any(isinstance(count, str) for name, count in usage.items() if name.endswith("_tokens")):
        raise TypeError("its token counts are text, not numbers")
    columns = call.columns() | {"provider": provider, "created_at": at}
    if call.reported_cost is None:
        columns["cost"], columns["cost_source"] = call.cost(provider, at, ctx.options.prices)
    return columns


def usage_columns(
    ctx: ImportContext,
    usage: Usage,
    model: str | None,
    provider: str | None,
    at: datetime | None,
    reported: float | None = None,
) -> Json:
    """The columns of a log that its model and token counts decide, with its cost."""
    columns: Json = {
        "created_at": at,
        "provider": provider,
        "model": model,
        "tokens_in": usage.tokens_in,
        "tokens_out": usage.tokens_out,
        "tokens_total": usage.tokens_total,
        "tokens_cached": usage.cached,
        "tokens_reasoning": usage.reasoning,
        "cost": reported,
    }
    # Other missing costs are computed later, in bulk, where writes to the cache are not known.
    if reported is None and usage.cache_write:
        price = find_price(model, provider, at, prices=ctx.options.prices)
        columns |= {"cost": price and price.cost(usage), "cost_source": "computed"}
    return columns


def metric_name(name: str) -> str:
    """Another tool's name for a metric in snake case, and apart from our columns' names."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", unicodedata.normalize("NFKC", str(name)))
    snake = re.sub(r"\W+", "_", words).strip("_").lower() or "metric"
    taken = {*schema.LOGS.reserved, *schema.RESULTS.reserved, "metadata_key", "metadata_value"}
    return f"{snake}_score" if snake in taken else snake


def score(
    name: str,
    value: bool | float | str | None,
    *,
    scale: tuple[float, float] | None = None,
    **details: Any,
) -> Json:
    """One of a row's metrics. `details` are its passed, rating, reason, error or evaluator."""
    entry: Json = {"metric": metric_name(name)}
    if isinstance(value, bool):
        entry |= {"kind": "pass_fail", "value": int(value)}
    elif isinstance(value, str):
        entry |= {"kind": "label", "label": value, "higher_is_better": True}
    elif value is not None:
        entry |= {"kind": "bounded" if scale else "unbounded", "value": float(value)}
        if scale:
            entry |= {"scale_low": scale[0], "scale_high": scale[1]}
    return entry | present(**details)


def distinct(scores: Iterable[Mapping[str, Any]]) -> list[Json]:
    """A row's scores, with a number after each name that was used before."""
    named: dict[str, Json] = {}
    for entry in scores:
        names = (f"{entry['metric']}_{n}" for n in range(2, len(named) + 3))
        name = next(name for name in (entry["metric"], *names) if name not in named)
        named[name] = {**entry, "metric": name}
    return list(named.values())
