"""Scoring a dataset's rows."""

from collections.abc import Iterable
from typing import Any, Literal, Self, overload

from evalkit.api.rows import Rows
from evalkit.models.estimate import Estimate
from evalkit.models.model import Model
from evalkit.runs import scoring
from evalkit.runs.scoring_records import Interpret


class Scoring(Rows):
    """Scoring a dataset's rows."""

    @overload
    def evaluate(self, evaluators: Any, *, dry_run: Literal[True], **options: Any) -> Estimate: ...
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
        dry_run: bool = False,
    ) -> Self | Estimate:
        """Score every row, and return this dataset with a column for each metric.

        A row whose own call failed, or on which an evaluator fails, gets an error and no value.
        If scoring is interrupted, what has been scored is kept.

        Args:
            evaluators: Built-in evaluators, or functions that ask for columns by name.
            judge: The model for evaluators that need one.
            interpret: Maps each `Metric` to another, or to None to leave it.
            concurrency: How many rows to work on at once. By default 16 for judges and async
                functions, and one for plain functions.
            budget_usd: The most to spend on judges.
            cache: Whether judges' replies may come from the cache.
            dry_run: Call no model and store nothing, but return the likely calls and cost.
        """
        if dry_run:
            return scoring.estimate(self._rows, evaluators, judge, cache)
        scoring.evaluate(self._rows, evaluators, judge, interpret, concurrency, budget_usd, cache)
        return self
