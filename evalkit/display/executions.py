"""Executions in the order of time, and what to set each one against."""

from collections.abc import Sequence
from datetime import datetime
from itertools import product
from typing import Any

from rapidfuzz import fuzz

from evalkit.analysis.columns import key_columns
from evalkit.analysis.groups import SETUP, Cell, Key, grouped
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


def predecessors(rows: Selection, execution: str, in_order: Sequence[str]) -> list[str]:
    """The executions before one that ran some of its scenarios, the nearest first."""
    alike = rows.query(
        """select distinct execution from rows
        where scenario in (select scenario from rows where execution = $execution)""",
        {"execution": execution},
    )["execution"].to_pylist()
    return [name for name in in_order[: in_order.index(execution)] if name in alike][::-1]


def shared_setup(executions: Sequence[Sequence[Cell]]) -> tuple[dict[str, list[Any]], list[str]]:
    """The models, prompts or targets that all the executions ran, where some ran others too.

    Returns:
        The values to keep of each such column, and a note on each that is left out.
    """
    kept, notes = {}, []
    for name in SETUP:
        ran = [{cell.values[name] for cell in cells} for cells in executions]
        if (shared := set.intersection(*ran)) and (others := set.union(*ran) - shared):
            kept[name] = sorted(shared, key=str)
            executions = [[c for c in cells if c.values[name] in shared] for cells in executions]
            alone = ", ".join(sorted(map(str, others)))
            notes.append(f"Left out, as not every compared execution ran it: the {name} {alone}.")
    return kept, notes


def counterparts(
    old: Sequence[Cell], new: Sequence[Cell], columns: Sequence[str]
) -> dict[Key, Key]:
    """For each variant in `new`, the same one in `old` or else the one whose place it took.

    A variant that was renamed is taken to be the likest of those that are gone.
    """
    before, after = (sorted(grouped(cells, columns), key=str) for cells in (old, new))
    gone = [key for key in before if key not in after]

    def likeness(pair: tuple[Key, Key]) -> float:
        return sum(fuzz.ratio(str(a), str(b)) + 100 * (a == b) for a, b in zip(*pair, strict=True))

    found = {key: key for key in after if key in before}
    added = [key for key in after if key not in before]
    for key, other in sorted(product(added, gone), key=likeness, reverse=True):
        if key not in found and other not in found.values():
            found[key] = other
    return found
