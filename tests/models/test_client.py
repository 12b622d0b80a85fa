import asyncio
import gc
import gzip
import json
import re
import threading
import time

import openai
import pydantic
import pytest

import evalkit as ek
from tests.support.calls import chat, logged, on_disk, says
from tests.support.openai_server import Answer, Fault, OpenAIServer, Raw


def test_a_call_is_logged_with_its_cost(ws, server):
    server.script = lambda _: Answer("Paris", tokens_in=1000, tokens_out=500)
    reply = chat(ws.client(server.client(), metadata={"app": "atlas"}), "Capital of France?")

    [row] = logged(ws)
    assert reply.choices[0].message.content == row["output"] == "Paris"
    assert row["input"] == "Capital of France?"
    assert row["cost"] == pytest.approx(0.001 * 0.15 + 0.0005 * 0.6)
    assert (row["success"], row["cached"], row["attempts"]) == (True, False, 1)
    assert (row["tokens_total"], row["metadata"]) == (1500, {"app": "atlas"})
    assert row["duration_ms"] > 0


def test_the_copy_keeps_type_and_settings_and_the_original_stays_unlogged(ws, server):
    original = server.client(timeout=7, max_retries=5, default_headers={"x-team": "a"})
    client = ws.client(original)
    assert (type(client), client.timeout, client.max_retries) == (openai.OpenAI, 7, 5)

    chat(original)
    chat(client.with_options(timeout=3).copy(max_retries=0))
    chat(ws.client(client))
    assert len(ws.logs) == 2
    assert [request.headers["x-team"] for request in server.requests] == ["a"] * 3


def test_azure_and_aiohttp_clients(ws, server):
    azure = {"azure_endpoint": server.url[:-3], "api_key": "k", "api_version": "2025-01-01"}
    client = ws.client(openai.AzureOpenAI(**azure))
    chat(client)

    async def use_async_clients():
        async with ws.client(openai.AsyncAzureOpenAI(**azure)) as client:
            await chat(client)
        async with ws.client(
            server.async_client(http_client=openai.DefaultAioHttpClient())
        ) as client:
            [chunk async for chunk in await chat(client, stream=True)]

    asyncio.run(use_async_clients())
    assert type(client) is openai.AzureOpenAI
    assert "/deployments/gpt-4o-mini/" in server.requests[0].path
    assert [row["output"] for row in logged(ws)] == ["Here is a short answer about hello"] * 3


def test_a_retried_call_is_one_log(ws, server):
    server.script = lambda request: Fault(429, retry_after=0.01) if request.number < 3 else "ok"
    chat(ws.client(server.client()))
    [row] = logged(ws)
    assert (row["attempts"], row["success"]) == (3, True)
    assert row["duration_ms"] >= 20  # What the application waited.


def test_errors_and_timeouts_are_logged_and_raised_unchanged(ws, server):
    client = ws.client(server.client(max_retries=0, timeout=0.1))
    server.script = lambda _: Fault(500, "Overloaded")
    with pytest.raises(openai.InternalServerError) as caught:
        chat(client)
    server.script = lambda _: Answer("late", delay=0.5)
    with pytest.raises(openai.APITimeoutError):
        chat(client)

    failed, late = logged(ws)
    assert (failed["error"], failed["cost"]) == ("HTTP 500: Overloaded", None)
    assert failed["id"] == ek.log_id(caught.value)
    assert (late["success"], late["status_code"]) == (False, None)
    assert "timed out" in late["error"]


def test_a_stream_is_passed_on_as_it_comes(ws, server):
    server.script = lambda _: Answer("a b c d e f", gap=0.04)
    stream = chat(ws.client(server.client()), stream=True, stream_options={"include_usage": True})
    arrivals = [time.perf_counter() for _ in stream]

    [row] = logged(ws)
    assert arrivals[-1] - arrivals[0] > 0.1
    assert 40 <= row["ttft_ms"] < row["duration_ms"] - 100  # The first chunk holds only the role.
    assert (row["output"], row["tokens_out"], row["id"]) == ("a b c d e f", 6, ek.log_id(stream))


@pytest.mark.slow
def test_the_other_ways_to_call(ws, server):
    class City(pydantic.BaseModel):
        name: str

    client, request = ws.client(server.client()), {"model": "gpt-4o", "messages": says("hi")}
    parsed = client.chat.completions.parse(**request, response_format=City)
    raw = client.chat.completions.with_raw_response.create(**request)
    with client.chat.completions.with_streaming_response.create(**request) as streamed:
        b"".join(streamed.iter_bytes(7))
    with client.chat.completions.stream(**request) as helper:
        helper.until_done()
    events = client.responses.create(
        model="gpt-4o", input="hi", instructions="Be kind.", stream=True
    )
    list(events)
    vectors = client.embeddings.create(model="text-embedding-3-small", input="hi")
    with pytest.raises(openai.NotFoundError):
        client.models.list()

    rows = logged(ws)
    replies = (parsed, raw, streamed, helper, events, vectors)
    assert [row["id"] for row in rows] == [ek.log_id(reply) for reply in replies]
    assert [row["error"] for row in rows] == [None] * 6
    assert rows[4]["input"] == [{"role": "system", "content": "Be kind."}, *says("hi")]
    assert "data" not in json.loads(rows[5]["response"])


