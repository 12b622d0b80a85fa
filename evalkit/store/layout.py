"""Finding a workspace's folder, creating its files, and checking that it can be read."""

import json
import os
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import InputError, WorkspaceError
from evalkit.store import parts, schema, views
from evalkit.store.documents import file_stem
from evalkit.store.folder import STATE, Folder

MARKER = "evalkit.json"
_OPENING = views.OPENING.encode()


def locate(path: str | os.PathLike[str], read_only: bool, options: Mapping[str, Any]) -> Folder:
    """The folder at a local path or an `s3://` address."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A workspace is a folder's path or an s3:// address, not {path!r}.")
    if "://" in str(path):
        folder = _bucket(str(path).rstrip("/"), options)
    else:
        root = Path(path).expanduser().resolve()
        if root.is_file():
            raise WorkspaceError(
                f"{root} is a file, and a workspace is a folder. To read the file into one: "
                f'ek.open("evals").import_logs({str(path)!r}), or import_results.'
            )
        folder = Folder(str(root), root / STATE)
        writable = folder.state_dir if folder.state_dir.exists() else root
        read_only |= (root / MARKER).exists() and not os.access(writable, os.W_OK)
    if read_only:
        # A reader still needs somewhere for its lock and its scratch files.
        folder.read_only = True
        folder.state_dir = Path(tempfile.mkdtemp(prefix="evalkit-"))
        weakref.finalize(folder, rmtree, folder.state_dir, ignore_errors=True)
    return folder


def _bucket(address: str, options: Mapping[str, Any]) -> Folder:
    if not address.startswith("s3://"):
        raise InputError(f"A workspace is a folder or an s3://bucket/prefix, not {address!r}.")
    from platformdirs import user_state_path

    from evalkit.store.bucket import Bucket, s3_settings

    settings = s3_settings(options)
    name = file_stem(f"{address} {settings['endpoint_override'] or ''}")
    state = os.environ.get("EVALKIT_STATE_DIR") or user_state_path("evalkit")
    return Bucket(address, Path(state, name), settings)


def exists(folder: Folder) -> bool:
    """Whether the folder is a workspace. One in a format that we do not know is refused."""
    if (text := folder.read(MARKER)) is None:
        return False
    try:
        is_newer = (version := json.loads(text)["format"]) > schema.FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise WorkspaceError(
            f"{folder.root}/{MARKER} is damaged. It should hold "
            f'{{"format": {schema.FORMAT_VERSION}}}, or the format of the evalkit that wrote it.'
        ) from error
    if is_newer:
        raise WorkspaceError(
            f"{folder.root} was written by a newer evalkit, in format {version}; this one reads "
            f"format {schema.FORMAT_VERSION}. Upgrade evalkit to open it."
        )
    return True


def refuse_foreign_files(folder: Folder) -> None:
    """Keep a new workspace from overwriting someone's files, or taking them for its tables."""
    foreign = [
        f"{table}/{name}"
        for table in schema.stored()
        for name in folder.sizes(table)
        if name.endswith(".parquet") and not _is_ours(folder, table, name)
    ]
    if not (folder.read("views.sql") or _OPENING).startswith(_OPENING):
        foreign.append("views.sql")
    if foreign:
        raise WorkspaceError(
            f"{folder.root} is not a workspace, and has {foreign[0]}, which a workspace would "
            f"overwrite or misread. Open a folder of its own, such as {folder.root}/evals, and "
            "import into that."
        )


def _is_ours(folder: Folder, table: str, name: str) -> bool:
    if name != parts.EMPTY:
        return name.startswith(".") or parts.NAME.fullmatch(name) is not None
    # Ours is left by a creation that was cut short. pyarrow gives its first file that name too.
    with suppress(pa.ArrowException), folder.open(f"{table}/{name}") as file:
        return bool(pq.read_metadata(file).num_rows == 0)
    return False


def create(folder: Folder) -> None:
    """Make a folder a workspace. The caller holds its lock, and flushes to add the rest."""
    folder.write(MARKER, json.dumps({"format": schema.FORMAT_VERSION}).encode() + b"\n")
