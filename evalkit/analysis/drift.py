"""Reading a metric as a stream of independent units, and saying where it changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.analysis.columns import has_cases
from evalkit.analysis.groups import CASE
from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import (
    ERROR_RATE,
    MOST_LABELS,
    Measure,
    describe_measures,
    listed,
    measures_of,
    with_measures,
)
from evalkit.analysis.topics import is_new, topic_columns
from evalkit.analysis.units import independent_unit
from evalkit.core.errors import InputError
from evalkit.core.stamps import EPOCH
from evalkit.core.values import Names
from evalkit.stats.drift import WARM_UP, shifts
from evalkit.stats.estimate import ALPHA, PASS_FAIL, Floats
from evalkit.store.filters import gt, le
from evalkit.store.selection import Selection
from evalkit.store.sessions import SESSION_OF_LOG
from evalkit.store.topics import NEW
from evalkit.store.views import POSITION

# The rows from which topics were made all have one, but a few later rows fit none even in unchanged
# traffic. So the label `new`, and a topic made of such rows, are drift only above these shares.
_USUAL_MISFITS, _USUAL_NEW_TOPIC = 0.1, 0.03


@dataclass(frozen=True)
class Stream:
    """One measure's independent units, in the order in which they ended.

    Attributes:
        measure: What was measured. For a label, its share.
        totals: The sum of each unit's values.
        sizes: How many values it has.
        starts: The time of its first row, in microseconds; NaN if no row has a time.
        ends: That of its last.
    """

    measure: Measure
    totals: Floats
    sizes: Floats
    starts: Floats
    ends: Floats

    def mean(self, start: int, end: int) -> float:
        """The mean of the rows of some units."""
        return float(self.totals[start:end].sum() / self.sizes[start:end].sum())


@dataclass(frozen=True)
class MetricShift:
    """One change of a stream.

    Attributes:
        stream: The stream.
        since: The place of the first unit since the change before.
        start: That of the first after this change.
        detected: That of the unit which proved it.
        until: That of the first after the next change, or the count of all.
    """

    stream: Stream
    since: int
    start: int
    detected: int
    until: int

    @property
    def started_at(self) -> datetime | None:
        return moment(self.stream.starts[self.start])

    @property
    def detected_at(self) -> datetime | None:
        return moment(self.stream.ends[self.detected])

    @property
    def before(self) -> float:
        return self.stream.mean(self.since, self.start)

    @property
    def after(self) -> float:
        return self.stream.mean(self.start, self.until)


@dataclass(frozen=True)
class MetricShifts:
    """The changes that were found, in the order in which they were, and what was watched.

    Attributes:
        found: The changes.
        streams: Those of the numbers that were watched, and of the labels that moved.
        watched: The names of the metrics that had enough values.
        notes: What could not be watched, and why.
    """

    found: Sequence[MetricShift]
    streams: Sequence[Stream]
    watched: Sequence[str]
    notes: Sequence[str]

    def df(self) -> pd.DataFrame:
        """A row for each change."""
        measures = [shift.stream.measure for shift in self.found]
        columns = {"metric": pd.Series([measure.name for measure in measures], dtype="str")}
        kinds = dict.fromkeys(("started_at", "detected_at"), "datetime64[us, UTC]")
        for name, kind in (kinds | {"before": "float64", "after": "float64"}).items():
            columns[name] = pd.Series([getattr(shift, name) for shift in self.found], dtype=kind)
        for name in ("label", "evaluator"):
            if any(values := [getattr(measure, name) for measure in measures]):
                columns[name] = pd.Series(values)
        frame = pd.DataFrame(columns)
        frame.attrs["measures"] = describe_measures((m.name, m) for m in measures)
        return frame


def moment(microseconds: float) -> datetime | None:
    """One of a stream's times."""
    return None if np.isnan(microseconds) else EPOCH + timedelta(microseconds=int(microseconds))


