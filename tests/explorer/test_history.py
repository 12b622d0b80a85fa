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
    def walk(node):
        shares = [passed / cases for *_, cases, passed in sorted(node["outcomes"])]
        yield node["path"] or "All scenarios", shares
        for child in node["children"]:
            yield from walk(child)

    return dict(walk(page.ask("tree")["root"]))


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
    assert list(rates(page.show(expanded=["refunds"])))[1:] == [
        "refunds",
        "refunds.late",
        "refunds.lost",
        "login",
    ]


def test_the_tree_says_what_it_pools(builds):
    page = Page(builds.explore("history"))
    assert rates(page)["refunds"] == [1, 0.5]
    assert "Every model together" in page.ask("tree")["note"]


def test_a_single_execution_gets_a_column_for_each_variant(builds):
    page = Page(builds.results.where(execution="v10").explore("history"))
    assert [column["label"] for column in page.ask("tree")["columns"]] == ["large", "small"]
    assert rates(page)["refunds"] == [1, 0]


def test_a_point_leads_to_what_changed_on_its_line(builds):
    page = Page(builds.explore("history", "compare"))
    found = page.step(execution="v10", metric="score", line="small").ask("cases")
    assert found["labels"] == ["v9", "v10"]
    assert (found["cases"][0]["scenario"], found["cases"][0]["means"]) == ("refunds.late", "")


def test_only_the_last_executions_are_selected(builds):
    page = Page(builds.explore("history")).show(last=1)
    page.ask("trend")
    assert set(page.explorer.dataset.df()["execution"]) == {"v10"}


def test_a_wide_branch_says_how_much_it_leaves_out(ws):
    add_results(ws, [True] * 99 + [False])
    page = Page(ws.explore("history"))
    root = page.ask("tree")["root"]
    assert (root["children"][0]["path"], root["left_out"]) == ("case-99", 60)
    assert len(page.show(listed={"": 140}).ask("tree")["root"]["children"]) == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "clicked", "against"),
    [
        ([("t1", "m", "p")], [("t2", "m", "q")], "t2 / q", ("t1", "m", "p")),
        (
            [("t", "m", "a"), ("t", "m", "cot")],
            [("t", "m", "a"), ("t", "m", "cot-2")],
            "cot-2",
            ("t", "m", "cot"),
        ),
        (
            [("t", "m", "long-1"), ("t", "m", "terse-1")],
            [("t", "m", "long-2"), ("t", "m", "terse-2")],
            "terse-2",
            ("t", "m", "terse-1"),
        ),
        (
            [("t1", "x", "p"), ("t1", "y", "p")],
            [("t2", "x", "p"), ("t2", "y", "p")],
            "t2 / y",
            ("t1", "y", "p"),
        ),
    ],
)
def test_a_point_is_set_against_the_execution_before_whatever_was_renamed(
    ws, before, after, clicked, against
):
    for execution, variants in (("n1", before), ("n2", after), ("n3", after)):
        for variant in variants:
            columns = dict(zip(("target", "model", "prompt"), variant, strict=True))
            add_results(ws, [variant == against] * 3, execution=execution, **columns)
        add_results(ws, [True], execution=f"other suite after {execution}", first=9, **columns)
    page = Page(ws.explore("history", "compare")).step(execution="n2", metric="score", line=clicked)
    found = page.ask("cases")
    assert (found["labels"], found["changes"][1]["count"]) == (["n1", "n2"], 3)


def test_the_first_execution_leads_to_its_results_and_says_why(builds):
    page = Page(builds.explore("history", "compare", "results"))
    assert "Nothing before v9" in page.ask("step", execution="v9")["notice"]
    assert page.step(execution="v9", group="login").ask("page")["total"] == 4
