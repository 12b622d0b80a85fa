import asyncio
import json
import time
from datetime import timedelta
from email.utils import format_datetime

import openai
import pytest

import evalkit as ek
from evalkit.core.concurrency import run_sync
from evalkit.core.stamps import now
from evalkit.models.budget import CallEstimate
from evalkit.models.endpoint import Throttle, retry_after
from tests.support.calls import ask, ask_all, logged, new_caller, on_disk, says
from tests.support.openai_server import Answer, Fault, OpenAIServer, Raw


def test_only_the_given_parameters_are_sent_and_the_models_own_win(ws, server):
    ask(new_caller(ws).scope(), server.model(temperature=1), temperature=0, seed=3)
    assert server.requests[0].body == {
        "model": "gpt-4o-mini",
        "messages": says("hello"),
        "temperature": 1,
        "seed": 3,
    }


def test_a_judges_calls_stay_out_of_the_applications_logs(ws, server):
    reply = ask(new_caller(ws).scope(result_id="r", table="evaluator_logs"), server.model())
    [row] = logged(ws, "evaluator_logs")
    assert (row["id"], row["result_id"], len(ws.logs)) == (reply.log_id, "r", 0)


def test_embeddings(ws, server):
    server.script = lambda request: [[len(text), 0.5] for text in request.body["input"]]
    scope = new_caller(ws).scope()
    model = server.model("text-embedding-3-small")
    assert run_sync(scope.embed(model, ["a", "b c"])) == [[1, 0.5], [3, 0.5]]
    assert scope.cost == pytest.approx(3 * 0.02 / 1e6)