def measures_or_errors(rows: Selection, name: str) -> list[Measure]:
    """The measures behind a name, which may also be one for the share of rows that failed."""
    means_errors = name in ("error", "errors") and name not in rows.definitions()
    return measures_of(rows, ERROR_RATE if means_errors else name)


def quality_metrics(rows: Selection) -> list[str]:
    """The names of all that can say how a table's rows went."""
    return [ERROR_RATE, *["thumbs_up"] * ("feedback" in rows.stored.columns), *rows.definitions()]


def find_shifts(rows: Selection, metrics: Names = None) -> MetricShifts:
    """What `Dataset.drift` does."""
    names = listed([*quality_metrics(rows), "cost", "duration_ms"] if metrics is None else metrics)
    return _watch(rows, names, asked=metrics is not None)


def _watch(rows: Selection, names: Sequence[str], *, asked: bool) -> MetricShifts:
    """A metric that cannot be watched is refused if it was asked for, and otherwise noted."""
    notes: list[str] = []
    names = evenly_labelled(rows, names, asked, notes)
    measures = [m.with_errors_as_failures() for n in names for m in measures_or_errors(rows, n)]
    if statistic := next((measure for measure in measures if measure.statistic), None):
        raise InputError(f"{statistic.name!r} is of a whole group. Name a metric of single rows.")
    rows = _ended(rows) if rows.table == "sessions" else rows
    found: list[MetricShift] = []
    kept, watched = [], []
    for measure in measures:
        values = _values(rows, measure)
        if len(values) and not values["is_shared"].to_numpy().any():
            cause = (
                f"The executions that have {measure.name} have no case in common, so a change may "
                "be one of cases. Keep some that ran the same ones, with where(execution=[...])."
            )
            if asked:
                raise InputError(cause)
            notes.append(cause)
            continue
        if len(shared := values.filter(values["is_shared"])) < len(values):
            notes.append("Only the cases that every execution has are watched.")
        count, streams = _streams(shared, measure)
        for stream in streams:
            if len(stream.sizes) <= WARM_UP:
                notes.append(
                    f"{measure.name} has only {len(stream.sizes)} independent rows or sessions, "
                    "too few to tell."
                )
                break
            # By the count of metrics, not of those that have values, which more rows could change.
            own = _shifts(rows, stream, ALPHA / len(measures) / count)
            found += own
            kept += [stream] * (bool(own) or stream.measure.label is None)
            watched.append(measure.name)
        if later := _unscored_since(rows, measure, values):
            notes.append(f"Not watched: the latest {later:,} rows, which lack {measure.name}.")
        if not count and asked:
            notes.append(f"No row has {measure.name}.")
    if has_cases(rows):
        notes.append("Results are read an execution at a time. compare() pairs their cases.")
    found.sort(key=lambda shift: (shift.detected_at or EPOCH, -abs(shift.after - shift.before)))
    return MetricShifts(found, kept, list(dict.fromkeys(watched)), list(dict.fromkeys(notes)))


def _unscored_since(rows: Selection, measure: Measure, values: pa.Table) -> int:
    """How many rows have come since the last with a metric, if they are enough to show a change."""
    last = pc.max(values[1]).as_py()
    if last is None or has_cases(rows) or measure.name not in rows.definitions():
        return 0
    later = rows.matching({"created_at": gt(moment(last))}).count()
    return later if later > WARM_UP else 0


def shifts_in(rows: Selection, summary: pd.DataFrame) -> list[MetricShift]:
    """The changes in the metrics of a summary of some rows, as far as they have a time."""
    shown = dict.fromkeys(summary["metric"])
    names = [name for name in shown if not measures_of(rows, name)[0].statistic]
    return [shift for shift in _watch(rows, names, asked=False).found if shift.started_at]


