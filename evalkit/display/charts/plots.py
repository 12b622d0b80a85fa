"""The charts of a dataset: each asks DuckDB for an aggregate, and draws that."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import pandas as pd

from evalkit.analysis.classes import confusion
from evalkit.analysis.columns import has_cases, is_period
from evalkit.analysis.compare import compare
from evalkit.analysis.drift import shifts_in
from evalkit.analysis.groups import case_sets, grouped, grouping, usual_columns
from evalkit.analysis.measures import listed
from evalkit.analysis.slices import find_slices
from evalkit.analysis.summary import summarize, tradeoffs
from evalkit.core.errors import InputError
from evalkit.core.values import Names
from evalkit.display import charts
from evalkit.display.cards import Card, Displayable
from evalkit.display.charts import frames, theme
from evalkit.display.charts.distributions import histogram_of
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.usage import timeline_of
from evalkit.display.executions import in_time_order
from evalkit.store.selection import Selection
from evalkit.store.views import field

TimeStep = str | timedelta | None


class Plots(Displayable):
    """A dataset's charts. Each is a plotly Figure.

    `by` names the columns or metadata keys that tell variants apart. It defaults to whichever of
    execution, target, model and prompt vary, and for logs to the model. `by=[]` draws all rows as
    one. A chart of one metric takes by default the first score that the rows have.
    """

    def __init__(self, rows: Selection, width: int = theme.PAGE) -> None:
        self._rows = rows
        self._width = width

    def scores(
        self,
        by: Names = None,
        metrics: Names = None,
        *,
        include_errors: bool = False,
        cluster: str | None = None,
        calibrate: Mapping[str, str] | None = None,
        simultaneous: bool = False,
    ) -> Figure:
        """Each variant's mean with its interval, for each metric. `summary` has the arguments.

        >>> ws.results.plot.scores(by=["model", "prompt"])
        """
        summary = summarize(
            self._rows,
            variant_columns(self._rows, by),
            metrics,
            include_errors=include_errors,
            cluster=cluster,
            calibrate=calibrate,
            simultaneous=simultaneous,
        )
        return charts.scores(summary, self._width)

    __call__ = scores

    def differences(
        self,
        by: Names = None,
        baseline: Any = None,
        metrics: Names = None,
        *,
        candidates: Any = None,
        include_errors: bool = False,
        cluster: str | None = None,
    ) -> Figure:
        """Each variant's difference from the baseline. `compare` has the arguments.

        >>> ws.results.plot.differences(by="prompt", baseline="terse")
        """
        change = compare(
            self._rows,
            by,
            baseline,
            metrics,
            candidates=candidates,
            include_errors=include_errors,
            cluster=cluster,
        )
        return charts.differences(change.df(), change.baseline)

    def grid(
        self, metric: str | None = None, rows: str = "model", columns: str = "prompt"
    ) -> Figure:
        """One metric for each pair of a model and a prompt, or of any two columns.

        >>> ws.results.plot.grid("exact_match")
        """
        if rows == columns:
            raise InputError(f"A grid takes two different columns, not {rows!r} twice.")
        others = grouping(self._rows, None)[0] if has_cases(self._rows) else []
        summary = summarize(self._rows, [rows, columns, *others], self._metric(metric) or "cost")
        return charts.grid(summary, rows, columns, self._width)

    def trend(self, metrics: Names = None, by: Names = None, over: str | None = None) -> Figure:
        """Each metric with its interval, from one execution to the next in time order.

        An error counts as a failure of a pass/fail metric, and its point is ringed. Over a period,
        a line marks each change that `drift` finds.

        >>> ws.results.plot.trend("exact_match", by="model")

        Args:
            metrics: The metrics; by default all that the rows have.
            by: What tells the lines apart.
            over: The column along the axis: by default `execution`, and `run` for `ws.history`.
                "hour", "day", "week" and "month" go along it, whether given here or in `by`.
        """
        periods = [name for name in listed(by or ()) if is_period(self._rows, name)]
        if over is None and periods:
            over, by = periods[0], [name for name in listed(by or ()) if name != periods[0]] or None
        if over is None and not has_cases(self._rows):
            raise InputError(
                "Logs have no executions. Name the period, column or metadata key to step through, "
                'as in plot.trend(by="week") or plot.trend(over="release").'
            )
        over = over or ("run" if self._rows.table == "history" else "execution")
        summary = trend_table(self._rows, [over, *lines_of(self._rows, by)], metrics)
        shifts = shifts_in(self._rows, summary) if is_period(self._rows, over) else []
        order = list(in_time_order(self._rows, over))
        return charts.trend(summary, order, over, self._width, shifts)

    def distribution(
        self, metric: str = "duration_ms", by: Names = None, *, include_errors: bool = False
    ) -> Figure:
        """The spread of a numeric column or metric in each variant, with p50, p95 and p99.

        Failed calls are counted beside it, and are in it only with `include_errors`.

        >>> ws.logs.plot.distribution("tokens_out")
        """
        found = histogram_of(
            self._rows, metric, variant_columns(self._rows, by), include_errors=include_errors
        )
        return charts.distribution(found, self._width)

    def latency(self, by: Names = None, *, include_errors: bool = False) -> Figure:
        """The distribution of `duration_ms`.

        >>> ws.logs.plot.latency(by="provider")
        """
        return self.distribution("duration_ms", by, include_errors=include_errors)

    def traffic(self, by: Names = None, every: TimeStep = None) -> Figure:
        """Calls over time. `every` is a step such as "1h"; by default one that suits the span.

        >>> ws.logs.plot.traffic(every="1h")
        """
        return charts.traffic(
            timeline_of(self._rows, variant_columns(self._rows, by), every), self._width
        )

    def cost(self, by: Names = None, every: TimeStep = None) -> Figure:
        """Spending over time.

        >>> ws.logs.plot.cost(by="metadata.app", every="1D")
        """
        return charts.cost(
            timeline_of(self._rows, variant_columns(self._rows, by), every), self._width
        )

    def errors(self, by: Names = None, every: TimeStep = None) -> Figure:
        """The share of calls that failed, over time.

        >>> ws.logs.plot.errors(by="provider")
        """
        return charts.errors(
            timeline_of(self._rows, variant_columns(self._rows, by), every), self._width
        )

    def frontier(self, metric: str | None = None, by: Names = None, x: str = "cost") -> Figure:
        """Quality against `cost` or `duration_ms`, with the variants that nothing beats.

        >>> ws.results.plot.frontier("exact_match", x="duration_ms")
        """
        if x not in ("cost", "duration_ms"):
            raise InputError(f'x= is "cost" or "duration_ms", not {x!r}.')
        quality = self._metric(metric) or "thumbs_up"
        return charts.frontier(
            tradeoffs(self._rows, quality, variant_columns(self._rows, by)), x, self._width
        )

    def slices(self, metric: str | None = None, by: Names = None) -> Figure:
        """The slices on which a metric does clearly worse or, with `by`, its mean in each group.

        >>> ws.results.plot.slices("exact_match", by="tags")
        """
        if (metric := self._metric(metric)) is None:
            return theme.empty("Slices", frames.NO_ROWS)
        if by is None:
            return charts.slices(find_slices(self._rows, metric).df(), f"Where {metric} does worse")
        summary = summarize(self._rows, by, metric)
        if summary.empty:
            return theme.empty("Slices", frames.NO_ROWS)
        if len(frames.by_measure(summary)) > 1:
            return charts.scores(summary)  # Labels, or several judges: each needs its own panel.
        by = summary.attrs["by"]
        summary["slice"] = [frames.variant_name(row, by) for row in frames.records(summary)]
        higher_is_better = summary.attrs["measures"][metric]["higher_is_better"]
        worst_first = summary.sort_values("mean", ascending=higher_is_better, kind="stable")
        return charts.slices(worst_first, f"{metric} by {frames.in_words(by)}")

    def confusion(self, metric: str | None = None) -> Figure:
        """A label metric against `expected`; where there is none, the output itself.

        >>> ws.results.where(model="gpt-5-mini").plot.confusion()
        """
        counts = confusion(self._rows, metric)
        by, cells = grouping(self._rows, None)
        variants = len(grouped(cells, by))
        pooled = f" of {variants:,} variants together" if variants > 1 else ""
        return charts.confusion(counts, f"Confusion matrix{pooled}")

    def _metric(self, metric: str | None) -> str | None:
        if metric is not None:
            return metric
        for name in self._rows.definitions():
            value = field(name, "value")
            scored = f"select 1 from rows where {value} is not null limit 1"
            if len(self._rows.with_columns(value).query(scored)):
                return name
        return None

    def _card(self) -> Card:
        names = ", ".join(f"{name}()" for name in vars(Plots) if not name.startswith("_"))
        return Card("Charts", sentences=[f"Call one of {names}."])


def trend_table(rows: Selection, by: Names, metrics: Names) -> pd.DataFrame:
    """The summary that a trend draws: errors are failures, and each point says its `case_set`."""
    summary = summarize(rows, by, metrics, errors_fail=True)
    if has_cases(rows) and not summary.empty:
        columns = summary.attrs["by"]
        sets, keys = case_sets(rows, columns), summary[columns].astype(object)
        points = keys.where(keys.notna(), None).itertuples(index=False, name=None)
        summary["case_set"] = [sets.get(key) for key in points]
    return summary


def lines_of(rows: Selection, by: Names = None) -> list[str]:
    """The columns that tell the lines of a trend apart."""
    return [name for name in variant_columns(rows, by) if by is not None or name != "execution"]


def variant_columns(rows: Selection, by: Names) -> list[str]:
    """The columns that tell variants apart in a chart: `by`, or else those that vary."""
    if not has_cases(rows):
        if by is not None:
            return listed(by)
        known = "select 1 from rows where {} is not null limit 1"
        return [name for name in usual_columns(rows) if rows.query(known.format(name))]
    columns, cells = grouping(rows, by)
    if by is None and not columns and cells:
        # A lone variant goes by its own name, and so keeps its colour.
        return [name for name in ("model", "target", "prompt") if cells[0].values[name]][:1]
    return columns
