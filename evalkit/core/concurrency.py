"""Blocking code, coroutines and users' functions, each called from the others."""

import asyncio
import contextlib
import contextvars
import functools
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from evalkit.core.errors import BudgetError, EvalkitError
from evalkit.core.internals import close_idle_connections, loop_set_aside
from evalkit.core.interrupts import interruptible
from evalkit.core.progress import watcher

# Running coroutines from blocking code, even inside a notebook's running event loop

T = TypeVar("T")
_starting = threading.Lock()
_THREAD = "evalkit-loop"
_WIND_DOWN_SECONDS = 10
# On Windows an interrupt wakes no waiting thread, so the main thread waits in steps this long.
_STEP_SECONDS = 0.1
Errands = SimpleQueue[Callable[[], None] | None]
_main_errands: ContextVar[Errands | None] = ContextVar("main_errands", default=None)


def _background_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    # One loop for the life of the process: an async client's connections belong to the loop
    # that opened them, and users keep their client from cell to cell. A fork has no threads.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end. An interrupt cancels it and lets it clean up first."""
    if threading.current_thread().name == _THREAD:
        coroutine.close()
        raise EvalkitError(
            "A blocking evalkit call was made inside an async target or evaluator. "
            "Make that function a plain `def`, or use `await asyncio.to_thread(...)`."
        )
    with outside_callers_loop():
        return _run(coroutine)


@contextlib.contextmanager
def outside_callers_loop() -> Iterator[None]:
    """Set aside the event loop of a caller, such as a notebook, that waits for us.

    That loop stands still until the cell ends, but would make `asyncio.run` refuse in the user's
    functions. And the user may await one client both there and on our loop.
    """
    paused = running_loop()
    if paused is None or threading.current_thread().name == _THREAD:
        yield
        return
    _free_clients()
    try:
        with loop_set_aside(paused):
            yield
    finally:
        _free_clients()


def running_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that runs in this thread, if one does."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _free_clients() -> None:
    closing = asyncio.run_coroutine_threadsafe(close_idle_connections(), _background_loop())
    wait([closing], timeout=_WIND_DOWN_SECONDS)


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    outcome: Future[T] = Future()
    errands: Errands = SimpleQueue()
    on_main_thread = threading.current_thread() is threading.main_thread()
    outcome.add_done_callback(lambda _: errands.put(None))

    async def relay() -> None:
        _main_errands.set(errands if on_main_thread else None)
        # BaseException too: a KeyboardInterrupt raised in a task would stop the shared loop.
        try:
            outcome.set_result(await coroutine)
        except BaseException as error:
            outcome.set_exception(error)

    task = asyncio.run_coroutine_threadsafe(relay(), _background_loop())
    if watching := watcher.get():
        watching.stop.add_done_callback(lambda _: errands.put(watching.interrupt_if_stopped))
    try:
        for errand in iter(lambda: _next_errand(errands), None):
            errand()
        return outcome.result()
    except EvalkitError as error:
        raise error.with_traceback(None)  # noqa: B904  # Our frames would bury its message.
    finally:
        if not outcome.done():
            task.cancel()
            with contextlib.suppress(KeyboardInterrupt):
                wait([outcome], timeout=_WIND_DOWN_SECONDS)


def _next_errand(errands: Errands) -> Callable[[], None] | None:
    while True:
        with contextlib.suppress(Empty):
            return errands.get(timeout=_STEP_SECONDS)


def result_of(future: Future[T]) -> T:
    """Wait for a future in a way that can be interrupted on every system."""
    while not future.done():
        wait([future], timeout=_STEP_SECONDS)
    return future.result()


def main_thread_errands() -> Errands | None:
    """In a coroutine that the main thread waits for: a queue of functions that it will call."""
    return _main_errands.get()


# Calling a user's function from the event loop, within a time limit

