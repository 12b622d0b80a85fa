"""Files as people save them give the clean file's rows, or a message that says what to pass."""

import gzip
import json
import zipfile
from datetime import UTC, datetime

import openpyxl
import pytest

import evalkit as ek
from evalkit.importers import files
from evalkit.importers.cases import read_cases

CLEAN = [
    (datetime(2026, 3, 14, 13, 5, tzinfo=UTC), "é, a", 1400, 1840.5),
    (datetime(2026, 3, 2, 0, 30, tzinfo=UTC), "b", 20, 55.0),
]
HEADER = "created_at,input,tokens_in,duration_ms\n"
UNTIDY = {
    "european.csv": "\ufeffsep=;\nMarch report;;;\n\nTime;Question;Prompt Tokens;Latency (s)\r\n"
    "14.03.2026 13:05;é, a;1.400;1,8405\r\n;;;\r\n02.03.2026 00:30;b;20;0,055\r\n",
    "american.csv": "Date, QUERY, input_tokens, latencyMs\n"
    '3/14/2026 1:05 PM, "é, a", "1,400", "1,840.5"\r\n'
    "   \n3/2/26 12:30:00 AM, b, 20.0, 5.5e1",
    "british.csv": HEADER + '14/03/2026 13:05,"é, a",1400,1840.5\n02/03/2026 00:30,b,20,55\n',
    "named.csv": HEADER + '"Mar 14, 2026 18:35 +05:30","é, a",1400,1840.5\n'
    "2 March 2026 00:30,b,20,55\n",
    "unix.txt": "# Exported today\nts|input|tokens_in|duration_ms\n"
    "1773493500|é, a|1400|1840.5\n1772411400000|b|20|55\n",
    "wrapped.json": json.dumps(
        {
            "data": [
                {
                    "timestamp": "2026/03/14 13:05",
                    "prompt": "é, a",
                    "promptTokens": "1400",
                    "duration_us": 1840500,
                },
                {
                    "timestamp": 1772411400000000000,
                    "prompt": "b",
                    "promptTokens": 20,
                    "duration_us": 55000,
                },
            ]
        }
    ),
}
SELECT = "select created_at, input, tokens_in, duration_ms from logs order by 1 desc"


@pytest.mark.slow
@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_give_the_clean_rows(ws, write, values, name):
    ws.import_logs(write(name, UNTIDY[name]))
    assert values(SELECT) == CLEAN


def test_a_workbook(ws, tmp_path, values):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this export"])
    for name in ("March", "April"):
        sheet = book.create_sheet(name)
        for row in (["Calls"], [], ["Timestamp ", "Question", "Tokens In", "Duration ms"]):
            sheet.append([None, *row])
        for at, *rest in CLEAN:
            sheet.append([None, at.replace(tzinfo=None), *rest])
        book.save(tmp_path / f"{name}.xlsx")
    ws.import_logs(tmp_path / "March.xlsx")
    assert values(SELECT) == CLEAN
    with pytest.raises(ek.InputError, match="sheet='March'"):
        ws.import_logs(tmp_path / "April.xlsx")
    assert ws.import_logs(tmp_path / "April.xlsx", sheet="April").duplicates == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "advice", "argument", "column", "expected"),
    [
        ("date,model\n01/02/2026,m\n", "day_first=", {"day_first": True}, "month(created_at)", 2),
        (
            "latency,model\n2,m\n",
            r"'latency \* 1000'",
            {"columns": {"duration_ms": "latency * 1000"}},
            "duration_ms",
            2000,
        ),
        (
            "question,query\na,b\n",
            "'input': 'question'",
            {"columns": {"input": "query"}},
            "input",
            "b",
        ),
        ("input\né\n".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, "input", "é"),
        ("model;cost\nm;1.234\n", "decimal=", {"decimal": ","}, "cost", 1234),
        ('model,cost\nm,"1,234"\n', "decimal=", {"decimal": ","}, "cost", 1.234),
        (
            "model,feedback\nm,0\nm,1\n",
            r"2 \* feedback - 1",
            {"columns": {"feedback": "2 * feedback - 1"}},
            "min(feedback)",
            -1,
        ),
    ],
)
def test_ambiguity_names_the_argument_that_settles_it(
    ws, write, values, content, advice, argument, column, expected
):
    path = write("a.csv", content)
    with pytest.raises(ek.InputError, match=advice):
        ws.import_logs(path)
    ws.import_logs(path, **argument)
    assert values(f"select {column} from logs") == [(expected,)]


