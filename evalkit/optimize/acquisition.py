"""Which candidate leads, and which runs have the highest expected gain."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from evalkit.optimize.posterior import EDIT_SD, Array, Posterior, ScoreMatrix

SCREEN = 12  # The cases of a candidate's first batch.
_GROWTH = 0.35  # Later batches are this share of the cases that it has been paired on.
_HORIZONS = SCREEN * 2.0 ** np.arange(5)
_PROPOSAL_RUNS = 6  # What a proposal is taken to cost, in runs.
# A wrong leader is built upon, so a challenger must be ahead by a margin: a standard deviation up
# to this much noise, where certainty is cheap, and less in proportion beyond it.
_LITTLE_NOISE = 0.08
# A case that the leader has been run on is paired for half the price. It is preferred until so
# many more candidates have met it, or else a few cases would choose every leader.
_REUSES = 6
_PAIRS_TO_WIN_ONE = 3 * SCREEN  # The pairs in which an inferred lead must show itself.


def choose_leader(
    scores: ScoreMatrix, posterior: Posterior, leader: int, infeasible: Collection[int], fewest: int
) -> int:
    """The candidate to build on.

    Args:
        scores: The validation scores.
        posterior: What they say.
        leader: The candidate that has led so far.
        infeasible: Those that break a guard or a cap. One leads only if all are infeasible.
        fewest: The cases that a candidate must have been run on.
    """
    allowed = scores.run.sum(1) >= fewest
    allowed[list(infeasible)] = False
    if leader in infeasible:
        leader = int(np.argmax(np.where(allowed, posterior.mean, -np.inf)))
    sds = min(1.0, _LITTLE_NOISE / posterior.noise)
    while True:
        lead, variance = posterior.versus(leader)
        margin = lead - sds * np.sqrt(variance)
        margin[~(allowed & _has_won(scores, leader))] = 0
        if margin.max() <= 0:
            return leader
        leader = int(np.argmax(margin))


def gain_from_comparing(scores: ScoreMatrix, posterior: Posterior, leader: int) -> Array:
    """For each candidate, the expected gain per run from pairing it further with the leader."""
    lead, variance = posterior.versus(leader)
    unpaired = (~(scores.run & scores.run[leader])).sum(1, keepdims=True)
    half_paired = (scores.run ^ scores.run[leader]).sum(1, keepdims=True)
    is_doubted = scores.run.shape[1] - unpaired[:, 0] >= _PAIRS_TO_WIN_ONE
    lead = np.where(is_doubted & ~_has_won(scores, leader), np.minimum(lead, 0), lead)
    cases = np.clip(unpaired, 1, _HORIZONS)
    runs = cases + np.maximum(cases - half_paired, 0)
    gain = _expected_gain(lead[:, None], variance[:, None], posterior.noise / cases)
    per_run: Array = np.where(unpaired > 0, gain / runs, 0).max(1)
    per_run[leader] = 0
    return per_run


def gain_from_proposing(posterior: Posterior) -> float:
    """The expected gain per run from trying an edit about which nothing is known."""
    gain = _expected_gain(np.zeros(1), np.array([EDIT_SD**2]), posterior.noise / _HORIZONS)
    return float((gain / (_HORIZONS + _PROPOSAL_RUNS)).max())


def next_cases(
    scores: ScoreMatrix, posterior: Posterior, challenger: int, leader: int, most: int
) -> NDArray[np.intp]:
    """The cases to pair a challenger and the leader on: cheap, new ones that discriminate."""
    runs_needed = 2 - scores.run[[challenger, leader]].sum(0)
    price = (1 + scores.run.sum(0) + _REUSES * (runs_needed - 1)) / posterior.discrimination
    unpaired = np.flatnonzero(runs_needed)
    size = max(SCREEN, int(_GROWTH * (len(runs_needed) - len(unpaired))))
    return unpaired[np.argsort(price[unpaired], kind="stable")][: min(size, most)]


def _has_won(scores: ScoreMatrix, leader: int) -> NDArray[np.bool_]:
    """Whether each candidate beat the leader on any case. If not, it is never taken as better."""
    return np.asarray((scores.values > scores.values[leader]).any(1))


def _expected_gain(lead: Array, variance: Array, noise: Array) -> Array:
    """The mean of max(0, the lead as it will be believed after a measurement with this noise)."""
    from scipy.special import ndtr

    spread = variance / np.sqrt(variance + noise)
    z = lead / spread
    gain: Array = spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return gain
