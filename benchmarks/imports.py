"""Import files of several shapes, against DuckDB's bare copy of the same files to Parquet.

    python benchmarks/imports.py [SHAPE ...] [--scale 1] [--repeats 1]

All data is generated. Each timing runs in a process of its own, so that its peak memory is known.
Ratios are of CPU time, without that of loading evalkit and its price list.
"""

import argparse
import csv
import json
import random
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import duckdb
from timing import verdict

import evalkit as ek
from evalkit.models.prices import price_list

CLOUDFLARE = """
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
RANDOM = random.Random(0)
# With the words that make a text look as if it might hold a credential.
WORDS = ["".join(RANDOM.choices("etaoinshrdlucmfw", k=RANDOM.randint(2, 9))) for _ in range(5000)]
PROSE = " ".join(RANDOM.choices([*WORDS, "key", "design", "author.\n"], k=400_000))


def text(length):
    starts = (RANDOM.randrange(len(PROSE) - 500) for _ in range(length // 500 + 1))
    return "".join(PROSE[start : start + 500] for start in starts)[:length]


def pair(number, messages):
    answer = {"role": "assistant", "content": text(300)}
    reply = {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1780000000 + number,
        "model": "gpt-4o-mini",
        "choices": [{"index": 0, "finish_reason": "stop", "message": answer}],
        "usage": {"prompt_tokens": 2000, "completion_tokens": 60},
    }
    return {"request": {"model": "gpt-4o-mini", "messages": messages}, "response": reply}


def prompts(length, rows):
    for number in range(rows):
        turns = [{"role": role, "content": text(length // 2)} for role in ("system", "user")]
        yield pair(number, turns)


def histories(rows):
    for number in range(rows):
        if number % 40 == 0:
            turns = [{"role": "system", "content": text(4000)}]
        yield pair(number, [*turns, {"role": "user", "content": text(1000)}])
        turns += [{"role": role, "content": text(1000)} for role in ("user", "assistant")]


def many_keys(rows):
    for number in range(rows):
        keys = {f"field_{key}": RANDOM.choice(WORDS) for key in range(300)}
        yield {"model": "m", "input": f"Question {number}", "output": text(100), **keys}


def write_answers(rows, folder):
    with (folder / "results.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["question", "expected", "output", "model", "correct"])
        for number in range(rows // 2):
            case = [f"{text(300)} {number}", text(30)]
            table.writerows([*case, text(700), model, RANDOM.random() < 0.8] for model in "ab")
    return folder / "results.csv"


def write_lines(make, rows, folder):
    with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in make(rows))
    return folder / "rows.jsonl"


def write_query(query, name, rows, folder):
    duckdb.sql(f"copy ({query.format(rows=rows)}) to '{folder / name}'")
    return folder / name


def write_export(rows, folder):
    ws = ek.open(folder / "exported")
    ws.import_logs(write_lines(partial(prompts, 100_000), rows, folder))
    return ws.logs.export(folder / "export.parquet")


def write_days(rows, folder):
    duckdb.sql(f"""copy (
            select timestamp '2026-01-01' + to_seconds(i * 31536000 // {rows}) as "timestamp",
                dayofyear("timestamp") as day, 'gpt-4o-mini' as model, 'Question ' || i as prompt,
                md5(i::varchar) as completion, hash(i, 1) % 4000 as latency_ms,
                hash(i, 2) % 3000 as prompt_tokens, hash(i, 3) % 500 as completion_tokens
            from range({rows}) as numbers(i)
        ) to '{folder}/days' (format csv, partition_by day)""")
    return folder / "days" / "*" / "*.csv"


def write_wide_cases(columns, folder):
    fields = ", ".join(f"'v' || i + {n} as field_{n}" for n in range(columns - 1))
    query = f"select 'Question ' || i as question, {fields} from range(100) as numbers(i)"
    return write_query(query, "cases.csv", 0, folder)


def bare_copy(source, target):
    target.mkdir()
    whole = f"read_json('{source}', maximum_object_size = {64 << 20})"
    is_huge = source.suffix == ".jsonl" and len(source.open("rb").readline()) > 16 << 20
    duckdb.sql(f"copy (from {whole if is_huge else repr(str(source))}) to '{target}/copy.parquet'")


def import_logs(source, target):
    return ek.open(target).import_logs(source).added


def import_results(source, target):
    return ek.open(target).import_results(source, metrics=["correct"]).added


def read_cases(source, target):
    ek.read_cases(source)


def export_again(source, target):
    ek.open(source.parent / "exported").logs.export(target / "again.parquet")


# For each shape: how it is written, its size, what is timed, and the ratio to stay within.
SHAPES = {
    "cloudflare": (partial(write_query, CLOUDFLARE, "logs.jsonl"), 1_000_000, import_logs, 3),
    "bare-logs": (partial(write_query, BARE_ROWS, "logs.csv"), 1_000_000, import_logs, None),
    "results": (partial(write_query, RESULTS, "results.csv"), 1_000_000, import_results, 10),
    "results-1kB": (write_answers, 1_000_000, import_results, 10),
    "365-files": (write_days, 36_500, import_logs, 3),
    "pairs-8kB": (partial(write_lines, partial(prompts, 8000)), 25_000, import_logs, 3),
    "pairs-100kB": (partial(write_lines, partial(prompts, 100_000)), 2000, import_logs, 3),
    "pair-40MB": (partial(write_lines, partial(prompts, 40_000_000)), 1, import_logs, None),
    "histories": (partial(write_lines, histories), 4000, import_logs, None),
    "300-keys": (partial(write_lines, many_keys), 20_000, import_logs, None),
    "own-export": (write_export, 2000, import_logs, 3),
    "exporting": (write_export, 2000, export_again, None),
    "190-columns": (write_wide_cases, 190, read_cases, None),
    "1900-columns": (write_wide_cases, 1900, read_cases, None),
}


def timed(function, *arguments):
    ek.Workspace, price_list()
    duckdb.sql("set enable_progress_bar = false")
    started = time.process_time()
    returned = function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return time.process_time() - started, peak, returned


def alone(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, function, *arguments).result()


def compare(shape, scale, repeats):
    write, size, ours, limit = SHAPES[shape]
    size = max(1, round(size * scale))
    with tempfile.TemporaryDirectory() as folder:
        *_, source = alone(write, size, Path(folder))
        runs, target = {bare_copy: [], ours: []}, Path(folder, "out")
        for _ in range(repeats):
            for function, timings in runs.items():
                shutil.rmtree(target, ignore_errors=True)
                timings.append(alone(function, source, target))
    (floor, *_), (cpu, peak, added) = map(min, runs.values())
    assert added in (size, None)
    goal = f"  within {limit}x: {verdict(cpu / floor, limit)}" if limit else ""
    print(
        f"{shape:<13}{size:>10,}{floor:8.2f} s{cpu:8.2f} s{cpu / floor:6.1f}x{peak:6.2f} GB{goal}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(SHAPES)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each size")
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    print(f"{'shape':<13}{'size':>10}{'the copy':>10}{'evalkit':>10}{'ratio':>7}{'memory':>9}")
    for shape in given.shapes or SHAPES:
        compare(shape, given.scale, given.repeats)
