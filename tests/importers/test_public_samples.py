"""Files written by real tools, with totals that were worked out from the files themselves."""

import json

import pytest
from pytest import approx

import evalkit as ek

TOKENS = "count(*), sum(tokens_in), sum(tokens_out)"
TAVILY = ["tavily_search", "tavily_extract"]


@pytest.fixture
def load(ws, shared):
    def load(name):
        done = ws.import_file(shared / "formats" / name)
        again = ws.import_file(shared / "formats" / name)
        assert (again.added, again.duplicates, again._outcome.beside) == (0, done.added, {})
        return done

    return load


@pytest.mark.slow
def test_http_exchanges(load, values):
    load("openai-http/pairs.jsonl")
    totals = "count(tokens_in), sum(tokens_in), sum(tokens_out), sum(tokens_cached)"
    host = "if(provider in ('local', 'ollama.com'), 'ollama', provider)"
    assert values(
        f"select {host}, count(*), {totals}, sum(tokens_reasoning) from logs group by 1 order by 1"
    ) == [
        ("deepseek", 3, 3, 659, 343, 512, 265),
        ("groq", 6, 3, 688, 153, 256, 82),
        ("ollama", 2, 2, 342, 209, None, None),
        ("openai", 24, 19, 11177, 849, 6060, 512),
        ("openrouter", 5, 4, 907, 329, 682, 189),
    ]
    failures = "select status_code, count(*) from logs where not success group by 1 order by 1"
    assert values(failures) == [(200, 2), (400, 4), (404, 2), (429, 1)]
    assert values("select cost from logs where cost_source = 'reported' order by 1") == [
        (0,),
        (0.000669,),
    ]
    assert values("""select count(duration_ms),
        count(*) filter (output = 'The capital of the UK is London.'),
        count(*) filter (model = 'x-ai/grok-4'), count(*) filter (success and tokens_in is null),
        count(*) filter (regexp_matches(response, '"tool_calls":\\[\\{|"type":"function_call"')),
        count(*) filter (request_type = 'embeddings' and success and tokens_out is null)
        from logs""") == [(0, 1, 1, 1, 10, 2)]
    assert values("select input from logs where output = '2 + 2 equals 4.'") == [
        ("What is 2 + 2?",)
    ]


def test_http_exchanges_line_by_line(ws, shared):
    path = shared / "formats/openai-http/pairs.jsonl"
    records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    numbers = {record["source"]: number for number, record in enumerate(records, 1)}
    ws.import_logs(path, prices={"gpt-5.6-sol": ek.Price(1, 0, cached=0.25, cache_write=2)})
    logs = ws.logs.df()
    logs.index = [numbers[metadata["source"]] for metadata in logs.metadata]
    logs = logs.sort_index()

    def lines(chosen):
        return logs.index[chosen].tolist()

    assert set(range(1, 43)) - set(logs.index) == {21, 22}  # The polls of line 20.
    assert logs.tokens_in[20] == 15
    failed = {5: 400, 6: 400, 16: 400, 25: 404, 27: 404, 28: 400, 30: 200, 35: 429, 36: 200}
    assert logs.status_code[~logs.success].to_dict() == failed
    assert lines(logs.error.notna()) == [*failed]
    assert lines(logs.tokens_in.isna()) == [5, 6, 16, 25, 27, 28, 30, 35, 42]
    assert logs.cost[logs.cost_source == "reported"].to_dict() == {36: 0, 37: 0.000669}
    assert sum("server_ms" in metadata for metadata in logs.metadata) == 25 - 2
    whole_streams = [7, 8, 9, 17, 18, 19, 31, 33, 37, 42]
    assert (logs.output[whole_streams].str.len() > 0).all()
    assert logs.output[8] == "The capital of the UK is London."
    counts = logs[["tokens_in", "tokens_out"]]
    assert counts.loc[[9, 31, 37]].to_numpy().tolist() == [[13, 11], [304, 49], [43, 36]]
    assert (logs.tokens_out[36], logs.tokens_reasoning[36]) == (10, 11)
    assert (logs.tokens_in[32], logs.tokens_cached[32]) == (563, 512)
    assert logs.tokens_cached[[10, 11]].tolist() == [0, 4012]
    assert logs.cost[[10, 11]].tolist() == approx([(8 + 4012 * 2) / 1e6, (8 + 4012 / 4) / 1e6])
    assert logs.model[[32, 38]].tolist() == ["deepseek-v4-flash", "x-ai/grok-4"]
    calls = logs.response.str.contains(r'"tool_calls":\[\{|"type":"function_call"', na=False)
    assert lines(calls) == [2, 3, 7, 13, 17, 19, 31, 32, 39, 41]
    assert lines(logs.tokens_in.notna() & logs.tokens_out.isna()) == [23, 24]
    assert logs.output[[23, 24]].isna().all()


