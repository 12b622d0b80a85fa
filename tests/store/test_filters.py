from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.store.filters import Filter
from tests.support.rows import score

MARCH = datetime(2026, 3, 1, tzinfo=UTC)
BIG = 2**60
LOGS = {
    "a": {"provider": "openai", "cost": 0.5, "tokens_in": 10, "tokens_out": 30, "success": True}
    | {"feedback": 1, "created_at": MARCH, "metadata": {"app": "shop", "n": 1, "beta": True}},
    "b": {"provider": "groq", "cost": 2.0, "tokens_in": 10, "tokens_out": 5, "success": False}
    | {"feedback": -1, "created_at": MARCH + timedelta(hours=23), "error": "100% o'clock"}
    | {"metadata": {"team": "shop", "n": "12", "a.b": "dot", "user": {"id": BIG}}},
    "c": {"model": "007", "created_at": MARCH + timedelta(days=1)}
    | {"metadata": {"app": "help", "a/~b": "odd", "user": {"id": BIG + 1}}},
    "d": {"event_id": "e1", "cached": True, "created_at": MARCH + timedelta(days=2)},
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("filters"))
    metrics = [score("a", "grade", 4), score("b", "grade", 1), score("c", "tone", "rude")]
    ws._store.append(logs=[{"id": key} | log for key, log in LOGS.items()], metrics=metrics)
    return ws.logs


