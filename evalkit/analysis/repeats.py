"""Which results of a case are repeats of it, and how a pass/fail metric holds up over them.

Two kinds only look like repeats: an answer that the cache replayed, and a try that the case got
because an earlier one did badly.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from evalkit.analysis.columns import has_cases, key_columns, select_list, struct
from evalkit.analysis.groups import CASE, SETUP, Cell, Key, grouped, grouping, survey
from evalkit.analysis.measures import Measure, main_metric, measure_of, measures_of, with_measures
from evalkit.analysis.provenance import provenance
from evalkit.analysis.units import Units, moments
from evalkit.core.errors import InputError
from evalkit.stats.clusters import Sums
from evalkit.stats.estimate import ALPHA, PASS_FAIL, Estimate, Scale
from evalkit.stats.means import mean_estimate
from evalkit.stats.reliability import pass_at_k, pass_hat_k
from evalkit.stats.slicing import worse_than_rest
from evalkit.store import views
from evalkit.store.filters import Match, ne
from evalkit.store.selection import Selection
from evalkit.store.topics import are_topics

_CHANCES = {"pass_at_k": pass_at_k, "pass_hat_k": pass_hat_k}
_MOST_TRIES = 100
_BEYOND_DOUBT = 0.001


@dataclass(frozen=True)
class Observed:
    """Results without replays and retries, and how many of those each group had."""

    rows: Selection
    replays: Counter[Key] = field(default_factory=Counter)
    retries: Counter[Key] = field(default_factory=Counter)


def observed(rows: Selection, by: Sequence[str], cells: Sequence[Cell]) -> Observed:
    """The rows that each count as an observation in a group. Most take no query."""
    if not has_cases(rows):
        return Observed(rows)
    variants = grouped(cells, [*by, *SETUP]).values()
    pooled = [variant for variant in variants if len(variant) > 1]
    replays: Counter[Key] = Counter()
    retries: Counter[Key] = Counter()
    if any(cell.cached for variant in pooled for cell in variant):
        rows, replays = _without(rows, _replays(rows, by), "no answer is counted twice")
    unequal_runs = any(len({cell.rows for cell in variant}) > 1 for variant in pooled)
    if unequal_runs or not all(cell.even_repeats for cell in cells):
        rows, retries = _without(rows, _retries(rows, by), "no result is a retry")
    return Observed(rows, replays, retries)


def _without(
    rows: Selection, ids: Iterable[tuple[Key, list[str]]], description: str
) -> tuple[Selection, Counter[Key]]:
    counts: Counter[Key] = Counter()
    dropped: set[str] = set()
    for key, some in ids:
        counts[key] += len(some)
        dropped.update(some)
    if dropped:
        rows = rows.narrow(Match("id", ne(sorted(dropped)), description))
    return rows, counts


def _replays(rows: Selection, by: Sequence[str]) -> Iterable[tuple[Key, list[str]]]:
    """The results from the cache whose answer the group already has, with the same evaluators."""
    keys = key_columns(rows, by)
    scores = (metric for metric, ways in rows.definitions().items() if not are_topics(ways))
    judges = [views.field(metric, "evaluator") for metric in scores]
    answer = ", ".join([*SETUP, CASE, "iteration", "output", "tool_calls", *judges])
    facts = {"id": "id", "answer": f"hash({answer})", "replayed": "coalesce(cached, false)"}
    found = rows.with_columns(*by, "output", *judges).query(f"""
        select {", ".join([*keys, "list(id) as ids"])} from (
            from (select {select_list(keys | facts)} from rows)
            qualify replayed and row_number() over (
                partition by {", ".join([*keys, "answer"])} order by replayed, id) > 1
        ) group by all""")
    return ((tuple(row[key] for key in keys), row["ids"] or []) for row in found.to_pylist())


def _retries(rows: Selection, by: Sequence[str]) -> Iterable[tuple[Key, list[str]]]:
    """The tries beyond those that every case had, in variants that gave them for doing badly.

    Every metric is asked, since retrying on one raises all that go with it.
    """
    keys = key_columns(rows, by)
    measures = [m for name in rows.definitions() for m in measures_of(rows, name) if not m.sampled]
    measures = [measure for measure in measures if measure.scale.kind != "label"]
    values = {f"value_{i}": measure.value for i, measure in enumerate(measures)}
    if not values:
        return
    facts = {"id": "id", "setup": f"hash({', '.join(SETUP)})", "item": f"hash({CASE})"}
    facts["turn"] = "(iteration, coalesce(created_at, stored_at), id)"
    variant = ", ".join([*keys, "setup"])
    firsts = {name: f"avg(if(is_extra, null, {name}))" for name in values}
    wanted = {
        f"{side}_{i}": struct(moments(f"if({test}, {name}, null)"))
        for i, name in enumerate(values)
        for side, test in (("retried", "extra is not null"), ("others", "extra is null"))
    }
    found = (
        with_measures(rows, *measures)
        .with_columns(*by)
        .query(f"""
        with tries as (
            select *, row_number() over (partition by {variant}, item order by turn) as place,
                count(*) over (partition by {variant}, item) as tried
            from (select {select_list(keys | facts | values)} from rows)
        ), cases as (
            select {variant}, list(id) filter (is_extra) as extra, {select_list(firsts)}
            from (select *, place > min(tried) over (partition by {variant}) as is_extra from tries)
            group by {variant}, item
        )
        select {variant}, flatten(list(extra)) as ids, {select_list(wanted)}
        from cases group by {variant} having count(extra) > 0""")
    )
    for row in found.to_pylist():
        sides = ((m, row[f"retried_{i}"], row[f"others_{i}"]) for i, m in enumerate(measures))
        if any(_did_worse(*each) for each in sides):
            yield tuple(row[key] for key in keys), row["ids"]


def _did_worse(measure: Measure, retried: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    """Whether the first tries of the cases that got more were worse than chance explains."""
    if not (retried["n"] and others["n"]):
        return False
    is_rate = measure.scale.kind == "pass_fail"
    scale = PASS_FAIL if is_rate else Scale("unbounded")
    part, rest = (Units().sample(parts, scale) for parts in (retried, others))
    all_failed = is_rate and part.mean == (0 if measure.higher_is_better else 1)
    p = worse_than_rest(part, rest, scale, measure.higher_is_better)
    return p < (ALPHA if all_failed else _BEYOND_DOUBT)


def reliability(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.reliability`."""
    rows, metric, keys, units, cases = _cases(rows, metric, by)
    cells = survey(rows, list(keys.values()))
    runs, groups = provenance(rows, cells), grouped(cells, list(keys.values()))
    cluster = units.independent_id if units.cluster else "0"
    group = ", ".join([*keys, "passes", "repeats", f"{cluster} as cluster"])
    found = rows.query(f"select {group}, count(*) as n from ({cases}) group by all order by all")
    outcomes: dict[Key, list[list[int]]] = defaultdict(list)
    codes = np.unique(found["cluster"].to_numpy(), return_inverse=True)[1]
    for row, code in zip(found.to_pylist(), codes, strict=True):
        key = tuple(row[key] for key in keys)
        outcomes[key].append([row["passes"], row["repeats"], row["n"], code])

    records = []
    for key, listed in outcomes.items():
        counts, anytime = np.array(listed), runs.looked_early(groups.get(key, []))
        for k in range(1, min(counts[:, 1].max(), _MOST_TRIES) + 1):
            enough = counts[counts[:, 1] >= k]
            record = [*key, metric, k, enough[:, 2].sum()]
            for chance in _CHANCES.values():
                estimate = _mean_chance(enough, chance, k, units, anytime)
                record += [estimate.value, *estimate.interval()]
            records.append([*record, counts[:, 2].sum() - enough[:, 2].sum()])
    chances = [f"{name}{part}" for name in _CHANCES for part in ("", "_low", "_high")]
    return pd.DataFrame(records, columns=[*keys.values(), "metric", "k", "n", *chances, "missing"])


