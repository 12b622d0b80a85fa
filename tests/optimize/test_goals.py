"""Weights, guards, caps and errors."""

import pytest

import evalkit as ek
from tests.support import quiz
from tests.support.openai_server import Answer

pytestmark = pytest.mark.filterwarnings("ignore:Too few test cases")

SETS = {"train": quiz.cases(20), "validation": quiz.cases(60, 100), "test": quiz.cases(60, 200)}


def offering(*systems):
    """A proposer that goes through a list."""
    left = list(systems)
    return lambda prompt, failures: prompt.replace(system=left.pop(0)) if left else prompt


def test_metrics_are_rescaled_turned_the_right_way_and_weighted(ws):
    @ek.evaluator(scale=(1, 5), higher_is_better=False)
    def harm(output):
        return 2 if output == "right" else 5

    evaluators = [ek.ExactMatch(), harm]
    found = quiz.optimize(ws, evaluators=evaluators, weights={"harm": 3}, max_calls=600, **SETS)

    right = (1 + 3 * 0.75) / 4
    assert (found.gain.baseline_mean, found.gain.mean) == pytest.approx((right / 4, right))
    row = found.metrics.set_index("metric").loc["harm"]
    assert (row["diff"], row["verdict"]) == (-2.25, "better")


@pytest.mark.slow
def test_a_number_with_no_scale_must_be_given_one_or_no_weight(ws):
    def length(output):
        return len(output)

    with pytest.raises(ek.InputError, match="'length' gave 5, but has no scale"):
        quiz.optimize(ws, evaluators=[ek.ExactMatch(), length])
    found = quiz.optimize(ws, evaluators=[ek.ExactMatch(), length], weights={"length": 0})
    assert found.gain.mean == 1


def test_cases_to_which_no_metric_applies_are_left_out(ws):
    def right(input, output):
        return None if input.startswith("easy") else output == "right"

    gain = quiz.optimize(ws, evaluators=[right], **SETS).gain

    assert (gain.n, gain.baseline_mean, gain.mean) == (45, 0, 1)


@pytest.mark.parametrize("cases", [20, 2000])
def test_an_evaluator_that_never_gives_a_score_is_an_error(ws, cases):
    def forgetful(output):
        pass

    with pytest.raises(ek.InputError, match="No evaluator gave a score"):
        quiz.optimize(ws, evaluators=[forgetful], train=quiz.cases(cases))
    assert ws.optimizations["quiz"].runs < 60


def rude_on(scenarios):
    def target(input, scenario, prompt):
        rude = "Rude" in prompt.system and scenario in scenarios
        return ek.Output(quiz.answer(input, prompt), metadata={"rude": rude})

    return target


def polite(metadata) -> bool:
    return not metadata["rude"]


@pytest.mark.slow
def test_a_guard_bars_the_highest_score(ws):
    settings = {"evaluators": [ek.ExactMatch(), polite], "target": rude_on({"q107"}), **SETS}
    systems = ("Rude bees cats dogs", "bees")

    free = quiz.optimize(ws, "free", proposer=offering(*systems), **settings)
    guarded = quiz.optimize(ws, proposer=offering(*systems), guards=["polite"], **settings)

    assert (free.best.system, guarded.best.system) == systems
    assert list(guarded.candidates["status"]) == ["baseline", "barred", "best"]


def test_a_guard_that_breaks_only_in_the_test_withholds_the_verdict_and_promotion(ws):
    found = quiz.optimize(
        ws,
        evaluators=[ek.ExactMatch(), polite],
        target=rude_on({f"q{n}" for n in range(200, 215)}),
        proposer=offering("Rude bees cats dogs"),
        guards="polite",
        **SETS,
    )

    assert found.gain.low > 0 and found.gain.verdict == "unclear"
    with pytest.raises(ek.CheckError, match="polite is worse"):
        found.promote()
    assert not ws.prompts
    assert found.promote(force=True) == ws.prompts["quiz"]


@pytest.mark.slow
def test_a_cap_on_cost_bars_a_better_model_and_a_goal_picks_the_cheaper_of_equals(ws, server):
    server.script = lambda request: quiz.script(request) if request.model == "weak" else "right"
    weak, fair, dear = (
        server.model(name, price=ek.Price(input=price, output=0))
        for name, price in {"weak": 1, "fair": 2, "dear": 1000}.items()
    )
    settings = {"proposer": None, "train": quiz.cases(60)}

    capped = quiz.optimize(ws, "a", model=[weak, dear], caps={"cost": 1e-3}, **settings)
    rescued = quiz.optimize(ws, "b", model=[dear, weak], caps={"cost": 1e-3}, **settings)
    evaluators = [ek.ExactMatch(), ek.Cost()]
    thrifty = quiz.optimize(ws, "c", model=[dear, weak, fair], evaluators=evaluators, **settings)

    assert [found.best_model.name for found in (capped, rescued, thrifty)] == [
        "weak",
        "weak",
        "fair",
    ]
    assert "over its cap" in capped.candidates["breach"][1]
    assert thrifty.metrics.set_index("metric").loc["cost", "diff"] < 0


@pytest.mark.slow
def test_latency_can_be_capped(ws, server):
    server.script = lambda r: Answer(quiz.script(r), delay=0.4 * ("Slow" in r.system))
    proposer = offering("Slow bees cats dogs", "bees")

    found = quiz.optimize(
        ws, model=server.model(), proposer=proposer, caps={"duration_ms": 390}, train=quiz.cases(60)
    )

    assert found.best.system == "bees"


def test_an_unknown_cost_is_not_taken_as_free(ws, server):
    with pytest.raises(ek.InputError, match="no known price"):
        quiz.optimize(ws, model=server.model("homemade"), caps={"cost": 1})
    with pytest.raises(ek.InputError, match="is unknown"):
        quiz.optimize(ws, weights={"cost": 1})
    assert not server.requests


@pytest.mark.slow
@pytest.mark.parametrize("crashing", ["target", "evaluator"])
def test_a_candidate_does_not_win_by_crashing_on_hard_cases(ws, crashing):
    def target(input, prompt):
        if "Crash" in prompt.system and not input.startswith("bees"):
            return 1 / 0 if crashing == "target" else None
        return quiz.answer(input, prompt)

    def right(output):
        return output.startswith("right")

    baseline = quiz.BASELINE.replace(system="cats")
    found = quiz.optimize(
        ws, prompt=baseline, target=target, evaluators=[right], proposer=offering("Crash bees")
    )

    crasher = found.candidates.iloc[1]
    assert (found.status, found.best) == ("completed", baseline)
    assert crasher["right"] == 1 and crasher["errors"] > 0 and crasher["observed"] < 0.5


def test_a_guard_with_no_scale_is_not_kept_by_crashing(ws):
    def target(input, prompt):
        if "cats" in prompt.system and input.startswith("easy"):
            raise ValueError("confused")
        return quiz.answer(input, prompt)

    def style(output) -> float:
        return 0.9

    found = quiz.optimize(
        ws,
        target=target,
        evaluators=[ek.ExactMatch(), style],
        weights={"style": 0.01},
        guards=["style"],
        proposer=offering("bees cats dogs"),
        **SETS,
    )

    assert found.candidates["breach"][1] == "style is worse than the baseline's"
    assert found.best == quiz.BASELINE
