"""Workspaces that are backed up, cloned and combined by hand."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import evalkit as ek
from evalkit.store import inventory
from tests.support.leaks import combine
from tests.support.rows import add_logs, files, ids, plain_duckdb, score


def test_losing_the_state_folder_overwrites_nothing(ws):
    add_logs(ws, {"id": "old"})
    ws.flush()
    shutil.rmtree(Path(ws.path, ".state"))
    clone = ek.open(ws.path)
    add_logs(clone, {"id": "new"})
    assert ids(clone.logs) == ["new", "old"]


def test_an_old_backup_copied_over_the_workspace_doubles_nothing(ws, tmp_path):
    for _ in range(10):
        add_logs(ws, {})
    ws.flush()
    shutil.copytree(Path(ws.path, "logs"), tmp_path / "backup")
    for _ in range(10):
        add_logs(ws, {})
    assert len(files(ws, "logs")) < 16
    shutil.copytree(tmp_path / "backup", Path(ws.path, "logs"), dirs_exist_ok=True)
    assert plain_duckdb(ws.path).sql("select count(*) from logs").fetchall() == [(20,)]
    assert len(ws.logs) == 20


def test_two_copies_that_merged_the_same_files_can_be_combined(ws, tmp_path):
    for _ in range(10):
        add_logs(ws, {})
    ws.flush()
    twin = ek.open(shutil.copytree(ws.path, tmp_path / "twin"))
    for index in range(10):
        add_logs(ws, {"id": f"ours-{index}"})
        add_logs(twin, {"id": f"theirs-{index}"})
    twin.flush()
    shutil.copytree(Path(twin.path, "logs"), Path(ws.path, "logs"), dirs_exist_ok=True)
    assert len(ids(ws.logs)) == len(set(ids(ws.logs))) == 30


@pytest.mark.slow
@pytest.mark.parametrize("later_files", [0, 20])
def test_a_restored_buffer_doubles_nothing_and_loses_nothing(ws, tmp_path, later_files):
    ws._store.append(logs=[{"id": "waiting"}], metrics=[score("waiting", "grade", 3)])
    with ws._store.lock():
        ws._store.buffer.database.close()
        shutil.copytree(ws.path, tmp_path / "backup")
    for _ in range(later_files):
        add_logs(ws, {})
    ws.flush()
    ws._store.buffer.database.close()
    shutil.copytree(tmp_path / "backup", ws.path, dirs_exist_ok=True)
    restored = ek.open(ws.path)
    restored._store.append(logs=[{"id": "new"}])
    assert len(restored.logs) == later_files + 2
    assert restored.logs.where(id="waiting").df()["grade"].tolist() == [3]
    restored.check()


@pytest.mark.slow
def test_a_file_imported_into_two_copies_counts_once_when_they_are_combined(ws, tmp_path):
    twin = ek.open(tmp_path / "twin")
    logs = pd.DataFrame({"model": ["a", "a", "b"], "cost": [1, 1, 4]})
    results = pd.DataFrame({"scenario": ["x", "y"], "output": ["1", "2"], "ok": [True, False]})
    ws.import_logs(logs[:2])
    twin.import_logs(logs)
    for copy in (ws, twin):
        copy.import_results(results, metrics=["ok"])
    combine(twin, ws)
    with pytest.raises(ek.WorkspaceError, match=r"twice.*permission to write"):
        len(ek.open(ws.path, read_only=True).logs)
    for _ in range(2):  # The second time, each has mended itself in its own way.
        assert sorted(ws.logs.df()["cost"]) == [1, 1, 4]
        assert ws.results.summary()[["n", "mean"]].values.tolist() == [[2, 0.5]]
        combine(twin, ws)
        combine(ws, twin)
        assert len(twin.logs) == 3
    assert plain_duckdb(twin.path).sql("select sum(cost) from logs").fetchall() == [(6,)]
    twin.check()


def test_files_of_two_branches_are_searched_though_each_was_known(ws):
    logs = pd.DataFrame({"model": ["a", "b"]})
    ws.import_logs(logs)
    file = Path(ws.path, "logs", files(ws, "logs")[0])
    content = file.read_bytes()
    file.unlink()
    ek.open(ws.path).import_logs(logs)
    file.write_bytes(content)
    assert len(ws.logs) == 2


def test_unlike_rows_under_one_id_both_stay_and_are_reported(ws, tmp_path):
    twin = ek.open(tmp_path / "twin")
    add_logs(ws, {"output": "ours"})
    add_logs(twin, {"output": "theirs"})
    combine(twin, ws)
    assert sorted(ws.logs.df()["output"]) == ["ours", "theirs"]
    with pytest.raises(ek.WorkspaceError, match="share an id, such as 'log-0'"):
        ws.check()


def test_only_files_from_elsewhere_are_searched_and_only_once(ws, tmp_path, monkeypatch):
    searches = []
    monkeypatch.setattr(inventory, "_find_copies", lambda db, table, rows: searches.append(table))
    for _ in range(20):
        add_logs(ws, {})
        ek.open(ws.path).flush()
    assert searches == []
    twin = ek.open(tmp_path / "twin")
    add_logs(twin, {"id": "theirs"})
    combine(twin, ws)
    assert len(ws.logs) == len(ek.open(ws.path).logs) == 21
    assert searches == ["logs"]


@pytest.mark.slow
@pytest.mark.parametrize("is_half_flushed", [False, True])
def test_a_reader_sees_the_rows_that_wait_in_the_buffer(ws, tmp_path, monkeypatch, is_half_flushed):
    with ws._store.lock():
        ws._store.append(logs=[{"id": "waiting"}], metrics=[score("waiting", "grade", 3)])
        if is_half_flushed:
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(ws._store.buffer, "_release", lambda _: 1 / 0)
                ws.flush()
            next(Path(ws.path, "logs").glob("part-*-*")).unlink()
        ws._store.buffer.database.close()
        shutil.copytree(ws.path, killed := tmp_path / "killed")
    before = sorted(killed.rglob("*"))
    assert ek.open(killed, read_only=True).logs.df()["grade"].tolist() == [3]
    assert sorted(killed.rglob("*")) == before
    reader = ek.open(ws.path, read_only=True)
    for count in (2, 3):
        ws._store.append(logs=[{"id": str(count)}])
        assert len(reader.logs) == len(ws.logs) == len(reader.logs) == count
