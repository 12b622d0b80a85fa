"""Keeping rows deleted that were being scored or judged at the time."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalkit.store import deletion, doomed, parts
from evalkit.store.cache import SqliteCache
from evalkit.store.store import Store


@contextmanager
def following_deletions(store: Store) -> Iterator[None]:
    """Afterwards, remove what the block stored about rows that were deleted while it ran."""
    with store.scratch() as scratch:
        (notices := scratch / deletion.NOTICES).mkdir()
        try:
            yield
        finally:
            with store.lock():  # A deletion holds it, and must not find the folder half gone.
                received = notices.rename(scratch / "received")
            if any(received.iterdir()):
                _delete_again(store, received)


def _delete_again(store: Store, notices: Path) -> None:
    rows = parts.scan([f"{glob.escape(str(notices))}/*.parquet"])
    with deletion.planning(store) as plan:
        doomed.add_gone(plan.now, f"from {rows} where not calls_stay")
        doomed.add_calls(plan.now)
        SqliteCache(store.state_dir).forget(plan.ids())
        doomed.add_gone(plan.now, f"from {rows} where calls_stay")
        plan.carry_out()
