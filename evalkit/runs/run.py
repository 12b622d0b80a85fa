"""One run: scheduling its cases, storing each result as it comes, and saying how it ended."""

import asyncio
import contextlib
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from evalkit.core.case import Case
from evalkit.core.concurrency import run_sync, work_through
from evalkit.core.errors import BudgetError
from evalkit.core.failures import failure_text
from evalkit.core.progress import progress
from evalkit.core.stamps import now
from evalkit.core.values import Row
from evalkit.models.batch import MOST_WAITING
from evalkit.models.caller import LocalCaller
from evalkit.models.hooks import watching
from evalkit.runs.case import CaseRunner, Outcome, pace
from evalkit.runs.cluster import Engine, uses_ray
from evalkit.runs.early_stop import EarlyStop
from evalkit.runs.race import Race
from evalkit.runs.variants import Variant
from evalkit.store.selection import Selection
from evalkit.store.sql import literal
from evalkit.store.store import Store

Job = tuple[int, int, Variant]  # The case's position, the iteration, and who answers.


def key_of(result: Row) -> tuple[Any, ...]:
    """What tells a result from the others of its run."""
    return tuple(result[name] for name in ("scenario", "iteration", "target", "model", "prompt"))


@dataclass(frozen=True)
class Kept:
    """What a resumed run has already: outcomes by `key_of`, and the ids of those to run again."""

    outcomes: Mapping[tuple[Any, ...], Outcome] = field(default_factory=dict)
    outdated: Sequence[str] = ()

    def get(self, variant: Variant, case: Case, iteration: int) -> Outcome | None:
        """The outcome that need not be run."""
        return self.outcomes.get((case.scenario, iteration, *variant.key.values()))


