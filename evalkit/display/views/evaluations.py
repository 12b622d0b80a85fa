"""The Evaluations view: start one, watch it, and read its datasets side by side."""

import copy
import itertools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from evalkit import evaluators as built_in
from evalkit.core.errors import InputError
from evalkit.core.progress import Watcher, watcher
from evalkit.core.stamps import now
from evalkit.core.values import is_missing
from evalkit.display import charts
from evalkit.display.charts import frames, theme
from evalkit.display.formats import MISSING, Unit, counted, interval, quantity, shown
from evalkit.display.views import payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import View, ViewScope
from evalkit.evaluators import Evaluator
from evalkit.evaluators.identity import as_code, identify, same_name
from evalkit.models.model import Model, as_model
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
_STOPPED = "It was stopped. Its scores so far are kept, and judges' replies are cached."


@dataclass(frozen=True)
class EvaluationsState:
    """The form, and the evaluation whose results are shown.

    Attributes:
        name: The name of the next evaluation.
        datasets: The ticked keys of `ViewScope.sources`.
        evaluators: The names of the ticked evaluators.
        judge: The judge's name, if one was typed.
        budget_usd: The most that judges may cost, so that one click cannot spend a fortune.
        shown: An evaluation's name; None for the newest.
    """

    name: str = ""
    datasets: Sequence[str] = ()
    evaluators: Sequence[str] = _USUAL
    judge: str = ""
    budget_usd: float | None = 5
    shown: str | None = None


def code(scope: ViewScope, state: EvaluationsState) -> str:
    """Python that runs what the form describes, and that reads the evaluation on screen."""
    lines = []
    if (datasets := _datasets(scope, state)) and (chosen := _chosen(scope, state)):
        pairs = ", ".join(f"{label!r}: {scope.code(rows)}" for label, rows in datasets.items())
        arguments = [f"{{{pairs}}}", f"[{', '.join(map(_in_code, chosen))}]"]
        if any(map(_is_judged, chosen)):
            given = {"judge": _judge(scope, state), "budget_usd": state.budget_usd}
            arguments += [f"{key}={_in_code(x)}" for key, x in given.items() if x is not None]
        taken = {key for key, one in _newest_first(scope).items() if one["status"] != "error"}
        free = next(x for x in _numbered(state.name.strip() or "evaluation") if x not in taken)
        lines.append(f"ws.evaluation({free!r}, {', '.join(arguments)})")
    name = _shown(scope, state)
    return "\n".join([*lines, "ws.evaluations" + ("" if name is None else f"[{name!r}]")])


def choices(scope: ViewScope, state: EvaluationsState) -> Payload:
    """The datasets and the evaluators that can be ticked."""
    return {
        "datasets": [
            {"value": key, "label": label, "hint": rows.describe() or label}
            for key, (label, rows) in scope.sources().items()
        ],
        "evaluators": [_evaluator_option(key, one) for key, one in _offered(scope, state).items()],
        "judge": getattr(scope.judge, "label", scope.judge),
    }


def start(scope: ViewScope, state: EvaluationsState) -> str:
    """Start an evaluation in the background, and give its name once it has been recorded."""
    datasets = {label: scope.as_dataset(rows) for label, rows in _datasets(scope, state).items()}
    evaluators, name, watching = _chosen(scope, state), state.name.strip(), Watcher()
    budget = state.budget_usd if any(map(_is_judged, evaluators)) else None
    judging = {"judge": _judge(scope, state), "budget_usd": budget}
    if not datasets or not evaluators:
        raise InputError("Tick at least one dataset and one evaluator.")
    job: Future[object] = Future()

    def run() -> None:
        watcher.set(watching)
        try:
            job.set_result(scope.workspace.evaluation(name, datasets, evaluators, **judging))
        except BaseException as error:
            job.set_exception(error)

    asked = now()
    # A daemon, so that it cannot hold up a kernel's restart. It then reads as an error.
    threading.Thread(target=run, name="evalkit-evaluation", daemon=True).start()
    while not wait([job], timeout=0.05).done:
        if _recorded_since(scope, name, asked):
            scope.running[name] = watching
            return name
    if not _recorded_since(scope, name, asked):
        job.result()  # It was refused, and there is no record to show why.
    return name


def stop(scope: ViewScope, state: EvaluationsState, name: str) -> None:
    """Interrupt an evaluation that this explorer started."""
    if (watching := scope.running.get(name)) and not watching.stop.done():
        watching.stop.set_result(_STOPPED)


def listing(scope: ViewScope, state: EvaluationsState) -> Payload:
    """The evaluations, newest first."""
    return {
        "shown": _shown(scope, state),
        "evaluations": [
            {
                "name": name,
                "status": "with_errors"
                if record["status"] == "completed" and record.get("problems")
                else record["status"],
                "datasets": ", ".join(entry["label"] for entry in record.get("datasets", ())),
                "started": shown(datetime.fromisoformat(record["created_at"])),
            }
            for name, record in list(_newest_first(scope).items())[:_MOST_LISTED]
        ],
    }


