"""`ws.span_processor`, with OpenTelemetry's SDK and real instrumentations."""

import contextlib
import json
import sys

import pytest

import evalkit as ek
from tests.models.test_frameworks import CASES, pydantic_ai, script
from tests.support.calls import chat, logged, on_disk, says
from tests.support.openai_server import Answer, Fault
from tests.support.running import ask, rows

sdk = pytest.importorskip("opentelemetry.sdk.trace")
CALL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
CALL |= {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 200}
COST = (1000 * 2.5 + 200 * 10) / 1e6


@pytest.fixture
def provider(caplog):
    provider = sdk.TracerProvider()
    yield provider
    provider.shutdown()
    assert not [r.message for r in caplog.get_records("call") if r.name == "evalkit"]


@pytest.fixture
def span(provider):
    tracer = provider.get_tracer("app")
    return lambda name, attributes=None: tracer.start_as_current_span(name, attributes=attributes)


@pytest.fixture
def openinference(provider, server):
    instrumentor = pytest.importorskip("openinference.instrumentation.openai").OpenAIInstrumentor()
    instrumentor.instrument(tracer_provider=provider, skip_dep_check=True)
    server.script = lambda request: Answer("Paris", tokens_in=1000, tokens_out=200)
    yield
    instrumentor.uninstrument()


def tree(ws):
    """Each step's kind and name, and its parent's name."""
    steps = logged(ws, "steps")
    names = {step["id"]: step["name"] for step in steps}
    return [(s["kind"], s["name"], s["parent_id"] and names[s["parent_id"]]) for s in steps]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("also", ["nothing", "capture", "client", "run"])
def test_a_call_is_one_log_in_its_spans_trace(
    ws, server, provider, span, openinference, also, stream
):
    provider.add_span_processor(ws.span_processor({"app": "shop"}))
    client = ws.client(server.client()) if also == "client" else server.client()
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with (
        ws.capture() if also == "capture" else contextlib.nullcontext(),
        ws.execution("e").scenario("a") if also == "run" else contextlib.nullcontext(),
        span("request", {"session.id": "chat-1"}) as request,
    ):
        reply = chat(client, "Capital?", model="gpt-4o", **options)
        assert list(reply)
    [log], (_, step) = logged(ws), logged(ws, "steps")
    assert tree(ws) == [("other", "request", None), ("model", "gpt-4o", "request")]
    assert (log["input"], log["output"], log["cost"]) == ("Capital?", "Paris", pytest.approx(COST))
    trace = f"{request.get_span_context().trace_id:032x}"
    assert (log["event_id"], log["session_id"], log["finish_reason"]) == (trace, "chat-1", "stop")
    assert step["output"] == "Paris"
    assert (step["log_id"], step["event_id"], step["session_id"]) == (log["id"], trace, "chat-1")


def test_steps_and_spans_nest_in_each_other_and_failures_show(ws, provider, span):
    provider.add_span_processor(ws.span_processor())
    provider.add_span_processor(ws.span_processor())  # As when a notebook's cell is run again.
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "lookup"}
    tool["gen_ai.tool.call.arguments"] = '{"order": 7, "api_key": "made-up-0123456789"}'
    with span("GET /", {"http.method": "GET"}), ek.step("agent", kind="agent"):
        with contextlib.suppress(KeyError), span("execute_tool", tool), ek.step("parse"):
            raise KeyError(7)
        with span("SELECT", {"db.system": "sqlite"}):
            pass
    assert tree(ws) == [
        ("other", "GET /", None),
        ("agent", "agent", "GET /"),
        ("tool", "lookup", "agent"),
        ("other", "parse", "lookup"),
    ]
    steps = logged(ws, "steps")
    assert (steps[2]["input"], steps[2]["error"]) == ({"order": 7}, "KeyError: 7")
    assert len({step["event_id"] for step in steps}) == 1


