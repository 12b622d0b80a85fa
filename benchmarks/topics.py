"""How well topics and failure modes agree with published labels, and what they take.

    python benchmarks/topics.py DATA [--logs 1000000]

DATA holds banking77/ (PolyAI, CC BY 4.0) and agentrx/ (Microsoft, MIT). The million logs are
generated from banking77's questions. Each figure is taken in a process of its own.
"""

import argparse
import json
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
from timing import verdict

import evalkit as ek


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, which has loaded nothing and used no memory yet."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def find(path: Path) -> tuple[int, float, float, float]:
    """The count of topics, then the CPU seconds, seconds and peak GB that they took."""
    ws = ek.open(path)
    cpu, wall = time.process_time(), time.perf_counter()
    count = len(ws.logs.topics())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return count, time.process_time() - cpu, time.perf_counter() - wall, peak


def agreement(truth: Any, found: Any) -> float:
    from sklearn.metrics import adjusted_mutual_info_score

    return float(adjusted_mutual_info_score(truth, found))


def intents(file: Path, folder: Path) -> None:
    ws = ek.open(folder / file.stem)
    ws.import_logs(pd.read_csv(file).rename(columns={"text": "input"}))
    count, cpu, _, _ = alone(find, Path(ws.path))
    rows = ws.logs.df(["topic", "metadata"])
    score = agreement([each["category"] for each in rows["metadata"]], rows["topic"])
    print(
        f"{file.name}: {len(rows):,} rows, {count} topics, adjusted mutual information "
        f"{score:.3f} (target 0.72), {cpu:.1f} CPU s ({verdict(cpu, 15)}), "
        f"{len(ws.evaluator_logs)} model calls"
    )


def generate(data: Path, folder: Path, count: int) -> None:
    """Logs with one system prompt, and a question between a greeting and a name, so few repeat."""
    asked = pd.concat(map(pd.read_csv, sorted((data / "banking77").glob("*.csv"))))["text"]
    names = [a + b + c for a in "BDJKLMRST" for b in "aeio" for c in ("n", "m", "ra", "na", "s")]
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.register("asked", asked.reset_index(drop=True).rename_axis("place").reset_index())
    db.execute(f"""set enable_progress_bar = false; copy (select md5(i::text) as id,
            timestamptz '2026-03-01' + to_seconds(i) as created_at, 'Let me look.' as output,
            [{{role: 'system', content: repeat('You help the customers of a bank. ', 15)}},
             {{role: 'user', content: ['', 'Hi. ', 'Hello, '][1 + i % 3] || text || ' '
                || {names}[1 + (hash(i, 'name') % {len(names)})::int]}}] as input
        from range({count}) as t(i) join asked on place = hash(i) % {len(asked)}
    ) to '{folder / "logs.parquet"}'""")
    ek.open(folder / "many").import_logs(folder / "logs.parquet")


def many_logs(data: Path, folder: Path, count: int) -> None:
    alone(generate, data, folder, count)
    topics, cpu, wall, peak = alone(find, folder / "many")
    print(
        f"{count:,} logs: {topics} topics in {wall:.0f} s ({verdict(wall, 120)}), {cpu:.0f} CPU s, "
        f"{peak:.2f} GB ({verdict(peak, 2)})"
    )


def agent_failures(data: Path, folder: Path) -> None:
    """Modes against each run's root cause: from the runs alone, and from the published reasons."""
    runs = json.loads((data / "agentrx/tau_dataset_failed.json").read_bytes())
    causes = {
        str(run["trajectory_id"]): next(
            failure
            for failure in run["failures"]
            if str(failure["failure_id"]) == str(run["root_cause"]["failure_id"])
        )
        for run in json.loads((data / "agentrx/tau_ground_truth.json").read_bytes())
    }
    frame = pd.DataFrame(
        {
            "scenario": str(run["task_id"]),
            "input": next(turn["content"] for turn in run["traj"] if turn["role"] == "user"),
            "output": [t["content"] for t in run["traj"] if t["role"] == "assistant"][-1],
            "solved": False,
        }
        for run in runs
    )
    plain, told = ek.open(folder / "runs"), ek.open(folder / "reasons")
    plain.import_results(frame.assign(messages=[run["traj"] for run in runs]), metrics=["solved"])
    told.import_results(frame.drop(columns="solved"))
    for row in told.results.df().itertuples():
        told.label(row.id, "solved", False, reason=causes[row.scenario]["step_reason"])

    commonest = Counter(cause["failure_category"] for cause in causes.values()).most_common(1)[0][1]
    print(f"agentrx: a constant guess gets {commonest} of {len(causes)} root causes")
    for title, ws in (("the runs alone", plain), ("the published reasons", told)):
        modes = ws.results.failure_modes("solved")
        pairs = [
            (place, causes[name]["failure_category"])
            for place, mode in enumerate(modes)
            for name in mode.df()["scenario"]
        ]
        found, truth = zip(*pairs, strict=True)
        # Calling each mode by its commonest category flatters many modes, so chance is beside it.
        draw = np.random.default_rng(0)
        chance = np.mean([_matched(found, draw.permutation(truth)) for _ in range(200)])
        print(
            f"  from {title}: {len(modes)} modes, adjusted mutual information "
            f"{agreement(truth, found):.2f}; {_matched(found, truth)} are in their mode's "
            f"commonest category, against {chance:.1f} if shuffled"
        )


def _matched(found: Any, truth: Any) -> int:
    return int(pd.crosstab(np.array(found), np.array(truth)).max(axis=1).sum())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", type=int, default=1_000_000, help="0 skips that part")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("test.csv", "train_sample.csv"):
            intents(arguments.data / "banking77" / name, Path(scratch))
        if arguments.logs:
            many_logs(arguments.data, Path(scratch), arguments.logs)
        agent_failures(arguments.data, Path(scratch))
