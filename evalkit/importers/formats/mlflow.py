"""MLflow's evaluation tables: `eval_results_table.json`, and `result_df` of `mlflow.genai`."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from evalkit.core.message import read_messages
from evalkit.core.values import Row, present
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
from evalkit.models.spans import answer_in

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
        # Other tables have slashes in their names too.
        endings = r"/v\d+/score|/justification"
        endings += "|/value" * ("trace_id" in names) + "|/score" * ("outputs" in names)
        return any(re.search(f"({endings})$", name) for name in names)

    def read(self, reader: FormatReader) -> None:
        for records in reader.tables():
            results, expectations, run = [], set(_EXPECTATIONS), None
            for record in records:
                with reader.reading(record):
                    noted = nested(record.value.get("assessments"))
                    for each in noted if isinstance(noted, list) else ():
                        if each.get("expectation"):
                            expectations.add(each["assessment_name"])
                        elif source := each.get("metadata"):
                            run = source.get("mlflow.assessment.sourceRunId") or run
            for record in records:
                with reader.reading(record):
                    fields, metrics = _split(record.value, expectations)
                    row = _result(reader, fields)
                    scores = [] if row["error"] else list(_scores(metrics))
                    results.append((record._replace(value=row), scores))
            has_output = any("output" in record.value for record, _ in results)
            if not (has_output or "output" in reader.options.columns):
                reader.note("No column was read as the output. Pass columns={'output': ...}.")
            name = run and f"mlflow-{run[:8]}"
            add_run(reader, self.name, results, _SCALES, high_is_bad=_HIGH_IS_BAD, name=name)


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
        value = score_in(name, parts.get("score", parts.get("value")))
        reason = typed(parts.get("justification", parts.get("rationale")))
        error = typed(parts.get("error_message")) or typed(parts.get("error_code"))
        if isinstance(value, str):  # Its judges say "yes" or "no".
            value = {"yes": True, "no": False, "unknown": None}.get(value.lower(), value)
        if error or (value is None and "score" in parts):
            yield {"metric": name, "error": error or reason or NO_VALUE}
        elif not isinstance(value, list | dict):
            kind = {"kind": None} if type(value) in (int, float) else {}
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
    if isinstance(request, dict) and len(request) == 1:
        [only] = request.values()
        return only if isinstance(only, str) or read_messages(only) else request
    return request
