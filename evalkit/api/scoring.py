"""Scoring a dataset's rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, overload

from evalkit.api.ranking import Ranking
from evalkit.api.rows import Rows
from evalkit.core.concurrency import run_sync
from evalkit.core.errors import InputError
from evalkit.core.stamps import now
from evalkit.core.values import several
from evalkit.display.cards import Card, Displayable
from evalkit.evaluators.pairwise import Pairwise
from evalkit.evaluators.protocol import as_evaluator
from evalkit.models.budget import Estimate
from evalkit.models.caller import DEFAULT_CONCURRENCY, new_caller
from evalkit.models.model import Model
from evalkit.runs.cluster import Engine
from evalkit.runs.scoring import pairs, stored
from evalkit.runs.scoring.grading import Interpret
from evalkit.runs.scoring.scorer import model_of
from evalkit.store.rescored import rescored


@dataclass(frozen=True, repr=False)
class JudgingEstimate(Displayable, Estimate):
    """The likely calls and cost of judging. Token counts are rough, since nothing is called."""

    def _card(self) -> Card:
        notes = ["Nothing was called. Retries are not counted."]
        if self.cost is None:
            notes.append("A model has no known price. Give it one: ek.Model(name, price=...).")
        return Card("Dry run", facts=vars(self), notes=notes)


class Scoring(Rows):
    """Scoring a dataset's rows."""

    @overload
    def evaluate(
        self, evaluators: Any, *, dry_run: Literal[True], **options: Any
    ) -> JudgingEstimate: ...
    @overload
    def evaluate(
        self, evaluators: Any, judge: Model | str | None = None, **options: Any
    ) -> Self: ...
    def evaluate(  # type: ignore[misc]
        self,
        evaluators: Iterable[Any],
        judge: Model | str | None = None,
        *,
        interpret: Interpret | None = None,
        concurrency: int | None = None,
        budget_usd: float | None = None,
        cache: bool = True,
        engine: Engine = "local",
        dry_run: bool = False,
    ) -> Self | JudgingEstimate:
        """Score every row, and return this dataset with a column for each metric.

        A row whose own call failed gets an error and no value. So does one on which an evaluator
        fails, unless it has a score already: it keeps that, and a warning says so.
        If scoring is interrupted, what has been scored is kept. If the dataset filters on a metric
        that this call writes, the one returned holds the rows scored since the call began.

        Args:
            evaluators: Built-in evaluators, or functions that ask for columns by name.
            judge: The model for evaluators that need one.
            interpret: Maps each `Metric` to another, or to None to leave it.
            concurrency: How many rows to work on at once. By default 16 for judges and async
                functions, and one for plain functions.
            budget_usd: The most to spend on judges.
            cache: Whether judges' replies may come from the cache.
            engine: "ray" spreads the rows over the cluster that `ray.init()` connected to.
            dry_run: Call no model and store nothing, but return the likely calls and cost.
        """
        evaluators = [as_evaluator(each) for each in several(evaluators)]
        scorer = stored.scorer_for(self._rows, evaluators, judge, interpret, concurrency)
        caller = new_caller(
            self._rows.store, cache=cache, budget_usd=budget_usd, concurrency=concurrency
        )
        if dry_run:
            return JudgingEstimate(**vars(stored.estimate(self._rows, scorer, caller)))
        started = now()
        names = stored.evaluate(self._rows, scorer, caller, engine)
        scored = rescored(self._rows, names, started)
        reports = [each.reports for each in evaluators if each.reports]
        if scored is self._rows and not reports:
            return self
        dataset = self._derive(scored)
        dataset.name = self.name if scored is self._rows else None
        dataset._reported = (*self._reported, *reports)
        return dataset

    @overload
    def rank(
        self, pairwise: Any = None, *, dry_run: Literal[True], **options: Any
    ) -> JudgingEstimate: ...
    @overload
    def rank(self, pairwise: Any = None, **options: Any) -> Ranking: ...
    def rank(  # type: ignore[misc]
        self,
        pairwise: Pairwise | None = None,
        *,
        by: str | Sequence[str] | None = None,
        judge: Model | str | None = None,
        baseline: Any = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        budget_usd: float | None = None,
        cache: bool = True,
        dry_run: bool = False,
    ) -> Ranking | JudgingEstimate:
        """Have a judge compare variants' answers to each case, and return a leaderboard.

        Args:
            pairwise: The criteria, as `ek.Pairwise("...")`; by default, general helpfulness.
            by: The columns that tell variants apart; by default those that vary.
            judge: The model that chooses. It sees each pair twice, with the order swapped.
            baseline: Compare each variant only with this one, in place of all with all.
            concurrency: How many calls to make at once.
            budget_usd: The most to spend. Verdicts are cached, so calling again resumes.
            cache: Whether verdicts may come from the cache.
            dry_run: Call no model, but return the likely calls and cost.
        """
        pairwise = Pairwise() if pairwise is None else pairwise
        if not isinstance(pairwise, Pairwise):
            raise InputError(f'rank takes ek.Pairwise("criteria") and by=..., not {pairwise!r}.')
        model = model_of(pairwise, judge)
        assert model is not None
        shown = pairs.showings(self._rows, by, baseline)
        store = self._rows.store
        caller = new_caller(store, cache=cache, budget_usd=budget_usd, concurrency=concurrency)
        if dry_run:
            estimate = run_sync(pairs.estimate_all(shown, pairwise, model, caller))
            return JudgingEstimate(**vars(estimate))
        caller.check([model])
        return Ranking(pairs.judge_all(store, shown, pairwise, model, caller, concurrency))
