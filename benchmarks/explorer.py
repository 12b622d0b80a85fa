"""How long the explorer takes to answer on a million generated logs, and how much it sends.

Run from the repository's root: python -m benchmarks.explorer [--rows 1000000]

A time is the kernel's, from the page's messages to the JSON of all their replies: for a filter, the
table, the headline figures and the chart. The floor is one DuckDB query for the same page of rows.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import psutil

import evalkit as ek
from benchmarks.generated import write_logs
from benchmarks.timing import bare_duckdb, verdict
from tests.support.explorer import Page, where

MOST_SECONDS, MOST_BYTES, MOST_START_SECONDS = 0.5, 200_000, 3
ROUNDS = 5
FILTER, TURN = ("overview", "page"), ("page",)
NEWEST = "order by created_at desc limit 15"

# For each step: the change of state, what the page then asks for, and the floor's SQL.
STEPS = {
    "filter: none": ({}, FILTER, NEWEST),
    "filter: provider": (
        {"filters": [where("provider", "is", "openai", "groq")]},
        FILTER,
        f"where provider in ('openai', 'groq') {NEWEST}",
    ),
    "filter: duration": (
        {"filters": [where("duration_ms", "gt", "2000")]},
        FILTER,
        f"where duration_ms > 2000 {NEWEST}",
    ),
    "filter: feedback": (
        {"filters": [where("feedback", "is", -1)]},
        FILTER,
        f"where feedback = -1 {NEWEST}",
    ),
    "filter: metadata": (
        {"filters": [where("metadata", "is", "app", "support")]},
        FILTER,
        f"where (metadata ->> 'app') = 'support' {NEWEST}",
    ),
    "filter: text": (
        {"filters": [where("output", "contains", "refund is")]},
        FILTER,
        f"where contains(output, 'refund is') {NEWEST}",
    ),
    "filter: SQL": (
        {"sql": "tokens_out > 2 * tokens_in"},
        FILTER,
        f"where tokens_out > 2 * tokens_in {NEWEST}",
    ),
    "sort: cost": ({"sort": "cost"}, TURN, "order by cost desc limit 15"),
    "sort: output": ({"sort": "output"}, TURN, "order by output desc limit 15"),
    "page: 2": ({"page": 1}, TURN, f"{NEWEST} offset 15"),
    "page: 1,000": ({"page": 999}, TURN, f"{NEWEST} offset 14985"),
}


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def answer(ws: ek.Workspace, changes: dict, actions: tuple[str, ...]) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds and bytes, in a new explorer, which has remembered nothing."""
    page = Page(ws.explore("logs")).show(**changes)
    wall, cpu = timed(lambda: [page.ask(action) for action in actions])
    return wall, cpu, page.received


def time_view(path: str) -> None:
    """From the start of `evalkit view` to its address, and to all that its first view asks for."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "evalkit", "view", path, "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        address = [server.stdout.readline() for _ in range(2)][1].strip()
        printed = time.perf_counter() - started
        for action in ("controls", *FILTER):
            request = {"view": "logs", "action": action, "state": {"source": "logs"}}
            urllib.request.urlopen(
                address.replace("/?", "/ask?"), json.dumps(request).encode()
            ).read()
        wall, cpu = time.perf_counter() - started, sum(psutil.Process(server.pid).cpu_times()[:2])
        server.terminate()
    print(
        f"evalkit view: its address after {printed:.1f} s, its first view after {wall:.1f} s "
        f"({cpu:.1f} s CPU): {verdict(wall, MOST_START_SECONDS)}"
    )


def measure(folder: Path, rows: int) -> None:
    ws = ek.open(folder / "evals")
    ws.import_logs(write_logs(folder / "logs.parquet", rows))
    # A thumb given in the explorer makes later queries join the feedback table.
    ws.feedback(ws.logs.head(1)["id"][0], 1)
    time_view(ws.path)
    db = bare_duckdb(folder / "evals")
    print(f"{rows:,} logs, median of {ROUNDS}. Target: {MOST_SECONDS} s, {MOST_BYTES // 1000} kB.")
    for name, (changes, actions, clauses) in STEPS.items():
        query = f"from logs {clauses}"
        floors = [timed(lambda sql=query: db.sql(sql).to_arrow_table())[0] for _ in range(ROUNDS)]
        runs = [answer(ws, changes, actions) for _ in range(ROUNDS)]
        wall, cpu, size = map(statistics.median, zip(*runs, strict=True))
        floor = statistics.median(floors)
        print(
            f"  {name:17} {wall:5.2f} s ({cpu:4.2f} s CPU, {wall / floor:4.1f} times the floor): "
            f"{verdict(wall, MOST_SECONDS)}; {size / 1000:3.0f} kB: {verdict(size, MOST_BYTES)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary), parser.parse_args().rows)
