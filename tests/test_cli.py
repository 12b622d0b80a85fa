import json
import subprocess
import sys
from pathlib import Path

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


def test_clean_asks_before_it_removes_orphans(evalkit, ws):
    ws._store.append(metrics=[{"row_id": "gone", "row_table": "logs", "metric": "ok"}])
    assert "metrics: 1" in evalkit("clean", "--orphans", input="n\n").stdout
    assert len(ws.sql("from metrics")) == 1
    evalkit("clean", "--orphans", "--yes")
    assert ws.sql("from metrics").empty


def test_heavy_libraries_load_only_when_used(tmp_path):
    program = """import sys, evalkit
assert "pandas" not in sys.modules
len(evalkit.open("evals").logs.where(cost=evalkit.gt(1)))
heavy = {"openai", "plotly", "ipywidgets", "scipy", "aiohttp", "pydantic", "ray"}
print(*heavy & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "\n"
