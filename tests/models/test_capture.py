"""`ws.capture()`, and the calls that a run sees without it."""

import asyncio
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import aiohttp
import httpx2
import openai
import pytest

import evalkit as ek
from tests.support.calls import chat, logged, on_disk, says
from tests.support.openai_server import Answer, Fault
from tests.support.running import ask, questions, rows

A_CENT_A_TOKEN = {"gpt-4o-mini": ek.Price(0, 10_000)}


def test_a_block_logs_any_client_once_and_then_restores_everything(ws, server):
    def methods():
        classes = (httpx2.Client, aiohttp.ClientSession, openai.OpenAI, threading.Thread)
        return [dict(vars(kind)) for kind in classes]

    before, client = methods(), server.client()
    with ws.capture(metadata={"app": "a"}):
        reply = chat(client, "one")
        chat(client, "one")  # Outside a run, nothing is cached.
        chat(ws.client(client, metadata={"app": "b"}), "two")
    chat(client, "three")

    assert [(log["input"], log["metadata"]["app"]) for log in logged(ws)] == [
        *[("one", "a")] * 2,
        ("two", "b"),
    ]
    assert (ek.log_id(reply), len(server.requests)) == (logged(ws)[0]["id"], 4)
    assert methods() == before


def test_calling_it_again_logs_once_and_other_traffic_is_left_alone(ws, server):
    first, second = ws.capture(), ws.capture(store_text=False)
    try:
        chat(server.client())
        for path, body in [("/responses", {"survey": 1}), ("/messages", {"to": "a"}), ("/a", {})]:
            httpx2.post(server.url + path, json=body)
        httpx2.post(f"{server.url}/chat/completions", content=iter([b"streamed"]))
    finally:
        first.stop()
        second.stop()
    assert [(log["input"], log["success"]) for log in logged(ws)] == [(None, True)]


def test_retries_are_one_log_and_evalkits_own_calls_are_not_logged_twice(ws, server):
    server.script = lambda request: Fault(429, retry_after=0.01) if request.number == 1 else "ok"
    models = [server.model(), ek.Model("other", client=server.client())]
    with ws.capture():
        chat(server.client())
        ws.execution("e").run(questions(1), models=models)
    assert [log["attempts"] for log in logged(ws)] == [2, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_bare_aiohttp_is_logged_and_answered_from_the_cache(ws, server, stream):
    seen = []

    async def own_middleware(request, send):
        seen.append(request.url)
        return await send(request)

    async def app(messages):
        body = {"model": "gpt-4o-mini", "messages": messages, "stream": stream}
        async with (
            aiohttp.ClientSession(middlewares=[own_middleware], raise_for_status=True) as session,
            session.post(f"{server.url}/chat/completions", json=body) as response,
        ):
            if stream:
                return b"".join([line async for line in response.content]).decode()
            return (await response.json())["choices"][0]["message"]["content"]

    with ws.capture():
        first, second = (rows(ws.execution("e").run(questions(1), target=app))[0] for _ in "12")
    assert first["output"] == second["output"] is not None
    assert ([log["cached"] for log in logged(ws)], len(seen)) == ([False, True], 2)


@pytest.mark.slow
def test_a_call_that_was_never_handed_over_is_counted_but_not_cached_or_stored(ws, server):
    server.script = lambda _: Answer("a diagnosis", tokens_in=1000, tokens_out=100)
    client = server.client()
    for _ in range(2):
        results = ws.execution("e").run(questions(1), target=lambda: len(ask(client, "a symptom")))
    [result] = rows(results)
    assert (result["tokens_in"], result["cost"]) == (1000, pytest.approx(0.00021))
    assert (result["messages"], result["tool_calls"], len(server.requests)) == (None, None, 2)
    stored = on_disk(ws) + ws.history.df().to_csv().encode()
    assert b"diagnosis" not in stored and b"symptom" not in stored


def in_a_thread(work):
    done = []
    thread = threading.Thread(target=lambda: done.append(work()))
    thread.start()
    thread.join()
    return done[0]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["thread", "executor", "pool", "loop"])
def test_a_targets_threads_belong_to_its_case(ws, server, way):
    server.script = lambda request: Answer(request.text, tokens_out=1, delay=0.01)
    client = server.client()
    with ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool, ws.capture():
        executor.submit(int).result()  # Its thread is older than the run.

        async def on_a_loop(work):
            return await asyncio.get_running_loop().run_in_executor(None, work)

        run = {
            "thread": in_a_thread,
            "executor": lambda work: executor.submit(work).result(),
            "pool": lambda work: pool.map(lambda _: work(), [1])[0],
            "loop": lambda work: asyncio.run(on_a_loop(work)),
        }[way]
        results = ws.execution("e").run(
            questions(8), target=lambda input: run(lambda: ask(client, input)), concurrency=4
        )
        executor.submit(ask, client, "afterwards").result()
    owners = {result["input"]: result["id"] for result in rows(results)}
    assert {log["input"]: log["result_id"] for log in logged(ws)} == {**owners, "afterwards": None}


