"""Finding the files that a source names, opening them, and reading the JSON in them."""

import errno
import glob
import gzip
import itertools
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from evalkit.core.errors import InputError, suggest
from evalkit.importers.context import (
    MAX_DOCUMENT_BYTES,
    MAX_ROW_BYTES,
    MAX_UNPACK_RATIO,
    TOO_DEEP,
    UNPACK_FLOOR_BYTES,
    FileRecord,
    Problems,
    row_place,
)

PathLike = str | os.PathLike[str]

_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
HTML = (".html", ".htm")
_SAVE_AS = "Save it as CSV, TSV, JSON, JSON Lines, Parquet or .xlsx."


def find_files(source: PathLike | Sequence[PathLike], endings: Sequence[str] = ()) -> list[Path]:
    """The files behind a path, a folder, a glob or a list of those, each once.

    Of a folder's files it takes the tables, and those with one of these endings.
    """
    if isinstance(source, list | tuple) and source:
        return list(dict.fromkeys(file for part in source for file in find_files(part, endings)))
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(
            f"Cannot import {source!r:.80}. Give a path, a folder, a glob, a DataFrame or a "
            "list of dicts."
        )
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _files_in(path, [*_KINDS, *endings])
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not matches:
        beside = [
            file.name for file in path.parent.glob("*") if suffix(file) in (*_KINDS, *endings)
        ]
        hint = suggest(path.name, beside) if beside else ""
        raise InputError(f"No file matches {str(source)!r}. {hint}".strip())
    return find_files([match for match in matches if match.is_file()] or matches, endings)


def _files_in(folder: Path, endings: Sequence[str]) -> list[Path]:
    if (folder / "evalkit.json").is_file():
        raise InputError(f"{folder} is a workspace. Add its rows with ws.merge({str(folder)!r}).")
    # Microsoft's store keeps cached replies beside the results.
    if (folder / "cache").is_dir() and (folder / "results").is_dir():
        folder /= "results"
    workspaces = {marker.parent for marker in folder.rglob("evalkit.json")}
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if (suffix(file) in endings or file.suffix.lower() == ".gz")
        and file.is_file()
        and not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
        and workspaces.isdisjoint(file.parents)
    ]
    if not files:
        raise InputError(f"{folder} holds no file that ends in {', '.join(endings)}.")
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
        start = text.read(1024).lstrip().lower()
    if suffix(path) in HTML or start.startswith(("<!doctype", "<html", "<?xml")):
        return "HTML or XML"
    return "json" if start.startswith(("{", "[")) else "text"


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


_HEAD_CHARACTERS = 1 << 20
_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")


def json_records(path: Path, encoding: str | None, problems: Problems) -> Iterator[FileRecord]:
    """The objects of a JSON or JSON Lines file, in order."""
    lines = layout(path, encoding) == "lines"
    with open_text(path, encoding) as text:
        for value, place in _lines(str(path), text, problems) if lines else _whole(path, text):
            if isinstance(value, dict):
                yield FileRecord(value, str(path), place)
            else:
                problem = f"it is {value!r:.60}, not a JSON object with fields."
                problems.report(str(path), place, problem)


def first_object(path: Path, encoding: str | None) -> dict[str, Any]:
    """The file's first readable object, which tells its format. It is empty if there is none."""
    if layout(path, encoding) == "array":
        try:
            first, _ = _DECODER.raw_decode(_start(path, encoding)[1:].lstrip())
        except (ValueError, RecursionError):
            first = None
        if isinstance(first, dict):
            return first
    return next((each.value for each in json_records(path, encoding, Problems(skip=True))), {})


def layout(path: Path, encoding: str | None) -> str:
    """Whether the file holds an "array", one value on each of its "lines", or "documents"."""
    start = _start(path, encoding)
    if not start:
        raise InputError(f"{path} is empty.")
    if start.startswith("["):
        return "array"
    first, *rest = re.split(r"\s*[\r\n]", start, maxsplit=1)
    if suffix(path) in (".jsonl", ".ndjson"):
        return "documents" if first == "{" else "lines"
    return "lines" if first.endswith("}") and "".join(rest).startswith("{") else "documents"


def _start(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as text:
        return text.read(_HEAD_CHARACTERS).lstrip()


def _lines(file: str, text: IO[str], problems: Problems) -> Iterator[tuple[Any, str]]:
    rows = itertools.count(1)
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1):
        if line.isspace():
            continue
        place = row_place(next(rows), number)
        if len(line) == MAX_ROW_BYTES:
            raise InputError(
                f"{file}, {place} is longer than {MAX_ROW_BYTES >> 20} MiB, the limit."
            )
        try:
            yield json.loads(line), place
        except RecursionError:
            problems.report(file, place, TOO_DEEP)
        except ValueError as error:
            cause = re.sub(r"line \d+ column \d+ \(char (\d+)\)", r"character \1", str(error))
            problems.report(file, place, f"it is not valid JSON, or it is truncated ({cause}).")


def _whole(path: Path, file: IO[str]) -> Iterator[tuple[Any, str]]:
    too_large = not is_gzip(path) and path.stat().st_size > MAX_DOCUMENT_BYTES
    text = "" if too_large else file.read(MAX_DOCUMENT_BYTES)
    if too_large or file.read(1):
        raise InputError(
            f"{path} is one JSON document of over {MAX_DOCUMENT_BYTES >> 30} GiB, which is the "
            "limit. Save it as JSON Lines, which may have any size."
        )
    values, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            values.append(value)
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON, or it is truncated: {error}.") from None
    if len(values) == 1 and isinstance(values[0], dict):
        yield values[0], ""
        return
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    for number, item in enumerate(items, 1):
        yield item, f"row {number}"
