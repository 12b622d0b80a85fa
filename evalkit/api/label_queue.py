"""The queue of rows to label, and the account of an import of labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from evalkit.analysis.agreement import people_agreement
from evalkit.analysis.label_queue import MOST_ROWS, LabelSample
from evalkit.analysis.measures import listed
from evalkit.core.errors import InputError, whole_number
from evalkit.core.interrupts import interruptible
from evalkit.core.values import Names, clean_text
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import Unit, counted, interval, quantity, unit_of
from evalkit.importers.export import replace_file
from evalkit.stats.calibration import random_labels_needed
from evalkit.store import frames
from evalkit.store.annotations import labeller_of
from evalkit.store.filters import Match
from evalkit.store.selection import Selection

if TYPE_CHECKING:
    from evalkit.display.charts.figure import Figure

_STEPS_SHOWN = 6


@interruptible
class LabelQueue(Displayable):
    """The rows that are most worth labelling. `Dataset.label_queue` makes one.

    Shown in a notebook, it says how narrow the interval is so far.

    >>> queue = results.label_queue("human_ok", n=300, guide="correct")

    Attributes:
        metric: The metric that holds the labels.
        n: How many rows it asks for.
    """

    def __init__(self, rows: Selection, metric: str, n: int, guide: Names, seed: int) -> None:
        if (n := whole_number("n", n)) > MOST_ROWS:
            raise InputError(f"A queue may have {MOST_ROWS:,} rows, not {n:,}.")
        guides = None if guide is None else sorted(listed(guide))
        self._sample = LabelSample(rows, metric, n, guides, whole_number("seed", seed, least=0))
        if not (available := len(self._sample.record.digests)):
            raise InputError("There is nothing to label: the dataset has no successful rows.")
        self.metric, self.n = metric, min(n, available)

    def next(self, size: int = 20, *, by: str | None = None) -> pd.DataFrame:
        """Rows to label now with `ws.label`, as `df` gives them. It is empty when all are done.

        A row comes again until it has a label. Each new batch goes by the labels so far.

        >>> for row in results.label_queue("human_ok").next(20).itertuples():
        ...     ws.label(str(row.id), "human_ok", input(f"{row.output} OK? ") == "y", by="ann")

        Args:
            size: The most rows to give.
            by: Give the rows that this person has not labelled, even if others have.
        """
        ids = self._waiting(whole_number("size", size), by)
        rows = self._sample.rows.everything().narrow(Match("id", ids))
        frame = frames.to_frame(frames.load(rows)).drop_duplicates("id")
        return frame.set_index("id", drop=False).loc[ids].reset_index(drop=True)

    def page(
        self,
        path: str | os.PathLike[str] = "label.html",
        *,
        question: str | None = None,
        scale: tuple[int, int] | Sequence[str] | None = None,
        by: str | None = None,
        size: int | None = None,
    ) -> Path:
        """Write the rows that wait for a label as one offline page, and return its path.

        The page shows no scores. It keeps its progress in the browser, and saves a file for
        `ws.import_labels`. Any number of people may label the same page.

        >>> results.label_queue("human_ok").page("label.html", question="Is the answer right?")

        Args:
            path: Ends in .html.
            question: The page's heading, which tells people what to judge.
            scale: The lowest and highest grade, such as `(1, 5)`, or a list of classes. By default
                that of the earlier labels, or else pass and fail.
            by: The person whom it is for, who also gets the rows that only others have labelled.
            size: The most rows to put on it.
        """
        from evalkit.display.label_page import page_path, to_html
        from evalkit.display.views.label import answers_for

        target, answers = page_path(os.fspath(path)), answers_for(self._sample, scale)
        if not (ids := self._waiting(self.n if size is None else whole_number("size", size), by)):
            raise InputError(
                "Every row of the queue has its label. Raise n= for more rows, or name another "
                "person with by= for a second opinion."
            )
        text = clean_text(to_html(self._sample, ids, answers, labeller_of(by), question))
        return replace_file(target, lambda draft: draft.write_bytes(text.encode()))

    def df(self) -> pd.DataFrame:
        """The `mean` of all the rows, with `low` and `high`, at each number of `labelled` ones.

        >>> results.label_queue("human_ok").df()
        """
        self._sample.record.catch_up(self._sample.rows.store)
        return self._sample.progress()

    def plot(self) -> "Figure":
        """`df` as a chart, to see when more labels are no longer worth it.

        >>> results.label_queue("human_ok").plot()
        """
        from evalkit.display.charts.label_progress import progress_chart

        return progress_chart(self.metric, self.df(), self._unit())

    def _waiting(self, size: int, by: str | None) -> list[str]:
        return self._sample.waiting(size, self.n, labeller_of(by))

    def _unit(self) -> Unit:
        measure = self._sample.measure()
        return unit_of(self.metric, measure.scale.kind if measure else None)

    def _card(self) -> Card:
        sample, steps, unit = self._sample, self.df(), self._unit()
        labelled, total = (
            int(steps["labelled"].to_numpy().max(initial=0)),
            int(sample.sizes().sum()),
        )
        facts = {"labelled": f"{labelled:,} of {max(self.n, labelled):,}", "rows": total}
        said = [] if labelled else ["Label the rows of .next(), or hand out .page('label.html')."]
        if len(steps := steps.dropna()):
            mean, low, high = steps.iloc[-1, 1:]
            said.append(
                f"{self.metric} is {quantity(mean, unit)} ({interval(low, high, unit)}) "
                f"over all {counted(total, 'row')}."
            )
            needed = random_labels_needed(mean, high - low) if unit == "percent" else 0
            if len(sample.record.sizes) > 1 and needed > 1.2 * labelled and not sample.anytime:
                said.append(f"That would have taken about {round(needed, -1):,} random labels.")
        shared, alpha = people_agreement(sample.selection(), self.metric)
        if shared:
            said.append(
                f"On the {counted(shared, 'row')} that several people labelled, "
                + (
                    "they all gave one answer."
                    if alpha.value is None
                    else f"their agreement (alpha) is {quantity(alpha.value)} "
                    f"({interval(*alpha.interval())})."
                )
            )
        notes = []
        if (later := sample.rows.count() - total) > 0:
            notes.append(f"It lacks {counted(later, 'later row')}. Another seed= starts afresh.")
        shown = steps.iloc[::-1].iloc[:: max(-(-len(steps) // _STEPS_SHOWN), 1)].iloc[::-1]
        units = dict.fromkeys(("mean", "low"), unit)
        title = f"Label queue for {self.metric}"
        return Card(title, shown, facts=facts, sentences=said, notes=notes, units=units)


@dataclass(frozen=True, repr=False)
class ImportedLabels(Displayable):
    """What `ws.import_labels` did.

    Attributes:
        added: The labels that were new or changed.
        duplicates: Those that were stored already, or that their person has since replaced.
        skipped: Those of rows that have been deleted.
        people: Who gave them.
    """

    added: int
    duplicates: int
    skipped: int
    people: list[str]

    def _card(self) -> Card:
        facts = {"added": self.added, "duplicates": self.duplicates, "by": ", ".join(self.people)}
        notes = [f"Left out: {counted(self.skipped, 'label')} of deleted rows."] * bool(
            self.skipped
        )
        return Card(f"Imported {counted(self.added, 'label')}", facts=facts, notes=notes)
