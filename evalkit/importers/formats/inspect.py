"""Inspect AI's logs: a ZIP with an entry for each sample and epoch, or one JSON document."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.values import Row, present
from evalkit.importers.context import MAX_DOCUMENT_BYTES, FileRecord
from evalkit.importers.files import check_unpacked_size, reading, suffix
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.values import (
    instant,
    milliseconds,
    result_input,
    result_messages,
    result_output,
    tool_calls,
    total,
)
from evalkit.models.prices import Usage, find_price

_GRADES = {"C": True, "I": False, "N": False, "P": 0.5}
_WORDS = {"yes": True, "true": True, "no": False, "false": False}


class Inspect(Format):
    """A result for each sample and epoch, with logs for its calls and steps for its tools."""

    name = "inspect"
    title = "Inspect"
    holds = "results"
    endings = (".eval",)

    def recognizes(self, first: Row, path: Path) -> bool:
        return isinstance(first.get("eval"), dict) and "task" in first["eval"] and "status" in first

    def read(self, reader: FormatReader) -> None:
        results = []
        for path in reader.paths:
            records = _zipped(reader, path) if suffix(path) == ".eval" else _listed(reader, path)
            header = next(records).value
            if (status := header.get("status", "started")) != "success":
                reader.note(f"{path.name} is of a run that did not finish: it is {status!r}.")
            for record in records:
                with reader.reading(record):
                    spec, sample = header["eval"], _with_attachments(record.value)
                    calls, steps = [], []
                    for event, ids, judges in _events(spec, sample):
                        if event["event"] == "model":
                            calls.append((_log(reader, sample, event) | ids, judges))
                        elif not judges:
                            steps.append(_step(event, ids))
                    result = _result(spec, sample, [call for call, judges in calls if not judges])
                    started = f"{instant(spec['created']):%Y%m%d-%H%M%S}"
                    names = {
                        "key": _sample_id(spec, sample),
                        "usual_execution": f"{spec['task']}-{started}-{spec['task_id'][:4]}",
                    }
                    results.append((record._replace(value=result), [*_scores(sample)], names))
                    for call, judges in calls:
                        reader.add_log(call, by_evaluator=judges)
                    for step in steps:
                        reader.add_step(step)
        _unify_kinds([score for _, scores, _ in results for score in scores])
        for record, scores, names in results:
            with reader.reading(record):
                reader.add_result(record.value, scores, **names)


def _listed(reader: FormatReader, path: Path) -> Iterator[FileRecord]:
    """The header, then the samples."""
    log = next(reader.records(path), FileRecord({}, str(path)))
    yield log
    yield from log.parts(log.value.get("samples") or (), "sample")


def _zipped(reader: FormatReader, path: Path) -> Iterator[FileRecord]:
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
            if sizes[name] > MAX_DOCUMENT_BYTES:
                limit = f"{MAX_DOCUMENT_BYTES >> 30} GiB"
                raise InputError(f"{path}, {name} is over {limit}, the limit.")
            try:
                yield FileRecord(dict(json.loads(archive.read(name))), str(path), name)
            except (ValueError, TypeError, RecursionError) as error:
                problem = f"it is not a valid JSON object ({error})."
                if name in headers:
                    raise InputError(f"{path}, {name}: {problem}") from None
                reader.reject(FileRecord(None, str(path), name), problem)


def _result(spec: Row, sample: Row, calls: list[Row]) -> Row:
    provider, model = _provider_and_model(spec["model"])
    messages = result_messages(sample.get("messages") or [])
    if not sample.get("events"):  # Then only a judge of another model can be told from the solver.
        usage = _usage((sample.get("model_usage") or {}).get(spec["model"]) or {})
        calls = [{"tokens_in": usage.tokens_in, "tokens_out": usage.tokens_out}]
    costs = [call.get("cost") for call in calls if call.get("tokens_in") is not None]
    computed = any(call.get("cost_source") for call in calls)
    return {
        "scenario": f"{spec['task']}.{sample['id']}",
        "iteration": sample["epoch"],
        "provider": provider,
        "model": model,
        "params": spec.get("model_generate_config") or None,
        "created_at": instant(sample.get("started_at")) or instant(spec["created"]),
        "tags": spec.get("tags") or None,
        "input": result_input(sample["input"]),
        "output": _output(sample.get("output") or {}),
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
        "cached": all(call.get("cached") for call in calls) if calls else None,
        "finish_reason": calls[-1].get("finish_reason") if calls else None,
    }


def _events(spec: Row, sample: Row) -> Iterator[tuple[Row, Row, bool]]:
    """Each call to a model or a tool, with its ids, and whether it is a scorer's."""
    scorer_spans, in_scorer_step, name = set(), False, _sample_id(spec, sample)
    for number, event in enumerate(sample.get("events") or ()):
        kind, is_scorer = event["event"], event.get("type") in ("scorer", "scorers")
        if kind == "span_begin" and (is_scorer or event.get("parent_id") in scorer_spans):
            scorer_spans.add(event["id"])
        elif kind == "step" and is_scorer:
            in_scorer_step = event["action"] == "begin"
        elif kind in ("model", "tool"):
            ids = {"id": f"{name}-{number}", "result_id": name}
            yield event, ids, in_scorer_step or event.get("span_id") in scorer_spans