def test_the_sdks_environment_variables_are_honoured(ws, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/?api-version=1")
    monkeypatch.setenv("OPENAI_API_KEY", "from-env")
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: a\nX-Zone: b")
    ask(new_caller(ws).scope(), "gpt-4o-mini")
    [request] = server.requests
    names = ("authorization", "openai-organization", "openai-project", "x-team", "x-zone")
    assert [request.headers[name] for name in names] == [
        "Bearer from-env",
        "org",
        "project",
        "a",
        "b",
    ]
    assert request.path == "/v1/chat/completions?api-version=1"


def test_the_key_in_the_environment_is_not_for_other_companies(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example.com/v1")
    hosts = ("gateway.example.com", "api.openai.com", "localhost", "other.example.com")
    headers = [ek.Model("m", base_url=f"https://{host}/v1").headers for host in hosts]
    assert ["authorization" in each for each in headers] == [True, True, True, False]


def test_proxies_are_honoured(ws, server, monkeypatch):
    with OpenAIServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for bypass in ("", "127.0.0.1"):
            monkeypatch.setenv("no_proxy", bypass)
            ask(new_caller(ws, cache=False).scope(), server.model())
    assert [request.path for request in proxy.requests] == [f"{server.url}/chat/completions"]
    assert len(server.requests) == 1


@pytest.mark.parametrize("kind", ["sync", "async", "azure", "logging"])
def test_a_model_can_use_the_users_own_client(ws, server, kind):
    client = {
        "sync": server.client,
        "async": server.async_client,
        "azure": lambda: openai.AzureOpenAI(
            azure_endpoint=server.url[:-3], api_key="k", api_version="2025-01-01"
        ),
        "logging": lambda: ws.client(server.client()),
    }[kind]()
    server.script = lambda request: Fault(503) if request.number == 1 else "fine"
    assert ask(new_caller(ws).scope(), ek.Model("gpt-4o", client=client)).text == "fine"
    assert [row["attempts"] for row in logged(ws)] == [2]
    assert ("/deployments/gpt-4o/" in server.requests[0].path) == (kind == "azure")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [Fault(429), Fault(500), Fault.DROP, Answer("late", delay=1), Raw('{"error":{"code":502}}')],
)
def test_passing_faults_are_retried_in_one_log(ws, server, fault):
    server.script = lambda request: fault if request.number == 1 else "fine"
    reply = ask(new_caller(ws, timeout=0.5).scope(), server.model())
    assert reply.text == "fine"
    assert [(row["attempts"], row["success"]) for row in logged(ws)] == [(2, True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "attempts", "transient"),
    [
        (Fault(500), 5, True),
        (Fault(429), 9, True),
        (Fault(400, "Too long"), 1, False),
        (Fault(403, "Your input was flagged by moderation"), 1, False),
        (Raw("<html>Sign in</html>"), 1, False),
        (Raw('{"choices": []}'), 1, False),
    ],
)
def test_retries_are_bounded_and_a_failure_is_never_cached(ws, server, fault, attempts, transient):
    server.script = lambda _: fault
    caller, model = new_caller(ws), server.model()
    with pytest.raises(ek.CallError) as caught:
        ask(caller.scope(), model)
    assert (len(server.requests), caught.value.transient) == (attempts, transient)

    server.script = None
    assert not ask(caller.scope(), model).cached
    assert [row["success"] for row in logged(ws)] == [False, True]


def test_retry_after_is_honoured_and_left_out_of_the_duration(ws, server):
    server.script = lambda request: Fault(429, retry_after=0.4) if request.number == 1 else "ok"
    started = time.perf_counter()
    reply = ask(new_caller(ws).scope(), server.model())
    assert server.requests[1].time - server.requests[0].time >= 0.4
    assert reply.duration_ms <= (time.perf_counter() - started) * 1000 - 400


def test_the_forms_of_retry_after():
    in_a_minute = format_datetime(now() + timedelta(seconds=60), usegmt=True)
    assert 55 < retry_after({"retry-after": in_a_minute}) <= 60
    assert retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert retry_after({"retry-after": "soon"}) == retry_after({}) == 0


def test_concurrency_falls_to_what_the_server_allows(ws, server):
    serving = []

    def script(request):
        if len(serving) >= 3:
            return Fault(429)
        serving.append(request)
        time.sleep(0.01)
        serving.remove(request)
        return "ok"

    server.script = script
    replies = ask_all(new_caller(ws, concurrency=32), server.model(), 100)
    assert [reply.text for reply in replies] == ["ok"] * 100
    assert len(server.requests) < 170


def test_concurrency_climbs_back():
    throttle = Throttle(8)
    throttle.lower(time.perf_counter())
    assert throttle.limit < 8
    for _ in range(40):
        throttle.lift()
    assert throttle.limit == 8


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (Fault(401), "Check the key"),
        (Fault(404, "No such thing", "model_not_found"), "model's name"),
        (Fault(400, "Invalid model name passed in"), "model's name"),
        (Fault(429, "Pay up", "insufficient_quota"), "Add credit"),
        (Fault(429, retry_after=3600), "wait of 3600 s"),
    ],
)
def test_a_fault_that_all_calls_would_share_stops_them(ws, server, fault, advice):
    server.script = lambda _: fault
    errors = ask_all(new_caller(ws, concurrency=4), server.model(), 200)
    assert {type(error) for error in errors} == {ek.EndpointError}
    [message] = set(map(str, errors))
    assert advice in message
    assert len(server.requests) == len(ws.logs) <= 4


def test_a_firewall_that_blocks_one_case_does_not_stop_the_others(ws, server):
    server.script = lambda request: Fault(403, "Blocked") if request.text == "q3" else "ok"
    outcomes = ask_all(new_caller(ws, concurrency=1), server.model(), 6)
    assert [isinstance(each, ek.CallError) for each in outcomes] == [n == 3 for n in range(6)]
    assert outcomes[-1].text == "ok"


def test_a_dead_endpoint_stops_them(ws):
    with OpenAIServer() as server:
        model = server.model(base_url=server.url.replace("//", "//me:hunter2-hunter2@"))
    errors = ask_all(new_caller(ws), model, 50)
    assert {type(error) for error in errors} == {ek.EndpointError}
    assert server.url in str(errors[0])
    assert b"hunter2" not in on_disk(ws) + str(errors[0]).encode()


