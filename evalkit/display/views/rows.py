"""The Logs, Results, Steps and Sessions views: filter, page, read, rate and save."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa

from evalkit.analysis.columns import has_cases
from evalkit.analysis.groups import VARIANT
from evalkit.analysis.measures import measure_of
from evalkit.analysis.tallies import tally
from evalkit.core.case import case_name
from evalkit.core.errors import InputError, NotFoundError
from evalkit.core.values import Row
from evalkit.display.cards import Card
from evalkit.display.charts import theme
from evalkit.display.charts.plots import Plots
from evalkit.display.formats import (
    MISSING,
    counted,
    noun_of,
    quantity,
    short_names,
    shorten,
    shown,
    unit_of,
)
from evalkit.display.totals import totals
from evalkit.display.transcript import last_answered, last_asked
from evalkit.display.views import case_sets, filters, payload
from evalkit.display.views import detail as details
from evalkit.display.views.detail import Scoring, ShownScore
from evalkit.display.views.payload import Payload
from evalkit.display.views.scope import View, ViewScope, values_of
from evalkit.store import schema
from evalkit.store.annotations import give_feedback
from evalkit.store.encoding import decode
from evalkit.store.engine import Connection, Params, relation
from evalkit.store.filters import Match, ge
from evalkit.store.selection import Selection

_PAGE_SIZE, _MOST_METRICS, _CELL_LETTERS, _NAME_LETTERS, _CHART_HEIGHT = 15, 20, 160, 26, 170
_OVER_TIME = ("traffic", "errors", "cost")
_HEADERS = {
    "duration_ms": "Duration",
    "cost": "Cost",
    "tokens_total": "Tokens",
    "feedback": "Rated",
}
_NAMES = ("scenario", "name", "id", *VARIANT)
_NEVER_SHOWN = ("request", "response", "metadata", "messages", "context", "retrieved")
_MARKS = {1: "up", -1: "down"}
_KEPT = (
    *("created_at", "provider", "model", "success", "error", "cached"),
    *("duration_ms", "cost", "tokens_in", "tokens_out", "feedback", "name", "kind", "errors"),
)
_HOW_TO_ADD = {
    "logs": 'Import some with ws.import_logs("calls.jsonl"), or record calls with ws.capture().',
    "results": 'Run some cases with ws.execution("v1").run(...), or use ws.import_results().',
    "steps": "Mark your tools with @ek.step, or import traces with ws.import_logs().",
    "sessions": 'Give logs a session, as in: with ek.log_context(session_id="chat-81").',
}
_EXAMPLES = {
    "results": "output <> expected",
    "steps": "duration_ms > 500",
    "sessions": "calls > turns",
}
_FIRST_COLUMNS = {
    "logs": ("created_at", "success", "model"),
    "results": ("scenario", *VARIANT),
    "steps": ("created_at", "kind", "name"),
    "sessions": ("created_at", "id", "turns", "calls", "errors"),
}
_NO_MATCH = ("No rows match", "Remove a filter, or widen it.")


@dataclass(frozen=True)
class RowsState:
    """What the view shows.

    Attributes:
        source: The table that the view is named after.
        dataset: A saved dataset that stands in for the source.
        filters: The controls in force, as `filters.apply` takes them.
        sql: The text of the SQL box.
        sort: The column by which the table is sorted.
        descending: Its direction.
        page: The table's page, from 0.
        row: The id of the row in the detail pane.
        chart: The method of `dataset.plot` that draws the chart; None for the default.
    """

    source: str
    dataset: str | None = None
    filters: Sequence[Mapping[str, Any]] = ()
    sql: str = ""
    sort: str = "created_at"
    descending: bool = True
    page: int = 0
    row: str | None = None
    chart: str | None = None


class _Extent(NamedTuple):
    total: int
    since: datetime | None  # The time of the oldest row on a full first page of the newest.


def view_of(rows: Selection) -> str:
    """The name of the view that shows some rows."""
    return "logs" if rows.stored_table == "evaluator_logs" else rows.stored_table


def selection(scope: ViewScope, state: RowsState) -> Selection:
    """The rows that pass every filter."""
    rows = filters.apply(_source(scope, state), state.filters)
    return rows.where(state.sql.strip()) if state.sql.strip() else rows


def code(scope: ViewScope, state: RowsState) -> str:
    """Python for the selection, its chart and its table."""
    rows = selection(scope, state)
    order = f".sort_values({state.sort!r}, ascending={not state.descending}, kind='stable')"
    order = "[::-1]" * state.descending + order
    table = [f"rows.df(){order}"]
    if (
        state.sort in schema.ANY_VALUE
    ):  # In `df()` these may be lists and dicts, which have no order.
        texts = f"rows.arrow([{state.sort!r}]).to_pandas()"
        table = [f"order = {texts}{order}", "rows.df().loc[order.index]"]
    return "\n".join(
        [
            f"rows = {scope.code(rows)}",
            f"rows.plot.{_chart_name(_chart_names(scope, state), state)}().show()",
            *table,
        ]
    )


def card(scope: ViewScope, state: RowsState) -> Card:
    """The filter and the headline figures."""
    rows = selection(scope, state)
    found = _extent(scope, rows).total
    tiles = scope.remember(("tiles", rows.dump()), lambda: _tiles(rows)) if found else []
    title = " where ".join(filter(None, [state.source.capitalize(), rows.describe()]))
    return Card(title, facts={tile["label"]: tile["value"] for tile in tiles})


def controls(scope: ViewScope, state: RowsState) -> Payload:
    """The filters on offer, and what an explored dataset is already filtered by."""
    # Not the saved dataset's: if it has been deleted, its chip must still be there to remove.
    rows = _source(scope, RowsState(state.source))
    example = _EXAMPLES.get(view_of(rows), "tokens_out > 2 * tokens_in")
    return {
        "fields": list(filters.fields(rows).values()),
        "example": f"any SQL condition, such as {example}",
        "fixed": scope.only.describe() if scope.only else "",
    }


def values(
    scope: ViewScope, state: RowsState, field: str, search: str, key: str | None = None
) -> list[tuple[Any, int]]:
    """A field's commonest values among the rows that pass the other filters."""
    others = [one for one in state.filters if one["field"] != field]
    rows = selection(scope, RowsState(state.source, state.dataset, others, state.sql))
    return filters.commonest(rows, field, search, key)


