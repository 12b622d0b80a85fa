"""OpenAI's Batch API: a file of requests, and files of results in any order."""

import re
from collections import defaultdict
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.model_api import call_columns
from evalkit.models.providers import read_exchange

_DISCOUNT = 0.5  # OpenAI bills a batch at half the list price.


class OpenAIBatch(Format):
    """A log for each result, with the request that has its `custom_id`."""

    name = "openai-batch"
    title = "OpenAI Batch"

    def recognizes(self, first: Row, path: Path) -> bool:
        return _is_request(first) or {"custom_id", "response", "error"} <= first.keys()

    def read(self, reader: FormatReader) -> None:
        outputs = [path for path in reader.paths if not _is_request(reader.first(path))]
        if not outputs:
            raise InputError(
                f"{reader.paths[0]} holds a batch's requests, but no results. Import it with the "
                "batch's output, as in import_logs([input_file, output_file])."
            )
        # a.output.jsonl finds a.input.jsonl.
        alike = (path.with_name(re.sub("output|errors?", "input", path.name)) for path in outputs)
        inputs = {
            path: _requests(reader, path)
            for path in dict.fromkeys([*reader.paths, *filter(Path.is_file, alike)])
            if _is_request(reader.first(path))
        }
        answered: dict[Path | None, set[str]] = defaultdict(set)
        for path in outputs:
            records = list(reader.records(path))
            ids = {str(record.value.get("custom_id")) for record in records}
            match = _input_for(path, ids, inputs)
            answered[match] |= ids
            if not match:
                reader.note(f"No input file goes with {path.name}, so its logs have no input.")
            for record in records:
                with reader.reading(record):
                    request = inputs[match].get(str(record.value["custom_id"])) if match else None
                    reader.add_log(_log(reader, request or {}, record.value))
        for path, requests in inputs.items():
            if missing := [name for name in requests if name not in answered[path]]:
                named = ", ".join(map(repr, missing[:10])) + ", ..." * (len(missing) > 10)
                reader.note(
                    f"{len(missing)} of the {len(requests)} requests in {path.name} got no result "
                    f"and so no log: custom_id {named}. Failed ones are in the batch's error file."
                )


def _is_request(line: Row) -> bool:
    return {"custom_id", "url", "body"} <= line.keys()


def _requests(reader: FormatReader, path: Path) -> dict[str, Row]:
    requests: dict[str, Row] = {}
    for record in reader.records(path):
        with reader.reading(record):
            name = str(record.value["custom_id"])
            if requests.setdefault(name, record.value) is not record.value:
                reader.reject(record, f"the custom_id {name!r} is used twice.")
    return requests


def _input_for(output: Path, ids: set[str], inputs: dict[Path, dict[str, Row]]) -> Path | None:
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


def _log(reader: FormatReader, request: Row, line: Row) -> Row:
    response = line["response"] or {}
    body = response.get("body") or {"error": line.get("error") or "The batch gave no reply."}
    call = read_exchange(request.get("body"), body, response.get("status_code"), request.get("url"))
    columns = call_columns(reader, call, "openai")
    if columns["cost_source"] == "computed" and call.model not in reader.prices:
        columns["cost"] *= _DISCOUNT
    return columns | {"id": line.get("id"), "custom_id": line["custom_id"]}
