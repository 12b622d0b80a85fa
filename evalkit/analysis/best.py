"""The variants of some results that may be the best on a metric."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evalkit.analysis.columns import has_cases, key_columns, trimmed
from evalkit.analysis.groups import grouping
from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import Measure, main_metric, measure_of, with_measures
from evalkit.analysis.provenance import Provenance, provenance
from evalkit.analysis.repeats import observed
from evalkit.analysis.sides import Side, sides_of
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.stats.best import CaseScores
from evalkit.stats.estimate import ALPHA
from evalkit.stats.means import mean_estimate
from evalkit.store.selection import Selection


@dataclass(frozen=True)
class Contenders:
    """What `best` found.

    Attributes:
        table: A row for each variant, the leader first.
        sides: The variants, oldest first.
        share_cases: Whether every variant has a case in common with the leader.
    """

    table: pd.DataFrame
    measure: Measure
    sides: Sequence[Side]
    runs: Provenance
    share_cases: bool


def best(rows: Selection, metric: str | None, by: str | Sequence[str] | None) -> Contenders:
    """The work behind `Dataset.best`, which describes the arguments."""
    if not has_cases(rows):
        raise InputError(f"best() is for results. To set {rows.table} side by side, use compare().")
    columns, cells = grouping(rows, by)
    if not cells:
        raise InputError("There are no results to choose the best of.")
    if not columns:  # A lone variant goes by its name all the same.
        columns, cells = grouping(rows, ["target", "model", "prompt"])
    runs = provenance(rows, cells)
    sides = sides_of(cells, columns, runs)
    measure = _measure(rows, metric or runs.raced_on)
    units = Units.of(rows, cells, columns)
    counted = observed(rows, columns, cells).rows
    scores, errors = _scores(counted, sides, measure, units, runs)

    everyone = range(len(sides))
    beaten = scores.beaten(everyone)
    if (strict := _measure(rows, measure.name, every_failure=True)) != measure:
        # Only a sample was scored. All failures would swamp its means, yet none may win by them.
        surely = _scores(counted, sides, strict, units, runs)[0].beaten(everyone)
        beaten = {number: other for number, other in beaten.items() if number in surely}
    order = scores.ranked([number for number in everyone if number not in beaten])
    gaps = [scores.difference(number, order[0]).value for number in everyone]
    down = -1 if measure.higher_is_better else 1
    order += sorted(beaten, key=lambda number: down * (gaps[number] or 0.0))
    records = []
    for number in order:
        sample = scores.sample(scores.values[number])
        estimate = mean_estimate(sample, measure.scale, scores.anytime[number])
        low, high = estimate.interval(ALPHA / len(sides))
        records.append(
            {
                "variant": sides[number].label,
                "metric": measure.name,
                "contender": number not in beaten,
                "n": sample.n,
                **{"mean": estimate.value, "low": low, "high": high, "diff": gaps[number]},
                "errors": errors[number],
                "beaten_by": sides[beaten[number]].label if number in beaten else None,
            }
        )
    table = pd.DataFrame(records).astype(dict.fromkeys(("mean", "low", "high", "diff"), float))
    known = ~np.isnan(scores.values)
    share_cases = bool(((known & known[order[0]]).any(1) | ~known.any(1)).all())
    return Contenders(table, measure, sides, runs, share_cases)


def _measure(rows: Selection, metric: str | None, every_failure: bool = False) -> Measure:
    name = main_metric(rows, metric, "pass_fail", "bounded", "unbounded", "label")
    evenly_labelled(rows, [name])
    measure = measure_of(rows, name, every_failure=every_failure)
    if measure.statistic:
        raise InputError(f"best() goes by means, and {name!r} is none. compare() can test it.")
    if measure.scale.kind != "label":
        return measure
    right = f"coalesce({measure.passed}, {trimmed(measure.value)} = {trimmed('expected')})"
    return replace(measure.as_pass_fail(right), columns=(*measure.columns, "expected"))


def _scores(
    rows: Selection, sides: Sequence[Side], measure: Measure, units: Units, runs: Provenance
) -> tuple[CaseScores, list[int]]:
    """Each variant's mean on each case, with errors as the worst value, and its count of errors."""
    by = list(sides[0].values)
    keys = key_columns(rows, by)
    params = {f"side_{i}_{j}": x for i, side in enumerate(sides) for j, x in enumerate(side.key)}
    tests = (
        " and ".join(f"{key} is not distinct from $side_{i}_{j}" for j, key in enumerate(keys))
        for i in range(len(sides))
    )
    side = f"case {' '.join(f'when {test} then {i}' for i, test in enumerate(tests))} end"
    # The keys go in as values, so that a case's versions are matched across the variants.
    results = units.select({}, keys | {"score": measure.value, "failed": measure.error})
    scale, up = measure.scale, measure.higher_is_better
    worst = f"'{scale.low if up else scale.high}'::double"
    if not scale.bounded:
        worst = f"(select {'min' if up else 'max'}(score) from scored)"
    found = (
        with_measures(rows, measure)
        .with_columns(*by, *units.columns)
        .query(
            f"""with scored as ({results})
            select {side} as side, {units.own_id} as item, min({units.independent_id}) as unit,
                avg(if(failed, {worst}, score)) as score, count(score) as scored,
                count(nullif(failed, false)) as errors
            from scored group by 1, 2""",
            params,
        )
    )
    side_of, item, unit, score, scored, errors = (each.to_numpy() for each in found.columns)
    if not scored.any():
        raise InputError(f"No result has a value for {measure.name!r} by which to be the best.")
    _, first, case_of = np.unique(item, return_index=True, return_inverse=True)
    values = np.full((len(sides), len(first)), np.nan)
    values[side_of, case_of] = score
    clusters = np.unique(unit[first], return_inverse=True)[1] if units.cluster else None
    if clusters is not None and not clusters.any() and not units.certain:
        clusters = None
    anytime = [runs.looked_early(each.cells) for each in sides]
    counts = np.bincount(side_of, errors, len(sides))
    return CaseScores(values, scale, up, anytime, clusters), [int(count) for count in counts]
