"""The files of evaluation tools, gateways and tracers, read with no mapping."""

import html
import json

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

import evalkit as ek
from tests.importers.test_formats import SAMPLES, scenario_run, span

SCORES = """select metric, list(coalesce(value::varchar, m.error, reason) order by input)
    from metrics as m join results on id = row_id group by metric"""
HELLO = {"role": "assistant", "content": "Hello"}
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.mark.slow
def test_azure_gives_one_metric_for_the_many_keys_of_a_score(ws, values):
    saved = json.loads((SAMPLES / "azure.json").read_text())
    ws.import_file(SAMPLES / "azure.json")
    failed = "The evaluator gave no value."
    assert dict(values(SCORES)) == {  # Chad, France, Peru.
        "f1_score": ["0.0", "1.0", "0.0"],
        "rouge": ["0.0", "1.0", "0.0"],
        "length_value": [failed, "5.0", failed],
        "short": [failed, "1.0", failed],
        "bare": ["11.0", "5.0", "11.0"],
    }
    assert values("select avg(f1_score) from results") == [(saved["metrics"]["f1.f1_score"],)]
    row = ws.results.where(expected="Paris").df().iloc[0]
    assert (row.input, row.output, row.metadata) == (
        "Capital of France?",
        "Paris",
        {"topic": "europe"},
    )
    assert ws.import_results(saved).added == 0
    assert values("select distinct kind, scale_high from metrics where metric = 'rouge'") == [
        ("bounded", 1)
    ]


def test_azure_harms_rows_that_do_not_apply_and_failed_targets(ws, values, tmp_path):
    def row(asked, answer, severity, tools, why):
        return {
            "inputs.my_question": asked,
            "inputs.answer": "The data set's own.",
            "outputs.answer": answer,
            "outputs.safety.violence": "Low",
            "outputs.safety.violence_score": severity,
            "outputs.safety.violence_result": "pass",
            "outputs.safety.violence_threshold": 3,
            "outputs.safety.violence_total_tokens": 900,
            "outputs.tools.tool_call_accuracy": tools,
            "outputs.tools.gpt_tool_call_accuracy": tools,
            "outputs.tools.tool_call_accuracy_reason": why,
        }

    rows = [row("a", "x", 0, 3, "Not applicable: none."), row("b", "y", 2, 5, "Fine.")]
    pd.DataFrame([*rows, row("c", "(Failed)", None, None, None)]).to_csv(tmp_path / "rows.csv")
    done = ws.import_results(tmp_path / "rows.csv", columns={"input": "inputs.my_question"})
    assert dict(values(SCORES)) == {
        "violence": ["0.0", "2.0"],
        "tool_call_accuracy": ["Not applicable: none.", "5.0"],
    }
    assert done.higher_is_better == {"violence": False, "tool_call_accuracy": True}
    assert values("select output, error from results order by input") == [
        ("x", None),
        ("y", None),
        (None, "The target failed."),
    ]


def test_a_tools_table_is_plain_rows_once_its_scores_are_named(ws):
    columns = {"input": "inputs.query", "overlap": "outputs.f1.f1_score"}
    done = ws.import_results(SAMPLES / "azure.json", columns=columns, metrics=["overlap"])
    assert (done.format, done.metrics) == ("JSON", ["overlap"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Total,,9", "row of totals"),
        ("c,d,about 4", "not a number"),
        ('c,d,"4,5"', "decimal points"),
    ],
)
def test_a_tools_table_that_was_edited_is_refused_by_its_row(ws, write, row, cause):
    text = f"inputs.query,inputs.response,outputs.fluency.fluency\na,b,5\n{row}\n"
    with pytest.raises(ek.InputError, match=f"row 2.*{cause}"):
        ws.import_results(write("rows.csv", text))


def test_mlflow_table_keeps_a_failed_judge_as_an_error(ws, values):
    done = ws.import_results(SAMPLES / "mlflow_table.json", columns={"output": "said"})
    assert done.format == "MLflow"
    assert dict(values(SCORES)) == {
        "answer_correctness": ["5.0", "Failed to score model on payload. Error: 429"]
    }
    assert values("select output, expected, duration_ms from results order by input") == [
        ("Paris", "Paris", None),
        ("Cusco", "Lima", None),
    ]


