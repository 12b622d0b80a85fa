"""A table of means with intervals, a row for each group and metric."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from evalkit.analysis import statistics
from evalkit.analysis.agreement import Calibrated, calibrated_means, queued_means
from evalkit.analysis.columns import has_cases, key_columns, select_list
from evalkit.analysis.groups import CASE, Cell, Key, case_sets, grouped, grouping, usual_columns
from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import (
    Measure,
    choices,
    describe_measures,
    label_shares,
    listed,
    main_metric,
    measure_of,
    measures_of,
)
from evalkit.analysis.provenance import Provenance, provenance
from evalkit.analysis.repeats import observed
from evalkit.analysis.tallies import PERCENTILES, Tally, tally
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.stats.estimate import ALPHA, Estimate
from evalkit.stats.means import mean_estimate
from evalkit.store.filters import Match
from evalkit.store.selection import Selection

_ALWAYS = ("metric", "n", "mean", "low", "high", "pass_rate", "missing", "errors")
_ORDER = (
    *("metric", "evaluator", "label", "n", "clusters", "mean", "low", "high", *PERCENTILES),
    *("pass_rate", "response_rate", "missing", "errors", "cut_off", "not_run"),
    *("replays", "retries", "labelled", "used_in_tuning", "not_queued", "uncalibrated"),
)
_TYPES = {
    **dict.fromkeys(("mean", "low", "high", "pass_rate", "uncalibrated", *PERCENTILES), "float64"),
    "response_rate": "float64",
    **dict.fromkeys(("labelled", "used_in_tuning", "not_queued"), "Int64"),
}
# Counts that get a column only if one is not 0.
_IF_ANY = ("cut_off", "replays", "retries", "used_in_tuning", "not_queued")


def summarize(
    rows: Selection,
    by: str | Sequence[str] | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    include_errors: bool = False,
    cluster: str | None = None,
    calibrate: Mapping[str, str] | None = None,
    percentiles: bool = False,
    simultaneous: bool = False,
    errors_fail: bool = False,
    reported: Sequence[str] = (),
) -> pd.DataFrame:
    """The table behind `Dataset.summary`, which describes the arguments.

    With `errors_fail`, a pass/fail metric's mean and interval count each error as a failure.
    `reported` names columns to show beside the stored metrics, if no `metrics` are given.
    The table's `attrs` hold the grouping columns under "by", and each metric's kind, scale and
    direction under "measures".
    """
    cells: list[Cell] = []
    if has_cases(rows):
        columns, cells = grouping(rows, by)
    else:
        columns = usual_columns(rows) if by is None else listed(by)
    if clash := next((name for name in columns if name in _ALWAYS), None):
        raise InputError(
            f"A summary has a column {clash!r} of its own. To group by the metadata key of that "
            f"name, write 'metadata.{clash}'."
        )
    humans = _human_measures(rows, calibrate)
    runs = provenance(rows, cells)
    reported = listed([*runs.reported, *reported]) if metrics is None else []
    counted, units = observed(rows, columns, cells), Units.of(rows, cells, columns, cluster)
    rows = counted.rows

    measures: list[Measure] = []
    tallies: dict[Key, list[Tally]] = {}
    for names in choices(rows, metrics, columns, reported):
        measures = _expand(rows, listed([*names, *humans]), include_errors, cells)
        if errors_fail:
            measures = [measure.with_errors_as_failures() for measure in measures]
        tallies = tally(rows, columns, measures, units, percentiles=percentiles)
        if any(one.present for group in tallies.values() for one in group):
            break

    groups = grouped(cells, columns)
    looked = {key for key, own in groups.items() if runs.looked_early(own)}
    alpha = ALPHA / max(1, len(tallies)) if simultaneous else ALPHA
    records: dict[Key, list[Row]] = {key: [] for key in tallies}
    shown: list[tuple[str, Measure]] = []
    for index, measure in enumerate(measures):
        column = {key: group[index] for key, group in tallies.items()}
        asked = metrics is not None or measure.name in reported
        if not asked and not any(one.present for one in column.values()):
            continue
        found = _records(measure, column, groups, runs, units, alpha)
        if measure.statistic:
            evenly_labelled(rows, [measure.name])
            seen = statistics.by_group(rows, columns, units, measure)
            for key, record in found.items():
                record |= _with_interval(
                    statistics.estimate(measure, seen.get(key), key in looked), alpha
                )
        for key, weighed in queued_means(rows, columns, units, measure, looked).items():
            if key in found:
                found[key] |= _calibrated(column[key], weighed, measure, alpha)
                found[key] |= {name: None for name in PERCENTILES if name in found[key]}
        if human := humans.get(measure.name):
            samples = {key: one.sample for key, one in column.items()}
            corrected = calibrated_means(rows, columns, units, measure, human, samples, looked)
            for key in found.keys() & corrected.keys():
                found[key] |= _calibrated(column[key], corrected[key], human, alpha)
        for key, record in found.items():
            left_out = {"replays": counted.replays[key], "retries": counted.retries[key]}
            records[key].append(record | left_out)
        shown.append((measure.name, human or measure))
    return _frame(
        [] if by is None and len(tallies) <= 1 else columns, records, describe_measures(shown)
    )


def _expand(
    rows: Selection, names: Sequence[str], include_errors: bool, cells: Sequence[Cell]
) -> list[Measure]:
    measures = []
    # Where no result failed, there is none to set apart, and each metric is spared a query.
    none_failed = not any(cell.failures for cell in cells)
    for name in names:
        for measure in measures_of(rows, name, include_errors, every_failure=none_failed):
            measures += label_shares(rows, measure) if measure.scale.kind == "label" else [measure]
    return measures


def _human_measures(rows: Selection, calibrate: Mapping[str, str] | None) -> dict[str, Measure]:
    if not isinstance(calibrate, Mapping | None):
        raise InputError(
            'calibrate= maps a judge\'s metric to a person\'s: {"helpful": "human_ok"}.'
        )
    humans = {}
    for judge, human in (calibrate or {}).items():
        humans[judge] = measure_of(rows, human)
        for measure in (humans[judge], *measures_of(rows, judge)):
            if measure.statistic:
                raise InputError(f"Only a mean can be calibrated, and not {measure.name!r}.")
            if measure.scale.kind == "label":
                raise InputError(
                    f"{measure.name!r} holds labels, which have no mean to calibrate. "
                    "dataset.agreement() shows how well they match."
                )
    return humans


def _records(
    measure: Measure,
    tallies: Mapping[Key, Tally],
    groups: Mapping[Key, Sequence[Cell]],
    runs: Provenance,
    units: Units,
    alpha: float,
) -> dict[Key, Row]:
    """One measure's row for each group."""
    plain_rate = measure.scale.kind == "pass_fail" and measure.label is None
    has_rate = plain_rate or any(one.judged for one in tallies.values())
    records = {}
    for key, one in tallies.items():
        if measure.evaluator and not one.present:
            continue  # Another evaluator of this name measured the group.
        cells = groups.get(key, [])
        estimate = mean_estimate(one.sample, measure.scale, runs.looked_early(cells))
        where_they_apply = {
            "evaluator": measure.evaluator,
            "label": measure.label,
            "response_rate": one.response_rate if measure.volunteered else None,
            "not_run": runs.not_run(cells) if runs.unfinished else None,
            **dict(zip(PERCENTILES, one.percentiles or (), strict=False)),
        }
        records[key] = {
            "metric": measure.name,
            "n": units.count(one.sample),
            "clusters": one.sample.clusters.count if one.sample.clusters else one.sample.n,
            **_with_interval(estimate, alpha),
            # A group with nothing but errors has a rate of 0, if the metric has one at all.
            "pass_rate": one.pass_rate if one.judged or (has_rate and not one.scored) else None,
            "missing": one.missing,
            "errors": one.errors,
            "cut_off": one.cut_off,
            **{name: value for name, value in where_they_apply.items() if value is not None},
        }
    return records


