"""Limits, interrupts, kills and outages."""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import evalkit as ek
from tests.support import quiz
from tests.support.openai_server import Answer, Fault

pytestmark = pytest.mark.filterwarnings("ignore:Too few test cases")

SETS = {"train": quiz.cases(20), "validation": quiz.cases(24, 100), "test": quiz.cases(20, 200)}


def endless(prompt, failures):
    """Always something new, of which only the first helps."""
    endless.count = getattr(endless, "count", 0) + 1
    return prompt.replace(system=f"bees {endless.count}")


@pytest.mark.slow
@pytest.mark.parametrize("max_calls", [53, 70, 131, 400])
def test_max_calls_is_never_passed_and_the_test_still_runs(ws, max_calls):
    runs = []

    def target(input, prompt):
        runs.append(input)
        return quiz.answer(input, prompt)

    found = quiz.optimize(ws, target=target, proposer=endless, max_calls=max_calls, **SETS)

    assert len(runs) == found.runs <= max_calls and found.stop_reason == "max_calls"
    assert found.gain.n == (0 if found.best == found.baseline else 20)
    assert found.best != found.baseline or max_calls < 100


def test_max_candidates_is_never_passed(ws):
    found = quiz.optimize(ws, proposer=endless, max_candidates=3, **SETS)

    assert (len(found.candidates), found.stop_reason, found.gain.n) == (4, "max_candidates", 20)


def test_weak_candidates_are_dropped_early(ws):
    def target(input, prompt):
        return "wrong" if "Bad" in prompt.system else quiz.answer(input, prompt)

    def spoil(prompt, failures):
        return prompt.replace(system="Bad")

    baseline = quiz.BASELINE.replace(system="bees cats")
    found = quiz.optimize(ws, prompt=baseline, target=target, proposer=spoil, train=quiz.cases(400))

    weak = found.candidates.iloc[1]
    assert weak["status"] == "dropped" and weak["cases"] <= 36 < found.cases["validation"]


@pytest.mark.slow
def test_the_budget_covers_the_judge_and_keeps_the_tests_share(ws, server):
    def script(request):
        if request.model == "judge":
            verdict = {"reason": "So.", "score": "wrong" not in request.text}
            return Answer(json.dumps(verdict), tokens_in=10, tokens_out=10)
        return Answer(quiz.script(request), tokens_in=10, tokens_out=10)

    server.script = script
    price = {"price": ek.Price(input=0, output=100), "max_tokens": 10}  # $0.001 a call.

    def judged(output, judge):
        return judge.score("Is it good?", answer=output)

    found = quiz.optimize(
        ws,
        model=server.model("agent", **price),
        judge=server.model("judge", **price),
        evaluators=[judged],
        proposer=endless,
        budget_usd=0.3,
        **SETS,
    )

    assert 200 < len(server.requests) <= 300
    assert found.usage["cost"].sum() == pytest.approx(len(server.requests) * 0.001)
    assert (found.stop_reason, found.gain.n, found.gain.diff) == ("budget_usd", 20, 0.25)


@pytest.mark.slow
def test_a_budget_that_only_the_test_would_use_up_says_so_and_can_be_raised(ws, server, capsys):
    server.script = lambda request: Answer(quiz.script(request), tokens_in=10, tokens_out=10)
    model = server.model("agent", price=ek.Price(input=0, output=100), max_tokens=10)

    first = quiz.optimize(ws, model=model, budget_usd=0.03, **SETS)
    assert (first.stop_reason, len(server.requests)) == ("budget_usd", 12)
    assert "leaves nothing to search with" in capsys.readouterr().err

    assert quiz.optimize(ws, model=model, budget_usd=1, **SETS).gain.diff == 0.75


@pytest.mark.slow
def test_a_target_is_budgeted_through_its_client_and_needs_a_price(ws, server):
    client = ws.client(server.client())

    def target(messages, model):
        reply = client.chat.completions.create(model=model, messages=messages)
        return reply.choices[0].message.content

    settings = {"target": target, "budget_usd": 1, "max_calls": 100, **SETS}
    with pytest.raises(ek.InputError, match="'homemade' has no known price"):
        quiz.optimize(ws, model="homemade", **settings)
    found = quiz.optimize(ws, model="gpt-4o-mini", **settings)

    assert found.usage["calls"].sum() >= found.runs == len(server.requests)
    assert found.usage["cost"].sum() > 0 and len(ws.logs) == 0


