"""What needs no cluster: the choice of engine, what a dead worker leaves, and where rows are."""

import sys

import pytest

import evalkit as ek
from evalkit.models.budget import Hold, Size
from evalkit.models.caller import new_caller
from evalkit.models.prices import Usage
from evalkit.models.providers import CHAT
from evalkit.runs.cluster.calls import WorkerCalls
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
    caller = new_caller(ws._store, budget_usd=0.025)
    dead, alive = WorkerCalls(caller, []), WorkerCalls(caller, [])
    size = Size.of(CHAT, {"max_tokens": 1})
    cents = [Hold("m", ek.Price(input=0, output=10_000), size) for _ in range(4)]
    assert dead.join(b"key") is None
    assert dead.reserve(cents[0], True).done()
    dead.reserve(cents[1], True)  # A model's first call goes alone, so this one is never sent.
    same, granted = alive.join(b"key"), alive.reserve(cents[2], True)
    assert not (same.done() or granted.done())
    dead.close()
    assert same.result(0) is None and granted.result(0) is None
    alive.settle(cents[2], 0.01, Usage(0, 1))
    with pytest.raises(ek.BudgetError):
        alive.reserve(cents[3], True).result(0)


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
