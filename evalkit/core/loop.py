"""Running coroutines from blocking code, even inside a notebook's running event loop."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

from evalkit.core.connections import close_idle_connections
from evalkit.core.errors import EvalkitError

T = TypeVar("T")
_starting = threading.Lock()
_WIND_DOWN_SECONDS = 10
Errands = SimpleQueue[Callable[[], None] | None]
_main_errands: ContextVar[Errands | None] = ContextVar("main_errands", default=None)


@functools.cache
def _background_loop(pid: int) -> asyncio.AbstractEventLoop:
    # One loop for the life of the process: an async client's connections belong to the loop
    # that opened them, and users keep their client from cell to cell. A fork has no threads.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="evalkit-loop", daemon=True).start()
    return loop


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end. An interrupt cancels it and lets it clean up first."""
    with _starting:
        loop = _background_loop(os.getpid())
    if threading.current_thread().name == "evalkit-loop":
        coroutine.close()
        raise EvalkitError(
            "A blocking evalkit call was made inside an async target or evaluator. "
            "Make that function a plain `def`, or use `await asyncio.to_thread(...)`."
        )
    if asyncio._get_running_loop() is not None:
        coroutine = _sharing_clients(coroutine)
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

    task = asyncio.run_coroutine_threadsafe(relay(), loop)
    try:
        for errand in iter(errands.get, None):
            errand()
        return outcome.result()
    finally:
        if not outcome.done():
            task.cancel()
            with contextlib.suppress(KeyboardInterrupt):
                wait([outcome], timeout=_WIND_DOWN_SECONDS)


async def _sharing_clients(coroutine: Coroutine[Any, Any, T]) -> T:
    # The caller has a loop of its own, and may await the same client there before and after.
    await close_idle_connections()
    try:
        return await coroutine
    finally:
        await close_idle_connections()


def main_thread_errands() -> Errands | None:
    """In a coroutine that the main thread waits for: a queue of functions that it will call."""
    return _main_errands.get()
