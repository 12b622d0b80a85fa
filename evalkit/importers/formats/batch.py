"""OpenAI's and Anthropic's batches: a file of requests, and files of results in any order."""

import re
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.model_api import call_columns
from evalkit.models.batch_apis import AnthropicBatchApi, OpenAIBatchApi
from evalkit.models.providers import provider_named, read_exchange
from evalkit.models.providers.provider import Exchange


class _Batch(Format):
    """A log for each result, with the request that has its `custom_id`."""

    provider: ClassVar[str]

    def call(self, request: Row, line: Row) -> tuple[str | None, Exchange]:
        """The id and the call of a result, given its request, or `{}` if that is unknown."""
        raise NotImplementedError

    def read(self, reader: FormatReader) -> None:
        outputs = [path for path in reader.paths if not _is_request(reader.first(path))]
        if not outputs:
            raise InputError(
                f"{reader.paths[0]} holds a batch's requests, but no results. Import it with the "
                "batch's output, as in import_logs([input_file, output_file])."
            )
        # a.output.jsonl finds a.input.jsonl.
        alike = (path.with_name(name) for path in outputs for name in _input_names(path))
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
                    reader.add_log(self._log(reader, request or {}, record.value))
        for path, requests in inputs.items():
            if missing := [name for name in requests if name not in answered[path]]:
                named = ", ".join(map(repr, missing[:10])) + ", ..." * (len(missing) > 10)
                reader.note(
                    f"{len(missing)} of the {len(requests)} requests in {path.name} got no result "
                    f"and so no log: custom_id {named}. Failed ones are in the batch's error file."
                )

    def _log(self, reader: FormatReader, request: Row, line: Row) -> Row:
        id, call = self.call(request, line)
        columns = call_columns(reader, call, self.provider, batch=True)
        return columns | {"id": id, "custom_id": line["custom_id"]}


class OpenAIBatch(_Batch):
    """Its input, output and error files."""

    name = "openai-batch"
    title = "OpenAI Batch"
    provider = "openai"

    def recognizes(self, first: Row, path: Path) -> bool:
        return "custom_id" in first and any(
            keys <= first.keys() for keys in ({"url", "body"}, {"response", "error"})
        )

    def call(self, request: Row, line: Row) -> tuple[str | None, Exchange]:
        if "response" not in line:  # Else a line of any other kind would pass for a failed request.
            raise KeyError("response")
        status, body = OpenAIBatchApi.read_result(line)
        return line.get("id"), read_exchange(request.get("body"), body, status, request.get("url"))


class AnthropicBatch(_Batch):
    """Its results, and the requests that were sent: one on each line, or all under `requests`."""

    name = "anthropic-batch"
    title = "Anthropic Message Batches"
    provider = "anthropic"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first:
            case {"custom_id": _, "result": {"type": _}} | {"custom_id": _, "params": {"model": _}}:
                return True
            case {"requests": [{"custom_id": _, "params": _}, *_]}:
                return True
        return False

    def call(self, request: Row, line: Row) -> tuple[str | None, Exchange]:
        if (kind := line["result"]["type"]) not in ("succeeded", "errored", "canceled", "expired"):
            raise ValueError(f"a result has no type {kind!r}")
        _, body = AnthropicBatchApi.read_result(line)  # The status is inferred, not in the file.
        api = provider_named("anthropic")
        return body.get("id"), read_exchange(request.get("params"), body, api=api)


def _is_request(line: Row) -> bool:
    return "requests" in line or (
        "custom_id" in line and not line.keys().isdisjoint(("body", "params"))
    )


def _requests(reader: FormatReader, path: Path) -> dict[str, Row]:
    requests: dict[str, Row] = {}
    for whole in reader.records(path):
        for record in list(whole.parts(whole.value.get("requests", ()), "request")) or [whole]:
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


def _input_names(output: Path) -> list[str]:
    return [re.sub("output|errors?|results?", word, output.name) for word in ("input", "requests")]


def _batch_name(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(
        r"(in|out)put|requests?|results?|responses?|errors?|[\W_]", "", path.name
    )
