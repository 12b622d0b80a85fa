import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep

import evalkit as ek
from tests.support.results import ERROR, JUDGE_ERROR, add_logs, add_results, on_scale

# Eight cases are fixed and two broken.
BEFORE = [False] * 8 + [True] * 2 + [True] * 20
AFTER = [True] * 8 + [False] * 2 + [True] * 20


def compared(ws, before, after, **options):
    add_results(ws, before, prompt="old", **options)
    add_results(ws, after, prompt="new", **options)
    return ws.results.compare(baseline="old")


def only(comparison):
    [row] = comparison.df().itertuples()
    return row


def test_paired_rates(ws):
    row = only(compared(ws, BEFORE, AFTER))
    assert (row.variant, row.n, row.wins, row.losses, row.paired) == ("new", 30, 8, 2, True)
    assert (row.baseline_mean, row.mean, row.diff) == approx((22 / 30, 28 / 30, 0.2))
    assert (row.low, row.high) == approx((-0.0145, 0.3895), abs=5e-5)
    assert row.verdict == "unclear"


def test_an_unclear_sentence_says_what_it_would_take(ws):
    [sentence] = compared(ws, BEFORE, AFTER).sentences()
    # 10 of the 30 cases differ, and the plan allows for one more.
    assert round(ek.cases_needed(0.05, disagreement=1 / 3 - 0.2**2 + 1 / 32), -2) == 1000
    assert sentence == (
        "new is not clearly different from old on score: +20.0 points (95% interval −1.4 to 38.9); "
        "8 cases fixed, 2 broken. It could have detected a difference of about 32.0 points; one of "
        "5.0 points would take about 1,000 cases."
    )


def test_several_metrics_are_adjusted_together_and_read_in_their_direction(ws):
    before = np.random.default_rng(0).normal(10, size=(2, 20))
    after = before + np.random.default_rng(1).normal([[0.1], [2]], size=(2, 20))
    for prompt, (scores, costs) in (("old", before), ("new", after)):
        add_results(ws, list(scores), prompt=prompt, each=lambda i, costs=costs: {"cost": costs[i]})
    change = ws.results.compare(metrics=["score", "cost"])
    table, raw = change.df(), stats.ttest_rel(after, before, axis=1).pvalue
    assert table["p"].tolist() == approx(multipletests(raw, method="holm")[1])
    assert table["verdict"].tolist() == ["unclear", "worse"]
    assert table["losses"][1] == (after[1] > before[1]).sum()
    assert "cost (lower is better)" in change.sentences()[1]


def test_logs_compare_unpaired(ws):
    for model, ups in (("small", 48), ("large", 70)):
        add_logs(ws, [{"feedback": 1 if i < ups else -1} for i in range(80)], model=model)
    change = ws.logs.compare()
    row = only(change)
    assert (row.variant, row.metric, row.paired, row.verdict) == (
        "large",
        "thumbs_up",
        False,
        "better",
    )
    assert (row.low, row.high) == approx(
        confint_proportions_2indep(70, 80, 48, 80, method="newcomb")
    )
    assert change.regressions().empty


def test_results_on_different_cases_compare_unpaired(ws):
    add_results(ws, [[1, 3], 4, 6, 5], prompt="old")
    add_results(ws, [7, 9, [7, 9]], prompt="new", first=100)
    row = only(ws.results.compare())
    expected = stats.ttest_ind([7, 9, 8], [2, 4, 6, 5], equal_var=False)
    assert (row.paired, row.n, row.baseline_n, row.unpaired) == (False, 3, 4, 7)
    assert row.p == approx(expected.pvalue)


def test_an_edited_case_is_not_paired(ws):
    add_results(ws, [False] * 10, prompt="old")
    add_results(ws, [True] * 10, prompt="new", each=lambda i: {"case_version": "vw"[i < 3]})
    row = only(ws.results.compare())
    assert (row.n, row.unpaired) == (7, 6)


@pytest.mark.slow
@pytest.mark.parametrize(("known", "pairs"), [(None, 5), ("abc", 5), ("abc-x", 0), ("abd", 0)])
def test_an_import_pairs_with_the_content_that_it_fits(ws, known, pairs):
    add_results(ws, [False] * 5, execution="imported", case_version=known)
    add_results(ws, [True] * 5, execution="ran", case_version="abc-def")
    assert len(ws.results.compare().improvements()) == pairs


