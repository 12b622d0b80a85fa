"""What the runs behind some results say about reading them: how complete, and how stopped."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.groups import VARIANT, Cell, Key, grouped, survey
from evalkit.store.selection import Selection

_RUN = ("run", *VARIANT)


@dataclass(frozen=True)
class Provenance:
    """The runs of some cells, each by its id and variant.

    Attributes:
        details: What each run recorded of itself.
        unfinished: For those that did not finish, how many planned results they lack.
        abandoned: For each variant, when its last unfinished run started, if that is not shown.
        started: When each run started.
    """

    details: Mapping[Key, Mapping[str, Any]]
    unfinished: Mapping[Key, int]
    abandoned: Mapping[Key, datetime]
    started: Mapping[Key, datetime]

    @property
    def reported(self) -> list[str]:
        """The columns that the runs were asked to report, as by `Cost()` and `Speed()`."""
        return sorted({name for run in self.details.values() for name in run.get("reports", ())})

    @property
    def raced_on(self) -> str | None:
        """The metric that decided the races among these runs, if there is just one."""
        metrics = {run.get("until_best") for run in self.details.values()} - {None}
        return str(metrics.pop()) if len(metrics) == 1 else None

    def one_race(self, cells: Iterable[Cell]) -> bool:
        """Whether these cells are all from one race, which explains why some lack cases."""
        runs = self._runs(cells)
        is_race = all("until_best" in self.details.get(run, {}) for run in runs)
        # By its start, which the copies of rescored results share, though they have another run.
        return is_race and len({self.started.get(run, run[0]) for run in runs}) == 1

    def dropped_after(self, cells: Iterable[Cell]) -> int | None:
        """After how many cases a race had dropped all these cells' variants, if it did."""
        counts = [self.details.get(run, {}).get("dropped_after", 0) for run in self._runs(cells)]
        return max(counts) if counts and all(counts) else None

    def not_run(self, cells: Iterable[Cell]) -> int:
        """How many results the runs of these cells planned for their variants, and lack."""
        return sum(self.unfinished.get(run, 0) for run in self._runs(cells))

    def not_run_by_any_variant(self, cells: Iterable[Cell]) -> int:
        """Like `not_run`, with the other variants of those runs, which may have no result yet."""
        ids = {run[0] for run in self._runs(cells)}
        return sum(lacking for run, lacking in self.unfinished.items() if run[0] in ids)

    def is_stale(self, cells: Iterable[Cell]) -> bool:
        """Whether a variant was run again without finishing, so that its old results still show."""
        for variant, shown in grouped(cells, VARIANT).items() if self.abandoned else ():
            if variant in self.abandoned:
                times = (self.started.get(cell.key(_RUN), cell.since) for cell in shown)
                if all(time is None or time < self.abandoned[variant] for time in times):
                    return True
        return False

    def looked_early(self, cells: Iterable[Cell]) -> bool:
        """Whether a run was free to stop on what it saw, which voids a fixed-size interval."""
        return any(self.details.get(run, {}).get("until_clear") for run in self._runs(cells))

    def position(self, cell: Cell) -> int:
        """The place of a cell's variant among those that its run was given."""
        return int(self.details.get(cell.key(_RUN), {}).get("position", 0)) if self.details else 0

    def _runs(self, cells: Iterable[Cell]) -> set[Key]:
        return {cell.key(_RUN) for cell in cells} if self.details else set()


def provenance(rows: Selection, cells: Sequence[Cell]) -> Provenance:
    """Look up the runs of these cells. Logs, imports and scenarios by hand have none."""
    if not has_cases(rows) or not cells:
        return Provenance({}, {}, {}, {})
    columns = ", ".join(_RUN)
    ids = {cell.values["run"] for cell in cells}
    known = rows.store.sql(
        f"""select {columns}, finished, planned, details, started_at from runs
        where not finished or run in (select unnest($ids::varchar[])) order by started_at""",
        {"ids": list(ids)},
    ).to_pylist()
    runs = [run for run in known if run["run"] in ids]
    started = {_key(run): run["started_at"] for run in known if run["started_at"]}
    # History shows every run, so only the current results can hide one.
    shown = {cell.key(_RUN) for cell in cells}
    hidden = [_key(run) for run in known if not run["finished"] and rows.table == "results"]
    abandoned = {key[1:]: started[key] for key in hidden if key in started and key not in shown}
    details = {_key(run): json.loads(run["details"] or "{}") for run in runs}

    planned = {_key(run): run["planned"] or 0 for run in runs if not run["finished"]}
    unfinished = {}
    if planned:
        # From the whole history, since a filter hides results but does not undo them.
        history = Selection(rows.store, "history").matching({"run": [key[0] for key in planned]})
        found = history.query(f"select {columns}, count(*) as done from rows group by all")
        done = {_key(row): row["done"] for row in found.to_pylist()}
        unfinished = {key: max(count - done.get(key, 0), 0) for key, count in planned.items()}
    return Provenance(details, unfinished, abandoned, started)


def stopped_freely(rows: Selection, by: Sequence[str] = ()) -> set[Key]:
    """The groups of these rows that have results of a run that was free to stop early."""
    any_such = "select 1 from runs where (details ->> 'until_clear') <> 'false' limit 1"
    cells = survey(rows, by) if has_cases(rows) and len(rows.store.sql(any_such)) else []
    runs = provenance(rows, cells)
    return {key for key, own in grouped(cells, by).items() if runs.looked_early(own)}


def _key(row: Mapping[str, Any]) -> Key:
    return tuple(row[name] for name in _RUN)
