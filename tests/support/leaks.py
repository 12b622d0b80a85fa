"""Searching every byte of a workspace, also where a file is compressed."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq


def holders(ws, secret="SECRET"):
    """The top folders that have a secret in some file, or in its name.

    SQLite does not compress, so its raw bytes show its rows, free pages and write-ahead log.
    """

    def content(file):
        raw = file.name.upper().encode() + file.read_bytes()
        if raw[len(file.name) :].startswith(b"PAR1"):
            return raw + str(pq.read_table(file).to_pylist()).encode()
        return raw

    with ws._store.lock():
        files = [file for file in Path(ws.path).rglob("*") if file.is_file()]
        found = [f for f in files if secret.encode() in content(f)]
    return {file.relative_to(ws.path).parts[0] for file in found}


def combine(source, target):
    """What a git merge does, or an rsync of all but the state."""
    source.flush()
    shutil.copytree(
        source.path, target.path, ignore=shutil.ignore_patterns(".state"), dirs_exist_ok=True
    )
