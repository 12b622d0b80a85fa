"""MLflow's `eval_results_table.json`, the results of `mlflow.genai`, and its tables of traces."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from evalkit.core.message import read_messages
from evalkit.core.values import Row, parsed, present
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.scored_runs import (
    NO_VALUE,
    add_run,
    nested,
    own_columns,
    score_in,
    typed,
)
from evalkit.importers.formats.values import instant, milliseconds
from evalkit.models.spans import answer_in, question_in

_JUDGED = "answer_similarity answer_correctness answer_relevance faithfulness relevance"
_SCALES = {
    **dict.fromkeys(_JUDGED.split(), (1, 5)),
    **dict.fromkeys(("toxicity", "rouge1", "rouge2", "rouge_l", "rouge_lsum", "bleu"), (0, 1)),
}
_HIGH_IS_BAD = ("flesch_kincaid_grade_level", "ari_grade_level")
_OF_METRIC = re.compile(
    r"(?P<name>.+?)(/v\d+)?/(?P<part>score|value|justification|rationale|error_message|error_code)"
)
_NAMES = {
    "input": "request inputs questions",
    "output": "outputs response predictions result",
    "expected": "expected_response ground_truth targets target expected_facts",
    "retrieved": "source_documents",
}
_OF_TRACE = (
    *("trace", "spans", "assessments", "trace_metadata", "tags", "state", "request_time"),
    *("execution_duration", "Unnamed: 0", "column 1"),
)
_NUMBERS = (int, float)  # As types, which leaves out bool.
_EXPECTATIONS = ("expected_response", "expected_facts", "expected_retrieved_context")


class Mlflow(Format):
    """A result for each row. A metric's columns are such as `name/v1/score` or `name/value`."""

    name = "mlflow"
    title = "MLflow"
    holds = "results"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first:
            case {"columns": list(names), "data": list()}:
                return "outputs" in names or any(str(name).endswith("/score") for name in names)
        return False

    def has_columns(self, names: Collection[str]) -> bool:
        return _are_its_own(names) or _are_its_own(list(map(_as_written, names)))

    def read(self, reader: FormatReader) -> None:
        for records in reader.tables():
            names = {name for record in records for name in record.value}
            if not _are_its_own(names) and self.has_columns(names):
                records = [
                    r._replace(value={_as_written(k): x for k, x in r.value.items()})
                    for r in records
                ]
            for run, traces in _runs(reader, records).items():
                _add_run(reader, run, traces)


def _are_its_own(names: Collection[str]) -> bool:
    # Other tables have slashes in their names too.
    endings = r"/v\d+/score|_at_\d+/score|/justification"
    endings += "|/value" * ("trace_id" in names or "request_id" in names)
    endings += "|/score" * ("outputs" in names or "predictions" in names)
    is_of_traces = {"trace_id", "trace_metadata", "assessments"} <= set(names)
    return is_of_traces or any(re.search(f"({endings})$", name) for name in names)


def _as_written(name: str) -> str:
    """A column's name, though a spreadsheet's user has capitalized it."""
    return name.lower().replace(" ", "_")


def _runs(reader: FormatReader, records: list[FileRecord]) -> dict[str | None, list[FileRecord]]:
    """A table's rows by their run. Results are of one, but traces may be of many, or of none."""
    runs = defaultdict(list)
    is_one_run, latest = any(map(_OF_METRIC.fullmatch, records[0].value if records else ())), None
    for record in records:
        with reader.reading(record):
            row = _with_trace(record.value)
            scored = [_run_of(each) for each in _assessments(row) if not each.get("expectation")]
            run = next(filter(None, reversed(scored)), None)
            latest = run or latest
            run = run or (typed(row.get("trace_metadata")) or {}).get("mlflow.sourceRun")
            runs[None if is_one_run else run].append(record._replace(value=row))
    return {latest: runs[None]} if is_one_run else runs


def _add_run(reader: FormatReader, run: str | None, records: list[FileRecord]) -> None:
    noted = (each for record in records for each in _assessments(record.value))
    expectations = {*_EXPECTATIONS, *(x["assessment_name"] for x in noted if x.get("expectation"))}
    results = []
    for record in records:
        with reader.reading(record):
            fields, metrics = _split(_with_assessed(record.value, run), expectations)
            row = _result(reader, fields)
            scores = [] if row["error"] else list(_scores(metrics))
            results.append((record._replace(value=row), scores))
    numeric = {s["metric"] for _, own in results for s in own if type(s.get("value")) in _NUMBERS}
    for record, scores in list(results):
        if odd := [s for s in scores if s["metric"] in numeric and isinstance(s.get("value"), str)]:
            reader.reject(
                record, "{metric} holds {value!r}, which is not a number.".format(**odd[0])
            )
            results.remove((record, scores))
    has_output = any("output" in record.value for record, _ in results)
    if not (has_output or "output" in reader.options.columns):
        reader.note("No column was read as the output. Pass columns={'output': ...}.")
    name = run and f"mlflow-{run[:8]}"
    add_run(reader, Mlflow.name, results, _SCALES, high_is_bad=_HIGH_IS_BAD, name=name)


