"""What is worked out another way for many metrics, keys or calls gives what the plain way does."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import evalkit as ek
from evalkit.analysis import columns, pairing, slices
from evalkit.evaluators.structure import json_key, same_json
from evalkit.store import aligned, frames, snapshot, store
from tests.support.rows import add_logs, score

METRICS = [f"s{n}" for n in range(20)]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    rng = random.Random(0)
    rows = [
        {"scenario": f"c{case:02}", "model": model, "input": f"q{case}"}
        | {"output": f"{model}{case}"}
        | {name: rng.choice([1.5, 2.5, 3.5, None]) for name in METRICS}
        for model, case in itertools.product("abc", range(12))
    ]
    ws = ek.open(tmp_path_factory.mktemp("grid"))
    ws.import_results(rows, metrics=METRICS)
    return ws, pd.DataFrame(rows).set_index("output")


@pytest.mark.slow
def test_many_metrics_keep_their_newest_values_beside_feedback(grid, tmp_path):
    ws, given = ek.open(tmp_path), grid[1].copy()
    ws.merge(grid[0])
    [row_id] = ws.results.where(output="b3").df()["id"]
    again = {"row_id": row_id, "row_table": "results", "metric": "s7", "error": "It broke."}
    ws._store.append(metrics=[again, again | {"metric": "s8", "error": None, "value": 9}])
    ws.feedback(row_id, -1)
    given.loc["b3", ["s7", "s8"]] = None, 9
    found = ws.results.df().set_index("output").loc[given.index]
    np.testing.assert_array_equal(found[METRICS], given[METRICS])
    assert found["feedback"].dropna().to_dict() == {"b3": -1}


@pytest.mark.slow
def test_many_metrics_are_compared_a_few_at_a_time(grid, monkeypatch):
    ws, given = grid
    monkeypatch.setattr(pairing, "_AT_ONCE", 7)
    found = ws.results.compare(baseline="a", metrics=METRICS).df().set_index(["variant", "metric"])
    scores = given.set_index(["model", "scenario"])[METRICS]
    for model in "bc":
        changes = scores.loc[model] - scores.loc["a"]
        np.testing.assert_allclose(found.loc[model]["diff"][METRICS], changes.mean(), atol=1e-12)
        assert found.loc[model]["n"][METRICS].tolist() == changes.count().tolist()


@pytest.mark.slow
def test_regressions_of_many_variants_and_metrics(grid):
    ws, given = grid
    change = ws.results.compare(baseline="a", metrics=METRICS)
    expected = [
        (model, name, diff, f"a{case}", f"{model}{case}")
        for model, name in itertools.product("bc", METRICS)
        for diff, case in sorted(
            (given[name][f"{model}{n}"] - given[name][f"a{n}"], n)
            for n in range(12)
            if given[name][f"{model}{n}"] < given[name][f"a{n}"]
        )
    ]
    shown = ["variant", "metric", "diff", "baseline_output", "output"]
    assert list(change.regressions()[shown].itertuples(index=False)) == expected
    page = change.cases(change="worse", limit=9, offset=5)
    assert list(page[shown].itertuples(index=False)) == expected[5:14]


@pytest.mark.slow
def test_slices_are_the_same_a_few_keys_at_a_time(ws, monkeypatch):
    rng = random.Random(0)
    keys = [{f"k{n:02}": rng.choice("xy") for n in range(60)} for _ in range(200)]
    rows = [
        {"input": "q", "scenario": f"c{n}", "metadata": own, "ok": "y" in (own["k03"], own["k49"])}
        for n, own in enumerate(keys)
    ]
    ws.import_results(rows, metrics=["ok"])
    at_once = ws.results.slices("ok").df()
    monkeypatch.setattr(slices, "_MOST_TRAITS", 5000)
    monkeypatch.setattr(columns, "_ROWS_SAMPLED", 50)
    in_turn = ws.results.slices("ok").df()
    pd.testing.assert_frame_equal(in_turn, at_once)
    assert in_turn.attrs["tested"] == at_once.attrs["tested"] == 100
    assert set(in_turn["slice"][:2]) == {"k03 = x", "k49 = x"}


def test_a_report_reads_its_rows_a_few_at_a_time_from_several_files(ws, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_FIRST_ROWS", 4)
    monkeypatch.setattr(frames, "_BATCH_BYTES", 5000)
    for start in range(2):
        times = {n: pd.Timestamp(n, unit="D") for n in range(start, 14, 2)}
        ws._store.append(
            logs=[{"id": str(n), "input": "x" * 900, "created_at": t} for n, t in times.items()]
        )
        ws.flush()
    listed = json.loads(ws.logs.report(tmp_path / "report.json").read_bytes())["cases"]
    assert [row["id"] for row in listed] == [str(n) for n in reversed(range(14))]


SMALL = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0, False, "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(st.lists(SMALL, min_size=8, max_size=8))
def test_values_have_one_key_just_if_they_are_the_same(values):
    for one, other in itertools.product(values, values):
        assert (json_key(one) == json_key(other)) == same_json(one, other)


def test_tool_calls_are_paired_as_well_as_by_trying_every_pair():
    rng = random.Random(0)

    def calls():
        return [
            {
                "name": rng.choice("fg"),
                "arguments": {k: rng.randrange(2) for k in rng.sample("ab", rng.randrange(3))},
            }
            for _ in range(rng.randint(1, 9))
        ]

    for _ in range(200):
        wanted, made = calls(), calls()
        fits = np.array(
            [
                [
                    w["name"] == m["name"] and w["arguments"].items() <= m["arguments"].items()
                    for m in made
                ]
                for w in wanted
            ]
        )
        longest = np.zeros((len(wanted) + 1, len(made) + 1))
        for i, j in np.ndindex(fits.shape):
            longest[i + 1, j + 1] = max(
                longest[i, j + 1], longest[i + 1, j], longest[i, j] + fits[i, j]
            )
        most = {
            False: fits[linear_sum_assignment(fits, maximize=True)].sum(),
            True: longest[-1, -1],
        }
        for ordered, count in most.items():
            score = ek.ToolCalls(ordered=ordered, arguments="subset", allow_extra=True)
            assert score(wanted, made).value == count / len(wanted)


@pytest.mark.slow
def test_a_few_executions_among_many_read_as_they_do_with_all(ws, monkeypatch):
    def night(name, passes):
        return [{"execution": name, "scenario": f"c{n}", "ok": n < passes} for n in range(4)]

    ws.import_results([row for n in range(40) for row in night(f"n{n}", n % 5)], metrics=["ok"])
    ws.import_results([row | {"output": "again"} for row in night("n'7", 1)], metrics=["ok"])
    ws.import_results([row | {"output": "anew"} for row in night("n'7", 3)], metrics=["ok"])
    monkeypatch.setattr(snapshot, "_MANY_RESULTS", 10)
    fresh = ek.open(ws.path)
    two = fresh.results.where(execution=["n2", "n'7"])
    assert two.summary().set_index("execution")["mean"].to_dict() == {"n2": 0.5, "n'7": 0.75}
    assert len(fresh.history.where(execution="n'7")) == 8
    assert len(two.where("ok < (select count(*) from results) / 164")) == 3
    assert len(fresh.results) == 164


def test_a_large_metric_is_joined_at_first_and_cached_afterwards(ws, monkeypatch):
    add_logs(ws, {}, {}, {})
    ws._store.append(metrics=[score(f"log-{n}", "grade", n) for n in range(3)])
    ws.flush()
    monkeypatch.setattr(aligned, "LEAST_VALUES", 1)
    monkeypatch.setattr(aligned, "_SLOW_TO_MAKE", 1)
    monkeypatch.setattr(store, "flush_soon", (later := []).append)
    for is_cached in (False, True):
        assert len(ws.logs.where(grade=ek.gt(0))) == 2
        assert any(Path(ws.path).glob(".state/aligned/*/*.parquet")) == is_cached
        assert len(later) == 1
        later[0]()


@pytest.mark.slow
@pytest.mark.parametrize("query", ["df", "sql", "page"])
def test_a_first_query_has_each_row_once_with_its_newest_values(ws, monkeypatch, query):
    add_logs(ws, {}, {}, {})
    ws._store.append(metrics=[score(f"log-{n}", "cached_first", n + 5) for n in range(3)])
    monkeypatch.setattr(aligned, "LEAST_VALUES", 1)
    ws._store.prepare("logs", ["cached_first"])
    ws._store.append(metrics=[score(f"log-{n}", m, n) for n in (0, 2) for m in ("once", "twice")])
    ws._store.append(metrics=[score("log-2", "twice", 7)])
    monkeypatch.setattr(aligned, "_SLOW_TO_MAKE", 1)
    monkeypatch.setattr(store, "flush_soon", lambda prepare: None)
    names = ["id", "cached_first", "once", "twice"]
    if query == "page":
        found = ws.logs._rows.page().to_pandas()[names]
    else:
        found = (
            ws.logs.df(names) if query == "df" else ws.sql(f"select {','.join(names)} from logs")
        )
    assert found.sort_values("id").fillna(-1).values.tolist() == [
        ["log-0", 5, 0, 0],
        ["log-1", 6, -1, -1],
        ["log-2", 7, 2, 7],
    ]
