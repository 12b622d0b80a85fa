import gzip
import random
from datetime import UTC, datetime

import pandas as pd
import pytest

import evalkit as ek
from evalkit.importers import json_tables, text_tables
from evalkit.models.prices import Usage, find_price

ROWS = [
    {"created_at": "2026-03-01T10:00:00Z", "model": "m", "input": "007", "tokens_in": 10},
    {"created_at": "2026-03-01T10:00:01Z", "model": "m", "input": "NA", "tokens_in": None},
]


@pytest.mark.slow
def test_every_container_gives_the_same_logs(ws, write, tmp_path, values, monkeypatch):
    frame = pd.DataFrame(ROWS)
    typed = frame.assign(created_at=pd.to_datetime(frame.created_at))
    typed.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert ws.import_logs(tmp_path / "a.xlsx").added == 2
    write("a[1].csv", frame.to_csv(index=False))
    write("model=x/a.TSV", frame.to_csv(index=False, sep="\t"))
    write("a.json", ROWS)
    write("a.jsonl.gz", gzip.compress(write("a.jsonl", ROWS).read_bytes()))
    (tmp_path / "a.xlsx").unlink()

    # Tidy files never need the slow readers.
    monkeypatch.delattr(text_tables, "load_grid")
    monkeypatch.delattr(json_tables, "ObjectTable")
    done = ws.import_logs(tmp_path)
    assert (done.added, done.duplicates) == (0, 12)
    assert ws.import_logs(typed).duplicates == 2
    assert values("select model, input, tokens_in from logs") == [
        ("m", "007", 10),
        ("m", "NA", None),
    ]


def test_columns_take_names_or_sql_and_the_rest_is_metadata(ws, write):
    path = write("mine.csv", "Prompt Tokens,Out,secs,team,code\n10,5,1.5,shop,007\n20,,2,,NA\n")
    done = ws.import_logs(
        path,
        columns={"tokens_in": "Prompt Tokens", "tokens_out": "out", "duration_ms": "secs * 1000"},
        defaults={"provider": "acme", "tokens_out": 1, "metadata": {"team": "none", "v": 2}},
    )
    logs = ws.logs.df()
    assert logs.tokens_total.tolist() == [15, 21]
    assert logs.duration_ms.tolist() == [1500, 2000]
    assert logs.provider.tolist() == ["acme", "acme"]
    assert logs.created_at.isna().all()
    assert logs.metadata.tolist() == [
        {"team": "shop", "v": 2, "code": "007"},
        {"team": "none", "v": 2, "code": "NA"},
    ]
    assert done.mapping["duration_ms"] == "secs * 1000"
    assert "secs * 1000" in str(done)
    assert "Imported 2 logs from mine.csv" in done._repr_html_()


def test_sql_compares_numbers_as_numbers_and_reaches_into_objects(ws, write, values):
    lines = [{"a": "9", "b": "10", "use": {"in": 3, "out": 5}, "model": "m"}]
    columns = {
        "cached": "a < b",
        "tokens_in": 'use."in" - use.out + 4',
        "provider": "parse_filename(filename)",
    }
    ws.import_logs(write("x.jsonl", lines), columns=columns)
    assert values("select cached, tokens_in, provider from logs") == [(True, 2, "x.jsonl")]


def test_equal_rows_all_count_and_a_grown_file_adds_only_what_is_new(ws, write):
    header, a, b = "model,tokens_in,Prompt\n", "m,1,hi\n", "m,2,hi\n"
    assert ws.import_logs(write("one.csv", header + a + a + b)).added == 3
    grown = ws.import_logs(write("renamed.csv", header + a + b + a + a), columns={"input": None})
    assert (grown.added, grown.duplicates) == (1, 3)
    assert ws.import_logs(write("one.csv", header + a), defaults={"provider": "other"}).added == 1
    assert ws.logs.df().id.is_unique


def test_an_id_is_one_call_and_another_call_may_not_take_it(ws, write):
    done = ws.import_logs(write("a.csv", "id,model,tokens_in\n1,m,5\n2,m,6\n1,m,5\n"))
    assert (done.added, done.duplicates) == (2, 1)
    other = write("b.csv", "id,model,tokens_in\n1,m,70\n")
    with pytest.raises(ek.InputError, match=r"b\.csv.*'1'.*tokens_in differs.*'id': None"):
        ws.import_logs(other)
    with pytest.raises(ek.InputError, match="another row"):
        ws.import_logs(write("c.csv", "id,model\n7,m\n7,n\n"))
    assert ws.import_logs(other, columns={"id": None}).added == 1


