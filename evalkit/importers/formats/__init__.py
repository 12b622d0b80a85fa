"""Other tools' formats, ours and those of installed packages, and the choice of one for a file."""

import functools
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError, describe, suggest, warn
from evalkit.importers.context import ImportOptions
from evalkit.importers.files import suffix
from evalkit.importers.formats.azure import AzureEvaluation
from evalkit.importers.formats.batch import AnthropicBatch, OpenAIBatch
from evalkit.importers.formats.cloudflare import Cloudflare
from evalkit.importers.formats.deepeval import DeepEval
from evalkit.importers.formats.format import Format
from evalkit.importers.formats.inspect import Inspect
from evalkit.importers.formats.langfuse import Langfuse
from evalkit.importers.formats.litellm import LiteLLM
from evalkit.importers.formats.microsoft import Microsoft
from evalkit.importers.formats.mlflow import Mlflow
from evalkit.importers.formats.model_api import ModelApi
from evalkit.importers.formats.opentelemetry import OpenTelemetry
from evalkit.importers.formats.promptfoo import Promptfoo
from evalkit.importers.tables import Outline, Source, outline

TABLE = "table"  # As `format=`: plain rows, whatever they look like.
_BUILT_IN = (
    *(Cloudflare(), Microsoft(), Inspect(), Promptfoo(), OpenAIBatch(), AnthropicBatch()),
    *(OpenTelemetry(), LiteLLM(), Langfuse(), ModelApi()),
    *(AzureEvaluation(), Mlflow(), DeepEval()),
)


def known_formats() -> tuple[Format, ...]:
    """Every format, in the order in which they are tried. Those of other packages come first."""
    return (*_installed(tuple(sys.path)), *_BUILT_IN)


@functools.lru_cache(maxsize=1)
def _installed(search_path: tuple[str, ...]) -> list[Format]:
    formats = []
    for entry in entry_points(group="evalkit.formats"):
        try:
            formats.append(_as_format(entry.load()))
        except Exception as error:  # One broken package must not stop every import.
            warn(f"The format {entry.name!r} ({entry.value}) cannot be loaded: {describe(error)}")
    return formats


def chosen_format(given: Any) -> Format | None:
    """The format that `format=` names or is, or None for a plain table."""
    if not isinstance(given, str):
        return _as_format(given)
    if given.lower() not in (TABLE, *(each.name.lower() for each in known_formats())):
        _installed.cache_clear()  # It may have been installed since the last import.
    named = {each.name.lower(): each for each in reversed(known_formats())} | {TABLE: None}
    if given.lower() not in named:
        raise InputError(f"There is no format {given!r}. {suggest(given, sorted(named))}")
    return named[given.lower()]


def _as_format(given: Any) -> Format:
    format = given() if isinstance(given, type) and issubclass(given, Format) else given
    if not isinstance(format, Format):
        raise InputError(f"A format is a name or a subclass of ek.Format, not {given!r:.80}.")
    if not isinstance(getattr(format, "name", None), str):
        raise InputError(f"The format {type(format).__name__} needs a name, as in name = 'acme'.")
    if format.holds not in ("logs", "results"):
        raise InputError(f"A format holds 'logs' or 'results', not {format.holds!r}.")
    return format


def recognize(source: Source, options: ImportOptions, table: str | None) -> Format | Outline:
    """The format of a source that is to go to a table, or its outline if it is plain rows."""
    formats = [] if options.format else known_formats()
    ending = suffix(source) if isinstance(source, Path) else None
    if by_ending := next((each for each in formats if ending in each.endings), None):
        return by_ending
    found = outline(source, options)
    # Whoever says which columns are scores, or maps a table's logs, is reading it as plain rows.
    names_scores = not {*options.metrics}.isdisjoint([*found.names, *options.columns])
    for format in formats:
        is_mapped = names_scores or (format.holds == "logs" and bool(options.columns))
        if format.has_columns(found.names):
            if table in (None, format.holds) and not is_mapped:
                return format
            if format.holds == "results":
                continue
        if isinstance(source, Path) and format.recognizes(found.first, source):
            return format
    return found
