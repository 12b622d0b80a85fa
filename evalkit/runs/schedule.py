"""Working through jobs in order, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from evalkit.models.caller import DEFAULT_CONCURRENCY
from evalkit.models.errors import BudgetError
from evalkit.runs.variants import Variant

Job = TypeVar("Job")


async def work_through(
    jobs: Iterator[Job], do: Callable[[Job], Awaitable[None]], workers: int
) -> None:
    """Start each job in order, with at most `workers` under way, and raise the first error.

    An error cancels the jobs under way, unless it is the budget's: then they finish, since their
    calls are paid for.
    """
    errors: list[BaseException] = []

    def abort(error: BaseException) -> None:
        if all(isinstance(earlier, BudgetError) for earlier in errors):
            errors.insert(0, error)
            for task in set(tasks) - {asyncio.current_task()}:
                task.cancel()

    async def worker() -> None:
        try:
            while not errors and (job := next(jobs, None)) is not None:
                await do(job)
                # A job served from the cache never waits, and would keep out an interrupt.
                await asyncio.sleep(0)
        except BudgetError as error:
            errors.append(error)
        except BaseException as error:  # A KeyboardInterrupt that left a task would end the loop.
            abort(error)

    tasks = [asyncio.create_task(worker()) for _ in range(workers)]
    try:
        await asyncio.wait(tasks)
    except asyncio.CancelledError as error:
        abort(error)
        await asyncio.wait(tasks)
    if errors:
        raise errors[0]


def pace(
    variant: Variant, concurrency: int | None, judged: bool
) -> tuple[int, asyncio.Lock | None]:
    """How many cases to have under way, and the lock for a target that takes one at a time.

    A plain function may not be safe in threads. Its judges still work side by side.
    """
    one_at_a_time = variant.target is not None and not variant.target.is_async
    if one_at_a_time and concurrency in (None, 1):
        return DEFAULT_CONCURRENCY if judged and concurrency is None else 1, asyncio.Lock()
    return concurrency or DEFAULT_CONCURRENCY, None
