"""Flushing buffered rows unasked: within seconds, and at exit."""

import atexit
import logging
import os
import threading
from collections.abc import Callable

_DELAY_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_timers: dict[Callable[[], None], threading.Timer] = {}
_running: set[threading.Thread] = set()


def flush_soon(flush: Callable[[], None], delay: float = _DELAY_SECONDS) -> None:
    """Have `flush` called shortly, unless that is already arranged."""
    arranged = _timers.get(flush)
    if arranged is None or not arranged.is_alive():  # An interrupt can keep one from starting.
        timer = _timers[flush] = threading.Timer(delay, _run, [flush])
        timer.daemon = True
        timer.start()


def _run(flush: Callable[[], None]) -> None:
    _running.add(threading.current_thread())
    _timers.pop(flush, None)
    try:
        flush()
    except Exception as error:
        # Nobody is there to catch it, and the rows are safe.
        logging.getLogger("evalkit").warning("Rows are waiting in the buffer: %s", error)
        if threading.main_thread().is_alive():
            flush_soon(flush, _RETRY_SECONDS)
    finally:
        _running.discard(threading.current_thread())


@atexit.register
def _flush_at_exit() -> None:
    for flush, timer in list(_timers.items()):
        timer.cancel()
        _run(flush)
    # A thread that is still inside DuckDB or Arrow would abort the interpreter's shutdown.
    for thread in list(_running):
        thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_timers.clear)
    os.register_at_fork(after_in_child=_running.clear)
