"""A workspace's files on S3, shared by several machines that each have their own buffer.

A flush needs no agreement: its names are unique. Whatever replaces files or checks for duplicates
holds a lease, and publishes through `batch.json`, which hides a batch until all of it is there.
"""

import contextlib
import functools
import io
import json
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from filelock import FileLock
from fsspec import AbstractFileSystem
from pyarrow import fs

from evalkit.core.errors import InputError
from evalkit.core.stamps import EPOCH, now
from evalkit.store import schema
from evalkit.store.engine import Connection
from evalkit.store.folder import Folder, Sizes, batch_path, without

_BATCH = ".shared/batch.json"
_LEASES = ".shared/leases"
_MACHINE = "machine"
_FLUSHES = ".shared/flushes"
_JOBS = ".shared/jobs"
# A machine that has not renewed a lease or a job for this long counts as dead.
EXPIRY = timedelta(seconds=60)
_attaching = threading.Lock()


def s3_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of pyarrow's client, which finds credentials as AWS's own tools do."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    defaults = {"connect_timeout": 5, "request_timeout": 30, "endpoint_override": endpoint}
    return defaults | dict(options)


class _Client(NamedTuple):
    filesystem: fs.S3FileSystem
    reader: "BucketReader"


class Bucket(Folder):
    """The folder `s3://bucket/prefix`."""

    advice = (
        "Check that the bucket exists, that the store can be reached (AWS_ENDPOINT_URL, "
        "AWS_REGION), and the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE)."
    )
    is_shared = True

    def __init__(self, root: str, state_dir: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(root, state_dir)
        self.options = settings
        self._prefix = root.removeprefix("s3://")
        # DuckDB picks a filesystem by scheme, and two workspaces may need two sets of credentials.
        self._scheme = f"evalkit{os.urandom(6).hex()}"
        self._clients: dict[int, _Client] = {}
        try:
            self._client()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"storage_options takes arguments of pyarrow.fs.S3FileSystem: {error}"
            ) from None

    def sizes(self, directory: str) -> Sizes:
        return {entry.base_name: entry.size for entry in self._entries(directory)}

    def survey(self) -> dict[str, Sizes]:
        while True:
            batch = self.read(_BATCH)
            # The reverse of the order of writing, so that no row is seen without its metrics.
            tables = {table: self.sizes(table) for table in reversed(schema.folders())}
            if self.read(_BATCH) == batch:
                return without(tables, _hidden(batch))

    def publish(self, batch: Path) -> None:
        files = list(batch.iterdir())
        self._hide(list(map(batch_path, files)))
        for file in files:
            self.put(file, batch_path(file))
        self._hide([])

    def open(self, path: str) -> pa.NativeFile:
        return self._client().filesystem.open_input_file(f"{self._prefix}/{path}")

    def read(self, path: str) -> bytes | None:
        # pyarrow asks for a size and then for that many bytes, and the file can change between.
        for _ in range(5):
            try:
                content = super().read(path)
                if content is None or len(content) == self._info(path).size:
                    return content
            except OSError:
                self._info(path)  # Raises too, if the fault is the store's.
        return super().read(path)

    def put(self, finished: Path, path: str) -> None:
        self._upload(finished, path)
        self.puts += 1
        finished.unlink()

    def touch(self, path: str) -> None:
        self.write(path, b"")

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._client().filesystem.delete_file(f"{self._prefix}/{path}")

    def discard(self, path: str) -> None:
        self.remove(path)

    def pattern(self, path: str) -> str:
        return f"{self._scheme}://{path}"

    def attach(self, db: Connection) -> None:
        with _attaching:
            if not db.filesystem_is_registered(self._scheme):
                db.register_filesystem(self._client().reader)

    @contextlib.contextmanager
    def writing_batch(self, stem: str) -> Iterator[None]:
        self.touch(f"{_FLUSHES}/{stem}")
        yield
        self.remove(f"{_FLUSHES}/{stem}")  # Not after an error: the next flush finishes the batch.

    def has_unfinished_batch(self) -> bool:
        return bool(self.sizes(_FLUSHES))

    @contextlib.contextmanager
    def announce(self, job: str) -> Iterator[None]:
        with self._renewing(f"{_JOBS}/{job}"):
            with contextlib.suppress(OSError):  # The job itself can do without the network.
                self._sign(f"{_JOBS}/{job}")
            yield

    def is_running_elsewhere(self, job: str) -> bool:
        if self.read(f"{_JOBS}/{job}") in (None, self._machine().encode()):
            return False
        renewed = self._info(f"{_JOBS}/{job}").mtime
        return renewed is not None and bool(now() - renewed < EXPIRY)

    @contextlib.contextmanager
    def _keeping_writers_out(self) -> Iterator[None]:
        """Hold the lease. The caller holds this machine's lock, so one lease a machine will do."""
        if self.read_only:
            yield
            return
        lease = f"{_LEASES}/{self._machine()}"
        with self._renewing(lease):  # From the start, so that an interrupt leaves no lease behind.
            while not self._try_lease(lease):
                time.sleep(random.uniform(0.05, 0.5))
            self._roll_back()
            yield

    def _try_lease(self, lease: str) -> bool:
        # Write, then list: S3 lists what has been written, so of two rivals at least one sees both.
        self._sign(lease)
        renewed = {entry.base_name: entry.mtime for entry in self._entries(_LEASES)}
        ours = renewed.pop(self._machine())  # The server's clock, which all machines share.
        if all(ours - theirs > EXPIRY for theirs in renewed.values()):
            return True
        self.remove(lease)
        return False

    @contextlib.contextmanager
    def _renewing(self, path: str) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while not done.wait(EXPIRY.total_seconds() / 6):
                with contextlib.suppress(OSError):
                    self._sign(path)

        thread = threading.Thread(target=renew, daemon=True)
        try:
            thread.start()
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()
            with contextlib.suppress(OSError):  # It expires by itself.
                self.remove(path)

    def _roll_back(self) -> None:
        """Remove the files of a batch whose publisher died."""
        if unfinished := _hidden(self.read(_BATCH)):
            for path in unfinished:
                self.remove(path)
            self._hide([])

    def _hide(self, paths: list[str]) -> None:
        # The random part tells a reader that a batch landed while it was listing.
        self.write(_BATCH, json.dumps({"id": os.urandom(8).hex(), "hidden": paths}).encode())

    def _client(self) -> _Client:
        # By process: a fork that used its parent's connections would read its parent's replies.
        if (pid := os.getpid()) not in self._clients:
            reader = BucketReader(self._scheme, self.open)
            self._clients.setdefault(pid, _Client(fs.S3FileSystem(**self.options), reader))
        return self._clients[pid]

    def _machine(self) -> str:
        # Not the host's name: containers repeat those, and two users of one host share no lock.
        marker = self.state_dir / _MACHINE
        with FileLock(marker.with_suffix(".lock")):
            if not marker.exists() or not marker.read_text("utf-8"):
                marker.write_text(os.urandom(8).hex(), "utf-8")
            return marker.read_text("utf-8")

    def _sign(self, path: str) -> None:
        """Write this machine's name to a file, which needs no lock."""
        self._machine()
        self._upload(self.state_dir / _MACHINE, path)

    def _upload(self, file: Path, path: str) -> None:
        # In one native call, which no interrupt can split. A stream publishes whatever it has been
        # given when it is closed or dropped, so one that Python held could leave half a file.
        fs.copy_files(
            str(file.absolute()),
            f"{self._prefix}/{path}",
            source_filesystem=fs.LocalFileSystem(),
            destination_filesystem=self._client().filesystem,
            chunk_size=8 << 20,
            use_threads=False,
        )

    def _info(self, path: str) -> fs.FileInfo:
        return self._client().filesystem.get_file_info(f"{self._prefix}/{path}")

    def _entries(self, directory: str) -> list[fs.FileInfo]:
        selector = fs.FileSelector(f"{self._prefix}/{directory}", allow_not_found=True)
        return [
            entry for entry in self._client().filesystem.get_file_info(selector) if entry.is_file
        ]


