"""OpenRouter's activity: its export, a generation's metadata, and its totals for each day."""

import dataclasses
import re

from evalkit.importers.cells import SourceTable
from evalkit.importers.context import ImportContext
from evalkit.store.sql import identifier

_COLUMNS = {
    "id": "generation_id",
    "provider": "provider_name",
    "model": "model_permaslug",
    "tokens_in": "tokens_prompt",
    "tokens_out": "tokens_completion",
    "duration_ms": "generation_time_ms",
    "finish_reason": "finish_reason_normalized",
}
# In a generation's metadata `id` may be 0, and only the native counts are those that were billed.
_OF_METADATA = {
    "id": "generation_id",
    "tokens_in": "native_tokens_prompt",
    "tokens_out": "native_tokens_completion",
    "tokens_cached": "native_tokens_cached",
    "tokens_reasoning": "native_tokens_reasoning",
    "duration_ms": "generation_time",
    "ttft_ms": "latency",
    "finish_reason": "finish_reason",
}


def recognize(ctx: ImportContext, table: SourceTable) -> SourceTable | None:
    """The table with OpenRouter's own names explained, if it is one of these."""
    spelled = {re.sub(r"\W+", "_", name.lower()): name for name in table.columns}
    names = spelled.keys()
    columns = {ours: theirs for ours, theirs in _COLUMNS.items() if ours not in names}
    if names >= {"generation_id", "cost_total"}:
        billed = "cost_total"
    elif names >= {"usage", "native_tokens_prompt"}:
        billed, columns = "usage", columns | _OF_METADATA
    elif names >= {"usage", "requests"} and names & {"provider_name", "model_permaslug"}:
        billed = "usage"
        ctx.problems.note(
            "Each of OpenRouter's rows sums up a day's calls to a model, which `requests` in its "
            "metadata counts. Sums are right, but counts and means are of days."
        )
    else:
        return None
    meant = {ours: spelled[theirs] for ours, theirs in columns.items() if theirs in names}
    meant["cost"] = spelled[billed]
    # With the user's own key, OpenRouter bills only its fee, and the provider bills the rest.
    if own_key := spelled.get("byok_usage_inference"):
        meant["cost"] = f"{identifier(spelled[billed])} + coalesce({identifier(own_key)}, 0)"
    if ending := meant.get("finish_reason"):
        meant["error"] = f"if({identifier(ending)} = 'error', 'The generation failed.', NULL)"
    return dataclasses.replace(table, meant=meant)