@dataclass(frozen=True)
class Plan:
    """What a run is to do.

    Attributes:
        run: Its id.
        cases: In the order in which they start.
        append: Whether it replaces only the results that it repeats.
        early_stop: What may end it before its last case.
        reports: The columns that its summary is to show beside the metrics.
        race: What drops variants on the way.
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
    kept: Kept
    race: Race | None = None

    @property
    def size(self) -> int:
        """How many results a complete run has, if no more variants are dropped."""
        if self.race:
            return self.race.most_results
        return len(self.cases) * self.repeats * len(self.variants)


class Run:
    """Carries out a plan."""

    def __init__(
        self, store: Store, plan: Plan, runner: CaseRunner, engine: Engine = "local"
    ) -> None:
        self._workers = _workers(plan, runner, engine)
        self._store = store
        self._plan = plan
        self._runner = runner
        self._progress = RunProgress(plan, runner.caller)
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
                run_sync(self._work(record))
            except BaseException as error:
                self._close(record, error)
                if not isinstance(error, BudgetError):
                    raise
            else:
                self._close(record, None)
        if before:
            self._say_replaced(before - self._current_counts())
        rows = Selection(self._store, "history").where(run=plan.run)
        outdated = ", ".join(map(literal, plan.kept.outdated))
        return rows.where(f"id not in ({outdated})") if outdated else rows

    async def _work(self, record: "RunRecord") -> None:
        plan = self._plan
        writer = ResultWriter(self._store)

        async def run(job: Job) -> None:
            position, iteration, variant = job
            kept = plan.kept.get(variant, plan.cases[position], iteration)
            outcome = kept or await self._workers.run(variant, plan.cases[position], iteration)
            self._progress.add(variant, outcome)
            if not kept:
                await writer.write(outcome)
            if rule := plan.early_stop or plan.race:
                rule.add(position, variant, outcome)

        bar = asyncio.create_task(self._progress.show())
        try:
            async with self._workers as workers:
                if plan.race:
                    for jobs in plan.race.rounds():
                        self._note_dropped(record)
                        await work_through(iter(jobs), run, min(workers, len(jobs)))
                    self._note_dropped(record)
                    return
                # The cases that were under way when it became clear can make it unclear again.
                while self._has_more():
                    await work_through(self._jobs(), run, min(workers, plan.size))
        finally:
            bar.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await bar

    def _note_dropped(self, record: "RunRecord") -> None:
        """Store who is out of the race at once, so that a kill does not leave them as partial."""
        if (race := self._plan.race) and race.dropped != record.dropped:
            record.dropped = dict(race.dropped)
            record.write(False, self._details())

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

    def _close(self, record: "RunRecord", error: BaseException | None) -> None:
        plan, counts = self._plan, self._progress
        if (batches := self._runner.caller.batches) and error:
            batches.stop(error)
        stopped = _cause(error) if error else "clear" if counts.done < plan.size else None
        self._runner.scorer.finish()
        record.write(error is None, self._details(stopped, error and failure_text(error)))
        self._store.flush()
        if batches and not error:
            batches.finish()
        if counts.errors:
            _warn(
                f"{counts.errors:,} of {counts.done:,} results have errors. The first is "
                f"{counts.first_error}"
            )
        if 0 < counts.unanswered == counts.done:
            _warn("The target gave None for every case. Does it lack a `return`?")
        caller = self._runner.caller
        if (
            caller.budget.limit is not None
            and counts.done > len(plan.kept.outcomes)
            and not caller.calls
        ):
            _warn(
                "The budget saw no call to a model, so it limited nothing. It sees the SDKs that "
                "send with httpx or aiohttp from this process."
            )
        # With nothing done, an error that is about to be raised says it all.
        if isinstance(error, BudgetError) or (error is not None and counts.done):
            why = f" {error}" if isinstance(error, BudgetError) else ""
            _warn(f"The run is partial: {counts.done:,} of {plan.size:,} results are done.{why}")
        elif plan.early_stop and stopped:
            print(
                f"Clear on {plan.early_stop.metric} after {self._cases_started:,} of "
                f"{len(plan.cases):,} cases, so the rest were not run."
            )
        elif plan.race and error is None:
            grid = len(plan.cases) * plan.repeats * len(plan.variants)
            on = f" on {plan.race.metric}" if plan.race.metric else ""
            print(
                f"The race{on} took {counts.done:,} of {grid:,} results ({counts.done / grid:.0%})"
                f", and ended with {plan.race.status()}. best() on the results says more."
            )

    def _details(self, stopped: str | None = None, message: object = None) -> dict[str, Any]:
        plan = self._plan
        return {
            "cases": len(plan.cases),
            "repeats": plan.repeats,
            # Readers take this to mean that the run was free to stop on what it saw.
            "until_clear": bool(plan.early_stop or plan.race),
            **({"until_best": plan.race.metric} if plan.race else {}),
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


def _workers(plan: Plan, runner: CaseRunner, engine: Engine) -> "Workers":
    if not uses_ray(engine):
        return LocalWorkers(runner, plan.variants, plan.concurrency)
    from evalkit.runs.cluster.cases import RayWorkers

    return RayWorkers(runner, plan.variants, plan.concurrency, plan.size)


def _cause(error: BaseException) -> str:
    if isinstance(error, BudgetError):
        return "budget"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "error"


def _warn(message: str) -> None:
    # Not `warnings.warn`, which says a thing once however often the cell is run.
    print(message, file=sys.stderr)


# Where a run's cases are worked on


class Workers(Protocol):
    """Runs cases inside `async with`, which gives how many to have under way."""

    async def __aenter__(self) -> int: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def run(self, variant: Variant, case: Case, iteration: int) -> Outcome:
        """What `CaseRunner.run` gives."""


class LocalWorkers:
    """The `Workers` of this process."""

    def __init__(
        self, runner: CaseRunner, variants: Sequence[Variant], concurrency: int | None
    ) -> None:
        self._runner = runner
        self._workers, self._turn = pace(variants[0], concurrency, runner.scorer.uses_models)
        if runner.caller.batches:
            self._workers = MOST_WAITING

    async def __aenter__(self) -> int:
        return self._workers

    async def __aexit__(self, *_: object) -> None:
        pass

    async def run(self, variant: Variant, case: Case, iteration: int) -> Outcome:
        return await self._runner.run(variant, case, iteration, self._turn)


# Storing results as they finish


class ResultWriter:
    """Commits together the results that finish in one turn of the event loop.

    No result waits for a later one. But the cache answers many in a turn, and a transaction for
    each would be a good part of their cost.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Outcome, asyncio.Future[None]]] = []

    async def write(self, outcome: Outcome) -> None:
        """Return once the result is durable. It is stored even if this is cancelled."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._commit)
        stored = loop.create_future()
        self._waiting.append((outcome, stored))
        await stored

    def _commit(self) -> None:
        batch, self._waiting = self._waiting, []
        waiters = [stored for _, stored in batch if not stored.cancelled()]
        try:
            self._store.append(
                results=[outcome.result for outcome, _ in batch],
                metrics=[row for outcome, _ in batch for row in outcome.metrics],
            )
        except Exception as error:
            for stored in waiters:
                stored.set_exception(error)
        else:
            for stored in waiters:
                stored.set_result(None)


# The progress bar of a run

_REDRAW_SECONDS = 0.2
_SCORES_SHOWN = 4
# Shorter than the usual line, so that a narrow terminal does not cut off the spending.
_FORMAT = "{desc} {n:,}/{total:,} {bar} {remaining} left{postfix}"


class RunProgress:
    """Counts a run's results as they come. No summary reads these counts; it reads the rows.

    Attributes:
        done: How many results there are.
        errors: How many of them failed, or could not be scored.
        first_error: What went wrong with the first of those.
        unanswered: How many have neither an answer of any kind nor an error.
    """

    def __init__(self, plan: Plan, caller: LocalCaller) -> None:
        self.done = self.errors = self.unanswered = 0
        self.first_error: str | None = None
        self._plan = plan
        self._caller = caller
        self._metric: dict[str, Any] | None = None
        self._sums: dict[Variant, float] = defaultdict(float)
        self._counts: Counter[Variant] = Counter()

    def add(self, variant: Variant, outcome: Outcome) -> None:
        """Count a result. The running score is that of the first metric with a number."""
        self.done += 1
        said = (outcome.result[name] for name in ("output", "tool_calls", "retrieved", "error"))
        self.unanswered += all(part is None for part in said)
        rows = (outcome.result, *outcome.metrics)
        if error := next((row["error"] for row in rows if row.get("error")), None):
            self.errors += 1
            place = f"\n  in {outcome.raised_at}" if outcome.raised_at else ""
            described = f"{outcome.result['scenario']}: {error:.300}{place}"
            self.first_error = self.first_error or described
        for row in outcome.metrics:
            if row.get("value") is not None:
                self._metric = self._metric or row
                if row["metric"] == self._metric["metric"]:
                    self._sums[variant] += row["value"]
                    self._counts[variant] += 1

    async def show(self) -> None:
        """Draw the bar until cancelled. It moves on the clock, so that retries show too."""
        with progress(self._plan.execution, self._plan.size, "cases") as bar:
            bar.bar_format = _FORMAT
            bar.miniters, bar.dynamic_miniters = 0, False
            try:
                while True:
                    await asyncio.sleep(_REDRAW_SECONDS)
                    self._draw(bar)
            finally:
                self._draw(bar)

    def status(self) -> str:
        """The running score of each variant, the errors, the cache's hits and the spending."""
        caller = self._caller
        race = self._plan.race
        parts = [
            race.status() if race else self._scores(),
            f"errors {self.errors:,}",
            f"cached {caller.hits:,}",
        ]
        parts += [caller.batches.status()] if caller.batches else []
        parts += [f"retries {caller.retried:,}"] * bool(caller.retried)
        return ", ".join(filter(None, [*parts, caller.spending()]))

    def _draw(self, bar: Any) -> None:
        race = self._plan.race
        bar.total = self.done if race and len(race.contenders) == 1 else self._plan.size
        bar.set_postfix_str(self.status(), refresh=False)
        bar.update(self.done - bar.n)

    def _scores(self) -> str:
        if self._metric is None:
            return ""
        style = ".0%" if self._metric["kind"] == "pass_fail" else ".3g"
        means = [
            format(self._sums[variant] / self._counts[variant], style)
            if self._counts[variant]
            else "–"
            for variant in self._plan.variants[:_SCORES_SHOWN]
        ]
        more = ["…"] * (len(self._plan.variants) > _SCORES_SHOWN)
        return f"{self._metric['metric']} {'|'.join(means + more)}"


