"""Which mocks share a random seed, read from the mocks themselves, and what each is then worth.

If two mocks have correlation rho, the products that estimate a covariance have rho^2. A mock
therefore counts as 1 / sum(rho^2) of an independent one, summed over its seed, itself included.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.cluster.hierarchy import cophenet, single
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import squareform

from jaxemu.covariance.realizations.likeness import FALSE_ALARM, Labels, Likeness, Pairs, Rows

_PROBES = 256  # mocks whose partners are sought before those of all the others
_FEWEST_LINKED = 0.1  # share of the mocks; fewer pairs than that must each be beyond doubt
_MATCHING_PASSES = 3
_SECOND_ALARM = 1e-3  # as FALSE_ALARM, for more sharing where some is certain
_NEARLY_EXACT = 0.8  # the rho^2 above which a seed is followed from one point to the next
_COPY = 0.95  # the rho^2 above which one pair counts without others between its two points
_UNANIMOUS = 0.97  # the share of pairs with one sign
_FEWEST_WHITENED = 4  # modes, so that no dominant one hides the rest


class Seeds(NamedTuple):
    """The seed of every mock, one design point after another, and how much a seed decides."""

    labels: Labels
    point: Int[np.ndarray, " mocks"]
    overlap: Float[np.ndarray, "n n"]  # rho^2 for two mocks of one seed at these points
    twins: Pairs  # mocks of one seed at one point
    twin_correlation: Float[np.ndarray, " pairs"]

    def weights(self, chosen: Bool[np.ndarray, " mocks"]) -> Float[np.ndarray, " mocks"]:
        """What each mock is worth among the `chosen` ones. The rest get zero."""
        weights = chosen.astype(float)
        for rows in _shared(self.labels):
            rows = rows[chosen[rows]]
            overlap = self.overlap[np.ix_(self.point[rows], self.point[rows])]
            weights[rows] = 1 / np.maximum(1 + overlap.sum(1) - overlap.diagonal(), 1)
        return weights

    def spent_on_means(self, weights: Float[np.ndarray, " mocks"]) -> Float[np.ndarray, " n"]:
        """The degrees of freedom that each point's weighted mean takes: none for flipped pairs."""
        points = len(self.overlap)
        paired = 2 * weights[self.twins].prod(1) * self.twin_correlation
        variance = np.bincount(self.point, weights**2, points)
        variance += np.bincount(self.point[self.twins[:, 0]], paired, points)
        return variance.clip(0) / np.bincount(self.point, weights, points).clip(1e-300)


