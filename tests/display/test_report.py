import json
from datetime import UTC, datetime, timedelta

import pytest
from scipy.stats import binomtest

import evalkit as ek
from tests.support.results import ERROR, add_logs, add_results, on_scale

START = datetime(2026, 3, 2, tzinfo=UTC)


def build(ws, day, scores, **columns):
    time = START + timedelta(days=day)
    return add_results(ws, scores, execution=f"build-{day}", created_at=time, **columns)


def passing(count, of=40):
    return [case < count for case in range(of)]


@pytest.fixture
def read(tmp_path):
    def read(dataset, **options):
        text = dataset.report(tmp_path / "report.json", **options).read_text(encoding="utf-8")
        return json.loads(text, parse_constant=pytest.fail)

    return read


@pytest.mark.slow
def test_the_newest_execution_is_compared_with_the_one_before(ws, read):
    build(ws, 8, passing(10))
    build(ws, 9, passing(30), output="old")
    build(ws, 10, [*passing(18, 39), ERROR], output="new", cost=0.25)
    report = read(ws.results, last=2)

    assert report["scope"] == "80 results from the last 2 of 3 executions"
    assert report["headline"] == pytest.approx(
        {"pass_rate": 18 / 40, "results": 40, "failed": 21, "errors": 1, "unscored": 0}
        | {"cost": 10, "unpriced": 0}
    )
    [comparison] = report["comparisons"]
    [row] = comparison["rows"]
    assert (comparison["baseline"], row["variant"], row["verdict"]) == (
        "build-9",
        "build-10",
        "worse",
    )
    assert (row["diff"], row["losses"]) == (pytest.approx(-12 / 39), 12)
    old = next(row for row in report["summary"] if row["execution"] == "build-9")
    assert old["low"] == pytest.approx(binomtest(30, 40).proportion_ci(method="wilson").low)

    regressed = report["cases"][:12]
    assert {case["scenario"] for case in regressed} == {f"case-{n}" for n in range(18, 30)}
    assert {(c["changes"][0]["baseline_output"], c["output"]) for c in regressed} == {
        ("old", "new")
    }
    assert report["cases"][12]["error"] == "TimeoutError"
    assert len(report["cases"]) == 80
    assert not any(report["left_out"].values())