def test_success_follows_error_and_status_unless_it_is_given(ws, write, values):
    lines = [
        {"id": 1, "status": 200, "error": ""},
        {"id": 2, "status": 429},
        {"id": 3, "error": {"message": "boom"}},
        {"id": 4, "status": "timeout"},
        {"id": 5, "status": 500, "success": True},
        {"id": 6, "error": False, "usage": {"prompt_tokens": 7}, "feedback": "down"},
    ]
    ws.import_logs(write("a.jsonl", lines))
    assert ws.logs.df().success.tolist() == [True, False, False, False, True, True]
    assert values("select tokens_in, feedback from logs where id = '6'") == [(7, -1)]


@pytest.mark.parametrize("before", [1, 4200])
def test_keys_that_differ_only_in_case_keep_their_names(ws, write, before):
    lines = [{"model": "m", "tokens_in": n} for n in range(before)]
    ws.import_logs(write("a.jsonl", [*lines, {"model": "m", "error": "late", "Model": "x"}]))
    assert ws.logs.where(success=False).df().metadata.tolist() == [{"Model": "x"}]


def test_a_late_key_is_kept_though_a_column_is_unused_and_needs_no_slow_reader(
    ws, write, values, monkeypatch
):
    monkeypatch.delattr(json_tables, "ObjectTable")
    lines = [{"id": n, "model": "m", "api_key": "sk"} for n in range(4200)]
    path = write("a.jsonl", [*lines, {"id": "last", "cost": 1.5, "it's": [1], "good": True}])
    found = "select count(*), sum(cost), max(metadata) from logs"
    ws.import_logs(path)
    assert values(found) == [(4201, 1.5, '{"it\'s":[1],"good":true}')]
    assert ws.import_logs(path, metrics=["good"]).metrics == ["good"]


def test_values_keep_their_types(ws):
    given = [{"role": "user", "content": "hi"}], 1, "1", "a\ud800"
    frame = pd.DataFrame(
        {"input": pd.Series(given, dtype=object), "metadata": [{"a": 1}, '{"b": null}', "x", None]}
    )
    ws.import_logs(frame.assign(a=0, latency_s=pd.Timedelta(seconds=2)))
    logs = ws.logs.df()
    assert logs.input.tolist() == [*given[:3], "a\ufffd"]
    assert logs.metadata.tolist() == [
        {"a": 1},
        {"a": 0, "b": None},
        {"a": 0, "metadata": "x"},
        {"a": 0},
    ]
    assert set(logs.duration_ms) == {2000}


def test_a_given_cost_is_kept_and_a_missing_one_is_computed(ws, values):
    may, july = datetime(2025, 5, 1, tzinfo=UTC), datetime(2025, 7, 1, tzinfo=UTC)
    names = "model", "created_at", "tokens_in", "tokens_out", "tokens_cached", "cost", "error"
    rows = [
        ("o3", may, 1e6, 0, None, None, None),
        ("o3", july, 1e6, 0, None, None, None),
        ("o3", july, 1e6, 0, None, 0.0, None),
        ("o3", july, 1e6, None, None, None, None),
        ("o3", july, 1e6, 0, None, None, "boom"),
        ("nobody-knows", july, 1e6, 0, None, None, None),
        ("mine", None, 1e6, 1e6, 5e5, None, None),
        ("gemini-2.5-pro", july, 300_000, 1000, None, None, None),
    ]
    frame = pd.DataFrame(rows, columns=names).assign(id=range(8))
    done = ws.import_logs(frame, prices={"mine": ek.Price(2, 3, cached=1)})
    long_call = find_price("gemini-2.5-pro", at=july).cost(Usage(300_000, 1000))
    assert long_call == pytest.approx(0.765)  # $2.50 and $15 a million, above 200,000 tokens.
    assert values("select round(cost, 9), cost_source from logs order by id") == [
        (10, "computed"),
        (2, "computed"),
        (0, "reported"),
        *[(None, None)] * 3,
        (4.5, "computed"),
        (0.765, "computed"),
    ]
    assert "nobody-knows" in str(done)


def test_scores_can_be_added_to_logs_that_were_imported_without(ws, write):
    path = write("a.csv", "model,good\nm,yes\nm,yes\nm,no\n")
    ws.import_logs(path)
    assert ws.import_logs(path, metrics=["good"]).added == 0
    assert ws.logs.df().good.tolist() == [1, 1, 0]


