"""Macro-F1 with a jackknife interval, and the difference between two."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalkit.stats.critical import critical
from evalkit.stats.estimate import Estimate, Floats, Integers

NO_ANSWER = -1


class Predictions(NamedTuple):
    """A classifier's answers.

    Attributes:
        expected: The number of each right class.
        predicted: The number of each class that it gave, or NO_ANSWER.
        weights: Each answer's share of its case's vote.
        clusters: The number of each one's case or cluster. Paired sides share these numbers.
    """

    expected: Integers
    predicted: Integers
    weights: Floats
    clusters: Integers


@dataclass(frozen=True)
class _Jackknife:
    """Macro-F1, and what it owes to each cluster.

    Attributes:
        effects: By how much it would be lower without each cluster's answers.
        bias: The jackknife's estimate of its bias, which matters for small classes.
        step: About how far one more case of the rarest class could move it.
        sizes: The weight of each cluster.
    """

    value: float
    effects: Floats
    bias: float
    step: float
    sizes: Floats


def macro_f1(data: Predictions, anytime: bool = False) -> Estimate:
    """The mean F1 of every class that was expected or predicted."""
    if not len(data.expected):
        return Estimate()
    one = _jackknife(data)
    # As for a rate, two pseudo-cases pull the centre away from the ends.
    centres = (one.value, one.value - one.bias + one.step * (1 - 2 * one.value))
    return _interval(one.value, centres, [(one.effects, one)], 0.0, anytime)


def macro_f1_difference(
    old: Predictions, new: Predictions, paired: bool, anytime: bool = False
) -> Estimate:
    """The candidate's macro-F1 minus the baseline's."""
    if not (len(old.expected) and len(new.expected)):
        return Estimate()
    before, after = _jackknife(old), _jackknife(new)
    value = after.value - before.value
    parts = [(before.effects, before), (after.effects, after)]
    if paired:
        parts = [(after.effects - before.effects, after)]
    return _interval(value, (value, value - after.bias + before.bias), parts, -1.0, anytime)


def _interval(
    value: float,
    centres: tuple[float, float],
    parts: list[tuple[Floats, _Jackknife]],
    lowest: float,
    anytime: bool,
) -> Estimate:
    """An interval around both centres, from independent sets of effects."""
    variance, counts = 0.0, []
    for effects, side in parts:
        count = side.sizes.sum() ** 2 / (side.sizes @ side.sizes)
        residuals = effects - side.sizes * effects.sum() / side.sizes.sum()
        # A cluster's answers may all go wrong together, which matters if few have gone wrong.
        one = 1 / side.sizes.sum() ** 2
        padding = 2 * side.step**2 + (1 / count**2 - one) / (2 + residuals @ residuals / one)
        variance += float(residuals @ residuals) * (count + 1) / count + padding
        counts.append(round(count))
    reach = critical(min(counts), max(min(counts) - 1, 1), anytime)

    def limits(alpha: float) -> tuple[float, float]:
        margin = reach(alpha) * math.sqrt(variance)
        return max(min(centres) - margin, lowest), min(max(centres) + margin, 1.0)

    return Estimate(value, limits)


def _jackknife(data: Predictions) -> _Jackknife:
    expected, predicted, weights, clusters = data
    count = int(max(expected.max(), predicted.max())) + 1
    right, other = expected == predicted, (expected != predicted) & (predicted != NO_ANSWER)
    asked = np.bincount(expected, weights, count).astype(float)
    hits = np.bincount(expected, weights * right, count).astype(float)
    totals = asked + hits + np.bincount(predicted[other], weights[other], count)

    def f1(hits: Floats, totals: Floats) -> Floats:
        return np.asarray(2 * hits / np.maximum(totals, 1e-9))

    scores, classes = f1(hits, totals), np.count_nonzero(totals)
    value = float(scores.sum() / classes)

    # Leaving an answer out changes its expected class and, if it is wrong, the one that it named.
    own = totals[expected] - weights * (1 + right)
    named = totals[predicted] - weights
    gain = (
        f1(np.maximum(hits[expected] - weights * right, 0), own) * (own > 1e-9) - scores[expected]
    )
    gain += other * (f1(hits[predicted], named) * (named > 1e-9) - scores[predicted])
    left = classes - (own <= 1e-9) - other * (named <= 1e-9)
    effects = value - (scores.sum() + gain) / np.maximum(left, 1)
    return _Jackknife(
        value,
        effects=np.bincount(clusters, effects).astype(float),
        # A class that one answer makes is part of the score, and no bias.
        bias=-float(effects[left == classes].sum()),
        step=1 / (np.count_nonzero(asked) * (float(asked[asked > 0].min()) + 2)),
        sizes=np.bincount(clusters, weights).astype(float),
    )
