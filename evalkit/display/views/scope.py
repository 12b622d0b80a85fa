"""What an explorer looks at, what it remembers, and what it needs of the public classes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from evalkit.analysis.compare import Evidence
from evalkit.analysis.groups import Cell, grouped, survey
from evalkit.analysis.label_queue import LabelSample
from evalkit.core.files import File
from evalkit.core.progress import Watcher
from evalkit.display.cards import Card
from evalkit.display.charts import theme
from evalkit.display.executions import in_time_order
from evalkit.display.views.payload import Payload, options
from evalkit.evaluators import Evaluator
from evalkit.models.model import Model
from evalkit.store.filters import Condition, Listed, in_code
from evalkit.store.selection import Selection
from evalkit.store.store import Store

T = TypeVar("T")
# For each column, the values to keep, or None for all.
Within = Mapping[str, Sequence[Any] | None]
_TABLES = ("logs", "results", "steps", "sessions")
_MOST_REMEMBERED, _MOST_FILES = 48, 100


class HostDataset(Protocol):
    """What the explorer uses of `ek.Dataset`."""

    _rows: Selection

    def save(self, name: str, *, replace: bool = True) -> Any: ...


class Datasets(Protocol):
    """What it uses of `ws.datasets`."""

    def __getitem__(self, name: str) -> HostDataset: ...
    def __delitem__(self, name: str) -> None: ...
    def __iter__(self) -> Iterator[str]: ...


class Host(Protocol):
    """What it uses of `ek.Workspace`."""

    _store: Store

    @property
    def datasets(self) -> Datasets: ...
    def evaluation(
        self, name: str, datasets: Any, evaluators: Sequence[Any], *, judge: Any, budget_usd: Any
    ) -> object: ...


@dataclass(frozen=True)
class ViewScope:
    """The rows and the tools of one explorer.

    Attributes:
        workspace: Where datasets and evaluations are kept.
        as_dataset: Makes the public object for some rows.
        only: The dataset that is explored alone, or None for a whole workspace.
        evaluators: The user's own, offered beside the built-in ones.
        judge: The model for evaluators that need one.
        comparison: The one that is explored alone, if one is.
        width: The pixels that figures are laid out for.
        files: The files in the rows that were shown last.
        samples: The queue that is being labelled, by what was chosen for it.
        running: The evaluations that this explorer started, by name.
    """

    workspace: Host
    as_dataset: Callable[[Selection], HostDataset]
    only: Selection | None = None
    evaluators: Sequence[Evaluator] = ()
    judge: Model | str | None = None
    comparison: Evidence | None = None
    width: int = theme.PAGE
    files: dict[str, File] = field(default_factory=dict)
    samples: dict[str, LabelSample] = field(default_factory=dict)
    running: dict[str, Watcher] = field(default_factory=dict)
    _remembered: dict[str, Any] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        """The workspace's store."""
        return self.workspace._store

    def rows(self, table: str) -> Selection:
        """The rows of the view that is named after a table."""
        return self.only or Selection(self.store, table)

    @property
    def results(self) -> Selection:
        """The rows of the Results and History views."""
        return self.rows("results")

    def subject(self) -> Selection:
        """The rows to compare or to label, unless others are chosen."""
        if self.only:
            return self.only
        return self.results if self.remember("results", self.results.count) else self.rows("logs")

    def saved(self, name: str) -> Selection:
        """The rows of a saved dataset."""
        return self.workspace.datasets[name]._rows

    def sources(self) -> dict[str, tuple[str, Selection]]:
        """Each dataset that can be picked, with its label, by the key that the page holds."""
        if self.only:
            return {self.only.table: ("This dataset", self.only)}
        saved = {f"saved:{name}": (name, self.saved(name)) for name in self.workspace.datasets}
        return {name: (f"All {name}", self.rows(name)) for name in _TABLES} | saved

    def executions(self, rows: Selection) -> list[str]:
        """The executions that some results hold, oldest first."""
        return self.remember(("executions", rows.dump()), lambda: list(in_time_order(rows)))

    def cells(self, rows: Selection, by: Sequence[str] = ()) -> list[Cell]:
        """The variants that some rows hold."""
        return self.remember(("cells", rows.dump(), by), lambda: survey(rows, by))

    def code(self, rows: Selection) -> str:
        """Python for some rows, from a workspace called `ws`."""
        for listed in (one for one in rows.conditions if isinstance(one, Listed)):
            # No filter can make a list of ids, so these are reached by way of what keeps the list.
            holders: dict[str, list[Condition]] = {
                f"ws.evaluations[{name!r}].datasets[{entry['label']!r}]": [listed]
                for name, record in self.store.documents.all("evaluations").items()
                for entry in record.get("datasets", ())
                if entry["path"] == listed.path
            }
            holders |= {
                f"ws.datasets[{name!r}]": list(own)
                for name in self.workspace.datasets
                if listed in (own := self.saved(name).conditions)
            }
            for start, applied in holders.items():
                rest = (one for one in rows.conditions if one not in applied)
                return start + "".join(f".where({in_code(one)})" for one in rest)
        return rows.code()

    def forget_old_files(self) -> None:
        """Let go of all but the newest, since one from a row's own text holds its bytes."""
        for reference in list(self.files)[:-_MOST_FILES]:
            del self.files[reference]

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
        text = repr((key, files.get(table or "", files)))
        known = self._remembered.pop(text, None)
        value: T = compute() if known is None or afresh else known
        self._remembered[text] = value
        if len(self._remembered) > _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return value


def narrowed(rows: Selection, within: Within) -> Selection:
    """The rows that have the chosen values, of columns or of metadata keys."""
    for name, chosen in within.items():
        if chosen:
            rows = rows.matching({name: chosen[0] if len(chosen) == 1 else list(chosen)})
    return rows


def values_of(cells: Sequence[Cell], column: str) -> list[Any]:
    """A column's values, in order of name."""
    return sorted((value for (value,) in grouped(cells, [column])), key=str)


def drop_downs(cells: Sequence[Cell], columns: Iterable[str], within: Within) -> list[Payload]:
    """A drop-down for each of the columns that has more than one value."""
    found = []
    for column in columns:
        offered = [one | {"value": [one["value"]]} for one in options(values_of(cells, column))]
        if len(chosen := within.get(column) or ()) > 1:  # A prompt under its old and new name.
            offered.append({"value": chosen, "label": " → ".join(map(str, chosen))})
        if len(offered) > 1:
            everything = {"value": None, "label": "All"}
            found.append(
                {"column": column, "chosen": chosen or None, "options": [everything, *offered]}
            )
    return found


class View(NamedTuple):
    """One tab of the explorer, as functions of a `ViewScope` and the view's state.

    Attributes:
        state: The dataclass of what is chosen on the page.
        actions: What the page may ask for, by each function's name.
        code: Gives Python that reproduces the view.
        selection: Gives the rows on screen, if the view shows rows.
        card: Sums the view up in words, if that can be done.
    """

    state: type[Any]
    actions: Sequence[Callable[..., Any]]
    code: Callable[[ViewScope, Any], str]
    selection: Callable[[ViewScope, Any], Selection] | None = None
    card: Callable[[ViewScope, Any], Card] | None = None
