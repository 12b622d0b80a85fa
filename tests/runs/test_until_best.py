import itertools
import math
import random

import pandas as pd
import pytest
from scipy import stats

import evalkit as ek
from tests.support.running import MODEL, questions


def is_right(input, model, rates):
    return random.Random(f"{input}{model}").random() < rates[model]


def race(build, rates, count=200, crash=(), **options):
    """Each model is right on its share of the cases. Some crash where they would be wrong."""

    async def app(input, model):
        if is_right(input, model, rates):
            return input.upper()
        if model in crash:
            raise RuntimeError("too hard")
        return "wrong"

    return build.run(questions(count), target=app, models=rates, **{"until_best": True} | options)


@pytest.mark.slow
def test_losers_are_dropped_and_do_not_read_as_partial(ws, build, capsys, tmp_path):
    results = race(build, {"poor": 0.1, "fair": 0.55, "good": 0.95})

    counts = results.df()["model"].value_counts()
    assert counts["poor"] < counts["fair"] == counts["good"] < 100
    assert f"{counts.sum()} of 600 results" in capsys.readouterr().out
    again = ek.open(ws.path)
    assert again.results.best().contenders == ["good"]
    assert "good is the best of 3 variants on exact_match" in repr(again.results.best())
    assert again.executions[["state", "not_run"]].values.tolist() == [["completed", 0]]
    change = again.results.compare()
    assert change.df()["unpaired"].tolist() == [0, 0]
    assert "poor was dropped from a race" in repr(change)
    assert not any("missing" in each for each in again.results.compare(baseline="good").problems())

    # The wider intervals go along with an export, and are absent from the same rows without it.
    plain, other = ek.open(tmp_path / "plain"), ek.open(tmp_path / "other")
    other.import_results(results.export(tmp_path / "race.parquet"))
    plain.import_results(results.df().drop(columns="run_details"))
    lows = [each.results.summary()["low"] for each in (again, other, plain)]
    assert lows[0].tolist() == lows[1].tolist()
    assert (lows[0] < lows[2]).all()


@pytest.mark.slow
def test_a_near_tie_runs_to_the_end_and_a_crash_is_a_loss(build):
    rates = {"a": 0.7, "b": 0.71, "crashes": 0.2}
    best = race(build, rates, crash=["crashes"]).best("exact_match")

    table = best.df().set_index("variant")
    assert sorted(best.contenders) == ["a", "b"]
    assert table["n"][["a", "b"]].tolist() == [200, 200]
    assert table["mean"]["a"] == sum(is_right(f"q{n}", "a", rates) for n in range(200)) / 200
    assert table["errors"]["crashes"] > 0.5 * table["n"]["crashes"]
    assert "No variant is clearly the best" in repr(best)


@pytest.mark.slow
def test_it_keeps_to_a_budget_and_goes_on_without_paying_twice(ws, build, server):
    rates = {"poor": 0.0, "fair": 0.75, "good": 0.95}
    server.script = lambda r: r.text.upper() if is_right(r.text, r.model, rates) else "wrong"
    price = ek.Price(0, per_call=0.01)
    options = {"models": [ek.Model(name, price=price) for name in rates], "until_best": True}

    partial = build.run(questions(200), budget_usd=0.755, **options)
    assert len(server.requests) == 75
    assert partial.summary().set_index("model")["not_run"]["poor"] == 0
    results = build.run(questions(200), resume=True, **options)
    assert len(server.requests) == len(results)
    assert results.best().contenders == ["good"]
    assert len(build.run(questions(200), **options)) == len(server.requests)


def test_a_named_metric_decides_in_its_own_direction(ws):
    @ek.evaluator(scale=(0, 5), higher_is_better=False)
    def length(output):
        return min(len(output), 5)

    build = ws.execution("build", [ek.ExactMatch(), length])
    results = race(build, {"long": 0.0, "short": 1.0}, until_best="length", repeats=2)
    assert (results.best().metric, results.best().contenders) == ("length", ["short"])
    assert len(results) < 400


