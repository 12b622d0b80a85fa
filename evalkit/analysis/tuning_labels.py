"""The labels that a judge was tuned on, which would flatter it if they also checked it."""

import hashlib
from collections.abc import Iterable

from evalkit.analysis.measures import Measure, with_measures
from evalkit.store.labels import TUNING_LABELS, newest_copies, row_digest
from evalkit.store.selection import Selection
from evalkit.store.store import Store
from evalkit.store.views import field


def record(
    store: Store,
    evaluator_identity: str,
    label: str,
    row_ids: Iterable[str],
    example_ids: Iterable[str] = (),
) -> None:
    """Note that an evaluator was tuned on some rows' labels. Records add up.

    Args:
        store: The workspace.
        evaluator_identity: The evaluator's text in `metrics.evaluator`.
        label: The metric that holds the labels.
        row_ids: The rows.
        example_ids: Those of them that it shows the judge as examples.
    """
    # Digests, so that no text stays behind when a row or an evaluator's record is deleted.
    rows, shown = (sorted(set(map(row_digest, ids))) for ids in (row_ids, example_ids))
    evaluator = _digest(evaluator_identity)
    _put(store, {"evaluator": evaluator, "label": label, "rows": rows, "examples": shown})


def examples(store: Store) -> set[int]:
    """The digests of the rows that any judge has been given as examples."""
    records = store.documents.all(TUNING_LABELS).values()
    return _with_copies(store, {row for one in records for row in one["examples"]})


def inherit(store: Store, old_identity: str, new_identity: str) -> None:
    """Note that whatever tuned an evaluator has also tuned one that was made from it."""
    for one in store.documents.all(TUNING_LABELS).values():
        if one["evaluator"] == _digest(old_identity):
            _put(store, one | {"evaluator": _digest(new_identity)})


def _digest(identity: str) -> int:
    # Of the part that leaves out the metric's name, since a renamed judge is tuned all the same.
    return row_digest(identity.rpartition("#")[2])


def _put(store: Store, content: dict[str, object]) -> None:
    # Named by its content, so that records from any two workspaces can be put together.
    store.documents.put(TUNING_LABELS, hashlib.sha256(repr(content).encode()).hexdigest(), content)


def tuned_on(rows: Selection, judge: Measure, label: str) -> set[int]:
    """The digests of the rows whose labels tuned the evaluator that gave these rows a measure."""
    records = [r for r in rows.store.documents.all(TUNING_LABELS).values() if r["label"] == label]
    if not records or judge.name not in rows.definitions():
        return set()
    evaluator = field(judge.name, "evaluator")
    scored = f"{evaluator} is not null and ({judge.value} is not null or {judge.error})"
    found = with_measures(rows.with_columns(evaluator), judge).query(
        f"select distinct {evaluator} from rows where {scored}"
    )
    used = set(map(_digest, found[0].to_pylist()))
    tuned = {row for one in records if one["evaluator"] in used for row in one["rows"]}
    return _with_copies(rows.store, tuned)


def _with_copies(store: Store, digests: set[int]) -> set[int]:
    copies = newest_copies(store)
    return digests | {copies.get(row, row) for row in digests}