def find_seeds(unit: np.ndarray, residuals: list[np.ndarray], own_mean: bool) -> Seeds | None:
    """From the design in the unit cube and each point's residuals; None if all are independent."""
    most = max(map(len, residuals))
    if most < 2 * _FEWEST_WHITENED:
        # Whitening would hide so few seeds, if they are all that there is.
        likeness = Likeness.of(unit, residuals, own_mean, 1)
        alike = np.concatenate([likeness.among(rows) for rows in _shared(_places(likeness))])
        if np.mean(alike > 0) > _UNANIMOUS and len(alike) > 50:
            return _measured(likeness, _places(likeness))
    likeness = Likeness.of(unit, residuals, own_mean, max(most // 2, _FEWEST_WHITENED))
    alone = np.arange(len(likeness.point))
    twins = _joined(alone, _links(likeness, alone, alone, within=True))
    if _shared(twins):
        distinct = max(len(np.unique(twins[rows])) for rows in likeness.rows)
        likeness = Likeness.of(unit, residuals, own_mean, max(distinct // 2, _FEWEST_WHITENED))
    columns = _column_pairs(likeness)
    labels = _joined(twins, columns, likeness.point)
    if len(links := _links(likeness, labels, np.unique(twins), within=False)):
        labels = _joined(twins, np.r_[links, columns], likeness.point)
    listed = likeness.listed_twins(labels)
    labels = _joined(labels, listed)
    twins = _joined(twins, listed)
    if likeness.hides_more(labels, _SECOND_ALARM if len(links) else FALSE_ALARM):
        labels = _matched(likeness, twins)
    elif len(links) and np.mean(_are_copies(likeness, links)) < 0.5:
        # Pairs that are alike, but no copies, are found only in part. Matching all may do better.
        matched = _matched(likeness, twins)
        as_good = _fit(likeness, _shared(matched)) > _NEARLY_EXACT * _fit(likeness, _shared(labels))
        simpler = len(np.unique(matched)) < 0.8 * len(np.unique(labels))
        if as_good and simpler and likeness.hides_more(twins, FALSE_ALARM):
            labels = matched
    return _measured(likeness, labels) if _shared(labels) else None


def _shared(labels: Labels) -> list[Rows]:
    """The mocks of each seed that has several."""
    rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
    rows = rows[labels[rows].argsort(kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(rows) else []


def _links(likeness: Likeness, labels: Labels, others: Rows, within: bool) -> Pairs:
    """Close pairs of mocks, unless they are stray coincidences or `labels` holds them already."""

    # Two mocks about their own mean are one residual, which is linked twice.
    fewest = 16 if likeness.own_mean and len(labels) < 3 * len(likeness.rows) else 8

    def is_news(pairs: Pairs) -> bool:
        return np.not_equal(*labels[pairs.T]).sum() > _FEWEST_LINKED * len(pairs)

    def close_to(probes: Rows) -> Pairs:
        pairs, by_chance = likeness.close_pairs(probes, others, within)
        if len(probes) == len(labels):
            kept = _crowded(likeness, pairs) | _are_copies(likeness, pairs)
            pairs, by_chance = pairs[kept], by_chance[kept]
        if len(np.unique(pairs[:, 0])) < max(_FEWEST_LINKED * len(probes), fewest):
            pairs = pairs[(by_chance < FALSE_ALARM**2) & _are_copies(likeness, pairs)]
        return pairs if is_news(pairs) else pairs[:0]

    everything = np.arange(len(labels))
    if len(labels) > 4 * _PROBES:
        probes = np.random.default_rng(0).choice(everything, _PROBES, replace=False)
        if not len(pairs := close_to(probes)):
            return pairs
    return close_to(everything)


def _are_copies(likeness: Likeness, pairs: Pairs) -> Bool[np.ndarray, " pairs"]:
    return likeness.of_pairs(pairs) ** 2 > _COPY


def _crowded(likeness: Likeness, pairs: Pairs) -> Bool[np.ndarray, " pairs"]:
    """Which pairs are among many between the same two points, as coincidences are not."""
    ends = likeness.point[pairs]
    _, block, counts = np.unique(ends, axis=0, return_inverse=True, return_counts=True)
    sizes = np.bincount(likeness.point)[ends].min(1)
    return (sizes > 3) & (counts[block] >= np.maximum(sizes / 4, 3))


def _places(likeness: Likeness) -> Labels:
    """Each mock's place in its point's list."""
    return np.concatenate([np.arange(len(rows)) for rows in likeness.rows])


def _column_pairs(likeness: Likeness) -> Pairs:
    """Mocks at the same place in their points' lists, for the places and points that share."""
    if not likeness.columns_agree():
        return np.zeros((0, 2), int)
    places = _places(likeness)
    sums, squares, counts = np.zeros((3, len(places)))
    for rows in _shared(places):
        values = likeness.between(rows, rows) * ~np.eye(len(rows), dtype=bool)
        sums[rows] = values.sum(1)
        squares[rows] = (values**2).sum(1)
        counts[rows] = len(rows) - 1

    def sharing(index: np.ndarray, leak: float) -> Bool[np.ndarray, " mocks"]:
        pairs = np.bincount(index, counts).clip(1)
        means = np.bincount(index, sums) / pairs
        errors = np.sqrt(2 * np.bincount(index, squares)) / pairs
        usual = (means**2).sum() / abs(means).sum()
        weak = means < usual / 3
        # Weak ones that add up to something are only the seeds that happen to be small.
        significant = (means[weak] - leak * usual).sum() > 2 * np.linalg.norm(errors[weak])
        return (significant | ~weak)[index]

    # A sample mean carries some of the shared seeds into every residual.
    kept = sharing(places, likeness.own_mean / (places.max() + 1)) & sharing(likeness.point, 0)
    chains = (rows[kept[rows]] for rows in _shared(places))
    return np.concatenate([np.c_[rows[:-1], rows[1:]] for rows in chains])


def _joined(labels: Labels, pairs: Pairs, point: np.ndarray | None = None) -> Labels:
    """Merge the seeds of each pair in turn; but with `point`, no two that meet at one point."""
    if not len(pairs):
        return labels
    labels = labels.copy()
    members = {labels[rows[0]]: rows for rows in _shared(labels)}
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
    """Give each point's mocks the seeds whose averages, over the other points, they best match."""
    leaders = [np.unique(twins[rows]) for rows in likeness.rows]  # a label is one mock's row
    sums = np.zeros((max(map(len, leaders)), likeness.vectors.shape[1]))
    seed, sign = np.zeros(len(twins), int), np.zeros((len(twins), 1))
    order = likeness.nearest[np.argmax([len(rows) for rows in leaders])]
    for point in np.tile(order, _MATCHING_PASSES):
        rows = leaders[point]
        vectors = likeness.vectors[rows]
        sums[seed[rows]] -= sign[rows] * vectors
        match = vectors @ sums.T / np.linalg.norm(sums, axis=1).clip(1e-300)
        own, seed[rows] = linear_sum_assignment(abs(match), maximize=True)
        sign[rows, 0] = np.where(match[own, seed[rows]] < 0, -1, 1)
        sums[seed[rows]] += sign[rows] * vectors
    # Every mock has been given a seed, so those that match far worse than the rest have none.
    labels = seed[twins]
    groups = _shared(labels)
    fits = np.array([_fit(likeness, [rows]) for rows in groups])
    poor = np.flatnonzero(fits < 0.5 * (fits**2).sum() / fits.sum())
    if len(poor) > len(groups) / 4:  # a few are only the seeds that happen to be small
        for index in poor:
            labels[groups[index]] = len(sums) + twins[groups[index]]
    return labels


def _fit(likeness: Likeness, groups: list[Rows]) -> float:
    """The mean squared likeness within these seeds."""
    return float(np.mean(np.concatenate([likeness.among(rows) for rows in groups]) ** 2))


def _measured(likeness: Likeness, labels: Labels) -> Seeds:
    """Average rho^2 over the seeds that each two points share, so no mock sets its own weight."""
    point, points = likeness.point, len(likeness.rows)
    squares, counts = np.zeros((2, points, points))
    twins, correlations = [], []
    for rows in _shared(labels):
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
    chance = min(np.mean(unrelated**2) if len(unrelated) else 0, 0.5)
    overlap = (squares + squares.T) / np.maximum(counts + counts.T, 1)
    overlap = (overlap - chance) / (1 - chance)
    overlap += 3 * chance * (overlap * (1 - overlap)).clip(0)  # the bias from having few bins
    # One seed looks less alike at distant points only because their covariances differ.
    chained = 1 - squareform(cophenet(single(squareform(1 - overlap, checks=False).clip(0))))
    np.fill_diagonal(chained, 0)
    overlap = np.where(chained > _NEARLY_EXACT, chained, overlap)
    return Seeds(labels, point, overlap, np.concatenate(twins), np.concatenate(correlations))
