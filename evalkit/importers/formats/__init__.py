"""Other tools' formats, one to a file, and how a file's format is recognized."""

from pathlib import Path

from evalkit.importers.cells import SourceTable
from evalkit.importers.files import first_object, kind_of
from evalkit.importers.formats import cloudflare, export
from evalkit.importers.formats.format import Format
from evalkit.importers.formats.inspect import INSPECT
from evalkit.importers.formats.langfuse import LANGFUSE
from evalkit.importers.formats.litellm import LITELLM
from evalkit.importers.formats.microsoft import MICROSOFT
from evalkit.importers.formats.openai_batch import OPENAI_BATCH
from evalkit.importers.formats.openai_http import OPENAI_HTTP
from evalkit.importers.formats.opentelemetry import OPENTELEMETRY
from evalkit.importers.formats.promptfoo import PROMPTFOO

FORMATS = (
    cloudflare.CLOUDFLARE,
    MICROSOFT,
    INSPECT,
    PROMPTFOO,
    OPENAI_BATCH,
    OPENTELEMETRY,
    LITELLM,
    LANGFUSE,
    OPENAI_HTTP,
)


def recognize_file(path: Path, encoding: str | None) -> Format | None:
    """The format that needs a reader of its own, or None if the file is a table of rows."""
    kind = kind_of(path, encoding)
    if kind != "json":
        return {"inspect": INSPECT, "stream": OPENAI_HTTP}.get(kind)
    first = first_object(path, encoding)
    return next((format for format in FORMATS if format.recognizes(first)), None)


def recognize_table(table: SourceTable, into: str | None) -> SourceTable:
    """The table, with what is known of its columns if it has a known format."""
    known = export.recognize(table, into) or (into != "results" and cloudflare.recognize(table))
    return known or table
