"""Token counts inside `usage`, and those of a prompt cache, in a table of the user's own."""

from evalkit.importers.mapping import FIELDS, ColumnMapping, Source
from evalkit.importers.names import folded
from evalkit.importers.tables.table import Cell, Work
from evalkit.store.schema import TEXT
from evalkit.store.sql import literal

_IN_USAGE = {
    "tokens_in": ("prompt_tokens", "input_tokens"),
    "tokens_out": ("completion_tokens", "output_tokens"),
    "tokens_cached": (
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "prompt_cache_hit_tokens",
        "cache_read_input_tokens",
    ),
    "tokens_reasoning": (
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
    ),
}
# Anthropic, whose names come first, counts these beside `input_tokens`. Others count them within.
_CACHE = {
    "tokens_cached": _IN_USAGE["tokens_cached"][::-1],
    "tokens_cache_write": (
        "cache_creation_input_tokens",
        "prompt_tokens_details.cache_write_tokens",
        "input_tokens_details.cache_write_tokens",
    ),
}


def find_usage(work: Work, mapping: ColumnMapping) -> None:
    """Add to a mapping the token counts that matching by name does not settle."""
    columns = {folded(name): Source(cell, name) for name, cell in mapping.table.columns.items()}
    taken = {*mapping.fields, *work.options.columns}
    if usage := columns.get("usage"):
        for ours, paths in _IN_USAGE.items():
            if ours in FIELDS[mapping.kind] and ours not in taken:
                mapping.fields[ours] = _inside(usage, *paths)
        if "tokens_out" not in taken:
            mapping.fields["tokens_out"] = _with_unlisted_reasoning(work, mapping, usage)
    if "tokens_in" not in mapping.fields:
        return
    for ours, theirs in _CACHE.items():
        if source := columns.get(folded(theirs[0])) or (usage and _inside(usage, *theirs)):
            mapping.cache[ours] = source
    if usage and "tokens_in" not in taken:
        within = _inside(usage, "prompt_tokens", "input_tokens_details")
        mapping.cache_is_apart = f"{within.cell.sql} IS NULL"
    elif folded(mapping.fields["tokens_in"].name) == "inputtokens":
        mapping.cache_is_apart = "true"


def _with_unlisted_reasoning(work: Work, mapping: ColumnMapping, usage: Source) -> Source:
    """The output tokens as `Usage.of` counts them: xAI and Google leave reasoning out of theirs."""
    given = mapping.fields["tokens_out"]
    sent, generated, reasoning, total = (
        f"try_cast({_inside(usage, *_IN_USAGE.get(name, [name])).cell.sql} AS BIGINT)"
        for name in ("tokens_in", "tokens_out", "tokens_reasoning", "total_tokens")
    )
    model = literal(str(work.options.defaults.get("model")))
    if "model" in mapping.fields:
        model = f"coalesce({mapping.fields['model'].cell.text}, {model})"
    unlisted = f"{total} - {sent} - {generated}"
    is_apart = f"{unlisted} > 0 AND ({unlisted} = {reasoning} OR {model} ILIKE '%gemini%')"
    count = f"if({is_apart}, ({total} - {sent})::VARCHAR, {given.cell.sql})"
    return Source(Cell(count, TEXT), given.name)


def _inside(usage: Source, *paths: str) -> Source:
    counts = [f"try_cast({usage.cell.text} AS JSON) ->> '$.{path}'" for path in paths]
    return Source(Cell(f"coalesce({', '.join(counts)})", TEXT), f"{usage.name}.{paths[0]}")
