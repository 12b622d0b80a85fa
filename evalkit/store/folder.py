"""A workspace's files on a disk of this machine. Paths are relative, with forward slashes."""

import glob
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalkit.core.errors import WorkspaceError
from evalkit.core.stamps import new_id
from evalkit.store import parts, schema
from evalkit.store.engine import Connection

Sizes = dict[str, int]  # Of files, in bytes, by name.
STATE = ".state"
_MANIFEST = "paths.json"
# Windows refuses to replace or remove a file that a reader or a virus scanner has open.
_IN_USE = (5, 32)  # Its codes for "access denied" and "sharing violation".
_IN_USE_SECONDS = 5


class Folder:
    """The few things that the store does with files. `Bucket` does the same on S3."""

    advice = "Check the path, its permissions and the free space."
    is_shared = False  # Whether other machines write to it.

    def __init__(self, root: str, state_dir: Path) -> None:
        self.root = root
        self.state_dir = state_dir
        self.writers_state_dir = state_dir  # A read-only workspace gets another `state_dir`.
        self.read_only = False
        self.options: Mapping[str, Any] = {}  # What another process needs to open it too.
        self.written: set[str] = set()  # What `put` has added, until the store takes note.
        self.puts = 0  # How many files this process has put.
        # For a reader: local files that stand in for those which the writers have yet to write.
        self.overlay: dict[str, Path] = {}
        self._exclusive_pid: int | None = None  # Not a flag, which a fork would inherit.
        self._in_use: set[str] = set()  # What `discard` has yet to remove.

    def sizes(self, directory: str) -> Sizes:
        """The files directly in a directory."""
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(Path(self.root, directory)) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # One that has just gone hides no other.
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def survey(self) -> dict[str, Sizes]:
        """Every table's files, with all of a batch or none. The caller holds the lock."""
        for path in list(self._in_use):
            self.discard(path)
        outbox, hidden = Path(self.root, STATE, "outbox"), []
        if self.read_only:
            # A reader cannot finish the batch of a writer that died.
            with suppress(FileNotFoundError, PermissionError):
                if any(outbox.glob("*.parquet")):
                    hidden = json.loads((outbox / _MANIFEST).read_bytes())
        elif outbox.exists():
            for table in schema.folders():
                for file in outbox.glob(f"{table}.*"):
                    self.put(file, batch_path(file))
            _when_free(lambda: shutil.rmtree(outbox))
        tables = without({table: self.sizes(table) for table in schema.folders()}, hidden)
        for path, file in self.overlay.items():
            table, name = path.split("/")
            if table in tables:
                tables[table][name] = file.stat().st_size
        return tables

    def publish(self, batch: Path) -> None:
        """Add a folder of files named `<table>.<name>`, all or none.

        The rename is the commit: whoever surveys next moves the files in before listing any.
        """
        paths = list(map(batch_path, batch.iterdir()))
        (batch / _MANIFEST).write_text(json.dumps(paths), "utf-8")
        for path in (*batch.iterdir(), batch):
            _sync(path)
        _when_free(lambda: batch.rename(self.state_dir / "outbox"))
        _sync(self.state_dir)

    def open(self, path: str) -> pa.NativeFile:
        """A file, for reading. Raises FileNotFoundError if there is none."""
        return pa.OSFile(str(self.overlay.get(path) or Path(self.root, path)))

    def put(self, finished: Path, path: str) -> None:
        """Move a finished file from the state folder into place, atomically and durably."""
        target = Path(self.root, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        _sync(finished)
        _when_free(lambda: finished.replace(target))
        self.written.add(path)
        self.puts += 1
        _sync(target.parent)

    def touch(self, path: str) -> None:
        """Create an empty file, which a power cut may lose. The caller holds the lock."""
        (file := Path(self.root, path)).parent.mkdir(exist_ok=True)
        file.touch()

    def remove(self, path: str) -> None:
        """Remove a file, if it is still there."""
        _when_free(lambda: Path(self.root, path).unlink(missing_ok=True))

    def discard(self, path: str) -> None:
        """Remove a file that another has replaced or, if it is in use, do so at a later survey."""
        try:
            Path(self.root, path).unlink(missing_ok=True)
            self._in_use.discard(path)
        except PermissionError as error:
            if not _is_in_use(error):
                raise
            self._in_use.add(path)

    def finish_discarding(self) -> None:
        """Remove those files now, since they hold rows that have been deleted."""
        for path in list(self._in_use):
            try:
                self.remove(path)
            except PermissionError:
                raise WorkspaceError(
                    f"The rows are gone from every table, but {self.root}/{path} still holds them "
                    "and is open in some program. Close that, and the next query removes the file."
                ) from None

    def pattern(self, path: str) -> str:
        """What DuckDB must be given to read just this file: it globs even a list of names."""
        return glob.escape(str(self.overlay.get(path) or f"{self.root}/{path}"))

    def scan(self, table: str, names: Iterable[str]) -> str:
        """SQL that reads some of a table's files, in this order."""
        return parts.scan((self.pattern(f"{table}/{name}") for name in names), table)

    def no_rows(self, table: str) -> Path:
        """A local file with all of a table's columns. An older workspace may have no such file."""
        path = self.state_dir / "empty" / f"{table}-{len(schema.TABLES[table].columns)}.parquet"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            draft = path.with_name(new_id())
            draft.write_bytes(parts.no_rows(table))
            draft.replace(path)
        return path

    def attach(self, db: Connection) -> None:
        """Let a DuckDB connection read this folder, which any can."""

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep out the writers that do not share our lock, which the caller holds."""
        if self._exclusive_pid == os.getpid():
            yield
            return
        with self._keeping_writers_out():
            self._exclusive_pid = os.getpid()
            try:
                yield
            finally:
                self._exclusive_pid = None

    def writing_batch(self, stem: str) -> AbstractContextManager[Any]:
        """Tell other machines that a batch's metrics may be there without their rows."""
        return nullcontext()

    def has_unfinished_batch(self) -> bool:
        """Whether some machine has begun such a batch, and has yet to finish it."""
        return False

    def announce(self, job: str) -> AbstractContextManager[Any]:
        """Tell other machines that a job is running."""
        return nullcontext()

    def is_running_elsewhere(self, job: str) -> bool:
        """Whether another machine has announced this job."""
        return False

    def read(self, path: str) -> bytes | None:
        """A small file's content, or None if there is no such file."""
        try:
            with self.open(path) as file:
                return bytes(file.read())
        except FileNotFoundError:
            return None

    def write(self, path: str, content: bytes) -> None:
        """Create or replace a small file, atomically. The caller holds the workspace's lock."""
        draft = self.state_dir / "draft"
        draft.write_bytes(content)
        self.put(draft, path)

    def download(self, path: str, target: Path) -> None:
        """Copy a file to a local path."""
        with self.open(path) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)

    @contextmanager
    def _keeping_writers_out(self) -> Iterator[None]:
        # A reader takes the writers' lock by hand, as FileLock must be able to write to it.
        lock = Path(self.root, STATE, "lock")
        if not self.read_only or os.name == "nt" or not os.access(lock, os.R_OK):
            yield
            return
        import fcntl

        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would leave it with a fork.


def without(tables: dict[str, Sizes], paths: list[str]) -> dict[str, Sizes]:
    """Every table's files, less those of an unfinished batch."""
    return {
        table: {name: size for name, size in sizes.items() if f"{table}/{name}" not in paths}
        for table, sizes in tables.items()
    }


def batch_path(file: Path) -> str:
    """Where a file of a batch belongs."""
    return file.name.replace(".", "/", 1)


def _is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _IN_USE


def _when_free(change: Callable[[], object]) -> None:
    """Replace or remove a file, waiting a little for whoever has it open."""
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if not _is_in_use(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def _sync(path: Path) -> None:
    """Wait until a file's content, or a directory's list of names, is on disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
