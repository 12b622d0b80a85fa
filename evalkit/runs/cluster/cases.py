"""Running cases on workers. The driver schedules and stores them, as it does locally."""

import asyncio
from collections import UserString
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evalkit.core.case import Case
from evalkit.core.files import PREFIX, File, with_files
from evalkit.core.output import Output
from evalkit.core.stamps import now
from evalkit.core.values import plain
from evalkit.models.caller import DEFAULT_CONCURRENCY
from evalkit.runs.case import CaseRunner, Outcome, answer_columns, pace
from evalkit.runs.cluster.calls import files_in
from evalkit.runs.cluster.packing import sendable
from evalkit.runs.cluster.pool import Pool, worker_count
from evalkit.runs.variants import Variant

# The columns in which a target's own objects may be.
_USERS_VALUES = tuple(answer_columns(Output(None), {}))


class RayWorkers:
    """The `Workers` of a cluster. A `concurrency` that is given is shared among its workers."""

    def __init__(
        self, runner: CaseRunner, variants: Sequence[Variant], concurrency: int | None, size: int
    ) -> None:
        workers = worker_count(size, concurrency)
        share = concurrency and concurrency // workers
        slots, turn = pace(variants[0], share, runner.scorer.uses_models)
        self._pool = Pool(
            _Work(runner, variants, turn),
            runner.caller,
            workers=workers,
            # So that the first worker to be ready does not take all of a small run.
            slots=min(slots, -(-size // workers)),
            calls=share or DEFAULT_CONCURRENCY,
        )
        self._variants = variants
        self._runner = runner

    async def __aenter__(self) -> int:
        return (await self._pool.__aenter__()).capacity

    async def __aexit__(self, *_: object) -> None:
        await self._pool.__aexit__()

    async def run(self, variant: Variant, case: Case, iteration: int) -> Outcome:
        started = now()  # Results are listed by it, and the workers' clocks may differ.
        job = (self._variants.index(variant), case, iteration)
        outcome, values, files = await self._pool.do(job)
        # In the result, the files' bytes last until it is stored.
        held = {name: with_files(outcome.result[name]) for name in _USERS_VALUES if files}
        outcome = replace(outcome, result=outcome.result | held | {"created_at": started})
        return self._runner.graded(outcome, values)


@dataclass(frozen=True)
class _Work:
    runner: CaseRunner
    variants: Sequence[Variant]
    turn: asyncio.Lock | None

    async def __call__(self, job: tuple[int, Case, int]) -> tuple[Outcome, list[Any], list[File]]:
        variant, case, iteration = job
        outcome, values = await self.runner.run_ungraded(
            self.variants[variant], case, iteration, self.turn
        )
        answer = {name: _portable(outcome.result[name]) for name in _USERS_VALUES}
        return replace(outcome, result=outcome.result | answer), sendable(values), files_in(answer)


def _portable(value: Any) -> Any:
    """A value that is stored as this one would be, and is sure to pickle."""
    simple = plain(value)
    # The store tells text from the JSON of an object, such as a date, by its type.
    is_object = isinstance(simple, str) and not isinstance(value, str)
    return UserString(simple) if is_object and not simple.startswith(PREFIX) else simple
