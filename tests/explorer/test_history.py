import pytest

import evalkit as ek
from tests.support.explorer import Page
from tests.support.results import ERROR, add_results

NAMES = ["refunds.late", "refunds.lost", "login.code", "login.reset"]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("builds"))
    # Named so that the order of time is not the order of the alphabet.
    for execution, scores in {"v9": [True] * 4, "v10": [False, ERROR, True, True]}.items():
        for model, own in (("small", scores), ("large", [True] * 4)):
            add_results(
                ws, own, each=lambda n: {"scenario": NAMES[n]}, execution=execution, model=model
            )
    return ws


def rates(page):
    nodes = page.ask("tree")["nodes"]
    return {node["name"]: [rate["share"] for rate in node["rates"]] for node in nodes}


def test_the_trend_runs_in_time_order_with_intervals(builds):
    figure = (
        Page(builds.explore("history")).show(within={"model": ["small"]}).ask("trend")["figure"]
    )
    assert figure["layout"]["xaxis"]["ticktext"] == ["v9", "v10"]
    line, ring = figure["data"]
    assert (line["y"], ring["text"]) == ([1, 0.5], ["1 error"])
    assert all(reach > 0 for reach in line["error_y"]["arrayminus"])


def test_the_tree_opens_at_dots_and_counts_errors_as_not_passed(builds):
    page = Page(builds.explore("history")).show(within={"model": ["small"]})
    assert rates(page) == {"All scenarios": [1, 0.5], "refunds": [1, 0], "login": [1, 1]}
    assert list(rates(page.show(expanded=["refunds"])))[1:] == ["refunds", "late", "lost", "login"]


def test_the_tree_says_what_it_pools(builds):
    page = Page(builds.explore("history"))
    assert rates(page)["refunds"] == [1, 0.5]
    assert "Every model together" in page.ask("tree")["note"]


def test_a_single_execution_gets_a_column_for_each_variant(builds):
    page = Page(builds.results.where(execution="v10").explore("history"))
    assert page.ask("tree")["columns"] == [["large"], ["small"]]
    assert rates(page)["refunds"] == [1, 0]


def test_a_point_leads_to_what_changed_on_its_line(builds):
    page = Page(builds.explore("history", "compare"))
    state = page.ask("step", execution="v10", metric="score", line="small")
    found = page.show("compare", **state).ask("cases")
    assert found["labels"] == ["v9", "v10"]
    assert (found["cases"][0]["scenario"], found["cases"][0]["means"]) == ("refunds.late", "")


def test_only_the_last_executions_are_selected(builds):
    page = Page(builds.explore("history")).show(last=1)
    page.ask("trend")
    assert set(page.explorer.dataset.df()["execution"]) == {"v10"}


def test_a_wide_branch_says_how_much_it_leaves_out(ws):
    add_results(ws, [True] * 99 + [False])
    nodes = Page(ws.explore("history")).ask("tree")["nodes"]
    assert nodes[1]["name"] == "case-99"
    assert nodes[-1]["name"].startswith("and 60 more")
