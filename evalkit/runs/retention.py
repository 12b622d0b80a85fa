"""Which results a cleaning may remove."""

from dataclasses import dataclass

from evalkit.core.errors import InputError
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
    if type(keep) is not int or keep < 1:
        raise InputError(
            f"keep_executions is a whole number from 1, not {keep!r}. "
            "To remove every result, call ws.history.delete()."
        )
    newest_first = "select execution from history group by 1 order by max(created_at) desc, 1"
    return tuple(store.sql(newest_first)["execution"].to_pylist()[keep:])
