"""Executions: what their runs share, the run that holds their scenarios, and their list."""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import pandas as pd

from evalkit.core.case import Case
from evalkit.core.metric import Metric
from evalkit.core.stamps import now
from evalkit.core.values import Row
from evalkit.evaluators.protocol import as_evaluator
from evalkit.models.caller import LocalCaller, Scope, new_caller
from evalkit.models.model import Model
from evalkit.runs.case import Outcome
from evalkit.runs.run import RunRecord
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.variants import Variant
from evalkit.store.selection import Selection
from evalkit.store.store import Store

# What all the runs and scenarios of one execution share


@dataclass(frozen=True)
class Settings:
    """An execution's workspace, name, evaluators and cache. See `Workspace.execution`."""

    store: Store
    name: str
    evaluators: tuple[Any, ...]
    judge: Model | str | None
    cache: bool
    cache_ttl: timedelta | None
    caching_keys: tuple[Any, ...]
    interpret: Callable[[Metric], Metric | None] | None
    tags: tuple[str, ...]

    @property
    def reports(self) -> list[str]:
        """The columns that evaluators such as `Cost` ask a summary to show."""
        return [name for each in self.evaluators if (name := as_evaluator(each).reports)]

    def caller(self, **limits: Any) -> LocalCaller:
        """The model calls of one run, within limits such as `budget_usd`."""
        return new_caller(
            self.store,
            cache=self.cache,
            cache_ttl=self.cache_ttl,
            caching_keys=self.caching_keys,
            **limits,
        )

    def scorer(self, extra: Iterable[Any] = (), concurrency: int | None = None) -> Scorer:
        """The evaluators, and any extra ones, ready to score results."""
        evaluators = [*self.evaluators, *extra]
        return Scorer(self.store, evaluators, self.judge, self.interpret, concurrency=concurrency)


# Storing the results of cases that the user's own code answers

_LEFT_BEHIND = """
with ours as (select * from history where execution = $execution)
select distinct scenario from results
where execution = $execution and run <> $run and run in (
    select run from ours where scenario in (select scenario from ours where run = $run)
)"""
_RECORDED = """
select * exclude (created_at) from runs where execution = $execution and run = $run"""


class HandRun:
    """The one run that holds all the scenarios of an Execution object.

    Attributes:
        id: The run's id. Processes that share a run, such as test workers, share it.
    """

    def __init__(self, settings: Settings, id: str) -> None:
        self.settings = settings
        self.id = id
        self._recorded: set[str] = set()
        self._lock = threading.Lock()

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return self.settings.scorer()

    def store(
        self,
        variant: Variant,
        case: Case,
        columns: Row,
        steps: list[Row],
        scope: Scope,
        extra: Sequence[Any] = (),
    ) -> Outcome:
        """Score a result with the execution's evaluators and any extra ones, and store it."""
        result = {"execution": self.settings.name, "run": self.id, **variant.columns, **columns}
        scorer = self.settings.scorer(extra) if extra else self._scorer
        if result["error"] is None:
            known = replace(case, metadata=result["metadata"])
            scorer.check_cases([known], retrieves=result["retrieved"] is not None, has_steps=True)
        metrics = scorer.grade(result["id"], scorer.call({**result, "steps": steps}, scope))
        self._record(variant)
        self.settings.store.append(results=[result], metrics=metrics)
        late = [row for row in scorer.finish() if row["row_id"] == result["id"]]
        return Outcome(result, [*metrics, *late])

    def _record(self, variant: Variant) -> None:
        with self._lock:
            if (key := repr(variant.columns)) not in self._recorded:
                settings = self.settings
                record = RunRecord(
                    settings.store, [variant], run=self.id, execution=settings.name, whole=False
                )
                record.write(finished=True, details={"reports": settings.reports})
                self._recorded.add(key)


def make_whole(store: Store, execution: str, run: str, covered: tuple[str, ...]) -> int:
    """Have a run by hand replace, whole, the earlier runs with which it shares a case.

    Args:
        store: The workspace.
        execution: The run's execution.
        run: The run, which has ended.
        covered: How the names begin of the scenarios that it would have run if they still
            existed. If any other would be lost, nothing is replaced.

    Returns:
        How many scenarios are no longer current.
    """
    names = {"execution": execution, "run": run}
    left_behind = store.sql(_LEFT_BEHIND, names)["scenario"].to_pylist()
    if not left_behind or not all(name.startswith(covered) for name in left_behind):
        return 0
    store.append(
        runs=[
            row | {"whole": True, "started_at": now(), "details": json.loads(row["details"])}
            for row in store.sql(_RECORDED, names).to_pylist()
        ]
    )
    return len(left_behind)


# The list of a workspace's executions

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
