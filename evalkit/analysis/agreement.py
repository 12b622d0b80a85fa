"""A judge against people: how far they agree, and the judge's mean as people would correct it.

Both allow for labels that were chosen by the judge's verdicts, as when failures are read first,
and for those that a queue chose.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.analysis.columns import has_cases, key_columns, select_list
from evalkit.analysis.groups import SETUP, Key
from evalkit.analysis.label_weights import LabelWeights, usable_labels
from evalkit.analysis.measures import Measure, listed, measure_of, with_measures
from evalkit.analysis.tuning_labels import tuned_on
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.stats.agreement import Correlation, cohens_kappa, correlation, krippendorffs_alpha
from evalkit.stats.calibration import Strata, calibrated_mean, stratified_mean
from evalkit.stats.clusters import Sums, effective
from evalkit.stats.estimate import PASS_FAIL, Estimate, Floats, Integers, Sample
from evalkit.stats.means import cluster_padding, mean_estimate
from evalkit.store import frames
from evalkit.store.labels import ROW_DIGEST, people_labels
from evalkit.store.selection import Selection

RATES = ("caught", "wrongly_failed", "accuracy")
_CORRELATIONS: tuple[Correlation, ...] = ("pearson", "spearman", "kendall")
_MOST_LEVELS = 21  # Beyond this a score is continuous, and exact matches mean nothing.
_MOST_LABELS = 1000
_FEW_UNLABELLED = 0.02  # Scores that no one checked on less of the rows than this change little.
_SPREAD_OVER = 5000


@dataclass(frozen=True, repr=False, eq=False)
class RaterStatistics:
    """What `agreement` found: the data behind `ek.Agreement`.

    Attributes:
        rows: The rows.
        raters: The judge's measure, then the people's.
        n: The rows that the judge and at least one person scored.
        errors: The rows that a person scored and on which the judge failed.
        estimates: Each statistic that can be worked out.
        confusion: Counts, with the person's answer down and the judge's across.
        strata: Where the labelled rows fall among the judge's verdicts.
        used_in_tuning: The labelled rows that are left out because the judge was tuned on them.
        not_queued: Those that are left out because a queue's labels are used, and they are not.
    """

    rows: Selection
    raters: Sequence[Measure]
    n: int
    errors: int
    estimates: dict[str, Estimate]
    confusion: pd.DataFrame | None
    strata: Strata
    used_in_tuning: int
    not_queued: int

    @property
    def judge(self) -> str:
        """The judge's metric."""
        return self.raters[0].name

    @property
    def humans(self) -> list[str]:
        """The people's metrics."""
        return [measure.name for measure in self.raters[1:]]

    def df(self, names: Sequence[str] = ()) -> pd.DataFrame:
        """A row for each statistic with its 95% interval; by default, those that suit the kind."""
        kinds = {measure.scale.kind for measure in self.raters}
        suited = [*RATES[:2], "alpha", *_CORRELATIONS]
        if kinds in ({"pass_fail"}, {"label"}):
            suited = [*RATES, "kappa" if "kappa" in self.estimates else "alpha"]
        shown = [name for name in names or (*suited, "human_alpha") if name in self.estimates]
        records = [
            (n, self.estimates[n].value, *self.estimates[n].interval(), self.n) for n in shown
        ]
        frame = pd.DataFrame(records, columns=["statistic", "value", "low", "high", "n"])
        return frame.astype(dict.fromkeys(("value", "low", "high"), float))

    def disagreements(self) -> pd.DataFrame:
        """The table behind `Agreement.disagreements`."""
        judge, *humans = self.raters

        def gap(human: Measure) -> str:
            if judge.scale.kind == "label":
                return f"({judge.value} <> {human.value})::int"
            return f"abs({_merit(judge, human)} - {_merit(human, judge)})"

        wanted = ("id", "scenario", "input", "expected", "output", "json_fields")
        shown = {name: name for name in wanted if name in self.rows.stored.columns}
        names: dict[str, str] = {}
        for i, rater in enumerate(self.raters):
            is_flag = rater.scale.kind == "pass_fail" and not _is_pooled(self.rows, rater.name)
            as_given = "::boolean" * is_flag
            shown |= {f"rater_{i}": rater.value + as_given, f"reason_{i}": rater.reason}
            names |= {f"rater_{i}": rater.name, f"reason_{i}": f"{rater.name}_reason"}
        widest = f"greatest({', '.join(map(gap, humans))})"
        found = self.rows.with_columns("input").query(f"""select {select_list(shown)} from rows
            where {widest} > 1e-9 order by {widest} desc, id""")
        return frames.to_frame(found).rename(columns=names)


