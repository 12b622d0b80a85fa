"""Running coroutines from blocking code, even inside a notebook's running event loop."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from evalkit.core.errors import EvalkitError

T = TypeVar("T")
_starting = threading.Lock()
_WIND_DOWN_SECONDS = 10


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
    outcome: Future[T] = Future()

    async def relay() -> None:
        # BaseException too: a KeyboardInterrupt raised in a task would stop the shared loop.
        try:
            outcome.set_result(await coroutine)
        except BaseException as error:
            outcome.set_exception(error)

    task = asyncio.run_coroutine_threadsafe(relay(), loop)
    try:
        return outcome.result()
    finally:
        if not outcome.done():
            task.cancel()
            with contextlib.suppress(KeyboardInterrupt):
                wait([outcome], timeout=_WIND_DOWN_SECONDS)
