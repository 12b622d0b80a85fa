"""`resume=True`, and what a target says of calls that evalkit cannot see."""

import pytest

import evalkit as ek
from tests.support.running import ask, questions, rows


def interrupted(ws, evaluators=None):
    """An execution that has answered q0 and q2 and failed on q1, and its target's record."""
    seen = []

    def app(input):
        seen.append(input)
        if len(seen) in (2, 4):
            raise ValueError if len(seen) == 2 else KeyboardInterrupt
        return input.upper()

    with pytest.raises(KeyboardInterrupt):
        ws.execution("e", [ek.ExactMatch()], cache=False).run(questions(5), target=app)
    return app, seen


@pytest.mark.slow
def test_only_what_is_missing_failed_or_edited_is_run(ws):
    app, seen = interrupted(ws)
    cases = questions(6)
    cases[2] |= {"input": "edited"}
    build = ws.execution("e", [ek.ExactMatch(), ek.MaxLength(2)], cache=False)
    results = build.run(cases, target=app, resume=True)

    assert seen[4:] == ["q1", "edited", "q3", "q4", "q5"]
    assert [row["exact_match"] for row in rows(results)] == [1, 1, 0, 1, 1, 1]
    assert [row["max_length"] for row in rows(results)] == [1, 1, 0, 1, 1, 1]
    assert rows(ws.results) == rows(results)
    assert ws.executions["state"].tolist() == ["completed"]

    build.run(cases, target=app, resume=True)  # Nothing is unfinished, so all is run.
    assert len(seen) == 15


def test_a_run_cannot_be_resumed_with_fewer_cases(ws):
    app, seen = interrupted(ws)
    with pytest.raises(ek.InputError, match="'c000', iteration 1"):
        ws.execution("e").run(questions(4, start=1), target=app, resume=True)
    assert len(seen) == 4


def test_a_targets_own_figures_take_the_place_of_those_counted(ws, server):
    def app(input):
        return ek.Output(ask(server.client(), input), cost=0.25, tokens_in=900)

    [row] = rows(ws.execution("e").run(questions(1), target=app))
    assert (row["cost"], row["cost_source"], row["tokens_in"]) == (0.25, "reported", 900)
    assert row["tokens_out"] == ws.logs.df()["tokens_out"][0]
    [row] = rows(ws.execution("e").run(questions(1), target=lambda: ek.Output("a", cost="$1")))
    assert "cost must be a number" in row["error"]


def test_tool_calls_that_cannot_be_known_get_no_score(ws, server):
    cases = [{"input": "q", "goal": "g", "expected_tool_calls": ["lookup"]}]
    build = ws.execution("e", [ek.ToolCalls()], judge=server.model())
    for user in (None, ek.SimulatedUser(max_turns=1)):
        [row] = rows(build.run(cases, target=lambda input: "answer", user=user))
        assert row["tool_calls_match"] is None
        [row] = rows(build.run(cases, models=[server.model()], user=user))
        assert row["tool_calls_match"] == 0
    assert (
        "not known which tools"
        in ws.sql("select max(reason) as r from metrics where value is null")["r"][0]
    )
