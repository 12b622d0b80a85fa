"""Anthropic, Gemini and Bedrock: real exchanges with their published values, and our requests."""

import asyncio
import base64
import contextlib
import json
import re

import pydantic
import pytest

import evalkit as ek
from evalkit.models.providers import read_exchange
from tests.support.calls import logged
from tests.support.openai_server import Answer, Fault, OpenAIServer, Raw
from tests.support.running import questions, rows

ENDINGS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "STOP"), "stop"),
    **dict.fromkeys(("max_tokens", "MAX_TOKENS"), "length"),
    **dict.fromkeys(("SAFETY", "MODEL_ARMOR", "prompt blocked: MODEL_ARMOR"), "content_filter"),
}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(24)


def exchanges(shared, api):
    lines = (shared / f"formats/{api}-http/pairs.jsonl").read_text().splitlines()
    return dict(enumerate(map(json.loads, lines), 1))


def right_values(shared, api):
    """The rows of the table that comes with the exchanges, less those that are no call."""
    section = (shared / "PROVIDERS.md").read_text().split(f"## {api}-http")[1].split("\n## ")[0]
    table = [[c.strip() for c in line.split("|")[1:-1]] for line in section.splitlines()]
    return {int(row[0]): row for row in table if row and row[0].isdigit() and row[8] != "no call"}


def assert_right(by_line, wanted):
    assert by_line.keys() == wanted.keys()
    for line, (_, _, model, sent, cached, put, made, thought, ok, ending, tools) in wanted.items():
        log = by_line[line]
        counts = [None if n == "-" else int(n) for n in (sent, cached, made, thought)]
        assert [log[f"tokens_{k}"] for k in ("in", "cached", "out", "reasoning")] == counts, line
        assert log["success"] == (ok == "yes"), line
        assert log["model"] in (model, re.sub(r"-\d{8}$", "", model)), line
        body = json.loads(log["response"])
        reply = read_exchange(None, body)
        assert reply.usage.cache_write == (None if put == "-" else int(put)), line
        name, _, times = tools.partition(" x")
        assert [call.name for call in reply.answer.tool_calls] == [name] * int(times or bool(name))
        assert log["finish_reason"] == ("tool_calls" if name else ENDINGS.get(ending)), line


def replaying(pairs):
    def script(request):
        pair = pairs[int(request.headers["x-line"])]
        if isinstance(body := pair["response_body"], str):
            return Raw(body, pair["status"], {"content-type": "text/event-stream"})
        return Raw(json.dumps(body), pair["status"])

    return OpenAIServer(script)


@pytest.mark.slow
@pytest.mark.parametrize("api", ["anthropic", "gemini", "bedrock"])
def test_imported_exchanges_have_the_published_values(ws, shared, api):
    ws.import_logs(shared / f"formats/{api}-http/pairs.jsonl")
    lines = {pair["source"]: line for line, pair in exchanges(shared, api).items()}
    assert_right(
        {lines[log["metadata"]["source"]]: log for log in logged(ws)}, right_values(shared, api)
    )


def test_imported_answers_and_costs(ws, shared):
    ws.import_logs([shared / f"formats/{api}-http/pairs.jsonl" for api in ("anthropic", "gemini")])
    logs = {log["metadata"]["source"]: log for log in logged(ws)}
    claude, gemini = (
        {line: logs.get(pair["source"]) for line, pair in exchanges(shared, api).items()}
        for api in ("anthropic", "gemini")
    )
    assert (claude[3]["output"], gemini[2]["output"]) == ("2", "The capital of France is Paris.\n")
    assert [turn["role"] for turn in claude[11]["input"]] == ["user", "assistant", "tool"]
    # Sonnet 4.5: $3 a million in, 0.30 read from the cache, 3.75 written to it, and 15 out.
    assert claude[16]["cost"] == pytest.approx((3 * 3 + 1111 * 0.3 + 418 * 3.75 + 33 * 15) / 1e6)
    assert gemini[1]["cost"] == pytest.approx((9 * 0.3 + 43 * 2.5) / 1e6)
    own, advisor = (
        ek.Model(f"claude-{name}", api="anthropic").find_price()
        for name in ("sonnet-5", "opus-4-8")
    )
    both = 2390 * own.input + 121 * own.output + 2518 * advisor.input + 22 * advisor.output
    assert claude[22]["cost"] == pytest.approx(both / 1e6)


