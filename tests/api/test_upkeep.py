import time
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pytest

import evalkit as ek
from tests.support.openai_server import OpenAIServer
from tests.support.rows import add_logs, files, ids

CASES = [
    {"scenario": name, "input": f"{name} of jane", "expected": "x"} for name in ("SECRET", "b")
]


@pytest.fixture(scope="module")
def server():
    def echo(request):
        return {"reason": request.text, "score": 5}

    with OpenAIServer(echo) as running:
        yield running


def run(ws, answer, execution="Default", cases=CASES):
    build = ws.execution(execution, evaluators=[ek.ExactMatch()])
    return build.run(cases, target=lambda input: answer, label="app")


def test_an_old_copy_of_a_file_does_not_bring_deleted_rows_back(ws):
    add_logs(ws, {}, {})
    file = Path(ws.path, "logs", files(ws, "logs")[0])
    content = file.read_bytes()
    ws.logs.delete()
    file.write_bytes(content)
    assert len(ws.logs) == 0


@pytest.mark.slow
def test_deleting_current_results_revives_none_but_deleting_a_run_undoes_it(ws):
    run(ws, "old")
    ws.history.where(id=ids(run(ws, "new", cases=CASES[:1]))).delete()
    assert ws.results.df()["output"].tolist() == ["old", "old"]
    run(ws, "new", cases=CASES[:1])
    ws.results.delete()
    assert len(ws.results) == len(ws.executions) == 0


@pytest.mark.slow
def test_clean_removes_only_expired_replies_unless_asked(ws, server, capsys):
    model = server.model("gpt-4o-mini")
    ws.execution(cache_ttl=timedelta(milliseconds=1)).run(CASES, models=[model])
    ws.execution(caching_keys=["fresh"]).run(CASES, models=[model])
    time.sleep(0.01)
    assert (ws.clean(dry_run=True).cached_replies, ws.clean().cached_replies) == (2, 2)
    assert (len(ws.history), ws.clean().cached_replies) == (4, 0)
    current = ids(ws.results)
    assert ws.clean(replaced=True, dry_run=True).results == 2
    assert len(ws.history) == 4
    capsys.readouterr()
    ws.clean(replaced=True)
    assert "Would remove" in capsys.readouterr().out
    assert ids(ws.history) == ids(ws.results) == current
    assert len(ws.logs) == 4


@pytest.mark.slow
def test_clean_keeps_the_newest_executions(ws):
    for execution in ("c", "a", "b"):
        run(ws, "x", execution)
    with pytest.raises(ek.InputError, match="from 1"):
        ws.clean(keep_executions=0)
    assert ws.clean(keep_executions=2).executions == ("c",)
    assert ws.results.summary()[["execution", "mean"]].values.tolist() == [["a", 1], ["b", 1]]


@pytest.mark.slow
def test_an_import_without_times_and_a_rerun_count_as_new(ws):
    for execution in ("rerun", "old", "rerun"):
        run(ws, "x", execution)
    ws.import_results(pd.DataFrame(CASES), defaults={"execution": "imported"})
    assert ws.clean(keep_executions=2).executions == ("old",)


def test_merging_the_same_import_displaces_no_label(ws, tmp_path):
    scores, other = pd.DataFrame({"scenario": ["a"], "ok": [True]}), ek.open(tmp_path / "other")
    ws.import_results(scores, metrics=["ok"])
    ws.label(ids(ws.results), "ok", False)
    other.import_results(scores, metrics=["ok"])
    for each in (ws, other):
        each.results.save("all")
    assert ws.merge(other).conflicts == []
    assert ws.results.df()["ok"].tolist() == [0]


def test_clean_leaves_a_run_in_progress_alone(ws):
    run(ws, "old")
    build = ws.execution()
    build.run(CASES, target=lambda input: ws.clean(replaced=True).results, label="app")
    assert ws.results.df()["output"].tolist() == [0, 0]


