"""The JSON values in a file, each with its place."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from evalkit.core.errors import InputError
from evalkit.importers.files import is_gzip, open_text, suffix
from evalkit.importers.options import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from evalkit.importers.problems import TOO_DEEP, Place, Problems, row_place

_HEAD_CHARACTERS = 1 << 20
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


class Document(NamedTuple):
    """A JSON object: a whole file, a line, or an item of a list."""

    value: dict[str, Any]
    place: Place


def documents(path: Path, encoding: str | None, problems: Problems) -> Iterator[Document]:
    """The objects of a JSON or JSON Lines file, in order."""
    lines = layout(path, encoding) == "lines"
    with open_text(path, encoding) as text:
        values = _lines(str(path), text, problems) if lines else _whole(path, text)
        for value, place in values:
            if isinstance(value, dict):
                yield Document(value, place)
            else:
                problems.report(place, f"it is {value!r:.60}, not a JSON object with fields.")


def first_object(path: Path, encoding: str | None) -> dict[str, Any]:
    """The file's first readable object, which tells its format. It is empty if there is none."""
    if layout(path, encoding) == "array":
        try:
            first, _ = _DECODER.raw_decode(_start(path, encoding)[1:].lstrip())
        except (ValueError, RecursionError):
            first = None
        if isinstance(first, dict):
            return first
    return next((value for value, _ in documents(path, encoding, Problems(skip=True))), {})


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


def _lines(file: str, text: IO[str], problems: Problems) -> Iterator[tuple[Any, Place]]:
    rows = itertools.count(1)
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1):
        if line.isspace():
            continue
        place = row_place(file, next(rows), number)
        if len(line) == MAX_ROW_BYTES:
            raise InputError(f"{place} is longer than {MAX_ROW_BYTES >> 20} MiB, the limit.")
        try:
            yield json.loads(line), place
        except RecursionError:
            problems.report(place, TOO_DEEP)
        except ValueError as error:
            cause = re.sub(r"line \d+ column \d+ \(char (\d+)\)", r"character \1", str(error))
            problems.report(place, f"it is not valid JSON, or it is truncated ({cause}).")


def _whole(path: Path, file: IO[str]) -> Iterator[tuple[Any, Place]]:
    too_large = not is_gzip(path) and path.stat().st_size > MAX_DOCUMENT_BYTES
    text = "" if too_large else file.read(MAX_DOCUMENT_BYTES)
    if too_large or file.read(1):
        raise InputError(
            f"{path} is one JSON document of over {MAX_DOCUMENT_BYTES >> 30} GiB, which is the "
            "limit. Save it as JSON Lines, which may have any size."
        )
    values, end = [], 0
    try:
        while (start := _after_space(text, end)) < len(text):
            value, end = _DECODER.raw_decode(text, start)
            values.append(value)
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON, or it is truncated: {error}.") from None
    if len(values) == 1 and isinstance(values[0], dict):
        yield values[0], Place(str(path))
        return
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    for number, item in enumerate(items, 1):
        yield item, Place(str(path), f"row {number}")


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start
