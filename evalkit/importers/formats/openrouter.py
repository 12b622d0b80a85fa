"""OpenRouter's activity: its export of generations, and its totals for each day and model."""

import dataclasses

from evalkit.importers.cells import SourceTable
from evalkit.importers.context import ImportContext

_COLUMNS = {
    "id": "generation_id",
    "provider": "provider_name",
    "model": "model_permaslug",
    "tokens_in": "tokens_prompt",
    "tokens_out": "tokens_completion",
    "duration_ms": "generation_time_ms",
    "finish_reason": "finish_reason_normalized",
}


def recognize(ctx: ImportContext, table: SourceTable) -> SourceTable | None:
    """The table with OpenRouter's own names explained, if it is one of these."""
    names = table.columns.keys()
    if names >= {"generation_id", "cost_total"}:
        billed = "cost_total"
    elif names >= {"usage", "requests"} and names & {"provider_name", "model_permaslug"}:
        billed = "usage"
        ctx.problems.note(
            "Each of OpenRouter's rows sums up a day's calls to a model, which `requests` in its "
            "metadata counts. Sums are right, but counts and means are of days."
        )
    else:
        return None
    meant = {
        ours: theirs for ours, theirs in _COLUMNS.items() if theirs in names and ours not in names
    }
    # With the user's own key, OpenRouter bills only its fee, and the provider bills the rest.
    own_key = " + coalesce(byok_usage_inference, 0)" * ("byok_usage_inference" in names)
    meant["cost"] = billed + own_key
    if "finish_reason" in meant:
        meant["error"] = "if(finish_reason_normalized = 'error', 'The generation failed.', NULL)"
    return dataclasses.replace(table, meant=meant)
