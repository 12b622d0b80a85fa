"""What results take along of their run: that it was free to stop early, or did not finish.

Without that, their intervals would be too narrow elsewhere, or a part would pass for the whole.
"""

import json

from evalkit.core.values import to_json
from evalkit.importers.credentials import without_credentials
from evalkit.importers.tables.table import Work
from evalkit.store import schema
from evalkit.store.selection import Selection
from evalkit.store.sql import literal

_VARIANT_OF_RUN = ("run", "execution", "target", "model", "prompt")
_CARRIED = ("finished", "planned", "git_commit", "details", "started_at")
# A record is stored unless the workspace knows as much of the run already.
SAME_RECORD = (*_VARIANT_OF_RUN, "finished")


def exported(rows: Selection) -> str | None:
    """SQL for the column `run_details`, if any of the rows is of such a run."""
    if rows.stored_table != "results":
        return None
    runs = rows.store.sql(f"""select {", ".join(_VARIANT_OF_RUN + _CARRIED)} from runs
        where not finished or (details ->> 'until_clear') = 'true'""").to_pylist()
    if not runs:
        return None
    present = set(rows.query("select distinct run from rows")["run"].to_pylist())
    cases = []
    for run in (run for run in runs if run["run"] in present):
        same = " and ".join(
            f"{name} is null" if run[name] is None else f"{name} = {literal(run[name])}"
            for name in _VARIANT_OF_RUN
        )
        record = {name: run[name] for name in _CARRIED}
        record["details"] = json.loads(run["details"] or "{}")
        cases.append(f"when {same} then {literal(to_json(record))}")
    return f"case {' '.join(cases)} end" if cases else None


def run_rows(work: Work, results: str) -> str:
    """SQL for the rows of the runs table, from a query for results with `run_details`."""
    key = ", ".join(_VARIANT_OF_RUN)
    shape = literal(to_json({name: schema.RUNS.columns[name] for name in _CARRIED}))
    public = without_credentials(work, "run_details", "true")
    records = f"""SELECT {key}, unnest(json_transform({public}, {shape}))
        FROM (SELECT DISTINCT {key}, run_details FROM ({results}) WHERE run_details IS NOT NULL)"""
    # An import replaces only the results that it repeats, so the run is not whole here. It is dated
    # so that the run's own last record stays the latest, should that be merged in.
    return f"""SELECT *, false AS whole, started_at + to_microseconds(finished::INT) AS created_at
        FROM ({records})"""
