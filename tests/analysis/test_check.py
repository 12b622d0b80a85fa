import pytest

import evalkit as ek
from tests.support.results import ERROR, JUDGE_ERROR, add_results

GOOD = [True] * 30


def builds(ws, before, after, **options):
    add_results(ws, before, execution="main")
    add_results(ws, after, execution="branch")
    return ws.results.compare(baseline="main", **options)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (GOOD, [False] * 30, "branch is worse than main on score"),
        (GOOD, [ERROR, *GOOD[1:]], "errors in 1 of its 30 rows"),
        (GOOD, [ERROR] * 30, "errors in 30 of its 30 rows"),
        (GOOD, [JUDGE_ERROR, *GOOD[1:]], "errors on score"),
        ([JUDGE_ERROR] * 30, [JUDGE_ERROR] * 30, "errors on score"),
        (GOOD, GOOD[:28], "missing 2 of the cases"),
        (GOOD, [None, *GOOD[1:]], "missing score on 1 of the cases"),
        ({"score": GOOD, "safe": GOOD}, GOOD, "missing safe on 30"),
        ({"old": GOOD}, {"new": GOOD}, "Nothing was compared"),
        ([None], [None], "Nothing was compared"),
        (GOOD, [], "main is the only execution"),
        ([], [], "there are no rows"),
    ],
)
def test_check_fails(ws, before, after, cause):
    with pytest.raises(AssertionError, match=cause):
        builds(ws, before, after).check()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (GOOD, [False, *GOOD[1:]]),
        (GOOD, [*GOOD, True]),
        ([ERROR, *GOOD[1:]], GOOD),
        (GOOD, {"score": GOOD, "added": GOOD}),
    ],
    ids=["unclear", "a new case", "the baseline's error", "a new metric"],
)
def test_check_passes(ws, before, after):
    assert builds(ws, before, after).problems() == []


def test_labels_on_a_sample_of_the_baseline_do_not_fail_it_unless_asked_for(ws):
    ws.label(add_results(ws, GOOD, execution="main")[:5], "human_ok", True)
    add_results(ws, GOOD, execution="branch")
    ws.results.compare().check()
    with pytest.raises(AssertionError, match=r"Nothing was compared .* on human_ok"):
        ws.results.compare(metrics=["score", "human_ok"]).check()


def test_a_lone_variant_fails_under_its_own_name(ws):
    add_results(ws, GOOD, prompt="terse")
    with pytest.raises(AssertionError, match="terse is the only prompt"):
        ws.results.compare(baseline="terse").check()


def test_a_tolerance_demands_proof(ws):
    change = builds(ws, GOOD, GOOD)  # The interval is 1.96 * sqrt(2) / 32 = 0.087 each way.
    change.check(tolerance=0.09)
    for tolerance in (0.08, {"score": 0.08}):
        with pytest.raises(AssertionError, match=r"8 points in score .* -8\.66 to \+8\.66"):
            change.check(tolerance=tolerance)
    for mistake in (-1, 1, 2, "2%", {"scroe": 0.1}):
        with pytest.raises(ek.InputError):
            change.check(tolerance=mistake)


def test_a_tolerance_follows_the_metrics_direction(ws):
    for execution, cost in (("main", 5), ("branch", 1)):
        each = lambda i, cost=cost: {"cost": cost * (1 + i % 2)}  # noqa: E731
        add_results(ws, GOOD, execution=execution, each=each)
    ws.results.compare(metrics="cost").check(tolerance=0)


def test_a_partial_run_fails_even_where_its_variants_match(ws):
    def app(input, prompt):
        if input == 6:
            raise KeyboardInterrupt
        return input

    cases = [{"input": number, "expected": number} for number in range(10)]
    with pytest.raises(KeyboardInterrupt):
        ws.execution(evaluators=[ek.ExactMatch()]).run(
            cases, target=app, prompts=[ek.Prompt("a"), ek.Prompt("b")]
        )
    change = ws.results.compare()
    assert change.df()["not_run"].tolist() == [4]
    with pytest.raises(AssertionError, match="partial run"):
        change.check()


@pytest.mark.parametrize("stop_at", [0, 3])
def test_old_results_do_not_pass_for_a_rerun_that_did_not_finish(ws, stop_at):
    def run(execution, stop_at=None):
        def app(input):
            if input == stop_at:
                raise KeyboardInterrupt
            return input

        cases = [{"input": number, "expected": number} for number in range(6)]
        ws.execution(execution, evaluators=[ek.ExactMatch()]).run(cases, target=app)

    run("main")
    run("branch")
    with pytest.raises(KeyboardInterrupt):
        run("branch", stop_at)
    change = ws.results.compare(by="execution", baseline="main")
    assert "branch has a later run that did not finish" in str(change)
    with pytest.raises(AssertionError, match="later run that did not finish"):
        change.check()

    run("branch")
    ws.results.compare(by="execution", baseline="main").check()
