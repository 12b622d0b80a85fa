"""`ek.step`: what is recorded, where, and what evaluators and results make of it."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import duckdb
import pytest

import evalkit as ek
from tests.support.calls import chat, logged
from tests.support.leaks import holders
from tests.support.running import ask, rows


@ek.step(kind="tool")
def lookup(order_id):
    if order_id == "7":
        raise KeyError(order_id)
    return {"status": "shipped"}


def agent_on(client):
    @ek.step(kind="agent")
    def agent(input):
        with ek.step("search", kind="retriever", input=input) as step:
            step.output = [f"policy for {input}", "faq"]
        with contextlib.suppress(KeyError):
            lookup(input)
        return ask(client, input)

    return agent


def no_failed_tool(steps):
    assert [step["created_at"] for step in steps] == sorted(step["created_at"] for step in steps)
    assert isinstance(steps[0]["created_at"], datetime)
    return not any(step["error"] for step in steps if step["kind"] == "tool")


def steps(ws):
    return logged(ws, "steps")


def test_steps_nest_and_hold_their_calls(ws, server):
    with ws.capture(metadata={"app": "shop"}), ek.log_context(session_id="chat-1"):
        answer = agent_on(server.client())("7")
    lookup("8")  # After the block, nothing is recorded.

    root, search, tool, model = steps(ws)
    [log] = logged(ws)
    assert list(ws.steps.df()) == [
        *("id", "parent_id", "event_id", "session_id", "result_id", "log_id", "name", "kind"),
        *("created_at", "duration_ms", "input", "output", "error", "metadata"),
    ]
    assert (root["name"], root["parent_id"]) == ("agent", None)
    assert (root["input"], root["output"]) == ({"input": "7"}, answer)
    assert {step["parent_id"] for step in (search, tool, model)} == {root["id"]}
    assert (tool["error"], tool["output"], root["error"]) == ("KeyError: '7'", None, None)
    assert (model["kind"], model["log_id"]) == ("model", log["id"])
    shared = {(row["event_id"], row["session_id"]) for row in (root, search, tool, model, log)}
    assert shared == {(root["event_id"], "chat-1")}
    assert tool["metadata"] == {"app": "shop"}
    assert root["duration_ms"] >= model["duration_ms"] > 0


def test_every_kind_of_function_is_a_step_for_as_long_as_it_runs(ws):
    @ek.step
    async def waits(seconds):
        await asyncio.sleep(seconds)
        return lookup("1")

    @ek.step(kind="chain")
    def words():
        yield "a"
        lookup("2")
        yield "b"

    @ek.step
    async def ticks():
        yield 1
        raise ValueError("broke")

    async def main():
        await asyncio.gather(waits(0.02), waits(0.01))
        with pytest.raises(ValueError, match="broke"):
            async for _ in ticks():
                pass

    with ws.capture():
        asyncio.run(main())
        for _ in words():
            lookup("3")

    found = steps(ws)
    names = {step["id"]: step["name"] for step in found}
    tools = [
        (s["input"]["order_id"], names.get(s["parent_id"])) for s in found if s["kind"] == "tool"
    ]
    assert tools == [("1", "waits"), ("1", "waits"), ("3", None), ("2", "words"), ("3", None)]
    by_name = {step["name"]: step for step in reversed(found)}
    assert by_name["waits"]["duration_ms"] >= 20
    assert by_name["words"]["output"] == "ab"
    assert (by_name["ticks"]["output"], by_name["ticks"]["error"]) == ([1], "ValueError: broke")
    assert len({step["event_id"] for step in found if step["name"] == "waits"}) == 2


def test_a_step_keeps_no_key_and_no_more_text_than_its_client(ws, server):
    @ek.step
    def call(client, api_key, notes):
        notes.append("changed")
        raise ValueError("Jane Doe is unknown")

    with ws.capture(), pytest.raises(ValueError, match="Jane"):
        call(server.client(), "sk-abcdefghijklmnopqrstuvwx", notes=["first"])
    assert steps(ws)[0]["input"] == {"client": "<OpenAI>", "notes": ["first"]}
    ws.steps.delete()

    client = ws.client(server.client(), store_text=False)
    with pytest.raises(ValueError, match="Jane"), ek.step("outer", input="Jane Doe"):
        chat(client, "Jane Doe")
        call(client, None, [])
    assert next(step["error"] for step in steps(ws)) == "ValueError: (text not stored)"
    assert len(steps(ws)) == 3
    assert not holders(ws, "Jane Doe")


@pytest.mark.slow
def test_a_run_gives_its_steps_to_evaluators_now_and_later(ws, server):
    cases = [
        {"scenario": order, "input": order, "expected_tool_calls": ["lookup"]} for order in "67"
    ]
    agent = agent_on(server.client())

    def in_a_pool(input):
        with ek.step("outer"), ThreadPoolExecutor(1) as pool:
            return pool.submit(agent, input).result()

    results = ws.execution("e", [no_failed_tool, ek.ToolCalls()]).run(
        cases, target=in_a_pool, concurrency=2
    )
    good, bad = rows(results)
    assert (good["no_failed_tool"], bad["no_failed_tool"]) == (1, 0)
    assert (good["tool_calls_match"], bad["retrieved"]) == (1, ["policy for 7", "faq"])
    assert len(ws.steps.where(result_id=bad["id"])) == 5
    assert len(ws.steps.where(parent_id=None)) == 2

    again = ek.evaluator(no_failed_tool, name="again")
    assert [row["again"] for row in rows(results.evaluate([again]))] == [1, 0]

    assert ws.results.where(scenario="7").delete().steps == 5
    assert not holders(ws, "policy for 7")
    ws.check()


def test_a_field_called_steps_is_still_the_users_own(ws):
    cases = [{"input": "q", "steps": 3, "cached": "theirs"}]

    def own(steps, cached):
        return (steps, cached) == (3, "theirs")

    results = ws.execution("e", [own]).run(cases, target=lambda input: lookup("1"))
    assert results.df()["own"].tolist() == [1]
    assert results.evaluate([own]).df()["own"].tolist() == [1]


@pytest.mark.slow
def test_logs_are_judged_on_what_was_retrieved_before_them(ws, server):
    client = ws.client(server.client())
    with ek.log_context(event_id="ticket"):
        ask(client, "rewrite")
        agent_on(client)("6")

    def documents(retrieved=None):
        return len(retrieved or ())

    scored = ws.logs.evaluate([documents, no_failed_tool]).df()
    assert scored["documents"].tolist() == [0, 2]
    assert scored["no_failed_tool"].tolist() == [1, 1]
    server.script = lambda request: {"reason": "r", "score": 5 if "faq" in request.text else 1}
    grounded = ws.logs.evaluate([ek.Groundedness()], judge=server.model()).df()["groundedness"]
    assert grounded.fillna(0).tolist() == [0, 5]


@pytest.mark.slow
def test_steps_are_a_dataset_like_any_other(ws, tmp_path):
    with ws.capture():
        for order in "6777":
            try:
                lookup(order)
            except KeyError:
                with ek.step("apologize", kind="tool") as step:
                    step.output = "Sorry"
    assert len(ws.steps.where(kind="tool", error=ek.ne(None))) == 3
    ws.steps.evaluate([ek.MaxLength(5)])
    summary = ws.steps.summary(by="name").reset_index()
    assert dict(zip(summary["name"], summary["errors"], strict=True)) == {
        "apologize": 0,
        "lookup": 3,
    }
    assert "apologize" in repr(ws.steps) and "steps" in repr(ws)

    other = ek.open(tmp_path / "other")
    other.merge(ws), other.merge(ws)
    assert other.sql("select count(*) as n, sum(max_length) as ok from steps").values.tolist() == [
        [7, 3]
    ]
    with duckdb.connect() as db:
        db.execute(f"set file_search_path = '{other.path}'")
        db.execute((tmp_path / "other/views.sql").read_text())
        assert db.sql("select count(error) from steps").fetchall() == [(3,)]


@pytest.mark.slow
def test_deleting_a_requests_logs_takes_its_steps(ws, server):
    agent = agent_on(ws.client(server.client()))
    for user in ("ann", "bob"):
        with ek.log_context(metadata={"user": user}):
            agent(f"secret of {user}")
    removal = ws.logs.where(user="ann").delete()
    assert (removal.steps, removal.copies) == (4, [])
    assert not holders(ws, "secret of ann")

    removal = ws.steps.where(kind="retriever").delete()
    assert len(removal.copies) == 2
    removal.delete_copies()
    assert not holders(ws, "secret of bob")


def test_a_wrong_kind_or_a_missing_name_is_refused():
    with pytest.raises(ek.InputError, match="Did you mean 'retriever'"):
        ek.step(kind="retrieval")
    with pytest.raises(ek.InputError, match="needs a name"), ek.step():
        pass
