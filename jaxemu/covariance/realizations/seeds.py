"""Finding which mocks share a random seed, and how much each is then worth.

If two mocks have correlation rho, the products that estimate a covariance have correlation rho^2.
So a mock counts as 1 / sum(rho^2) of an independent one. The sum runs over all the mocks of its
seed, itself included. Twins are mocks of one seed at one point: repeats, or sign-flipped pairs.

scripts/check_shared_seeds.py counts the false alarms and the misses that these thresholds give.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.cluster.hierarchy import cophenet, single
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform

from jaxemu.covariance.realizations.likeness import FALSE_ALARM, Labels, Likeness, Pairs, Rows

_PROBES = 256  # mocks whose partners are sought before those of all the others
_FEWEST_LINKED = 0.1  # if a smaller share of the mocks have partners, each pair must be certain
_FEWEST_LINKS = 8  # and likewise if there are fewer of them than this
_CROWD_SHARE = 0.25  # close pairs between two points are no accident if this share of mocks pair up
_FEWEST_IN_CROWD = 3  # and at least this many
_WEAK_COLUMN = 1 / 3  # of the usual likeness: a column below it may share nothing
_MATCHING_PASSES = 3  # over all the points, when every mock is assigned a seed
_POOR_MATCH = 0.5  # of the usual rho^2: an assigned seed below it may be spurious
_SMALL_SEEDS = 0.25  # the share of true seeds that may match so poorly, by being small
_FEWER_SEEDS = 0.8  # the factor by which an assignment must cut the number of seeds to be preferred
_FEW_BINS_BIAS = 3  # few bins bias rho^2 low; this times chance * rho^2 (1 - rho^2) is added back
_MOST_CHANCE = 0.5  # caps the rho^2 of unrelated mocks, which is taken away from that of a seed
_SECOND_ALARM = 1e-3  # as FALSE_ALARM, for more sharing where some is certain
_NEARLY_EXACT = 0.8  # the rho^2 above which a seed is followed from one point to the next
_COPY = 0.95  # the rho^2 above which one pair counts without others between its two points
_UNANIMOUS = 0.97  # in short lists, the share of same-place pairs that must correlate positively
_FEWEST_VOTES = 50  # and the number of such pairs that must be exceeded
_FEWEST_WHITENED = 4  # principal components, so that no dominant one hides the rest


class Seeds(NamedTuple):
    """The seed of every mock, one design point after another, and how alike it makes them."""

    labels: Labels
    point: Int[np.ndarray, " mocks"]
    overlap: Float[np.ndarray, "n n"]  # rho^2 for two mocks of one seed at these points
    twins: Pairs  # mocks of one seed at one point
    twin_correlation: Float[np.ndarray, " pairs"]

    def weights(self, chosen: Bool[np.ndarray, " mocks"]) -> Float[np.ndarray, " mocks"]:
        """What each mock is worth among the `chosen` ones. The rest get zero."""
        weights = chosen.astype(float)
        for rows in _groups(self.labels):
            rows = rows[chosen[rows]]
            overlap = self.overlap[np.ix_(self.point[rows], self.point[rows])]
            weights[rows] = 1 / np.maximum(1 + overlap.sum(1) - overlap.diagonal(), 1)
        return weights

    def spent_on_means(self, weights: Float[np.ndarray, " mocks"]) -> Float[np.ndarray, " n"]:
        """The degrees of freedom that each point's weighted mean takes.

        That is 1 for independent mocks, and 0 for sign-flipped pairs, whose mean is exact.
        """
        points = len(self.overlap)
        paired = 2 * weights[self.twins].prod(1) * self.twin_correlation
        variance = np.bincount(self.point, weights**2, points)
        variance += np.bincount(self.point[self.twins[:, 0]], paired, points)
        return variance.clip(0) / np.bincount(self.point, weights, points).clip(1e-300)


def find_seeds(unit: np.ndarray, residuals: list[np.ndarray], own_mean: bool) -> Seeds | None:
    """The seeds of a suite, or None if all its mocks are independent.

    Args:
        unit: The design in the unit cube, (n, d).
        residuals: Each point's mocks less their mean, (r, p).
        own_mean: Whether that is their sample mean.
    """
    most = max(map(len, residuals))
    if most < 2 * _FEWEST_WHITENED:
        # If a few seeds are all that the suite has, whitening would hide them. So look first.
        likeness = Likeness.of(unit, residuals, own_mean, 1)
        alike = np.concatenate([likeness.among(rows) for rows in _groups(_places(likeness))])
        if np.mean(alike > 0) > _UNANIMOUS and len(alike) > _FEWEST_VOTES:
            return _measured(likeness, _places(likeness))

    # First find twins, within each point.
    likeness = Likeness.of(unit, residuals, own_mean, max(most // 2, _FEWEST_WHITENED))
    alone = np.arange(len(likeness.point))
    twins = _merged(alone, _links(likeness, alone, alone, within=True))
    if _groups(twins):
        distinct = max(len(np.unique(twins[rows])) for rows in likeness.rows)
        likeness = Likeness.of(unit, residuals, own_mean, max(distinct // 2, _FEWEST_WHITENED))

    # Then link the points: by place in their lists, and by pairs that stand out in any order.
    columns = _column_pairs(likeness)
    labels = _merged(twins, columns, likeness.point)
    if len(links := _links(likeness, labels, np.unique(twins), within=False)):
        labels = _merged(twins, np.r_[links, columns], likeness.point)
    listed = likeness.listed_twins(labels)
    labels = _merged(labels, listed)
    twins = _merged(twins, listed)

    # Last, sharing that is too weak for single pairs to show.
    if likeness.hides_more(labels, _SECOND_ALARM if len(links) else FALSE_ALARM):
        labels = _matched(likeness, twins)
    elif len(links) and np.mean(_are_copies(likeness, links)) < 0.5:
        # Pairs that are alike, but no copies, are found only in part. Matching all may do better.
        matched = _matched(likeness, twins)
        new, old = (_mean_square(likeness, _groups(own)) for own in (matched, labels))
        simpler = len(np.unique(matched)) < _FEWER_SEEDS * len(np.unique(labels))
        if new > _NEARLY_EXACT * old and simpler and likeness.hides_more(twins, FALSE_ALARM):
            labels = matched
    return _measured(likeness, labels) if _groups(labels) else None


def _groups(labels: Labels) -> list[Rows]:
    """The rows of each label that has more than one."""
    rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
    rows = rows[labels[rows].argsort(kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(rows) else []


def _links(likeness: Likeness, labels: Labels, others: Rows, within: bool) -> Pairs:
    """Close pairs of mocks, unless they are stray coincidences or `labels` already joins them.

    `others` and `within` are as in `Likeness.close_pairs`.
    """

    # Two mocks about their own mean are one residual, which is linked twice.
    doubled = likeness.own_mean and len(labels) < 3 * len(likeness.rows)
    fewest = _FEWEST_LINKS * (1 + doubled)

    def adds_links(pairs: Pairs) -> bool:
        return np.not_equal(*labels[pairs.T]).sum() > _FEWEST_LINKED * len(pairs)

    def close_to(probes: Rows) -> Pairs:
        pairs, by_chance = likeness.close_pairs(probes, others, within)
        if len(probes) == len(labels):
            kept = _crowded(likeness, pairs) | _are_copies(likeness, pairs)
            pairs = pairs[kept]
            by_chance = by_chance[kept]
        if len(np.unique(pairs[:, 0])) < max(_FEWEST_LINKED * len(probes), fewest):
            pairs = pairs[(by_chance < FALSE_ALARM**2) & _are_copies(likeness, pairs)]
        return pairs if adds_links(pairs) else pairs[:0]

    everything = np.arange(len(labels))
    if len(labels) > 4 * _PROBES:  # a large suite is searched in full only if a sample has links
        probes = np.random.default_rng(0).choice(everything, _PROBES, replace=False)
        if not len(pairs := close_to(probes)):
            return pairs
    return close_to(everything)


def _are_copies(likeness: Likeness, pairs: Pairs) -> Bool[np.ndarray, " pairs"]:
    return likeness.of_pairs(pairs) ** 2 > _COPY


def _crowded(likeness: Likeness, pairs: Pairs) -> Bool[np.ndarray, " pairs"]:
    """Which pairs are among many between the same two points. Coincidences are not."""
    ends = likeness.point[pairs]
    _, block, counts = np.unique(ends, axis=0, return_inverse=True, return_counts=True)
    sizes = np.bincount(likeness.point)[ends].min(1)
    needed = np.maximum(_CROWD_SHARE * sizes, _FEWEST_IN_CROWD)
    return (sizes > _FEWEST_IN_CROWD) & (counts[block] >= needed)


def _places(likeness: Likeness) -> Labels:
    """Each mock's place in its point's list."""
    return np.concatenate([np.arange(len(rows)) for rows in likeness.rows])


def _column_pairs(likeness: Likeness) -> Pairs:
    """Pairs of mocks at the same place in two points' lists, where those share a seed."""
    if not likeness.columns_agree():
        return np.zeros((0, 2), int)
    places = _places(likeness)
    sums, squares, counts = np.zeros((3, len(places)))
    for rows in _groups(places):
        values = likeness.between(rows, rows) * ~np.eye(len(rows), dtype=bool)
        sums[rows] = values.sum(1)
        squares[rows] = (values**2).sum(1)
        counts[rows] = len(rows) - 1

    def sharing(index: np.ndarray, leak: float) -> Bool[np.ndarray, " mocks"]:
        """Whether each mock's group, which is its place or its point, takes part in the sharing."""
        pairs = np.bincount(index, counts).clip(1)
        means = np.bincount(index, sums) / pairs
        errors = np.sqrt(2 * np.bincount(index, squares)) / pairs
        usual = (means**2).sum() / abs(means).sum()
        weak = means < _WEAK_COLUMN * usual
        # If the weak groups together are 2 sigma above zero, they are just the smaller seeds.
        significant = (means[weak] - leak * usual).sum() > 2 * np.linalg.norm(errors[weak])
        return (significant | ~weak)[index]

    # A sample mean carries some of the shared seeds into every residual.
    kept = sharing(places, likeness.own_mean / (places.max() + 1)) & sharing(likeness.point, 0)
    chains = (rows[kept[rows]] for rows in _groups(places))
    return np.concatenate([np.c_[rows[:-1], rows[1:]] for rows in chains])


