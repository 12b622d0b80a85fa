"""Executions in the order of time."""

from datetime import datetime

from evalkit.analysis.columns import key_columns
from evalkit.store.selection import Selection
from evalkit.store.views import POSITION


def in_time_order(rows: Selection, column: str = "execution") -> dict[str, datetime]:
    """Each value of a column with the time of its first row: oldest first, else as added."""
    [key] = key_columns(rows, [column]).values()
    time = "coalesce(created_at, stored_at)" if rows.stored_table == "results" else "created_at"
    found = rows.with_columns(column, POSITION).query(f"""select key, min(time)
        from (select {key} as key, {time} as time, {POSITION} as place from rows)
        group by key order by min(time), min(place)""")
    return dict(zip(*(values.to_pylist() for values in found.columns), strict=True))
