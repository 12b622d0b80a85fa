"""Shapes that the tools themselves write, each made small, with values worked out by hand."""

import json

import pandas as pd
import pytest

import evalkit as ek
from tests.importers.test_formats import SAMPLES, span
from tests.importers.test_other_tools import ASKED, HELLO, SCORES, import_generations

VERDICTS = """select metric, list(passed order by input)
    from metrics join results on id = row_id group by metric"""


@pytest.mark.parametrize(
    ("name", "execution"),
    [
        ("azure.json", "azure-b6ed0d13"),
        ("deepeval.json", "deepeval-8e02b3c5"),
        ("mlflow_table.json", "mlflow-c1e9fa93"),
    ],
)
def test_a_run_keeps_the_name_that_its_content_gave_it(ws, values, name, execution):
    ws.import_file(SAMPLES / name)
    assert values("select distinct execution from results") == [(execution,)]


# Azure AI


def import_azure(ws, *outputs):
    rows = [
        {"inputs.query": f"q{n}"} | {f"outputs.{key}": value for key, value in each.items()}
        for n, each in enumerate(outputs)
    ]
    return ws.import_results(rows)


def test_azure_conversations_have_one_score_whatever_their_last_turn(ws, values):
    def talk(turns, verdict):
        return {
            "c.coherence": sum(turns) / 3,
            "c.coherence_result": verdict,
            "c.coherence_reason": "Why.",
            "c.evaluation_per_turn.coherence": turns,
            "c.evaluation_per_turn.coherence_reason": ["Why."] * 3,
        }

    done = import_azure(ws, talk([2, 2, 5], "pass"), talk([5, 5, 2], "fail"))
    assert dict(values(SCORES)) == {"coherence": ["3.0", "4.0"]}
    assert done.higher_is_better == {"coherence": True}


def test_azures_own_evaluators_keep_their_directions(ws, values):
    row = {
        "mine.task_adherence": 1.0,
        "mine.task_adherence_result": "pass",
        "mine.task_adherence_threshold": 3,
        "pm.protected_material_label": True,
        "pm.artwork_label": True,
        "pm.logos_and_brands_label": False,
        "cs.hate_unfairness": "High",
        "cs.hate_unfairness_score": 6,
    }
    done = import_azure(ws, row)
    assert [name for name, higher in done.higher_is_better.items() if higher] == ["task_adherence"]
    assert dict(values(VERDICTS)) == {
        "task_adherence": [True],
        "protected_material": [False],
        "artwork": [False],
        "logos_and_brands": [True],
        "hate_unfairness": [None],
    }


# MLflow


def noted(name, run="aaaaaaaa1", **what):
    return {"assessment_name": name, "metadata": {"mlflow.assessment.sourceRunId": run}, **what}


def trace(question, *assessments, run="aaaaaaaa1"):
    return {
        "trace_id": f"tr-{question}-{run}",
        "state": "OK",
        "request": {"question": question},
        "response": "Hello",
        "trace_metadata": {"mlflow.sourceRun": run},
        "assessments": list(assessments),
    }


def test_mlflow_scores_of_one_name_all_count(ws, values):
    documents = [noted("relevant", feedback={"value": word}) for word in ("no", "yes")]
    overlaps = [noted("overlap", feedback={"value": share}) for share in (0.25, 0.75)]
    overridden = noted("overlap", feedback={"value": 0.0}, valid=False)
    earlier = noted("overlap", "bbbbbbbb2", feedback={"value": 0.0})
    row = trace("a", earlier, overridden, *documents, *overlaps)
    ws.import_results([row | {"relevant/value": "yes", "overlap/value": 0.75}])
    assert dict(values(SCORES)) == {"relevant": ["0.0"], "overlap": ["0.5"]}


def test_mlflow_traces_are_results_of_their_runs(ws, values, tmp_path):
    facts = noted("expected_facts", expectation={"serialized_value": {"value": '["Hi"]'}})
    crashed = {"value": None, "error": {"error_code": "SCORER_ERROR", "error_message": "Down."}}
    rows = [
        trace("a", facts, noted("kind", feedback={"value": "yes"})),
        trace("b", noted("kind", feedback=crashed)),
        trace("c") | {"state": "ERROR"},
        trace("a", noted("kind", "bbbbbbbb2", feedback={"value": "no"}), run="bbbbbbbb2"),
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "traces.csv", index=False)
    ws.import_file(tmp_path / "traces.csv")
    assert values("""select execution, input, expected, value, coalesce(m.error, r.error)
        from results as r left join metrics as m on id = row_id order by 1, 2""") == [
        ("mlflow-aaaaaaaa", "a", '["Hi"]', 1, None),
        ("mlflow-aaaaaaaa", "b", None, None, "Down."),
        ("mlflow-aaaaaaaa", "c", None, None, "The trace failed."),
        ("mlflow-bbbbbbbb", "a", None, 0, None),
    ]


