"""What an explorer looks at, and what it needs of the public classes above it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from evalkit.evaluators import Evaluator
from evalkit.models.model import Model
from evalkit.store.selection import Selection
from evalkit.store.store import Store

T = TypeVar("T")
_MOST_REMEMBERED = 32


class Dataset(Protocol):
    """What the explorer uses of `ek.Dataset`."""

    _rows: Selection

    def save(self, name: str, *, replace: bool = True) -> Any: ...


class Datasets(Protocol):
    """What it uses of `ws.datasets`."""

    def __getitem__(self, name: str) -> Dataset: ...
    def __delitem__(self, name: str) -> None: ...
    def __iter__(self) -> Iterator[str]: ...


class Workspace(Protocol):
    """What it uses of `ek.Workspace`."""

    @property
    def datasets(self) -> Datasets: ...
    def evaluation(
        self, name: str, datasets: Any, evaluators: Sequence[Any], *, judge: Any, budget_usd: Any
    ) -> object: ...


@dataclass(frozen=True)
class Scope:
    """The rows and the tools of one explorer.

    Attributes:
        workspace: Where datasets and evaluations are kept.
        as_dataset: Makes the public object for some rows.
        logs: The rows of the Logs view.
        results: The rows of the Results and History views.
        only: The dataset that is explored alone, or None for a whole workspace.
        evaluators: The user's own, offered beside the built-in ones.
        judge: The model for evaluators that need one.
    """

    workspace: Workspace
    as_dataset: Callable[[Selection], Dataset]
    logs: Selection
    results: Selection
    only: Selection | None = None
    evaluators: Sequence[Evaluator] = ()
    judge: Model | str | None = None
    _remembered: dict[str, Any] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        """The workspace's store."""
        return self.logs.store

    def subject(self) -> Selection:
        """The rows to compare or to label, unless others are chosen."""
        if self.only:
            return self.only
        return self.results if self.remember("results", self.results.count) else self.logs

    def saved(self, name: str) -> Selection:
        """The rows of a saved dataset."""
        return self.workspace.datasets[name]._rows

    def sources(self) -> dict[str, tuple[str, Selection]]:
        """Each dataset that can be picked, with its label, by the key that the page holds."""
        if self.only:
            return {self.only.table: ("This dataset", self.only)}
        saved = {f"saved:{name}": (name, self.saved(name)) for name in self.workspace.datasets}
        return {"logs": ("All logs", self.logs), "results": ("All results", self.results), **saved}

    def remember(
        self,
        key: object,
        compute: Callable[[], T],
        table: str | None = None,
        *,
        afresh: bool = False,
    ) -> T:
        """What `compute` last gave for this key, unless `table`, or else any, has changed."""
        files = self.store.flush()
        text = repr((key, files[table] if table else files))
        known = self._remembered.pop(text, None)
        value: T = compute() if known is None or afresh else known
        self._remembered[text] = value
        if len(self._remembered) > _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return value
