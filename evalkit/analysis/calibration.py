"""A judge's mean, corrected by the rows that people scored too."""

from collections.abc import Sequence
from typing import NamedTuple

from evalkit.analysis.columns import key_columns, select_list, struct
from evalkit.analysis.grouping import Key
from evalkit.analysis.measures import Measure, with_measures
from evalkit.analysis.tallies import moments, sample_of
from evalkit.analysis.units import Units
from evalkit.stats.calibration import calibrated_mean
from evalkit.stats.estimate import Estimate
from evalkit.store.selection import Selection


class Calibrated(NamedTuple):
    """The mean that people would give, and how many units they scored."""

    estimate: Estimate
    labelled: int


def calibrate(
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