def outcome(scope: ViewScope, state: EvaluationsState) -> Payload | None:
    """The evaluation on screen: a column for each dataset, and a row for each metric."""
    if (name := _shown(scope, state)) is None or not (record := records.load(scope.store, name)):
        return None
    if record["status"] == "in_progress":
        if not (watching := scope.running.get(name)):
            return {"name": name, "progress": {"text": "It was started elsewhere, and runs there."}}
        spent = f"{watching.status} spent. " * bool(watching.status)
        text = "Stopping…" if watching.stop.done() else "It goes on if you leave this view."
        progress = {"done": watching.n, "total": watching.total, "text": spent + text}
        return {"name": name, "progress": progress | {"can_stop": not watching.stop.done()}}
    if record["status"] == "error":
        cause = record["error"].removeprefix("KeyboardInterrupt: ").removeprefix("EvalkitError: ")
        return {
            "name": name,
            "advice": ("Stopped" if cause == _STOPPED else "It ended in an error", cause),
        }
    summary = records.summary_of(record)
    sizes = {entry["label"]: entry["rows"] for entry in record["datasets"]}
    return {
        "name": name,
        **_side_by_side(summary, sizes),
        "problems": record.get("problems", []),
        "figure": payload.chart(charts.scores(summary, min(scope.width, theme.HALF_PAGE))),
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


def _newest_first(scope: ViewScope) -> dict[str, records.EvaluationRecord]:
    names = scope.store.documents.all(records.KIND)
    found = [(name, record) for name in names if (record := records.load(scope.store, name))]
    return dict(sorted(found, key=lambda pair: pair[1]["created_at"], reverse=True))


def _shown(scope: ViewScope, state: EvaluationsState) -> str | None:
    names = _newest_first(scope)
    return state.shown if state.shown in names else next(iter(names), None)


def _recorded_since(scope: ViewScope, name: str, moment: datetime) -> bool:
    record = records.load(scope.store, name)
    return record is not None and datetime.fromisoformat(record["created_at"]) >= moment


def _datasets(scope: ViewScope, state: EvaluationsState) -> dict[str, Selection]:
    picked = [source for key, source in scope.sources().items() if key in state.datasets]
    labels = [label for label, _ in picked]
    if len(set(labels)) < len(labels):
        raise InputError("Two of the ticked datasets have the same name. Rename the saved one.")
    return dict(picked)


def _offered(scope: ViewScope, state: EvaluationsState) -> dict[str, Evaluator | str]:
    """Evaluators, and the names of the metrics that rows have already."""
    stored: dict[str, list[str | None]] = {}  # The evaluators behind each metric.
    for _, rows in scope.sources().values():
        for name, ways in rows.definitions().items():
            stored.setdefault(name, []).extend(way.evaluator for way in ways)
    judge = _judge(scope, state)

    def is_free(one: Evaluator, is_own: bool) -> bool:
        """Whether it would replace no scores but its own, or those of a user's earlier version."""
        names = {name.lower() for name in one.metric_names() or [one.name]}
        behind = {way for name, ways in stored.items() if name.lower() in names for way in ways}
        if is_own or (_is_judged(one) and judge is None):
            return all(same_name(way, one) for way in behind)
        return behind <= {
            identify(one, as_model(judge) if judge and _is_judged(one) else None, None)
        }

    def under_a_free_name(one: Evaluator, is_own: bool) -> Evaluator:
        if one.reports or is_free(one, is_own):
            return one
        renamed = copy.copy(one)
        for renamed.name in itertools.islice(_numbered(one.name), len(stored) + 2):
            if is_free(renamed, is_own):
                return renamed
        raise InputError(f"{one.name!r} would replace scores that the rows have. Rename it.")

    own = {one.name: under_a_free_name(one, True) for one in scope.evaluators}
    ours = {one.name: under_a_free_name(one, False) for one in (make() for make in _BUILT_IN)}
    scored = {_STORED + name: name for name in stored}
    return {name: ours[name] for name in _USUAL} | own | scored | ours | own


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))


def _chosen(scope: ViewScope, state: EvaluationsState) -> list[Evaluator | str]:
    return [one for key, one in _offered(scope, state).items() if key in state.evaluators]


def _judge(scope: ViewScope, state: EvaluationsState) -> Model | str | None:
    return state.judge.strip() or scope.judge


def _is_judged(one: Evaluator | str) -> bool:
    return not isinstance(one, str) and "judge" in one.inputs()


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
    note = ", ".join(["judge"] * judged + [f"saved as {one.name}"] * (one.name != key))
    return {"value": key, "label": key, "note": note, "judged": judged, "hint": hint}


def _in_code(value: Evaluator | Model | str | float) -> str:
    """A value as Python: by the notebook's own name for it, if it has one."""
    if not isinstance(value, Evaluator | Model):
        return repr(value)
    for name, known in vars(sys.modules["__main__"]).items():
        if known is value and not name.startswith("_"):
            return name
    return f"ek.{value!r}" if isinstance(value, Model) else as_code(value, None, None)[0]


VIEW = View(EvaluationsState, (choices, start, stop, listing, outcome), code)
