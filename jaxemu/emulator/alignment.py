"""Lining up a feature that moves with the parameters.

Principal components describe a moving peak or wiggle badly: each position needs a component of its
own. In a coordinate that moves with the feature, a few components do.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.numerics.spline import Spline

_OVERSAMPLING = 4
_TEMPLATE_PASSES = 3


class Alignment(Stored, kind="alignment"):
    """A coordinate in which a feature stays at `home`: x less a shift, quadratic in the inputs.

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
        products, x = _products(space.to_unit(space.stack(theta))), np.asarray(positions, float)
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
        share, odds = (x - low) / (high - low), np.e**shift
        return low + (high - low) * share * odds / (1 + share * (odds - 1))


class Axis(Stored, kind="axis"):
    """The nodes along one axis of an emulator's output, in a coordinate that may be aligned."""

    spline: Spline
    alignment: Alignment | None = None

    def place(self, values: Mapping[str, Any], x: Array) -> Array:
        """Where the points `x` of one run lie among the nodes."""
        moving = self.alignment
        return x if moving is None else moving.moved(x, -moving.shift(values))

    def nodes(self, values: Mapping[str, Any]) -> Float[np.ndarray, "*batch nodes"]:
        """Where the nodes lie in each run's own coordinate: the points to train on."""
        nodes, moving = self.spline.nodes, self.alignment
        return nodes if moving is None else moving.moved(nodes, moving.shift(values)[..., None])

    def covering(self, shifts: Float[np.ndarray, " n"]) -> "Axis":
        """With more nodes at each end, so that the old range stays covered after any shift."""
        x = self.spline.nodes
        first, last = x[1] - x[0], x[-1] - x[-2]
        below = x[0] - first * np.arange(np.ceil(max(shifts.max(), 0) / first), 0, -1)
        above = x[-1] + last * np.arange(1, 1 + np.ceil(max(-shifts.min(), 0) / last))
        return dataclasses.replace(self, spline=Spline(np.concatenate([below, x, above])))


def _products(unit: Any) -> Any:
    xp = np if isinstance(unit, np.ndarray) else jnp
    affine = xp.concatenate([xp.ones_like(unit[..., :1]), 2 * unit - 1], axis=-1)
    return affine[..., :, None] * affine[..., None, :]


def locate(x: Float[ArrayLike, " m"], y: Float[ArrayLike, "n *rows m"]) -> Float[np.ndarray, " n"]:
    """Each run's shift along the last axis, where its slope best matches the other runs'."""
    spline, curves = Spline(x), np.asarray(y, float)
    nodes = spline.nodes
    fine = np.linspace(nodes[0], nodes[-1], _OVERSAMPLING * len(nodes))
    slopes = np.diff(spline.resample(curves, fine).reshape(len(curves), -1, len(fine)))
    slopes -= np.median(slopes, axis=-1, keepdims=True)  # a tilt is no feature
    size, runs = 2 * len(fine), np.arange(len(curves))
    spectra, frequency = np.fft.rfft(slopes, size), np.fft.rfftfreq(size)
    template, lags = spectra[0], np.zeros(len(curves))
    for _ in range(_TEMPLATE_PASSES):
        match = np.fft.irfft((spectra * template.conj()).sum(1), size)
        best = match.argmax(1)
        left, top, right = (match[runs, (best + i) % size] for i in (-1, 0, 1))
        vertex = (right - left) / (2 * (2 * top - left - right) + 1e-300)
        lags = (best + size // 2) % size - size // 2 + vertex
        template = (spectra * np.exp(2j * np.pi * frequency * lags[:, None, None])).mean(0)
    return (fine[1] - fine[0]) * (lags - lags.mean())
