"""Lining up a feature that moves with the parameters.

Principal components describe a moving peak or wiggle badly: each position needs a component of its
own. In a coordinate that moves with the feature, a few components do.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.tracing import namespace
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.numerics.spline import Spline

_OVERSAMPLING = 4  # curves are cross-correlated on a grid this many times finer than their own
_TEMPLATE_PASSES = 3  # each pass matches the runs to their mean, as the last pass aligned them


class Alignment(Stored, kind="alignment"):
    """A coordinate in which a feature stays at `home`.

    It is x less a shift, which is a quadratic function of the parameters.

    With `ends` the shift applies to the logit of x between them, so both ends stay in place. The
    shift need not be exact, since training and prediction use the same one.
    """

    polynomial: Float[np.ndarray, "d+1 d+1"]
    space: Space = eqx.field(static=True)
    home: float = eqx.field(static=True)
    ends: tuple[float, float] | None = eqx.field(static=True)

    @classmethod
    def fit(
        cls,
        space: Space,
        theta: Parameters,
        positions: Float[ArrayLike, " n"],
        ends: tuple[float, float] | None = None,
    ) -> "Alignment":
        """Follow the `positions` of the feature in the runs at `theta`, by least squares."""
        products = _products(space.to_unit(space.stack(theta)))
        x = np.asarray(positions, float)
        if x.shape != products.shape[:1] or not np.isfinite(x).all():
            raise ValueError(f"Give one finite position for each of the {len(products)} runs.")
        home = float(x.mean())
        shifts = x - home
        if ends is not None:
            low, high = ends = float(ends[0]), float(ends[1])
            if not ((x > low) & (x < high)).all():
                raise ValueError(f"Every position must lie between the ends, {low:g} and {high:g}.")
            shifts = np.log((x - low) / (high - x) * (high - home) / (home - low))
        size = products.shape[-1]
        used = np.ones((size, size), bool)
        if len(x) < size * (size + 1):  # fewer than two runs for each term: stay linear
            used[1:] = False
        polynomial = np.zeros((size, size))
        polynomial[used] = np.linalg.lstsq(products[:, used], shifts)[0]
        return cls(polynomial, space, home, ends)

    def shift(self, values: Mapping[str, Any]) -> Float[Any, " *batch"]:
        """How far the feature lies from `home`; `values` holds at least the names of `space`."""
        unit = self.space.to_unit({name: values[name] for name in self.space.names})
        return (_products(unit) * self.polynomial[(None,) * (unit.ndim - 1)]).sum((-2, -1))

    def moved(self, x: Any, shift: Any) -> Any:
        """`x` moved by `shift`: from the aligned coordinate to a run's, or by -shift back."""
        if self.ends is None:
            return x + shift
        low, high = self.ends
        fraction = (x - low) / (high - low)
        odds = np.e**shift
        return low + (high - low) * fraction * odds / (1 + fraction * (odds - 1))


class Axis(Stored, kind="axis"):
    """The nodes along one axis of an emulator's output, in a coordinate that may be aligned."""

    spline: Spline
    alignment: Alignment | None = None

    def place(self, values: Mapping[str, Any], x: Array) -> Array:
        """The points `x` in the nodes' coordinate, for one set of parameter `values`."""
        alignment = self.alignment
        return x if alignment is None else alignment.moved(x, -alignment.shift(values))

    def nodes(self, values: Mapping[str, Any]) -> Float[np.ndarray, "*batch nodes"]:
        """Where the nodes lie in each run's own coordinate: the points to train on."""
        if self.alignment is None:
            return self.spline.nodes
        return self.alignment.moved(self.spline.nodes, self.alignment.shift(values)[..., None])

    def covering(self, shifts: Float[np.ndarray, " n"]) -> "Axis":
        """This axis with more nodes at each end, so that it covers its range after any shift."""
        x = self.spline.nodes
        first, last = np.diff(x)[[0, -1]]  # the steps at the two ends
        below = x[0] - first * np.arange(np.ceil(max(shifts.max(), 0) / first), 0, -1)
        above = x[-1] + last * np.arange(1, 1 + np.ceil(max(-shifts.min(), 0) / last))
        return dataclasses.replace(self, spline=Spline(np.concatenate([below, x, above])))


def _products(unit: Any) -> Any:
    """The terms of a quadratic in the unit cube: each product of two of 1 and 2 unit - 1."""
    xp = namespace(unit)
    affine = xp.concatenate([xp.ones_like(unit[..., :1]), 2 * unit - 1], axis=-1)
    return affine[..., :, None] * affine[..., None, :]


def locate(x: Float[ArrayLike, " m"], y: Float[ArrayLike, "n *rows m"]) -> Float[np.ndarray, " n"]:
    """The position of each run's feature along the last axis, in units of x, about their mean.

    It is the shift at which the run's slope best correlates with the other runs' slopes.
    """
    spline = Spline(x)
    fine = np.linspace(spline.nodes[0], spline.nodes[-1], _OVERSAMPLING * len(spline.nodes))
    curves = spline.resample(np.asarray(y, float), fine)
    slopes = np.diff(curves.reshape(len(curves), -1, len(fine)))
    slopes -= np.median(slopes, axis=-1, keepdims=True)  # an overall tilt is not a feature
    size = 2 * len(fine)  # padded, so that the correlation does not wrap around
    spectra = np.fft.rfft(slopes, size)
    template = spectra[0]
    for _ in range(_TEMPLATE_PASSES):
        correlation = np.fft.irfft((spectra * template.conj()).sum(1), size)
        peak = correlation.argmax(1)
        # A parabola through the peak and its two neighbours places it between the samples.
        left, top, right = np.take_along_axis(correlation, (peak[:, None] + [-1, 0, 1]) % size, 1).T
        vertex = (right - left) / (2 * (2 * top - left - right) + 1e-300)
        lags = (peak + size // 2) % size - size // 2 + vertex
        phases = np.exp(2j * np.pi * np.fft.rfftfreq(size) * lags[:, None, None])
        template = (spectra * phases).mean(0)
    return (fine[1] - fine[0]) * (lags - lags.mean())
