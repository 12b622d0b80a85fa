"""The Evaluations view: start one, watch it, and read its datasets side by side."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from evalkit import evaluators as built_in
from evalkit.core.errors import InputError
from evalkit.core.stamps import now
from evalkit.core.values import is_missing
from evalkit.display import charts
from evalkit.display.charts import frames
from evalkit.display.formats import MISSING, Unit, counted, interval, quantity, shown
from evalkit.display.views import payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import Scope
from evalkit.evaluators import Evaluator
from evalkit.runs import evaluation as records
from evalkit.store.selection import Selection

_USUAL = ("cost", "speed", "human_feedback")
# Those that need no settings. Any other is passed to explore(evaluators=[...]).
_BUILT_IN = (
    *(built_in.Cost, built_in.Speed, built_in.HumanFeedback, built_in.ExactMatch),
    *(built_in.NumericMatch, built_in.F1, built_in.ValidJson, built_in.ToolCalls),
    *(built_in.Relevance, built_in.Coherence, built_in.Fluency, built_in.Completeness),
    *(built_in.Groundedness, built_in.Equivalence, built_in.TaskAdherence),
)
_MOST_LISTED = 200
_STORED = "stored:"


@dataclass(frozen=True)
class State:
    """The form, and the evaluation whose results are shown.

    Attributes:
        datasets: The ticked keys of `Scope.sources`.
        evaluators: The names of the ticked evaluators.
        judge: The judge's name, if one was typed.
        budget_usd: The most that judges may cost, so that one click cannot spend a fortune.
        shown: An evaluation's name; None for the newest.
    """

    datasets: Sequence[str] = ()
    evaluators: Sequence[str] = _USUAL
    judge: str = ""
    budget_usd: float | None = 5
    shown: str | None = None


def selection(scope: Scope, state: State) -> Selection | None:
    """None, since the view shows no rows."""
    return None


def code(scope: Scope, state: State) -> str:
    """Python that runs what the form describes, and that reads the evaluation on screen."""
    lines = []
    if datasets := _datasets(scope, state):
        pairs = ", ".join(f"{label!r}: {rows.code()}" for label, rows in datasets.items())
        evaluators = ", ".join(_in_code(scope, one) for one in _chosen(scope, state))
        given = {"judge": state.judge or None, "budget_usd": _budget(scope, state)}
        judging = "".join(
            f", {name}={value!r}" for name, value in given.items() if value is not None
        )
        lines.append(f"ws.evaluation('name', {{{pairs}}}, [{evaluators}]{judging})")
    name = _shown(scope, state)
    return "\n".join([*lines, "ws.evaluations" + ("" if name is None else f"[{name!r}]")])


def choices(scope: Scope, state: State) -> Payload:
    """The datasets and the evaluators that can be ticked."""
    return {
        "datasets": [
            {"value": key, "label": label, "hint": rows.describe() or label}
            for key, (label, rows) in scope.sources().items()
        ],
        "evaluators": [_evaluator_option(key, one) for key, one in _offered(scope).items()],
        "judge": getattr(scope.judge, "label", scope.judge),
    }


def start(scope: Scope, state: State, name: str) -> None:
    """Start an evaluation in the background, and return once the workspace has recorded it."""
    datasets = {label: scope.as_dataset(rows) for label, rows in _datasets(scope, state).items()}
    evaluators = _chosen(scope, state)
    judging = {"judge": state.judge.strip() or scope.judge, "budget_usd": _budget(scope, state)}
    if not datasets or not evaluators:
        raise InputError("Tick at least one dataset and one evaluator.")
    job: Future[object] = Future()

    def run() -> None:
        try:
            job.set_result(scope.workspace.evaluation(name, datasets, evaluators, **judging))
        except BaseException as error:
            job.set_exception(error)

    asked = now()
    # A daemon, so that it cannot hold up a kernel's restart. It then reads as an error.
    threading.Thread(target=run, name="evalkit-evaluation", daemon=True).start()
    while not wait([job], timeout=0.05).done:
        if _recorded_since(scope, name, asked):
            return
    if not _recorded_since(scope, name, asked):
        job.result()  # It was refused, and there is no record to show why.


def listing(scope: Scope, state: State) -> Payload:
    """The evaluations, newest first."""
    return {
        "shown": _shown(scope, state),
        "evaluations": [
            {
                "name": name,
                "status": record["status"],
                "datasets": ", ".join(entry["label"] for entry in record.get("datasets", ())),
                "started": shown(datetime.fromisoformat(record["created_at"])),
            }
            for name, record in list(_newest_first(scope).items())[:_MOST_LISTED]
        ],
    }


def outcome(scope: Scope, state: State) -> Payload | None:
    """The evaluation on screen: a column for each dataset, and a row for each metric."""
    if (name := _shown(scope, state)) is None or not (record := records.load(scope.store, name)):
        return None
    if record["status"] == "in_progress":
        return {"name": name, "advice": ("In progress", "It goes on if you leave this view.")}
    if record["status"] == "error":
        return {"name": name, "advice": ("It ended in an error", record["error"])}
    summary = records.summary_of(record)
    sizes = {entry["label"]: entry["rows"] for entry in record["datasets"]}
    return {
        "name": name,
        **_side_by_side(summary, sizes),
        "figure": payload.chart(charts.scores(summary, width=500)),
    }


def _side_by_side(summary: pd.DataFrame, sizes: Mapping[str, int]) -> Payload:
    by = frames.by_columns(summary)
    columns = {frames.variant_name(row, by): row["dataset"] for row in frames.records(summary)}
    lines = []
    for heading, rows in frames.by_measure(summary).items():
        cells = {frames.variant_name(r, by): _cell(r, frames.row_unit(summary, r)) for r in rows}
        absent = {"value": MISSING, "notes": []}
        lines.append({"metric": heading, "cells": [cells.get(name, absent) for name in columns]})
    return {
        "datasets": [
            {"name": name, "size": counted(sizes[dataset], "row") if name == dataset else ""}
            for name, dataset in columns.items()
        ],
        "rows": lines,
    }


def _cell(row: Mapping[Any, Any], unit: Unit) -> Payload:
    missing = row["missing"] and f"{row['missing']:,} missing"
    counts = [f"n = {row['n']:,}", missing, frames.caveat(dict(row))]
    notes = [", ".join(filter(None, counts))]
    if not is_missing(row["low"]):
        notes.insert(0, interval(row["low"], row["high"], unit))
    if unit == "ms" and not is_missing(row.get("p50")):
        tails = (f"{p} {quantity(row[p], unit)}" for p in ("p50", "p95", "p99"))
        notes.append(" · ".join(tail.replace(" ", "\N{NO-BREAK SPACE}") for tail in tails))
    return {"value": quantity(row["mean"], unit), "notes": notes}


def _newest_first(scope: Scope) -> dict[str, records.Record]:
    names = scope.store.documents.all(records.KIND)
    found = [(name, record) for name in names if (record := records.load(scope.store, name))]
    return dict(sorted(found, key=lambda pair: pair[1]["created_at"], reverse=True))


def _shown(scope: Scope, state: State) -> str | None:
    names = _newest_first(scope)
    return state.shown if state.shown in names else next(iter(names), None)


def _recorded_since(scope: Scope, name: str, moment: datetime) -> bool:
    record = records.load(scope.store, name)
    return record is not None and datetime.fromisoformat(record["created_at"]) >= moment


def _datasets(scope: Scope, state: State) -> dict[str, Selection]:
    picked = [source for key, source in scope.sources().items() if key in state.datasets]
    labels = [label for label, _ in picked]
    if len(set(labels)) < len(labels):
        raise InputError("Two of the ticked datasets have the same name. Rename the saved one.")
    return dict(picked)


def _offered(scope: Scope) -> dict[str, Evaluator | str]:
    """Evaluators, and the names of the metrics that rows have already."""
    stored = {
        _STORED + name: name for name in scope.logs.definitions() | scope.results.definitions()
    }
    own = {one.name: one for one in scope.evaluators}
    ours = {one.name: one for one in (make() for make in _BUILT_IN)}
    return {name: ours[name] for name in _USUAL} | own | stored | ours | own


def _chosen(scope: Scope, state: State) -> list[Evaluator | str]:
    return [one for key, one in _offered(scope).items() if key in state.evaluators]


def _is_judged(one: Evaluator | str) -> bool:
    return not isinstance(one, str) and "judge" in one.inputs()


def _budget(scope: Scope, state: State) -> float | None:
    return state.budget_usd if any(map(_is_judged, _chosen(scope, state))) else None


def _evaluator_option(key: str, one: Evaluator | str) -> Payload:
    if isinstance(one, str):
        return {
            "value": key,
            "label": one,
            "note": "as scored",
            "hint": "The scores that rows have",
        }
    judged = _is_judged(one)
    hint = (one.__doc__ or key).splitlines()[0]
    return {"value": key, "label": key, "note": "judge" * judged, "judged": judged, "hint": hint}


def _in_code(scope: Scope, one: Evaluator | str) -> str:
    if isinstance(one, str):
        return repr(one)
    return one.name if one in scope.evaluators else f"ek.{type(one).__name__}()"


ACTIONS = (choices, start, listing, outcome)
