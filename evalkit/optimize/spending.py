"""An optimization's model calls, kept apart from the application's and marked by stage."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from evalkit.analysis.columns import metadata_sql
from evalkit.core.values import Row
from evalkit.models.steps import model_step
from evalkit.store import schema
from evalkit.store.selection import Selection
from evalkit.store.store import Store

_STEP_FIELDS = ("name", "kind", "input", "output", "error")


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
        self._traces: dict[str, list[tuple[str, Row]]] = {}

    def take_steps(self, result_id: str) -> list[Row]:
        """What the agent did for a result, in order: its steps, and its calls with their input."""
        trace = self._traces.pop(result_id, [])
        steps = [row for table, row in trace if table == "steps" and not row.get("log_id")]
        for log in (row for table, row in trace if table == "logs"):
            steps.append(model_step(log, None) | {"input": log["input"]})
        steps.sort(key=lambda step: step["created_at"])
        return [{name: step.get(name) for name in _STEP_FIELDS} for step in steps]

    def append(self, **tables: Sequence[Mapping[str, Any]]) -> None:
        for table in ("steps", "logs"):
            for row in tables.get(table, ()):
                if row.get("result_id"):
                    self._traces.setdefault(row["result_id"], []).append((table, dict(row)))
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
