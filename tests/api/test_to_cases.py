import pytest

import evalkit as ek
from tests.support.openai_server import OpenAIServer
from tests.support.rows import add_logs

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Where is my order?"},
]


def test_logs_are_replayed_on_another_model_with_their_whole_conversation(ws):
    with OpenAIServer(lambda request: f"from {request.model}") as server:
        client = ws.client(server.client())
        for messages in (TALK, TALK, TALK[1:2]):
            client.chat.completions.create(model="big", messages=messages)
        cases = ws.logs.to_cases()
        results = ws.execution().run(cases, models=[server.model("small")], concurrency=1)
        assert [request.messages for request in server.requests[3:]] == [TALK, TALK[1:2]]
    assert "expected" not in cases
    assert cases["previous_output"].tolist() == ["from big"] * 2
    assert cases["times_asked"].tolist() == [2, 1]
    assert results.df()["output"].tolist() == ["from small"] * 2


def test_an_imported_request_gives_the_conversation(ws):
    add_logs(ws, {"input": "Where is my order?", "request": {"messages": TALK}})
    assert ws.logs.to_cases()["input"].tolist() == [TALK]


def test_logs_without_text_are_never_dropped_in_silence(ws):
    add_logs(ws, {})
    with pytest.raises(ek.InputError, match="without their text"):
        ws.logs.to_cases()
    add_logs(ws, {"input": "Hello"})
    with pytest.warns(UserWarning, match="1 of 2 logs"):
        assert len(ws.logs.to_cases()) == 1


def test_results_give_back_the_cases_that_pair_with_them(ws):
    cases = [{"scenario": "a", "input": {"n": 1}, "expected": 2, "topic": "sums", "tags": ["x"]}]
    build = ws.execution("old", evaluators=[ek.ExactMatch()])
    failed = build.run(cases, target=lambda input: 3, label="app", repeats=2).where(exact_match=0)
    again = ws.execution("new", evaluators=[ek.ExactMatch()])
    again.run(failed.to_cases(), target=lambda input, topic: input["n"] + 1, label="app")
    assert ws.results.compare(by="execution").df()[["n", "wins"]].values.tolist() == [[1, 1]]


def test_a_prefill_is_sent_again_and_an_old_answer_is_not(ws):
    prefill, answered = ([*TALK, {"role": "assistant", "content": x}] for x in ("{", "Soon."))
    rows = [
        {"id": "prefill", "request": {"messages": prefill}, "output": '"eta": 2}'},
        {"id": "twice", "messages": answered, "output": "Soon."},
        {"id": "within", "messages": answered},
    ]
    ws.import_logs(rows)
    cases = ws.logs.to_cases()
    assert cases["previous_output"].tolist() == ['"eta": 2}', "Soon."]
    assert cases["times_asked"].tolist() == [1, 2]
    results = ws.execution().run(cases, target=lambda input: input)
    assert results.df().output.tolist() == [prefill, TALK]
    assert results.df().expected.isna().all()
    assert ek.read_cases(results.to_cases()) == ek.read_cases(cases)


def test_more_traffic_does_not_make_another_case_and_sessions_stay_together(ws):
    def replay(name):
        build = ws.execution(name, [ek.evaluator(lambda output: output < "q4", name="early")])
        return build.run(ws.logs.to_cases(), target=lambda input: input)

    add_logs(ws, *({"input": f"q{i}", "event_id": f"e{i // 2}"} for i in range(12)))
    assert replay("before").summary()[["n", "clusters"]].values.tolist() == [[12, 6]]
    ws.import_logs([{"input": "q0", "created_at": "2100-01-01"}])
    replay("after")
    assert ws.results.compare().df()[["n", "unpaired"]].values.tolist() == [[12, 0]]
