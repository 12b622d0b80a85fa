"""The same calls from another export: never doubled, never merged with others, and corrected."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek

AT = "2026-03-01 10:00"
CALLS = pd.DataFrame(
    {
        "time": AT,
        "model": "m",
        "input": ["a", "a", "b"],
        "cost": [1, 1, 2],
        "region": ["eu", "eu", None],
    }
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "again",
    [
        CALLS.assign(team=1),
        CALLS.assign(output="x", id=["k", "l", "n"]),
        CALLS.drop(columns="cost"),
        CALLS.drop(columns="region").assign(feedback=1),
        CALLS.rename(columns={"input": "words", "time": "timestamp", "region": "zone"}),
    ],
)
def test_the_same_calls_with_other_columns_add_only_what_is_new(ws, write, again):
    ws.import_logs(write("a.csv", CALLS.to_csv(index=False)))
    ids = ws.logs.df().id.tolist()
    grown = pd.concat([again, again[:1].assign(**({"id": "o"} if "id" in again else {}))])
    done = ws.import_logs(grown)
    assert (done.added, done.duplicates) == (1, 3)
    assert "3 of the rows are known calls" in str(done)
    assert ws.import_logs(grown).added == 0
    assert ws.logs.df().id.tolist()[:3] == ids


@pytest.mark.slow
def test_what_the_other_columns_hold_is_taken_or_named(ws, write, tmp_path):
    first = write("in/a.csv", CALLS.to_csv())
    second = write(
        "in/b.csv", CALLS[::-1].reset_index(drop=True).assign(team=["z", "x", "x"]).to_csv()
    )
    ws.import_logs(first)
    ws.import_logs(second)
    together = ek.open(tmp_path / "together")
    assert together.import_logs(tmp_path / "in").added == 3
    for side in (ws, together):
        assert side.logs.where(team="x").df().input.tolist() == ["a", "a"]
    assert "3 kept their own output" in ws.import_logs(CALLS.assign(output="x")).notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [
        CALLS.assign(team="x", time="2026-03-01 10:01"),
        CALLS.assign(team="x", cost=3),
        CALLS[:2].assign(team="x", region="us"),
        CALLS[:2].assign(team="x", region=[None, "us"]),
        pd.DataFrame({"time": [AT], "model": "m", "tokens_in": 5}),
    ],
)
def test_other_calls_of_the_same_time_all_count(ws, other):
    ws.import_logs(CALLS)
    assert ws.import_logs(other).added == len(other)


@pytest.mark.slow
@settings(max_examples=3)
@given(
    st.lists(
        st.tuples(st.integers(1, 8), st.sets(st.sampled_from(["model", "cost", "team", "output"]))),
        min_size=3,
        max_size=3,
    )
)
def test_any_exports_of_a_growing_log_give_each_call_once(tmp_path_factory, exports):
    log = pd.DataFrame({"time": AT, "input": [*"aababaab"], "model": "m", "cost": 1, "team": "x"})
    ws = ek.open(tmp_path_factory.mktemp("evals"))
    for count, columns in exports:
        ws.import_logs(log.assign(output=log.input)[:count][["time", "input", *sorted(columns)]])
    assert sorted(ws.logs.df().input) == sorted(log.input[: max(count for count, _ in exports)])


@pytest.mark.slow
def test_a_changed_cost_or_thumb_is_taken(ws):
    def load(cost, thumb):
        rows = [{"id": "a", "cost": cost, "feedback": thumb}, {"id": "b", "cost": 5}]
        return " ".join(ws.import_logs(rows).notes), ws.logs.df(["cost", "feedback"]).values[
            0
        ].tolist()

    load(1, 1)
    ws.label("a", "fine", True)
    said, now = load(2, -1)
    assert now == [2, -1]
    assert "1 got a corrected cost" in said
    assert "1 got corrected feedback" in said
    assert load(2, -1) == load(None, None) == ("", [2, -1])
    ws.feedback("a", 1)
    said, now = load(2, -1)
    assert (now, "1 kept feedback" in said) == ([2, 1], True)
    assert ws.logs.df(["id", "cost"]).values.tolist() == [["a", 2], ["b", 5]]
    assert ws.logs.where(fine=1).df().id.tolist() == ["a"]
    ws.check()


def test_within_one_import_the_last_cost_and_thumb_stand(ws):
    rows = [
        {"id": "a", "cost": 1, "feedback": 1},
        {"id": "a", "cost": 2},
        {"id": "a", "feedback": -1},
    ]
    assert "The last was taken" in str(ws.import_logs(rows))
    assert ws.logs.df(["cost", "feedback"]).values.tolist() == [[2, -1]]


def test_prices_fill_in_a_cost_and_never_replace_a_reported_one(ws):
    rows = [{"id": n, "model": "mine", "tokens_in": 10**6, "tokens_out": 0} for n in "ab"]
    ws.import_logs([rows[0] | {"cost": 9}, rows[1]])
    ws.import_logs(rows, prices={"mine": ek.Price(2, 0)})
    assert ws.logs.df(["cost", "cost_source"]).values.tolist() == [[9, "reported"], [2, "computed"]]


@pytest.mark.slow
def test_results_are_corrected_too(ws):
    frame = ws.execution("e").run([{"input": "a"}], target=lambda input: input).df()
    assert ws.import_results(frame).notes == []
    done = ws.import_results(frame.assign(cost=3.0, feedback=-1, output="edited"))
    assert ws.results.df(["cost", "feedback", "output"]).values.tolist() == [[3, -1, "a"]]
    assert (done.added, "1 kept their own output" in done.notes[-1]) == (0, True)


ANSWERS = pd.DataFrame({"output": ["a", "a", "a", "b"], "score": [1, 1, 0, 1], "secs": 2})


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"team": list("wxyz")}, {"time": AT}, {"expected": "a"}])
def test_results_with_no_case_are_not_doubled_by_one_more_column(ws, more):
    ws.import_results(ANSWERS, metrics=["score"])
    wider = ANSWERS.assign(**more)
    grown = pd.concat([wider, wider[:1]], ignore_index=True)
    done = ws.import_results(grown, metrics=["score"])
    assert (done.added, done.replaced) == (5, 4)
    assert [ws.import_results(again, metrics=["score"]).added for again in (grown, ANSWERS)] == [
        0,
        0,
    ]
    ws.import_results(grown.assign(style=0.5), metrics=["score", "style"])
    assert sorted(ws.results.df(["output", "score", "style"]).values.tolist()) == [
        ["a", 0, 0.5],
        *[["a", 1, 0.5]] * 3,
        ["b", 1, 0.5],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("other", [{"score": 0.5}, {"secs": 3}, {"output": "c"}])
def test_other_results_with_no_case_all_count(ws, other):
    ws.import_results(ANSWERS, metrics=["score"])
    ws.import_results(ANSWERS.assign(team="x", **other), metrics=["score"])
    assert len(ws.results) == 8
