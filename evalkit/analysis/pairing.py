"""Putting each case of a candidate beside the same case of the baseline, inside DuckDB."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_args

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.analysis.columns import key_columns, select_list, struct
from evalkit.analysis.measures import Measure, with_measures
from evalkit.analysis.sides import Side, strata
from evalkit.analysis.units import Units, moments, totals
from evalkit.stats.estimate import ROUNDING, Sample, Scale
from evalkit.stats.signs import MOST_LISTED, Changes
from evalkit.store.encoding import decode_columns
from evalkit.store.engine import Connection, relation
from evalkit.store.filters import Match
from evalkit.store.selection import Selection

T = TypeVar("T")
_AT_ONCE = 32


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

    def select(
        self,
        values: Mapping[str, str],
        aggregates: Mapping[str, str],
        by_measure: Sequence[Mapping[str, str]] = (),
    ) -> str:
        """SQL for a row per candidate, case and stratum.

        Args:
            values: SQL over single results, by alias.
            aggregates: SQL over those aliases and `old`, which marks the baseline's results.
            by_measure: More values, under the same aliases for each of some measures. There is then
                a row for each of those too, whose number is `measure`.
        """
        listed = {
            name: f"[{', '.join(each[name] for each in by_measure)}]"
            for name in (by_measure[0] if by_measure else ())
        }
        values = {**values, **listed}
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
        if listed:
            kept |= {name: f"unnest({name})" for name in listed}
            kept["measure"] = f"unnest(range({len(by_measure)}))"
        if self.units.cluster:
            kept["in_cluster"] = "in_cluster"
            aggregates = {**aggregates, "cluster": "min(in_cluster)"}
        cases = Units(cases=True, mixed_versions=self.units.mixed_versions)
        source = cases.select({"candidate": "candidate"}, kept, spread)
        group = ", ".join(
            ["candidate", "scenario", "content", *stratum, *["measure"] * bool(listed)]
        )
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
        return self._in_turns(
            lambda indexes: self._differences({i: (f"old_{i}", f"new_{i}") for i in indexes})
        )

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

        def counts(i: int) -> dict[str, str]:
            return {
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

        found = self._in_turns(
            lambda indexes: self._by_candidate({i: counts(i) for i in indexes}, "from scratch")
        )
        return {number: [Coverage(**each) for each in row] for number, row in found.items()}

    def _in_turns(self, ask: Callable[[range], Mapping[int, list[T]]]) -> dict[int, list[T]]:
        """Ask about a few measures at a time: planning a query takes the square of their number."""
        found: dict[int, list[T]] = {}
        for start in range(0, self.measures, _AT_ONCE):
            for number, some in ask(range(self.measures)[start : start + _AT_ONCE]).items():
                found.setdefault(number, []).extend(some)
        return found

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
    pairing: Pairing,
    measures: Sequence[Measure],
    wanted: Sequence[tuple[int, int]],
    changes: Sequence[Change],
    limit: int | Sequence[int] | None,
) -> pa.Table:
    """Cases without their texts. Within each `place`, the worse first, and the largest changes.

    With repeats, the values are the cases' means, and the ids are of the pair of repeats that shows
    the change best.

    Args:
        pairing: The results.
        measures: What was measured.
        wanted: Pairs of a candidate's number and a measure's. A row's `place` is its pair's here.
        changes: The kinds of change to keep.
        limit: The most rows in all, or the most for each pair.
    """
    order = f"list_position({list(CHANGES)}, change), abs(diff) desc, scenario"
    candidates, numbers = zip(*wanted, strict=True)
    lists = {"candidate": candidates, "measure": numbers, "place": range(len(wanted))}
    share = ""
    if isinstance(limit, Sequence):
        lists["most"] = limit
        share = f"qualify row_number() over (partition by place order by {order}) <= most"
    pairs = select_list({name: f"unnest(${name}s::bigint[])" for name in lists})
    return pairing.rows_for(*measures).query(
        f"""select place, measure, scenario, change, baseline_value, value, diff, baseline_id,
            result as id
        from ({_cases(pairing, measures)}) join (select {pairs}) using (candidate, measure)
        where change in {list(changes)} {share}
        order by place, {order} {f"limit {limit:d}" if isinstance(limit, int) else ""}""",
        pairing.params | {f"{name}s": list(items) for name, items in lists.items()},
    )


def with_texts(rows: Selection, measures: Sequence[Measure], cases: pa.Table) -> pd.DataFrame:
    """Rows of `changed_cases` with both sides' texts. A result is read once for all its metrics."""
    ids = pc.unique(pa.chunked_array([*cases["baseline_id"].chunks, *cases["id"].chunks], "string"))
    reasons = reasons_sql(measures)
    found = (
        with_measures(rows.everything(), *measures)
        .with_columns("input", "output")
        .narrow(Match("id", ids.to_pylist()))
        .query(f"select id, input, expected, output, json_fields, {reasons} as reasons from rows")
    )
    if len(found) < len(ids):  # They have just been deleted.
        cases = cases.filter(
            pc.field("id").isin(found["id"]) & pc.field("baseline_id").isin(found["id"])
        )
    old, new = (pc.index_in(cases[name], found["id"]).to_numpy() for name in ("baseline_id", "id"))
    texts = decode_columns(found, ["input", "expected", "output"])
    all_reasons, numbers = pc.list_flatten(found["reasons"]), cases["measure"].to_numpy()
    for name, own in (("baseline_reason", old), ("reason", new)):
        places = own.astype("int64") * len(measures) + numbers
        cases = cases.append_column(name, all_reasons.take(places))
    frame: pd.DataFrame = cases.to_pandas()
    for name in ("input", "expected"):
        given = texts[name]
        either = [given[a] if given[b] is None else given[b] for a, b in zip(old, new, strict=True)]
        frame[name] = pd.Series(either, dtype=object)
    for name, own in (("baseline_output", old), ("output", new)):
        frame[name] = pd.Series([texts["output"][place] for place in own], dtype=object)
    return frame


