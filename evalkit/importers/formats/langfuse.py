"""Langfuse traces and observations, as its pages download them and its API lists them."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from evalkit.core.values import Row, parsed, present
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader, metric_name
from evalkit.importers.formats.scored_runs import nested, score_in
from evalkit.importers.formats.values import (
    elapsed_ms,
    instant,
    total,
)
from evalkit.importers.names import folded
from evalkit.models.prices import Usage, find_price
from evalkit.models.spans import (
    answer_in,
    documents_in,
    ending_in,
    question_in,
    reply_in,
)

_CALLS = ("GENERATION", "EMBEDDING")
_KINDS = {name.upper(): name for name in ("agent", "chain", "tool", "retriever")}
_KINDS |= dict.fromkeys(_CALLS, "chain")  # Unless it is the call itself.
_FIELDS = (
    "id traceId parentObservationId type name startTime endTime completionStartTime input output "
    "metadata level statusMessage environment model providedModelName usage usageDetails "
    "costDetails totalCost calculatedTotalCost promptName promptVersion traceName userId sessionId "
    "tags"
)


class Langfuse(Format):
    """A step for each observation, and a log for each generation that wraps no other."""

    name = "langfuse"
    title = "Langfuse"

    def recognizes(self, first: Row, path: Path) -> bool:
        return any(map(self.has_columns, _observations(first)[:1]))

    def has_columns(self, names: Collection[str]) -> bool:
        return {"id", "traceId", "startTime", "type"} <= set(map(_as_written, names))

    def read(self, reader: FormatReader) -> None:
        traces: dict[str, Row] = {}
        observations: dict[str, dict[str, FileRecord]] = defaultdict(dict)
        for record in reader.records():
            with reader.reading(record):
                if "observations" in record.value:
                    trace = record.value.get("trace", record.value)
                    traces[trace["id"]] = trace
                for item in _observations(record.value):
                    item["type"] = folded(item["type"]).upper()
                    part = record.part(item, f"observation {item['id']}")
                    observations[item["traceId"]][item["id"]] = part
        for trace_id, members in observations.items():
            _add_trace(reader, traces.get(trace_id, {}), members)


def _observations(document: Row) -> list[Row]:
    listed = document.get("observations", document.get("data"))
    items = listed if isinstance(listed, list) else [document]
    return [{_as_written(k): x for k, x in i.items()} for i in items if isinstance(i, dict)]


@functools.lru_cache(maxsize=1024)
def _as_written(key: str) -> str:
    """A field's name, though blob storage has it with underscores, or a spreadsheet in words."""
    return next((name for name in _FIELDS.split() if folded(name) == folded(key)), key)


def _add_trace(reader: FormatReader, trace: Row, members: dict[str, FileRecord]) -> None:
    generations = _calls(members)
    calls = list(generations)
    sessions = (each.get("sessionId") for each in (trace, *(m.value for m in members.values())))
    own = {"session_id": next(filter(None, sessions), None)}
    for id, record in members.items():
        with reader.reading(record):
            step, subjects = _step(record.value) | own, set[str | None]([id])
            # A trace's scores are about its final answer, and count once.
            if id in calls[-1:]:
                subjects |= {None, *members.keys() - calls}
            elif not calls and step["parent_id"] is None:
                subjects.add(None)
            scores = _scores(trace.get("scores") or (), subjects)
            if id in calls:
                log = _log(reader, trace, generations[id]) | own
                reader.add_log(log, scores)
                step |= {"kind": "model", "name": log["model"] or step["name"], "log_id": id}
                step |= {"input": None, "output": log["output"]}
            reader.add_step(step, () if calls else scores)


def _step(item: Row) -> Row:
    start, end = instant(item["startTime"]), instant(item.get("endTime"))
    kind, parent = _KINDS.get(item["type"], "other"), item.get("parentObservationId")
    output = parsed(item.get("output"))
    return {
        "id": f"step-{item['id']}",
        "parent_id": parent and f"step-{parent}",
        "event_id": item["traceId"],
        "name": item.get("name") or kind,
        "kind": kind,
        "created_at": start,
        "duration_ms": elapsed_ms(start, end) if start and end and start <= end else None,
        "input": parsed(item.get("input")),
        "output": documents_in(output) if kind == "retriever" else output,
        "error": _error(item),
        "metadata": present(environment=item.get("environment")) | _own_metadata(item) or None,
    }


def _error(item: Row) -> str | None:
    return (item.get("statusMessage") or "Error") if item.get("level") == "ERROR" else None


def _calls(members: dict[str, FileRecord]) -> dict[str, Row]:
    """The generations in order of time, without those that only wrap others.

    One takes the text that only its wrapper has, as a provider's SDK does under a framework.
    """
    calls = {id: each.value for id, each in members.items() if each.value.get("type") in _CALLS}
    wrapped = Counter(call.get("parentObservationId") for call in calls.values())
    leaves = {}
    for id in sorted(calls, key=lambda id: str(calls[id].get("endTime") or "")):
        parent = calls[id].get("parentObservationId")
        around = calls.get(str(parent), {}) if wrapped[parent] == 1 else {}
        if id not in wrapped:
            text = {side: calls[id].get(side) or around.get(side) for side in ("input", "output")}
            leaves[id] = calls[id] | present(**text)
    return leaves


