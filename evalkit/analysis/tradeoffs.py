"""Quality, cost and speed side by side, with the variants that no other beats on all three."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from evalkit.analysis.measures import main_metric, measure_of
from evalkit.analysis.summary import summarize
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection

_OWN_COLUMNS = ("n", "low", "high", "errors", "not_run", "frontier")


def tradeoffs(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.tradeoffs`.

    Its `attrs` are a summary's, the "metric", its "column", and whether "errors_fail" in its mean.
    """
    if metric is None and not rows.definitions():
        metric = "thumbs_up"
    quality = measure_of(rows, main_metric(rows, metric, "pass_fail", "bounded", "unbounded"))
    if quality.scale.kind == "label" or quality.name in ("cost", "duration_ms"):
        raise InputError(f"{quality.name!r} cannot stand for quality. Name a pass/fail or a score.")
    summary = summarize(rows, by, [quality.name, "cost", "duration_ms"], errors_fail=True)
    scores, costs, times = (summary.iloc[start::3].reset_index(drop=True) for start in range(3))

    table = scores[[*summary.attrs["by"], "n", "mean", "low", "high"]]
    taken = quality.name in (*summary.attrs["by"], *_OWN_COLUMNS)
    column = f"metric_{quality.name}" if taken else quality.name
    table = table.rename(columns={"mean": column})
    table = table.assign(cost=costs["mean"], duration_ms=times["mean"])
    table["errors"] = np.maximum(scores["errors"], times["errors"])
    if "not_run" in scores:
        table["not_run"] = scores["not_run"]

    sign = -1 if quality.higher_is_better else 1
    burdens = pd.concat([sign * scores["mean"], costs["mean"], times["mean"]], axis=1)
    # The errors that a pass rate does not already hold must count against a variant here.
    held = scores["errors"] * (quality.scale.kind == "pass_fail")
    tried = table["errors"] + scores["n"].clip(lower=times["n"])
    failing = (table["errors"] - held) / tried.clip(lower=1)
    table["frontier"] = _unbeaten(burdens.dropna(axis=1, how="all"), failing)
    table.attrs = summary.attrs | {"metric": quality.name, "column": column}
    table.attrs["errors_fail"] = bool(held.any())
    return table


def _unbeaten(burdens: pd.DataFrame, failing: "pd.Series[float]") -> list[bool]:
    """Whether no other row is lower in some column and higher in none. Unknown is the highest."""
    values, failures = burdens.fillna(np.inf).to_numpy(), failing.to_numpy()
    return [
        not np.isinf(own).all()
        and not ((values <= own).all(axis=1) & (values < own).any(axis=1) & (failures <= bad)).any()
        for own, bad in zip(values, failures, strict=True)
    ]
