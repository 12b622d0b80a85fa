"""Numbers of a whole group that are no mean: a percentile, and macro-F1."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.analysis.columns import key_columns, struct
from evalkit.analysis.groups import Key
from evalkit.analysis.measures import Measure, Percentile, with_measures
from evalkit.analysis.pairing import Pairing
from evalkit.analysis.units import Units
from evalkit.stats.estimate import Estimate, Integers
from evalkit.stats.f1 import NO_ANSWER, Predictions, macro_f1, macro_f1_difference
from evalkit.stats.quantiles import Values, quantile_difference, quantile_estimate
from evalkit.store.selection import Selection

_BEYOND_ALL = 1e300  # For infinity, between which and a value no quantile can be interpolated.


class Observations(NamedTuple):
    """The single rows of a group, as `_observation` gives them.

    Attributes:
        cases: A number for each row's case.
        clusters: One for its cluster, counted from 0.
    """

    rows: pa.StructArray
    cases: Integers
    clusters: Integers


def by_group(
    rows: Selection, by: Sequence[str], units: Units, measure: Measure
) -> dict[Key, Observations]:
    """What a measure's statistic is worked out from, in each group."""
    keys = key_columns(rows, by)
    source = units.select(keys, {"seen": _observation(measure)})
    lists = f"list(seen) as seen, list({units.own_id}) as own, list({units.independent_id}) as wide"
    rows = with_measures(rows, measure).with_columns(*by, *units.columns)
    found = rows.query(f"""select {", ".join([*keys, lists])} from ({source})
        where seen is not null group by all having count(*) > 0""")
    return {
        tuple(found[key][i].as_py() for key in keys): Observations(
            found["seen"][i].values, _codes(found["own"][i].values), _codes(found["wide"][i].values)
        )
        for i in range(len(found))
    }


def paired(pairing: Pairing, measure: Measure) -> list[Observations]:
    """The same for a baseline and one candidate, on the cases that both have."""
    lists = {
        "before": "list(seen) filter (old and seen is not null)",
        "after": "list(seen) filter (not old and seen is not null)",
    }
    units = pairing.units
    found = pairing.rows_for(measure).query(
        f"""select before, after, {units.own_id} as own, {units.independent_id} as wide
        from ({pairing.select({"seen": _observation(measure)}, lists)})
        where before is not null and after is not null""",
        pairing.params,
    )
    cases, clusters = _codes(found["own"]), _codes(found["wide"])
    sides = (found[name].combine_chunks() for name in lists)
    return [
        Observations(side.flatten(), cases[places], clusters[places])
        for side in sides
        for places in [pc.list_parent_indices(side).to_numpy()]
    ]


def estimate(measure: Measure, seen: Observations | None, anytime: bool = False) -> Estimate:
    """A measure's statistic, with its interval."""
    if seen is None or not len(seen.rows):
        return Estimate()
    if isinstance(measure.statistic, Percentile):
        return quantile_estimate(_values(seen), measure.statistic.q / 100, measure.scale, anytime)
    return macro_f1(_predictions(seen), anytime)


def with_errors_worst(measure: Measure, seen: Observations | None) -> float | None:
    """A measure's statistic if each error is worse than any value. None if that leaves none."""
    if seen is None or not isinstance(measure.statistic, Percentile):
        return estimate(measure, seen).value
    scale, q = measure.scale, measure.statistic.q / 100
    worst = scale.low if measure.higher_is_better else scale.high
    if not scale.bounded:
        worst = -_BEYOND_ALL if measure.higher_is_better else _BEYOND_ALL
    value = float(np.quantile(_values(seen, worst).values, q))
    return value if abs(value) < math.sqrt(_BEYOND_ALL) else None


def difference(
    measure: Measure,
    sides: Sequence[Observations | None],
    is_paired: bool,
    anytime: bool,
    errors_worst: bool = False,
) -> Estimate:
    """The candidate's statistic minus the baseline's.

    With `errors_worst`, a percentile takes each error as the worst end of the scale or, without
    one, the worst value that either side has.
    """
    old, new = sides
    if old is None or new is None or not (len(old.rows) and len(new.rows)):
        return Estimate()
    if not isinstance(measure.statistic, Percentile):
        return macro_f1_difference(_predictions(old), _predictions(new), is_paired, anytime)
    worst = None
    if errors_worst:
        both = np.concatenate([_values(old).values, _values(new).values])
        if measure.scale.bounded:
            both = np.array([measure.scale.low, measure.scale.high])
        worst = float(both.min() if measure.higher_is_better else both.max())
    before, after, q = _values(old, worst), _values(new, worst), measure.statistic.q / 100
    return quantile_difference(before, after, q, measure.scale, is_paired, anytime)


def _observation(measure: Measure) -> str:
    """SQL for what the statistic reads of a row; NULL if it has neither a value nor an error."""
    parts = {"value": measure.value}
    if measure.classes:
        expected, predicted = measure.classes
        parts = {"expected": expected, "predicted": f"if({measure.error}, null, {predicted})"}
        return f"if({measure.value} is not null, {struct(parts)}, null)"
    return f"if({measure.value} is not null or {measure.error}, {struct(parts)}, null)"


def _codes(values: Any) -> Integers:
    return np.unique(np.asarray(values), return_inverse=True)[1].astype(np.int64)


def _values(seen: Observations, for_errors: float | None = None) -> Values:
    values = seen.rows.field("value").to_numpy(zero_copy_only=False)
    if for_errors is not None:
        values = np.where(np.isnan(values), for_errors, values)
    known = ~np.isnan(values)
    return Values(values[known], seen.clusters[known])


def _predictions(seen: Observations) -> Predictions:
    labels = pa.concat_arrays([seen.rows.field("expected"), seen.rows.field("predicted")])
    codes = labels.dictionary_encode().indices.fill_null(NO_ANSWER).to_numpy().astype(np.int64)
    expected, predicted = np.split(codes, 2)
    return Predictions(expected, predicted, 1 / np.bincount(seen.cases)[seen.cases], seen.clusters)
