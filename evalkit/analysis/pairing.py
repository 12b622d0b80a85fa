"""Putting each case of a candidate beside the same case of the baseline, inside DuckDB."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import pandas as pd
import pyarrow as pa

from evalkit.analysis.columns import key_columns, select_list, struct
from evalkit.analysis.measures import Measure, with_measures
from evalkit.analysis.sides import Side, strata
from evalkit.analysis.units import Units, moments, totals
from evalkit.stats.estimate import ROUNDING, Sample, Scale
from evalkit.stats.signs import MOST_LISTED, Changes
from evalkit.store.encoding import decode_columns
from evalkit.store.engine import Connection, relation
from evalkit.store.selection import Selection


@dataclass(frozen=True)
class Pairing:
    """How to pair results: on the case, and on the model or prompt where a side has several.

    Attributes:
        rows: The results.
        sides: The baseline, then the candidates. A candidate's number is its place here.
        units: The cases or clusters.
    """

    rows: Selection
    sides: Sequence[Side]
    units: Units

    @property
    def params(self) -> dict[str, Any]:
        """The values that `select` binds."""
        return {
            f"side_{i}_{j}": value
            for i, side in enumerate(self.sides)
            for j, value in enumerate(side.key)
        }

    def rows_for(self, *measures: Measure) -> Selection:
        """The rows on which to run a `select` of these measures."""
        read = (*self.sides[0].values, *self.units.columns)
        return with_measures(self.rows, *measures).with_columns(*read)

    @property
    def strata(self) -> list[list[str]]:
        """For each candidate, the columns that it is paired on besides the case."""
        return [strata(self.rows, self.sides[0], candidate) for candidate in self.sides[1:]]

    def select(self, values: Mapping[str, str], aggregates: Mapping[str, str]) -> str:
        """SQL for a row per candidate, case and stratum.

        Args:
            values: SQL over single results, by alias.
            aggregates: SQL over those aliases and `old`, which marks the baseline's results.
        """
        keys = key_columns(self.rows, list(self.sides[0].values))
        tests = (
            " and ".join(f"{key} is not distinct from $side_{i}_{j}" for j, key in enumerate(keys))
            for i in range(len(self.sides))
        )
        side = f"case {' '.join(f'when {test} then {i}' for i, test in enumerate(tests))} end"
        mixed = sorted({name for names in self.strata for name in names})
        carried = {name: name for name in ("scenario", "case_version", *mixed)} | dict(values)
        if self.units.cluster:
            carried["in_cluster"] = self.units.cluster
        # A baseline's result is used once for each candidate.
        candidate = f"unnest(if(side = 0, range(1, {len(self.sides)}), [side]))"
        spread = f"""(
            select {"1" if len(self.sides) == 2 else candidate} as candidate, side = 0 as old,
                {", ".join(carried)}
            from (
                select {side} as side, {", ".join(carried)}
                from (select {select_list(keys | carried)} from rows)
            ) where side is not null)"""

        stratum = {}
        for name in mixed:
            users = [i for i, names in enumerate(self.strata, start=1) if name in names]
            stratum[f"stratum_{name}"] = f"if(candidate in {users}, {name}, null)"
        kept = {name: name for name in ("old", *values)} | stratum
        if self.units.cluster:
            kept["in_cluster"] = "in_cluster"
            aggregates = {**aggregates, "cluster": "min(in_cluster)"}
        cases = Units(cases=True, mixed_versions=self.units.mixed_versions)
        source = cases.select({"candidate": "candidate"}, kept, spread)
        group = ", ".join(["candidate", "scenario", "content", *stratum])
        return f"select {group}, {select_list(aggregates)} from ({source}) group by {group}"

    def corrected(self) -> dict[int, list[str]]:
        """For each candidate, the baseline's cases that it ran with another expected answer."""
        values = {
            "question": "hash(input, context, goal)",
            "answer": "nullif(hash(expected, expected_tool_calls), hash(null, null))",
            # A case without a name is named by its content, so that a correction renames it.
            "name": "if(input is not null and regexp_full_match(scenario, 'case-[0-9a-f]{16}'), "
            "'', scenario)",
        }
        aggregates = {"has_old": "bool_or(old)", "has_new": "bool_or(not old)"}
        aggregates |= {f"its_{name}": f"min({name})" for name in values}
        found = (
            self.rows_for()
            .with_columns("input")
            .query(
                f"""with alone as materialized (
                from ({self.select(values, aggregates)}) where has_old <> has_new)
            select candidate, list(distinct old.scenario order by old.scenario) as names
            from alone as old join alone as new using (candidate, its_name, its_question)
            where old.has_old and new.has_new and new.its_answer is not null
                and new.its_answer is distinct from old.its_answer
            group by candidate""",
                self.params,
            )
        )
        return {row["candidate"]: row["names"] for row in found.to_pylist()}

    @contextmanager
    def pairs(self, measures: Sequence[Measure]) -> Iterator["Pairs"]:
        """Scan the results once, for every measure."""
        flags = sorted({sql for m in measures for sql in (m.error, m.own_error)})
        values = {f"flag_{i}": sql for i, sql in enumerate(flags)}
        aggregates = {"has_old": "bool_or(old)", "has_new": "bool_or(not old)"}
        for i, measure in enumerate(measures):
            error, own = (f"flag_{flags.index(sql)}" for sql in (measure.error, measure.own_error))
            values[f"value_{i}"] = measure.value
            aggregates[f"own_error_{i}"] = f"bool_or({own})"
            for side, test in (("old", "old"), ("new", "not old")):
                aggregates |= {
                    f"{side}_{i}": f"avg(if({test}, value_{i}, null))",
                    f"{side}_scored_{i}": f"count(if({test}, value_{i}, null))",
                    f"{side}_errors_{i}": f"count(nullif({test} and {error}, false))",
                }
        with self.rows_for(*measures).scratch(self.select(values, aggregates), self.params) as db:
            yield Pairs(db, len(measures), any(self.strata), self.units)


