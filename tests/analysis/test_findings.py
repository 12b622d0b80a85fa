"""Slices, reliability, classes, agreement, calibration and trade-offs."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import evalkit as ek
from tests.support.results import ERROR, JUDGE_ERROR, add_logs, add_results, on_scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trait", "name"),
    [
        (lambda bad, i: {"tags": ["all", "it's"] if bad else ["all"]}, "tag it's"),
        (lambda bad, i: {"tags": [] if bad else ["known"]}, "no tags"),
        (lambda bad, i: {"metadata": {"a/b": bad, "n": i % 3}}, "a/b = true"),
        (lambda bad, i: {"metadata": {} if bad else {"lang": "en"}}, "no lang"),
        (lambda bad, i: {"scenario": f"x.{'late' if bad else 'early'}.{i}"}, "scenario x.late.*"),
        (lambda bad, i: {"input": "x" * (200 - i)}, "input of 176 to 200 characters"),
    ],
)
def test_a_failing_slice_is_found_and_opens_as_a_dataset(ws, trait, name):
    scores = [i >= 20 and i % 10 > 0 for i in range(100)]
    add_results(ws, scores, each=lambda i: trait(i < 25, i))
    slices = ws.results.slices("score")
    assert slices.names == [name]
    assert slices.df().loc[0, ["n", "mean", "rest"]].tolist() == approx([25, 4 / 25, 68 / 75])
    assert slices[name].summary().loc[0, ["n", "mean"]].tolist() == approx([25, 4 / 25])
    assert name in repr(slices)


def test_slices_are_fishers_tests_adjusted_for_all_that_were_tried(ws):
    passes = [6, 16, 17, 18]
    scores = [i % 20 < passes[i // 20] or (ERROR if i % 2 else False) for i in range(80)]
    add_results(ws, scores, each=lambda i: {"metadata": {"topic": i // 20}})
    tables = ([[k, 20 - k], [57 - k, 3 + k]] for k in passes)
    p_values = [stats.fisher_exact(table, alternative="less").pvalue for table in tables]
    assert ws.results.slices().df()["q"].tolist() == approx(
        stats.false_discovery_control(p_values)[:1]
    )


def test_slices_take_one_metric(ws):
    for prompt in "ab":
        add_results(ws, [True], prompt=prompt)
    for searched in (ws.results, ws.results.compare()):
        with pytest.raises(ek.InputError, match="one column or metric"):
            searched.slices(["score"])


def test_noise_has_no_slices(ws):
    random = np.random.default_rng(0)
    traits = [dict(zip("abcde", row, strict=True)) for row in random.integers(6, size=(300, 5))]
    add_results(ws, (random.random(300) < 0.8).tolist(), each=lambda i: {"metadata": traits[i]})
    slices = ws.results.slices()
    assert repr(slices).endswith("Of 30 slices tested, none did worse than the rest beyond chance.")
    with pytest.raises(ek.NotFoundError):
        slices[0]


def test_logs_are_sliced_in_the_columns_direction(ws):
    add_logs(ws, [{"duration_ms": i % 7 + 50 * (i >= 75), "tokens_in": i} for i in range(100)])
    assert ws.logs.slices("duration_ms").names == ["input of 75 to 99 tokens"]


@pytest.mark.slow
def test_an_error_is_a_failed_try_and_too_few_repeats_are_missing(ws):
    add_results(ws, [[True, ERROR], [True, True], [False, False], True])
    table = ws.results.reliability().set_index("k")
    assert table.loc[1, "pass_at_k"] == ws.results.summary()["pass_rate"][0] == 2.5 / 4
    assert table.loc[2, ["pass_at_k", "pass_hat_k", "missing"]].tolist() == approx(
        [2 / 3, 1 / 3, 1]
    )
    assert ws.results.flaky()[["scenario", "errors"]].to_numpy().tolist() == [["case-0", 1]]


def test_reliability_needs_to_know_what_passes(ws):
    add_results(ws, [[0.5, 0.7]])
    with pytest.raises(ek.InputError, match="threshold="):
        ws.results.reliability("score")


def test_labels_against_expected(ws):
    expected = ["cat"] * 4 + ["dog"] * 2
    said = ["cat", "cat", "dog", ERROR, "dog", "fox"]
    add_results(ws, said, each=lambda i: {"expected": expected[i]})
    confusion = ws.results.confusion()
    assert list(confusion) == ["cat", "dog", "fox", "(error)"]
    assert confusion.to_numpy().tolist() == [[2, 1, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0]]

    table = ws.results.precision_recall().set_index("label")
    assert table["precision"].tolist() == [1, 0.5, 0]
    assert table["recall"].tolist() == approx([0.5, 0.5, np.nan], nan_ok=True)
    assert table["f1"].tolist() == approx([2 / 3, 0.5, 0])
    wilson = stats.binomtest(2, 4).proportion_ci(method="wilson")
    assert table.loc["cat", ["recall_low", "recall_high"]].tolist() == approx(list(wilson))


def test_outputs_can_be_the_labels_and_repeats_share_one_vote(ws):
    add_results(ws, [[True] * 3, True], expected="a", each=lambda i: {"output": "ab"[i]})
    assert ws.results.precision_recall().loc[0, ["n", "recall"]].tolist() == [2, 0.5]


def test_agreement_with_a_persons_labels(ws):
    ids = add_results(ws, [True] * 25 + [False] * 25 + [JUDGE_ERROR, True])
    ws.label(ids[:20] + ids[25:35] + ids[50:51], "human_ok", True)
    ws.label(ids[20:25] + ids[35:50], "human_ok", False)
    found = ws.results.agreement("score", "human_ok")
    assert (found.n, found.errors, found.accuracy, found.kappa) == approx((50, 1, 0.7, 0.4))
    assert found.confusion.loc[True].to_dict() == {False: 10, True: 20}
    table = found.df()
    assert ((table["low"] < table["value"]) & (table["value"] < table["high"])).all()
    assert "kappa" in found._repr_html_()


def test_copies_of_a_rated_result_do_not_narrow_agreement(ws):
    judge, person = [True] * 12 + [False] * 8, [True] * 10 + [False] * 10
    for name, copies in (("once", 1), ("thrice", 3)):
        scores = {"score": [[x] * copies for x in judge], "person": [[x] * copies for x in person]}
        add_results(ws, scores, execution=name)
    once, thrice = (
        ws.results.where(execution=name).agreement("score", "person").df()["low"].tolist()
        for name in ("once", "thrice")
    )
    assert thrice == approx(once, abs=0.02)


def test_scores_on_different_scales_are_only_correlated(ws):
    ids = add_results(ws, [1, 2, 3, 4, 5], definition=on_scale(1, 5))
    for row_id, score in zip(ids, [0, 20, 40, 60, 80], strict=True):
        ws.label(row_id, "human", score, scale=(0, 100))
    found = ws.results.agreement("score", "human")
    assert (found.pearson, found.accuracy, found.alpha) == (approx(1), None, None)


def test_calibration_removes_a_lenient_judges_bias(ws):
    random = np.random.default_rng(0)
    truth = random.random(1000) < 0.6
    judged = truth | (random.random(1000) < 0.3)
    ids = np.array(add_results(ws, judged.tolist(), prompt="labelled"))
    add_results(ws, [True] * 5, prompt="unlabelled")
    for value in (True, False):
        ws.label(ids[:150][truth[:150] == value].tolist(), "human_ok", value)

    table = ws.results.summary(calibrate={"score": "human_ok"}).set_index(["prompt", "metric"])
    row, alone = table.loc["labelled", "score"], table.loc["labelled", "human_ok"]
    y, f = truth[:150], judged[:150]
    weight = np.cov(y, f, ddof=0)[0, 1] / ((1 + 150 / 850) * judged.var())
    assert row["mean"] == approx(y.mean() + weight * (judged[150:].mean() - f.mean()))
    assert row["low"] < truth.mean() < row["high"] < row["uncalibrated"]
    assert row["high"] - row["low"] < alone["high"] - alone["low"]
    assert row["labelled"] == 150
    assert pd.isna(table.loc["unlabelled", "score"]["mean"])


def test_the_frontier_holds_the_variants_that_no_other_beats(ws):
    variants = {
        "best": ([True] * 9 + [False], 5, 900),
        "cheap": ([True] * 5 + [False] * 5, 1, 500),
        "fast": ([True] * 5 + [False] * 5, 2, 100),
        "beaten": ([True] * 5 + [False] * 5, 2, 600),
        "crashes": ([True] * 2 + [ERROR] * 8, 5, 900),
        "unpriced": ([True] * 5 + [False] * 5, None, 100),
    }
    for model, (scores, cost, duration) in variants.items():
        add_results(ws, scores, model=model, cost=cost, duration_ms=duration)
    table = ws.results.tradeoffs().set_index("model")
    assert set(table.index[table["frontier"]]) == {"best", "cheap", "fast"}
    assert table.loc["crashes", ["score", "errors"]].tolist() == [0.2, 8]


def answers_nine_in_ten(input):
    if input % 10 == 0:
        raise TimeoutError
    return "yes"


@pytest.mark.slow
def test_failures_outside_the_scored_sample_do_not_sink_a_pass_rate(ws):
    cases = [{"scenario": f"q{i:02}", "input": i, "expected": "yes"} for i in range(100)]
    for name in ("sampled", "unscored", "answered"):
        ws.execution(name).run(cases, target=answers_nine_in_ten)
    ws.results.where("scenario < 'q20'", execution="sampled").evaluate([ek.ExactMatch()])
    ws.results.where(execution="answered", error=None).evaluate([ek.ExactMatch()])

    table = ws.results.summary().set_index("execution")[["n", "missing", "errors", "pass_rate"]]
    assert table.loc["sampled"].tolist() == approx([18, 80, 2, 0.9])
    assert table.loc["answered"].tolist() == approx([90, 0, 10, 0.9])
    assert table.loc["unscored"].tolist() == approx([0, 100, 0, np.nan], nan_ok=True)
    assert ws.results.reliability()["pass_at_k"].tolist() == approx([0.9, 0.9])
    assert ws.results.tradeoffs()["exact_match"].tolist() == approx([0.9, 0.9, np.nan], nan_ok=True)
    assert ws.results.compare(baseline="answered", candidates="sampled").df()["errors"][0] == 10


def test_an_import_without_a_metric_has_no_pass_rate_on_it(ws):
    add_results(ws, [True, None, ERROR], execution="scored")
    add_results(ws, [None, None, ERROR], execution="unscored")
    assert ws.results.summary()["pass_rate"].tolist() == approx([0.5, np.nan], nan_ok=True)


def test_one_bad_cluster_is_no_finding_about_its_topic(ws):
    def traits(i):
        return {"metadata": {"document": i // 20, "topic": i // 40}}

    add_results(ws, [True] * 200, each=traits, execution="old")
    add_results(ws, [i >= 20 for i in range(200)], each=traits, execution="new")
    assert "topic = 0" in ws.results.compare(baseline="old").slices().names
    assert ws.results.compare(baseline="old", cluster="document").slices().names == []


def test_white_space_around_an_answer_makes_no_new_class(ws):
    add_results(
        ws, [True] * 4, each=lambda i: {"expected": "ab"[i % 2], "output": "aaab"[i] + "\n"}
    )
    assert ws.results.confusion().to_numpy().tolist() == [[2, 0], [1, 1]]


def test_slices_and_confusion_do_not_pool_two_texts_of_a_prompt(ws):
    for text in "12":
        add_results(ws, [True], execution=text, prompt="p", prompt_version=text, expected="a")
    for read in (ws.results.slices, ws.results.confusion):
        with pytest.raises(ek.InputError, match="two different texts of the prompt 'p'"):
            read()


def test_a_slice_is_not_blamed_for_the_weaker_variant_that_ran_it(ws):
    def topic(i):
        return {"metadata": {"topic": i // 20}}

    add_results(ws, [True] * 40, each=topic, model="strong")
    add_results(ws, [False] * 20, each=topic, model="weak")
    with pytest.raises(ek.InputError, match=r"on different cases.*where\(model=\.\.\.\)"):
        ws.results.slices()
    table = ws.results.summary(by="topic")[["topic", "model", "mean"]]
    assert table.to_numpy().tolist() == [["0", "strong", 1], ["0", "weak", 0], ["1", "strong", 1]]

    add_results(ws, [False] * 19, each=topic, model="weak", first=20)
    assert ws.results.slices().names == []


def test_a_model_does_not_take_the_frontier_by_failing_most_calls(ws):
    answered = add_logs(ws, [{}] * 10, model="steady", cost=2.0)
    answered += add_logs(ws, [{}] * 2, model="failing", cost=1.0)
    add_logs(ws, [{}] * 8, model="failing", success=False)
    ws.logs.where(id=answered).evaluate([ek.Sql("fine", "true")])
    assert ws.logs.tradeoffs()["frontier"].all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["errors", "n"])
def test_names_of_a_tables_own_columns_are_kept_apart(ws, name):
    add_results(ws, {name: [3, 5]}, model="m", cost=1.0, metadata={"mean": "x"})
    assert ws.results.tradeoffs()[f"metric_{name}"].tolist() == [4]
    assert ws.results.plot.frontier().data[1].y == (4,)
    with pytest.raises(ek.InputError, match=r"write 'metadata\.mean'"):
        ws.results.plot.scores(by="mean")
    assert ws.results.summary(by="metadata.mean")["mean"].tolist() == [4]
