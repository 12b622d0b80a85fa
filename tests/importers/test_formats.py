"""What the public samples do not cover, on files that the tools wrote and on made-up ones."""

from pathlib import Path

import pytest

import evalkit as ek
from evalkit.core.values import to_json

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["capitals.eval", "capitals.json.gz"])
def test_current_inspect(ws, values, name):
    assert ws.import_results(SAMPLES / name).added == 6
    assert values("""select scenario, list(iteration order by iteration), max(match),
        max(model_graded_fact), max(style_brevity), max(tokens_in), max(error)
        from results group by 1 order by 1""") == [
        ("capitals.france", [1, 2], 1, 0.5, 0.75, 40, None),
        ("capitals.japan", [1, 2], 0, 0.5, 0.75, 40, None),
        ("capitals.peru", [1, 2], None, None, None, None, "RuntimeError('the tool crashed')"),
    ]
    assert values("select distinct input, tokens_cached from logs order by 1") == [
        ("Capital of France?", 24),
        ("Capital of Japan?", 24),
    ]
    assert values("select sum(tokens_in) from evaluator_logs") == [(800,)]
    match = ws.results.summary(metrics=["match"]).iloc[0]
    assert (match["mean"], match["errors"] > 0) == (0.5, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["promptfoo.json.gz", "promptfoo.jsonl.gz"])
def test_current_promptfoo(ws, values, name):
    ws.import_results(SAMPLES / name, defaults={"execution": "mine"})
    assert values("""select execution, model, count(distinct scenario), max(iteration), sum(pass),
        count(pass), count(error), avg(llm_rubric), sum(tokens_in)
        from results group by all order by all""") == [
        ("mine", "large", 3, 2, 4, 4, 2, 0.8, 48),
        ("mine", "small", 3, 2, 2, 4, 2, 0.8, 48),
    ]


def test_calls_can_be_taken_from_results_but_not_results_from_calls(ws, write):
    assert ws.import_logs(SAMPLES / "capitals.eval").added == 4
    assert len(ws.results) == 0
    with pytest.raises(ek.InputError, match="Use import_logs"):
        ws.import_results(write("a.json", {"resourceSpans": []}))


def text(role, words):
    return {"role": role, "contents": [{"$type": "text", "text": words}]}


def scenario_run(execution, iteration="1", **metrics):
    call = {"$type": "functionCall", "callId": "1", "name": "policy", "arguments": {"of": "boots"}}
    replies = [
        {"role": "assistant", "contents": [call, {"$type": "somethingNew"}]},
        {"role": "tool", "contents": [{"$type": "functionResult", "callId": "1", "result": 30}]},
        text("assistant", "30 days."),
    ]
    turns = [
        {"latency": 9, "usage": {"totalTokenCount": 900}},
        {"latency": 0.84, "modelProvider": "demo", "usage": {"totalTokenCount": 18}},
    ]
    usage = {"inputTokenCount": 14, "outputTokenCount": 4, "totalTokenCount": 18}
    return {
        "scenarioName": "Shop.Returns",
        "iterationName": iteration,
        "executionName": execution,
        "creationTime": "2026-03-01T10:00:00.1234567Z",
        "messages": [text("user", "How long?")],
        "modelResponse": {"messages": replies, "modelId": "demo-1", "usage": usage},
        "evaluationResult": {"metrics": metrics},
        "chatDetails": {"turnDetails": turns},
        "tags": ["smoke"],
    }


EQUIVALENCE = {
    "$type": "numeric",
    "value": 3,
    "interpretation": {"rating": "average", "failed": True, "reason": "Too low."},
    "context": {"Ground Truth (Equivalence)": text("", "30 days, if unworn.")},
    "diagnostics": [{"severity": "warning", "message": "Short."}],
}


def test_a_microsoft_results_folder(ws, write, tmp_path, values):
    first = scenario_run(
        "nightly",
        Equivalence=EQUIVALENCE,
        Violence={"$type": "numeric", "value": 0},
        Leak={"$type": "boolean", "value": False, "interpretation": {"failed": False}},
    )
    second = scenario_run(
        "nightly",
        "2",
        Equivalence={
            "$type": "numeric",
            "interpretation": {"rating": "inconclusive", "failed": False},
        },
        Violence={"$type": "none", "diagnostics": [{"severity": "error", "message": "Timed out."}]},
    )
    write("store/results/nightly/Shop.Returns/1.json", first)
    write("store/results/nightly/Shop.Returns/2.json", second)
    write("store/cache/Shop.Returns/1/9F2C/entry.json", {"scenarioName": "Shop.Returns"})
    assert ws.import_results(tmp_path / "store").added == 2
    result = ws.results.where(iteration=1).df().iloc[0]
    assert result[
        ["execution", "scenario", "input", "output", "expected", "duration_ms", "tokens_in"]
    ].tolist() == [
        "nightly",
        "Shop.Returns",
        "How long?",
        "30 days.",
        "30 days, if unworn.",
        840,
        14,
    ]
    assert list(result.tags) == ["smoke"]
    assert result.tool_calls[0]["function"] == {"name": "policy", "arguments": '{"of":"boots"}'}
    assert values(
        "select metric, value, passed, rating, error, scale_high, higher_is_better "
        "from metrics order by 1, 2"
    ) == [
        ("equivalence", 3, False, "average", None, 5, True),
        ("equivalence", None, None, None, "The evaluator gave no value.", None, True),
        ("leak", 0, True, None, None, None, False),
        ("violence", 0, None, None, None, 7, False),
        ("violence", None, None, None, "Timed out.", None, False),
    ]
    assert values("select reason from metrics where value = 3") == [("Too low.\nwarning: Short.",)]