def test_saved_streams(load, values):
    load("openai-http/*.sse")
    assert values(
        "select tokens_in, tokens_out, metadata ->> 'finish_reason', output <> '' "
        "from logs order by 2"
    ) == [
        (79, 1, "length", True),
        (79, 11, "stop", True),
        (79, 42, "stop", True),
        (149, 60, "tool_calls", True),
    ]
    [(refusal,), (first,), (calls,)] = values(
        "select output from logs where tokens_out > 1 order by tokens_out"
    )
    assert refusal.startswith("I'm sorry, I can't assist")
    assert len(json.loads(calls)) == 2
    [(answers,)] = values(
        "select response ->> '$.choices[*].message.content' from logs where tokens_out = 42"
    )
    assert [json.loads(answer)["city"] for answer in answers] == ["San Francisco"] * 3
    assert first == answers[0]


@pytest.mark.slow
def test_batches(ws, load, values, shared):
    with pytest.raises(ek.InputError, match="no results"):
        ws.import_logs(shared / "formats/openai-batch/complete.input.jsonl")
    load("openai-batch/complete.output.jsonl")
    assert values(f"select {TOKENS}, count(input) from logs") == [(3, 28, 279, 3)]
    assert values("select output[:9] from logs where input = 'Spagetti'") == [("Spaghetti",)]
    # Half of $0.50 and $1.50 a million.
    assert values("select sum(cost) from logs") == [(approx((28 * 0.25 + 279 * 0.75) / 1e6),)]
    done = ws.import_logs(shared / "formats/openai-batch")
    assert "custom_id '2'" in " ".join(done.notes)
    assert values(f"select {TOKENS} from logs where input is not null") == [(5, 28 + 19, 279 + 108)]
    assert values(
        "select request_type, tokens_in, tokens_out from logs where input is null order by 1"
    ) == [
        ("chat", 26, 170),
        ("embeddings", 10, None),
        ("responses", 243, 114),
    ]
    assert values("select bool_and(success), count(duration_ms) from logs") == [(True, 0)]
    assert values("select distinct cost_source from logs where cost is not null") == [("computed",)]
    assert ws.import_logs(shared / "formats/openai-batch").added == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens", "durations", "tools"),
    [
        ("jaeger-helm", (3776, 130, 1792), [2274.8, 1797.2], ["helm_list_releases"]),
        ("tempo-helm", (4648, 129, 0), [1816.3, 2703.3], ["helm_list_releases"]),
        ("openinference-rag", (629, 19, 0), [1274.2], []),
        ("openinference-agent-cut", (None, None, None), [1938.0, 2970.9, 29764.0], TAVILY),
    ],
)
def test_traces_give_one_log_for_each_call(ws, load, values, name, tokens, durations, tools):
    load(f"otel/{name}.json")
    logs = ws.logs.df()
    assert sorted(logs.duration_ms.round(1)) == sorted(durations)
    assert logs.event_id.nunique() == 1
    assert values("select sum(tokens_in), sum(tokens_out), sum(tokens_cached) from logs") == [
        tokens
    ]
    assert logs.success.all() and logs.input.notna().all() and logs.output.notna().all()
    assert set(logs.provider.dropna()) <= {"openai"}
    assert "reported" not in set(logs.cost_source)
    steps = ws.steps.df()
    assert sorted(steps.log_id[steps.kind == "model"]) == sorted(logs.id)
    assert steps.name[steps.kind == "tool"].tolist() == tools
    assert steps.output[steps.kind == "tool"].notna().all() and steps.error.isna().all()
    assert set(steps.parent_id.dropna()) < set(steps.id)


