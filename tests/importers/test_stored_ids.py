"""The ids of imported rows and the digests of cases, which stored workspaces depend on.

If one changes, importing a file again doubles its rows, and old results no longer pair with new.
`samples/stored_ids.json` holds what the first release gives. Never write it again from new code.
"""

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import evalkit as ek
from tests.importers.test_formats import EQUIVALENCE, SAMPLES, scenario_run, span

ASKED = [{"role": "user", "content": "Hi"}]
TALK = [{"role": "system", "content": "Be brief."}, *ASKED]
REQUEST = {"model": "m", "messages": TALK}
REPLY = {"created": 1772359200, "choices": [{"message": {"content": "Hello"}}]}
LONG_ID = {"id": "chatcmpl-0123456789abcdefghij", "object": "chat.completion"}
CALLS = [
    {"time": "2026-03-01T10:00:00Z", "model": "m", "prompt": "007", "cost": 1.0, "ok": True},
    {"time": "2026-03-01T10:00:00Z", "model": "m", "prompt": "007", "cost": 1.0, "ok": True},
    {"time": None, "model": "é", "prompt": "a,b", "cost": 0.25, "ok": False},
]
NESTED = [
    {"messages": TALK, "usage": {"prompt_tokens": 3}, "extra": {"b": 1, "a": None}},
    {"messages": ASKED, "usage": {"input_tokens": 4}, "extra": {"c": 2}},
]
# Stated, since the order in which pyarrow infers a struct's fields differs between its versions.
NESTED_TYPES = pa.schema(
    {
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "usage": pa.struct({"prompt_tokens": pa.int64(), "input_tokens": pa.int64()}),
        "extra": pa.struct({"b": pa.int64(), "a": pa.null(), "c": pa.int64()}),
    }
)
KEY = "made-up-key-0123456789"
WITH_KEYS = [
    {"input": "a", "api_key": KEY, "headers": {"Authorization": KEY}},
    {"input": "b", "password": KEY, "headers": {"x-auth-token": KEY}},
    {"input": "c", "error": f"429 for https://example.com/v1?key={KEY}", "max_tokens": 5},
]
SCORED = [
    {"question": "1+1", "expected": "2", "answer": "2", "model": "m", "right": 1, "topic": "sums"},
    {"question": "1+1", "expected": "2", "answer": "2", "model": "m", "right": 1, "topic": "sums"},
    {"question": "2+2", "expected": "4", "answer": "5", "model": "n", "right": 0, "topic": None},
    {"question": None, "expected": None, "answer": "x", "model": "n", "right": 0, "topic": None},
]
STRUCTURED = [
    {"case": "a", "trial": 0, "input": TALK, "output": {"b": 1e-7, "a": [1]}, "params": {"n": 1}},
    {"case": "a", "trial": 1, "input": TALK, "error": "Timed out", "tags": ["x"]},
]
RIGHT = {"metrics": ["right"]}
CLOUDFLARE = {"id": "01J", "provider": "p", "duration": 5, "step": 0, "model": "m"}
GENERATION = {"id": "g1", "traceId": "t", "type": "GENERATION", "startTime": "2026-03-01"}
MODEL_SPAN = span("0a", 0, 1, gen_ai__request__model="m")

