import numpy as np
import pytest
from scipy import stats

import evalkit as ek
from tests.support.results import ERROR, JUDGE_ERROR, add_results, on_scale

GOOD = [True] * 30


def builds(ws, before, after, **options):
    add_results(ws, before, execution="main")
    add_results(ws, after, execution="branch")
    return ws.results.compare(baseline="main", **options)


@pytest.mark.slow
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


@pytest.mark.slow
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


def graded(ws, before, after, **fields):
    add_results(ws, before, execution="main", definition=on_scale(1, 5, **fields))
    add_results(ws, after, execution="branch", definition=on_scale(1, 5, **fields))
    return ws.results.compare(baseline="main")


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_loss_that_the_interval_misses_fails_the_sign_flip_test(ws, higher_is_better):
    losses = np.array([1, 1, 1, 2, 1, 1, 1, -1, 1, 1] + [0] * 10)
    after = 3 - losses if higher_is_better else 3 + losses
    change = graded(ws, [3] * 20, after.tolist(), higher_is_better=higher_is_better)
    options = {"permutation_type": "samples", "alternative": "greater"}
    exact = stats.permutation_test([losses[:10]], np.sum, **options).pvalue
    assert change.df()["verdict"].tolist() == ["unclear"]
    [problem] = change.problems()
    assert "9 cases got worse and 1 better" in problem
    assert f"p = {exact:.2g})" in problem


@pytest.mark.parametrize(("broken", "fixed", "fails"), [(4, 0, True), (3, 0, False), (4, 1, False)])
def test_four_broken_cases_with_none_fixed_fail(ws, broken, fixed, fails):
    before, after = [*GOOD, *[False] * fixed], [case >= broken for case in range(30 + fixed)]
    assert bool(builds(ws, before, after).problems()) == fails


def test_one_try_against_many_of_flaky_cases_is_no_loss(ws):
    assert not builds(ws, [[True] + [False] * 9] * 8 + GOOD, [[False]] * 8 + GOOD).problems()


def test_a_pass_says_how_large_a_loss_it_could_not_rule_out(ws, capsys):
    change = builds(ws, GOOD, GOOD)
    change.check()
    assert "A loss of up to 8.66 points in score is not ruled out" in capsys.readouterr().out
    assert change.markdown().startswith("**Check passed.**\n\n- A loss of up to 8.66 points")
    assert change.markdown(tolerance=0.05).startswith(
        "**Check failed.**\n\n- A loss of more than 5"
    )


@pytest.mark.parametrize("failure", [ERROR, JUDGE_ERROR])
def test_max_errors_lets_a_share_through_but_never_as_passes(ws, failure):
    change = builds(ws, [True] * 200, [failure] + [True] * 199)
    assert not change.problems(max_errors=0.005, max_broken=0, at_least=0.995)
    assert "max_errors allows 0.4%" in change.problems(max_errors=0.004)[0]
    assert "0.995 for score's pass rate" in change.problems(max_errors=0.005, at_least=1)[0]


def test_max_broken_counts_cases_however_many_were_fixed(ws):
    change = builds(ws, [True] * 2 + [False] * 20, [False] * 2 + [True] * 20)
    assert not change.problems(max_broken=2)
    assert "broke 2 of the cases" in change.problems(max_broken=1)[0]


def test_a_score_breaks_when_it_falls_under_its_threshold(ws):
    cases = [{"input": number} for number in range(4)]
    grade = ek.evaluator(lambda output: output, name="grade", scale=(1, 5), threshold=3)
    for name, grades in {"main": [5, 5, 1, 1], "branch": [4, 2, 5, 5]}.items():
        ws.execution(name, [grade]).run(cases, target=lambda input, g=grades: g[input], label="app")
    change = ws.results.compare()
    assert not change.problems(max_broken=1, at_least=4)
    assert len(change.problems(max_broken=0, at_least={"grade": 4.1})) == 2


@pytest.mark.parametrize(
    "limit",
    [
        {"max_errors": 1},
        {"max_errors": "1%"},
        {"max_broken": 0.1},
        {"at_least": 90},
        {"at_least": {"scroe": 0.9}},
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(ws, limit):
    with pytest.raises(ek.InputError):
        builds(ws, GOOD, GOOD).check(**limit)


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False])
def test_a_corrected_expected_answer_is_left_out_and_named(ws, named):
    def run(execution, **edit):
        cases = [
            {"input": n, "expected": n} | ({"scenario": f"q{n}"} if named else {}) for n in range(5)
        ]
        cases[0] |= edit
        results = ws.execution(execution, [ek.ExactMatch()]).run(cases, target=lambda input: input)
        return results.df()["scenario"][0]

    first = run("main")
    run("corrected", expected=7)
    run("edited", expected=7, input=7)
    change = ws.results.compare(baseline="main", candidates="corrected")
    assert change.problems() == []
    assert change.df()[["n", "unpaired"]].values.tolist() == [[4, 0]]
    assert f"than main did: {first}." in " ".join(str(change).split())
    assert "missing 1 of" in ws.results.compare(baseline="main", candidates="edited").problems()[0]


def test_previous_is_the_last_execution_with_the_same_cases(ws):
    add_results(ws, GOOD, execution="night 9")
    assert "only execution" in ws.results.compare(baseline="previous").problems()[0]
    add_results(ws, GOOD, execution="night 10")
    add_results(ws, GOOD, execution="another suite", first=100)
    add_results(ws, [False] * 30, execution="night 11")
    change = ws.results.compare(by="execution", baseline="previous")
    assert (change.baseline, change.variants) == ("night 10", ["night 11"])
    assert ws.results.compare(baseline="previous", candidates="night 10").baseline == "night 9"

    add_results(ws, GOOD, execution="previous")
    assert ws.results.compare(baseline="previous", candidates="night 9").baseline == "previous"