def _hidden(batch: bytes | None) -> list[str]:
    return list(json.loads(batch)["hidden"]) if batch else []


# A file this small costs less to fetch once, whole, than to ask for in parts.
_WHOLE_BYTES = 512 << 10


class BucketReader(AbstractFileSystem):  # type: ignore[misc]
    """Files that never change, so that nothing need be asked twice.

    fsspec's own wrapper makes ten requests before each file's first byte, in every query.
    """

    cachable = False

    def __init__(self, scheme: str, open_file: Callable[[str], pa.NativeFile]) -> None:
        super().__init__()
        self.protocol = scheme

        @functools.lru_cache(maxsize=256)
        def fetch(address: str) -> pa.NativeFile:
            file = open_file(address.removeprefix(f"{scheme}://"))
            return file if file.size() > _WHOLE_BYTES else pa.BufferReader(file.read_buffer())

        self._fetch = fetch

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def glob(self, path: str, **_: Any) -> list[str]:
        return [path]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._fetch(path).size()}

    def modified(self, path: str) -> datetime:
        return EPOCH

    def _open(self, path: str, *_: Any, **__: Any) -> io.RawIOBase:
        return _Handle(self._fetch(path))


class _Handle(io.RawIOBase):
    """DuckDB's threads share a handle and seek before each read, so each has its own place."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file
        self._place = threading.local()

    def tell(self) -> int:
        return getattr(self._place, "offset", 0)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._place.offset = offset + (0, self.tell(), self._file.size())[whence]
        return self.tell()

    def read(self, size: int = -1, /) -> bytes:
        data: bytes = self._file.read_at(size if size >= 0 else self._file.size(), self.tell())
        self.seek(len(data), io.SEEK_CUR)
        return data
