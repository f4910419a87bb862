"""A quick polynomial fit to single mocks, which prepares them for the engine.

The engine keeps the principal components that vary most. In mocks, those can be noise, while a
small change of the mean goes unfitted and swamps a small eigenvalue of the covariance. So the pilot
whitens the bins by their scatter, and finds the modes that change with the parameters by more than
noise would. This is reduced-rank regression. Shapes have n mocks, p bins and q such modes.
"""

import math
from functools import partial
from itertools import combinations_with_replacement, count
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.polynomial.legendre import legvander

from jaxemu.core.space import Space
from jaxemu.covariance.matrices import invert_root
from jaxemu.covariance.mean import trend_features
from jaxemu.covariance.realizations.pooled import shrink

_MOST_TERMS = 500
_MOCKS_PER_TERM = 3
_EDGE_WIDTHS = 2.0  # how far a mode must stand above the noise, in Tracy-Widom widths
_INDEPENDENT = 1e-8  # a term is new if the earlier ones leave this share of its length
_MOST_LEVERAGE = 0.99
_LEAST_RANGE = 1.5  # ln y is tried if some bin changes by this factor


class Polynomials(NamedTuple):
    """Orthonormal polynomials at the design points, in order of degree from the constant."""

    values: Float[np.ndarray, "n terms"]
    ends: list[int]  # the number of terms up to each degree, from the first

    @classmethod
    def of(cls, unit: Float[np.ndarray, "n d"]) -> "Polynomials":
        """As many as the design can bear. Of the last degree, there may be only the pure powers."""
        points, dimensions = unit.shape
        most = min(_MOST_TERMS, points // _MOCKS_PER_TERM)
        axes = np.arange(dimensions)
        powers = [np.zeros(dimensions, int)]
        for degree in count(1):
            if math.comb(dimensions + degree, degree) > most:
                powers += list(degree * np.eye(dimensions, dtype=int))
                break
            factors = combinations_with_replacement(axes, degree)
            powers += [np.bincount(factor, minlength=dimensions) for factor in factors]
        legendre = legvander(2 * unit - 1, degree)
        terms = np.transpose([legendre[:, axes, power].prod(1) for power in powers])
        # On a grid, high powers repeat the lower ones.
        new = abs(np.diag(np.linalg.qr(terms, mode="r"))) > _INDEPENDENT * points**0.5
        ends = np.bincount(np.sum(powers, 1)[new]).cumsum()[1:]
        return cls(np.linalg.qr(terms[:, new])[0], np.unique(ends).tolist())

    def held_out(self, y: Float[np.ndarray, "n p"], terms: int) -> Float[np.ndarray, "n p"]:
        """The leave-one-out residuals of a least-squares fit with the first `terms`."""
        values = self.values[:, :terms]
        leverage = (values**2).sum(1, keepdims=True).clip(max=_MOST_LEVERAGE)
        return (y - values @ (values.T @ y)) / (1 - leverage)


def log_trend(unit: np.ndarray, squares: Float[np.ndarray, " n"]) -> Float[np.ndarray, " f"]:
    """How ln <squares> changes over the design, as coefficients of `trend_features`.

    The slopes are shrunk by the share of them that chance explains (James & Stein).
    """
    features = trend_features(unit)
    varying = features[:, 1:] - features[:, 1:].mean(0)
    logs = np.log(squares + 1e-300)
    logs -= logs.mean()
    slopes = np.linalg.lstsq(varying, logs)[0]
    explained = ((varying @ slopes) ** 2).sum()
    by_chance = len(slopes) * ((logs - varying @ slopes) ** 2).sum() / (len(logs) - len(slopes) - 1)
    slopes *= max(1 - by_chance / (explained + 1e-300), 0)
    return np.r_[np.log(np.mean(squares * np.exp(-features[:, 1:] @ slopes)) + 1e-300), slopes]


def amplitudes(
    unit: np.ndarray, residuals: Float[np.ndarray, "n p"], at: np.ndarray | None = None
) -> Float[np.ndarray, "points 1"]:
    """The size of the scatter, as a smooth function whose geometric mean over the design is 1.

    It is evaluated at the design `unit`, or else `at` other points of the unit cube.
    """
    squares = ((residuals / np.linalg.norm(residuals, axis=0).clip(1e-300)) ** 2).sum(1)
    features = trend_features(unit if at is None else at) - trend_features(unit).mean(0)
    return np.exp(features @ log_trend(unit, squares) / 2)[:, None]


def log_volume(unit: np.ndarray, residuals: Float[np.ndarray, "n p"]) -> float:
    """ln sqrt(det) of the residuals' covariance: up to a constant, their negative log-likelihood.

    Their overall amplitude may change with the parameters at no cost.
    """
    upper = np.linalg.qr(residuals / amplitudes(unit, residuals), mode="r")
    return float(np.log(abs(np.diag(upper)) + 1e-300).sum())


def whitening_root(residuals: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "p p"]:
    """A square root of the residuals' covariance, which needs barely more rows than bins."""
    return shrink(residuals.T @ residuals / len(residuals), len(residuals)).root()


class Pilot(NamedTuple):
    """The polynomial fit of the degree that predicts held-out mocks best."""

    unit: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, "n p"]  # transformed, and less their average
    transform: str | None
    polynomials: Polynomials
    residuals: Float[np.ndarray, "n p"]  # held out
    cost: float  # their `log_volume`, in the units of the mocks

    @classmethod
    def of(
        cls, unit: np.ndarray, y: np.ndarray, transform: str | None, polynomials: Polynomials
    ) -> "Pilot":
        jacobian = 0.0
        if transform == "log":
            y = np.log(y)
            jacobian = y.sum(1).mean()
        centred = y - y.mean(0)
        # The residuals must keep more degrees of freedom than there are bins.
        sizes = [terms for terms in polynomials.ends if terms < len(y) - y.shape[1]]
        trials = (polynomials.held_out(centred, terms) for terms in sizes)
        best = min(trials, key=partial(log_volume, unit))
        return cls(unit, centred, transform, polynomials, best, log_volume(unit, best) + jacobian)

    def modes(self) -> tuple[Float[np.ndarray, "p q"], Float[np.ndarray, "q p"]]:
        """The modes in which the mean changes: the matrix that gives their amplitudes, and they.

        The noise in the amplitudes is uncorrelated with that in the rest of the mock.
        """
        size = amplitudes(self.unit, self.residuals)
        root = whitening_root(self.residuals / size)
        inverse = invert_root(root)
        # Weighted least squares gives coefficients whose noise is the same in every direction.
        values = np.linalg.qr(self.polynomials.values / size)[0]
        white = self.y / size @ inverse.T
        coefficients = values.T @ white
        left = white - values @ coefficients
        noise = left.T @ left / (len(values) - len(coefficients))

        rest = np.eye(len(root))
        found = np.zeros((0, len(root)))
        # Weak modes stand out best among the few terms of low degree, so those are searched first.
        for terms in self.polynomials.ends:
            if not len(rest):
                break
            _, singular, axes = np.linalg.svd(coefficients[1:terms] @ rest.T)
            rest = axes @ rest
            tested = rest[: len(singular)]
            level = np.sqrt(((tested @ noise) * tested).sum(1))
            above = singular > level * _noise_edge(terms - 1, len(rest))
            kept = max(np.append(above, False).argmin(), not len(found))
            found = np.vstack([found, rest[:kept]])
            rest = rest[kept:]

        # What the polynomial missed lies mostly along the leading components of its residuals.
        # The engine gets those too, since it may do better.
        scale = np.linalg.norm(self.residuals / size, axis=0)
        _, singular, axes = np.linalg.svd(self.residuals / size / scale, full_matrices=False)
        leading = axes[singular > _noise_edge(*white.shape) / len(white) ** 0.5] * scale
        found = np.linalg.qr(np.vstack([found, leading @ inverse.T]).T)[0]
        return inverse.T @ found, (root @ found).T


def best_pilot(space: Space, theta: np.ndarray, y: np.ndarray, positive: bool) -> Pilot:
    """The best of the fits in the parameters or their logarithms, to y or, if `positive`, ln y."""
    transforms = (
        [None, "log"] if positive and (y.max(0) > _LEAST_RANGE * y.min(0)).any() else [None]
    )
    of_one_sign = [
        name for name, own in space.limits.items() if own.transform is None and own.excludes_zero
    ]
    spaces = [space, space.with_transforms(dict.fromkeys(of_one_sign, "log"))]
    pilots = (
        Pilot.of(space.to_unit(theta), y, transform, polynomials)
        for polynomials in (Polynomials.of(own.to_unit(theta)) for own in spaces)
        for transform in transforms
    )
    return min(pilots, key=lambda pilot: pilot.cost)


def _noise_edge(rows: int, columns: int) -> float:
    """A singular value that a matrix of unit normal noise seldom exceeds (Johnstone 2001)."""
    edge = rows**0.5 + columns**0.5
    return (edge**2 + _EDGE_WIDTHS * edge * (rows**-0.5 + columns**-0.5) ** (1 / 3)) ** 0.5
