"""Summarizing and comparing a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import pandas as pd

from evalkit.analysis import agreement, classes, repeats
from evalkit.analysis.compare import compare, compare_datasets
from evalkit.analysis.measures import MacroF1, Percentile
from evalkit.analysis.slices import find_slices
from evalkit.analysis.summary import summarize, tradeoffs
from evalkit.api.comparison import Agreement, Comparison, Slices
from evalkit.api.rows import Rows
from evalkit.core.errors import InputError
from evalkit.core.values import several
from evalkit.evaluators.protocol import Evaluator
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt

Names = str | Sequence[str] | None
Measured = str | Evaluator | MacroF1 | Percentile
Metrics = Measured | Sequence[Measured] | None


class Statistics(Rows):
    """Summarizing and comparing a dataset."""

    def summary(
        self,
        by: Names = None,
        metrics: Metrics = None,
        *,
        include_errors: bool = False,
        cluster: str | None = None,
        calibrate: Mapping[str, str] | None = None,
        percentiles: bool = False,
        simultaneous: bool = False,
    ) -> pd.DataFrame:
        """Each metric's mean with its 95% interval, for each group.

        `n` counts cases for results, whose repeats are averaged first, and rows for logs. Unlike
        things, such as two texts of a prompt or two judges, get rows of their own. Rows that
        share a session, an event or a `context` widen the interval, and `clusters` counts those.

        Args:
            by: Columns, metadata keys, or "hour", "day", "week" or "month". By default, whichever
                of execution, target, model and prompt vary.
            metrics: Metrics, their evaluators, numeric columns, `ek.MacroF1` or `ek.Percentile`.
                By default, every metric present or, if there is none, `cost`, `duration_ms` and
                `thumbs_up`.
            include_errors: Whether the cost, duration and tokens of failed calls count too.
            cluster: A column or metadata key whose rows are not independent, such as a user's id.
                Each cluster then weighs the same in the mean, and `n` counts those.
            calibrate: Maps a judge's metric to one that people gave, on rows chosen at random or
                by the judge's verdict. The mean is then corrected for the judge's bias.
            percentiles: Whether to add p50, p95 and p99 for what has no scale, such as duration.
            simultaneous: Whether to widen the intervals so that they hold for all groups at once,
                as they must if you then pick the best.
        """
        return summarize(
            self._rows,
            by,
            _metric_names(metrics),
            include_errors=include_errors,
            cluster=cluster,
            calibrate=calibrate,
            percentiles=percentiles,
            simultaneous=simultaneous,
            reported=self._reported,
        )

    def compare(
        self,
        by: Names = None,
        baseline: Any = None,
        metrics: Metrics = None,
        *,
        candidates: Any = None,
        include_errors: bool = False,
        cluster: str | None = None,
    ) -> Comparison:
        """Say whether each variant is better than a baseline, worse, or not clearly different.

        Results are paired on the cases that have the same name and content. Logs are unpaired.

        Args:
            by: The columns or metadata keys that tell variants apart, as for `summary`.
            baseline: A value of `by`, a Prompt or a Model or, for several columns, a tuple or dict
                of those. By default, the oldest variant. "previous" sets the newest against the
                one before it, and another dataset sets this one against that.
            metrics: As for `summary`.
            candidates: The variant, or a list of those, to compare with it. By default, all.
            include_errors: As for `summary`.
            cluster: As for `summary`.

        Raises:
            InputError: If something else could explain a difference, such as another judge or
                another mix of models.
        """
        if isinstance(by, Rows):
            raise InputError(
                "To compare two datasets, name the baseline: this.compare(baseline=other)."
            )
        if isinstance(baseline, Rows):
            if by is not None or candidates is not None:
                raise InputError(
                    "Two datasets are compared whole, without by= or candidates=. Narrow each "
                    "with where()."
                )
            sides = (baseline.name, baseline._rows), (self.name, self._rows)
            names = _metric_names(metrics)
            return Comparison(
                compare_datasets(*sides, names, include_errors=include_errors, cluster=cluster)
            )
        made = compare(
            self._rows,
            by,
            _variant_name(baseline),
            _metric_names(metrics),
            candidates=_variant_name(candidates),
            include_errors=include_errors,
            cluster=cluster,
        )
        return Comparison(made)

    def slices(self, metric: str | None = None) -> Slices[Self]:
        """Search tags, metadata, scenario groups and input length for where a metric is worst.

        Of the slices found, at most 5% are expected to be chance. Each opens as a dataset.
        """
        return Slices(find_slices(self._rows, metric), self._derive)

    def reliability(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """For each k, the chance that a case passes any of k tries (pass@k) and all (pass^k).

        An error is a failed try. A case with fewer than k repeats is `missing`.
        """
        return repeats.reliability(self._rows, metric, by)

    def flaky(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """The cases that pass in some repeats and not in others, the least predictable first."""
        return repeats.flaky(self._rows, metric, by)

    def confusion(self, metric: str | None = None) -> pd.DataFrame:
        """How many results have each `expected` (down) and each label (across).

        Args:
            metric: A label metric, or "output". By default the only label metric, or the output.
        """
        return classes.confusion(self._rows, metric)

    def confusions(
        self, metric: str | None = None, by: Names = None, limit: int = 10
    ) -> pd.DataFrame:
        """Each variant's commonest mistakes, with the `share` of the expected class that they take.

        >>> results.confusions(limit=20)

        Args:
            metric: As in `confusion`.
            by: As in `summary`.
            limit: The most pairs of labels for each group.
        """
        return classes.confusions(self._rows, metric, by, limit)

    def precision_recall(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """Each class's precision, recall and F1 against `expected`; `metric` is as in `confusion`.

        An error lowers the recall of its case's class. A case's repeats share one vote.
        """
        return classes.precision_recall(self._rows, metric, by)

    def agreement(self, judge_metric: str, human_metric: str | Sequence[str]) -> Agreement:
        """How many bad answers a judge catches, how many good ones it fails, and how far it agrees.

        Args:
            judge_metric: The judge's metric.
            human_metric: The metric that a person gave, or a list of several people's.
        """
        return Agreement(agreement.agreement(self._rows, judge_metric, human_metric))

    def tradeoffs(self, metric: str | None = None, by: Names = None) -> pd.DataFrame:
        """Each variant's quality, cost and duration; `frontier` marks those that no other beats.

        A variant is beaten when another is as good on all three and better on one. For a pass/fail
        metric, errors count as failures. Only the cases that every variant ran count.
        """
        return tradeoffs(self._rows, metric, by)


def _metric_names(metrics: Metrics) -> list[str] | None:
    def names(given: Any) -> list[str]:
        if isinstance(given, MacroF1 | Percentile):
            return [given.name]
        if not isinstance(given, Evaluator):
            return [given]
        return [given.reports] if given.reports else given.metric_names() or [given.name]

    return None if metrics is None else [name for each in several(metrics) for name in names(each)]


def _variant_name(given: Any) -> Any:
    """What names variants, with each Prompt and Model in it as its column holds it."""
    if isinstance(given, list | tuple):
        return (list if isinstance(given, list) else tuple)(map(_variant_name, given))
    if isinstance(given, Mapping):
        return {column: _variant_name(value) for column, value in given.items()}
    if isinstance(given, Prompt):
        return given.name
    return given.label if isinstance(given, Model) else given
