"""A label metric against `expected`: the confusion matrix, and precision and recall by class."""

from collections.abc import Sequence

import pandas as pd

from evalkit.analysis.columns import has_cases, key_columns
from evalkit.analysis.groups import grouping, require_poolable
from evalkit.analysis.measures import main_metric, measure_of
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.stats.estimate import PASS_FAIL, Sample
from evalkit.stats.means import mean_estimate
from evalkit.store.selection import Selection

ERROR = "(error)"
MOST_CLASSES = 1000
_MEASURED = ("precision", "recall")
_COLUMNS = (
    *("label", "n", "predicted"),
    *(f"{name}{part}" for name in _MEASURED for part in ("", "_low", "_high")),
    "f1",
)


def confusion(rows: Selection, metric: str | None = None) -> pd.DataFrame:
    """How many results have each expected label (down) and predicted label (across)."""
    require_poolable(rows)
    found = _counts(rows, metric, [])[1]
    labels = sorted({*found["expected"], *found["predicted"]} - {ERROR})
    across = [*labels, ERROR] if ERROR in set(found["predicted"]) else labels
    table = found.pivot_table("results", "expected", "predicted", aggfunc="sum", fill_value=0)
    return table.reindex(index=labels, columns=across, fill_value=0).astype(int)


def precision_recall(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.precision_recall`."""
    columns, found = _counts(rows, metric, by)
    keys = list(found.columns[: len(columns)])
    records = []
    for key, part in found.groupby(keys, dropna=False) if keys else [((), found)]:
        expected, predicted = (part.groupby(n)["cases"].sum() for n in ("expected", "predicted"))
        right = part[part["expected"] == part["predicted"]].set_index("expected")["cases"]
        for label in sorted({*expected.index, *predicted.index} - {ERROR}):
            hits, asked, said = (float(n.get(label, 0)) for n in (right, expected, predicted))
            rates = [*_rate(hits, said), *_rate(hits, asked), 2 * hits / (asked + said)]
            records.append([*key, label, round(asked), round(said, 2), *rates])
    frame = pd.DataFrame(records, columns=[*columns, *_COLUMNS])
    return frame.astype(dict.fromkeys(_COLUMNS[3:], float))


def _rate(hits: float, total: float) -> list[float | None]:
    sample = Sample(max(1, round(total)), min(hits / total, 1.0)) if total else Sample(0)
    estimate = mean_estimate(sample, PASS_FAIL)
    return [estimate.value, *estimate.interval()]


def _counts(
    rows: Selection, metric: str | None, by: str | Sequence[str] | None
) -> tuple[list[str], pd.DataFrame]:
    """The grouping columns, and the results and cases that have each pair of labels."""
    if not has_cases(rows):
        raise InputError("Logs have no `expected` to check labels against. Use results.")
    columns, cells = grouping(rows, by)
    keys = key_columns(rows, columns)
    said, read = _predicted(rows, metric)
    rows = rows.with_columns(*columns, "expected", *read)
    values = {"wanted": trimmed("expected"), "said": trimmed(said)}
    case = ", ".join([*keys, "scenario", "content"])
    found = rows.query(f"""
        select {"".join(f"{key}, " for key in keys)} wanted as expected, said as predicted,
            count(*) as results, sum(weight) as cases
        from (
            select {case}, wanted, said, 1 / count(*) over (partition by {case}) as weight
            from ({Units.of(rows, cells).select(keys, values)})
            where wanted is not null and said is not null
        ) group by all""").to_pandas()
    if found.empty:
        raise InputError("No result has both an `expected` value and a label to check against it.")
    if len({*found["expected"], *found["predicted"]}) > MOST_CLASSES:
        raise InputError(
            f"There are more than {MOST_CLASSES:,} different labels, so these look like free text. "
            "Reduce the outputs to classes with an evaluator that returns a string."
        )
    return columns, found


def trimmed(text: str) -> str:
    """As for `ExactMatch`, a line break after an answer does not make it another class."""
    return rf"regexp_replace({text}, '^\s+|\s+$', '', 'g')"


def _predicted(rows: Selection, metric: str | None) -> tuple[str, tuple[str, ...]]:
    """SQL for a result's label: a metric's or, if there is no label metric, the output itself."""
    kinds = {definition.kind for found in rows.definitions().values() for definition in found}
    if metric == "output" or (metric is None and "label" not in kinds):
        return f"if(error is not null, '{ERROR}', output)", ()
    measure = measure_of(rows, main_metric(rows, metric, "label"))
    if measure.scale.kind != "label":
        raise InputError(f"{measure.name!r} holds no labels. Name a label metric, or 'output'.")
    return f"if({measure.error}, '{ERROR}', {measure.value})", measure.columns
