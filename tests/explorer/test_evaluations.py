import threading

import pytest
from pandas.testing import assert_frame_equal

import evalkit as ek
from tests.support.explorer import Page, RefusedError
from tests.support.openai_server import OpenAIServer
from tests.support.results import add_logs


@pytest.fixture
def saved(ws):
    add_logs(
        ws, [{"cost": 1, "feedback": 1}, {"cost": 3}, {"cost": 9, "success": False}], model="a"
    )
    add_logs(ws, [{"cost": 5, "output": "Hello"}], model="b")
    for model in "ab":
        ws.logs.where(model=model).save(model)
    return ws


def finish():
    for thread in threading.enumerate():
        if thread.name == "evalkit-evaluation":
            thread.join()


def test_saved_datasets_are_listed_renamed_and_deleted(saved):
    page = Page(saved.explore("datasets"))
    listed = [(one["name"], one["filter"], one["rows"]) for one in page.ask("listing")]
    assert listed == [("a", "model = 'a'", "3"), ("b", "model = 'b'", "1")]
    with pytest.raises(RefusedError, match="already"):
        page.ask("rename", name="a", to="b")
    page.ask("rename", name="a", to="first")
    page.ask("delete", name="b")
    assert {name: len(rows) for name, rows in saved.datasets.items()} == {"first": 3}
    assert len(saved.logs) == 4


def test_datasets_are_read_side_by_side_with_their_counts(saved):
    page = Page(saved.explore("evaluations")).show(datasets=["saved:a", "saved:b"])
    page.show(name=" march ").ask("start")
    finish()
    found = page.ask("outcome")
    assert found["datasets"] == [{"name": "a", "size": "3 rows"}, {"name": "b", "size": "1 row"}]
    cost = found["rows"][0]
    assert [cell["value"] for cell in cost["cells"]] == ["$2.00", "$5.00"]
    assert "n = 2, 1 error" in cost["cells"][0]["notes"]

    again = {"ws": saved, "ek": ek}
    exec(page.ask("code"), again)
    assert_frame_equal(saved.evaluations["march_2"].summary(), saved.evaluations["march"].summary())


def test_the_page_is_answered_while_an_evaluation_runs(saved):
    go_on = threading.Event()

    def patient(output) -> bool:
        return go_on.wait(60)

    page = Page(saved.explore("evaluations", evaluators=[patient]))
    page.show(datasets=["saved:b"], evaluators=["patient"], name="slow").ask("start")
    assert page.ask("listing")["evaluations"][0]["status"] == "in_progress"
    assert page.ask("outcome")["progress"]["can_stop"]
    go_on.set()
    finish()
    assert page.ask("listing")["evaluations"][0]["status"] == "completed"
    assert list(saved.datasets["b"].df()["patient"]) == [1]


@pytest.mark.parametrize(
    ("changes", "name", "message"),
    [
        ({"datasets": []}, "new", "Tick at least one"),
        ({}, "taken", "already"),
        ({"evaluators": ["relevance"]}, "new", "judge"),
    ],
)
def test_a_refusal_is_shown_and_nothing_is_recorded(saved, changes, name, message):
    saved.evaluation("taken", [saved.logs])
    page = Page(saved.explore("evaluations")).show(datasets=["logs"]).show(**changes)
    with pytest.raises(RefusedError, match=message):
        page.show(name=name).ask("start")
    assert list(saved.evaluations) == ["taken"]


def test_a_failed_evaluation_shows_its_cause(saved):
    page = Page(saved.explore("evaluations"))
    with pytest.raises(ek.EvalkitError):
        saved.evaluation("typo", [saved.logs], ["no_such_metric"])
    assert "no_such_metric" in page.ask("outcome")["advice"][1]


def test_a_judge_keeps_to_the_budget_in_the_form(saved):
    with OpenAIServer(lambda request: {"reason": "Fine.", "score": 4}) as server:
        page = Page(saved.explore("evaluations", judge=server.model("gpt-4o-mini")))
        page.show(datasets=["saved:b"], evaluators=["fluency"])
        assert page.state["budget_usd"] == 5
        page.show(budget_usd=0, name="first").ask("start")
        finish()
        assert "budget" in page.ask("outcome")["advice"][1]
        assert not server.requests
        page.show(budget_usd=1, name="first").ask("start")
        finish()
    assert page.ask("outcome")["rows"][0]["cells"][0]["value"] == "4"
