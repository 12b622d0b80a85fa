"""OpenAI's Batch API: a file of requests, and files of results in any order."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.importers.context import ImportContext
from evalkit.importers.files import first_object
from evalkit.importers.formats.format import (
    Format,
    Json,
    Row,
    call_columns,
    instant,
    read_documents,
)
from evalkit.models.providers import read_exchange

_DISCOUNT = 0.5  # OpenAI bills a batch at half the list price.
Requests = dict[str, Json]


def _recognizes(first: Json) -> bool:
    return "custom_id" in first and (_is_request(first) or {"response", "error"} <= first.keys())


def _is_request(line: Json) -> bool:
    return {"custom_id", "url", "body"} <= line.keys()


def _read(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Row]:
    given = [path for path in paths if _is_request(first_object(path, ctx.options.encoding))]
    outputs = [path for path in paths if path not in given]
    if not outputs:
        raise InputError(
            f"{given[0]} holds a batch's requests, but no results. Import it with the batch's "
            "output, as in import_logs([input_file, output_file])."
        )
    inputs = {path: _requests(path, ctx) for path in dict.fromkeys(given + _beside(outputs, ctx))}
    answered: dict[Path, set[str]] = {path: set() for path in inputs}
    for path in outputs:
        lines = list(read_documents([path], ctx))
        ids = {str(line.get("custom_id")) for line, _ in lines}
        match = _input_for(path, ids, inputs)
        if match:
            answered[match] |= ids
        else:
            ctx.problems.note(f"No input file goes with {path.name}, so its logs have no input.")
        for line, place in lines:
            with ctx.problems.reading(place):
                request = inputs[match].get(str(line["custom_id"]), {}) if match else {}
                yield Row("logs", _log(ctx, request, line), place)
    for path, requests in inputs.items():
        if missing := [name for name in requests if name not in answered[path]]:
            named = ", ".join(map(repr, missing[:10])) + ", ..." * (len(missing) > 10)
            ctx.problems.note(
                f"{len(missing)} of the {len(requests)} requests in {path.name} got no result and "
                f"so no log: custom_id {named}. Failed requests are in the batch's error file."
            )


def _beside(outputs: list[Path], ctx: ImportContext) -> list[Path]:
    """The input files that are named like these, as a.input.jsonl is like a.output.jsonl."""
    named = (path.with_name(re.sub("output|errors?", "input", path.name)) for path in outputs)
    found = (path for path in named if path.is_file())
    return [path for path in found if _is_request(first_object(path, ctx.options.encoding))]


def _requests(path: Path, ctx: ImportContext) -> Requests:
    requests = {}
    for line, place in read_documents([path], ctx):
        with ctx.problems.reading(place):
            if str(line["custom_id"]) in requests:
                ctx.problems.report(place, f"the custom_id {line['custom_id']!r} is used twice.")
            else:
                requests[str(line["custom_id"])] = line
    return requests


def _input_for(output: Path, ids: set[str], inputs: dict[Path, Requests]) -> Path | None:
    """The input that is named like the output, else the one that has its ids."""
    fitting = [path for path, requests in inputs.items() if ids and ids <= requests.keys()]
    named = [path for path in inputs if _batch_name(path) == _batch_name(output)]
    if len(named) == 1:
        return named[0]
    if len(fitting) > 1:
        raise InputError(
            f"{output} could answer both {fitting[0].name} and {fitting[1].name}, which use the "
            "same custom_id values. Import one batch at a time, as in "
            "import_logs([input_file, output_file])."
        )
    return fitting[0] if fitting else None


def _batch_name(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(
        r"(in|out)put|requests?|results?|responses?|errors?|[\W_]", "", path.name
    )


def _log(ctx: ImportContext, request: Json, line: Json) -> Json:
    response = line["response"] or {}
    body = response.get("body") or {"error": line.get("error") or "The batch gave no reply."}
    call = read_exchange(request.get("body"), body, response.get("status_code"), request.get("url"))
    at = instant(body.get("created") or body.get("created_at"))
    columns = call_columns(ctx, call, "openai", at)
    if columns["cost_source"] == "computed" and call.model not in (ctx.options.prices or {}):
        columns["cost"] *= _DISCOUNT
    return columns | {"id": line.get("id"), "custom_id": line["custom_id"]}


OPENAI_BATCH = Format("OpenAI Batch", "logs", _recognizes, _read)
