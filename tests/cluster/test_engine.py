"""What needs no cluster: the choice of engine, what a dead worker leaves, and where rows are."""

import sys

import pytest

import evalkit as ek
from evalkit.models.caller import Caller
from evalkit.runs.cluster.desk import Desk
from evalkit.store.places import Source, UnreadableError, places, relocated
from tests.support.rows import add_logs
from tests.support.running import questions, shout


def test_evalkit_starts_no_cluster(ws, monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    with pytest.raises(ek.ClusterError, match=r"call ray\.init\(\) first"):
        ws.logs.evaluate([ek.ValidJson()], engine="ray")
    with pytest.raises(ek.ClusterError, match=r"call ray\.init\(\) first"):
        ws.execution("build").run(questions(1), target=shout, engine="ray")
    assert "ray" not in sys.modules
    assert ws.sql("from runs").empty


def test_an_unknown_engine_is_refused(ws):
    with pytest.raises(ek.InputError, match="'local' or 'ray', not 'spark'"):
        ws.logs.evaluate([ek.ValidJson()], engine="spark")


def test_a_dead_workers_calls_count_as_paid_and_hold_up_no_other(ws):
    caller = Caller(ws._store, budget_usd=0.025)
    dead, alive = Desk(caller, []), Desk(caller, [])
    one_cent = ({"model": "m", "max_tokens": 1}, ek.Price(input=0, output=10_000), True, True)
    assert dead.join(b"key") is None
    assert dead.hold(1, *one_cent).done()
    dead.hold(2, *one_cent)  # A model's first call goes alone, so this one is never sent.
    twin, granted = alive.join(b"key"), alive.hold(1, *one_cent)
    assert not (twin.done() or granted.done())
    dead.close()
    assert twin.result(0) is None and granted.result(0) is None
    alive.settle(1, 0.01, 1)
    with pytest.raises(ek.BudgetError):
        alive.hold(2, *one_cent).result(0)


def read(rows, found, columns):
    sql = f"select {columns} from rows"
    batches = (batch for place in found for batch in Source.of(rows).read(place, sql))
    return sorted(tuple(row.values()) for batch in batches for row in batch.to_pylist())


def test_places_hold_no_text_but_what_files_lack(ws):
    add_logs(ws, {"output": "a", "feedback": 1}, {"output": "b", "feedback": 1})
    add_logs(ws, {"output": "c"}, {"output": "d"})
    ws.feedback("log-0", -1)
    ws.label("log-3", "my grade", 4.0)
    rows = ws.logs.where(output=ek.ne("c"))._rows
    found = list(places(rows, ["output", "feedback", "my grade"]))
    assert [place.rows.column_names for place in found] == [
        ["id", "_position", "feedback", "my grade"]
    ] * 2
    assert read(rows, found, 'output, feedback, "my grade"') == [
        ("a", -1, None),
        ("b", 1, None),
        ("d", None, 4),
    ]


def test_rows_are_found_again_when_their_file_is_replaced(ws):
    add_logs(ws, {"output": "a"}, {"output": "b"}, {"output": "c"})
    rows = ws.logs._rows
    [place] = places(rows, ["output"])
    ws.logs.where(output="a").delete()
    with pytest.raises(UnreadableError):
        read(rows, [place], "output")
    assert read(rows, relocated(rows, place), "output") == [("b",), ("c",)]
