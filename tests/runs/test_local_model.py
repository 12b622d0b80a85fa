"""Runs against the real local model."""

import pytest

import evalkit as ek
from tests.support.running import rows

pytestmark = pytest.mark.model


def test_a_real_model_is_run_scored_and_then_replayed(ws, local_model):
    cases = [
        {"input": "What is the capital of France?", "expected": "Paris"},
        {"input": "What is the capital of Italy?", "expected": "Rome"},
    ]
    names_it = ek.evaluator(lambda output, expected: expected in output, name="names_it")
    grid = {"models": local_model(max_tokens=16), "prompts": ek.Prompt("brief", "Be brief.")}

    first = rows(ws.execution("first", [names_it]).run(cases, **grid))
    again = rows(ws.execution("again", [names_it]).run(cases, **grid))

    for paid, replayed in zip(first, again, strict=True):
        assert (paid["error"], paid["names_it"], paid["cost"]) == (None, 1, None)
        assert 0 < paid["tokens_out"] <= 16 < paid["tokens_in"]
        assert (replayed["output"], replayed["duration_ms"]) == (
            paid["output"],
            paid["duration_ms"],
        )
    assert ws.logs.df()["cached"].tolist() == [False, False, True, True]


def test_a_real_model_can_play_the_user(ws, local_model):
    user = ek.SimulatedUser(local_model(max_tokens=24), max_turns=2)
    case = {"goal": "Find out when the shop opens on Sunday."}
    [row] = rows(ws.execution().run([case], target=lambda: "Which day do you mean?", user=user))
    assert row["error"] is None
    assert [message["role"] for message in row["messages"][:2]] == ["user", "assistant"]
    assert row["messages"][0]["content"].strip()
