import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import UserString
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import evalkit as ek
from evalkit.store import frames, parts
from evalkit.store.folder import Folder
from evalkit.store.staging import staging
from tests.support.rows import add_logs, files, ids, plain_duckdb, score


def test_a_moved_workspace_keeps_its_rows_and_its_buffer(ws, tmp_path):
    add_logs(ws, {"model": "a"})
    ws.logs.where(model="a").save("a")
    add_logs(ws, {"model": "a"})
    moved = ek.open(shutil.move(ws.path, tmp_path / "elsewhere"))
    assert len(moved.datasets["a"]) == 2
    ws._store._flush_if_still_there()
    assert not Path(ws.path).exists()


def test_a_newer_format_is_refused_untouched(ws):
    Path(ws.path, "evalkit.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ek.WorkspaceError, match=r"newer evalkit, in format 2.*Upgrade"):
        ek.open(ws.path)


def test_paths_that_cannot_be_a_workspace(tmp_path):
    (tmp_path / "file.csv").write_text("a,b")
    with pytest.raises(ek.WorkspaceError, match=r"is a file.*import_logs"):
        ek.open(tmp_path / "file.csv")
    with pytest.raises(ek.WorkspaceError, match="no workspace"):
        ek.open(tmp_path / "typo", create=False)
    assert not (tmp_path / "typo").exists()
    with pytest.raises(ek.InputError, match="s3://"):
        ek.open("gs://bucket/evals")


@pytest.mark.parametrize("name", ["logs/part-0.parquet", "results/mine.parquet", "views.sql"])
def test_a_project_s_own_files_are_not_taken_over(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    pd.DataFrame({"mine": [1]}).to_parquet(tmp_path / name)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ek.WorkspaceError, match=f"has {name}.*folder of its own"):
        ek.open(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_workspace_that_lost_its_marker_opens_whole(ws):
    add_logs(ws, {})
    ws.flush()
    Path(ws.path, "evalkit.json").unlink()
    assert len(ek.open(ws.path).logs) == 1


def test_habits_from_pandas_and_sql_get_a_pointer(ws):
    with pytest.raises(ek.InputError, match=r"\.df\(\)"):
        ws.logs["model"]
    with pytest.raises(AttributeError, match=r"'groupby'.*\.df\(\)"):
        ws.logs.groupby("model")
    for statement in ("delete from logs", "update logs set cost = 0", "insert into logs from logs"):
        with pytest.raises(ek.InputError, match=r"only reads.*delete\(\)"):
            ws.sql(statement)
    with pytest.raises(ek.InputError, match=r"'scenario'.*single quotes") as raised:
        ws.results.where("model = smollm")
    assert "ttft_ms" not in str(raised.value)


def test_a_metadata_key_filters_as_a_column_does(ws):
    add_logs(ws, {"metadata": {"topic": "app"}}, {"metadata": {"topic": "web"}}, {})
    assert ids(ws.logs.where(topic="app")) == ["log-0"]
    assert ids(ws.logs.where(**{"metadata.topic": ek.ne("app")})) == ["log-1", "log-2"]
    with pytest.raises(ek.InputError, match="no column 'topics'"):
        ws.logs.where(topics="app")


def test_a_sample_says_what_it_is_when_saved_too(ws):
    add_logs(ws, {}, {}, {})
    ws.logs.sample(2).save("two")
    assert ws.datasets["two"].filter == "the row is in a random sample of 2"
    assert ids(ws.datasets["two"]) == ids(ws.logs.sample(2))


def test_a_change_of_directory_does_not_lose_the_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ws = ek.open("evals")
    monkeypatch.chdir(tmp_path / "evals" / "logs")
    add_logs(ws, {})
    assert len(ws.logs) == 1


def rows_on_disk(ws):
    return sum(pq.read_metadata(file).num_rows for file in Path(ws.path, "logs").iterdir())


@pytest.mark.slow
def test_rows_reach_parquet_unasked_and_at_exit(ws):
    program = f"import evalkit; evalkit.open({ws.path!r})._store.append(logs=[{{'id': 'a'}}])"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert rows_on_disk(ws) == 1
    add_logs(ws, {})
    deadline = time.monotonic() + 60
    while rows_on_disk(ws) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert rows_on_disk(ws) == 2


def test_values_come_back_as_they_were_given(ws):
    given = ["007", 1, 1.5, True, {"a": [1, None]}, '{"a": 1}', ["x"], ""]
    ws._store.append(
        results=[{"id": f"{i}", "scenario": i, "expected": v} for i, v in enumerate(given)]
    )
    found = ws.results.df()["expected"].tolist()
    assert [(type(v), v) for v in found] == [(type(v), v) for v in given]
    assert ws.results.arrow()["expected"].to_pylist()[:5] == [
        "007",
        "1",
        "1.5",
        "true",
        '{"a":[1,null]}',
    ]


def test_an_object_that_acts_as_text_is_one_value(ws):
    add_logs(ws, {"output": UserString("Paris")})
    assert ws.logs.df()["output"].tolist() == ["Paris"]


def test_sql_binds_values_and_explains_mistakes(ws):
    add_logs(ws, {"model": "o'brien"})
    assert len(ws.sql("from logs where model = $model", {"model": "o'brien"})) == 1
    with pytest.raises(ek.InputError, match="Did you mean 'duration_ms'"):
        ws.sql("select duration from logs")
    with pytest.raises(ek.InputError, match="Did you mean 'logs'"):
        ws.sql("select * from log")


def test_sql_lists_its_tables_and_keeps_nothing(ws):
    assert {"logs", "results"} <= set(ws.sql("show tables")["name"])
    ws.sql("create table mine as from logs")
    with pytest.raises(ek.InputError, match="no table 'mine'"):
        ws.sql("from mine")


def test_feedback_is_given_changed_and_cleared_on_logs_and_results(ws):
    ws._store.append(logs=[{"id": "log", "feedback": -1}], results=[{"id": "result"}])
    for value in (1, -1, None, 1):
        ws.feedback(["log", "result"], value)
        assert len(ws.logs.where(feedback=value)) == len(ws.results.where(feedback=value)) == 1
        assert ws.logs._rows.page()["feedback"].to_pylist() == [value]
        ws.flush()
        assert plain_duckdb(ws.path).sql("select feedback from logs").fetchall() == [(value,)]


def test_feedback_that_cannot_be_right_is_refused(ws):
    add_logs(ws, {})
    for value in (0, 5, "up", False):
        with pytest.raises(ek.InputError, match=r"1 \(up\)"):
            ws.feedback("log-0", value)
    with pytest.raises(ek.NotFoundError, match="'log-9'"):
        ws.feedback(["log-0", "log-9"], 1)
    assert len(ws.logs.where(feedback=None)) == 1


def test_labels_keep_their_scale_and_can_be_cleared(ws):
    add_logs(ws, {}, {}, {})
    ws.label("log-0", "grade", 4, scale=(1, 5))
    ws.label("log-1", "grade", 2)
    with pytest.raises(ek.InputError, match="1 to 5"):
        ws.label("log-2", "grade", 7)
    ws.label("log-0", "grade", None)
    ws.label("log-2", "tone", "rude")
    assert ws.logs.arrow(["grade", "tone"]).to_pydict() == {
        "grade": [None, 2, None],
        "tone": [None, None, "rude"],
    }
    [definition] = ws.logs._rows.definitions()["grade"]
    assert (definition.kind, definition.evaluator) == ("bounded", "human")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ws: ws.label("log-0", "ok", "good"),
        lambda ws: ws.label("log-0", "grade", float("inf")),
        lambda ws: ws.label("log-0", "grade", 1, scale=5),
        lambda ws: ws.feedback(ws.logs, 1),
        lambda ws: ws.feedback(ws.logs.df(), 1),
        lambda ws: ws.logs.head(2.5),
        lambda ws: next(ws.logs.batches(0)),
        lambda ws: ws.sql("select ?", [1]),
        lambda ws: ws.merge(None),
    ],
)
def test_plausible_mistakes_are_our_own_errors(ws, mistake):
    add_logs(ws, {})
    ws.label("log-0", "ok", True)
    with pytest.raises(ek.InputError):
        mistake(ws)