def letters(dataset):
    return "".join(dataset.df(["id"])["id"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matches", "expected"),
    [
        ({"provider": "openai"}, "a"),
        ({"provider": ["openai", "groq"]}, "ab"),
        ({"provider": {"openai", None}}, "acd"),
        ({"provider": pd.Series(["groq"])}, "b"),
        ({"provider": []}, ""),
        ({"provider": None}, "cd"),
        ({"provider": ek.ne("openai")}, "bcd"),
        ({"provider": ek.ne(None)}, "ab"),
        ({"provider": ek.ne(["openai", "groq"])}, "cd"),
        ({"provider": "x' or '1'='1"}, ""),
        ({"model": "007"}, "c"),
        ({"model": 7}, ""),
        ({"cost": ek.gt(0.5)}, "b"),
        ({"cost": ek.ge(np.float64(0.5))}, "ab"),
        ({"cost": ek.lt(2)}, "a"),
        ({"cost": ek.lt(float("inf"))}, "ab"),
        ({"cost": ek.le(2), "tokens_out": np.int64(5)}, "b"),
        ({"cost": ek.between(0.5, 2)}, "ab"),
        ({"cost": ek.ne(ek.gt(1))}, "acd"),
        ({"cost": [ek.lt(1), None]}, "acd"),
        ({"tokens_out": ek.gt(5.5)}, "a"),
        ({"success": False}, "b"),
        ({"cached": ek.ne(True)}, "abc"),
        ({"error": ek.contains("0% o'")}, "b"),
        ({"error": ek.contains("1_0")}, ""),
        ({"feedback": 1}, "a"),
        ({"feedback": "down"}, "b"),
        ({"feedback": None}, "cd"),
        ({"feedback": ek.ne(1)}, "bcd"),
        ({"id": ["a", "d"], "event_id": "e1"}, "d"),
        ({"created_at": ek.gt(MARCH)}, "bcd"),
        ({"created_at": ek.ge("2026-03-02")}, "cd"),
        ({"created_at": ek.lt(datetime(2026, 3, 1, 2, tzinfo=timezone(timedelta(hours=2))))}, ""),
        ({"created_at": ek.le(pd.Timestamp("2026-03-01 23:00"))}, "ab"),
        ({"created_at": date(2026, 3, 1)}, "ab"),
        ({"metadata": {"app": "shop"}}, "a"),
        ({"metadata": {"app": "shop", "n": 12}}, ""),
        ({"metadata": {"app": ek.ne("shop")}}, "bcd"),
        ({"metadata": ek.ne({"app": "shop"})}, "bcd"),
        ({"metadata": {"app": None}}, "bd"),
        ({"metadata": {"n": ek.gt(2)}}, "b"),
        ({"metadata": {"n": [1, 12], "beta": True}}, "a"),
        ({"metadata": {"a.b": "dot"}}, "b"),
        ({"metadata": {"a/~b": "odd"}}, "c"),
        ({"metadata": {"user": {"id": BIG}}}, "b"),
        ({"metadata": None}, "d"),
        ({"metadata_key": "app"}, "ac"),
        ({"metadata_key": ek.ne("app")}, "bd"),
        ({"metadata_value": "shop"}, "ab"),
        ({"metadata_value": ek.ne("shop")}, "cd"),
        ({"metadata_value": ek.contains("el")}, "c"),
        ({"grade": ek.ge(4)}, "a"),
        ({"grade": None}, "cd"),
        ({"tone": "rude"}, "c"),
    ],
)
def test_filter_matches_and_survives_saving_and_showing_as_code(logs, matches, expected):
    chosen = logs.where(**matches)
    assert letters(chosen) == expected
    chosen.save("saved")
    saved = logs._workspace.datasets["saved"]
    assert (letters(saved), saved.filter) == (expected, chosen.filter)
    assert eval(chosen._rows.code(), {"ws": logs._workspace, "ek": ek})._rows == chosen._rows


def test_sql_conditions_combine_with_and(logs):
    assert letters(logs.where("tokens_out > 2 * tokens_in or GRADE = 1 -- why", cost=2)) == "b"
    assert letters(logs.where("id in (select row_id from metrics where label = 'rude')")) == "c"
    assert letters(logs.where("cost = (select max(cost) from logs)")) == "b"


def test_tags_match_by_membership(ws):
    tags = {"a": ["smoke", "fr"], "b": ["smoke-test"], "c": []}
    ws._store.append(results=[{"id": k, "scenario": k, "tags": v} for k, v in tags.items()])
    wanted = ["smoke", ek.contains("smoke"), ["fr", None], ek.ne("fr")]
    assert [letters(ws.results.where(tags=each)) for each in wanted] == ["a", "a", "ac", "bc"]


@pytest.mark.parametrize(
    ("sql", "matches", "message"),
    [
        ((), {"duraton_ms": 1}, "Did you mean 'duration_ms'"),
        ((), {"tokens": 1}, "tokens_in"),
        ((), {"grad": 1}, "Did you mean 'grade'"),
        (("cots > 1",), {}, "Did you mean 'cost'"),
        (('provider = "openai"',), {}, "single quotes"),
        (("true) or (true",), {}, "not a SQL condition"),
        (("true; select 1",), {}, "not a SQL condition"),
        ((True,), {}, "column=value"),
        ((), {"cost": "cheap"}, "Give a number"),
        ((), {"cost": ek.gt(None)}, "Give a number"),
        ((), {"cost": ek.contains(1)}, "Give a number"),
        ((), {"metadata": "app"}, "metadata_key="),
        ((), {"feedback": 0}, "'down'"),
        ((), {"success": "yes"}, "True or False"),
        ((), {"created_at": ek.gt("01/02/2026")}, "ISO"),
        ((), {"cost": lambda cost: cost > 1}, "function"),
    ],
)
def test_mistakes_are_reported_at_once(logs, sql, matches, message):
    with pytest.raises(ek.InputError, match=message):
        logs.where(*sql, **matches)


numbers = st.sampled_from([0, 0.5, 1, 2, 3])
tests = st.recursive(
    st.none() | numbers | st.builds(ek.gt, numbers) | st.builds(ek.between, numbers, numbers),
    lambda inner: st.builds(ek.ne, inner) | st.lists(inner, max_size=3),
)


def holds(wanted, value):
    match wanted:
        case list():
            return any(holds(each, value) for each in wanted)
        case Filter("ne", (inner,)):
            return not holds(inner, value)
        case Filter("gt", (low,)):
            return value is not None and value > low
        case Filter("between", (low, high)):
            return value is not None and low <= value <= high
    return value == wanted


@pytest.mark.slow
@given(tests)
def test_any_filter_agrees_with_plain_python(logs, wanted):
    expected = "".join(key for key, log in LOGS.items() if holds(wanted, log.get("cost")))
    assert letters(logs.where(cost=wanted)) == expected


def test_a_sample_is_seeded_spread_out_and_fixed(ws):
    ws._store.append(logs=[{"id": f"{i}", "tokens_in": i} for i in range(2000)])
    first, again, other = (ws.logs.sample(200, seed) for seed in (0, 0, 1))
    chosen = set(first.df()["id"])
    assert len(chosen) == 200
    assert chosen == set(again.df()["id"])
    assert len(chosen & set(other.df()["id"])) < 45  # 20 are expected, give or take 4.
    assert first.df()["tokens_in"].mean() == pytest.approx(1000, abs=160)  # Four standard errors.
    ws._store.append(logs=[{"id": f"new-{i}"} for i in range(2000)])
    assert set(first.df()["id"]) == chosen


@pytest.mark.parametrize("name", ["slow", "../../up", "a/b", "Ünï 中", "CON", "<b>" * 200])
def test_saved_datasets_are_live_and_can_be_listed_replaced_and_deleted(ws, name):
    ws.logs.where(duration_ms=ek.gt(2000)).save(name)
    ws.logs.save(name.swapcase())
    ws._store.append(logs=[{"id": "a", "duration_ms": 2500}, {"id": "b", "duration_ms": 5}])
    assert len(ek.open(ws.path).datasets[name]) == 1
    listed = ws.datasets.df().set_index("name").loc[name].tolist()
    assert listed == ["logs", "duration_ms > 2000", 1]
    with pytest.raises(ek.InputError, match="already"):
        ws.logs.save(name, replace=False)
    ws.logs.save(name)
    assert len(ws.datasets[name]) == 2
    del ws.datasets[name]
    assert list(ws.datasets) == [name.swapcase()]
    assert len(ws.logs) == 2
    with pytest.raises(KeyError, match="Did you mean"):
        ws.datasets[name]
