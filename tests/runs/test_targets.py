import asyncio
import contextlib
import datetime
import functools
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import numpy as np
import pandas as pd
import pytest

import evalkit as ek
from tests.support.calls import chat
from tests.support.openai_server import Answer, Fault
from tests.support.running import MODEL, ask, questions, rows, shout


def test_a_target_gets_what_it_asks_for_as_it_was_given(ws):
    seen = []

    def app(input, /, context, tier, scenario, iteration, model, prompt, messages, lang="en"):
        seen.append((input, context, tier, scenario, iteration, model, prompt, messages, lang))
        return {"total": 1}

    case = {"scenario": "a", "input": {"n": 1}, "context": ["doc"], "tier": 2}
    model, prompt = ek.Model("own"), ek.Prompt("p", user="n is {n}")
    [row] = rows(ws.execution().run([case], target=app, models=[model], prompts=[prompt]))

    messages = [{"role": "user", "content": "n is 1"}]
    assert seen == [({"n": 1}, ["doc"], 2, "a", 1, model, prompt, messages, "en")]
    assert (row["target"], row["model"], row["prompt"]) == ("app", "own", "p")
    assert (row["input"], row["output"], row["cost"]) == ({"n": 1}, {"total": 1}, None)


def test_no_signature_reaches_the_expected_answer(ws):
    def app(expected=None, **everything):
        return repr((expected, everything))

    case = {"input": "a", "expected": "SECRET", "expected_tool_calls": ["SECRET"], "tier": "gold"}
    [row] = rows(ws.execution().run([case], target=app))
    assert "gold" in row["output"]
    assert "SECRET" not in row["output"]


def test_an_output_carries_what_the_target_did(ws):
    fields = {"retrieved": ["d1"], "tool_calls": [{"name": "f"}], "metadata": {"hops": 2}}
    case = {"input": "a", "tier": 1}
    [row] = rows(ws.execution().run([case], target=lambda: ek.Output("b", **fields), label="rag"))
    assert (
        row | fields | {"output": "b", "target": "rag", "metadata": {"tier": 1, "hops": 2}} == row
    )


def test_a_target_that_edits_its_input_changes_no_other_result(ws):
    def app(input):
        input.append("more")
        return len(input)

    results = rows(ws.execution().run([{"input": ["one"]}], target=app, repeats=2))
    assert [(row["input"], row["output"]) for row in results] == [(["one"], 2)] * 2


async def shout_later(input):
    await asyncio.sleep(0)
    return input.upper()


def shout_in_pieces(input):
    yield from input.upper()


async def shout_in_pieces_later(input):
    for letter in input.upper():
        yield letter


class Agent:
    async def __call__(self, input):
        return input.upper()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"),
    [
        (shout_later, "shout_later"),
        (lambda input: shout_later(input), "<lambda>"),
        (lambda input: asyncio.run(shout_later(input)), "<lambda>"),
        (functools.partial(lambda input, tags: tags(input), tags=shout), "<lambda>"),
        (shout_in_pieces, "shout_in_pieces"),
        (shout_in_pieces_later, "shout_in_pieces_later"),
        (Agent(), "Agent"),
    ],
)
def test_any_kind_of_function_works_inside_a_running_loop(build, target, name):
    async def cell():
        return build.run(questions(1), target=target)

    [row] = rows(asyncio.run(cell()))
    assert (row["target"], row["output"], row["error"]) == (name, "Q0", None)


def test_a_sync_target_and_evaluator_stay_on_the_callers_thread(ws):
    db = sqlite3.connect(":memory:")

    def app(input):
        return db.execute("select upper(?)", [input]).fetchone()[0]

    def right(output, expected):
        return db.execute("select ? = ?", [output, expected]).fetchone()[0] == 1

    results = ws.execution("sql", [right]).run(questions(3), target=app)
    db.close()
    assert results.df()["right"].tolist() == [1, 1, 1]


class Crowd:
    """Counts how many calls are under way at once."""

    now = most = 0

    def __enter__(self):
        self.now += 1
        self.most = max(self.most, self.now)

    def __exit__(self, *_):
        self.now -= 1


def test_a_sync_target_takes_one_case_at_a_time_while_its_judges_overlap(ws, server):
    crowd = Crowd()

    def app(input):
        with crowd:
            time.sleep(0.002)
        return input

    server.script = lambda request: Answer('{"reason": "Fine.", "score": 5}', delay=0.2)
    ws.execution("judged", [ek.Fluency()], judge=MODEL).run(questions(6), target=app)
    assert crowd.most == 1 < server.peak


def test_a_sync_target_runs_side_by_side_when_told(build):
    everyone = threading.Barrier(40, timeout=10)
    results = build.run(questions(40), target=lambda: everyone.wait(), concurrency=40)
    assert sorted(results.df()["output"]) == list(range(40))


def test_results_come_in_the_order_of_their_cases_however_they_finish(build):
    async def app(input):
        await asyncio.sleep(0.01 * int(input[1]))
        return input

    results = build.run(questions(5)[::-1], target=app)
    assert results.df()["output"].tolist() == ["q4", "q3", "q2", "q1", "q0"]


