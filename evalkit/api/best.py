"""What `dataset.best` returns."""

import pandas as pd

from evalkit.analysis.best import Contenders
from evalkit.analysis.gate import why_stale
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import counted, quantity, unit_of

_MOST_NAMED = 6


class Best(Displayable):
    """The variants that may be the best. With 95% confidence, the best is among them.

    Attributes:
        metric: What they were judged by.
        contenders: Their names, the leader first. A lone one is better than every other variant.
    """

    def __init__(self, found: Contenders) -> None:
        self._found = found
        self._unit = unit_of(found.measure.name, found.measure.scale.kind)
        self.metric = found.measure.name
        self.contenders: list[str] = found.table["variant"][found.table["contender"]].tolist()

    def df(self) -> pd.DataFrame:
        """A row for each variant, the leader first.

        `mean` is over a variant's own `n` cases, with each error as the worst value. The intervals
        from `low` to `high` hold for all variants at once. `diff` is the variant minus the leader,
        on the cases that they share, and `beaten_by` names a variant that is surely better.

        >>> results.best("exact_match").df()
        """
        return self._found.table.copy()

    def _sentence(self) -> str:
        table, (leader, *rivals) = self._found.table, self.contenders
        metric = self.metric + " (lower is better)" * (not self._found.measure.higher_is_better)
        score = f"{quantity(table['mean'][0], self._unit)} on {counted(table['n'][0], 'case')}"
        if len(table) == 1:
            return f"{leader} is the only variant, with {metric} at {score}."
        if not rivals:
            return f"{leader} is the best of {len(table):,} variants on {metric}, with {score}."
        names = rivals[:_MOST_NAMED]
        names += [f"{len(rivals) - len(names):,} more"] * (len(rivals) > len(names))
        listing = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        out = len(table) - len(self.contenders)
        return (
            f"No variant is clearly the best on {metric}. {leader} leads with {score}, but "
            f"{listing} may be as good or better." + f" That rules out {out:,}." * bool(out)
        )

    def _notes(self) -> list[str]:
        found, said = self._found, []
        for side in found.sides:
            said += [why_stale(side)] * found.runs.is_stale(side.cells)
            if not_run := found.runs.not_run(side.cells):
                said.append(f"{side.label} is partial: {counted(not_run, 'result')} not run.")
        if errors := int(found.table["errors"].sum()):
            worst = "possible" if found.measure.scale.bounded else "seen"
            said.append(f"Errors count as the worst value {worst}: {errors:,} in all.")
        if not found.share_cases:
            said.append(
                "Some variants share no case with the leader, so they are compared unpaired: "
                "harder cases on one side would look like a loss."
            )
        if any(found.runs.looked_early(side.cells) for side in found.sides):
            said.append("A run was free to stop early, and the intervals are wider for that.")
        if len(found.sides) > 1:
            said.append(
                "Differences are on shared cases. Being picked flatters the leader's mean; the "
                "intervals hold for all variants at once."
            )
        return said

    def _card(self) -> Card:
        table = self.df()
        table["contender"] = table["contender"].map({True: "yes", False: "no"})
        # Under its own name, a card would read the interval as that of the difference.
        gaps = [quantity(gap, self._unit, signed=True) for gap in table["diff"]]
        table = table.assign(diff=gaps).rename(columns={"diff": "against leader"})
        unused = [name for name in ("errors", "beaten_by") if not table[name].any()]
        return Card(
            f"Best on {self.metric}",
            table.drop(columns=unused).rename(columns={"beaten_by": "beaten by"}),
            sentences=[self._sentence()],
            notes=self._notes(),
            units={self.metric: self._unit},
        )