def _merged(labels: Labels, pairs: Pairs, point: np.ndarray | None = None) -> Labels:
    """The labels after merging the seeds of each pair in turn.

    Given each mock's `point`, two seeds that occur at one point are never merged.
    """
    if not len(pairs):
        return labels
    labels = labels.copy()
    members = {labels[rows[0]]: rows for rows in _groups(labels)}
    for first, second in pairs.tolist():
        if labels[first] == labels[second]:
            continue
        kept, added = (members.get(labels[row], np.array([row])) for row in (first, second))
        if point is None or set(point[kept].tolist()).isdisjoint(point[added].tolist()):
            members.pop(labels[second], None)
            members[labels[first]] = np.concatenate([kept, added])
            labels[added] = labels[first]
    return labels


def _matched(likeness: Likeness, twins: Labels) -> Labels:
    """Assign to each mock the seed whose average over the other points it matches best."""
    leaders = [np.unique(twins[rows]) for rows in likeness.rows]  # a label is one mock's row
    sums = np.zeros((max(map(len, leaders)), likeness.vectors.shape[1]))
    seed = np.zeros(len(twins), int)
    sign = np.zeros((len(twins), 1))
    order = likeness.nearest[np.argmax([len(rows) for rows in leaders])]
    for point in np.tile(order, _MATCHING_PASSES):
        rows = leaders[point]
        vectors = likeness.vectors[rows]
        sums[seed[rows]] -= sign[rows] * vectors
        match = vectors @ sums.T / np.linalg.norm(sums, axis=1).clip(1e-300)
        own, seed[rows] = linear_sum_assignment(abs(match), maximize=True)
        sign[rows, 0] = np.where(match[own, seed[rows]] < 0, -1, 1)
        sums[seed[rows]] += sign[rows] * vectors
    # Every mock was given a seed, even if it shares none. Dissolve the seeds that match poorly.
    labels = seed[twins]
    groups = _groups(labels)
    fits = np.array([_mean_square(likeness, [rows]) for rows in groups])
    poor = np.flatnonzero(fits < _POOR_MATCH * (fits**2).sum() / fits.sum())
    if len(poor) > _SMALL_SEEDS * len(groups):
        for index in poor:
            labels[groups[index]] = len(sums) + twins[groups[index]]
    return labels