def test_values_from_pandas_are_accepted(ws):
    add_logs(ws, {"feedback": 1}, {"tokens_in": 1})
    rows = ws.logs.df()
    ws.feedback(rows["id"], rows["feedback"][1])
    assert len(ws.logs.where(feedback=None)) == 2
    assert ws.logs.sample(rows["tokens_in"][1]).df(rows.columns[:2]).shape == (1, 2)


def test_pages_are_slices_of_the_sorted_whole(ws):
    for file in range(3):
        add_logs(ws, *({"cost": (7 * i + file) % 5} for i in range(10)))
    ws._store.append(metrics=[score(f"log-{i}", "grade", i % 4) for i in range(25)])
    rows = ws.logs.where(cost=ek.ne(0))
    for column in ("cost", "grade"):
        whole = rows.df().sort_values(column, kind="stable")
        pages = [rows._rows.page(column, limit=7, offset=at).to_pandas() for at in range(0, 28, 7)]
        assert [i for page in pages for i in page["id"]] == whole["id"].tolist()
        assert sum(page["grade"].sum() for page in pages) == whole["grade"].sum()


def test_rows_read_in_pieces_equal_those_read_at_once(ws, monkeypatch):
    for run in "1234":
        ids_ = [f"{run}-{case}" for case in range(int(run), int(run) + 5)]
        results = [{"id": i, "run": run, "scenario": i[2:], "iteration": 1} for i in ids_]
        ws._store.append(
            results=results, metrics=[score(i, "grade", int(i[2:]), "results") for i in ids_]
        )
        ws.feedback(ids_[0], 1)
    monkeypatch.setattr(frames, "_PIECE_ROWS", 10)
    rows = ws.results.where("grade < (select max(grade) from results)")
    assert len(rows) == 7
    pd.testing.assert_frame_equal(pd.concat(rows.batches(), ignore_index=True), rows.df())


