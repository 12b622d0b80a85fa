from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.models.prices import Usage, find_price, provider_of, terms_in
from evalkit.models.providers import read_exchange
from evalkit.models.providers.openai import read_usage

LISTED = [(provider.id, model.id) for provider in providers for model in provider.models]
TIMES = st.datetimes(datetime(2024, 1, 1), datetime(2027, 1, 1), timezones=st.just(UTC))


@settings(max_examples=300)
@given(
    st.sampled_from(LISTED),
    TIMES,
    st.lists(st.sampled_from([0, 7, 1000, 150_000]), min_size=5, max_size=5),
    st.sampled_from([None, "flex", "priority"]),
)
def test_costs_agree_with_the_price_lists_own_calculation(listed, at, counts, tier):
    provider, model = listed
    fresh, cached, written, said, reasoning = counts
    usage = Usage(fresh + cached + written, said + reasoning, None, cached, written, reasoning)
    if price := find_price(model, provider, at, terms_in({"service_tier": tier})):
        theirs = genai_prices.calc_price(
            genai_prices.Usage(
                input_tokens=usage.tokens_in,
                cache_read_tokens=cached,
                cache_write_tokens=written,
                output_tokens=usage.tokens_out,
                output_reasoning_tokens=reasoning,
            ),
            model,
            provider_id=provider,
            genai_request_timestamp=at,
            price_context=tier and {"service_tier": tier},
        )
        assert price.cost(usage) == pytest.approx(float(theirs.total_price))


@pytest.mark.parametrize(
    ("said", "batch", "times"),
    [
        ({"speed": "standard", "inference_geo": "global"}, False, 1),
        ({"speed": "fast"}, False, 2),
        ({"inference_geo": "us"}, False, 1.1),
        ({"speed": "fast", "inference_geo": "us"}, False, 2.2),
        ({"service_tier": "batch", "inference_geo": "us"}, True, 0.55),
    ],
)
def test_anthropics_fast_mode_and_us_only_inference_cost_more(said, batch, times):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 4000, "output_tokens": 200} | said
    reply = {"type": "message", "model": "claude-opus-4-8", "content": [], "usage": usage}
    cost, _ = read_exchange(None, reply).cost(
        "anthropic", datetime(2026, 12, 1, tzinfo=UTC), batch=batch
    )
    assert cost == pytest.approx(times * (1000 * 5 + 4000 * 0.5 + 200 * 25) / 1e6)


def test_a_budget_allows_for_the_terms_that_a_model_asks_for():
    model = ek.Model("claude-opus-4-8", api="anthropic", inference_geo="us")
    assert model.find_price().output == pytest.approx(27.5)


def test_the_price_is_that_of_the_calls_date():
    before, after = (
        find_price("o3", "openai", datetime(2025, month, 1, tzinfo=UTC)) for month in (5, 7)
    )
    assert (before.input, after.input) == (10, 2)


def test_long_inputs_reach_a_dearer_tier():
    price = find_price("gemini-2.5-pro", "google", datetime(2025, 9, 1, tzinfo=UTC))
    assert [price.cost(Usage(n, 0)) for n in (200_000, 400_000)] == [0.25, 1.0]


@pytest.mark.parametrize("provider", ["local", "gateway.example.com", None])
def test_behind_an_unknown_endpoint_only_closed_models_have_a_list_price(provider):
    for name in ("gpt-4o", "openai/gpt-4o", "claude-sonnet-4-5", "text-embedding-3-small"):
        assert find_price(name, provider).input > 0
    for name in ("gpt-oss-20b", "deepseek-r1", "mistral-small", "gpt-of-my-own"):
        assert find_price(name, provider) is None


def test_providers_are_told_from_urls():
    urls = ("https://api.groq.com/openai/v1", "http://localhost:1/v1", "https://llm.example.com/v1")
    assert [provider_of(url) for url in urls] == ["groq", "local", "llm.example.com"]


def test_unknown_counts_make_an_unknown_cost():
    assert ek.Price(1, 2).cost(Usage(10, None)) is None
    assert ek.Price(1, 2).cost(Usage(None, 10)) is None
    assert ek.Price(1).cost(Usage(10, None)) == 1e-5


def test_reasoning_that_is_counted_beside_the_output_is_still_billed():
    counts = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    usage = read_usage({**counts, "completion_tokens_details": {"reasoning_tokens": 100}})
    assert usage.tokens_out == 105


def test_own_prices_come_before_the_providers_word():
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0, "cost": 0.5}
    call = read_exchange({"model": "gpt-4o"}, {"model": "gpt-4o-2024-08-06", "usage": usage})
    assert call.cost("openai") == (0.5, "reported")
    assert call.cost("openai", prices={"gpt-4o": ek.Price(2, 0)}) == (2, "computed")


@pytest.mark.parametrize("rate", [-1, "2", None, float("nan")])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ek.InputError, match="input"):
        ek.Price(rate, 1)


def test_geminis_thinking_is_billed_as_output_though_only_the_total_shows_it():
    usage = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 530}
    call = read_exchange({"model": "gemini-2.5-pro"}, {"usage": usage})
    assert (call.usage.tokens_out, call.usage.reasoning) == (520, 500)
    assert ek.Price(1, 10).cost(call.usage) == pytest.approx((10 + 5200) / 1e6)
    assert read_exchange({"model": "other"}, {"usage": usage}).usage.tokens_out == 520
