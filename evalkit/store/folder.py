"""Where a workspace's files live. Paths are relative to its root, with forward slashes."""

import glob
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalkit.store.engine import Connection


class Folder:
    """A workspace on a disk of this machine."""

    # How long a replaced file stays for readers that listed it. Here they just list again.
    grace_seconds = 0.0

    def __init__(self, root: str) -> None:
        self.root = root
        self.state_dir = Path(root, ".state")

    def sizes(self, directory: str) -> dict[str, int]:
        """The files directly in a directory, with their sizes in bytes."""
        try:
            with os.scandir(Path(self.root, directory)) as entries:
                return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
        except FileNotFoundError:
            return {}

    def open(self, path: str) -> pa.NativeFile:
        """A file, for reading. Raises FileNotFoundError if there is none."""
        return pa.OSFile(str(Path(self.root, path)))

    def put(self, finished: Path, path: str) -> None:
        """Move a finished file from the state folder into place, atomically and durably."""
        target = Path(self.root, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        sync(finished)
        finished.replace(target)
        sync(target.parent)

    def remove(self, path: str) -> None:
        """Remove a file, if it is still there."""
        Path(self.root, path).unlink(missing_ok=True)

    def pattern(self, path: str) -> str:
        """What DuckDB must be given to read just this file: it globs even a list of names."""
        return glob.escape(f"{self.root}/{path}")

    def attach(self, db: Connection) -> None:
        """Let a DuckDB connection read this folder."""

    def exclusive(self) -> AbstractContextManager[Any]:
        """Keep out other machines. There are none: the workspace's own lock is enough."""
        return nullcontext()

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
            shutil.copyfileobj(source, copy)


def sync(path: Path) -> None:
    """Wait until a file's content, or a directory's list of names, is on disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
