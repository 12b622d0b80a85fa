import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.models.budget import Hold, SharedBudget, Size
from evalkit.models.prices import Usage
from evalkit.models.providers import CHAT
from tests.support.calls import ask, ask_all, chat, new_caller
from tests.support.openai_server import Answer, Fault
from tests.support.running import questions, shout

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


def hold(model, cap=None):
    return Hold(model, A_CENT_A_TOKEN, Size.of(CHAT, {"model": model, "max_tokens": cap}))


def test_calls_of_unknown_cost_are_not_free():
    budget = SharedBudget(3.5)
    for _ in range(3):
        budget.reserve(held := hold("m", 100), may_wait=True)
        budget.settle(held, None, Usage())
    assert isinstance(budget.reserve(hold("m", 100), may_wait=True).exception(), ek.BudgetError)


@pytest.mark.parametrize("limit", [-1, "5", float("nan")])
def test_a_bad_limit_is_refused(ws, limit):
    with pytest.raises(ek.InputError, match="budget_usd"):
        ws.execution().run(questions(1), target=shout, budget_usd=limit)


CAPS = st.lists(st.integers(1, 500), max_size=30)


@given(st.floats(0, 30) | st.floats(0, 9000), CAPS | st.just([None] * 30), st.randoms())
def test_no_call_waits_for_ever_and_at_most_one_uncapped_reply_overspends(limit, caps, random):
    budget, dearest_uncapped = SharedBudget(limit), 0
    holds = [hold(random.choice("ab"), cap) for cap in caps]
    waiting = {held: budget.reserve(held, may_wait=True) for held in holds}
    while waiting:
        held = random.choice([held for held in waiting if waiting[held].done()])
        tokens = random.randint(1, held.size.cap or random.choice([50, 128_000]))
        tokens *= waiting.pop(held).exception() is None
        budget.settle(held, tokens / 100, Usage(0, tokens))
        dearest_uncapped = max(dearest_uncapped, 0 if held.size.cap else tokens / 100)
    assert budget.spent <= limit + dearest_uncapped + 1e-9


def test_streams_that_report_no_usage_cannot_take_the_spending_over(ws, server, capsys):
    server.script = lambda _: "x" * 4000  # About a thousand tokens, and so ten dollars.
    client = ws.client(server.client(), prices={"gpt-4o-mini": A_CENT_A_TOKEN})

    def app(input):
        return len(list(chat(client, input, stream=True)))

    ws.execution().run(questions(20), target=app, budget_usd=100)
    assert 1 < len(server.requests) <= 10
    assert "include_usage" in capsys.readouterr().err


def test_each_attempt_of_a_client_that_gets_no_reply_needs_money_of_its_own(ws, server):
    server.script = lambda _: Fault.DROP
    client = ws.client(server.client(max_retries=5), prices={"gpt-4o-mini": A_CENT_A_TOKEN})
    ws.execution().run(questions(1), target=lambda: chat(client, max_tokens=100), budget_usd=1.5)
    assert len(server.requests) == 1
    assert ws.executions["state"].tolist() == ["partial"]


@pytest.mark.slow
def test_the_datasets_of_an_evaluation_draw_on_one_budget(ws, server):
    server.script = lambda _: Answer('{"reason": "Fine.", "score": 5}', tokens_out=100)
    results = ws.execution().run(questions(6), target=shout)
    datasets = {"one": results.where(input="q0"), "rest": results.where(input=ek.ne("q0"))}
    judge = server.model(price=A_CENT_A_TOKEN, max_tokens=100)  # A dollar a verdict.

    done = ws.evaluation("enough", datasets, [ek.Fluency()], judge=judge, budget_usd=6.5)
    assert done.summary()["n"].tolist() == [1, 5]
    with pytest.raises(ek.BudgetError):
        ws.evaluation("short", datasets, [ek.Coherence()], judge=judge, budget_usd=5.5)
    assert len(server.requests) == 6 + 5
