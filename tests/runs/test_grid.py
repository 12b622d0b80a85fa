import json
from datetime import timedelta

import pytest

import evalkit as ek
from tests.support.calls import on_disk
from tests.support.openai_server import Answer, Fault
from tests.support.running import MODEL, questions, rows, shout

PRICE = ek.Price(input=1000, output=2000)  # A tenth and a fifth of a cent a token.


def test_every_model_meets_every_prompt_and_case(ws, server):
    models = [MODEL, ek.Model(MODEL, label="cold", temperature=0)]
    prompts = [ek.Prompt("bare"), ek.Prompt("polite", system="Be kind.", user="please {input}")]
    build = ws.execution("build", [ek.ExactMatch()], tags=["nightly"])
    cases = [{**case, "tags": ["easy"], "topic": "sums"} for case in questions(3)]

    results = build.run(cases, models=models, prompts=prompts, repeats=2)

    assert len(server.requests) == 24
    means = results.df().groupby(["model", "prompt"])["exact_match"].agg(["mean", "size"])
    assert means.loc[[("cold", "bare"), (MODEL, "polite")]].values.tolist() == [[1, 6], [0, 6]]
    first, second, *_ = rows(results.where(model="cold", prompt="polite"))
    assert (first["iteration"], second["iteration"]) == (1, 2)
    assert (first["input"], first["output"], first["expected"]) == ("q0", "PLEASE q0".upper(), "Q0")
    assert (first["tags"], first["metadata"]) == (["nightly", "easy"], {"topic": "sums"})
    assert (first["params"], first["target"]) == ({"temperature": 0}, None)
    assert [message["role"] for message in first["messages"]] == ["system", "user", "assistant"]
    assert sorted(ws.logs.df()["result_id"]) == sorted(results.df()["id"])
    stored = ws._store.documents.get("prompt_versions", first["prompt_version"])
    assert ek.Prompt(**stored) == prompts[1]


def test_with_no_prompt_the_input_is_the_message_or_the_conversation(ws, server):
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "and then?"}]
    ws.execution().run([{"input": "hi {name}"}, {"input": talk}], models=MODEL, concurrency=1)
    assert [request.body for request in server.requests] == [
        {"model": MODEL, "messages": [{"role": "user", "content": "hi {name}"}]},
        {"model": MODEL, "messages": talk},
    ]
    assert set(ws.results.df()["execution"]) == {"Default"}


def test_a_reply_without_text_fails_rather_than_goes_missing(build, server):
    server.script = lambda request: Answer(None, tool_calls=[("search", {"q": "x"})])
    [row] = rows(build.run(questions(1), models=MODEL))
    assert (row["output"], row["exact_match"]) == ("", 0)
    assert row["tool_calls"][0]["function"]["name"] == "search"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to run"),
        ({"models": []}, "models= is empty"),
        ({"models": [MODEL, ek.Model(MODEL, temperature=1)]}, "Two different Models"),
        ({"models": MODEL, "prompts": [ek.Prompt("a"), ek.Prompt("a", "x")]}, "different Prompts"),
        ({"models": MODEL, "prompts": [ek.Prompt("a", user="{inptu}")]}, "inptu"),
        ({"models": MODEL, "prompts": [ek.Prompt("a", user="{expected}")]}, "expected"),
        ({"models": MODEL, "prompts": ["Be brief."]}, "takes ek.Prompt"),
        ({"models": MODEL, "repeats": 0}, "repeats must be"),
        ({"models": MODEL, "concurrency": 1.5}, "concurrency must be"),
        ({"models": MODEL, "timeout": -1}, "timeout takes"),
        ({"models": "home-made", "budget_usd": 1}, "no known price"),
        ({"models": MODEL, "until_clear": True}, "needs two"),
        ({"models": MODEL, "user": ek.SimulatedUser()}, "needs a model"),
        ({"models": MODEL, "user": ek.SimulatedUser(MODEL)}, "no `goal`"),
        ({"models": MODEL, "cases": [{"question": "a", "expected": "b"}]}, "no `input`.*question"),
        ({"models": MODEL, "cases": [{"input": "a"}]}, "needs 'expected'"),
        ({"models": MODEL, "cases": questions(1) * 2}, "used twice"),
        ({"target": MODEL}, "takes a function"),
        ({"target": lambda question: 1}, "asks for `question`"),
        ({"target": lambda input, expected: 1}, "never sees the answer"),
        ({"target": lambda model: 1}, "Pass models="),
        ({"target": shout, "models": [MODEL, "other"]}, "parameter named `model`"),
        ({"target": shout, "prompts": [ek.Prompt("a"), ek.Prompt("b", "x")]}, "`prompt` or"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(ws, build, server, arguments, message):
    with pytest.raises(ek.InputError, match=message):
        build.run(**{"cases": questions(2), **arguments})
    assert server.requests == []
    assert not list(ws._store.flush()["runs"])


def test_a_cached_result_keeps_its_cost_and_time_while_its_log_is_free(ws, server):
    server.script = lambda request: Answer("Q0", tokens_in=10, tokens_out=5, delay=0.05)
    model = ek.Model("own", price=PRICE)
    [paid] = rows(ws.execution("monday").run(questions(1), models=model))
    [replayed] = rows(ws.execution("tuesday").run(questions(1), models=model))

    assert len(server.requests) == 1
    assert paid["cost"] == replayed["cost"] == pytest.approx(0.02)
    assert paid["duration_ms"] == replayed["duration_ms"] >= 50
    hit = ws.logs.where(result_id=replayed["id"], cached=True, cost=0, duration_ms=None)
    assert len(hit) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "change", "calls"),
    [
        ({}, {}, 0),
        ({"cache": False}, {}, 1),
        ({"cache_ttl": timedelta(microseconds=1)}, {}, 1),
        ({"caching_keys": ["index-2"]}, {}, 1),
        ({}, {"repeats": 3}, 2),
        ({}, {"cases": [{"scenario": "renamed", "input": "q0"}]}, 1),
        ({}, {"models": ek.Model(MODEL, seed=1)}, 1),
    ],
)
def test_what_the_cache_tells_apart(ws, server, settings, change, calls):
    run = {"cases": questions(1), "models": MODEL}
    ws.execution("first").run(**run)
    ws.execution("second", **settings).run(**run | change)
    assert len(server.requests) == 1 + calls


