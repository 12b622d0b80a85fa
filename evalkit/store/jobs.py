"""Telling work in progress from work whose process has died, by a lock that dies with it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from evalkit.store.documents import file_stem
from evalkit.store.engine import Connection

# Lends a DuckDB for bulk work, and a scratch folder.
BulkDatabase = Callable[[], AbstractContextManager[tuple[Connection, Path]]]


class Jobs:
    """The running jobs of one workspace on this machine."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextmanager
    def alive(self, token: str) -> Iterator[None]:
        """Mark a job as running. A second job with the same token waits for the first."""
        with FileLock(self._lock_file(token), thread_local=False):
            yield

    def is_alive(self, token: str) -> bool:
        """Whether a process is inside `alive(token)`."""
        return _is_held(self._lock_file(token))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder that is removed afterwards, or by `sweep` if this process dies."""
        token = os.urandom(8).hex()
        folder = self._lock_file(token).with_suffix("")
        try:
            with self.alive(token):
                folder.mkdir()
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
        finally:
            self._lock_file(token).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove the scratch folders of dead processes."""
        for folder in self._directory.glob("*/"):
            if folder.is_dir() and not _is_held(folder.with_suffix(".lock")):
                shutil.rmtree(folder, ignore_errors=True)
                folder.with_suffix(".lock").unlink(missing_ok=True)

    def find(self, pattern: str) -> list[Path]:
        """What matches a glob in the scratch folders of running jobs."""
        self.sweep()
        with suppress(FileNotFoundError):  # One ended while we looked.
            return list(self._directory.glob(f"*/{pattern}"))
        return self.find(pattern)

    def _lock_file(self, token: str) -> Path:
        return self._directory / f"{file_stem(token)}.lock"


def _is_held(lock_file: Path) -> bool:
    if not lock_file.exists():
        return False
    # The short wait outlasts another process that is only looking, as we are.
    with suppress(Timeout), FileLock(lock_file, timeout=0.02, poll_interval=0.005):
        return False
    return True