@dataclass(frozen=True)
class Differences:
    """A candidate minus the baseline, on the cases that both scored.

    Attributes:
        rises: How many of the things that `n` counts went up.
        falls: How many went down.
        large_rises: How many cases went up by more than a half, as a pass rate does when fixed.
        large_falls: How many went down by that much.
        uneven: Whether the sides have different numbers of repeats, in more than a few cases.
        changes: Those of the independent cases or clusters.
    """

    sample: Sample
    baseline_mean: float | None
    mean: float | None
    rises: int
    falls: int
    large_rises: int
    large_falls: int
    uneven: bool
    changes: Changes


@dataclass(frozen=True)
class Coverage:
    """What of one measure could not be paired.

    Attributes:
        shared: The cases that both sides ran.
        lacking: The cases that only the baseline ran.
        added: The cases that only the candidate ran.
        unscored: The shared cases for which only the baseline has a value, without an error.
        newly_scored: Those for which only the candidate has one.
        errors: The candidate's results that count as errors.
        baseline_errors: The baseline's.
        baseline_scored: The baseline's results that have a value.
        present: Whether anyone tried to measure a result of either.
        corrected: The cases whose expected answer was corrected, which count nowhere else.
    """

    shared: int = 0
    lacking: int = 0
    added: int = 0
    unscored: int = 0
    newly_scored: int = 0
    errors: int = 0
    baseline_errors: int = 0
    baseline_scored: int = 0
    present: bool = False
    corrected: Sequence[str] = ()

    @property
    def unpaired(self) -> int:
        """The cases that only one side ran, or has a value for without an error on the other."""
        return self.lacking + self.added + self.unscored + self.newly_scored


def change_sql(old: str, new: str) -> str:
    """SQL for a difference, which is zero where it is only rounding."""
    noise = f"{ROUNDING} * greatest(abs({old}), abs({new}))"
    return f"if(abs({new} - {old}) <= {noise}, 0, {new} - {old})"


