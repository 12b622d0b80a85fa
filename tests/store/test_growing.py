"""The schema can grow, and what users stored before it did keeps working."""

import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest

import evalkit as ek
from evalkit.store import schema


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "evals")


@pytest.fixture
def grown(monkeypatch):
    logs = schema.LOGS
    wider = replace(
        logs, columns={**logs.columns, "region": schema.TEXT}, added=(*logs.added, "region")
    )
    notes = schema.Table("notes", {"id": schema.TEXT, "created_at": schema.TIME})
    monkeypatch.setitem(schema.TABLES, "logs", wider)
    monkeypatch.setitem(schema.TABLES, "notes", notes)


def outside(folder, query):
    db = duckdb.connect()
    db.execute("set file_search_path = $folder", {"folder": str(folder)})
    db.execute((folder / "views.sql").read_text())
    return db.sql(query).fetchall()


@pytest.mark.slow
def test_a_format_1_workspace_gains_a_column_and_a_table(old, grown):
    ws = ek.open(old)
    assert ws.logs.df().region.isna().tolist() == [True] * 7
    assert outside(old, "select count(region), (select count(*) from stored_notes) from logs") == [
        (0, 0)
    ]

    ws._store.append(logs=[{"id": "new", "region": "eu"}], notes=[{"id": "n"}])
    ws.logs.where(id="b").delete()  # Rewrites an old file.
    ws.check()
    assert ws.logs.where(region="eu").df().id.tolist() == ["new"]
    assert outside(
        old, "select count(*), max(region), (from stored_notes select id) from logs"
    ) == [(7, "eu", "n")]


@pytest.mark.slow
def test_it_can_be_read_and_merged_without_being_changed(old, grown, ws):
    def files():
        return {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}

    before = files()
    assert ek.open(old, read_only=True).results.df().finish_reason.isna().all()
    assert files() == before
    ws.merge(old)
    assert len(ws.logs.where(session_id=None)) == 7


def test_a_metric_keeps_a_name_that_a_column_has_since_been_given(ws):
    def cached(input):
        return input == "a"

    build = ws.execution("e", [cached, ek.evaluator(lambda input: input, name="finish_reason")])
    results = build.run([{"input": "a"}, {"input": "b"}], target=lambda: "")
    assert results.df(["cached", "finish_reason"]).values.tolist() == [[1, "a"], [0, "b"]]
    assert len(results.where(cached=True, finish_reason="a")) == 1
    assert results.summary(metrics="cached")["mean"].tolist() == [0.5]
    assert outside(Path(ws.path), "select avg(cached) from results") == [(0.5,)]


def test_so_does_a_metadata_key(ws):
    cases = [{"input": n, "cached": word} for n, word in enumerate(["warm", "cold", "cold"])]
    results = ws.execution("e", [ek.Contains("m")]).run(cases, target=lambda cached: cached)
    assert [len(results.where(cached=word)) for word in ("warm", "cold")] == [1, 2]
    assert results.summary(by="cached")[["cached", "mean"]].values.tolist() == [
        ["cold", 0],
        ["warm", 1],
    ]

    ws.import_logs([{"input": "q", "metadata": {"session_id": 7, "finish_reason": "mine"}}])
    assert len(ws.logs.where(session_id=7, finish_reason="mine")) == 1
