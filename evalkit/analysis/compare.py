"""Comparing variants with a baseline: which variants, on which measures, and the verdicts."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import pandas as pd
import pyarrow as pa

from evalkit.analysis.columns import has_cases, key_columns, require_name, select_list, trimmed
from evalkit.analysis.contrasts import Contrast, contrasts
from evalkit.analysis.evaluator_changes import require_consistent
from evalkit.analysis.groups import (
    IDENTITY,
    SETUP,
    VARIANT,
    Cell,
    grouped,
    split_unlike,
    survey,
    usual_columns,
    varying,
)
from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import (
    Measure,
    choices,
    describe_measures,
    either,
    label_shares,
    listed,
    measure_of,
    measures_of,
)
from evalkit.analysis.pairing import (
    CHANGE_COLUMNS,
    CHANGES,
    Change,
    Pairing,
    changed_cases,
    count_all_changes,
    with_texts,
)
from evalkit.analysis.provenance import Provenance, provenance
from evalkit.analysis.repeats import Observed, observed
from evalkit.analysis.sides import (
    UNNAMED,
    Side,
    every_side,
    find,
    refuse_too_many_sides,
    require_alike,
)
from evalkit.analysis.tallies import tally
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.stats.verdicts import Decision, decide_together
from evalkit.store.filters import Expression
from evalkit.store.selection import Selection
from evalkit.store.sql import literal

PREVIOUS = "previous"
_BUILDS = (["execution"], ["run"])
_COLUMNS = {
    **{"variant": "str", "metric": "str", "n": "int64"},
    **dict.fromkeys(("baseline_mean", "mean", "diff", "low", "high", "p"), "float64"),
    **{"wins": "Int64", "losses": "Int64", "paired": "bool", "unpaired": "int64"},
    **{"errors": "int64", "verdict": "str", "higher_is_better": "bool"},
    **{"baseline_n": "int64", "baseline_errors": "int64"},
}


@dataclass(frozen=True, repr=False, eq=False)
class Evidence:
    """What `compare` found: the data behind `ek.Comparison`, the explorer and the report.

    Attributes:
        pairing: The rows and the variants.
        by: The columns that tell the variants apart.
        contrasts: The evidence, in the order of the table's rows.
        runs: What the runs behind the results recorded.
        notes: What else differs between the variants.
        asked: Whether the metrics were named, so that each must have been compared.
        include_errors: Whether the cost and time of failed calls counted.
        cluster: The column whose rows were averaged into one unit.
        rivals: How many more variants the ones that were compared may have been picked from.
        given: The rows as they were given: one selection, or the baseline's and the candidate's.
    """

    pairing: Pairing
    by: list[str]
    contrasts: Sequence[Contrast]
    runs: Provenance
    notes: Sequence[str]
    asked: bool
    include_errors: bool
    cluster: str | None
    rivals: int
    given: tuple[Selection, ...]

    @property
    def rows(self) -> Selection:
        """The rows that were compared."""
        return self.pairing.rows

    @property
    def baseline(self) -> str | None:
        """The baseline's label; None if there are no rows."""
        return self.pairing.sides[0].label if self.pairing.sides else None

    @property
    def variants(self) -> list[str]:
        """The candidates' labels."""
        return [side.label for side in self.pairing.sides[1:]]

    @property
    def keys(self) -> dict[str, dict[str, Any]]:
        """The values of the `by` columns for each label, the baseline's first."""
        return {side.label: dict(side.values) for side in self.pairing.sides}

    @property
    def measures(self) -> dict[str, Measure]:
        """How each metric was measured."""
        return {contrast.metric: contrast.measure for contrast in self.contrasts}

    @property
    def metrics(self) -> list[str]:
        """The metrics' names."""
        return list(self.measures)

    @property
    def level(self) -> float:
        """The level of each interval, which makes the comparison as a whole 95%."""
        return 1 - self._decided[1]

    @property
    def findings(self) -> list[tuple[Contrast, Decision]]:
        """Each row's evidence with its decision."""
        return list(zip(self.contrasts, self._decided[0], strict=True))

    @cached_property
    def _decided(self) -> tuple[list[Decision], float]:
        return decide_together(
            [contrast.estimate for contrast in self.contrasts],
            [contrast.measure.higher_is_better for contrast in self.contrasts],
            unseen=self.rivals * len(self.metrics),
        )

    def df(self) -> pd.DataFrame:
        """A row for each candidate and metric. `diff` is the candidate minus the baseline."""
        records = [_record(*finding) for finding in self.findings]
        columns = {name: [record[name] for record in records] for name in _COLUMNS}
        frame = pd.DataFrame({n: pd.Series(columns[n], dtype=kind) for n, kind in _COLUMNS.items()})
        not_run = {side.label: self.runs.not_run(side.cells) for side in self.pairing.sides}
        if any(not_run.values()):
            frame["not_run"] = frame["variant"].map(not_run)
            frame["baseline_not_run"] = not_run[str(self.baseline)]
        for name, column in _occasional(self).items():
            frame[name] = column
        frame.attrs = {"measures": describe_measures(self.measures.items()), "level": self.level}
        return frame

    def cases(
        self,
        variant: Any = None,
        metric: str | None = None,
        change: Change | tuple[Change, ...] | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> pd.DataFrame:
        """The table behind `Comparison.cases`. A tuple of changes means exactly those."""
        kinds: dict[Any, tuple[Change, ...]] = {None: CHANGES, "error": ("new_error", "error")}
        changes = (
            change if isinstance(change, tuple) else kinds.get(change) or (cast(Change, change),)
        )
        for name in set(changes) - set(CHANGES):
            raise InputError(f"There is no change {name!r}. {suggest(str(name), CHANGES)}")
        offset = whole_number("offset", offset, least=0)
        end = None if limit is None else offset + whole_number("limit", limit, least=0)
        possible, certain = [], [0]
        for contrast in self.select(variant, metric):
            counts = {"worse": contrast.losses, "better": contrast.wins}
            errors = {"new_error": contrast.coverage.errors}
            if contrast.paired and any((counts | errors).get(name, 1) for name in changes):
                possible.append(contrast)
                certain.append(certain[-1] + sum(counts.get(name) or 0 for name in changes))
        if not possible or end == 0:
            return pd.DataFrame(columns=list(CHANGE_COLUMNS))
        # The first few may be known to fill the page.
        chosen = possible if end is None else possible[: bisect_left(certain, end)]
        found = self.changed(chosen, changes, end)
        if end is not None and len(found) < end and len(chosen) < len(possible):
            chosen, found = possible, self.changed(possible, changes, end)
        return self.with_texts(chosen, found.slice(offset))

    def changed(
        self,
        chosen: Sequence[Contrast],
        changes: Sequence[Change],
        limit: int | Sequence[int] | None,
    ) -> pa.Table:
        """`changed_cases` for some paired contrasts, in one query."""
        return changed_cases(*self.together(chosen), changes, limit)

    def with_texts(self, chosen: Sequence[Contrast], changed: pa.Table) -> pd.DataFrame:
        """Any rows of `changed` as rows of `cases`."""
        frame = with_texts(self.rows, self.together(chosen)[1], changed)
        labels = pd.DataFrame(
            {"variant": [c.side.label for c in chosen], "metric": [c.metric for c in chosen]}
        )
        return frame.join(labels, on="place")[list(CHANGE_COLUMNS)]

    def case_counts(self, variant: Any, metric: str) -> dict[Change, int]:
        """How many rows `cases` has for each kind of change."""
        [contrast] = self.select(variant, metric)
        return self.count_cases([contrast])[0] if contrast.paired else dict.fromkeys(CHANGES, 0)

    def count_cases(self, chosen: Sequence[Contrast]) -> list[dict[Change, int]]:
        """`case_counts` for some paired contrasts, in one query."""
        if not chosen:
            return []
        pairing, measures, wanted = self.together(chosen)
        counts = count_all_changes(pairing, measures)
        return [counts.get((*pair, "")) or dict.fromkeys(CHANGES, 0) for pair in wanted]

    def together(
        self, chosen: Sequence[Contrast]
    ) -> tuple[Pairing, list[Measure], list[tuple[int, int]]]:
        """For one query of some contrasts: their sides, their measures, and each one's numbers."""
        sides = {contrast.side.label: contrast.side for contrast in chosen}
        measures = {contrast.metric: contrast.measure for contrast in chosen}
        labels, names = list(sides), list(measures)
        return (
            replace(self.pairing, sides=[self.pairing.sides[0], *sides.values()]),
            list(measures.values()),
            [(labels.index(c.side.label) + 1, names.index(c.metric)) for c in chosen],
        )

    def select(self, variant: Any = None, metric: str | None = None) -> list[Contrast]:
        """The evidence on one candidate, one metric, or both."""
        if metric is not None and metric not in self.metrics:
            require_name(metric)
            raise InputError(f"{metric!r} was not compared. {suggest(metric, self.metrics)}")
        side = find(self.pairing.sides[1:], variant) if variant is not None else None
        return [
            contrast
            for contrast in self.contrasts
            if (side is None or contrast.side is side) and metric in (None, contrast.metric)
        ]

    def pair(self, contrast: Contrast) -> Pairing:
        """The pairing of the baseline with one candidate alone."""
        return replace(self.pairing, sides=[self.pairing.sides[0], contrast.side])


def _record(contrast: Contrast, decision: Decision) -> dict[str, Any]:
    seen, directed = contrast.coverage, contrast.measure.label is None
    return {
        "variant": contrast.side.label,
        "metric": contrast.metric,
        "n": contrast.n,
        "baseline_mean": contrast.baseline_mean,
        "mean": contrast.mean,
        "diff": decision.diff,
        "low": decision.low,
        "high": decision.high,
        "p": decision.p,
        "wins": contrast.wins,
        "losses": contrast.losses,
        "paired": contrast.paired,
        "unpaired": seen.unpaired,
        "errors": seen.errors,
        "verdict": decision.verdict if directed else None,
        "higher_is_better": contrast.measure.higher_is_better,
        "baseline_n": contrast.baseline_n,
        "baseline_errors": seen.baseline_errors,
    }


def _occasional(evidence: Evidence) -> dict[str, "pd.Series[Any]"]:
    """The columns that most tables have no use for."""
    found = evidence.contrasts
    columns: dict[str, pd.Series[Any]] = {}
    if not evidence.pairing.units.named and any(s.clusters for c in found for s in c.samples):
        own = (contrast.samples[-1] for contrast in found)
        columns["clusters"] = pd.Series([s.clusters.count if s.clusters else s.n for s in own])
    for name in ("cut_off", "cached"):
        counts = {side.label: side.total(name) for side in evidence.pairing.sides}
        if found and any(counts.values()):
            columns[name] = pd.Series([counts[contrast.side.label] for contrast in found])
            columns[f"baseline_{name}"] = pd.Series([counts[str(evidence.baseline)]] * len(found))
    if any(contrast.response_rates for contrast in found):
        rates = [contrast.response_rates or (None, None) for contrast in found]
        columns["response_rate"] = pd.Series([new for _, new in rates], dtype=float)
        columns["baseline_response_rate"] = pd.Series([old for old, _ in rates], dtype=float)
    return columns


def compare(
    rows: Selection,
    by: str | Sequence[str] | None = None,
    baseline: Any = None,
    metrics: str | Sequence[str] | None = None,
    *,
    candidates: Any = None,
    include_errors: bool = False,
    cluster: str | None = None,
) -> Evidence:
    """The work behind `Dataset.compare`, which describes the arguments."""
    given, cells = rows, survey(rows, listed(by or ()))
    columns = listed(by) if by else _default_columns(rows, cells, baseline)
    notes: list[str] = []
    asked_for = [baseline, *(candidates if isinstance(candidates, list) else [candidates])]
    if UNNAMED not in asked_for and (strays := _strays(rows, cells, columns)):
        rows, cells = _without(rows, strays), [cell for cell in cells if cell not in strays]
        notes.append(
            f"Left out: {sum(cell.rows for cell in strays):,} of the results, which have no "
            f"{' or '.join(columns)} and were not run like the others."
        )
    runs = provenance(rows, cells)
    sides = present = every_side(cells, columns, runs)
    in_turn = baseline == PREVIOUS and not any(side.is_called(PREVIOUS) for side in present)
    if present:
        sides = _chosen(present, None if in_turn else baseline, candidates)
        if in_turn:
            latest = sides[1:] if candidates is not None else present[-1:]
            sides = [*_previous(rows, present, latest, runs), *latest]
        refuse_too_many_sides(len(sides), columns)
        rows = _narrowed(rows, sides) if len(sides) < len(present) else rows
    notes += [note for side in sides[1:] for note in require_alike(rows, sides[0], side)]
    cells = [cell for side in sides for cell in side.cells]
    counted = observed(rows, columns, cells)
    notes += _left_out(counted, sides)
    pairing = Pairing(counted.rows, sides, Units.of(rows, cells, columns, cluster))

    found: list[Contrast] = []
    for offered in choices(rows, metrics, columns):
        names = evenly_labelled(rows, offered, metrics is not None, notes)
        measures = [m for name in names for m in _measures(pairing, name, include_errors)]
        if len(sides) < 2 or not measures:
            break
        found = contrasts(pairing, measures, runs)
        if metrics is None:
            found = list(filter(_worth_showing, found))
            # A shift in the shares of labels is neither better nor worse, and costs the rest power.
            found = [contrast for contrast in found if contrast.measure.label is None] or found
        if found:
            break
    notes += require_consistent(pairing, found)
    asked = metrics is not None
    rivals = 0 if in_turn or not found else _rivals(present, sides, found)
    return Evidence(
        pairing, columns, found, runs, notes, asked, include_errors, cluster, rivals, (given,)
    )


def compare_datasets(
    baseline: tuple[str | None, Selection],
    candidate: tuple[str | None, Selection],
    metrics: str | Sequence[str] | None = None,
    *,
    include_errors: bool = False,
    cluster: str | None = None,
) -> Evidence:
    """Compare two datasets, each with its name if it has one."""
    old, new = baseline[1], candidate[1]
    if old.store.path != new.store.path or old.stored_table != new.stored_table:
        raise InputError(
            "Two datasets are compared only if both are logs, or both results, of one workspace. "
            "ws.merge(path) brings in another workspace's."
        )
    labels = [name or _label(rows) for name, rows in (baseline, candidate)]
    if labels[0] == labels[1] or not all(labels):
        labels = ["baseline", "candidate"]
    whole = replace(new, conditions=()) if old.table == new.table else new.everything()
    tests = [rows.condition() for rows in (old, new)]
    for place, rows in enumerate((old, new)):
        if rows.table != whole.table:
            tests[place] = f"({tests[place]} and id in (select id from {rows.table}))"
    both = whole.narrow(Expression(" or ".join(tests)))
    sizes = both.query(f"select {', '.join(f'count(nullif({t}, false))' for t in tests)} from rows")
    counts = [column[0].as_py() for column in sizes.columns]
    shared = sum(counts) - both.count()
    if not min(counts) or max(counts) == shared:
        why = "hold the same rows" if min(counts) else f"are {counts[0]:,} and {counts[1]:,} rows"
        raise InputError(f"There is nothing to compare: {' and '.join(labels)} {why}.")
    # A row can be on one side only, so a dataset within another is set against the rest.
    small = int(counts[1] <= counts[0])
    name = f"if({tests[small]}, {literal(labels[small])}, {literal(labels[1 - small])})"
    options: dict[str, Any] = {"include_errors": include_errors, "cluster": cluster}
    found = compare(replace(both, dataset=name), "dataset", labels[0], metrics, **options)
    note = f"{shared:,} rows are in both datasets, and count for {labels[small]} only."
    return replace(found, notes=[*[note] * bool(shared), *found.notes], given=(old, new))


def _label(rows: Selection) -> str:
    """What to call a dataset without a name: its one execution, or a filter that is short."""
    if has_cases(rows):
        names = rows.query("select distinct execution from rows limit 2")[0].to_pylist()
        columns = {getattr(each, "column", None) for each in rows.conditions}
        if len(names) == 1 and columns <= {"run", "execution"}:
            return str(names[0])
    words = rows.describe()
    return words if len(words) <= 40 else ""


def _previous(
    rows: Selection, present: Sequence[Side], latest: Sequence[Side], runs: Provenance
) -> list[Side]:
    """The variant before some others, if there is one: the last finished one with their cases."""
    first = min(place for place, side in enumerate(present) if any(side is s for s in latest))
    earlier = [side for side in present[:first] if side.label != UNNAMED]
    if has_cases(rows) and len(earlier) > 1:
        by = list(present[first].values)
        keys = key_columns(rows, by)
        theirs = " and ".join(f"{key} is not distinct from ${key}" for key in keys)
        found = rows.with_columns(*by).query(
            f"""with cases as (select {select_list(keys)}, scenario from rows)
            select distinct {", ".join(keys)} from cases
            where scenario in (select scenario from cases where {theirs})""",
            dict(zip(keys, present[first].key, strict=True)),
        )
        sharing = {tuple(row.values()) for row in found.to_pylist()}
        earlier = [side for side in earlier if side.key in sharing] or earlier
    return ([side for side in earlier if not runs.not_run(side.cells)] or earlier)[-1:]


def _rivals(present: Sequence[Side], sides: Sequence[Side], found: Sequence[Contrast]) -> int:
    """How many more comparisons these stand for, since variants may be picked for their scores."""
    baseline, *candidates = sides
    others = len(present) - len(sides)
    if list(baseline.values) in _BUILDS and candidates[-1] is present[-1] and len(candidates) == 1:
        return 0  # The newest build is compared because it is the newest.
    # A baseline that leads, and is not simply the oldest, may be the pick of every pair.
    behind: dict[str, bool] = {}
    for contrast in found:
        gain = (contrast.estimate.value or 0) * (1 if contrast.measure.higher_is_better else -1)
        behind[contrast.metric] = behind.get(contrast.metric, True) and gain <= 0
    if baseline is not present[0] and any(behind.values()):
        return len(present) * (len(present) - 1) // 2 - len(candidates)
    return others


def _left_out(counted: Observed, sides: Sequence[Side]) -> list[str]:
    reasons = {
        "replay an answer that is counted already": counted.replays,
        "are further tries that cases got for doing badly": counted.retries,
    }
    return [
        f"Left out: {counts[side.key]:,} results of {side.label} that {reason}."
        for reason, counts in reasons.items()
        for side in sides
        if counts[side.key]
    ]


def _worth_showing(contrast: Contrast) -> bool:
    if contrast.measure.sampled:
        return contrast.estimate.value is not None
    return contrast.coverage.present


def _default_columns(rows: Selection, cells: Sequence[Cell], baseline: Any) -> list[str]:
    by = varying(rows, cells)
    if not has_cases(rows):
        providers = {cell.values.get("provider") for cell in cells}
        if by := by or (["provider"] if len(providers) > 1 else usual_columns(rows)):
            return by
        raise InputError(
            f'Say what to compare these {rows.table} by, as in compare(by="week") or a key of '
            "their metadata."
        )
    if baseline == PREVIOUS and not any(PREVIOUS in cell.key(VARIANT) for cell in cells):
        return ["run" if rows.table == "history" else "execution"]
    # In a grid of models and prompts, a prompt's name as the baseline asks about the prompts.
    for name in by:
        matching = [cell for cell in cells if baseline and cell.values[name] == baseline]
        if len(grouped(matching, by)) > 1:
            return [name]
    # With nothing to compare, the message should speak of the column that the baseline is from.
    named = [n for n in SETUP if baseline and any(c.values[n] == baseline for c in cells)]
    return split_unlike(cells, by) or named[:1] or ["execution"]


def _strays(rows: Selection, cells: Sequence[Cell], by: Sequence[str]) -> list[Cell]:
    """The cells, such as a target's, that have no prompt or model to compare and no counterpart."""
    if not has_cases(rows) or not set(by) <= set(SETUP):
        return []
    others = [name for name in SETUP if name not in by]
    groups = grouped(cells, by)
    unnamed = groups.pop((None,) * len(by), [])
    setups = {cell.key(others) for group in groups.values() for cell in group}
    if setups <= {cell.key(others) for cell in unnamed}:
        return [cell for cell in unnamed if setups and cell.key(others) not in setups]
    return unnamed


def _without(rows: Selection, strays: Sequence[Cell]) -> Selection:
    def test(name: str, value: str | None) -> str:
        return f"{name} is not distinct from {'null' if value is None else literal(value)}"

    setups = grouped(strays, SETUP)
    tests = (" and ".join(map(test, SETUP, setup)) for setup in setups)
    return rows.where(f"not ({' or '.join(tests)})")


def _chosen(sides: Sequence[Side], baseline: Any, candidates: Any) -> list[Side]:
    """The baseline, then the candidates."""
    others = sides
    if candidates is not None:
        names = candidates if isinstance(candidates, list) else [candidates]
        others = list({side.label: side for side in (find(sides, n) for n in names)}.values())
    if baseline is not None:
        first = find(sides, baseline)
    else:
        first = next((side for side in sides if side not in others), sides[0])
    return [first, *(side for side in others if side is not first)]


def _narrowed(rows: Selection, sides: Sequence[Side]) -> Selection:
    """The rows without those of other variants, whose evaluators must not matter."""
    plain = [name for name in sides[0].values if name in (*IDENTITY, "provider")]
    return rows.matching({name: [side.values[name] for side in sides] for name in plain})


def _measures(pairing: Pairing, name: str, include_errors: bool) -> list[Measure]:
    rows = pairing.rows
    if len(pairing.sides) < 2:
        return measures_of(rows, name, include_errors)
    # Whichever rows were scored, no variant may lead by failing on the others.
    measure = _across_runs(pairing, name) or measure_of(
        rows, name, include_errors, every_failure=True
    )
    if measure.scale.kind != "label":
        return [measure]
    right = f"{trimmed(measure.value)} = {trimmed('expected')}" if has_cases(rows) else "false"
    [found] = (
        rows.with_columns(*measure.columns, "expected")
        .query(f"select count({measure.passed}) as judged, bool_or({right}) as expected from rows")
        .to_pylist()
    )
    if found["judged"]:
        return [measure.as_pass_fail(str(measure.passed))]
    return (
        [replace(measure.as_pass_fail(right), columns=(*measure.columns, "expected"))]
        if found["expected"]
        else label_shares(rows, measure)
    )


def _across_runs(pairing: Pairing, name: str) -> Measure | None:
    """A metric whose evaluator was edited between runs, when the runs are what is compared."""
    by = list(pairing.sides[0].values)
    if "run" not in by or len(ways := measures_of(pairing.rows, name, every_failure=True)) == 1:
        return None
    if len({(way.scale, way.higher_is_better) for way in ways}) > 1:
        raise InputError(
            f"{name!r} changed its kind, scale or direction between these runs, so its values "
            "cannot be compared. Choose other metrics=."
        )
    tallies = tally(pairing.rows, by, ways, pairing.units)
    one_each = all(sum(one.present for one in group) <= 1 for group in tallies.values())
    return either(ways) if one_each else None
