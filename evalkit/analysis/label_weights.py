"""What each label of a queue stands for: one over the chance that its row had of being chosen."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.analysis.measures import HUMAN
from evalkit.core.errors import InputError
from evalkit.stats.calibration import Draw
from evalkit.stats.estimate import Floats, Integers
from evalkit.store.label_queues import QueueRecord
from evalkit.store.labels import ROW_DIGEST
from evalkit.store.selection import Selection
from evalkit.store.views import field

# So many labels from a queue are trusted over any number whose choice is unknown.
_ENOUGH = 30


class Usable(NamedTuple):
    """The labels to estimate from, and how they were drawn if their chances were unequal."""

    labels: pd.DataFrame
    draw: Draw | None = None


@dataclass(frozen=True)
class LabelWeights:
    """How the queues of one metric chose its labels.

    Attributes:
        table: The `weight`, `stratum` and its `count` of labels for each queued row, by digest.
        beyond: The digests of the rows that they could not have chosen, such as later ones.
    """

    table: pd.DataFrame
    beyond: Integers

    @classmethod
    def of(
        cls, rows: Selection, metric: str, without: Collection[int] = ()
    ) -> "LabelWeights | None":
        """Those of a metric's labels, less some rows'. None if no queue has asked for it."""
        queues = QueueRecord.all(rows.store, table=rows.stored_table, metric=metric)
        if not queues or metric not in rows.definitions():
            return None
        labelled = _labelled(rows.everything(), metric)
        beyond = stored = stored_digests(rows)
        usable = ~np.isin(labelled, list(without))
        chosen, strata = np.zeros(len(labelled), bool), []
        chances: dict[int, Floats] = {}
        for queue in queues:
            stratum, is_pick = _places(queue, labelled)
            chosen |= (is_pick := is_pick & usable)
            sizes = sizes_left(queue, stored).clip(1)
            rates = np.bincount(stratum[is_pick], minlength=len(sizes)) / sizes
            beyond = beyond[~_among(beyond, queue.digests)] if is_pick.any() else beyond
            # Queues of one seed go through the rows in one order, and others independently.
            chance = np.where(stratum < 0, 0.0, rates[stratum])
            chances[queue.seed] = np.maximum(chances.get(queue.seed, chance), chance)
            strata.append(stratum)
        passed_over = np.prod([1 - chance[chosen] for chance in chances.values()], axis=0)
        cells = np.unique(np.array(strata).T[chosen], axis=0, return_inverse=True)[1].ravel()
        columns = {"weight": 1 / (1 - passed_over), "stratum": cells}
        columns["count"] = np.bincount(cells)[cells]
        return cls(pd.DataFrame(columns, labelled[chosen]), beyond)

    def chose(self, labels: pd.DataFrame) -> bool:
        """Whether all of some labels are a queue's, and so say nothing of the rows `beyond`."""
        return bool(labels["digest"].isin(self.table.index).all())

    def usable(self, labels: pd.DataFrame, rows: int) -> Usable:
        """Those to go by, of the labels that some rows have. Each has its row's `digest`."""
        is_queued = labels["digest"].isin(self.table.index)
        if len(labels) >= rows or not is_queued.any():  # With every row labelled, none was chosen.
            return Usable(labels)
        if is_queued.sum() < min(_ENOUGH, (~is_queued).sum()):
            return Usable(labels[~is_queued])
        own = self.table.loc[labels["digest"][is_queued]]
        draw = Draw(*(own[name].to_numpy() for name in ("weight", "stratum", "count")))
        is_even = own["stratum"].nunique() == 1 and np.ptp(draw.weights) < 1e-9
        return Usable(labels[is_queued], None if is_even else draw)


def usable_labels(weights: LabelWeights | None, labels: pd.DataFrame, rows: int) -> Usable:
    """What `LabelWeights.usable` gives, or without a queue all the labels."""
    return weights.usable(labels, rows) if weights else Usable(labels)


def stored_digests(rows: Selection) -> Integers:
    """Those of all the rows of a table that have an answer to judge."""
    found = rows.everything().query(f"select {ROW_DIGEST} from rows where not {rows.stored.failed}")
    return np.asarray(found[0].to_numpy(), np.int64)


def sizes_left(queue: QueueRecord, stored: Integers) -> Integers:
    """How many rows of each stratum have not been deleted. Its labels now stand for just those."""
    places = np.flatnonzero(_among(queue.digests, stored))
    return np.bincount(queue.strata(places), minlength=len(queue.sizes))


def _among(digests: Integers, others: Integers) -> np.ndarray:
    return pd.Series(digests).isin(others).to_numpy()


def _labelled(rows: Selection, metric: str) -> Integers:
    value, label = field(metric, "value"), field(metric, "label")
    found = rows.with_columns(value, label).query(f"""select distinct {ROW_DIGEST} from rows
        where {value} is not null or {label} is not null order by 1""")
    return np.asarray(found[0].to_numpy(), np.int64)


def _places(queue: QueueRecord, labelled: Integers) -> tuple[Integers, np.ndarray]:
    """Each labelled row's stratum in a queue, or -1, and whether the queue chose it.

    The rows that it would choose next count too, as far as they have labels without a gap.
    """
    places = np.flatnonzero(_among(queue.digests, labelled))
    ends, known = queue.starts + queue.taken(), set(places.tolist())
    for number, limit in enumerate(queue.starts + queue.sizes):
        while ends[number] < limit and ends[number] in known:
            ends[number] += 1
    stratum, is_pick = np.full(len(labelled), -1), np.zeros(len(labelled), bool)
    at = np.searchsorted(labelled, queue.digests[places])
    stratum[at] = queue.strata(places)
    is_pick[at] = places < ends[stratum[at]]
    return stratum, is_pick


def evenly_labelled(
    rows: Selection, names: Sequence[str], asked: bool = True, notes: list[str] | None = None
) -> list[str]:
    """The metrics whose rows all had the same chance of a label. Others are refused, or noted."""
    kept, definitions = [], rows.definitions()
    for name in names:
        # The name of a percentile is that of its metric, after such as `p95_`.
        metric = name if name in definitions else re.sub(r"^p[\d.]+_", "", name)
        by_people = any(each.evaluator == HUMAN for each in definitions.get(metric, ()))
        if by_people and (weights := LabelWeights.of(rows, metric)):
            labels = pd.DataFrame({"digest": _labelled(rows, metric)})
            if weights.usable(labels, rows.where(f"not {rows.stored.failed}").count()).draw:
                cause = (
                    f"{metric!r} cannot be read row by row, since a queue chose its rows by the "
                    "judge's verdicts. summary(by=...) weighs them, and gives each variant's mean."
                )
                if asked:
                    raise InputError(cause)
                if notes is not None:
                    notes.append(cause)
                continue
        kept.append(name)
    return kept