@pytest.mark.slow
def test_mlflow_genai_tells_expectations_from_scores(ws, values):
    ws.import_file(SAMPLES / "mlflow_genai.csv.gz")
    assert dict(values(SCORES)) == {
        "right": ["0.0", "1.0", "0.0"],
        "polite": ["judge is down", "1.0", "0.0"],
        "length": ["6.0", "5.0", "5.0"],
    }
    assert values("select input, output, expected from results where polite = 1") == [
        ("Capital of France?", "Paris", "Paris")
    ]
    assert ws.import_results(pd.read_csv(SAMPLES / "mlflow_genai.csv.gz")).added == 0


def test_deepeval_run(ws, values):
    ws.import_file(SAMPLES / "deepeval.json")
    assert dict(values(SCORES)) == {
        "pass": ["0.0", "1.0", "0.0"],
        "exact_match": ["0.0", "1.0", "0.0"],
        "brevity": ["ValueError: judge is down", "1.0", "0.25"],
    }
    row = ws.results.where(output="Paris").df().iloc[0]
    assert (row.model, row.duration_ms, row.cost) == ("small", 1500, 0.002)
    assert row.tool_calls[0]["function"] == {"name": "search", "arguments": '{"q":"France"}'}
    assert values("select scenario from results where scenario not like 'case-%'") == [("peru",)]


@pytest.mark.parametrize(("score", "higher"), [(0.1, False), (0.9, True)])
def test_deepeval_direction_is_what_its_verdicts_show(ws, write, score, higher):
    metric = {"name": "Toxicity", "score": score, "threshold": 0.5, "success": True}
    talk = {"name": "t", "turns": [*ASKED, HELLO], "success": True, "metricsData": [metric]}
    done = ws.import_results(
        write("run.json", {"testCases": [], "conversationalTestCases": [talk]})
    )
    assert done.higher_is_better["toxicity"] is higher
    assert ws.results.df(["input", "output"]).values.tolist() == [["Hi", "Hello"]]


def test_anthropic_batch_costs_half(ws, write, values):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 2000, "output_tokens": 100}
    usage |= {"service_tier": "batch", "server_tool_use": {"web_search_requests": 1}}
    model = {"model": "claude-sonnet-4-5"}
    message = {"id": "msg_1", "type": "message", **HELLO, **model, "usage": usage}
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "Too long"}}
    ends = {
        "a": {"type": "succeeded", "message": message},
        "b": {"type": "errored", "error": error},
        "c": {"type": "expired"},
    }
    write("requests.jsonl", [{"custom_id": n, "params": model | {"messages": ASKED}} for n in ends])
    ws.import_logs(write("results.jsonl", [{"custom_id": n, "result": x} for n, x in ends.items()]))
    # $3, $0.30 and $15 for a million tokens, halved, and a cent for the search.
    cost = pytest.approx((1000 * 3 + 2000 * 0.3 + 100 * 15) / 2e6 + 0.01)
    assert values("select input, output, error, cost from logs order by metadata") == [
        ("Hi", "Hello", None, cost),
        ("Hi", None, "Too long", None),
        ("Hi", None, "The request was expired.", None),
    ]


def test_openrouter_generations_cost_what_was_billed(ws, write, values):
    text = (
        "generation_id,created_at,cost_total,byok_usage_inference,tokens_prompt,tokens_completion,"
        "tokens_cached,model_permaslug,finish_reason_normalized,generation_time_ms\n"
        "gen-1,2026-05-13 05:04:04.916,0.25,,4712,1258,12,openai/gpt-4o,stop,5559\n"
        "gen-2,2026-05-13 05:05:00.000,0.25,5,10,1,0,openai/gpt-4o,error,7\n"
    )
    ws.import_logs(write("activity.csv", text))
    assert values(
        "select id, model, cost, tokens_in, duration_ms, success from logs order by 1"
    ) == [
        ("gen-1", "openai/gpt-4o", 0.25, 4712, 5559, True),
        ("gen-2", "openai/gpt-4o", 5.25, 10, 7, False),
    ]


