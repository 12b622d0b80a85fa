import json
import time

import duckdb
import pytest

import evalkit as ek
from evalkit.store.labels import row_digest
from tests.support.results import add_logs, add_results


@pytest.mark.slow
def test_the_column_is_the_mean_of_each_person_s_newest_label(ws, tmp_path, monkeypatch):
    first, second = add_results(ws, [True, False])
    other = ek.open(tmp_path / "other")
    other.merge(ws)
    for value in (False, True):
        ws.label([first, second], "ok", value, by="Ann ", reason="Fine.")
    ws.label(second, "ok", None, by="ann")
    other.label([first, second], "ok", False, by="bob", reason="Rude.")
    for person, tone in (("ann", "rude"), ("bob", "rude"), ("cy", "kind")):
        other.label(first, "tone", tone, by=person)
    ws.merge(other)

    assert list(ws.results.df()["ok"]) == [0.5, 0]
    assert ws.results.df()["tone"][0] == "rude"
    assert ws.results.summary(metrics="ok")["mean"][0] == 0.25
    stored = ws.sql("select reason, passed from metrics where metric = 'ok' and value = 0.5")
    assert stored["passed"].isna().all()
    assert list(stored["reason"]) == ["ann: Fine.\nbob: Rude."]
    copy = ek.open(tmp_path / "copy")
    copy.import_results(ws.results.export(tmp_path / "all.csv"))
    assert list(copy.results.df()["ok"]) == [0.5, 0]
    monkeypatch.chdir(ws.path)
    with duckdb.connect() as db:
        db.execute((tmp_path / "evals/views.sql").read_text())
        assert db.sql("select ok from results order by ok").fetchall() == [(0,), (0.5,)]


@pytest.mark.slow
def test_a_loop_finds_new_rows_writes_few_files_and_refuses_deleted_rows(ws):
    ids = add_logs(ws, [{"session_id": f"chat-{n}"} for n in range(40)])
    ws.flush()
    for number, row_id in enumerate(ids):
        ws.feedback(row_id, 1)
        ws.label(f"chat-{number}", "grade", 3, scale=None if number else (1, 5))
        ws.feedback(add_logs(ws, [{}]), -1)
    assert ws._store.folder.puts < 60
    assert (len(ws.logs.where(feedback=1)), len(ws.logs.where(feedback=-1))) == (40, 40)
    assert ws.sql("select distinct scale_high from metrics").to_numpy().tolist() == [[5]]
    ws.feedback(ids[0], 1)
    ek.open(ws.path).logs.where(id=ids[0]).delete()
    with pytest.raises(ek.NotFoundError):
        ws.feedback(ids[0], 1)


def test_a_file_from_a_clock_that_runs_ahead_never_undoes_a_later_label(ws, tmp_path):
    [row_id] = add_logs(ws, [{}])
    label = {"row": str(row_digest(row_id)), "value": True, "at": (time.time() + 3600) * 1000}
    content = {"format": "evalkit-labels", "table": "logs", "metric": "ok", "by": "ann"}
    (path := tmp_path / "labels.json").write_text(json.dumps(content | {"labels": [label]}))
    assert ws.import_labels(path).added == 1
    ws.label(row_id, "ok", False, by="ann")
    (other := ek.open(tmp_path / "other")).merge(ws)
    for each in (ws, other):
        assert (each.import_labels(path).added, each.logs.df()["ok"][0]) == (0, 0)
    ws.check()