def _log(reader: FormatReader, trace: Row, item: Row) -> Row:
    start = instant(item["startTime"])
    model = item.get("model") or item.get("providedModelName")
    cost = (nested(item.get("costDetails")) or {}).get("total")
    if cost is None:  # These are 0 where Langfuse knows no price.
        totals = (score_in(name, item.get(name)) for name in ("totalCost", "calculatedTotalCost"))
        cost = next(filter(None, totals), None)
    output = _decoded(item.get("output"))
    reply = reply_in(output)
    usage, source = _usage(item) or reply.usage, None
    if cost is None and usage.cache_write:  # Others are priced later, where this is not known.
        price = find_price(model, None, start, prices=reader.prices)
        cost, source = price and price.cost(usage), "computed"
    return usage.columns() | {
        "id": item["id"],
        "created_at": start,
        "model": model or reply.answered_by,
        "cost": cost,
        "cost_source": source,
        "finish_reason": reply.finish_reason or ending_in(output),
        "event_id": item["traceId"],
        "request_type": "embeddings" if item["type"] == "EMBEDDING" else "chat",
        "error": _error(item),
        "duration_ms": elapsed_ms(start, instant(item.get("endTime"))),
        "ttft_ms": elapsed_ms(start, instant(item.get("completionStartTime"))),
        "input": question_in(_decoded(item.get("input"))),
        "output": None if item["type"] == "EMBEDDING" else answer_in(output),
        "metadata": present(
            name=item.get("name"),
            environment=item.get("environment"),
            prompt=item.get("promptName"),
            prompt_version=item.get("promptVersion"),
            # Newer lists of observations have their trace's fields on each.
            trace=trace.get("name") or item.get("traceName"),
            user=trace.get("userId") or item.get("userId"),
            session=trace.get("sessionId") or item.get("sessionId"),
            tags=trace.get("tags") or nested(item.get("tags")),
        )
        | _own_metadata(trace)
        | _own_metadata(item),
    }


def _own_metadata(item: Row) -> Row:
    metadata = parsed(item.get("metadata"))
    instrumentation = ("attributes", "resourceAttributes", "scope", "tools")
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return {key: value for key, value in entries if key not in instrumentation}


def _decoded(value: Any) -> Any:
    """An input or an output, which some SDKs encode twice."""
    return parsed(parsed(value))


def _usage(item: Row) -> Usage | None:
    """The counts, which have whatever names the framework gave them. None if there are none."""
    given = nested(item.get("usageDetails")) or nested(item.get("usage")) or item
    if given.get("unit") not in (None, "TOKENS"):
        return None
    named = {metric_name(key).removesuffix("_score"): n for key, n in given.items()}
    if given is item:  # There `input` is the text, and 0 is unknown.
        named = {key: n for key, n in named.items() if key.endswith(("_usage", "_tokens"))}
    # A count for a priority tier repeats the others.
    counts = {
        key: int(n)
        for key, cell in named.items()
        if isinstance(n := score_in(key, cell), int | float) and "priority" not in key
    }

    def matching(pattern: str) -> list[int]:
        return [n for key, n in counts.items() if re.search(pattern, key)]

    sent, made, whole = (
        max(matching(f"^({words})(_tokens|_token_count|_usage)?$"), default=None)
        for words in ("input|prompt", "output|completion|candidates", "total")
    )
    if not any(counts.values()):
        return None
    # Langfuse means each kind to be counted apart, so that `input` leaves out `input_cached`.
    # Some frameworks leave them in, which the total then shows.
    if (sent or 0) + (made or 0) != whole:
        sent = total([sent, *matching("^input_(?!tokens$|usage$)|_input_tokens$|^cached_modality")])
        made = total([made, *matching("^output_(?!tokens$|usage$)|_output_tokens$")])
    if sent and whole and sent + (made or 0) > whole >= (made or 0):
        sent = whole - (made or 0)
    return Usage(
        tokens_in=sent,
        tokens_out=made,
        tokens_total=whole,
        cached=max(matching("cached|cache_read"), default=None),
        cache_write=total(matching("cache_creation|cache_write")),
        cache_write_1h=total(matching("cache_creation_1h")),
        reasoning=max(matching("reasoning|thoughts"), default=None),
    ).reconciled()


def _scores(scores: Sequence[Row], subjects: set[Any]) -> list[Row]:
    newest = {}
    for given in sorted(scores, key=lambda given: str(given.get("timestamp"))):
        if given.get("observationId") in subjects and given.get("dataType") != "CORRECTION":
            kind, value = given.get("dataType"), given.get("value")
            if kind == "BOOLEAN":
                value = bool(value)
            elif kind in ("CATEGORICAL", "TEXT"):
                value = given.get("stringValue", value)
            elif value is not None:
                value = float(value)
            score = {"metric": given["name"], "value": value, "reason": given.get("comment")}
            newest[metric_name(given["name"])] = score
    return list(newest.values())
