"""A selection after its rows have been scored."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from evalkit.store.conditions import Condition, Expression, Match
from evalkit.store.selection import Selection
from evalkit.store.sql import literal
from evalkit.store.views import mentions


def rescored(rows: Selection, metrics: Sequence[str], since: datetime) -> Selection:
    """The rows that have just been given these metrics, even if they were chosen by the old values.

    A condition on one of the metrics gives way to one on the time, since ids could be millions.
    """

    def is_outdated(condition: Condition) -> bool:
        if isinstance(condition, Expression):
            return any(mentions(condition.sql, name) for name in metrics)
        return isinstance(condition, Match) and condition.column.lower() in map(str.lower, metrics)

    kept = tuple(condition for condition in rows.conditions if not is_outdated(condition))
    if len(kept) == len(rows.conditions):
        return rows
    scored = (
        f"id in (select row_id from metrics where metric in ({', '.join(map(literal, metrics))}) "
        f"and created_at >= '{since.isoformat()}')"
    )
    return replace(rows, conditions=(*kept, Expression(scored)))
