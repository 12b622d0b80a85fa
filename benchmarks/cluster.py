"""engine="ray" on one worker and on two, beside the local engine, and the driver's memory.

Run from the repository's root: python -m benchmarks.cluster [--rows 40000] [--memory-rows ...]
It starts two nodes of one CPU each on loopback, and needs two cores that are otherwise idle.
"""

import argparse
import difflib
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import evalkit as ek
from benchmarks import generated
from benchmarks.scale import import_logs, measured
from benchmarks.timing import verdict
from tests.support.ray_cluster import local_cluster

SPEED_UP = 1.6
FLAT = 1.25  # The most that the driver's peak may grow from the smallest size to the largest.


def echo(input: str, output: str) -> float:
    """CPU-heavy: how like the question any stretch of the answer is, in pure Python."""
    stretches = (output[start : start + len(input)] for start in range(0, len(output), 20))
    return max(difflib.SequenceMatcher(None, input, text).ratio() for text in stretches)


def brief(output: str) -> bool:
    return len(output) < 160


class Usage(NamedTuple):
    seconds: float
    driver_cpu: float
    driver_mb: float


def workspace(folder: Path, rows: int) -> ek.Workspace:
    """Generated logs, made in other processes so that the driver's memory shows none of it."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    measured(generated.write_logs, folder / "logs.parquet", rows)
    measured(import_logs, folder)
    (folder / "logs.parquet").unlink()
    return ek.open(folder / "evals")


def score(logs: ek.Dataset, function: Any, name: str, engine: Any = "ray") -> Usage:
    """Score the logs under a name, and print what it took."""
    process, done = psutil.Process(), threading.Event()
    memory = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started, cpu = time.perf_counter(), time.process_time()
    logs.evaluate([ek.evaluator(function, name=name)], engine=engine)
    usage = Usage(time.perf_counter() - started, time.process_time() - cpu, max(memory) / 1e6)
    done.set()
    print(
        f"{name:<12} {len(logs):>11,} rows {usage.seconds:7.1f} s   "
        f"driver: {usage.driver_cpu:6.1f} CPU s, {usage.driver_mb:5.0f} MB",
        flush=True,
    )
    return usage


def count_rows(path: str, condition: str) -> int:
    return len(ek.open(path).logs.where(condition))


def check_all(ws: ek.Workspace, condition: str) -> None:
    """Make sure of every call that succeeded, in a process whose memory is not the driver's."""
    wrong, _, _ = measured(count_rows, ws.path, f"success and ({condition}) is not true")
    assert wrong == 0, condition


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--memory-rows", type=int, nargs="+", default=[1_000_000, 4_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, local_cluster(nodes=1) as cluster:
        ws = workspace(Path(folder), options.rows)
        local = score(ws.logs, echo, "local", "local")
        one = score(ws.logs, echo, "one_worker")
        cluster.add_node()
        two = score(ws.logs, echo, "two_workers")
        check_all(ws, "local = one_worker and local = two_workers")
        score(ws.logs.sample(2), brief, "start_up")
        peaks = []
        for rows in options.memory_rows:
            large = workspace(Path(folder), rows)
            peaks.append(score(large.logs, brief, "quick").driver_mb)
            check_all(large, "quick is not null")
    gain, growth = one.seconds / two.seconds, peaks[-1] / peaks[0]
    print(f"Two workers: {gain:.2f} times as fast as one ({verdict(SPEED_UP, gain)})")
    print(f"Two workers: {local.seconds / two.seconds:.2f} times as fast as the local engine")
    print(f"Driver's memory: {growth:.2f} times as much at the largest ({verdict(growth, FLAT)})")


if __name__ == "__main__":
    main()