@pytest.mark.parametrize("kind", ["Anthropic", "AsyncAnthropic"])
def test_anthropics_sdk_logs_the_published_values(ws, shared, kind):
    anthropic = pytest.importorskip("anthropic")
    pairs = exchanges(shared, "anthropic")

    async def replay(client):
        for line, pair in pairs.items():
            body = dict(pair["request_body"])
            known = {
                k: body.pop(k) for k in ("model", "messages", "max_tokens", "stream") if k in body
            }
            send = (
                client.messages.count_tokens if "count" in pair["url"] else client.messages.create
            )
            with ek.log_context(event_id=line), contextlib.suppress(anthropic.APIError):
                reply = send(
                    **known, extra_body=body, extra_headers={"x-line": str(line)}, timeout=9
                )
                reply = await reply if kind != "Anthropic" else reply
                if known.get("stream"):
                    list(reply) if kind == "Anthropic" else [event async for event in reply]

    with replaying(pairs) as server:
        client = getattr(anthropic, kind)(base_url=server.root, api_key="k", max_retries=0)
        asyncio.run(replay(ws.client(client)))
    assert_right(
        {int(log["event_id"]): log for log in logged(ws)}, right_values(shared, "anthropic")
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_googles_sdk_logs_the_published_values(ws, shared, is_async):
    genai = pytest.importorskip("google.genai")
    pairs = exchanges(shared, "gemini")

    async def replay(client):
        for line, pair in pairs.items():
            model, method = re.search(r"/models/(.+):(\w+)", pair["url"]).groups()
            send = getattr(client.aio.models if is_async else client.models, METHODS[method])
            options = {"http_options": {"headers": {"x-line": str(line)}}}
            with ek.log_context(event_id=line), contextlib.suppress(genai.errors.APIError):
                reply = send(model=model, contents="As recorded.", config=options)
                reply = await reply if is_async else reply
                if "stream" in method:
                    [chunk async for chunk in reply] if is_async else list(reply)
        await client.aio.aclose()

    with replaying(pairs) as server:
        original = genai.Client(api_key="k", http_options={"base_url": server.root})
        asyncio.run(replay(ws.client(original)))
    assert_right({int(log["event_id"]): log for log in logged(ws)}, right_values(shared, "gemini"))


METHODS = {
    "generateContent": "generate_content",
    "streamGenerateContent": "generate_content_stream",
    "countTokens": "count_tokens",
}
APIS = ["openai", "responses", "anthropic", "gemini"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "sky", "description": "d", "parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "sky", "arguments": '{"city":"Oslo"}'}}
HISTORY = [
    {"role": "user", "content": ["Rain here?", ek.File(PNG)]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "wet"},
]


class City(pydantic.BaseModel):
    city: str


def everything_sent(ws, server, api):
    server.script = lambda _: Answer(tool_calls=[("sky", {"city": "Rome"})])
    prompt = ek.Prompt("p", system="Be brief.", tools=[TOOL], response_format=City)
    model = server.model("m", api=api, max_completion_tokens=99, stop="END", tool_choice="required")
    case = {"input": HISTORY, "expected_tool_calls": [{"name": "sky", "args": {"city": "Rome"}}]}
    results = ws.execution("e", [ek.ToolCalls()]).run([case], models=[model], prompts=[prompt])
    assert rows(results)[0]["tool_calls_match"] == 1
    return server.requests[0]


def test_a_request_to_anthropic_is_what_its_sdk_would_send(ws, server):
    anthropic = pytest.importorskip("anthropic")
    ours = everything_sent(ws, server, "anthropic")
    image = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    use = {"type": "tool_use", "id": "c1", "name": "sky", "input": {"city": "Oslo"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "wet"}],
    }
    question = [{"type": "text", "text": "Rain here?"}, {"type": "image", "source": image}]
    with contextlib.suppress(pydantic.ValidationError):
        anthropic.Anthropic(base_url=server.root, api_key="test-key").messages.parse(
            model="m",
            max_tokens=99,
            stop_sequences=["END"],
            system=[{"type": "text", "text": "Be brief."}],
            tools=[{"name": "sky", "description": "d", "input_schema": SCHEMA}],
            tool_choice={"type": "any"},
            output_format=City,
            messages=[
                {"role": "user", "content": question},
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ],
        )
    theirs = server.requests[1]
    assert (ours.path, ours.body) == (theirs.path, theirs.body)
    assert ours.headers["authorization"] == theirs.headers["authorization"]


def test_a_request_to_gemini_is_valid_by_its_sdks_types(ws, server):
    types = pytest.importorskip("google.genai.types")
    request = everything_sent(ws, server, "gemini")
    assert request.path == "/v1beta/models/m:generateContent"
    assert request.headers["x-goog-api-key"] == "test-key"
    body = dict(request.body)
    question, calling, result = (
        types.Content.model_validate_json(json.dumps(turn)).parts for turn in body.pop("contents")
    )
    config = types.GenerateContentConfig.model_validate({**body.pop("generationConfig"), **body})
    assert (question[1].inline_data.data, calling[0].function_call.args) == (PNG, {"city": "Oslo"})
    assert result[0].function_response.name == "sky"
    assert (config.max_output_tokens, config.stop_sequences) == (99, ["END"])
    assert config.system_instruction.parts[0].text == "Be brief."
    assert config.tools[0].function_declarations[0].parameters_json_schema == SCHEMA
    assert config.tool_config.function_calling_config.mode == "ANY"
    assert config.response_json_schema["required"] == ["city"]


def test_a_request_to_responses_is_valid_by_its_sdks_types(ws, server):
    from openai.types import responses

    body = everything_sent(ws, server, "responses").body
    responses.FunctionTool.model_validate(body["tools"][0])
    assert responses.ResponseTextConfig.model_validate(body["text"]).format.name == "City"
    system, question, call, result = body["input"]
    assert responses.EasyInputMessage.model_validate(question).content[1].type == "input_image"
    assert responses.ResponseFunctionToolCall.model_validate(call).call_id == result["call_id"]
    assert (system["content"], result["output"], body["max_output_tokens"]) == (
        "Be brief.",
        "wet",
        99,
    )


@pytest.mark.slow
@pytest.mark.parametrize("api", APIS)
def test_every_api_answers_judges_plays_the_user_and_is_cached(ws, server, api):
    def script(request):
        said = json.dumps(request.body)
        if "grading" in said:
            return '{"reason": "Fine.", "score": true}'
        if "playing a person" in said:
            return "[GOAL MET]"
        return Answer("Done.", tokens_in=100, tokens_out=10)

    server.script = script
    model = server.model("m", api=api, price=ek.Price(1, 10))
    for _ in range(2):
        [result] = rows(
            ws.execution("e", [ek.GoalCompletion()], judge=model).run(
                [{"input": "Cancel it.", "goal": "Cancel"}], models=[model], user=ek.SimulatedUser()
            )
        )
        assert (result["output"], result["goal_completion"]) == ("Done.", 1)
        assert result["cost"] == pytest.approx(200 / 1e6)
    assert len(server.requests) == 3


@pytest.mark.parametrize("api", ["anthropic", "gemini"])
def test_a_reply_with_no_answer_names_the_limit(ws, server, api):
    server.script = lambda _: Answer("", finish_reason="length")
    results = ws.execution("e").run(questions(1), models=[server.model(api=api, max_tokens=9)])
    assert "_tokens=9" in rows(results)[0]["error"]


def test_each_makers_key_goes_only_to_its_own_api(monkeypatch):
    for maker in ("OPENAI", "ANTHROPIC", "GOOGLE"):
        monkeypatch.setenv(f"{maker}_API_KEY", maker)
    assert ek.Model("m", api="anthropic").headers["x-api-key"] == "ANTHROPIC"
    assert ek.Model("m", api="gemini").headers == {"x-goog-api-key": "GOOGLE"}
    assert ek.Model("m", api="gemini", base_url="https://example.com").headers == {}
    with pytest.raises(ek.InputError, match="'anthropic'"):
        ek.Model("m", api="antropic")


def error(status, **fields):
    return Raw(json.dumps({"error": {"message": "No.", **fields}}), status)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (error(429, type="insufficient_quota", code="project_spend_limit_exceeded"), "credit"),
        (error(429, details={"error_code": "enforced_spend_limit_reached"}), "credit"),
        (error(400, message="You have reached your specified API usage limits."), "credit"),
        (error(400, message="Your credit balance is too low."), "credit"),
        (error(422, type="budget_exceeded"), "credit"),
        (error(200, code=402), "credit"),
        (error(429, details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]), "day's"),
        (Raw('[{"error": {"details": [{"reason": "API_KEY_INVALID"}]}}]', 400), "the key"),
        (error(400, message="Incorrect API key provided: ab***"), "the key"),
        (error(429, message="Please try again in 7m12.5s."), "wait of 432 s"),
        (error(429, details=[{"retryDelay": "300s"}]), "wait of 300 s"),
    ],
)
def test_faults_that_every_call_would_share_stop_the_run(ws, server, fault, advice):
    server.script = lambda _: fault
    with pytest.raises(ek.EndpointError, match=advice):
        ws.execution("e").run(questions(5), models=[server.model()], concurrency=1)
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        error(402, metadata={"reason": "in_flight_budget_exhausted"}),
        error(200, type="overloaded_error"),
        Fault(529),
        Raw("\n\n"),
        Raw('{"error": {"message": "Later."}}', 400, {"x-should-retry": "true"}),
        Raw('{"choices": [{"message": {}, "error": {"code": 502, "message": "Gone."}}]}'),
        *(
            Answer("Q", finish_reason=why)
            for why in ("error", "aborted", "insufficient_system_resource")
        ),
    ],
)
def test_passing_faults_are_retried_whatever_their_status(ws, server, fault):
    server.script = lambda request: fault if request.number == 1 else "Q0"
    assert rows(ws.execution("e").run(questions(1), models=[server.model()]))[0]["output"] == "Q0"


