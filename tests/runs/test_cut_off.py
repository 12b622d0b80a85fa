"""Replies that the token limit or a filter ended."""

import json

import pytest

import evalkit as ek
from tests.support.openai_server import Answer, Raw
from tests.support.running import MODEL, questions, rows


@pytest.mark.slow
@pytest.mark.parametrize("text", ["", " \n", "<think>Q0, I think. Let me"])
def test_no_answer_is_an_error_that_names_the_limit(ws, build, server, text):
    server.script = lambda _: Answer(text, finish_reason="length", tokens_out=500)
    for _ in range(2):
        results = build.run(questions(1), models=[ek.Model(MODEL, max_completion_tokens=500)])
    [result] = rows(results)
    assert "max_completion_tokens=500" in result["error"]
    assert (result["output"], result["exact_match"], result["tokens_out"]) == (text, None, 500)
    assert ws.logs.df(["success", "cached"]).values.tolist() == [[True, False]] * 2


def test_a_filter_is_named(build, server):
    server.script = lambda _: Answer("", finish_reason="content_filter")
    assert "content filter" in rows(build.run(questions(1), models=[MODEL]))[0]["error"]


@pytest.mark.parametrize(("text", "score"), [("Q0", 1), ("", 0), ("\n", 0)])
def test_one_token_on_purpose_is_scored(build, server, text, score):
    server.script = lambda _: Answer(text, finish_reason="length")
    [result] = rows(build.run(questions(1), models=[ek.Model(MODEL, max_tokens=1)]))
    assert (result["error"], result["exact_match"]) == (None, score)


@pytest.mark.slow
@pytest.mark.parametrize(
    "finish", [lambda r: r, lambda r: r.output_text, lambda r: json.loads(r.output_text)]
)
def test_a_target_that_is_left_with_nothing(ws, build, server, finish):
    details = {"reason": "max_output_tokens"}
    body = {"object": "response", "status": "incomplete", "incomplete_details": details}
    server.script = lambda _: Raw(json.dumps({**body, "output": [{"type": "reasoning"}]}))
    client = ws.client(server.client())

    def app(input):
        return finish(client.responses.create(model=MODEL, input=input, max_output_tokens=64))

    assert "max_output_tokens=64" in rows(build.run(questions(1), target=app))[0]["error"]


def test_a_target_that_tries_again_has_its_answer(ws, build, server):
    server.script = lambda r: Answer("", finish_reason="length") if r.number == 1 else "Q0"
    client = ws.client(server.client())

    def app(messages):
        ask = client.chat.completions.create
        first = ask(model=MODEL, messages=messages, max_tokens=9).choices[0].message.content
        return first or ask(model=MODEL, messages=messages)

    assert rows(build.run(questions(1), target=app))[0]["exact_match"] == 1


def test_by_hand(ws, build, server):
    server.script = lambda _: Answer("", finish_reason="length")
    with build.scenario("s") as scenario:
        reply = scenario.client.chat.completions.create(model=MODEL, messages=[], max_tokens=9)
        scores = scenario.evaluate("q", output=reply.choices[0].message.content, expected="")
    assert not scores
    assert "max_tokens=9" in rows(ws.results)[0]["error"]


def test_results_and_logs_say_how_a_reply_ended_and_whether_it_was_replayed(ws, build, server):
    server.script = lambda request: Answer(
        "Q0", finish_reason="length" if "1" in request.text else None
    )
    build.run(questions(1), models=[MODEL])
    results = build.run(questions(2), models=[MODEL]).df(["finish_reason", "cached", "exact_match"])
    assert results.values.tolist() == [["stop", True, 1], ["length", False, 0]]
    assert len(ws.logs.where(finish_reason="length", success=True)) == 1
