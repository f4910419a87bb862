"""How alike pairs of mocks are, and which are more alike than independent ones could be.

The likeness of whitened residuals a and b is 2 a.b / (a.a + b.b). It is 1 for a repeated mock, -1
for a sign-flipped one, and scatters about zero for independent ones. No test here takes the mocks
to be Gaussian, or all their bins to matter: each measures its own scatter from them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import betainc, betaincinv, chdtrc

FALSE_ALARM = 1e-5  # the chance that one test finds a pattern in independent mocks

_FALSE_LINKS = 0.02  # the share of the close pairs that may be close by chance
_PARTNERS = 16  # the most close pairs that are kept for one mock
_NEIGHBOURHOOD = 32  # mocks from which to measure how many bins matter at a point
_FEWEST_PAIRS = 96  # from which to average a fourth power
_TIE = 1e-6  # squared distances this close are those of copies
_BLOCK = 2**20  # pairs at a time

Rows = Int[np.ndarray, " rows"]
Labels = Int[np.ndarray, " mocks"]  # mocks of one seed have one label
Pairs = Int[np.ndarray, "pairs 2"]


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

        Only so many `modes` are whitened. If the seeds are few, the weaker ones hold nothing but
        how the points differ, and must stay weak.
        """
        sizes = [len(group) for group in residuals]
        point = np.repeat(np.arange(len(sizes)), sizes)
        rows = np.split(np.arange(len(point)), np.cumsum(sizes)[:-1])
        vectors = np.concatenate(residuals)
        for _ in range(2):
            vectors = _level(vectors / np.linalg.norm(vectors, axis=0).clip(1e-300), point, unit)
        _, strengths, axes = np.linalg.svd(vectors, full_matrices=False)
        floor = max(strengths[:modes][-1], 1e-6 * strengths[0])
        vectors = _level(vectors @ axes.T / np.maximum(strengths, floor), point, unit)
        squares = (unit**2).sum(1)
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
        """Whether mocks at the same place in different points' lists go together."""
        total = variance = 0.0
        sizes = np.array([len(rows) for rows in self.rows])
        starts = sizes.cumsum() - sizes
        # Shared seeds in any order have one sample mean, which says nothing about their order.
        centres = np.add.reduceat(self.vectors, starts) * ((sizes > 3) / sizes)[:, None]
        centred = self.vectors - centres[self.point]
        stride = max(1, len(self.point) * len(sizes) // (16 * _BLOCK))
        columns = range(0, sizes.max(), stride)
        for column in columns:
            vectors = centred[starts[sizes > column] + column]
            products = np.triu(vectors @ vectors.T, 1)
            total += products.sum()
            variance += (products**2).sum()
        if (
            self.own_mean or sizes.max() > 3
        ):  # the columns then add up to zero, so they are not independent
            variance *= np.mean(sizes / np.maximum(sizes - 1, 1))
        freedom = max(len(columns) - self.own_mean, 1) * np.clip(self._dimensions().min(), 1, 4)
        excess = total * np.sqrt(2 * freedom / max(variance, 1e-300))
        return bool(chdtrc(freedom, freedom + max(excess, 0)) < FALSE_ALARM)

    def listed_twins(self, labels: Labels) -> Pairs:
        """Pairs within each point, if neighbours in its list, or its two halves, go together."""
        even = [rows for rows in self.rows if len(rows) % 2 == 0 and len(rows) > 2 * self.own_mean]
        if not even:
            return np.zeros((0, 2), int)
        neighbours = np.concatenate(even).reshape(-1, 2)
        halves = np.concatenate([rows.reshape(2, -1).T for rows in even])
        for pairs in (neighbours, halves):
            products = np.subtract(*self._pair_squares(pairs))
            by_seed = np.bincount(labels[pairs[:, 0]], products)  # only these are independent
            variance = (by_seed**2).sum() * self._sum_factor(pairs[:, 0]).mean()
            if chdtrc(1, products.sum() ** 2 / max(variance, 1e-300)) < FALSE_ALARM:
                return pairs
        return np.zeros((0, 2), int)

    def close_pairs(
        self, probes: Rows, others: Rows, within: bool
    ) -> tuple[Pairs, Float[np.ndarray, " pairs"]]:
        """Partners of the `probes` among `others` at their own point, or else at the rest.

        The surest come first, with the number of pairs as close that chance would give. The cut
        is that of Benjamini & Hochberg (1995).
        """
        dimensions = self._dimensions()[self.point]
        pairs, chances, trials = [np.zeros((0, 2), int)], [np.zeros(0)], 0
        for left, right in self._blocks(probes, others, within):
            summed, differenced = self._squares(left, right)
            # Two long vectors may share a rare, large mode. A seed shows in all the rest too.
            distance = np.minimum(summed, differenced) / np.minimum(summed + differenced, 4)
            distance = np.where(left[:, None] == right, 0.5, distance.clip(0, 0.5))
            _, starts, sizes = np.unique(self.point[right], return_index=True, return_counts=True)
            closest = np.minimum.reduceat(distance, starts, 1).repeat(sizes, 1)
            tied = distance <= closest + _TIE
            runner_up = np.minimum.reduceat(np.where(tied, 0.5, distance), starts, 1)
            kept = min(_PARTNERS, len(right))
            best = np.where(tied, distance, 1).argpartition(kept - 1, axis=1)[:, :kept]
            row, column = np.arange(len(left)).repeat(kept), best.ravel()
            place = np.searchsorted(starts, column, "right") - 1
            half = np.minimum(dimensions[left[row]], dimensions[right[column]]) / 2
            own = distance[row, column]
            # Skewed mocks crowd together, so a partner must also stand apart from the runner-up.
            in_a_crowd = np.minimum(own / runner_up[row, place], 1) ** half
            chances.append(np.maximum(2 * sizes[place] * betainc(half, half, own), in_a_crowd))
            pairs.append(np.c_[left[row], right[column]])
            trials += len(left) * len(sizes)
        candidates, by_chance = np.concatenate(pairs), trials * np.concatenate(chances)
        order = by_chance.argsort()
        passing = np.flatnonzero(by_chance[order] < _FALSE_LINKS * np.arange(1, len(order) + 1))
        order = order[: passing.max(initial=-1) + 1]
        return candidates[order], by_chance[order]

    def hides_more(self, labels: Labels, false_alarm: float) -> bool:
        """Whether mocks of different `labels` are more alike between points than within them.

        That finds seeds which are shared in no order, and too weakly for single pairs to show.
        """
        within, across = [], []
        for rows, nearest in zip(self.rows, self.nearest, strict=True):
            if len(rows) > 2 * self.own_mean and len(rows) <= 8 * _NEIGHBOURHOOD:
                near = np.concatenate([self.rows[i][: 8 * _NEIGHBOURHOOD] for i in nearest[1:9]])
                within.append(self.between(rows, rows)[labels[rows, None] < labels[rows]])
                across.append(self.between(rows, near)[labels[rows, None] != labels[near]])
        if min(sum(map(len, within)), sum(map(len, across))) < _FEWEST_PAIRS:
            return False
        inner, outer = (np.concatenate(values) ** 4 + 1e-12 for values in (within, across))
        # Two points may be each other's neighbours, which counts their pairs twice.
        variance = sum(
            times * (values.var() / values.mean() ** 2 + 1e-12) / len(values)
            for values, times in ((inner, 1), (outer, 2))
        )
        excess = max(np.log(outer.mean() / inner.mean()), 0)
        return bool(chdtrc(1, excess**2 / variance) < false_alarm)

    def _blocks(self, probes: Rows, others: Rows, within: bool) -> Iterator[tuple[Rows, Rows]]:
        for point, rows in enumerate(self.rows):
            left = probes[self.point[probes] == point]
            right = others[(self.point[others] == point) == within]
            if len(left) and not (within and len(rows) <= 1 + self.own_mean):
                for block in np.array_split(left, 1 + len(left) * len(right) // _BLOCK):
                    yield block, right

    def _squares(self, left: Rows, right: Rows) -> tuple[np.ndarray, np.ndarray]:
        """|a + b|^2 and |a - b|^2, which have one distribution if the mocks are independent."""
        first, second = self.vectors[left], self.vectors[right]
        lengths = (first**2).sum(1)[:, None] + (second**2).sum(1) + 1e-12
        product = 2 * first @ second.T
        together = self.point[left, None] == self.point[right]
        factor = np.where(together, self._sum_factor(left)[:, None], 1)
        return (lengths + product) * factor, lengths - product

    def _pair_squares(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.vectors[pairs.T]
        together = np.equal(*self.point[pairs.T])
        factor = np.where(together, self._sum_factor(pairs[:, 0]), 1)
        return ((first + second) ** 2).sum(1) * factor, ((first - second) ** 2).sum(1)

    def _sum_factor(self, rows: Rows) -> Float[np.ndarray, " rows"]:
        """Taking away the sample mean of r mocks shrinks the sum of two by (r - 2) / r."""
        sizes = np.bincount(self.point)[self.point[rows]]
        return sizes / np.maximum(sizes - 2, 1) if self.own_mean else np.ones(len(rows))

    def _dimensions(self) -> Float[np.ndarray, " n"]:
        """How many bins matter around each point, from the median likeness there."""
        bins = self.vectors.shape[1]
        trial = np.geomspace(0.1, bins, 64)
        medians = 1 - 2 * betaincinv(trial / 2, trial / 2, 0.25)
        seen = []
        for nearest in self.nearest:
            near = np.concatenate([self.rows[i][:_NEIGHBOURHOOD] for i in nearest[:_NEIGHBOURHOOD]])
            near = near[:_NEIGHBOURHOOD]
            seen.append(np.median(abs(self.among(near))))
        return np.interp(seen, medians[::-1], trial[::-1])


def _level(
    vectors: np.ndarray, point: np.ndarray, unit: np.ndarray
) -> Float[np.ndarray, "mocks p"]:
    """Divide out each point's amplitude. Where it has few mocks, that is mostly a smooth trend."""
    sizes = np.bincount(point)
    own = 2 * np.log(np.bincount(point, np.linalg.norm(vectors, axis=1) ** 0.5) / sizes)
    plane = np.c_[np.ones(len(unit)), unit]
    trend = plane @ np.linalg.lstsq(plane, own)[0]
    amplitude = np.exp(trend + (own - trend) * (sizes - 1) / (sizes + 1))
    return vectors / amplitude[point, None]