@pytest.mark.slow
def test_the_azure_trace_and_llmperf_need_no_mapping(ws, shared, values):
    ws.import_logs(shared / "azure-llm-trace")
    assert values("select count(*), sum(tokens_in), sum(tokens_out) from logs") == [
        (19366, 22361870, 4088665)
    ]
    ws.import_logs(
        shared / "llmperf/individual/*70b.json",
        columns={"provider": "parse_filename(filename, true)"},
    )
    assert values("""
        select count(*) filter (not success), round(avg(duration_ms) filter (success), 1) from logs
        where provider in ('bedrock_70b', 'lepton_70b') group by provider order by provider
    """) == [(49, 7058.2), (130, 4468.7)]


def test_a_timedelta_in_parquet_keeps_its_unit(ws, tmp_path, values):
    pd.DataFrame({"duration_ms": pd.to_timedelta([1.5], unit="s")}).to_parquet(tmp_path / "a.pq")
    ws.import_logs(tmp_path / "a.pq")
    assert values("select duration_ms from logs") == [(1500,)]


def test_a_response_gives_the_output_where_there_is_none(ws, write):
    reply = {"choices": [{"message": {"content": "Hello"}}]}
    ws.import_logs(write("a.jsonl", [{"prompt": "Hi", "response": x} for x in ("Yo", reply)]))
    assert ws.logs.df().output.tolist() == ["Yo", "Hello"]


def test_sessions_and_finish_reasons_come_from_their_usual_places_and_stay_in_metadata(ws, values):
    call = {"functionCall": {"name": "find"}}
    gemini = {"candidates": [{"content": {"parts": [call]}, "finishReason": "STOP"}]}
    chat = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "length"}]}
    ws.import_logs([{"id": 1, "model": "m", "Conversation ID": 7, "stop_reason": "end_turn"}])
    rows = [
        {"id": 2, "metadata": {"threadId": "b"}, "response": chat},
        {"id": 3, "request": {"metadata": {"session_id": "c"}}, "response": gemini},
        {"id": 4, "session": "d", "response": "Hello"},
        {"id": 5, "conversation": "User: Hi"},
    ]
    ws.import_logs(rows)
    assert values("select session_id, finish_reason from logs order by id") == [
        ("7", "stop"),
        ("b", "length"),
        ("c", "tool_calls"),
        ("d", None),
        (None, None),
    ]
    assert ws.logs.where(id="1").df().metadata[0] == {
        "Conversation ID": 7,
        "stop_reason": "end_turn",
    }


def test_a_known_row_gains_the_columns_that_it_lacks(ws, values):
    rows = [{"input": "a", "cache_hit": "yes"}, {"input": "b", "cache_hit": 120}]
    ws.import_results(rows, columns={"cached": None})
    assert ws.import_results(rows).added == 0
    assert values("select cached, metadata ->> 'cache_hit' from results order by input") == [
        (True, "yes"),
        (None, "120"),
    ]


def test_any_providers_usage_is_read_and_a_wrong_count_is_a_bad_row(ws, values):
    usages = [
        {"promptTokenCount": 9, "candidatesTokenCount": 2, "thoughtsTokenCount": 30},
        {"inputTokens": 2, "outputTokens": 5, "cacheReadInputTokens": 100},
        {"prompt_tokens": "12", "completion_tokens": "n/a"},
        {"prompt_tokens": "a dozen"},
    ]
    rows = [{"id": n, "model": "m", "usage": usage} for n, usage in enumerate(usages)]
    assert "'a dozen'" in ws.import_logs(rows, skip_bad_rows=True).skipped.problem[0]
    assert values("select tokens_in, tokens_out from logs") == [(9, 32), (102, 5), (12, None)]


def test_costs_in_bulk_are_those_of_single_calls(ws, values):
    long = ek.Price(7, 11, reasoning=13)
    price = ek.Price(2, 3, cached=0.5, cache_write=5, per_call=0.01, tiers=((600, long),))
    draw = random.Random(1).randint
    usages = [
        Usage(draw(200, 999), draw(0, 99), None, draw(0, 99), draw(0, 99), draw(0, 99))
        for _ in range(50)
    ]
    rows = [
        {"model": "m", "metadata": {"tokens_cache_write": usage.cache_write}, **usage.columns()}
        for usage in usages
    ]
    ws.import_logs(rows, prices={"m": price})
    assert [cost for (cost,) in values("select cost from logs")] == pytest.approx(
        [price.cost(usage) for usage in usages]
    )
