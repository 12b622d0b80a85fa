import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import evalkit as ek
from evalkit.core.concurrency import run_sync
from evalkit.runs.case import ScenarioClient
from tests.support.calls import answering, chat, logged, new_caller, on_disk, says
from tests.support.openai_server import Answer, Fault, OpenAIServer, Raw


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def test_calls_are_cached_linked_and_summed_only_inside_a_scope(ws, server):
    server.script = lambda request: Answer(f"#{request.number}", tokens_in=10, tokens_out=5)
    client = ws.client(server.client(), prices={"gpt-4o-mini": ek.Price(1, 2)})
    for result in ("first", "second"):
        with new_caller(ws).scope("case", result_id=result) as scope:
            assert [chat(client).choices[0].message.content for _ in range(2)] == ["#1", "#2"]
        assert (scope.tokens_in, scope.tokens_out, scope.cost) == (20, 10, pytest.approx(4e-5))
    assert chat(client).choices[0].message.content == "#3"

    assert [(row["result_id"], row["cached"], row["cost"]) for row in logged(ws)] == [
        *[("first", False, 2e-5)] * 2,
        *[("second", True, 0)] * 2,
        (None, False, 2e-5),
    ]


def test_whole_streams_are_cached_and_cut_ones_and_errors_are_not(ws, server):
    script = {1: Fault(400), 2: Answer("a b c", cut_after=2), 3: "a b c"}
    server.script = lambda request: script[request.number]
    client, texts = ws.client(server.client()), []
    with new_caller(ws).scope("case"), pytest.raises(openai.BadRequestError):
        chat(client, stream=True)
    for _ in range(3):
        with new_caller(ws).scope("case"):
            texts.append(text_of(chat(client, stream=True)))
    assert (texts, len(server.requests)) == (["a", "a b c", "a b c"], 3)


def test_every_way_to_call_can_be_answered_from_the_cache(ws, server):
    request = {"model": "gpt-4o", "messages": says("hi")}
    has_hook = "on_call_finished" in inspect.signature(openai.OpenAI).parameters
    client = ws.client(server.client(**{"on_call_finished": lambda _: None} if has_hook else {}))
    async_client = ws.client(server.async_client())

    async def target():
        with new_caller(ws).scope("case"):
            chunks = await async_client.chat.completions.create(**request, stream=True)
            raw = await async_client.chat.completions.with_raw_response.create(**request)
            return [
                [chunk async for chunk in chunks],
                raw.parse(),
                client.chat.completions.with_raw_response.create(**request).parse(),
                client.responses.create(model="gpt-4o", input="hi"),
                list(client.responses.create(model="gpt-4o", input="hi", stream=True)),
                client.embeddings.create(model="text-embedding-3-small", input="hi"),
            ]

    assert run_sync(target()) == run_sync(target())
    assert [row["cached"] for row in logged(ws)] == [False] * 6 + [True] * 6


def test_a_replayed_result_takes_as_long_as_the_original_even_with_parallel_calls(ws, server):
    server.script = lambda _: Answer("ok", delay=0.2)
    client = ws.client(server.async_client())

    async def target():
        with new_caller(ws).scope("case") as scope:
            started = time.perf_counter()
            await asyncio.gather(*(chat(client, f"q{n}") for n in range(4)))
        return (time.perf_counter() - started) * 1000, scope.extra_ms

    clock, _ = run_sync(target())
    _, replayed = run_sync(target())
    assert len(server.requests) == 4
    assert 200 <= replayed <= clock


@pytest.mark.parametrize("stream", [False, True])
def test_variants_that_share_a_step_pay_for_it_once(ws, server, stream):
    server.script = lambda request: Answer(f"#{request.number}", delay=0.1)
    client, caller = ws.client(server.client()), new_caller(ws)

    def variant(_):
        with caller.scope("case"):
            reply = chat(client, stream=stream)
            return text_of(reply) if stream else reply.choices[0].message.content

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(variant, range(3))) == ["#1"] * 3
    assert len(server.requests) == 1


def test_a_pinned_client_works_in_any_thread_and_keeps_its_settings(ws, server):
    scope = new_caller(ws).scope("case", result_id="r")
    client = ScenarioClient(scope)(ws.client(server.client(), metadata={"app": "a"}))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(chat, [client] * 3))
    assert [(row["result_id"], row["metadata"]) for row in logged(ws)] == [("r", {"app": "a"})] * 3
    assert scope.calls == 3


