"""Inspect AI's logs: a ZIP with an entry for each sample and epoch, or one JSON document."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.importers.context import MAX_DOCUMENT_BYTES, ImportContext, Location
from evalkit.importers.files import Document, check_unpacked_size, reading, suffix
from evalkit.importers.formats.format import (
    Format,
    Json,
    Row,
    distinct,
    instant,
    milliseconds,
    present,
    read_documents,
    score,
    total,
    usage_columns,
)
from evalkit.importers.formats.messages import as_input, as_output, chat, tool_calls
from evalkit.models.prices import Usage, find_price

_GRADES = {"C": True, "I": False, "N": False, "P": 0.5}
_WORDS = {"yes": True, "true": True, "no": False, "false": False}


def _recognizes(first: Json) -> bool:
    return isinstance(first.get("eval"), dict) and "task" in first["eval"] and "status" in first


def _read(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Row]:
    results = []
    for path in paths:
        entries = _zipped(path, ctx) if suffix(path) == ".eval" else _listed(path, ctx)
        header = next(entries).value
        if (status := header.get("status", "started")) != "success":
            ctx.problems.note(f"{path.name} is of a run that did not finish: it is {status!r}.")
        for sample, place in entries:
            with ctx.problems.reading(place):
                calls = list(_calls(ctx, header["eval"], sample))
                spent = [call for table, call in calls if table == "logs"]
                results.append(Row("results", _result(header["eval"], sample, spent), place))
                yield from (Row(table, call, place) for table, call in calls)
    _unify_kinds([entry for row in results for entry in row.values["metric_details"]])
    yield from results


def _listed(path: Path, ctx: ImportContext) -> Iterator[Document]:
    """The header, then the samples."""
    log, place = next(read_documents([path], ctx))
    yield Document(log, place)
    for number, sample in enumerate(log.get("samples") or (), 1):
        yield Document(sample, place.at(f"sample {number}"))


def _zipped(path: Path, ctx: ImportContext) -> Iterator[Document]:
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    damage = (zipfile.BadZipFile, ZstdError, NotImplementedError, json.JSONDecodeError)
    with reading(path, *damage), zipfile.ZipFile(path) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        check_unpacked_size(path, sum(sizes.values()))
        # A run that was killed has no header, only the start of its journal.
        headers = [name for name in ("header.json", "_journal/start.json") if name in sizes]
        if not headers:
            raise InputError(f"{path} is not an Inspect log: it has no header.json.")
        samples = [name for name in sizes if name.startswith("samples/") and name.endswith(".json")]
        for name in [headers[0], *sorted(samples, key=lambda name: (len(name), name))]:
            place = Location(str(path), name)
            if sizes[name] > MAX_DOCUMENT_BYTES:
                raise InputError(f"{place} is over {MAX_DOCUMENT_BYTES >> 30} GiB, the limit.")
            try:
                yield Document(dict(json.loads(archive.read(name))), place)
            except (ValueError, TypeError, RecursionError) as error:
                problem = f"it is not a valid JSON object ({error})."
                if name in headers:
                    raise InputError(f"{place}: {problem}") from None
                ctx.problems.report(place, problem)


def _result(spec: Json, sample: Json, calls: list[Json]) -> Json:
    provider, model = _provider_and_model(spec["model"])
    messages = chat(_attached(sample.get("messages") or [], sample))
    started = instant(spec["created"])
    if not sample.get("events"):  # Then only a judge of another model can be told from the solver.
        usage = _usage((sample.get("model_usage") or {}).get(spec["model"]) or {})
        calls = [{"tokens_in": usage.tokens_in, "tokens_out": usage.tokens_out}]
    costs = [call.get("cost") for call in calls if call.get("tokens_in") is not None]
    computed = any(call.get("cost_source") for call in calls)
    return {
        "source_id": _sample_id(spec, sample),
        "usual_execution": f"{spec['task']}-{started:%Y%m%d-%H%M%S}-{spec['task_id'][:4]}",
        "scenario": f"{spec['task']}.{sample['id']}",
        "iteration": sample["epoch"],
        "provider": provider,
        "model": model,
        "params": spec.get("model_generate_config") or None,
        "created_at": instant(sample.get("started_at")) or started,
        "tags": spec.get("tags") or None,
        "input": as_input(_attached(sample["input"], sample)),
        "output": _output(sample.get("output"), sample),
        "expected": sample.get("target") or None,
        "messages": messages or None,
        "tool_calls": tool_calls(messages),
        "error": (sample.get("error") or {}).get("message"),
        "duration_ms": milliseconds(sample.get("total_time")),
        "tokens_in": total(call["tokens_in"] for call in calls),
        "tokens_out": total(call["tokens_out"] for call in calls),
        "cost": None if None in costs else total(costs),
        "cost_source": "computed" if computed else None,
        "metadata": present(
            task=spec["task"],
            task_args=spec.get("task_args"),
            choices=sample.get("choices"),
            limit=sample.get("limit"),
        )
        | (sample.get("metadata") or {}),
        "metric_details": distinct(_scores(sample)),
    }


def _calls(ctx: ImportContext, spec: Json, sample: Json) -> Iterator[tuple[str, Json]]:
    """Each call to a model, with its table: a scorer's calls are not the application's."""
    scorer_spans, in_scorer_step = set(), False
    for number, event in enumerate(sample.get("events") or ()):
        kind, is_scorer = event["event"], event.get("type") in ("scorer", "scorers")
        if kind == "span_begin" and (is_scorer or event.get("parent_id") in scorer_spans):
            scorer_spans.add(event["id"])
        elif kind == "step" and is_scorer:
            in_scorer_step = event["action"] == "begin"
        elif kind == "model":
            judging = in_scorer_step or event.get("span_id") in scorer_spans
            own = {
                "id": f"{_sample_id(spec, sample)}-{number}",
                "result_id": _sample_id(spec, sample),
            }
            yield "evaluator_logs" if judging else "logs", _log(ctx, sample, event) | own


def _log(ctx: ImportContext, sample: Json, event: Json) -> Json:
    output, at = event.get("output") or {}, instant(event["timestamp"])
    provider, model = _provider_and_model(event["model"])
    given = output.get("usage") or {}
    usage = _usage(given)
    columns = usage_columns(ctx, usage, model, provider, at, given.get("total_cost"))
    if columns["cost"] is None and event.get("cache") != "read":
        price = find_price(model, provider, at, prices=ctx.options.prices)
        columns |= {"cost": price and price.cost(usage), "cost_source": "computed"}
    pool = (sample.get("events_data") or {}).get("messages") or []
    pooled = [
        message for start, end in event.get("input_refs") or () for message in pool[start:end]
    ]
    return columns | {
        "request_type": "chat",
        "cached": event.get("cache") == "read",
        "error": event.get("error") or output.get("error"),
        "duration_ms": milliseconds(output.get("time")),
        "input": as_input(_attached(pooled or event.get("input"), sample)),
        "output": _output(output, sample),
    }


def _usage(given: Json) -> Usage:
    sent, generated = given.get("input_tokens"), given.get("output_tokens")
    read, written = given.get("input_tokens_cache_read"), given.get("input_tokens_cache_write")
    whole = given.get("total_tokens")
    # Newer logs leave cached tokens out of the input, which the total gives away.
    if sent is not None and (whole or 0) > sent + (generated or 0):
        sent += (read or 0) + (written or 0)
    return Usage(sent, generated, whole, read, written, given.get("reasoning_tokens"))


def _provider_and_model(name: str) -> tuple[str | None, str]:
    provider, _, model = name.partition("/")
    return (provider, model) if model else (None, name)


def _sample_id(spec: Json, sample: Json) -> str:
    return str(
        sample.get("uuid") or f"{spec['run_id']}-{spec['task_id']}-{sample['id']}-{sample['epoch']}"
    )


def _output(output: Json | None, sample: Json) -> Any:
    choices = (output or {}).get("choices") or []
    return as_output(_attached([choice["message"] for choice in choices[:1]], sample))


def _attached(value: Any, sample: Json) -> Any:
    """A value with the long texts put back that the log keeps apart."""
    if isinstance(value, str) and value.startswith("attachment://"):
        return (sample.get("attachments") or {}).get(value.removeprefix("attachment://"), value)
    if isinstance(value, dict):
        return {key: _attached(item, sample) for key, item in value.items()}
    return [_attached(item, sample) for item in value] if isinstance(value, list) else value


def _scores(sample: Json) -> Iterator[Json]:
    for scorer, given in (sample.get("scores") or {}).items():
        values = given["value"]
        if isinstance(values, list):
            values = {str(number): value for number, value in enumerate(values, 1)}
        named = (
            {f"{scorer}_{key}": x for key, x in values.items()}
            if isinstance(values, dict)
            else {scorer: values}
        )
        for name, value in named.items():
            reason = _attached(given.get("explanation"), sample)
            if value is None or (isinstance(value, float) and not math.isfinite(value)):
                yield score(name, None, error="The scorer gave no score.", reason=reason)
            else:
                scale = (0, 1) if value == "P" else None
                passed = value == "C" if value in ("C", "I", "N") else None
                yield score(name, _graded(value), scale=scale, passed=passed, reason=reason)


def _graded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return _GRADES.get(value, _WORDS.get(value.lower(), value))


def _unify_kinds(scores: list[Json]) -> None:
    """Give each metric one kind: a single partial credit makes it a score from 0 to 1."""
    by_metric = defaultdict(list)
    for entry in scores:
        if "value" in entry:
            by_metric[entry["metric"]].append(entry)
    for entries in by_metric.values():
        kinds = {entry["kind"] for entry in entries}
        for entry in entries:
            if "unbounded" in kinds:  # Plain numbers are judged as a file's column would be.
                entry.update(kind=None, passed=None, scale_low=None, scale_high=None)
            elif "bounded" in kinds:
                entry.update(kind="bounded", passed=None, scale_low=0, scale_high=1)


INSPECT = Format("Inspect", "results", _recognizes, _read)