@pytest.mark.slow
def test_a_pass_that_crashed_is_listed_as_a_regression(ws, read, tmp_path):
    build(ws, 1, passing(40))
    build(ws, 2, [ERROR] * 3 + [True] * 37)
    changes = [
        case["changes"][0]["text"] for case in read(ws.results)["cases"] if "changes" in case
    ]
    assert changes == ["pass → error"] * 3
    assert "Regressions: 3 of 3" in ws.results.report(tmp_path / "r.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"by": "prompt"}, {"baseline": "old"}])
def test_variants_are_compared_in_the_latest_execution_and_not_over_all(
    ws, read, tmp_path, options
):
    for day, count in enumerate([40, 40, 5]):
        build(ws, day, passing(20), prompt="old")
        build(ws, day, passing(count), prompt="new")
    [row] = read(ws.results, **options)["comparisons"][0]["rows"]
    assert (row["verdict"], row["diff"]) == ("worse", pytest.approx(-15 / 40))
    text = ws.results.report(tmp_path / "r.md", **options).read_text(encoding="utf-8")
    assert "### new against old, in build-2" in text


def test_a_total_cost_says_how_many_results_it_leaves_out(ws, tmp_path):
    build(ws, 1, passing(3, 3), each=lambda case: {"cost": 2.0 if case else None})
    text = ws.results.report(tmp_path / "r.md").read_text(encoding="utf-8")
    assert r"cost: **\$4.00** · unpriced: **1**" in text


@pytest.mark.slow
def test_a_named_baseline_is_covered_however_old(ws, read):
    for day in range(3):
        build(ws, day, passing(day, 3))
    report = read(ws.results, last=1, baseline="build-0")
    assert [row["execution"] for row in report["executions"]] == ["build-0", "build-2"]
    assert report["comparisons"][0]["baseline"] == "build-0"
    with pytest.raises(ek.EvalkitError, match="Did you mean"):
        read(ws.results, baseline="biuld-0")


@pytest.mark.slow
def test_another_suite_is_never_taken_for_the_baseline(ws, read):
    build(ws, 1, passing(1, 3))
    build(ws, 2, passing(3, 3), first=100)
    alone = read(ws.results)
    assert (alone["comparisons"], len(alone["notes"])) == ([], 1)
    build(ws, 3, passing(1, 3))
    assert read(ws.results)["comparisons"][0]["baseline"] == "build-1"


def test_a_model_that_only_one_execution_ran_does_not_move_the_verdict(ws, read):
    for day, model, count in [(1, "a", 30), (2, "a", 30), (2, "weak", 0)]:
        build(ws, day, passing(count), model=model)
    report = read(ws.results)
    over_time, within = (comparison["rows"][0] for comparison in report["comparisons"])
    assert over_time["diff"] == 0
    assert (within["variant"], within["verdict"]) == ("weak", "worse")
    assert "weak" in report["notes"][0]


@pytest.mark.slow
def test_a_changed_judge_is_named_and_other_metrics_are_still_compared(ws, read):
    for day in (1, 2):
        ids = build(ws, day, passing(2, 3))
        judged = on_scale(
            1, 5, evaluator=f"judge-{day}", metric="tone", value=3, row_table="results"
        )
        ws._store.append(metrics=[{"row_id": row_id, **judged} for row_id in ids])
    add_results(ws, {"of_another_suite": [True]}, execution="other", created_at=START, first=9)
    report = read(ws.results)
    assert [row["metric"] for row in report["comparisons"][0]["rows"]] == ["score"]
    assert "tone is not compared" in report["notes"][0]


@pytest.mark.slow
def test_a_report_too_large_keeps_what_matters_and_counts_the_rest(ws, read, monkeypatch):
    monkeypatch.setattr("evalkit.display.report.documents.MOST_BYTES", 135_000)
    build(ws, 1, passing(36), output="<" * 9000)
    build(ws, 2, passing(34), output="<" * 9000)
    report = read(ws.results)

    assert ["changes" in case for case in report["cases"]] == [True, True, False]
    assert report["cases"][2]["status"] == "failed"
    assert "5,000 characters left out" in report["cases"][0]["output"]
    assert report["left_out"] == {"rows": 77, "failed": 7, "errors": 0, "regressions": 0}
    assert report["headline"]["pass_rate"] == 34 / 40


@pytest.mark.slow
def test_markdown_leads_with_the_verdict_and_keeps_text_as_text(ws, tmp_path):
    build(ws, 1, passing(30), output="fine")
    build(ws, 2, passing(10), output="a | b\n</details> @octocat " + "x" * 100_000)
    text = ws.results.report(tmp_path / "out" / "comment.md").read_text(encoding="utf-8")

    assert "build-2 is worse than build-1 on score: −50.0 points" in text.split("<details>")[0]
    assert "Regressions: 10 of 20" in text
    assert "Failures and errors: 10 of 30" in text
    assert r"a \| b \</details\>" in text
    assert "@octocat" not in text
    assert len(text) < 65_536


def test_logs_are_reported_by_model_with_failed_calls_first(ws, read):
    add_logs(ws, [{"duration_ms": 100 + n} for n in range(11)], model="quick")
    add_logs(ws, [{"duration_ms": 900 + n} for n in range(10)], model="slow")
    add_logs(
        ws, [{"duration_ms": 1, "created_at": START}], model="slow", success=False, error="429"
    )
    report = read(ws.logs)
    assert report["headline"]["median_duration_ms"] == 110
    assert report["comparisons"][0]["rows"][0]["metric"] == "duration_ms"
    assert report["cases"][0]["error"] == "429"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["r.html", "r.json", "r.md"])
def test_an_empty_dataset_gives_an_empty_report(ws, tmp_path, name):
    assert "0 results" in ws.results.report(tmp_path / name).read_text(encoding="utf-8")


def test_mistakes_are_explained_and_write_nothing(ws, tmp_path):
    (folder := tmp_path / "taken.md").mkdir()
    for path, options, message in [
        (tmp_path / "r.pdf", {}, r"\.html, \.json or \.md"),
        (tmp_path / "r.md", {"last": 0}, "whole number from 1"),
        (tmp_path / "r.md", {"metrics": ["cots"]}, "Did you mean 'cost'"),
        (folder, {}, "Cannot write"),
    ]:
        with pytest.raises(ek.EvalkitError, match=message):
            ws.results.report(path, **options)
    assert not list(tmp_path.glob("r.*"))


def test_a_case_s_metrics_pass_fail_and_break_as_in_the_summary(ws, read):
    build(ws, 1, [True, False, True], each=lambda n: {"error": "Busy" if n == 2 else None})
    report = read(ws.results)
    texts = {case["scenario"]: case["metrics"][0]["text"] for case in report["cases"]}
    assert texts == {"case-0": "pass", "case-1": "fail", "case-2": "error"}
    assert report["headline"]["pass_rate"] == pytest.approx(1 / 3)
    assert report["summary"][0]["pass_rate"] == pytest.approx(1 / 3)


def test_a_conversation_is_listed_by_its_last_question(ws, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where to?"}]
    add_logs(ws, [{"input": chat, "success": False, "error": "Busy"}])
    assert "| Where to? | Busy |" in ws.logs.report(tmp_path / "r.md").read_text(encoding="utf-8")
