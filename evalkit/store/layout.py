"""Creating a workspace's folder, and checking that an existing one can be read."""

import json

from evalkit.core.errors import WorkspaceError
from evalkit.store import parts, schema
from evalkit.store.folder import Folder

MARKER = "evalkit.json"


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
