import json
import os
import queue
import signal
import subprocess
import sys

import pytest

import evalkit as ek
from evalkit.models import batch, batch_apis
from tests.support.batch_server import EXPIRED, BatchServer
from tests.support.openai_server import Answer, Fault
from tests.support.running import questions

PRICE = ek.Price(input=2, output=8)
both = pytest.mark.parametrize("api", ["openai", "anthropic"])


def answer(request):
    if "You are grading" in str(request.body):
        return {"reason": "Fine.", "score": 5}
    return str_of(request).upper()


def str_of(request):
    content = request.messages[-1]["content"]
    return content if isinstance(content, str) else content[0]["text"]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(batch, "GATHER_SECONDS", 0.02)
    monkeypatch.setattr(batch_apis, "FIRST_PAUSE_SECONDS", 0.002)
    with BatchServer(answer) as running:
        yield running


def once(step, act):
    """A hook for the server that acts the first time that a step is reached."""
    pending = [act]
    return lambda reached: pending.pop()() if reached == step and pending else None


@pytest.mark.server
def test_the_server_speaks_as_the_sdks_expect(server):
    import anthropic

    fates = {"a": "A", "b": Fault(400), "c": EXPIRED}
    server.script = lambda request: fates[request.text]
    bodies = {
        name: {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": name}]}
        for name in fates
    }
    claude = anthropic.Anthropic(
        base_url=server.root, api_key="k", _strict_response_validation=True
    )
    batches = claude.messages.batches
    made = batches.create(requests=[{"custom_id": n, "params": b} for n, b in bodies.items()])
    assert batches.retrieve(made.id).processing_status == "in_progress"
    kinds = {line.custom_id: line.result.type for line in batches.results(made.id)}
    assert kinds == {"a": "succeeded", "b": "errored", "c": "expired"}
    assert [each.id for each in batches.list()] == [made.id]

    server.batches.clear()
    server.files.clear()
    client, url = server.client(_strict_response_validation=True), "/v1/chat/completions"
    lines = [{"custom_id": n, "method": "POST", "url": url, "body": b} for n, b in bodies.items()]
    content = "\n".join(map(json.dumps, lines)).encode()
    file = client.files.create(file=("input.jsonl", content), purpose="batch")
    made = client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    ended = [client.batches.retrieve(made.id) for _ in range(2)][-1]
    assert len(client.files.content(ended.error_file_id).text.splitlines()) == 2
    assert [each.status for each in client.batches.list()] == ["completed"]


@pytest.mark.slow
@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
def test_a_run_and_its_judge_pay_half_and_fill_the_cache(ws, server, api):
    model = server.model(api=api, price=PRICE)
    cases = [*questions(20), {"input": "a\u2028b", "expected": "A\u2028B"}]
    build = ws.execution("build", [ek.ExactMatch(), ek.Rubric("It is loud.")], judge=model)
    plain, half = (build.run(cases, models=model, batch=b, dry_run=True) for b in (False, True))
    results = build.run(cases, models=model, batch=True).df()

    assert half.cost == pytest.approx(plain.cost / 2)
    assert (server.sizes, server.requests) == ([21, 21], [])
    assert results["exact_match"].all()
    assert (results["rubric"] == 5).all()
    assert results["duration_ms"].isna().all()
    for logs in (ws.logs.df(), ws.evaluator_logs.df(), results):
        assert logs["cost"].tolist() == pytest.approx(
            ((logs["tokens_in"] + 4 * logs["tokens_out"]) / 1e6).tolist()
        )
    assert set(ws.logs.df()["result_id"]) == set(results["id"])
    replayed = build.run(cases, models=model).df()
    assert replayed["cached"].all()
    assert replayed["cost"].sum() == pytest.approx(results["cost"].sum())
    assert not server.requests


@pytest.mark.server
@pytest.mark.parametrize("kind", ["sync", "async", "anthropic"])
def test_a_models_own_client_sends_the_batch(build, server, kind):
    import anthropic

    clients = {"sync": server.client, "async": server.async_client}
    clients["anthropic"] = lambda: anthropic.Anthropic(base_url=server.root, api_key="k")
    results = build.run(questions(3), models=ek.Model("m", client=clients[kind]()), batch=True)
    assert (results.df()["exact_match"].sum(), server.sizes) == (3, [3])


@pytest.mark.slow
@both
def test_failed_and_expired_requests_are_errors_that_a_rerun_sends_again(build, server, api):
    fates = {"q0": Fault(400, "Too long."), "q1": Fault(500), "q2": EXPIRED}
    server.script = lambda request: fates.get(str_of(request)) or answer(request)
    options = {"models": server.model(api=api), "batch": True}
    errors = build.run(questions(6), **options).df().set_index("scenario")["error"].dropna()

    assert sorted(errors.index) == ["c000", "c001", "c002"]
    assert "Too long." in errors["c000"]
    assert "expired" in errors["c002"]
    fates.clear()
    assert build.run(questions(6), **options).df()["exact_match"].sum() == 6
    assert server.sizes == [6, 3]


@pytest.mark.slow
@both
@pytest.mark.parametrize("hook", ["before", "after"])
def test_a_lost_answer_to_a_submission_never_doubles_it(ws, server, api, hook):
    build = ws.execution("build", [ek.ExactMatch()], cache=False)
    options = {"models": server.model(api=api), "batch": True}
    server.page = 1
    build.run(questions(4, start=10), **options)  # As large as the next, and not to be mistaken.
    setattr(server, hook, once("create", lambda: Fault.DROP))
    assert build.run(questions(4), **options).df()["exact_match"].sum() == 4
    assert server.sizes == [4, 4]


@pytest.mark.slow
def test_an_interrupted_judge_is_picked_up_and_asked_afresh_once_done(ws, build, server):
    rows = build.run(questions(30), target=lambda input: input)

    def loud(output, judge):  # A plain function, which waits in a thread.
        return judge(output) == output.upper()

    options = {"judge": server.model(), "batch": True, "cache": False}
    server.after = once("poll", lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        rows.evaluate([loud], **options)
    assert rows.evaluate([loud], **options).df()["loud"].sum() == 30
    assert (sum(server.sizes), len(ws.evaluator_logs)) == (30, 30)
    rows.evaluate([loud], **options)
    assert sum(server.sizes) == 60


def test_embeddings_go_in_a_batch_and_a_judge_drops_what_its_model_refuses(build, server):
    def script(request):
        if "temperature" in request.body:
            return Fault(400, "Unsupported value: 'temperature'.")
        return None if "embeddings" in request.path else answer(request)

    server.script = script
    rows = build.run(questions(4), target=lambda input: input)
    similar = ek.SemanticSimilarity(model=server.model("embedder"), name="similar")
    scores = rows.evaluate([ek.Rubric("Good."), similar], judge=server.model(), batch=True).df()
    assert (scores["rubric"].count(), scores["similar"].count()) == (4, 4)
    assert (server.sizes, server.requests) == ([4, 4, 4], [])


@pytest.mark.slow
def test_batches_keep_within_the_limits(build, server, monkeypatch):
    monkeypatch.setattr(batch_apis.OpenAIBatchApi, "most_requests", 8)
    server.queue_limit = 5
    results = build.run(questions(10), models=server.model(), batch=True)
    assert (results.df()["exact_match"].sum(), server.sizes) == (10, [8, 4, 4, 2])

    server.queue_limit = 0
    results = build.run(questions(4, start=10), models=server.model(), batch=True)
    assert (results.df()["error"].count(), server.sizes[4:]) == (4, [4, 2, 1])

    monkeypatch.setattr(batch_apis.AnthropicBatchApi, "most_bytes", 3000)
    server.batches.clear()
    server.files.clear()
    cases = [{"input": text * 1000} for text in ("a", "b", "c", "long")]
    cases = [case | {"expected": case["input"].upper()} for case in cases]
    results = build.run(cases, models=server.model(api="anthropic"), batch=True).df()
    assert (results["error"].count(), server.sizes) == (1, [2, 1])


def test_a_budget_holds_however_long_the_replies_are(ws, build, server):
    server.script = lambda request: Answer("word " * 100)
    model = server.model(price=ek.Price(0, 200), max_completion_tokens=100)  # 1 cent in a batch.
    results = build.run(questions(20), models=model, batch=True, budget_usd=0.075)
    assert len(results) == sum(server.sizes) == 7
    assert ws.logs.df()["cost"].sum() == pytest.approx(0.07)


def test_a_race_sends_a_batch_for_each_round(build, server):
    server.script = lambda request: answer(request) if request.model == "good" else "no"
    models = [server.model("good"), server.model("poor")]
    results = build.run(questions(100), models=models, batch=True, until_best=True)
    assert (results.best().contenders, server.sizes) == (["good"], [10, 10])


def test_what_cannot_go_in_a_batch_is_refused(build, server):
    with pytest.raises(ek.InputError, match="makes its own calls"):
        build.run(questions(2), target=lambda input: input, batch=True)
    with pytest.raises(ek.InputError, match="OpenAI and Anthropic"):
        build.run(questions(2), models=server.model(api="gemini"), batch=True)
    server.before = lambda step: Fault(404, "Not found.")
    with pytest.raises(ek.EndpointError, match="leave out batch=True"):
        build.run(questions(2), models=server.model(), batch=True)
    assert not server.batches


KILLED = """
import os, sys
import evalkit as ek
from evalkit.models import batch, batch_apis
from evalkit.store.cache import SqliteCache
from tests.support.running import questions

batch.GATHER_SECONDS, batch_apis.FIRST_PAUSE_SECONDS = 0.02, 0.002
folder, url, api = sys.argv[1:]
model = ek.Model("m", api=api, base_url=url, api_key="k", price=ek.Price(0, per_call=1))
# Each kill takes a fork of this process, which by then has loaded all that a run needs.
ek.open(folder + "-first").execution("build").run(questions(1), models=model, batch=True)
print("ready", flush=True)
for line in sys.stdin:
    if not os.fork():
        print(os.getpid(), flush=True)
        if line.strip() == "logged":  # Between a reply's log and its entry in the cache.
            SqliteCache.put = lambda *_: os.kill(os.getpid(), 9)
        ek.open(folder).execution("build", [ek.ExactMatch()]).run(
            questions(5), models=model, batch=True
        )
        os._exit(0)
    print(os.wait()[1], flush=True)
"""


@both
@pytest.mark.server
@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_kills_at_every_step_submit_and_charge_once(tmp_path, server, api):
    url = server.model(api=api).base_url
    command = [sys.executable, "-c", KILLED, str(tmp_path / "ws"), url, api]
    steps = [("before", "upload"), ("after", "upload")] * (api == "openai")
    steps += [("before", "create"), ("after", "create"), ("after", "list"), ("after", "poll")]
    steps += [("after", "download"), ("after", "logged"), ("after", "end")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "ready\n"
        pids = queue.SimpleQueue()

        def kill():
            os.kill(pids.get(), 9)
            return Fault.DROP

        for hook, step in steps:
            server.before = server.after = lambda step: None
            setattr(server, hook, once(step, kill))
            print(step, file=run.stdin, flush=True)
            pids.put(int(run.stdout.readline()))
            assert int(run.stdout.readline()) == (0 if step == "end" else 9)

    ws = ek.open(tmp_path / "ws")
    assert server.sizes == [1, 5]
    assert ws.results.df()["exact_match"].tolist() == [1] * 5
    assert ws.logs.df()["cost"].sum() == 5
