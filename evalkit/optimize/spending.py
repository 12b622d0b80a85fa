"""An optimization's model calls, kept apart from the application's and marked by stage."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pandas as pd

from evalkit.analysis.columns import column_sql
from evalkit.models.caller import Caller
from evalkit.models.scope import Scope
from evalkit.store.selection import Selection
from evalkit.store.store import Store


class SearchCaller(Caller):
    """Logs every call in `evaluator_logs`, with its `role`: agent, judge or proposer.

    Attributes:
        labels: The metadata of each call, such as the optimization's name and its stage.
    """

    def __init__(self, store: Store, **settings: Any) -> None:
        super().__init__(store, **settings)
        self.labels: dict[str, str] = {}
        self._scopes: dict[str, list[Scope]] = defaultdict(list)

    def scope(
        self,
        scenario: str | None = None,
        iteration: int | None = 1,
        result_id: str | None = None,
        table: Literal["logs", "evaluator_logs"] = "logs",
        caching_keys: Iterable[Any] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Scope:
        """As `Caller.scope`. What a run would log as the application's is the agent's."""
        labels = {
            **self.labels,
            "role": "agent" if table == "logs" else "judge",
            **(metadata or {}),
        }
        scope = super().scope(
            scenario, iteration, result_id, "evaluator_logs", caching_keys, labels
        )
        if result_id is not None:
            self._scopes[result_id].append(scope)
        return scope

    def take_cost(self, result_id: str) -> float:
        """What a finished run's calls cost, or would have without the cache. Ask once."""
        return sum(scope.cost or 0.0 for scope in self._scopes.pop(result_id, ()))


def usage(store: Store, job: str) -> pd.DataFrame:
    """The calls of an optimization, by stage, role and model."""
    rows = Selection(store, "evaluator_logs").where(metadata={"optimization_id": job})
    stage, role = (column_sql(rows, f"metadata.{key}") for key in ("stage", "role"))
    table = rows.query(f"""
        select {stage} as stage, {role} as role, model, count(*) as calls,
            count(*) filter (cached) as cached, count(*) filter (not success) as errors,
            (sum(tokens_in) filter (not cached))::bigint as tokens_in,
            (sum(tokens_out) filter (not cached))::bigint as tokens_out,
            avg(duration_ms) filter (success) as duration_ms,
            if(bool_or(success and cost is null), null, sum(cost)) as cost
        from rows group by all order by all""")
    frame: pd.DataFrame = table.to_pandas()
    return frame


def spent(store: Store, job: str) -> float:
    """The known cost of an optimization's calls, in whichever process they were made."""
    rows = Selection(store, "evaluator_logs").where(metadata={"optimization_id": job})
    return float(rows.query("select coalesce(sum(cost), 0) from rows")[0][0].as_py())
