"""Running coroutines from blocking code, even inside a notebook's running event loop."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

from evalkit.core.errors import EvalkitError
from evalkit.core.internals import close_idle_connections, loop_set_aside

T = TypeVar("T")
_starting = threading.Lock()
_THREAD = "evalkit-loop"
_WIND_DOWN_SECONDS = 10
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
    try:
        for errand in iter(errands.get, None):
            errand()
        return outcome.result()
    except EvalkitError as error:
        raise error.with_traceback(None)  # noqa: B904  # Our frames would bury its message.
    finally:
        if not outcome.done():
            task.cancel()
            with contextlib.suppress(KeyboardInterrupt):
                wait([outcome], timeout=_WIND_DOWN_SECONDS)


def main_thread_errands() -> Errands | None:
    """In a coroutine that the main thread waits for: a queue of functions that it will call."""
    return _main_errands.get()