def test_a_dry_run_prices_the_real_prompts_and_calls_nothing(ws, server):
    model = server.model("agent", price=ek.Price(input=1, output=0))
    settings = {"model": model, "proposer": server.model("gpt-4o"), "max_calls": 500, **SETS}
    settings |= {"evaluators": [ek.Relevance()], "judge": server.model(), "dry_run": True}

    short = quiz.optimize(ws, **settings)
    long = quiz.optimize(ws, prompt=ek.Prompt("long", system="word " * 800), **settings)

    rows = long.df().set_index(["stage", "role"])
    assert rows["calls"].drop(("search", "proposer")).to_dict() == {
        ("search", "agent"): 460,
        ("search", "judge"): 460,
        ("test", "agent"): 40,
        ("test", "judge"): 40,
    }
    assert rows.loc[("test", "agent"), "cost"] == pytest.approx(40 * 1000 / 1e6, rel=0.1)
    with_examples = quiz.optimize(ws, tune=["system", "examples"], **settings)
    assert with_examples.df()["tokens_in"][0] > 3 * short.df()["tokens_in"][0]
    assert long.cost > short.cost > 0 and "proposer" in repr(long)
    assert not server.requests and not ws.optimizations


def test_a_dry_run_needs_no_key(ws, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    forecast = quiz.optimize(ws, model="gpt-4o-mini", proposer="gpt-4o", dry_run=True)

    assert forecast.calls > 3000 and forecast.cost > 0


def test_concurrency_is_one_for_a_sync_target_unless_raised(ws):
    under_way, peak = [], Counter()

    def target(input, prompt):
        under_way.append(input)
        peak[prompt.name] = max(peak[prompt.name], len(under_way))
        time.sleep(0.002)
        under_way.pop()
        return quiz.answer(input, prompt)

    for name, concurrency in {"alone": None, "together": 3}.items():
        prompt = quiz.BASELINE.replace(name=name)
        quiz.optimize(
            ws, name, prompt, target=target, concurrency=concurrency, max_calls=99, **SETS
        )

    assert peak["alone"] == 1 and 1 < peak["together"] <= 3


class Interrupting:
    """A target that is interrupted once, at a given run."""

    def __init__(self, at):
        self._at, self._runs = at, []

    def __call__(self, input, prompt):
        if len(self._runs) == self._at:
            self._at = None
            raise KeyboardInterrupt
        self._runs.append((input, prompt.version))
        return quiz.answer(input, prompt)


@pytest.mark.slow
def test_wherever_it_is_interrupted_it_resumes_to_the_same_end(ws):
    whole = Interrupting(at=None)
    expected = quiz.optimize(ws, "whole", target=whole, **SETS)

    for at in (0, 5, 13, 30, expected.runs - 50, expected.runs - 7):
        target = Interrupting(at)
        with pytest.raises(KeyboardInterrupt):
            quiz.optimize(ws, f"at {at}", target=target, **SETS)
        stopped = ws.optimizations[f"at {at}"]
        assert (stopped.status, stopped.runs, stopped.gain.diff) == ("interrupted", at, None)

        found = quiz.optimize(ws, f"at {at}", target=target, **SETS)
        assert (target._runs, found.best, found.gain) == (whole._runs, expected.best, expected.gain)
    assert stopped.best == expected.best and "untested" in repr(stopped)


def test_an_interrupted_search_can_be_tested_as_it_stands(ws):
    target = Interrupting(at=70)
    with pytest.raises(KeyboardInterrupt):
        quiz.optimize(ws, target=target, **SETS)
    so_far = ws.optimizations["quiz"].best

    with pytest.raises(ek.InputError, match="Give max_calls=110"):
        quiz.optimize(ws, target=target, max_calls=100, **SETS)
    found = quiz.optimize(ws, target=target, max_calls=110, **SETS)

    assert (found.best, found.gain.n, len(target._runs)) == (so_far, 20, 110)


def test_no_journal_outlives_its_search(ws):
    def journals():
        return list(Path(ws.path, ".state").glob("optimization-*"))

    quiz.optimize(ws, "won", **SETS)
    quiz.optimize(ws, "no winner", proposer=lambda prompt, failures: prompt, **SETS)
    assert not journals()

    with pytest.raises(KeyboardInterrupt):
        quiz.optimize(ws, target=Interrupting(at=30), **SETS)
    assert journals()
    del ws.optimizations["quiz"]
    assert not journals()


@pytest.mark.slow
def test_a_finished_name_is_recalled_and_never_tested_twice(ws):
    target = Interrupting(at=None)
    first = quiz.optimize(ws, target=target, **SETS)

    assert quiz.optimize(ws, target=target, **SETS).gain == first.gain
    with pytest.raises(ek.InputError, match="different settings: max_calls, seed"):
        quiz.optimize(ws, target=target, seed=1, max_calls=4000, **SETS)
    assert len(target._runs) == first.runs

    del ws.optimizations["quiz"]
    assert quiz.optimize(ws, target=target, seed=1, **SETS).gain.diff == 0.75


KILLED = """
import sys
import evalkit as ek
from tests.support import quiz
model = ek.Model("gpt-4o-mini", base_url=sys.argv[2], api_key="test-key")
quiz.optimize(ek.open(sys.argv[1]), model=model, train=quiz.cases(60), concurrency=2)
"""


@pytest.mark.slow
def test_after_a_kill_it_resumes_without_paying_twice(ws, server):
    reached, killed = threading.Event(), threading.Event()

    def script(request):
        if request.number > 70 and not killed.is_set():
            reached.set()
            killed.wait(60)
        return quiz.script(request)

    server.script = script
    command = [sys.executable, "-c", KILLED, ws.path, server.url]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as child:
        try:
            assert reached.wait(60)
            assert ws.optimizations["quiz"].status == "in_progress"
            with pytest.raises(ek.InputError, match="is running"):
                quiz.optimize(ws)
        finally:
            child.kill()
    killed.set()

    stopped = ws.optimizations["quiz"]
    assert stopped.status == "interrupted" and stopped.best != stopped.baseline
    found = quiz.optimize(ws, model=server.model(), train=quiz.cases(60))

    assert found.gain.mean == 1
    # But for the two calls that were in flight.
    assert len(server.requests) - 2 <= len({json.dumps(r.body) for r in server.requests})
    assert len(server.requests) - 2 <= found.runs


@pytest.mark.slow
@pytest.mark.parametrize(("status", "start"), [(503, 20), (503, 110), (401, 20), (400, 110)])
def test_an_outage_stops_the_search_and_counts_against_no_candidate(ws, server, status, start):
    fault = Fault(status)
    server.script = lambda request: fault if request.number > start else quiz.script(request)
    with pytest.raises(ek.EndpointError):
        quiz.optimize(ws, model=server.model(), concurrency=1, **SETS)
    stopped = ws.optimizations["quiz"]
    assert (stopped.status, stopped.stop_reason) == ("error", "outage")

    server.script = quiz.script
    found = quiz.optimize(ws, model=server.model(), **SETS)

    assert found.gain.diff == 0.75 and not found.candidates["errors"].any()


@pytest.mark.parametrize("part", ["target", "evaluator"])
def test_an_outage_in_the_users_own_code_is_found_too(ws, part):
    calls = []

    def database(user):
        calls.append(user)
        if user == part and len(calls) > 60:
            raise RuntimeError("The database is away.")

    def target(input, prompt):
        database("target")
        return quiz.answer(input, prompt)

    def right(output):
        database("evaluator")
        return output == "right"

    with pytest.raises(ek.EndpointError, match="The database is away"):
        quiz.optimize(ws, target=target, evaluators=[right], **SETS)
    assert not ws.optimizations["quiz"].candidates["errors"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "last"), [(ConnectionError, 20), (RuntimeError, 24), (RuntimeError, 31)]
)
def test_a_short_outage_is_run_again(ws, error, last):
    calls = []

    def target(input, prompt):
        calls.append(input)
        if 19 <= len(calls) <= last:
            raise error("reset")
        return quiz.answer(input, prompt)

    found = quiz.optimize(ws, target=target, **SETS)

    assert found.runs == len(calls) and not found.candidates["errors"].any()


@pytest.mark.slow
@pytest.mark.parametrize("status", [400, 500])
def test_a_prompt_that_always_fails_is_not_an_outage(ws, server, status):
    server.script = lambda r: Fault(status) if "bees" in r.system else quiz.script(r)

    systems = iter(["bees", "cats"])
    found = quiz.optimize(
        ws,
        model=server.model(),
        proposer=lambda prompt, failures: prompt.replace(system=next(systems, "cats")),
        **SETS,
    )

    assert (found.status, found.best.system) == ("completed", "cats")
    assert found.candidates["errors"][1] == found.candidates["cases"][1] > 0


def test_a_target_that_never_works_is_reported_and_can_be_mended(ws):
    with pytest.raises(ek.StopError, match=r"failed on every case.*KeyError"):
        quiz.optimize(ws, target=lambda input, prompt: {}[input])

    assert quiz.optimize(ws).gain.verdict == "better"