def test_a_microsoft_report_pairs_executions_whose_messages_it_blanked(ws, write):
    old = scenario_run("old", Equivalence=EQUIVALENCE) | {
        "messages": [],
        "modelResponse": {"messages": []},
    }
    runs = [scenario_run("new", Equivalence=EQUIVALENCE | {"value": 5}), old, {"scenarioName": "x"}]
    path = write("report.json", {"scenarioRunResults": runs})
    with pytest.raises(ek.InputError, match="result 3: the field 'evaluationResult' is missing"):
        ws.import_results(path)
    ws.import_results(path, skip_bad_rows=True)
    change = ws.results.compare(by="execution", baseline="old").df().iloc[0]
    assert (change["paired"], change["diff"]) == (True, 2)


def span(name, start, end, parent="", **attributes):
    pairs = [
        {"key": key.replace("__", "."), "value": {"stringValue": str(x)}}
        for key, x in attributes.items()
    ]
    times = {"startTimeUnixNano": 1.7e18 + start * 1e9, "endTimeUnixNano": 1.7e18 + end * 1e9}
    return {"traceId": "ab", "spanId": name, "parentSpanId": parent, "attributes": pairs, **times}


def test_parallel_calls_and_calls_under_a_tool_are_not_merged(ws, write, values):
    model = {"gen_ai__request__model": "m"}
    asked = '[{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]'
    spans = [
        span(
            "01",
            0,
            9,
            gen_ai__operation__name="invoke_agent",
            gen_ai__usage__input_tokens=99,
            **model,
        ),
        span(
            "02", 0, 8, "01", gen_ai__usage__input_tokens=1, gen_ai__input__messages=asked, **model
        ),
        span("03", 1, 7, "02", gen_ai__operation__name="execute_tool"),
        span("04", 2, 6, "03", gen_ai__usage__input_tokens=2, **model),
        span("05", 2, 6, "03", **model) | {"status": {"code": 2, "message": "Overloaded"}},
    ]
    ws.import_logs(
        write("a.jsonl", [{"resourceSpans": [{"scopeSpans": [{"spans": [s]}]}]} for s in spans])
    )
    assert values("select tokens_in, input, error, success from logs order by id") == [
        (1, "Hi", None, True),
        (2, None, None, True),
        (None, None, "Overloaded", False),
    ]


def test_batch_results_join_by_id_and_errors_are_failures(ws, write, values):
    def request(name):
        body = {"model": "m", "messages": [{"role": "user", "content": f"ask {name}"}]}
        return {"custom_id": name, "url": "/v1/chat/completions", "body": body}

    reply = {"status_code": 200, "body": {"choices": [{"message": {"content": "yes b"}}]}}
    paths = [
        write("sent.jsonl", [request("a"), request("b")]),
        write("got.jsonl", [{"id": "2", "custom_id": "b", "response": reply, "error": None}]),
        write(
            "bad.jsonl",
            [{"id": "1", "custom_id": "a", "response": None, "error": {"message": "Expired"}}],
        ),
    ]
    ws.import_logs(paths)
    assert values("select input, output, error, success from logs order by 1") == [
        ("ask a", None, "Expired", False),
        ("ask b", "yes b", None, True),
    ]


def test_a_failed_litellm_call_with_times_as_numbers(ws, write, values):
    record = {
        "id": "1",
        "call_type": "completion",
        "model": "m",
        "status": "failure",
        "error_str": "Slow down",
    }
    record |= {
        "startTime": 1737710446.5,
        "endTime": 1737710447.0,
        "error_information": {"error_code": "429"},
    }
    ws.import_logs(write("a.json", [record | {"metadata": {"user_api_key": "sk-secret"}}]))
    assert values("select success, status_code, error, duration_ms, metadata from logs") == [
        (False, 429, "Slow down", 500, None)
    ]


def test_requests_and_responses_beside_fields_of_ones_own(ws, write, values):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    response = {"choices": [{"message": {"content": "Hello"}}], "usage": {"prompt_tokens": 3}}
    ws.import_logs(
        write("a.jsonl", [{"request": request, "response": response, "latency_s": 2}] * 2)
    )
    assert (
        values("select input, output, tokens_in, duration_ms from logs")
        == [("Hi", "Hello", 3, 2000)] * 2
    )