def overview(scope: ViewScope, state: RowsState) -> Payload | None:
    """The selection's headline figures and chosen chart, and the names of its other charts."""
    rows, names = selection(scope, state), _chart_names(scope, state)
    name = _chart_name(names, state)
    with _scanned_once(rows) as scanned:
        if not _extent(scope, scanned, afresh=True).total:
            return None
        figure = _chart(Plots(rows if name == "scores" else scanned, scope.width), name)
        tiles = scope.remember(("tiles", rows.dump()), lambda: _tiles(scanned), afresh=True)
        return {"tiles": tiles, "chart": name, "charts": names, "figure": figure}


def page(scope: ViewScope, state: RowsState) -> Payload:
    """A page of the table, or advice if there are no rows."""
    rows = selection(scope, state)
    total, since = _extent(scope, rows)
    if not total:
        nothing = (f"No {view_of(rows)} yet", _HOW_TO_ADD[view_of(rows)])
        advice = _NO_MATCH if rows.conditions else nothing
        return {"total": 0, "page": 0, "rows": [], "advice": advice}
    number = payload.page_within(state.page, total, _PAGE_SIZE)
    parts = VARIANT if has_cases(rows) else ()
    variants = {name: values_of(scope.cells(rows), name) for name in parts}
    if since and (state.sort, state.descending, number) == ("created_at", True, 0):
        rows = rows.matching({"created_at": ge(since)})  # DuckDB then skips the older files.
    cells = _table(rows, _scoring(scope, rows, _MOST_METRICS), state, number, variants)
    return cells | {"total": total, "page": number, "size": _PAGE_SIZE}


def detail(scope: ViewScope, state: RowsState) -> Payload | None:
    """The chosen row in full, unless it has been deleted."""
    if state.row is None:
        return None
    rows = _source(scope, state)
    try:
        return details.detail(rows, state.row, _scoring(scope, rows), scope.files)
    except NotFoundError:
        return None


def feedback(scope: ViewScope, state: RowsState, row_id: str, value: int | None) -> None:
    """Give a row a thumb, or clear it."""
    give_feedback(scope.store, row_id, value)


def save(scope: ViewScope, state: RowsState, name: str, replace: bool) -> bool:
    """Save the selection. False if the name is taken and `replace` is not given."""
    rows, name = selection(scope, state), name.strip()
    rows.count()  # Some filters fail only on a row's values, and such a one must not be saved.
    if not replace and name in list(scope.workspace.datasets):
        return False
    scope.as_dataset(rows).save(name, replace=replace)
    return True


def _source(scope: ViewScope, state: RowsState) -> Selection:
    if state.dataset is not None:
        return scope.saved(state.dataset)
    if state.source not in schema.SOURCES:
        raise InputError(f"There is no table {state.source!r}.")
    return scope.rows(state.source)


def _scoring(scope: ViewScope, rows: Selection, most: int | None = None) -> Scoring:
    metrics = list(rows.definitions())[:most]
    return scope.remember(
        ("scoring", rows.table, metrics), lambda: Scoring.of(rows.everything(), metrics)
    )