def _merit(measure: Measure, other: Measure) -> str:
    """SQL for a value on a scale that it shares with another measure's."""
    if not (measure.scale.bounded and other.scale.bounded):
        return f"{'' if measure.higher_is_better else '-'}{measure.value}"
    share = f"({measure.value} - {measure.scale.low}) / {measure.scale.span}"
    return f"({share})" if measure.higher_is_better else f"(1 - {share})"


def agreement(
    rows: Selection, judge_metric: str, human_metrics: str | Sequence[str]
) -> RaterStatistics:
    """The work behind `Dataset.agreement`."""
    names = listed(human_metrics)
    if not names:
        raise InputError("Name the metric that holds people's scores, as given to ws.label().")
    measures, units = [measure_of(rows, n) for n in (judge_metric, *names)], Units.of(rows, ())
    rows = with_measures(rows, *measures).with_columns(*units.columns)
    judge, *humans = raters = _on_common_terms(rows, measures)
    item = f"hash(scenario, case_version, {', '.join(SETUP)})" if has_cases(rows) else "hash(id)"
    columns = {f"rater_{i}": measure.value for i, measure in enumerate(raters)}
    columns |= {f"passed_{i}": f"{m.passed or 'null'}::double" for i, m in enumerate(raters)}
    columns |= {"item": item, "cluster": f"coalesce({units.cluster or 'null'}, {item})"}
    found = rows.query(f"""
        select {select_list(columns)}, {judge.error} as broken, {_verdict(judge)} as verdict,
            {ROW_DIGEST} as digest
        from rows where coalesce({", ".join(human.value for human in humans)}) is not null""")
    labelled = found.to_pandas()
    tuned = {digest for name in names for digest in tuned_on(rows, judge, name)}
    is_tuned = labelled["digest"].isin(tuned)
    labelled = labelled[~is_tuned]
    both = labelled[labelled["rater_0"].notna()]
    if both.empty and is_tuned.any():
        raise InputError(
            f"{judge_metric!r} was tuned on all of these labels, so they cannot check it. Label "
            "some other rows."
        )
    if both.empty:
        raise InputError(
            f"No row has both {judge_metric!r} and {' or '.join(map(repr, names))}. Label some of "
            "the scored rows with ws.label()."
        )
    verdicts, scored = _verdict_counts(rows, [], Units(), judge)[()], len(both)
    # Several people's metrics are weighed by the first of them that came from a queue.
    queued = next(filter(None, (LabelWeights.of(rows, name, tuned) for name in names)), None)
    both, draw = usable_labels(queued, both, verdicts["n"].sum() - is_tuned.sum())
    if queued and len(queued.beyond) and queued.chose(both):
        verdicts = _verdict_counts(rows, [], Units(), judge, queued.beyond)[()]
    ratings, kind = labelled.filter(like="rater_"), judge.scale.kind
    is_pooled = len(names) == 1 and _is_pooled(rows, names[0])
    is_split = is_pooled and kind == humans[0].scale.kind == "pass_fail"
    levels = [0.0, 1.0] if is_split else sorted(set(ratings.stack().dropna()))
    if kind == "label" and len(levels) > _MOST_LABELS:
        raise InputError(f"There are over {_MOST_LABELS:,} different labels: this is free text.")
    # On different scales, the same number does not mean the same.
    alike = not any(_ends(human) not in (None, _ends(judge)) and _ends(judge) for human in humans)
    table = None
    if alike and len(humans) == 1 and (kind == "label" or len(levels) <= _MOST_LEVELS):
        counted = both, np.ones(len(both), int)
        counted = _split_votes(*counted, humans[0]) if is_split else counted
        table = _confusion(counted[0], levels, counted[1])
        if kind == "pass_fail" and set(levels) <= {0, 1}:
            table = table.reindex(index=[0, 1], columns=[0, 1], fill_value=0)
            table = table.set_axis([False, True]).set_axis([False, True], axis=1)
        table = table.rename_axis(index=names[0], columns=judge_metric)

    share = _independent_share(both, kind == "label")
    strata = _strata(verdicts, both["verdict"], kind == "label", draw is not None)
    strata = strata.split(draw) if draw else strata

    def statistics(weights: Floats) -> dict[str, Estimate]:
        # Unequal weights tell as much as fewer rows.
        n, independent = len(both), share / (len(both) * float(weights @ weights))
        votes, parts = _split_votes(both, weights, humans[0]) if is_split else (both, weights)
        found = _statistics(votes, parts, levels, n, independent, kind, alike, table is not None)
        return found | ({} if kind == "label" else _correlations(both, weights, independent))

    estimates = _for_all_rows(statistics, strata, kind == "pass_fail")
    if len(humans) > 1:
        people, ones = ratings.iloc[:, 1:], np.ones(len(ratings))
        estimates["human_alpha"] = _alpha(people, levels, kind == "label", ones, share)
    elif is_pooled and (among_people := people_agreement(rows, names[0]))[0]:
        estimates["human_alpha"] = among_people[1]
    errors, left_out = int(labelled["broken"].sum()), (int(is_tuned.sum()), scored - len(both))
    return RaterStatistics(rows, raters, len(both), errors, estimates, table, strata, *left_out)