def _ended(sessions: Selection) -> Selection:
    """Those that began long enough ago to be over. The others have only part of their cost yet."""
    logs = Selection(sessions.store, "logs").with_columns("metadata")
    spans = f"""select epoch_us(max(created_at)) as last, last - epoch_us(min(created_at)) as span
        from rows where {SESSION_OF_LOG} is not null group by {SESSION_OF_LOG}"""
    found = logs.query(f"select max(last) - quantile_disc(span, 0.95) from ({spans})")
    latest = found[0][0].as_py()
    return sessions if latest is None else sessions.matching({"created_at": le(moment(latest))})


def _shifts(rows: Selection, stream: Stream, alpha: float) -> list[MetricShift]:
    measure = stream.measure
    found = shifts(stream.totals / stream.sizes, stream.sizes, measure.scale, alpha)
    stretches = list(pairwise([0, *(shift.start for shift in found), len(stream.sizes)]))
    dated = [
        MetricShift(stream, before[0], one.start, one.detected, after[1])
        for one, (before, after) in zip(found, pairwise(stretches), strict=True)
    ]
    if dated and is_new(measure.label or "") and measure.name in topic_columns(rows):
        usual = _USUAL_MISFITS if measure.label == NEW else _USUAL_NEW_TOPIC
        return [shift for shift in dated if max(shift.before, shift.after) > usual]
    return dated


def _values(rows: Selection, measure: Measure) -> pa.Table:
    """Each value, its unit's rank in time, its time, and whether every execution has its case."""
    rows, unit = independent_unit(with_measures(rows, measure).with_columns(POSITION))
    time, place, case, is_shared = "epoch_us(created_at)", POSITION, "", "true"
    if has_cases(rows):
        # Cases are run in the order of their file, which says nothing of time.
        began = "min(coalesce(created_at, stored_at)) over (partition by execution)"
        time, unit = f"epoch_us({began})", f"hash(execution, {unit})"
        place, case = unit, f", hash(execution) as execution_id, hash({CASE}) as case_id"
        is_shared = """count(distinct execution_id) over (partition by case_id)
            = (select count(distinct execution_id) from timed)"""
    # Rows without a time have no place among those with one, but alone they are as they were added.
    return rows.query(f"""with scored as materialized (
            from (select {unit} as unit, {time} as time, {place} as place, {measure.value} as value
                {case} from rows) where value is not null
        ), timed as (from scored where time is not null or (select count(time) from scored) = 0)
        select dense_rank() over (order by last, latest, unit) as unit, time::double, value,
            {is_shared} as is_shared
        from (select *, max(time) over own as last, max(place) over own as latest
            from timed window own as (partition by unit))""")


def _streams(found: pa.Table, measure: Measure) -> tuple[int, Iterator[Stream]]:
    """How many streams `_values` make, and each: one, or one for each of the commonest labels."""
    if not len(found):
        return 0, iter(())
    ranks, times = found[0].to_numpy(), found[1].to_numpy()
    units = np.cumsum(np.bincount(ranks) > 0)[ranks] - 1  # Without the gaps of unshared cases.
    sizes = np.bincount(units).astype(float)
    starts, ends = np.full((2, len(sizes)), np.nan)
    np.fmin.at(starts, units, times)
    np.fmax.at(ends, units, times)

    def stream(own: Measure, values: Floats) -> Stream:
        return Stream(own, np.bincount(units, values).astype(float), sizes, starts, ends)

    if measure.scale.kind != "label":
        return 1, iter([stream(measure, found[2].to_numpy())])
    labels = found[2].combine_chunks().dictionary_encode()
    codes, names = labels.indices.to_numpy(), labels.dictionary.to_pylist()
    counts = np.bincount(codes)
    commonest = sorted(range(len(names)), key=lambda code: (-counts[code], names[code]))
    commonest = commonest[: 2 * MOST_LABELS]
    return len(commonest), (
        stream(replace(measure, scale=PASS_FAIL, label=names[code]), codes == code)
        for code in commonest
    )
