"""A function of the parameters, k and z, as a spectrum and a baryon factor both are.

At fixed k and z it is a `Model` of the parameters alone.
"""

import dataclasses
from functools import cache
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.tracing import is_traced
from jaxemu.core.checks import as_floats, range_guard, within
from jaxemu.core.model import Fitted, Model
from jaxemu.core.prediction import Prediction, predict_rows
from jaxemu.core.propagation import drawn, is_propagating
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.cosmo.power.parameters import PowerParameters
from jaxemu.cosmo.power.simulator_error import SimulatorError
from jaxemu.cosmo.power.tails import K_LIMITS, Z_LIMITS, Tails, shipped_tails
from jaxemu.cosmo.power.terms import UNITS, Factor, Query, Term
from jaxemu.emulator.emulator import Emulator

Limits = tuple[float, float]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """The options of a call. If `paired`, k has one row for each redshift."""

    units: str
    linear: bool = False
    paired: bool = False

    @staticmethod
    def of(units: str, linear: bool = False, paired: bool = False) -> "Request":
        """The one object with these options, which a jitted call then compares by identity."""
        if not isinstance(units, str) or units not in UNITS:
            raise ValueError(f'units must be "1/Mpc" or "h/Mpc"; got {units!r}.')
        return _interned(units, bool(linear), paired)


_interned = cache(Request)