def test_counts_that_only_the_stored_reply_has(ws, values):
    chat = {"choices": [{"message": HELLO}], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    usage = {"input_tokens": 5, "cache_read_input_tokens": 20, "output_tokens": 3}
    replies = [
        chat,
        {"type": "message", **HELLO, "usage": usage},
        chat | {"usage": {"prompt_tokens": "?"}},
    ]
    ws.import_logs([{"model": f"m{n}", "response": reply} for n, reply in enumerate(replies)])
    assert values("select tokens_in, tokens_out, tokens_cached from logs order by model") == [
        (9, 2, None),
        (25, 3, 20),
        (None, None, None),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "embed", ["<script>run({})</script>".format, lambda x: f'<i a="{html.escape(x)}">']
)
def test_microsoft_html_report_and_metrics_with_no_value(ws, write, values, embed):
    verdict = {"$type": "none", "interpretation": {"rating": "poor", "failed": True}}
    run = scenario_run("nightly", Remark={"$type": "none", "reason": "Seen."}, Tone=verdict)
    page = "<!doctype html>" + embed(json.dumps({"scenarioRunResults": [run]}))
    ws.import_results(write("report.html", page))
    assert dict(values(SCORES)) == {"remark": ["Seen."], "tone": ["0.0"]}
    with pytest.raises(ek.InputError, match="Microsoft's HTML report"):
        ws.import_results(write("cut.html", page[:200]))
    with pytest.raises(ek.InputError, match="is HTML"):
        ws.import_results(write("page.html", "<p>input,output\na,b"))


def import_generations(ws, write, fields):
    own = {"traceId": "t", "type": "GENERATION", "startTime": "2026-03-01T10:00:00Z"}
    listed = [{"id": f"g{n:02}", **own, **each} for n, each in enumerate(fields)]
    ws.import_logs(write("observations.json", {"data": listed}))


def test_langfuse_reads_each_frameworks_question_and_answer(ws, write, values):
    parts = {"role": "model", "parts": [{"text": "Hello"}]}
    item = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Hello"}],
    }
    tool = {"role": "tool", "content": {"type": "function", "function": {"name": "f"}}}
    shapes = [
        (
            {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
            {"candidates": [{"content": parts}]},
        ),
        (
            {"model": "m", "contents": "Hi"},
            {"content": parts, "usage_metadata": {"prompt_token_count": 3}},
        ),
        ({"args": ["Hi"]}, {"index": 0, "message": HELLO}),
        ({"input": ASKED}, [{"type": "reasoning", "summary": []}, item]),
        ([*ASKED, tool], HELLO | {"additional_kwargs": {"refusal": None}}),
        ([ASKED], {"generations": [[{"text": "Hello"}]]}),
        ({"prompt": "Hi"}, {"messages": [*ASKED, HELLO]}),
        (json.dumps({"messages": ASKED}), json.dumps({"output": {"message": HELLO}})),
        ("Hi", {"type": "ai", "content": "Hello", "usage_metadata": {"input_tokens": 3}}),
    ]
    fields = [{"input": json.dumps(given), "output": json.dumps(made)} for given, made in shapes]
    import_generations(ws, write, [*fields, {"input": "Hi", "output": {"candidates": ["Ann"]}}])
    assert values("select input, output from logs order by id") == [
        *[("Hi", "Hello")] * len(shapes),
        ("Hi", '{"candidates":["Ann"]}'),
    ]


def test_langfuse_counts_each_token_once(ws, write, values):
    usages = [
        {"input": 60, "input_cached_tokens": 40, "output": 5, "output_reasoning_tokens": 15},
        {"input": 100, "input_cache_read": 40, "output": 20, "output_reasoning": 15, "total": 120},
        {
            "input": 100,
            "prompt_details.cache_read": 40,
            "output": 20,
            "completion_details.reasoning": 15,
        },
        {
            "input_tokens": 60,
            "cache_read_input_tokens": 40,
            "output_tokens": 20,
            "reasoning_tokens": 15,
        },
        {
            "input": 60,
            "input_cache_read": 40,
            "input_priority": 60,
            "output": 5,
            "output_reasoning": 15,
        },
        {
            "input": 0,
            "input_modality_1": 60,
            "cached_modality_1": 40,
            "cached_content_token_count": 40,
        }
        | {"output": 5, "thoughts_token_count": 15, "total": 120},
    ]
    counts = {"prompt_token_count": 100, "cached_content_token_count": 40}
    counts |= {"candidates_token_count": 5, "thoughts_token_count": 15, "total_token_count": 120}
    in_reply = {
        "usageDetails": {},
        "inputUsage": 0,
        "output": {"candidates": [], "usage_metadata": counts},
    }
    import_generations(ws, write, [*({"usageDetails": usage} for usage in usages), in_reply])
    found = values(
        "select tokens_in, tokens_cached, tokens_out, tokens_reasoning from logs order by id"
    )
    assert found == [(100, 40, 20, 15)] * 7


def test_langfuse_observations_as_csv(ws, write, values):
    text = (
        "id,traceId,type,startTime,latency,model,input,output,usageDetails,totalCost\n"
        'g,t,GENERATION,2026-03-01T10:00:00Z,1.5,m,Hi,Hello,"{""input"":9,""output"":2}",0.5\n'
    )
    ws.import_logs(write("export.csv", text))
    assert values("select output, tokens_total, cost from logs") == [("Hello", 11, 0.5)]


def test_opentelemetry_events_give_a_call_its_text_and_scores(ws, write, values):
    call = span("0a", 0, 1, gen_ai__request__model="m")

    def event(**attributes):
        return call | {"attributes": span("0a", 0, 1, **attributes)["attributes"]}

    records = [
        event(
            gen_ai__input__messages=json.dumps(ASKED), gen_ai__output__messages=json.dumps([HELLO])
        ),
        event(gen_ai__evaluation__name="Tone", gen_ai__evaluation__score__label="kind"),
    ]
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}
    ws.import_logs(
        write("a.jsonl", [logs, {"resourceSpans": [{"scopeSpans": [{"spans": [call]}]}]}])
    )
    assert values("select input, output, tone from logs") == [("Hi", "Hello", "kind")]


