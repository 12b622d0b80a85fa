"""Calling a user's function from the event loop, within a time limit."""

import asyncio
import contextlib
import contextvars
import functools
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any

from evalkit.core.interrupts import interruptible
from evalkit.core.loop import main_thread_errands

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
        in_time, _ = await asyncio.wait([work], timeout=timeout)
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