def _extent(scope: ViewScope, rows: Selection, *, afresh: bool = False) -> _Extent:
    def measure() -> _Extent:
        size = _PAGE_SIZE
        found = rows.query(f"select count(*), max(created_at, {size})[{size}] from rows")
        return _Extent(found[0][0].as_py(), found[1][0].as_py())

    # A filter in SQL may ask for the time, and then its rows change though no file does.
    return scope.remember(("extent", rows.dump()), measure, afresh=afresh)


# The table


def _table(
    rows: Selection,
    scoring: Scoring,
    state: RowsState,
    page: int,
    variants: Mapping[str, list[Any]],
) -> Payload:
    """The columns and the cells of a page, given all values of each part of a variant."""
    types = rows.columns()
    # Nearly all of a page's time goes into decompressing text, so the unused is not read.
    unread = [name for name in _NEVER_SHOWN if name in rows.stored.columns]
    more = scoring.select(reasons=False)
    found = decode(
        scoring.joined(rows).page(
            state.sort, state.descending, _PAGE_SIZE, page * _PAGE_SIZE, unread, more
        )
    )
    scores = [scoring.scores(row) for row in found]
    measures = {measure.name: measure for measure in scoring.measures}
    filled = {name for row in found for name, value in row.items() if value is not None}
    filled |= {name for own in scores for name, score in own.items() if score.stored}
    filled |= {"output", "success"} if "error" in filled else set()
    first = _FIRST_COLUMNS[view_of(rows)]
    alike = [name for name, values in variants.items() if len(values) == 1]  # They need no column.
    if has_cases(rows) and "input" in filled and all(map(_is_unnamed, found)):
        alike.append("scenario")  # A digest says nothing, and would crowd out the input.
    usage = ("duration_ms", "tokens_total", "cost", "feedback")
    names = [
        name
        for name in dict.fromkeys((*first, "input", "output", *measures, *usage))
        if name in types and ((name in filled and name not in alike) or name == state.sort)
    ]

    def header(name: str) -> Payload:
        kinds = {schema.TIME: "time", schema.TEXT: "text", schema.FLAG: "text"}
        pills = name == "feedback" or (
            name in measures and measures[name].scale.kind == "pass_fail"
        )
        kind = (
            "text"
            if pills
            else "name"
            if name in _NAMES and name not in measures
            else kinds.get(types[name], "number")
        )
        return {
            "name": name,
            "label": _HEADERS.get(name) or filters.label_of(rows, name),
            "kind": kind,
        }

    def column(name: str) -> list[Payload]:
        if name in measures:
            return [own.get(name, ShownScore()).pill() for own in scores]
        if name not in _NAMES:
            return [_cell(rows, row, name) for row in found]
        wholes = [shown(row[name]) for row in found]
        beside = map(shown, filter(None, variants.get(name, ())))  # So that pages cut them alike.
        texts = zip(short_names([*wholes, *beside], _NAME_LETTERS), wholes, strict=False)
        return [{"text": text, "whole": shorten(whole, 2 * _CELL_LETTERS)} for text, whole in texts]

    columns = list(map(column, names))
    return {
        "columns": list(map(header, names)),
        "rows": [
            {"id": row["id"], "cells": [cells[place] for cells in columns]}
            for place, row in enumerate(found)
        ],
    }


def _is_unnamed(row: Row) -> bool:
    return bool(row["scenario"] == case_name(row["case_version"] or ""))


def _cell(rows: Selection, row: Row, name: str) -> Payload:
    value = row[name]
    if name == "success":
        if rows.stored.has_failed(row):
            code = row["status_code"]
            return {"text": str(code) if code and code >= 400 else "error", "tone": "bad"}
        if row["cached"]:
            return {"text": "cached", "tone": "plain"}
        return {"text": "ok", "tone": "good"} if value else {"text": MISSING}
    if name == "feedback":
        return {"text": f"thumbs {_MARKS[value]}", "mark": _MARKS[value]} if value in _MARKS else {}
    if name == "output" and row.get("error") is not None:
        return {"text": shorten(row["error"], _CELL_LETTERS), "tone": "bad"}
    if name in schema.ANY_VALUE and value is not None:
        value = last_asked(value) if name == "input" else last_answered(value)
    return {"text": shorten(shown(value, unit_of(name)), _CELL_LETTERS)}


# The figures and the chart above it