def as_polars(table):
    return pytest.importorskip("polars").from_arrow(table)


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [pa.table, pa.Table.to_reader, duckdb.from_arrow, as_polars, lambda x: as_polars(x).lazy()],
)
def test_other_libraries_frames(ws, values, convert):
    rows = [
        {"input": ASKED, "expected": "007", "level": 1, "tags": ["x"]},
        {
            "input": [{"role": "user", "content": "Why?"}],
            "expected": None,
            "level": None,
            "tags": [],
        },
    ]
    table = pa.Table.from_pylist(rows)
    assert ek.read_cases(convert(table)) == ek.read_cases(rows)
    ws.import_results(convert(table), metrics=["level"])
    assert values("select expected, level, tags from results order by 1") == [
        ("007", 1, ["x"]),
        (None, None, []),
    ]
    joined = "select spy from results join spies using (expected) where level = $level"
    spies = pa.table({"expected": ["007"], "spy": [True]})
    assert ws.sql(joined, {"level": 1}, spies=convert(spies)).spy.tolist() == [True]


def test_a_frame_within_a_value_is_its_rows(ws):
    ws.import_results([{"input": "a", "output": pa.table({"n": [1, 2]})}])
    assert ws.results.df().output[0] == [{"n": 1}, {"n": 2}]


def test_sql_takes_a_frame_among_its_parameters_and_keeps_its_own_tables(ws):
    frame = pd.DataFrame({"n": [1, 2]}, index=pd.Index(["a", "b"], name="key"))
    assert ws.sql("select key from t where n = $n", {"t": frame, "n": 2}).key.tolist() == ["b"]
    with pytest.raises(ek.InputError, match="another name"):
        ws.sql("from logs", logs=frame)
    with pytest.raises(ek.InputError, match="go in a dict"):
        ws.sql("select $n", n=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "theirs", ["query_answer", "trim(query_answer, 'query')", '"query_answer"']
)
def test_a_mapped_field_leaves_alone_one_whose_name_is_part_of_its_own(ws, values, write, theirs):
    text = "inputs.query,inputs.query_answer,outputs.fluency.fluency\nCapital?,Paris,5\n"
    ws.import_results(write("rows.csv", text), columns={"output": theirs})
    assert values("select input, output from results") == [("Capital?", "Paris")]
