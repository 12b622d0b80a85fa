"""A Bradley-Terry leaderboard from verdicts on pairs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.core.errors import InputError
from evalkit.stats.critical import student
from evalkit.stats.estimate import ALPHA

Floats = NDArray[np.float64]


class Match(NamedTuple):
    """A verdict on one case. `score` is 1 if `first` won, 0 if `second` did, 0.5 for a tie."""

    case: Hashable
    first: str
    second: str
    score: float


@dataclass(frozen=True)
class Standing:
    """A variant's place. A lead of d in `strength` wins with probability 1 / (1 + exp(-d))."""

    variant: str
    strength: float
    low: float
    high: float
    wins: float
    matches: int


def bradley_terry(matches: Iterable[Match]) -> list[Standing]:
    """Log strengths centred on zero, with 95% intervals, strongest first.

    Verdicts on one case and pair, such as both orders of presentation, are averaged first.

    Raises:
        InputError: If no chain of comparisons links some variants to the others.
    """
    scores: dict[tuple[Hashable, str, str], list[float]] = defaultdict(list)
    for case, first, second, score in matches:
        if first < second:
            scores[case, first, second].append(score)
        elif second < first:
            scores[case, second, first].append(1 - score)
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

    # The pairs of one case share outputs, so they are not independent. Summing residuals by case
    # allows for that; the model's own variance is the floor, for when every case agrees.
    surprise = won - _chances(strengths)[left, right]
    residuals = np.zeros((len(cases), len(names)))
    np.add.at(residuals, (case_of, left), surprise)
    np.add.at(residuals, (case_of, right), -surprise)
    variances = covariance.diagonal()
    if len(scores) > len(cases):
        variances = np.maximum(variances, ((residuals @ covariance) ** 2).sum(axis=0))
    margins = student(np.inf, ALPHA) * np.sqrt(variances)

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
