"""Several machines on one bucket. A machine is a state folder of its own."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pandas as pd
import pytest

import evalkit as ek
from evalkit.store import bucket
from tests.support import faults
from tests.support.rows import files, ids, score
from tests.support.s3 import KEYS, S3Server

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = S3Server(tmp_path_factory.mktemp("s3"))
        patch.setenv("AWS_ENDPOINT_URL", server.url)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", KEYS["access_key"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", KEYS["secret_key"])
        server.start()
        yield server
        server.stop()


@pytest.fixture
def machine(server, tmp_path, monkeypatch):
    def open_on(name, **options):
        monkeypatch.setenv("EVALKIT_STATE_DIR", str(tmp_path / name))
        return ek.open(f"s3://team/{tmp_path.name}/evals", **options)

    return open_on


CALLS = pd.DataFrame({"model": ["a", "b"] * 10, "cost": range(20), "output": ["yes", "no"] * 10})


def test_the_same_notebook_works_on_a_bucket(machine, tmp_path):
    ours, theirs = machine("a"), machine("b")
    ours.import_logs(CALLS)
    ours.logs.where(model="a").evaluate([ek.Contains("yes")]).save("a")
    theirs.feedback(ids(theirs.datasets["a"])[0], 1)
    theirs.flush()
    summary = ours.evaluation("march", ["a"], [ek.Cost(), ek.HumanFeedback(), "contains"]).summary()
    assert summary["mean"].tolist() == [9, 1, 1]
    assert len(theirs.evaluations["march"].rows()) == 10
    assert theirs.logs.where(model="b").delete().logs == 10
    assert len(machine("c", read_only=True).logs.head(50)) == 10
    local = ek.open(tmp_path / "local")
    assert local.merge(ours.path).added == 10
    ours.check()


def test_steps_and_files_reach_other_machines_and_are_deleted_there(machine):
    ours, theirs = machine("a"), machine("b")
    with ours.capture(), ek.step("read", input=ek.File(b"a scan", "image/png")):
        pass
    ours.flush()
    del ours
    assert theirs.steps.df()["input"][0].data == b"a scan"
    theirs.check()
    assert len(theirs._store.folder.sizes("files")) == theirs.steps.delete().files == 1
    assert not theirs._store.folder.sizes("files")


def test_machines_writing_importing_and_merging_at_once_lose_and_double_nothing(machine):
    machines = [machine(name) for name in "abc"]

    def work(number):
        ws = machines[number]
        for index in range(15):
            key = f"{number}-{index}"
            ws._store.append(
                results=[{"id": key, "scenario": key}], metrics=[score(key, "grade", 1, "results")]
            )
            seen = ws.results.arrow(["id", "grade"])
            assert len(set(seen["id"].to_pylist())) == len(seen) > index
            assert seen["grade"].null_count == 0
        return ws.import_logs(CALLS).added

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(work, range(3))) == [0, 0, 20]
    assert (len(machines[0].results), len(machines[1].logs)) == (45, 20)
    assert len(files(machines[2], "results")) < 16


def test_a_machine_killed_in_an_import_leaves_none_of_it(machine, monkeypatch, tmp_path):
    survivor = machine("survivor")
    program = f"""import os, pandas, evalkit