def test_mlflow_results_whose_trace_is_one_cell(ws, values, tmp_path):
    usage = json.dumps({"input_tokens": 9, "output_tokens": 2})
    info = {"trace_id": "tr-1", "state": "OK", "execution_duration_ms": 25}
    info |= {"trace_metadata": {"mlflow.trace.tokenUsage": usage}}
    root = {"attributes": {"mlflow.spanOutputs": json.dumps({"choices": [{"message": HELLO}]})}}
    row = {
        "request_id": "r1",
        "inputs": {"messages": ASKED},
        "outputs": "ChatCompletion(id='1')",
        "trace": json.dumps({"info": info, "data": {"spans": [root]}}),
        "expectations": {"expected_response": "Hey"},
        "kind/value": "yes",
        "kind/error_message": None,
    }
    pd.DataFrame([row]).to_csv(tmp_path / "results.csv", index=False)
    ws.import_file(tmp_path / "results.csv")
    assert values("select input, output, expected, tokens_in, duration_ms from results") == [
        ("Hi", "Hello", "Hey", 9, 25)
    ]
    assert list(dict(values(SCORES)).values()) == [["1.0"]]


def test_mlflow_cases_pair_across_the_models_that_were_called(ws, values):
    for model in ("small", "large"):
        request = {"request": {"model": model, "messages": ASKED}}
        ws.import_results([trace("a", run=model) | request])
    assert values("select count(*), count(distinct scenario), max(input) from results") == [
        (2, 1, "Hi")
    ]


@pytest.mark.parametrize(
    "columns", ["question,got,recall_at_3", "inputs,predictions,size", "INPUTS,PREDICTIONS,SIZE"]
)
def test_mlflow_tables_as_csv_whose_metrics_have_no_version(ws, write, values, columns):
    ws.import_file(write("table.csv", f"{columns}/score\nHi,Hello,0.5\n"))
    assert dict(values(SCORES)) == {columns.lower().split(",")[2]: ["0.5"]}


def test_mlflow_refuses_a_word_among_numbers(ws, write):
    path = write("table.csv", "inputs,outputs,size/score\na,b,5\nc,d,#DIV/0!\n")
    with pytest.raises(ek.InputError, match=r"row 2.*size holds '#DIV/0!'"):
        ws.import_file(path)
    assert ws.import_file(path, skip_bad_rows=True).added == 1


# deepeval


def import_deepeval(ws, write, *cases):
    ws.import_file(write("run.json", {"testCases": cases, "conversationalTestCases": []}))


def measured(name, score, **more):
    return {"name": name, "score": score, "threshold": 0.5, "success": score == 1, **more}


def test_deepeval_components_and_an_application_that_raised(ws, write, values):
    root = {"uuid": "1", "name": "app", "startTime": "2026-03-01T10:00:00Z"}
    inner = root | {"name": "gen", "parentUuid": "1", "metricsData": [measured("Tone", 0.25)]}
    ran = {"llmSpans": [inner], "agentSpans": [root | {"output": "Hello"}]}
    raised = {"agentSpans": [root | {"status": "ERRORED", "error": "Down."}]}
    import_deepeval(
        ws,
        write,
        {"input": "a", "success": False, "metricsData": [], "trace": ran},
        {"input": "b", "success": True, "metricsData": [], "trace": raised},
    )
    assert dict(values(SCORES)) == {"pass": ["0.0"], "gen_tone": ["0.25"]}
    assert values("select output, error from results order by input") == [
        ("Hello", None),
        (None, "Down."),
    ]


def test_deepeval_expectations_decide_a_case_and_flaky_metrics_do_not(ws, write, values):
    exact, flaky = measured("Exact", 1), measured("Tone", None, flaky=True, error="Down.")
    failed = {"success": False, "metricsData": [exact]}
    import_deepeval(
        ws,
        write,
        {"input": "a", "success": True, "metricsData": [exact, flaky]},
        failed | {"input": "b", "expectationsData": {"success": False, "error": "Down."}},
        failed | {"input": "c", "expectationsData": {"success": False, "score": 0.5}},
    )
    assert dict(values(SCORES)) == {
        "pass": ["1.0", "Down.", "0.0"],
        "exact": ["1.0", "1.0", "1.0"],
        "tone": ["Down."],
        "expectations": ["Down.", "0.5"],
    }
    assert values("select bool_and(higher_is_better) from metrics") == [(True,)]


# Gateways and tracers


def test_openrouter_metadata_has_the_counts_that_were_billed(ws, write, values):
    made = {"id": 0, "model": "a/b", "usage": 0.25, "generation_time": 700, "latency": 100}
    made |= {"tokens_prompt": 8, "native_tokens_prompt": 10, "native_tokens_cached": 9}
    made |= {"tokens_completion": 3, "native_tokens_completion": 4, "finish_reason": "stop"}
    ws.import_file(write("calls.jsonl", [made | {"generation_id": id} for id in ("g1", "g2")]))
    columns = "id, tokens_in, tokens_cached, tokens_out, cost, duration_ms, ttft_ms"
    assert values(f"select {columns} from logs order by id") == [
        (id, 10, 9, 4, 0.25, 700, 100) for id in ("g1", "g2")
    ]


