"""Candidates against a baseline: the verdicts, the cases behind them, and a gate for CI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from evalkit.analysis import changes, checks
from evalkit.analysis.changes import Change
from evalkit.analysis.columns import require_name
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.measures import Measure, describe_measures
from evalkit.analysis.pairing import Pairing
from evalkit.analysis.provenance import Provenance
from evalkit.analysis.sides import find
from evalkit.core.errors import CheckError, InputError, suggest, whole_number
from evalkit.stats.verdicts import Decision, decide_together
from evalkit.store.selection import Selection

_COLUMNS = {
    **{"variant": "str", "metric": "str", "n": "int64"},
    **dict.fromkeys(("baseline_mean", "mean", "diff", "low", "high", "p"), "float64"),
    **{"wins": "Int64", "losses": "Int64", "paired": "bool", "unpaired": "int64"},
    **{"errors": "int64", "verdict": "str", "higher_is_better": "bool"},
    **{"baseline_n": "int64", "baseline_errors": "int64"},
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Each candidate against the baseline, on each metric.

    Attributes:
        pairing: The rows and the variants.
        by: The columns that tell the variants apart.
        contrasts: The evidence, in the order of the table's rows.
        runs: What the runs behind the results recorded.
        notes: What else differs between the variants.
        asked: Whether the metrics were named, so that each must have been compared.
        include_errors: Whether the cost and time of failed calls counted.
        cluster: The column whose rows were averaged into one unit.
    """

    pairing: Pairing
    by: list[str]
    contrasts: Sequence[Contrast]
    runs: Provenance
    notes: Sequence[str]
    asked: bool
    include_errors: bool
    cluster: str | None

    @property
    def rows(self) -> Selection:
        """The rows that were compared."""
        return self.pairing.rows

    @property
    def baseline(self) -> str | None:
        """The baseline's label; None if there are no rows."""
        return self.pairing.sides[0].label if self.pairing.sides else None

    @property
    def variants(self) -> list[str]:
        """The candidates' labels."""
        return [side.label for side in self.pairing.sides[1:]]

    @property
    def keys(self) -> dict[str, dict[str, Any]]:
        """The values of the `by` columns for each label, the baseline's first."""
        return {side.label: dict(side.values) for side in self.pairing.sides}

    @property
    def measures(self) -> dict[str, Measure]:
        """How each metric was measured."""
        return {contrast.metric: contrast.measure for contrast in self.contrasts}

    @property
    def metrics(self) -> list[str]:
        """The metrics' names."""
        return list(self.measures)

    @property
    def level(self) -> float:
        """The level of each interval, which makes the comparison as a whole 95%."""
        return 1 - self._decided[1]

    @property
    def findings(self) -> list[tuple[Contrast, Decision]]:
        """Each row's evidence with its decision."""
        return list(zip(self.contrasts, self._decided[0], strict=True))

    @cached_property
    def _decided(self) -> tuple[list[Decision], float]:
        return decide_together(
            [contrast.estimate for contrast in self.contrasts],
            [contrast.measure.higher_is_better for contrast in self.contrasts],
        )

    def df(self) -> pd.DataFrame:
        """A row for each candidate and metric. `diff` is the candidate minus the baseline."""
        records = [_record(*finding) for finding in self.findings]
        columns = {name: [record[name] for record in records] for name in _COLUMNS}
        frame = pd.DataFrame({n: pd.Series(columns[n], dtype=kind) for n, kind in _COLUMNS.items()})
        not_run = {side.label: self.runs.not_run(side.cells) for side in self.pairing.sides}
        if any(not_run.values()):
            frame["not_run"] = frame["variant"].map(not_run)
            frame["baseline_not_run"] = not_run[str(self.baseline)]
        frame.attrs = {"measures": describe_measures(self.measures.items()), "level": self.level}
        return frame

    def regressions(self, limit: int | None = None) -> pd.DataFrame:
        """A row for each case and metric that got worse, with both outputs, largest first."""
        return self.cases(change="worse", limit=limit).drop(columns="change")

    def improvements(self, limit: int | None = None) -> pd.DataFrame:
        """A row for each case and metric that got better, with both outputs, largest first."""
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

        Args:
            variant: Only this candidate's.
            metric: Only this metric's.
            change: Only those that got "worse" or "better", stayed the "same", or have no value
                on one side because of an "error".
            limit: The most rows to give.
            offset: How many to skip first.
        """
        if change is not None and change not in changes.CHANGES:
            raise InputError(f"There is no change {change!r}. {suggest(change, changes.CHANGES)}")
        offset = whole_number("offset", offset, least=0)
        end = None if limit is None else offset + whole_number("limit", limit, least=0)
        frames: list[pd.DataFrame] = []
        for contrast in self.select(variant, metric):
            left = None if end is None else end - sum(map(len, frames))
            counted = {"worse": contrast.losses, "better": contrast.wins}.get(change or "", 1)
            if contrast.paired and counted and left != 0:
                found = changes.changed_cases(self.pair(contrast), contrast.measure, change, left)
                frames.append(found.assign(variant=contrast.side.label, metric=contrast.metric))
        if not frames:
            return pd.DataFrame(columns=list(changes.COLUMNS))
        return pd.concat(frames)[list(changes.COLUMNS)].iloc[offset:].reset_index(drop=True)

    def case_counts(self, variant: Any, metric: str) -> dict[Change, int]:
        """How many rows `cases` has for each kind of change."""
        [contrast] = self.select(variant, metric)
        if not contrast.paired:
            return dict.fromkeys(changes.CHANGES, 0)
        return changes.count_changes(self.pair(contrast), contrast.measure)

    def select(self, variant: Any = None, metric: str | None = None) -> list[Contrast]:
        """The evidence on one candidate, one metric, or both."""
        if metric is not None and metric not in self.metrics:
            require_name(metric)
            raise InputError(f"{metric!r} was not compared. {suggest(metric, self.metrics)}")
        side = find(self.pairing.sides[1:], variant) if variant is not None else None
        return [
            contrast
            for contrast in self.contrasts
            if (side is None or contrast.side is side) and metric in (None, contrast.metric)
        ]

    def pair(self, contrast: Contrast) -> Pairing:
        """The pairing of the baseline with one candidate alone."""
        return replace(self.pairing, sides=[self.pairing.sides[0], contrast.side])

    def problems(self, tolerance: float | Mapping[str, float] | None = None) -> list[str]:
        """Each reason for which `check` would fail."""
        return checks.problems(self.pairing.sides, self.findings, self.runs, self.asked, tolerance)

    def check(self, tolerance: float | Mapping[str, float] | None = None) -> None:
        """Fail if a candidate is worse, has errors or lacks cases, or if nothing was compared.

        Args:
            tolerance: Also demand proof: each interval must rule out a loss greater than this,
                in the metric's own units (0.02 is two points of a rate). A dict gives one for each
                metric that it names.

        Raises:
            AssertionError: With every reason. It is an `ek.CheckError`.
        """
        __tracebackhide__ = True  # pytest then points at the user's line.
        if problems := self.problems(tolerance):
            raise CheckError("\n".join(problems))


def _record(contrast: Contrast, decision: Decision) -> dict[str, Any]:
    seen, directed = contrast.coverage, contrast.measure.label is None
    return {
        "variant": contrast.side.label,
        "metric": contrast.metric,
        "n": contrast.n,
        "baseline_mean": contrast.baseline_mean,
        "mean": contrast.mean,
        "diff": decision.diff,
        "low": decision.low,
        "high": decision.high,
        "p": decision.p,
        "wins": contrast.wins,
        "losses": contrast.losses,
        "paired": contrast.paired,
        "unpaired": seen.unpaired,
        "errors": seen.errors,
        "verdict": decision.verdict if directed else None,
        "higher_is_better": contrast.measure.higher_is_better,
        "baseline_n": contrast.samples[0].n,
        "baseline_errors": seen.baseline_errors,
    }