def people_agreement(rows: Selection, metric: str) -> tuple[int, Estimate]:
    """How many rows several people gave a metric, and Krippendorff's alpha among those labels."""
    if not _is_pooled(rows, metric):
        return 0, Estimate()
    given = people_labels(rows, metric, "value is not null or label is not null").to_pandas()
    if (given := given[given.duplicated("id", keep=False)]).empty:
        return 0, Estimate()
    column = "label" if given["label"].notna().any() else "value"
    # Alpha does not ask who gave which label, so a column for each person would only be sparser.
    given = given.assign(turn=given.groupby("id").cumcount().astype(str))
    ratings = given.pivot(index="id", columns="turn", values=column)
    if len(levels := sorted(set(given[column].dropna()))) > _MOST_LABELS:
        return 0, Estimate()
    return len(ratings), _alpha(ratings, levels, column == "label", np.ones(len(ratings)), 1.0)


def _is_pooled(rows: Selection, metric: str) -> bool:
    column = rows.store.catalog()[rows.stored_table].get(metric)
    return column is not None and column.is_pooled


def _split_votes(both: pd.DataFrame, weights: Any, human: Measure) -> tuple[pd.DataFrame, Any]:
    """The rows, of which each on which people differ counts as true in part and false in part."""
    shares = both["rater_1"].to_numpy(float)
    if np.isin(shares, (0, 1)).all():
        return both, weights
    halves = [
        both.assign(rater_1=value, passed_1=float(value == human.higher_is_better))
        for value in (1.0, 0.0)
    ]
    weights = np.concatenate([weights * shares, weights * (1 - shares)])
    return pd.concat(halves, ignore_index=True)[weights > 0], weights[weights > 0]


