"""Which results a later run replaces."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.stamps import now
from tests.support.rows import ids, plain_duckdb


def run(ws, name, cases, *, whole=True, finished=True, model="m", execution="e"):
    variant = {"run": name, "execution": execution, "model": model}
    state = variant | {"whole": whole, "started_at": now()}
    ws._store.append(runs=[state | {"finished": False}])
    results = [{"id": f"{name}-{case}", "scenario": case, "iteration": 1} for case in cases]
    ws._store.append(results=[result | variant for result in results])
    ws._store.append(runs=[state | {"finished": finished}])


def test_a_run_replaces_whole_the_runs_with_which_it_shares_a_case(ws):
    run(ws, "1", "abc")
    run(ws, "2", "xy")
    run(ws, "3", "a")
    run(ws, "4", "a", model="other")
    run(ws, "5", "a", execution="other")
    assert ids(ws.results) == ["2-x", "2-y", "3-a", "4-a", "5-a"]
    assert len(ws.history) == 8


def test_an_appended_run_replaces_only_what_it_repeats(ws):
    run(ws, "1", "ab")
    run(ws, "2", "bc", whole=False)
    assert ids(ws.results) == ["1-a", "2-b", "2-c"]


def test_an_unfinished_run_never_displaces_a_finished_one(ws):
    run(ws, "1", "ab", finished=False)
    assert ids(ws.results) == ["1-a", "1-b"]
    run(ws, "2", "abc")
    run(ws, "3", "ad", finished=False)
    assert ids(ws.results) == ["2-a", "2-b", "2-c"]


def test_a_scenario_repeated_by_hand_replaces_itself(ws):
    for name in ("old", "new"):
        ws._store.append(results=[{"id": name, "run": "hand", "scenario": "a", "iteration": 1}])
    assert ids(ws.results) == ["new"]


def test_scenarios_by_hand_that_come_after_a_run_are_current(ws):
    def by_hand(name, case):
        result = {"id": name, "run": "hand", "execution": "e", "model": "m", "iteration": 1}
        ws._store.append(results=[result | {"scenario": case}])

    by_hand("before", "a")
    run(ws, "1", "ab")
    by_hand("after", "a")
    by_hand("other", "z")
    assert ids(ws.results) == ["1-b", "after", "other"]


finished_runs = st.tuples(st.sets(st.sampled_from("abcd"), min_size=1), st.booleans())


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(finished_runs, min_size=2, max_size=5))
def test_any_history_agrees_with_replaying_it_by_hand(history):
    kept, cases_of = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        ws = ek.open(folder)
        for name, (cases, whole) in enumerate(history):
            run(ws, str(name), cases, whole=whole)
            if whole:
                kept = {case: owner for case, owner in kept.items() if not cases_of[owner] & cases}
            kept |= dict.fromkeys(cases, name)
            cases_of[name] = cases
        expected = sorted(f"{owner}-{case}" for case, owner in kept.items())
        assert ids(ws.results) == expected
        assert sorted(plain_duckdb(folder).sql("from results").df()["id"]) == expected
