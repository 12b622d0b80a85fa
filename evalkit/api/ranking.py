"""What `dataset.rank` returns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import pandas as pd

from evalkit.core.errors import EvalkitError
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import counted, interval, quantity
from evalkit.evaluators.pairwise import FIRST_WINS
from evalkit.runs.scoring.pairs import PairVerdict
from evalkit.stats.estimate import Sample, Scale
from evalkit.stats.means import mean_estimate
from evalkit.stats.ranking import Preference, bradley_terry, head_to_head

if TYPE_CHECKING:
    from evalkit.display.charts.figure import Figure

_SHARE = Scale("bounded", 0, 1)


@dataclass(frozen=True)
class PositionBias:
    """How far a judge's choice depends on the order in which it sees two answers.

    Attributes:
        verdicts: How many verdicts the judge gave.
        chose_first: How many were for the answer that it saw first; a tie is half.
        share: The same as a share, with its 95% interval from `low` to `high`. It is 0.5 for a
            judge without bias.
        consistency: The share of pairs that got the same verdict in both orders.
    """

    verdicts: int
    chose_first: float
    share: float | None
    low: float | None
    high: float | None
    consistency: float | None


class Ranking(Displayable):
    """A Bradley-Terry leaderboard from a judge's verdicts on pairs of results.

    A pair counts only if it has a verdict in both orders. A failed call loses to an answer.

    Attributes:
        position_bias: How far the judge's choice depends on the order.
    """

    def __init__(self, verdicts: Sequence[PairVerdict]) -> None:
        self._verdicts = verdicts
        pairs = list(zip(verdicts[::2], verdicts[1::2], strict=True))
        self._pairs = [pair for pair in pairs if all(verdict.choice for verdict in pair)]
        self._unjudged = len(pairs) - len(self._pairs)
        errors = [verdict.error for verdict in verdicts if verdict.error]
        if errors and not any(verdict.judged for pair in self._pairs for verdict in pair):
            raise EvalkitError(f"The judge gave no pair a verdict in both orders. {errors[0]}")
        self._matches = [_match(verdict) for pair in self._pairs for verdict in pair]
        self._standings = bradley_terry(self._matches)
        self.position_bias = _position_bias([pair for pair in self._pairs if pair[0].judged])

    def df(self) -> pd.DataFrame:
        """A row for each variant, strongest first.

        `strength` is centred on zero, with its 95% interval from `low` to `high`; a lead of d wins
        with probability 1 / (1 + exp(-d)). `matches` counts each case once for each opponent, and
        `errors` the variant's own failed calls.

        >>> ws.results.rank(judge="gpt-5-mini").df()
        """
        failed = defaultdict(set)
        for verdict in self._verdicts:
            if verdict.first["error"] is not None:
                failed[verdict.first["variant"]].add(verdict.first["id"])
        table = pd.DataFrame(self._standings)
        table.insert(4, "win_rate", table["wins"] / table["matches"])
        return table.assign(errors=[len(failed[variant]) for variant in table["variant"]])

    def verdicts(self) -> pd.DataFrame:
        """A row for each pair in each order. `winner` is a variant, "tie", or missing.

        >>> ws.results.rank(judge="gpt-5-mini").verdicts()
        """
        return pd.DataFrame(
            {
                "scenario": first["scenario"],
                "iteration": first["iteration"],
                "first": first["variant"],
                "second": second["variant"],
                "winner": {"A": first["variant"], "B": second["variant"]}.get(choice or "", choice),
                "reason": reason,
                "error": error,
                "first_output": first["output"],
                "second_output": second["output"],
            }
            for first, second, choice, _, reason, error in self._verdicts
        )

    def plot(self) -> "Figure":
        """Each variant's strength, with its interval.

        >>> ws.results.rank(judge="gpt-5-mini").plot()
        """
        from evalkit.display import charts

        table = self.df().rename(columns={"strength": "mean", "matches": "n"})
        summary = table[["variant", "n", "mean", "low", "high", "errors"]]
        summary.insert(1, "metric", "strength")
        figure = charts.scores(summary.assign(pass_rate=None, missing=0))
        figure.update_layout(
            title_text="Ranking",
            title_subtitle_text="Bradley-Terry strengths with 95% intervals.",
            xaxis_title_text="log odds",
        )
        return figure

    def _neighbours(self) -> list[str]:
        """Each variant against the next, from their own verdicts."""
        duels, order = head_to_head(self._matches), [one.variant for one in self._standings]
        said = []
        for better, worse in pairwise(order):
            if duel := duels.get((better, worse)):
                claim = {
                    "better": "beats",
                    "worse": "loses to",
                    "unclear": "is not clearly ahead of",
                }
                said.append(
                    f"{better} {claim[duel.verdict]} {worse}: it won {counted(duel.wins, 'case')}, "
                    f"lost {duel.losses:,} and tied {duel.ties:,}."
                )
        return said

    def _card(self) -> Card:
        bias, sentences = self.position_bias, self._neighbours()
        if bias.low is not None and bias.high is not None:
            leaning = "first" if bias.low > 0.5 else "second" if bias.high < 0.5 else None
            finding = f"favours the {leaning} answer" if leaning else "shows no clear position bias"
            sentences.append(
                f"The judge {finding}: {quantity(bias.share, 'percent')} of its verdicts went to "
                f"the first ({interval(bias.low, bias.high, 'percent')}), and "
                f"{quantity(bias.consistency, 'percent')} of pairs got the same one in both orders."
            )
        notes = ["Strength is on the log-odds scale: a lead of 1 wins 73% of the time."]
        if self._unjudged:
            notes.append(
                f"The judge failed on {counted(self._unjudged, 'pair')}; verdicts() says why."
            )
        facts = {"pairs": len(self._pairs)}
        return Card("Ranking", self.df(), facts=facts, sentences=sentences, notes=notes)


def _match(verdict: PairVerdict) -> Preference:
    first, second = verdict.first, verdict.second
    score = _first_wins(verdict)
    return Preference(
        first["scenario"], first["variant"], second["variant"], score, first["cluster"]
    )


def _first_wins(verdict: PairVerdict) -> float:
    return FIRST_WINS[str(verdict.choice)]


def _position_bias(pairs: Iterable[tuple[PairVerdict, PairVerdict]]) -> PositionBias:
    by_case: dict[str, list[float]] = defaultdict(list)
    for ahead, behind in pairs:
        by_case[ahead.first["scenario"]].append((_first_wins(ahead) + _first_wins(behind)) / 2)
    shares = [share for case in by_case.values() for share in case]
    cases = Sample.of((sum(case) / len(case) for case in by_case.values()), averaged=True)
    estimate = mean_estimate(cases, _SHARE)
    consistency = shares.count(0.5) / len(shares) if shares else None
    low, high = estimate.interval()
    return PositionBias(2 * len(shares), 2 * sum(shares), estimate.value, low, high, consistency)
