"""Removing rows from the disk, by publishing files that replace those which held them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from evalkit.store import current, parts, schema
from evalkit.store.engine import execute
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.staging import Stage

# Gets the ids of the logs and results that are about to go.
Forget = Callable[[Iterator[str]], object]

_RESULT_KEY = "execution, target, model, prompt, scenario, iteration"


@dataclass(frozen=True)
class Removed:
    """How many rows went, or would go, from each table."""

    results: int = 0
    logs: int = 0
    evaluator_logs: int = 0
    metrics: int = 0
    feedback: int = 0


def delete(rows: Selection, *, with_calls: bool, dry_run: bool, forget: Forget | None) -> Removed:
    """Remove rows with their metrics and feedback, all at once or not at all.

    Args:
        rows: What to remove. Current results take along the results that they replaced.
        with_calls: Also remove the calls that produced or judged the rows, which hold their text.
        dry_run: Only count.
        forget: Called before anything is removed, to drop copies that are kept elsewhere.
    """
    store = rows.store
    with store.staging() as stage, stage.stored() as now:
        doomed = _choose(rows, now, with_calls)
        counts = {
            table: _count(now, f"{now.stored(table)} where {doomed[table]}")
            for table in Removed.__annotations__
        }
        if not dry_run:
            if forget:
                forget(_ids(now))
            for table, condition in doomed.items():
                _rewrite(stage, now, rows, table, condition)
            stage.publish()
            store.scrub()
    return Removed(**counts)


def _choose(rows: Selection, now: Snapshot, with_calls: bool) -> dict[str, str]:
    """Fill the table `doomed`, and return each stored table's condition for going."""
    sql, params = rows.compile(now, f"select id, '{rows.stored_table}' as row_table from rows")
    execute(now.db, f"create temp table doomed as {sql}", params)
    if rows.table == "results":
        _add_replaced(now)
    if with_calls:
        for table in ("logs", "evaluator_logs"):
            # A judge's call names the row that it judged, which may be a log.
            owners = "select id from doomed" + (" where row_table = 'results'" * (table == "logs"))
            now.db.execute(f"""insert into doomed select id, '{table}' from {now.stored(table)}
                where result_id in ({owners})""")
    of_doomed_row = "(row_id, row_table) in (select id, row_table from doomed)"
    doomed = {table: _is_doomed(table) for table in ("results", "logs", "evaluator_logs")}
    now.db.execute(f"""create temp table emptied as
        select run from {now.stored("results")} group by run
        having bool_and({doomed["results"]})""")
    if rows.stored_table == "results":
        _add_fruitless_runs(rows, now)
    runs = "run in (select run from emptied where run is not null)"
    return doomed | {"metrics": of_doomed_row, "feedback": of_doomed_row, "runs": runs}


def _add_fruitless_runs(rows: Selection, now: Snapshot) -> None:
    """Runs that ended with no result, whose executions have no other results left either."""
    fruitless = now.db.execute(f"""select distinct run from {now.stored("runs")} where execution
        not in (select execution from {now.stored("results")}
            where not {_is_doomed("results")} and execution is not null)""").fetchall()
    dead = [run for (run,) in fruitless if not rows.store.is_alive(run)]
    now.db.execute("insert into emptied select unnest(?::varchar[])", [dead])


def _add_replaced(now: Snapshot) -> None:
    """Without this, older copies of a deleted result would stay, and become current again."""
    if (replaced := now.replaced()) is None:
        return
    results, is_doomed = now.stored("results"), _is_doomed("results")
    now.db.execute(f"""insert into doomed select id, 'results' from {results}
        qualify bool_or({is_doomed}) over (partition by {_RESULT_KEY}) and not {is_doomed}""")
    still_replaced = current.replaced(
        f"(select * from {results} where not {is_doomed})", now.stored("runs")
    )
    resurfacing = f"""insert into doomed select id, 'results' from {replaced}
        where not {is_doomed} and id not in ({still_replaced})"""
    while now.db.execute(resurfacing).fetchall() != [(0,)]:
        pass


def _rewrite(stage: Stage, now: Snapshot, rows: Selection, table: str, doomed: str) -> None:
    listing = rows.store.listings[table]
    for name in now.files[table]:
        file = parts.scan([now.folder.pattern(f"{table}/{name}")])
        if _count(now, f"{file} where {doomed}"):
            listing.verify(name)
            kept = (
                f"select {', '.join(schema.TABLES[table])} from {file} where ({doomed}) is not true"
            )
            stage.write(table, kept, replaces=listing.replaces(name))


def _is_doomed(table: str) -> str:
    return f"(id in (select id from doomed where row_table = '{table}'))"


def _count(now: Snapshot, source: str) -> int:
    [(count,)] = now.db.execute(f"select count(*) from {source}").fetchall()
    return int(count)


def _ids(now: Snapshot) -> Iterator[str]:
    for batch in now.db.sql("select id from doomed").to_arrow_reader(100_000):
        yield from batch["id"].to_pylist()