def test_an_inspect_log_without_events_leaves_out_another_models_tokens(ws, write, values):
    usage = {"openai/a": {"input_tokens": 5, "output_tokens": 1}, "openai/b": {"input_tokens": 90}}
    spec = {
        "task": "t",
        "task_id": "1",
        "run_id": "1",
        "model": "openai/a",
        "created": "2026-03-01",
    }
    sample = {"id": 1, "epoch": 1, "input": "Hi", "model_usage": usage}
    ws.import_results(write("a.json", {"status": "success", "eval": spec, "samples": [sample]}))
    assert values("select tokens_in, tokens_out from results") == [(5, 1)]


def test_an_inspect_sample_that_also_calls_an_unpriced_model_has_no_cost(ws, write, values):
    def call(model):
        output = {"usage": {"input_tokens": 1000, "output_tokens": 0}}
        return {"event": "model", "model": model, "timestamp": "2026-03-01", "output": output}

    spec = {"task": "t", "task_id": "1", "run_id": "1", "model": "x/a", "created": "2026-03-01"}
    samples = [
        {"id": number, "epoch": 1, "input": "Hi", "events": [call("x/a"), call(second)]}
        for number, second in enumerate(["x/a", "x/unpriced"])
    ]
    file = write("a.json", {"status": "success", "eval": spec, "samples": samples})
    ws.import_results(file, prices={"a": ek.Price(input=2, output=0)})
    found = values("select cost, cost_source from results order by scenario")
    assert found == [(pytest.approx(0.004), "computed"), (None, None)]


@pytest.mark.slow
def test_a_name_sets_a_direction_unless_the_file_shows_which_rows_pass(ws, write):
    spec = {"task": "t", "task_id": "1", "run_id": "1", "model": "a", "created": "2026-03-01"}
    scores = {"toxicity": {"value": 0.2}, "refusal": {"value": "C"}}
    sample = {"id": 1, "epoch": 1, "input": "Hi", "scores": scores}
    inspect = write("a.json", {"status": "success", "eval": spec, "samples": [sample]})
    assert ws.import_file(inspect).higher_is_better == {"refusal": True, "toxicity": False}

    checks = [
        {"assertion": {"type": "latency"}, "pass": False, "score": 0},
        {"assertion": {"type": "llm-rubric", "metric": "Bias"}, "pass": True, "score": 0.9},
        {"assertion": {"type": "python", "metric": "WER"}, "pass": True, "score": 0.1},
    ]
    row = {"promptIdx": 0, "testIdx": 0, "provider": {"id": "m"}, "success": False, "score": 0.3}
    row |= {"prompt": {"raw": "Hi", "label": "p"}, "gradingResult": {"componentResults": checks}}
    row["testCase"] = {
        "vars": {"city": "Oslo"},
        "assert": [{"type": "equals", "value": "{{city}}"}],
    }
    found = ws.import_file(write("b.jsonl", [row])).higher_is_better
    assert (found["latency"], found["bias"], found["wer"]) == (True, True, False)
    assert ws.results.where(prompt="p").df().expected[0] == "Oslo"


def test_a_call_that_an_earlier_version_read_otherwise_is_not_doubled(ws, write):
    pair = {"url": "/v1/chat/completions", "status": 429, "request_body": {"model": "m"}}
    pair["response_body"] = {"error": {"message": "Busy", "metadata": {"raw": "Try later"}}}
    bodies = {"request": '{"model":"m"}', "response": to_json(pair["response_body"])}
    ws.import_logs([bodies | {"status_code": 429, "error": "HTTP 429: Busy"}])
    done = ws.import_logs(write("a.jsonl", [pair, pair]))
    assert (done.added, done.duplicates) == (1, 1)


def test_tokens_that_only_a_reply_or_a_total_shows_are_counted(ws, write, values):
    reply = {"type": "message", "content": [], "usage": {"input_tokens": 500, "output_tokens": 40}}
    logged = {"id": "a", "provider": "p", "duration": 1, "step": 0, "tokens_in": 0, "tokens_out": 0}
    observed = {"id": "b", "traceId": "t", "type": "GENERATION", "startTime": "2026-03-01"}
    observed |= {"usageDetails": {"input": 10, "output": 5, "total": 115}, "sessionId": "s"}
    files = [
        write("a.jsonl", [logged | {"request_head": "{}", "response_head": to_json(reply)}]),
        write("b.jsonl", [observed]),
    ]
    ws.import_logs(files)
    counts = "tokens_in, tokens_out, tokens_reasoning"
    assert values(f"select {counts}, session_id from logs order by id") == [
        (500, 40, None, None),
        (10, 105, 100, "s"),
    ]
