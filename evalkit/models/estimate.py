"""What calls are likely to take, before they are made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.core.values import to_json
from evalkit.models.prices import Price
from evalkit.models.usage import Usage

CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_BYTES_PER_TOKEN = 4
_USUAL_REPLY_TOKENS = 256
_IMAGE_TOKENS = 1500


@dataclass(frozen=True)
class Estimate:
    """Calls that would be made. Estimates add up, and multiply by a count.

    Attributes:
        calls: The calls that would be paid for. The tokens and cost are theirs.
        cached: The calls that the cache would answer.
        cost: US dollars, or None if any of the calls is to an unpriced model.
    """

    calls: int = 0
    cached: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float | None = 0.0

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.calls + other.calls,
            self.cached + other.cached,
            self.tokens_in + other.tokens_in,
            self.tokens_out + other.tokens_out,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )

    def __mul__(self, times: float) -> "Estimate":
        return Estimate(
            round(self.calls * times),
            round(self.cached * times),
            round(self.tokens_in * times),
            round(self.tokens_out * times),
            None if self.cost is None else self.cost * times,
        )


def estimate_call(
    request: Mapping[str, Any], price: Price | None, expect_out: int | None = None
) -> Estimate:
    """One call, whose reply is `expect_out` tokens long unless the request caps it lower."""
    tokens_in = token_bound(request) // _BYTES_PER_TOKEN + 1
    tokens_out = _USUAL_REPLY_TOKENS if expect_out is None else expect_out
    tokens_out *= request.get("n") or 1
    tokens_out = min(tokens_out, output_cap(request) or tokens_out)
    cost = price.cost(Usage(tokens_in, tokens_out)) if price else None
    return Estimate(1, 0, tokens_in, tokens_out, cost)


def token_bound(value: Any) -> int:
    """The most tokens that a request or a reply can be, since no token is shorter than a byte."""
    if isinstance(value, Mapping):
        if value.get("type") in ("image_url", "input_image"):
            return _IMAGE_TOKENS * _BYTES_PER_TOKEN
        return sum(len(key) + token_bound(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return sum(map(token_bound, value))
    return len(to_json(value).encode())


def output_cap(request: Mapping[str, Any]) -> int | None:
    """The most tokens that a request lets the model generate, if it says."""
    for name in CAPS:
        if isinstance(cap := request.get(name), int) and cap > 0:
            return cap * int(request.get("n") or 1)
    return None