def test_an_edited_evaluator_is_never_stale(ws, server):
    for limit, score in [(5, 1), (1, 0)]:
        brief = ek.evaluator(lambda output, limit=limit: len(output) < limit, name="brief")
        ws.execution("build", [brief]).run(questions(2), models=MODEL)
        assert ws.results.df()["brief"].tolist() == [score, score]
    assert len(server.requests) == 2


def test_a_failing_case_is_an_error_that_stops_nothing_and_is_not_cached(build, server, capsys):
    faults = {"q1": Fault(400, "Too long."), "q2": Fault(500)}
    server.script = lambda request: faults.get(request.text) or request.text.upper()
    results = build.run(questions(4), models=MODEL, retries=2)

    assert [row["exact_match"] for row in rows(results)] == [1, None, None, 1]
    assert "Too long." in rows(results)[1]["error"]
    assert results.summary().iloc[0][["mean", "pass_rate", "errors"]].tolist() == [1, 0.5, 2]
    assert "2 of 4 results have errors" in capsys.readouterr().err
    assert len(server.requests) == 3 + 3

    faults.clear()
    assert build.run(questions(4), models=MODEL).df()["exact_match"].sum() == 4
    assert len(server.requests) == 6 + 2


def test_a_busy_endpoint_costs_no_case(build, server):
    server.script = lambda request: Fault(429) if request.number % 3 == 0 else request.text.upper()
    assert build.run(questions(30), models=MODEL).df()["exact_match"].sum() == 30


@pytest.mark.slow
@pytest.mark.parametrize(("concurrency", "peak"), [(None, 16), (3, 3)])
def test_concurrency_covers_the_whole_grid(build, server, concurrency, peak):
    server.script = lambda request: Answer("x", delay=0.3 if request.number <= peak else 0)
    build.run(questions(10), models=[MODEL, "gpt-4o"], concurrency=concurrency)
    assert server.peak == peak


@pytest.mark.slow
@pytest.mark.parametrize("through_target", [False, True])
def test_a_wrong_key_stops_the_run_with_one_message(ws, build, server, through_target):
    server.api_key = "right"
    client = ws.client(server.client(api_key="sk-wrong-0123456789"))

    def app(messages):
        return client.chat.completions.create(model=MODEL, messages=messages)

    how = {"target": app} if through_target else {"models": MODEL}
    with pytest.raises(ek.EndpointError, match="Check the key") as caught:
        build.run(questions(500), **how)
    assert "0123456789" not in str(caught.value) + ws.sql("select * from runs").to_csv()
    assert len(server.requests) <= 16
    assert len(ws.results) == 0
    assert ws.executions[["state", "not_run"]].values.tolist() == [["partial", 500]]


@pytest.mark.slow
def test_the_budget_ends_a_run_as_partial_and_a_rerun_completes_it(ws, build, server, capsys):
    server.script = lambda request: Answer(request.text.upper(), tokens_in=30, tokens_out=5)
    model = ek.Model("own", price=PRICE, max_tokens=5)  # Four cents a call.
    partial = build.run(questions(50), models=model, budget_usd=1)

    assert 0.8 < ws.logs.df()["cost"].sum() <= 1
    assert len(partial) == len(server.requests)
    assert partial.summary()["not_run"].tolist() == [50 - len(partial)]
    assert "partial" in capsys.readouterr().err

    assert len(build.run(questions(50), models=model, budget_usd=2)) == 50
    assert len(server.requests) == len(ws.results) == 50
    assert ws.executions[["state", "not_run"]].values.tolist() == [["completed", 0]]


