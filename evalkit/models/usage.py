"""The tokens that a call used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, None where unknown.

    Cached, cache-write and audio tokens are part of `tokens_in` or `tokens_out`, and
    reasoning tokens are part of `tokens_out`.
    """

    tokens_in: int | None = None
    tokens_out: int | None = None
    tokens_total: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    audio_in: int | None = None
    audio_out: int | None = None

    @classmethod
    def of(cls, usage: Mapping[str, Any], model: str | None = None) -> Self:
        """Read the `usage` object of a chat, Responses or embeddings reply."""
        details_in = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        details_out = (
            usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
        )
        tokens_in = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
        tokens_out = _count(usage.get("completion_tokens", usage.get("output_tokens")))
        total = _count(usage.get("total_tokens"))
        reasoning = _count(details_out.get("reasoning_tokens"))
        if tokens_in is not None and tokens_out is not None:
            if total is None:
                total = tokens_in + tokens_out
            unlisted = total - tokens_in - tokens_out
            # xAI and Google count reasoning beside the output, not within it, and bill it as
            # output. Google shows it only in the total.
            if unlisted > 0 and (unlisted == reasoning or "gemini" in str(model).lower()):
                tokens_out, reasoning = tokens_out + unlisted, reasoning or unlisted
        return cls(
            tokens_in=tokens_in,
            tokens_out=tokens_out,
            tokens_total=total,
            cached=_count(details_in.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))),
            cache_write=_count(details_in.get("cache_write_tokens")),
            reasoning=reasoning,
            audio_in=_count(details_in.get("audio_tokens")),
            audio_out=_count(details_out.get("audio_tokens")),
        )


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**63 else None
