"""The views that `ws.sql` queries, and `views.sql`, which gives plain DuckDB the same ones."""

from collections.abc import Callable

from evalkit.store import current, schema
from evalkit.store.catalog import Catalog
from evalkit.store.sessions import sessions
from evalkit.store.views import Needs, Stored, wide

VIEWS = (*schema.SOURCES, "metrics", "runs")
OPENING = "-- This workspace's tables, for plain DuckDB."


def view(
    name: str,
    stored: Callable[[str], str],
    rows: Callable[[str], Stored],
    replaced: str | None,
    catalog: Catalog,
) -> str:
    """The query behind a view.

    Args:
        name: One of VIEWS.
        stored: Gives SQL for a stored table's rows.
        rows: Gives the rows of logs or results, with any metrics that need no join.
        replaced: The name of a table of replaced results' ids, or None if there are none.
        catalog: The metrics to show as columns.
    """
    if name == "runs":
        return current.latest_runs(stored("runs"))
    if name == "metrics":
        return f"""select {", ".join(schema.METRICS.shown)} from {stored("metrics")}
qualify row_number() over (partition by row_table, row_id, metric order by created_at desc) = 1"""
    table = schema.SOURCES[name]
    return wide(
        table,
        rows(table).without(replaced if name == "results" else None),
        Needs(tuple(catalog[table]), feedback=True),
        catalog[table],
        metrics=stored("metrics"),
        feedback=stored("feedback"),
        narrow=False,
    )


def script(catalog: Catalog) -> str:
    """The text of `views.sql`."""
    views = {f"stored_{table}": _live_files(table) for table in schema.stored()}
    views["replaced_results"] = current.replaced("stored_results", "stored_runs")
    views["stored_sessions"] = sessions("stored_logs", "stored_feedback", "row_number() over ()")
    stored = "stored_{}".format
    for name in VIEWS:
        views[name] = view(name, stored, lambda t: Stored(stored(t)), "replaced_results", catalog)
    header = f"""{OPENING} In this folder: duckdb -init views.sql
-- From another folder, first: SET file_search_path = '<this folder>';
-- evalkit rewrites this file when a metric is added.

set TimeZone = 'UTC';
"""
    return header + "".join(
        f"\ncreate or replace view {name} as\n{sql};\n" for name, sql in views.items()
    )


def _live_files(table: str) -> str:
    files = f"'{table}/part-*.parquet'"
    return f"""select * from read_parquet({files}, hive_partitioning = false, union_by_name = true)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata({files})
    where key = 'replaces'
)"""
