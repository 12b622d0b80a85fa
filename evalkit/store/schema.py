"""Every stored table as data: its columns, what counts as a failure, and what its unit is."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Literal

import pyarrow as pa

from evalkit.core.values import Row

FORMAT_VERSION = 1

TEXT, JSON, TAGS = "VARCHAR", "JSON", "VARCHAR[]"
TIME, FLAG, COUNT, NUMBER = "TIMESTAMPTZ", "BOOLEAN", "BIGINT", "DOUBLE"

# These hold text as it is and any other value as JSON; `json_fields` lists which were not text.
ANY_VALUE = ("input", "output", "expected", "context", "goal")
HIDDEN = ("json_fields", "stored_at", "row_table", "labeller", "corrected", "calls_digest")

_ARROW_TYPES = {
    TEXT: pa.string(),
    JSON: pa.string(),
    TAGS: pa.list_(pa.string()),
    TIME: pa.timestamp("us", tz="UTC"),
    FLAG: pa.bool_(),
    COUNT: pa.int64(),
    NUMBER: pa.float64(),
}


@dataclass(frozen=True)
class Table:
    """One stored table. To give it a column, put that in `columns` and in `added`.

    Attributes:
        columns: Their SQL types, by name.
        added: The columns that older files lack, and read as NULL. Users may have given such a
            name to a metric or a metadata key before it was ours, so theirs comes first.
        required: The columns that every row must have.
        unit: What was drawn independently: the "case" that results repeat, or each "row". It is
            None for a table that is no dataset.
        success: A column that says whether a row succeeded, where `error` alone does not.
        content: What tells a copy of a row from another row that has the same id.
        is_derived: Whether its rows are worked out from another table's, so that it has no files.
    """

    name: str
    columns: Mapping[str, str]
    _: KW_ONLY
    added: tuple[str, ...] = ()
    required: tuple[str, ...] = ("id",)
    unit: Literal["case", "row"] | None = None
    success: str | None = None
    content: str | None = None
    is_derived: bool = False

    @property
    def failed(self) -> str:
        """SQL, never NULL, for whether a row is an error."""
        has_error = "error is not null" if "error" in self.columns else "false"
        return f"coalesce(not {self.success}, {has_error})" if self.success else f"({has_error})"

    def has_failed(self, row: Row) -> bool:
        """`failed`, for a row that has been read."""
        succeeded = row.get(self.success or "")
        return row.get("error") is not None if succeeded is None else not succeeded

    @cached_property
    def shown(self) -> dict[str, str]:
        """The columns that users see, with their types."""
        return {name: kind for name, kind in self.columns.items() if name not in HIDDEN}

    @cached_property
    def reserved(self) -> frozenset[str]:
        """The names that no metric of this table may take."""
        return frozenset(self.columns).difference(self.added)

    @cached_property
    def arrow(self) -> pa.Schema:
        """The one schema of its files. An inferred one would let the first file set the types."""
        return pa.schema([(name, _ARROW_TYPES[kind]) for name, kind in self.columns.items()])


METRICS = Table(
    "metrics",
    {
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
        "labeller": TEXT,  # Who gave a label.
        "corrected": TEXT,  # The answer that they would have wanted.
        "calls_digest": COUNT,  # That of a session, when an evaluator scored it.
    },
    added=("labeller", "corrected", "calls_digest"),
    required=("row_id", "metric", "row_table"),
)
FEEDBACK = Table(
    "feedback",
    {"row_id": TEXT, "feedback": COUNT, "created_at": TIME, "row_table": TEXT},
    required=("row_id", "row_table"),
)
# A row for each variant when a run starts, and another when it stops.
RUNS = Table(
    "runs",
    {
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
    required=("run",),
)
LOGS = Table(
    "logs",
    {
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
        "session_id": TEXT,
        "finish_reason": TEXT,
        "json_fields": TAGS,
    },
    added=("session_id", "finish_reason"),
    unit="row",
    success="success",
    content="created_at, model, input, output, tokens_in, tokens_out, duration_ms",
)
RESULTS = Table(
    "results",
    {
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
        "cached": FLAG,
        "finish_reason": TEXT,
        "json_fields": TAGS,
        "stored_at": TIME,  # Orders replacements, since an import's created_at may be years old.
    },
    added=("cached", "finish_reason"),
    unit="case",
    content="execution, scenario, iteration, target, model, prompt, input, output",
)
STEPS = Table(
    "steps",
    {
        "id": TEXT,
        "parent_id": TEXT,
        "event_id": TEXT,  # The trace.
        "session_id": TEXT,
        "result_id": TEXT,
        "log_id": TEXT,
        "name": TEXT,
        "kind": TEXT,
        "created_at": TIME,
        "duration_ms": NUMBER,
        "input": TEXT,
        "output": TEXT,
        "error": TEXT,
        "metadata": JSON,
        "json_fields": TAGS,
    },
    unit="row",
    content="created_at, name, input, output, duration_ms",
)
SESSIONS = Table(
    "sessions",
    {
        "id": TEXT,
        "created_at": TIME,
        "turns": COUNT,
        "calls": COUNT,
        "messages": JSON,
        "input": TEXT,
        "output": TEXT,
        "duration_ms": NUMBER,
        "tokens_in": COUNT,
        "tokens_out": COUNT,
        "cost": NUMBER,
        "errors": COUNT,
        "metadata": JSON,
        "feedback": COUNT,
        "json_fields": TAGS,
        "calls_digest": COUNT,  # It changes when the session gains or loses a log.
    },
    unit="row",
    is_derived=True,
)
EVALUATOR_LOGS = replace(LOGS, name="evaluator_logs")

# Its files are published, listed and merged as a table's are, but only a workspace that has had a
# deletion has any. `tombstones.py` has its columns.
TOMBSTONES = "tombstones"
# In the order in which a batch is published: no row is ever seen without its metrics.
TABLES = {
    table.name: table
    for table in (METRICS, FEEDBACK, RUNS, LOGS, EVALUATOR_LOGS, STEPS, RESULTS, SESSIONS)
}
# What is known of one value of a metric.
METRIC_FIELDS = tuple(
    name for name in METRICS.shown if name not in ("row_id", "metric", "created_at")
)

# The tables that a dataset can filter, and the stored table behind each.
SOURCES = {
    "logs": "logs",
    "evaluator_logs": "evaluator_logs",
    "results": "results",
    "history": "results",
    "steps": "steps",
    "sessions": "sessions",
}
# For each table, its column and that of `steps` which tell whose a step is.
STEP_LINKS = {
    "results": ("id", "result_id"),
    "logs": ("event_id", "event_id"),
    "steps": ("event_id", "event_id"),
    "sessions": ("id", "session_id"),
}
# What any dataset may be asked about. One that has no such column does not know: it reads NULL.
COMMON = {
    name: LOGS.columns[name]
    for name in (
        *("provider", "model", "request_type", "error", "cached", "ttft_ms", "tokens_in"),
        *("tokens_out", "cost", "feedback", "finish_reason"),
    )
}


def stored() -> list[str]:
    """The names of the tables that have files."""
    return [table.name for table in TABLES.values() if not table.is_derived]


def with_ids() -> list[str]:
    """The names of the tables whose rows have an id of their own."""
    return [table.name for table in TABLES.values() if table.content]


def folders() -> list[str]:
    """Every folder of immutable Parquet files, in the order in which a batch is published."""
    return [TOMBSTONES, *stored()]
