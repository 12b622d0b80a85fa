"""A cache that spares large metrics their join by id, which takes seconds at ten million rows.

For each file of a table it keeps a file with the newest value of one metric, row for row. It is
made from the Parquet alone, so it can be thrown away at any time.
"""

import functools
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
from filelock import FileLock

from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import parts
from evalkit.store.aligning import FIELDS, Aligner
from evalkit.store.catalog import Column
from evalkit.store.documents import file_stem
from evalkit.store.folder import Folder
from evalkit.store.jobs import Workbench
from evalkit.store.listing import Files, Listing

# Below this many values, the join takes a tenth of a second.
LEAST_VALUES = 500_000
_FOLDER, _INDEX = "aligned", "index.json"
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, LookupError)


class _Index(NamedTuple):
    """The metrics files that were read, and for each file of the table, its file of values."""

    sources: Sequence[str] = ()
    files: Mapping[str, str] = {}


class AlignedMetrics:
    """One workspace's cache, which this machine's processes share."""

    def __init__(self, folder: Folder, metrics: Listing, workbench: Workbench) -> None:
        self._folder = folder
        self._metrics = metrics
        self._workbench = workbench
        self._root = folder.state_dir / _FOLDER
        self._pruned_for: Mapping[str, Files] = {}

    def files(self, table: str, names: Sequence[str], metric: str, column: Column) -> list[Path]:
        """A metric's file for each of a table's files, or none if it must be joined by id."""
        if column.size < LEAST_VALUES:
            return []
        # With the fields, so that a release never reads files that another laid out differently.
        key = file_stem(" ".join([table, metric, *FIELDS]))
        for home in (self._folder.writers_state_dir / _FOLDER / key, self._root / key):
            index = _read(home)
            if index.sources == column.files and index.files.keys() >= set(names):
                return [home / index.files[name] for name in names]
        try:
            with self._lock():
                index = self._update(home, table, metric, names, column)
        except (OSError, duckdb.Error, pa.ArrowException):
            raise_if_interrupted()
            # The join by id needs no room on disk, and names a damaged file if that was the cause.
            return []
        return [home / index.files[name] for name in names]

    def prune(self, live: Mapping[str, Files]) -> None:
        """Remove the values of files that are gone, which another machine may have deleted from."""
        if live != self._pruned_for:
            self._pruned_for = live
            names = set[str]().union(*live.values())
            with suppress(*_DAMAGE):
                for index in self._root.glob(f"*/{_INDEX}"):
                    for name, file in json.loads(index.read_bytes())[1].items():
                        if name not in names:
                            (index.parent / Path(file).name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove everything, once any update that is under way has ended."""
        with self._lock():
            shutil.rmtree(self._root, ignore_errors=True)

    def _lock(self) -> FileLock:
        return FileLock(self._root.with_suffix(".lock"))

    def _update(
        self, home: Path, table: str, metric: str, names: Sequence[str], column: Column
    ) -> _Index:
        old = _read(home)
        # Values only ever arrive. If a file has gone without a successor, no copy can be trusted.
        accounted_for = set[str]().union(*map(self._metrics.replaces, column.files))
        trusted = old.files if accounted_for.issuperset(old.sources) else {}
        files = {name: trusted[name] for name in names if name in trusted}
        home.mkdir(parents=True, exist_ok=True)
        with self._workbench() as (db, scratch):
            aligner, draft = Aligner(db, self._folder, table, metric), scratch / "draft"
            if files and (arrived := [name for name in column.files if name not in old.sources]):
                for name in aligner.touched(list(files), arrived):
                    del files[name]
            if stale := [name for name in names if name not in files]:
                for name in aligner.write(stale, column.files, draft):
                    files[name] = parts.final_name(parts.new_stem(), draft)
                    draft.replace(home / files[name])
            index = _Index(column.files, files)
            (scratch / _INDEX).write_text(json.dumps(index))
            (scratch / _INDEX).replace(home / _INDEX)
        for path in set(home.glob("*.parquet")) - {home / name for name in files.values()}:
            path.unlink()
        return index


def _read(home: Path) -> _Index:
    """What the cache holds, less whatever is damaged."""
    with suppress(*_DAMAGE):
        sources, files = json.loads((home / _INDEX).read_bytes())
        sound = {
            name: file
            for name, file in files.items()
            if (home / file).exists() and _is_sound(home / file, (home / file).stat().st_mtime_ns)
        }
        return _Index(list(sources), sound)
    return _Index()


@functools.lru_cache(maxsize=10_000)
def _is_sound(path: Path, modified: int) -> bool:
    with path.open("rb") as file:
        return parts.is_intact(path.name, file)
