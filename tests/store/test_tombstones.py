"""Deleted rows stay deleted, whichever way a copy that still has them comes back."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import evalkit as ek
from evalkit.core.stamps import EPOCH
from tests.support.leaks import combine, holders
from tests.support.openai_server import OpenAIServer
from tests.support.rows import add_logs, ids

LOGS = [{"id": name, "input": f"I am {name}"} for name in ("SECRET", "john", "other")]


@pytest.fixture
def clone(ws, tmp_path):
    def copy():
        ws.flush()
        stateless = shutil.ignore_patterns(".state")
        return ek.open(shutil.copytree(ws.path, tmp_path / "clone", ignore=stateless))

    return copy


@pytest.mark.slow
def test_a_git_merge_keeps_the_deletions_of_both_branches(ws):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *who, *words], cwd=ws.path, check=True, capture_output=True)

    def commit():
        ws.flush()
        git("add", "-A")
        git("commit", "-m", "Work")

    git("init", "-b", "main")
    ws.import_logs(LOGS)
    ws.label("other", "ok", True)
    commit()
    git("branch", "side")
    ws.logs.where(id="SECRET").delete()
    commit()
    git("checkout", "side")
    ws.label("SECRET", "ok", False, reason="SECRET")
    ws.logs.where(id="john").delete()
    commit()
    ws.check()
    git("checkout", "main")
    git("merge", "-X", "no-renames", "side")
    assert ids(ws.logs) == ["other"]
    assert holders(ws) <= {".git"}
    ws.check()


@pytest.mark.slow
def test_rows_that_waited_in_a_restored_buffer(ws, tmp_path):
    with ws._store.lock():
        ws._store.append(logs=LOGS)
        ws._store.buffer.database.close()
        shutil.copytree(ws.path, tmp_path / "backup")
    ws.logs.where(id="SECRET").delete()
    ws._store.buffer.database.close()
    shutil.copytree(tmp_path / "backup", ws.path, dirs_exist_ok=True)
    restored = ek.open(ws.path)
    assert (ids(restored.logs), holders(restored)) == (["john", "other"], set())
    restored.check()


@pytest.mark.slow
def test_the_same_file_imported_into_another_copy(ws, tmp_path):
    other, rows = ek.open(tmp_path / "other"), [{"input": "SECRET"}]
    for each in (ws, other):
        each.import_logs(rows)
    ws.logs.where(input="SECRET").delete()
    combine(other, ws)
    with pytest.raises(ek.WorkspaceError, match=r"deleted.*permission to write"):
        len(ek.open(ws.path, read_only=True).logs)
    assert (len(ws.logs), holders(ws)) == (0, set())


@pytest.mark.slow
def test_a_merge_leaves_them_out_and_deletes_nothing(ws, clone):
    ws.import_logs(LOGS)
    other = clone()
    other.evaluation("who", other.logs, [ek.evaluator(lambda input: input, name="who")])
    other.evaluation("cost", other.logs)
    ws.logs.where(id="SECRET").delete()
    merged = ws.merge(other)
    assert (merged.added, merged.duplicates, merged.deleted) == (0, 2, 1)
    assert (merged.left_out, list(ws.evaluations)) == (["evaluations['who']"], ["cost"])
    assert "Only an import" in str(merged)
    assert (ws.logs.df()["who"].tolist(), holders(ws)) == (["I am john", "I am other"], set())
    other.merge(ws)
    assert len(other.logs) == 3


@pytest.mark.slow
def test_an_import_brings_them_back_in_every_copy_until_they_are_deleted_again(ws, clone):
    ws.import_logs(LOGS)
    ws.logs.where(id="SECRET").delete()
    other = clone()
    assert ws.import_logs(LOGS).added == 1
    ws.label("SECRET", "ok", True)
    combine(other, ws)
    combine(ws, other)
    assert ids(ws.logs.where(ok=True)) == ids(other.logs.where(ok=True)) == ["SECRET"]
    other.logs.where(id="SECRET").delete()
    combine(other, ws)
    assert (len(ws.logs), holders(ws)) == (2, set())


@pytest.mark.slow
def test_another_row_under_the_same_id_stays_with_its_own_metrics(ws, clone):
    ws.import_logs([{"id": "1", "input": "SECRET"}, {"id": "2"}])
    ws.label("1", "ok", False, reason="SECRET")
    other = clone()
    other.logs.where(id="2").delete()
    ws.logs.where(id="1").delete()
    ws.import_logs([{"id": "1", "input": "new"}])
    ws.label("1", "fine", True)
    combine(other, ws)
    assert (ws.logs.df(["input", "fine"]).values.tolist(), holders(ws)) == ([["new", 1]], set())


@pytest.mark.slow
def test_a_deletion_that_arrives_reaches_the_cache_and_an_export_restores_calls(
    ws, clone, tmp_path
):
    with OpenAIServer(lambda request: request.text) as server:
        ws.execution().run([{"input": "SECRET"}, {"input": "b"}], models=[server.model("m")])
    export, other = ws.logs.export(tmp_path / "logs.parquet"), clone()
    other.results.where(input="SECRET").delete()
    combine(other, ws)
    assert (len(ws.logs), holders(ws)) == (1, set())
    ws.import_logs(export)
    assert len(ws.logs) == 2


@pytest.mark.slow
def test_cleaned_results_stay_away_and_their_calls_stay(ws, clone):
    with OpenAIServer() as server:
        for _ in range(2):
            ws.execution().run([{"input": "a"}], models=[server.model("m")])
    other = clone()
    other.history.where(id=ids(other.results)).delete()
    ws.clean(replaced=True)
    combine(other, ws)
    assert (len(ws.history), len(ws.logs)) == (0, 1)


def test_stored_tombstones_keep_their_meaning(ws):
    def digest(text):
        return int(hashlib.md5(text.encode()).hexdigest()[:15], 16)

    add_logs(ws, {"id": "é", "created_at": EPOCH, "input": 'a "b"', "duration_ms": 1.5})
    ws.logs.delete()
    [stored] = pq.read_table(next(Path(ws.path, "tombstones").iterdir())).to_pylist()
    assert stored["key_digest"] == digest("é")
    assert stored["content_digest"] == digest(r'[0,null,"a \"b\"",null,null,null,1.5]')
