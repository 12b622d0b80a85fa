"""Lets DuckDB read a bucket through pyarrow, so that it need not download its own S3 extension."""

import functools
import io
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Any

import pyarrow as pa
from fsspec import AbstractFileSystem

from evalkit.core.stamps import EPOCH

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
