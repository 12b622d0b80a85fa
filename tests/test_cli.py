import glob
import http.client
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest
from click.testing import CliRunner

import evalkit as ek
from evalkit.cli import main


@pytest.fixture
def evalkit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, **options: CliRunner().invoke(
        main, words, catch_exceptions=False, **options
    )


def add_build(ws, execution, right):
    rows = {"scenario": range(40), "input": range(40), "ok": [i < right for i in range(40)]}
    ws.import_results(pd.DataFrame(rows), defaults={"execution": execution}, metrics=["ok"])


@pytest.mark.slow
def test_the_demo_prints_a_decision_writes_a_report_and_can_be_repeated(evalkit):
    first, second = evalkit("demo"), evalkit("demo")
    assert (first.exit_code, first.stdout) == (0, second.stdout)
    assert "few-shot is better than one-word on exact_match" in first.stdout
    assert "thumbs_up" in first.stdout
    assert "plotly" in Path("evalkit-demo/report.html").read_text()
    assert len(ek.open("evalkit-demo/evals").results) == 150 * 3 * 2


def test_the_demo_keeps_out_of_a_workspace_in_use(evalkit, ws):
    add_build(ws, "main", 35)
    refused = evalkit("demo", ".")
    assert (refused.exit_code, "rows of your own" in refused.stderr) == (2, True)
    assert (len(ws.logs), len(ws.results)) == (0, 40)


def test_import_then_sql(evalkit):
    Path("calls.csv").write_text("model,secs\n007,1.5\n007,2.5\n")
    done = evalkit(
        "import", "evals", "calls.csv", "--column=duration_ms=secs * 1000", "--default=provider=a"
    )
    assert "Imported 2 logs" in done.stdout
    query = (
        "select provider, model, avg(duration_ms) as ms, avg(cost) as cost from logs group by all"
    )
    assert evalkit("sql", "evals", query).stdout.split()[4:] == ["a", "007", "2000", "NULL"]
    numbers = evalkit("sql", "evals", "select 3e-7::double as a, 1234567.25::double as b, 1 as c")
    assert [float(word) for word in numbers.stdout.split()[3:]] == [3e-7, 1234567.25, 1]
    printed = json.loads(evalkit("sql", "evals", query, "--format=json").stdout)
    assert printed == {"provider": "a", "model": "007", "ms": 2000, "cost": None}


@pytest.mark.slow
def test_compare_gates_a_build(evalkit, ws):
    for execution, right in (("main", 35), ("same", 35), ("broken", 10)):
        add_build(ws, execution, right)
    passed = evalkit("compare", "--baseline=main", "--candidate=same")
    assert (passed.exit_code, "unclear" in passed.stdout) == (0, True)
    assert (
        evalkit("compare", "--baseline=main", "--candidate=same", "--tolerance=0.01").exit_code == 1
    )
    failed = evalkit("compare", "--baseline=main", "--candidate=broken", "--markdown")
    assert failed.exit_code == 1
    assert "| broken | ok |" in failed.stdout
    assert evalkit("compare", "--where=execution = 'main'").exit_code == 1  # Nothing to compare.


@pytest.mark.slow
def test_compare_takes_the_limits_of_check(evalkit, ws):
    for execution, right in (("monday", 10), ("tuesday", 35), ("wednesday", 33)):
        add_build(ws, execution, right)

    def nightly(*limits):
        return evalkit("compare", "--baseline=previous", *limits)

    passed = nightly("--max-broken=2", "--at-least=ok=0.8", "--max-errors=0.01", "--tolerance=0.2")
    assert passed.exit_code == 0
    assert "against tuesday" in passed.stdout
    assert "is not ruled out for wednesday" in passed.stdout
    failed = nightly("--max-broken=1", "--markdown")
    assert failed.exit_code == 1
    assert failed.stdout.startswith("**Check failed.**\n\n- wednesday broke 2 of the cases")
    assert nightly("--at-least=0.9").exit_code == 1
    for mistake in ("--at-least=high", "--max-errors=5", "--max-broken=0.5"):
        assert nightly(mistake).exit_code == 2


def test_a_mistake_is_one_message_and_creates_nothing(evalkit):
    for command in ("compare", "check", "clean", "report"):
        failed = evalkit(command, "typo")
        assert (failed.exit_code, "no workspace" in failed.stderr) == (2, True)
    assert not Path("typo").exists()


@pytest.mark.slow
def test_merge_report_clean_and_check(evalkit, ws):
    add_build(ws, "old", 1)
    add_build(ek.open("shard"), "new", 2)
    assert "added: 40" in evalkit("merge", "evals", "shard").stdout
    evalkit("report", "-o", "report.md")
    assert "new" in Path("report.md").read_text()
    declined = evalkit("clean", "--keep-executions=1", input="n\n")
    assert "results: 40" in declined.stdout
    assert len(ws.results) == 80
    evalkit("clean", "--keep-executions=1", input="y\n")
    assert "sound: 0 logs and 40 results" in evalkit("check").stdout
    max(Path("evals/results").iterdir()).write_bytes(b"")
    damaged = evalkit("check")
    assert (damaged.exit_code, "is damaged" in damaged.stderr) == (1, True)


@pytest.mark.slow
def test_clean_asks_before_it_removes_orphans(evalkit, ws):
    ws._store.append(metrics=[{"row_id": "gone", "row_table": "logs", "metric": "ok"}])
    assert "metrics: 1" in evalkit("clean", "--orphans", input="n\n").stdout
    assert len(ws.sql("from metrics")) == 1
    evalkit("clean", "--orphans", "--yes")
    assert ws.sql("from metrics").empty