def _for_all_rows(
    statistics: Callable[[Floats], dict[str, Estimate]], strata: Strata, two_verdicts: bool
) -> dict[str, Estimate]:
    """Statistics of the labelled rows, each weighed by how many rows it stands for."""
    weights, gap = strata.weights / strata.weights.sum(), strata.unlabelled
    even = np.full(len(weights), 1 / len(weights))
    found = statistics(even if strata.looks_random else weights)
    if strata.looks_random and not two_verdicts:
        return found
    if strata.looks_random and not np.allclose(weights, even):
        # A slight preference for one verdict passes for chance.
        weighed = statistics(weights)
        found = {name: estimate.covering(weighed[name]) for name, estimate in found.items()}
    if gap <= (0 if two_verdicts else _FEW_UNLABELLED):
        return found

    def unknown(name: str, estimate: Estimate) -> Estimate:
        ends = (0.0 if name in RATES else -1.0, 1.0)
        if name == "accuracy":
            low, high = estimate.interval()
            ends = ((low or 0) * (1 - gap), (high or 0) * (1 - gap) + gap)
        return Estimate(estimate.value if strata.looks_random else None, lambda _: ends)

    return {name: unknown(name, estimate) for name, estimate in found.items()}


def _statistics(
    both: pd.DataFrame,
    weights: Floats,
    levels: list[Any],
    n: int,
    share: float,
    kind: str,
    alike: bool,
    tabled: bool,
) -> dict[str, Estimate]:
    """The rates, kappa and alpha of `n` rows, which are weighed by shares that add up to 1."""

    def rate(hits: Any, among: Any) -> Estimate:
        total = float(weights[among].sum())
        mean = min(float(weights[among & hits].sum()) / total, 1.0) if total else 0.0
        return mean_estimate(Sample(max(round(share * n * total), int(total > 0)), mean), PASS_FAIL)

    found: dict[str, Estimate] = {}
    ratings, passed = both.filter(like="rater_"), both.filter(like="passed_")
    if passed["passed_0"].notna().any() and passed.iloc[:, 1:].notna().any(axis=None):
        # Several people go by their majority, and a tie is neither good nor bad.
        votes = passed.iloc[:, 1:].mean(axis=1).where(passed["passed_0"].notna()).to_numpy()
        failed = (passed["passed_0"] == 0).to_numpy()
        found |= {"caught": rate(failed, votes < 0.5), "wrongly_failed": rate(failed, votes > 0.5)}
    if tabled:
        same = (both["rater_0"] == both["rater_1"]).to_numpy()
        found["accuracy"] = rate(same, np.ones(len(both), bool))
        found["kappa"] = cohens_kappa(_confusion(both, levels, n * weights).to_numpy(), share)
    if alike:
        found["alpha"] = _alpha(ratings, levels, kind == "label", n * weights, share)
    return found


def _correlations(both: pd.DataFrame, weights: Floats, share: float) -> dict[str, Estimate]:
    n, ratings = len(both), both.filter(like="rater_")
    picks = np.arange(n)
    if np.ptp(weights) > 1e-12:  # Ranks take no weights, so rows are repeated in proportion.
        size = max(n, _SPREAD_OVER)
        picks = np.searchsorted(np.cumsum(weights), (np.arange(size) + 0.5) / size)
    judged, people = ratings["rater_0"].to_numpy(), ratings.iloc[:, 1:].mean(axis=1).to_numpy()
    return {
        name: correlation(judged[picks], people[picks], name, share * n / len(picks))
        for name in _CORRELATIONS
    }


def _independent_share(both: pd.DataFrame, nominal: bool) -> float:
    """How much the labelled rows tell, as a share of what so many independent ones would.

    Repeats of one case by one variant count as one. A session counts as far as its errors differ.
    """
    judged, people = both["rater_0"], both.filter(like="rater_").iloc[:, 1:]
    errors = people.ne(judged, axis=0).mean(axis=1) if nominal else judged - people.mean(axis=1)
    sample = Sums.of(errors.to_numpy(float), both["cluster"].to_numpy()).sample()
    return min(
        both["item"].nunique(), effective(sample, float(errors.abs().max()) ** 2 / 2).n
    ) / len(both)


