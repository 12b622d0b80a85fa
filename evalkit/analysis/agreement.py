"""How far a judge agrees with people, on the rows that both scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.analysis.columns import has_cases, key_columns, select_list, struct
from evalkit.analysis.groups import Key
from evalkit.analysis.measures import Measure, listed, measure_of, with_measures
from evalkit.analysis.tallies import moments, sample_of
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.stats.agreement import Correlation, cohens_kappa, correlation, krippendorffs_alpha
from evalkit.stats.calibration import calibrated_mean
from evalkit.stats.estimate import PASS_FAIL, Estimate, Sample
from evalkit.stats.means import mean_estimate
from evalkit.store.selection import Selection

_CORRELATIONS: tuple[Correlation, ...] = ("pearson", "spearman", "kendall")
_MOST_LEVELS = 21  # Beyond this a score is continuous, and exact matches mean nothing.
_MOST_LABELS = 1000


@dataclass(frozen=True, repr=False, eq=False)
class RaterStatistics:
    """A judge's metric against people's. A statistic that does not apply is None.

    Attributes:
        judge: The judge's metric.
        humans: The people's metrics.
        n: The rows that the judge and at least one person scored.
        errors: The rows that a person scored and on which the judge failed.
        estimates: Each statistic that applies.
        confusion: Counts, with the person's answer down and the judge's across.
    """

    judge: str
    humans: list[str]
    n: int
    errors: int
    estimates: dict[str, Estimate]
    confusion: pd.DataFrame | None

    def df(self) -> pd.DataFrame:
        """A row for each statistic, with its 95% interval."""
        records = [(name, e.value, *e.interval(), self.n) for name, e in self.estimates.items()]
        frame = pd.DataFrame(records, columns=["statistic", "value", "low", "high", "n"])
        return frame.astype(dict.fromkeys(("value", "low", "high"), float))


def agreement(
    rows: Selection, judge_metric: str, human_metrics: str | Sequence[str]
) -> RaterStatistics:
    """The work behind `Dataset.agreement`."""
    names = listed(human_metrics)
    if not names:
        raise InputError("Name the metric that holds people's scores, as given to ws.label().")
    measures = [measure_of(rows, name) for name in (judge_metric, *names)]
    rows = with_measures(rows, *measures)
    judge, *humans = _on_common_terms(rows, measures)
    scores = ", ".join(
        f"{measure.value} as rater_{i}" for i, measure in enumerate([judge, *humans])
    )
    item = "hash(scenario, case_version, target, model, prompt)" if has_cases(rows) else "hash(id)"
    found = rows.query(f"""select {item} as item, {judge.error} as broken, {scores} from rows
        where coalesce({", ".join(human.value for human in humans)}) is not null""").to_pandas()
    ratings = found.drop(columns=["item", "broken"])
    both = ratings[ratings["rater_0"].notna()]
    if both.empty:
        raise InputError(
            f"No row has both {judge_metric!r} and {' or '.join(map(repr, names))}. Label some of "
            "the scored rows with ws.label()."
        )
    # Repeats of one case by one variant are not independent, and count as one in the intervals.
    share = found["item"][both.index].nunique() / len(both)

    kind = judge.scale.kind
    levels = sorted(set(ratings.stack().dropna()))
    if kind == "label" and len(levels) > _MOST_LABELS:
        raise InputError(f"There are over {_MOST_LABELS:,} different labels: this is free text.")
    estimates: dict[str, Estimate] = {}
    table = None
    if len(humans) == 1 and (kind == "label" or len(levels) <= _MOST_LEVELS):
        table = _confusion(both, levels, kind == "pass_fail")
        table = table.rename_axis(index=names[0], columns=judge_metric)
        matches = Sample(round(share * len(both)), float(np.trace(table) / len(both)))
        estimates["accuracy"] = mean_estimate(matches, PASS_FAIL)
        estimates["kappa"] = cohens_kappa(table.to_numpy(), share)
    if kind == "label":
        ratings = ratings.map({label: code for code, label in enumerate(levels)}.get).astype(float)
    estimates["alpha"] = _alpha(ratings, kind == "label", share)
    if len(humans) > 1:
        estimates["human_alpha"] = _alpha(ratings.iloc[:, 1:], kind == "label", share)
    if kind != "label":
        machine, people = both["rater_0"].to_numpy(), both.iloc[:, 1:].mean(axis=1).to_numpy()
        estimates |= {name: correlation(machine, people, name, share) for name in _CORRELATIONS}
    if any(_ends(human) not in (None, _ends(judge)) and _ends(judge) for human in humans):
        # On different scales, the same number does not mean the same.
        estimates = {n: e for n, e in estimates.items() if n in (*_CORRELATIONS, "human_alpha")}
        table = None
    return RaterStatistics(
        judge_metric, names, len(both), int(found["broken"].sum()), estimates, table
    )


def _ends(measure: Measure) -> tuple[float, float] | None:
    return (measure.scale.low, measure.scale.high) if measure.scale.bounded else None


def _on_common_terms(rows: Selection, measures: Sequence[Measure]) -> list[Measure]:
    """The measures as they are or, if they differ and each says what passes, as pass or fail."""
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


def _confusion(both: pd.DataFrame, levels: list[float | str], flags: bool) -> pd.DataFrame:
    if flags and set(levels) <= {0, 1}:
        both, levels = both.astype(bool), [False, True]
    counts = both.value_counts(["rater_1", "rater_0"]).to_dict()
    cells = [[counts.get((human, judge), 0) for judge in levels] for human in levels]
    return pd.DataFrame(cells, index=levels, columns=levels)


def _alpha(ratings: pd.DataFrame, nominal: bool, share: float) -> Estimate:
    counts = ratings.value_counts(dropna=False).sort_index()
    patterns = counts.index.to_frame().to_numpy(float)
    return krippendorffs_alpha(patterns, counts.to_numpy(), nominal, share)


class Calibrated(NamedTuple):
    """The mean that people would give, and how many units they scored."""

    estimate: Estimate
    labelled: int


def calibrated_means(
    rows: Selection, by: Sequence[str], units: Units, judge: Measure, human: Measure
) -> dict[Key, Calibrated]:
    """Each group's corrected mean, from that group's own labels: a judge may favour a variant."""
    judged = judge.value
    if judge.higher_is_better != human.higher_is_better:
        mirror = judge.scale.low + judge.scale.high if judge.scale.bounded else 0
        judged = f"({mirror} - {judged})"
    values = {
        "human": f"if({judged} is not null, {human.value}, null)",
        "judged": f"if({human.value} is not null, {judged}, null)",
        "anywhere": judged,
    }
    keys = key_columns(rows, by)
    rows = with_measures(rows, judge, human).with_columns(*by, *units.columns)
    source = units.select(keys, values)
    means = select_list({name: f"avg({name})" for name in values})
    for level in units.levels:
        group = ", ".join([*keys, *level])
        source = f"select {group}, {means} from ({source}) group by {group}"
    wanted = {
        "people": struct(moments("human")),
        "machine": struct(moments("judged")),
        "unlabelled": struct(moments("if(human is null, anywhere, null)")),
        "covariance": "coalesce(covar_pop(human, judged), 0)",
    }
    found = rows.query(
        f"select {', '.join([*keys, select_list(wanted)])} from ({source}) group by all"
    )

    calibrated = {}
    for row in found.to_pylist():
        people = sample_of(row["people"], human.scale)
        machine, others = (sample_of(row[name], judge.scale) for name in ("machine", "unlabelled"))
        mean = calibrated_mean(people, machine, row["covariance"], others, human.scale, judge.scale)
        calibrated[tuple(row[key] for key in keys)] = Calibrated(mean, people.n)
    return calibrated
