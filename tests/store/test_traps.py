"""The ways in which Parquet, DuckDB and SQLite give wrong answers unless they are stopped."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

import evalkit as ek
from evalkit.store.engine import connect
from evalkit.store.staging import staging
from tests.support.rows import add_logs, files, ids, plain_duckdb, score


@pytest.mark.parametrize("name", ["Cost", "ID", "", "  ", "a\nb", "thumbs_up", "Score", "x" * 201])
def test_metric_names_that_would_clash_are_refused_and_nothing_is_stored(ws, name):
    add_logs(ws, {})
    ws._store.append(metrics=[score("log-0", "score", 1)])
    with pytest.raises(ek.InputError, match="name"):
        ws._store.append(logs=[{"id": "new"}], metrics=[score("new", name, 2)])
    assert ws.logs.df()["score"].tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ['a"b', "it's", "a.b", "x; drop table logs --", "得分", "$1", "m"])
def test_any_other_metric_name_is_a_column_everywhere(ws, name):
    add_logs(ws, {}, {})
    ws._store.append(metrics=[score("log-1", name, 0.5)])
    assert ws.logs.where(**{name: ek.gt(0)}).df()[name].tolist() == [0.5]
    assert ws.sql("select * from logs")[name].sum() == 0.5
    assert plain_duckdb(ws.path).sql("from logs").df()[name].sum() == 0.5


def test_names_that_two_processes_made_clash_stay_apart(ws):
    add_logs(ws, {})
    ws._store.append(metrics=[score("log-0", "score", 1)])
    racer = ek.open(ws.path)._store
    racer._checked_names["logs"].add("Score")
    racer.append(metrics=[score("log-0", "Score", 2)])
    assert ws.sql("select score, Score_ from logs").values.tolist() == [[1, 2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sibling"),
    [("a[1]", "a1"), ("st*r", "star"), ("wh?t", "what"), ("model=gpt/w", "x"), ("it's {a} b", "x")],
)
def test_a_path_is_only_a_path(tmp_path, name, sibling):
    other, ws = ek.open(tmp_path / sibling), ek.open(tmp_path / name)
    add_logs(other, {"id": "theirs"})
    other.flush()
    for index in range(20):  # Enough to be merged.
        add_logs(ws, {"id": f"ours-{index}", "model": "mine"})
    assert ws.logs.df()["model"].tolist() == ["mine"] * 20
    assert sum(len(batch) for batch in ws.logs.batches()) == 20


def test_stray_files_are_not_read(ws):
    add_logs(ws, {})
    Path(ws.path, "logs", f"._{files(ws, 'logs')[0]}").write_bytes(b"from a Mac")
    assert len(ws.logs) == 1
    assert plain_duckdb(ws.path).sql("select count(*) from logs").fetchall() == [(1,)]


def test_lone_surrogates_are_replaced_and_nul_survives(ws):
    add_logs(ws, {"input": "a\ud800b\0c", "metadata": {"k\ud800": ["\udfff"], "app": "x"}})
    [row] = ws.logs.where(metadata={"app": "x"}, input=ek.contains("b\0c")).df().itertuples()
    assert row.input == "a\ufffdb\0c"
    assert row.metadata == {"k\ufffd": ["\ufffd"], "app": "x"}


def test_numbers_that_are_not_finite_are_unknown(ws):
    add_logs(ws, *({"cost": cost} for cost in (0.1, 0.2, math.nan, math.inf)))
    with staging(ws._store) as stage:
        stage.write("logs", "select 'staged' as id, 'nan'::double as cost")
        stage.publish()
    assert ws.sql("select avg(cost) from logs").iloc[0, 0] == pytest.approx(0.15)
    assert ids(ws.logs.where(cost=ek.gt(0.15))) == ["log-1"]


def test_the_first_file_does_not_set_the_types(ws):
    add_logs(ws, {"duration_ms": 1})
    add_logs(ws, {"duration_ms": 1.6, "error": "late"})
    assert ws.logs.df()["duration_ms"].tolist() == [1, 1.6]
    assert len(ws.logs.where(error="late")) == 1


@pytest.mark.parametrize(
    "bad",
    [{"tokens_in": 1.5}, {"tokens_in": 2**63}, {"cost": "1"}, {"success": "no"}, {"created_at": 3}],
)
def test_a_bad_row_is_refused_before_it_can_block_the_buffer(ws, bad):
    with pytest.raises(ek.InputError, match=next(iter(bad))):
        add_logs(ws, {}, bad)
    add_logs(ws, {})
    assert len(ws.logs) == 1


@pytest.mark.slow
def test_days_are_in_utc_whatever_the_machine_says(ws):
    add_logs(ws, {"created_at": datetime(2026, 3, 1, 23, 30, tzinfo=UTC)})
    program = f"""import evalkit as ek
