"""A Bradley-Terry leaderboard from verdicts on pairs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalkit.core.errors import InputError
from evalkit.stats.clusters import Sums
from evalkit.stats.critical import student
from evalkit.stats.differences import paired_difference
from evalkit.stats.estimate import ALPHA, PASS_FAIL, Floats
from evalkit.stats.verdicts import Verdict, decide_together


class Preference(NamedTuple):
    """A verdict on one case. `score` is 1 if `first` won, 0 if `second` did, 0.5 for a tie.

    Cases that belong together share a `cluster`.
    """

    case: Hashable
    first: str
    second: str
    score: float
    cluster: Hashable = None


@dataclass(frozen=True)
class Standing:
    """A variant's place. A lead of d in `strength` wins with probability 1 / (1 + exp(-d))."""

    variant: str
    strength: float
    low: float
    high: float
    wins: float
    matches: int


class HeadToHead(NamedTuple):
    """The cases that one variant won, lost and tied against another, and what they show."""

    wins: int
    losses: int
    ties: int
    verdict: Verdict


def bradley_terry(matches: Iterable[Preference]) -> list[Standing]:
    """Log strengths centred on zero, with 95% intervals, strongest first.

    Verdicts on one case and pair, such as both orders of presentation, are averaged first.

    Raises:
        InputError: If no chain of comparisons links some variants to the others.
    """
    scores, cluster_of = _by_case(matches)
    if not scores:
        return []
    cases = {case: index for index, case in enumerate(dict.fromkeys(key[0] for key in scores))}
    names = sorted({name for key in scores for name in key[1:]})
    places = {name: index for index, name in enumerate(names)}
    case_of, left, right = np.array([(cases[c], places[a], places[b]) for c, a, b in scores]).T
    won = np.array([sum(values) / len(values) for values in scores.values()])

    wins = np.zeros((len(names), len(names)))
    np.add.at(wins, (left, right), won)
    np.add.at(wins, (right, left), 1 - won)
    played = wins + wins.T
    _require_connected(played, names)
    # Half a win each way keeps an unbeaten variant's strength finite.
    strengths, covariance = _fit(wins + 0.5 * (played > 0))

    # A tie is never a surprise, so verdicts with many ties vary less than the model's coin flips.
    chances, ties = _chances(strengths), np.zeros_like(wins)
    np.add.at(ties, (left, right), won * (1 - won))
    ties += ties.T
    flips = (played + (played > 0)) * chances * (1 - chances)
    spread = np.maximum(flips - ties * (1 - 1 / played.clip(1)), np.minimum(flips, 0.25))
    variances = (covariance @ (np.diag(spread.sum(axis=1)) - spread) @ covariance).diagonal()
    margins = student(np.inf, ALPHA) * np.sqrt(variances)

    # The pairs of one case share outputs, and the cases of one cluster a source, so they are not
    # independent. Summing residuals within each allows for that.
    surprise = won - chances[left, right]
    clusters = {each: index for index, each in enumerate(dict.fromkeys(map(cluster_of.get, cases)))}
    in_cluster = np.array([clusters[cluster_of[case]] for case in cases])[case_of]
    for unit_of, count in ((case_of, len(cases)), (in_cluster, len(clusters))):
        if count < len(scores):
            residuals = np.zeros((count, len(names)))
            np.add.at(residuals, (unit_of, left), surprise)
            np.add.at(residuals, (unit_of, right), -surprise)
            reach = student(max(count - 1, 1) if count < len(cases) else np.inf, ALPHA)
            margins = np.maximum(margins, reach * np.sqrt(((residuals @ covariance) ** 2).sum(0)))

    standings = [
        Standing(
            variant=name,
            strength=float(strengths[index]),
            low=float(strengths[index] - margins[index]),
            high=float(strengths[index] + margins[index]),
            wins=float(wins[index].sum()),
            matches=round(played[index].sum()),
        )
        for index, name in enumerate(names)
    ]
    return sorted(standings, key=lambda standing: -standing.strength)


def head_to_head(matches: Iterable[Preference]) -> dict[tuple[str, str], HeadToHead]:
    """Each pair that met, in both orders, with verdicts that allow for how many pairs there are."""
    scores, cluster_of = _by_case(matches)
    numbers = {cluster: number for number, cluster in enumerate(dict.fromkeys(cluster_of.values()))}
    leads: dict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
    for (case, first, second), values in scores.items():
        leads[first, second].append((2 * sum(values) / len(values) - 1, numbers[cluster_of[case]]))
    tables = {pair: np.array(cases).T for pair, cases in leads.items()}
    estimates = [
        paired_difference(Sums.of(*table).sample(), PASS_FAIL) for table in tables.values()
    ]
    decisions, _ = decide_together(estimates, [True] * len(estimates))
    opposite: dict[Verdict, Verdict] = {"better": "worse", "worse": "better", "unclear": "unclear"}
    found = {}
    for ((first, second), (lead, _)), decision in zip(tables.items(), decisions, strict=True):
        wins, losses, ties = (int(np.sum(np.sign(lead) == sign)) for sign in (1, -1, 0))
        found[first, second] = HeadToHead(wins, losses, ties, decision.verdict)
        found[second, first] = HeadToHead(losses, wins, ties, opposite[decision.verdict])
    return found


def _by_case(
    matches: Iterable[Preference],
) -> tuple[dict[tuple[Hashable, str, str], list[float]], dict[Hashable, Hashable]]:
    """The scores of each case and pair of names in order, and each case's cluster."""
    scores: dict[tuple[Hashable, str, str], list[float]] = defaultdict(list)
    cluster_of: dict[Hashable, Hashable] = {}
    for case, first, second, score, cluster in matches:
        cluster_of[case] = (case,) if cluster is None else cluster
        if first < second:
            scores[case, first, second].append(score)
        elif second < first:
            scores[case, second, first].append(1 - score)
    return scores, cluster_of


def _chances(strengths: Floats) -> Floats:
    odds_against: Floats = np.exp(strengths[None, :] - strengths[:, None])
    return 1 / (1 + odds_against)


def _fit(wins: Floats) -> tuple[Floats, Floats]:
    """The most likely log strengths and their covariance, by Newton's method."""
    played = wins + wins.T
    strengths = np.zeros(len(wins))
    for _ in range(200):
        chances = _chances(strengths)
        weights = played * chances * (1 - chances)
        laplacian = np.diag(weights.sum(axis=1)) - weights
        covariance = np.linalg.pinv(laplacian, rcond=1e-12, hermitian=True)
        step = covariance @ (wins - played * chances).sum(axis=1)
        size = np.abs(step).max()
        if size < 1e-10:
            break
        strengths += step / max(1.0, size)  # A full step can overshoot on lopsided tables.
    return strengths, covariance


def _require_connected(played: Floats, names: list[str]) -> None:
    from scipy.sparse.csgraph import connected_components

    count, group_of = connected_components(played > 0, directed=False)
    if count > 1:
        groups = [[n for n, g in zip(names, group_of, strict=True) if g == i] for i in range(count)]
        raise InputError(
            f"These groups of variants never met, so they cannot be ranked together: {groups}. "
            "Compare one variant of each group with one of another."
        )
