"""Reducing rows to moments and counts, for every group and measure in one query."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evalkit.analysis.columns import key_columns, select_list, struct
from evalkit.analysis.groups import MOST_GROUPS, Key, refuse_too_many
from evalkit.analysis.measures import NEVER, Measure, cut_off, with_measures
from evalkit.analysis.units import Units, moments, totals
from evalkit.stats.estimate import Sample, Scale
from evalkit.store.selection import Selection

PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


@dataclass(frozen=True)
class Tally:
    """One measure in one group.

    Attributes:
        sample: The moments of its values, one for each case or log.
        scored: The rows that have a value.
        errors: The rows that count as errors.
        missing: The rows with neither.
        cut_off: The group's rows whose answers were cut off.
        present: Whether anyone tried to measure a row.
        pass_rate: The mean share of passes, with errors as failures.
        judged: Whether any value says if it passed.
        percentiles: Those of PERCENTILES, over single rows, if they were asked for.
    """

    sample: Sample
    scored: int
    errors: int
    missing: int
    cut_off: int
    present: bool
    pass_rate: float | None
    judged: bool
    percentiles: Sequence[float] | None

    @property
    def response_rate(self) -> float:
        """The share of the rows that have a value."""
        return self.scored / max(self.scored + self.missing + self.errors, 1)


def tally(
    rows: Selection,
    by: Sequence[str],
    measures: Sequence[Measure],
    units: Units | None = None,
    *,
    percentiles: bool = False,
) -> dict[Key, list[Tally]]:
    """Each group's tallies, in the order of `measures`, with the groups sorted.

    Args:
        rows: The rows.
        by: The grouping columns.
        measures: What to measure.
        units: Their cases and clusters.
        percentiles: Whether to work out the percentiles of unbounded measures.
    """
    keys, units = key_columns(rows, by), units or Units.of(rows, (), by)
    rows = with_measures(rows, *measures).with_columns(*by, *units.columns)
    gathers = units.cases or units.cluster is not None
    tallies = _reduce(rows, keys, units, measures, percentiles and not gathers)
    refuse_too_many(len(tallies), by)
    if percentiles and gathers:
        # Averaging a case's repeats would hide the tail.
        for key, single in _reduce(rows, keys, Units(), measures, percentiles=True).items():
            pairs = zip(tallies.get(key, ()), single, strict=False)
            tallies[key] = [replace(ours, percentiles=theirs.percentiles) for ours, theirs in pairs]
    return tallies


def _reduce(
    rows: Selection,
    keys: Mapping[str, str],
    units: Units,
    measures: Sequence[Measure],
    percentiles: bool,
) -> dict[Key, list[Tally]]:
    # Keyed by their SQL, so that what several measures share is worked out once.
    of_group = {"size": "1", "cut_off": f"nullif({cut_off(rows)}, false)"}
    averaged = {sql for measure in measures for sql in (measure.value, _passing(measure)) if sql}
    counted = {*of_group.values(), *(sql for m in measures for sql in _counted(m).values())}
    alias = {sql: f"column_{i}" for i, sql in enumerate(sorted(averaged | counted))}
    source = units.select(keys, {name: sql for sql, name in alias.items()})

    counts = {f"{alias[sql]}_rows": f"count({alias[sql]})" for sql in counted}
    added_up = {name: f"sum({name})::bigint" for name in counts}
    if units.cases:
        means = {alias[sql]: f"avg({alias[sql]})" for sql in averaged}
        source, counts = units.by_case(source, keys, means | counts), added_up
    if units.cluster:
        sums = {name: sql for v in averaged for name, sql in totals(alias[v], alias[v]).items()}
        unbounded = (alias[measure.value] for measure in measures if not measure.scale.bounded)
        sums |= {f"{name}_cubes": f"sum({name} * {name} * {name})" for name in unbounded}
        group = ", ".join([*keys, "cluster"])
        source = f"select {group}, {select_list(sums | counts)} from ({source}) group by {group}"
        counts = added_up

    wanted = {name: counts[f"{alias[sql]}_rows"] for name, sql in of_group.items()}
    for i, measure in enumerate(measures):
        parts = {part: counts[f"{alias[sql]}_rows"] for part, sql in _counted(measure).items()}
        parts |= _spread(alias[measure.value], measure.scale, units, percentiles)
        if passing := _passing(measure):
            sums = units.sums(alias[passing])
            mean = f"{sums['b']} / {sums['a']}" if units.cluster else f"avg({alias[passing]})"
            parts["pass_rate"] = mean
        wanted[f"measure_{i}"] = struct(parts)
    order = f"group by all order by {', '.join(keys)}" if keys else ""
    found = rows.query(f"""select {", ".join([*keys, select_list(wanted)])} from ({source})
        {order} limit {MOST_GROUPS + 1}""")
    return {
        tuple(row[key] for key in keys): [
            _finish(row | row[f"measure_{i}"], measure.scale, units)
            for i, measure in enumerate(measures)
        ]
        for row in found.to_pylist()
    }


def _passing(measure: Measure) -> str | None:
    """SQL whose mean is the pass rate."""
    return measure.passed and f"if({measure.error}, 0, {measure.passed}::double)"


def _counted(measure: Measure) -> dict[str, str]:
    """The expressions whose values a measure counts. Each is NULL where it does not count."""
    parts = {"scored": measure.value}
    if measure.error != NEVER:
        parts["errors"] = f"nullif({measure.error}, false)"
    if measure.scores_errors:
        parts["scored_errors"] = f"if({measure.error}, {measure.value}, null)"
    if measure.own_error != NEVER:
        parts["own_errors"] = f"nullif({measure.own_error}, false)"
    if measure.passed:
        parts["judged"] = measure.passed
    return parts


def _spread(value: str, scale: Scale, units: Units, percentiles: bool) -> dict[str, str]:
    parts = units.sums(value) if units.cluster else moments(value)
    if scale.bounded:
        return parts
    parts["cubes"] = f"avg({value} * {value} * {value})"
    if units.named:
        parts["cubes"] = f"avg(pow({value}_total / {value}_n, 3))"
    elif units.cluster:
        parts["cubes"] = f"sum({value}_cubes) / {parts['a']}"
    elif percentiles:
        parts["percentiles"] = f"quantile_cont({value}, {list(PERCENTILES.values())})"
    return parts


def _finish(parts: Mapping[str, Any], scale: Scale, units: Units) -> Tally:
    def count(name: str) -> int:
        return int(parts.get(name) or 0)

    sample = units.sample(parts, scale)
    if parts.get("cubes") is not None:
        sample = replace(sample, skewness=_skewness(units.averages(sample), parts["cubes"]))
    return Tally(
        sample=sample,
        scored=count("scored"),
        errors=count("errors"),
        missing=count("size") - count("scored") - count("errors") + count("scored_errors"),
        cut_off=count("cut_off"),
        present=count("scored") + count("own_errors") > 0,
        pass_rate=parts.get("pass_rate"),
        judged=count("judged") > 0,
        percentiles=parts.get("percentiles"),
    )


def _skewness(sample: Sample, mean_cube: float) -> float:
    n, mean, sd = sample.n, sample.mean, math.sqrt(sample.variance)
    # Far from zero, the cubes cancel and leave only rounding.
    if n < 3 or sd <= 1e-3 * abs(mean) or not 0 < abs(mean_cube) < math.inf:
        return 0.0
    third = (mean_cube - 3 * mean * sample.variance - mean**3) / sd**3
    return third * math.sqrt(n * (n - 1)) / (n - 2)