def test_a_lead_on_a_few_documents_drops_nobody(build):
    cases = [case | {"context": f"document {n % 8}"} for n, case in enumerate(questions(160))]

    def app(input, context, model):
        return input.upper() if model == "new" or context[-1] > "1" else "wrong"

    results = build.run(cases, target=app, models=["old", "new"], until_best=True)
    assert (len(results), results.best().contenders) == (320, ["new", "old"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": [MODEL]}, "two models"),
        ({"until_best": "exact"}, "Did you mean 'exact_match'"),
        ({"until_clear": True}, "Choose one"),
    ],
)
def test_what_cannot_race_is_refused_before_any_call(build, server, options, message):
    with pytest.raises(ek.InputError, match=message):
        build.run(questions(20), **{"models": [MODEL, "gpt-4o"], "until_best": True} | options)
    assert not server.requests


def test_a_metric_with_no_scale_is_refused_after_one_round(ws):
    build = ws.execution("build", [ek.evaluator(lambda output: 1.5 * len(output), name="size")])
    with pytest.raises(ek.InputError, match="has a scale"):
        race(build, {"a": 0.5, "b": 0.5})
    assert len(ws.history) == 20


def test_best_of_imported_results(ws):
    # b fixes 8 of a's cases and breaks 2, which Bonett and Price's interval leaves open.
    right = {"a": range(2, 22), "b": range(4, 30), "c": range(3)}
    ws.import_results(
        pd.DataFrame(
            {"scenario": f"c{n}", "model": model, "input": f"q{n}", "output": "x"}
            | {"ok": n in cases, "cost": (1 + n % 3) * len(cases) / 1000}
            for model, cases in right.items()
            for n in range(30)
        ),
        metrics=["ok"],
    )
    table = ws.results.best("ok").df()
    assert table[["variant", "contender"]].values.tolist() == [["b", 1], ["a", 1], ["c", 0]]
    assert table["diff"].tolist() == pytest.approx([0, -6 / 30, -23 / 30])
    assert ws.results.best("cost").contenders == ["c"]
    assert ws.results.where(model="a").best().contenders == ["a"]
    with pytest.raises(ek.InputError, match="compare"):
        ws.logs.best("cost")


def test_tradeoffs_keep_every_case_that_the_leaders_of_a_race_ran(build):
    results = race(build, {"poor": 0.1, "a": 0.8, "b": 0.8}, count=60)
    by_hand = results.df().groupby("model")["exact_match"].agg(["mean", "size"])
    found = results.tradeoffs().set_index("model").loc[by_hand.index]
    assert found["n"].tolist() == by_hand["size"].tolist() != [60] * 3
    assert found["exact_match"].tolist() == pytest.approx(by_hand["mean"].tolist())


@pytest.mark.slow
def test_a_race_is_still_one_after_an_answer_is_corrected(ws, build):
    results = race(build, {"poor": 0.0, "fair": 0.55, "good": 0.95})
    kept = ws.cases.add("kept", questions(200)).edit(results.df()["scenario"][0], expected="wrong")
    rescored = kept.rescore(results, [ek.ExactMatch()])

    assert rescored.summary()["n"].tolist() == results.summary()["n"].tolist()
    assert rescored.tradeoffs()["n"].tolist() == results.summary()["n"].tolist()
    change = rescored.compare(baseline="good")
    assert "missing" not in str(change.problems())
    assert "repeats" not in repr(change)
    once = rescored.reliability()["pass_at_k_low"]
    assert once.tolist() == pytest.approx(rescored.summary()["low"].tolist())


