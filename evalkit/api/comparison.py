"""What a dataset's statistics return: objects that explain themselves."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import pandas as pd
from typing_extensions import TypeVar

from evalkit.analysis.agreement import RaterStatistics
from evalkit.analysis.compare import Evidence
from evalkit.analysis.failure_modes import regressions_of
from evalkit.analysis.gate import ByMetric, Gate
from evalkit.analysis.pairing import REGRESSIONS, Change
from evalkit.analysis.slices import SliceSearch, find_regressed_slices
from evalkit.api.outcomes import DryRun
from evalkit.api.topics import FailureModes, modes_of
from evalkit.core.errors import CheckError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.display import verdicts
from evalkit.display.cards import Card, Displayable
from evalkit.models.embeddings import Embed
from evalkit.models.model import Model
from evalkit.stats.estimate import Estimate
from evalkit.store.selection import Selection

if TYPE_CHECKING:
    from evalkit.display.charts.figure import Figure
    from evalkit.display.widget import Explorer

# It is always `Dataset`, whose module imports this one.
Opened = TypeVar("Opened", default=Any)


@interruptible
class Comparison(Displayable, Generic[Opened]):
    """Each candidate against the baseline, on each metric. `dataset.compare()` makes one.

    >>> change = ws.results.compare(by="prompt", baseline="one-word")
    """

    def __init__(
        self,
        evidence: Evidence,
        opener: Callable[[Selection], Opened],
        explore: Callable[[], "Explorer[Opened]"],
    ) -> None:
        self._evidence = evidence
        self._open = opener
        self._explore = explore

    @property
    def baseline(self) -> str | None:
        """The baseline's label; None if there are no rows."""
        return self._evidence.baseline

    @property
    def variants(self) -> list[str]:
        """The candidates' labels."""
        return self._evidence.variants

    @property
    def metrics(self) -> list[str]:
        """The metrics' names."""
        return self._evidence.metrics

    @property
    def level(self) -> float:
        """The level of each interval, which makes the comparison as a whole 95%."""
        return self._evidence.level

    def df(self) -> pd.DataFrame:
        """A row for each candidate and metric. `diff` is the candidate minus the baseline.

        >>> change.df().query("verdict == 'worse'")
        """
        return self._evidence.df()

    def sentences(self) -> list[str]:
        """What each row of `df()` says, in words.

        >>> print(change.sentences()[0])
        """
        return verdicts.sentences(self._evidence)

    def regressions(self, limit: int | None = None) -> pd.DataFrame:
        """A row for each case and metric that got worse, with both outputs, largest first.

        A pass or a score that became an error is one too, and its `reason` is that error.

        >>> change.regressions(10)[["input", "baseline_output", "output"]]
        """
        return self._evidence.cases(change=REGRESSIONS, limit=limit).drop(columns="change")

    def improvements(self, limit: int | None = None) -> pd.DataFrame:
        """A row for each case and metric that got better, with both outputs, largest first.

        >>> change.improvements(10)
        """
        return self.cases(change="better", limit=limit).drop(columns="change")

    def cases(
        self,
        variant: Any = None,
        metric: str | None = None,
        change: Change | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> pd.DataFrame:
        """The paired cases, by candidate and metric, and within those regressions first.

        >>> change.cases(change="error")

        Args:
            variant: Only this candidate's.
            metric: Only this metric's.
            change: Only those that got "worse" or "better", stayed the "same", or have no value
                on one side because of an "error". A "new_error" is one that replaced a pass.
            limit: The most rows to give.
            offset: How many to skip first.
        """
        return self._evidence.cases(variant, metric, change, limit, offset)

    def slices(self, metric: str | None = None, variant: Any = None) -> "Slices[Opened]":
        """Search as `Dataset.slices` does, for where a candidate regressed.

        >>> change.slices().names

        Args:
            metric: Only this metric.
            variant: Only this candidate.
        """
        return Slices(find_regressed_slices(self._evidence, metric, variant), self._open)

    @overload
    def failure_modes(
        self,
        metric: str | None = None,
        judge: Model | str | None = None,
        *,
        variant: Any = None,
        embed: Embed = None,
        sample: int | None = None,
        budget_usd: float | None = None,
        dry_run: Literal[False] = False,
    ) -> "FailureModes[Opened]": ...
    @overload
    def failure_modes(
        self,
        metric: str | None = None,
        judge: Model | str | None = None,
        *,
        variant: Any = None,
        embed: Embed = None,
        sample: int | None = None,
        budget_usd: float | None = None,
        dry_run: Literal[True],
    ) -> DryRun: ...
    def failure_modes(
        self,
        metric: str | None = None,
        judge: Model | str | None = None,
        *,
        variant: Any = None,
        embed: Embed = None,
        sample: int | None = None,
        budget_usd: float | None = None,
        dry_run: bool = False,
    ) -> "FailureModes[Opened] | DryRun":
        """Group the cases that regressed by how the candidate fails them.

        >>> change.failure_modes().df()

        Args:
            metric: Only the regressions on this metric.
            judge: As for `Dataset.failure_modes`.
            variant: Only this candidate's.
            embed: As for `Dataset.topics`.
            sample: As for `Dataset.failure_modes`.
            budget_usd: The most to spend.
            dry_run: Call no model, but return the judge's likely calls and cost.
        """
        failures = regressions_of(self._evidence, metric, variant)
        return modes_of(failures, self._open, judge, embed, sample, budget_usd, dry_run)

    def check(
        self,
        tolerance: ByMetric = None,
        max_errors: float = 0,
        max_broken: int | None = None,
        at_least: ByMetric = None,
    ) -> None:
        """Fail if a candidate lost ground, has errors or lacks cases, or if nothing was compared.

        A loss is a `worse` verdict, one that a one-sided sign-flip test shows, or four broken
        cases with none fixed. A pass prints how large a loss it could not rule out.

        >>> change.check(max_errors=0.005, at_least={"exact_match": 0.9})

        Args:
            tolerance: Also demand proof: each interval must rule out a loss greater than this,
                in the metric's own units (0.02 is two points of a rate). A dict gives one for each
                metric that it names.
            max_errors: The share of a candidate's rows that may be errors.
            max_broken: The most cases that may go from passing to failing on a metric or, for a
                score without a threshold, get worse.
            at_least: The lowest pass rate or mean score that a candidate may have. A dict gives
                one for each metric that it names, and for a score that is better when lower, such
                as cost, the highest.

        Raises:
            AssertionError: With every reason. It is an `ek.CheckError`.
        """
        __tracebackhide__ = True  # pytest then points at the user's line.
        if problems := self.problems(tolerance, max_errors, max_broken, at_least):
            raise CheckError("\n".join(problems))
        print(verdicts.outcome_text(self._evidence, problems))

    def problems(
        self,
        tolerance: ByMetric = None,
        max_errors: float = 0,
        max_broken: int | None = None,
        at_least: ByMetric = None,
    ) -> list[str]:
        """Each reason for which `check` would fail with these limits.

        >>> change.problems(max_broken=0)
        """
        return Gate(tolerance, max_errors, max_broken, at_least).problems(self._evidence)

    def markdown(
        self,
        tolerance: ByMetric = None,
        max_errors: float = 0,
        max_broken: int | None = None,
        at_least: ByMetric = None,
    ) -> str:
        """A comment for a pull request: how `check` ends with these limits, then the comparison.

        >>> Path("comment.md").write_text(change.markdown(max_errors=0.005), "utf-8")
        """
        problems = self.problems(tolerance, max_errors, max_broken, at_least)
        return f"{verdicts.outcome_markdown(self._evidence, problems)}\n\n{self._card().markdown()}"

    def plot(self) -> "Figure":
        """The differences with their intervals, as a plotly Figure.

        >>> change.plot().show()
        """
        from evalkit.display import charts

        return charts.differences(self.df(), self.baseline)

    def explore(self) -> "Explorer[Opened]":
        """Click through from each difference to its cases, in a notebook.

        >>> change.explore()
        """
        return self._explore()

    def _card(self) -> Card:
        return verdicts.comparison_card(self._evidence)


@interruptible
class Slices(Displayable, Generic[Opened]):
    """The slices that do worse than the rest. Index it by place or name for a dataset of one."""

    def __init__(self, search: SliceSearch, opener: Callable[[Selection], Opened]) -> None:
        self._search = search
        self._open = opener

    @property
    def names(self) -> list[str]:
        """The slices' names, the clearest first."""
        return [found.name for found in self._search.found]

    def df(self) -> pd.DataFrame:
        """A row for each slice. `rest` is the value on all other cases.

        >>> ws.results.slices("exact_match").df()
        """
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


@interruptible
class Agreement(Displayable):
    """A judge's metric against people's. A statistic that does not apply is None.

    >>> results.agreement("helpful", "human_ok").kappa

    Attributes:
        judge: The judge's metric.
        humans: The people's metrics.
        n: The rows that the judge and at least one person scored.
        errors: The rows that a person scored and on which the judge failed.
        confusion: Counts, with the person's answer down and the judge's across.
    """

    def __init__(self, found: RaterStatistics) -> None:
        self._found = found
        self.judge, self.humans = found.judge, found.humans
        self.n, self.errors, self.confusion = found.n, found.errors, found.confusion

    def df(self) -> pd.DataFrame:
        """A row for each statistic that suits the kind of metric, with its 95% interval.

        >>> results.agreement("helpful", "human_ok").df()
        """
        return self._found.df()

    def disagreements(self) -> pd.DataFrame:
        """The rows on which the judge and a person differ, with both reasons, the widest first.

        >>> results.agreement("helpful", "human_ok").disagreements()
        """
        return self._found.disagreements()

    @property
    def caught(self) -> float | None:
        """The share of the answers that people failed which the judge failed too."""
        return self._value("caught")

    @property
    def wrongly_failed(self) -> float | None:
        """The share of the answers that people passed which the judge failed."""
        return self._value("wrongly_failed")

    @property
    def accuracy(self) -> float | None:
        """The share of rows with the same answer."""
        return self._value("accuracy")

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa: agreement beyond chance, from 0 (none) to 1."""
        return self._value("kappa")

    @property
    def alpha(self) -> float | None:
        """Krippendorff's alpha among the judge and all the people."""
        return self._value("alpha")

    @property
    def human_alpha(self) -> float | None:
        """Krippendorff's alpha among the people alone, if there are several."""
        return self._value("human_alpha")

    @property
    def pearson(self) -> float | None:
        """The linear correlation with the people's mean."""
        return self._value("pearson")

    @property
    def spearman(self) -> float | None:
        """The correlation of ranks with the people's mean."""
        return self._value("spearman")

    @property
    def kendall(self) -> float | None:
        """Kendall's tau-b with the people's mean."""
        return self._value("kendall")

    def _value(self, name: str) -> float | None:
        return self._found.estimates.get(name, Estimate()).value

    def _card(self) -> Card:
        return verdicts.agreement_card(self._found)
