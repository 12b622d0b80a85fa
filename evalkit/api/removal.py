"""Deleting rows, and the account that is given of it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from evalkit.display.tables import Card, Displayable
from evalkit.models.cache import Cache
from evalkit.store import deletion
from evalkit.store.selection import Selection


@dataclass(frozen=True, repr=False)
class Removal(Displayable):
    """How many of each thing were removed, or with `dry_run`, would be.

    A dry run of `delete` leaves `cached_replies` as None: they are not counted ahead.
    """

    dry_run: bool
    results: int = 0
    logs: int = 0
    evaluator_logs: int = 0
    metrics: int = 0
    feedback: int = 0
    cached_replies: int | None = None
    executions: tuple[str, ...] = ()

    def _card(self) -> Card:
        counts = asdict(self) | {"executions": ", ".join(self.executions), "dry_run": None}
        facts = {name.replace("_", " "): count for name, count in counts.items() if count}
        if not facts:
            return Card("Nothing to remove")
        return Card("Would remove" if self.dry_run else "Removed", facts=facts)


def delete_rows(rows: Selection, *, dry_run: bool) -> Removal:
    """Remove rows and everything that holds their text."""
    forgotten = None

    def forget(ids: Iterator[str]) -> None:
        nonlocal forgotten
        forgotten = Cache(rows.store.state_dir).forget(ids)

    removed = deletion.delete(rows, with_calls=True, dry_run=dry_run, forget=forget)
    return Removal(dry_run, **asdict(removed), cached_replies=forgotten)