def _ends(measure: Measure) -> tuple[float, float] | None:
    return (measure.scale.low, measure.scale.high) if measure.scale.bounded else None


def _on_common_terms(rows: Selection, measures: Sequence[Measure]) -> list[Measure]:
    """The measures as they are or, if they differ and each says what passes, as pass or fail."""
    if whole := next((measure.name for measure in measures if measure.statistic), None):
        raise InputError(f"{whole!r} is of a whole group. Name a metric of single rows.")
    kinds = {measure.scale.kind for measure in measures}
    directions = {measure.higher_is_better for measure in measures}
    if "pass_fail" in kinds and (len(kinds) > 1 or len(directions) > 1):
        counts = ", ".join(f"count({measure.passed or 'null'})" for measure in measures)
        if all(column[0].as_py() for column in rows.query(f"select {counts} from rows").columns):
            return [measure.as_pass_fail(str(measure.passed)) for measure in measures]
    if "label" in kinds and len(kinds) > 1:
        described = ", ".join(f"{measure.name!r} is {measure.scale.kind}" for measure in measures)
        raise InputError(f"Labels can be matched only with labels, but {described}.")
    return list(measures)


def _confusion(both: pd.DataFrame, levels: list[Any], weights: Any) -> pd.DataFrame:
    cells, index = np.zeros((len(levels), len(levels)), weights.dtype), pd.Index(levels)
    np.add.at(
        cells, tuple(index.get_indexer(pd.Index(both[f"rater_{i}"])) for i in (1, 0)), weights
    )
    return pd.DataFrame(cells, index=levels, columns=levels)


def _alpha(
    ratings: pd.DataFrame, levels: list[Any], nominal: bool, weights: Floats, share: float
) -> Estimate:
    if nominal:
        ratings = ratings.map({label: code for code, label in enumerate(levels)}.get).astype(float)
    counts = ratings.assign(weight=weights).groupby(list(ratings), dropna=False)["weight"].sum()
    patterns = counts.index.to_frame().to_numpy(float)
    return krippendorffs_alpha(patterns, counts.to_numpy(), nominal, share)


def _verdict(judge: Measure) -> str:
    """SQL for a judge's value, to three digits, so that millions of scores have few values."""
    value = judge.value
    if judge.scale.kind in ("label", "pass_fail"):
        return value
    return f"if({value} = 0, 0, round({value}, 2 - floor(log10(abs({value})))::int))"


def _verdict_counts(
    rows: Selection,
    by: Sequence[str],
    units: Units,
    judge: Measure,
    without: Integers | None = None,
) -> dict[Key, pd.DataFrame]:
    """For each group and verdict: its rows, what they weigh in a mean, and whether it passes.

    `without` has the digests of rows to leave out.
    """
    keys = key_columns(rows, by)
    values = {"verdict": _verdict(judge), "ok": judge.passed or "null::boolean"}
    source = units.select(keys, values | {"digest": "0" if without is None else ROW_DIGEST})
    unit = ", ".join([*keys, "cluster" if units.named else units.own_id])
    weight = f"1 / count(*) over (partition by {unit})" if units.cases or units.named else "1"
    found = rows.query(f"""
        select {", ".join([*keys, "verdict", "digest"])}, count(*) as n,
            sum(weight)::double as weight, coalesce(bool_or(ok), false) as passed
        from (select *, {weight} as weight from ({source}) where verdict is not null)
        group by all""")
    if without is not None:  # In Arrow, since they may be too many for a query's parameter.
        kept = found.filter(pc.invert(pc.is_in(found["digest"], pa.array(without))))
        found = kept.group_by([*keys, "verdict"]).aggregate(
            [("n", "sum"), ("weight", "sum"), ("passed", "any")]
        )
        found = found.rename_columns({"n_sum": "n", "weight_sum": "weight", "passed_any": "passed"})
    return _by_key(found.sort_by("verdict"), list(keys))


