"""The cache of large metrics must give just what the files hold, whatever happens to either."""

import functools
import random
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest

import evalkit as ek
from evalkit.store import aligned, frames, schema
from evalkit.store.staging import staging
from evalkit.store.views import field
from tests.support.rows import add_logs, files, ids, score


@pytest.fixture(autouse=True)
def every_metric_is_large(monkeypatch):
    monkeypatch.setattr(aligned, "LEAST_VALUES", 1)
    monkeypatch.setattr(aligned, "_CHUNK_ROWS", 7)


def cached(ws):
    return sorted(Path(ws.path, ".state", "aligned").glob("*/*.parquet"))


def grades(frame):
    return frame.set_index("id")["grade"].dropna().to_dict()


@pytest.mark.slow
def test_any_history_of_writes_reads_as_a_dict_does(ws, monkeypatch):
    monkeypatch.setattr(frames, "_PIECE_ROWS", 20)
    rng, logs, truth = random.Random(0), [], {}
    for step in range(20):
        new = [f"{step}-{i}" for i in range(rng.randrange(1, 12))]
        logs += new
        scored = {row: rng.choice([None, 1, 2, 3]) for row in rng.sample(logs, len(logs) // 3)}
        metrics = [score(row, "grade", v, error=None if v else "down") for row, v in scored.items()]
        ws._store.append(
            logs=[{"id": row} for row in new],
            metrics=[*metrics, score(new[0], "grade", 9, "results")],
        )
        truth = {row: value for row, value in (truth | scored).items() if value}
        if step == 9:
            ws.logs.where(id=logs[:5]).delete()
            logs = logs[5:]
            truth = {row: value for row, value in truth.items() if row in logs}
        if step > 1:
            assert grades(ws.logs.df(["id", "grade"])) == truth
    assert len(cached(ws)) == len(files(ws, "logs")) > 1
    assert grades(ws.logs.df()) == grades(pd.concat(ws.logs.batches())) == truth
    assert grades(ws.logs.head(1000)) == grades(ws.sql("select id, grade from logs")) == truth
    assert ids(ws.logs.where(grade=2)) == sorted(row for row in truth if truth[row] == 2)


@pytest.mark.slow
def test_rows_stay_aligned_across_row_groups_and_files(ws, monkeypatch):
    monkeypatch.setattr(aligned, "_CHUNK_ROWS", 100_000)
    with staging(ws._store) as stage:
        for numbers in ("range(250000)", "range(250000, 260000)"):
            stage.write("logs", f"select range as id, range as tokens_in from {numbers}")
        values = """select range as row_id, 'logs' as row_table, 'grade' as metric, range as value
            from range(260000) where range % 3 > 0 order by hash(range)"""
        stage.write("metrics", values)
        stage.publish()
    for text in ("true", "input is null"):
        assert len(ws.logs.where(text, "grade = tokens_in")) == 173_333
        assert len(ws.logs.where(text, "grade is null and tokens_in % 3 = 0")) == 86_667
    assert len(cached(ws)) == 2


def test_imported_values_and_later_labels_share_a_cache(ws):
    rows = pd.DataFrame({"id": ["a", "b", "c"], "scenario": [1, 2, 3], "grade": [2, None, 4]})
    ws.import_results(rows, metrics=["grade"])
    ws.label(ws.results.where(scenario="3").df()["id"], "grade", 5)
    assert ws.results.df()["grade"].fillna(0).tolist() == [2, 0, 5]
    assert cached(ws)


def test_every_field_of_a_value_comes_through(ws):
    given = {"passed": True, "rating": "good", "reason": "why", "error": "oops", "label": "x"}
    given |= {"scale_low": 1, "scale_high": 5, "higher_is_better": False, "evaluator": "judge"}
    given = score("a", "grade", 4, **given, created_at=datetime(2026, 3, 1, tzinfo=UTC))
    ws._store.append(logs=[{"id": "a"}], metrics=[given])
    names = sorted(schema.METRICS.shown.keys() - {"row_id", "metric"})
    select = ", ".join(f"{field('grade', name)} as {name}" for name in names)
    found = (
        ws.logs._rows.with_columns(*(field("grade", n) for n in names))
        .query(f"select {select} from rows")
        .to_pylist()
    )
    assert cached(ws)
    assert found == [{name: given[name] for name in names}]


def test_new_rows_leave_the_rest_of_the_cache_alone(ws):
    ws._store.append(logs=[{"id": "old"}], metrics=[score("old", "grade", 1)])
    assert len(ws.logs.where(grade=1)) == 1
    before = cached(ws)
    ws._store.append(logs=[{"id": "new"}], metrics=[score("new", "grade", 1)])
    assert len(ek.open(ws.path).logs.where(grade=1)) == 2
    assert set(before) < set(cached(ws))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["*.parquet", "index.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"[1, 2]")])
def test_a_damaged_cache_is_rebuilt(ws, name, harm):
    ws._store.append(logs=[{"id": "a"}], metrics=[score("a", "grade", 4)])
    assert grades(ws.logs.df()) == {"a": 4}
    harm(next(cached(ws)[0].parent.glob(name)))
    assert grades(ws.logs.df()) == {"a": 4}
    assert [path.read_bytes()[:4] for path in cached(ws)] == [b"PAR1"]


def test_values_whose_file_was_moved_out_are_not_remembered(ws):
    ws._store.append(logs=[{"id": "a"}], metrics=[score("a", "grade", 4)])
    ws.flush()
    ws._store.append(metrics=[score("a", "grade", 5)])
    assert grades(ws.logs.df()) == {"a": 5}
    Path(ws.path, "metrics", files(ws, "metrics")[-1]).unlink()
    assert grades(ws.logs.df()) == {"a": 4}


@pytest.mark.slow
def test_deleting_rows_takes_their_reasons_out_of_the_cache(ws):
    add_logs(ws, {}, {})
    ws._store.append(metrics=[score("log-0", "grade", 4, reason="private")])
    ws.logs.where(grade=4).delete()
    assert cached(ws) == []


def test_a_deletion_that_arrives_from_another_copy_empties_the_cache_too(ws, tmp_path):
    ws._store.append(logs=[{"id": "a"}], metrics=[score("a", "grade", 4, reason="private")])
    assert len(ws.logs.where(grade=4)) == len(cached(ws)) == 1
    copy = functools.partial(shutil.copytree, ignore=shutil.ignore_patterns(".state"))
    ek.open(copy(ws.path, tmp_path / "twin")).logs.delete()
    copy(tmp_path / "twin", ws.path, dirs_exist_ok=True)
    assert (len(ws.logs), cached(ws)) == (0, [])


def test_a_reader_uses_the_writers_cache_only_while_it_is_fresh(ws):
    ws._store.append(logs=[{"id": "a"}], metrics=[score("a", "grade", 4)])
    reader = ek.open(ws.path, read_only=True)
    assert grades(ws.logs.df()) == grades(reader.logs.df()) == {"a": 4}
    assert not (reader._store.state_dir / "aligned").exists()
    before = cached(ws)
    ws._store.append(metrics=[score("a", "grade", 5)])
    ws.flush()
    assert grades(reader.logs.df()) == {"a": 5}
    assert cached(ws) == before


def test_a_query_goes_on_without_room_for_the_cache(ws):
    Path(ws.path, ".state", "aligned").touch()
    ws._store.append(logs=[{"id": "a"}], metrics=[score("a", "grade", 4)])
    assert grades(ws.logs.df()) == {"a": 4}


def test_a_stream_outlives_an_update_of_the_cache(ws, monkeypatch):
    monkeypatch.setattr(frames, "_PIECE_ROWS", 1)
    for row in "ab":
        ws._store.append(logs=[{"id": row}], metrics=[score(row, "grade", 1)])
        ws.flush()
    stream = ws.logs.batches()
    first = next(stream)
    ws._store.append(metrics=[score("b", "grade", 2)])
    assert grades(ws.logs.df()) == {"a": 1, "b": 2}
    assert grades(pd.concat([first, *stream])) == {"a": 1, "b": 1}
