"""Deleting the rows of a selection from the disk, and the results and runs that go with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import duckdb

from evalkit.store import schema, tombstones, views
from evalkit.store.deletion_plan import Deletion, is_marked
from evalkit.store.selection import Selection
from evalkit.store.sessions import SESSION_OF_LOG
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import literal
from evalkit.store.store import Store

_RESULT_KEY = "execution, target, model, prompt, scenario, iteration"


@contextmanager
def planning(store: Store, *, dry_run: bool = False) -> Iterator[Deletion]:
    """An empty deletion, during which no file changes. A dry run needs no right to write."""
    if not dry_run:
        store.refuse_read_only()
    with store.bulk_database() as (db, scratch), store.pinned_snapshot(db) as now:
        try:
            yield Deletion(now, store.listings, scratch)
        except duckdb.Error as error:
            if isinstance(error, duckdb.IOException):
                raise
            raise store.diagnose(error, now) from None
    store.flush()  # It removes the old files, and whatever else new tombstones call for.
    if not dry_run:
        store.folder.finish_discarding()


def carry_out(store: Store, plan: Deletion, *, calls_stay: bool = False) -> None:
    """Remove the rows with their metrics and feedback, and record that they are deleted."""
    plan.write_tombstones(tombstones.ROW if calls_stay else tombstones.ROW_AND_CALLS)
    if calls_stay:
        plan.tag_calls()
    store.screen.trust(plan.publish())


def add_rows(plan: Deletion, rows: Selection, *, with_replaced: bool = False) -> None:
    """A selection. Current results take along the results that they replaced.

    With `with_replaced`, so do results from history, if an earlier one would become current.
    """
    sql, params = rows.compile(plan.now, f"select id, '{rows.stored_table}' from rows")
    plan.run(f"insert into marked {sql}", params)
    if rows.table == "sessions":
        plan.run(f"""insert into marked select id, 'logs' from {plan.now.stored("logs")}
            where {is_marked("sessions", SESSION_OF_LOG)}""")
    if rows.table == "results":
        _add_earlier_tries(plan)
    if rows.table == "results" or with_replaced:
        _add_resurfacing(plan)
    if rows.stored_table == "results":
        _add_runs(plan, rows.store)


def add_metric(plan: Deletion, rows: Selection, metric: str) -> None:
    """A selection's values of a metric. For current results, the filter takes replaced ones too."""
    every = replace(rows, table=rows.everything().table)
    sql, params = every.compile(plan.now, "select id from rows")
    plan.run(f"create temp table unscored as {sql}", params)
    ours = f"metric = {literal(metric)} and row_table = '{rows.stored_table}'"
    if rows.conditions:
        ours += " and row_id in (select id from unscored)"
    plan.conditions["metrics"] += f" or ({ours})"


def orphans(store: Store, now: Snapshot) -> str:
    """SQL for the `id` and `row_table` of rows that are gone but have metrics or feedback."""
    named = " union all ".join(
        f"select row_id as id, row_table from {now.stored(table)}"
        for table in ("metrics", "feedback")
    )
    # Another machine writes a batch's metrics before its rows, and takes no lease for that.
    if store.folder.has_unfinished_batch():
        return f"from ({named}) where false"
    later = replace(now, files=store.flush())
    return " union all ".join(
        f"from ({named}) anti join {later.stored(table)} using (id) where row_table = '{table}'"
        for table in schema.with_ids()
    )


def _add_runs(plan: Deletion, store: Store) -> None:
    now, results, goes = plan.now, plan.now.stored("results"), is_marked("results")
    # Also runs that ended with no result, whose executions have no other results left either.
    fruitless = now.db.execute(f"""select distinct run from {now.stored("runs")} where execution
        not in (select execution from {results} where not {goes} and execution is not null)""")
    dead = [run for (run,) in fruitless.fetchall() if not store.is_alive(run)]
    plan.run(
        f"""insert into emptied select unnest($dead::varchar[])
        union select run from {results} group by run having bool_and({goes})""",
        {"dead": dead},
    )


def _add_earlier_tries(plan: Deletion) -> None:
    goes = is_marked("results")
    if plan.now.replaced():
        plan.run(f"""insert into marked select id, 'results' from {plan.now.stored("results")}
            qualify bool_or({goes}) over (partition by {_RESULT_KEY}) and not {goes}""")


def _add_resurfacing(plan: Deletion) -> None:
    """The replaced results that would become current again."""
    if (replaced := plan.now.replaced()) is None:
        return
    still_replaced = views.replaced(plan.staying("results"), plan.now.stored("runs"))
    resurfacing = f"""insert into marked select id, 'results' from {replaced}
        where not {is_marked("results")} and id not in ({still_replaced})"""
    while plan.run(resurfacing):
        pass
