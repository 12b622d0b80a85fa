"""The list of a workspace's executions."""

import pandas as pd

from evalkit.store.selection import Selection
from evalkit.store.store import Store

_VARIANT = "execution, target, model, prompt"
_RESULTS = """
select execution, min(created_at) as first_result, count(distinct scenario) as cases,
    count(distinct (target, model, prompt)) as variants, count(*) as results,
    count(error) as errors, if(bool_or(cost is null and error is null), null, sum(cost)) as cost
from results group by all"""
# A run that stopped short counts while it has current results, or is its variant's latest. One that
# stored nothing, as after a misspelt model, counts only until the execution's next run.
_UNFINISHED = f"""
with stored as (select run, {_VARIANT}, count(*) as results from history group by all),
latest as (
    select * from runs
    qualify run in (select run from results)
        or started_at = max(started_at) over (partition by execution)
        or started_at = max(started_at) over (partition by {_VARIANT})
            and run in (select run from stored)
)
select latest.execution, latest.run, sum(planned - coalesce(results, 0))::bigint as not_run
from latest left join stored on stored.run = latest.run
    and stored.target is not distinct from latest.target
    and stored.model is not distinct from latest.model
    and stored.prompt is not distinct from latest.prompt
where not finished group by all"""
_RUNS = """
select execution, min(started_at) as first_run, arg_max_null(git_commit, started_at) as git_commit
from runs group by all"""
_EXECUTIONS = f"""
with unfinished as (
    select execution, list(run) as unfinished_runs, sum(not_run)::bigint as not_run
    from ({_UNFINISHED}) group by all
)
select execution, least(first_run, first_result) as started_at, unfinished_runs as state,
    coalesce(cases, 0) as cases, coalesce(variants, 0) as variants,
    coalesce(results, 0) as results, coalesce(errors, 0) as errors,
    coalesce(not_run, 0) as not_run, cost, git_commit
from ({_RESULTS}) full join ({_RUNS}) using (execution) left join unfinished using (execution)"""
_FIRST_STORED = "select execution, min(stored_at) as first_stored from rows group by all"


def list_executions(store: Store) -> pd.DataFrame:
    """A row for each execution, oldest first. See `Workspace.executions`."""

    def state(unfinished_runs: list[str] | None) -> str:
        if not unfinished_runs:
            return "completed"
        return "in_progress" if any(map(store.is_alive, unfinished_runs)) else "partial"

    table = store.sql(_EXECUTIONS)
    frame: pd.DataFrame = table.to_pandas()
    frame["state"] = [state(runs) for runs in table["state"].to_pylist()]
    if frame["started_at"].hasnans:  # Results imported with no time count from their import.
        stored = Selection(store, "history").query(_FIRST_STORED).to_pandas()
        imported_at = frame["execution"].map(stored.set_index("execution")["first_stored"])
        frame["started_at"] = frame["started_at"].fillna(imported_at)
    return frame.sort_values(["started_at", "execution"], ignore_index=True)
