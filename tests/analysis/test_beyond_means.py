"""Macro-F1, percentiles, fields of JSON, periods of time, and one dataset against another."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import evalkit as ek
from tests.support.results import add_logs, add_results

P95 = ek.Percentile("duration_ms", 95)
SUNDAY = datetime(2026, 3, 1, 23, 30, tzinfo=UTC)


@pytest.mark.slow
def test_macro_f1_equals_scikit_learns_on_generated_predictions_of_banking77(ws, shared):
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    expected = pd.read_csv(shared / "banking77" / "test.csv")["category"].to_numpy()[::2]
    random, scores = np.random.default_rng(0), {}
    for model, accuracy in {"old": 0.85, "new": 0.75}.items():
        output = np.where(random.random(len(expected)) < accuracy, expected, np.roll(expected, 20))
        output[:3] = "no_such_intent"
        scores[model] = f1_score(expected, output, average="macro")
        frame = pd.DataFrame(
            {"scenario": range(len(output)), "expected": expected, "output": output}
        )
        ws.import_results(frame.assign(model=model))

    summary = ws.results.summary(metrics=ek.MacroF1()).set_index("model")
    assert summary["mean"].to_dict() == approx(scores)
    assert ((summary["low"] < summary["mean"]) & (summary["high"] < summary["low"] + 0.07)).all()
    change = ws.results.compare(baseline="old", metrics=ek.MacroF1())
    row = change.df().iloc[0]
    assert row[["diff", "verdict"]].tolist() == [approx(scores["new"] - scores["old"]), "worse"]
    assert len(change.regressions()) == row["losses"]
    assert "new is worse than old on macro_f1" in change.problems()[0]
    assert "new most often mistakes" in str(change)

    mistakes = frame[frame["expected"] != frame["output"]].value_counts(["expected", "output"])
    listed = ws.results.where(model="new").confusions(limit=5)
    assert listed["results"].tolist() == mistakes.head(5).tolist()
    assert listed["results"][0] == mistakes[listed["expected"][0], listed["predicted"][0]]


def test_an_error_lowers_macro_f1_and_repeats_share_a_vote(ws):
    rows = [("a", "x", "x"), ("a", "x", "x"), ("b", "x", None), ("c", "y", "y"), ("d", "y", "x")]
    ws.import_results(
        [
            {"scenario": name, "iteration": i, "expected": right, "output": said}
            | {"error": None if said else "Timeout"}
            for i, (name, right, said) in enumerate(rows, start=1)
        ]
    )
    row = ws.results.summary(metrics="macro_f1").iloc[0]
    assert row[["n", "errors", "mean"]].tolist() == approx([4, 1, (2 / 4 + 2 / 3) / 2])
    assert ws.results.precision_recall()["confused_with"].tolist() == ["(error)", "x"]


@pytest.mark.parametrize(("n", "q"), [(300, 95), (31, 50)])
def test_a_percentile_has_the_interval_of_its_order_statistics(ws, n, q):
    times = np.random.default_rng(0).lognormal(6, 1, n)
    add_logs(ws, [{"duration_ms": time} for time in times] + [{"duration_ms": 1, "success": False}])
    row = ws.logs.summary(metrics=ek.Percentile("duration_ms", q)).iloc[0]
    ends = stats.quantile_test(times, p=q / 100).confidence_interval()
    assert row[["metric", "n", "errors"]].tolist() == [f"p{q}_duration_ms", n, 1]
    assert row[["mean", "low", "high"]].tolist() == approx([np.percentile(times, q), *ends])


def test_too_few_calls_leave_a_percentiles_interval_open(ws, capsys):
    for model in "ab":
        add_logs(ws, [{"duration_ms": time} for time in range(50)], model=model)
    assert ws.logs.summary(metrics=P95)["high"].tolist() == [np.inf] * 2
    ws.logs.compare(metrics=P95).check()
    assert "too little data to rule out any loss" in capsys.readouterr().out
    assert ws.logs.compare(metrics=P95).problems(tolerance=1000)


def test_a_slower_tail_is_found_where_the_median_is_unchanged(ws):
    times = np.random.default_rng(0).lognormal(6, 0.3, 400)
    for model, factor in {"old": 1, "new": 3}.items():
        slow = np.where(times > np.percentile(times, 85), factor * times, times)
        add_results(ws, [True] * 400, model=model, each=lambda i, t=slow: {"duration_ms": t[i]})
    change = ws.results.compare(metrics=[ek.Percentile("duration_ms", 50), P95])
    assert change.df()["verdict"].tolist() == ["unclear", "worse"]
    assert change.df()["diff"].tolist() == approx([0, 2 * np.percentile(times, 95)])
    assert any("at_least asks for 1000" in each for each in change.problems(at_least={P95: 1000}))


def test_timing_out_on_the_slow_calls_does_not_improve_a_percentile(ws):
    times = np.linspace(100, 1000, 500)
    add_logs(ws, [{"duration_ms": time} for time in times], model="patient")
    add_logs(ws, [{"duration_ms": time, "success": time < 800} for time in times], model="hasty")
    change = ws.logs.compare(baseline="patient", metrics=P95)
    assert change.df()["verdict"].tolist() == ["unclear"]
    assert "errors alone could explain" in change.sentences()[0]


@pytest.mark.parametrize("mistake", [("duration_ms", 0.95), ("duration_ms", 100), (95, "cost")])
def test_a_percentile_refuses_what_is_none(mistake):
    with pytest.raises(ek.InputError):
        ek.Percentile(*mistake)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("period", "starts"),
    [
        ("hour", ["2026-03-01 23:00", "2026-03-02", "2026-04-01 23:00"]),
        ("day", ["2026-03-01", "2026-03-02", "2026-04-01"]),
        ("week", ["2026-02-23", "2026-03-02", "2026-03-30"]),
        ("month", ["2026-03-01", "2026-04-01"]),
    ],
)
def test_rows_are_grouped_by_periods_in_utc(ws, period, starts):
    later = (timedelta(), timedelta(hours=1), timedelta(days=31))
    add_logs(ws, [{"created_at": SUNDAY + gap, "cost": 1.0} for gap in later])
    table = ws.logs.summary(by=period, metrics="cost")
    assert table[period].tolist() == [pd.Timestamp(start, tz="UTC") for start in starts]
    assert list(ws.logs.plot.trend("cost", by=period).layout.xaxis.ticktext) == starts
    change = ws.logs.compare(by=period, baseline="previous")
    assert [change.baseline, *change.variants] == starts[-2:]


def test_a_period_is_named_by_its_date_and_yields_to_a_key_of_its_name(ws):
    rows = [{"created_at": SUNDAY + timedelta(days=day), "cost": 1.0} for day in range(3)]
    add_logs(ws, rows, metadata={"week": "launch"})
    assert ws.logs.summary(by="week", metrics="cost")["week"].tolist() == ["launch"]
    for name in (date(2026, 3, 2), "2026-03-02", pd.Timestamp("2026-03-02", tz="UTC")):
        assert ws.logs.compare(by="day", baseline=name).baseline == "2026-03-02"


def test_one_dataset_is_compared_with_another(ws):
    costs = np.random.default_rng(0).normal([[5], [6]], size=(2, 40))
    for week, own in enumerate(costs):
        time = SUNDAY + timedelta(weeks=week)
        add_logs(ws, [{"cost": cost} for cost in own], created_at=time, metadata={"it's": "$a"})
    ours = ws.logs.where(metadata={"it's": ["$a"]})
    last, this = (ours.where(created_at=test(SUNDAY)) for test in (ek.le, ek.gt))
    change = this.save("this week").compare(baseline=last.save("last week"), metrics="cost")
    assert (change.baseline, change.variants) == ("last week", ["this week"])
    assert change.df()["p"][0] == approx(stats.ttest_ind(*costs, equal_var=False).pvalue)

    within = this.compare(baseline=ws.logs, metrics="cost")
    assert within.df()[["n", "baseline_n", "p"]].values.tolist() == [[40, 40, change.df()["p"][0]]]
    for other, cause in [(this, "same rows"), (ws.results, "both are logs")]:
        with pytest.raises(ek.InputError, match=cause):
            this.compare(baseline=other)


def test_the_results_of_two_runs_are_paired(ws):
    cases = [{"input": number, "expected": number} for number in range(20)]
    old, new = (
        ws.execution(name, [ek.ExactMatch()]).run(
            cases, target=lambda input, n=n: input % n, label="app"
        )
        for name, n in [("old", 20), ("new", 10)]
    )
    row = new.compare(baseline=old).df().iloc[0]
    assert row[["variant", "paired", "losses", "verdict"]].tolist() == ["new", True, 10, "worse"]


def test_json_match_gives_a_table_by_field(ws):
    invoice = {"total": 10, "to": {"city": "Bern"}, "note": None}
    outputs = [invoice, invoice | {"total": 11}, invoice | {"total": 9, "note": "x"}, "no JSON"]
    cases = [{"input": number, "expected": invoice} for number in range(4)]
    results = ws.execution("build", [ek.JsonMatch(by_field=True)]).run(
        cases, target=lambda input: outputs[input]
    )
    table = results.summary().set_index("metric")
    assert table["mean"].to_dict() == approx(
        {
            "json_match": (1 + 1 / 2 + 1 / 3 + 0) / 4,
            "json_match.note": 0.5,
            "json_match.to.city": 0.75,
            "json_match.total": 0.25,
        }
    )
    wilson = stats.binomtest(1, 4).proportion_ci(method="wilson")
    assert table.loc["json_match.total", ["low", "high"]].tolist() == approx(list(wilson))
    assert table["pass_rate"]["json_match"] == 0.25


@pytest.mark.parametrize(
    ("option", "expected", "forgiven", "wrong"),
    [
        ({"ignore_case": True}, ["Straße"], ["STRASSE"], ["Strase"]),
        ({"tolerance": 0.1}, 1, 1.1, 1.11),
        ({"tolerance": 0.1}, 1, 0.9, True),
        ({"relative": 0.01}, {"x": -200}, {"x": -202}, {"x": -203}),
        ({"ignore_order": True}, [1, 1, [2, 3]], [[3, 2], 1, 1], [1, [2, 3], [2, 3]]),
        ({"ignore_order": True, "tolerance": 1}, [2, 1], [2, 3], [3, 3]),
    ],
)
def test_json_match_forgives_only_what_it_is_told_to(option, expected, forgiven, wrong):
    def share(output, **options):
        return ek.JsonMatch(**options)({"field": output}, {"field": expected}).value

    assert [share(forgiven), share(forgiven, **option), share(wrong, **option)] == [0, 1, 0]


@pytest.mark.slow
def test_a_dropped_metric_is_gone_and_stays_gone(ws, tmp_path):
    cases = [{"input": number, "expected": number} for number in range(4)]
    for name in ("first", "first", "second"):
        build = ws.execution(name, [ek.ExactMatch(), ek.Sql("draft", "true")])
        build.run(cases, target=lambda input: input)
    ws.label(add_logs(ws, [{}]), "draft", True)
    copy = ek.open(tmp_path / "copy")
    copy.merge(ws)

    assert ws.results.drop_metric("draft", dry_run=True).metrics == 12
    assert ws.results.where(execution="second").drop_metric("draft").metrics == 4
    assert ws.results.summary(metrics="draft")["n"].tolist() == [4, 0]
    ws.results.drop_metric("draft")
    ws.merge(copy)
    assert "draft" not in ek.open(ws.path).history.columns
    assert ws.results.summary()[["metric", "n"]].values.tolist() == [["exact_match", 4]] * 2
    assert ws.logs.df()["draft"].tolist() == [1]
    ws.check()
    assert build.results.evaluate([ek.Sql("draft", "true")]).df()["draft"].tolist() == [1] * 4
    with pytest.raises(ek.NotFoundError, match="exact_match"):
        ws.results.drop_metric("exact_mach")


def test_classes_are_read_from_the_answer_and_not_from_the_thoughts(ws):
    said = ["<think>It's good?</think>no", "<think>Hm.</think> yes", "<think>So.</think>yes", "no"]
    cases = [{"input": text, "expected": "yes"} for text in said]
    results = ws.execution().run(cases, target=lambda input: input)
    assert results.confusion().loc["yes"].to_dict() == {"no": 2, "yes": 2}
    # The F1 of "yes" is 2/3, and that of "no" is 0.
    assert results.summary(metrics=ek.MacroF1())["mean"].tolist() == approx([1 / 3])


def test_the_error_rate_is_a_metric(ws):
    add_logs(ws, [{"success": number > 2} for number in range(10)])
    assert ws.logs.summary(metrics="error_rate")[["n", "mean"]].values.tolist() == [[10, 0.3]]


def test_a_floor_holds_a_statistic_of_all_the_candidates_cases_and_errors(ws):
    def answers(execution, count):
        """The cases from the 60th on are answered wrongly, and one in five of them times out."""
        for n in range(count):
            row = {"execution": execution, "input": f"q{n}", "expected": "ab"[n % 2]}
            row |= {"output": "ab"[(n + (n >= 60)) % 2], "duration_ms": 100 + n}
            yield row | ({"output": None, "error": "Timeout"} if n >= 60 and n % 5 == 0 else {})

    ws.import_results([*answers("main", 60), *answers("pr", 120)])
    p50 = ek.Percentile("duration_ms", 50)
    change = ws.results.compare(baseline="main", metrics=[ek.MacroF1(), p50, P95])
    floors = {"macro_f1": 0.9, p50: 150, P95: 1000}
    # Each class is expected 60 times, predicted 54 times and right 30 times.
    assert change.problems(max_errors=0.2, at_least=floors) == [
        f"pr has {60 / 114:.4g} for macro_f1, and at_least asks for 0.9.",
        "pr has 160 for p50_duration_ms, and at_least asks for 150.",
        "pr has too many errors for p95_duration_ms, and at_least asks for 1000.",
    ]
