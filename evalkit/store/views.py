"""The SQL behind the tables that users see, in queries and in `views.sql`.

A table is shown wide: its own columns, its feedback, and a column for each metric. Which results
are current is worked out at query time, so it stays right when workspaces are merged.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evalkit.store import schema
from evalkit.store.catalog import Catalog, Column
from evalkit.store.label_pooling import pooled
from evalkit.store.sessions import sessions
from evalkit.store.sql import identifier, literal

# A row's place in the files: the order in which rows were added.
POSITION = "_position"

_FEW_METRICS = 16
TEXTS = (*schema.ANY_VALUE, "request", "response", "metadata", "messages", "retrieved")
_STAR = re.compile(r"(\bselect|\bdistinct|,|\.)\s*\*|\bcolumns\s*\(", re.IGNORECASE)


class Field(str):
    """The SQL name of the column that holds one field of a metric's newest value."""

    metric: str
    name: str


def field(metric: str, name: str) -> Field:
    """A metric's `value`, `error` or other field, as a column for `Selection.with_columns`."""
    # In hex, because identifiers ignore letter case and metrics' names do not.
    column = Field(f'"{name}:{metric.encode().hex()}"')
    column.metric, column.name = metric, name
    return column


def own_columns(table: str, metrics: Mapping[str, Column]) -> dict[str, str]:
    """A table's shown columns, less any added one whose name a metric has."""
    taken = {name.lower() for name in metrics}
    return {name: kind for name, kind in schema.TABLES[table].shown.items() if name not in taken}


def mentions(sql: str, name: str) -> bool:
    """Whether SQL might name this column or table. A wrong yes costs only time."""
    quoted = re.escape(identifier(name)[1:-1])
    return re.search(rf"(?<!\w){quoted}(?!\w)", sql, re.IGNORECASE) is not None


def columns_mentioned(sql: str, metrics: Mapping[str, Column]) -> list[str]:
    """Those of the columns that must be declared which a user's SQL might read."""
    star = _STAR.search(sql) is not None
    names = (*(column.name for column in metrics.values()), "feedback", *TEXTS)
    return [name for name in names if star or mentions(sql, name)]


@dataclass(frozen=True)
class Needs:
    """What must be joined to a table, or shown of it, to answer a query."""

    metrics: tuple[str, ...]
    feedback: bool
    fields: tuple[tuple[str, str], ...] = ()
    hidden: tuple[str, ...] = ()
    text: bool = True  # Whether it reads a column of long texts.

    @classmethod
    def of(cls, names: Collection[str], table: str, metrics: Mapping[str, Column]) -> "Needs":
        """The needs of a query that reads these columns, fields and metadata keys."""
        own = schema.TABLES[table].columns
        plain = {name for name in names if not isinstance(name, Field)}
        keys = plain - {*own, POSITION, *(column.name for column in metrics.values())}
        hidden = [name for name in schema.HIDDEN if name in own]
        return cls(
            metrics=tuple(key for key, column in metrics.items() if column.name in plain),
            feedback="feedback" in plain,
            fields=tuple(sorted({(f.metric, f.name) for f in names if isinstance(f, Field)})),
            hidden=(*hidden, POSITION) if POSITION in plain else tuple(hidden),
            text=bool(keys) or not plain.isdisjoint(TEXTS),
        )

    @property
    def named(self) -> list[str]:
        """The metrics of which anything is needed."""
        return sorted({*self.metrics, *(metric for metric, _ in self.fields)})


class Stored(NamedTuple):
    """SQL for a table's stored rows, and the metrics whose every `field` they have already."""

    sql: str
    metrics: Collection[str] = ()

    def without(self, ids: str | None) -> "Stored":
        """These rows, less those in a table of ids."""
        rest = f"(select * from {self.sql} anti join {ids} using (id))"
        return self._replace(sql=rest) if ids else self


