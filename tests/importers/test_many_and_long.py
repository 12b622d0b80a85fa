"""The quick ways for many files and long rows give what the plain way does."""

import random

import pandas as pd
import pytest

import evalkit as ek
from evalkit.importers import context, typed_tables
from evalkit.store import store

HEADER = "timestamp,model,prompt,tokens_in\n"
CALL = "2026-03-01 10:00,m,Hi,5\n"
KEY = "made-up-key-0123456789"


@pytest.mark.slow
def test_a_folder_gives_what_its_files_give_one_by_one(ws, write, tmp_path):
    days = [CALL * 2, CALL * 3 + "2026-03-02,m,Yo,1\n", "", "14/03/2026,m,Late,7\n"]
    paths = [write(f"days/{n}.csv", HEADER + rows) for n, rows in enumerate(days)]
    done, singly = ws.import_logs(tmp_path / "days"), ek.open(tmp_path / "singly")
    for path in paths:
        singly.import_logs(path)
    assert (done.added, done.duplicates) == (5, 2)
    assert ws.sql("from logs order by id").equals(singly.sql("from logs order by id"))


def test_repeats_are_numbered_within_each_file_of_a_folder(ws, write, tmp_path, values):
    row = {"input": "a", "output": "b", "model": "m"}
    write("runs/1.jsonl", [row, row])
    write("runs/2.jsonl", [row, row | {"model": "n"}])
    ws.import_results(tmp_path / "runs")
    found = values("select model, iteration from results order by all")
    assert found == [("m", 1), ("m", 2), ("n", 1)]


def test_a_bad_row_in_a_folder_names_its_file(ws, write, tmp_path):
    for day in range(3):
        write(f"days/{day}.csv", HEADER + CALL + "2026-03-01,m,Hi,many\n" * (day == 2))
    with pytest.raises(ek.InputError, match=r"2\.csv, row 2"):
        ws.import_logs(tmp_path / "days")


def test_results_get_the_names_and_versions_that_a_run_gives_their_cases(ws):
    draw = random.Random(0)
    pieces = ["a", " é", "\x1f", '{"b": 1}', "007", "'", "\n", "💬"]
    cases = [
        {name: "".join(draw.choices(pieces, k=3)) for name in ("expected", "context", "goal")[:n]}
        | {"input": f"{number}{draw.choice(pieces)}" if number % 5 else {"z": number, "a": 1}}
        for number, n in enumerate(draw.choices(range(4), k=60))
    ]
    ws.import_results(cases)
    found = ws.results.df(["scenario", "case_version"]).values.tolist()
    assert sorted(found) == sorted([c.scenario, c.version] for c in ek.read_cases(cases))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_long_rows_need_little_memory(ws, tmp_path, monkeypatch, ending):
    def small_database(scratch):
        db = usual(scratch)
        db.execute("set memory_limit = '150MB'")
        return db

    def record(self, *arguments):
        cut.append(True)
        return save(self, *arguments)

    usual, save, cut = store.bounded_database, context.ImportContext.save_in_pieces, []
    monkeypatch.setattr(store, "bounded_database", small_database)
    monkeypatch.setattr(context.ImportContext, "save_in_pieces", record)
    monkeypatch.setattr(typed_tables, "PIECE_BYTES", 1 << 16)
    turns = [[{"role": "user", "content": f"{n} " + "word " * 2000}] for n in range(1000)]
    frame = pd.DataFrame(
        {"model": "m", "request": [{"messages": t, "api_key": KEY} for t in turns]}
    )
    path = tmp_path / f"calls.{ending}"
    frame.to_parquet(path) if ending == "parquet" else frame.to_json(
        path, orient="records", lines=True
    )
    ws.import_logs(path)
    assert cut or ending == "jsonl"  # JSON comes in pieces as it is read.
    found = ws.sql(f"""select count(distinct request), min(strlen(request)) > 10000,
        bool_or(contains(request, '{KEY}')) from logs""")
    assert found.values.tolist() == [[1000, True, False]]