def _tiles(rows: Selection) -> list[Payload]:
    """The headline figures of rows, of which there must be some."""
    names = ("rows", "errors", "median_and_p95_ms", "cost", "unpriced", "tokens_in", "tokens_out")
    found = totals(rows, *names, "thumbs_up", "rated", "cases" if has_cases(rows) else "cached")
    count, errors, cost, read = (found[name] for name in ("rows", "errors", "cost", "tokens_in"))
    median, p95 = found["median_and_p95_ms"] or (None, None)
    priced = f"{found['unpriced']:,} of unknown cost" if found["unpriced"] else "in all"
    noun = noun_of(rows.stored_table)
    failures = counted(errors, "failed step" if noun == "step" else "failed call")
    if noun == "session":
        errors = rows.query("select count_if(errors > 0)::bigint from rows")[0][0].as_py()
        failures = f"{errors:,} with a failed call"
    figures = [
        ("Results", f"{count:,}", f"on {counted(found['cases'], 'case')}")
        if has_cases(rows)
        else (
            f"{noun.capitalize()}s",
            f"{count:,}",
            f"{found['cached']:,} cached" * (noun == "call"),
        ),
        ("Errors", quantity(errors / count, "percent"), failures),
        ("Median duration", quantity(median, "ms"), f"p95 {quantity(p95, 'ms')}"),
        ("Cost", quantity(cost, "dollars"), "not known" if cost is None else priced),
        (
            "Tokens out",
            _compact(found["tokens_out"]),
            "" if read is None else f"{_compact(read)} in",
        ),
        ("Thumbs up", *_thumbs(rows, found["thumbs_up"], found["rated"])),
    ]
    shown_figures = figures if "cost" in rows.stored.columns else figures[:3]
    return [{"label": label, "value": value, "note": note} for label, value, note in shown_figures]


def _thumbs(rows: Selection, share: float | None, rated: int) -> tuple[str, str]:
    if not rated:
        return MISSING, "none rated yet"
    if not has_cases(rows):
        return quantity(share, "percent"), f"of {rated:,} rated"
    # As in a summary, the results of one case share one vote.
    [[cases]] = tally(rows, [], [measure_of(rows, "thumbs_up")]).values()
    return quantity(cases.sample.mean, "percent"), f"of {counted(cases.sample.n, 'rated case')}"


def _compact(count: int | None) -> str:
    if count is None:
        return MISSING
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:,.1f}{suffix}"
    return f"{count:,}"


def _chart(plots: Plots, name: str) -> Payload:
    """What a method of `dataset.plot` draws. Dragging across a chart over time filters by time."""
    try:
        drawn = payload.chart(getattr(plots, name)())
    except InputError as error:  # The table below it is still of use.
        return payload.chart(theme.empty(name.capitalize(), str(error)))
    layout = drawn["layout"]
    if name in _OVER_TIME and drawn["data"]:
        layout["margin"]["b"] -= 24  # The axis loses its title to the note.
        layout["height"] = _CHART_HEIGHT + layout["margin"]["b"] - 40
        layout |= {"dragmode": "zoom", "showlegend": True}
        layout["legend"].setdefault("maxheight", 1)
        layout["yaxis"]["fixedrange"] = True
        del layout["xaxis"]["title"]
        drawn["note"] += " Times are UTC; drag across to filter."
    return drawn


def _chart_names(scope: ViewScope, state: RowsState) -> list[str]:
    """The methods of `dataset.plot` that are on offer, the default first."""
    rows = selection(scope, state)
    if not has_cases(rows):
        needs = {"errors": "error", "cost": "cost"}
        over_time = (x for x in _OVER_TIME if needs.get(x, "id") in rows.stored.columns)
        return [*over_time, "latency", *(["scores"] if rows.definitions() else [])]
    # A bar for each variant of each of many executions would push the table off the screen.
    several = len(values_of(scope.cells(rows), "execution")) > 2
    return [*(["trend"] if several else []), "scores", "latency", "frontier"]


def _chart_name(names: Sequence[str], state: RowsState) -> str:
    return state.chart if state.chart and state.chart in names else names[0]


@dataclass(frozen=True)
class _Scanned(Selection):
    """Rows whose queries read a copy in memory. They may name only the columns that it keeps."""

    db: Connection = field(kw_only=True)

    def query(self, sql: str, params: Params | None = None) -> pa.Table:
        return relation(self.db, sql, params).to_arrow_table()


@contextmanager
def _scanned_once(rows: Selection) -> Iterator[Selection]:
    """The same rows, for queries on their time, model, status, duration, cost and feedback.

    A filter on text, metadata or anything joined takes longer than such a query itself, as does
    working out sessions, so then the matching rows are copied out first. With a cheap filter, the
    copy would be the slower way.
    """
    kept = [name for name in _KEPT if name in rows.stored.columns or name in schema.COMMON]
    cheap = all(
        isinstance(x, Match) and x.column in {*kept} - {"feedback"} for x in rows.conditions
    )
    if has_cases(rows) or (cheap and not rows.stored.is_derived):
        yield rows
        return
    with rows.with_columns(*kept).scratch(f"select {', '.join(kept)} from rows") as db:
        db.execute("create temp view rows as from scratch")
        yield _Scanned(rows.store, rows.table, rows.conditions, db=db)


VIEW = View(
    RowsState,
    (controls, values, overview, page, detail, feedback, save, *case_sets.ROW_ACTIONS),
    code,
    selection,
    card,
)
