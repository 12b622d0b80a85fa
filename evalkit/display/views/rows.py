"""The Logs and Results views: filter, page, read, rate and save."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from evalkit.analysis.columns import has_cases
from evalkit.analysis.groups import VARIANT
from evalkit.core.errors import NotFoundError
from evalkit.display.views import detail as details
from evalkit.display.views import filters, headlines, table, within
from evalkit.display.views.payload import Payload, page_within
from evalkit.display.views.scanning import scanned_once
from evalkit.display.views.scope import Scope
from evalkit.store.annotations import give_feedback
from evalkit.store.filters import ge
from evalkit.store.selection import Selection

_NO_LOGS = (
    "No logs yet",
    'Import some with ws.import_logs("calls.jsonl"), or record calls through ws.client(OpenAI()).',
)
_NO_RESULTS = (
    "No results yet",
    'Run some cases with ws.execution("v1").run(cases, models=[...]), or use ws.import_results().',
)
_NO_MATCH = ("No rows match", "Remove a filter, or widen it.")


@dataclass(frozen=True)
class State:
    """What the view shows.

    Attributes:
        source: "logs" or "results".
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


def selection(scope: Scope, state: State) -> Selection:
    """The rows that pass every filter."""
    rows = filters.apply(_source(scope, state), state.filters)
    return rows.where(state.sql.strip()) if state.sql.strip() else rows


def code(scope: Scope, state: State) -> str:
    """Python for the selection, its chart and its table."""
    rows = selection(scope, state)
    order = f"{state.sort!r}, ascending={not state.descending}"
    return "\n".join(
        [
            f"rows = {rows.code()}",
            f"rows.plot.{_chart_name(_chart_names(scope, state), state)}().show()",
            f"rows.df().sort_values({order})",
        ]
    )


def controls(scope: Scope, state: State) -> Payload:
    """The filters on offer, and what an explored dataset is already filtered by."""
    # Not the saved dataset's: if it has been deleted, its chip must still be there to remove.
    rows = _source(scope, State(state.source))
    example = "output <> expected" if has_cases(rows) else "tokens_out > 2 * tokens_in"
    return {
        "fields": list(filters.fields(rows).values()),
        "example": f"any SQL condition, such as {example}",
        "fixed": scope.only.describe() if scope.only else "",
    }


def values(scope: Scope, state: State, field: str, search: str) -> list[tuple[Any, int]]:
    """A field's commonest values among the rows that pass the other filters."""
    others = [one for one in state.filters if one["field"] != field]
    rows = selection(scope, State(state.source, state.dataset, others, state.sql))
    return filters.commonest(rows, field, search)


def overview(scope: Scope, state: State) -> Payload | None:
    """The selection's headline figures and chosen chart, and the names of its other charts."""
    rows, names = selection(scope, state), _chart_names(scope, state)
    name = _chart_name(names, state)
    with nullcontext(rows) if has_cases(rows) else scanned_once(rows) as scanned:
        if not _extent(scope, scanned, afresh=True).total:
            return None
        figure = headlines.chart(rows if name == "scores" else scanned, name)
        return {"tiles": headlines.tiles(scanned), "chart": name, "charts": names, "figure": figure}


def page(scope: Scope, state: State) -> Payload:
    """A page of the table, or advice if there are no rows."""
    rows = selection(scope, state)
    total, since = _extent(scope, rows)
    if not total:
        nothing = _NO_RESULTS if has_cases(rows) else _NO_LOGS
        advice = _NO_MATCH if rows.conditions else nothing
        return {"total": 0, "page": 0, "rows": [], "advice": advice}
    number = page_within(state.page, total, table.PAGE_SIZE)
    alike = _alike(scope, rows)
    if since and (state.sort, state.descending, number) == ("created_at", True, 0):
        rows = rows.matching({"created_at": ge(since)})  # DuckDB then skips the older files.
    cells = table.read(rows, state.sort, state.descending, number, alike)
    return cells | {"total": total, "page": number, "size": table.PAGE_SIZE}


def detail(scope: Scope, state: State) -> Payload | None:
    """The chosen row in full, unless it has been deleted."""
    try:
        return None if state.row is None else details.detail(_source(scope, state), state.row)
    except NotFoundError:
        return None


def feedback(scope: Scope, state: State, row_id: str, value: int | None) -> None:
    """Give a row a thumb, or clear it."""
    give_feedback(scope.store, row_id, value)


def save(scope: Scope, state: State, name: str, replace: bool) -> bool:
    """Save the selection. False if the name is taken and `replace` is not given."""
    if not replace and name in list(scope.workspace.datasets):
        return False
    scope.as_dataset(selection(scope, state)).save(name, replace=replace)
    return True


def _source(scope: Scope, state: State) -> Selection:
    if state.dataset is not None:
        return scope.saved(state.dataset)
    return scope.logs if state.source == "logs" else scope.results


def _extent(scope: Scope, rows: Selection, *, afresh: bool = False) -> _Extent:
    def measure() -> _Extent:
        size = table.PAGE_SIZE
        found = rows.query(f"select count(*), max(created_at, {size})[{size}] from rows")
        return _Extent(found[0][0].as_py(), found[1][0].as_py())

    # A filter in SQL may ask for the time, and then its rows change though no file does.
    return scope.remember(("extent", rows.dump()), measure, afresh=afresh)


def _alike(scope: Scope, rows: Selection) -> list[str]:
    """The parts of a variant that all the results share, and that need no column."""
    if not has_cases(rows):
        return []
    cells = within.cells_of(scope, rows)
    return [name for name in VARIANT if len(within.values_of(cells, name)) == 1]


def _chart_names(scope: Scope, state: State) -> list[str]:
    """The methods of `dataset.plot` that are on offer, the default first."""
    rows = selection(scope, state)
    if not has_cases(rows):
        return [*headlines.OVER_TIME, "latency", *(["scores"] if rows.definitions() else [])]
    # A bar for each variant of each of many executions would push the table off the screen.
    several = len(within.values_of(within.cells_of(scope, rows), "execution")) > 2
    return [*(["trend"] if several else []), "scores", "latency", "frontier"]


def _chart_name(names: Sequence[str], state: State) -> str:
    return state.chart if state.chart and state.chart in names else names[0]


ACTIONS = (controls, values, overview, page, detail, feedback, save)
