"""One run: scheduling its cases, storing each result as it comes, and saying how it ended."""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from evalkit.core.case import Case
from evalkit.core.loop import run_sync
from evalkit.models.errors import BudgetError
from evalkit.models.hooks import watching
from evalkit.runs.case_runner import CaseRunner
from evalkit.runs.cluster import Engine, uses_ray
from evalkit.runs.crew import Crew, LocalCrew
from evalkit.runs.early_stop import EarlyStop
from evalkit.runs.failures import failure_text
from evalkit.runs.meter import Meter
from evalkit.runs.record import RunRecord
from evalkit.runs.schedule import work_through
from evalkit.runs.variants import Variant
from evalkit.runs.writer import Writer
from evalkit.store.selection import Selection
from evalkit.store.store import Store

Job = tuple[int, int, Variant]  # The case's position, the iteration, and who answers.


@dataclass(frozen=True)
class Plan:
    """What a run is to do.

    Attributes:
        run: Its id.
        cases: In the order in which they start.
        append: Whether it replaces only the results that it repeats.
        early_stop: What may end it before its last case.
        reports: The columns that its summary is to show beside the metrics.
    """

    execution: str
    run: str
    cases: Sequence[Case]
    variants: Sequence[Variant]
    repeats: int
    concurrency: int | None
    append: bool
    early_stop: EarlyStop | None
    reports: Sequence[str]

    @property
    def size(self) -> int:
        """How many results a complete run has."""
        return len(self.cases) * self.repeats * len(self.variants)


class Run:
    """Carries out a plan."""

    def __init__(
        self, store: Store, plan: Plan, runner: CaseRunner, engine: Engine = "local"
    ) -> None:
        self._crew = _crew(plan, runner, engine)
        self._store = store
        self._plan = plan
        self._runner = runner
        self._meter = Meter(plan.variants, runner.caller)
        self._cases_started = 0

    def execute(self) -> Selection:
        """Run the cases, and return this run's rows. Only the budget stops it without an error."""
        plan = self._plan
        before = self._current_counts()
        record = RunRecord(
            self._store,
            plan.variants,
            run=plan.run,
            execution=plan.execution,
            whole=not plan.append,
            planned=len(plan.cases) * plan.repeats,
        )
        with self._store.alive(plan.run), watching():
            record.write(False, self._details())
            try:
                run_sync(self._work())
            except BaseException as error:
                self._close(record, error)
                if not isinstance(error, BudgetError):
                    raise
            else:
                self._close(record, None)
        if before:
            self._say_replaced(before - self._current_counts())
        return Selection(self._store, "history").where(run=plan.run)

    async def _work(self) -> None:
        plan = self._plan
        writer = Writer(self._store)

        async def run(job: Job) -> None:
            position, iteration, variant = job
            outcome = await self._crew.run(variant, plan.cases[position], iteration)
            self._meter.add(variant, outcome)
            await writer.write(outcome)
            if plan.early_stop:
                plan.early_stop.add(position, variant, outcome)

        bar = asyncio.create_task(self._meter.show(plan.execution, plan.size))
        try:
            async with self._crew as workers:
                # The cases that were under way when it became clear can make it unclear again.
                while self._has_more():
                    await work_through(self._jobs(), run, min(workers, plan.size))
        finally:
            bar.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await bar

    def _has_more(self) -> bool:
        plan = self._plan
        is_clear = plan.early_stop is not None and plan.early_stop.is_clear()
        return self._cases_started < len(plan.cases) and not is_clear

    def _jobs(self) -> Iterator[Job]:
        # Case by case, so that wherever a run stops, its variants have met the same cases.
        while self._has_more():
            position = self._cases_started
            self._cases_started += 1
            for iteration in range(1, self._plan.repeats + 1):
                for variant in self._plan.variants:
                    yield position, iteration, variant

    def _close(self, record: RunRecord, error: BaseException | None) -> None:
        plan, meter = self._plan, self._meter
        stopped = _cause(error) if error else "clear" if meter.done < plan.size else None
        self._runner.scorer.finish()
        record.write(error is None, self._details(stopped, error and failure_text(error)))
        self._store.flush()
        if meter.errors:
            _warn(
                f"{meter.errors:,} of {meter.done:,} results have errors. The first is "
                f"{meter.first_error}"
            )
        if 0 < meter.unanswered == meter.done:
            _warn("The target gave None for every case. Does it lack a `return`?")
        caller = self._runner.caller
        if caller.budget.limit is not None and meter.done and not caller.calls:
            _warn(
                "The budget saw no call to a model, so it limited nothing. It sees the SDKs that "
                "send with httpx or aiohttp from this process."
            )
        # With nothing done, an error that is about to be raised says it all.
        if isinstance(error, BudgetError) or (error is not None and meter.done):
            why = f" {error}" if isinstance(error, BudgetError) else ""
            _warn(f"The run is partial: {meter.done:,} of {plan.size:,} results are done.{why}")
        elif plan.early_stop and stopped:
            print(
                f"Clear on {plan.early_stop.metric} after {self._cases_started:,} of "
                f"{len(plan.cases):,} cases, so the rest were not run."
            )

    def _details(self, stopped: str | None = None, message: object = None) -> dict[str, Any]:
        plan = self._plan
        return {
            "cases": len(plan.cases),
            "repeats": plan.repeats,
            "until_clear": plan.early_stop is not None,
            "reports": plan.reports,
            "stopped": stopped,
            "message": message,
        }

    def _current_counts(self) -> Counter[str]:
        """How many current results of these variants each earlier run has."""
        current = Selection(self._store, "results").where(execution=self._plan.execution)
        ours = [variant.key for variant in self._plan.variants]
        counts: Counter[str] = Counter()
        sql = "select run, target, model, prompt, count(*) as n from rows group by all order by run"
        for row in current.query(sql).to_pylist():
            run, n = row.pop("run"), row.pop("n")
            if row in ours:
                counts[run] += n
        return counts

    def _say_replaced(self, replaced: Counter[str]) -> None:
        if replaced:
            runs = f"run {next(iter(replaced))}" if len(replaced) == 1 else f"{len(replaced)} runs"
            results = "result" if replaced.total() == 1 else "results"
            print(
                f"This run replaces {replaced.total():,} earlier {results} in "
                f"{self._plan.execution!r}, from {runs}. ws.history keeps all."
            )


def _crew(plan: Plan, runner: CaseRunner, engine: Engine) -> Crew:
    if not uses_ray(engine):
        return LocalCrew(runner, plan.variants, plan.concurrency)
    from evalkit.runs.cluster.cases import RayCrew

    return RayCrew(runner, plan.variants, plan.concurrency, plan.size)


def _cause(error: BaseException) -> str:
    if isinstance(error, BudgetError):
        return "budget"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "error"


def _warn(message: str) -> None:
    # Not `warnings.warn`, which says a thing once however often the cell is run.
    print(message, file=sys.stderr)
