"""Grouping unit vectors without being told into how many groups, and placing later ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Numbers = NDArray[Any]

_MOST_GROUPS = 100
_MOST_POINTS = 5000  # Ward's tree takes memory by the square of this.
_FEWEST_POINTS = 24  # With fewer, the silhouette says little.
_POINTS_PER_GROUP, _ALWAYS_TRIED = 8, 6
_NEIGHBOURS, _SMOOTHINGS = 7, 3
_NEARLY_BEST = 0.97
# Cosines at which two texts are worded alike, and are about the same thing.
_ALIKE, _RELATED = 0.9, 0.4
_COMMON_SHARE, _FAR_FROM_CENTRE = 0.05, 0.6


class Centres(NamedTuple):
    """Each group's direction, and the least cosine with it at which a vector belongs."""

    vectors: Vectors
    floors: Numbers

    def nearest(self, vectors: Vectors) -> tuple[Numbers, Numbers]:
        """Each vector's nearest group, and its cosine with that."""
        cosines = vectors @ self.vectors.T
        return cosines.argmax(axis=1), cosines.max(axis=1)

    def only(self, kept: Any) -> "Centres":
        """The groups at some places."""
        return Centres(self.vectors[kept], self.floors[kept])


def normalized(vectors: Numbers) -> Vectors:
    """Each row at length 1, unless it is all zeros."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


def find_centres(
    vectors: Vectors, counts: Numbers, n: int | None = None, merge_above: float | None = None
) -> Centres:
    """The groups among some vectors. Each vector belongs to the nearest, and none is left empty.

    Args:
        vectors: One for each distinct text.
        counts: How often each occurs.
        n: How many groups to make. By default the fewest whose silhouette is nearly the best.
        merge_above: Groups whose centres have a higher cosine become one.
    """
    if len(vectors) > _MOST_POINTS:
        random = np.random.default_rng(0)
        drawn = random.choice(len(vectors), _MOST_POINTS, replace=False, p=counts / counts.sum())
        vectors, counts = vectors[drawn], counts[drawn]
    # Texts that are worded almost alike, such as one form with different names in it, count as one
    # point. Otherwise they would lie so close together as to make a group of their own.
    wordings = _alike(vectors)
    if n is not None and wordings.max() + 1 < n:
        wordings = np.arange(len(vectors))
    points, counts = _centres(vectors, wordings), np.bincount(wordings, counts)
    if n is not None:
        centres = _centres(points, next(_cuts(points, [n])))
    elif len(points) < _FEWEST_POINTS:
        centres = _centres(points, _linked(points, _RELATED))
    else:
        centres = _best_cut(points)
        # A text that is sent again and again is only one point, but is a subject all the same.
        is_common = counts > max(_COMMON_SHARE * counts.sum(), 2 * np.median(counts))
        is_far = (points @ centres.T).max(axis=1) < _FAR_FROM_CENTRE
        centres = np.vstack([centres, points[is_common & is_far]])
    if merge_above is not None:
        centres = _centres(centres, _linked(centres, merge_above))
    centres = centres[np.unique((vectors @ centres.T).argmax(axis=1))]
    return Centres(centres, _floors(points, centres))


def new_centres(vectors: Vectors, counts: Numbers, known: Centres, fewest: int) -> Centres:
    """The groups among vectors that fit no known one, if they are far closer to each other."""
    found = find_centres(vectors, counts)
    groups, from_known = found.nearest(vectors)[0], known.nearest(vectors)[1]

    def holds_together(own: Numbers) -> bool:
        gain = _from_the_others(vectors[own]) - from_known[own]
        return bool(counts[own].sum() >= fewest and np.median(gain) > 0.15)

    return found.only([holds_together(groups == group) for group in range(len(found.floors))])


def _alike(vectors: Vectors) -> Numbers:
    """A number for each vector, which it shares with those that are nearly the same."""
    cosines = vectors @ vectors.T
    # Some models put all texts close together, so the measure is how close a usual pair is.
    usual = float(cosines.mean())
    is_near = cosines > (_ALIKE + (1 - _ALIKE) * usual if usual < _ALIKE else _ALIKE)
    np.fill_diagonal(is_near, True)
    leaders = np.full(len(vectors), -1)
    for place in np.argsort(-is_near.sum(axis=1), kind="stable"):
        if leaders[place] < 0:
            leaders[is_near[place] & (leaders < 0)] = place
    return np.unique(leaders, return_inverse=True)[1]


def _members(groups: Numbers) -> Vectors:
    """For each group that has any, a row with 1 for its members."""
    return np.asarray(np.unique(groups)[:, None] == groups, np.float32)


def _centres(vectors: Vectors, groups: Numbers) -> Vectors:
    places = np.unique(groups, return_inverse=True)[1]
    sums = np.zeros((places.max() + 1, vectors.shape[1]), np.float32)
    np.add.at(sums, places, vectors)
    return normalized(sums)


def _linked(vectors: Vectors, cosine: float) -> Numbers:
    """The groups within which the mean cosine of each merger was at least so high."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    if len(vectors) == 1:
        return np.zeros(1, int)
    distances = squareform(np.maximum(1 - vectors @ vectors.T, 0), checks=False)
    return np.asarray(fcluster(linkage(distances, "average"), 1 - cosine, "distance"))


