"""The files of labels that a labelling page saves."""

import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.core.errors import InputError
from evalkit.core.stamps import EPOCH, new_id, now
from evalkit.core.values import Row, to_text
from evalkit.importers.files import PathLike, find_files
from evalkit.store import schema
from evalkit.store.annotations import label_fields, labeller_of, refuse_scores
from evalkit.store.labels import (
    LABEL_TIMES,
    ids_by_digest,
    newest_copies,
    people_labels,
    row_digest,
)
from evalkit.store.selection import Selection
from evalkit.store.store import Store

FORMAT = "evalkit-labels"
_MOST_BYTES = 256 << 20
_SAID = ("value", "label", "reason", "corrected")


class LabelCounts(NamedTuple):
    """What became of the labels of some files. `ek.ImportedLabels` describes the fields."""

    added: int
    duplicates: int
    skipped: int
    people: list[str]


def import_labels(
    store: Store, source: PathLike | Sequence[PathLike], by: str | None
) -> LabelCounts:
    """Store all the files' labels or none. One that its person has since replaced adds nothing."""
    person, skipped = labeller_of(by), 0
    given: list[Row] = []
    for path in find_files(source):
        try:
            rows, gone = _labels_in(store, _parsed(path), person)
        except InputError as error:
            raise InputError(f"{path}: {error} Nothing was imported.") from None
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(
                f"{path} has been changed, and cannot be read ({type(error).__name__}: {error}). "
                "Save it from the page again. Nothing was imported."
            ) from None
        given += rows
        skipped += gone
    _correct_future_times(store, given)
    newest = {
        _whose(row): row
        for table, metric in {(row["row_table"], row["metric"]) for row in given}
        for row in people_labels(Selection(store, table).everything(), metric).to_pylist()
    }
    news = {}
    for row in sorted(given, key=lambda row: row["created_at"]):
        old = newest.get(key := _whose(row))
        if not old or (old["created_at"] < row["created_at"] and _differ(old, row)):
            news[key] = row
        else:
            news.pop(key, None)
    if news:
        store.append(metrics=news.values())
        store.flush()
    people = sorted({row["labeller"] for row in given})
    return LabelCounts(len(news), len(given) - len(news), skipped, people)


def _correct_future_times(store: Store, labels: list[Row]) -> None:
    """Date the labels from a clock that ran ahead by their first import, which is recorded.

    Otherwise they would outrank what their person says later, at once or when imported again.
    """
    records = store.documents.all(LABEL_TIMES).values()
    known, new = {key: time for record in records for key, time in record.items()}, {}
    for label in sorted(labels, key=lambda label: label["created_at"]):
        key = str(row_digest(f"{label['labeller']} {label['created_at']}"))
        if key not in known and label["created_at"] > (time := now()):
            known[key] = new[key] = time.isoformat()
        if key in known:
            label["created_at"] = datetime.fromisoformat(known[key])
    if new:
        store.documents.put(LABEL_TIMES, new_id(), new)


def _whose(row: Row) -> tuple[str, ...]:
    return tuple(row[name] for name in ("row_table", "row_id", "metric", "labeller"))


def _differ(old: Row, new: Row) -> bool:
    return any(old[name] != new.get(name) for name in _SAID)


def _parsed(path: Path) -> Any:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"A file of labels may have {_MOST_BYTES >> 20} MiB.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"It cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(
            'This is not a whole file that a labelling page saved with "Save labels". For labels '
            "in a table, call ws.label() for each row."
        )
    return content


def _labels_in(store: Store, content: Row, person: str | None) -> tuple[list[Row], int]:
    """A file's labels as rows of `metrics`, and how many are of rows that are not here."""
    table, metric, labels = schema.SOURCES[content["table"]], content["metric"], content["labels"]
    refuse_scores(store, table, metric)
    copies = newest_copies(store)
    digests = [copies.get(row := int(label["row"]), row) for label in labels]
    ids = ids_by_digest(Selection(store, table).everything(), digests)
    if labels and not ids:
        raise InputError(f"None of its rows is in {store.path}. Open the page's own workspace.")
    shared = {"row_table": table, "labeller": person or labeller_of(content["by"] or "")}
    scale = content.get("scale") and tuple(content["scale"])
    if len({isinstance(label["value"], str) for label in labels}) > 1:
        raise InputError("Some of its labels are text and others are not.")
    fields: dict[str, Row] = {}
    rows = []
    for digest, label in zip(digests, labels, strict=True):
        if (value := repr(label["value"])) not in fields:
            fields[value] = label_fields(store, table, metric, label["value"], scale)
        when = EPOCH + timedelta(milliseconds=label["at"])
        said = {"reason": label.get("reason"), "corrected": label.get("expected")}
        said = {name: to_text(text) or None for name, text in said.items()}
        if digest in ids:
            rows.append(shared | fields[value] | said | {"row_id": ids[digest], "created_at": when})
    return rows, len(labels) - len(rows)
