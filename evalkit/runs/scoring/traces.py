"""The steps of stored rows, for the evaluators that ask for `steps` or for what they retrieved."""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any

import pyarrow as pa

from evalkit.core.files import with_files
from evalkit.core.values import Row, to_json
from evalkit.models.steps import retrieved_by
from evalkit.store import frames, schema
from evalkit.store.encoding import decode, decode_columns
from evalkit.store.selection import Selection
from evalkit.store.store import Store

_STEPS = pa.field("steps", pa.string(), metadata={"is": "traced"})  # And not a metric of that name.


def traced_inputs(table: str) -> set[str]:
    """The names that evaluators of a table can ask for, and that come from its rows' steps."""
    return (
        {"steps", "retrieved"} - schema.TABLES[table].columns.keys()
        if table in schema.STEP_LINKS
        else set()
    )


def link_columns(table: str) -> list[str]:
    """The columns that `with_traces` needs."""
    return [schema.STEP_LINKS[table][0], "created_at"]


def any_traced(rows: Selection, name: str) -> bool:
    """Whether any of some rows has steps that give one of the `traced_inputs`."""
    ours, theirs = schema.STEP_LINKS[rows.stored_table]
    kind = "kind = 'retriever'" if name == "retrieved" else "true"
    traced = rows.where(f"{ours} in (select {theirs} from steps where {kind})")
    return bool(len(traced.query("select 1 from rows limit 1")))


def with_traces(
    store: Store, table: str, batch: pa.RecordBatch, names: Collection[str]
) -> pa.RecordBatch:
    """A batch with a column of JSON for each of some `traced_inputs`."""
    ours, theirs = schema.STEP_LINKS[table]
    keys = batch[ours].to_pylist()
    wanted = Selection(store, "steps").matching({theirs: [key for key in set(keys) if key]})
    if "steps" not in names:
        wanted = wanted.where(kind="retriever")
    traces: dict[str, list[Row]] = defaultdict(list)
    for step in decode(frames.load(wanted, list(schema.STEPS.shown))):
        traces[step[theirs]].append(step)
    if "steps" in names:
        texts = {key: to_json(steps) for key, steps in traces.items()}
        batch = batch.append_column(_STEPS, pa.array([texts.get(k, "[]") for k in keys], "string"))
    if "retrieved" in names:
        # A call cannot have been shown what was found after it.
        ends = [None] * len(keys) if table == "sessions" else batch["created_at"].to_pylist()
        found = (
            retrieved_by(s for s in traces[key] if not end or (s["created_at"] or end) <= end)
            for key, end in zip(keys, ends, strict=True)
        )
        texts_found = [None if each is None else to_json(each) for each in found]
        batch = batch.append_column("retrieved", pa.array(texts_found, "string"))
    return batch


def decode_batch(batch: pa.RecordBatch, names: list[str]) -> dict[str, list[Any]]:
    """`decode_columns`, for a batch that may have come from `with_traces`."""
    columns = decode_columns(batch, names)
    if "steps" in columns and batch.schema.field("steps").metadata:
        columns["steps"] = [with_files(json.loads(text)) for text in columns["steps"]]
        for step in itertools.chain(*columns["steps"]):
            step["created_at"] = step["created_at"] and datetime.fromisoformat(step["created_at"])
    return columns
