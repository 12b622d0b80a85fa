import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import evalkit as ek
from tests.support.rows import add_logs, ids

ALL = [ek.Cost(), ek.Speed(), ek.HumanFeedback()]
DURATIONS = [100, 200, 400, 800, 3000]


@pytest.fixture
def ws(ws):
    calls = [
        {"model": "a", "cost": 0.01, "feedback": 1, "output": "yes"},
        {"model": "a", "cost": 0.03, "feedback": 1, "output": "no"},
        {"model": "a", "feedback": -1, "output": "yes"},
        {"model": "b", "cost": 0.5, "output": "yes"},
        {"model": "b", "cost": 0.7, "output": "yes"},
    ]
    add_logs(ws, *(c | {"duration_ms": ms} for c, ms in zip(calls, DURATIONS, strict=True)))
    add_logs(ws, {"model": "a", "cost": 0, "duration_ms": 1, "success": False, "error": "429"})
    return ws


def test_each_metric_says_how_many_rows_it_used(ws):
    march = ws.evaluation("march", [ws.logs.where(model="a").save("small"), ws.logs], ALL)
    summary = march.summary().set_index(["dataset", "metric"])
    assert (march.status, march.error) == ("completed", None)
    counts = ["n", "mean", "missing", "errors"]
    assert summary.loc[("small", "cost"), counts].tolist() == pytest.approx([2, 0.02, 1, 1])
    assert summary.loc[("small", "thumbs_up"), ["n", "mean"]].tolist() == pytest.approx([3, 2 / 3])
    speed = summary.loc[("logs", "duration_ms"), ["mean", "p50", "p95", "p99"]]
    assert speed.tolist() == pytest.approx([900, *np.percentile(DURATIONS, [50, 95, 99])])
    assert "cost" not in ws.sql("select metric from metrics")["metric"].tolist()


def test_later_logs_feedback_and_scores_change_nothing(ws):
    small = ws.logs.where(model="a").save("small")
    march = ws.evaluation("march", "small", [*ALL, ek.Contains("yes")])
    before, covered = march.summary(), ids(small)
    assert before.set_index("metric").loc["contains", "pass_rate"] == 2 / 4
    add_logs(ws, {"model": "a", "cost": 9})
    ws.feedback("log-0", -1)
    ws.logs.evaluate([ek.Contains("nothing")])
    del ws.datasets["small"]
    again = ek.open(ws.path).evaluations["march"]
    pd.testing.assert_frame_equal(again.summary(), before)
    assert sorted(again.rows()["id"]) == ids(again.datasets["small"]) == covered


def test_rows_that_arrive_while_it_runs_are_not_covered(ws):
    def busy(output):
        add_logs(ws, {"cost": 100, "output": "late"})
        return True

    march = ws.evaluation("march", ws.logs.where(model=ek.ne("a")), [busy, ek.Cost()])
    assert march.summary().set_index("metric").loc["cost", ["n", "mean"]].tolist() == [2, 0.6]
    assert len(march.rows()) == 2


def test_it_keeps_the_results_that_a_later_run_replaces(ws):
    cases = [{"input": "a", "expected": "a"}]
    build = ws.execution(evaluators=[ek.ExactMatch()])
    build.run(cases, target=lambda input: "a", label="app")
    first = ws.evaluation("first", ws.results, ["exact_match"])
    build.run(cases, target=lambda input: "b", label="app")
    assert first.rows()["output"].tolist() == ["a"]
    assert first.summary()["mean"].tolist() == [1]


def test_unlike_variants_are_not_pooled(ws):
    for answer in "ab":
        build = ws.execution(answer, evaluators=[ek.ExactMatch()])
        build.run([{"input": "?", "expected": "a"}], target=lambda a=answer: a, label="app")
    summary = ws.evaluation("both", ws.results, ["exact_match"]).summary()
    assert summary[["execution", "mean"]].values.tolist() == [["a", 1], ["b", 0]]


def test_its_rows_can_be_saved_and_outlive_it(ws):
    ws.evaluation("march", ws.logs).datasets["logs"].save("covered")
    del ws.evaluations["march"]
    add_logs(ws, {})
    assert len(ws.datasets["covered"]) == 6


