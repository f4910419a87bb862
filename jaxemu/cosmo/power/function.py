"""A function of the parameters, k and z: what a spectrum and a baryon factor have in common."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.tracing import is_traced
from jaxemu.core.model import Model, call
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Stored
from jaxemu.cosmo.power.calls import (
    Request,
    check_cosmology,
    checked_points,
    evaluate,
    predict,
    rows_of_values,
)
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.tails import Tails, shipped_tails
from jaxemu.cosmo.power.terms import Factor, Term, within
from jaxemu.emulator.emulator import Emulator


class PowerFunction(Model):
    """exp of a sum of `terms`, at any k and z.

    `params` is a mapping from names to values, or an array (..., d) in the order of `space.names`.
    k is in 1/Mpc and P in Mpc^3, or with `units="h/Mpc"` in h/Mpc and (Mpc/h)^3. Outside the
    domain, in the parameters, k or z, concrete input raises ValueError and traced input gives NaN.
    """

    parameters: PowerParameters
    terms: tuple[Term, ...]
    factors: tuple[Factor, ...] = eqx.field(default=(), kw_only=True)
    tails: Tails | None = eqx.field(default=None, kw_only=True)

    @property
    def space(self) -> Space:
        """The free parameters and their domain."""
        return self.parameters.space

    @property
    def units(self) -> str:
        """The units of k in the training data, and of `k_range`."""
        return self.terms[0].units

    @property
    def k_range(self) -> tuple[float, float]:
        """The trained range of k, which `extended()` does not change."""
        return _overlap([term.k_range for term in self.terms if term.units == self.units])

    @property
    def z_range(self) -> tuple[float, float]:
        """The trained range of z, which `extended()` does not change."""
        return _overlap([term.z_range for term in self.terms])

    def __call__(
        self, params: Parameters, k: ArrayLike, z: ArrayLike, units: str = "1/Mpc"
    ) -> Float[Array, "*batch_z_k"]:
        """The values, of shape (..., nz, nk). A scalar k or z drops its axis."""
        return evaluate(self, params, k, z, Request(units))

    def predict(
        self,
        params: Parameters,
        k: ArrayLike,
        z: ArrayLike,
        units: str = "1/Mpc",
        linear: bool = False,
    ) -> Prediction:
        """The values and the emulator's error, which leaves out that of the simulator itself."""
        return predict(self, params, k, z, Request(units, linear))

    def along(
        self,
        params: Parameters,
        k: Float[ArrayLike, "nz nk"],
        z: Float[ArrayLike, " nz"],
        units: str = "1/Mpc",
        linear: bool = False,
    ) -> Float[Array, "*batch nz nk"]:
        """The values with a row of k for each redshift, as a Limber integral needs them."""
        return evaluate(self, params, k, z, Request(units, linear, paired=True))

    def predict_along(
        self,
        params: Parameters,
        k: Float[ArrayLike, "nz nk"],
        z: Float[ArrayLike, " nz"],
        units: str = "1/Mpc",
        linear: bool = False,
    ) -> Prediction:
        """`along`, with the emulator's error."""
        return predict(self, params, k, z, Request(units, linear, paired=True))

    def at(
        self, k: ArrayLike, z: ArrayLike, units: str = "1/Mpc", linear: bool = False
    ) -> "FixedGrid":
        """A function of the parameters alone, with all else precomputed: the fastest way."""
        request = Request(units, linear)
        if is_traced((k, z)):
            raise ValueError(
                "`at` precomputes, so it needs concrete k and z. Call the model itself."
            )
        k, z = (np.array(axis, float) for axis in checked_points(self, None, k, z, request))
        terms = self.terms_for(linear)
        constant = not self.factors and all(_covers(term, k, z, units) for term in terms)
        if constant and len(terms) == 1 and (emulator := _on_points(terms[0], k, z)):
            return FixedGrid(self.parameters, emulator, (), None, self.spare_names(linear))
        terms = tuple(term.at(k, z, units) for term in terms)
        factors, tails = () if linear else self.factors, None if constant else self.tails
        function = PowerFunction(self.parameters, terms, factors=factors, tails=tails)
        return FixedGrid(self.parameters, function, (k, z), units, self.spare_names(linear))

    def extended(self) -> Self:
        """The same inside the trained range, and continued for any k and for z to 1500.

        The error of `predict` grows with the distance beyond that range.
        """
        if self.terms[0].role != "baryons":
            self.parameters.require(("omega_m", "omega_b", "h", "n_s"), "Extending a spectrum")
            if not self.parameters.knows("A_s"):
                self.parameters.require(["sigma_8"], "Extending a spectrum")
        return self if self.tails else dataclasses.replace(self, tails=shipped_tails())

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        """The free parameters as one array, after defaults, conversions and the range check."""
        return self.parameters.stack(params)

    def terms_for(self, linear: bool) -> tuple[Term, ...]:
        """The terms of the function itself, or of its linear spectrum."""
        if linear:
            raise ValueError("This model has no linear spectrum.")
        return self.terms

    def spare_names(self, linear: bool) -> tuple[str, ...]:
        """The parameters that have no effect, and so may be left out."""
        return ()

    def __repr__(self) -> str:
        (k_low, k_high), (z_low, z_high) = self.k_range, self.z_range
        return (
            f"{type(self).__name__}({', '.join(self.space.names)}; k {k_low:.3g} to {k_high:.3g} "
            f"{self.units}, z {z_low:.3g} to {z_high:.3g}{', extended' if self.tails else ''})"
        )