def test_prompts_are_not_pooled_over_models_that_a_race_dropped_with_one(build):
    async def app(input, model, prompt):
        return "wrong" if (model, prompt.name) == ("a", "old") else input.upper()

    prompts = [ek.Prompt(name, user=name + "{input}") for name in ("old", "new")]
    results = build.run(
        questions(80), target=app, models=["a", "b"], prompts=prompts, until_best=True
    )
    with pytest.raises(ek.InputError, match="different mixes of model"):
        results.compare(baseline="old")


@pytest.mark.slow
def test_best_of_a_scored_sample_weighs_its_errors_as_a_summary_does(ws):
    rows = [
        {"model": model, "input": f"q{n}", "expected": "yes"}
        | ({"error": "Timeout"} if (model, n % 20) == ("a", 0) else {"output": "yes"})
        for model in "ab"
        for n in range(1000)
    ]
    ws.import_results(rows)
    ws.results.sample(200).evaluate([ek.ExactMatch()])
    best = ws.results.best()
    assert sorted(best.contenders) == ["a", "b"]
    mean = best.df().set_index("variant")["mean"]["a"]
    assert mean == ws.results.summary()["pass_rate"][0] > 0.85


@pytest.mark.slow
def test_what_people_correct_keeps_the_wider_intervals_of_a_race(ws, build, tmp_path):
    def app(input, model):
        return "yes" if is_right(input, model, {"a": 0.8, "b": 0.8}) else "no"

    cases = [{"input": f"q{n}", "expected": "yes"} for n in range(100)]
    results = build.run(cases, target=app, models=["a", "b"], until_best=True).where(model="a")
    right = results.df().set_index("id")["exact_match"].astype(bool)
    assert len(right) == 100

    def reach(n):
        """Robbins' normal mixture, tuned for 200 cases."""
        spread = n * (math.log(400) + math.log(1 + math.log(400))) / 200
        return math.sqrt((1 + 1 / spread) * math.log(400 * (1 + spread)))

    for row_id, value in right.items():
        ws.label(row_id, "all", value)
    level = 1 - 2 * stats.norm.sf(reach(100))
    wilson = pytest.approx(stats.binomtest(right.sum(), 100).proportion_ci(level, "wilson"))
    found = results.summary(metrics="exact_match", calibrate={"exact_match": "all"})
    assert tuple(found.loc[0, ["low", "high"]]) == wilson
    by_class = results.precision_recall(by="model").set_index("label")
    assert tuple(by_class.loc["yes", ["recall_low", "recall_high"]]) == wilson

    # Some rows at random, and some by the verdict: against the same rows of an ordinary run.
    chosen = {"random": [*right.index[right][:32], *right.index[~right][:8]]}
    chosen["failures"] = [*right.index[right][:25], *right.index[~right][:15]]
    plain = ek.open(tmp_path / "plain")
    plain.import_results(results.df().drop(columns=["all", "run_details"]), metrics=["exact_match"])
    for name, ids in chosen.items():
        for each, (n, row_id) in itertools.product((ws, plain), enumerate(ids)):
            each.label(row_id, name, bool(right[row_id]) and n % 3 > 0)
        wide, fixed = (
            rows.summary(metrics="exact_match", calibrate={"exact_match": name}).iloc[0]
            for rows in (results, plain.results)
        )
        assert wide["mean"] == pytest.approx(fixed["mean"])
        ratio = (wide["high"] - wide["low"]) / (fixed["high"] - fixed["low"])
        assert ratio == pytest.approx(reach(40) / stats.t.ppf(0.975, 35), rel=0.02)

    widths = []
    for each, rows in ((ws, results), (plain, plain.results)):
        queue = rows.label_queue("queued", n=40, guide="exact_match")
        for n, row_id in enumerate(queue.next(40)["id"]):
            each.label(row_id, "queued", bool(right[row_id]) and n % 3 > 0)
        ends = [table.iloc[-1] for table in (queue.df(), rows.summary(metrics="queued"))]
        widths += [end["high"] - end["low"] for end in ends]
    assert min(widths[:2]) > 1.25 * max(widths[2:])
