"""Case sets, each kept as a file for every change, so that two people's changes add up.

A change says of some cases, by a key that outlives their edits, that each is added, edited or
removed, and which rows it came from. A version is what the changes up to its number make.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.core.files import REFERENCE, File, to_inline
from evalkit.core.stamps import now
from evalkit.core.values import Row, to_json
from evalkit.store.documents import file_stem
from evalkit.store.listing import damaged
from evalkit.store.store import Store

CASE_SETS = "cases"


@dataclass(frozen=True)
class CaseChange:
    """One version's difference from the one before.

    Attributes:
        time: In microseconds. Where two workspaces changed one field, the later counts.
        cases: By key: `add` with a case, `edit` with some fields, or `remove`; and `sources`.
        files: The files to which the cases refer. Holding them is what lets references find them.
    """

    id: str
    version: int
    time: int
    cases: Mapping[str, Row]
    files: Collection[File] = ()

    def counts(self) -> dict[str, int]:
        """How many cases it added, edited and removed."""
        words = {"add": "added", "edit": "edited", "remove": "removed"}
        return {word: sum(part in e for e in self.cases.values()) for part, word in words.items()}


@dataclass
class KeptCase:
    """A case as of some version.

    Attributes:
        name: Its `scenario`, which no other case of the set has.
        states: The fields that it has had, the present ones last.
        sources: The table and id of each row that it came from.
    """

    name: str
    states: list[Row]
    sources: dict[tuple[str, str], None] = field(default_factory=dict)

    @property
    def fields(self) -> Row:
        """What it holds now."""
        return self.states[-1] | {"scenario": self.name}


@dataclass(frozen=True)
class CaseLog:
    """All the changes of one set, in order of time."""

    store: Store
    name: str
    changes: list[CaseChange]

    @classmethod
    def read(cls, store: Store, name: str) -> Self:
        """The set as it is now."""
        if store.documents.get(CASE_SETS, name) is None:
            known = store.documents.all(CASE_SETS)
            raise NotFoundError(f"There is no case set {name!r}. {suggest(str(name), known)}")
        ours = re.compile(rf"{file_stem(name)}-[0-9a-f]{{16}}\.json")
        with store.disk_errors():
            sizes = store.folder.sizes(CASE_SETS)
            files = {file: size for file, size in sizes.items() if ours.fullmatch(file)}
            before = _loaded.setdefault(store, {}).get(name, {})
            # Only an erasure writes a file again, and that changes its size.
            loaded = {at: before.get(at) or _load(store, at[0]) for at in files.items()}
        _loaded[store][name] = loaded
        changes = sorted(filter(None, loaded.values()), key=lambda change: (change.time, change.id))
        return cls(store, name, changes)

    @property
    def version(self) -> int:
        """The newest version's number."""
        return max((change.version for change in self.changes), default=0)

    def cases(self, version: int | None = None) -> dict[str, KeptCase]:
        """The cases of a version, by key, in the order in which they were added."""
        kept: dict[str, KeptCase] = {}
        names: set[str] = set()
        for change in self.changes:
            if version is not None and change.version > version:
                continue
            for key, entry in change.cases.items():
                if "add" in entry and key not in kept:
                    name = entry["add"]["scenario"]
                    names.add(name := f"{name}-{key[:8]}" if name in names else name)
                    kept[key] = KeptCase(name, [entry["add"]])
                elif key not in kept:
                    continue
                elif "remove" in entry:
                    names.remove(kept.pop(key).name)
                    continue
                elif "add" in entry:  # Two workspaces added it, and the first may have edited it.
                    kept[key].states.append(entry["add"] | _given(kept[key].states[-1]))
                elif "edit" in entry:
                    kept[key].states.append(kept[key].states[-1] | entry["edit"])
                kept[key].sources |= dict.fromkeys(map(tuple, entry.get("sources", ())))
        return kept

    def append(self, cases: Mapping[str, Row]) -> None:
        """Store a new version, unless it would change nothing. Call it within `changing`."""
        if cases:
            latest = max((change.time for change in self.changes), default=0)
            time = max(round(now().timestamp() * 1e6), latest + 1)  # Machines' clocks differ.
            self._write(CaseChange(os.urandom(8).hex(), self.version + 1, time, cases))
            if not self.changes:  # Last, so that a set is never seen without its cases.
                self.store.documents.put(CASE_SETS, self.name, {})

    def _write(self, change: CaseChange) -> None:
        references = dict.fromkeys(found[0] for found in REFERENCE.finditer(to_json(change.cases)))
        files = [inline for each in references if (inline := to_inline(each)) != each]
        content = {"id": change.id, "version": change.version, "time": change.time}
        # With its own copy of each file, a set outlives the rows that it came from.
        content |= {"cases": change.cases, "files": files}
        path = f"{CASE_SETS}/{file_stem(self.name)}-{change.id}.json"
        self.store.folder.write(path, to_json(content).encode())


_loaded: WeakKeyDictionary[Store, dict[str, dict[tuple[str, int], CaseChange | None]]]
_loaded = WeakKeyDictionary()


def _given(fields: Row) -> Row:
    return {name: value for name, value in fields.items() if value is not None}


def _load(store: Store, file: str) -> CaseChange | None:
    if (text := store.folder.read(path := f"{CASE_SETS}/{file}")) is None:
        return None
    try:
        content = json.loads(text)
        return CaseChange(**content | {"files": list(map(File.of, content["files"]))})
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(store.folder, path) from error


@contextmanager
def changing(store: Store, name: str, *, create: bool = False) -> Iterator[CaseLog]:
    """A set as it is now, which nobody else changes meanwhile."""
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"A case set needs a name such as 'regressions', not {name!r:.80}.")
    with store.writing(exclusive=True):
        if create and store.documents.get(CASE_SETS, name) is None:
            store.documents.delete(CASE_SETS, name)  # What a kill left of an earlier set.
            yield CaseLog(store, name, [])
        else:
            yield CaseLog.read(store, name)


def erase(store: Store, name: str, keys: Collection[str]) -> None:
    """Take some cases out of every version."""
    if store.documents.get(CASE_SETS, name) is None:
        return
    with changing(store, name) as log:
        for change in reversed(log.changes):
            kept = {key: entry for key, entry in change.cases.items() if key not in keys}
            if len(kept) < len(change.cases):
                log._write(replace(change, cases=kept))


def merge_changes(store: Store, other: Store, name: str) -> None:
    """Add the changes that only another workspace has. Our versions keep their numbers."""
    theirs = CaseLog.read(other, name)
    with changing(store, name, create=True) as ours:
        known = {change.id for change in ours.changes}
        news = sorted((c for c in theirs.changes if c.id not in known), key=lambda c: c.version)
        for number, change in enumerate(news, ours.version + 1):
            ours._write(replace(change, version=max(number, change.version)))
        if not ours.changes:
            store.documents.put(CASE_SETS, name, {})


def everything_of(log: CaseLog) -> dict[str, list[Any]]:
    """All that any version says of each case, by key."""
    found: dict[str, list[Any]] = {}
    for change in log.changes:
        for key, entry in change.cases.items():
            found.setdefault(key, []).append(entry)
    return found
