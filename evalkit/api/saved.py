"""A workspace's saved datasets."""

from typing import Any

from evalkit.api.dataset import Dataset
from evalkit.api.named import Named
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection


class SavedDatasets(Named[Dataset]):
    """Saved filters by name. Each is live, and deleting one deletes no rows."""

    _kind = "datasets"
    _noun = "saved dataset"
    _columns = ("table", "filter", "rows")
    _how_to_add = 'Save one with ws.logs.where(...).save("name").'

    def _open(self, name: str, document: dict[str, Any]) -> Dataset:
        return Dataset(Selection.load(self._store, document), name)

    def _describe(self, item: Dataset) -> tuple[Any, ...]:
        try:
            count = len(item)
        except InputError:  # A filter on a metric whose rows are gone must not hide the others.
            count = None
        return item._rows.table, item.filter, count