from evalkit.store.bucket import Bucket
ws, put = evalkit.open({survivor.path!r}), Bucket.put
Bucket.put = lambda self, file, path: (put(self, file, path), "logs/" in path and os._exit(9))
ws.import_logs(pandas.DataFrame({{"model": ["lost"]}}))"""
    marked = os.environ | {"EVALKIT_STATE_DIR": str(tmp_path / "marked")}
    assert subprocess.run([sys.executable, "-c", program], env=marked).returncode == 9
    assert len(survivor.logs) == 0
    monkeypatch.setattr(bucket, "EXPIRY", timedelta(seconds=2))  # Its lease is still there.
    assert survivor.import_logs(CALLS).added == len(survivor.logs) == 20


def test_what_another_machine_says_of_a_deleted_row_goes_too(machine):
    ours, theirs = machine("a"), machine("b")
    ours.import_logs([{"id": "jane"}, {"id": "john"}])
    ours.evaluation("march", ours.logs)
    with theirs._store.lock():  # So that the label waits in its buffer.
        theirs.label("jane", "ok", True, reason="Jane Doe")
        ours.logs.where(id="jane").delete()
    theirs.flush()
    assert (len(ours.sql("from metrics")), len(theirs.evaluations["march"].rows())) == (0, 1)
    ours.check()
    ours._store.folder.remove(f"logs/{files(ours, 'logs')[0]}")
    with pytest.raises(ek.WorkspaceError, match="is missing"):
        theirs.check()


def test_metrics_whose_rows_are_on_their_way_are_no_orphans(machine, monkeypatch):
    ours, theirs, put = machine("a"), machine("b"), bucket.Bucket.put
    with theirs._store.lock():
        theirs._store.append(logs=[{"id": "late"}], metrics=[score("late", "grade", 1)])
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(bucket.Bucket, "put", lambda *a: 1 / 0 if "logs/" in a[2] else put(*a))
            theirs.flush()
        ours.check()
        ours.clean(orphans=True)
    assert theirs.logs.df()["grade"].tolist() == [1]


def test_interrupts_on_two_machines_lose_and_double_nothing(server, tmp_path):
    assert faults.run(tmp_path, "interrupts", 4, s3=server)["rows"] > 0


def test_a_flush_replaces_a_file_that_an_earlier_try_left_unfinished(machine, monkeypatch):
    ws, upload = machine("a"), bucket.Bucket._upload

    def upload_half(self, file, path):
        file.write_bytes(file.read_bytes()[:100])
        upload(self, file, path)
        raise KeyboardInterrupt

    with ws._store.lock(), monkeypatch.context() as patch:
        ws._store.append(logs=[{"id": "kept"}])
        patch.setattr(bucket.Bucket, "_upload", upload_half)
        with pytest.raises(KeyboardInterrupt):
            ws.flush()
    assert ids(ws.logs) == ["kept"]
    ws.check()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_and_its_parent_do_not_read_each_others_replies(machine):
    ws = machine("a")
    for name in ("parent", "child"):
        ws.logs.where(model=name).save(name)

    def read(name):
        assert {ws.datasets[name].filter for _ in range(30)} == {f"model = {name!r}"}

    child = multiprocessing.get_context("fork").Process(target=read, args=["child"], daemon=True)
    child.start()
    read("parent")
    child.join(60)
    assert child.exitcode == 0


def test_an_evaluation_on_another_machine_is_in_progress(machine):
    ours, theirs = machine("a"), machine("b")
    ours.import_logs(CALLS[:1])

    def status(output):
        return theirs.evaluations["march"].status

    assert ours.evaluation("march", ours.logs, [status]).rows()["status"][0] == "in_progress"


def test_wrong_credentials_and_a_missing_bucket_are_clear_errors(machine):
    machine("a")
    with pytest.raises(ek.WorkspaceError, match="AWS_SECRET_ACCESS_KEY") as refusal:
        machine("b", storage_options={"access_key": "tester", "secret_key": "wrong-secret"})
    assert "wrong-secret" not in str(refusal.value)
    with pytest.raises(ek.WorkspaceError, match="credentials"):
        machine("b", storage_options={"anonymous": True})
    with pytest.raises(ek.InputError, match=r"storage_options.*regoin"):
        machine("b", storage_options={"regoin": "eu-west-1"})
    with pytest.raises(ek.WorkspaceError, match="bucket exists"):
        ek.open("s3://no-such-bucket/evals", create=False)


def test_rows_wait_in_the_buffer_while_the_store_is_away(machine, server):
    ws = machine("a")
    server.stop()
    ws._store.append(logs=[{"id": "kept"}], metrics=[score("kept", "grade", 1)])
    with pytest.raises(ek.WorkspaceError, match=r"can be reached.*buffered rows are kept"):
        len(ws.logs)
    with pytest.raises(ek.WorkspaceError, match="can be reached"):
        list(ws.datasets)
    server.start()
    ws.flush()
    assert machine("b").logs.df()["grade"].tolist() == [1]