def _calibrated(one: Tally, corrected: Calibrated, human: Measure, alpha: float) -> Row:
    # The judge's own pass rate has the very bias that was corrected.
    mean, pass_rate = corrected.estimate.value, None
    if mean is not None and human.scale.kind == "pass_fail":
        passing = mean if human.higher_is_better else 1 - mean
        pass_rate = passing * one.scored / (one.scored + one.errors)
    return _with_interval(corrected.estimate, alpha) | {
        "pass_rate": pass_rate,
        "labelled": corrected.labelled,
        "used_in_tuning": corrected.used_in_tuning,
        "not_queued": corrected.not_queued,
        "uncalibrated": one.sample.mean if one.sample.n else None,
    }


def _with_interval(estimate: Estimate, alpha: float) -> Row:
    low, high = estimate.interval(alpha)
    return {"mean": estimate.value, "low": low, "high": high}


def _frame(
    by: Sequence[str], records: Mapping[Key, Sequence[Row]], measures: Mapping[str, Row]
) -> pd.DataFrame:
    flat = [record for group in records.values() for record in group]
    used = {*_ALWAYS, *(name for record in flat for name in record)}
    used -= {name for name in _IF_ANY if not any(record.get(name) for record in flat)}
    if all(record["clusters"] == record["n"] for record in flat):
        used.discard("clusters")
    names = [name for name in _ORDER if name in used]
    frame = pd.DataFrame(
        {name: pd.Series([row.get(name) for row in flat], dtype=_TYPES.get(name)) for name in names}
    )
    # A metric may well be called `label`, and be grouped by.
    frame = frame.rename(columns={name: f"metric_{name}" for name in by})
    for place, name in enumerate(by):
        frame.insert(place, name, [key[place] for key, group in records.items() for _ in group])
    frame.attrs = {"by": list(by), "measures": measures}
    return frame