# A value, or an error. Errors travel as values, since an asyncio future cannot hold every kind.
Ending = tuple[Any, BaseException | None]
# How long a function may take to clean up once it has been told to stop.
_GRACE_SECONDS = 1


class Overdue(BaseException):
    """A function's time is up. An `except Exception` inside it cannot swallow this."""


async def in_main_thread(function: Callable[[], Any], timeout: float | None) -> Any:
    """Call a function on the main thread, if that waits for us and can be interrupted.

    There it finds its SQLite connections and thread-local state, and Ctrl-C and pdb reach it.
    Otherwise this is `in_thread`.

    Raises:
        Overdue: If it took longer than `timeout` seconds.
    """
    errands = main_thread_errands()
    if errands is None or not hasattr(signal, "SIGALRM"):
        return await in_thread(function, timeout)

    @interruptible  # Or a function that uses DuckDB would pass an interrupt off as its error.
    def limited() -> Any:
        with _alarm(timeout):
            return function()

    return await _ended(_hand_over(limited, errands.put), None)


async def in_thread(function: Callable[[], Any], timeout: float | None = None) -> Any:
    """Call a function on another thread. If the wait ends early, the call is left to itself.

    Raises:
        Overdue: If it took longer than `timeout` seconds.
    """
    return await _ended(_hand_over(function, _pool(os.getpid()).submit), timeout)


async def in_task(awaitable: Awaitable[Any], timeout: float | None) -> Any:
    """Await something in a task of its own, so that what it makes of a cancellation stays there.

    Raises:
        Overdue: If it took longer than `timeout` seconds.
    """

    async def job() -> Ending:
        try:
            return await awaitable, None
        except BaseException as error:
            return None, error

    return await _ended(asyncio.create_task(job()), timeout)


def _hand_over(
    function: Callable[[], Any], submit: Callable[[Callable[[], None]], None]
) -> "asyncio.Future[Ending]":
    context = contextvars.copy_context()
    done: Future[Ending] = Future()

    def job() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result((context.run(function), None))
            except BaseException as error:
                done.set_result((None, error))

    submit(job)
    return asyncio.wrap_future(done)


async def _ended(work: "asyncio.Future[Ending]", timeout: float | None) -> Any:
    try:
        if isinstance(work, asyncio.Task):  # One that never waits is done after a turn of the loop.
            started = time.monotonic()
            await asyncio.sleep(0)
            timeout = timeout and timeout - (time.monotonic() - started)
        in_time = work.done() or (await asyncio.wait([work], timeout=timeout))[0]
    finally:
        if work.cancel():
            await asyncio.wait([work], timeout=_GRACE_SECONDS)
    if not in_time:
        raise Overdue
    value, error = work.result()
    if isinstance(error, asyncio.CancelledError):
        # It is the function's own failure, so it becomes the namesake that is a plain Exception.
        raise CancelledError(*error.args) from error
    if error is not None:
        raise error
    return value


class _Pool:
    """As many daemon threads as are needed. `ThreadPoolExecutor` waits at exit for a hung one."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="evalkit-worker", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._jobs.get()()
            self._idle.release()


@functools.cache
def _pool(pid: int) -> _Pool:
    return _Pool()  # One for each process, since a fork has no threads.


@contextlib.contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return

    def ring(*_: object) -> None:
        raise Overdue

    started = time.monotonic()
    earlier_handler = signal.signal(signal.SIGALRM, ring)
    earlier_delay, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _GRACE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier_handler)
        if earlier_delay:  # Someone else's alarm, such as pytest-timeout's, runs on.
            left = max(earlier_delay - (time.monotonic() - started), 1e-6)
            signal.setitimer(signal.ITIMER_REAL, left, interval)
    if time.monotonic() - started >= seconds:  # It caught even this, with a bare `except`.
        raise Overdue


# Working through jobs in order, a few at a time


async def work_through(jobs: Iterator[T], do: Callable[[T], Awaitable[None]], workers: int) -> None:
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