def test_an_async_target_takes_sixteen(build):
    crowd = Crowd()

    async def app():
        with crowd:
            await asyncio.sleep(0.01)

    build.run(questions(40), target=app)
    assert crowd.most == 16


def contains_itself():
    loop = []
    loop.append(loop)
    return loop


def raises(error):
    raise error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: raises(asyncio.CancelledError), "CancelledError"),
        (lambda: raises(TimeoutError("the index")), "TimeoutError: the index"),
        (contains_itself, "contains itself"),
        (lambda: ek.Output("a", metadata=[1]), "must be a dict"),
    ],
)
def test_one_failing_case_stops_nothing(build, fail, error):
    results = build.run(
        questions(3), target=lambda input: fail() if input == "q1" else shout(input)
    )
    first, failed, last = rows(results)
    assert (first["exact_match"], failed["exact_match"], last["exact_match"]) == (1, None, 1)
    assert error in failed["error"]


def test_a_task_group_that_fails_is_one_cases_error_and_its_line_is_shown(build, capsys):
    async def step(input):
        return 1 / (input != "q0")

    async def app(input):
        async with asyncio.TaskGroup() as steps:
            steps.create_task(step(input))
        return input.upper()

    results = build.run(questions(3), target=app, concurrency=1)
    assert [row["exact_match"] for row in rows(results)] == [None, 1, 1]
    assert "async with asyncio.TaskGroup() as steps" in capsys.readouterr().err


def stubborn(input):
    while input == "q0":
        try:
            time.sleep(60)
        except Exception:
            continue
    return input.upper()


async def hangs(input):
    await asyncio.sleep(60 * (input == "q0"))
    return input.upper()


def makes_do(input):
    with contextlib.suppress(BaseException):
        stubborn(input)
    return input.upper()


async def makes_do_later(input):
    with contextlib.suppress(BaseException):
        await hangs(input)
    return input.upper()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "concurrency"),
    [(stubborn, None), (stubborn, 2), (hangs, None), (makes_do, None), (makes_do_later, None)],
)
def test_a_case_that_hangs_times_out(build, target, concurrency):
    handler = signal.getsignal(signal.SIGALRM)
    hung, fine = rows(build.run(questions(2), target=target, timeout=0.3, concurrency=concurrency))
    assert hung["error"].startswith("TimeoutError: No answer within 0.3 s")
    assert fine["exact_match"] == 1
    assert signal.getsignal(signal.SIGALRM) == handler


def test_a_target_that_swallows_an_interrupt_leaves_no_answer(ws, build):
    async def app(input):
        if input == "q1":
            raise KeyboardInterrupt
        return await makes_do_later(input)

    with pytest.raises(KeyboardInterrupt):
        build.run(questions(9), target=app, concurrency=2)
    assert len(ws.history) == 0


def test_each_result_is_stored_before_the_next_case_starts(ws, build):
    results = build.run(questions(3), target=lambda: len(ek.open(ws.path).history))
    assert [row["output"] for row in rows(results)] == [0, 1, 2]


def test_a_workspace_that_cannot_be_written_stops_the_run(ws, build, monkeypatch):
    def fill_the_disk(input):
        monkeypatch.setattr(ws._store.buffer, "append", lambda rows: raises(OSError("Disk full")))

    with pytest.raises(ek.WorkspaceError, match="Disk full"):
        build.run(questions(3), target=fill_the_disk)


def test_a_key_in_an_error_is_not_stored(build, server, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "from-the-environment")
    server.script = lambda request: Fault(400, f"Bad {request.headers['authorization']}")

    def app(input):
        try:
            ask(server.client(api_key="from-the-client"), input)
        except Exception as error:
            raise RuntimeError(f"{error} and from-the-environment") from error

    [row] = rows(build.run(questions(1), target=app))
    assert row["error"].count("[key]") == 2
    assert "from-the" not in row["error"]


def test_any_value_is_an_answer_and_none_is_no_pass(build):
    answers = [None, float("nan"), b"\xff", "\ud800\0", 10**30, {1: {2}}, object(), ""]
    answers += [ek.Output("a", retrieved="b", tool_calls="c", messages="d", metadata={1: 2})]
    results = build.run(questions(9), target=lambda input: answers[int(input[1])])
    assert [(row["exact_match"], row["error"]) for row in rows(results)] == [(0, None)] * 9


def test_a_run_may_start_on_any_thread(build):
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(build.run, questions(2), target=stubborn, timeout=0.3).result()
    assert [row["exact_match"] for row in rows(results)] == [None, 1]


