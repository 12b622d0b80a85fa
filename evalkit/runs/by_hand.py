"""Storing the results of cases that the user's own code answers."""

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evalkit.core.case import Case
from evalkit.core.stamps import now
from evalkit.models.caller import Scope
from evalkit.runs.record import RunRecord
from evalkit.runs.results import Outcome, Row
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.settings import Settings
from evalkit.runs.variants import Variant
from evalkit.store.store import Store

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
        self, variant: Variant, case: Case, columns: Row, scope: Scope, extra: Sequence[Any] = ()
    ) -> Outcome:
        """Score a result with the execution's evaluators and any extra ones, and store it."""
        result = {"execution": self.settings.name, "run": self.id, **variant.columns, **columns}
        scorer = self.settings.scorer(extra) if extra else self._scorer
        if result["error"] is None:
            known = replace(case, metadata=result["metadata"])
            scorer.check_cases([known], retrieves=result["retrieved"] is not None)
        metrics = scorer.grade(result["id"], scorer.call(result, scope))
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