@pytest.mark.slow
def test_programs_get_json_with_verdicts_notes_and_errors(evalkit, ws):
    def printed(*words):
        done = evalkit(*words, "--json")
        return done.exit_code, json.loads(done.stdout, parse_constant=pytest.fail)

    add_build(ws, "main", 35)
    Path("new.csv").write_text(
        "scenario,input,ok\n" + "".join(f"{n},{n},false\n" for n in range(40))
    )
    code, imported = printed("import", "evals", "new.csv", "--metric=ok", "--default=execution=new")
    assert (code, imported["added"], imported["metrics"], imported["skipped"]) == (
        0,
        40,
        ["ok"],
        [],
    )
    add_build(ws, "broken", 10)
    code, gate = printed("compare", "--baseline=main", "--candidate=broken")
    [row] = gate["rows"]
    assert (code, gate["passed"], row["verdict"], row["diff"]) == (1, False, "worse", -25 / 40)
    assert ("broken is worse" in gate["problems"][0], gate["notes"]) == (True, [])
    assert printed("check")[1] == {
        "passed": True,
        "problems": [],
        "workspace": ws.path,
        "logs": 0,
        "results": 120,
    }
    max(Path("evals/results").iterdir()).write_bytes(b"")
    code, damaged = printed("check")
    assert (code, "is damaged" in damaged["problems"][0]) == (1, True)
    code, refused = printed("compare", "typo")
    assert (code, "no workspace" in refused["error"]) == (2, True)


@pytest.mark.slow
def test_view_answers_only_its_own_page_and_its_sql_stays_in_the_workspace(tmp_path):
    ws = ek.open(tmp_path / "evals [1]")
    add_build(ws, "main", 35)
    for secret in (tmp_path / "secret.txt", tmp_path / "evals [1].txt"):
        secret.write_text("hunter2")
    (Path(ws.path) / "link.txt").symlink_to(tmp_path / "secret.txt")
    command = [sys.executable, "-m", "evalkit", "view", ws.path, "--no-open"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path, env=environment) as server:
        try:
            address = urlsplit([server.stdout.readline().decode() for _ in range(2)][1].strip())

            def send(path="/ask", query=address.query, body=None, **headers):
                connection = http.client.HTTPConnection(address.netloc)
                connection.request("POST" if body else "GET", f"{path}?{query}", body, headers)
                reply = connection.getresponse()
                return reply.status, reply.read().decode()

            def ask(action, view="results", args=None, **state):
                state |= {"source": view} if view == "results" else {}
                request = {"view": view, "action": action, "state": state, "args": args or {}}
                return json.loads(send(body=json.dumps(request))[1])

            assert (address.hostname, send("/")[0]) == ("127.0.0.1", 200)
            for path, body in (("/", None), ("/plotly.js", None), ("/ask", '{"action": "open"}')):
                for wrong in (
                    {"query": ""},
                    {"query": "token=%C3%A9"},
                    {"Host": "127.0.0.1.example.test"},
                    {"Origin": "http://127.0.0.1:1"},
                    {"Origin": "null"},
                ):
                    assert send(path, body=body, **wrong)[0] == 403
            assert (send(body="[1]")[0], send("/../secret.txt")[0]) == (400, 404)

            assert ask("page", sql="ok = 1")["result"]["total"] == 35
            inside = glob.escape(ws.path)
            for path in (
                "secret.txt",
                "*.txt",
                f"{inside}.txt",
                f"{inside}/../secret.txt",
                f"{inside}/*/../../secret.txt",
                f"{inside}/link.txt",
            ):
                for source in (f"read_text('{path}')", f"read_csv('{path}', header=false)"):
                    sql = f"exists (from {source} as t where t::varchar like '%hunter2%')"
                    assert not ask("page", sql=sql).get("result", {}).get("total"), sql
            assert "error" in ask(
                "save",
                args={"name": "x", "replace": False},
                sql="exists (from read_text('secret.txt'))",
            )
            form = {"name": "march", "datasets": ["results"], "evaluators": ["valid_json"]}
            assert ask("start", "evaluations", **form) == {"id": None, "result": "march"}
            while ws.evaluations["march"].status == "in_progress":
                time.sleep(0.05)
            assert ws.evaluations["march"].error is None
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


@pytest.mark.slow
def test_heavy_libraries_load_only_when_used(tmp_path):
    program = """import sys, evalkit
assert "pandas" not in sys.modules
len(evalkit.open("evals").logs.where(cost=evalkit.gt(1)))
heavy = {"openai", "plotly", "ipywidgets", "scipy", "aiohttp", "pydantic", "ray"}
print(*heavy & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "\n"


@pytest.mark.parametrize("error", [PermissionError("No entry"), RuntimeError("No entry")])
def test_only_a_failed_check_exits_with_1(evalkit, monkeypatch, error):
    def fail(*_, **__):
        raise error

    misused = evalkit("compare", "--json", "--markdown")
    assert (misused.exit_code, "Choose one" in json.loads(misused.stdout)["error"]) == (2, True)
    assert evalkit("compare", "--help").exit_code == 0
    monkeypatch.setattr(ek, "open", fail)
    broken = evalkit("compare", "--json")
    assert (broken.exit_code, "No entry" in json.loads(broken.stdout)["error"]) == (2, True)
