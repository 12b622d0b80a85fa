import numpy as np
import pytest

import evalkit as ek
from evalkit.stats.calibration import Draw, Strata, stratified_mean
from evalkit.stats.estimate import PASS_FAIL
from tests.support.embeddings import bag_of_words
from tests.support.results import ERROR, add_results

CHECKED = {"calibrate": {"strict": "human_ok"}}


@pytest.fixture
def truth(ws):
    """What people would say of 1,000 results. `strict` fails a good one for each bad one."""
    good = [n % 10 > 0 for n in range(1000)]
    scores = {
        "strict": [n % 10 > 1 for n in range(1000)],
        "lenient": [ok or n % 20 == 0 for n, ok in enumerate(good)],
    }
    ids = add_results(ws, scores, each=lambda n: {"id": f"r{n}", "model": "ab"[n // 500]})
    return dict(zip(ids, good, strict=True))


def give(ws, truth, ids, **options):
    for value in (True, False):
        ws.label([x for x in ids if truth[x] == value], "human_ok", value, **options)


@pytest.mark.slow
def test_queued_labels_are_weighed_for_the_mean_and_for_any_judge(ws, truth):
    queue = ws.results.label_queue("human_ok", n=150, guide="strict")
    while len(rows := queue.next(75)):
        give(ws, truth, rows["id"])
    table = ws.results.df().dropna(subset="human_ok")
    assert len(table) == 150
    assert table["human_ok"].mean() < 0.85
    # By hand: the rows that have a verdict, over the labels that it has.
    counts = table.groupby("strict")["id"].transform("count")
    weights, bad = table["strict"].map({1: 800, 0: 200}) / counts, table["human_ok"] == 0
    mean = np.average(table["human_ok"], weights=weights)

    steps = queue.df()
    assert steps["mean"].iloc[-1] == pytest.approx(mean)
    assert (steps["high"] - steps["low"]).iloc[[0, 4, -1]].is_monotonic_decreasing
    assert "150 of 150" in repr(queue)
    # Labels that were picked by eye must not count.
    picked = [x for x in truth if not truth[x] and x not in set(table["id"])]
    give(ws, truth, picked[:20])
    found = ws.results.summary(by=[], calibrate={"strict": "human_ok", "lenient": "human_ok"})
    found = found.set_index("metric")
    assert list(found["mean"][["human_ok", "strict"]]) == pytest.approx([mean] * 2, abs=0.004)
    assert ((found["low"] < 0.9) & (found["high"] > 0.9) & (found["not_queued"] > 15)).all()
    # Wilson's interval for 0.9 from 300 random labels is 0.068 wide.
    assert found["high"]["strict"] - found["low"]["strict"] < 0.068
    agreement = ws.results.agreement("lenient", "human_ok")
    missed = (table["lenient"] == 1) & bad
    missed = 950 * weights[missed].sum() / weights[table["lenient"] == 1].sum()
    assert agreement.caught == pytest.approx(50 / (50 + missed), abs=0.03)
    assert "chosen in another way" in repr(agreement)
    with pytest.raises(ek.InputError, match="a queue chose its rows"):
        ws.results.compare(by="model", metrics="human_ok")
    for unweighted in (ws.results.best, ws.results.slices):
        with pytest.raises(ek.InputError, match="a queue chose its rows"):
            unweighted("human_ok")


@pytest.mark.slow
def test_a_second_queue_on_some_rows_does_not_tilt_the_whole(ws, truth):
    for rows in (ws.results, ws.results.where(strict=False)):
        give(ws, truth, rows.label_queue("human_ok", 100, [], seed=len(rows)).next(100)["id"])
    [row] = ws.results.summary(by=[], metrics="human_ok").to_dict("records")
    assert row["uncalibrated"] < 0.8 < row["low"] < 0.9 < row["high"]


@pytest.mark.slow
def test_a_queue_resumes_serves_each_person_and_ends_with_its_run(ws, tmp_path):
    add_results(ws, [True] * 5 + [False] * 3 + [ERROR])
    ids = list(ws.results.label_queue("human_ok").next(4)["id"])
    ws.label(ids, "human_ok", True, by="ann", reason="Fine.")
    other = ek.open(tmp_path / "other")
    other.merge(ws)
    queue = other.results.label_queue("human_ok")
    assert (queue.n, list(queue.next(4, by="bob")["id"])) == (8, ids)
    assert set(rest := queue.next(9)["id"]).isdisjoint(ids)
    assert len(rest) == 4
    assert list(other.results.labels("human_ok")["reason"]) == ["Fine."] * 4
    again = add_results(ws, [True] * 9)
    assert set(ws.results.label_queue("human_ok").next(9)["id"]) == set(again)
    with pytest.raises(ek.InputError, match="holds scores"):
        ws.results.label_queue("score")


def test_people_who_differ_each_count_and_their_agreement_is_given(ws):
    ids = add_results(ws, [True, True, False, False])
    for person, passed in (("ann", ids[:2]), ("bob", ids[:3])):
        give(ws, {x: x in passed for x in ids}, ids, by=person)
    found = ws.results.agreement("score", "human_ok")
    # Of 8 labels, 5 pass and one pair differs: 1 - 7 * 2 / (2 * 5 * 3).
    assert found.human_alpha == pytest.approx(8 / 15)
    assert (found.n, found.accuracy, found.wrongly_failed) == pytest.approx((4, 7 / 8, 1 / 5))
    assert list(found.disagreements()["human_ok"]) == [0.5]


def test_intervals_hold_for_a_judge_and_a_group_that_did_not_guide_the_draw():
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        good = random.random(3000) < 0.85
        guide, judge = (good ^ (random.random(3000) < wrong) for wrong in (0.08, 0.2))
        picks = np.concatenate([np.flatnonzero(guide == verdict)[:120] for verdict in (0, 1)])
        picks = picks[picks % 2 == 0]
        strata = guide[picks].astype(int)
        draw = Draw(np.bincount(guide)[strata] / 120, strata, np.full(len(picks), 120))
        shares = np.bincount(judge[::2]) / 1500
        verdicts = Strata(judge[picks].astype(int), shares, np.arange(2.0), False)
        labels = good[picks].astype(float)
        found = stratified_mean(labels, picks, verdicts, PASS_FAIL, np.arange(2.0), 1500, draw)
        low, high = found.interval()
        covered += low <= 0.85 <= high
    assert 186 <= covered < 200


@pytest.mark.slow
def test_a_queued_result_stays_queued_when_its_answer_is_corrected(ws):
    ids = add_results(ws, [n > 9 for n in range(60)], each=lambda n: {"input": n, "output": "a"})
    rows = ws.results.label_queue("human_ok", n=20).next(20)
    give(ws, dict.fromkeys(ids, True), rows["id"])
    ws.label(rows["id"][:3], "human_ok", False, expected="b")
    before = ws.results.summary(metrics="human_ok")
    ws.cases.add("s", ws.results.where(human_ok=False)).rescore(ws.results, [ek.ExactMatch()])
    assert len(ws.history) == 63
    assert ws.results.summary(metrics="human_ok")["mean"][0] == pytest.approx(before["mean"][0])


@pytest.mark.slow
def test_unequally_drawn_labels_give_no_percentiles(ws, truth):
    ids = ws.results.label_queue("minutes", n=60, guide="strict").next(60)["id"]
    ws.label(ids, "minutes", 3)
    table = ws.results.summary(by=[], metrics="minutes", percentiles=True)
    assert table.reindex(columns=["mean", "p50"]).isna().to_numpy().tolist() == [[False, True]]
    with pytest.raises(ek.InputError, match="a queue chose its rows"):
        ws.results.summary(metrics=ek.Percentile("minutes", 50))


@pytest.mark.slow
def test_a_queues_labels_say_nothing_of_later_rows(ws, truth):
    give(ws, truth, ws.results.label_queue("human_ok", 150, "strict").next(150)["id"])
    before = ws.results.agreement("strict", "human_ok").df()
    add_results(ws, {"strict": [False] * 1000}, first=1000, model="c")  # All bad, so 45% are good.

    [row] = ws.results.where(model=["a", "b"]).summary([], "strict", **CHECKED).to_dict("records")
    assert row["high"] - row["low"] < 0.15
    [row] = ws.results.summary([], "strict", **CHECKED).to_dict("records")
    assert row["low"] < 0.45 < 0.9 < row["high"]
    assert row["mean"] == pytest.approx(0.45, abs=0.03)
    assert ws.results.agreement("strict", "human_ok").df().equals(before)


@pytest.mark.slow
def test_labels_stand_for_the_rows_that_are_left_after_a_deletion(ws, truth):
    queue = ws.results.label_queue("human_ok", 150, "strict")
    give(ws, truth, queue.next(150)["id"])
    ws.results.where(id=[f"r{n}" for n in range(800) if n % 10 < 2]).delete()

    means = ws.results.df().groupby("strict")["human_ok"].mean()
    mean = pytest.approx((40 * means[0] + 800 * means[1]) / 840)
    assert ws.results.summary([], "human_ok")["mean"][0] == mean
    assert queue.df()["mean"].iloc[-1] == mean
    assert "over all 840 rows" in repr(queue)


def test_failures_that_a_queue_chose_are_weighed_in_their_modes(ws, truth):
    table = ws.results.label_queue("human_ok", 200, "lenient").next(200)
    bad = table[~table["id"].map(truth)]
    give(ws, truth, table["id"])
    for verdict, reason in enumerate(["KeyError", "ValueError"]):
        ws.label(bad["id"][bad["lenient"] == verdict], "human_ok", False, reason=reason)

    # 50 failures were caught, and each of the others stands for its part of 950 rows.
    missed = 950 * (bad["lenient"] == 1).sum() / (table["lenient"] == 1).sum()
    modes = ws.results.failure_modes("human_ok", embed=bag_of_words).df().set_index("topic")
    assert modes["share"]["KeyError"] == pytest.approx(50 / (50 + missed))
    assert modes["low"]["KeyError"] < 0.5 < modes["high"]["KeyError"]
