import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import evalkit as ek
from tests.support.results import ERROR, JUDGE_ERROR, add_logs, add_results, on_scale


def only(table):
    assert len(table) == 1, table
    return table.iloc[0]


def test_errors_are_counted_never_scored_and_never_a_pass(ws):
    add_results(ws, [True] * 6 + [False, ERROR, JUDGE_ERROR, None])
    table = ws.results.summary()
    assert list(table) == ["metric", "n", "mean", "low", "high", "pass_rate", "missing", "errors"]
    row = only(table)
    assert (row["n"], row["missing"], row["errors"]) == (7, 1, 2)
    assert (row["mean"], row["pass_rate"]) == approx((6 / 7, 6 / 9))
    wilson = stats.binomtest(6, 7).proportion_ci(method="wilson")
    assert (row["low"], row["high"]) == approx(tuple(wilson))


def test_a_score_stored_with_a_failed_result_is_not_used(ws):
    add_results(ws, [True, True], each=lambda case: {"error": "cut off" if case else None})
    assert only(ws.results.summary())[["n", "pass_rate", "errors"]].tolist() == [1, 0.5, 1]


def test_a_variant_that_always_fails_has_no_mean_and_passes_nothing(ws):
    add_results(ws, [True, False], prompt="works")
    add_results(ws, [ERROR, ERROR], prompt="broken")
    row = ws.results.summary().set_index("prompt").loc["broken"]
    assert row[["n", "pass_rate", "errors"]].tolist() == [0, 0, 2]
    assert row[["mean", "low", "high"]].isna().all()


def test_a_score_without_a_threshold_has_no_pass_rate(ws):
    add_results(ws, [0.5, 0.7, ERROR])
    assert pd.isna(only(ws.results.summary())["pass_rate"])


def test_repeats_are_averaged_within_a_case_first(ws):
    add_results(ws, [[5, 5, 5, 5], [1, 3], 2, 4, 3, 3], definition=on_scale(1, 5))
    row, padded = only(ws.results.summary()), [5, 2, 2, 4, 3, 3, 1, 5]
    assert (row["n"], row["mean"]) == approx((6, 19 / 6))
    expected = stats.t.interval(0.95, 7, np.mean(padded), stats.sem(padded, ddof=0))
    assert (row["low"], row["high"]) == approx(expected)


def test_a_cluster_is_one_unit_and_a_row_without_one_stands_alone(ws):
    documents = ["a", "a", "a", "b", "b", None, None]
    add_results(ws, [1, 2, 3, 5, 7, 4, 4], each=lambda i: {"metadata": {"doc": documents[i]}})
    row = only(ws.results.summary(cluster="doc"))
    expected = stats.ttest_1samp([2, 6, 4, 4], 0).confidence_interval()
    assert row[["n", "mean", "low", "high"]].tolist() == approx([4, 4, *expected])


def test_logs_can_be_clustered_too(ws):
    add_logs(ws, [{"cost": cost, "event_id": str(cost > 1)} for cost in (1, 1, 1, 3)])
    assert only(ws.logs.summary(cluster="event_id"))[["n", "mean"]].tolist() == [2, 2]


def test_bare_logs_report_cost_duration_and_thumbs_of_calls_that_worked(ws):
    calls = [
        {"cost": 2.0, "duration_ms": 100, "feedback": 1},
        {"cost": 4.0, "duration_ms": 300, "feedback": 1},
        {"duration_ms": 200},
        {"cost": 0.0, "duration_ms": 0, "success": False, "feedback": -1},
    ]
    add_logs(ws, calls)
    table = ws.logs.summary().set_index("metric")[["n", "mean", "missing", "errors"]]
    assert table.T.to_dict("list") == {
        "cost": [2, 3, 1, 1],
        "duration_ms": [3, 200, 0, 1],
        "thumbs_up": [3, approx(2 / 3), 1, 0],
    }
    assert only(ws.logs.summary(metrics="duration_ms", include_errors=True))["mean"] == 150


def test_failures_outside_a_scored_sample_of_logs_are_not_the_metrics_errors(ws):
    add_logs(ws, [{"output": "hi"}, {"success": False}], event_id="sampled")
    add_logs(ws, [{"success": False}] * 50)
    ws.logs.where(event_id="sampled").evaluate([ek.Contains("hi")])
    assert only(ws.logs.summary())[["pass_rate", "errors"]].tolist() == [0.5, 1]


