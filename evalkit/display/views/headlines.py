"""The headline figures and the chart above a table of rows."""

from evalkit.analysis.columns import has_cases
from evalkit.analysis.measures import measure_of
from evalkit.analysis.tallies import tally
from evalkit.core.errors import InputError
from evalkit.display.charts import theme
from evalkit.display.charts.plots import Plots
from evalkit.display.formats import MISSING, counted, quantity
from evalkit.display.totals import totals
from evalkit.display.views import payload
from evalkit.display.views.payload import Payload
from evalkit.store.selection import Selection

OVER_TIME = ("traffic", "errors", "cost")
_HEIGHT = 170


def chart(rows: Selection, name: str) -> Payload:
    """What a method of `dataset.plot` draws. Dragging across a chart over time filters by time."""
    try:
        drawn = payload.chart(getattr(Plots(rows), name)())
    except InputError as error:  # The table below it is still of use.
        return payload.chart(theme.empty(name.capitalize(), str(error)))
    layout = drawn["layout"]
    if name in OVER_TIME and drawn["data"]:
        layout |= {"height": _HEIGHT, "dragmode": "zoom", "showlegend": True}
        layout["margin"]["b"] = 40
        layout["yaxis"]["fixedrange"] = True
        del layout["xaxis"]["title"]
        drawn["note"] += " Times are UTC; drag across to filter."
    return drawn


def tiles(rows: Selection) -> list[Payload]:
    """The headline figures of rows, of which there must be some."""
    names = ("rows", "errors", "median_and_p95_ms", "cost", "unpriced", "tokens_in", "tokens_out")
    found = totals(rows, *names, "thumbs_up", "rated", "cases" if has_cases(rows) else "cached")
    count, errors, cost, read = (found[name] for name in ("rows", "errors", "cost", "tokens_in"))
    median, p95 = found["median_and_p95_ms"] or (None, None)
    priced = f"{found['unpriced']:,} of unknown cost" if found["unpriced"] else "in all"
    figures = [
        ("Results", f"{count:,}", f"on {counted(found['cases'], 'case')}")
        if has_cases(rows)
        else ("Calls", f"{count:,}", f"{found['cached']:,} cached"),
        ("Errors", quantity(errors / count, "percent"), counted(errors, "failed call")),
        ("Median duration", quantity(median, "ms"), f"p95 {quantity(p95, 'ms')}"),
        ("Cost", quantity(cost, "dollars"), "not known" if cost is None else priced),
        (
            "Tokens out",
            _compact(found["tokens_out"]),
            "" if read is None else f"{_compact(read)} in",
        ),
        ("Thumbs up", *_thumbs(rows, found["thumbs_up"], found["rated"])),
    ]
    return [{"label": label, "value": value, "note": note} for label, value, note in figures]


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