def test_clusters_are_paired_as_units(ws):
    compared(ws, [1, 1, 2, 2, 5], [2, 4, 3, 3, 9], each=lambda i: {"metadata": {"doc": i // 2}})
    row = only(ws.results.compare(cluster="doc"))
    assert (row.n, row.p) == approx((3, stats.ttest_1samp([2, 1, 4], 0).pvalue))


@pytest.mark.parametrize("failure", [ERROR, JUDGE_ERROR])
def test_crashing_on_hard_cases_wins_nothing(ws, failure):
    row = only(compared(ws, [True] * 60 + [False] * 40, [True] * 60 + [failure] * 40))
    assert (row.n, row.diff, row.errors, row.verdict) == (60, 0, 40, "unclear")


@pytest.mark.parametrize(("bad", "good"), [(False, True), (0.2, 0.9)])
def test_a_lead_that_errors_could_explain_is_unclear_from_either_side(ws, bad, good):
    change = compared(ws, [bad] * 20 + [good] * 80, [good] * 60 + [ERROR] * 40)
    for row in (only(change), only(ws.results.compare(baseline="new"))):
        assert row.verdict == "unclear"
        assert row.low < 0 < row.high
        assert row.p > 0.05
    assert "errors alone could explain" in change.sentences()[0]


def test_crashing_on_the_repeats_that_would_fail_wins_nothing(ws):
    row = only(compared(ws, [[True, False]] * 50, [[True, ERROR]] * 50))
    assert (row.diff, row.verdict) == (0.5, "unclear")


def test_timing_out_on_the_slow_calls_is_not_being_faster(ws):
    times = np.random.default_rng(0).lognormal(6, 0.5, size=400)
    add_logs(ws, [{"duration_ms": time} for time in times], model="patient")
    add_logs(ws, [{"duration_ms": min(t, 600), "success": t < 600} for t in times], model="hasty")
    row = only(ws.logs.compare())
    assert row.diff < -80
    assert row.verdict == "unclear"


def test_a_few_errors_leave_a_real_lead_as_it_is(ws):
    row = only(compared(ws, [False] * 30 + [True] * 70, [True] * 98 + [ERROR] * 2))
    padded = [1] * 31 + [0] * 68 + [-1]
    assert row.verdict == "better"
    expected = stats.norm.interval(0.95, np.mean(padded), stats.sem(padded, ddof=0))
    assert (row.low, row.high) == approx(expected)


def test_a_grid_is_paired_within_each_model(ws):
    for prompt in ("old", "new"):
        add_results(ws, [True] * 40, prompt=prompt, model="large")
    add_results(ws, [False] * 40, prompt="old", model="small")
    add_results(ws, [False] * 5, prompt="new", model="small")
    row = only(ws.results.compare(baseline="old"))
    assert (row.n, row.diff, row.unpaired) == (40, 0, 35)

    by_both = ws.results.compare(baseline={"model": "large", "prompt": "old"})
    assert by_both.baseline == "large / old"
    assert len(by_both.variants) == 3


@pytest.mark.parametrize("models", [["small", "large"], ["small"]])
def test_different_mixes_of_models_are_refused(ws, models):
    for model in models:
        add_results(ws, [model == "large"] * 20, prompt="old", model=model)
    add_results(ws, [True] * 20, prompt="new", model="large")
    with pytest.raises(ek.InputError, match=r"model.* alone could make them differ"):
        ws.results.compare(by="prompt")


def test_results_without_a_prompt_are_compared_only_if_run_like_the_others(ws):
    add_results(ws, AFTER, target="it's an app")
    add_results(ws, AFTER[:1])
    add_results(ws, BEFORE, prompt="terse", model="small")
    alone = ws.results.compare(by="prompt", baseline="terse")
    assert alone.df().empty
    assert alone.regressions().empty
    assert not alone.plot().data
    assert "Left out: 31 of the results" in str(alone)

    add_results(ws, BEFORE, model="small")
    row = only(ws.results.compare(by="prompt", baseline="terse"))
    assert (row.variant, row.n, row.diff) == ("(none)", 30, 0)


def test_logs_with_different_mixes_of_the_same_models_are_refused(ws):
    for app, large in (("a", 90), ("b", 10)):
        calls = [{"model": f"m{i < large}", "cost": 1 + 9 * (i < large)} for i in range(100)]
        add_logs(ws, calls, metadata={"app": app})
    with pytest.raises(ek.InputError, match="different mixes of model"):
        ws.logs.compare(by="app")


def test_an_execution_may_change_the_model_and_the_prompts_text(ws):
    add_results(ws, BEFORE, execution="1", model="small", prompt="p", prompt_version="a")
    add_results(ws, AFTER, execution="2", model="large", prompt="p", prompt_version="b")
    change = ws.results.compare(by="execution")
    assert only(change).n == 30
    assert "2 used the model large" in str(change)
    with pytest.raises(ek.InputError, match="text of the prompt p differs"):
        ws.results.compare(by="model")


def test_two_settings_of_one_model_are_split_or_refused(ws):
    add_results(ws, BEFORE, execution="1", model="small", params={"temperature": 0})
    add_results(ws, AFTER, execution="2", model="small", params={"temperature": 1})
    add_results(ws, AFTER, execution="2", model="large")
    assert len(ws.results.summary(by="model")) == 3
    with pytest.raises(ek.InputError, match="two different sets of parameters"):
        ws.results.compare(by="model")


def test_two_texts_of_one_prompt_are_refused(ws):
    add_results(ws, BEFORE, execution="1", prompt="terse", prompt_version="a")
    add_results(ws, AFTER, execution="2", prompt="terse", prompt_version="b")
    add_results(ws, AFTER, execution="2", prompt="cot", prompt_version="c")
    with pytest.raises(ek.InputError, match="two different texts of the prompt 'terse'"):
        ws.results.compare(by="prompt")
    assert len(ws.results.compare(by=["prompt", "prompt_version"]).df()) == 2


def test_two_judges_are_refused_unless_they_are_the_edit_between_two_runs(ws):
    for execution, judge in (("1", "harsh"), ("2", "kind"), ("3", "kind")):
        add_results(ws, [3] * 5, execution=execution, definition=on_scale(1, 5, evaluator=judge))
    with pytest.raises(ek.InputError, match="by harsh and by kind"):
        ws.results.compare()
    assert only(ws.results.compare(baseline="2", candidates="3")).n == 5
    assert "evaluator of score differs" in str(ws.history.compare(by="run"))


def test_labels_are_compared_on_being_right_or_else_as_shares_without_a_verdict(ws):
    change = compared(ws, ["rude"] * 20 + ["kind"] * 10, ["kind"] * 30)
    table = change.df().set_index("metric")
    assert table["diff"].to_dict() == approx({"score=kind": 2 / 3, "score=rude": -2 / 3})
    assert table["verdict"].isna().all()
    assert "new has score=rude less often than old" in change.sentences()[1]

    row = only(compared(ws, ["rude"] * 20 + ["kind"] * 10, ["kind"] * 30, expected="kind"))
    assert (row.metric, row.wins, row.verdict) == ("score", 20, "better")


def test_rounding_is_no_difference(ws):
    row = only(compared(ws, [0.3] * 40, [0.1 + 0.2] * 20 + [0.3] * 20))
    assert (row.diff, row.wins, row.verdict) == (0, 0, "unclear")
    assert pd.isna(row.low)


def test_regressions_show_the_repeats_that_differ_largest_first(ws):
    old = add_results(ws, [[5, 3], 2, 4, 3, 3], prompt="old", output={"v": 1}, input="q")
    new = add_results(ws, [[4, 2], 5, 1, 3, ERROR], prompt="new", output="007", input="q")
    change = ws.results.compare()
    table = change.regressions()
    assert table["diff"].tolist() == pytest.approx([-3, -1, float("nan")], nan_ok=True)
    assert table.loc[1, ["scenario", "baseline_id", "id"]].tolist() == ["case-0", old[0], new[1]]
    assert table.loc[0, ["input", "baseline_output", "output"]].tolist() == ["q", {"v": 1}, "007"]
    assert change.improvements()["scenario"].tolist() == ["case-1"]
    page = change.cases(limit=2, offset=2)
    assert page["change"].tolist() == ["new_error", "better"]
    assert page["reason"][0] == "TimeoutError"
    counts = {"worse": 2, "new_error": 1, "better": 1, "same": 1}
    assert change.cases()["change"].value_counts().to_dict() == counts


def test_the_default_baseline_is_the_oldest_and_a_misspelt_one_is_named(ws):
    for execution in ("z", "a"):
        add_results(ws, BEFORE, execution=execution)
    assert ws.results.compare().baseline == "z"
    with pytest.raises(ek.NotFoundError, match="Choose from 'z', 'a'"):
        ws.results.compare(baseline="main")


def test_a_comparison_shows_itself_with_names_as_text(ws):
    add_results(ws, BEFORE, prompt="<b>old</b>")
    add_results(ws, AFTER, prompt="new|er")
    change = ws.results.compare()
    assert "<b>old" not in change._repr_html_()
    assert "| new\\|er | score | unclear | 30 | 73.3% | 93.3% |" in change.markdown()
    assert "+20.0 pts" in repr(change)
    assert change.plot().data


@pytest.mark.slow
def test_a_run_that_stopped_when_clear_keeps_its_wider_interval(ws):
    def app(input, prompt):
        return input % 10 < {"weak": 5, "strong": 8}[prompt.name]

    results = ws.execution(evaluators=[ek.ExactMatch()]).run(
        [{"input": number, "expected": True} for number in range(500)],
        target=app,
        prompts=[ek.Prompt("weak"), ek.Prompt("strong")],
        until_clear=True,
    )
    stopped = only(ek.open(ws.path).results.compare())
    assert (stopped.variant, stopped.verdict) == ("strong", "better")
    assert stopped.n < 200

    copy = results.df(["scenario", "prompt", "exact_match"])
    ws.import_results(copy, defaults={"execution": "copy"}, metrics=["exact_match"])
    fixed = only(ws.results.where(execution="copy").compare(baseline="weak"))
    assert stopped.high - stopped.low > 1.4 * (fixed.high - fixed.low)


outcomes = st.lists(st.tuples(st.booleans(), st.sampled_from([True, False, ERROR])), min_size=1)


@pytest.mark.slow
@settings(max_examples=5)
@given(outcomes, st.randoms())
def test_order_names_and_copies_change_nothing_and_swapping_flips(tmp_path_factory, pairs, random):
    ws = ek.open(tmp_path_factory.mktemp("properties"))
    for prompt, scores in zip("ab", zip(*pairs, strict=True), strict=True):
        add_results(ws, scores, prompt=prompt, execution="plain")
    random.shuffle(pairs)
    for prompt, scores in zip("yx", zip(*pairs, strict=True), strict=True):
        add_results(ws, [[s] * 3 for s in scores], prompt=prompt, execution="copied", first=50)
    plain, copied = (ws.results.where(execution=name) for name in ("plain", "copied"))

    def numbers(table, *columns):
        return table[list(columns)].to_numpy(float)

    columns = ("n", "diff", "low", "high", "p")
    forward = numbers(plain.compare(baseline="a").df(), *columns)
    assert numbers(copied.compare(baseline="y").df(), *columns) == approx(forward, nan_ok=True)
    swapped = numbers(plain.compare(baseline="b").df(), "n", "diff", "high", "low", "p")
    assert swapped * [1, -1, -1, -1, 1] == approx(forward, nan_ok=True)
    once, thrice = (numbers(rows.summary(), "n", "low", "high") for rows in (plain, copied))
    assert thrice[::-1] == approx(once, nan_ok=True)


def test_the_same_loss_on_every_case_is_worse(ws):
    change = compared(ws, [float(i) for i in range(10)], [i - 2.0 for i in range(10)])
    [row] = change.df().itertuples()
    assert (row.verdict, row.diff) == ("worse", approx(-2))
    assert row.p == approx(stats.binomtest(0, 10).pvalue)
    assert row.low < -2 < row.high < 0


def test_p_is_no_smaller_than_the_changed_cases_allow(ws):
    add_results(ws, [False] * 50, execution="old")
    add_results(ws, [i < 45 for i in range(50)], execution="new")
    assert ws.results.compare().df()["p"][0] == approx(
        stats.binomtest(45, 45).pvalue, abs=0, rel=1e-6
    )


def test_imports_without_times_are_ordered_as_they_were_added(ws):
    table = pd.DataFrame({"execution": ["v9", "v10", "final"], "scenario": "a", "ok": True})
    ws.import_results(table, metrics=["ok"])
    ws.execution("later").run([{"scenario": "a", "input": 1}], target=lambda input: input)
    change = ws.results.compare(by="execution")
    assert [change.baseline, *change.variants] == ["v9", "v10", "final", "later"]


def test_prompts_and_evaluators_stand_for_their_names(ws):
    for prompt in "ab":
        add_results(ws, {"exact_match": [True], "other": [True]}, prompt=prompt, cost=1.0)
    change = ws.results.compare("prompt", ek.Prompt("b"), [ek.ExactMatch(), ek.Cost()])
    assert (change.baseline, change.metrics) == ("b", ["exact_match", "cost"])
    with pytest.raises(ek.InputError, match="name the baseline"):
        ws.results.where(prompt="a").compare(ws.results.where(prompt="b"))


def test_the_sentence_says_how_many_cases_the_verdict_leaves_out(ws):
    add_results(ws, [False] * 10 + [True] * 20, prompt="old")
    add_results(ws, [True] * 10 + [None] * 20, prompt="new")
    [sentence] = ws.results.compare().sentences()
    assert sentence.endswith("10 cases fixed, 0 broken; 20 cases on one side only.")


def test_a_label_is_right_whatever_the_white_space_around_it(ws):
    add_results(ws, ["yes"] * 10, prompt="old", expected="yes")
    add_results(ws, ["yes\n"] * 10, prompt="new", expected="yes")
    assert ws.results.compare().df().loc[0, ["baseline_mean", "mean"]].tolist() == [1, 1]


def test_logs_without_a_model_are_not_the_baseline_and_equal_costs_do_not_differ(ws):
    for model, calls in ((None, 20), ("a", 7), ("b", 100)):
        add_logs(ws, [{}] * calls, model=model, cost=0.01)
    change = ws.logs.compare()
    assert change.baseline == "a"
    assert change.df()["diff"].tolist() == [0, 0]


@pytest.mark.parametrize("made_by", [{}, {"target": "app", "prompt_version": "v"}])
def test_an_old_broken_build_does_not_flatter_a_model_that_it_lacked(ws, made_by):
    add_results(ws, [False] * 40, execution="broken", model="old", **made_by)
    add_results(ws, [True] * 40, execution="mended", model="old", **made_by)
    add_results(ws, [True] * 28 + [False] * 12, execution="mended", model="new", **made_by)
    with pytest.raises(ek.InputError, match="different mixes of execution"):
        ws.results.compare(by="model")
    assert ws.results.summary(by="model")["mean"].tolist() == [0.7, 0, 1]
    assert ws.results.where(execution="mended").compare().df()["verdict"][0] == "worse"


def test_executions_of_one_known_prompt_are_repeats(ws):
    for execution, prompt, score in (("1", "old", False), ("2", "old", True), ("2", "new", True)):
        add_results(ws, [score], execution=execution, prompt=prompt, prompt_version=prompt)
    assert ws.results.compare(by="prompt").df()["baseline_mean"][0] == 0.5


def test_a_pass_that_became_an_error_is_a_regression_however_it_is_pooled(ws):
    before = [True, False, [True, True], True, ERROR, True]
    after = [ERROR, ERROR, [True, ERROR], False, True, True]
    for execution, scores in (("old", before), ("new", after)):
        add_results(ws, scores, execution=execution, model="a")
        add_results(ws, [True] * 6, execution=execution, model="b")
    change = ws.results.compare(by="execution", baseline="old")
    found = change.regressions()
    assert list(found["scenario"]) == ["case-3", "case-0", "case-2"]
    assert list(found["reason"][1:]) == ["TimeoutError"] * 2
    alone = ws.results.where(model="a").compare(baseline="old").cases(change="error")
    assert dict(zip(alone["scenario"], alone["change"], strict=True)) == {
        **dict.fromkeys(("case-0", "case-2"), "new_error"),
        **dict.fromkeys(("case-1", "case-4"), "error"),
    }