def test_a_gateway_header_is_part_of_the_key_but_a_key_or_trace_is_not(ws, server):
    headers = [
        {"x-route": "a"},
        {"x-route": "b"},
        {"x-route": "a", "traceparent": "1", "x-key": "2"},
    ]
    for extra in headers:
        with new_caller(ws).scope("case"):
            chat(ws.client(server.client()), extra_headers=extra)
    assert [row["cached"] for row in logged(ws)] == [False, False, True]


@pytest.mark.parametrize("options", [{"store_text": False}, {"redact": lambda text: "[hidden]"}])
def test_the_cache_holds_no_text_that_the_log_may_not(ws, server, options):
    with new_caller(ws).scope("case"):
        chat(ws.client(server.client(), **options), "my diagnosis")
    assert b"diagnosis" not in on_disk(ws)


def test_the_budget_stops_a_target_even_if_it_swallows_the_error(ws, server):
    server.script = lambda _: Answer("ok", tokens_in=0, tokens_out=1000)
    client = ws.client(server.client(), prices={"gpt-4o-mini": ek.Price(0, 1000)})
    with new_caller(ws, budget_usd=3.5).scope("case") as scope, pytest.raises(ek.BudgetError):
        while True:
            chat(client, max_tokens=1000)
    assert len(server.requests) == len(ws.logs) == 3
    assert isinstance(scope.stop_cause(None), ek.BudgetError)


def test_a_budget_refuses_an_unpriced_model(ws, server):
    with (
        new_caller(ws, budget_usd=1).scope(),
        pytest.raises(ek.BudgetError, match="no known price"),
    ):
        chat(ws.client(server.client()), model="unheard-of")
    assert not server.requests


def test_a_target_never_waits_for_its_own_open_stream(ws, server):
    client = ws.client(server.client())
    with new_caller(ws, budget_usd=1).scope("case") as scope:
        unread = chat(client, stream=True)
        chat(client, "meanwhile")
    assert (scope.calls, scope.cost) == (2, None)
    assert ws.logs.where(success=False).df().id.tolist() == [ek.log_id(unread)]


def test_a_stream_that_stepped_aside_counts_once_at_its_real_cost(ws, server):
    server.script = lambda _: Answer("ok", tokens_out=1)
    client = ws.client(server.client(), prices={"gpt-4o-mini": ek.Price(0, 10_000)})
    options = {"max_tokens": 100, "stream": True, "stream_options": {"include_usage": True}}
    with new_caller(ws, budget_usd=2.5).scope("case") as scope:
        for _ in range(5):
            for stream in [chat(client, **options), chat(client, **options)]:
                list(stream)
    assert scope.cost == pytest.approx(0.1)


def test_a_background_response_that_is_never_polled_is_still_logged(ws, server):
    server.script = lambda _: Raw('{"id": "resp_1", "status": "queued", "output": []}')
    with new_caller(ws).scope("case", result_id="r"):
        ws.client(server.client()).responses.create(model="gpt-4o", input="hi", background=True)
    assert [(row["result_id"], row["tokens_in"]) for row in logged(ws)] == [("r", None)]


def test_a_firewall_that_blocks_one_case_of_a_target_stops_nothing(ws, server):
    server.script = lambda request: Fault(403) if request.text == "b" else "ok"
    client, cases = server.client(), [{"input": text} for text in "abc"]
    results = ws.execution().run(cases, target=lambda input: chat(client, input).id, label="app")
    assert results.df().error.notna().tolist() == [False, True, False]


def test_only_errors_that_every_case_would_share_stop_the_run(ws):
    def cause(client):
        try:
            try:
                with answering(new_caller(ws).scope()) as scope:
                    chat(client)
            except openai.APIError as error:
                raise RuntimeError("the application's own wrapper") from error
        except RuntimeError as error:
            return scope.stop_cause(error)

    with OpenAIServer(lambda _: Fault(500), api_key="sk-the-right-one") as server:
        assert cause(server.client(max_retries=0)) is None
        stop = cause(server.client(api_key="sk-the-wrong-one"))
    assert "Check the key" in str(stop)
    assert "wrong-one" not in str(stop)
    assert "server is up" in str(cause(server.client(max_retries=0)))
