"""Putting rows straight into a workspace, for tests of what lies above the store."""

import itertools
from pathlib import Path

import duckdb


def add_logs(ws, *logs):
    """Add logs as one file, with the ids log-0, log-1 and so on where they have none."""
    numbers = vars(ws).setdefault("log_numbers", itertools.count())
    ws.flush()
    ws._store.append(logs=[{"id": f"log-{next(numbers)}"} | log for log in logs])


def score(row_id, metric, value, table="logs", **fields):
    kind = "label" if isinstance(value, str) else "unbounded"
    held = {"label": value} if kind == "label" else {"value": value}
    return {"row_id": row_id, "row_table": table, "metric": metric, "kind": kind} | held | fields


def ids(dataset):
    return sorted(dataset.df(["id"])["id"])


def files(ws, table):
    return list(ws._store.flush()[table])


def plain_duckdb(path):
    """DuckDB with nothing of evalkit's but the workspace's views.sql."""
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute("set file_search_path = ?", [str(path)])
    db.execute(Path(path, "views.sql").read_text())
    return db
