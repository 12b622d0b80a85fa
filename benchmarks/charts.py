"""Charts of generated logs beside hand-written DuckDB, and reports of generated results.

Run from the repository's root: python -m benchmarks.charts [--logs 1000000] [--results 100000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import evalkit as ek
from benchmarks.generated import import_results, write_logs, write_results
from benchmarks.timing import bare_duckdb, best_of, moments, verdict

# The least that each chart needs, where the step and the bins are known beforehand.
BY_HAND = {
    "scores": f"select model, {moments('cost', 'duration_ms')} from logs group by model",
    "traffic": """select model, epoch_us(created_at) // 3600000000, count(*), count_if(not success),
        sum(cost) from logs group by all""",
    "latency": """select model, quantile_cont(duration_ms, [0.5, 0.95, 0.99]),
        histogram(floor(20 * ln(duration_ms))) from logs where success group by model""",
}


def time_charts(folder: Path, count: int) -> None:
    ws = ek.open(folder / "logs")
    ws.import_logs(write_logs(folder / "logs.parquet", count))
    db = bare_duckdb(folder / "logs")
    print(f"Charts of {count:,} logs, from the files to a figure.")
    for name, sql in BY_HAND.items():
        draw = getattr(ws.logs.plot, name)
        mine, floor = best_of(draw, lambda sql=sql: db.sql(sql).fetchall(), rounds=3)
        started = time.process_time()
        size = len(draw().to_json())
        print(
            f"  {name:8} {mine:5.2f} s ({time.process_time() - started:.2f} s CPU), DuckDB's query "
            f"alone {floor:.2f} s, ratio {mine / floor:.1f}; {size / 1000:.0f} kB"
        )


def time_reports(folder: Path, count: int) -> None:
    ws = ek.open(folder / "results")
    import_results(ws, write_results(folder / "results.parquet", count))
    print(f"Reports of {count:,} results with five metrics. Target: under 20 MB.")
    for name in ("report.html", "report.json", "report.md"):
        wall, cpu = time.perf_counter(), time.process_time()
        size = ws.results.report(folder / name).stat().st_size
        print(
            f"  {name:12} {time.perf_counter() - wall:5.1f} s ({time.process_time() - cpu:.1f} s "
            f"CPU), {size / 1e6:.2f} MB: {verdict(size, 20e6)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=1_000_000)
    parser.add_argument("--results", type=int, default=100_000)
    sizes = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        time_charts(Path(temporary), sizes.logs)
        time_reports(Path(temporary), sizes.results)