# A name, whose ending says how the rows are written; the rows; and the import's arguments.
LOGS = [
    *((f"calls.{ending}", CALLS, {}) for ending in ("csv", "jsonl", "parquet", "xlsx", "frame")),
    ("defaults.csv", CALLS, {"defaults": {"provider": "acme"}, "columns": {"cost": "cost * 2"}}),
    ("constant.csv", CALLS, {"columns": {"provider": "'acme'"}}),
    *((f"nested.{ending}", NESTED, {}) for ending in ("jsonl", "parquet", "list")),
    ("keys.jsonl", WITH_KEYS, {}),
    ("cloudflare.jsonl", [CLOUDFLARE], {}),
    ("cloudflare-reply.jsonl", [{"success": True, "result": [CLOUDFLARE]}], {}),
    ("pairs.jsonl", [{"request": REQUEST, "response": REPLY, "team": "shop"}] * 2, {}),
    ("pairs-key.jsonl", [{"request": REQUEST | {"api_key": KEY}, "response": REPLY}], {}),
    ("replies.jsonl", [REPLY | LONG_ID, REPLY | {"object": "chat.completion"}], {}),
    ("litellm.jsonl", [{"id": "l1", "call_type": "x", "model": "m", "startTime": 1.7e9}], {}),
    ("langfuse.jsonl", [GENERATION], {}),
    ("otel.jsonl", [{"resourceSpans": [{"scopeSpans": [{"spans": [MODEL_SPAN]}]}]}], {}),
    (
        "batch.jsonl",
        [
            {"id": name, "custom_id": "a", "response": {"body": REPLY}, "error": None}
            for name in ("b1", None)
        ],
        {},
    ),
]
RESULTS = [
    *((f"scored.{ending}", SCORED, RIGHT) for ending in ("csv", "jsonl", "parquet", "xlsx")),
    ("unscored.frame", SCORED, {"defaults": {"execution": "v1"}}),
    *((f"structured.{ending}", STRUCTURED, {}) for ending in ("jsonl", "list")),
    (
        "padded.parquet",
        [{"input": "a", "output": {"x": 1}}, {"input": "b", "output": {"y": 2}}],
        {},
    ),
    ("keys-in-results.jsonl", WITH_KEYS[:1] + WITH_KEYS[2:], {}),
    ("toxic.csv", [{"input": "a", "toxicity": 0.5}], {"metrics": ["toxicity"]}),
    ("microsoft.jsonl", [scenario_run("nightly", Equivalence=EQUIVALENCE)], {}),
    *((name, None, {}) for name in ("capitals.eval", "capitals.json.gz")),
    *((name, None, {}) for name in ("promptfoo.json.gz", "promptfoo.jsonl.gz")),
]
PLAIN_CASES = [
    {"question": "Who?", "answer": "007", "topic": "spies"},
    {"question": "Why?", "answer": None, "topic": None},
]
RICH_CASES = [
    {"input": TALK, "expected": {"b": 1, "a": None}, "tags": ["x"]},
    {"input": [TALK[0], *ASKED, {"role": "assistant", "content": "Yes?"}, *ASKED]},
    {"input": [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "ann"}]},
    {"scenario": "named", "input": {"n": 1.0}, "context": ["é"], "goal": "g", "level": 2},
    {"input": '{"a": 1}', "expected_tool_calls": [{"name": "ask"}], "metadata": {"k": [1]}},
    {"input": [1, 2], "expected": 3, "password": "a case's own value"},
]
CASES = [
    *((f"plain.{ending}", PLAIN_CASES) for ending in ("csv", "jsonl", "parquet", "xlsx", "frame")),
    ("rich.list", RICH_CASES),
    ("rich.jsonl", RICH_CASES[:-1]),
]


def source(folder, name, rows):
    path, frame = folder / name, pd.DataFrame(rows)
    match path.suffix:
        case _ if rows is None:
            return SAMPLES / name
        case ".list":
            return rows
        case ".frame":
            return frame
        case ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        case ending:
            write = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
            typed = {"schema": NESTED_TYPES} if rows is NESTED else {}
            write[ending](path, index=False, **typed)
    return path


def imported_ids(folder, table, name, rows, arguments):
    ws = ek.open(folder / f"{name}-evals")
    getattr(ws, f"import_{table}")(source(folder, name, rows), **arguments)
    found = ws.sql("""select id from logs union all select id from evaluator_logs
        union all select concat_ws(' ', id, scenario, case_version, iteration) from results""")
    return sorted(found["id"])


def case_digests(folder, name, rows):
    return [f"{c.scenario} {c.version}" for c in ek.read_cases(source(folder, name, rows))]


@pytest.fixture(scope="module")
def released():
    return json.loads(Path(SAMPLES, "stored_ids.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "name", "rows", "arguments"),
    [
        pytest.param(table, *each, id=each[0])
        for table, sources in (("logs", LOGS), ("results", RESULTS))
        for each in sources
    ],
)
def test_imported_rows_keep_their_ids(tmp_path, released, table, name, rows, arguments):
    assert imported_ids(tmp_path, table, name, rows, arguments) == released[name]


def test_cases_keep_their_names_and_versions(tmp_path, released):
    for name, rows in CASES:
        assert case_digests(tmp_path, name, rows) == released[name], name


def test_results_keep_their_ids_though_their_padding_is_dropped(ws, tmp_path):
    rows = [{"input": {"x": 1}, "extra": {"a": 1}}, {"input": {"y": 2}, "extra": {"b": 2}}]
    ws.import_results(source(tmp_path, "a.parquet", rows))
    assert ws.results.df().id.tolist() == [
        "beff41b09ff3a1b43e190dff7a",
        "535a6fd5b007385d994c35ede6",
    ]
