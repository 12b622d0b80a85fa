"""Storing the results of cases that the user's own code answers."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evalkit.core.case import Case
from evalkit.models.scope import Scope
from evalkit.runs.record import RunRecord
from evalkit.runs.results import Outcome, Row
from evalkit.runs.scoring import Scorer
from evalkit.runs.settings import Settings
from evalkit.runs.variants import Variant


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
        metrics = scorer.score(result, scope)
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
                record.write(finished=True, details={})
                self._recorded.add(key)