_OWN_COLUMNS = ("n", "low", "high", "errors", "not_run", "left_out", "case_set", "frontier")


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
    left_out: dict[Key, int] = {}
    sets: dict[Key, int] = {}
    if has_cases(rows):
        by, cells = grouping(rows, by)
        # A race's variants ran the first cases of one random order, so each mean is of them all.
        # Narrowing to the few that the first to be dropped ran would misjudge the leaders.
        is_race = provenance(rows, cells).one_race(cells)
        if not is_race and len(set((sets := case_sets(rows, by)).values())) > 1:
            rows, left_out = _shared_cases(rows, by)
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
    # Both are in the order of the summary's groups.
    if left_out:
        table["left_out"] = list(left_out.values())
    elif len(set(sets.values())) > 1:
        table["case_set"] = list(sets.values())

    sign = -1 if quality.higher_is_better else 1
    burdens = pd.concat([sign * scores["mean"], costs["mean"], times["mean"]], axis=1)
    # The errors that a pass rate does not already hold must count against a variant here.
    held = scores["errors"] * (quality.scale.kind == "pass_fail")
    tried = table["errors"] + scores["n"].clip(lower=times["n"])
    failing = (table["errors"] - held) / tried.clip(lower=1)
    cases = table["case_set"].to_numpy() if "case_set" in table else np.ones(len(table))
    table["frontier"] = _unbeaten(burdens.dropna(axis=1, how="all"), failing, cases)
    table.attrs = summary.attrs | {"metric": quality.name, "column": column}
    table.attrs["errors_fail"] = bool(held.any())
    return table


def _shared_cases(rows: Selection, by: Sequence[str]) -> tuple[Selection, dict[Key, int]]:
    """The results of the cases that every group ran, if any, and how many more each ran."""
    keys = key_columns(rows, by)
    group = f"hash({', '.join(keys)})"
    found = (
        rows.with_columns(*by)
        .query(f"""
        with ran as (select {select_list(keys | {"item": f"hash({CASE})"})}, id from rows),
        shared as (
            select item from ran group by item
            having count(distinct {group}) = (select count(distinct {group}) from ran))
        select {", ".join(keys)}, list(id) filter (item in (from shared)) as ids,
            count(distinct item) - (select count(*) from shared) as others
        from ran group by {", ".join(keys)} order by {", ".join(keys)}""")
        .to_pylist()
    )
    if not (ids := [each for row in found for each in row["ids"] or ()]):
        return rows, {}
    others = {tuple(row[key] for key in keys): row["others"] for row in found}
    return rows.narrow(Match("id", ids)), others


def _unbeaten(burdens: pd.DataFrame, failing: "pd.Series[float]", cases: Any) -> list[bool]:
    """Whether no row on the same cases is lower in some column and higher in none.

    An unknown value is the highest.
    """
    values, failures = burdens.fillna(np.inf).to_numpy(), failing.to_numpy()
    return [
        not np.isinf(own).all()
        and not np.any(
            (values <= own).all(axis=1)
            & (values < own).any(axis=1)
            & (failures <= bad)
            & (cases == ran)
        )
        for own, bad, ran in zip(values, failures, cases, strict=True)
    ]
