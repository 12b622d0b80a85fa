"""The Topics view: each topic's size, failure rate and cost, and the way to its rows."""

from dataclasses import dataclass
from typing import Any

from evalkit.analysis.agreement import queued_means
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.failure_modes import (
    ANY_FAILURE,
    fails,
    failure_measures,
    find_failure_modes,
    regressions_of,
)
from evalkit.analysis.measures import Measure, measure_of
from evalkit.analysis.row_groups import RowGroup
from evalkit.analysis.tallies import Tally, tally
from evalkit.analysis.topics import describe_topics, find_topics, topic_columns
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.display.cards import Card
from evalkit.display.formats import MISSING, counted, interval, quantity
from evalkit.display.topics import topics_card
from evalkit.display.views import payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.rows import view_of
from evalkit.display.views.scope import View, ViewScope
from evalkit.models.caller import new_caller
from evalkit.stats.estimate import PASS_FAIL, Estimate
from evalkit.stats.means import mean_estimate
from evalkit.store.selection import Selection
from evalkit.store.sql import constant
from evalkit.store.topics import SavedTopics

_ORDERS = ("share", "failing", "cost")
_MOST_OPENED = 500  # The ids of a mode's rows go into the page's address.


@dataclass(frozen=True)
class TopicsState:
    """What the view shows. What is left empty has a default.

    Attributes:
        source: The key of the dataset, among `ViewScope.sources`.
        column: The column of topics.
        metric: What a row fails on; by default anything.
        sort: What the topics are in order of, the highest first.
    """

    source: str | None = None
    column: str | None = None
    metric: str | None = None
    sort: str = "share"


def selection(scope: ViewScope, state: TopicsState) -> Selection:
    """The rows whose topics are shown."""
    return scope.sources()[_source(scope, state)][1]


def code(scope: ViewScope, state: TopicsState) -> str:
    """Python for the topics, and for how each does."""
    rows = selection(scope, state)
    column, start = _column(rows, state), scope.code(rows)
    saved = SavedTopics.load(rows.store, rows.stored_table, column)
    of = saved.of if saved and saved.of != "input" else None
    find = payload.call(f"{start}.topics", of=of, name=column != "topic" and column)
    metrics = [state.metric, "cost"] if state.metric else None
    return f"topics = {find}\n{payload.call(f'{start}.summary', by=column, metrics=metrics)}"


def card(scope: ViewScope, state: TopicsState) -> Card:
    """The largest topics."""
    rows = selection(scope, state)
    return topics_card(describe_topics(rows, _column(rows, state)))


def listing(scope: ViewScope, state: TopicsState) -> Payload:
    """The controls, and a line for each topic."""
    if state.sort not in _ORDERS:
        raise InputError(f"Topics cannot be sorted by {state.sort!r}.")
    source, rows = _source(scope, state), selection(scope, state)
    column, columns = _column(rows, state), topic_columns(rows)
    sources = [{"value": key, "label": label} for key, (label, _) in scope.sources().items()]
    found = {"sources": {"chosen": source, "options": sources}, "is_empty": not rows.count()}
    if column not in columns:
        return found | {"topics": []}
    groups = scope.remember(("topics", rows.dump(), column), lambda: describe_topics(rows, column))
    stored = {m.name for m in failure_measures(rows, None) if m.scale.bounded or m.expected}
    metric = state.metric if state.metric in stored else None
    figures = scope.remember(
        ("by topic", rows.dump(), column, metric), lambda: _figures(rows, column, metric)
    )
    lines = [_line(group, *figures[group.name]) for group in groups.found]
    lines.sort(key=lambda line: -(line[state.sort]["value"] or 0))
    anything = {"value": None, "label": "Anything"}
    meaning = ANY_FAILURE if metric is None else metric
    return found | {
        "topics": lines,
        "columns": {"chosen": column, "options": payload.options(columns)},
        "metrics": {"chosen": metric, "options": [anything, *payload.options(sorted(stored))]},
        "can_add": groups.grouped < groups.total,
        "notes": [f"Failing: {meaning}. Intervals are 95%, each on its own.", *groups.notes],
        "view": view_of(rows),
        "dataset": source.removeprefix("saved:") if source.startswith("saved:") else None,
    }