@dataclass(frozen=True)
class Pairs:
    """Paired cases in a scratch table. Each method gives a list by measure for each candidate."""

    db: Connection
    measures: int
    stratified: bool
    units: Units

    def differences(self) -> dict[int, list[Differences]]:
        """The differences on what both sides scored."""
        return self._differences({i: (f"old_{i}", f"new_{i}") for i in range(self.measures)})

    def with_errors_as(self, candidate: int, index: int, value: float) -> Sample:
        """One measure's differences if each error had this value."""
        old, new = (
            f"""(coalesce({side}_{index} * {side}_scored_{index}, 0)
                + {side}_errors_{index} * '{value}'::double)
                / nullif({side}_scored_{index} + {side}_errors_{index}, 0)"""
            for side in ("old", "new")
        )
        return self._differences({index: (old, new)}, f"candidate = {candidate}")[candidate][
            0
        ].sample

    def spread(self, candidate: int, index: int) -> list[Sample]:
        """The moments of each side's own values."""
        sides = {side: struct(moments(f"{side}_{index}")) for side in ("old", "new")}
        [row] = self._rows(
            f"select {select_list(sides)} from scratch where candidate = {candidate}"
        )
        return [Sample(**row[side]) for side in sides if row[side]["n"]]

    def coverage(self) -> dict[int, list[Coverage]]:
        """The counts of what could not be paired."""

        def cases(test: str) -> str:
            if self.stratified:
                return f"count(distinct if({test}, hash(scenario, content), null))"
            return f"count(nullif({test}, false))"

        def only(side: str, other: str, i: int) -> str:
            blank = f"has_{other} and {other}_scored_{i} + {other}_errors_{i} = 0"
            return cases(f"{side}_scored_{i} > 0 and {blank}")

        wanted = {
            f"measure_{i}": struct(
                {
                    "shared": cases("has_old and has_new"),
                    "lacking": cases("not has_new"),
                    "added": cases("not has_old"),
                    "unscored": only("old", "new", i),
                    "newly_scored": only("new", "old", i),
                    "errors": f"sum(new_errors_{i})::bigint",
                    "baseline_errors": f"sum(old_errors_{i})::bigint",
                    "baseline_scored": f"sum(old_scored_{i})::bigint",
                    "present": f"bool_or(own_error_{i} or old_scored_{i} + new_scored_{i} > 0)",
                }
            )
            for i in range(self.measures)
        }
        found = self._rows(f"select candidate, {select_list(wanted)} from scratch group by 1")
        return {row["candidate"]: [Coverage(**row[name]) for name in wanted] for row in found}

    def _differences(
        self, values: Mapping[int, tuple[str, str]], where: str = "true"
    ) -> dict[int, list[Differences]]:
        """From SQL for each side's value, by the index of the measure."""
        units, both = self.units, {}
        for i, (old, new) in values.items():
            both[f"before_{i}"] = f"if({new} is not null, {old}, null)"
            both[f"after_{i}"] = f"if({old} is not null, {new}, null)"
            counts = f"old_scored_{i}, new_scored_{i}"
            both[f"uneven_{i}"] = f"(least({counts}) not in (0, greatest({counts})))::int"
        case = ", ".join(["candidate", "scenario", "content", *["cluster"] * bool(units.cluster)])
        cases = f"select {case}, {select_list(both)} from scratch where {where}"
        if self.stratified:
            cases = units.by_case(cases, ["candidate"], {name: f"avg({name})" for name in both})
        changes = {f"change_{i}": change_sql(f"before_{i}", f"after_{i}") for i in values}
        cases = f"select *, {select_list(changes)} from ({cases})"

        def of_cases(i: int) -> dict[str, str]:
            change = f"change_{i}"
            return {
                **moments(change),
                **_means(i),
                "partial": f"bool_or(abs({change}) not in (0, 1))",
                "large_rises": f"count(nullif({change} > 0.5, false))",
                "large_falls": f"count(nullif({change} < -0.5, false))",
                "uneven": f"count(nullif(uneven_{i} > 0, false)) > count({change}) / 20",
                **_signs(change),
            }

        found = self._by_candidate({i: of_cases(i) for i in values}, cases)
        if units.cluster:
            for candidate, more in self._of_clusters(list(values), cases).items():
                found[candidate] = [a | b for a, b in zip(found[candidate], more, strict=True)]
        return {
            number: [_differences(each, units) for each in row] for number, row in found.items()
        }

    def _of_clusters(self, indexes: Sequence[int], cases: str) -> dict[int, list[dict[str, Any]]]:
        """What is to be counted over clusters rather than cases."""
        units, wanted = self.units, {}
        each: dict[str, str] = {}
        for i in indexes:
            change = f"change_{i}"
            each |= totals(change, change)
            each[f"size_{i}"] = f"sum(abs({change}))"
            each |= {name: f"avg({name})" for name in (f"before_{i}", f"after_{i}")}
            # Changes that cancel leave a rounding error, which is no rise or fall.
            total = f"if(abs({change}_total) <= {ROUNDING} * size_{i}, 0, {change}_total)"
            each[f"net_{i}"] = f"{total} / {change}_n" if units.named else total
            wanted[i] = units.sums(change, alone="false")
            wanted[i] |= {f"cluster_{name}": sql for name, sql in _signs(f"net_{i}").items()}
            wanted[i] |= _means(i) if units.named else {}
        clusters = f"""select candidate, {select_list(each)} from ({cases})
            group by candidate, {units.independent_id}"""
        return self._by_candidate(wanted, clusters)

    def _by_candidate(
        self, parts: Mapping[int, Mapping[str, str]], source: str
    ) -> dict[int, list[dict[str, Any]]]:
        wanted = {f"measure_{i}": struct(each) for i, each in parts.items()}
        found = self._rows(f"select candidate, {select_list(wanted)} from ({source}) group by 1")
        return {row["candidate"]: [row[name] for name in wanted] for row in found}

    def _rows(self, sql: str) -> list[dict[str, Any]]:
        return list(relation(self.db, sql).to_arrow_table().to_pylist())


