import json
from pathlib import Path

import pytest

import evalkit as ek
from tests.support.embeddings import bag_of_words
from tests.support.explorer import Page, RefusedError
from tests.support.results import ERROR, add_logs, add_results


def label_next(page, value):
    row = page.show(position=None).ask("current")["rows"][0]
    page.ask("label", row_id=row["id"], value=value(row) if callable(value) else value)
    return row["id"]


def test_nothing_that_could_sway_the_labeller_reaches_the_page(ws):
    secrets = {"model": "SECRET", "prompt": "SECRET", "metadata": {"SECRET": 1}, "feedback": 1}
    add_results(ws, {"SECRET": [True]}, definition={"reason": "SECRET"}, output="Hi", **secrets)
    found = Page(ws.explore("label")).ask("current")
    assert found["rows"][0]["turns"][0]["text"] == "Hi"
    assert "SECRET" not in json.dumps(found)
    assert set(found["rows"][0]) == {"id", "turns", "references", "given"}


@pytest.mark.slow
def test_the_sample_is_the_one_that_the_code_draws_and_has_no_failed_calls(ws):
    added = add_results(ws, [True] * 30 + [ERROR] * 30)
    page = Page(ws.explore("label")).show(size=4)
    labelled = {label_next(page, True) for _ in range(4)}
    again = {"ws": ws, "ek": ek}
    exec(page.ask("code"), again)
    assert labelled == set(again["sample"].df()["id"]) == set(page.explorer.dataset.df()["id"])
    assert labelled < set(added[:30])


@pytest.mark.slow
def test_a_new_explorer_carries_on_at_the_first_row_without_a_label(ws):
    add_logs(ws, [{"output": "Hi"}] * 5)
    first = Page(ws.explore("label"))
    label_next(first, False)
    label_next(first, True)
    second = Page(ws.explore("label"))
    found = second.ask("current")
    assert (found["position"], found["labelled"], found["total"]) == (2, 2, 5)
    rows = second.show(position=0).ask("current")["rows"]
    assert [row["given"] for row in rows] == [0, 1, None, None]


@pytest.mark.slow
def test_agreement_is_shown_only_once_every_row_has_a_label(ws):
    added = add_results(ws, [True, True, False, False])
    page = Page(ws.explore("label"))
    for _ in range(3):
        label_next(page, lambda row: row["id"] == added[0])
    assert page.show(position=4).ask("current")["agreement"] is None
    label_next(page, lambda row: row["id"] == added[0])
    [[metric, rows, same, kappa, _]] = page.ask("current")["agreement"]["rows"]
    # They agree on 3 of 4, and would on 2 of 4 by chance.
    assert (metric, rows, same.split()[0], kappa.split()[0]) == ("score", "4", "75.0%", "0.5")


def test_grades_keep_their_scale(ws):
    add_logs(ws, [{}, {}])
    page = Page(ws.explore("label")).show(name="grade", scale="bounded")
    label_next(page, 1)
    stored = ws.sql("select value, kind, scale_low, scale_high, evaluator from metrics")
    assert stored.to_numpy().tolist() == [[1, "bounded", 1, 5, "human"]]
    with pytest.raises(RefusedError, match="another scale"):
        page.show(scale="pass_fail").ask("current")


def test_labels_never_replace_or_reveal_an_evaluator_s_scores(ws):
    [row_id] = add_results(ws, [True])
    page = Page(ws.explore("label")).show(name="score")
    for action, args in (("current", {}), ("label", {"row_id": row_id, "value": False})):
        with pytest.raises(RefusedError, match="Choose another name"):
            page.ask(action, **args)
    assert list(ws.results.df()["score"]) == [1]


@pytest.mark.slow
def test_a_sample_of_unlabelled_rows_holds_still_while_it_is_labelled(ws):
    added = add_logs(ws, [{}] * 6)
    ws.label(added[0], "human_ok", True)
    page = Page(ws.logs.where(human_ok=None).explore("label")).show(size=2)
    labelled = {label_next(page, True) for _ in range(2)}
    assert page.ask("current")["labelled"] == 2
    assert set(page.explorer.dataset.df()["id"]) == labelled


@pytest.mark.slow
@pytest.mark.parametrize("unlabelled", [False, True])
def test_a_sample_is_fixed_once_begun_and_grows_only_when_asked(ws, unlabelled):
    def explore():
        return Page((ws.logs.where(human_ok=None) if unlabelled else ws.logs).explore("label"))

    [gone, *_] = add_logs(ws, [{"id": f"ann{n}@mail.test"} for n in range(9)])
    ws.label(gone, "human_ok", None)
    page = explore().show(size=3)
    labelled = {label_next(page, True) for _ in range(3)}
    add_logs(ws, [{}] * 60)
    for again in (page, explore()):
        found = again.show(position=None).ask("current")
        assert (found["labelled"], found["total"]) == (3, 3)
        assert set(again.explorer.dataset.df()["id"]) == labelled
    found = again.show(size=5).ask("current")
    assert (found["position"], found["labelled"], found["total"]) == (3, 3, 5)
    assert not any(b"mail.test" in file.read_bytes() for file in Path(ws.path).glob("label_q*/*"))


def test_a_call_that_failed_without_a_message_is_not_offered(ws):
    add_logs(ws, [{"output": "Hi"}, {"success": False, "status_code": 429}])
    assert Page(ws.explore("label")).ask("current")["total"] == 1


def test_the_end_of_a_long_answer_is_shown(ws):
    add_logs(ws, [{"output": "Let me think. " * 10_000 + "It is 42."}])
    [turn] = Page(ws.explore("label")).ask("current")["rows"][0]["turns"]
    assert turn["text"].endswith("It is 42.")
    assert "characters left out" in turn["text"]


@pytest.mark.slow
def test_no_view_takes_the_plain_mean_of_labels_that_a_queue_chose_unevenly(ws, tmp_path):
    good = [n % 10 > 0 for n in range(400)]
    ids = add_results(
        ws, good, definition={"evaluator": "judge"}, each=lambda n: {"input": "Refund my order"}
    )
    truth = dict(zip(ids, good, strict=True))
    queue = ws.results.label_queue("human_ok", n=60, guide="score")
    while len(chosen := queue.next(60)):
        for value in (True, False):
            if same := [x for x in chosen["id"] if truth[x] == value]:
                ws.label(same, "human_ok", value)
    summary = ws.results.summary(metrics="human_ok")
    assert summary["uncalibrated"][0] < 0.88 < summary["mean"][0]

    ws.results.topics(embed=bag_of_words)
    [topic] = Page(ws.explore("topics")).show(metric="human_ok").ask("listing")["topics"]
    assert topic["failing"]["value"] == pytest.approx(1 - summary["mean"][0])

    def report(name, **options):
        return ws.results.report(tmp_path / name, **options).read_text(encoding="utf-8")

    assert json.loads(report("r.json"))["headline"]["pass_rate"] == pytest.approx(0.9)
    assert json.loads(report("r.json", metrics="human_ok"))["headline"]["pass_rate"] is None
    assert f"| {summary['uncalibrated'][0]:.1%} |" in report("r.md")
    with pytest.raises(ek.InputError, match="a queue chose its rows"):
        ws.results.plot.distribution("human_ok")
