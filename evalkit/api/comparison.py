"""What a dataset's statistics return: objects that explain themselves."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pandas as pd

from evalkit.analysis import agreement, comparison
from evalkit.analysis.slices import Search, find_regressed_slices
from evalkit.api.exploring import explore_comparison
from evalkit.core.errors import NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.display import verdicts
from evalkit.display.cards import Card, Displayable
from evalkit.store.selection import Selection

if TYPE_CHECKING:
    from evalkit.api.dataset import Dataset
    from evalkit.display.charts.figure import Figure
    from evalkit.display.widget import Explorer

Opened = TypeVar("Opened")


@interruptible
class Comparison(Displayable, comparison.Comparison):
    """Each candidate against the baseline, on each metric. `dataset.compare()` makes one."""

    def __dir__(self) -> list[str]:
        # Tab completion is the menu. The other names serve the explorer and the report.
        return [
            *("baseline", "variants", "metrics", "df", "sentences", "markdown", "plot", "explore"),
            *("regressions", "improvements", "cases", "slices", "check", "problems"),
        ]

    def sentences(self) -> list[str]:
        """What each row of `df()` says, in words."""
        return verdicts.sentences(self)

    def markdown(self) -> str:
        """The sentences and the table as Markdown, for a pull request."""
        return self._card().markdown()

    def slices(self, metric: str | None = None, variant: Any = None) -> "Slices[Dataset]":
        """Search tags, metadata, scenario groups and input length for where a candidate regressed.

        Args:
            metric: Only this metric.
            variant: Only this candidate.
        """
        from evalkit.api.dataset import Dataset

        return Slices(find_regressed_slices(self, metric, variant), Dataset)

    def plot(self) -> "Figure":
        """The differences with their intervals, as a plotly Figure."""
        from evalkit.display import charts

        return charts.differences(self.df(), self.baseline)

    def explore(self) -> "Explorer[Dataset]":
        """Click through from each difference to its cases, in a notebook."""
        return explore_comparison(self)

    def _card(self) -> Card:
        return verdicts.comparison_card(self)


@interruptible
class Slices(Displayable, Generic[Opened]):
    """The slices that do worse than the rest. Index it by place or name for a dataset of one."""

    def __init__(self, search: Search, opener: Callable[[Selection], Opened]) -> None:
        self._search = search
        self._open = opener

    @property
    def names(self) -> list[str]:
        """The slices' names, the clearest first."""
        return [found.name for found in self._search.found]

    def df(self) -> pd.DataFrame:
        """A row for each slice. `rest` is the value on all other cases."""
        return self._search.df()

    def __len__(self) -> int:
        return len(self._search.found)

    def __iter__(self) -> Iterator[Opened]:
        return (self._open(found.rows) for found in self._search.found)

    def __getitem__(self, which: int | str) -> Opened:
        if isinstance(which, str):
            if which not in self.names:
                raise NotFoundError(f"There is no slice {which!r}. {suggest(which, self.names)}")
            which = self.names.index(which)
        if not -len(self) <= which < len(self):
            raise NotFoundError(f"There is no slice {which}: the search found {len(self)}.")
        return self._open(self._search.found[which].rows)

    def _card(self) -> Card:
        return verdicts.slices_card(self._search)


class Agreement(Displayable, agreement.Agreement):
    """A judge's metric against people's. `dataset.agreement()` makes one."""

    def _card(self) -> Card:
        return verdicts.agreement_card(self)