def test_percentiles_are_of_single_calls_not_of_case_means(ws):
    for iteration, duration in enumerate([100, 100, 1000], start=1):
        add_results(ws, [True] * 4, iteration=iteration, duration_ms=duration)
    row = only(ws.results.summary(metrics="duration_ms", percentiles=True))
    assert row[["n", "mean", "p50", "p99"]].tolist() == [4, 400, 100, 1000]


def test_values_far_from_zero_keep_their_spread(ws):
    add_results(ws, [1e9, 1e9 + 1] * 10)
    row = only(ws.results.summary())
    expected = stats.ttest_1samp([0, 1] * 10, 0).confidence_interval()
    assert (row["low"] - 1e9, row["high"] - 1e9) == approx(tuple(expected), abs=1e-5)


def test_a_long_tail_stretches_the_interval_upwards(ws):
    add_logs(ws, [{"cost": cost} for cost in np.random.default_rng(0).lognormal(size=50)])
    row = only(ws.logs.summary())
    assert row["high"] - row["mean"] > 1.1 * (row["mean"] - row["low"])


def test_labels_are_summarized_as_shares(ws):
    add_results(ws, ["it's", ["it's", "rude"], "rude", "it's", ERROR])
    table = ws.results.summary().set_index("label")
    assert table["mean"].to_dict() == {"it's": 2.5 / 4, "rude": 1.5 / 4}
    assert table["pass_rate"].isna().all()
    assert table["errors"].tolist() == [1, 1]


def test_by_defaults_to_what_varies_and_metrics_to_those_present(ws):
    add_results(ws, {"old": [True]}, execution="before", model="m", prompt="a")
    for prompt in "ab":
        add_results(ws, {"new": [True]}, execution="after", model="m", prompt=prompt)
    table = ws.results.where(execution="after").summary()
    assert table.iloc[:, :2].to_dict("list") == {"prompt": ["a", "b"], "metric": ["new", "new"]}


def test_simultaneous_intervals_share_the_error_rate_among_the_groups(ws):
    for prompt in "abcde":
        add_results(ws, [True] * 7 + [False] * 3, prompt=prompt)
    wilson = stats.binomtest(7, 10).proportion_ci(0.99, method="wilson")
    assert ws.results.summary(simultaneous=True)["low"].tolist() == approx([wilson.low] * 5)


def test_by_tags_counts_a_case_under_each_of_its_tags(ws):
    tags = [["a", "b"], ["a"], []]
    add_results(ws, [True, False, True], each=lambda case: {"tags": tags[case]})
    assert ws.results.summary(by="tags")["mean"].tolist() == [0.5, 1, 1]


def test_two_texts_of_one_prompt_are_split(ws):
    add_results(ws, [True] * 3, execution="1", prompt="terse", prompt_version="old")
    add_results(ws, [False] * 3, execution="2", prompt="terse", prompt_version="new")
    for by in ("prompt", []):
        table = ws.results.summary(by=by)
        assert table.set_index("prompt_version")["mean"].to_dict() == {"new": 0, "old": 1}


def test_two_judges_behind_one_name_are_split(ws):
    add_results(ws, [5, 5], definition=on_scale(1, 5, evaluator="kind judge"))
    add_results(ws, [1, 2, JUDGE_ERROR], first=2, definition=on_scale(1, 5, evaluator="harsh"))
    table = ws.results.summary().set_index("evaluator")
    assert table["mean"].to_dict() == {"harsh": 1.5, "kind judge": 5}
    assert table["errors"].to_dict() == {"harsh": 1, "kind judge": 0}
    assert "evaluator" not in ws.results.where(score=5).summary()


def test_one_name_on_two_scales_is_split(ws):
    add_results(ws, [5, 4], definition=on_scale(1, 5))
    add_results(ws, [90, 80], first=2, definition=on_scale(0, 100))
    assert sorted(ws.results.summary()["mean"]) == [4.5, 85]


def test_imports_that_declare_less_are_pooled(ws):
    add_results(ws, [True, False])
    add_results(ws, [0.5, 0.7], first=2, definition=on_scale(0, 1, evaluator="f1"))
    assert only(ws.results.summary())["mean"] == approx(0.55)