class PowerFunction(Fitted):
    """The exponential of a sum of `terms`, at any k and z. `at` makes a `Model` of it.

    `params` is a mapping from names to values, or an array (..., d) in the order of `space.names`.
    k is in 1/Mpc and P in Mpc^3, or with `units="h/Mpc"` in h/Mpc and (Mpc/h)^3. Outside the
    domain, in the parameters, k or z, concrete input raises ValueError and traced input gives NaN.
    """

    parameters: PowerParameters
    terms: tuple[Term, ...]
    factors: tuple[Factor, ...] = eqx.field(default=(), kw_only=True)
    tails: Tails | None = eqx.field(default=None, kw_only=True)
    source_error: SimulatorError | None = eqx.field(default=None, kw_only=True)  # if it is wanted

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

    @property
    def engine(self) -> Emulator | None:
        first, *others = (own for term in self.terms for own in term.surface.emulators)
        return None if others else first

    @property
    def own_grid(self) -> tuple[Float[np.ndarray, " nk"], Float[np.ndarray, " nz"]]:
        """The training k, in `units`, and z. For a sum of parts it is an even grid of the range."""
        rows, columns = self.terms[0].surface.rows, self.terms[0].surface.columns
        if not (self.engine and rows and columns):
            return np.geomspace(*self.k_range, 200), np.unique(np.linspace(*self.z_range, 5))
        k = np.exp(columns.spline.nodes)
        # Rounding undoes the trip through the logarithm, so that z = 0.5 prints as that.
        z = np.expm1(rows.spline.nodes).round(14)
        return k.clip(*self.k_range), z.clip(*self.z_range)

    def __call__(
        self, params: Parameters, k: ArrayLike, z: ArrayLike, units: str = "1/Mpc"
    ) -> Float[Array, "*batch_z_k"]:
        """The values, of shape (..., nz, nk). A scalar k or z drops its axis."""
        return self._values(params, k, z, Request.of(units))

    def predict(
        self,
        params: Parameters,
        k: ArrayLike,
        z: ArrayLike,
        units: str = "1/Mpc",
        linear: bool = False,
    ) -> Prediction:
        """The values and the emulator's error. `with_simulator_error` adds that of its source."""
        return self._predictions(params, k, z, Request.of(units, linear))

    def along(
        self,
        params: Parameters,
        k: Float[ArrayLike, "nz nk"],
        z: Float[ArrayLike, " nz"],
        units: str = "1/Mpc",
        linear: bool = False,
    ) -> Float[Array, "*batch nz nk"]:
        """The values with a row of k for each redshift, as a Limber integral needs them."""
        return self._values(params, k, z, Request.of(units, linear, paired=True))

    def predict_along(
        self,
        params: Parameters,
        k: Float[ArrayLike, "nz nk"],
        z: Float[ArrayLike, " nz"],
        units: str = "1/Mpc",
        linear: bool = False,
    ) -> Prediction:
        """`along`, with the emulator's error."""
        return self._predictions(params, k, z, Request.of(units, linear, paired=True))

    def at(self, k: ArrayLike, z: ArrayLike, units: str = "1/Mpc", linear: bool = False) -> Model:
        """A `Model` of the parameters alone, with all else precomputed. It is the fastest way."""
        if is_traced((k, z)):
            raise ValueError(
                "`at` precomputes, so it needs concrete k and z. Call the model itself."
            )
        k, z = (
            np.array(axis, float) for axis in self._checked_axes(k, z, Request.of(units, linear))
        )
        terms = self.terms_for(linear)
        spare = self.spare_names(linear)
        info = Info() if linear else self.info  # the scores are those of the nonlinear spectrum
        in_range = not self.factors and all(_covers(term, k, z, units) for term in terms)
        source_error = None if linear else self.source_error
        if (
            in_range
            and not source_error
            and (emulator := _as_one_emulator(terms, self.space, k, z))
        ):
            return EmulatedGrid(self.parameters, spare, emulator, info=info)
        function = PowerFunction(
            self.parameters,
            tuple(term.at(k, z, units) for term in terms),
            factors=() if linear else self.factors,
            tails=None if in_range else self.tails,
            source_error=source_error,
        )
        return SummedGrid(self.parameters, spare, function, k, z, Request.of(units), info=info)

    def extended(self) -> Self:
        """The same inside the trained range, and continued for any k and for z to 1500.

        The error of `predict` grows with the distance beyond that range.
        """
        if not self.terms[0].is_factor:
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
        k_low, k_high = self.k_range
        z_low, z_high = self.z_range
        return (
            f"{type(self).__name__}({', '.join(self.space.names)}; k {k_low:.3g} to {k_high:.3g} "
            f"{self.units}, z {z_low:.3g} to {z_high:.3g}{', extended' if self.tails else ''})"
        )

    def _values(self, params: Parameters, k: Any, z: Any, request: Request) -> Array:
        if is_propagating():
            return self._predictions(params, k, z, request).mean
        return call(_for_each_row, self, *self._inputs(params, k, z, request))

    def _predictions(self, params: Parameters, k: Any, z: Any, request: Request) -> Prediction:
        def predict() -> Prediction:
            return predict_rows(PowerFunction._error, self, *self._inputs(params, k, z, request))

        return drawn(predict, (self, request), k, z)

    def _inputs(self, params: Parameters, k: Any, z: Any, request: Request) -> tuple[Any, ...]:
        theta = self.parameters.stack(params, self.spare_names(request.linear))
        k, z = self._checked_axes(k, z, request)
        self._check_derived(theta, k, request)
        return theta, k, z, request

    def _checked_axes(self, k: Any, z: Any, request: Request) -> tuple[Any, Any]:
        """k and z as floats, refused if they are concrete and out of range."""
        k, z = as_floats(k, "k"), as_floats(z, "z")
        if request.paired and (k.ndim != 2 or z.shape != k.shape[:1]):
            raise ValueError(f"k must be (nz, nk) and z (nz,); got shapes {k.shape} and {z.shape}.")
        if not request.paired and max(k.ndim, z.ndim) > 1:
            raise ValueError(
                f"k and z must be numbers or vectors; got shapes {k.shape} and {z.shape}. `along` "
                "takes one row of k for each redshift."
            )
        for term in self.terms_for(request.linear):
            k_limits, z_limits, advice = self._limits(term)
            if not isinstance(z, jax.core.Tracer):
                range_guard("z", z, z_limits, advice=advice)
            if term.units != request.units:
                self.parameters.require(["h"], f"Converting from {term.units} to {request.units}")
            elif not isinstance(k, jax.core.Tracer):
                range_guard("k", k, k_limits, f" {term.units}", advice)
        return k, z

    def _check_derived(self, theta: Any, k: Any, request: Request) -> None:
        """Check a concrete cosmology against another model's domain, and k in the trained units."""
        terms = [
            term
            for term in self.terms_for(request.linear)
            if term.domain or term.units != request.units
        ]
        if not terms or isinstance(theta, jax.core.Tracer):
            return
        values = self.parameters.values(np.asarray(theta))
        for term in terms:
            if term.domain is not None:
                term.domain.stack({name: values[name] for name in term.domain.names})
            if term.units == request.units or is_traced((k, values["h"])):
                continue
            if theta.size and k.size:
                scale = np.asarray(Query(values, k, k, request.units).k_unit(term.units))
                ends = np.outer([scale.min(), scale.max()], [np.min(k), np.max(k)])
                k_limits, _, advice = self._limits(term)
                advice = f"It was given in {request.units}. {advice}"
                range_guard("k", ends, k_limits, f" {term.units}", advice)

    def _limits(self, term: Term) -> tuple[Limits, Limits, str]:
        """The limits of k and z, and advice for a value beyond them."""
        if self.tails:
            return K_LIMITS, Z_LIMITS, ""
        return term.k_range, term.z_range, "`extended()` continues the spectrum beyond it."

    def _query(self, row: Array, k: Any, z: Any, request: Request) -> Query:
        rows_of_k = k if request.paired else k.reshape(1, k.size)
        return Query(self.parameters.values(row), rows_of_k, z.ravel(), request.units)

    def _value(self, row: Array, k: Any, z: Any, request: Request) -> Array:
        query = self._query(row, k, z, request)
        logs = [
            term.extended_log(query, self.tails) if self.tails else term.log(query)
            for term in self.terms_for(request.linear)
        ]
        if not request.linear:
            logs += [factor.log(query) for factor in self.factors]
        value = jnp.exp(sum(logs[1:], logs[0])) * self.space.guard(row)
        return value.reshape(k.shape if request.paired else z.shape + k.shape)

    def _error(self, row: Array, k: Any, z: Any, request: Request) -> Prediction:
        query = self._query(row, k, z, request)
        terms = self.terms_for(request.linear)
        errors = [term.error(query, self.tails is not None) for term in terms]
        if self.tails:
            # What the other factors do beyond their range is part of the spectrum's own table.
            tabulated = [term for term in terms if term.role not in ("simulations", "cold")]
            errors += [term.extrapolation_error(query, self.parameters) for term in tabulated]
        if not request.linear:
            errors += [factor.error(query) for factor in self.factors]
            errors += [self.source_error.at(query)] if self.source_error else []
        return Prediction.sum_of_errors(errors).about(self._value(row, k, z, request), True)


