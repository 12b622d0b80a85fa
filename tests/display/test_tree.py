import pytest

from evalkit.display.views.scenarios import Outcomes, scenario_tree
from tests.support.results import ERROR, JUDGE_ERROR, add_results


def add(ws, scores, **columns):
    names = list(scores)
    add_results(ws, list(scores.values()), each=lambda n: {"scenario": names[n]}, **columns)


def total(node):
    return Outcomes.total(node.outcomes.values())


def test_branches_count_everything_below_them_worst_first(ws):
    add(ws, {"a.x": True, "b.x": False, "b.y.1": ERROR, "b.y.2": JUDGE_ERROR, "b": True, "c": None})
    root = scenario_tree(ws.results._rows)

    assert [(node.name, total(node).pass_rate) for node in root.children] == [
        ("b", 0.25),
        ("a", 1),
        ("c", None),
    ]
    whole = total(root)
    assert (whole.passed, whole.failed, whole.errors, whole.unscored) == (2, 1, 2, 1)
    assert [node.path for node in root.children[0].children] == ["b.y", "b.x"]


def test_repeats_are_averaged_first_and_executions_kept_apart(ws):
    add(ws, {"s.a": [True] * 8, "s.b": [False, True]}, execution="old")
    add(ws, {"s.a": False}, execution="new")
    [branch] = scenario_tree(ws.results._rows).children
    assert {key: part.pass_rate for key, part in branch.outcomes.items()} == {
        ("old",): 0.75,
        ("new",): 0,
    }


def test_errors_among_results_that_nothing_judges_are_not_a_pass_rate_of_zero(ws):
    add(ws, {"a": 3.5, "b": ERROR})
    assert total(scenario_tree(ws.results._rows)).pass_rate is None


def test_what_does_not_fit_is_still_counted(ws):
    add(ws, {f"suite.{n}": n != 7 for n in range(50)})
    [suite] = scenario_tree(ws.results._rows, limit=3).children
    assert (suite.children[0].name, suite.left_out, total(suite).results) == ("7", 48, 50)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["", ".", "a..b", ".a", "a.", "a\n.b\n", ".".join("x" * 20)])
def test_odd_names_have_a_place(ws, name):
    add(ws, {name: True})
    node = scenario_tree(ws.results._rows)
    while node.children:
        [node] = node.children
    assert total(node).passed == 1
    assert name.startswith(node.path)


def test_failed_calls_outside_a_scored_sample_do_not_sink_its_pass_rate(ws):
    def app(input):
        return 1 / (int(input) % 10)

    def fine(output) -> bool:
        return True

    cases = [{"scenario": f"{n:02}", "input": str(n)} for n in range(40)]
    ws.execution().run(cases, target=app)
    ws.results.where("scenario < '10'").evaluate([fine])
    whole = total(scenario_tree(ws.results._rows))
    assert (whole.errors, whole.pass_rate) == (4, pytest.approx(0.9))
    assert ws.results.summary()["pass_rate"][0] == pytest.approx(0.9)
