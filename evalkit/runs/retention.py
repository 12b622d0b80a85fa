"""Which results a cleaning may remove."""

from dataclasses import dataclass

from evalkit.core.errors import whole_number
from evalkit.store.selection import Selection
from evalkit.store.store import Store


@dataclass(frozen=True)
class Outdated:
    """The results to remove, or None if there are none, and the executions that go whole."""

    rows: Selection | None
    executions: tuple[str, ...]


def outdated(store: Store, *, replaced: bool, keep_executions: int | None) -> Outdated:
    """The replaced results, those of old executions, or both. A run in progress is left alone."""
    if not replaced and keep_executions is None:
        return Outdated(None, ())
    executions = () if keep_executions is None else _older_executions(store, keep_executions)
    unfinished = store.sql("select distinct run from runs where not finished")["run"].to_pylist()
    # By id, so that what is removed is just what was announced.
    ids = store.sql(
        """select id from history
        where ($replaced and id not in (select id from results)
            or list_contains($executions::varchar[], execution))
        and list_contains($running::varchar[], run) is not true""",
        {
            "replaced": replaced,
            "executions": list(executions),
            "running": list(filter(store.is_alive, unfinished)),
        },
    )["id"].to_pylist()
    return Outdated(Selection(store, "history").matching({"id": ids}) if ids else None, executions)


def _older_executions(store: Store, keep: int) -> tuple[str, ...]:
    keep = whole_number("keep_executions", keep)
    # By the last write: a file may have no times, and an old execution may have been run again.
    newest_first = "select execution from rows group by 1 order by max(stored_at) desc, 1"
    return tuple(Selection(store, "history").query(newest_first)["execution"].to_pylist()[keep:])
