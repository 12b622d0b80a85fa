"""Files that look fine and are easily given wrong values."""

import gzip
import json
from datetime import UTC, date, datetime

import openpyxl
import pandas as pd
import pytest

import evalkit as ek

PRICES = {"m": ek.Price(3, 15, cached=0.3, cache_write=3.75)}
ANTHROPIC = {
    "input_tokens": 10,
    "output_tokens": 5,
    "cache_read_input_tokens": 10_000,
    "cache_creation_input_tokens": 200,
}
COST = pytest.approx((10 * 3 + 5 * 15 + 10_000 * 0.3 + 200 * 3.75) / 1e6)


def test_words_for_no_error_are_successes(ws, write, values):
    words = ["NA", "#N/A", "<NA>", "no", "OK", "0.0", "success", "no route to host"]
    ws.import_logs(write("a.csv", "model,error\n" + "".join(f"m,{word}\n" for word in words)))
    assert values("select success, error, count(*) from logs group by all order by 1") == [
        (False, "no route to host", 1),
        (True, None, 7),
    ]


def test_a_status_in_words(ws, write, values):
    expected = [
        ("429 Too Many Requests", 429, False),
        ("HTTP 503", 503, False),
        ("200 OK", 200, True),
        ("completed", None, True),
        ("incomplete", None, False),
        ("pending", None, False),
        ("Timed out", None, False),
        ("server_error", None, False),
    ]
    ws.import_logs(write("a.csv", "input,status\n" + "".join(f"{s},{s}\n" for s, *_ in expected)))
    assert set(values("select input, status_code, success from logs")) == set(expected)


@pytest.mark.parametrize("table", ["logs", "results"])
def test_cache_tokens_are_counted_once_and_priced(ws, write, values, table):
    whole = {**ANTHROPIC, "prompt_tokens": 10_210}
    del whole["input_tokens"]
    header, counts = ",".join(ANTHROPIC), ",".join(map(str, ANTHROPIC.values()))
    nested = [{"model": "m", "input": str(u), "usage": u} for u in (ANTHROPIC, whole)]
    files = [write("a.csv", f"model,input,{header}\nm,q,{counts}\n"), write("b.jsonl", nested)]
    getattr(ws, f"import_{table}")(files, prices=PRICES)
    assert values(f"select tokens_in, cost from {table}") == [(10_210, COST)] * 3


@pytest.mark.parametrize("table", ["logs", "results"])
def test_usage_is_counted_as_it_is_in_a_live_call(ws, write, values, table):
    counts = {"prompt_tokens": 100, "completion_tokens": 5}
    thought = {"completion_tokens_details": {"reasoning_tokens": 40}}
    cached = {"input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 20}}
    calls = [
        ("m", counts | thought | {"total_tokens": 145}),
        ("gemini", counts | {"total_tokens": 145}),
        ("m", counts | thought | {"completion_tokens": 45, "total_tokens": 145}),
        ("m", {"input_tokens": 100, "output_tokens": 45, "total_tokens": 145} | cached),
        ("m", counts | {"completion_tokens": 45, "prompt_cache_hit_tokens": 60}),
    ]
    lines = [{"input": str(n), "model": m, "usage": usage} for n, (m, usage) in enumerate(calls)]
    getattr(ws, f"import_{table}")(write("a.jsonl", lines), prices=PRICES | {"gemini": PRICES["m"]})
    inputs = [300, 300, 300, 20 * 3 + 60 * 0.3 + 20 * 3.75, 40 * 3 + 60 * 0.3]
    assert values(f"select tokens_in, tokens_out, cost from {table} order by input") == [
        (100, 45, pytest.approx((sent + 45 * 15) / 1e6)) for sent in inputs
    ]


def test_more_cached_tokens_than_sent_get_no_cost(ws, write, values):
    path = write("a.csv", "model,tokens_in,tokens_out,cached_tokens\nm,10,5,10000\n")
    assert "more cached tokens" in " ".join(ws.import_logs(path, prices=PRICES).notes)
    assert values("select cost from logs") == [(None,)]


def test_only_dollars_are_a_cost(ws, write, values):
    ws.import_logs(write("a.csv", "model,Cost (€),cost ¢,Cost %,Cost ($)\nm,1,2,3,4\n"))
    assert values("select cost, metadata ->> 'Cost (€)' from logs") == [(4, "1")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "arguments", "month", "day"),
    [
        ("03.04.2026", {}, 4, 3),
        ("03.04.2026", {"day_first": False}, 3, 4),
        ("14/03/26", {}, 3, 14),
        ("25/03/26", {"day_first": True}, 3, 25),
        ("46095", {"columns": {"created_at": 'to_timestamp(("date" - 25569) * 86400)'}}, 3, 14),
        ("26-03-14", {"columns": {"created_at": "strptime(date, '%y-%m-%d')"}}, 3, 14),
    ],
)
def test_the_order_of_a_date(ws, write, values, text, arguments, month, day):
    ws.import_logs(write("a.csv", f"model,date\nm,{text}\n"), **arguments)
    assert values("select created_at from logs") == [(datetime(2026, month, day, tzinfo=UTC),)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model,date\nm,26-03-14\nm,26/03/15", "year comes first"),
        ("model,date\nm,46095.5", 'count of days.*"date" - 25569'),
        ("model,tokens_in,cost\na,10,1\nb,20,3\nTotal,30,4", "row 3.*totals"),
        ("model,tokens_in,cost\na,10,1\nb,20,3\nAverage,15,2", "row 3.*totals"),
        ("model,cost\na,1\nSubtotal:,1", "row 2.*totals"),
        ("team,model,cost\nx,a,1\n,Total,1", "row 2.*totals"),
        ("model,output\na,x\n\ufeffmodel,output\nb,y", "row 2.*repeats the header"),
        (",model,output\n0,a,x\n,model,output", "row 2.*repeats the header"),
    ],
)
def test_what_is_refused(ws, write, text, words):
    with pytest.raises(ek.InputError, match=words):
        ws.import_logs(write("a.csv", text + "\n"))