# What is kept about a run besides its results: its state, its prompts and the git commit

PROMPT_VERSIONS = "prompt_versions"


class RunRecord:
    """The rows of `runs` for one run, one for each variant.

    Args:
        store: The workspace.
        variants: In the user's order. The first is the baseline of later comparisons.
        **columns: The values that all of the rows share.

    Attributes:
        dropped: For each variant that is out of a race, how many cases it ran.
    """

    def __init__(self, store: Store, variants: Sequence[Variant], **columns: Any) -> None:
        self._store = store
        self._variants = variants
        self.dropped: Mapping[Variant, int] = {}
        self._columns = {**columns, "git_commit": git_commit(), "started_at": now()}
        for prompt in {variant.prompt for variant in variants if variant.prompt}:
            store.documents.put(PROMPT_VERSIONS, prompt.version, prompt.to_dict(), overwrite=False)

    def write(self, finished: bool, details: Mapping[str, Any]) -> None:
        """Store the run's state as it is now."""
        rows = []
        for position, variant in enumerate(self._variants):
            own = {**details, "position": position}
            row = {**self._columns, **variant.key, "finished": finished, "details": own}
            if cases := self.dropped.get(variant):
                own["dropped_after"], row["planned"] = cases, cases * details["repeats"]
            rows.append(row)
        self._store.append(runs=rows)


def git_commit() -> str | None:
    """The commit of the current folder's repository, with `-dirty` if tracked files are edited."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
