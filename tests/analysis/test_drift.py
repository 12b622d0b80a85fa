"""Drift: changes are found and dated, and streams that never change stay quiet."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import evalkit as ek
from evalkit.stats.drift import shifts
from evalkit.stats.estimate import PASS_FAIL, Scale
from tests.support.embeddings import bag_of_words
from tests.support.results import add_results

START = datetime(2026, 3, 1, tzinfo=UTC)


def at(row):
    return START + timedelta(minutes=10 * int(row))


def add(ws, metrics=(), **columns):
    frame = pd.DataFrame({"input": "Hello"} | columns)
    ws.import_logs(frame.assign(created_at=list(map(at, frame.index))), metrics=list(metrics))


def thumbs(*stretches, seed=0):
    rates = np.concatenate([[rate] * count for rate, count in stretches])
    return np.where(np.random.default_rng(seed).random(len(rates)) < rates, 1, -1)


def test_a_fall_is_dated_sized_and_stays_as_it_was_found(ws):
    add(ws, feedback=(given := thumbs((0.84, 600), (0.5, 600))))
    drift = ws.logs.drift("thumbs_up")
    assert list(drift.df()) == ["metric", "started_at", "detected_at", "before", "after"]
    [change] = drift.df().itertuples()
    assert at(570) < change.started_at < at(630)
    assert at(600) < change.detected_at < at(700)
    start = (change.started_at - START) // timedelta(minutes=10)
    means = [(part > 0).mean() for part in np.split(given, [start])]
    assert [change.before, change.after] == pytest.approx(means)
    assert "thumbs_up fell from" in repr(drift)

    assert not ws.logs.where(created_at=ek.lt(change.detected_at)).drift("thumbs_up")
    [first_seen] = (
        ws.logs.where(created_at=ek.le(change.detected_at)).drift("thumbs_up").df().values
    )
    assert list(first_seen[1:3]) == [change.started_at, change.detected_at]

    assert [shape.x0 for shape in drift.plot().layout.shapes] == [change.started_at]
    [mark] = ws.logs.plot.trend("thumbs_up", by="day").layout.shapes
    assert mark.x0 == pytest.approx(start / 144 - 0.5)


def test_by_default_errors_latency_and_cost_are_watched_and_an_outage_ends(ws):
    draw, rows = np.random.default_rng(0), np.arange(1500)
    add(
        ws,
        error=np.where((rows >= 300) & (rows < 340), "Down", None),
        duration_ms=draw.lognormal(6, 1, 1500) * np.where(rows < 1000, 1, 3),
        cost=draw.lognormal(-6, 1.5, 1500),
    )
    table = ws.logs.drift().df()
    assert table["metric"].tolist() == ["error_rate", "error_rate", "duration_ms"]
    assert table[["started_at", "after"]].values.tolist()[:2] == [[at(300), 1], [at(340), 0]]
    assert table["after"][2] / table["before"][2] == pytest.approx(3, rel=0.25)


def test_a_session_counts_once(ws):
    add(
        ws,
        feedback=np.repeat(thumbs((0.8, 100)), 20),
        session_id=[f"s{n // 20}" for n in range(2000)],
    )
    assert ws.logs.drift("thumbs_up").df().empty
    assert "too few to tell" in repr(ws.logs.where(session_id="s1").drift("thumbs_up"))
    assert len(shifts(np.repeat(thumbs((0.8, 100)) > 0, 20) * 1.0, np.ones(2000), PASS_FAIL))


def test_sessions_that_are_under_way_are_not_taken_for_cheap_ones(ws):
    # One begins each minute and has a call every ten minutes, so fifty are unfinished.
    calls = [(n, n + 10 * turn) for n in range(300) for turn in range(6) if n + 10 * turn < 300]
    frame = pd.DataFrame({"session_id": f"s{n}", "created_at": at(time)} for n, time in calls)
    ws.import_logs(frame.assign(input="Hello", cost=1.0))
    assert ws.sessions.drift("cost").df().empty


@pytest.mark.slow
def test_the_mix_of_topics_moves_but_a_few_misfits_are_no_change(ws):
    draw = np.random.default_rng(0)
    texts = ["refund please", "parcel late", "password lost"]
    asked = [
        *draw.choice(texts, 900, p=[0.1, 0.45, 0.45]),
        *draw.choice(texts, 300, p=[0.5, 0.25, 0.25]),
    ]
    asked[320::25] = ["".join(draw.choice(list("ghijklmnop"), 8)) for _ in asked[320::25]]
    add(ws, input=asked)
    ws.logs.where(created_at=ek.lt(at(300))).topics(embed=bag_of_words)
    assert "new" in ws.logs.topics(embed=bag_of_words).names
    table = ws.logs.drift("topic").df()
    assert (table["label"][0], table["metric"][0]) == ("refund", "topic")
    assert (table["started_at"] > at(800)).all()


def test_results_are_read_by_execution_whatever_the_order_of_their_cases(ws):
    for night in range(3):
        passes = [case < (160 if night < 2 else 60) for case in range(200)]
        add_results(
            ws,
            passes,
            execution=f"night-{night}",
            each=lambda n, night=night: {"created_at": at(night * 1000 + n)},
        )
    assert ws.results.where(execution=["night-0", "night-1"]).drift("score").df().empty
    assert ws.results.drift("score").df()["detected_at"].tolist() == [at(2000)]


def test_no_rows_no_times_and_no_such_metric(ws):
    assert ws.logs.drift().df().empty
    assert not ws.logs.drift().plot().data
    ws.import_logs(pd.DataFrame({"input": "Hello", "feedback": [1] * 100 + [-1] * 50}))
    assert "from about row 100" in ws.logs.drift("thumbs_up").sentences()[0]
    with pytest.raises(ek.InputError, match="Did you mean 'thumbs_up'"):
        ws.logs.drift("thumbs")


def test_unchanged_streams_rarely_alarm_whatever_their_shape():
    draw, alarms = np.random.default_rng(0), []
    for _ in range(60):
        # Sessions get shorter halfway, which makes their means more extreme and changes no rate.
        sizes = np.concatenate([draw.geometric(0.1, 500), draw.geometric(0.7, 1500)])
        rates = draw.binomial(sizes, draw.beta(2, 0.4, 2000)) / sizes
        alarms.append(bool(shifts(rates, sizes, PASS_FAIL)))
        alarms.append(bool(shifts(draw.lognormal(0, 2, 2000), np.ones(2000), Scale("unbounded"))))
    assert np.mean(alarms) <= 0.05


@pytest.mark.slow
def test_executions_are_watched_on_the_cases_that_they_share(ws):
    add_results(ws, [True] * 60, execution="easy", created_at=at(0))
    add_results(ws, [True] * 60 + [False] * 60, execution="more", created_at=at(1))
    assert not ws.results.drift("score")
    assert "Only the cases that every execution has" in repr(ws.results.drift("score"))
    add_results(ws, [False] * 60, execution="hard", first=60, created_at=at(2))
    with pytest.raises(ek.InputError, match="no case in common"):
        ws.results.drift("score")
    assert "no case in common" in repr(ws.results.drift())
    assert not ws.results.plot.trend("score", by="day").layout.shapes


@pytest.mark.parametrize("passes", [100, 300, 1000])
def test_a_fall_from_all_passing_is_dated_at_its_first_failure(passes):
    values = np.array([1.0] * passes + [0, 1] * 100)
    assert [each.start for each in shifts(values, np.ones(len(values)), PASS_FAIL)] == [passes]


def test_rows_that_are_not_scored_yet_are_not_said_to_be_watched(ws):
    add(ws, ["ok"], ok=[True] * 100 + [None] * 50)
    assert "Not watched: the latest 50 rows" in repr(ws.logs.drift("ok"))