def _means(index: int) -> dict[str, str]:
    return {"baseline_mean": f"avg(before_{index})", "candidate_mean": f"avg(after_{index})"}


def _signs(change: str) -> dict[str, str]:
    return {
        "rises": f"count(nullif({change} > 0, false))",
        "falls": f"count(nullif({change} < 0, false))",
        "listed": f"min(nullif({change}, 0), {MOST_LISTED})",
    }


def _differences(parts: Mapping[str, Any], units: Units) -> Differences:
    sample = replace(units.sample(parts, Scale("unbounded")), averaged=bool(parts["partial"]))
    of_independent = "cluster_" if units.cluster else ""
    rises, falls, listed = (parts[of_independent + name] for name in ("rises", "falls", "listed"))
    total, squares = sample.n * sample.mean, sample.n * (sample.variance + sample.mean**2)
    if units.cluster:
        total, squares = parts["b"] or 0.0, parts["bb"] or 0.0
    return Differences(
        sample,
        parts["baseline_mean"],
        parts["candidate_mean"],
        rises=rises if units.named else parts["rises"],
        falls=falls if units.named else parts["falls"],
        large_rises=parts["large_rises"],
        large_falls=parts["large_falls"],
        uneven=parts["uneven"],
        changes=Changes(rises, falls, total, squares, listed or ()),
    )


# A "new_error" took the place of a pass, or of a score. Any other is just an "error".
Change = Literal["worse", "new_error", "error", "better", "same"]
CHANGES: tuple[Change, ...] = get_args(Change)
REGRESSIONS: tuple[Change, ...] = ("worse", "new_error")
CHANGE_COLUMNS = (
    *("variant", "scenario", "metric", "change", "baseline_value", "value", "diff", "input"),
    *("expected", "baseline_output", "output", "baseline_reason", "reason", "baseline_id", "id"),
)


