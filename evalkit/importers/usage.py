"""Token counts inside `usage`, and those of a prompt cache, in a table of the user's own."""

from evalkit.importers.mapping import FIELDS, ColumnMapping, Source
from evalkit.importers.names import folded
from evalkit.importers.tables.table import Cell, Work
from evalkit.store.schema import TEXT

_IN_USAGE = {
    "tokens_in": ("prompt_tokens", "input_tokens"),
    "tokens_out": ("completion_tokens", "output_tokens"),
    "tokens_cached": (
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "cache_read_input_tokens",
    ),
}
# Anthropic counts these beside `input_tokens`. They are part of `prompt_tokens` and of `tokens_in`.
_CACHE = {
    "tokens_cached": "cache_read_input_tokens",
    "tokens_cache_write": "cache_creation_input_tokens",
}


def find_usage(work: Work, mapping: ColumnMapping) -> None:
    """Add to a mapping the token counts that matching by name does not settle."""
    columns = {folded(name): Source(cell, name) for name, cell in mapping.table.columns.items()}
    taken = {*mapping.fields, *work.options.columns}
    if usage := columns.get("usage"):
        for ours, paths in _IN_USAGE.items():
            if ours in FIELDS[mapping.kind] and ours not in taken:
                mapping.fields[ours] = _inside(usage, *paths)
    if "tokens_in" not in mapping.fields:
        return
    for ours, theirs in _CACHE.items():
        if source := columns.get(folded(theirs)) or (usage and _inside(usage, theirs)):
            mapping.cache[ours] = source
    if usage and "tokens_in" not in taken:
        mapping.cache_is_apart = f"{_inside(usage, 'prompt_tokens').cell.sql} IS NULL"
    elif folded(mapping.fields["tokens_in"].name) == "inputtokens":
        mapping.cache_is_apart = "true"


def _inside(usage: Source, *paths: str) -> Source:
    counts = [f"try_cast({usage.cell.text} AS JSON) ->> '$.{path}'" for path in paths]
    return Source(Cell(f"coalesce({', '.join(counts)})", TEXT), f"{usage.name}.{paths[0]}")