def _by_key(found: Any, keys: Sequence[str]) -> dict[Key, pd.DataFrame]:
    places: dict[Key, list[int]] = {}
    columns = [found[key].to_pylist() for key in keys]
    for place in range(len(found)):
        places.setdefault(tuple(column[place] for column in columns), []).append(place)
    frame = found.to_pandas()
    return {key: frame.iloc[some] for key, some in places.items()}


def _strata(
    counts: pd.DataFrame, labelled: "pd.Series[Any]", nominal: bool = False, is_drawn: bool = False
) -> Strata:
    values, theirs = counts["verdict"].to_numpy(), labelled.to_numpy()
    if nominal:
        values, theirs = np.arange(len(values)), pd.Index(values).get_indexer(pd.Index(theirs))
    rows, weights, passed = (counts[name].to_numpy() for name in ("n", "weight", "passed"))
    return Strata.of(
        values.astype(float), rows, weights, passed, theirs.astype(float), nominal, is_drawn
    )


class Calibrated(NamedTuple):
    """The mean that people would give, and how many cases or rows they scored."""

    estimate: Estimate
    labelled: int
    used_in_tuning: int = 0
    not_queued: int = 0


def calibrated_means(
    rows: Selection,
    by: Sequence[str],
    units: Units,
    judge: Measure,
    human: Measure,
    judged: Mapping[Key, Sample],
    looked: Collection[Key],
) -> dict[Key, Calibrated]:
    """Each group's corrected mean, from that group's own labels: a judge may favour a variant.

    `judged` has the judge's own values in each group. `looked` has the groups whose runs were
    free to stop early.
    """
    if judge.higher_is_better != human.higher_is_better:
        mirror = judge.scale.low + judge.scale.high if judge.scale.bounded else 0
        judge = replace(judge, value=f"({mirror} - {judge.value})")
        judged = {key: replace(one, mean=mirror - one.mean) for key, one in judged.items()}
    keys = key_columns(rows, by)
    rows = with_measures(rows, judge, human).with_columns(*by, *units.columns)
    values = {"human": human.value, "judged": judge.value, "verdict": _verdict(judge)}
    values["digest"] = ROW_DIGEST
    tuned = tuned_on(rows, judge, human.name)
    queued = LabelWeights.of(rows, human.name, tuned)
    found = rows.query(f"""
        select {", ".join([*keys, *values])}, {units.independent_id} as wide,
            {"cluster" if units.named else units.own_id} as unit
        from ({units.select(keys, values)}) where human is not null and judged is not null""")
    verdicts = reached = _verdict_counts(rows, by, units, judge)
    if queued and len(queued.beyond):
        reached = _verdict_counts(rows, by, units, judge, queued.beyond)
    calibrated = dict.fromkeys(judged, Calibrated(Estimate(), 0))
    for key, given_labels in _by_key(found, list(keys)).items():
        labels = given_labels[~given_labels["digest"].isin(tuned)]
        used_in_tuning = len(given_labels) - len(labels)
        if labels.empty:
            calibrated[key] = Calibrated(Estimate(), 0, used_in_tuning)
            continue
        untuned = len(labels)
        labels, draw = usable_labels(queued, labels, verdicts[key]["n"].sum() - used_in_tuning)
        own = reached[key] if queued and queued.chose(labels) else verdicts[key]
        strata = _strata(own, labels["verdict"], is_drawn=draw is not None)
        if own["n"].sum() < verdicts[key]["n"].sum():
            strata = strata.beside(*_rest(verdicts[key], own))
        everywhere = units.averages(judged[key])
        is_unchecked = judge.scale.kind == "pass_fail" and strata.unlabelled
        if strata.looks_random and not is_unchecked and not draw:
            estimate = _from_random_labels(labels, everywhere, judge, human, key in looked)
        else:
            guesses = np.full(len(strata.shares), labels["human"].mean())
            if judge.scale.bounded and human.scale.bounded:
                ends = (judge.scale.low, judge.scale.high), (human.scale.low, human.scale.high)
                guesses = np.interp(strata.judged, *ends)
            given, clusters = labels["human"].to_numpy(), labels["wide"].to_numpy()
            n = effective(everywhere, cluster_padding(judge.scale)).n
            estimate = stratified_mean(
                given, clusters, strata, human.scale, guesses, n, draw, key in looked
            )
        left_out = used_in_tuning, untuned - len(labels)
        calibrated[key] = Calibrated(estimate, labels["unit"].nunique(), *left_out)
    return calibrated