def test_judges_are_logged_apart_and_share_the_budget(ws, server):
    def script(request):
        text = '{"reason": "Fine.", "score": 5}' if request.model == "judge" else "Yes."
        return Answer(text, tokens_in=1, tokens_out=1)

    server.script = script
    build = ws.execution("build", [ek.Fluency()], judge=ek.Model("judge", price=PRICE))
    results = build.run(questions(2), models=ek.Model("own", price=PRICE)).df()

    assert results["cost"].tolist() == pytest.approx([0.003, 0.003])
    assert set(ws.logs.df()["model"]) == {"own"}
    assert sorted(ws.evaluator_logs.df()["result_id"]) == sorted(results["id"])
    assert len(build.run(questions(2, start=2), target=shout, budget_usd=0.001)) == 0


def test_a_dry_run_counts_what_the_run_then_pays_for(ws, server):
    server.script = lambda r: {"reason": "Fine.", "score": 5} if r.model == "gpt-4o" else r.text
    build = ws.execution("build", [ek.Fluency()], judge="gpt-4o")
    grid = {"models": ek.Model("own", price=PRICE, max_tokens=10), "repeats": 2}
    build.run(questions(1), **grid)

    estimate = build.run(questions(4), **grid, dry_run=True)

    assert (estimate.results, estimate.calls, estimate.cached) == (8, 12, 4)
    own = estimate.df().set_index("stage").loc["own"]
    assert own["cost"] == pytest.approx(own["tokens_in"] * 0.001 + 6 * 10 * 0.002)
    assert estimate.cost > own["cost"]
    assert (len(server.requests), len(ws.history)) == (4, 2)
    build.run(questions(4), **grid)
    assert len(server.requests) == 4 + estimate.calls


def test_a_dry_run_needs_no_key(build, server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert build.run(questions(2), models=MODEL, dry_run=True).calls == 2


def test_a_dry_run_does_not_call_a_target_or_pass_its_cost_off_as_nothing(build):
    estimate = build.run(questions(2), target=lambda input: pytest.fail("called"), dry_run=True)
    assert (estimate.calls, estimate.cost) == (None, None)
    assert "cannot be known" in repr(estimate)


def test_models_that_a_gateway_tells_apart_by_a_header_share_no_reply(build, server):
    server.script = lambda request: request.headers["x-portkey-provider"]

    def routed(provider, key):
        headers = {"x-portkey-provider": provider, "x-portkey-api-key": key}
        return server.model(label=provider, extra_headers=headers)

    for key in ("old", "new"):
        results = build.run(questions(1), models=[routed("a", key), routed("b", key)])
        assert [(row["model"], row["output"]) for row in rows(results)] == [("a", "a"), ("b", "b")]
    assert len(server.requests) == 2


def test_credentials_for_a_gateway_are_sent_but_not_stored(ws, build, server):
    fields = {"aws_secret_access_key": "SECRET", "extra_headers": {"x-own": "SECRET"}, "top_k": 3}
    [row] = rows(build.run(questions(1), models=server.model(extra_body=fields)))
    assert fields.items() <= server.requests[0].body.items()
    assert row["params"] == {"top_k": 3}
    assert b"SECRET" not in on_disk(ws)


def test_an_executions_cost_is_unknown_if_any_answers_is(ws, server):
    server.script = lambda request: Fault(400) if request.text == "q0" else "ok"
    priced = server.model(price=ek.Price(0, 0, per_call=2))
    ws.execution("priced").run(questions(3), models=priced)
    ws.execution("mixed").run(questions(3), models=[priced, server.model("unheard-of")])
    assert ws.executions["cost"].fillna(-1).tolist() == [4, -1]


@pytest.mark.parametrize("wording", ["In one word: {input}", "Answer in one word.", "Be\nbrief"])
def test_wording_in_place_of_a_prompts_name_is_refused(wording):
    with pytest.raises(ek.InputError, match="first argument is its name"):
        ek.Prompt(wording)
    assert ek.Prompt(wording, system="Be brief.").name == wording


def test_a_prompt_that_leaves_out_the_input_is_refused(build, server):
    forgetful = ek.Prompt("p", user="Is this positive?")
    with pytest.raises(ek.InputError, match="same messages for every case"):
        build.run(questions(2), models=MODEL, prompts=forgetful)
    assert server.requests == []


def test_no_provider_is_guessed_for_a_name_that_the_users_code_calls(ws, build, server):
    build.run(questions(1), models=["claude-x", server.model()], target=lambda model: "a")
    build.scenario("by hand", model="gemini-x").evaluate(output="a", expected="a")
    build.run(questions(1), models="direct")
    providers = {row["model"]: row["provider"] for row in rows(ws.results)}
    assert providers == {"claude-x": None, "gemini-x": None, MODEL: "local", "direct": "local"}


def test_a_run_with_a_long_prompt_keeps_it_whole(ws, server):
    text = 'Line "one"\n' * 10_000
    for _ in ("sent", "cached"):
        result = ws.execution("e").run([{"input": text}], models=[server.model("m")]).df().iloc[0]
        assert result["messages"][0] == {"role": "user", "content": text}
    requests = [json.loads(request) for request in ws.logs.df()["request"]]
    assert [request["messages"] for request in requests] == [[result["messages"][0]]] * 2