def reasons_sql(measures: Sequence[Measure]) -> str:
    """SQL for a list of why a result scored as it did on each measure."""
    return f"[{', '.join(f'coalesce(error, {measure.reason})' for measure in measures)}]"


def count_changes(
    pairing: Pairing, measure: Measure, group: str = "''"
) -> dict[str, dict[Change, int]]:
    """How many of one candidate's cases had each change, by SQL that groups their `scenario`."""
    return {name: n for (_, _, name), n in count_all_changes(pairing, [measure], group).items()}


def count_all_changes(
    pairing: Pairing, measures: Sequence[Measure], group: str = "''"
) -> dict[tuple[int, int, str], dict[Change, int]]:
    """Like `count_changes`, by a candidate's number, a measure's, and the group."""
    sql = f"""select candidate, measure, {group} as name, change, count(*)
        from ({_cases(pairing, measures)}) where change is not null group by all"""
    found = pairing.rows_for(*measures).query(sql, pairing.params)
    counts: dict[tuple[int, int, str], dict[Change, int]] = {}
    for row in zip(*found.to_pydict().values(), strict=True):
        counts.setdefault(row[:3], dict.fromkeys(CHANGES, 0))[row[3]] = row[4]
    return counts


def _cases(pairing: Pairing, measures: Sequence[Measure]) -> str:
    """SQL for each shared case's values and change, and the ids of the results to show."""

    def facts(measure: Measure) -> dict[str, str]:
        can_fail = measure.scale.kind == "pass_fail" and measure.label is None
        return {
            "score": measure.value,
            "broken": measure.error,
            "sense": "1" if measure.higher_is_better else "-1",
            "passing": f"{int(measure.higher_is_better) if can_fail else 'null'}::double",
        }

    aggregates = {"direction": "any_value(sense)"}
    good = "coalesce(score = passing, score is not null)"
    for side, test in (("old", "old"), ("new", "not old")):
        merit = f"if({test}, sense * score, null)"
        aggregates |= {
            f"{side}_mean": f"avg(if({test}, score, null))",
            f"{side}_best": f"arg_max(result, {merit})",
            f"{side}_worst": f"arg_min(result, {merit})",
            f"{side}_error": f"min(if({test} and broken, result, null))",
            f"{side}_good": f"avg(if({test}, {good}::int, null))",
        }
    gain = "direction * (new_mean - old_mean)"
    either = "coalesce({0}_error, {0}_best)"
    paired = pairing.select({"result": "id"}, aggregates, list(map(facts, measures)))
    of_strata = {
        "before": ("avg", "if(new_mean is not null, old_mean, null)"),
        "after": ("avg", "if(old_mean is not null, new_mean, null)"),
        "largest_loss": ("arg_min", "[old_best, new_worst]"),
        "largest_gain": ("arg_max", "[old_worst, new_best]"),
        "crash": (
            "min",
            "if(new_error is not null and new_good < old_good, [old_best, new_error], null)",
        ),
        "old_alone": ("avg", "old_mean"),
        "new_alone": ("avg", "new_mean"),
        "old_any": ("min", either.format("old")),
        "new_any": ("min", either.format("new")),
    }
    # Without strata a case has one row already, and gathering it would double the time.
    is_gathered, columns = any(pairing.strata), {}
    for name, (function, value) in of_strata.items():
        if function.startswith("arg_"):
            alone, gathered = f"if({gain} is null, null, {value})", f"{function}({value}, {gain})"
        else:
            alone, gathered = value, f"{function}({value})"
        columns[name] = gathered if is_gathered else alone
    case = "candidate, measure, direction, scenario"
    cases = f"""select {case}, {select_list(columns)} from ({paired})
        {f"group by {case}, content" * is_gathered}"""
    return f"""select candidate, measure, scenario, {change_sql("before", "after")} as diff,
            coalesce(before, old_alone) as baseline_value, coalesce(after, new_alone) as value,
            case when direction * diff < 0 then 'worse' when crash is not null then 'new_error'
                when diff <> 0 then 'better' when diff = 0 then 'same'
                when old_any is not null and new_any is not null then 'error' end as change,
            if(change = 'worse', largest_loss, coalesce(crash, largest_gain)) as shown,
            coalesce(shown[1], old_any) as baseline_id, coalesce(shown[2], new_any) as result
        from ({cases})"""
