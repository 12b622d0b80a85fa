"""Choosing what a deletion takes along.

The choice is two tables on a snapshot's cursor: `doomed`, with the `id` and `row_table` of rows,
and `emptied`, with each `run` that has no results left.
"""

from evalkit.store import current
from evalkit.store.engine import execute
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot

_RESULT_KEY = "execution, target, model, prompt, scenario, iteration"


def is_doomed(table: str, row_id: str = "id") -> str:
    """SQL for whether an id is that of a row of this table which is to go."""
    return f"({row_id} in (select id from doomed where row_table = '{table}'))"


_OF_DOOMED_ROW = "(row_id, row_table) in (select id, row_table from doomed)"
CONDITIONS = {
    **{table: is_doomed(table) for table in ("results", "logs", "evaluator_logs")},
    "metrics": _OF_DOOMED_ROW,
    "feedback": _OF_DOOMED_ROW,
    "runs": "run in (select run from emptied where run is not null)",
}


def begin(now: Snapshot) -> None:
    """Make the two tables, with nothing in them."""
    now.db.execute("create temp table doomed (id varchar, row_table varchar)").complete()
    now.db.execute("create temp table emptied (run varchar)").complete()


def add_rows(now: Snapshot, rows: Selection) -> None:
    """A selection. Current results take along the results that they replaced."""
    sql, params = rows.compile(now, f"select id, '{rows.stored_table}' from rows")
    execute(now.db, f"insert into doomed {sql}", params).fetchall()
    if rows.table == "results":
        _add_replaced(now)
    if rows.stored_table == "results":
        _add_runs(now, rows)


def add_calls(now: Snapshot) -> None:
    """The calls that produced or judged the doomed rows, which hold their text."""
    now.db.execute(f"""insert into doomed select id, 'logs' from {now.stored("logs")}
        where {is_doomed("results", "result_id")}""").complete()
    _add_judges_calls(now)


def add_gone(now: Snapshot, rows: str) -> None:
    """Those of a query's `id` and `row_table` that are not stored, for what they have left."""
    for table in ("results", "logs", "evaluator_logs"):
        now.db.execute(f"""insert into doomed select distinct id, row_table from ({rows})
            anti join {now.stored(table)} using (id) where row_table = '{table}'""").complete()


def add_orphans(now: Snapshot) -> None:
    """The rows that are gone but still have metrics or feedback, and their judges' calls."""
    named = (
        f"select row_id as id, row_table from {now.stored(t)}" for t in ("metrics", "feedback")
    )
    add_gone(now, " union all ".join(named))
    _add_judges_calls(now)


def prompt_versions(now: Snapshot) -> list[str]:
    """The versions of prompts that only doomed results were run with."""
    found = now.db.execute(f"""select prompt_version from {now.stored("results")}
        where prompt_version is not null group by 1 having bool_and({is_doomed("results")})""")
    return [version for (version,) in found.fetchall()]


def _add_judges_calls(now: Snapshot) -> None:
    # Each names the row that it judged, which may be a log, and any that it was compared with.
    now.db.execute(f"""insert into doomed select id, 'evaluator_logs'
        from {now.stored("evaluator_logs")} where result_id in (select id from doomed)
        or {is_doomed("results", "(metadata ->> 'other_result_id')")}""").complete()


def _add_runs(now: Snapshot, rows: Selection) -> None:
    results, goes = now.stored("results"), is_doomed("results")
    # Also runs that ended with no result, whose executions have no other results left either.
    fruitless = now.db.execute(f"""select distinct run from {now.stored("runs")} where execution
        not in (select execution from {results} where not {goes} and execution is not null)""")
    dead = [run for (run,) in fruitless.fetchall() if not rows.store.is_alive(run)]
    now.db.execute(
        f"""insert into emptied select unnest(?::varchar[])
        union select run from {results} group by run having bool_and({goes})""",
        [dead],
    ).complete()


def _add_replaced(now: Snapshot) -> None:
    """Without this, older copies of a deleted result would stay, and become current again."""
    if (replaced := now.replaced()) is None:
        return
    results, goes = now.stored("results"), is_doomed("results")
    now.db.execute(f"""insert into doomed select id, 'results' from {results}
        qualify bool_or({goes}) over (partition by {_RESULT_KEY}) and not {goes}""").complete()
    still_replaced = current.replaced(f"(from {results} where not {goes})", now.stored("runs"))
    resurfacing = f"""insert into doomed select id, 'results' from {replaced}
        where not {goes} and id not in ({still_replaced})"""
    while now.db.execute(resurfacing).fetchall() != [(0,)]:
        pass
