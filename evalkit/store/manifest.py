"""The list of a workspace's table files, by which one that has gone missing is noticed.

It is a folder with an empty file for each. Unlike one shared file, that merges in git with no
conflict, and machines that share a bucket need not take turns. An entry is written after its file
and removed after a footer has named the file, so a kill at any step leaves no false entry.
"""

from collections.abc import Mapping

from evalkit.store import parts
from evalkit.store.folder import Folder
from evalkit.store.listing import Listing, update

_FOLDER = "manifest"


def write(folder: Folder, listings: Mapping[str, Listing]) -> None:
    """Enter the live files, and strike out the replaced ones. The caller holds the lock."""
    entries = _entries(folder)
    for table, listing in listings.items():
        for name in listing.live:
            if (table, name) not in entries:
                folder.touch(_entry(table, name))
    for table, name in entries:
        if table in listings and listings[table].has_replaced(name):
            folder.remove(_entry(table, name))


def missing(folder: Folder, listings: Mapping[str, Listing]) -> list[str]:
    """The paths of the files that are gone though nothing has replaced them."""
    entries = _entries(folder)  # First, since another machine may add a file and its entry.
    update(folder, listings)
    return sorted(
        f"{table}/{name}"
        for table, name in entries
        if table in listings
        and name not in listings[table].live
        and not listings[table].has_replaced(name)
    )


def forget_missing(folder: Folder, listings: Mapping[str, Listing]) -> None:
    """Accept the loss of the missing files."""
    for path in missing(folder, listings):
        folder.remove(_entry(*path.split("/")))


def _entry(table: str, name: str) -> str:
    return f"{_FOLDER}/{table}.{name.removesuffix('.parquet')}"


def _entries(folder: Folder) -> set[tuple[str, str]]:
    split = (f"{entry}.parquet".partition(".") for entry in folder.sizes(_FOLDER))
    return {(table, name) for table, _, name in split if parts.NAME.fullmatch(name)}
