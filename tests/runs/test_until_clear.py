import asyncio
import random

import pytest

import evalkit as ek
from tests.support.running import questions


def app_with(rates, crash=()):
    """A target that is right, for each model, on a share of cases that the seed fixes."""

    async def app(input, model):
        luck = random.Random(f"{input}{model}").random()
        await asyncio.sleep(0.004 * (luck > 0.5))  # Wrong answers come late.
        if luck >= rates[model] and model in crash:
            raise RuntimeError("too hard")
        return input.upper() if luck < rates[model] else "wrong"

    return app


def run(build, rates, count=300, crash=(), **options):
    target = app_with(rates, crash)
    return build.run(
        questions(count), target=target, models=list(rates), until_clear=True, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new", "verdict"), [(0.5, 0.9, "better"), (0.9, 0.5, "worse")])
def test_it_stops_early_and_a_later_comparison_agrees(ws, build, capsys, old, new, verdict):
    results = run(build, {"old": old, "new": new}, repeats=2).df()

    cases = set(results["scenario"])
    assert 10 <= len(cases) < 120
    assert len(results) == 4 * len(cases)
    assert max(cases) > "c200"  # Shuffled.
    assert f"Clear on exact_match after {len(cases)} of 300" in capsys.readouterr().out
    change = ek.open(ws.path).results.compare().df()
    assert change[["variant", "verdict", "unpaired"]].values.tolist() == [["new", verdict, 0]]
    assert ws.executions[["state", "not_run"]].values.tolist() == [["completed", 0]]


def test_the_stored_run_keeps_the_wider_interval(ws, build):
    rates = {"old": 0.5, "new": 0.9}
    stopped = run(build, rates)
    names = set(stopped.df()["scenario"])
    ran = [case for case in questions(300) if case["scenario"] in names]
    fixed = ws.execution("fixed", [ek.ExactMatch()]).run(ran, target=app_with(rates), models=rates)
    wide, narrow = (results.compare().df().iloc[0] for results in (stopped, fixed))
    assert wide["diff"] == pytest.approx(narrow["diff"])
    assert wide["low"] < narrow["low"] - 0.03


def test_equal_variants_run_to_the_end_however_late_their_failures_come(build):
    assert len(run(build, {"old": 0.6, "new": 0.6}, count=150)) == 300


def test_crashing_on_the_hard_cases_settles_nothing(build):
    assert len(run(build, {"old": 0.5, "new": 0.5}, count=150, crash=["new"])) == 300


def test_every_candidate_must_be_clear(build):
    assert len(run(build, {"old": 0.3, "great": 1, "same": 0.3}, count=100)) == 300


def test_the_seed_alone_fixes_the_order(build):
    def order(cases, seed):
        seen = []
        options = {"models": ["a", "b"], "until_clear": True, "seed": seed}
        build.run(cases, target=lambda scenario, model: seen.append(scenario) or "x", **options)
        return seen

    assert order(questions(8), 0) == order(questions(8)[::-1], 0) != order(questions(8), 1)


def test_a_metric_with_no_scale_is_refused_at_the_first_result(ws):
    length = ek.evaluator(lambda output: len(output), name="length")
    with pytest.raises(ek.InputError, match="pass/fail or has a scale"):
        run(ws.execution("build", [length]), {"old": 0.5, "new": 0.9})
    assert len(ws.history) <= 16


@pytest.mark.slow
@pytest.mark.parametrize(("unsafe", "verdict"), [(0.1, "worse"), (0, "unclear")])
def test_it_goes_on_while_another_metric_could_hide_a_loss(ws, unsafe, verdict):
    def app(input, model):
        return [model == "new" or input % 2, model == "old" or input % 100 >= 100 * unsafe]

    right = ek.evaluator(lambda output: bool(output[0]), name="right")
    safe = ek.evaluator(lambda output: output[1], name="safe")
    cases = [{"input": number} for number in range(400)]
    build = ws.execution("build", [right, safe])
    table = build.run(cases, target=app, models=["old", "new"], until_clear=True).compare().df()
    assert table["verdict"].tolist() == ["better", verdict]
    assert table["n"][0] < 300
    assert verdict == "worse" or table["low"][1] > -0.02


def test_a_gain_on_a_few_documents_does_not_stop_it(build):
    cases = [case | {"context": f"d{i % 10}"} for i, case in enumerate(questions(200))]

    def app(input, context, model):
        return input.upper() if model == "new" or context > "d2" else "wrong"

    assert len(build.run(cases, target=app, models=["old", "new"], until_clear=True)) == 400