def flaky(
    rows: Selection, metric: str | None = None, by: str | Sequence[str] | None = None
) -> pd.DataFrame:
    """The table behind `Dataset.flaky`."""
    rows, metric, keys, _, cases = _cases(rows, metric, by)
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
) -> tuple[Selection, str, dict[str, str], Units, str]:
    """The rows to query, the metric, the groups by alias, the units, and SQL for their passes."""
    if not has_cases(rows):
        raise InputError("Logs have no repeats. Use results, from run(cases, repeats=5).")
    measure = measure_of(rows, main_metric(rows, metric, "pass_fail"))
    columns, cells = grouping(rows, by)
    keys, units = key_columns(rows, columns), Units.of(rows, cells, columns)
    rows = observed(rows, columns, cells).rows
    rows = rows.with_columns(*columns, *measure.columns, *units.columns)
    passed = f"if({measure.error}, false, {measure.passed or 'null'})"
    if measure.scale.kind != "pass_fail":
        judged = rows.query(f"select count({measure.passed or 'null'}) from rows")[0][0].as_py()
        if not judged:
            raise InputError(
                f"{measure.name!r} does not say what passes. Give its evaluator a threshold=."
            )
    counts = {
        "passes": "count(nullif(ok, false))",
        "repeats": "count(ok)",
        "errors": "count(nullif(broken, false))",
    }
    cases = units.by_case(units.select(keys, {"ok": passed, "broken": measure.error}), keys, counts)
    return rows, measure.name, dict(zip(keys, columns, strict=True)), units, cases


def _mean_chance(
    outcomes: Any, chance: Callable[[int, int, int], float], k: int, units: Units, anytime: bool
) -> Estimate:
    """From rows of passes, repeats, how many cases had those, and their cluster."""
    passes, repeats, cases, clusters = outcomes.T
    each = [chance(*outcome, k) for outcome in zip(passes.tolist(), repeats.tolist(), strict=True)]
    values = np.repeat(each, cases)
    parts = {"n": len(values), "mean": float(values.mean()), "variance": float(values.var())}
    if units.cluster:
        parts = Sums.of(values, np.repeat(clusters, cases))._asdict()
    return mean_estimate(units.sample(parts, PASS_FAIL), PASS_FAIL, anytime)
