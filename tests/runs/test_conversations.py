import pandas as pd
import pytest

import evalkit as ek
from tests.support.openai_server import Fault
from tests.support.running import MODEL, rows

CASE = {"scenario": "refund", "goal": "Get a refund for order 17", "persona": "In a hurry"}


def says(*lines):
    """A script in which the user's model says these lines in turn, and any other echoes."""

    def script(request):
        if request.model != "player":
            return request.text.upper()
        return lines[min(sum(m["role"] == "assistant" for m in request.messages), len(lines) - 1)]

    return script


def talk(ws, cases=(CASE,), user=None, **options):
    build = ws.execution("talks", judge="player")
    return rows(build.run(cases, user=user or ek.SimulatedUser(), **options))


def contents(row):
    return [message["content"] for message in row["messages"]]


@pytest.mark.parametrize(("mark", "ended"), [("[GOAL MET]", "goal_met"), ("[GIVE UP]", "gave_up")])
def test_the_user_plays_the_goal_until_it_ends(ws, server, mark, ended):
    server.script = says("hi", "17", mark)
    user = ek.SimulatedUser(desired_turns=3)
    [row] = talk(ws, user=user, target=lambda input, messages: f"{input}/{len(messages)}")

    assert contents(row) == ["hi", "hi/1", "17", "17/3"]
    assert (row["output"], row["metadata"]["turns"], row["metadata"]["ended"]) == ("17/3", 2, ended)
    brief = server.requests[0].system
    assert all(part in brief for part in ("order 17", "In a hurry", "about 3 messages"))
    assert ws.evaluator_logs.df()["result_id"].tolist() == [row["id"]] * 3
    assert (len(ws.logs), row["cost"]) == (0, None)


def test_words_beside_the_ending_still_reach_the_target(ws, server):
    server.script = says("hi", "Yes, refund it. [GOAL MET]", "more")
    [row] = talk(ws, target=lambda: "[GIVE UP]")
    assert contents(row) == ["hi", "[GIVE UP]", "Yes, refund it.", "[GIVE UP]"]
    assert row["metadata"]["ended"] == "goal_met"


def test_max_turns_is_hard_and_a_case_overrides_it(ws, server):
    server.script = says("again")
    cases = pd.DataFrame([CASE, {**CASE, "scenario": "short", "max_turns": 1}])
    results = talk(ws, cases, ek.SimulatedUser(max_turns=3), target=lambda: "no", repeats=2)
    assert [row["metadata"]["turns"] for row in results] == [3, 3, 1, 1]
    assert {row["metadata"]["ended"] for row in results} == {"max_turns"}
    assert len(server.requests) == 8


def test_a_model_and_prompt_can_be_the_target_and_a_rerun_is_free(ws, server):
    server.script = says("unused", "17", "[GOAL MET]")
    grid = {"models": MODEL, "prompts": ek.Prompt("desk", system="SECRET RULES")}
    for _ in range(2):
        [row] = talk(ws, [{**CASE, "input": "hello"}], **grid)
        assert contents(row) == ["hello", "HELLO", "17", "17"]
    own = [request for request in server.requests if request.model == MODEL]
    assert [m["content"] for m in own[-1].messages] == ["SECRET RULES", "hello", "HELLO", "17"]
    assert len(server.requests) == 4
    assert not any("SECRET" in str(r.body) for r in server.requests if r not in own)


def test_tool_calls_are_kept_however_the_target_reports_them(ws, server):
    server.script = says("one", "two", "three", "[GOAL MET]")
    lookup = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
    steps = [
        {"role": "assistant", "content": None, "tool_calls": [lookup]},
        {"role": "tool", "tool_call_id": "1", "content": "HIDDEN"},
    ]
    seen = []

    def agent(input, messages):
        seen[:] = messages
        if input == "one":
            return ek.Output("a", messages=[{"role": "system", "content": "x"}, *messages, *steps])
        return ek.Output("b", tool_calls=[{"name": "refund"}]) if input == "two" else "c"

    [row] = talk(ws, target=agent)

    assert contents(row) == ["one", None, "HIDDEN", "a", "two", "b", "three", "c"]
    assert row["tool_calls"] == [lookup, {"name": "refund"}]
    assert row["messages"][5]["tool_calls"] == [{"name": "refund"}]
    assert seen[5] == {"role": "assistant", "content": "b"}  # Fit to send to a chat API.
    assert "HIDDEN" not in str(server.requests[-1].body)


def test_a_target_that_fails_on_turn_three_keeps_turns_one_and_two(ws, server):
    server.script = says("1", "2", "0")
    [row] = talk(ws, target=lambda input: str(2 // int(input)))
    assert contents(row) == ["1", "2", "2", "1", "0"]
    assert row["error"].startswith("ZeroDivisionError")
    assert row["metadata"]["turns"] == 2


@pytest.mark.parametrize(("line", "calls"), [("", 2), ("[GOAL MET]", 2), (Fault(400), 1)])
def test_a_broken_simulation_is_an_error_that_names_it(ws, server, line, calls):
    server.script = says(line)
    [row] = talk(ws, target=lambda: "hello")
    assert "The simulated user" in row["error"]
    assert len(server.requests) == calls


def test_a_sync_target_has_one_conversation_at_a_time_and_all_of_it_is_judged(ws, server):
    play, order = says("first", "second", "[GOAL MET]"), []
    server.script = lambda r: play(r) if r.model == "player" else {"reason": "Done.", "score": True}
    build = ws.execution("talks", [ek.GoalCompletion()], judge="judge")
    cases = [CASE, {**CASE, "scenario": "other"}]

    results = build.run(
        cases, target=lambda scenario: order.append(scenario), user=ek.SimulatedUser("player")
    )

    assert order == ["refund", "refund", "other", "other"]
    assert results.summary()["pass_rate"].tolist() == [1]
    judged = next(request for request in server.requests if request.model == "judge")
    assert all(part in judged.text for part in ("order 17", "first", "second"))


def test_a_dry_run_counts_the_longest_conversation(ws, server):
    user = ek.SimulatedUser("gpt-4o", max_turns=5)
    estimate = ws.execution().run([CASE], models=MODEL, user=user, dry_run=True)
    assert estimate.df()[["stage", "calls"]].values.tolist() == [[MODEL, 5], ["simulated user", 5]]


def test_a_bad_override_names_its_case(ws, server):
    with pytest.raises(ek.InputError, match="'refund': max_turns must be a whole number"):
        talk(ws, [{**CASE, "max_turns": "lots"}], target=lambda: "hi")


@pytest.mark.slow
@pytest.mark.parametrize(
    "mark", ["**[GOAL MET]**", "[goal met].", "GOAL MET", "Or [GIVE UP]?</think>[GOAL_MET]"]
)
def test_thoughts_neither_reach_the_target_nor_end_the_conversation(ws, server, mark):
    server.script = says("<think>Not [GOAL MET] yet.</think>\nhi", "Give up", mark)
    [row] = talk(ws, target=lambda: "no")
    assert contents(row) == ["hi", "no", "Give up", "no"]
    assert row["metadata"]["ended"] == "goal_met"