def test_a_bad_row_stops_everything_or_is_listed(ws, write, tmp_path):
    write("in/a.csv", "model,tokens_in\nm,1\n")
    write(
        "in/b.csv",
        'model,tokens_in,cost\n"two\nlines",2,0\nm,many,0\nm,1.5,0\nm,3,-1\nm,4\nm,5,0,0\nTotal,9,\n"cut',
    )
    write("in/c.jsonl", '{"model": "m"}\n\n[1]\n{"model": "m", "cached": "perhaps"}\n{"mod')
    with pytest.raises(ek.InputError, match=r"b\.csv.*Nothing was imported.*skip_bad_rows"):
        ws.import_logs(tmp_path / "in")
    assert len(ws.logs) == 0

    done = ws.import_logs(tmp_path / "in", skip_bad_rows=True)
    assert done.added == 3
    problems = {(file[-5:], place): problem for file, place, problem in done.skipped.to_numpy()}
    expected = {
        ("b.csv", "row 2 (line 4)"): "'tokens_in' holds 'many'",
        ("b.csv", "row 3 (line 5)"): "not a whole number",
        ("b.csv", "row 4 (line 6)"): "'cost' holds '-1'",
        ("b.csv", "row 5 (line 7)"): "2 fields",
        ("b.csv", "row 6 (line 8)"): "4 fields",
        ("b.csv", "row 7 (line 9)"): "totals",
        ("b.csv", "line 10"): "truncated",
        ("jsonl", "row 2 (line 3)"): "not a JSON object",
        ("jsonl", "row 3 (line 4)"): "'cached' holds 'perhaps'",
        ("jsonl", "row 4 (line 5)"): "truncated",
    }
    assert problems.keys() == expected.keys()
    assert all(words in problems[place] for place, words in expected.items())


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("secs * 1000", r"row 2 \(line 3\): the column 'secs' holds 'slow'"),
        ("secs::double", r"row 2 \(line 3\): the SQL .* 'secs' holds 'slow'"),
        ("sec * 1000", "Did you mean 'secs'"),
        ("secs +", "neither a column nor valid SQL"),
    ],
)
def test_sql_that_fails_names_the_cause(ws, write, sql, message):
    with pytest.raises(ek.InputError, match=message):
        ws.import_logs(write("a.csv", "secs\n1\nslow\n"), columns={"duration_ms": sql})


def nested(depth):
    return '{"model": "m", "input": ' + "[" * depth + "]" * depth + "}\n"


BROKEN = {
    "empty.csv": ("", "is empty"),
    "empty.json": (" ", "is empty"),
    "unknown.json": ('{"name": "evalkit", "version": 1}', "format is unknown"),
    "picture.png": (b"\x89PNG\r\n", "format is unknown"),
    "old.xls": (b"\xd0\xcf", "unknown to evalkit"),
    "twice.csv": ("model,model\na,b\n", "2 columns named 'model'"),
    "cut.json": ('[{"model": "m"},\n{"mod', "truncated.*line 2"),
    "cut.csv": ('model,input\nm,"a\nb', "lines 2 to 3.*truncated"),
    "cut.csv.gz": (gzip.compress(b"model\nm\n" * 100)[:-9], "truncated"),
    "cut.parquet": (b"PAR1", "truncated"),
    "cut.xlsx": (b"PK\3\4", "truncated"),
    "cut.eval": (b"PK\3\4", "truncated"),
    "deep.jsonl": (nested(1) + nested(201), "row 2.*200 levels"),
    "deeper.jsonl": (nested(1) + nested(200_000), "row 2.*200 levels"),
    "commas.csv": ("question\nWhat, why\nWho, when\n", "row 1.*needs quotes"),
    "latin.csv": (b"model\nm\n\xe9\n", "line 3, is not UTF-8"),
    "year.csv": ("model,time\nm,46082.5\n", "'time' holds '46082.5'"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named(ws, write, name):
    content, message = BROKEN[name]
    with pytest.raises(ek.InputError, match=f"{name}.*{message}"):
        ws.import_logs(write(name, content))
    assert len(ws.logs) == 0


def test_limits_on_size(ws, write, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "UNPACK_FLOOR_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", " " * (4 << 20))
    packed = (tmp_path / "a.zip").read_bytes()
    for name, content in (
        ("a.csv.gz", gzip.compress(b" " * (4 << 20))),
        ("a.eval", packed),
        ("a.xlsx", packed),
    ):
        with pytest.raises(ek.InputError, match="500 times its size"):
            ws.import_logs(write(name, content))
    monkeypatch.setattr(files, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(ek.InputError, match="row 1 is longer than 1 MiB"):
        ws.import_logs(write("a.jsonl", [{"input": "x" * (1 << 20)}]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": {"mine": "model"}}, "Ours comes first"),
        ({"columns": {"token_in": "mine"}}, "'tokens_in'"),
        ({"columns": {"tokens_in": 5}}, "defaults="),
        ({"defaults": {"team": "shop"}}, "'metadata'"),
        ({"defaults": {"cost": "free"}}, "'free' for cost"),
        ({"encoding": "klingon"}, "no encoding"),
    ],
)
def test_wrong_arguments(ws, write, arguments, message):
    with pytest.raises(ek.InputError, match=message):
        ws.import_logs(write("a.csv", "mine,input\n1,x\n"), **arguments)


def test_a_missing_file_gets_the_nearest_name(ws, write):
    with pytest.raises(ek.InputError, match=r"Did you mean 'calls\.csv'"):
        ws.import_logs(write("calls.csv", "").with_name("call.csv"))


def test_cases_from_files_equal_those_from_a_list(write):
    listed = [
        {"scenario": "a", "input": "Who?", "expected": "007", "tags": ["x", "y"], "topic": "NA"},
        {"input": "Why?", "expected_tool_calls": [{"name": "ask"}]},
    ]
    text = (
        "Cases;;;;;\nID;Question;Ground Truth;Tags;topic;Expected tool calls\n"
        'a;Who?;007;x, y;NA;\n\n;Why?;;;;"[{""name"": ""ask""}]"\n'
    )
    assert read_cases(write("a.csv", text)) == read_cases(listed)
    listed.append({"input": {"n": 1}, "expected": 1, "level": 2.5})
    assert read_cases(write("a.jsonl", listed)) == read_cases(listed)
    assert read_cases([{"text": "Hi"}], columns={"input": "text"}) == read_cases([{"input": "Hi"}])


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ([], "no cases"),
        (["Hi"], "not a dict"),
        ({"input": "Hi"}, "list of dicts"),
        ([{"input": 1}] * 2, "used twice"),
    ],
)
def test_bad_cases(cases, message):
    with pytest.raises(ek.InputError, match=message):
        read_cases(cases)