def _for_each_row(function: PowerFunction, theta: Array, *shared: Any) -> Array:
    return over_rows(lambda row: function._value(row, *shared), theta)


class FixedGrid(Model):
    """A spectrum at fixed k and z, from `at`. It takes the parameters as the spectrum does."""

    parameters: PowerParameters
    spare: tuple[str, ...] = eqx.field(static=True)  # these have no effect, and may be left out

    output_name: ClassVar[str] = "power"

    @property
    def space(self) -> Space:
        return self.parameters.space

    @property
    def is_logarithmic(self) -> bool:
        return True

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        return self.parameters.stack(params, self.spare)

    def accepts(self, name: str) -> bool:
        return self.parameters.accepts(name)

    def stands_for(self, name: str) -> str:
        return self.parameters.stands_for(name) or name


class EmulatedGrid(FixedGrid):
    """A grid for which the interpolation could be folded into the basis of one emulator."""

    emulator: Emulator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.emulator.shape

    @property
    def engine(self) -> Emulator:
        return self.emulator

    def value(self, row: Float[Array, " d"], *shared: Any) -> Array:
        return self.emulator.value(row)

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        return self.emulator.error(row)

    # Going straight to the emulator spares each call the arrays of the amplitude's conversion.
    def values_at(self, theta: Float[Any, "*batch d"], *shared: Any) -> Array:
        return self.emulator.values_at(theta)

    def predictions_at(self, theta: Float[Any, "*batch d"], *shared: Any) -> Prediction:
        return self.emulator.predictions_at(theta)


class SummedGrid(FixedGrid):
    """A grid on which the terms are still summed, and some interpolated, at each call."""

    function: PowerFunction
    k: np.ndarray
    z: np.ndarray
    request: Request

    @property
    def shape(self) -> tuple[int, ...]:
        return self.z.shape + self.k.shape

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        theta = super().stack(params)
        self.function._check_derived(theta, self.k, self.request)
        return theta

    def value(self, row: Float[Array, " d"], *shared: Any) -> Array:
        return self.function._value(row, self.k, self.z, self.request)

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        return self.function._error(row, self.k, self.z, self.request)


def _covers(term: Term, k: np.ndarray, z: np.ndarray, units: str) -> bool:
    return term.units == units and within(k, term.k_range).all() and within(z, term.z_range).all()


def _as_one_emulator(
    terms: tuple[Term, ...], space: Space, k: np.ndarray, z: np.ndarray
) -> Emulator | None:
    """The terms as one emulator of these points, if interpolating is a constant linear map."""
    emulator, *others = (own for term in terms for own in term.surface.emulators)
    rows, columns = terms[0].surface.rows, terms[0].surface.columns
    if others or emulator.space.names != space.names:
        return None
    if not (rows and columns) or rows.alignment or columns.alignment:
        return None

    def interpolate(grid: np.ndarray) -> np.ndarray:
        at_z = rows.spline.resample(grid, np.log1p(z.ravel()), -2)
        at_k = columns.spline.resample(at_z, np.log(k.ravel()))
        return at_k.reshape(len(grid), *z.shape, *k.shape)

    return emulator.mapped(interpolate)


def _overlap(ranges: list[Limits]) -> Limits:
    return max(low for low, _ in ranges), min(high for _, high in ranges)
