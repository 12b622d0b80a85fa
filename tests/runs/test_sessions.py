"""`ws.sessions`: a row for each conversation, however the application sends it."""

import json
from pathlib import Path

import duckdb
import pytest

import evalkit as ek
from tests.support.calls import logged
from tests.support.leaks import holders
from tests.support.openai_server import Answer, Fault
from tests.support.results import add_logs
from tests.support.rows import plain_duckdb

SYSTEM = {"role": "system", "content": "Be brief."}
A_DOLLAR_A_TOKEN = {"m": ek.Price(0, 1_000_000)}


def talk(client, questions, window=None, guard=False):
    history = []
    for question in questions:
        history.append({"role": "user", "content": question})
        sent = history[-window:] if window else history
        if guard:
            guarding = [{"role": "system", "content": "Is it safe?"}, *sent]
            client.chat.completions.create(model="m", messages=guarding)
        reply = client.chat.completions.create(model="m", messages=[SYSTEM, *sent])
        history.append({"role": "assistant", "content": reply.choices[0].message.content})
    return [SYSTEM, *history]


@pytest.mark.slow
@pytest.mark.parametrize(("window", "guard"), [(None, False), (3, False), (1, False), (3, True)])
def test_the_whole_conversation_is_put_together(ws, server, window, guard):
    server.script = lambda request: "safe" if "safe" in request.system else f"A{request.number}"
    client = ws.client(server.client(), {"app": "shop"}, prices=A_DOLLAR_A_TOKEN)
    with ek.log_context(session_id="chat"):
        whole = talk(client, ["hi", "go on", "go on", "bye"], window, guard)
    talk(client, ["no session"])

    [session] = logged(ws, "sessions")
    calls = ws.logs.where(session_id="chat").df()
    assert session["messages"] == whole
    assert (session["id"], session["turns"], session["calls"]) == ("chat", 4, len(calls))
    assert (session["input"], session["output"]) == ("hi", whole[-1]["content"])
    assert session["cost"] == session["tokens_out"] == calls["tokens_out"].sum()
    assert (session["errors"], session["metadata"]) == (0, {"app": "shop"})


def test_tool_calls_are_no_turns_and_a_last_failure_leaves_no_answer(ws, server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    script = iter([Answer(tool_calls=[("f", {})]), "done", Fault(400)])
    server.script = lambda _: next(script)
    create = ws.client(server.client(), {"thread_id": 7}).chat.completions.create
    messages = [{"role": "user", "content": "do it"}]
    create(model="m", messages=messages)
    assert logged(ws, "sessions")[0]["messages"][-1]["tool_calls"][0]["function"]["name"] == "f"
    messages += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "ok"}]
    create(model="m", messages=messages)
    messages += [{"role": "assistant", "content": "done"}, {"role": "user", "content": "more"}]
    with pytest.raises(Exception, match="400"):
        create(model="m", messages=messages)

    [session] = logged(ws, "sessions")
    assert (session["id"], session["turns"], session["calls"], session["errors"]) == ("7", 2, 3, 1)
    assert (session["messages"], session["output"], session["cost"]) == (messages, None, None)


