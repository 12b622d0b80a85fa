"""Choosing the rows to label: at random within strata that the judges' verdicts define."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evalkit.analysis.label_weights import sizes_left, stored_digests
from evalkit.analysis.measures import HUMAN, Measure, measure_of, measures_of, with_measures
from evalkit.analysis.provenance import stopped_freely
from evalkit.analysis.units import Units
from evalkit.core.errors import InputError
from evalkit.core.values import to_json
from evalkit.stats.calibration import Strata, stratified_mean
from evalkit.stats.clusters import Sums
from evalkit.stats.estimate import Estimate, Floats, Integers
from evalkit.stats.label_allocation import allocate
from evalkit.stats.means import mean_estimate
from evalkit.store.annotations import refuse_scores
from evalkit.store.filters import Match
from evalkit.store.label_queues import QueueRecord
from evalkit.store.labels import ROW_DIGEST, ids_by_digest, people_labels
from evalkit.store.selection import Selection

MOST_ROWS = 10_000
_MOST_GUIDES, _MOST_STRATA, _MOST_RANGES, _LABELS_PER_STRATUM = 3, 16, 5, 15
_STEPS, _ROWS_AHEAD = 30, 200


def usual_guides(rows: Selection) -> list[str]:
    """The metrics that evaluators gave, apart from classes."""
    return [
        name
        for name, definitions in rows.definitions().items()
        if definitions and all(d.evaluator != HUMAN and d.kind != "label" for d in definitions)
    ]


class LabelSample:
    """The rows of one queue. The same arguments open the same one, whatever rows come later.

    Args:
        rows: The rows to choose from.
        metric: The metric that is to hold the labels.
        size: About how many will be labelled, which limits the number of strata.
        guides: The metrics that define the strata; None for the usual ones.
        seed: Fixes the random order.

    Attributes:
        rows: Those of the rows that have an answer to judge.
    """

    def __init__(
        self, rows: Selection, metric: str, size: int, guides: Sequence[str] | None, seed: int
    ) -> None:
        self.rows, self.metric = rows.where(f"not {rows.stored.failed}"), metric
        refuse_scores(rows.store, rows.stored_table, metric)
        if metric in (guides or ()):
            raise InputError(f"guide= names the judge's metric, and {metric!r} is for the labels.")
        key = hashlib.sha256(to_json([rows.dump(), metric, guides, seed]).encode()).hexdigest()
        self._ids: dict[int, str | None] = {}
        begun = QueueRecord.all(rows.store, key=key)[-1:]
        if begun and self._is_current(begun[0]):
            self.record = begun[0]
        else:
            self.record = self._draw(key, size, guides, seed)

    def grow(self, size: int, chosen: pd.DataFrame) -> None:
        """Choose rows until there are so many, by the labels in `chosen`. It saves nothing."""
        record = self.record
        if size <= len(record.picks) or len(record.picks) == len(record.digests):
            return
        labelled = chosen.dropna(subset="value")
        strata, taken = labelled["stratum"].to_numpy(int), record.taken()
        counts = np.bincount(strata, minlength=len(taken))
        squares = np.zeros(len(taken))
        if len(labelled) and (measure := self.measure()):
            np.add.at(squares, strata, _squared_deviations(labelled, measure))
        starts, new = record.starts, []
        for stratum in allocate(
            np.array(record.sizes), taken, counts, squares, size - len(record.picks)
        ):
            new.append(int(starts[stratum] + taken[stratum]))
            taken[stratum] += 1
        # Shuffled, since rows that came stratum by stratum would give away the judge's verdicts.
        np.random.default_rng([abs(record.seed), len(record.picks)]).shuffle(new)
        record.picks += new

    def save(self) -> None:
        """Record what has been chosen, which must come before its labels."""
        self.record.save(self.rows.store)

    def measure(self) -> Measure | None:
        """The labels as a measure, once there are any."""
        if not self.rows.definitions().get(self.metric):
            return None
        return measure_of(self.selection(), self.metric)

    def selection(self, size: int | None = None) -> Selection:
        """The first rows that were chosen."""
        ids = [row_id for row_id in self._ids_of(self.record, size) if row_id is not None]
        return self.rows.everything().narrow(Match("id", ids))

    def chosen(self, size: int | None = None) -> pd.DataFrame:
        """The `id`, `stratum`, `cluster` and `value` of those that are still there, in order."""
        ids, measure = self._ids_of(self.record, size), self.measure()
        rows = self.selection(size).with_columns(*self._units.columns)
        found = (with_measures(rows, measure) if measure else rows).query(
            f"""select id, {self._units.of_row} as cluster,
            {measure.value if measure else "null::double"} as value from rows"""
        )
        strata = self.record.strata(self.record.picks[:size])
        order = pd.DataFrame({"id": pd.Series(ids, dtype=object), "stratum": strata})
        return order.merge(found.to_pandas().astype({"id": object}).drop_duplicates("id"), on="id")

    def given_by(self, person: str | None) -> dict[str, dict[str, Any]]:
        """One person's labels of the chosen rows, by id."""
        theirs = "labeller is not distinct from $by and (value is not null or label is not null)"
        found = people_labels(self.selection(), self.metric, theirs, {"by": person})
        return {row["id"]: row for row in found.to_pylist()}

    def waiting(self, size: int, most: int, person: str | None) -> list[str]:
        """The ids of `size` rows that a person, or without one anybody, has not labelled.

        It chooses more rows if need be, up to `most` in all, and saves that.
        """
        self.record.catch_up(self.rows.store)
        while True:
            chosen, count = self.chosen(most), len(self.record.picks)
            done = chosen["id"].isin(self.given_by(person)) if person else chosen["value"].notna()
            ids = list(chosen["id"][~done])
            if len(ids) >= size or count >= min(most, len(self.record.digests)):
                self.save()
                return ids[:size]
            self.grow(min(count + size - len(ids), most), chosen)

    def sizes(self) -> Integers:
        """How many rows each stratum still has."""
        if self.selection().count() >= len(self.record.picks):  # Few rows, if any, are gone then.
            return np.array(self.record.sizes)
        return sizes_left(self.record, stored_digests(self.rows))

    def estimate(
        self, labelled: pd.DataFrame, measure: Measure, sizes: Integers | None = None
    ) -> Estimate:
        """The mean of all the queue's rows, from some of `chosen` that have a label."""
        if labelled.empty or measure.scale.kind == "label":
            return Estimate()
        values, clusters = labelled["value"].to_numpy(float), labelled["cluster"].to_numpy()
        if len(sizes := self.sizes() if sizes is None else sizes) == 1:
            return mean_estimate(Sums.of(values, clusters).sample(), measure.scale, self.anytime)
        guesses = np.full(len(sizes), values.mean())
        strata = Strata(labelled["stratum"].to_numpy(), sizes / sizes.sum(), guesses, False)
        n = self.record.independent
        return stratified_mean(
            values, clusters, strata, measure.scale, guesses, n, None, self.anytime
        )

    def progress(self) -> pd.DataFrame:
        """The mean and its interval, as the labels came in."""
        labelled, rows = self.chosen().dropna(subset="value"), []
        if len(labelled) and (measure := self.measure()):
            step, sizes = 10 * -(-len(labelled) // (10 * _STEPS)), self.sizes()
            for count in (*range(step, len(labelled), step), len(labelled)):
                found = self.estimate(labelled.head(count), measure, sizes)
                rows.append((count, found.value, *found.interval()))
        table = pd.DataFrame(rows, columns=["labelled", "mean", "low", "high"], dtype=float)
        return table.astype({"labelled": int})

    @cached_property
    def anytime(self) -> bool:
        """Whether some of the rows are of a run that was free to stop early."""
        return bool(stopped_freely(self.rows))

    @cached_property
    def _units(self) -> Units:
        return Units.of(self.rows, ())

    def _ids_of(self, record: QueueRecord, size: int | None = None) -> list[str | None]:
        digests = record.digests[record.picks[:size]].tolist()
        if unknown := [digest for digest in digests if digest not in self._ids]:
            # A search reads every id, so it takes along the rows that may be chosen next.
            for start in record.starts + record.taken():
                unknown += record.digests[start : start + _ROWS_AHEAD].tolist()
            self._ids |= dict.fromkeys(unknown) | ids_by_digest(self.rows.everything(), unknown)
        return [self._ids[digest] for digest in digests]

    def _is_current(self, record: QueueRecord) -> bool:
        """A queue is over once most of its rows are deleted, or replaced by another run's."""
        ids = [row_id for row_id in self._ids_of(record) if row_id is not None]
        left = Selection(self.rows.store, self.rows.table).narrow(Match("id", ids)).count()
        return 2 * left >= len(record.picks)

    def _draw(self, key: str, size: int, guides: Sequence[str] | None, seed: int) -> QueueRecord:
        names = usual_guides(self.rows) if guides is None else guides
        measures = [measure for name in names for measure in measures_of(self.rows, name)]
        rows = with_measures(self.rows, *measures).with_columns(*self._units.columns)
        counts = "".join(f", count({measure.value})" for measure in measures)
        totals = rows.query(f"select count(distinct {self._units.of_row}){counts} from rows")
        independent, *scored = (column[0].as_py() for column in totals.columns)
        measures = [measure for measure, count in zip(measures, scored, strict=True) if count]
        if guides is None:
            measures = measures[:_MOST_GUIDES]
        elif independent and (unused := set(guides) - {measure.name for measure in measures}):
            raise InputError(f"None of these rows has {min(unused)!r}. Score them first.")
        verdicts = "".join(
            f", (hash({m.value}) >> 12)::double"
            if m.scale.kind == "label"
            else f", {m.value}, {m.passed or 'null'}::double"
            for m in measures
        )
        # In the order of `Selection.sample`, so that the labels of such a sample count too.
        found = rows.query(
            f"select {ROW_DIGEST}{verdicts} from rows order by hash(id || $seed), id",
            {"seed": f"/{seed}"},
        )
        digests, *columns = (np.asarray(column.to_numpy()) for column in found.columns)
        most = int(np.clip(size // _LABELS_PER_STRATUM, 2, _MOST_STRATA))
        strata = _strata(len(digests), columns, most)
        ordered, sizes = digests[np.argsort(strata, kind="stable")], np.bincount(strata).tolist()
        table = self.rows.stored_table
        return QueueRecord(key, table, self.metric, seed, independent, sizes, ordered)


def _strata(count: int, verdicts: Sequence[Floats], most: int) -> Integers:
    """A stratum for each of the commonest mixes of verdicts, and one for all the others."""
    cells, ranges = np.zeros(count, np.int64), min(most, _MOST_RANGES)
    for values in verdicts:
        codes, distinct = pd.factorize(values)
        if len(distinct) > most:
            edges = np.nanquantile(values, np.arange(1, ranges) / ranges)
            # Ties at an edge, such as the many scores of exactly 1, get a range of their own.
            ranks = np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")
            codes = np.where(codes < 0, -1, ranks)
        cells = pd.factorize(cells * (codes.max(initial=0) + 2) + codes + 1)[0]
    by_size = np.argsort(np.argsort(-np.bincount(cells), kind="stable"))
    return np.minimum(by_size[cells], most - 1)


def _squared_deviations(labelled: pd.DataFrame, measure: Measure) -> Floats:
    """Each label's from its stratum's mean, on a scale from 0 to 1."""
    if measure.scale.kind == "label":
        points = pd.get_dummies(labelled["value"], dtype=float) / np.sqrt(2)
    else:
        values = labelled[["value"]].astype(float)
        span = measure.scale.span if measure.scale.bounded else np.ptp(values.to_numpy())
        points = values / (span or 1)
    deviations = points - points.groupby(labelled["stratum"]).transform("mean")
    return np.asarray((deviations**2).sum(axis=1), float)
