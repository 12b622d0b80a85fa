"""What `topics`, `failure_modes` and `drift` return."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic

import pandas as pd
from typing_extensions import TypeVar

from evalkit.analysis.drift import MetricShifts
from evalkit.analysis.failure_modes import Failures, estimate_failure_modes, find_failure_modes
from evalkit.analysis.row_groups import RowGroups
from evalkit.api.outcomes import DryRun
from evalkit.core.errors import NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.display import topics as cards
from evalkit.display.cards import Card, Displayable
from evalkit.models.caller import new_caller
from evalkit.models.embeddings import Embed
from evalkit.models.model import Model
from evalkit.store.selection import Selection

if TYPE_CHECKING:
    from evalkit.display.charts.figure import Figure

# It is always `Dataset`, whose module imports this one.
Opened = TypeVar("Opened", default=Any)


@interruptible
class Topics(Displayable, Generic[Opened]):
    """Rows in groups, the largest first. Index it by place or name for a dataset of one group."""

    def __init__(self, groups: RowGroups, opener: Callable[[Selection], Opened]) -> None:
        self._groups = groups
        self._open = opener

    @property
    def names(self) -> list[str]:
        """The groups' names."""
        return [group.name for group in self._groups.found]

    def df(self) -> pd.DataFrame:
        """A row for each group: `topic`, `n`, `share` with its 95% interval, and `examples`.

        Topics also have `new`, if any is. Failure modes have the `source` of their texts.

        >>> ws.logs.topics().df()
        """
        return self._groups.df()

    def plot(self) -> "Figure":
        """The shares of the largest groups, with their intervals.

        >>> ws.logs.topics().plot()
        """
        from evalkit.display.charts import theme, topics

        return topics.shares(self._groups, "Topics", "row", theme.GOOD)

    def __len__(self) -> int:
        return len(self._groups.found)

    def __iter__(self) -> Iterator[Opened]:
        return (self._open(group.rows) for group in self._groups.found)

    def __getitem__(self, which: int | str) -> Opened:
        if isinstance(which, str):
            if which not in self.names:
                raise NotFoundError(f"There is no group {which!r}. {suggest(which, self.names)}")
            which = self.names.index(which)
        if not -len(self) <= which < len(self):
            raise NotFoundError(f"There is no group {which}: there are {len(self)}.")
        return self._open(self._groups.found[which].rows)

    def _card(self) -> Card:
        return cards.topics_card(self._groups)


@interruptible
class FailureModes(Topics[Opened]):
    """Failures in groups, the commonest first. Each is named by its most typical member."""

    def plot(self) -> "Figure":
        """The shares of the commonest modes, with their intervals.

        >>> ws.results.failure_modes("exact_match").plot()
        """
        from evalkit.display.charts import theme, topics

        return topics.shares(self._groups, "Failure modes", "failure", theme.BAD)

    def _card(self) -> Card:
        return cards.modes_card(self._groups)


def modes_of(
    failures: Failures,
    opener: Callable[[Selection], Opened],
    judge: Model | str | None,
    embed: Embed,
    sample: int | None,
    budget_usd: float | None,
    dry_run: bool,
) -> FailureModes[Opened] | DryRun:
    """What `failure_modes` does, for a dataset and for a comparison."""
    caller = new_caller(failures.rows.store, budget_usd=budget_usd)
    if dry_run:
        return DryRun.of_judging(estimate_failure_modes(failures, caller, judge, sample))
    return FailureModes(find_failure_modes(failures, caller, judge, embed, sample), opener)


@interruptible
class Drift(Displayable):
    """The changes that `dataset.drift()` found. It is true if there are any."""

    def __init__(self, shifts: MetricShifts) -> None:
        self._shifts = shifts

    def df(self) -> pd.DataFrame:
        """A row for each change: `metric`, `started_at`, `detected_at`, `before` and `after`.

        `before` and `after` are the means back to the last change and on to the next. A change in
        a mix has a row for each `label` whose share moved.

        >>> ws.logs.drift("thumbs_up").df()
        """
        return self._shifts.df()

    def sentences(self) -> list[str]:
        """What each row of `df()` says, in words.

        >>> print(*ws.logs.drift().sentences())
        """
        return list(map(cards.shift_sentence, self._shifts.found))

    def plot(self) -> "Figure":
        """Each metric that moved, over time, with a mark at each change.

        >>> ws.logs.drift("duration_ms").plot()
        """
        from evalkit.display.charts.drift import drift

        return drift(self._shifts)

    def __len__(self) -> int:
        return len(self._shifts.found)

    def _card(self) -> Card:
        return cards.drift_card(self._shifts)