def _rest(whole: pd.DataFrame, part: pd.DataFrame) -> tuple[float, float]:
    """The share and the mean verdict of the rows that one of two `_verdict_counts` lacks."""
    weight = whole["weight"].sum() - part["weight"].sum()
    total = whole["weight"] @ whole["verdict"] - part["weight"] @ part["verdict"]
    return float(weight / whole["weight"].sum()), float(total / weight)


def queued_means(
    rows: Selection, by: Sequence[str], units: Units, human: Measure, looked: Collection[Key] = ()
) -> dict[Key, Calibrated]:
    """The mean of people's labels in each group where a queue makes their plain mean wrong.

    That tends to be too low, since a queue asks more often about the judge's failures.
    """
    if not human.sampled or human.statistic or not (queued := LabelWeights.of(rows, human.name)):
        return {}
    keys = key_columns(rows, by)
    rows = with_measures(rows, human).with_columns(*by, *units.columns)
    answered = f"(from rows where not {rows.stored.failed})"
    source = units.select(keys, {"human": human.value, "digest": ROW_DIGEST}, answered)
    group = f"over (partition by {', '.join(keys) or 'true'})"
    found = rows.query(f"""select {", ".join([*keys, "human", "digest"])},
            {units.independent_id} as wide, {"cluster" if units.named else units.own_id} as unit,
            count(*) {group} as size, count(distinct wide) {group} as independent
        from ({source}) qualify human is not null""")
    means = {}
    for key, given in _by_key(found, list(keys)).items():
        labels, draw = queued.usable(given, given["size"].iloc[0])
        if draw or len(labels) < len(given):
            values, one = labels["human"].to_numpy(), np.ones(1)
            strata = Strata(np.zeros(len(labels), np.int64), one, one, False)
            clusters, n = labels["wide"].to_numpy(), labels["independent"].iloc[0]
            estimate = stratified_mean(
                values, clusters, strata, human.scale, one, n, draw, key in looked
            )
            means[key] = Calibrated(estimate, labels["unit"].nunique(), 0, len(given) - len(labels))
    return means


def _from_random_labels(
    labels: pd.DataFrame, everywhere: Sample, judge: Measure, human: Measure, anytime: bool
) -> Estimate:
    cases = labels.groupby("unit").agg({"human": "mean", "judged": "mean", "wide": "min"})
    given, judged = cases["human"].to_numpy(), cases["judged"].to_numpy()
    people = Sample.of(given, averaged=not np.isin(given, (0, 1)).all())
    people = replace(people, clusters=Sums.of(given, cases["wide"].to_numpy()).sample().clusters)
    machine = Sample.of(judged)
    others = everywhere.minus(machine) if everywhere.n > machine.n else Sample(0)
    others = replace(others, clusters=everywhere.clusters if others.n else None)
    covariance = float(np.mean((given - people.mean) * (judged - machine.mean)))
    return calibrated_mean(people, machine, covariance, others, human.scale, judge.scale, anytime)
