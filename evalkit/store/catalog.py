"""Which metrics exist, so that they can be shown as columns."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.metric import Definition
from evalkit.store import footers, parts, schema
from evalkit.store.engine import connect
from evalkit.store.folder import Folder
from evalkit.store.listing import Files

# Filters, summaries and evaluators give these names a meaning of their own.
_RESERVED: tuple[str, ...] = (
    "thumbs_up",
    "metadata_key",
    "metadata_value",
    "judge",
    "dataset",
    "_position",
)
_RESERVED += ("error", "feedback", "cost", "model")
_LONGEST_NAME = 200
_SPARSE_FIELDS = ("value", "label", "passed", "rating", "error", "labeller")
_REMEMBER_FROM_BYTES = 1 << 20


@dataclass
class Column:
    """A metric of one table."""

    name: str
    definitions: list[Definition] = field(default_factory=list)  # Newest first.
    absent: set[str] = field(default_factory=lambda: set(_SPARSE_FIELDS))  # NULL in every row.
    files: list[str] = field(default_factory=list)  # The metrics files that hold it, by name.
    size: int = 0  # How many values and errors they hold, replaced ones too.

    @property
    def is_pooled(self) -> bool:
        """Whether people have given it under their names, so that a row may have several."""
        return "labeller" not in self.absent

    @property
    def is_label(self) -> bool:
        return bool(self.definitions) and self.definitions[0].kind == "label"


Catalog = Mapping[str, Mapping[str, Column]]  # By stored table, then by metric.


class CatalogReader:
    """Reads each metrics file once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._entries: dict[str, list[dict[str, Any]]] = {}
        self._catalog = _combine({})

    def read(self, files: Files) -> Catalog:
        """The catalog of these live files. The caller holds the workspace's lock."""
        if files.keys() != self._entries.keys():
            entries = {
                name: self._entries.get(name) or self._describe(name, size)
                for name, size in files.items()
            }
            self._catalog, self._entries = _combine(entries), entries
        return self._catalog

    def _describe(self, name: str, size: int) -> list[dict[str, Any]]:
        # Remembered on disk, so that a new process need not scan millions of rows for a few names.
        memo = Path(self._folder.state_dir, "catalog", f"{name}.json")
        with suppress(OSError, ValueError):
            return list(json.loads(memo.read_bytes()))
        counts = ", ".join(f"count({name}) as {name}" for name in _SPARSE_FIELDS)
        is_current = footers.are_current(self._folder, "metrics", [name])
        values = parts.scan(
            [self._folder.pattern(f"metrics/{name}")], None if is_current else "metrics"
        )
        with connect() as db:
            self._folder.attach(db)
            entries: list[dict[str, Any]] = (
                db.sql(f"""
                    select row_table, metric, kind, scale_low, scale_high, evaluator,
                        coalesce(higher_is_better, true) as higher_is_better,
                        epoch_us(max(created_at)) as newest, {counts}
                    from {values} group by all""")
                .to_arrow_table()
                .to_pylist()
            )
        if size >= _REMEMBER_FROM_BYTES:
            with suppress(OSError):
                memo.parent.mkdir(exist_ok=True)
                memo.write_text(json.dumps(entries), "utf-8")
        return entries


def _combine(files: Mapping[str, list[dict[str, Any]]]) -> Catalog:
    entries = [(file, entry) for file in files for entry in files[file]]
    catalog: dict[str, dict[str, Column]] = {table: {} for table in schema.SOURCES.values()}
    for file, entry in sorted(entries, key=lambda pair: -pair[1]["newest"]):
        name = entry["metric"]
        column = catalog[entry["row_table"]].setdefault(name, Column(name))
        column.absent -= {sparse for sparse in _SPARSE_FIELDS if entry.get(sparse)}
        column.files = sorted({*column.files, file})
        column.size += entry["value"] + entry["label"] + entry["error"]
        if entry["value"] or entry["label"]:
            definition = Definition(**{key: entry[key] for key in Definition.__annotations__})
            if definition not in column.definitions:
                column.definitions.append(definition)
    return {table: _distinct_names(columns) for table, columns in catalog.items()}


def _distinct_names(columns: Mapping[str, Column]) -> dict[str, Column]:
    # Writes refuse `Score` beside `score`, but two processes can race. SQL would confuse the two.
    taken: set[str] = set()
    for metric in sorted(columns, reverse=True):
        while columns[metric].name.lower() in taken:
            columns[metric].name += "_"
        taken.add(columns[metric].name.lower())
    return dict(sorted(columns.items()))


def check_names(names: Iterable[str], table: str, existing: Iterable[str]) -> None:
    """Refuse metric names that could not be columns of this stored table."""
    columns = {name.lower() for name in (*schema.TABLES[table].reserved, *_RESERVED)}
    metrics = {name.lower(): name for name in existing}
    for name in names:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"{name!r} cannot name a metric. Give it a name of visible text.")
        if len(name) > _LONGEST_NAME:
            raise InputError(f"A metric's name may have {_LONGEST_NAME} characters: {name[:40]!r}…")
        if name.lower() in columns:
            raise InputError(
                f"A metric cannot be called {name!r}: evalkit has a column {name.lower()!r}, and "
                "column names ignore letter case. Give it another name."
            )
        if metrics.setdefault(name.lower(), name) != name:
            raise InputError(
                f"A metric cannot be called {name!r} beside {metrics[name.lower()]!r}: column "
                "names ignore letter case. Spell it the same way, or give it another name."
            )
