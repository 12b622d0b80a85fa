"""Cases as a file, which `read_cases` reads back as the same cases."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.files import to_inline
from evalkit.core.values import Row, to_json, to_text
from evalkit.importers.export import open_text, write_csv, write_sheet, write_whole
from evalkit.importers.files import PathLike, suffix
from evalkit.store import schema


def export_cases(cases: Sequence[Row], columns: Sequence[str], path: PathLike) -> Path:
    """Write cases in the format that the path's ending names, whole or not at all."""

    def write(draft: Path) -> None:
        kind = suffix(draft)
        if kind in (".jsonl", ".ndjson"):
            with open_text(draft, "utf-8") as file:
                for case in cases:
                    given = {name: case[name] for name in columns if is_given(case, name)}
                    file.write(to_inline(to_json(given)) + "\n")
            return
        header, grid = [*columns, "json_fields"], [_cells(case, columns) for case in cases]
        if kind == ".parquet":
            texts = {n: pa.array([r[i] for r in grid], pa.string()) for i, n in enumerate(header)}
            pq.write_table(pa.table(texts), draft, compression="zstd")
        elif kind == ".xlsx":
            write_sheet("cases", [header, *grid], draft)
        else:
            write_csv([header, *grid], draft)

    return write_whole(path, write)


def is_given(case: Row, name: str) -> bool:
    """Whether a case has a field. Except in tags, an empty list is a value like any other."""
    return bool(case[name]) if name == "tags" else case[name] is not None


def _cells(case: Row, columns: Sequence[str]) -> list[str | None]:
    """A case as texts, followed by the list of the fields that were not text."""
    texts = [to_text(case[name]) for name in columns]
    coded = [name for name in schema.ANY_VALUE if not isinstance(case.get(name), str | None)]
    return [*(text and to_inline(text) for text in texts), json.dumps(coded)]