ws = ek.open({ws.path!r})
print(ws.sql("select created_at::date::text from logs").iloc[0, 0], end=" ")
print(len(ws.logs.where("created_at < '2026-03-02'", created_at="2026-03-01")))"""
    tokyo = os.environ | {"TZ": "Asia/Tokyo"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=tokyo, text=True)
    assert printed == "2026-03-01 1\n"


def test_duckdb_downloads_nothing_and_spills_outside_the_current_folder(ws):
    settings = dict(connect().sql("select name, value from duckdb_settings()").fetchall())
    assert settings["autoinstall_known_extensions"] == "false"
    assert settings["autoload_known_extensions"] == "false"
    assert Path(settings["temp_directory"]).is_absolute()


def test_threads_get_their_own_rows(ws):
    add_logs(ws, *({"tokens_in": index} for index in range(8)))

    def ask(index):
        return ws.logs.where(tokens_in=index % 8).arrow(["tokens_in"])[0].to_pylist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(48))) == [[index % 8] for index in range(48)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_reads_and_writes_even_if_the_parent_holds_the_lock(ws):
    add_logs(ws, {"id": "parent"})
    with ws._store.lock():
        child = os.fork()
        if child == 0:
            try:
                ws._store.append(logs=[{"id": "child"}])
                os._exit(len(ws.logs))
            finally:
                os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert ids(ws.logs) == ["child", "parent"]


def test_an_empty_workspace_has_all_its_columns_in_plain_duckdb(ws):
    db = plain_duckdb(ws.path)
    assert db.sql("from results").columns == ws.results.columns
    assert db.sql("select count(cost) from logs").fetchall() == [(0,)]


def test_a_failed_rescore_does_not_show_the_old_score(ws):
    add_logs(ws, {}, {})
    ws._store.append(metrics=[score("log-0", "grade", 4), score("log-1", "grade", 5)])
    ws._store.append(metrics=[score("log-0", "grade", None, error="judge down")])
    assert ids(ws.logs.where(grade=None)) == ["log-0"]
    for query in (ws.sql, lambda sql: plain_duckdb(ws.path).sql(sql).df()):
        assert query("select avg(grade) from logs").iloc[0, 0] == 5
        assert query("select count(*), count(error) from metrics").values.tolist() == [[2, 1]]


def test_a_log_and_a_result_with_one_id_do_not_share_metrics(ws):
    ws._store.append(logs=[{"id": "1"}], results=[{"id": "1"}])
    ws._store.append(metrics=[score("1", "grade", 1), score("1", "grade", 2, "results")])
    assert (ws.logs.df()["grade"][0], ws.results.df()["grade"][0]) == (1, 2)
    assert ws.sql("select grade from logs").iloc[0, 0] == 1


def test_a_query_that_names_no_metric_joins_nothing(ws):
    add_logs(ws, {})
    ws._store.append(metrics=[score("log-0", "a", 1), score("log-0", "b", 2)])
    ws.feedback("log-0", 1)

    def plan(sql):
        return ws.sql(f"explain {sql}").iloc[0, 1].lower()

    assert "join" not in plan("select model, avg(cost) from logs group by 1")
    assert "join" in plan("select avg(a) from logs")
    with ws._store.snapshot() as now:
        assert "join" not in ws.logs._rows.compile(now, "select count(*) from rows")[0]


def test_a_reader_outlives_a_merge_of_its_files(ws):
    add_logs(ws, {})
    other, tries = ek.open(ws.path), []

    def slow(now):
        if not tries:
            for _ in range(20):
                add_logs(other, {})
        tries.append(now)
        return now.db.sql(f"select count(model is null) from {now.stored('logs')}").fetchall()

    assert ws._store.read(slow) == [(21,)]
    assert len(tries) == 2


def test_a_stream_outlives_a_merge_of_its_files(ws):
    for _ in range(12):
        add_logs(ws, *[{}] * 300)
    stream = ws.logs.batches(100, ["id"])
    seen = list(next(stream)["id"])
    for _ in range(10):
        add_logs(ws, *[{}] * 300)
    seen += [row_id for batch in stream for row_id in batch["id"]]
    assert len(seen) == len(set(seen)) == 3600