def _cuts(points: Vectors, sizes: Any) -> Iterator[Numbers]:
    """Ward's tree, cut into so many groups, after each point has moved towards its neighbours."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.sparse import csr_array
    from scipy.spatial.distance import squareform

    if len(points) <= min(sizes):
        yield np.arange(len(points))
        return
    moved = normalized(points - points.mean(axis=0))
    if (count := min(_NEIGHBOURS, len(points) // 10)) > 1 and max(sizes) * 2 < len(points):
        nearest = np.argpartition(-(moved @ moved.T), count, axis=1)[:, :count].flatten()
        starts, shape = np.arange(0, len(nearest) + 1, count), (len(points), len(points))
        links = csr_array((np.ones(len(nearest), np.float32), nearest, starts), shape)
        # Points that choose each other weigh most, so that few cross from one group to the next.
        weights = (links + links.T) ** 2
        for _ in range(_SMOOTHINGS):
            moved = normalized(weights @ moved)
    distances = squareform(np.sqrt(np.maximum(2 - 2 * moved @ moved.T, 0)), checks=False)
    tree = linkage(distances, "ward")
    for size in sizes:
        yield fcluster(tree, size, "maxclust")


def _best_cut(points: Vectors) -> Vectors:
    most = min(_MOST_GROUPS, max(len(points) // _POINTS_PER_GROUP, _ALWAYS_TRIED))
    sizes = np.unique(np.geomspace(2, most, 32).round().astype(int))
    choices = [_centres(points, groups) for groups in _cuts(points, sizes)]
    centred = normalized(points - points.mean(axis=0))
    scores = np.array([silhouette(centred, (points @ each.T).argmax(axis=1)) for each in choices])
    good = np.flatnonzero(scores >= scores.max() - (1 - _NEARLY_BEST) * abs(scores.max()))
    # Among very few groups, one too few hides a subject, and one too many costs a line.
    return choices[int(good[sizes[good] <= sizes[good[0]] + 2][-1])]


def silhouette(vectors: Vectors, groups: Numbers) -> float:
    """Rousseeuw's mean silhouette by cosine distance, from each group's sum in place of pairs."""
    members = _members(groups)
    if len(members) == 1:
        return 0.0
    sizes, own = members.sum(axis=1), (np.arange(len(groups)), members.argmax(axis=0))
    totals = vectors @ (members @ vectors).T
    within = 1 - (totals[own] - 1) / np.maximum(sizes[own[1]] - 1, 1)
    totals[own] = -np.inf
    beside = 1 - (totals / sizes).max(axis=1)
    widths = (beside - within) / np.maximum(np.maximum(within, beside), 1e-9)
    return float(np.where(sizes[own[1]] > 1, widths, 0).mean())


def _from_the_others(vectors: Vectors) -> Numbers:
    """Each vector's cosine with the centre of the rest, as a later one's would be with theirs."""
    if len(vectors) < 2:
        return np.ones(1)
    return np.asarray((vectors * normalized(vectors.sum(axis=0) - vectors)).sum(axis=1))


def _floors(points: Vectors, centres: Vectors) -> Numbers:
    """Halfway from a stranger's cosine to a member's, or lower if members reach that far."""
    cosines = points @ centres.T
    groups, floors = cosines.argmax(axis=1), []
    for group, column in enumerate(cosines.T):
        members, strangers = _from_the_others(points[groups == group]), column[groups != group]
        halfway = (np.median(members) + (strangers.mean() if len(strangers) else 0)) / 2
        floors.append(min(halfway, np.quantile(members, 0.02)))
    return np.array(floors, float)