def test_a_targets_calls_are_linked_summed_and_cached(ws, build, server):
    server.script = lambda r: Answer(str(r.number), tokens_in=1000, tokens_out=100, delay=0.05)
    client = ws.client(server.client())

    def app(input):
        return [ask(client, input), ask(client, input)]

    [paid] = rows(build.run(questions(1), target=app))
    [replayed] = rows(build.run(questions(1), target=app))

    assert paid["output"] == replayed["output"] == ["1", "2"]
    assert len(ws.logs.where(result_id=paid["id"], cached=False)) == 2
    for row in (paid, replayed):
        assert (row["tokens_in"], row["tokens_out"]) == (2000, 200)
        assert row["cost"] == pytest.approx(2000 * 0.15e-6 + 200 * 0.6e-6)
        assert row["duration_ms"] >= 100
    assert ask(client, "q0") == "3"  # Outside a result, it only logs.


def test_the_client_parameter_stays_linked_on_the_targets_own_threads(ws, build, server):
    def app(input, client):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(ask, client, input).result()

    [row] = rows(build.run(questions(1), target=app))
    assert ws.logs.df()["result_id"].tolist() == [row["id"]]


def test_a_target_cannot_swallow_the_budget(ws, build, server):
    client = ws.client(server.client())

    def app(input):
        try:
            return ask(client, input)
        except Exception:
            return "Sorry, try later."

    assert len(build.run(questions(3), target=app, budget_usd=0)) == 0
    assert server.requests == []


def test_cases_share_the_default_clients_connections_unless_one_closes_it(build, server):
    pools = []

    def app(input, client):
        pools.append(client()._client)
        answer = ask(client, input)
        if input == "q1":
            client.close()
        return answer

    assert build.run(questions(3), target=app).df()["exact_match"].tolist() == [1, 1, 1]
    assert pools[0] is pools[1] is not pools[2]


def test_an_evaluator_of_stored_rows_may_start_a_loop_inside_a_running_one(build):
    results = build.run(questions(2), target=shout)

    def same(input, output):
        return asyncio.run(shout_later(input)) == output

    async def cell():
        return results.evaluate([same]), asyncio.get_running_loop().is_running()

    scored, still_running = asyncio.run(cell())
    assert (scored.df()["same"].tolist(), still_running) == ([1, 1], True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda client, input: chat(client, input),
        lambda client, input: chat(client, input, stream=True),
        lambda client, input: client.responses.create(model=MODEL, input=input),
    ],
)
def test_a_whole_reply_of_the_sdk_is_scored_by_its_text(build, server, call):
    client = server.client()
    [row] = rows(build.run(questions(1), target=lambda input: call(client, input)))
    assert (row["output"], row["exact_match"]) == ("Q0", 1)


def test_a_target_that_never_returns_anything_is_pointed_out(build, capsys):
    build.run(questions(2), target=lambda input: None if input == "q0" else "a")
    assert "return" not in capsys.readouterr().err
    build.run(questions(2), target=lambda: None)
    assert "lack a `return`" in capsys.readouterr().err


def test_making_a_client_is_no_part_of_a_duration(build, server, monkeypatch):
    monkeypatch.setattr("evalkit.models.hooks.price_list", lambda: time.sleep(0.5))
    [row] = rows(build.run(questions(1), target=lambda client: client.base_url.host))
    assert (row["output"], row["duration_ms"] < 500) == ("127.0.0.1", True)


def test_a_message_of_the_sdk_is_scored_by_its_text(build, server):
    client, asked = server.client(), [{"role": "user", "content": "q0"}]

    def app():
        return client.chat.completions.create(model=MODEL, messages=asked).choices[0].message

    [row] = rows(build.run(questions(1), target=app))
    assert (row["output"], row["exact_match"]) == ("Q0", 1)


def test_values_of_numpy_and_pandas_score_the_same_in_a_run_as_afterwards(ws):
    long = pd.DataFrame({"n": range(100)})
    samples = [  # The output, the expected one, and whether they match.
        ("b", np.array(["a", "b"]), 1),
        ("b", {"a", "b"}, 1),
        (HTTPStatus.OK, 200, 1),
        ("2024-01-02", datetime.date(2024, 1, 2), 1),
        (True, "True", 1),
        (long, long.copy(), 1),
        (long, long.replace(50, -1), 0),
    ]
    cases = [{"scenario": n, "input": n, "expected": row[1]} for n, row in enumerate(samples)]
    checks = [ek.ExactMatch()]
    results = ws.execution("odd", checks).run(cases, target=lambda input: samples[input][0])
    for scored in (rows(results), rows(results.evaluate(checks))):
        assert [row["exact_match"] for row in scored] == [sample[2] for sample in samples]


def test_documents_may_come_in_any_sequence_and_with_scores(ws):
    found = [np.array(["a", "b"]), iter("ab"), {"a": 1, "b": 2}.keys(), [("a", 0.9), ("b", 0.1)]]
    cases = [{"scenario": n, "input": n, "relevant": ["b"]} for n in range(4)]
    build = ws.execution("rag", [ek.Mrr()])
    results = build.run(cases, target=lambda input: ek.Output("", retrieved=found[input]))
    assert [row["mrr"] for row in rows(results)] == [0.5] * 4
    assert [row["retrieved"] for row in rows(results)[:3]] == [["a", "b"]] * 3