def test_a_worker_that_the_first_case_started_serves_the_later_ones(ws, server):
    client, jobs, answers = server.client(), queue.Queue(), queue.Queue()
    worker = threading.Thread(
        target=lambda: [answers.put(ask(client, q)) for q in iter(jobs.get, None)]
    )

    def app(input):
        if not worker.is_alive():
            worker.start()
        jobs.put(input)
        return answers.get()

    results = ws.execution("e").run(questions(3), target=app)
    jobs.put(None)
    assert [log["result_id"] for log in logged(ws)] == [result["id"] for result in rows(results)]


@pytest.mark.slow
@pytest.mark.parametrize("cap", [{"max_tokens": 100}, {}])
def test_threads_cannot_pass_the_budget_by_more_than_one_reply(ws, server, cap, capsys):
    server.script = lambda r: Answer("ok", tokens_out=1 if r.number == 1 else 100, delay=0.01)
    client = server.client()

    def app(input):
        with ThreadPoolExecutor(4) as pool:
            return len(list(pool.map(lambda n: chat(client, f"{input}{n}", **cap), range(4))))

    with ws.capture(prices=A_CENT_A_TOKEN):
        ws.execution("e").run(questions(9), target=app, budget_usd=5.5, concurrency=3)
    assert 3 <= ws.logs.df().cost.sum() <= 5.5
    assert "Stopped at" in capsys.readouterr().err


def test_the_message_says_when_the_last_reply_passed_the_budget(ws, server, capsys):
    server.script = lambda request: Answer("ok", tokens_out=1 if request.number == 1 else 900)
    model = server.model(price=A_CENT_A_TOKEN["gpt-4o-mini"])
    ws.execution("e").run(questions(20), models=[model], budget_usd=5)
    assert len(server.requests) == 2
    assert "$9.01: the last reply took it past the $5 budget" in capsys.readouterr().err


def test_a_budget_that_saw_no_call_says_so(ws, capsys):
    ws.execution("e").run(questions(1), target=lambda input: input, budget_usd=1)
    assert "saw no call" in capsys.readouterr().err


def test_a_result_has_the_tool_calls_and_messages_of_its_calls(ws, server):
    calling = Answer(tool_calls=[("sky", {"city": "Oslo"})])
    server.script = lambda request: calling if request.number == 1 else "Wet."
    client = server.client()

    def app(input):
        first = client.responses.create(model="m", input=input, instructions="Be brief.")
        result = {
            "type": "function_call_output",
            "call_id": first.output[-1].call_id,
            "output": "1",
        }
        last = client.responses.create(model="m", input=[result], previous_response_id=first.id)
        ask(client, "Is this polite?")
        return last

    with ws.capture():
        [result] = rows(ws.execution("e").run(questions(1), target=app))
    assert [json.loads(call["function"]["arguments"]) for call in result["tool_calls"]] == [
        {"city": "Oslo"}
    ]
    roles = [turn["role"] for turn in result["messages"]]
    assert (roles, result["output"]) == (
        ["system", "user", "assistant", "tool", "assistant"],
        "Wet.",
    )


def test_a_result_holds_no_text_that_its_logs_may_not(ws, server):
    client = server.client()
    with ws.capture(redact=lambda text: text.replace("secret", "[…]")):
        results = ws.execution("e").run(questions(1), target=lambda: len(ask(client, "a secret")))
    assert "secret" not in results.df().to_csv()


@pytest.mark.parametrize(("cut_after", "error"), [(2, "ended before"), (None, None)])
def test_a_broken_stream_is_an_error_but_one_that_was_closed_is_not(ws, server, cut_after, error):
    server.script = lambda _: Answer("Q0 and more", cut_after=cut_after, gap=0.02)
    client = server.client()

    def app(input):
        with chat(client, input, stream=True) as chunks:
            pieces = (chunk.choices[0].delta.content for chunk in chunks)
            return "".join(filter(None, pieces)) if cut_after else next(filter(None, pieces))

    [result] = rows(ws.execution("e").run(questions(1), target=app))
    assert error in result["error"] if error else result["error"] is None


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", ["anthropic", "google.genai"])
def test_another_sdks_reply_stands_for_its_text_and_tool_calls(ws, server, sdk, stream):
    module = pytest.importorskip(sdk)
    server.script = lambda _: Answer("Looking.", tool_calls=[("sky", {"city": "Oslo"})])

    def app():
        if sdk == "anthropic":
            client = module.Anthropic(base_url=server.root, api_key="k")
            return client.messages.create(
                model="m", max_tokens=9, messages=says("q"), stream=stream
            )
        models = gemini.models
        return (models.generate_content_stream if stream else models.generate_content)(
            model="m", contents="q"
        )

    if sdk != "anthropic":
        gemini = module.Client(api_key="k", http_options={"base_url": server.root})
    [result] = rows(ws.execution("e").run(questions(1), target=app))
    assert (result["output"], result["tool_calls"][0]["function"]["name"]) == ("Looking.", "sky")


def test_a_session_comes_from_the_context_or_from_the_usual_names(ws, server):
    client = ws.client(server.client())
    with ek.log_context(session_id=81, metadata={"thread_id": "other"}):
        chat(client)
    with ek.log_context(metadata={"conversationId": "a"}):
        chat(client)
    chat(client, metadata={"session_id": "b"})
    chat(client)
    assert [log["session_id"] for log in logged(ws)] == ["81", "a", "b", None]