def find(scope: ViewScope, state: TopicsState) -> None:
    """Give a topic to the rows that have none, with the local model."""
    rows = selection(scope, state)
    column = _column(rows, state)
    saved = SavedTopics.load(rows.store, rows.stored_table, column)
    find_topics(rows, new_caller(rows.store), of=saved.of if saved else "input", name=column)


def regression_modes(comparison: Evidence, contrast: Contrast, group: bool) -> Payload | None:
    """The failure modes of one difference's regressions. Grouping may download a model."""
    can_fail = contrast.paired and contrast.measure.passed and contrast.measure.label is None
    if not can_fail or not (contrast.losses or contrast.coverage.errors):
        return None
    if not group:
        return {"advice": "Group the cases that got worse by their errors, steps and reasons."}
    failures = regressions_of(comparison, contrast.metric, contrast.side.label)
    modes = find_failure_modes(failures, new_caller(comparison.rows.store))

    def line(mode: RowGroup) -> Payload:
        ids = constant(mode.rows.shuffled_ids(_MOST_OPENED))
        return _group_line(mode, "case") | {"sql": f"id in {ids}"}

    notes = [*modes.notes]
    if modes.found and modes.found[0].numbers["n"] > _MOST_OPENED:
        notes.append(f"A click opens up to {_MOST_OPENED} of a mode's results.")
    return {"modes": list(map(line, modes.found)), "notes": notes}


def _group_line(group: RowGroup, noun: str) -> Payload:
    """What a topic and a failure mode show alike."""
    numbers = group.numbers
    share = _rate(numbers["share"], numbers["low"], numbers["high"])
    count = counted(numbers["n"], noun)
    return {"name": group.name, "count": count, "share": share, "examples": numbers["examples"]}


def _source(scope: ViewScope, state: TopicsState) -> str:
    """The chosen dataset, or else the first that has topics, or else rows."""
    sources = {key: rows for key, (_, rows) in scope.sources().items()}
    if state.source in sources:
        return state.source
    with_topics = (key for key, rows in sources.items() if topic_columns(rows))
    with_rows = (key for key, rows in sources.items() if rows.count())
    return next(with_topics, None) or next(with_rows, next(iter(sources)))


def _column(rows: Selection, state: TopicsState) -> str:
    columns = topic_columns(rows)
    return state.column if state.column in columns else next(iter(columns), "topic")


def _failing(rows: Selection, metric: str | None) -> Measure:
    """Whether a row failed. Of a named metric, only the rows that have it count."""
    measures = failure_measures(rows, metric)
    failed = " or ".join(fails(measure, metric is not None) for measure in measures)
    known = " or ".join(f"{m.value} is not null or {m.error}" for m in measures)
    columns = tuple(name for measure in measures for name in measure.columns)
    value = f"if({known}, ({failed})::double, null)"
    sampled = metric is not None and all(measure.sampled for measure in measures)
    return Measure(metric or "failing", PASS_FAIL, False, value, columns=columns, sampled=sampled)


def _figures(rows: Selection, column: str, metric: str | None) -> dict[str, tuple[Estimate, Tally]]:
    """Each topic's failure rate and cost. A queue's labels are weighed, as in a summary."""
    failing, units = _failing(rows, metric), Units.of(rows, (), [column])
    weighed = queued_means(rows, [column], units, failing)
    tallies = tally(rows, [column], [failing, measure_of(rows, "cost")], units)
    return {
        key[0]: (
            weighed[key].estimate if key in weighed else mean_estimate(own.sample, PASS_FAIL),
            cost,
        )
        for key, (own, cost) in tallies.items()
    }


def _line(group: RowGroup, failing: Estimate, cost: Tally) -> Payload:
    each = cost.sample.mean if cost.scored else None
    total = None if each is None else each * cost.scored
    spent = {"value": total, "text": quantity(total, "dollars")}
    spent["note"] = "" if each is None else f"{quantity(each, 'dollars')} each"
    rate = _rate(failing.value, *failing.interval())
    return _group_line(group, "row") | {"failing": rate, "cost": spent}


def _rate(value: float | None, low: Any, high: Any) -> Payload:
    if value is None:
        return {"value": None, "text": MISSING, "note": ""}
    note = interval(low, high, "percent")
    return {"value": value, "text": quantity(value, "percent"), "note": note}


VIEW = View(TopicsState, (listing, find), code, selection, card)
