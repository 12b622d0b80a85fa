"""Running cases for their scores alone, with no result stored."""

from collections.abc import Sequence

from evalkit.core.case import Case
from evalkit.core.loop import run_sync
from evalkit.runs.case_runner import CaseRunner
from evalkit.runs.results import Outcome
from evalkit.runs.schedule import pace, work_through
from evalkit.runs.variants import Variant


def try_cases(
    runner: CaseRunner,
    variant: Variant,
    cases: Sequence[Case],
    concurrency: int | None = None,
    iteration: int = 1,
) -> list[Outcome]:
    """Run each case once, and return the outcomes in the order of the cases.

    Raises:
        StopError: The budget is spent, or the endpoint cannot be used.
    """
    outcomes: dict[int, Outcome] = {}
    workers, turn = pace(variant, concurrency, runner.scorer.uses_models)

    async def run(index: int) -> None:
        outcomes[index] = await runner.run(variant, cases[index], iteration, turn)

    run_sync(work_through(iter(range(len(cases))), run, workers))
    return [outcomes[index] for index in range(len(cases))]
