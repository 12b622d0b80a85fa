"""Labels against `expected`: the confusion matrix, and precision and recall by class."""

from collections.abc import Sequence

import pandas as pd

from evalkit.analysis.columns import key_columns
from evalkit.analysis.groups import grouping, poolable
from evalkit.analysis.measures import MOST_CLASSES, classifier
from evalkit.analysis.provenance import stopped_freely
from evalkit.analysis.repeats import observed
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError, whole_number
from evalkit.stats.clusters import Sums
from evalkit.stats.estimate import PASS_FAIL, Sample
from evalkit.stats.means import mean_estimate
from evalkit.store.selection import Selection

ERROR = "(error)"
_MEASURED = ("precision", "recall")
_RATES = (*(f"{name}{part}" for name in _MEASURED for part in ("", "_low", "_high")), "f1")


def confusion(rows: Selection, metric: str | None = None) -> pd.DataFrame:
    """How many results have each expected label (down) and predicted label (across)."""
    poolable(rows)
    found = _counts(rows, metric, [])[2]
    labels = sorted({*found["expected"], *found["predicted"]} - {ERROR})
    across = [*labels, ERROR] if ERROR in set(found["predicted"]) else labels
    table = found.pivot_table("results", "expected", "predicted", aggfunc="sum", fill_value=0)
    return table.reindex(index=labels, columns=across, fill_value=0).astype(int)


def confusions(
    rows: Selection,
    metric: str | None = None,
    by: str | Sequence[str] | None = None,
    limit: int = 10,
) -> pd.DataFrame:
    """The table behind `Dataset.confusions`."""
    columns, _, found = _counts(rows, metric, by)
    keys = list(found.columns[: len(columns)])
    pairs = found.groupby([*keys, "expected", "predicted"], dropna=False)["results"].sum()
    table = pairs.reset_index()
    asked = table.groupby([*keys, "expected"], dropna=False)["results"].transform("sum")
    table = table.assign(share=table["results"] / asked)[table["expected"] != table["predicted"]]
    order = [*keys, "results", "share"]
    table = table.sort_values(order, ascending=[name in keys for name in order], kind="stable")
    first = (table.groupby(keys, dropna=False) if keys else table).head(
        whole_number("limit", limit)
    )
    return first.rename(columns=dict(zip(keys, columns, strict=True))).reset_index(drop=True)


def precision_recall(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.precision_recall`."""
    columns, units, found = _counts(rows, metric, by)
    keys = list(found.columns[: len(columns)])
    found["hits"] = found["cases"] * (found["expected"] == found["predicted"])
    records, looked = [], stopped_freely(rows, columns)
    for key, part in found.groupby(keys, dropna=False) if keys else [((), found)]:
        anytime = tuple(None if pd.isna(value) else value for value in key) in looked
        expected, predicted = (dict(list(part.groupby(name))) for name in ("expected", "predicted"))
        for label in sorted({*part["expected"], *part["predicted"]} - {ERROR}):
            asked, said = (side.get(label, part[:0]) for side in (expected, predicted))
            n, answers = asked["cases"].sum(), said["cases"].sum()
            rates = [
                *_rate(said, units, anytime),
                *_rate(asked, units, anytime),
                2 * said["hits"].sum() / (n + answers),
            ]
            wrong = asked[asked["hits"] == 0].groupby("predicted")["cases"].sum()
            commonest = wrong.idxmax() if len(wrong) else None
            records.append([*key, label, round(n), round(answers, 2), *rates, commonest])
    names = [*columns, "label", "n", "predicted", *_RATES, "confused_with"]
    return pd.DataFrame(records, columns=names).astype(dict.fromkeys(_RATES, float))


def _rate(part: pd.DataFrame, units: Units, anytime: bool) -> list[float | None]:
    """The share of hits among some counts, and its interval."""
    total, hits = float(part["cases"].sum()), float(part["hits"].sum())
    sample = Sample(max(1, round(total)), min(hits / total, 1.0)) if total else Sample(0)
    if units.cluster and total >= 2:
        a, b = part.groupby("cluster")[["cases", "hits"]].sum().to_numpy().T
        sums = Sums(len(a), total, hits, a @ a, a @ b, b @ b, (a**3).sum(), hits, total)
        sample = units.sample(sums._asdict(), PASS_FAIL)
    estimate = mean_estimate(sample, PASS_FAIL, anytime)
    return [estimate.value, *estimate.interval()]


def _counts(
    rows: Selection, metric: str | None, by: str | Sequence[str] | None
) -> tuple[list[str], Units, pd.DataFrame]:
    """The grouping columns, the units, and the results and cases with each pair of labels."""
    measure = classifier(rows, metric)
    columns, cells = grouping(rows, by)
    keys, units = key_columns(rows, columns), Units.of(rows, cells, columns)
    expected, predicted = measure.classes or ("null", "null")
    values = {"wanted": expected, "said": f"if({measure.error}, '{ERROR}', {predicted})"}
    case = ", ".join([*keys, "scenario", "content"])
    rows = observed(rows, columns, cells).rows
    found = rows.with_columns(*columns, *measure.columns, *units.columns).query(f"""
        select {"".join(f"{key}, " for key in keys)} wanted as expected, said as predicted,
            {units.independent_id if units.cluster else 0} as cluster,
            count(*) as results, sum(weight) as cases
        from (
            select *, 1 / count(*) over (partition by {case}) as weight
            from ({units.select(keys, values)}) where wanted is not null and said is not null
        ) group by all""")
    counts = found.to_pandas()
    if counts.empty:
        raise InputError("No result has both an `expected` value and a label to check against it.")
    if len({*counts["expected"], *counts["predicted"]}) > MOST_CLASSES:
        raise InputError(
            f"There are more than {MOST_CLASSES:,} different labels, so these look like free text. "
            "Reduce the outputs to classes with an evaluator that returns a string."
        )
    return columns, units, counts