def test_a_gateway_with_nothing_behind_it_stops_them(ws, server):
    server.script = lambda _: Fault(502)
    caller, model = new_caller(ws, retries=0), server.model()
    errors = ask_all(caller, model, 100)
    assert isinstance(errors[-1], ek.EndpointError)
    assert len(server.requests) < 30


@pytest.mark.parametrize("own_client", [False, True])
def test_a_key_that_the_server_quotes_is_not_kept(ws, own_client):
    with (
        OpenAIServer(api_key="sk-the-right-one") as server,
        pytest.raises(ek.EndpointError) as caught,
    ):
        key = {"api_key": "sk-the-wrong-one"}
        model = ek.Model("m", client=server.client(**key)) if own_client else server.model(**key)
        ask(new_caller(ws).scope(), model)
    assert b"sk-the" not in on_disk(ws) + str(caught.value).encode()


def test_a_missing_key_is_reported_before_any_call(ws, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(ek.InputError, match="OPENAI_API_KEY"):
        new_caller(ws).check(["gpt-5-mini"])
    assert new_caller(ws).scope().estimate("gpt-5-mini", says("A dry run needs none.")).cost > 0


def test_a_cancelled_call_is_logged_and_frees_its_place(ws, server):
    server.script = lambda request: Answer("ok", delay=5 if request.number == 1 else 0)
    caller, model = new_caller(ws, concurrency=1, budget_usd=1), server.model()

    async def cancel_two():
        calls = [asyncio.create_task(caller.scope().chat(model, says("x"))) for _ in range(2)]
        while not server.requests:
            await asyncio.sleep(0.005)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)

    run_sync(cancel_two())
    assert ask(caller.scope(), model).text == "ok"
    assert [row["error"] for row in logged(ws)] == ["Cancelled before the reply came.", None]


def test_a_rejected_reply_is_paid_but_not_cached_and_its_retry_is(ws, server):
    server.script = lambda request: "nonsense" if request.number == 1 else {"score": 4}
    scope, model = new_caller(ws).scope("case"), server.model()

    def parse(reply):
        return json.loads(reply.text)["score"]

    with pytest.raises(json.JSONDecodeError):
        ask(scope, model, parse=parse)
    assert ask(scope, model, parse=parse).parsed == 4
    again = ask(new_caller(ws).scope("case"), model, parse=parse)
    assert (again.parsed, again.cached, len(server.requests)) == (4, True, 2)
    assert [row["cost"] > 0 for row in logged(ws)] == [True, True, False]


def test_an_estimate_makes_no_call_and_sees_the_cache(ws, server):
    model = server.model(price=ek.Price(1, 10), max_tokens=50)
    ask(new_caller(ws).scope("a"), model, "word " * 800)
    scopes = [new_caller(ws).scope(name) for name in "abc"]
    total = sum((scope.estimate(model, says("word " * 800)) for scope in scopes), CallEstimate())

    assert (total.calls, total.cached, total.tokens_out, len(ws.logs)) == (2, 1, 100, 1)
    assert total.cost == pytest.approx((2000 * 1 + 100 * 10) / 1e6, rel=0.05)
    assert scopes[1].estimate(server.model("unheard-of"), says("x")).cost is None


@pytest.mark.model
def test_the_local_model_answers_and_streams(ws, local_model):
    model = local_model(max_tokens=12)
    question = "What is the capital of France?"
    assert "Paris" in ask(new_caller(ws).scope(), model, question).text
    client = ws.client(openai.OpenAI(base_url=model.url, api_key="none"))
    options = {"stream": True, "stream_options": {"include_usage": True}, **model.params}
    list(client.chat.completions.create(model=model.name, messages=says(question), **options))

    plain, streamed = logged(ws)
    assert (streamed["output"], streamed["tokens_out"]) == (plain["output"], plain["tokens_out"])
    assert 0 < streamed["ttft_ms"] < streamed["duration_ms"]
    assert (plain["provider"], plain["cost"]) == ("local", None)