def _mean_square(likeness: Likeness, groups: list[Rows]) -> float:
    """The mean squared likeness within these seeds."""
    return float(np.mean(np.concatenate([likeness.among(rows) for rows in groups]) ** 2))


def _measured(likeness: Likeness, labels: Labels) -> Seeds:
    """The `Seeds` for these labels, with their correlations measured.

    rho^2 is averaged over all the seeds that two points share, so that no mock sets its own weight.
    """
    point = likeness.point
    squares, counts = np.zeros((2, *likeness.nearest.shape))
    twins = []
    correlations = []
    for rows in _groups(labels):
        first, second = np.triu_indices(len(rows), 1)
        values = likeness.among(rows)
        places = point[rows[first]], point[rows[second]]
        np.add.at(squares, places, values**2)
        np.add.at(counts, places, 1)
        together = places[0] == places[1]
        twins.append(np.c_[rows[first], rows[second]][together])
        correlations.append(values[together])
    probes = np.random.default_rng(0).permutation(len(labels))[:_PROBES]
    unrelated = likeness.between(probes, probes)[labels[probes, None] != labels[probes]]
    chance = min(np.mean(unrelated**2) if len(unrelated) else 0, _MOST_CHANCE)
    overlap = (squares + squares.T) / np.maximum(counts + counts.T, 1)
    overlap = (overlap - chance) / (1 - chance)
    overlap += _FEW_BINS_BIAS * chance * (overlap * (1 - overlap)).clip(0)
    # One seed looks less alike at distant points only because their covariances differ. So where
    # a chain of near copies joins two points, its weakest link counts (single-linkage clustering).
    chained = 1 - squareform(cophenet(single(squareform(1 - overlap, checks=False).clip(0))))
    np.fill_diagonal(chained, 0)
    overlap = np.where(chained > _NEARLY_EXACT, chained, overlap)
    return Seeds(labels, point, overlap, np.concatenate(twins), np.concatenate(correlations))
