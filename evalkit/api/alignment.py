"""What `dataset.align` returns."""

import pandas as pd

from evalkit.api.optimization import Optimization
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import counted, interval, quantity
from evalkit.display.optimization import GAIN_COLUMNS
from evalkit.evaluators.judged import Rubric
from evalkit.optimize.alignment import AlignmentPlan
from evalkit.optimize.gain import Gain, gain_of
from evalkit.optimize.record import KIND
from evalkit.optimize.state import BASELINE
from evalkit.stats.estimate import ALPHA, PASS_FAIL
from evalkit.store.store import Store


class Alignment(Displayable):
    """A rubric tuned to agree with people, and how far it does on labels that were held out.

    The labels that tuned it are left out of its `agreement()` and `summary(calibrate=...)`.

    Attributes:
        baseline: The rubric that it started from.
        best: The rubric to use. It is the baseline if nothing beat that.
        gain: In the share of rows that the judge passes or fails as people do: `baseline_mean`
            before, `mean` after, and their `diff` with `low`, `high` and `verdict`.
        missed_failures: The same for the share of people's failures that the judge does not fail.
        wrongly_failed: The same for the share of people's passes that the judge does not pass.
        search: The search, as in `ws.optimizations`, with its candidates and its usage.
    """

    def __init__(self, store: Store, plan: AlignmentPlan) -> None:
        record = store.documents.get(KIND, plan.name) or {}
        self.search = Optimization(store, plan.name, record)
        self.baseline: Rubric = plan.rubric
        self._is_new = record["best"] != BASELINE
        self.best: Rubric = plan.rubric_of(self.search.best) if self._is_new else plan.rubric
        self._label = plan.label
        agreed = {row["scenario"]: (row["baseline_score"], row["score"]) for row in record["test"]}

        def mistakes(on_passes: bool) -> Gain:
            pairs = {
                row_id: (1 - before, 1 - after)
                for row_id, (before, after) in agreed.items()
                if plan.labelled[row_id].passed == on_passes
            }
            return gain_of(pairs, plan.splits.test, PASS_FAIL, False, ALPHA)

        self.gain: Gain = gain_of(agreed, plan.splits.test, PASS_FAIL, True, ALPHA)
        self.missed_failures: Gain = mistakes(on_passes=False)
        self.wrongly_failed: Gain = mistakes(on_passes=True)

    def df(self) -> pd.DataFrame:
        """A row each for agreement, missed failures and wrongly failed rows, before and after.

        >>> aligned.df()
        """
        gains = {
            "agreement": self.gain,
            "missed_failures": self.missed_failures,
            "wrongly_failed": self.wrongly_failed,
        }
        rows = [(name, *(getattr(gain, c) for c in GAIN_COLUMNS)) for name, gain in gains.items()]
        return pd.DataFrame(rows, columns=["metric", *GAIN_COLUMNS])

    def _sentences(self) -> list[str]:
        gain, missed = self.gain, self.missed_failures
        if not gain.n:
            return ["No held-out label was scored, so the gain is unknown. Raise the limits."]
        before, after = (quantity(mean, "percent") for mean in (gain.baseline_mean, gain.mean))
        held_out = counted(len(self.search.test_scores), "held-out label")
        if not self._is_new:
            return [f"No candidate beat the rubric, which agrees with {before} of {held_out}."]
        claim = {"better": "more often", "worse": "less often", "unclear": "not clearly more often"}
        said = [
            f"The aligned rubric agrees with people {claim[gain.verdict]}: {after} against "
            f"{before} on {held_out}, a change of {quantity(gain.diff, 'percent', signed=True)} "
            f"(95% interval {interval(gain.low, gain.high, 'percent', signed=True)})."
        ]
        if missed.n:
            said.append(
                f"It misses {quantity(missed.mean, 'percent')} of the failures, against "
                f"{quantity(missed.baseline_mean, 'percent')} before."
            )
        return said

    def _card(self) -> Card:
        cases, table, notes = self.search.cases, self.df(), []
        if self._is_new:
            added = len(self.best.examples) - len(self.baseline.examples)
            notes += [f"New criteria: {self.best.criteria}"] * (
                self.best.criteria != self.baseline.criteria
            )
            notes += [f"It has {counted(added, 'labelled row')} as examples."] * bool(added)
            notes.append(
                f"{cases['train'] + cases['validation']:,} labels tuned it, and are left out of "
                "its agreement() and calibration."
            )
        notes.append("Rows with one input count as one, and a judge's error as a disagreement.")
        return Card(
            f"Alignment of {self.baseline.name} with {self._label}",
            table[table["n"] > 0],
            sentences=self._sentences(),
            notes=notes,
            units=dict.fromkeys(table["metric"], "percent"),
        )
