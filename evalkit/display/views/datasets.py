"""The Datasets view: list, rename and delete saved datasets."""

from dataclasses import dataclass

from evalkit.core.errors import EvalkitError
from evalkit.display.formats import MISSING
from evalkit.display.transcript import clipped
from evalkit.display.views.payload import Payload
from evalkit.display.views.rows import view_of
from evalkit.display.views.scope import View, ViewScope
from evalkit.store.selection import Selection


@dataclass(frozen=True)
class DatasetsState:
    """The view has nothing to choose."""


def code(scope: ViewScope, state: DatasetsState) -> str:
    """Python that saves each dataset again, and lists them."""
    made = {name: scope.code(scope.saved(name)) for name in scope.workspace.datasets}
    return "\n".join([*(f"{rows}.save({name!r})" for name, rows in made.items()), "ws.datasets"])


def listing(scope: ViewScope, state: DatasetsState) -> list[Payload]:
    """Each saved dataset, with its filter and the rows that it has now."""
    return [_entry(name, scope.saved(name)) for name in scope.workspace.datasets]


def rename(scope: ViewScope, state: DatasetsState, name: str, to: str) -> None:
    """Give a dataset a name that no other has."""
    if (to := to.strip()) != name:
        scope.as_dataset(scope.saved(name)).save(to, replace=False)
        delete(scope, state, name)


def delete(scope: ViewScope, state: DatasetsState, name: str) -> None:
    """Forget a dataset's filter. Its rows stay."""
    del scope.workspace.datasets[name]


def _entry(name: str, rows: Selection) -> Payload:
    entry = {"name": name, "source": rows.table, "view": view_of(rows)}
    try:
        count = rows.count()
    except EvalkitError as error:  # One filter that no longer works must not hide the others.
        return entry | {"filter": str(error), "rows": MISSING, "broken": True}
    return entry | {"filter": clipped(rows.describe(), 1000) or "every row", "rows": f"{count:,}"}


VIEW = View(DatasetsState, (listing, rename, delete), code)
