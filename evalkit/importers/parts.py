"""Converted rows in scratch files, on their way to the workspace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from evalkit.importers.context import ImportContext, ImportOptions, scan
from evalkit.importers.mapping import ColumnMapping
from evalkit.store.snapshot import Snapshot
from evalkit.store.views import POSITION

MADE = "row-"  # How an id starts that evalkit made for a log.
_FEW_ROWS = 5000


@dataclass(frozen=True)
class Converted:
    """The converted rows of one table.

    Attributes:
        name: The source, as messages call it.
        path: The Parquet file.
        columns: The names of the source's columns.
        scored: Whether the rows have metrics.
        has_runs: Whether the rows may have `run_details`.
        exported: Whether evalkit wrote the source, so that nothing is to be filled in.
        read_from_bodies: Whether a format read its columns from requests and responses.
        unsure_ids: Whether the ids come from a column that nothing vouches for.
        unsure_target: Whether `target` was taken by its name from a table with no `expected`.
    """

    name: str
    path: Path
    columns: frozenset[str]
    scored: bool
    has_runs: bool
    exported: bool
    read_from_bodies: bool
    unsure_ids: bool
    unsure_target: bool

    @classmethod
    def of(cls, mapping: ColumnMapping, path: Path, options: ImportOptions) -> Self:
        """The part that holds a mapped table's rows."""
        table, fields = mapping.table, mapping.fields
        guessed_target = "target" in fields and "target" not in options.columns
        return cls(
            table.name,
            path,
            frozenset(table.columns),
            mapping.scored,
            "run_details" in mapping.side,
            table.exported,
            read_from_bodies={"response", "request_type", "success"} <= table.columns.keys(),
            unsure_ids=table.known is None and "id" in fields,
            unsure_target=table.known is None and guessed_target and "expected" not in fields,
        )


def indexes(parts: Sequence[Converted], *, exported: bool) -> str:
    """SQL for the `file_index` values of the parts that are exports, or of those that are not."""
    chosen = [index for index, part in enumerate(parts) if part.exported == exported]
    return f"({', '.join(map(str, chosen or [-1]))})"


def may_repeat(ctx: ImportContext, rows: str, columns: str) -> bool:
    """Whether two rows may be equal in some columns. If not, they need no grouping or ranking."""
    # Sorting takes half the time of count(DISTINCT), and eight bytes a row.
    hashes = np.sort(ctx.db.sql(f"SELECT hash({columns}) AS h FROM {rows}").to_arrow_table()["h"])
    return bool((hashes[1:] == hashes[:-1]).any())


def amended(
    ctx: ImportContext, paths: Sequence[Path], changes: str, columns: Mapping[str, str]
) -> str:
    """SQL for the rows of files in their order, with some dropped and some columns replaced.

    Joining or sorting whole rows would take memory for all their text.

    Args:
        ctx: The import.
        paths: Parquet files.
        changes: A query with `file_index`, `file_row_number` and `keep` for every row.
        columns: For each column to replace, the column of `changes` that replaces it if not NULL.
    """
    replaced = ", ".join(
        f"coalesce(new.{source}, old.{name}) AS {name}" for name, source in columns.items()
    )
    narrow = ctx.save(f"""SELECT keep, {", ".join(columns.values())} FROM ({changes})
        ORDER BY file_index, file_row_number""")
    return f"""SELECT old.* REPLACE ({replaced})
        FROM {scan(paths)} AS old POSITIONAL JOIN {scan([narrow])} AS new WHERE new.keep"""


def stored_among(ctx: ImportContext, now: Snapshot, table: str, rows: str) -> str | None:
    """SQL for stored rows that include all with the ids of these, or None if there are none."""
    if not now.files[table]:
        return None
    # Ids first, so that only the row groups that hold one have their text unpacked.
    found = ctx.db.execute(f"""SELECT {POSITION} FROM {now.with_positions(table)}
        SEMI JOIN {rows} USING (id) LIMIT {_FEW_ROWS}""").fetchall()
    if 0 < len(found) < _FEW_ROWS:
        return now.at_positions(table, [position for (position,) in found]).stored(table)
    return now.stored(table) if found else None


def is_made(id: str) -> str:
    """SQL for whether evalkit made a log's id, as its source had none."""
    return f"starts_with({id}, '{MADE}')"


def metadata_entries(metadata: str) -> str:
    """SQL for a list of the `key` and the JSON `value` of each entry."""
    return f"map_entries(try_cast(({metadata})::JSON AS MAP(VARCHAR, JSON)))"