def test_an_empty_dataset_has_no_numbers(ws):
    summary = ws.evaluation("none", ws.logs.where(model="c")).summary()
    assert summary["n"].tolist() == [0, 0, 0]
    assert summary["mean"].isna().all()


def test_a_name_is_used_once(ws):
    ws.evaluation("march", ws.logs)
    with pytest.raises(ek.InputError, match="already"):
        ws.evaluation("march", ws.logs.where(model="a"))
    assert len(ws.evaluations["march"].rows()) == 6
    del ws.evaluations["march"]
    assert list(ws.evaluations) == list(ws._store.folder.sizes("evaluations")) == []


def test_a_mistake_in_the_arguments_takes_no_name(ws, tmp_path):
    wrong = [
        (ws.logs, [ek.Relevance()], "judge"),
        ([], ALL, "at least one"),
        (ws.logs.df(), ALL, "datasets of its own"),
        (ek.open(tmp_path / "other").logs, ALL, "datasets of its own"),
        (ws.logs, [42], "42"),
    ]
    for datasets, evaluators, message in wrong:
        with pytest.raises(ek.EvalkitError, match=message):
            ws.evaluation("march", datasets, evaluators)
    assert len(ws.evaluations) == 0


def test_a_failure_is_recorded_with_its_cause_and_can_be_retried(ws):
    with pytest.raises(ek.InputError):
        ws.evaluation("march", ws.logs, ["no_such_metric"])
    failed = ws.evaluations["march"]
    assert failed.status == "error"
    assert "no_such_metric" in failed.error
    assert "no_such_metric" in repr(failed)
    with pytest.raises(ek.EvalkitError, match="no results"):
        failed.summary()
    assert ws.evaluation("march", ws.logs).status == "completed"


@pytest.mark.slow
def test_one_whose_process_died_reads_as_an_error(ws):
    program = f"""import evalkit as ek, sys
def stuck(output):
    print("working", flush=True)
    sys.stdin.read()
ws = ek.open({ws.path!r})
ws.evaluation("march", ws.logs, [stuck])"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        assert ws.evaluations["march"].status == "in_progress"
        with pytest.raises(ek.InputError, match="already"):
            ws.evaluation("march", ws.logs)
        process.send_signal(signal.SIGKILL)
    assert ws.evaluations.df()["status"].tolist() == ["error"]
    assert "process ended" in ws.evaluations["march"].error


@pytest.mark.slow
def test_everything_displays_with_users_text_as_text(ws):
    markup = "<script>alert(1)</script>"
    add_logs(ws, {"model": markup, "output": markup})
    saved = ws.logs.where(model=markup).save(markup)
    for shown in (ws.evaluation(markup, [saved]), saved, ws, ws.datasets, ws.evaluations):
        assert markup in repr(shown)
        assert "<script>" not in shown._repr_html_()
        assert "&lt;script&gt;" in shown._repr_html_()
    assert "rows: 7 · errors: 1 · cost: $1.24" in repr(ws.logs)
    assert "No rows match" in repr(ws.logs.where(model="c"))


def test_an_empty_dataset_does_not_change_the_order_of_the_columns(ws):
    ws.import_logs(pd.DataFrame({"model": ["a", "a"], "cost": [1.0, 2.0]}))
    alone = ws.evaluation("alone", [ws.logs], [ek.Cost()])
    both = ws.evaluation("both", [ws.logs.where(model="none"), ws.logs], [ek.Cost()])
    assert list(both.summary()) == list(alone.summary())


@pytest.mark.filterwarnings("ignore:'broken' has an error")
def test_an_evaluation_says_why_its_evaluators_failed(ws):
    def broken(output) -> bool:
        raise ConnectionError("The judge is down.")

    ws.import_logs([{"model": "m", "output": "Hi"}])
    with pytest.raises(ek.EvalkitError, match="The judge is down"):
        ws.evaluation("all", [ws.logs], [ek.Cost(), broken])
    assert ws.evaluations["all"].status == "error"
    some = ws.evaluation("some", [ws.logs], [ek.Contains("Hi"), broken])
    assert "'broken' failed on 6 of 6 rows: ConnectionError: The judge is down." in str(some)
