"""What people say about single rows: thumbs and labels."""

import math
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

from evalkit.core.errors import InputError
from evalkit.core.metric import Definition
from evalkit.core.values import plain
from evalkit.store.label_pooling import HUMAN
from evalkit.store.listing import Files
from evalkit.store.row_finder import tables_of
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
    by: str | None = None,
    expected: Any = None,
) -> None:
    """Store a person's score as a metric. What is left out is as in its earlier labels."""
    if not isinstance(metric, str):
        raise InputError(f"A label needs the name of a metric, such as 'human_ok', not {metric!r}.")
    if scale is not None and not _is_scale(plain(scale)):
        raise InputError(f"scale takes the lowest and highest score, as in (1, 5), not {scale!r}.")
    said = {"reason": reason, "labeller": labeller_of(by), "corrected": expected}
    rows = _locate(store, row_ids)
    fields = {
        table: label_fields(store, table, metric, value, scale, higher_is_better)
        for table in {row["row_table"] for row in rows}
    }
    store.append(metrics=[row | fields[row["row_table"]] | said for row in rows])
    for table, given in fields.items() if value is not None else ():
        parts = {name: given.get(name) for name in Definition.__annotations__}
        definition = Definition(**parts)  # type: ignore[arg-type]
        _definitions.setdefault(store, {})[table, metric] = (
            store.listings["metrics"].live,
            definition,
        )


def refuse_scores(store: Store, table: str, metric: str) -> None:
    """Raise unless a metric is new, or holds only people's labels."""
    store.check_metric_names([metric if isinstance(metric, str) else ""], table)
    known = store.catalog()[table].get(metric)
    if known and any(each.evaluator != HUMAN for each in known.definitions):
        raise InputError(f"{metric!r} holds scores that labels would replace. Choose another name.")


def labeller_of(by: object) -> str | None:
    """A person's name as it is stored, so that " Ann" and "ann" are one person."""
    if by is not None and (not isinstance(by, str) or not by.strip()):
        raise InputError(f"by= takes a person's name, such as 'ann', not {by!r:.80}.")
    return by and " ".join(by.lower().split())


def label_fields(
    store: Store,
    table: str,
    metric: str,
    value: Any,
    scale: tuple[float, float] | None = None,
    higher_is_better: bool | None = None,
) -> dict[str, Any]:
    """A label as fields of `metrics`, on the scale of its metric's earlier values."""
    if isinstance(value, float) and math.isinf(value):
        raise InputError(f"A label must be finite, not {value}. None clears one.")
    value = plain(value)
    # Asking the catalog would write a file for each label of a loop.
    files, earlier = _definitions.get(store, {}).get((table, metric), (None, None))
    if files is store.listings["metrics"].live:
        with suppress(InputError):  # Another process may have dropped the metric.
            return _on_scale(metric, earlier, value, scale, higher_is_better)
    known = store.catalog()[table].get(metric)
    earlier = known.definitions[0] if known and known.definitions else None
    if earlier:
        _definitions.setdefault(store, {})[table, metric] = store.listings["metrics"].live, earlier
    return _on_scale(metric, earlier, value, scale, higher_is_better)


# For a table and a metric, its newest definition, which holds while the live files are these.
_definitions: WeakKeyDictionary[Store, dict[tuple[str, str], tuple[Files, Definition]]]
_definitions = WeakKeyDictionary()


def _on_scale(
    metric: str,
    earlier: Definition | None,
    value: Any,
    scale: tuple[float, float] | None,
    higher_is_better: bool | None,
) -> dict[str, Any]:
    if earlier:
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
    return fields | {"metric": metric, "evaluator": HUMAN}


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
    found = tables_of(store, set(map(str, given)))
    return [{"row_id": row_id, "row_table": table} for row_id, table in found.items()]
