"""Finding a workspace's folder, creating its files, and checking that it can be read."""

import json
import os
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from shutil import rmtree
from typing import Any

from evalkit.core.errors import InputError, WorkspaceError
from evalkit.store import parts, schema
from evalkit.store.documents import file_stem
from evalkit.store.folder import Folder

MARKER = "evalkit.json"


def locate(path: str | os.PathLike[str], read_only: bool, options: Mapping[str, Any]) -> Folder:
    """The folder at a local path or an `s3://` address."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A workspace is a folder's path or an s3:// address, not {path!r}.")
    if "://" in str(path):
        folder = _bucket(str(path).rstrip("/"), options)
    else:
        root = Path(path).expanduser().resolve()
        folder = Folder(str(root), root / ".state")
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


def create(folder: Folder) -> None:
    """Write the files of an empty workspace. The caller holds its lock."""
    draft = folder.state_dir / "draft"
    for table in schema.TABLES:
        parts.write_rows(table, [], draft)
        folder.put(draft, f"{table}/{parts.EMPTY}")
    # Last, so that a creation that was cut short is done again.
    folder.write(MARKER, json.dumps({"format": schema.FORMAT_VERSION}).encode() + b"\n")
