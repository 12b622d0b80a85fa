"""An optimization's model calls, kept apart from the application's and marked by stage."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from evalkit.analysis.columns import metadata_sql
from evalkit.store import schema
from evalkit.store.selection import Selection
from evalkit.store.store import Store


class SearchLog:
    """The `LogSink` of a search. All goes to `evaluator_logs`, with its `role`.

    What a run would log as the application's is the agent's. The rest is a judge's, unless it says
    that it is the proposer's.

    Attributes:
        labels: The metadata of each call, such as the optimization's name and its stage.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.labels: dict[str, str] = {}

    def append(self, **tables: Sequence[Mapping[str, Any]]) -> None:
        self._store.append(
            evaluator_logs=[
                {**row, "metadata": {**self.labels, "role": role, **(row["metadata"] or {})}}
                for table, role in (("logs", "agent"), ("evaluator_logs", "judge"))
                for row in tables.get(table, ())
            ]
        )


def usage(store: Store, job: str) -> pd.DataFrame:
    """The calls of an optimization, by stage, role and model."""
    stage, role, failed = metadata_sql("stage"), metadata_sql("role"), schema.LOGS.failed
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
