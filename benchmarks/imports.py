"""Import Cloudflare-shaped JSON lines, against DuckDB's bare copy of the same file to Parquet.

    python benchmarks/imports.py [--rows 1000000] [--repeats 3] [--more]

The logs are generated. Each timing runs in a process of its own, so that its peak memory is known.
"""

import argparse
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import duckdb

import evalkit as ek

LOGS = """
select upper(md5(i::varchar))[:26] as id,
    strftime(timestamp '2026-03-01' + to_milliseconds(i * 977), '%Y-%m-%dT%H:%M:%S.%gZ')
        as created_at,
    ['openai', 'anthropic', 'groq'][i % 3 + 1] as provider,
    ['gpt-4o-mini', 'claude-haiku-4-5', 'llama-3.3-70b-versatile'][i % 3 + 1] as model,
    if(provider = 'anthropic', 'v1/messages', 'chat/completions') as path,
    (hash(i, 1) % 4000)::int as duration,
    i % 50 > 0 as success, i % 20 = 1 as cached, if(success, 200, 429) as status_code, 0 as step,
    if(success, hash(i, 2) % 3000, null)::int as tokens_in,
    if(success, hash(i, 3) % 500, null)::int as tokens_out,
    if(cached, 0, (tokens_in * 15 + tokens_out * 60) / 1e8) as cost, false as custom_cost,
    json_object('team', ['shop', 'search'][i % 2 + 1], 'user', i % 997)::varchar as metadata,
    'text' as model_type, 'provider' as request_type,
    'application/json' as request_content_type,
    if(i % 4 = 0, 'text/event-stream', 'application/json') as response_content_type
from range({rows}) as numbers(i)
"""
# No ids, no costs and one row in ten repeated: the slowest that a tidy table of logs can be.
BARE_ROWS = """
select timestamp '2026-03-01' + to_seconds(n) as "timestamp", 'gpt-4o-mini' as model,
    (hash(n, 1) % 4000) / 1000 as latency_s, hash(n, 2) % 3000 as prompt_tokens,
    hash(n, 3) % 500 as completion_tokens
from (select i - (i % 10 = 1)::int as n from range({rows}) as numbers(i))
"""
RESULTS = """
select 'What is ' || i // 4 || ' doubled?' as question, (i // 4 * 2)::varchar as expected,
    (i // 4 * 2 + hash(i) % 2)::varchar as output, 'model-' || i % 2 as model,
    output = expected as correct
from range({rows}) as numbers(i)
"""


def generate(query, rows, path):
    duckdb.sql(f"copy ({query.format(rows=rows)}) to '{path}'")


def bare_copy(source, target):
    target.mkdir()
    duckdb.sql(f"copy (from '{source}') to '{target}/copy.parquet'")


def import_logs(source, target):
    return ek.open(target).import_logs(source).added


def import_results(source, target):
    return ek.open(target).import_results(source, metrics=["correct"]).added


def timed(function, *arguments):
    ek.Workspace  # noqa: B018  Loads the package before the clock starts.
    duckdb.sql("set enable_progress_bar = false")
    wall, cpu = time.perf_counter(), time.process_time()
    added = function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return time.perf_counter() - wall, time.process_time() - cpu, peak, added


def alone(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, function, *arguments).result()


def compare(title, query, name, importer, rows, repeats):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, name), Path(folder, "out")
        alone(generate, query, rows, source)
        print(f"{title}: {rows:,} rows, {source.stat().st_size / 1e6:,.0f} MB")
        runs = {bare_copy: [], importer: []}
        for _ in range(repeats):
            for function, timings in runs.items():
                shutil.rmtree(target, ignore_errors=True)
                timings.append(alone(function, source, target))
        floor, ours, again = *map(min, runs.values()), alone(importer, source, target)
    assert (ours[3], again[3]) == (rows, 0)
    for label, (wall, cpu, peak, _) in (("bare copy", floor), ("import", ours), ("again", again)):
        print(
            f"  {label:<10}{wall:7.2f} s ({wall / floor[0]:4.1f}x)"
            f"{cpu:8.2f} s of CPU ({cpu / floor[1]:4.1f}x){peak:7.2f} GB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--more", action="store_true", help="also logs with no ids, and results")
    given = parser.parse_args()
    size = given.rows, given.repeats
    compare("Cloudflare logs", LOGS, "logs.jsonl", import_logs, *size)
    if given.more:
        compare("Logs with no id or cost", BARE_ROWS, "logs.csv", import_logs, *size)
        compare("Scored results", RESULTS, "results.csv", import_results, *size)
