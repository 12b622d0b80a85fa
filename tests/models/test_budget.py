import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.models.budget import Budget
from tests.support.calls import ask, ask_all, new_caller
from tests.support.openai_server import Answer

A_CENT_A_TOKEN = ek.Price(0, 10_000)


@pytest.mark.parametrize("params", [{"max_tokens": 200}, {}])
def test_calls_in_flight_cannot_take_the_spending_over(ws, server, params):
    server.script = lambda _: Answer("ok", tokens_out=200, delay=0.01)
    caller = new_caller(ws, budget_usd=21, concurrency=32)
    outcomes = ask_all(caller, server.model(price=A_CENT_A_TOKEN, **params), 60)

    spent = ws.sql("select sum(cost) from logs").iloc[0, 0]
    assert 18 <= spent == caller.budget.spent <= 21
    assert sum(isinstance(each, ek.BudgetError) for each in outcomes) == 60 - spent / 2


def test_a_server_that_bills_more_than_was_sent(ws, server):
    server.script = lambda _: Answer("ok", tokens_in=1_000_000, delay=0.01)
    caller = new_caller(ws, budget_usd=5.5)
    ask_all(caller, server.model(price=ek.Price(1, 0), max_tokens=5), 40)
    assert caller.budget.spent == 5


def test_an_ample_budget_leaves_the_concurrency_alone(ws, server):
    server.script = lambda _: Answer("ok", delay=0.2)
    ask_all(new_caller(ws, budget_usd=5, concurrency=8), server.model(), 9)
    assert server.peak == 8


def test_cached_replies_are_free(ws, server):
    ask(new_caller(ws).scope(), server.model())
    assert ask(new_caller(ws, budget_usd=0).scope(), server.model()).cached


def test_an_unpriced_model_is_refused(ws, server):
    with pytest.raises(ek.InputError, match=r"ek\.Price"):
        new_caller(ws, budget_usd=1).check([server.model("unheard-of")])


def test_calls_of_unknown_cost_are_not_free():
    budget, request = Budget(3.5), {"model": "m", "max_tokens": 100}
    for _ in range(3):
        budget.settle(budget.hold(request, A_CENT_A_TOKEN, generates=True, may_wait=True), None)
    last = budget.hold(request, A_CENT_A_TOKEN, generates=True, may_wait=True)
    assert isinstance(last.granted.exception(), ek.BudgetError)


@pytest.mark.parametrize("limit", [-1, "5", float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ek.InputError, match="budget_usd"):
        Budget(limit)


@given(st.floats(0, 30), st.lists(st.integers(1, 500), max_size=30), st.randoms())
def test_capped_calls_never_overspend_or_wait_for_ever(limit, caps, random):
    budget = Budget(limit)
    requests = [{"model": random.choice("ab"), "max_tokens": cap} for cap in caps]
    holds = [budget.hold(each, A_CENT_A_TOKEN, generates=True, may_wait=True) for each in requests]
    while holds:
        hold = random.choice([hold for hold in holds if hold.granted.done()])
        holds.remove(hold)
        tokens = 0 if hold.granted.exception() else random.randint(1, hold.cap)
        budget.settle(hold, tokens / 100, tokens)
    assert budget.spent <= limit + 1e-9