def _with_trace(row: Row) -> Row:
    """A row of MLflow 3.3, whose trace is one cell, with the columns of later versions."""
    if not {"request_id", "inputs", "trace"} <= row.keys():
        return row
    trace = typed(row["trace"]) or {"info": {}, "data": {}}
    info, spans = trace["info"], trace["data"].get("spans") or ()
    # An object that the application returned is only its repr in the table.
    root: Row = next((span["attributes"] for span in spans if not span.get("parent_span_id")), {})
    moved = ("request_id", "inputs", "outputs", "expectations")
    return {
        **{name: info.get(name) for name in ("trace_id", *_OF_TRACE)},
        **{name: cell for name, cell in row.items() if name not in moved},
        **(typed(row.get("expectations")) or {}),
        "execution_duration": info.get("execution_duration_ms"),
        "request": row["inputs"],
        "response": parsed(root.get("mlflow.spanOutputs", row.get("outputs"))),
    }


def _assessments(row: Row) -> list[Row]:
    """Those of a trace that were not overridden."""
    noted = nested(row.get("assessments"))
    return [each for each in noted if each.get("valid", True)] if isinstance(noted, list) else []


def _run_of(assessment: Row) -> str | None:
    return (assessment.get("metadata") or {}).get("mlflow.assessment.sourceRunId")


def _with_assessed(row: Row, run: str | None) -> Row:
    """A row with columns for its assessments. MLflow's own have only the last of each name."""
    row, feedback = dict(row), defaultdict(list)
    for each in (each for each in _assessments(row) if _run_of(each) in (run, None)):
        name = each["assessment_name"]
        if true := each.get("expectation"):
            row.setdefault(f"{name}/value", true.get("serialized_value", true).get("value"))
        elif each.get("feedback"):
            feedback[name].append(each["feedback"] | {"rationale": each.get("rationale")})
    for name, alike in feedback.items():
        if alike[1:] or f"{name}/value" not in row:
            error: Row = next((each["error"] for each in alike if each.get("error")), {})
            row[f"{name}/error_message"] = error.get("error_message") or error.get("error_code")
            row[f"{name}/value"] = _combined([_verdict(each.get("value")) for each in alike])
            row[f"{name}/rationale"] = "\n".join(filter(None, (x["rationale"] for x in alike)))
    return row


def _combined(values: list[Any]) -> Any:
    """One score from several, as from each retrieved document: all must pass, or their mean."""
    known = [value for value in values if isinstance(value, int | float)]
    if not known:
        return values[-1]
    return all(known) if all(isinstance(value, bool) for value in known) else fmean(known)


def _verdict(value: Any) -> Any:
    """Its judges say "yes" or "no"."""
    words = {"yes": True, "no": False, "unknown": None}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _split(row: Row, expectations: set[str]) -> tuple[Row, dict[str, Row]]:
    """A row's own fields, and what it says of each metric."""
    fields: Row = {}
    metrics: dict[str, Row] = {}
    for column, cell in row.items():
        if not (found := _OF_METRIC.fullmatch(column)):
            fields[column] = cell
        elif found["name"] not in expectations:
            metrics.setdefault(found["name"], {})[found["part"]] = cell
        elif found["part"] == "value":
            fields[found["name"]] = nested(cell)
    return fields, metrics


def _scores(metrics: dict[str, Row]) -> Iterator[Row]:
    for name, parts in metrics.items():
        value = _verdict(score_in(name, parts.get("score", parts.get("value"))))
        reason = typed(parts.get("justification", parts.get("rationale")))
        error = typed(parts.get("error_message")) or typed(parts.get("error_code"))
        if error or (value is None and "score" in parts):
            yield {"metric": name, "error": error or reason or NO_VALUE}
        elif not isinstance(value, list | dict):
            kind = {"kind": None} if type(value) in _NUMBERS else {}
            yield {"metric": name, "value": value, "reason": reason} | kind


def _result(reader: FormatReader, fields: Row) -> Row:
    seconds = score_in("latency", fields.pop("latency", None))  # It is 0 where no model was run.
    if "trace_id" not in fields:
        row = own_columns(reader, fields, _NAMES)
        if isinstance(row.get("output"), dict):
            row["output"] = answer_in(row["output"])
        return row | {"duration_ms": milliseconds(seconds or None), "error": None}
    trace = {name: typed(fields.pop(name, None)) for name in _OF_TRACE}
    about, tags = trace["trace_metadata"] or {}, trace["tags"] or {}
    usage, cost = (nested(about.get(f"mlflow.trace.{x}")) or {} for x in ("tokenUsage", "cost"))
    fields["request"] = _asked(nested(fields.get("request")))
    fields["response"] = answer_in(nested(fields.get("response")))
    fields |= {name: value for name, value in tags.items() if not name.startswith("mlflow.")}
    started = trace["request_time"]
    # MLflow makes up a trace of this name for an output that it was given.
    was_run = tags.get("mlflow.traceName") != "root_span"
    return own_columns(reader, fields, _NAMES) | {
        **present(
            created_at=instant(started / 1000 if isinstance(started, int | float) else started),
            duration_ms=trace["execution_duration"] if was_run else None,
            tokens_in=usage.get("input_tokens"),
            tokens_out=usage.get("output_tokens"),
            cost=cost.get("total_cost"),
        ),
        "error": "The trace failed." if str(trace["state"]).endswith("ERROR") else None,
    }


def _asked(request: Any) -> Any:
    """A request is the arguments of a function, which often has just one."""
    if isinstance(request, dict) and {"model", "messages"} <= request.keys():
        return question_in(request)  # The model is no part of the case.
    if isinstance(request, dict) and len(request) == 1:
        [only] = request.values()
        return only if isinstance(only, str) or read_messages(only) else request
    return request
