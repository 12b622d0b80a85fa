"""The named things of a workspace, as a dict that reads the disk and shows itself as a table."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import pandas as pd

from evalkit.core.errors import NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.display.cards import Card, Displayable
from evalkit.store.store import Store

T = TypeVar("T")


@interruptible
class Named(Displayable, Mapping[str, T]):
    """The documents of one kind. `del` removes one."""

    _kind: ClassVar[str]
    _noun: ClassVar[str]
    _columns: ClassVar[tuple[str, ...]]
    _how_to_add: ClassVar[str]

    def __init__(self, store: Store) -> None:
        self._store = store

    @abstractmethod
    def _open(self, name: str, document: dict[str, Any]) -> T:
        """The thing that a document stands for."""

    @abstractmethod
    def _describe(self, item: T) -> tuple[Any, ...]:
        """Its values for `_columns`."""

    def _delete(self, name: str) -> None:
        self._store.documents.delete(self._kind, name)

    def __getitem__(self, name: str) -> T:
        if (document := self._store.documents.get(self._kind, name)) is None:
            raise NotFoundError(f"There is no {self._noun} {name!r}. {suggest(str(name), self)}")
        return self._open(name, document)

    def __delitem__(self, name: str) -> None:
        self[name]
        self._delete(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.documents.all(self._kind))

    def __len__(self) -> int:
        return len(self._store.documents.all(self._kind))

    def df(self) -> pd.DataFrame:
        """A row for each, in order of name."""
        rows = [(name, *self._describe(item)) for name, item in self.items()]
        return pd.DataFrame(rows, columns=["name", *self._columns])

    def _card(self) -> Card:
        table = self.df()
        hints = [f"There are none yet. {self._how_to_add}"] if table.empty else []
        return Card(self._kind.capitalize(), table, sentences=hints)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)
