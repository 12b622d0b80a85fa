"""How fast evaluators score generated results and store the metrics, and in how much memory.

    python benchmarks/evaluators.py [--rows 2000000]

Each evaluator runs in a new process. Its floor does the same job by hand, with no checks: it
reads the same Parquet files, and writes each row's id and value to another.
"""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

import evalkit as ek
from evalkit.store.staging import staging

GENERATED = """
    select printf('%014x%012x', 1800000000000000 + i, hash(i) >> 16) as id,
        'benchmark' as execution, 'run' as run, 'case-' || i as scenario, 1 as iteration,
        hash(i) % 1000 / 1 as duration_ms, hash(i) % 2000 / 1e6 as cost,
        'How long does order ' || i || ' take?' as input,
        'Order ' || i || ' has left our warehouse, and it should reach you in ' as start,
        start || (hash(i) % 9 + 1) || ' days. Tell us if it does not.' as output,
        start || (hash(i) % 10 + 1) || ' days. Tell us if it does not.' as expected
    from range($rows) as numbers(i)"""
PATTERN = r"in [1-5] days"


def brief(output: str) -> bool:
    return len(output) < 105


def density(output: str) -> float:
    return int(output.split(maxsplit=2)[1]) / len(output)


# Each evaluator, with the SQL of its floor, and the rows a second that it should reach.
JOBS = {
    "ExactMatch": (ek.ExactMatch(), "output = expected", 400_000),
    "Contains": (ek.Contains(), "contains(output, expected)", 400_000),
    "Regex": (ek.Regex(PATTERN), f"regexp_matches(output, '{PATTERN}')", 400_000),
    "ValidJson": (ek.ValidJson(), "json_valid(output)", 400_000),
    "MaxLength": (ek.MaxLength(104), "length(output) <= 104", 400_000),
    "MaxDuration": (ek.MaxDuration(500), "duration_ms <= 500", 400_000),
    "MaxCost": (ek.MaxCost(0.001), "cost <= 0.001", 400_000),
    "function, bool": (brief, None, 100_000),
    "function, distinct floats": (density, None, 100_000),
}


def generate(path: Path, rows: int) -> None:
    with staging(ek.open(path)._store) as stage:
        stage.write("results", GENERATED, {"rows": rows})
        stage.publish()


def by_evalkit(path: Path, job: str) -> None:
    ek.open(path).results.evaluate([JOBS[job][0]])


def by_hand(path: Path, job: str) -> None:
    function, sql, _ = JOBS[job]
    duckdb.execute("set enable_progress_bar = false")
    results, target = duckdb.read_parquet(f"{path}/results/*.parquet"), f"{path}/floor.parquet"
    if sql:
        results.select(f"id, {sql} as value").write_parquet(target, compression="zstd")
        return
    schema = pa.schema({"id": pa.string(), "value": pa.float64()})
    with pq.ParquetWriter(target, schema, compression="zstd") as writer:
        for batch in results.select("id, output").to_arrow_reader(100_000):
            values = [float(function(output)) for output in batch["output"].to_pylist()]
            writer.write_table(pa.table([batch["id"], values], schema=schema))


def measured(work, *arguments) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds, and the process's peak memory in MB."""
    wall, cpu = time.perf_counter(), time.process_time()
    work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def in_new_process(work, *arguments) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    print(f"{rows:,} generated results")
    print(f"{'':26}{'rows/s':>11}{'target':>11}{'wall s':>8}{'CPU s':>7}{'x floor':>9}{'MB':>6}")
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(generate, Path(folder, "base"), rows)
        for job, (_, _, target) in JOBS.items():
            path = shutil.copytree(Path(folder, "base"), Path(folder, job))
            _, floor, _ = in_new_process(by_hand, path, job)
            wall, cpu, peak = in_new_process(by_evalkit, path, job)
            assert ek.open(path).sql("select count(value) from metrics").iloc[0, 0] == rows
            print(
                f"{job:26}{rows / wall:11,.0f}{target:11,}{wall:8.2f}{cpu:7.2f}"
                f"{cpu / floor:9.1f}{peak:6.0f}"
            )


if __name__ == "__main__":
    main()
