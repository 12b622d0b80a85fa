"""Filter and summarize a million generated logs, beside hand-written DuckDB on the same files.

Run from the repository's root: python -m benchmarks.queries [--rows 1000000]
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import evalkit as ek
from benchmarks.generated import write_logs
from benchmarks.timing import bare_duckdb, best_of, moments, verdict

FILTERS = {
    "provider and duration": (
        {"provider": ["openai", "groq"], "duration_ms": ek.gt(2000)},
        "provider in ('openai', 'groq') and duration_ms > 2000",
    ),
    "a metadata pair": ({"metadata": {"app": "support"}}, "(metadata ->> 'app') = 'support'"),
    "not thumbs up": ({"feedback": ek.ne(1)}, "feedback is distinct from 1"),
    "no filter": ({}, "true"),
}


def compare_summaries(folder: Path, rows: int) -> None:
    ws = ek.open(folder / "evals")
    ws.import_logs(write_logs(folder / "logs.parquet", rows))
    db = bare_duckdb(folder / "evals")
    print(f"Cost and duration by model, {rows:,} logs. Target: 1.5 times DuckDB, plus 50 ms.")
    for name, (matches, where) in FILTERS.items():

        def ours(matches=matches):
            return ws.logs.where(**matches).summary(by="model", metrics=["cost", "duration_ms"])

        def by_hand(where=where):
            return db.sql(f"""select model, {moments("cost", "duration_ms")}, count_if(not success)
                from logs where {where} group by model order by model""").df()

        costs = ours().query("metric == 'cost'").sort_values("model")["mean"]
        np.testing.assert_allclose(costs, by_hand().iloc[:, 2])
        mine, floor = best_of(ours, by_hand)
        print(
            f"  {name:22} evalkit {mine * 1000:4.0f} ms, DuckDB {floor * 1000:4.0f} ms, "
            f"ratio {mine / floor:.2f}: {verdict(mine, 1.5 * floor + 0.05)}"
        )


def compare_sessions(folder: Path, rows: int) -> None:
    ws = ek.open(folder / "sessions")
    ws.import_logs(write_logs(folder / "logs.parquet", rows, sessions=True))
    db = bare_duckdb(folder / "sessions")
    values = {name: f"if(success, {name}, null)" for name in ("cost", "duration_ms")}
    # What the interval of a mean takes, both by session and, for its skew, by row.
    inner = ", ".join(
        f"count({v}) as n_{x}, sum({v}) as s_{x}, sum({v} * {v}) as q_{x}, "
        f"sum({v} * {v} * {v}) as c_{x}"
        for x, v in values.items()
    )
    outer = ", ".join(
        f"sum(s_{x}) / sum(n_{x}), count(s_{x}), sum(q_{x}), sum(c_{x}), sum(s_{x} * s_{x}), "
        f"sum(s_{x} * n_{x}), sum(n_{x} * n_{x})"
        for x in values
    )

    def ours():
        return ws.logs.summary(by="model", metrics=list(values))

    def by_hand():
        return db.sql(f"""select model, {outer}, sum(errors) from (
            select model, {inner}, count_if(not success) as errors from logs
            group by model, session_id) group by model order by model""").df()

    costs = ours().query("metric == 'cost'")[["mean", "clusters"]]
    np.testing.assert_allclose(costs, by_hand().iloc[:, 1:3])
    mine, floor = best_of(ours, by_hand)
    print("The same in sessions. Target: 1.25 times DuckDB, plus 50 ms.")
    times = f"evalkit {mine * 1000:.0f} ms, DuckDB {floor * 1000:.0f} ms"
    print(f"  {times}: {verdict(mine, 1.25 * floor + 0.05)}")


def compare_imports() -> None:
    # As pip does on installing, and as it did for pandas.
    compileall.compile_dir(Path(ek.__file__).parent, quiet=1)
    # `import evalkit` alone loads nothing, so use a name too: that loads the whole API.
    program = """import time, pandas, duckdb
started = time.perf_counter()
import evalkit; evalkit.open
print(time.perf_counter() - started)"""
    added = min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(7))
    print(f"Importing adds {added:.2f} s to pandas and duckdb. Target 0.2 s: {verdict(added, 0.2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    for part in (compare_summaries, compare_sessions):
        with tempfile.TemporaryDirectory() as temporary:
            part(Path(temporary), parser.parse_args().rows)
    compare_imports()
