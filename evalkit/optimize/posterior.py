"""What all the validation scores together say about each candidate's true score.

A score is taken to be the case's ease, plus the effects of the edits that lead from the baseline
to the candidate, plus noise. All three are Gaussian, so the posterior is one linear solve. No run
is wasted: each tells the ease of its case to every other candidate, and an edit that is proposed
again starts from what it showed before.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evalkit.optimize.prompt_parts import Edit

Array = NDArray[np.float64]

EDIT_SD = 0.05  # What an untried edit may be worth, on the scale from 0 to 1.
_CONTEXT_SD = 0.007  # How far its effect may differ from one prompt to another.
_CLEAR_SDS = 2  # An effect that stands so far out of the noise may be of any size.
_WIDEST_VARIANCE = 0.25  # That of a coin. The noise is assumed to be so until runs show otherwise.
_ASSUMED_PAIRS = 10
_ASSUMED_PAIRS_OF_A_CASE = 3


@dataclass(frozen=True)
class Posterior:
    """The posterior.

    Attributes:
        mean: Each candidate's likely true score.
        covariance: Of those scores.
        noise: The variance of the difference between two candidates on one case.
        discrimination: For each case, how much it has set candidates apart; 1 is average.
    """

    mean: Array
    covariance: Array
    noise: float
    discrimination: Array

    def versus(self, rival: int) -> tuple[Array, Array]:
        """The mean and variance of each candidate's lead over a rival."""
        own = np.diag(self.covariance)
        variance = own + own[rival] - 2 * self.covariance[rival]
        return self.mean - self.mean[rival], np.maximum(variance, 1e-12)


class ScoreMatrix:
    """The validation scores, with a row for each candidate and a column for each case.

    Attributes:
        run: Whether the candidate has been run on the case.
        values: Its score, or NaN if it has none.
        first_of_its_edit: For each candidate, whether no earlier one made or undid its edit.
    """

    def __init__(self, cases: int) -> None:
        self.run = np.zeros((1, cases), bool)
        self.values = np.full((1, cases), np.nan)
        self.first_of_its_edit = [True]
        self._parents = [0]
        self._edit_numbers: dict[Edit, tuple[int, int]] = {}
        # By candidate: how often each edit is in it, and which candidates it descends from.
        # An edit's column is that of the first candidate to make it.
        self._edits = np.zeros((1, 1))
        self._ancestry = np.zeros((1, 1))

    def add_candidate(self, parent: int, edit: Edit) -> None:
        """Add a row."""
        new = len(self._parents)
        column, sign = self._edit_numbers.get(edit, (new, 1))
        if edit and column == new:  # No words change in a reordering, so each is its own edit.
            undoing = frozenset((word, -count) for word, count in edit)
            self._edit_numbers |= {edit: (new, 1), undoing: (new, -1)}
        self._parents.append(parent)
        self.first_of_its_edit.append(column == new)
        self._edits = _with_child(self._edits, parent, column, sign)
        self._ancestry = _with_child(self._ancestry, parent, new, 1)
        self.run = np.vstack([self.run, np.zeros_like(self.run[0])])
        self.values = np.vstack([self.values, np.full_like(self.values[0], np.nan)])

    def record(self, candidate: int, case: int, score: float | None) -> None:
        """Fill in a cell."""
        self.run[candidate, case] = True
        self.values[candidate, case] = np.nan if score is None else score

    def posterior(self) -> Posterior:
        """The posterior, given every score so far."""
        differences = self.values - self.values[self._parents]
        is_paired = np.isfinite(differences)
        is_paired[0] = False
        differences[~is_paired] = 0
        pairs = is_paired.sum(1)
        effects = differences.sum(1) / np.maximum(pairs, 1)
        squares = differences**2
        scatter = squares.sum() - pairs @ effects**2 + _ASSUMED_PAIRS * _WIDEST_VARIANCE
        noise = float(scatter / (np.maximum(pairs - 1, 0).sum() + _ASSUMED_PAIRS))

        # Most edits do little, but a Gaussian alone would not believe the few that do a lot.
        unusual = np.maximum(effects**2 - _CLEAR_SDS**2 * noise / np.maximum(pairs, 1), 0)
        of_steps = (self._ancestry * (_CONTEXT_SD**2 + unusual)) @ self._ancestry.T
        prior = 1 + EDIT_SD**2 * self._edits @ self._edits.T + of_steps
        precision, evidence = self._likelihood(noise / 2)
        covariance = np.linalg.solve(np.eye(len(prior)) + prior @ precision, prior).astype(float)

        assumed = _ASSUMED_PAIRS_OF_A_CASE
        discrimination = (squares.sum(0) / noise + assumed) / (is_paired.sum(0) + assumed)
        return Posterior(0.5 + covariance @ evidence, covariance, noise, discrimination)

    def _likelihood(self, noise: float) -> tuple[Array, Array]:
        """The scores' precision matrix and its product with them, net of each case's ease."""
        is_seen = np.isfinite(self.values)
        seen, centred = is_seen.astype(float), np.where(is_seen, self.values - 0.5, 0)
        ease_variance = max(_WIDEST_VARIANCE - noise, 0.01)
        share = 1 / (seen.sum(0) + noise / ease_variance)
        precision = np.diag(seen.sum(1)) - (seen * share) @ seen.T
        evidence = centred.sum(1) - seen @ (share * centred.sum(0))
        return precision / noise, evidence / noise


def _with_child(matrix: Array, parent: int, column: int, step: int) -> Array:
    """A square matrix with one more row, which is the parent's but for one step."""
    size = len(matrix)
    grown = np.zeros((size + 1, size + 1))
    grown[:size, :size] = matrix
    grown[size] = grown[parent]
    grown[size, column] += step
    return grown
