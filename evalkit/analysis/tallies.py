"""Reducing rows to moments and counts, for every group and measure in one query."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evalkit.analysis.columns import key_columns, select_list, struct
from evalkit.analysis.groups import MOST_GROUPS, Cell, Key, refuse_too_many
from evalkit.analysis.measures import NEVER, Measure, with_measures
from evalkit.analysis.units import Units
from evalkit.stats.estimate import ROUNDING, Sample, Scale
from evalkit.store.selection import Selection

PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


@dataclass(frozen=True)
class Tally:
    """One measure in one group.

    Attributes:
        sample: The moments of its values, one for each case, log or cluster.
        scored: The rows that have a value.
        errors: The rows that count as errors.
        missing: The rows with neither.
        present: Whether anyone tried to measure a row.
        pass_rate: The mean share of passes, with errors as failures.
        judged: Whether any value says if it passed.
        percentiles: Those of PERCENTILES, over single rows, if they were asked for.
    """

    sample: Sample
    scored: int
    errors: int
    missing: int
    present: bool
    pass_rate: float | None
    judged: bool
    percentiles: Sequence[float] | None


def tally(
    rows: Selection,
    by: Sequence[str],
    measures: Sequence[Measure],
    cells: Sequence[Cell] = (),
    *,
    cluster: str | None = None,
    percentiles: bool = False,
) -> dict[Key, list[Tally]]:
    """Each group's tallies, in the order of `measures`, with the groups sorted.

    Args:
        rows: The rows.
        by: The grouping columns.
        measures: What to measure.
        cells: The cells of the rows, if they are results.
        cluster: A column whose rows are averaged into one unit.
        percentiles: Whether to work out the percentiles of unbounded measures.
    """
    keys = key_columns(rows, by)
    units = Units.of(rows, cells, cluster)
    rows = with_measures(rows, *measures).with_columns(*by, *units.columns)
    tallies = _reduce(rows, keys, units, measures, percentiles and not units.levels)
    refuse_too_many(len(tallies), by)
    if percentiles and units.levels:
        # Averaging a case's repeats would hide the tail.
        for key, single in _reduce(rows, keys, Units(), measures, percentiles=True).items():
            pairs = zip(tallies.get(key, ()), single, strict=False)
            tallies[key] = [replace(ours, percentiles=theirs.percentiles) for ours, theirs in pairs]
    return tallies


def moments(value: str) -> dict[str, str]:
    """SQL for the aggregates that `sample_of` reads."""
    return {"n": f"count({value})", "mean": f"avg({value})", "variance": f"var_pop({value})"}


def sample_of(parts: Mapping[str, Any], scale: Scale) -> Sample:
    """The sample of case means whose `moments` these are.

    Repeats of a pass/fail metric that never disagree tell no more than one try, and get the same
    interval as one try.
    """
    n, mean, variance = parts["n"], parts["mean"], parts["variance"]
    if not n:
        return Sample(0)
    averaged = scale.kind == "pass_fail" and mean * (1 - mean) - variance > 100 * ROUNDING
    return Sample(n, mean, variance, averaged=averaged)


def _reduce(
    rows: Selection,
    keys: Mapping[str, str],
    units: Units,
    measures: Sequence[Measure],
    percentiles: bool,
) -> dict[Key, list[Tally]]:
    # Keyed by their SQL, so that what several measures share is worked out once.
    averaged = {sql for measure in measures for sql in _averaged(measure).values()}
    counted = {"1"} | {sql for measure in measures for sql in _counted(measure).values()}
    alias = {sql: f"column_{i}" for i, sql in enumerate(sorted(averaged | counted))}
    source = units.select(keys, {name: sql for sql, name in alias.items()})

    means = {alias[sql]: f"avg({alias[sql]})" for sql in averaged}
    counts = {f"count_{alias[sql]}": f"count({alias[sql]})" for sql in counted}
    for level in units.levels:
        group = ", ".join([*keys, *level])
        source = f"select {group}, {select_list(means | counts)} from ({source}) group by {group}"
        counts = {name: f"sum({name})::bigint" for name in counts}

    wanted = {"size": counts[f"count_{alias['1']}"]}
    for i, measure in enumerate(measures):
        parts = {part: means[alias[sql]] for part, sql in _averaged(measure).items()}
        parts |= {part: counts[f"count_{alias[sql]}"] for part, sql in _counted(measure).items()}
        parts |= _spread(alias[measure.value], measure.scale, percentiles)
        wanted[f"measure_{i}"] = struct(parts)
    order = f"group by all order by {', '.join(keys)}" if keys else ""
    found = rows.query(f"""select {", ".join([*keys, select_list(wanted)])} from ({source})
        {order} limit {MOST_GROUPS + 1}""")
    return {
        tuple(row[key] for key in keys): [
            _finish(row[f"measure_{i}"], row["size"] or 0, measure.scale)
            for i, measure in enumerate(measures)
        ]
        for row in found.to_pylist()
    }


def _averaged(measure: Measure) -> dict[str, str]:
    """The expressions whose means a measure needs."""
    parts = {"mean": measure.value}
    if measure.passed:
        parts["pass_rate"] = f"if({measure.error}, 0, {measure.passed}::double)"
    return parts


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


def _spread(value: str, scale: Scale, percentiles: bool) -> dict[str, str]:
    parts = moments(value)
    if not scale.bounded:
        parts["cubes"] = f"avg({value} * {value} * {value})"
        if percentiles:
            parts["percentiles"] = f"quantile_cont({value}, {list(PERCENTILES.values())})"
    return parts


def _finish(parts: Mapping[str, Any], size: int, scale: Scale) -> Tally:
    def count(name: str) -> int:
        return int(parts.get(name) or 0)

    sample = sample_of(parts, scale)
    if parts.get("cubes") is not None:
        sample = replace(sample, skewness=_skewness(sample, parts["cubes"]))
    return Tally(
        sample=sample,
        scored=count("scored"),
        errors=count("errors"),
        missing=size - count("scored") - count("errors") + count("scored_errors"),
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
