"""No import stores a credential, and none takes anything else for one."""

import json

import duckdb
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.credentials import without_credentials
from evalkit.importers import credentials
from tests.importers.test_formats import scenario_run, span
from tests.models.test_credentials import HARMLESS, KEY, NAMES

URL = f"https://example.com/v1?alt=sse&key={KEY}"
SAID = [{"role": "user", "content": 'My password=hunter2, or {"api_key": "hunter2"}'}]
SHAPES = [
    lambda name, value: {"deep": [{"er": {name: value}}]},
    lambda name, value: {"headers": [[name, value]]},
    lambda name, value: {"headers": [{"value": value, "name": name, "comment": ""}]},
    lambda name, value: {"text": json.dumps({"inner": json.dumps({name: value})})},
    lambda name, value: {"text": json.dumps([{"key": name, "value": value}])},
    lambda name, value: {"repr": str({name: [value]})},
    lambda name, value: {"call": f"Client({name}={value!r})"},
    lambda name, value: {"bytes": str({name.encode(): str(value).encode()})},
    lambda name, value: {"call": f"Client({name}={str(value).encode()})"},
    lambda name, value: {"command": f"curl -u {name}:{value} example.com"},
    lambda name, value: {"url": f"https://example.com/?a=1&{name}={value}"},
    lambda name, value: {"code": f'{name} = "{value}"'},
    lambda name, value: {"yaml": f"host: a\n{name}: {value}\nport: 1"},
    lambda name, value: {"command": f"serve --{name} {value} --quiet"},
]
ROW = {
    "model": "m",
    "input": SAID,
    "API Key": "short-one",
    "token": KEY,
    "error": f"short-one is wrong at {URL}. Incorrect API key provided: {KEY}",
    "metadata": {"db": f"postgres://ann:{KEY}@host/", "note": f"Sent Bearer {KEY}", **HARMLESS},
    "remote": f"https://{KEY}@example.com/repo.git",
    "extra": [shape(name, KEY) for shape in SHAPES for name in NAMES],
}
BODIES = {
    "request": {"url": URL, "headers": {"x-odd": KEY}, "body": {"messages": SAID, "pwd": KEY}},
    "response": {"data": {"access_token": KEY}},
}


def stored(ws):
    tables = ("logs", "evaluator_logs", "history", "metrics", "runs")
    return "".join(ws.sql(f"select * from {table}").to_csv() for table in tables)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["logs", "results"])
def test_tables(ws, write, table):
    row = ROW | (BODIES if table == "logs" else {"params": {"route": [{"api_key": KEY}]}})
    as_text = {name: x if isinstance(x, str) else json.dumps(x) for name, x in row.items()}
    csv = write("a.csv", pd.DataFrame([as_text | {"model": URL}]).to_csv(index=False))
    read = getattr(ws, f"import_{table}")
    done = read([write("a.jsonl", [row]), csv], defaults={"metadata": {"secret": KEY}})
    assert KEY not in stored(ws)
    assert "short-one" not in stored(ws)
    assert "'API Key' was left out" in str(done)
    found = getattr(ws, table).where(model="m").df().iloc[0]
    assert (found.input, HARMLESS.items() <= found.metadata.items()) == (SAID, True)
    if table == "logs":
        assert json.loads(found.request)["body"] == {"messages": SAID}


