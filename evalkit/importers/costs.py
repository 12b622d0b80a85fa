"""Costs for rows that came without one, from a table of rates that is joined in SQL."""

import functools
import math
from dataclasses import replace

import pyarrow as pa

from evalkit.importers.context import ImportContext
from evalkit.models.prices import Price, Usage, find_price

# Listed prices change at midnight or on the half hour. A row with no time gets today's price.
_SLOT = "make_timestamptz(epoch_us(created_at) // 1800000000 * 1800000000)"
# What `Price.cost` charges for a million tokens of one kind is that kind's rate.
_MILLION = 1_000_000
_KINDS = {
    "sent": Usage(_MILLION, 0),
    "cached": Usage(_MILLION, 0, cached=_MILLION),
    "written": Usage(_MILLION, 0, cache_write=_MILLION),
    "generated": Usage(0, _MILLION),
    "reasoning": Usage(0, _MILLION, reasoning=_MILLION),
}
_RATES = pa.schema(
    [
        ("provider", pa.string()),
        ("model", pa.string()),
        ("slot", pa.timestamp("us", tz="UTC")),
        *((name, pa.float64()) for name in ("above", "upto", "per_call", *_KINDS)),
    ]
)


def count_in_metadata(name: str) -> str:
    """SQL for a count of tokens that has no column, so is kept in metadata."""
    return f"""CASE WHEN contains(metadata, '"{name}"')
        THEN try_cast(metadata ->> '{name}' AS BIGINT) END"""


def with_costs(ctx: ImportContext, rows: str, billed: str) -> str | None:
    """SQL for the rows with `new_cost` and `new_source`, or None if none can be priced.

    Args:
        ctx: The import.
        rows: A query with a log's columns for provider, model, time, tokens and cost, and with
            `tokens_cache_write`.
        billed: A condition for the rows that were charged for.
    """
    unpriced = f"cost IS NULL AND model IS NOT NULL AND tokens_in IS NOT NULL AND ({billed})"
    cached, written = "coalesce(tokens_cached, 0)", "coalesce(tokens_cache_write, 0)"
    plain = f"(tokens_in - {cached} - {written})"
    slots = ctx.db.execute(f"""SELECT provider, model, list(DISTINCT {_SLOT}), min({plain})
        FROM ({rows}) WHERE {unpriced} GROUP BY ALL""").fetchall()
    if any(least < 0 for *_, least in slots):
        ctx.problems.note(
            "Rows with more cached tokens than tokens_in, which should include them, got no cost. "
            "columns= can add them up, as in {'tokens_in': 'uncached + cached'}."
        )
    rates, unknown = [], set()
    for provider, model, moments, _ in slots:
        for moment in moments:
            if price := find_price(model, provider, moment, prices=ctx.options.prices):
                rates += [(provider, model, moment, *tier) for tier in _tiers(price)]
            else:
                unknown.add(model)
    if unknown:
        named = ", ".join(sorted(unknown)[:5]) + ", ..." * (len(unknown) > 5)
        ctx.problems.note(f"No price is known for {named}. prices= gives your own.")
    if not rates:
        return None
    name = ctx.new_name()
    ctx.db.register(name, pa.table(list(zip(*rates, strict=True)), schema=_RATES))
    out = "coalesce(tokens_out, if(rate.generated = 0, 0, NULL))"
    thought = f"least(coalesce(tokens_reasoning, 0), {out})"
    computed = f"""CASE WHEN is_unpriced AND {plain} >= 0 THEN rate.per_call + (
        {plain} * rate.sent + {cached} * rate.cached + {written} * rate.written
        + ({out} - {thought}) * rate.generated + {thought} * rate.reasoning) / 1e6 END"""
    return f"""SELECT call.*, coalesce(cost, {computed}) AS new_cost,
            if(cost IS NULL AND new_cost IS NOT NULL, 'computed', cost_source) AS new_source
        FROM (SELECT *, {unpriced} AS is_unpriced, {_SLOT} AS slot FROM ({rows})) AS call
        LEFT JOIN {name} AS rate ON call.model = rate.model
            AND call.provider IS NOT DISTINCT FROM rate.provider
            AND call.slot IS NOT DISTINCT FROM rate.slot
            AND tokens_in > rate.above AND tokens_in <= rate.upto"""


@functools.lru_cache(maxsize=256)
def _tiers(price: Price) -> list[tuple[float | None, ...]]:
    starts = [(-1, price), *price.tiers]
    ends = [*(start for start, _ in price.tiers), math.inf]
    return [
        (
            above,
            upto,
            tier.per_call,
            *map(replace(tier, tiers=(), per_call=0).cost, _KINDS.values()),
        )
        for (above, tier), upto in zip(starts, ends, strict=True)
    ]
