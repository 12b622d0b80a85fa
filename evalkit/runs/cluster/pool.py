"""A worker on each of the cluster's CPUs, for the length of one call."""

import asyncio
import contextlib
import contextvars
import itertools
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evalkit.core.concurrency import run_sync
from evalkit.core.errors import ClusterError, describe
from evalkit.core.files import sources
from evalkit.models.caller import LocalCaller
from evalkit.runs.cluster.calls import RemoteFiles, WorkerCalls
from evalkit.runs.cluster.link import DRIVER, Channel, Dispatcher
from evalkit.runs.cluster.mailbox import Mailbox
from evalkit.runs.cluster.packing import Package, pack
from evalkit.store.engine import connect

# The actor that does jobs

Work = Callable[[Any], Awaitable[Any]]


class Worker:
    """One CPU's process. It is new for each call, so no module in it is out of date."""

    def serve(self, mailbox: Any, name: str, package: Package) -> None:
        """Do the driver's jobs until killed.

        Plain functions get the main thread, as they do locally: only there do alarms work.
        """
        connect().execute("set threads = 1")
        broken: Future[None] = Future()
        post = Dispatcher(mailbox, name, broken.set_exception)
        link = post.link(DRIVER)
        self._files = RemoteFiles(link)  # `sources` holds it only weakly.
        sources.add(self._files)
        run_sync(_serve(package.unpack(link), post, link, broken))


async def _serve(work: Work, post: Dispatcher, link: Channel, broken: Future[None]) -> None:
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


# A worker on each of the cluster's CPUs, for the length of one call

_TRIES = 4
# Long enough to learn that the other workers of a node are lost too.
_RETRY_SECONDS = 1
_PATIENCE_SECONDS = 30
_STOP_SECONDS = 3
_NEEDS = (
    "Every node needs this version of evalkit, and the modules that your functions import. Send "
    "your own with ray.init(runtime_env={'working_dir': '.'})."
)


class _WorkerLostError(Exception):
    """A worker's process or node has gone."""


def worker_count(*limits: int | None) -> int:
    """One for each CPU, within the limits that are given. An empty cluster may yet grow."""
    cpus = int(ray.cluster_resources().get("CPU", 0))
    return max(1, min(limit for limit in (cpus, *limits) if limit is not None))


class Pool:
    """Hands jobs to workers as they become free, inside `async with`.

    Args:
        work: What a worker does with a job.
        caller: The budget and the cache behind the one that `work` holds.
        workers: How many to start. Each joins when it is ready.
        slots: How many jobs one works on at once.
        calls: How many calls one may have in flight to a model.
        variables: Environment variables that they need.

    Raises:
        InputError: If the work cannot be sent.
    """

    def __init__(
        self,
        work: Work,
        caller: LocalCaller,
        *,
        workers: int,
        slots: int,
        calls: int,
        variables: tuple[str, ...] = (),
    ) -> None:
        self.capacity = workers * slots
        self._package, self._stores = pack(work, calls, variables)
        self._caller = caller
        self._workers = workers
        self._slots = slots
        self._names = map(str, itertools.count())
        self._ready: set[Channel] = set()
        self._free: asyncio.Queue[Channel] = asyncio.Queue()
        self._failure: ClusterError | None = None

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        # On the driver's node, whose death would end the call in any case.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._mailbox = _start(
            Mailbox, num_cpus=0, scheduling_strategy=here, max_concurrency=3 * self._workers + 1000
        )

        def broken(error: Exception) -> None:
            message = f"The link to Ray's workers broke. {describe(error)}"
            loop.call_soon_threadsafe(self._fail, message)

        self._post = Dispatcher(self._mailbox, DRIVER, broken)
        self._post.open()
        package = ray.put(self._package)
        self._keepers = [loop.create_task(self._keep_worker(package)) for _ in range(self._workers)]
        self._reminder = loop.call_later(_PATIENCE_SECONDS, self._say_if_waiting)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reminder.cancel()
        try:
            # A worker's answer comes after all of its logs.
            stops = [asyncio.wrap_future(link.ask("stop")) for link in self._ready]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await asyncio.gather(*stops, return_exceptions=True)
        finally:
            for keeper in self._keepers:
                keeper.cancel()
            await asyncio.wait(self._keepers)
            self._post.close()
            ray.kill(self._mailbox)

    async def do(self, job: Any) -> Any:
        """What one worker made of a job. If that one is lost, the job goes to another."""
        for _ in range(_TRIES):
            while (link := await self._free.get()).closed and not self._failure:
                pass
            try:
                if self._failure:
                    raise self._failure
                return await asyncio.wrap_future(link.ask("do", job))
            except _WorkerLostError as error:
                cause = error
            finally:
                self._free.put_nowait(link)
            await asyncio.sleep(_RETRY_SECONDS)
        raise ClusterError(
            f"{_TRIES} workers in turn died on the same job. A target or an evaluator may crash "
            f"its process, or run out of memory. What has finished is kept. Ray says: {cause}"
        )

    async def _keep_worker(self, package: Any) -> None:
        """Keep one worker going, by starting another whenever it is lost."""
        false_starts = 0
        while false_starts < _TRIES:
            was_ready, error = await self._run_worker(package)
            if isinstance(error, RayTaskError):
                self._fail(f"A worker cannot do the work. {describe(error.cause)}. {_NEEDS}")
                return
            false_starts = 0 if was_ready else false_starts + 1
        self._fail(f"Ray cannot start a worker. {_NEEDS} Ray says: {error}")

    async def _run_worker(self, package: Any) -> tuple[bool, BaseException | None]:
        """Start a worker and wait for its end. Return whether it got ready, and why it ended."""
        name = next(self._names)
        link = self._post.link(name)
        link.handler = WorkerCalls(self._caller, self._stores)
        actor = _start(Worker, num_cpus=1)
        greeting = asyncio.wrap_future(link.ask("greet"))
        greeting.add_done_callback(lambda done: None if done.exception() else self._admit(link))
        error = None
        try:
            await actor.serve.remote(self._mailbox, name, package)
        except RayError as ending:
            error = ending
        finally:
            ray.kill(actor)  # One that is only out of reach must not go on spending.
            with link.lock:
                link.close(_WorkerLostError(str(error)))
                link.handler.close()
            was_ready = link in self._ready
            self._ready.discard(link)
        return was_ready, error

    def _admit(self, link: Channel) -> None:
        self._ready.add(link)
        for _ in range(self._slots):
            self._free.put_nowait(link)

    def _fail(self, message: str) -> None:
        self._failure = self._failure or ClusterError(message)
        for link in self._ready:
            link.close(self._failure)
        self._free.put_nowait(Channel(lambda _: None))  # It wakes each job that waits, in turn.

    def _say_if_waiting(self) -> None:
        if not self._ready:
            print("Waiting for a free CPU on the Ray cluster. See `ray status`.", file=sys.stderr)


def _start(actor_class: type, **options: Any) -> Any:
    return ray.remote(actor_class).options(**options).remote()
