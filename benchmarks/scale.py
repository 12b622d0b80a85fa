"""evalkit at 1 and 10 million generated logs, beside hand-written DuckDB and plain pandas.

Run from the repository's root: python -m benchmarks.scale [--rows 1000000 10000000]
It needs about 10 GB of disk. Each step runs in a process of its own, for its peak memory.
"""

import argparse
import itertools
import multiprocessing
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

import evalkit as ek
from benchmarks import generated
from benchmarks.timing import bare_duckdb, best_of, moments, verdict

SLOW = {"provider": ["openai", "groq"], "duration_ms": ek.gt(2000)}
SLOW_SQL = "provider in ('openai', 'groq') and duration_ms > 2000"
METRIC_SQL = f"""select model, count(value), avg(value), count(m.error) from logs
    left join (select row_id, arg_max_null(value, created_at) as value,
        arg_max_null(error, created_at) as error
        from metrics where metric = 'on_topic' group by 1) as m on row_id = id
    where {SLOW_SQL} group by 1"""
COPY = "(compression zstd, compression_level 1)"


def measured(step: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """What a step returns, its seconds, and its peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, step, *arguments).result()


def _measure(step: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    ek.open  # noqa: B018 - Loads the API, which is not what is timed.
    started = time.perf_counter()
    outcome = step(*arguments)
    return outcome, time.perf_counter() - started, peak_gb()


def peak_gb() -> float:
    # Not ru_maxrss, which a child inherits from its parent.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e6


def import_logs(folder: Path) -> None:
    ek.open(folder / "evals").import_logs(folder / "logs.parquet")


def evaluate(folder: Path) -> None:
    ek.open(folder / "evals").logs.evaluate([ek.Contains("refund", name="on_topic")])


def export(folder: Path) -> None:
    ek.open(folder / "evals").logs.export(folder / "out.parquet")


def bare_copy(folder: Path, select: str) -> None:
    bare_duckdb(folder / "evals").execute(f"copy ({select}) to '{folder}/out.parquet' {COPY}")


def open_workspace(folder: Path) -> None:
    ek.open(folder / "evals").flush()


def bulk_steps(folder: Path) -> dict[str, float]:
    floors = {
        import_logs: f"from '{folder}/logs.parquet'",
        evaluate: "select id, contains(output, 'refund') from logs",
        export: "select logs.*, value from logs left join metrics on row_id = id",
    }
    seconds = {}
    for step, select in floors.items():
        _, seconds[step.__name__], peak = measured(step, folder)
        _, floor, floor_peak = measured(bare_copy, folder, select)
        print(
            f"  {step.__name__:16} {seconds[step.__name__]:6.2f} s {peak:.2f} GB | DuckDB "
            f"{floor:6.2f} s {floor_peak:.2f} GB | under 2 GB: {verdict(peak, 2)}"
        )
    return seconds


def query(folder: Path, name: str) -> list[float]:
    """evalkit's peak memory, and the best times of evalkit and of DuckDB by hand."""
    ws, db, names = ek.open(folder / "evals"), bare_duckdb(folder / "evals"), itertools.count()
    slow = ws.logs.where(**SLOW)
    usage = f"{moments('cost', 'duration_ms')}, count_if(not success)"
    # The generated thumbs are imported, but a few are given afterwards, as people would.
    rated = f"""(select l.* replace (coalesce(f.feedback, l.feedback) as feedback) from logs as l
        left join (select row_id, arg_max(feedback, created_at) as feedback
            from feedback group by 1)
        as f on row_id = id where {SLOW_SQL})"""

    def evaluation_by_hand() -> None:
        db.execute(f"copy (select id from logs where {SLOW_SQL}) to '{folder}/ids.parquet' {COPY}")
        db.sql(f"""select {usage}, count(feedback), avg((feedback > 0)::int),
            quantile_cont(if(success, duration_ms, null), [0.5, 0.95, 0.99]) from {rated}""").df()

    def page_by_hand() -> None:
        db.sql(f"""with page as materialized (
                from logs where {SLOW_SQL} order by created_at desc limit 50)
            select page.*, m.value, f.feedback from page
            left join (from metrics where row_id in (select id from page)) as m on m.row_id = id
            left join feedback as f on f.row_id = id""").df()

    ways = {
        "filtered count": (
            lambda: len(ws.logs.where(**SLOW)),
            lambda: db.sql(f"select count(*) from logs where {SLOW_SQL}").fetchall(),
        ),
        "summary": (
            lambda: slow.summary(by="model", metrics=["cost", "duration_ms"]),
            lambda: db.sql(f"select model, {usage} from logs where {SLOW_SQL} group by 1").df(),
        ),
        "metric summary": (
            lambda: slow.summary(by="model", metrics=["on_topic"]),
            lambda: db.sql(METRIC_SQL).df(),
        ),
        "thumbs summary": (
            lambda: slow.summary(by="model", metrics=["thumbs_up"]),
            lambda: db.sql(f"""select model, count(feedback), avg((feedback > 0)::int)
                from {rated} group by 1""").df(),
        ),
        "evaluation": (lambda: ws.evaluation(f"e{next(names)}", [slow]), evaluation_by_hand),
        "first page": (lambda: slow._rows.page("created_at", descending=True), page_by_hand),
    }
    ways[name][0]()
    return [peak_gb(), *best_of(*ways[name], rounds=3)]


def first_use(folder: Path) -> None:
    """The first query of a large metric, which has no cache yet. The export has made one."""
    shutil.rmtree(folder / "evals" / ".state" / "aligned", ignore_errors=True)
    ek.open(folder / "evals").logs.where(**SLOW).summary(by="model", metrics=["on_topic"])


def plain_join(folder: Path) -> None:
    bare_duckdb(folder / "evals").sql(METRIC_SQL).df()


def with_pandas(folder: Path) -> None:
    logs = pd.read_parquet(folder / "logs.parquet")
    slow = logs[logs["provider"].isin(SLOW["provider"]) & (logs["duration_ms"] > 2000)]
    slow.groupby("model")[["cost", "duration_ms"]].agg(["count", "mean", "var", "skew"])


def give_feedback(folder: Path) -> None:
    ws = ek.open(folder / "evals")
    ws.feedback(ws.logs.head(200)["id"], 1)
    ws.flush()


def add_a_thousand(folder: Path, start: int) -> float:
    """Half of them are there already."""
    ws = ek.open(folder / "evals")
    batches = (
        generated.write_logs(folder / f"{i}.parquet", 1000, start + 500 * (i - 1)) for i in range(3)
    )
    waiting = list(batches)

    def add() -> None:
        done = ws.import_logs(waiting.pop(0))
        assert (done.added, done.duplicates) == (500, 500)

    return best_of(add, rounds=3)[0]


def logs_at(folder: Path, rows: int) -> dict[str, float]:
    print(f"{rows:,} logs")
    measured(generated.write_logs, folder / "logs.parquet", rows)
    seconds = bulk_steps(folder)
    measured(give_feedback, folder)
    _, opening, _ = measured(open_workspace, folder)
    print(f"  {'open':16} {opening:6.2f} s | under 0.3 s: {verdict(opening, 0.3)}")
    _, first, peak = measured(first_use, folder)
    _, floor, floor_peak = measured(plain_join, folder)
    print(
        f"  {'metric, at first':16} {first:6.2f} s {peak:.2f} GB | DuckDB {floor:6.2f} s "
        f"{floor_peak:.2f} GB | no slower: {verdict(first, floor)}"
    )
    summaries = ("summary", "metric summary", "thumbs summary")
    for name in ("filtered count", *summaries, "evaluation", "first page"):
        (peak, ours, floor), _, _ = measured(query, folder, name)
        second = "" if name == "evaluation" else f"; under 1 s: {verdict(ours, 1)}"
        print(
            f"  {name:16} {ours:6.2f} s {peak:.2f} GB | DuckDB {floor:6.2f} s | "
            f"1.25 times plus 50 ms: {verdict(ours, 1.25 * floor + 0.05)}{second}"
        )
    _, loading, peak = measured(with_pandas, folder)
    print(f"  {'pandas':16} {loading:6.2f} s {peak:.2f} GB to load and summarize")
    adding, _, _ = measured(add_a_thousand, folder, rows)
    print(f"  {'add 1,000 logs':16} {adding:6.2f} s | under 1 s: {verdict(adding, 1)}")
    return seconds


def paired_comparison(folder: Path, rows: int) -> None:
    ws = ek.open(folder / "evals")
    generated.import_results(ws, generated.write_results(folder / "results.parquet", rows))
    db = bare_duckdb(folder / "evals")
    pivot = ", ".join(
        f"arg_max_null(value, created_at) filter (metric = '{m}') as {m}" for m in generated.METRICS
    )
    gaps = ", ".join(f"avg(b.{m} - a.{m}), var_pop(b.{m} - a.{m})" for m in generated.METRICS)
    by_hand = f"""with wide as materialized (select scenario, prompt, m.* from results
            join (select row_id, {pivot} from metrics group by 1) as m on row_id = id)
        select count(*), {gaps} from wide as a join wide as b using (scenario)
        where a.prompt = 'terse' and b.prompt = 'chatty'"""
    ours, floor = best_of(
        # A new workspace object each time, so that nothing is remembered between rounds.
        lambda: ek.open(ws.path).results.compare(by="prompt", baseline="terse").df(),
        lambda: db.sql(by_hand).df(),
        rounds=3,
    )
    print(
        f"{rows:,} results, five metrics\n  {'paired compare':16} {ours:6.2f} s | "
        f"DuckDB {floor:6.2f} s | under 2 s: {verdict(ours, 2)}"
    )


def one_at_a_time(folder: Path, rows: int) -> None:
    source = generated.write_logs(folder / "few.parquet", rows)
    imported, logged = ek.open(folder / "imported"), ek.open(folder / "logged")
    imported.import_logs(source)
    for number, log in enumerate(pq.read_table(source).to_pylist()):
        logged._store.append(logs=[log | {"success": log["status_code"] == 200}])
        if number % 50 == 0:
            len(logged.logs)
    slowly, at_once = best_of(
        *(lambda ws=ws: ws.logs.where(**SLOW).summary(by="model") for ws in (logged, imported)),
        rounds=15,
    )
    print(
        f"{rows:,} logs, one at a time with a read after every 50: a summary takes "
        f"{slowly * 1000:.0f} ms, and {at_once * 1000:.0f} ms after one import "
        f"({len(logged._store.flush()['logs'])} files against 1)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--results", type=int, default=1_000_000)
    parser.add_argument("--singles", type=int, default=100_000)
    options = parser.parse_args()
    seconds = {}
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            seconds[rows] = logs_at(Path(folder), rows)
    for few, many in itertools.pairwise(seconds):
        for step in seconds[few]:
            growth = seconds[many][step] / seconds[few][step]
            print(
                f"{step}: {many / few:g} times the rows take {growth:.1f} times as long: "
                f"{verdict(growth, 1.2 * many / few)}"
            )
    for part, rows in ((paired_comparison, options.results), (one_at_a_time, options.singles)):
        if rows:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), rows)


if __name__ == "__main__":
    main()