class FixedGrid(Stored):
    """A spectrum at fixed k and z, from `at`. It is called like an `Emulator`."""

    parameters: PowerParameters
    model: Any  # an Emulator of these very points, or a PowerFunction and its `points`
    points: tuple[np.ndarray, ...]
    units: str | None = eqx.field(static=True)
    spare: tuple[str, ...] = eqx.field(static=True)

    @property
    def space(self) -> Space:
        """The free parameters and their domain."""
        return self.parameters.space

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one spectrum."""
        return self.points[1].shape + self.points[0].shape if self.points else self.model.shape

    def __call__(self, params: Parameters) -> Float[Array, "*batch_z_k"]:
        if self.units is None:
            return call(_emulated, self.model, self.stack(params))
        return call(_values_on_grid, self, self.stack(params))

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        """The free parameters as one array, checked also against what follows from them."""
        theta = self.parameters.stack(params, self.spare)
        if self.units is not None:
            check_cosmology(self.model, theta, self.points[0], Request(self.units))
        return theta

    def predict(self, params: Parameters) -> Prediction:
        """The values and the emulator's error."""
        theta = self.parameters.stack(params, self.spare)
        if self.units is None:
            return self.model.predict(theta)
        return self.model.predict(theta, *self.points, self.units)

    def __repr__(self) -> str:
        return f"FixedGrid({', '.join(self.space.names)} -> shape {self.shape})"


def _values_on_grid(grid: FixedGrid, theta: Array) -> Array:
    k, z = grid.points
    return rows_of_values(grid.model, theta, k, z, Request(str(grid.units)))


def _emulated(emulator: Emulator, theta: Array) -> Array:
    return emulator(theta)


def _covers(term: Term, k: np.ndarray, z: np.ndarray, units: str) -> bool:
    return term.units == units and within(k, term.k_range).all() and within(z, term.z_range).all()


def _on_points(term: Term, k: np.ndarray, z: np.ndarray) -> Emulator | None:
    """The term as one emulator of these points, if interpolating it is a constant linear map."""
    rows, columns, (emulator, *others) = (
        term.surface.rows,
        term.surface.columns,
        term.surface.emulators,
    )
    if others or not (rows and columns) or rows.alignment or columns.alignment:
        return None

    def interpolate(grid: np.ndarray) -> np.ndarray:
        grid = rows.spline.resample(grid, np.log1p(z.ravel()), -2)
        return columns.spline.resample(grid, np.log(k.ravel())).reshape(
            len(grid), *z.shape, *k.shape
        )

    return emulator.mapped(interpolate)


def _overlap(ranges: list[tuple[float, float]]) -> tuple[float, float]:
    return max(low for low, _ in ranges), min(high for _, high in ranges)