def test_a_case_may_be_called_sum(ws, write):
    assert ws.import_results(write("a.csv", "scenario,input,output\nsum,1+2,3\n")).added == 1
    assert len(ek.read_cases(write("b.csv", "operation,a,b\nsum,1,2\n"))) == 1


def test_merged_cells_dates_and_formulas(ws, tmp_path, values):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in [
        ["A title"],
        ["input", "expected", "execution"],
        ["a", date(2026, 3, 1), "v1"],
        ["b", datetime(2026, 3, 1, 9, 30)],
        ["c", "=1+1", "v1"],
        ["d", "x"],
    ]:
        book.active.append(row)
    book.active.merge_cells("A1:C1")
    book.active.merge_cells("C3:C4")
    book.save(path)
    with pytest.raises(ek.InputError, match="cell B5: it is a formula with no stored value"):
        ws.import_results(path)
    ws.import_results(path, skip_bad_rows=True)
    assert values("select input, expected, execution from results order by 1") == [
        ("a", "2026-03-01", "v1"),
        ("b", "2026-03-01 09:30:00", "v1"),
        ("d", "x", "Default"),
    ]


def test_an_unknown_argument_names_ours(ws, write):
    for read in (ws.import_logs, ws.import_results, ws.import_file, ek.read_cases):
        with pytest.raises(ek.InputError, match="Pass delimiter="):
            read(write("a.csv", "input;output\na;b\n"), sep=";")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json"])
def test_a_cloudflare_key_that_comes_late_is_kept(ws, write, values, name):
    logs = [{"id": str(n), "provider": "p", "duration": 1, "step": 0} for n in range(4200)]
    logs[-1] |= {"duration": 1.5, "region": "eu"}
    text = json.dumps(logs) if name == "a.json" else "\n".join(map(json.dumps, logs))
    ws.import_logs(write(name, gzip.compress(text.encode()) if ".gz" in name else text))
    found = values("select count(*), sum(duration_ms), max(metadata ->> 'region') from logs")
    assert found == [(4200, 4200.5, "eu")]


def test_cases_keep_the_names_in_a_dataframe_s_index():
    cases = pd.DataFrame({"scenario": ["late"], "input": ["Hi"]}).set_index("scenario")
    assert [case.scenario for case in ek.read_cases(cases)] == ["late"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_huge_last_row_is_kept(ws, write, values, name):
    text = b"input,output\nq,a\nb," + b"x" * 33_000_000
    ws.import_logs(write(name, gzip.compress(text, 1) if ".gz" in name else text))
    assert values("select input, length(output) from logs") == [("q", 1), ("b", 33_000_000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "units",
    [
        ",,s",
        ",,-",
        "text,text,seconds",
        "(free text),[optional],(s)",
        ",,1-5",
        "-,-,ms\nstr,str,int",
    ],
)
def test_a_row_of_units_is_never_data(ws, write, tmp_path, units):
    path = write("a.csv", f"input,model,wait\n{units}\nHi,m,1.5\nBye,m,2\n")
    pd.read_csv(path, dtype=str).to_excel(tmp_path / "a.xlsx", index=False)
    for read in (ws.import_logs, ws.import_results, ek.read_cases):
        for file in (path, tmp_path / "a.xlsx"):
            with pytest.raises(ek.InputError, match="line 2: it is a row of units"):
                read(file)
    assert ws.import_logs(path, skip_bad_rows=True).added == 2


@pytest.mark.parametrize(
    "rows",
    ["ms,seconds\nkb,bytes\nmin,hours\nusd,cents", "Six times 7?,unknown\n1+1,2", "(A),(B)\nx,y"],
)
def test_data_is_not_taken_for_units(write, rows):
    assert len(ek.read_cases(write("a.csv", f"input,expected\n{rows}\n"))) == len(rows.split("\n"))


def test_a_table_that_is_written_by_column_has_all_its_rows(ws, write):
    columns = {"input": ["a", "b", "c"], "expected": ["x", "y", "z"]}
    for text in (pd.DataFrame(columns, index=[7, 2, 9]).to_json(), json.dumps(columns)):
        cases = ek.read_cases(write("a.json", text))
        assert [case.input + case.expected for case in cases] == ["ax", "by", "cz"]
    assert ws.import_results(columns | {"output": ["x", "y", "y"]}).added == 3
    one = {"input": [{"role": "user", "content": "a"}], "expected": ["x"]}
    assert [case.expected for case in ek.read_cases(write("b.json", json.dumps(one)))] == [["x"]]
