"""Finding when a stream of values changed, however often it is looked at.

A bet `g` gives each value the ratio of `g(value)` to the mean of `g` over the stream so far, itself
included. If the order of the values tells nothing, then whatever their distribution, the products
of those ratios backwards from any place form a martingale with mean 1. By Ville's inequality the
largest product, which is a CUSUM statistic, passes `c` with a chance of at most `1 / c`. Alpha is
shared among all places, so looking after every value, without end, costs no more. It is not shared
among the tilts: neighbouring places alarm together, which leaves more to spare than they take.
That last step rests on simulation, in benchmarks/drift.py.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evalkit.stats.estimate import ALPHA, Floats, Scale

# The first values of a score set the scale for later ones, and raise no alarm themselves.
WARM_UP = 30
# Each bet is exp(tilt * score). For a rate, a tilt is a change in the log of its odds.
_TILTS = tuple(sign * 0.4 * 2**step for step in range(5) for sign in (1, -1))
_EVEN_PLACES = 100  # About this many places get like shares of alpha, and later ones ever less.
_FIRST_STRETCH = 4096


class Shift(NamedTuple):
    """The place of the first value that is taken to differ, and of the one that proved it."""

    start: int
    detected: int


def shifts(values: Floats, sizes: Floats, scale: Scale, alpha: float = ALPHA) -> list[Shift]:
    """Each change in a stream. Values that are added later alter none that was found.

    Args:
        values: The mean of each independent unit, such as a row or a session, in order of time.
        sizes: How many rows each unit has.
        scale: The values that a row can take.
        alpha: The chance of any alarm on a stream that never changes.
    """
    found: list[Shift] = []
    last, stretch = Shift(0, 0), _FIRST_STRETCH
    while True:
        # In growing stretches, so that a stream with many changes is not read whole for each.
        end = last.detected + stretch
        part = slice(last.start, end)
        if shift := _first_shift(values[part], sizes[part], scale, alpha, last):
            found.append(last := shift)
            stretch = _FIRST_STRETCH
        elif end >= len(values):
            return found
        else:
            stretch *= 8


def _first_shift(
    values: Floats, sizes: Floats, scale: Scale, alpha: float, last: Shift
) -> Shift | None:
    """The first change in the values since the start of the last one."""
    quiet = max(WARM_UP if scale.kind != "pass_fail" else 1, last.detected - last.start + 1)
    if len(values) <= quiet:
        return None
    scores = _scores(values, scale)
    reciprocal = 1 / np.log(np.arange(len(values) + 1) + last.start + _EVEN_PLACES)
    shares = -np.diff(reciprocal) * math.log(_EVEN_PLACES)  # They add up to 1 over all places.
    needed = -np.log(alpha * shares / len(scores))
    alarms = []
    for gains in (gain for score in scores for gain in _log_ratios(score, sizes)):
        gains[:quiet] = 0
        total = np.cumsum(gains)
        excess = total - np.minimum.accumulate(total) - needed
        if excess[place := int(np.argmax(excess > 0))] > 0:
            # Equal values gain nothing but rounding, which must not choose a place among them.
            start = place + 1 - int(np.argmin(total[place::-1].round(6)))
            alarms.append((place, -excess[place], start))
    if not alarms:
        return None
    place, _, start = min(alarms)
    return Shift(last.start + start, last.start + place)


def _scores(values: Floats, scale: Scale) -> list[Floats]:
    """The values on scales that suit the bets: ranks, which ignore outliers, and one for tails."""
    if scale.kind == "pass_fail":
        return [values]
    first = np.sort(values[:WARM_UP])
    ranks = (first.searchsorted(values, "left") + first.searchsorted(values, "right")) / 2
    low, middle, high = np.quantile(first, [0.1, 0.5, 0.9])
    tails = np.arcsinh((values - middle) / (high - low or abs(middle) or 1)) / 2
    return [ranks / WARM_UP, tails]


def _log_ratios(scores: Floats, sizes: Floats) -> Iterator[Floats]:
    """What each unit gains for each bet.

    A unit is set only against those of about its size. A short or unfinished session has a more
    extreme mean than a long one, though nothing has changed.
    """
    classes = np.ceil(np.log2(sizes))
    members = [np.flatnonzero(classes == each) for each in np.unique(classes)]
    weighted = scores * 2 ** (classes / 2)
    for tilt in _TILTS:
        gains = np.clip(tilt * weighted, -600, 600)
        for own in members:
            gains[own] -= np.log(np.cumsum(np.exp(gains[own])) / np.arange(1, len(own) + 1))
        yield gains
