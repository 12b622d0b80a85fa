"""An optimization's model calls, kept apart from the application's and marked by stage."""

from collections import defaultdict
from typing import Any

import pandas as pd

from evalkit.analysis.columns import metadata_sql
from evalkit.models.budget import SharedBudget
from evalkit.models.caller import Caller, Scope, new_caller
from evalkit.store import schema
from evalkit.store.selection import Selection
from evalkit.store.store import Store


class SearchCaller(Caller[SharedBudget]):
    """Logs every call in `evaluator_logs`, with its `role`: agent, judge or proposer.

    Attributes:
        labels: The metadata of each call, such as the optimization's name and its stage.
    """

    def __init__(self, store: Store, **settings: Any) -> None:
        plain = new_caller(store, **settings)
        super().__init__(store, plain.cache, plain.budget, plain.limits)
        self.labels: dict[str, str] = {}
        self._scopes: dict[str, list[Scope]] = defaultdict(list)

    def scope(self, scenario: str | None = None, *args: Any, **options: Any) -> Scope:
        """As `Caller.scope`. What a run would log as the application's is the agent's."""
        scope = super().scope(scenario, *args, **options)
        role = "agent" if scope.table == "logs" else "judge"
        scope.table = "evaluator_logs"
        scope.metadata = {**self.labels, "role": role, **(scope.metadata or {})}
        if scope.result_id is not None:
            scope.metadata["scenario"] = scenario  # So that a deletion can tell who used its rows.
            self._scopes[scope.result_id].append(scope)
        return scope

    def take_cost(self, result_id: str) -> float:
        """What a finished run's calls cost, or would have without the cache. Ask once."""
        return sum(scope.cost or 0.0 for scope in self._scopes.pop(result_id, ()))


def usage(store: Store, job: str) -> pd.DataFrame:
    """The calls of an optimization, by stage, role and model."""
    stage, role, failed = (
        metadata_sql("stage"),
        metadata_sql("role"),
        schema.TABLES["evaluator_logs"].failed,
    )
    table = calls_of(store, job).query(f"""
        select {stage} as stage, {role} as role, model, count(*) as calls,
            count(*) filter (cached) as cached, count(*) filter ({failed}) as errors,
            (sum(tokens_in) filter (not cached))::bigint as tokens_in,
            (sum(tokens_out) filter (not cached))::bigint as tokens_out,
            avg(duration_ms) filter (not {failed}) as duration_ms,
            if(bool_or(not {failed} and cost is null), null, sum(cost)) as cost
        from rows group by all order by all""")
    frame: pd.DataFrame = table.to_pandas()
    return frame


def spent(store: Store, job: str) -> float:
    """The known cost of an optimization's calls, in whichever process they were made."""
    return float(
        calls_of(store, job).query("select coalesce(sum(cost), 0) from rows")[0][0].as_py()
    )


def calls_of(store: Store, job: str) -> Selection:
    """The logged calls of one optimization."""
    return Selection(store, "evaluator_logs").where(metadata={"optimization_id": job})
