"""Rows that belong together, answers that only look like repeats, and thumbs that few give."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pytest import approx

import evalkit as ek
from tests.support.openai_server import OpenAIServer
from tests.support.results import add_logs, add_results, on_scale

ENDS = ["low", "high"]


def robust_interval(values, clusters):
    fit = sm.OLS(np.asarray(values, float), np.ones(len(values)))
    groups = {"groups": pd.factorize(pd.Series(clusters))[0]}
    return fit.fit(cov_type="cluster", cov_kwds=groups, use_t=True).conf_int()[0]


def conversations(random, count, rate=0.7):
    """A thumb for each conversation, on each of its calls."""
    sizes = random.geometric(1 / 5, count)
    ups = np.repeat(random.random(count) < rate, sizes)
    return list(zip(np.repeat(np.arange(count), sizes).tolist(), ups.tolist(), strict=True))


def test_real_conversations_have_intervals_no_narrower_than_statsmodels(ws, shared):
    lines = (shared / "checkmate" / "conversations.jsonl").read_text().splitlines()
    turns = pd.DataFrame(
        {
            "model": one["model"],
            "session_id": str(one["conversation"]),
            "score": turn["helpfulness"],
        }
        for one in map(json.loads, lines)
        for turn in one["turns"]
    )
    ids = np.array(add_logs(ws, turns[["model", "session_id"]].to_dict("records")))
    for score in range(7):
        ws.label(ids[turns["score"] == score].tolist(), "helpful", score, scale=(0, 6))
    table = ws.logs.summary().set_index("model")
    assert table["n"].tolist() == [94, 76, 91]
    assert table["clusters"].tolist() == [27, 27, 23]
    assert table["mean"].tolist() == approx([3.8191, 4.3421, 2.7363], abs=1e-4)
    for model, own in turns.groupby("model"):
        low, high = robust_interval(own["score"], own["session_id"])
        assert table["low"][model] <= low < high <= table["high"][model]
        assert table["high"][model] - table["low"][model] < 1.35 * (high - low)


@pytest.mark.slow
@pytest.mark.parametrize(
    "link",
    [
        lambda i: {"session_id": f"s{i}", "event_id": "shared by chance" if i < 2 else None},
        lambda i: {"event_id": f"e{i}"},
        lambda i: {"metadata": {"conversationId": i}},
        lambda i: {"session_id": f"s{i}"} if i % 2 else {"event_id": f"e{i}"},
    ],
)
def test_calls_of_one_conversation_widen_the_interval_and_nothing_else(ws, link):
    calls = conversations(np.random.default_rng(0), 60)
    add_logs(ws, [{"feedback": 1 if up else -1, **link(i)} for i, up in calls])
    row = ws.logs.summary(metrics="thumbs_up").iloc[0]
    ids, ups = zip(*calls, strict=True)
    assert row[["n", "clusters", "mean"]].tolist() == approx([len(calls), 60, np.mean(ups)])
    low, high = robust_interval(ups, ids)
    assert row["low"] <= low < high <= row["high"] < row["low"] + 1.3 * (high - low)
    assert "60 independent clusters" in ws.logs.plot.scores(metrics="thumbs_up").data[0].hovertext


def test_rows_without_a_session_stand_alone_and_equal_clusters_match_statsmodels(ws):
    values = np.repeat([1.0, 2, 3, 4, 5, 6, 7, 8, 9], 4) + np.tile([-0.5, 0, 0, 0.5], 9)
    rows = [{"cost": value, "session_id": f"s{i // 4}"} for i, value in enumerate(values)]
    add_logs(ws, rows, model="together")
    add_logs(ws, [{"cost": value, "session_id": None} for value in values], model="alone")
    table = ws.logs.summary(metrics="cost").set_index("model")
    assert table["clusters"].tolist() == [36, 9]
    assert table.loc["alone", ENDS].tolist() == approx(robust_interval(values, range(36)))
    assert table.loc["together", ENDS].tolist() == approx(
        robust_interval(values, np.arange(36) // 4)
    )


def test_a_few_long_conversations_that_all_went_well_prove_little(ws):
    add_logs(ws, [{"feedback": 1, "session_id": f"s{i % 5}"} for i in range(500)])
    assert ws.logs.summary(metrics="thumbs_up")["low"][0] < 0.6


def test_one_conversation_on_each_side_gives_no_verdict(ws):
    add_logs(ws, [{"feedback": 1}] * 50, model="a", session_id="first")
    add_logs(ws, [{"feedback": -1}] * 50, model="b", session_id="second")
    change = ws.logs.compare(metrics="thumbs_up")
    assert change.df()["verdict"].tolist() == ["unclear"]
    assert "1 independent session against 1" in change.sentences()[0]


@pytest.mark.slow
@pytest.mark.parametrize(("documents", "clusters"), [(20, True), (4, False), (200, False)])
def test_a_sample_of_contexts_is_clustered_and_a_handful_is_not(ws, documents, clusters):
    def context(case):
        return {"context": f"document {case * documents // 200}"}

    add_results(ws, [True] * 200, each=context, execution="old")
    add_results(ws, [case >= 20 for case in range(200)], each=context, execution="new")
    table = ws.results.compare().df()
    assert table[["n", "diff"]].values.tolist() == [[200, approx(-0.1)]]
    assert ("clusters" in table) == clusters
    assert table["verdict"][0] == ("unclear" if clusters else "worse")
    assert ("clusters" in ws.results.summary()) == clusters
    new = ws.results.where(execution="new")
    assert new.reliability()["pass_at_k_low"][0] == approx(new.summary()["low"][0])


@pytest.mark.parametrize("options", [{}, {"cluster": "context"}])
def test_a_loss_on_every_document_is_found(ws, options):
    def context(case):
        return {"context": f"document {case // 10}"}

    add_results(ws, [case % 10 < 7 for case in range(200)], each=context, execution="old")
    add_results(ws, [case % 10 < 6 for case in range(200)], each=context, execution="new")
    assert ws.results.compare(**options).df()["verdict"].tolist() == ["worse"]


def test_slices_of_logs_count_conversations(ws):
    def add(app, bad):
        rows = [
            {"feedback": -1 if (i < bad or i % 7 == 0) else 1, "session_id": f"{app}{i}"}
            | {"metadata": {"app": app, "team": "night" if i < bad else f"day {i % 2}"}}
            for i in range(100)
            for _ in range(8)
        ]
        add_logs(ws, rows)
        return ws.logs.where(app=app).slices("thumbs_up").df()

    assert add("two sessions", 2).empty
    found = add("twenty", 20).iloc[0]
    assert found[["slice", "n", "clusters"]].tolist() == ["team = night", 160, 20]
    assert found["rest"] == approx(1 - 12 / 80)


@pytest.mark.slow
def test_replayed_answers_are_one_observation_and_are_named(ws):
    answers = iter(["yes", "no"] * 100)
    cases = [{"input": f"q{i}", "expected": "yes"} for i in range(6)]
    with OpenAIServer(lambda request: next(answers)) as server:
        for name, cache in [("first", True), ("second", True), ("third", True), ("anew", False)]:
            build = ws.execution(name, [ek.ExactMatch()], cache=cache)
            build.run(cases, models=[server.model("m")], concurrency=1)
    assert ws.results.reliability(by="model")["k"].tolist() == [1, 2]
    assert ws.results.where(execution=["second", "third"]).reliability(by="model")["k"].max() == 1
    assert ws.results.summary(by="model")[["n", "replays"]].values.tolist() == [[6, 12]]
    replayed, _, anew = ws.results.compare(by="execution").sentences()
    assert "6 answers replayed from the cache and not asked again, against 0" in replayed
    assert "cache" not in anew


def test_retries_that_only_failures_got_are_left_out(ws):
    retried = [[False, True, True]] * 10 + [[True]] * 30
    add_results(ws, {"ok": retried, "fine": retried}, model="retried")
    add_results(ws, [[False, True, True], [True, True, True], [True], [False]] * 10, model="uneven")
    retrying = ws.results.where(model="retried")
    assert retrying.summary()[["mean", "retries"]].values.tolist() == [[0.75, 20]] * 2
    assert retrying.reliability("ok")[["k", "pass_at_k"]].values.tolist() == [[1, 0.75]]
    assert ws.results.where(model="uneven").summary()["mean"].tolist() == approx([2 / 3])


def test_a_later_execution_of_only_the_failures_does_not_raise_the_mean(ws):
    add_results(ws, [False] * 10 + [True] * 30, execution="all", model="m")
    add_results(ws, [True] * 10, execution="again", model="m")
    assert ws.results.summary(by="model")["mean"].tolist() == [0.75]


def test_answers_that_were_cut_off_are_scored_and_counted(ws):
    def ending(case):
        return {"finish_reason": ["length", "content_filter", "stop", None][case % 4]}

    add_results(ws, [True] * 8, execution="old")
    add_results(ws, [True] * 8, execution="new", each=ending)
    add_results(ws, [None], execution="new", first=8, finish_reason="length", error="Cut off")
    table = ws.results.summary().set_index("execution")
    assert table.loc["new", ["n", "errors", "cut_off"]].tolist() == [8, 1, 4]
    assert "4 answers cut off against 0" in ws.results.compare().sentences()[0]
    assert "cut_off" not in ws.results.where(execution="old").summary()
    add_logs(ws, [ending(call) | {"cost": 1.0} for call in range(8)])
    assert ws.logs.summary(metrics="cost")["cut_off"].tolist() == [4]


@pytest.mark.parametrize(("ups", "downs", "verdict"), [(160, 200, "unclear"), (220, 280, "worse")])
def test_thumbs_give_no_verdict_that_a_change_of_raters_could_explain(ws, ups, downs, verdict):
    for model, (up, down) in {"old": (400, 100), "new": (ups, downs)}.items():
        thumbs = [1] * up + [-1] * down + [None] * (5000 - up - down)
        add_logs(ws, [{"feedback": thumb} for thumb in thumbs], model=model)
    change = ws.logs.compare(baseline="old", metrics="thumbs_up")
    assert change.df()["verdict"].tolist() == [verdict]
    assert f"{(ups + downs) / 50:.1f}% of rows rated against 10.0%" in change.sentences()[0]
    assert ws.logs.summary(metrics="thumbs_up")["response_rate"].tolist() == [
        (ups + downs) / 5000,
        0.1,
    ]


def test_a_variant_picked_from_many_is_judged_as_one_of_many(ws):
    add_results(ws, [False] * 10 + [True] * 30, model="base")
    for rival in range(20):
        fixed = 7 if rival == 3 else 0
        add_results(ws, [case < fixed or case >= 10 for case in range(40)], model=f"m{rival}")
    alone = ws.results.where(model=["base", "m3"]).compare().df().iloc[0]
    picked = ws.results.compare(baseline="base", candidates="m3").df().iloc[0]
    assert (alone["verdict"], picked["verdict"]) == ("better", "unclear")
    assert picked["p"] == approx(20 * alone["p"])
    assert set(ws.results.compare(baseline="m3").df()["verdict"]) == {"unclear"}


def test_the_newest_build_is_not_taken_for_a_pick(ws):
    for build in range(6):
        add_results(ws, [case >= 7 or build == 5 for case in range(40)], execution=f"b{build}")
    assert ws.results.compare(baseline="b0", candidates="b5").level == 0.95


def test_an_unclear_mean_says_when_most_cases_fell(ws):
    add_results(ws, [4] * 30, definition=on_scale(1, 5), execution="old")
    add_results(ws, [3] * 8 + [4] * 22, definition=on_scale(1, 5), execution="new")
    add_results(ws, [[3, 4]] * 8 + [[4, 4]] * 22, definition=on_scale(1, 5), execution="twice")
    said = ws.results.where(execution=["old", "new"]).compare().sentences()[0]
    assert "not clearly different" in said
    assert "Still, clearly more cases fell than rose" in said
    assert "Still" not in ws.results.where(execution=["old", "twice"]).compare().sentences()[0]


@pytest.mark.slow
def test_tradeoffs_use_shared_cases_and_trends_mark_a_change_of_cases(ws):
    add_results(ws, [True] * 10 + [False] * 30, execution="big", cost=2.0)
    add_results(ws, [True] * 8 + [False] * 2, execution="small", cost=1.0)
    table = ws.results.tradeoffs()
    assert table[["score", "left_out", "frontier"]].values.tolist() == [
        [1, 30, True],
        [0.8, 0, True],
    ]
    figure = ws.results.plot.trend()
    assert "cases changed" in figure.layout.title.subtitle.text
    assert [shape.x0 for shape in figure.layout.shapes] == [0.5]

    add_results(ws, [True] * 5, execution="elsewhere", cost=0.5, first=100)
    assert ws.results.tradeoffs()[["case_set", "frontier"]].values.tolist() == [
        [1, True],
        [2, True],
        [3, True],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [(60, 0), (50, 10), (50, 50)])
def test_labels_chosen_by_the_judges_verdict_are_weighed_by_it(ws, chosen):
    # The judge fails 400 rows, of which 60% are bad. Of the 1,600 that it passes, 10% are.
    ids = add_results(ws, {"judged": [False] * 400 + [True] * 1600})
    failed, passed = ids[: chosen[0]], ids[400 : 400 + chosen[1]]
    bad = [*failed[: len(failed) * 6 // 10], *passed[: len(passed) // 10]]
    ws.label(bad, "human", False, reason="It is wrong.")
    ws.label([each for each in [*failed, *passed] if each not in bad], "human", True)

    row = ws.results.summary(metrics="judged", calibrate={"judged": "human"}).iloc[0]
    found = ws.results.agreement("judged", "human")
    table = found.df().set_index("statistic")
    truth = {"caught": 0.6, "wrongly_failed": 0.1, "accuracy": 0.84, "kappa": 0.5}
    assert table.index.tolist() == list(truth)
    assert all(table["low"][name] <= value <= table["high"][name] for name, value in truth.items())
    assert row["low"] < 0.8 < row["high"]
    if passed:
        assert row["mean"] == approx(0.8)
        assert table["value"].to_dict() == approx(truth)
        assert "caught 60.0%" in str(found)
    else:
        assert row["high"] - row["low"] > 0.8
        assert found.caught is None
    differing = found.disagreements()
    assert len(differing) == len(failed) * 4 // 10 + len(passed) // 10
    assert (differing["judged"] != differing["human"]).all()
    assert set(differing["human_reason"][~differing["human"]]) <= {"It is wrong."}


def test_labels_on_the_lowest_scores_do_not_sink_a_calibrated_mean(ws):
    random = np.random.default_rng(0)
    truth = random.uniform(0.2, 0.8, 1000)
    judged = np.sort(truth) ** 2
    ids = add_results(ws, {"judged": judged.tolist()}, definition=on_scale(0, 1))
    rows = [
        {"row_id": ids[i], "row_table": "results", "metric": "human", "value": judged[i] ** 0.5}
        | on_scale(0, 1, evaluator="human")
        for i in {*range(80), *range(5, 1000, 20)}
    ]
    ws._store.append(metrics=rows)
    row = ws.results.summary(metrics="judged", calibrate={"judged": "human"}).iloc[0]
    assert row["mean"] == approx(truth.mean(), abs=0.005)
    assert row["low"] < truth.mean() < row["high"] < row["low"] + 0.12
    shown = ws.results.agreement("judged", "human").df()["statistic"].tolist()
    assert shown == ["alpha", "pearson", "spearman", "kendall"]


def test_steps_are_clustered_by_session_and_sessions_stand_alone(ws):
    with ws.capture():
        for i in range(30):
            with ek.log_context(session_id=f"s{i // 3}"), ek.step("ab"[i % 2], kind="tool") as step:
                step.output = "y" * i
    add_logs(ws, [{"session_id": f"s{i // 3}", "feedback": 1} for i in range(30)])
    steps = ws.steps.evaluate([ek.MaxLength(15)])
    assert steps.compare().df()[["variant", "n", "clusters"]].values.tolist() == [["b", 15, 10]]
    assert steps.tradeoffs()["cost"].isna().all()
    assert "clusters" not in ws.sessions.summary(metrics="thumbs_up")
    with pytest.raises(ek.InputError, match="what to compare these sessions by"):
        ws.sessions.compare()
