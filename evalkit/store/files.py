"""Images, documents and audio, each kept once as `files/<its SHA-256>` while a row refers to it."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from evalkit.core.errors import NotFoundError
from evalkit.core.files import MARK, REFERENCE, SHORTEST, File, to_references
from evalkit.store import schema
from evalkit.store.engine import Connection
from evalkit.store.folder import Folder

# In the buffer, files wait under this name too, in the transaction of the rows that refer to them.
FOLDER = "files"
_NAME = re.compile(r"[0-9a-f]{64}")
_BODIES = ("request", "response")


@functools.cache
def columns(table: str) -> list[str]:
    """A table's columns that may hold files."""
    kinds = schema.TABLES[table].columns
    return [n for n in kinds if n in (*schema.ANY_VALUE, *_BODIES) or kinds[n] == schema.JSON]


def take_out(table: str, row: dict[str, Any]) -> list[File]:
    """Put references in place of the base64 in an encoded row, and return all that it refers to."""
    found: list[File] = []
    for name in columns(table):
        text = row.get(name)
        if text and len(text) >= SHORTEST:
            is_json = name not in schema.ANY_VALUE or name in row.get("json_fields", ())
            row[name], files = to_references(text, is_json)
            found += files
    return found


def for_buffer(files: Iterable[File]) -> Iterator[dict[str, str]]:
    """Files in JSON's types. A reference to one that is nowhere to be found is just text."""
    for file in {file.sha256: file for file in files}.values():
        with suppress(NotFoundError):
            yield {"sha256": file.sha256, "base64": file.base64()}


def write_buffered(folder: Folder, waiting: Iterable[Mapping[str, str]]) -> None:
    """Store what `for_buffer` gave. The caller holds the workspace's lock."""
    for sha256, text in {file["sha256"]: file["base64"] for file in waiting}.items():
        if not has(folder, sha256):
            folder.write(f"{FOLDER}/{sha256}", base64.b64decode(text))


def write(folder: Folder, files: Iterable[File]) -> None:
    """Store those files that can be found. The caller holds the lock until their rows are in."""
    for file in files:
        if not has(folder, file.sha256):
            with suppress(NotFoundError):
                folder.write(f"{FOLDER}/{file.sha256}", file.data)


def has(folder: Folder, sha256: str) -> bool:
    """Whether a file is stored."""
    with suppress(FileNotFoundError), folder.open(f"{FOLDER}/{sha256}"):
        return True
    return False


def read(folder: Folder, sha256: str) -> bytes | None:
    """A stored file's bytes, unless it is missing or damaged."""
    data = folder.read(f"{FOLDER}/{sha256}")
    return data if data is not None and hashlib.sha256(data).hexdigest() == sha256 else None


def stored(folder: Folder) -> set[str]:
    """The hashes of the stored files."""
    return set(filter(_NAME.fullmatch, folder.sizes(FOLDER)))


def referred_to(db: Connection, rows: Mapping[str, str]) -> dict[str, File]:
    """The files, by hash, to which some rows refer. `rows` has SQL for those of each table."""
    texts = (
        f"select {name} as text from {sql} where contains({name}, '{MARK}')"
        for table, sql in rows.items()
        for name in columns(table)
    )
    if not (union := " union all ".join(texts)):
        return {}
    query = f"select distinct unnest(regexp_extract_all(text, $pattern)) from ({union})"
    found = db.execute(query, {"pattern": REFERENCE.pattern}).fetchall()
    return {file.sha256: file for (text,) in found if (file := File.of(text))}