@pytest.mark.framework
@pytest.mark.parametrize("captures", [False, True])
def test_pydantic_ais_spans_belong_to_their_result(ws, server, provider, span, captures):
    module = pytest.importorskip("pydantic_ai")
    provider.add_span_processor(ws.span_processor())
    server.script = script

    def used(steps):
        return json.dumps([(s["kind"], s["input"]) for s in steps if s["kind"] == "tool"])

    module.Agent.instrument_all(module.InstrumentationSettings(tracer_provider=provider))
    try:
        with ws.capture() if captures else contextlib.nullcontext(), span("nightly"):
            execution = ws.execution("e", [ek.ToolCalls(), used])
            results = rows(execution.run(CASES[:2], target=pydantic_ai(server)))
    finally:
        module.Agent.instrument_all(False)
    assert len(ws.logs) == 4
    for result in results:
        assert (result["tool_calls_match"], result["tokens_in"]) == (1, 3000)
        assert json.loads(result["used"]) == [["tool", {"city": result["scenario"]}]]
        steps, logs = (t.where(result_id=result["id"]).df() for t in (ws.steps, ws.logs))
        assert steps.kind.tolist() == ["agent", "model", "tool", "model"]
        assert (steps.log_id.dropna().tolist(), logs.output[1]) == (logs.id.tolist(), "Yes.")
        assert {*steps.event_id, *logs.event_id} == {result["id"]}


def test_a_call_that_only_a_span_shows_counts_once_for_its_result(ws, provider, span):
    provider.add_span_processor(ws.span_processor())
    found = {
        "openinference.span.kind": "RETRIEVER",
        "retrieval.documents.0.document.content": "Oslo",
    }

    def app(input):
        with span("search", found):
            pass
        with span("framework", CALL), span("sdk", CALL):
            return "Oslo"

    [result] = rows(ws.execution("e").run([{"input": "a"}], target=app))
    assert (result["tokens_in"], result["retrieved"]) == (1000, ["Oslo"])
    assert result["cost"] == pytest.approx(COST)
    assert [log["result_id"] for log in logged(ws)] == [result["id"]]
    assert tree(ws)[1:] == [("chain", "framework", None), ("model", "gpt-4o", "framework")]
    with ws.execution("s").scenario("one") as scenario, span("test"):
        app("a")
        scenario.evaluate(input="a", output="Oslo")
    assert rows(ws.results.where(execution="s"))[0]["retrieved"] == ["Oslo"]


def test_a_span_that_was_never_the_current_one_is_the_same_call(ws, server, provider):
    provider.add_span_processor(ws.span_processor())
    server.script = lambda request: Answer("Paris", tokens_in=1000, tokens_out=200)
    by_callback = provider.get_tracer("callbacks").start_span("ChatOpenAI")
    chat(ws.client(server.client()), model="gpt-4o")
    by_callback.set_attributes(CALL)
    by_callback.end()
    assert [step["log_id"] for step in logged(ws, "steps")] == [log["id"] for log in logged(ws)]
    assert len(ws.logs) == 1


@pytest.mark.parametrize("store_text", [True, False])
def test_a_calls_text_may_be_in_its_events(ws, provider, span, store_text):
    provider.add_span_processor(ws.span_processor(store_text=store_text))
    with span("chat", CALL) as call:
        call.add_event("gen_ai.user.message", {"content": '[{"text": "Capital of Norway?"}]'})
        call.add_event("gen_ai.choice", {"message": '[{"text": "Oslo"}]'})
    [log] = logged(ws)
    said = ("Capital of Norway?", "Oslo") if store_text else (None, None)
    assert (log["input"], log["output"]) == said
    assert store_text or "Norway" not in repr(logged(ws, "steps"))


@pytest.mark.parametrize("privacy", [{"store_text": False}, {"redact": lambda text: "x"}])
def test_text_is_kept_out(ws, server, provider, span, openinference, privacy):
    provider.add_span_processor(ws.span_processor(**privacy))
    client = server.client().with_options(max_retries=0)
    ws.execution("e").run([{"input": "a"}], target=lambda input: len(ask(client, "Ann's secret")))
    server.script = lambda request: Fault(400, "Ann's secret is bad")
    attributes = {"input.value": json.dumps(says("Ann's secret")), "question": "Ann's secret"}
    with contextlib.suppress(Exception), span("app", attributes):
        chat(client, "Ann's secret")
    assert [log["success"] for log in logged(ws)] == [True, False]
    assert "Ann's" not in repr(logged(ws, "steps")) and "Paris" not in repr(logged(ws, "steps"))
    assert b"Ann's" not in on_disk(ws)


def test_without_the_sdk_the_error_says_what_to_install(ws, monkeypatch):
    monkeypatch.delitem(sys.modules, "evalkit.models.span_processor", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(ek.InputError, match="pip install opentelemetry-sdk"):
        ws.span_processor()
