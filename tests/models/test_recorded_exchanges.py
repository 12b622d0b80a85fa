"""Real providers' replies, replayed through the real client. The sums are those published."""

import asyncio
import contextlib
import json

import openai
import pytest

import evalkit as ek
from tests.support.calls import logged
from tests.support.openai_server import OpenAIServer, Raw

FAILED = {5: 400, 6: 400, 16: 400, 28: 400, 25: 404, 27: 404, 35: 429, 30: 200, 36: 200}
STREAMS = {7, 8, 9, 17, 18, 19, 30, 31, 33, 36, 37, 42}


def as_response(body, status=200):
    if isinstance(body, str):
        return Raw(body, status, {"content-type": "text/event-stream"})
    return Raw(json.dumps(body), status)


def send(client, pair):
    if pair["method"] == "GET":
        return client.responses.retrieve(pair["url"].rpartition("/")[2].partition("?")[0])
    body = dict(pair["request_body"])
    api = {
        "completions": client.chat.completions,
        "responses": client.responses,
        "embeddings": client.embeddings,
    }[pair["url"].rpartition("/")[2]]
    known = {
        name: body.pop(name) for name in ("model", "messages", "input", "stream") if name in body
    }
    return api.create(**known, extra_body=body)


@pytest.fixture(scope="module", params=["sync", "async"])
def by_line(request, shared, tmp_path_factory):
    lines = (shared / "formats/openai-http/pairs.jsonl").read_text().splitlines()
    pairs = dict(enumerate(map(json.loads, lines), 1))
    ws = ek.open(tmp_path_factory.mktemp("replay") / "evals")

    def script(request):
        return as_response(pairs[request.number]["response_body"], pairs[request.number]["status"])

    async def replay(client):
        for line, pair in pairs.items():
            with ek.log_context(event_id=line), contextlib.suppress(openai.APIError):
                reply = send(client, pair)
                reply = await reply if request.param == "async" else reply
                if isinstance(reply, openai.Stream):
                    list(reply)
                elif isinstance(reply, openai.AsyncStream):
                    [event async for event in reply]

    with OpenAIServer(script) as server:
        make = server.client if request.param == "sync" else server.async_client
        asyncio.run(replay(ws.client(make(max_retries=0))))
    assert len(ws.logs) == 40
    return {int(row["event_id"]): row for row in logged(ws)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "with_usage", "sums"),
    [
        ([*range(1, 26), 42], 19, [11177, 849, 6060, 512]),
        (range(26, 32), 3, [688, 153, 256, 82]),
        (range(32, 35), 3, [659, 343, 512, 265]),
        (range(35, 40), 4, [907, 329, 682, 189]),
        ([40, 41], 2, [342, 209, None, None]),
        (range(1, 43), 31, [13773, 1883, 7510, 1048]),
    ],
)
def test_tokens_by_provider(by_line, lines, with_usage, sums):
    rows = [by_line[line] for line in lines if line in by_line]
    assert sum(row["tokens_in"] is not None for row in rows) == with_usage
    for name, expected in zip(("in", "out", "cached", "reasoning"), sums, strict=True):
        known = [row[f"tokens_{name}"] for row in rows if row[f"tokens_{name}"] is not None]
        assert (sum(known) if known else None) == expected


@pytest.mark.slow
def test_failures_include_those_inside_a_200_stream(by_line):
    assert {n: row["status_code"] for n, row in by_line.items() if not row["success"]} == FAILED
    assert "Tool call validation failed" in by_line[30]["error"]
    assert "Token limit" in by_line[36]["error"]


def test_a_background_response_and_its_polls_are_one_log(by_line):
    assert {21, 22}.isdisjoint(by_line)
    assert (by_line[20]["tokens_in"], by_line[20]["tokens_out"]) == (15, 9)


def test_only_streams_have_a_first_token(by_line):
    assert {n for n, row in by_line.items() if row["ttft_ms"] is not None} == STREAMS


def test_text_tool_calls_and_models(by_line):
    assert by_line[8]["output"] == "The capital of the UK is London."
    assert by_line[7]["output"][0]["function"] == {
        "name": "get_capital",
        "arguments": '{"country":"UK"}',
    }
    for line in (2, 3, 13, 17, 19, 31, 32, 39, 41):
        assert '"function' in by_line[line]["response"]
    assert by_line[38]["model"] == "x-ai/grok-4"
    assert by_line[1]["model"] == by_line[6]["model"] == "gpt-4o"
    assert (by_line[23]["request_type"], by_line[23]["tokens_out"]) == ("embeddings", None)


def test_costs(by_line):
    reported = {n: row["cost"] for n, row in by_line.items() if row["cost_source"] == "reported"}
    assert reported == {36: 0, 37: 0.000669}
    assert by_line[1]["cost"] == pytest.approx((14 * 2.5 + 7 * 10) / 1e6)
    assert by_line[4]["cost"] == pytest.approx((7 * 1.1 + 87 * 4.4) / 1e6)  # 64 are reasoning.
    assert by_line[15]["cost"] == pytest.approx((39 * 1.25 + 2048 * 0.125 + 124 * 10) / 1e6)
    assert [by_line[line]["cost"] for line in (5, 40, 41, 42)] == [None] * 4


@pytest.mark.parametrize(
    ("name", "tokens", "choices", "finish_reason"),
    [
        ("refusal", (79, 11), 1, "stop"),
        ("length", (79, 1), 1, "length"),
        ("three-choices", (79, 42), 3, "stop"),
        ("parallel-tools", (149, 60), 1, "tool_calls"),
    ],
)
def test_streams_merge_as_the_sdk_merges_them(
    ws, server, shared, name, tokens, choices, finish_reason
):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    server.script = lambda _: as_response((shared / f"formats/openai-http/{name}.sse").read_text())
    state = ChatCompletionStreamState()
    client = ws.client(server.client())
    for chunk in client.chat.completions.create(model="gpt-4o", messages=[], stream=True):
        state.handle_chunk(chunk)

    [row] = logged(ws)
    assert (row["tokens_in"], row["tokens_out"], row["success"]) == (*tokens, True)
    ours = json.loads(row["response"])["choices"]
    assert len(ours) == choices
    for mine, theirs in zip(ours, state.current_completion_snapshot.choices, strict=True):
        assert mine["finish_reason"] == finish_reason
        assert mine["message"].get("content") == theirs.message.content
        assert mine["message"].get("refusal") == theirs.message.refusal
        assert [
            call["function"]["arguments"] for call in mine["message"].get("tool_calls", [])
        ] == [call.function.arguments for call in theirs.message.tool_calls or []]
    assert row["output"]