@pytest.mark.slow
def test_merge_brings_everything_once(ws, tmp_path):
    main = ek.open(tmp_path / "main")
    run(main, "x", "main")
    add_logs(main, {"cost": 2})
    main.feedback("log-0", 1)
    main.evaluation("march", main.logs.save("all"))
    run(ws, "wrong", "branch")
    ws.results.save("all")
    first, second = ws.merge(main.path), ws.merge(main)
    assert (first.added, first.duplicates, second.added, second.duplicates) == (3, 0, 0, 3)
    assert first.conflicts == ["datasets['all']"]
    assert ws.results.compare(by="execution", baseline="main").df()["diff"].tolist() == [-1]
    assert ws.evaluations["march"].rows()["feedback"].tolist() == [1]
    assert ws.merge(ws).added == 0
    ws.check()


@pytest.mark.slow
def test_the_later_run_is_current_whichever_way_they_are_merged(ws, tmp_path):
    other = ek.open(tmp_path / "other")
    run(ws, "old")
    run(other, "new", cases=CASES[:1])
    other.merge(ws)
    ws.merge(other)
    assert ws.results.df()["output"].tolist() == other.results.df()["output"].tolist() == ["new"]


def test_merge_refuses_a_wrong_path_and_unlike_rows_under_one_id(ws, tmp_path):
    with pytest.raises(ek.WorkspaceError, match="no workspace"):
        ws.merge(tmp_path / "typo")
    other = ek.open(tmp_path / "other")
    ws.import_logs(pd.DataFrame({"id": ["1"], "model": "ours"}))
    other.import_logs(pd.DataFrame({"id": ["1", "2"], "model": "theirs"}))
    with pytest.raises(ek.InputError, match="same ids"):
        ws.merge(other)
    assert len(ws.logs) == 1


def test_check_finds_a_single_flipped_bit_and_files_that_do_not_belong(ws):
    add_logs(ws, {"cost": 1})
    file = Path(ws.path, "logs", files(ws, "logs")[0])
    ws.check()
    content = bytearray(file.read_bytes())
    content[20] ^= 1
    file.write_bytes(content)
    Path(ws.path, "results", "mine.parquet").touch()
    with pytest.raises(ek.WorkspaceError, match=f"(?s){file.name} is damaged.*mine.parquet"):
        ws.check()


@pytest.mark.slow
@pytest.mark.parametrize("table", ["logs", "results", "metrics", "feedback", "runs", "tombstones"])
def test_check_notices_a_missing_file_until_the_loss_is_accepted(ws, table):
    add_logs(ws, {})
    ws.logs.delete()
    add_logs(ws, {})
    ws.feedback(ids(run(ws, "x")), 1)
    Path(ws.path, table, name := files(ws, table)[-1]).unlink()
    add_logs(ws, {})
    with pytest.raises(ek.WorkspaceError, match=f"{table}/{name} is missing"):
        ek.open(ws.path).check()
    ws.clean(orphans=True)
    ws.check()


def test_the_manifest_follows_merges_of_files(ws):
    for _ in range(20):
        add_logs(ws, {})
    ws.check()
    assert len(list(Path(ws.path, "manifest").iterdir())) == len(files(ws, "logs")) < 16
    Path(ws.path, "logs", files(ws, "logs")[0]).unlink()
    with pytest.raises(ek.WorkspaceError, match=r"merged.* is missing"):
        ek.open(ws.path, read_only=True).check()


def test_check_and_an_import_name_a_damaged_file(ws):
    add_logs(ws, {})
    ws.evaluation("march", ws.logs)
    next(Path(ws.path, "evaluations").glob("*.parquet")).write_bytes(b"junk")
    with pytest.raises(ek.WorkspaceError, match=r"evaluations/march.* is damaged"):
        ws.check()
    ws.import_logs(pd.DataFrame({"model": ["a"]}))
    Path(ws.path, "logs", files(ws, "logs")[-1]).write_bytes(b"junk")
    with pytest.raises(ek.WorkspaceError, match=r"logs/part.* is damaged"):
        ws.import_logs(pd.DataFrame({"model": ["b"]}))


def test_an_execution_that_stored_nothing_can_be_removed(ws):
    with OpenAIServer(api_key="right") as server, pytest.raises(ek.EndpointError):
        ws.execution().run(CASES, models=[ek.Model("m", base_url=server.url, api_key="wrong")])
    assert len(ws.executions) == 1
    ws.history.delete()
    assert len(ws.executions) == 0
