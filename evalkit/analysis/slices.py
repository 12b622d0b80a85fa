"""Searching tags, metadata, scenario groups and input length for where a metric does badly."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import pandas as pd

from evalkit.analysis.columns import (
    has_cases,
    metadata_keys,
    metadata_list_sql,
    select_list,
    struct,
)
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.groups import CASE, VARIANT, poolable, survey, varying
from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import NEVER, Measure, describe_measures, main_metric, measure_of
from evalkit.analysis.pairing import change_sql
from evalkit.analysis.repeats import observed
from evalkit.analysis.units import Units, moments, totals
from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.stats.clusters import Sums
from evalkit.stats.differences import change_scale, paired_difference
from evalkit.stats.estimate import ALPHA, Sample, Scale
from evalkit.stats.means import mean_estimate
from evalkit.stats.slicing import false_discovery_rates, worse_than_rest
from evalkit.store.engine import Connection, relation
from evalkit.store.selection import Selection
from evalkit.store.sql import identifier, literal


@dataclass(frozen=True)
class Facet:
    """One kind of trait. A missing value is a trait too.

    Attributes:
        name: Gives the name of a value's slice.
        narrow: Keeps the rows that have a value.
        values: SQL for the list of a row's values.
        key: In place of `values`, the key of the metadata that holds a row's one value.
        is_label: Whether it is a metric, whose name wins where two slices have the same cases.
    """

    name: Callable[[str | None], str]
    narrow: Callable[[Selection, str | None], Selection]
    values: str | None = None
    key: str | None = None
    is_label: bool = False


def facets_of(rows: Selection) -> list[Facet]:
    """The labels, metadata keys, tags, scenario groups and input lengths of some rows."""
    by_case = [_tags(), _scenario_groups()] if has_cases(rows) else []
    labels = map(_label, _label_metrics(rows))
    return [*map(_metadata, metadata_keys(rows)), *labels, *by_case, _input_length(rows)]


def _label_metrics(rows: Selection) -> list[str]:
    metrics = rows.definitions().items()
    return [name for name, definitions in metrics if definitions and definitions[0].kind == "label"]


def _label(metric: str) -> Facet:
    """A row without a label is in no slice, since often only a sample has one."""
    return Facet(
        values=f"list_filter([{identifier(metric)}], lambda label: label is not null)",
        name=lambda label: f"{metric} = {label}",
        narrow=lambda rows, label: rows.matching({metric: label}),
        is_label=True,
    )


def _metadata(key: str) -> Facet:
    return Facet(
        key=key,
        name=lambda value: f"no {key}" if value is None else f"{key} = {value}",
        narrow=lambda rows, value: rows.matching({"metadata": {key: value}}),
    )


def _tags() -> Facet:
    return Facet(
        values="if(len(tags) > 0, tags, [null])",
        name=lambda tag: "no tags" if tag is None else f"tag {tag}",
        narrow=lambda rows, tag: rows.matching({"tags": tag}),
    )


def _scenario_groups() -> Facet:
    """`refunds.late.7` is in the groups `refunds.` and `refunds.late.`."""
    parts = "string_split(scenario, '.')"
    prefix = f"array_to_string({parts}[:depth], '.') || '.'"
    return Facet(
        values=f"list_transform(range(1, len({parts})), lambda depth: {prefix})",
        name=lambda group: f"scenario {group}*",
        narrow=lambda rows, group: rows.where(f"starts_with(scenario, {literal(str(group))})"),
    )


def _input_length(rows: Selection) -> Facet:
    """The quarters by length, in characters or, for logs without text, in tokens."""
    rows = rows.with_columns("input")
    has_text = len(rows.query("select 1 from rows where input is not null limit 1"))
    size, unit = ("length(input)", "characters") if has_text else ("tokens_in", "tokens")
    if size == "tokens_in" and size not in rows.stored.columns:
        size = "null::int"
    found = rows.query(f"select quantile_disc({size}, [0, 0.25, 0.5, 0.75, 1]) from rows")
    quartiles = found[0][0].as_py()
    edges = sorted({quartiles[0] - 1, *quartiles[1:]}) if quartiles else []
    tests = {}
    for low, high in pairwise(edges):
        start = f"{low + 1:,} to " if low + 1 < high else ""
        tests[f"input of {start}{high:,} {unit}"] = f"{size} between {low + 1} and {high}"
    ranges = "".join(f"if({test}, {literal(name)}, null), " for name, test in tests.items())
    return Facet(
        values=f"list_filter([{ranges}null::varchar], lambda name: name is not null)",
        name=str,
        narrow=lambda rows, name: rows.where(tests[str(name)]),
    )


SMALLEST = 10
MOST_SLICES = 2000
_MOST_TRAITS = 500_000  # Of all the cases, in one query.
_FEW = SMALLEST // 2  # Fewer cases than this cannot make a slice.


@dataclass(frozen=True)
class Slice:
    """Cases that share a trait, and do worse than the rest by more than chance explains.

    Attributes:
        name: The trait, such as `task = word_sorting`.
        rows: The rows that have it.
        numbers: Its row of the table.
    """

    name: str
    rows: Selection
    numbers: Mapping[str, Any]


@dataclass(frozen=True)
class SliceSearch:
    """The slices that were found, worst first, out of so many that were tested."""

    found: Sequence[Slice]
    tested: int
    columns: Sequence[str]
    measures: Mapping[str, Any]
    errors_fail: bool = False

    def df(self) -> pd.DataFrame:
        """A row for each slice."""
        records = [{"slice": found.name, **found.numbers} for found in self.found]
        clusters = ["clusters"] * any("clusters" in record for record in records)
        frame = pd.DataFrame(records, columns=[*self.columns, *clusters])
        frame.attrs = {"measures": dict(self.measures), "tested": self.tested}
        frame.attrs["errors_fail"] = self.errors_fail
        return frame


@dataclass(frozen=True)
class _Split:
    """The cases that have one value of a facet, and the others.

    Attributes:
        tested: The same two with each cluster weighing the same, so that a few long sessions do
            not drown out the rest.
    """

    facet: Facet
    value: str | None
    part: Sample
    rest: Sample
    tested: tuple[Sample, Sample]

    def p(self, scale: Scale, higher_is_better: bool) -> float:
        """The p-value of the claim that the part is worse."""
        if (self.part.mean < self.rest.mean) != (self.tested[0].mean < self.tested[1].mean):
            return 1.0
        return worse_than_rest(*self.tested, scale, higher_is_better)


def find_slices(rows: Selection, metric: str | None = None) -> SliceSearch:
    """Where a metric is worse than elsewhere. For a pass/fail metric, an error is a failure."""
    measure = measure_of(rows, main_metric(rows, metric, "pass_fail", "bounded", "unbounded"))
    if measure.scale.kind == "label":
        raise InputError(f"{measure.name!r} holds labels, and no label is worse than another.")
    if measure.statistic:
        raise InputError(f"{measure.name!r} is of a whole group. Name a metric of single rows.")
    evenly_labelled(rows, [measure.name])
    cells = poolable(rows)
    units, rows = Units.of(rows, cells), observed(rows, [], cells).rows
    _require_even_mix(rows, measure)
    facets = facets_of(rows)
    unit = f"hash({CASE})" if has_cases(rows) else "hash(id)"
    values = {"unit": unit, "cluster": units.cluster or "null"}
    values["scores"] = f"[{measure.with_errors_as_failures().value}]"
    values |= {"candidate": "1", "traits": _traits(facets)}
    read = rows.with_columns(*measure.columns, "input", *units.columns, *_label_metrics(rows))
    with read.scratch(f"select {select_list(values)} from rows") as db:
        splits = _splits(db, facets, [measure.scale], units).get((1, 0), [])

    p_values = [s.p(measure.scale, measure.higher_is_better) for s in splits]
    found = []
    for split, q in zip(splits, false_discovery_rates(p_values), strict=True):
        if q < ALPHA:
            low, high = mean_estimate(split.part, measure.scale).interval()
            numbers = {"metric": measure.name, "n": split.part.n, "mean": split.part.mean}
            numbers |= {"low": low, "high": high, "rest": split.rest.mean, "q": q}
            found.append(_slice(rows, split, numbers))
    found.sort(key=lambda one: (one.numbers["q"], -abs(one.numbers["mean"] - one.numbers["rest"])))
    columns = ["slice", "metric", "n", "mean", "low", "high", "rest", "q"]
    errors_fail = measure.scale.kind == "pass_fail" and measure.error != NEVER
    described = describe_measures([(measure.name, measure)])
    return SliceSearch(found, len(splits), columns, described, errors_fail)


def find_regressed_slices(
    comparison: Evidence, metric: str | None = None, variant: Any = None
) -> SliceSearch:
    """Where a candidate lost ground, and did worse than it did on the other cases."""
    contrasts = [c for c in comparison.select(variant, metric) if c.measure.label is None]
    if not any(contrast.paired for contrast in contrasts):
        raise InputError(
            "Only a paired comparison has cases that regressed. Use dataset.slices(metric) to see "
            "where one variant does badly."
        )
    facets = facets_of(comparison.rows)
    tests = _changes(comparison, [contrast for contrast in contrasts if contrast.paired], facets)
    p_values = [
        split.p(change_scale(c.measure.scale), c.measure.higher_is_better) for c, split in tests
    ]
    found = []
    for (contrast, split), q in zip(tests, false_discovery_rates(p_values), strict=True):
        direction = 1 if contrast.measure.higher_is_better else -1
        if q < ALPHA and direction * split.part.mean < 0:
            low, high = paired_difference(split.part, contrast.measure.scale).interval()
            numbers = {"variant": contrast.side.label, "metric": contrast.metric, "n": split.part.n}
            numbers |= {"diff": split.part.mean, "low": low, "high": high}
            found.append(
                _slice(comparison.rows, split, numbers | {"rest": split.rest.mean, "q": q})
            )
    found.sort(key=lambda one: (one.numbers["q"], -abs(one.numbers["diff"])))
    columns = ["slice", "variant", "metric", "n", "diff", "low", "high", "rest", "q"]
    return SliceSearch(found, len(tests), columns, describe_measures(comparison.measures.items()))


def _require_even_mix(rows: Selection, measure: Measure) -> None:
    """Raise if a slice could look bad only because a weaker variant has more of its results."""
    if not has_cases(rows):
        return
    variant = ", ".join([*VARIANT, "run"] if rows.table == "history" else VARIANT)
    # Cases with the same variants in the same shares have the same mean hash.
    sizes = (
        rows.with_columns(*measure.columns)
        .query(f"""select count(*) from (
        select avg(hash({variant}) % 1000003) as mix from rows
        where {measure.value} is not null or {measure.error} group by scenario
    ) group by mix""")[0]
        .to_pylist()
    )
    if sum(sizes) - max(sizes, default=0) >= _FEW:
        one = ", ".join(f"{name}=..." for name in varying(rows, survey(rows)))
        raise InputError(
            f"The variants in these results have {measure.name!r} on different cases, so a slice "
            f"could look bad only because a weaker variant ran it. Keep one with where({one}), or "
            "see where one lost to another with compare().slices()."
        )


def _changes(
    comparison: Evidence, contrasts: Sequence[Contrast], facets: Sequence[Facet]
) -> list[tuple[Contrast, _Split]]:
    pairing, measures, numbers = comparison.together(contrasts)
    # A case's traits are looked up afterwards, so that they are not copied for each candidate.
    values, aggregates, changes = {"result": "id"}, {"shown": "min(if(old, null, result))"}, []
    for i, measure in enumerate(measures):
        values[f"score_{i}"] = measure.with_errors_as_failures().value
        aggregates[f"before_{i}"] = f"avg(if(old, score_{i}, null))"
        aggregates[f"after_{i}"] = f"avg(if(old, null, score_{i}))"
        changes.append(change_sql(f"before_{i}", f"after_{i}"))
    scored = f"""select candidate, {pairing.units.own_id} as unit, [{", ".join(changes)}] as scores,
            {"cluster" if pairing.units.cluster else "null"} as cluster, traits
        from ({pairing.select(values, aggregates)}) join (
            select id as shown, {_traits(facets)} as traits from rows) using (shown)"""
    scales = [change_scale(measure.scale) for measure in measures]
    read = pairing.rows_for(*measures).with_columns("input", *_label_metrics(pairing.rows))
    with read.scratch(scored, pairing.params) as db:
        splits = _splits(db, facets, scales, pairing.units)
    pairs = zip(contrasts, numbers, strict=True)
    return [(contrast, split) for contrast, key in pairs for split in splits.get(key, ())]


def _traits(facets: Sequence[Facet]) -> str:
    """SQL for a row's list of facets and values, which starts with one for each key."""
    keys = [facet.key for facet in facets if facet.key is not None]
    lists = [
        f"list_transform({facet.values}, lambda v: {{'facet': {i}, 'trait': v::varchar}})"
        for i, facet in enumerate(facets)
        if facet.key is None
    ]
    if keys:
        of_key = "lambda v, i: {'facet': (i - 1)::int, 'trait': v}"
        lists.insert(0, f"list_transform({metadata_list_sql(keys)}, {of_key})")
    return f"flatten([{', '.join(lists)}])"


