"""The totals of some rows, as the dataset's card, the explorer and the report all give them."""

from typing import Any

from evalkit.analysis.columns import select_list
from evalkit.analysis.measures import failed
from evalkit.store.selection import Selection

# Failed calls count in what was spent, but not in the durations.
_TOTALS = {
    "rows": "count(*)",
    "cases": "count(distinct scenario)",
    "cached": "count(nullif(cached, false))",
    "errors": "count(nullif({failed}, false))",
    "cost": "sum(cost)",
    # The successful calls that a known total cost leaves out.
    "unpriced": "if(count(cost) > 0, count(nullif(cost is null and not {failed}, false)), 0)",
    "median_and_p95_ms": "quantile_cont(if({failed}, null, duration_ms), [0.5, 0.95])",
    "tokens_in": "sum(tokens_in)::bigint",
    "tokens_out": "sum(tokens_out)::bigint",
    "thumbs_up": "avg((feedback > 0)::int)",
    "rated": "count(feedback)",
    "first": "min(created_at)",
    "last": "max(created_at)",
}


def totals_sql(rows: Selection, *names: str) -> str:
    """A select list of the totals named."""
    return select_list({name: _TOTALS[name].format(failed=failed(rows)) for name in names})


def totals(rows: Selection, *names: str) -> dict[str, Any]:
    """The totals named, from one query."""
    if "thumbs_up" in names or "rated" in names:
        rows = rows.with_columns("feedback")
    [found] = rows.query(f"select {totals_sql(rows, *names)} from rows").to_pylist()
    return dict(found)
