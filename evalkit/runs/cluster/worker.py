"""The actor that does jobs."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from evalkit.core.loop import run_sync
from evalkit.runs.cluster.link import DRIVER, Link, Post
from evalkit.runs.cluster.packing import Package
from evalkit.store.engine import connect

Work = Callable[[Any], Awaitable[Any]]


class Worker:
    """One CPU's process. It is new for each call, so no module in it is out of date."""

    def serve(self, mailbox: Any, name: str, package: Package) -> None:
        """Do the driver's jobs until killed.

        Plain functions get the main thread, as they do locally: only there do alarms work.
        """
        connect().execute("set threads = 1")
        broken: Future[None] = Future()
        post = Post(mailbox, name, broken.set_exception)
        link = post.link(DRIVER)
        run_sync(_serve(package.unpack(link), post, link, broken))


async def _serve(work: Work, post: Post, link: Link, broken: Future[None]) -> None:
    link.handler = _Jobs(work)
    post.open()
    await asyncio.wrap_future(broken)


class _Jobs:
    """What the driver may ask of a worker."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # It holds the way to the main thread.
        self._serving = asyncio.current_task()
        self._tasks: set[asyncio.Task[Any]] = set()  # The loop holds them only weakly.

    def greet(self) -> None:
        """Answer, to show that jobs may come."""

    def do(self, job: Any) -> Future[Any]:
        """Start a job."""
        outcome: Future[Any] = Future()

        async def attempt() -> None:
            try:
                outcome.set_result(await self._work(job))
            except BaseException as error:  # A KeyboardInterrupt would end the loop.
                outcome.set_exception(error)

        def start() -> None:
            task = self._loop.create_task(attempt())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(start, context=self._context)
        return outcome

    def stop(self) -> Future[None]:
        """Cancel all that is under way, so that the calls in flight are logged."""

        async def cancel() -> None:
            # Not just the jobs' own: one on the main thread starts tasks for its calls.
            others = asyncio.all_tasks() - {self._serving, asyncio.current_task()}
            if tasks := {task for task in others if task.cancel()}:
                await asyncio.wait(tasks)

        return asyncio.run_coroutine_threadsafe(cancel(), self._loop)