def test_df_says_first_when_the_rows_would_not_fit(ws, monkeypatch):
    with staging(ws._store) as stage:
        stage.write("logs", "select range as id, repeat('x', 1000) as input from range(30000)")
        stage.publish()
    monkeypatch.setattr(frames, "free_memory", lambda: 50_000_000)
    with pytest.raises(ek.InputError, match=r"30,000 rows.*where\(\).*sample.*batches"):
        ws.logs.df()
    assert len(ws.logs.df(["id", "cost"])) == 30_000


def test_a_full_disk_loses_nothing(ws, monkeypatch):
    def full(writer, draft):
        draft.write_bytes(b"PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(parts.RowWriter, "save", full)
        ws._store.append(logs=[{"id": "a"}], metrics=[score("a", "first", 1)])
        ws._store.append(logs=[{"id": "b"}], metrics=[score("b", "second", 1)])
        with pytest.raises(ek.WorkspaceError, match=r"free space.*No space left"):
            len(ws.logs)
    assert ids(ws.logs) == ["a", "b"]


@pytest.mark.slow
def test_a_limit_on_file_size_fails_a_bulk_write_whole(ws):
    program = f"""import resource, signal, evalkit as ek
from evalkit.store.staging import staging
ws = ek.open({ws.path!r})
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
try:
    with staging(ws._store) as stage:
        stage.write("results", "select 'small' as id")
        stage.write("logs", "select uuid() as id from range(100000)")
        stage.publish()
except ek.WorkspaceError as error:
    print(error)"""
    assert "free space" in subprocess.check_output([sys.executable, "-c", program], text=True)
    assert len(ws.logs) == len(ws.results) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_folder_that_cannot_be_written_opens_for_reading():
    with tempfile.TemporaryDirectory() as folder:
        ws = ek.open(folder)
        add_logs(ws, {}, {})
        assert len(ws.logs.where(model=None).df()) == len(next(ws.logs.batches())) == 2
        subprocess.run(["chmod", "-R", "a-w,a+rX", folder], check=True)
        if (child := os.fork()) == 0:
            try:
                if os.geteuid() == 0:
                    os.setuid(65534)  # Permissions do not bind root.
                reader = ek.open(folder)
                with pytest.raises(ek.WorkspaceError, match="read-only"):
                    reader.feedback("log-0", 1)
                os._exit(len(reader.logs.where(model=None).df()) + len(next(reader.logs.batches())))
            finally:
                os._exit(99)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_a_removed_workspace_is_not_brought_back_by_its_buffer(ws):
    add_logs(ws, {})
    shutil.rmtree(ws.path)
    with pytest.raises(ek.WorkspaceError, match="moved or removed"):
        len(ws.logs)
    assert not Path(ws.path, "logs").exists()


def test_a_reader_sees_none_of_a_batch_whose_writer_died(ws, monkeypatch):
    put = Folder.put

    def dying(self, finished, path):
        put(self, finished, path)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit), staging(ws._store) as stage:
        patch.setattr(Folder, "put", dying)
        for row in "ab":
            stage.write("logs", f"select '{row}' as id")
        stage.publish()
    reader = ek.open(ws.path, read_only=True)
    assert (len(reader.logs), len(ws.logs), len(reader.logs)) == (0, 2, 2)


def test_a_mistake_is_reported_at_once_however_busy_the_writers(ws):
    attempts = []

    def query(now):
        attempts.append(ws._store.append(logs=[{"id": f"{len(attempts)}"}]))
        now.sql("select nothing from logs")

    with pytest.raises(ek.InputError, match="no column 'nothing'"):
        ws._store.read(query)
    assert len(attempts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("table", ["logs", "metrics"])
@pytest.mark.parametrize("rounds", [1, 16])
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_damaged_file_is_named_and_never_skipped(ws, table, rounds, keep):
    for index in range(rounds):
        ws._store.append(logs=[{"id": f"{index}"}], metrics=[score(f"{index}", "grade", 1)])
        ws.flush()
    file = Path(ws.path, table, files(ws, table)[0])
    file.write_bytes(file.read_bytes()[: int(keep * file.stat().st_size)])
    with pytest.raises(ek.WorkspaceError, match=f"{file.name} is damaged"):
        ek.open(ws.path).logs.df()


def test_a_damaged_buffer_is_named_and_the_mend_works(ws):
    add_logs(ws, {})
    ws.flush()
    ws._store.buffer.database.close()
    buffer = Path(ws.path, ".state", "buffer.sqlite")
    buffer.write_bytes(b"junk" * 5000)
    with pytest.raises(ek.WorkspaceError, match=r"buffer\.sqlite is damaged.*Move"):
        len(ek.open(ws.path).logs)
    buffer.unlink()
    assert len(ek.open(ws.path).logs) == 1
