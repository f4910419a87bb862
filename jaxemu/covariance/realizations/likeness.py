"""How alike pairs of mocks are, and which are more alike than independent ones could be.

The likeness of two whitened residuals a and b is a correlation coefficient, 2 a.b / (a.a + b.b).
It is 1 for a repeated mock, -1 for a sign-flipped one, and scatters about zero for independent
ones. No test here assumes that the mocks are Gaussian, or that all their bins are independent.
Each measures its own scatter from the mocks.

scripts/check_shared_seeds.py counts the false alarms and the misses that these thresholds give.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betainc, betaincinv, chdtrc

FALSE_ALARM = 1e-5  # the chance that one test finds a pattern in independent mocks

_FALSE_DISCOVERY = 0.02  # the share of the close pairs that may be close by chance
_PARTNERS = 16  # the most close pairs that are kept for one mock
_NEIGHBOURHOOD = 32  # mocks from which to measure the effective number of bins at a point
_NEAR_POINTS = 8  # with which `hides_more` compares each point
_MOST_COMPARED = 256  # mocks of one point that it uses
_FEWEST_PAIRS = 96  # from which it will average a fourth power
_MOST_COLUMN_BINS = 4  # the effective bins that `columns_agree` credits at most, to be cautious
_TIE = 1e-6  # squared distances this close are those of copies
_BLOCK = 2**20  # pairs at a time
_MOST_PRODUCTS = 16 * _BLOCK  # `columns_agree` skips columns to stay near this many pairs
_WEAKEST_MODE = 1e-6  # whitening amplifies no mode by more than the inverse of this

Rows = Int[np.ndarray, " rows"]
Labels = Int[np.ndarray, " mocks"]  # mocks of one seed have one label
Pairs = Int[np.ndarray, "pairs 2"]

NO_PAIRS: Pairs = np.zeros((0, 2), int)


class Likeness(NamedTuple):
    """All the mocks of a suite, one design point after another."""

    vectors: Float[np.ndarray, "mocks p"]  # whitened, with a typical length of 1 at each point
    point: Int[np.ndarray, " mocks"]
    rows: list[Rows]  # those of each point
    nearest: Int[np.ndarray, "n n"]  # for each point, all the points by their distance from it
    own_mean: bool  # whether the residuals are about each point's sample mean

    @classmethod
    def of(
        cls, unit: np.ndarray, residuals: Sequence[np.ndarray], own_mean: bool, modes: int
    ) -> "Likeness":
        """From the design in the unit cube, and each point's residuals.

        Only the leading `modes` principal components are whitened. If there are few seeds, the
        others hold nothing but how the points differ, and must not be amplified.
        """
        sizes = [len(group) for group in residuals]
        point = np.repeat(np.arange(len(sizes)), sizes)
        rows = np.split(np.arange(len(point)), np.cumsum(sizes)[:-1])
        vectors = np.concatenate(residuals)
        for _ in range(2):  # the bins' units and the points' amplitudes each bias the other
            vectors = vectors / np.linalg.norm(vectors, axis=0).clip(1e-300)
            vectors = _without_amplitude(vectors, point, unit)
        _, singular, axes = np.linalg.svd(vectors, full_matrices=False)
        floor = max(singular[:modes][-1], _WEAKEST_MODE * singular[0])
        vectors = _without_amplitude(vectors @ axes.T / np.maximum(singular, floor), point, unit)
        squares = (unit**2).sum(1)
        # Taking away the identity puts each point first in its own list.
        distances = squares + squares[:, None] - 2 * unit @ unit.T - np.eye(len(unit))
        return cls(vectors, point, rows, distances.argsort(1), own_mean)

    def between(self, left: Rows, right: Rows) -> Float[np.ndarray, "left right"]:
        """The likeness of each mock of `left` to each of `right`."""
        summed, differenced = self._squares(left, right)
        return (summed - differenced) / (summed + differenced)

    def of_pairs(self, pairs: Pairs) -> Float[np.ndarray, " pairs"]:
        """The likeness of each pair."""
        summed, differenced = self._pair_squares(pairs)
        return (summed - differenced) / (summed + differenced + 1e-12)

    def among(self, rows: Rows) -> Float[np.ndarray, " pairs"]:
        """The likeness of every two of these mocks."""
        return self.between(rows, rows)[np.triu_indices(len(rows), 1)]

    def columns_agree(self) -> bool:
        """Whether mocks at the same place in different points' lists are correlated.

        A column is all the mocks at one place. The test is a chi-squared on their summed products.
        """
        total = variance = 0.0
        sizes = np.array([len(rows) for rows in self.rows])
        starts = sizes.cumsum() - sizes
        # Shared seeds in any order have one sample mean, which says nothing about their order.
        centres = np.add.reduceat(self.vectors, starts) * ((sizes > 3) / sizes)[:, None]
        centred = self.vectors - centres[self.point]
        stride = max(1, len(self.point) * len(sizes) // _MOST_PRODUCTS)
        columns = range(0, sizes.max(), stride)
        for column in columns:
            vectors = centred[starts[sizes > column] + column]
            products = np.triu(vectors @ vectors.T, 1)
            total += products.sum()
            variance += (products**2).sum()
        # Centred columns add up to zero, so they are not independent.
        if self.own_mean or sizes.max() > 3:
            variance *= np.mean(sizes / np.maximum(sizes - 1, 1))
        bins = np.clip(self._effective_bins().min(), 1, _MOST_COLUMN_BINS)
        dof = max(len(columns) - self.own_mean, 1) * bins
        excess = total * np.sqrt(2 * dof / max(variance, 1e-300))
        return bool(chdtrc(dof, dof + max(excess, 0)) < FALSE_ALARM)

    def listed_twins(self, labels: Labels) -> Pairs:
        """Twins, which are mocks of one seed at one point, if they are listed in a regular way.

        The two ways are as neighbours in the point's list, and as its first and second halves.
        """
        even = [rows for rows in self.rows if len(rows) % 2 == 0 and len(rows) > 2 * self.own_mean]
        if not even:
            return NO_PAIRS
        neighbours = np.concatenate(even).reshape(-1, 2)
        halves = np.concatenate([rows.reshape(2, -1).T for rows in even])
        for pairs in (neighbours, halves):
            products = np.subtract(*self._pair_squares(pairs))
            by_seed = np.bincount(labels[pairs[:, 0]], products)  # only these are independent
            variance = (by_seed**2).sum() * self._sum_factor(pairs[:, 0]).mean()
            if chdtrc(1, products.sum() ** 2 / max(variance, 1e-300)) < FALSE_ALARM:
                return pairs
        return NO_PAIRS

    def close_pairs(
        self, probes: Rows, others: Rows, within: bool
    ) -> tuple[Pairs, Float[np.ndarray, " pairs"]]:
        """Pairs of one of the `probes` and one of `others` that are too alike for chance.

        The partner is at the probe's own point if `within`, and otherwise at another point. The
        pairs are cut by their false discovery rate (Benjamini & Hochberg 1995).

        Returns:
            The pairs, surest first, and for each how many so close chance alone would give.
        """
        dimensions = self._effective_bins()[self.point]
        pairs = [NO_PAIRS]
        chances = [np.zeros(0)]
        trials = 0
        for left, right in self._blocks(probes, others, within):
            summed, differenced = self._squares(left, right)
            # The distance is 0 for copies and 1/2 for unrelated mocks. Two long vectors may share
            # only a rare, large mode, so the divisor is capped at that of two unit vectors.
            distance = np.minimum(summed, differenced) / np.minimum(summed + differenced, 4)
            distance = np.where(left[:, None] == right, 0.5, distance.clip(0, 0.5))
            _, starts, sizes = np.unique(self.point[right], return_index=True, return_counts=True)
            closest = np.minimum.reduceat(distance, starts, 1).repeat(sizes, 1)
            tied = distance <= closest + _TIE
            runner_up = np.minimum.reduceat(np.where(tied, 0.5, distance), starts, 1)
            kept = min(_PARTNERS, len(right))
            best = np.where(tied, distance, 1).argpartition(kept - 1, axis=1)[:, :kept]
            row = np.arange(len(left)).repeat(kept)
            column = best.ravel()
            place = np.searchsorted(starts, column, "right") - 1
            half = np.minimum(dimensions[left[row]], dimensions[right[column]]) / 2
            own = distance[row, column]
            # Skewed mocks crowd together, so a partner must also stand apart from the runner-up.
            in_a_crowd = np.minimum(own / runner_up[row, place], 1) ** half
            # For independent Gaussian mocks the distance has a beta distribution.
            chances.append(np.maximum(2 * sizes[place] * betainc(half, half, own), in_a_crowd))
            pairs.append(np.c_[left[row], right[column]])
            trials += len(left) * len(sizes)
        candidates = np.concatenate(pairs)
        by_chance = trials * np.concatenate(chances)
        order = by_chance.argsort()
        passing = np.flatnonzero(by_chance[order] < _FALSE_DISCOVERY * np.arange(1, len(order) + 1))
        order = order[: passing.max(initial=-1) + 1]
        return candidates[order], by_chance[order]

    def hides_more(self, labels: Labels, false_alarm: float) -> bool:
        """Whether mocks of different `labels` are more alike between points than within them.

        That finds seeds which are shared in no order, and too weakly for single pairs to show.
        """
        within = []
        across = []
        for rows, nearest in zip(self.rows, self.nearest, strict=True):
            if len(rows) > 2 * self.own_mean and len(rows) <= _MOST_COMPARED:
                neighbours = nearest[1 : 1 + _NEAR_POINTS]
                near = np.concatenate([self.rows[i][:_MOST_COMPARED] for i in neighbours])
                within.append(self.between(rows, rows)[labels[rows, None] < labels[rows]])
                across.append(self.between(rows, near)[labels[rows, None] != labels[near]])
        if min(sum(map(len, within)), sum(map(len, across))) < _FEWEST_PAIRS:
            return False
        # A fourth power gives weight to the few pairs that share a seed.
        inner, outer = (np.concatenate(values) ** 4 + 1e-12 for values in (within, across))
        # Two points may be each other's neighbours, which counts their pairs twice.
        variance = sum(
            times * (values.var() / values.mean() ** 2 + 1e-12) / len(values)
            for values, times in ((inner, 1), (outer, 2))
        )
        excess = max(np.log(outer.mean() / inner.mean()), 0)
        return bool(chdtrc(1, excess**2 / variance) < false_alarm)

    def _blocks(self, probes: Rows, others: Rows, within: bool) -> Iterator[tuple[Rows, Rows]]:
        """The comparisons of `close_pairs`, in blocks that fit in memory."""
        for point, rows in enumerate(self.rows):
            left = probes[self.point[probes] == point]
            right = others[(self.point[others] == point) == within]
            if len(left) and not (within and len(rows) <= 1 + self.own_mean):
                for block in np.array_split(left, 1 + len(left) * len(right) // _BLOCK):
                    yield block, right

    def _squares(self, left: Rows, right: Rows) -> tuple[np.ndarray, np.ndarray]:
        """|a + b|^2 and |a - b|^2, which have one distribution if the mocks are independent."""
        first = self.vectors[left]
        second = self.vectors[right]
        lengths = (first**2).sum(1)[:, None] + (second**2).sum(1) + 1e-12
        product = 2 * first @ second.T
        together = self.point[left, None] == self.point[right]
        factor = np.where(together, self._sum_factor(left)[:, None], 1)
        return (lengths + product) * factor, lengths - product

    def _pair_squares(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """As `_squares`, for a list of pairs."""
        first, second = self.vectors[pairs.T]
        together = np.equal(*self.point[pairs.T])
        factor = np.where(together, self._sum_factor(pairs[:, 0]), 1)
        return ((first + second) ** 2).sum(1) * factor, ((first - second) ** 2).sum(1)

    def _sum_factor(self, rows: Rows) -> Float[np.ndarray, " rows"]:
        """The correction to |a + b|^2, which a sample mean of r mocks shrinks by (r - 2) / r."""
        sizes = np.bincount(self.point)[self.point[rows]]
        return sizes / np.maximum(sizes - 2, 1) if self.own_mean else np.ones(len(rows))

    def _effective_bins(self) -> Float[np.ndarray, " n"]:
        """How many independent Gaussian bins would give the median likeness around each point."""
        # Tabulate the median of |likeness| against the number of bins, and invert the table.
        trial = np.geomspace(0.1, self.vectors.shape[1], 64)
        medians = 1 - 2 * betaincinv(trial / 2, trial / 2, 0.25)
        seen = []
        for nearest in self.nearest:
            near = np.concatenate([self.rows[i][:_NEIGHBOURHOOD] for i in nearest[:_NEIGHBOURHOOD]])
            seen.append(np.median(abs(self.among(near[:_NEIGHBOURHOOD]))))
        return np.interp(seen, medians[::-1], trial[::-1])


def _without_amplitude(
    vectors: np.ndarray, point: np.ndarray, unit: np.ndarray
) -> Float[np.ndarray, "mocks p"]:
    """Divide out each point's amplitude.

    With few mocks at a point its own amplitude is noisy, so it is shrunk towards a linear trend.
    """
    sizes = np.bincount(point)
    # A mean of square roots is not ruled by one outlier.
    own = 2 * np.log(np.bincount(point, np.linalg.norm(vectors, axis=1) ** 0.5) / sizes)
    plane = np.c_[np.ones(len(unit)), unit]
    trend = plane @ np.linalg.lstsq(plane, own)[0]
    amplitude = np.exp(trend + (own - trend) * (sizes - 1) / (sizes + 1))
    return vectors / amplitude[point, None]
