"""The splits, and a gain that comes from the test cases alone."""

import math
import random
import zlib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.case import Case
from evalkit.optimize.splits import split
from tests.support import quiz

SETS = {"train": quiz.cases(40), "validation": quiz.cases(40, 100), "test": quiz.cases(60, 200)}


def names(cases):
    return {case["scenario"] for case in cases}


def test_the_gain_is_the_paired_difference_on_the_test_cases(ws):
    found = quiz.optimize(ws, **SETS)

    assert all(topic in found.best.system for topic in ("bees", "cats", "dogs"))
    # Bonett and Price's interval for 45 cases mended and none broken, of 60.
    centre = 45 / 62
    reach = 1.959964 * math.sqrt((47 / 62 - centre**2) / 62)
    gain = found.gain
    assert (gain.diff, gain.n, gain.wins, gain.losses) == (0.75, 60, 45, 0)
    assert (gain.low, gain.high) == pytest.approx((centre - reach, centre + reach))
    assert (gain.verdict, found.status, found.stop_reason) == ("better", "completed", "no_failures")
    assert set(found.test_scores["scenario"]) == names(SETS["test"])
    assert len(ws.results) == len(ws.history) == 0


def test_the_proposer_sees_only_training_cases_and_the_test_is_run_once_at_the_end(ws):
    shown, runs = set(), []

    def target(input, scenario, prompt):
        runs.append((scenario, prompt.version))
        return quiz.answer(input, prompt)

    def proposer(prompt, failures):
        assert set(failures["output"]) == {"wrong"} and set(failures["expected"]) == {"right"}
        shown.update(failures["scenario"])
        return quiz.name_a_topic(prompt, failures)

    found = quiz.optimize(ws, target=target, proposer=proposer, **SETS)

    test = names(SETS["test"])
    assert shown and shown <= names(SETS["train"])
    assert len(runs) == len(set(runs)) == found.runs
    assert not test & {name for name, _ in runs[:-120]}
    assert set(runs[-120:]) == {(n, p.version) for n in test for p in (found.baseline, found.best)}
    assert {n for n, version in runs if version == found.best.version} >= names(SETS["validation"])


def test_a_prompt_that_only_wins_the_validation_cases_gains_nothing(ws):
    def target(input, scenario, prompt):
        return quiz.answer(input, quiz.BASELINE if scenario in names(SETS["test"]) else prompt)

    found = quiz.optimize(ws, target=target, **SETS)

    assert found.best != found.baseline
    assert (found.gain.diff, found.gain.verdict) == (0, "unclear")
    assert found.gain.low < 0 < found.gain.high


@pytest.mark.slow
def test_the_luckiest_of_equal_prompts_is_not_reported_as_a_gain(ws):
    def coin(input, prompt):
        return random.Random(f"{input}{prompt.system}").choice(["right", "wrong"])

    def reword(prompt, failures):
        return prompt.replace(system=str(zlib.crc32(f"{prompt}{list(failures.input)}".encode())))

    found = quiz.optimize(ws, target=coin, proposer=reword, train=quiz.cases(300), max_calls=700)

    scores = found.test_scores
    assert found.gain.diff == pytest.approx((scores["score"] - scores["baseline_score"]).mean())
    assert found.gain.verdict == "unclear"


def test_the_test_stays_unused_when_nothing_beats_the_baseline(ws):
    seen = set()

    def target(input, scenario):
        seen.add(scenario)
        return quiz.answer(input, quiz.BASELINE)

    found = quiz.optimize(
        ws, target=lambda input, scenario, prompt: target(input, scenario), **SETS
    )

    assert (found.best, found.gain.diff, found.gain.verdict) == (quiz.BASELINE, 0, "unclear")
    assert not seen & names(SETS["test"])
    assert "No candidate beat the baseline" in repr(found)


def test_without_a_holdout_the_verdict_is_unclear_however_large_the_gain(ws):
    found = quiz.optimize(ws, train=quiz.cases(80), holdout=False)

    assert (found.gain.diff, found.gain.verdict) == (0.75, "unclear")
    assert set(found.metrics["verdict"]) == {"unclear"}
    assert "proves nothing" in " ".join(repr(found).split())


def test_copies_of_an_input_count_once_in_the_gain(ws):
    test = [case | {"scenario": f"{case['scenario']}.{n}"} for case in SETS["test"] for n in (1, 2)]

    assert quiz.optimize(ws, **SETS | {"test": test}).gain.n == 60


@pytest.mark.parametrize("other", ["validation", "test"])
def test_overlap_between_given_sets_is_refused(ws, other):
    twin = {"scenario": "twin", "input": "  BEES  #1;", "expected": "right"}

    with pytest.raises(ek.InputError, match=f"train and {other} cases overlap.*'twin'"):
        quiz.optimize(ws, **SETS | {other: [*SETS[other], twin]})
    assert not ws.optimizations


def test_too_few_cases_is_said_before_anything_is_spent(ws, server):
    with pytest.raises(ek.InputError, match="Too few cases"):
        quiz.optimize(ws, model=server.model(), train=quiz.cases(2))
    with pytest.warns(UserWarning, match="Too few test cases") as warned:

        def script(request):
            return quiz.script(request) if warned else "spent first"

        server.script = script
        found = quiz.optimize(ws, model=server.model(), train=quiz.cases(30))
    assert found.candidates["observed"][0] > 0


@given(st.lists(st.integers(0, 40), max_size=30), st.randoms(use_true_random=True))
def test_a_case_keeps_its_set_whatever_the_others_and_equal_inputs_share_one(inputs, rng):
    core = [Case.of({"scenario": f"c{n}", "input": f"ask {n}"}) for n in range(30)]
    more = [Case.of({"scenario": f"m{n}", "input": f"Ask  {i}"}) for n, i in enumerate(inputs)]
    mixed = core + more
    rng.shuffle(mixed)

    def homes(cases):
        return {case.scenario: name for name, own in vars(split(cases)).items() for case in own}

    assert homes(core).items() <= homes(mixed).items()
    home = homes(mixed)
    places = {(case.input.lower().split()[1], home[case.scenario]) for case in mixed}
    assert max(Counter(number for number, _ in places).values()) == 1


@pytest.mark.slow
def test_there_is_no_limit_on_cases(ws):
    found = quiz.optimize(ws, train=quiz.cases(6000), max_calls=900)

    assert found.cases["test"] == 150 and found.runs <= 900
    assert found.gain.verdict == "better"
