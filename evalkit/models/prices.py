"""What a call used, and what that costs by the user's prices or by those in genai-prices."""

import contextlib
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from evalkit.core.errors import InputError
from evalkit.core.stamps import now

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot

LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")

# Models that only their maker runs cost the same behind any gateway. Open weights do not.
_SOLE_SELLERS = {
    "openai": r"gpt-(?!oss)|chatgpt-|o\d|text-embedding-(3|ada)",
    "anthropic": r"claude",
    "google": r"gemini",
    "x-ai": r"grok",
}
_BATCH_SHARE = 0.5  # Of the price of tokens, in OpenAI's and Anthropic's batches alike.
_US_ONLY, _US_ONLY_SHARE = ("inference_geo", "us"), 1.1  # Anthropic's, which the list lacks.
_LISTED_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "reasoning": "output_reasoning_mtok",
    "audio_in": "input_audio_mtok",
    "audio_out": "output_audio_mtok",
}


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, None where unknown.

    Cached, cache-write and audio tokens are part of `tokens_in` or `tokens_out`, and reasoning
    tokens are part of `tokens_out`.

    Attributes:
        cache_write_1h: Those of `cache_write` that are kept for an hour, at a higher price.
        reasons_apart: Whether the provider left the reasoning out of its own count of the output.
    """

    tokens_in: int | None = None
    tokens_out: int | None = None
    tokens_total: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    audio_in: int | None = None
    audio_out: int | None = None
    cache_write_1h: int | None = None
    web_searches: int | None = None
    reasons_apart: bool = False

    def reconciled(self) -> Self:
        """These counts, made to add up to the total. Tokens that only the total shows are billed.

        They are input if they are just those of the cache, which some gateways count apart.
        Otherwise they are reasoning, as xAI and Google report it.
        """
        if self.tokens_in is None or self.tokens_out is None:
            return self
        listed = self.tokens_in + self.tokens_out
        if self.tokens_total is None:
            return replace(self, tokens_total=listed)
        if (unlisted := self.tokens_total - listed) <= 0:
            return self
        if unlisted == (self.cached or 0) + (self.cache_write or 0) and unlisted != self.reasoning:
            return replace(self, tokens_in=self.tokens_in + unlisted)
        reasoning = self.reasoning or unlisted
        tokens_out = self.tokens_out + unlisted
        return replace(self, tokens_out=tokens_out, reasoning=reasoning, reasons_apart=True)

    def columns(self) -> dict[str, int | None]:
        """The counts that a log has columns for."""
        return {
            "tokens_in": self.tokens_in,
            "tokens_out": self.tokens_out,
            "tokens_total": self.tokens_total,
            "tokens_cached": self.cached,
            "tokens_reasoning": self.reasoning,
        }


def count(value: object) -> int | None:
    """A count of tokens in a reply, or None if it is not one."""
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**63 else None


@dataclass(frozen=True)
class Price:
    """US dollars per million tokens. A kind of token with no rate costs the plain rate.

    Attributes:
        input: Tokens sent.
        output: Tokens generated.
        cached: Input tokens read from the provider's prompt cache.
        cache_write: Input tokens written to that cache.
        cache_write_1h: Those written to it for an hour.
        reasoning: Output tokens spent on reasoning.
        audio_in: Input tokens of audio.
        audio_out: Output tokens of audio.
        per_call: Dollars for each call, on top of its tokens.
        per_search: Dollars for each web search that the provider runs.
        tiers: Rising pairs of an input length and the price of calls that are longer.
        context_window: The most tokens that the model takes, which bounds what a call can cost.
    """

    input: float
    output: float = 0.0
    cached: float | None = None
    _: KW_ONLY
    cache_write: float | None = None
    cache_write_1h: float | None = None
    reasoning: float | None = None
    audio_in: float | None = None
    audio_out: float | None = None
    per_call: float = 0.0
    per_search: float = 0.0
    tiers: tuple[tuple[int, "Price"], ...] = ()
    context_window: int | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in (*_LISTED_RATES, "per_call", "per_search"):
            rate = getattr(self, name)
            if rate is None and name not in ("input", "output", "per_call", "per_search"):
                continue
            if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
                raise InputError(f"A price's {name} must be a number of 0 or more, not {rate!r}.")

    def cost(self, usage: Usage) -> float | None:
        """The dollars that a call costs, or None if the counts that it depends on are unknown."""
        if usage.tokens_in is None or (usage.tokens_out is None and self.output):
            return None
        for length, price in reversed(self.tiers):
            if usage.tokens_in > length:
                return price.cost(usage)
        for_an_hour = (usage.cache_write_1h or 0) if self.cache_write_1h is not None else 0
        sent = _charge(
            usage.tokens_in,
            self.input,
            (usage.cached, self.cached),
            (for_an_hour, self.cache_write_1h),
            ((usage.cache_write or 0) - for_an_hour, self.cache_write),
            (usage.audio_in, self.audio_in),
        )
        generated = _charge(
            usage.tokens_out or 0,
            self.output,
            (usage.reasoning, self.reasoning),
            (usage.audio_out, self.audio_out),
        )
        return (
            (sent + generated) / 1e6 + self.per_call + (usage.web_searches or 0) * self.per_search
        )

    def most(self, tokens_in: int, tokens_out: int) -> float:
        """The most that so many tokens can cost, whatever kind of token they turn out to be."""
        price = next((tier for length, tier in reversed(self.tiers) if tokens_in > length), self)
        sent = max(
            price.input, price.cache_write or 0, price.cache_write_1h or 0, price.audio_in or 0
        )
        made = max(price.output, price.reasoning or 0, price.audio_out or 0)
        return (tokens_in * sent + tokens_out * made) / 1e6 + price.per_call


def batch_price(price: Price) -> Price:
    """A price through a batch API. Fees that are not for tokens stay as they are."""
    return _scaled(price, _BATCH_SHARE)


def _scaled(price: Price, share: float) -> Price:
    rates = {name: getattr(price, name) for name in _LISTED_RATES}
    scaled = {name: rate * share for name, rate in rates.items() if rate is not None}
    tiers = tuple((length, _scaled(tier, share)) for length, tier in price.tiers)
    return replace(price, **scaled, tiers=tiers)


Terms = tuple[tuple[str, str], ...]


def terms_in(fields: Mapping[str, Any], batch: bool = False) -> Terms:
    """The fields of a request or a reply that change what its tokens cost. A batch has no tier."""
    names = ("inference_geo", "speed", *["service_tier"] * (not batch))
    return tuple((name, fields[name]) for name in names if isinstance(fields.get(name), str))


def _charge(tokens: int, plain_rate: float, *parts: tuple[int | None, float | None]) -> float:
    charge = 0.0
    for count, rate in parts:
        if count and rate is not None:
            count = min(count, tokens)  # Some providers report a part larger than the whole.
            charge += count * rate
            tokens -= count
    return charge + tokens * plain_rate


def check_prices(prices: Mapping[str, Price] | None) -> dict[str, Price]:
    """A user's price list, refused unless it maps model names to `Price`."""
    if prices is None:
        return {}
    if not isinstance(prices, Mapping) or not all(isinstance(p, Price) for p in prices.values()):
        raise InputError(
            "prices= maps each model's name to its dollars per million tokens, as in "
            f"{{'my-model': ek.Price(input=0.2, output=0.8)}}, not {prices!r}."
        )
    return dict(prices)