def changed_cases(
    pairing: Pairing, measure: Measure, changes: Sequence[Change], limit: int | None
) -> pd.DataFrame:
    """One candidate's cases on one measure: the worse first, and the largest changes first.

    With repeats, the values are the cases' means, and the outputs are the pair of repeats that
    shows the change best.
    """
    order = f"list_position({list(CHANGES)}, change), abs(diff) desc, scenario"
    page = f"""select scenario, change, baseline_value, value, diff, baseline_id, result as new_id
        from ({_cases(pairing, measure)}) where change in {list(changes)}
        order by {order} {"" if limit is None else f"limit {limit:d}"}"""
    found = (
        pairing.rows_for(measure)
        .with_columns("input", "output")
        .query(
            f"""with page as materialized ({page}), texts as materialized (
            select id, input, expected, output, json_fields,
                coalesce(error, {measure.reason}) as reason
            from rows where id in (select unnest([baseline_id, new_id]) from page)
        )
        select scenario, change, baseline_value, value, diff, baseline_id, new.id,
            coalesce(new.input, old.input) as input,
            coalesce(new.expected, old.expected) as expected,
            new.output, new.reason, new.json_fields, old.output as baseline_output,
            old.reason as baseline_reason, old.json_fields as baseline_fields
        from page join texts as old on old.id = baseline_id join texts as new on new.id = new_id
        order by {order}""",
            pairing.params,
        )
    )
    frame: pd.DataFrame = found.drop_columns(["json_fields", "baseline_fields"]).to_pandas()
    old = pa.table({"output": found["baseline_output"], "json_fields": found["baseline_fields"]})
    given = decode_columns(found, ["input", "expected", "output"])
    given["baseline_output"] = decode_columns(old, ["output"])["output"]
    for name, values in given.items():
        frame[name] = pd.Series(values, dtype=object)
    return frame


def count_changes(
    pairing: Pairing, measure: Measure, group: str = "''"
) -> dict[str, dict[Change, int]]:
    """How many of one candidate's cases had each change, by SQL that groups their `scenario`."""
    sql = f"""select {group} as name, change, count(*) from ({_cases(pairing, measure)})
        where change is not null group by all"""
    found = pairing.rows_for(measure).query(sql, pairing.params)
    counts: dict[str, dict[Change, int]] = {}
    for name, change, n in zip(*(column.to_pylist() for column in found.columns), strict=True):
        counts.setdefault(name, dict.fromkeys(CHANGES, 0))[change] = n
    return counts


def _cases(pairing: Pairing, measure: Measure) -> str:
    """SQL for each shared case's values and change, and the ids of the results to show."""
    direction = 1 if measure.higher_is_better else -1
    values = {"result": "id", "score": measure.value, "broken": measure.error}
    aggregates: dict[str, str] = {}
    can_fail = measure.scale.kind == "pass_fail" and measure.label is None
    good = f"score = {int(measure.higher_is_better)}" if can_fail else "score is not null"
    for side, test in (("old", "old"), ("new", "not old")):
        merit = f"if({test}, {direction} * score, null)"
        aggregates |= {
            f"{side}_mean": f"avg(if({test}, score, null))",
            f"{side}_best": f"arg_max(result, {merit})",
            f"{side}_worst": f"arg_min(result, {merit})",
            f"{side}_error": f"min(if({test} and broken, result, null))",
            f"{side}_good": f"avg(if({test}, coalesce({good}, false)::int, null))",
        }
    gain = f"{direction} * (new_mean - old_mean)"
    either = "coalesce({0}_error, {0}_best)"
    cases = f"""select scenario,
            avg(if(new_mean is not null, old_mean, null)) as before,
            avg(if(old_mean is not null, new_mean, null)) as after,
            arg_min([old_best, new_worst], {gain}) as largest_loss,
            arg_max([old_worst, new_best], {gain}) as largest_gain,
            min([old_best, new_error]) filter (new_error is not null and new_good < old_good)
                as crash,
            avg(old_mean) as old_alone, avg(new_mean) as new_alone,
            min({either.format("old")}) as old_any, min({either.format("new")}) as new_any
        from ({pairing.select(values, aggregates)}) group by scenario, content"""
    return f"""select scenario, {change_sql("before", "after")} as diff,
            coalesce(before, old_alone) as baseline_value, coalesce(after, new_alone) as value,
            case when {direction} * diff < 0 then 'worse' when crash is not null then 'new_error'
                when diff <> 0 then 'better' when diff = 0 then 'same'
                when old_any is not null and new_any is not null then 'error' end as change,
            if(change = 'worse', largest_loss, coalesce(crash, largest_gain)) as shown,
            coalesce(shown[1], old_any) as baseline_id, coalesce(shown[2], new_any) as result
        from ({cases})"""
