"""Evaluations: named measurements of datasets that nothing changes afterwards.

An evaluation is a document with its status and summary, and for each dataset a file of row ids.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from evalkit.analysis.measures import OTHER_LABELS
from evalkit.analysis.summary import summarize
from evalkit.core.errors import EvalkitError, InputError
from evalkit.core.failures import failure_text
from evalkit.core.stamps import now
from evalkit.store import frozen
from evalkit.store.documents import file_stem
from evalkit.store.filters import Expression
from evalkit.store.selection import Selection
from evalkit.store.store import Store
from evalkit.store.views import field

KIND = "evaluations"
EvaluationRecord = dict[str, Any]
# Scores a dataset's rows, and returns the names of the metrics that it stored.
ScoreRows = Callable[[Selection], list[str]]

_BLANK = re.compile(r"\(deleted \d+\)")
_DIED = "Its process ended before it was done. Run it again under the same name."


def run(
    store: Store,
    name: str,
    datasets: Mapping[str, Selection],
    reported: list[str],
    score: ScoreRows | None,
) -> None:
    """Freeze datasets, measure them, and record the outcome, whatever it is.

    Args:
        store: The workspace.
        name: A name that no other evaluation has, unless that one ended in an error.
        datasets: The rows to measure, by the label that the summary gives them.
        reported: Metrics that the rows have already.
        score: Adds further metrics.
    """
    record: EvaluationRecord = {
        "status": "in_progress",
        "created_at": now(),
        "job": os.urandom(8).hex(),
    }
    with store.alive(record["job"]):
        _claim(store, name, record)
        try:
            record["datasets"], record["problems"], summaries = [], [], []
            for index, (label, rows) in enumerate(datasets.items()):
                path = f"{KIND}/{file_stem(name)}-{record['job']}-{index}.parquet"
                entry = {"label": label, "table": rows.table, "filter": rows.describe()}
                record["datasets"].append(entry | {"path": path})
                record["datasets"][-1]["rows"], summary = _measure(rows, path, reported, score)
                summaries.append(summary.assign(dataset=label))
                record["problems"] += summary.attrs["problems"]
            if record["problems"] and not any(each.attrs["scored"] for each in summaries):
                raise EvalkitError(f"Nothing could be scored. {record['problems'][0]}")
            record |= {"status": "completed", **_combine(summaries)}
        except BaseException as error:
            record |= {"status": "error", "error": failure_text(error)}
            with suppress(EvalkitError):  # It reads as an error anyway, once the job is over.
                store.documents.put(KIND, name, record)
            raise
        store.documents.put(KIND, name, record)


def load(store: Store, name: str) -> EvaluationRecord | None:
    """An evaluation's record, or None. One whose process has died reads as an error."""
    record = store.documents.get(KIND, name)
    if record is None or record["status"] != "in_progress" or store.is_alive(record["job"]):
        return record
    # It may have finished between the reading and the asking.
    record = store.documents.get(KIND, name)
    if record and record["status"] == "in_progress":
        record |= {"status": "error", "error": _DIED}
    return record


def summary_of(record: EvaluationRecord) -> pd.DataFrame:
    """The summary that a completed evaluation stored."""
    summary = pd.DataFrame(record["summary"]).astype(record["dtypes"])
    summary.attrs = record["attrs"]
    return summary


def labels_of(record: EvaluationRecord) -> set[str]:
    """The labels whose shares a record's summary gives. An evaluator may have copied any text."""
    labels = filter(None, record.get("summary", {}).get("label", ()))
    return {label for label in labels if label != OTHER_LABELS and not _BLANK.fullmatch(label)}


def blank_labels(store: Store, name: str, labels: Collection[str]) -> None:
    """Take the text of some labels out of an evaluation's summary, and keep their numbers."""
    with store.writing(exclusive=True):
        if (record := store.documents.get(KIND, name)) and labels_of(record) & {*labels}:
            column = record["summary"]["label"]
            record["summary"]["label"] = [
                f"(deleted {column.index(label) + 1})" if label in labels else label
                for label in column
            ]
            store.documents.put(KIND, name, record)


def _claim(store: Store, name: str, record: EvaluationRecord) -> None:
    with store.writing(exclusive=True):
        if (earlier := load(store, name)) is not None:
            if earlier["status"] != "error":
                raise InputError(
                    f"There is an evaluation {name!r} already, and it never changes. Read it from "
                    f"ws.evaluations[{name!r}], choose another name, or `del` it there first."
                )
            store.documents.delete(KIND, name)
        store.documents.put(KIND, name, record)


def _measure(
    rows: Selection, path: str, reported: list[str], score: ScoreRows | None
) -> tuple[int, pd.DataFrame]:
    def measure(rows: Selection, metrics: list[str]) -> pd.DataFrame:
        # Results of unlike variants or runs are split, as in any summary.
        by: list[str] | None = None if rows.stored_table == "results" else []
        found = summarize(rows, by=by, metrics=list(dict.fromkeys(metrics)), percentiles=True)
        scored = found[found["metric"].isin(metrics[len(reported) :])]
        failing = scored.loc[scored["errors"] > 0, "metric"].unique()
        found.attrs["problems"] = [text for name in failing for text in _problems(rows, name)]
        found.attrs["scored"] = bool(scored["n"].any())
        return found

    before = rows.store.flush()
    count = frozen.freeze(rows, path)
    # Filtering again is much quicker than joining to millions of ids, and gives the same rows
    # unless a file has changed or the filter is SQL, which may ask for the time.
    if score is None and not any(isinstance(each, Expression) for each in rows.conditions):
        summary = measure(rows, reported)
        if rows.store.flush() == before:
            return count, summary
    covered = frozen.thaw(rows.store, rows.table, path, "being evaluated")
    return count, measure(covered, reported + (score(covered) if score else []))


def _problems(rows: Selection, metric: str) -> list[str]:
    """In words, how often a metric's evaluator failed on a row whose own call did not, and why."""
    error = field(metric, "error")
    [found] = (
        rows.with_columns(error)
        .query(
            f"select count({error}) as n, count(*) as tried, mode({error}) as cause from rows "
            f"where not {rows.stored.failed}"
        )
        .to_pylist()
    )
    text = f"{metric!r} failed on {found['n']:,} of {found['tried']:,} rows: {found['cause']}"
    return [text] * bool(found["n"])


def _combine(summaries: list[pd.DataFrame]) -> EvaluationRecord:
    summary = pd.concat(summaries, ignore_index=True)
    by = list(dict.fromkeys(["dataset", *(key for each in summaries for key in each.attrs["by"])]))
    measures = {key: value for each in summaries for key, value in each.attrs["measures"].items()}
    widest = max((each.columns for each in summaries), key=len)  # An empty one has no percentiles.
    summary = summary[list(dict.fromkeys([*by, *widest, *summary.columns]))]
    return {
        "summary": summary.to_dict("list"),
        "dtypes": summary.dtypes.astype(str).to_dict(),
        "attrs": {"by": by, "measures": measures},
    }