def price_list() -> "DataSnapshot":
    """The list that ships with genai-prices. It takes half a second to load, once."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@functools.lru_cache(maxsize=256)
def provider_of(url: str) -> str:
    """The provider behind a URL: its usual name, "local" for this machine, or else the host."""
    host = urlsplit(url).hostname or url
    if host in LOOPBACK:
        return "local"
    try:
        return price_list().find_provider(None, None, url).id
    except LookupError:
        return host


def find_price(
    model: str | None,
    provider: str | None = None,
    at: datetime | None = None,
    terms: Terms = (),
    prices: Mapping[str, Price] | None = None,
) -> Price | None:
    """A model's price at a time (by default now), or None if it is not known.

    The user's own `prices` come first.
    """
    if not model:
        return None
    if prices and model in prices:
        return prices[model]
    # Listed prices change at midnight or on the half hour, so one lookup serves a minute.
    minute = (at or now()).replace(second=0, microsecond=0)
    return _listed_price(model, provider, minute, terms)


_converted: dict[tuple[int, int | None], tuple[Any, Price | None]] = {}


@functools.lru_cache(maxsize=4096)
def _listed_price(model: str, provider: str | None, at: datetime, terms: Terms) -> Price | None:
    listing = _listing(model, provider)
    if listing is None:
        return None
    listed = listing.get_prices(at, dict(terms))
    if terms:
        price = _as_price(listed, listing.context_window)
        return _scaled(price, _US_ONLY_SHARE) if price and _US_ONLY in terms else price
    # A year of imported logs asks for 17,520 half hours, and these few entries answer them all.
    if (key := (id(listed), listing.context_window)) not in _converted:
        _converted[key] = listed, _as_price(listed, listing.context_window)
    return _converted[key][1]


def _as_price(listed: Any, context_window: int | None) -> Price | None:
    rates = {ours: getattr(listed, theirs) for ours, theirs in _LISTED_RATES.items()}
    if rates["input"] is None and any(rate is not None for rate in vars(listed).values()):
        return None  # It is sold by the hour or the page. With no rate at all, it is free.

    def price_above(length: int) -> Price:
        given = {name: _rate(rate, length) for name, rate in rates.items() if rate is not None}
        fee = _rate(listed.requests_kcount or 0, length) / 1000
        search = _rate(listed.web_searches_kcount or 0, length) / 1000
        fields: dict[str, Any] = {"input": 0.0, "per_call": fee, "per_search": search, **given}
        return Price(**fields, context_window=context_window)

    lengths = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}
    return replace(price_above(-1), tiers=tuple((n, price_above(n)) for n in sorted(lengths)))


def _rate(listed: Any, length: int) -> float:
    if not hasattr(listed, "tiers"):
        return float(listed)
    reached = [tier.price for tier in listed.tiers if tier.start <= length]
    return float(reached[-1] if reached else listed.base)


@functools.lru_cache(maxsize=4096)
def _listing(model: str, provider: str | None) -> Any:
    name = model.rpartition("/")[2].lower()
    maker = next((who for who, names in _SOLE_SELLERS.items() if re.match(names, name)), None)
    if provider == "local" and maker is None:
        return None  # Spares a local run the loading of the list.
    from genai_prices.data_snapshot import find_provider_by_id

    snapshot = price_list()
    seller = find_provider_by_id(snapshot.providers, provider) if provider else None
    # Google's own hosts name a model `models/gemini-…` or `google/gemini-…`.
    for spelling in (model, name):
        with contextlib.suppress(LookupError):
            if seller is not None:
                return snapshot.find_provider_model(spelling, seller, None, None)[1]
            if maker is not None:
                return snapshot.find_provider_model(name, None, maker, None)[1]
        if maker is None:
            break
    return None
