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
    with tempfile.TemporaryDirectory() as temporary:
        compare_summaries(Path(temporary), parser.parse_args().rows)
    compare_imports()
