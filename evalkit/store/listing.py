"""Which of a table's files are live, and merging the small ones."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import duckdb
import pyarrow as pa

from evalkit.core.errors import WorkspaceError
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import footers, parts
from evalkit.store.engine import new_database
from evalkit.store.folder import Folder, Sizes

Files = Mapping[str, int]  # Names, in order of age, with their sizes.

# Larger files are left alone, as are most of those that a bulk write makes.
SMALL_BYTES = 4 << 20
# So are those that only look small: an agent's histories shrink forty times.
_SMALL_UNPACKED_BYTES = 12 << 20
# Each file costs every query about 0.15 ms.
_MERGE_AT = 16


def damaged(folder: Folder, path: str) -> WorkspaceError:
    """The error for a file that is not what was written."""
    return WorkspaceError(
        f"{folder.root}/{path} is damaged. Restore it from a backup, "
        "or move it out of the workspace to go on without what it holds."
    )


def update(folder: Folder, listings: Mapping[str, "Listing"]) -> None:
    """Take in what the folder holds now."""
    for table, sizes in folder.survey().items():
        listings[table].update(sizes)


def merge_small_files(folder: Folder, listings: Mapping[str, "Listing"]) -> None:
    """Merge what is worth merging, if anything is."""
    if not folder.read_only and any(listing.worth_merging() for listing in listings.values()):
        # Merging is a courtesy: a full disk or a damaged file must not fail other work here.
        try:
            _merge(folder, listings)
        except (OSError, duckdb.Error, WorkspaceError):
            raise_if_interrupted()
        update(folder, listings)


def _merge(folder: Folder, listings: Mapping[str, "Listing"]) -> None:
    batch = folder.state_dir / "merging"
    with folder.exclusive():
        update(folder, listings)  # Another machine may have been here first.
        shutil.rmtree(batch, ignore_errors=True)
        batch.mkdir()
        try:
            for listing in listings.values():
                listing.merge_into(batch)
            folder.publish(batch)
        finally:
            shutil.rmtree(batch, ignore_errors=True)


class Listing:
    """One table's files. Every method needs the workspace's lock: listing is not atomic.

    Attributes:
        live: The files that no other replaces.
        overlapping: Live files that took over the rows of one same file.
    """

    def __init__(self, folder: Folder, table: str) -> None:
        self._folder = folder
        self._table = table
        self._footers: dict[str, frozenset[str]] = {}
        self._seen: Sizes | None = None
        self.live: Files = {}
        self.overlapping: list[str] = []

    def update(self, sizes: Sizes) -> None:
        """Take in what the folder holds now, and remove the files that have been replaced."""
        if sizes == self._seen:
            return
        ours = [match for name in sorted(sizes) if (match := parts.NAME.fullmatch(name))]
        self._footers = {m.string: self._footer(m.string) for m in ours if m["merged"]}
        names = {match.string for match in ours}
        replaced = {name for name in names for footer in self._footers.values() if name in footer}
        self.live = {name: sizes[name] for name in sorted(names - replaced)}
        merged = {name: footer for name, footer in self._footers.items() if name in self.live}
        self.overlapping = [
            name
            for name, footer in merged.items()
            if any(other != name and not footer.isdisjoint(merged[other]) for other in merged)
        ]
        if not self._folder.read_only:
            for name in replaced:
                self._folder.discard(f"{self._table}/{name}")
        self._seen = sizes

    def replaces(self, name: str) -> frozenset[str]:
        """What a file that takes over this one's rows must list in its footer."""
        return self._footers.get(name, frozenset()) | {name}

    def has_replaced(self, name: str) -> bool:
        """Whether another file has taken over this one's rows."""
        return any(name in footer for footer in self._footers.values())

    def verify(self, name: str) -> None:
        """Raise if a file's content does not match the checksum in its name."""
        path = f"{self._table}/{name}"
        with self._folder.open(path) as file:
            if not parts.is_intact(name, file):
                raise damaged(self._folder, path)

    def worth_merging(self) -> list[str]:
        """The small files, once there are enough of them."""
        small = sorted((size, name) for name, size in self.live.items() if size < SMALL_BYTES)
        if len(small) >= _MERGE_AT:
            small = [(size, name) for size, name in small if not self._only_looks_small(name)]
        if len(small) < _MERGE_AT:
            return []
        # Leave out a file that dwarfs the rest, so that a row is rewritten only a few times.
        while len(small) > 2 and small[-1][0] > sum(size for size, _ in small[:-1]):
            small.pop()
        return sorted(name for _, name in small)

    def merge_into(self, batch: Path) -> None:
        """Write one file in place of those that are worth merging, if any are."""
        if not (names := self.worth_merging()):
            return
        for name in names:
            self.verify(name)  # A merge would give damaged rows a new, valid checksum.
        source = self._folder.scan(self._table, names)
        replaces = frozenset[str]().union(*map(self.replaces, names))
        draft = batch / "draft"
        # A database of its own, on one thread, so that little memory is taken and none is kept.
        with new_database() as db:
            db.execute("set threads = 1").complete()
            self._folder.attach(db)
            parts.write_query(
                db, f"from {source}", draft, replaces=replaces, row_group_mb=16, table=self._table
            )
        parts.add_to_batch(draft, batch, self._table, replaces)

    def _only_looks_small(self, name: str) -> bool:
        size = footers.unpacked_bytes(self._folder, self._table, name)
        return size is not None and size > _SMALL_UNPACKED_BYTES

    def _footer(self, name: str) -> frozenset[str]:
        if name in self._footers:
            return self._footers[name]
        path = f"{self._table}/{name}"
        with self._folder.open(path) as file:
            try:
                return parts.read_replaces(file)
            except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
                self.verify(name)
                raise
