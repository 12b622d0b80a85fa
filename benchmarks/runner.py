"""CPU per case for evalkit, a bare AsyncOpenAI loop, pydantic-evals and Inspect.

    python benchmarks/runner.py --peers /tmp/peers     # installs the peers there, once
    python benchmarks/runner.py --scale 100000         # linearity and memory, evalkit alone

Every job runs in a fresh process against one loopback server that answers at once. CPU per case
is the slope between a small and a large run, so start-up is left out, and is shown beside it.
evalkit runs with its defaults: logging, caching, scoring and durable writes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from runner_jobs import SCORE

JOBS = Path(__file__).with_name("runner_jobs.py").resolve()
PEERS = {"pydantic_evals": "pydantic-evals==2.85.0", "inspect": "inspect-ai==0.3.299"}
SMALL = 200


class Usage(NamedTuple):
    cpu: float
    wall: float
    peak_mb: float


@contextmanager
def server():
    with subprocess.Popen([sys.executable, JOBS, "serve"], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def calls_served(url):
    with urllib.request.urlopen(f"{url}/calls") as response:
        return json.load(response)


def measure(url, python, job, cases, folder, calls):
    """Run a job, make sure of its score and of how many calls it made, and return what it used."""
    # Nothing is inherited, so no setting can turn on a peer's telemetry, which is opt-in.
    environment = {
        "PATH": os.defpath,
        "HOME": folder,
        "PYTHONPATH": str(JOBS.parents[1]),
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "benchmark",
        "TQDM_DISABLE": "1",
        "LOGFIRE_SEND_TO_LOGFIRE": "false",
        "OTEL_SDK_DISABLED": "true",
    }
    before, started = calls_served(url), time.perf_counter()
    command = [python, JOBS, job, str(cases)]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    wall = time.perf_counter() - started
    assert status == 0, f"{job} failed"
    assert abs(float(printed.split()[-1]) - SCORE) < 0.01, f"{job} printed {printed}"
    assert calls_served(url) - before == calls, f"{job} did not make {calls} calls"
    return Usage(used.ru_utime + used.ru_stime, wall, used.ru_maxrss / 1024)


def run(url, python, job, cases):
    """What a job uses from scratch and, for evalkit, when it is run again from the cache."""
    with tempfile.TemporaryDirectory() as folder:
        used = {job: measure(url, python, job, cases, folder, calls=cases)}
        if job == "evalkit":
            used["evalkit, cached"] = measure(url, python, job, cases, folder, calls=0)
    return used


def peer_python(folder, job):
    python = folder / job / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / job], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", PEERS[job], "openai"], check=True)
    return python


def compare(url, cases, rounds, peers):
    pythons = dict.fromkeys(["bare", "evalkit"], sys.executable)
    pythons |= {job: peer_python(peers.absolute(), job) for job in PEERS if peers}
    measured = {}
    for _ in range(rounds):  # In turns, so that a busy moment falls on every tool alike.
        for job, python in pythons.items():
            size = max(cases // 10, 2 * SMALL) if job == "inspect" else cases
            small, large = run(url, python, job, SMALL), run(url, python, job, size)
            for name, used in large.items():
                slope = (used.cpu - small[name].cpu) / (size - SMALL)
                start_up = small[name].cpu - slope * SMALL
                measured.setdefault(name, []).append((slope * 1000, start_up, size, *used))
    medians = {
        name: list(map(statistics.median, zip(*rows, strict=True)))
        for name, rows in measured.items()
    }
    print(f"{'':16} CPU ms/case  x bare  start-up s    cases   CPU s  wall s  peak MB")
    for name, (ms, start_up, size, cpu, wall, peak) in medians.items():
        print(
            f"{name:16} {ms:11.3f} {ms / medians['bare'][0]:7.2f} {start_up:11.2f} {size:8,.0f} "
            f"{cpu:7.1f} {wall:7.1f} {peak:8.0f}"
        )


def scale(url, most):
    print(f"{'':16}    cases   CPU s  wall s  CPU ms/case  peak MB")
    small = run(url, sys.executable, "evalkit", SMALL)
    for size in (most // 10, most):
        for name, used in run(url, sys.executable, "evalkit", size).items():
            ms = (used.cpu - small[name].cpu) / (size - SMALL) * 1000
            print(
                f"{name:16} {size:8,} {used.cpu:7.1f} {used.wall:7.1f} {ms:12.3f} "
                f"{used.peak_mb:8.0f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10_000, help="Inspect gets a tenth")
    parser.add_argument("--rounds", type=int, default=3, help="medians are over so many")
    parser.add_argument("--peers", type=Path, help="a folder for the peers' environments")
    parser.add_argument("--scale", type=int, help="measure evalkit alone, up to so many cases")
    options = parser.parse_args()
    with server() as url:
        if options.scale:
            scale(url, options.scale)
        else:
            compare(url, options.cases, options.rounds, options.peers)


if __name__ == "__main__":
    main()