def test_variants_on_different_mixes_of_models_are_split(ws):
    add_results(ws, [True] * 4, prompt="a", model="large")
    add_results(ws, [False] * 4, prompt="a", model="small")
    add_results(ws, [True] * 4, prompt="b", model="large")
    assert ws.results.summary(by="prompt")["model"].tolist() == ["large", "small", "large"]
    add_results(ws, [False] * 4, prompt="b", model="small")
    assert ws.results.summary(by="prompt")["mean"].tolist() == [0.5, 0.5]


def test_a_case_of_unknown_content_is_not_counted_twice(ws):
    add_results(ws, [True] * 5, execution="imported", case_version=None)
    add_results(ws, [True] * 5, execution="ran", case_version="abc-def")
    assert only(ws.results.summary(by=[]))["n"] == 5


def test_history_keeps_replaced_runs_apart(ws):
    add_results(ws, [False] * 3)
    add_results(ws, [True] * 3)
    assert sorted(ws.history.summary()["mean"]) == [0, 1]
    assert sorted(ws.history.summary(by="execution")["mean"]) == [0, 1]


def test_a_partial_run_shows_what_it_did_not_run(ws):
    def app(input):
        if input == 6:
            raise KeyboardInterrupt
        return input

    cases = [{"input": number, "expected": number} for number in range(10)]
    with pytest.raises(KeyboardInterrupt):
        ws.execution(evaluators=[ek.ExactMatch()]).run(cases, target=app)
    assert only(ws.results.summary())[["n", "not_run"]].tolist() == [6, 4]
    assert only(ws.results.sample(2).summary())["not_run"] == 4


def test_no_rows_give_an_empty_table_or_no_estimate(ws):
    assert ws.results.summary().empty
    row = only(ws.logs.summary(by=[], metrics="cost"))
    assert row["n"] == 0
    assert pd.isna(row["mean"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ['it\'s "x" $side_0_0; --', "key_0", "content", "label", "n"])
def test_a_metric_can_have_any_name(ws, name):
    for prompt, passed in (("a", False), ("b", True)):
        add_results(ws, {name: [passed] * 12}, prompt=prompt, metadata={name: "?"})
    assert ws.results.summary(by=[f"metadata.{name}", "prompt"])["mean"].tolist() == [0, 1]
    assert ws.results.compare().improvements()["metric"].tolist() == [name] * 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "modle"}, "Did you mean 'model'"),
        ({"by": "metadata.topik"}, "metadata.topic"),
        ({"metrics": ["scroe"]}, "Did you mean 'score'"),
        ({"metrics": ["output"]}, "no metric or numeric column"),
        ({"cluster": ["topic"]}, "one column or metric"),
        ({"by": 3}, "by its name"),
        ({"cluster": "tags"}, "one cluster only"),
        ({"calibrate": "score"}, "maps a judge"),
    ],
)
def test_mistakes_are_named(ws, options, message):
    add_results(ws, [True], metadata={"topic": "tax"})
    with pytest.raises(ek.EvalkitError, match=message):
        ws.results.summary(**options)


def test_a_run_reports_what_its_evaluators_asked_for(ws):
    build = ws.execution(evaluators=[ek.ExactMatch(), ek.Speed(), ek.Cost()])
    results = build.run([{"input": 1, "expected": 1}], target=lambda input: input)
    table = results.summary()
    assert dict(zip(table["metric"], table["n"], strict=True)) == {
        "exact_match": 1,
        "cost": 0,
        "duration_ms": 1,
    }
    assert only(results.summary(metrics="exact_match"))["mean"] == 1


def test_a_metric_is_not_summarized_by_itself(ws):
    add_results(ws, {"right": [True, False], "brief": [True, True]})
    assert ws.results.summary("right")["metric"].tolist() == ["brief", "brief"]
    assert ws.results.compare("right").metrics == ["brief"]


def test_two_scales_under_one_name_are_described_as_neither(ws):
    add_results(ws, [4.5], execution="a", definition=on_scale(1, 5, higher_is_better=False))
    add_results(ws, [True], execution="b")
    assert ws.results.summary().attrs["measures"] == {
        "score": {"kind": "unbounded", "low": None, "high": None, "higher_is_better": None}
    }
