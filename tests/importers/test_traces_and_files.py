"""Steps and files on their way in and out."""

import base64
import json
import weakref
from pathlib import Path

import pytest

import evalkit as ek
from tests.importers.test_formats import span
from tests.support.calls import logged
from tests.support.openai_server import OpenAIServer

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(90))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
SHOWN = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]}]
TABLES = ("results", "steps")


def stored_files(ws):
    return [path.read_bytes() for path in Path(ws.path, "files").glob("*")]


def test_a_trace_with_no_model_call_shows_the_tool_that_raised(ws, write, values):
    raised = span("", 0, 0, exception__type="builtins.KeyError", exception__message="7")
    tool = {"openinference__span__kind": "TOOL", "tool__name": "lookup"}
    spans = [
        span("01", 0, 9, "ff", http__method="GET"),
        span("02", 1, 8, "01", gen_ai__operation__name="invoke_agent", session__id="s"),
        span("03", 2, 3, "02", input__value='{"token": "made-up-0123456789"}', **tool)
        | {"status": {"code": 2}, "events": [raised]},
        span("04", 2, 3, "03", http__method="GET"),
    ]
    path = write("a.json", {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})
    assert "It added 3 steps" in str(ws.import_logs(path))
    assert values("""select step.kind, parent.kind as up, step.error, step.duration_ms, step.input
        from steps as step left join steps as parent on step.parent_id = parent.id
        where step.event_id = 'ab' and step.session_id = 's' order by step.created_at""") == [
        ("other", None, None, 9000, None),
        ("agent", "other", None, 7000, None),
        ("tool", "agent", "KeyError: 7", 1000, '{"token":"[removed]"}'),
    ]


def test_langfuses_retrievers_and_inspects_tools_are_steps(ws, write, values):
    seen = {"traceId": "t", "startTime": "2026-03-01", "type": "RETRIEVER"}
    observations = [
        seen | {"id": "a", "name": "search", "output": '{"documents": ["Oslo"]}'},
        seen | {"id": "b", "name": "pay", "type": "TOOL", "level": "ERROR", "statusMessage": "No"},
    ]
    tool = {"event": "tool", "function": "find", "timestamp": "2026-03-01", "arguments": {"n": 1}}
    spec = {"task": "t", "task_id": "1", "run_id": "1", "model": "a", "created": "2026-03-01"}
    sample = {"id": 1, "epoch": 1, "input": "Hi", "events": [tool | {"error": {"message": "Slow"}}]}
    ws.import_logs(write("a.jsonl", observations))
    ws.import_results(write("b.json", {"status": "success", "eval": spec, "samples": [sample]}))
    linked = "result_id in (select id from results)"
    assert values(f"select name, kind, output, error, {linked} from steps order by name") == [
        ("find", "tool", None, "Slow", True),
        ("pay", "tool", None, "No", None),
        ("search", "retriever", '["Oslo"]', None, None),
    ]


def test_groundedness_runs_on_the_rag_trace(ws, shared):
    ws.import_logs(shared / "formats/otel/openinference-rag.json")
    [found] = ws.steps.where(kind="retriever").df().output
    with OpenAIServer(lambda request: {"reason": "Stated.", "score": 5}) as server:
        scored = ws.logs.evaluate([ek.Groundedness()], judge=server.model())
    assert scored.df().groundedness.tolist() == [5]
    retrieved = server.requests[0].text.partition("<retrieved")[2]
    assert all(json.dumps(document["text"][:40])[1:-1] in retrieved for document in found)


def test_base64_is_stored_once_whatever_the_provider(ws, write):
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    claude = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    pairs = [
        {"url": url, "request_body": {"model": "m", "messages": messages}, "response_body": {}}
        for url, messages in (("/chat/completions", SHOWN), ("/messages", claude))
    ]
    ws.import_logs(write("a.jsonl", pairs))
    assert stored_files(ws) == [PNG]
    assert BASE64 not in ws.sql("from logs").to_csv()
    assert ws.logs.df().input[1][0]["content"][0]["image_url"]["url"] == ek.File(PNG)
    again = ws.import_logs(write("a.jsonl", pairs))
    assert (again.added, again.notes) == (0, [])


def test_rows_that_were_stored_with_their_files_inline_are_known(ws, monkeypatch):
    rows = [{"id": "a", "input": URL}, {"input": SHOWN, "metadata": {"scan": URL}}]
    with monkeypatch.context() as before_files_were_kept_apart:
        before_files_were_kept_apart.setattr("evalkit.core.files.SHORTEST", 1 << 40)
        ws.import_logs(rows)
    again = ws.import_logs([*rows, {"input": "new"}])
    assert (again.added, again.notes, stored_files(ws)) == (1, [], [])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("source"))

    @ek.step(kind="tool")
    def app(input):
        return ek.File(PNG)

    cases = [{"input": x} for x in (ek.File(PNG), ["Read this.", ek.File(PNG)], SHOWN)]
    ws.execution("e").run(cases, target=app)
    ws.label(ws.steps.df().id[0], "fine", True)
    ws.import_logs([{"input": SHOWN, "output": "A cat.", "session_id": "s", "time": "2026-03-01"}])
    return ws


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv", "xlsx"])
def test_an_export_holds_its_files_and_steps(source, ws, tmp_path, monkeypatch, ending):
    results, steps = (getattr(source, t).export(tmp_path / f"{t}.{ending}") for t in TABLES)
    wanted = [logged(source, table) for table in TABLES]
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("evalkit.core.files.sources", weakref.WeakSet())
        elsewhere.setattr("evalkit.core.files._in_memory", weakref.WeakValueDictionary())
        ws.import_file([steps, results])
    assert stored_files(ws) == [PNG]
    for table, theirs in zip(TABLES, wanted, strict=True):
        same = ("input", "output", "case_version", "result_id", "fine")
        ours = {row["id"]: [row.get(name) for name in same] for row in logged(ws, table)}
        assert ours == {row["id"]: [row.get(name) for name in same] for row in theirs}
    cases = ek.read_cases(results)
    assert [case.input for case in cases] == [ek.File(PNG), ["Read this.", ek.File(PNG)], SHOWN]
    assert [case.version[:16] for case in cases] == [row["case_version"] for row in wanted[0]]


@pytest.mark.slow
def test_sessions_are_exported_and_never_imported_as_calls(source, ws, tmp_path):
    path = source.sessions.export(tmp_path / "a.jsonl")
    session = json.loads(path.read_text())
    assert (session["id"], session["messages"][0]) == ("s", SHOWN[0])
    with pytest.raises(ek.InputError, match="export of sessions"):
        ws.import_file(path)
    assert ws.import_file(source.steps.df()).table == "steps"
