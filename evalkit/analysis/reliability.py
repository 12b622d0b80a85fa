"""How a pass/fail metric holds up over repeats: pass@k, pass^k and the flaky cases."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import pandas as pd

from evalkit.analysis.columns import has_cases, key_columns
from evalkit.analysis.groups import Key, grouping
from evalkit.analysis.measures import main_metric, measure_of
from evalkit.analysis.tallies import sample_of
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.stats.estimate import PASS_FAIL, Estimate, Sample
from evalkit.stats.means import mean_estimate
from evalkit.stats.reliability import pass_at_k, pass_hat_k
from evalkit.store.selection import Selection

_CHANCES = {"pass_at_k": pass_at_k, "pass_hat_k": pass_hat_k}
_MOST_TRIES = 100

Outcomes = Mapping[tuple[int, int], int]  # How many cases had so many passes in so many repeats.


def reliability(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.reliability`."""
    rows, metric, keys, cases = _cases(rows, metric, by)
    group = ", ".join([*keys, "passes", "repeats"])
    found = rows.query(f"select {group}, count(*) as n from ({cases}) group by all order by all")
    outcomes: dict[Key, dict[tuple[int, int], int]] = defaultdict(dict)
    for row in found.to_pylist():
        outcomes[tuple(row[key] for key in keys)][row["passes"], row["repeats"]] = row["n"]

    records = []
    for key, counts in outcomes.items():
        for k in range(1, min(max(repeats for _, repeats in counts), _MOST_TRIES) + 1):
            enough = {outcome: n for outcome, n in counts.items() if outcome[1] >= k}
            record = [*key, metric, k, sum(enough.values())]
            for chance in _CHANCES.values():
                estimate = _mean_chance(enough, chance, k)
                record += [estimate.value, *estimate.interval()]
            records.append([*record, sum(counts.values()) - sum(enough.values())])
    chances = [f"{name}{part}" for name in _CHANCES for part in ("", "_low", "_high")]
    return pd.DataFrame(records, columns=[*keys.values(), "metric", "k", "n", *chances, "missing"])


def flaky(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.flaky`."""
    rows, metric, keys, cases = _cases(rows, metric, by)
    names = ", ".join([*keys, "scenario"])
    found = rows.query(f"""
        select {names}, passes, repeats, errors, passes / repeats as pass_rate
        from ({cases}) where passes between 1 and repeats - 1
        order by abs(pass_rate - 0.5), {names}""")
    frame: pd.DataFrame = found.to_pandas().rename(columns=keys)
    frame.insert(len(keys) + 1, "metric", metric)
    return frame


def _cases(
    rows: Selection, metric: str | None, by: str | Sequence[str] | None
) -> tuple[Selection, str, dict[str, str], str]:
    """The metric's name, the grouping columns by alias, and SQL for each case's passes."""
    if not has_cases(rows):
        raise InputError("Logs have no repeats. Use results, from run(cases, repeats=5).")
    measure = measure_of(rows, main_metric(rows, metric, "pass_fail"))
    columns, cells = grouping(rows, by)
    keys = key_columns(rows, columns)
    rows = rows.with_columns(*columns, *measure.columns)
    passed = f"if({measure.error}, false, {measure.passed or 'null'})"
    if measure.scale.kind != "pass_fail":
        judged = rows.query(f"select count({measure.passed or 'null'}) from rows")[0][0].as_py()
        if not judged:
            raise InputError(
                f"{measure.name!r} does not say what passes. Give its evaluator a threshold=."
            )
    source = Units.of(rows, cells).select(keys, {"ok": passed, "broken": measure.error})
    group = ", ".join([*keys, "scenario", "content"])
    cases = f"""select {group}, count(nullif(ok, false)) as passes, count(ok) as repeats,
            count(nullif(broken, false)) as errors
        from ({source}) group by {group}"""
    return rows, measure.name, dict(zip(keys, columns, strict=True)), cases


def _mean_chance(outcomes: Outcomes, chance: Callable[[int, int, int], float], k: int) -> Estimate:
    parts = (Sample(n, chance(*outcome, k)) for outcome, n in outcomes.items())
    moments: dict[str, Any] = vars(reduce(Sample.plus, parts))
    return mean_estimate(sample_of(moments, PASS_FAIL), PASS_FAIL)