def _step(event: Row, ids: Row) -> Row:
    error = event.get("error") or {}
    return ids | {
        "event_id": ids["result_id"],
        "name": event["function"],
        "kind": "tool",
        "created_at": instant(event["timestamp"]),
        "duration_ms": milliseconds(event.get("working_time")),
        "input": event.get("arguments"),
        "output": event.get("result") or None if error else event.get("result"),
        "error": error.get("message") or ("The tool failed." if event.get("failed") else None),
    }


def _log(reader: FormatReader, sample: Row, event: Row) -> Row:
    output, at = event.get("output") or {}, instant(event["timestamp"])
    provider, model = _provider_and_model(event["model"])
    given = output.get("usage") or {}
    usage = _usage(given)
    columns: Row = usage.columns() | {"cost": given.get("total_cost")}
    if columns["cost"] is None and event.get("cache") != "read":  # Its result needs the sum.
        price = find_price(model, provider, at, prices=reader.prices)
        columns |= {"cost": price and price.cost(usage), "cost_source": "computed"}
    pool = (sample.get("events_data") or {}).get("messages") or []
    pooled = [
        message for start, end in event.get("input_refs") or () for message in pool[start:end]
    ]
    return columns | {
        "created_at": at,
        "provider": provider,
        "model": model,
        "request_type": "chat",
        "finish_reason": (output.get("choices") or [{}])[0].get("stop_reason"),
        "cached": event.get("cache") == "read",
        "error": event.get("error") or output.get("error"),
        "duration_ms": milliseconds(output.get("time")),
        "input": result_input(pooled or event.get("input")),
        "output": _output(output),
    }


def _usage(given: Row) -> Usage:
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


def _sample_id(spec: Row, sample: Row) -> str:
    return str(
        sample.get("uuid") or f"{spec['run_id']}-{spec['task_id']}-{sample['id']}-{sample['epoch']}"
    )


def _output(output: Row) -> Any:
    choices = output.get("choices") or []
    return result_output(result_messages(choice["message"] for choice in choices[:1]))


def _with_attachments(sample: Row) -> Row:
    """A sample with the long texts put back that the log keeps apart."""
    texts = sample.get("attachments") or {}

    def whole(value: Any) -> Any:
        if isinstance(value, str) and value.startswith("attachment://"):
            return texts.get(value.removeprefix("attachment://"), value)
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        return list(map(whole, value)) if isinstance(value, list) else value

    return {key: whole(value) for key, value in sample.items()} if texts else sample


def _scores(sample: Row) -> Iterator[Row]:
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
            score = {"metric": name, "reason": given.get("explanation")}
            if value is None or (isinstance(value, float) and not math.isfinite(value)):
                yield score | {"error": "The scorer gave no score."}
            else:
                scale = (0, 1) if value == "P" else None
                passed = value == "C" if value in ("C", "I", "N") else None
                yield score | {"value": _graded(value), "scale": scale, "passed": passed}


def _graded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return _GRADES.get(value, _WORDS.get(value.lower(), value))


def _unify_kinds(scores: list[Row]) -> None:
    """Give each metric one kind: a single partial credit makes it a score from 0 to 1."""
    by_metric = defaultdict(list)
    for score in scores:
        if isinstance(score.get("value"), int | float):
            by_metric[score["metric"]].append(score)
    for alike in by_metric.values():
        has_numbers = any(not (isinstance(s["value"], bool) or s["scale"]) for s in alike)
        has_partial_credit = any(score["scale"] for score in alike)
        for score in alike:
            if has_numbers:
                score.update(kind=None, passed=None, scale=None)
            elif has_partial_credit:
                score.update(passed=None, scale=(0, 1))
