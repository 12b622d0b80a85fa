"""The columns of every table, as stored and as shown."""

import pyarrow as pa

FORMAT_VERSION = 1

TEXT, JSON, TAGS = "VARCHAR", "JSON", "VARCHAR[]"
TIME, FLAG, COUNT, NUMBER = "TIMESTAMPTZ", "BOOLEAN", "BIGINT", "DOUBLE"

_LOGS = {
    "id": TEXT,
    "event_id": TEXT,
    "created_at": TIME,
    "provider": TEXT,
    "model": TEXT,
    "request_type": TEXT,
    "success": FLAG,
    "status_code": COUNT,
    "error": TEXT,
    "cached": FLAG,
    "duration_ms": NUMBER,
    "ttft_ms": NUMBER,
    "tokens_in": COUNT,
    "tokens_out": COUNT,
    "tokens_total": COUNT,
    "tokens_cached": COUNT,
    "tokens_reasoning": COUNT,
    "cost": NUMBER,
    "input": TEXT,
    "output": TEXT,
    "request": TEXT,
    "response": TEXT,
    "metadata": JSON,
    "feedback": COUNT,  # As imported. The feedback table overrides it.
    "result_id": TEXT,
    "attempts": COUNT,
    "cost_source": TEXT,  # "reported" by the provider or the file, or "computed" from prices.
    "json_fields": TAGS,
}

TABLES: dict[str, dict[str, str]] = {
    # In the order in which a batch is published: no row is ever seen without its metrics.
    "metrics": {
        "row_id": TEXT,
        "metric": TEXT,
        "value": NUMBER,
        "label": TEXT,
        "passed": FLAG,
        "rating": TEXT,
        "reason": TEXT,
        "error": TEXT,
        "kind": TEXT,
        "scale_low": NUMBER,
        "scale_high": NUMBER,
        "higher_is_better": FLAG,
        "evaluator": TEXT,
        "created_at": TIME,
        "row_table": TEXT,
    },
    "feedback": {"row_id": TEXT, "feedback": COUNT, "created_at": TIME, "row_table": TEXT},
    # A row for each variant when a run starts, and another when it stops.
    "runs": {
        "run": TEXT,
        "execution": TEXT,
        "target": TEXT,
        "model": TEXT,
        "prompt": TEXT,
        "whole": FLAG,  # It replaces earlier runs whole, not just the results that it repeats.
        "finished": FLAG,
        "planned": COUNT,
        "git_commit": TEXT,
        "details": JSON,
        "started_at": TIME,
        "created_at": TIME,
    },
    "logs": _LOGS,
    "evaluator_logs": _LOGS,
    "results": {
        "id": TEXT,
        "execution": TEXT,
        "run": TEXT,
        "scenario": TEXT,
        "case_version": TEXT,
        "iteration": COUNT,
        "target": TEXT,
        "provider": TEXT,
        "model": TEXT,
        "params": JSON,
        "prompt": TEXT,
        "prompt_version": TEXT,
        "created_at": TIME,
        "tags": TAGS,
        "input": TEXT,
        "output": TEXT,
        "expected": TEXT,
        "context": TEXT,
        "retrieved": JSON,
        "tool_calls": JSON,
        "messages": JSON,
        "error": TEXT,
        "duration_ms": NUMBER,
        "tokens_in": COUNT,
        "tokens_out": COUNT,
        "cost": NUMBER,
        "metadata": JSON,
        "feedback": COUNT,
        "expected_tool_calls": JSON,
        "goal": TEXT,
        "cost_source": TEXT,
        "json_fields": TAGS,
        "stored_at": TIME,  # Orders replacements, since an import's created_at may be years old.
    },
}

# These hold text as it is and any other value as JSON; `json_fields` lists which were not text.
ANY_VALUE = ("input", "output", "expected", "context", "goal")
HIDDEN = ("json_fields", "stored_at", "row_table")
# What tells a copy of a row from another row that has the same id.
_CALL = "created_at, model, input, output, tokens_in, tokens_out, duration_ms"
CONTENT = {
    "logs": _CALL,
    "evaluator_logs": _CALL,
    "results": "execution, scenario, iteration, target, model, prompt, input, output",
}
# What is known of one value of a metric.
METRIC_FIELDS = tuple(
    name
    for name in TABLES["metrics"]
    if name not in ("row_id", "row_table", "metric", "created_at")
)

# The tables that a dataset can filter, and the stored table behind each.
SOURCES = {
    "logs": "logs",
    "evaluator_logs": "evaluator_logs",
    "results": "results",
    "history": "results",
}

_ARROW_TYPES = {
    TEXT: pa.string(),
    JSON: pa.string(),
    TAGS: pa.list_(pa.string()),
    TIME: pa.timestamp("us", tz="UTC"),
    FLAG: pa.bool_(),
    COUNT: pa.int64(),
    NUMBER: pa.float64(),
}


def shown_columns(table: str) -> dict[str, str]:
    """The columns of a stored table that users see, with their types."""
    return {name: kind for name, kind in TABLES[table].items() if name not in HIDDEN}


def arrow_schema(table: str) -> pa.Schema:
    """The one schema of a table's files. An inferred one would let the first file set the types."""
    return pa.schema([(name, _ARROW_TYPES[kind]) for name, kind in TABLES[table].items()])