def test_a_gateways_cause_is_kept_and_its_word_on_retries_is_taken(ws, server):
    body = {"error": {"message": "Provider returned error", "metadata": {"raw": "Bad schema."}}}
    server.script = lambda _: Raw(json.dumps(body), 500, {"x-should-retry": "false"})
    [result] = rows(ws.execution("e").run(questions(1), models=[server.model()]))
    assert ("Bad schema." in result["error"], len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("usage", "wanted"),
    [
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        ({"cost": 2, "is_byok": False, "cost_details": {"upstream_inference_cost": 2}}, 2),
        ({"total_tokens": 1_000_000}, 2.5),  # All reasoning, which only the total shows.
    ],
)
def test_what_a_call_really_cost(ws, server, usage, wanted):
    usage = {"prompt_tokens": 0, "completion_tokens": 0, **usage}
    server.script = lambda _: Raw(json.dumps({"choices": [{"message": {}}], "usage": usage}))
    model = server.model("models/gemini-2.5-flash", provider="google")
    assert rows(ws.execution("e").run(questions(1), models=[model]))[0]["cost"] == wanted


def test_an_hours_cache_and_web_searches_are_billed(ws, server):
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 3000}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 1000}
    usage["server_tool_use"] = {"web_search_requests": 2}
    server.script = lambda _: Raw(json.dumps({"content": [], "usage": usage}))
    model = server.model("claude-sonnet-4-5", api="anthropic")
    [result] = rows(ws.execution("e").run(questions(1), models=[model]))
    assert result["cost"] == pytest.approx((1000 * 6 + 2000 * 3.75) / 1e6 + 2 * 0.01)