def wide(
    table: str,
    rows: Stored,
    needs: Needs,
    columns: Mapping[str, Column],
    *,
    metrics: str,
    feedback: str | None,
    narrow: bool = True,
) -> str:
    """Join stored rows to the newest of their metrics and feedback, through one pivot.

    Args:
        table: The stored table's name.
        rows: Its rows.
        needs: What to join.
        columns: The table's metrics.
        metrics: SQL for the rows of the metrics table.
        feedback: SQL for the rows of the feedback table, or None if it has none.
        narrow: Whether the pivot reads only the metrics that are needed. A view's must not: DuckDB
            drops a join that a query does not use only if there is one, and it has no WHERE.
    """
    ours = f"row_table = '{table}'"
    pivot: dict[str, str] = {}
    cells: dict[str, tuple[str, str]] = {}

    def newest(metric: str, name: str) -> str:
        if metric not in columns or name in columns[metric].absent:
            return f"null::{schema.METRICS.columns[name]}"
        if metric in rows.metrics:
            return f"r.{field(metric, name)}"
        chosen = f"metric = {literal(metric)}" + ("" if narrow else f" and {ours}")
        # Plain arg_max skips NULL, so a score that failed when redone would show its old value.
        alias = field(metric, name) if narrow else identifier(columns[metric].name)
        pivot[alias] = f"arg_max_null({name}, if({chosen}, created_at, null))"
        cells[alias] = metric, name
        if table != "sessions":
            return f"m.{alias}"
        # A session goes on, and a score holds only while it has the calls that were scored. Times
        # cannot tell, since a log that is imported late has an old one.
        seen = field(metric, "calls_digest")
        pivot[seen] = f"arg_max_null(calls_digest, if({chosen}, created_at, null))"
        cells[seen] = metric, "calls_digest"
        return f"if(m.{seen} <> r.calls_digest, null, m.{alias})"

    shown = {name: f"r.{name}" for name in (*own_columns(table, columns), *needs.hidden)}
    if not needs.feedback:
        shown.pop("feedback", None)  # The row's own value may have been overridden.
    has_feedback = "feedback" in shown
    for metric in needs.metrics:
        column = columns[metric]
        shown[identifier(column.name)] = newest(metric, "label" if column.is_label else "value")
    for metric, name in needs.fields:
        shown[field(metric, name)] = newest(metric, name)

    sources = []
    if pivot:
        metrics = pooled(metrics, (m for m in needs.named if m in columns and columns[m].is_pooled))
        joined = (literal(metric) for metric in needs.named if metric not in rows.metrics)
        only = f"{ours} and metric in ({', '.join(joined)})"
        sources.append(f"select * from {metrics}" + (f" where {only}" if narrow else ""))
    if has_feedback and feedback:
        # Cleared feedback is stored as 0, so that it too overrides what was imported.
        chosen = "feedback is not null" + ("" if narrow else f" and {ours}")
        pivot["feedback"] = f"arg_max(feedback, created_at) filter ({chosen})"
        shown["feedback"] = "nullif(coalesce(m.feedback, r.feedback), 0)"
        where = f" where {ours}" if narrow else ""
        sources.append(f"select * from {feedback}{where}")

    select = ", ".join(
        sql if sql == f"r.{name}" else f"{sql} as {name}" for name, sql in shown.items()
    )
    if not pivot:
        return f"select {select}\nfrom {rows.sql} as r"
    source = " union all by name ".join(sources)
    aggregates = ",\n        ".join(f"{sql} as {name}" for name, sql in pivot.items())
    pivoted = f"""select row_id,
        {aggregates}
    from ({source})
    group by row_id"""
    if narrow and len({metric for metric, _ in cells.values()}) > _FEW_METRICS:
        pivoted = _through_lists(source, cells, pivot.get("feedback"))
    return f"""select {select}
from {rows.sql} as r left join (
    {pivoted}
) as m on m.row_id = r.id"""


def _through_lists(source: str, cells: Mapping[str, tuple[str, str]], feedback: str | None) -> str:
    """The pivot of many metrics. An aggregate for each would look at the values of all."""
    names = sorted({name for _, name in cells.values()})
    newest = ", ".join(f"arg_max_null({name}, created_at) as {name}" for name in names)
    columns = ", ".join(
        f"{name}[list_position(metric, {literal(metric)})] as {alias}"
        for alias, (metric, name) in cells.items()
    )
    lists = ", ".join(f"list({name}) as {name}" for name in ("metric", *names))
    return f"""select row_id, feedback, {columns} from (
        select row_id, max(feedback) as feedback, {lists} from (
            select row_id, metric, {feedback or "null"} as feedback, {newest}
            from ({source}) group by row_id, metric
        ) group by row_id)"""


_VARIANT = "execution, target, model, prompt"


def latest_runs(runs: str) -> str:
    """SQL for the last that is known of each variant of each run."""
    return f"""select * from {runs}
qualify row_number() over (partition by run, {_VARIANT} order by created_at desc) = 1"""


def contested(results: str) -> str:
    """SQL for the variants that may have replaced results. Most are run once, and have none."""
    return f"""select {_VARIANT} from {results} group by all
    having min(run) <> max(run) or min(stored_at) <> max(stored_at)
        and count(distinct hash(scenario, iteration)) < count(*)"""


def replaced(results: str, runs: str, variants: str | None = None) -> str:
    """SQL for the ids of the results that are not current.

    Results are ranked: those of finished runs above those of unfinished ones, then the later above
    the earlier. A whole run hides each lower-ranked run of its variant with which it shares a
    case. Of what is left, the top result of each case and iteration is current.

    `variants` is SQL for the rows of `contested`, if those are known already.
    """
    return f"""with contested as (
    {variants or contested(results)}
), ranked as (
    select r.id, r.run, r.execution, r.target, r.model, r.prompt, r.scenario, r.iteration,
        r.stored_at, coalesce(s.whole, false) as whole,
        epoch_us(coalesce(if(s.whole, s.started_at, null), r.stored_at))
            + if(coalesce(s.finished, true), 1::bigint << 60, 0) as rank
    from {results} as r
    semi join contested as c on {_same_variant("r", "c")}
    left join ({latest_runs(runs)}) as s on s.run = r.run and {_same_variant("r", "s")}
), hidden as (
    -- Scenarios by hand go on arriving under one run, so only those before `top` are hidden.
    select run, {_VARIANT}, max(top) as top from (
        select *, max(if(whole, rank, null)) over (partition by {_VARIANT}, scenario) as top
        from ranked
    ) where rank < top group by all
), flagged as (
    select r.*, coalesce(r.rank < h.top, false) as hidden
    from ranked as r left join hidden as h on h.run = r.run and {_same_variant("r", "h")}
)
select id from flagged
qualify hidden or row_number() over (
    partition by {_VARIANT}, scenario, iteration order by hidden, rank desc, stored_at desc, id
) > 1"""


def _same_variant(left: str, right: str) -> str:
    names = _VARIANT.split(", ")
    return " and ".join(f"{left}.{name} is not distinct from {right}.{name}" for name in names)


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
        return latest_runs(stored("runs"))
    if name == "metrics":
        shared = (m for table in catalog.values() for m in table if table[m].is_pooled)
        return f"""select {", ".join(schema.METRICS.shown)} from {pooled(stored("metrics"), shared)}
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
    views["replaced_results"] = replaced("stored_results", "stored_runs")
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