@pytest.mark.slow
def test_inspect(load, values):
    done = load("inspect")
    assert "'cancelled'" in " ".join(done.notes)
    assert values(f"""select {TOKENS}, round(avg(coalesce(match, model_graded_fact)), 4),
        round(stddev(match) / sqrt(count(*)), 4),
        list(scenario order by scenario) filter (match = 0),
        count(duration_ms), any_value(provider || '/' || model)
        from results group by execution order by 1""") == [
        (1, 52, 61, 1, None, None, 0, "openai/gpt-4o-mini"),
        (3, 192, 6, 0.6667, 0.3333, ["popularity.3"], 3, "openai/gpt-4o-mini"),
        (10, 620, 20, 0.8, 0.1333, ["popularity.3", "popularity.7"], 0, "openai/gpt-4o-mini"),
    ]
    assert values("select count(expected), count(output), max(cost_source) from results") == [
        (13, 14, "computed")
    ]
    linked = "join results on result_id = results.id where log.input not like '%attachment://%'"
    calls = "select count(*), sum(log.tokens_in), sum(log.tokens_out) from"
    assert values(f"{calls} logs as log {linked}") == [(14, 864, 87)]
    assert values(f"{calls} evaluator_logs as log {linked}") == [(1, 235, 141)]


@pytest.mark.slow
def test_promptfoo(load, values):
    load("promptfoo/sample-export.json")
    assert values(f"""select {TOKENS}, count(distinct scenario), sum(pass), count(error),
        round(avg(score), 4), round(sum(cost), 6), sum(duration_ms) from results""") == [
        (4, 156, 708, 2, 0, 0, 0.6458, 0.003981, 21687)
    ]
    by_model = "select model, round(avg(score), 4) from results group by 1 order by 1"
    assert values(by_model) == [("gpt-5", 0.5833), ("gpt-5-mini", 0.7083)]
    assertions = (
        "select count_if(passed), count(*) from metrics where metric not in ('pass', 'score')"
    )
    assert values(assertions) == [(9, 14)]
    assert values("select sum(tokens_reasoning) from logs") == [(576,)]
    assert values(f"select {TOKENS} from evaluator_logs") == [(4, 848, 141)]


@pytest.mark.slow
def test_promptfoo_replies_from_its_own_cache(load, values):
    load("promptfoo/simple-cli-output.json")
    assert values(
        "select count(*), sum(pass), count(tokens_in), count(duration_ms) from results"
    ) == [(8, 8, 0, 0)]
    assert values("""select bool_and(cached), sum(tokens_total), count(tokens_cached),
        round(sum(cost), 5), sum(duration_ms) from logs""") == [(True, 190, 0, 0.00006, 51)]


def test_litellm(load, values):
    load("litellm")
    shared = ("gpt-4o", True, False, 10, 20, approx(0.000225), "reported", 4.583)
    assert values("""select model, success, cached, tokens_in, tokens_out, cost, cost_source,
        duration_ms, input, output from logs order by output""") == [
        (*shared, "Hello, world!", "hi"),
        (*shared, None, None),
    ]


@pytest.mark.slow
def test_langfuse(load, values):
    load("langfuse")
    assert values(f"""select {TOKENS}, round(sum(cost), 8), sum(toxicity), sum(hallucination),
        sum(correctness), bool_and(success) from logs group by event_id order by 2""") == [
        (1, 62, 85, 0.0009275, 0, 0, None, True),
        (2, 140, 44, 0.000632, 0.8, 0, None, True),
        (2, 293, 106, 0.00028525, 0, 0.9, 1, True),
    ]
    assert values("select kind, count(*), count(log_id) from steps group by 1 order by 1") == [
        ("agent", 3, 0),
        ("chain", 1, 0),
        ("model", 5, 5),
        ("tool", 3, 0),
    ]
    # From the timestamps, which are to the millisecond.
    assert values("select list(duration_ms order by duration_ms) from logs") == [
        ([1036, 1065, 1150, 3043, 3289],)
    ]
    assert values("select distinct metric from metrics where higher_is_better") == [
        ("correctness",)
    ]