def test_a_compressed_stream(ws, server):
    events = 'data: {"choices":[{"delta":{"content":"é"},"finish_reason":"stop"}]}\n\n'
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
    server.script = lambda _: Raw(gzip.compress(events.encode()), headers=headers)
    list(chat(ws.client(server.client()), stream=True))
    assert [(row["output"], row["success"]) for row in logged(ws)] == [("é", True)]


def test_streams_that_do_not_finish_are_failures_with_their_text(ws, server):
    client = ws.client(server.client())
    server.script = lambda _: Answer("a b c", cut_after=3)
    list(chat(client, stream=True))
    server.script = lambda _: Answer("a b c", gap=0.3)
    with chat(client, stream=True) as stream:
        next(stream)
    with pytest.raises(Exception, match="timed out"):  # Which class depends on the SDK's version.
        list(chat(client, stream=True, timeout=0.1))

    cut, closed, broken = logged(ws)
    assert cut["output"] == "a b"
    assert "ended before" in cut["error"]
    assert "application closed" in closed["error"]
    assert "ReadTimeout" in broken["error"]


def test_a_stream_that_is_dropped_unread_is_logged(ws, server):
    chat(ws.client(server.client()), stream=True)
    gc.collect()
    deadline = time.monotonic() + 10
    while not len(ws.logs) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [row["success"] for row in logged(ws)] == [False]


def test_labels_and_feedback_for_single_calls(ws, server):
    client = ws.client(server.client(), metadata={"app": "a", "tier": "free"})
    with ek.log_context(event_id="turn-1", metadata={"tier": "paid"}) as ids:
        with ek.log_context(metadata={"step": 1}):
            reply = chat(client)
        elsewhere = threading.Thread(target=chat, args=(client,))
        elsewhere.start()
        elsewhere.join()
    ws.feedback(ek.log_id(reply), -1)

    first, second = logged(ws)
    assert ids == [first["id"]]
    assert first["metadata"] == {"app": "a", "tier": "paid", "step": 1}
    assert (first["event_id"], first["feedback"], second["event_id"]) == ("turn-1", -1, None)
    with pytest.raises(ek.NotFoundError, match="log_context"):
        ek.log_id(reply.choices[0])


def test_own_prices_and_unpriced_models(ws, server):
    server.script = lambda _: Answer("x", tokens_in=100, tokens_out=10)
    client = ws.client(server.client(), prices={"mine": ek.Price(2, 30)}, provider="acme")
    chat(client, model="mine")
    chat(client, model="unheard-of")
    assert [(row["provider"], row["cost"]) for row in logged(ws)] == [
        ("acme", 0.0005),
        ("acme", None),
    ]


def test_text_can_be_redacted_even_when_a_stream_splits_it(ws, server):
    server.script = lambda request: f"Your card is {request.text}"
    client = ws.client(server.client(), redact=lambda text: re.sub(r"\d{4} \d{4}", "[card]", text))
    chunks = chat(client, "4111 9876", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).endswith("4111 9876")
    assert [(row["input"], row["output"]) for row in logged(ws)] == [
        ("[card]", "Your card is [card]")
    ]
    assert b"4111 9876" not in on_disk(ws)


@pytest.mark.parametrize("options", [{"store_text": False}, {"redact": lambda text: int(text)}])
def test_no_text_is_stored_when_turned_off_or_when_redaction_fails(ws, server, options, caplog):
    client = ws.client(server.client(), **options)
    chat(client, "my diagnosis")
    server.script = lambda request: Fault(400, f"Cannot process {request.text}")
    with pytest.raises(openai.BadRequestError):
        chat(client, "my diagnosis")

    assert [(row["success"], row["tokens_in"]) for row in logged(ws)] == [(True, 2), (False, None)]
    assert b"diagnosis" not in on_disk(ws) + caplog.text.encode()


def test_keys_are_never_stored(ws):
    with OpenAIServer(api_key="sk-the-right-one") as server:
        tool = {"type": "mcp", "server_label": "crm", "authorization": "sk-for-a-tool"}
        ws.client(server.client()).responses.create(model="gpt-4o", input="hi", tools=[tool])
        with pytest.raises(openai.AuthenticationError, match="sk-the-wrong-one"):
            chat(ws.client(server.client(api_key="sk-the-wrong-one")))
    assert len(ws.logs) == 2
    assert b"sk-the" not in on_disk(ws)
    assert b"sk-for" not in on_disk(ws)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_to_log_does_not_reach_the_application(ws, server, monkeypatch, caplog, stream):
    def full_disk(rows):
        raise OSError("No space left on device")

    monkeypatch.setattr(ws._store.buffer, "append", full_disk)
    assert list(chat(ws.client(server.client()), stream=stream))
    assert "No space left" in caplog.text


def test_a_stream_of_an_odd_shape_reaches_the_application(ws, server):
    events = 'data: {"choices":[7]}\n\ndata: {"choices":[{"delta":"x"}]}\n\ndata: [DONE]\n\n'
    server.script = lambda _: Raw(events, headers={"content-type": "text/event-stream"})
    assert len(list(chat(ws.client(server.client()), stream=True))) == 2
    assert "not in its API's format" in logged(ws)[0]["error"]


@pytest.mark.parametrize(
    "options", [{"client": "sk-123"}, {"metadata": "a"}, {"prices": {"m": 2}}, {"redact": "x"}]
)
def test_bad_arguments_are_refused(ws, server, options):
    with pytest.raises(ek.InputError):
        ws.client(**{"client": server.client(), **options})