def _splits(
    db: Connection, facets: Sequence[Facet], scales: Sequence[Scale], units: Units
) -> dict[tuple[int, int], list[_Split]]:
    """Each trait's cases against the others, by the numbers of a candidate and of a score.

    The table `scratch` has a candidate, a unit, a cluster, a list of scores and a list of traits.
    """
    ways = {"shown": replace(units, named=False, certain=True)}
    if units.cluster:
        ways["tested"] = replace(units, named=True, certain=True)
    # A few keys at a time, so that memory does not grow with their number.
    [(size,)] = db.execute("select count(*) from scratch").fetchall()
    step = max(_MOST_TRAITS // max(size * len(scales), 1), 1)
    starts = range(1, sum(facet.key is not None for facet in facets) + 2, step)
    spans = [*(f"{start}:{start + step - 1}" for start in starts[:-1]), f"{starts[-1]}:"]
    found: dict[tuple[int, int], list[Row]] = defaultdict(list)
    for span in spans:
        sql = _splits_sql(f"traits[{span}]", ways)
        for row in relation(db, sql).to_arrow_table().to_pylist():
            found[row["candidate"], row["measure"]].append(row)

    def distinct(rows: list[Row], scale: Scale) -> list[_Split]:
        splits: dict[tuple[int, float], _Split] = {}
        # Keyed so as to drop those that only give the same cases another name.
        rows.sort(key=lambda row: (-row["size"], not facets[row["facet"]].is_label))
        for row in rows[:MOST_SLICES]:
            both = [_part_and_rest(row, way, scale, weighing) for way, weighing in ways.items()]
            split = _Split(facets[row["facet"]], row["trait"], *both[0], tested=both[-1])
            splits.setdefault((row["mark"], round(split.part.mean, 9)), split)
        return list(splits.values())

    return {key: distinct(rows, scales[key[1]]) for key, rows in found.items()}


def _splits_sql(traits: str, ways: Mapping[str, Units]) -> str:
    """SQL for the sums of the largest slices, by each way of weighing clusters."""
    test = "candidate, measure"
    members = f"members join units using ({test}, unit)"
    if "tested" not in ways:
        wanted = "count(*) as size, bit_xor(unit) as mark"
        parts = {
            "shown": struct({"part": struct(moments("own")), "taken": struct(moments("overall"))})
        }
        wholes = f"""select {test}, count(*) as cases, {struct(moments("overall"))} as shown_whole
            from units group by all"""
    else:
        clusters = f"""select {test}, cluster, {select_list(totals("overall", "all"))}
            from units group by all"""
        inside = select_list(totals("own", "own") | totals("overall", "in"))
        outside = ", ".join(
            f"if(all_n > in_n, all_{name} - in_{name}, null) as out_{name}"
            for name in ("n", "total", "squares")
        )
        members = f"""(select *, {outside} from (
            select {test}, facet, trait, cluster, bit_xor(unit) as marks, {inside} from {members}
            group by all) join ({clusters}) using ({test}, cluster))"""
        wanted = "sum(own_n)::bigint as size, bit_xor(marks) as mark"
        names = {"part": "own", "taken": "all", "returned": "out"}
        parts, of_all = {}, {"cases": "sum(all_n)::bigint"}
        for way, weighing in ways.items():
            sums = {part: struct(weighing.sums(name, "false")) for part, name in names.items()}
            parts[way], of_all[f"{way}_whole"] = struct(sums), sums["taken"]
        wholes = f"select {test}, {select_list(of_all)} from ({clusters}) group by all"
    return f"""with scored as not materialized (
            from (
                select candidate, unit, cluster, {traits} as traits, unnest(scores) as score,
                    unnest(range(len(scores))) as measure
                from scratch
            ) where score is not null
        ), units as materialized (
            select {test}, unit, coalesce(min(cluster), unit) as cluster, avg(score) as overall
            from scored group by {test}, unit
        ), members as (
            select {test}, t.facet, t.trait, unit, avg(score) as own
            from (select {test}, unit, score, unnest(traits) as t from scored) group by all
        )
        from (
            select {test}, facet, trait, {wanted}, {select_list(parts)}
            from {members} group by {test}, facet, trait
        ) join ({wholes}) using ({test})
        where size between {SMALLEST} and cases - 2
        qualify row_number() over (partition by {test} order by size desc, facet, trait)
            <= {MOST_SLICES}
        order by size desc, facet, trait"""


def _part_and_rest(row: Row, way: str, scale: Scale, units: Units) -> tuple[Sample, Sample]:
    """The rest is the whole less the slice or, with clusters, less what it takes of each."""
    sums, whole = row[way], row[f"{way}_whole"]
    part, taken = sums["part"], sums["taken"]
    if not units.cluster:
        rest = units.sample(whole, scale).minus(units.sample(taken, scale))
    else:
        left = {n: whole[n] - taken[n] + (sums["returned"][n] or 0) for n in Sums._fields}
        rest = units.sample(left, scale)
    return units.sample(part, scale), rest


def _slice(rows: Selection, split: _Split, numbers: Mapping[str, Any]) -> Slice:
    if split.part.clusters:
        numbers = {**numbers, "clusters": split.part.clusters.count}
    return Slice(split.facet.name(split.value), split.facet.narrow(rows, split.value), numbers)