@pytest.mark.slow
def test_other_tools_files(ws, write):
    arguments = {"model": "m", "prompt": "Hi", "api_key": KEY}
    attributes = {"openinference__span__kind": "LLM", "app__api_key": KEY}
    call = span("0a", 0, 1, input__value=json.dumps(arguments), **attributes)
    refusal = {"status": 401, "response_body": {"error": {"message": f"{KEY} is wrong"}}}
    failure = {"diagnostics": [{"severity": "error", "message": f"429 from {URL}"}]}
    settings = {"metadata": {"auth": {"user": "ann", "pass": KEY}}}
    files = [
        {"resourceSpans": [{"scopeSpans": [{"spans": [call]}]}]},
        {"id": "g", "traceId": "t", "type": "GENERATION", "startTime": "2026-03-01"}
        | {"input": arguments, **settings},
        {"id": "l", "call_type": "x", "model": "m", "startTime": 1.7e9}
        | {"model_parameters": {"extra_body": arguments}},
        {"url": URL, "request_body": {}, "request_headers": {"api-key": KEY}, **refusal},
        {"id": "c", "provider": "p", "duration": 1, "step": 0, **settings}
        | {"request_head": json.dumps([{"headers": {"x-auth-token": KEY}, "query": arguments}])},
        scenario_run("nightly", Coherence=failure),
    ]
    for number, file in enumerate(files):
        assert ws.import_file(write(f"{number}.jsonl", [file])).added == 1
    assert KEY not in stored(ws)


def test_a_dataset_s_frame_keeps_only_a_case_s_own(ws, tmp_path):
    cases = [{"input": "a", "password": "hunter2"}, {"input": "b"}]
    frame = ws.execution("e").run(cases, target=lambda input: input).df()
    frame["metadata"] = [frame.metadata[0], {"api_key": KEY}]
    copy = ek.open(tmp_path / "copy")
    assert copy.import_results(frame.assign(api_key=KEY, leaked_secret=0)).metrics == [
        "leaked_secret"
    ]
    assert copy.results.df().metadata.tolist() == [
        {"password": "hunter2"},
        {"api_key": "[removed]"},
    ]


def test_harmless_names_never_reach_python_and_stay_as_typed(ws, write, monkeypatch):
    monkeypatch.delattr(credentials, "_public")
    request = '{"max_tokens": 5, "messages": [{"role": "user", "content": "Pass the key"}]}'
    spare = {"max_tokens": "100", "author": "ann@example.com", "keywords": "a-long-list-of-words"}
    spare |= {"cost_per_token": "1.4999999999999999e-07", "prompt_cache_key": KEY}
    row = {"request": request, "leaked_secret": 1, **spare}
    path = write("a.csv", pd.DataFrame([row]).to_csv(index=False))
    assert "left out" not in str(ws.import_logs(path, metrics=["leaked_secret"]))
    assert ws.logs.df(["request", "metadata", "leaked_secret"]).values.tolist() == [
        [request, spare, 1]
    ]


def test_words_that_only_sound_like_credentials(ws):
    kept = {"prior_authorization": "approved", "page": "https://example.com/?key=shoes"}
    kept |= {"needs_auth": "true", "call": "Client(api_key=None)"}
    ws.import_logs([{"input": "a", **kept}])
    assert ws.logs.df().metadata[0] == kept


def test_a_case_file_keeps_its_own_values_but_no_api_key(write):
    own = {"password": KEY, "profile": {"secret": "banana"}}
    line = {"input": "Hi", "api_key": KEY, "headers": {"authorization": KEY}, **own}
    assert ek.read_cases(write("a.jsonl", [line]))[0].metadata == own | {"headers": {}}


NAME_PARTS = ["api", "Key", "key", "token", "s", "access", "id", "X", "auth", "sig", "cache", "pwd"]


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(SHAPES),
            st.builds(
                str.join,
                st.sampled_from(["", "_", "-", "."]),
                st.lists(st.sampled_from(NAME_PARTS), min_size=1, max_size=3),
            )
            | st.sampled_from(NAMES),
            st.sampled_from([KEY, "abc", "Basic " + KEY, "a/b+" * 5, "1.5", 7]),
        ),
        min_size=100,
        max_size=100,
    )
)
def test_sql_misses_nothing_that_the_rule_would_take_out(drawn):
    values = [shape(name, value) for shape, name, value in drawn]
    texts = [json.dumps(value).lower() for value in values if without_credentials(value) != value]
    missed = (
        f"select text from unnest($1::varchar[]) as t(text) where not {credentials.suspect('text')}"
    )
    assert duckdb.execute(missed, [texts]).fetchall() == []
