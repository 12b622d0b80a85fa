"""Which of a table's files are live, and merging the small ones."""

import time
from collections.abc import Mapping
from contextlib import suppress

import duckdb
import pyarrow as pa

from evalkit.core.errors import WorkspaceError
from evalkit.store import parts
from evalkit.store.engine import connect
from evalkit.store.folder import Folder

Files = Mapping[str, int]  # Names, in order of age, with their sizes.

SMALL_BYTES = 16 << 20
# Each file costs every query about 0.15 ms.
_MERGE_AT = 16


def damaged(folder: Folder, path: str) -> WorkspaceError:
    """The error for a file that is not what was written."""
    return WorkspaceError(
        f"{folder.root}/{path} is damaged. Restore it from a backup, "
        "or move it out of the workspace to go on without its rows."
    )


class Listing:
    """One table's files. Every method needs the workspace's lock: listing is not atomic."""

    def __init__(self, folder: Folder, table: str) -> None:
        self._folder = folder
        self._table = table
        self._footers: dict[str, frozenset[str]] = {}
        self._replaced_since: dict[str, float] = {}
        self._seen: Files | None = None
        self._live: Files = {}
        self._overlapping: list[str] = []

    def live(self, *, tidy: bool) -> Files:
        """The files that hold the table's rows, each row once.

        With `tidy`, also merge small files and remove those that have been replaced.
        """
        self._list()
        if self._overlapping and not tidy:
            raise WorkspaceError(
                f"{self._folder.root} combines copies of one workspace whose files overlap. "
                "Open it once with permission to write, and evalkit will mend that."
            )
        if self._overlapping:
            self._merge(repair=True)
        if tidy and self._worth_merging():
            # Merging is a courtesy: a full disk or a damaged file must not fail other work here.
            with suppress(OSError, duckdb.Error, WorkspaceError):
                self._merge(repair=False)
        if tidy:
            self.remove_replaced(self._folder.grace_seconds)
        return self._live

    def replaces(self, name: str) -> frozenset[str]:
        """What a file that takes over this one's rows must list in its footer."""
        return self._footers.get(name, frozenset()) | {name}

    def remove_replaced(self, grace_seconds: float) -> None:
        """Remove the files that were first seen replaced at least this long ago."""
        for name, since in list(self._replaced_since.items()):
            if time.monotonic() - since >= grace_seconds:
                self._folder.remove(f"{self._table}/{name}")
                del self._replaced_since[name]

    def verify(self, name: str) -> None:
        """Raise if a file's content does not match the checksum in its name."""
        path = f"{self._table}/{name}"
        with self._folder.open(path) as file:
            if not name.endswith(f"-{parts.checksum(file)}.parquet"):
                raise damaged(self._folder, path)

    def _list(self) -> None:
        sizes = self._folder.sizes(self._table)
        if sizes == self._seen:
            return
        ours = [match for name in sorted(sizes) if (match := parts.NAME.fullmatch(name))]
        self._footers = {m.string: self._footer(m.string) for m in ours if m["merged"]}
        replaced = frozenset[str]().union(*self._footers.values())
        self._live = {m.string: sizes[m.string] for m in ours if m.string not in replaced}
        self._replaced_since = {
            name: self._replaced_since.get(name, time.monotonic())
            for name in replaced.intersection(sizes)
        }
        # Two copies of a workspace that merged the same files, and were then combined.
        merged = {name: names for name, names in self._footers.items() if name in self._live}
        self._overlapping = [
            name
            for name, names in merged.items()
            if any(other != name and not names.isdisjoint(merged[other]) for other in merged)
        ]
        self._seen = sizes

    def _footer(self, name: str) -> frozenset[str]:
        if name in self._footers:
            return self._footers[name]
        path = f"{self._table}/{name}"
        with self._folder.open(path) as file:
            try:
                return parts.read_replaces(file)
            except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
                raise damaged(self._folder, path) from error

    def _worth_merging(self) -> list[str]:
        small = [name for name, size in self._live.items() if size < SMALL_BYTES]
        if len(small) < _MERGE_AT:
            return []
        # Leave out a file that dwarfs the rest, so that a row is rewritten only a few times.
        small.sort(key=self._live.__getitem__)
        while len(small) > 2 and self._live[small[-1]] > sum(
            map(self._live.__getitem__, small[:-1])
        ):
            small.pop()
        return sorted(small)

    def _merge(self, *, repair: bool) -> None:
        with self._folder.exclusive():
            self._list()
            names = self._overlapping if repair else self._worth_merging()
            if not names:
                return
            # A merge would give damaged rows a new, valid checksum.
            for name in names:
                self.verify(name)
            source = parts.scan(self._folder.pattern(f"{self._table}/{name}") for name in names)
            replaces = frozenset[str]().union(*map(self.replaces, names))
            draft = self._folder.state_dir / "draft"
            draft.unlink(missing_ok=True)
            with connect() as db:
                self._folder.attach(db)
                select = f"select {'distinct' if repair else ''} * from {source}"
                parts.write_query(db, select, draft, replaces=replaces)
            name = parts.final_name(parts.new_stem(names), draft)
            self._folder.put(draft, f"{self._table}/{name}")
        self._list()
