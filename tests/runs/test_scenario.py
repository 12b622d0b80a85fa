from concurrent.futures import ThreadPoolExecutor

import pytest

import evalkit as ek
from tests.support.calls import chat
from tests.support.running import ask, questions, rows, shout


def test_a_scenario_is_scored_linked_and_stored_at_once(ws, server):
    client = ws.client(server.client())
    build = ws.execution("build", [ek.ExactMatch()], tags=["ci"])
    with build.scenario("refunds.late", iteration=2, tags=["slow"]) as scenario:
        answer = ek.Output(ask(client, "hi"), retrieved=["policy"])
        scores = scenario.evaluate(input="hi", output=answer, expected="HI", metadata={"hops": 1})
        [row] = rows(ws.results)

    assert (row["scenario"], row["iteration"], row["tags"]) == ("refunds.late", 2, ["ci", "slow"])
    assert (row["exact_match"], row["retrieved"], row["metadata"]) == (1, ["policy"], {"hops": 1})
    assert ws.logs.df()[["result_id", "cost"]].values.tolist() == [[scores.id, row["cost"]]]
    assert scores.passed
    assert scores["exact_match"].value is True


def test_scenarios_share_the_cache_but_for_their_iteration_and_keys(ws, server):
    client = ws.client(server.client())
    for options, calls in [({}, 1), ({}, 1), ({"iteration": 2}, 2), ({"caching_keys": ["v2"]}, 3)]:
        with ws.execution(f"after-{calls}").scenario("a", **options):
            ask(client, "hi")
        assert len(server.requests) == calls


def test_its_client_stays_linked_on_other_threads(ws, build, server):
    with build.scenario("a") as scenario, ThreadPoolExecutor(2) as pool:
        answers = pool.map(ask, [scenario.client, scenario.client(server.client())], "ab")
        scores = scenario.evaluate(output="".join(answers), expected="AB")
    assert scores.passed
    assert ws.logs.df()["result_id"].tolist() == [scores.id] * 2


def test_an_exception_is_recorded_and_raised_again_and_still_pairs(ws, build):
    ws.execution("main", [ek.ExactMatch()]).run(questions(2), target=shout)
    with build.scenario("c000", label="shout") as scenario:
        scenario.evaluate(input="q0", output="Q0", expected="Q0")
    with pytest.raises(KeyError), build.scenario("c001", label="shout"):
        raise KeyError("index")

    assert [row["error"] for row in rows(build.results)] == [None, "KeyError: 'index'"]
    change = ws.results.compare(by="execution", baseline="main").df()
    assert change[["n", "unpaired", "errors"]].values.tolist() == [[1, 0, 1]]


def test_a_failed_check_is_a_fail_and_a_later_crash_an_error(build):
    with pytest.raises(AssertionError, match="exact_match is False"), build.scenario("a") as first:
        first.evaluate(output="no", expected="yes").check()
    with pytest.raises(OSError, match="disk"), build.scenario("b") as second:
        second.evaluate(output="yes", expected="yes")
        raise OSError("disk")
    found = [(row["exact_match"], row["error"]) for row in rows(build.results)]
    assert found == [(0, None), (None, "OSError: disk")]


def test_scores_never_pass_on_an_error_or_on_nothing(ws, build):
    def broken(output):
        raise ValueError("oops")

    scores = build.scenario("a").evaluate(output="x", expected="x", evaluators=[broken])
    assert not scores
    assert scores.errors == {"broken": "ValueError: oops"}
    with pytest.raises(AssertionError, match="No metric says pass or fail"):
        ws.execution().scenario("a").evaluate(output="x").check()


def test_a_scenario_replaces_only_the_result_that_it_repeats(ws):
    for name, output in [("a", "old"), ("b", "old"), ("a", "new")]:
        ws.execution("build").scenario(name).evaluate(output=output)
    assert [row["output"] for row in rows(ws.results)] == ["new", "old"]


def test_a_second_answer_is_refused(build):
    scenario = build.scenario("a")
    scenario.evaluate(output="x", expected="x")
    with pytest.raises(ek.InputError, match="iteration=2"):
        scenario.evaluate(output="y", expected="x")


def test_cost_and_speed_show_in_the_summary_of_scenarios(ws, server):
    build = ws.execution("build", [ek.ExactMatch(), ek.Cost(), ek.Speed()])
    client = ws.client(server.client(), prices={"gpt-4o-mini": ek.Price(0, per_call=2)})
    with build.scenario("a") as scenario:
        scenario.evaluate(output=chat(client, "a"), expected="A")
    means = build.results.summary().set_index("metric")["mean"]
    assert (means["exact_match"], means["cost"], means["duration_ms"] > 0) == (1, 2, True)