def test_a_case_from_an_agents_turn_starts_before_its_tools_ran(ws):
    call = {"id": "c", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    turn = [
        {"role": "user", "content": "Refund me."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Payments are down."},
    ]
    ws.import_logs([{"input": turn, "output": "Sorry.", "session_id": "s"}])
    assert ws.cases.add("kept", ws.logs).df()["input"].tolist() == ["Refund me."]
    assert ws.sessions.to_cases()["input"].tolist() == ["Refund me."]
    assert len(ws.logs.to_cases()["input"][0]) == 3  # One call, to replay on another model.


@pytest.mark.slow
def test_sessions_are_judged_labelled_and_deleted(ws, server):
    client = ws.client(server.client())
    for name, last in (("a", "thanks, solved"), ("b", "Jane Doe gives up")):
        with ek.log_context(session_id=name), ek.step("turns", input=last):
            talk(client, ["help", last, "bye"])
    ws.feedback(logged(ws)[-2]["id"], -1)
    server.script = lambda request: {"reason": "r", "score": 5 if "solved" in request.text else 1}

    rubric = ek.Rubric("It was resolved.", name="resolved")
    assert ws.sessions.evaluate([rubric], judge=server.model()).df()["resolved"].tolist() == [5, 1]
    assert ws.sessions.where(feedback=-1).df()["id"].tolist() == ["b"]
    ws.feedback("a", 1)
    assert ws.sessions.summary().set_index("metric").loc["resolved", "mean"] == 3
    assert "turns" in repr(ws.sessions)
    query = "select id, turns, feedback, resolved from sessions order by id"
    with duckdb.connect() as db:
        db.execute(f"set file_search_path = '{ws.path}'")
        ws.flush()
        db.execute(Path(ws.path, "views.sql").read_text())
        assert db.sql(query).fetchall() == [("a", 3, 1, 5), ("b", 3, -1, 1)]
    assert ws.sql(query).values.tolist() == [["a", 3, 1, 5], ["b", 3, -1, 1]]

    removal = ws.sessions.where(resolved=1).delete()
    assert (removal.logs, removal.evaluator_logs, removal.metrics) == (3, 1, 1)
    assert len(ws.sessions) == 1 and not holders(ws, "Jane Doe")
    ws.check()


@pytest.mark.slow
@pytest.mark.parametrize("resends", [True, False])
def test_checkmate(ws, shared, resends):
    lines = (shared / "checkmate/conversations.jsonl").read_text().splitlines()
    logs, wholes = [], {}
    for each in map(json.loads, lines):
        history = []
        for turn in each["turns"]:
            history.append({"role": "user", "content": turn["user"]})
            metadata = {"conversation_id": each["conversation"], "by": each["model"]}
            input = list(history) if resends else history[-1:]
            logs.append({"input": input, "output": turn["assistant"], "metadata": metadata})
            history.append({"role": "assistant", "content": turn["assistant"]})
            wholes[str(each["conversation"])] = history
    ws.import_logs(logs)

    sessions = ws.sessions.df()
    turns = sessions["turns"]
    assert (len(turns), turns.sum(), (turns > 1).sum(), turns.max()) == (77, 261, 59, 12)
    assert ws.sessions.where(by="chatgpt4").df()["turns"].agg(["size", "sum"]).tolist() == [27, 76]
    assert dict(zip(sessions["id"], sessions["messages"], strict=True)) == wholes


def say(ws, session, output, **more):
    ws.import_logs([{"session_id": session, "input": f"To {output}", "output": output, **more}])


def solved(output):
    return output == "solved"


def test_a_score_lapses_when_its_session_goes_on_and_a_label_stays(ws):
    def shown():
        query = "select solved, human_ok from sessions order by id"
        ws.flush()
        with plain_duckdb(ws.path) as db:
            outside = db.sql(query).fetchall()
        own = ws.sessions.df()[["id", "solved", "human_ok"]].sort_values("id")
        assert own["solved"].fillna(-1).tolist() == ws.sql(query)["solved"].fillna(-1).tolist()
        assert own["solved"].fillna(-1).tolist() == [-1 if s is None else s for s, _ in outside]
        assert outside[0][1] == own["human_ok"].iloc[0] == 1
        return [score for score, _ in outside]

    for name in "ab":
        say(ws, name, "solved", created_at="2020-01-01T10:00:00Z")
    ws.sessions.evaluate([solved])
    ws.label("a", "human_ok", True, by="ann")
    assert shown() == [1, 1]

    say(ws, "a", "no", created_at="2020-01-01T10:01:00Z")  # Long before it was scored.
    assert shown() == [None, 1]
    assert ws.sessions.summary(metrics="solved")[["n", "missing"]].values.tolist() == [[1, 1]]
    assert ws.sessions.where(solved=True).df()["id"].tolist() == ["b"]
    assert ws.sql("from metrics where metric = 'solved'")["value"].tolist() == [1, 1]
    ws.sessions.evaluate([solved])
    assert shown() == [0, 1]

    ws.logs.where(output="no").delete()
    say(ws, "a", "other", created_at="2020-01-01T10:02:00Z")  # As many calls as were scored.
    assert shown() == [None, 1]
    assert ws.sessions.labels()["value"].tolist() == [True]


def test_a_session_that_goes_on_while_it_is_scored_has_no_score(ws):
    def many(id):
        if id == "a":
            add_logs(ws, [{"session_id": "a", "input": "One more thing"}])
        return {f"m{n}": n for n in range(20)}

    for name in "ab":
        say(ws, name, "solved")
    ws.sessions.evaluate([many])
    scores = ws.sessions.df().set_index("id").filter(regex=r"m\d+$")
    assert (scores.loc["a"].count(), scores.loc["b"].sum()) == (0, 190)


def test_a_lapsed_score_does_not_stand_in_for_an_error(ws):
    def brief(turns):
        return 1 / (2 - turns)

    say(ws, "a", "solved")
    ws.sessions.evaluate([brief])
    say(ws, "a", "no")
    with pytest.warns(UserWarning, match="an error in place of a value"):
        ws.sessions.evaluate([brief])
    assert ws.sessions.summary(metrics="brief")[["n", "errors"]].values.tolist() == [[0, 1]]
