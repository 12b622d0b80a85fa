"""Topics, failure modes and drift, in words and tables."""

import pandas as pd

from evalkit.analysis.drift import MetricShift, MetricShifts
from evalkit.analysis.measures import ERROR_RATE, Measure
from evalkit.analysis.row_groups import RowGroups
from evalkit.display.cards import Card
from evalkit.display.formats import Unit, counted, quantity, shown, unit_of

_MOST_ROWS, _MOST_SHIFTS = 20, 12


def topics_card(groups: RowGroups) -> Card:
    """The largest topics, each with its most typical text."""
    table = _table(groups).assign(example=[next(iter(e), "") for e in groups.df()["examples"]])
    title = f"{counted(len(table), 'topic')} in {counted(groups.grouped, 'row')}"
    return _card(title if len(table) else "No topics", table, groups)


def modes_card(groups: RowGroups) -> Card:
    """The commonest ways of failing, each with where it was read."""
    table = _table(groups).rename(columns={"topic": "failure mode"})
    title = f"{counted(len(table), 'failure mode')} in {counted(groups.grouped, 'failure')}"
    return _card(title if len(table) else "No failures", table, groups)


def _table(groups: RowGroups) -> pd.DataFrame:
    return groups.df().drop(columns=["examples", "new"], errors="ignore")


def _card(title: str, table: pd.DataFrame, groups: RowGroups) -> Card:
    units: dict[str, Unit] = {"low": "percent", "high": "percent"}
    return Card(title, table, notes=groups.notes, units=units, max_rows=_MOST_ROWS)


def heading_of(measure: Measure) -> str:
    """What a stream is called."""
    name = "error rate" if measure.name == ERROR_RATE else measure.name
    name += "" if measure.label is None else f": {measure.label}"
    return name + ("" if measure.evaluator is None else f" by {measure.evaluator}")


def unit_of_measure(measure: Measure) -> Unit:
    """The unit of a stream's means."""
    return unit_of(measure.name, measure.scale.kind)


def levels(shift: MetricShift) -> list[str]:
    """The mean before a change and after it."""
    return [quantity(x, unit_of_measure(shift.stream.measure)) for x in (shift.before, shift.after)]


def shift_sentence(shift: MetricShift) -> str:
    """What moved, by how much, from when, and how soon that was clear."""
    measure, sizes = shift.stream.measure, shift.stream.sizes
    name = heading_of(measure) if measure.label is None else f"The share of {heading_of(measure)}"
    verb, (before, after) = "rose" if shift.after > shift.before else "fell", levels(shift)
    since = (
        shown(shift.started_at) if shift.started_at else f"row {sizes[: shift.start].sum():,.0f}"
    )
    later = counted(int(sizes[shift.start : shift.detected + 1].sum()), "row")
    return f"{name} {verb} from {before} to {after}, from about {since}. It took {later} to tell."


def drift_card(shifts: MetricShifts) -> Card:
    """The newest changes, or that there are none."""
    notes = [*shifts.notes]
    if shifts.watched:
        notes.append(
            f"Watched: {', '.join(shifts.watched)}. Rows that never change raise an alarm at most "
            "5% of the time, however often you look."
        )
    if not shifts.found:
        return Card("No drift found" if shifts.watched else "Too few rows to tell", notes=notes)
    if (earlier := len(shifts.found) - _MOST_SHIFTS) > 0:
        notes.insert(0, f"df() also has {counted(earlier, 'earlier change')}.")
    sentences = list(map(shift_sentence, shifts.found[-_MOST_SHIFTS:]))
    return Card(f"Drift: {counted(len(shifts.found), 'change')}", sentences=sentences, notes=notes)