def streamed(*deltas):
    ended = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    return read_exchange(None, [*({"choices": [{"delta": delta}]} for delta in deltas), ended])


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, "a", "f", '{"x"'), (1, "b", "f", '{"x":2}'), (0, None, None, ":1}")],
        [(0, "a", "f", '{"x":1}'), (0, "b", "f", ""), (0, None, None, '{"x":2}')],
        [(None, "a", "f", '{"x"'), (None, None, None, ":1}"), (None, "b", "f", '{"x":2}')],
        [(None, "a", "f", '{"x"'), (None, "b", "f", '{"x":2}'), (None, "a", None, ":1}")],
        [(None, "", "f", '{"x":1}'), (None, "", "f", '{"x":2}')],
        [(0, "a", "f", '{"x"'), (0, "b", "f", ":1}"), (0, "a", "f", ""), (1, "c", "f", '{"x":2}')],
    ],
)
def test_streamed_tool_calls_are_told_apart_however_they_are_numbered(pieces):
    calls = [
        {"index": n, "id": id, "function": {"name": f, "arguments": x}} for n, id, f, x in pieces
    ]
    answer = streamed(*({"tool_calls": [call]} for call in calls)).answer
    assert [(c.name, c.arguments) for c in answer.tool_calls] == [
        ("f", '{"x":1}'),
        ("f", '{"x":2}'),
    ]


