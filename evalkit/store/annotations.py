"""What people say about single rows: thumbs and labels."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from evalkit.core.errors import InputError, NotFoundError
from evalkit.core.values import plain
from evalkit.store.selection import Selection
from evalkit.store.store import Store


def give_feedback(store: Store, row_ids: str | Iterable[str], value: int | None) -> None:
    """Set the thumb of logs or results: 1 up, -1 down, None to clear."""
    value = plain(value)
    if value is not None and (isinstance(value, bool) or value not in (1, -1)):
        raise InputError(f"Feedback is 1 (up), -1 (down) or None (to clear it), not {value!r}.")
    rows = _locate(store, row_ids)
    if any(row["row_table"] == "steps" for row in rows):
        raise InputError("Steps take no feedback. Give one a label: ws.label(id, 'ok', True).")
    store.append(feedback=[{**row, "feedback": value or 0} for row in rows])


def give_label(
    store: Store,
    row_ids: str | Iterable[str],
    metric: str,
    value: bool | float | str | None,
    *,
    scale: tuple[float, float] | None = None,
    higher_is_better: bool | None = None,
    reason: str | None = None,
) -> None:
    """Store a person's score as a metric. What is left out is as in its earlier labels."""
    if isinstance(value, float) and math.isinf(value):
        raise InputError(f"A label must be finite, not {value}. None clears one.")
    if not isinstance(metric, str):
        raise InputError(f"A label needs the name of a metric, such as 'human_ok', not {metric!r}.")
    value, ends = plain(value), plain(scale)
    if scale is not None and not _is_scale(ends):
        raise InputError(f"scale takes the lowest and highest score, as in (1, 5), not {scale!r}.")
    rows = _locate(store, row_ids)
    labels = []
    for table in {row["row_table"] for row in rows}:
        known = store.catalog()[table].get(metric)
        if known and known.definitions:
            earlier = known.definitions[0]
            if value is not None and isinstance(value, str) != (earlier.kind == "label"):
                held = "text" if earlier.kind == "label" else "bools or numbers"
                raise InputError(f"{metric!r} holds {held}, not {value!r}. Use another metric.")
            if earlier.scale_low is not None and earlier.scale_high is not None:
                scale = scale or (earlier.scale_low, earlier.scale_high)
            if higher_is_better is None:
                higher_is_better = earlier.higher_is_better
            if earlier.kind == "pass_fail" and scale in (None, (0, 1)) and value in (0, 1):
                value = bool(value)
        fields = _label_fields(value, scale, higher_is_better is not False)
        fields |= {"metric": metric, "reason": reason, "evaluator": "human"}
        labels += [row | fields for row in rows if row["row_table"] == table]
    store.append(metrics=labels)


def _is_scale(ends: Any) -> bool:
    match ends:
        case [int() | float() as low, int() | float() as high]:
            return low < high
    return False


def _label_fields(
    value: Any, scale: tuple[float, float] | None, higher_is_better: bool
) -> dict[str, Any]:
    fields: dict[str, Any] = {"higher_is_better": higher_is_better}
    if value is None:
        return fields
    if isinstance(value, bool):
        return fields | {"kind": "pass_fail", "value": value, "passed": value == higher_is_better}
    if isinstance(value, str):
        return fields | {"kind": "label", "label": value}
    if not isinstance(value, Real):
        raise InputError(f"A label is a bool, a number, text or None (to clear it), not {value!r}.")
    low, high = scale or (-math.inf, math.inf)
    if not low <= float(value) <= high:
        raise InputError(f"{value!r} is outside this label's scale, {low:g} to {high:g}.")
    kind = "bounded" if scale else "unbounded"
    return fields | {"kind": kind, "value": value, "scale_low": low, "scale_high": high}


def _locate(store: Store, row_ids: str | Iterable[str]) -> list[dict[str, Any]]:
    many = isinstance(row_ids, Iterable) and not isinstance(row_ids, str)
    given = list(row_ids) if many else [row_ids]
    if hasattr(row_ids, "columns") or not all(isinstance(plain(each), str | int) for each in given):
        raise InputError("Give the id of a row, or a list of ids such as dataset.df()['id'].")
    wanted = set(map(str, given))
    found = []
    for table in ("history", "logs", "evaluator_logs", "steps", "sessions"):
        if wanted:
            rows = Selection(store, table).matching({"id": sorted(wanted)})
            ids = set(rows.query("select id from rows")["id"].to_pylist())
            found += [{"row_id": row_id, "row_table": rows.stored_table} for row_id in ids]
            wanted -= ids
    if wanted:
        raise NotFoundError(
            f"No row has the id {min(wanted)!r}. Take one from a dataset's `id` column."
        )
    return found