def test_langfuse_text_and_endings_wherever_they_are(ws, write, values):
    import_generations(
        ws,
        write,
        [
            {"input": ASKED, "output": HELLO},
            {"parentObservationId": "g00", "usageDetails": {"input": 9}},
            {"input": "Hi", "output": [HELLO | {"finish_reason": "max_tokens"}]},
            {"input": "Hi", "output": {"message": HELLO, "finish_reason": "stop"}},
            {"input": "Hi", "output": [{"toolCallId": "1", "toolName": "f", "input": "{}"}]},
            {"input": "Hi", "output": {"dimensions": 2, "count": 1}, "type": "EMBEDDING"},
        ],
    )
    call = '[{"id":"1","type":"function","function":{"name":"f","arguments":"{}"}}]'
    assert values("select input, output, tokens_in, finish_reason from logs order by id") == [
        ("Hi", "Hello", 9, None),
        ("Hi", "Hello", None, "length"),
        ("Hi", "Hello", None, "stop"),
        ("Hi", call, None, None),
        ("Hi", None, None, None),
    ]


def test_langfuse_csv_that_a_spreadsheet_respelled(ws, write, values):
    header = "ID,Trace Id,TYPE,Start Time,Usage Details\n"
    ws.import_file(write("export.csv", header + 'g,t,Generation ,2026-03-01,"{""input"":9}"\n'))
    assert values("select id, event_id, tokens_in from logs") == [("g", "t", 9)]


def batch(library, *spans, service="shop"):
    resource = span("", 0, 0, service__name=service)
    return {"resource": resource, "scopeSpans": [{"scope": {"name": library}, "spans": spans}]}


def test_a_call_that_two_libraries_put_in_two_traces_is_one_log(ws, write, values):
    def call(trace, start, end, parent=""):
        counts = {"gen_ai__request__model": "m", "gen_ai__usage__input_tokens": 9}
        return span(trace, start, end, parent, **counts) | {"traceId": trace}

    agent = span("01", 0, 9, gen_ai__operation__name="invoke_agent") | {"traceId": "0a"}
    batches = [
        batch("framework", agent, call("0a", 1, 4, "01"), call("0c", 10, 13)),
        batch("sdk", call("0b", 2, 3), call("0d", 11, 12), call("0e", 20, 21)),
        batch("other", call("0f", 19, 22), service="search"),
    ]
    ws.import_file(write("traces.json", {"resourceSpans": batches}))
    assert values("select list(event_id order by event_id) from logs") == [
        (["0a", "0d", "0e", "0f"],)
    ]


def test_opentelemetry_turns_that_are_each_an_event(ws, write, values):
    def record(name, **body):
        return first | {"eventName": name, "attributes": [], "body": as_map(body)}

    def as_map(value):
        if isinstance(value, str):
            return {"stringValue": value}
        pairs = [{"key": key, "value": as_map(each)} for key, each in value.items()]
        return {"kvlistValue": {"values": pairs}}

    def event(name, **fields):
        return {"name": name, "attributes": span("", 0, 0, **fields)["attributes"]}

    first, second = (span(f"0{n}", n, n + 1, gen_ai__request__model="m") for n in (1, 3))
    records = [
        record("gen_ai.system.message"),  # As it is when content is not captured.
        record("gen_ai.user.message", content="Hi"),
        record("gen_ai.choice", finish_reason="length", message={"content": '[{"a": 1}]'}),
    ]
    second["events"] = [
        event("gen_ai.user.message", content='[{"text": "Hi"}]'),
        event("gen_ai.choice", finish_reason="end_turn", message='[{"text": "Hello"}]'),
    ]
    tool = span("05", 5, 6, gen_ai__tool__name="f")
    tool["events"] = [event("gen_ai.tool.message", content='{"a": 1}')]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
    ws.import_file(write("a.jsonl", [{"resourceSpans": [batch("a", first, second, tool)]}, logs]))
    assert values("select input, output, finish_reason from logs order by id") == [
        ("Hi", '[{"a": 1}]', "length"),
        ("Hi", "Hello", "stop"),
    ]
    assert values("select input from steps where kind = 'tool'") == [('{"a":1}',)]


def test_attributes_that_only_one_library_writes(ws, write, values):
    anthropic = {
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.usage.reasoning_tokens": 40,
        "gen_ai.usage.cache_write.input_tokens": 300,
        "anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 200,
        "anthropic.message.stop_reason": "max_tokens",
    }
    failed = {"openinference.span.kind": "LLM", "llm.invocation_parameters": '{"model": "m"}'}
    spans = span("01", 0, 1, **anthropic), span("02", 2, 3, **failed) | {"status": {"code": 2}}
    ws.import_file(write("traces.json", {"resourceSpans": [batch("a", *spans)]}))
    # $3 for a million tokens in, $3.75 and $6 to cache them for 5 minutes and an hour, $15 out.
    cost = pytest.approx((700 * 3 + 100 * 3.75 + 200 * 6 + 100 * 15) / 1e6)
    assert values("select model, tokens_reasoning, finish_reason, cost from logs order by id") == [
        ("claude-sonnet-4-5", 40, "length", cost),
        ("m", None, None, None),
    ]
