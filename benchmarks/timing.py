"""Timing two ways to do a thing in turn, so that both meet the same machine."""

import time
from collections.abc import Callable
from pathlib import Path

import duckdb


def best_of(*ways: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each way's shortest wall time, in seconds."""
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(rounds):
        for way, taken in zip(ways, times, strict=True):
            started = time.perf_counter()
            way()
            taken.append(time.perf_counter() - started)
    return [min(taken) for taken in times]


def verdict(measured: float, limit: float) -> str:
    """Whether a target is met, and if not, by how much it is missed."""
    return "met" if measured <= limit else f"MISSED by {measured / limit - 1:.0%}"


def bare_duckdb(workspace: Path) -> duckdb.DuckDBPyConnection:
    """DuckDB with a view of each table's files as they are, and nothing of evalkit's."""
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute("set enable_progress_bar = false; set parquet_metadata_cache = true")
    for table in ("logs", "results", "metrics", "feedback"):
        db.execute(f"create view {table} as from '{workspace}/{table}/part-*.parquet'")
    return db


def moments(*columns: str) -> str:
    """SQL for what a mean with its interval takes, over the calls that succeeded."""
    functions = ("count", "avg", "var_pop", "skewness")
    return ", ".join(f"{f}(if(success, {name}, null))" for name in columns for f in functions)
