"""Finding the files that a source names, and opening them."""

import errno
import glob
import gzip
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from evalkit.core.errors import InputError, suggest
from evalkit.importers.options import MAX_UNPACK_RATIO, UNPACK_FLOOR_BYTES
from evalkit.store.sql import literal

PathLike = str | os.PathLike[str]

_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".eval": "inspect",
    ".sse": "stream",
}
_SAVE_AS = "Save it as CSV, TSV, JSON, JSON Lines, Parquet or .xlsx."


def find_files(source: PathLike | Sequence[PathLike]) -> list[Path]:
    """The files behind a path, a folder, a glob or a list of those, each once."""
    if isinstance(source, list | tuple) and source:
        return list(dict.fromkeys(file for part in source for file in find_files(part)))
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(
            f"Cannot import {source!r:.80}. Give a path, a folder, a glob, a DataFrame or a "
            "list of dicts."
        )
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _files_in(path)
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        beside = [file.name for file in path.parent.glob("*") if suffix(file) in _KINDS]
        hint = suggest(path.name, beside) if beside else ""
        raise InputError(f"No file matches {str(source)!r}. {hint}".strip())
    return find_files([match for match in matches if match.is_file()] or matches)


def _files_in(folder: Path) -> list[Path]:
    if (folder / "evalkit.json").is_file():
        raise InputError(f"{folder} is a workspace. Add its rows with ws.merge({str(folder)!r}).")
    # Microsoft's store keeps cached replies beside the results.
    if (folder / "cache").is_dir() and (folder / "results").is_dir():
        folder /= "results"
    workspaces = {marker.parent for marker in folder.rglob("evalkit.json")}
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if (suffix(file) in _KINDS or file.suffix.lower() == ".gz")
        and file.is_file()
        and not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
        and workspaces.isdisjoint(file.parents)
    ]
    if not files:
        raise InputError(f"{folder} holds no file that ends in {', '.join(_KINDS)}.")
    return files


def suffix(path: Path) -> str:
    """The file's ending in lower case, leaving out a last .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzip(path: Path) -> bool:
    """Whether the file is named as gzipped."""
    return path.suffix.lower() == ".gz"


def kind_of(path: Path, encoding: str | None) -> str:
    """Which reader a file needs: by its ending, else by how its text starts."""
    if suffix(path) in (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".pdf", ".yaml", ".yml"):
        raise InputError(f"{path}: the format {suffix(path)} is unknown to evalkit. {_SAVE_AS}")
    if suffix(path) in _KINDS:
        return _KINDS[suffix(path)]
    with open_text(path, encoding) as text:
        return "json" if text.read(1024).lstrip().startswith(("{", "[")) else "text"


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open a text file, gzipped or not, with its line ends as they are."""
    opener = gzip.open if is_gzip(path) else open
    try:
        with reading(path), opener(path, "rt", encoding=encoding or "utf-8-sig", newline="") as f:
            yield f
    except UnicodeError:
        place = ""
        if encoding is None:
            with opener(path, "rt", encoding="utf-8", errors="replace") as lenient:
                numbers = (number for number, line in enumerate(lenient, 1) if "\ufffd" in line)
                place = f", line {next(numbers, 1)},"
        raise InputError(
            f"{path}{place} is not {encoding or 'UTF-8'} text. Pass its encoding, such as "
            "encoding='cp1252' or encoding='utf-16'. If it is not text, its format is unknown. "
            f"{_SAVE_AS}"
        ) from None


@contextmanager
def reading(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Name the file in the errors of a reader that finds it damaged or out of reach."""
    damaged: tuple[type[Exception], ...]
    damaged = (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, *damage)
    try:
        yield
    except (InputError, UnicodeError):
        raise
    except damaged as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is truncated or damaged: {cause}. Get a whole copy.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # It comes from a scratch file that the rows are being copied to.
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def check_gzip(path: Path) -> None:
    """Refuse a gzip file that is cut short or unpacks beyond the limit."""
    with reading(path), gzip.open(path) as packed:
        while packed.read(1 << 20):
            check_unpacked_size(path, packed.tell())


def check_unpacked_size(path: Path, size: int) -> None:
    """Refuse a packed file that unpacks to far more than real data does."""
    if size > UNPACK_FLOOR_BYTES and size > MAX_UNPACK_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to over {UNPACK_FLOOR_BYTES >> 20} MiB and over {MAX_UNPACK_RATIO} "
            "times its size, which is the limit. If it is what you expect, unpack it first."
        )


def path_sql(path: Path) -> str:
    """A path as DuckDB's readers need it: they take every path for a glob."""
    return literal(glob.escape(str(path.resolve())))