def test_a_streamed_function_call_and_a_spoken_answer_are_read_whole():
    pieces = [{"name": "f"}, {"arguments": '{"x"'}, {"arguments": ":1}"}]
    [call] = streamed(*({"function_call": piece} for piece in pieces)).answer.tool_calls
    assert (call.name, call.arguments) == ("f", '{"x":1}')
    pieces = [{"transcript": "Li"}, {"transcript": "ma"}, {"data": "AAAA"}]
    assert streamed(*({"audio": piece} for piece in pieces)).output == "Lima"


def test_a_response_s_answer_is_its_final_one_even_if_only_the_stream_lists_it():
    items = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in (("commentary", "I will check all 5."), ("final_answer", "42"))
    ]
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": "response.completed", "response": {"status": "completed", "output": []}})
    answer = read_exchange(None, events).answer
    assert (answer.text, answer.thoughts) == ("42", "I will check all 5.")


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", {"output": [{"type": "mcp_call", "name": "f", "arguments": '{"x":1}'}]}),
        ("anthropic", {"content": [{"type": "mcp_tool_use", "name": "f", "input": {"x": 1}}]}),
    ],
)
def test_a_tool_that_the_provider_ran_over_mcp_was_called(ws, server, api, body):
    server.script = lambda _: Raw(json.dumps(body))
    cases = [{"input": "a", "expected_tool_calls": [{"name": "f", "arguments": {"x": 1}}]}]
    results = ws.execution("e", [ek.ToolCalls()]).run(cases, models=[server.model(api=api)])
    assert results.df().tool_calls_match.tolist() == [1]


@pytest.mark.parametrize(
    ("name", "field"), [("shell", "action"), ("computer", "action"), ("apply_patch", "operation")]
)
def test_a_built_in_tool_that_the_application_runs_was_called(ws, server, name, field):
    item = {"type": f"{name}_call", "call_id": "c1", field: {"x": 1}}
    server.script = lambda _: Raw(json.dumps({"output": [item]}))
    cases = [{"input": "a", "expected_tool_calls": [{"name": name, "arguments": {"x": 1}}]}]
    results = ws.execution("e", [ek.ToolCalls()]).run(cases, models=[server.model(api="responses")])
    assert results.df().tool_calls_match.tolist() == [1]


@pytest.mark.slow
def test_parts_of_an_sdks_reply_stand_for_their_text(ws):
    from anthropic.types import TextBlock, ThinkingBlock
    from langchain_core.messages import AIMessageChunk
    from openai.types.chat.chat_completion import Choice

    returned = [
        iter([AIMessageChunk("Li"), AIMessageChunk("ma")]),
        Choice(index=0, finish_reason="stop", message={"role": "assistant", "content": "Lima"}),
        [
            ThinkingBlock(type="thinking", thinking="Cusco?", signature=""),
            TextBlock(type="text", text="Lima"),
        ],
    ]
    results = ws.execution("e").run(
        [{"input": n} for n in range(3)], target=lambda input: returned[input]
    )
    assert results.df().output.tolist() == ["Lima"] * 3
