"""Reading each person's labels, and the digests by which records of labelling name their rows."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import pandas as pd
import pyarrow as pa

from evalkit.core.errors import InputError, suggest
from evalkit.core.stamps import new_id
from evalkit.store import frames, tombstones
from evalkit.store.engine import Params, relation
from evalkit.store.label_pooling import newest_by_person
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import literal
from evalkit.store.store import Store
from evalkit.store.views import field

TUNING_LABELS, COPIED_RESULTS = "tuning_labels", "copied_results"
LABEL_TIMES = "label_times"
ROW_DIGEST = tombstones.digest("id")


def row_digest(row_id: str) -> int:
    """What `ROW_DIGEST` is in SQL. Even an id may be someone's name, and a digest is not."""
    text = str(row_id).encode(errors="replace")
    return int(hashlib.md5(text, usedforsecurity=False).hexdigest()[:15], 16)


def record_copies(store: Store, ids: Mapping[str, str]) -> None:
    """Note the ids of some results' copies, which take their place in records of labelling."""
    pairs = [[row_digest(old), row_digest(new)] for old, new in ids.items()]
    store.documents.put(COPIED_RESULTS, new_id(), {"pairs": pairs})


def newest_copies(store: Store) -> dict[int, int]:
    """For the digest of each result that has been copied, that of its last copy."""
    newest: dict[int, int] = {}
    for record in reversed(store.documents.all(COPIED_RESULTS).values()):
        newest = {old: newest.get(new, new) for old, new in record["pairs"]} | newest
    return newest


def ids_by_digest(rows: Selection, digests: Sequence[int]) -> dict[int, str]:
    """The ids of the rows that have these digests."""
    found = rows.query(
        f"select {ROW_DIGEST} as key, id from rows where key in (from unnest($all::bigint[]))",
        {"all": list(digests)},
    )
    return dict(zip(*found.to_pydict().values(), strict=True))


def people_labels(
    rows: Selection, metric: str | None = None, where: str = "true", params: Params | None = None
) -> pa.Table:
    """Each person's newest label of some rows, oldest first: rows of `metrics`, with their `id`."""

    def read(now: Snapshot) -> pa.Table:
        ours = f"row_table = '{rows.stored_table}'"
        ours += "" if metric is None else f" and metric = {literal(metric)}"
        sql = f"""select * from (
                select row_id as id, * from ({newest_by_person(now.stored("metrics"), ours)}))
            where ({where}) and id in (select id from rows) order by created_at, id"""
        return relation(now.db, *rows.compile(now, sql, params)).to_arrow_table()

    return rows.store.read(read)


def corrected_answers(rows: Selection) -> dict[str, tuple[Any, datetime]]:
    """For each row that has one, the newest answer that a person gave, and when.

    That is the `expected=` of any label, or a label that is itself called `expected`.
    """
    given = people_labels(rows, where="corrected is not null").to_pylist()
    found = [(row["created_at"], row["id"], row["corrected"]) for row in given]
    if "expected" in rows.definitions():
        parts = [field("expected", name) for name in ("created_at", "label", "value", "kind")]
        labelled = rows.with_columns(*parts).query(f"""select id, {", ".join(parts)} from rows
            where {parts[1]} is not null or {parts[2]} is not null""")
        for row_id, when, label, value, kind in zip(*labelled.to_pydict().values(), strict=True):
            found.append((when, row_id, _as_given(label, value, kind)))
    found.sort(key=lambda entry: entry[0])
    return {row_id: (answer, when) for when, row_id, answer in found}


def labels_table(rows: Selection, metric: str | None) -> pd.DataFrame:
    """The table behind `Dataset.labels`."""
    if metric is not None and metric not in rows.definitions():
        raise InputError(
            f"There is no metric {metric!r}. {suggest(str(metric), rows.definitions())}"
        )
    found = people_labels(
        rows, metric, "coalesce(label, value::varchar, reason, corrected) is not null"
    )
    table = frames.as_pandas(found).rename(columns={"labeller": "by", "corrected": "expected"})
    values = [_as_given(row["label"], row["value"], row["kind"]) for row in found.to_pylist()]
    table["value"] = pd.Series(values, dtype=object)
    return table[["id", "metric", "by", "value", "reason", "expected", "created_at"]]


def _as_given(
    label: str | None, value: float | None, kind: str | None
) -> bool | float | str | None:
    """A stored label as the Python value that `ws.label` took."""
    if value is None:
        return label
    if kind == "pass_fail" and value in (0, 1):
        return bool(value)
    return int(value) if value.is_integer() else value
