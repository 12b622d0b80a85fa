"""Ids and times for new rows."""

import hashlib
import os
import threading
import time
from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_latest = threading.local()


def now() -> datetime:
    """The time in UTC. It never repeats or runs backwards in a thread: the newest row wins."""
    _latest.micros = max(time.time_ns() // 1000, getattr(_latest, "micros", 0) + 1)
    return EPOCH + timedelta(microseconds=_latest.micros)


def new_id() -> str:
    """An id for a log or a result. It starts with the time, so that new ids sort together."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(6).hex()}"


def new_result_id(scenario: str) -> str:
    """An id for a result. Its end traces the calls of a case that never finished to that case."""
    digest = hashlib.md5(scenario.encode(errors="replace"), usedforsecurity=False)
    return f"{new_id()}-{digest.hexdigest()[:8]}"


def new_run_id() -> str:
    """An id for a run that people can read, and that sorts by time."""
    return f"{now():%Y%m%d-%H%M%S-%f}-{os.urandom(2).hex()}"
