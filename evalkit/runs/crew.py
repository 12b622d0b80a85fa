"""Where a run's cases are worked on."""

from collections.abc import Sequence
from typing import Protocol

from evalkit.core.case import Case
from evalkit.runs.case_runner import CaseRunner
from evalkit.runs.results import Outcome
from evalkit.runs.schedule import pace
from evalkit.runs.variants import Variant


class Crew(Protocol):
    """Runs cases inside `async with`, which gives how many to have under way."""

    async def __aenter__(self) -> int: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def run(self, variant: Variant, case: Case, iteration: int) -> Outcome:
        """What `CaseRunner.run` gives."""


class LocalCrew:
    """The `Crew` of this process."""

    def __init__(
        self, runner: CaseRunner, variants: Sequence[Variant], concurrency: int | None
    ) -> None:
        self._runner = runner
        self._workers, self._turn = pace(variants[0], concurrency, runner.scorer.uses_models)

    async def __aenter__(self) -> int:
        return self._workers

    async def __aexit__(self, *_: object) -> None:
        pass

    async def run(self, variant: Variant, case: Case, iteration: int) -> Outcome:
        return await self._runner.run(variant, case, iteration, self._turn)
