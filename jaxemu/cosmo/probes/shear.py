"""Cosmic shear from any power spectrum, in the Limber approximation."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.precision import matmul
from jaxemu._jax.tracing import float_type, namespace
from jaxemu.core.checks import column_names, kept_bins, unknown_name, within
from jaxemu.core.model import Model
from jaxemu.core.prediction import Prediction
from jaxemu.core.space import Parameters, Range, Space
from jaxemu.core.stored import Node
from jaxemu.cosmo.parameters import checked
from jaxemu.cosmo.power.spectrum import PowerSpectrum, require_spectrum
from jaxemu.cosmo.probes import hankel
from jaxemu.cosmo.probes.limber import Geometry, LineOfSight, pair_products
from jaxemu.cosmo.probes.tracers import Distributions

Xi = tuple[Float[Array, "*batch pairs angles"], Float[Array, "*batch pairs angles"]]

MAX_SHIFT = 0.25
MAX_MULTIPOLE = 1e7
_NODES = 48


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Effects:
    """The costly nuisances that a call names. The others are neither compiled nor run."""

    intrinsic_alignments: bool
    redshift_shifts: bool


class Shear(Node):
    """Tomographic shear spectra and correlation functions: `Shear(pk, z, nz)`.

    Pairs of source bins run (0, 0), (0, 1), ... with i <= j. `params` holds the spectrum's
    parameters and any of these, which are 0 when left out:

    - `A_IA`, `eta_IA`: nonlinear alignments of amplitude A_IA ((1 + z) / 1.62)^eta_IA;
    - `delta_z_0`, ...: each bin's sources follow n(z - delta_z);
    - `m_0`, ...: each bin's shear is multiplied by 1 + m.

    Args:
        pk: The total-matter spectrum, which is extended beyond its range. For baryons pass a
            model that has them, or `pk.times(factor)`.
        z, nz: Redshifts, and each bin's distribution (bins, len(z)) in any normalisation.
    """

    pk: PowerSpectrum
    sources: Distributions
    line: LineOfSight
    nuisance: Space = eqx.field(static=True)

    def __init__(self, pk: PowerSpectrum, z: ArrayLike, nz: ArrayLike) -> None:
        if require_spectrum(pk).is_cold:
            raise ValueError(
                "This is a spectrum of cold matter, but massive neutrinos lens too. Give one of "
                'all matter, such as "mira-titan".'
            )
        self.pk = pk.extended()
        self.sources = Distributions(z, nz)
        self.line = LineOfSight(self.sources, _NODES, margin=MAX_SHIFT)
        self.nuisance = _nuisance_space(self.line.bins)
        if shared := set(self.nuisance.names) & set(pk.space.names):
            raise ValueError(f"The spectrum's parameter {min(shared)} has a meaning in Shear too.")

    @property
    def space(self) -> Space:
        """The spectrum's parameters: the columns of an array given as `params`."""
        return self.pk.space

    @property
    def needs_float64(self) -> bool:
        return self.pk.needs_float64

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The source bins of each row of a result."""
        bins = range(self.line.bins)
        return [(i, j) for i in bins for j in bins[i:]]

    def c_ell(self, params: Parameters, ell: ArrayLike) -> Float[Array, "*batch pairs ell"]:
        """The E-mode spectra, with k = (ell + 1/2) / chi and the spin-2 prefactor."""
        return self._for_each_row(Shear._c_ell, params, _checked_multipoles(ell))

    def xi(self, params: Parameters, edges_arcmin: ArrayLike) -> Xi:
        """xi_plus and xi_minus on a flat sky, averaged over each annulus with weight theta."""
        return self._for_each_row(Shear._xi, params, *_transform(edges_arcmin))

    def extrapolated_c_ell(
        self, params: Parameters, ell: ArrayLike
    ) -> Float[Array, "*batch pairs ell"]:
        """The share of `c_ell` that comes from beyond the spectrum's trained k and z."""
        return self._for_each_row(Shear._extrapolated_c_ell, params, _checked_multipoles(ell))

    def extrapolated_xi(self, params: Parameters, edges_arcmin: ArrayLike) -> Xi:
        """The same for `xi`. Its kernels oscillate, so a share can be negative."""
        return self._for_each_row(Shear._extrapolated_xi, params, *_transform(edges_arcmin))

    def data_vector(
        self, edges_arcmin: ArrayLike, keep: Any = None, nuisance: Sequence[str] = ()
    ) -> "ShearVector":
        """xi_plus and then xi_minus as one flat `Model` with an error, for `Likelihood`.

        Args:
            keep: The points to return, as indices or a mask: a `TwoPoint`'s `index`.
            nuisance: The parameters to add to its `space`. "delta_z" and "m" mean every bin's.
        """
        edges = hankel.checked_edges(edges_arcmin)
        size = 2 * len(self.pairs) * (len(edges) - 1)
        ranges = self.space.limits
        for name in [nuisance] if isinstance(nuisance, str) else nuisance:
            ranges |= self._nuisance_ranges(name)
        rows = kept_bins(slice(None) if keep is None else keep, size)
        return ShearVector(self, rows.astype(np.int32), *_cached_transform(edges), Space(ranges))

    def _for_each_row(self, at_point: Callable[..., Any], params: Parameters, *shared: Any) -> Any:
        return call(_for_each_row, self, *self._stack(params), *shared, at_point=at_point)

    def _stack(self, params: Any) -> tuple[Float[Any, "*batch d"], Effects]:
        """The spectrum's parameters and then every nuisance parameter, as one checked array."""
        given = {}
        if (names := column_names(params)) is not None:
            given = {name: params[name] for name in names if name in self.nuisance.names}
            params = {name: params[name] for name in names if name not in given}
            for name in params:
                if not self.pk.parameters.accepts(name):
                    message = self.pk.parameters.unknown(name, self.nuisance.names)
                    raise ValueError(self._misnumbered(name) or message)
        parts = (
            self.pk.stack(params),
            self.nuisance.stack(dict.fromkeys(self.nuisance.names, 0.0) | given),
        )
        xp = namespace(parts)
        batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        theta = xp.concatenate([xp.broadcast_to(x, (*batch, x.shape[-1])) for x in parts], axis=-1)
        return theta, Effects("A_IA" in given, any(name.startswith("delta_z") for name in given))

    def _misnumbered(self, name: Any) -> str | None:
        """Surveys count bins from 1, so their m1 is m_0 here, and m_1 must not be suggested."""
        if not re.fullmatch(r"(m|d(elta)?_?z)_?\d+", str(name), re.IGNORECASE):
            return None
        advice = (
            f"Source bins count from 0 to {self.line.bins - 1}, so the first bin's parameters are "
            "m_0 and delta_z_0."
        )
        return unknown_name(name, self.nuisance.names, advice)

    def _nuisance_ranges(self, wanted: str) -> dict[str, Range]:
        pairs = self.nuisance.limits.items()
        ranges = {n: r for n, r in pairs if wanted in (n, n.rstrip("0123456789").rstrip("_"))}
        if not ranges:
            raise ValueError(self._misnumbered(wanted) or unknown_name(wanted, self.nuisance.names))
        return ranges

    def __repr__(self) -> str:
        return f"Shear({self.line.bins} source bins, {self.pk!r})"

    # The methods below work under jit, on one row of `_stack`.

    def _kernels(
        self, row: Array, effects: Effects
    ) -> tuple[Array, Geometry, Float[Array, "bins cells"]]:
        """The spectrum's parameters, the distances, and each bin's lensing plus alignments."""
        line = self.line
        count = len(self.space.names)
        row = row * self.space.guard(row[:count]) * self.nuisance.guard(row[count:])
        # One split, since the gradients of several slices are slow to compile.
        theta, (A_IA,), (eta_IA,), shifts, biases = jnp.split(
            row, np.cumsum([count, 1, 1, line.bins])
        )
        cosmology = self.pk.parameters.cosmology(theta)
        geometry = line.geometry(cosmology)
        shares = line.shares
        if effects.redshift_shifts:
            shares = self.sources.shifted_shares(line.cell_edges, shifts)
        kernels = line.lensing(cosmology, geometry, shares)
        if effects.intrinsic_alignments:
            kernels += A_IA * line.intrinsic_alignment(cosmology, geometry, shares, eta_IA)
        return theta, geometry, kernels * (1 + biases[:, None])

    def _limber(self, row: Array, effects: Effects, ell: Any) -> Float[Array, "pairs ell"]:
        theta, geometry, kernels = self._kernels(row, effects)
        power = self.pk.along(theta, _wavenumbers(ell, geometry.nodes), self.line.z)
        return matmul(self.line.weights(geometry, kernels), power)

    def _whole_and_beyond(
        self, row: Array, effects: Effects, ell: Array
    ) -> Float[Array, "2 pairs ell"]:
        """The Limber integral, and the part of it from outside the spectrum's trained range."""
        pk = self.pk
        line = self.line
        theta, geometry, kernels = self._kernels(row, effects)
        power = pk.along(theta, _wavenumbers(ell, geometry.nodes), line.z)
        integrand = matmul(line.to_cells, power / geometry.nodes[:, None] ** 2)
        unit = pk.parameters.values(theta)["h"] if pk.units == "h/Mpc" else 1.0
        trained = within(_wavenumbers(ell, geometry.cells) / unit, pk.k_range)
        trained &= within(line.cell_z, pk.z_range)[:, None]
        both = jnp.stack([integrand, jnp.where(trained, 0, integrand)])
        return matmul(pair_products(kernels) * geometry.widths, both)

    def _c_ell(self, row: Array, effects: Effects, ell: Array) -> Array:
        spectra = self._limber(row, effects, ell) * spin_factor(ell.ravel())
        return spectra.reshape(len(spectra), *ell.shape)

    def _xi(self, row: Array, effects: Effects, ell: Array, transform: Array) -> Xi:
        return _plus_and_minus(matmul(self._limber(row, effects, ell), transform))

    def _extrapolated_c_ell(self, row: Array, effects: Effects, ell: Array) -> Array:
        whole, beyond = self._whole_and_beyond(row, effects, ell)
        return (beyond / whole).reshape(len(whole), *ell.shape)

    def _extrapolated_xi(self, row: Array, effects: Effects, ell: Array, transform: Array) -> Xi:
        whole, beyond = matmul(self._whole_and_beyond(row, effects, ell), transform)
        return _plus_and_minus(beyond / whole)


class ShearVector(Model):
    """The data vector of `Shear.data_vector`.

    Its error is that of the spectrum and its tails. A mapping may also hold nuisance parameters
    that are not in `space`.
    """

    shear: Shear
    keep: Int[np.ndarray, " p"]
    ell: Float[np.ndarray, " ell"]
    to_xi: Float[np.ndarray, "ell angles"]
    space: Space = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.keep),)

    def value(self, row: Float[Array, " all"], *shared: Any) -> Float[Array, " p"]:
        (effects,) = shared
        return self._flat(self.shear._limber(row, effects, self.ell))

    def error(self, row: Float[Array, " all"], *shared: Any) -> Prediction:
        shear = self.shear
        theta, geometry, kernels = shear._kernels(row, *shared)
        power = shear.pk.predict_along(theta, _wavenumbers(self.ell, geometry.nodes), shear.line.z)
        # The spectrum's "independent" error is interpolated from far fewer nodes than the integral
        # has, so it would not average away. It becomes one more mode.
        fields = jnp.concatenate([power.mean[None], power.independent_std[None], power.modes])
        projected = self._flat(matmul(shear.line.weights(geometry, kernels), fields))
        mean, modes = projected[0], projected[1:]
        sources = (((power.sources, "independent"), 1), *power.sources)
        error = Prediction.of_error(jnp.ones(len(modes)), modes, jnp.zeros_like(mean), sources)
        return error.about(mean, relative=False)

    def inputs(self, params: Parameters) -> tuple[Float[Any, "*batch all"], Effects]:
        if column_names(params) is None:
            theta = self.space.stack(params)
            params = {name: theta[..., i] for i, name in enumerate(self.space.names)}
        return self.shear._stack(params)

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        nuisance = self.shear.nuisance.names
        for name in column_names(params) or ():
            if name in nuisance and name not in self.space.names:
                raise ValueError(f"To vary {name} here, give it to `data_vector` as a `nuisance`.")
        every = [*self.shear.space.names, *nuisance]
        return self.inputs(params)[0][..., [every.index(name) for name in self.space.names]]

    def accepts(self, name: str) -> bool:
        shear = self.shear
        is_nuisance = name in shear.nuisance.names or shear._misnumbered(name) is not None
        return is_nuisance or shear.pk.parameters.accepts(name)

    def stands_for(self, name: str) -> str:
        return self.shear.pk.parameters.stands_for(name) or name

    def _flat(self, spectra: Float[Array, "*fields pairs ell"]) -> Float[Array, "*fields p"]:
        both = jnp.stack(_plus_and_minus(matmul(spectra, self.to_xi)), axis=-3)
        return jax.lax.collapse(both, -3)[..., self.keep]


def spin_factor(ell: Any) -> Any:
    """(ell + 2)! / (ell - 2)! / (ell + 1/2)^4, which is zero below ell = 1."""
    inverse = 1 / (ell + 0.5) ** 2
    return (ell > 1) * (1 - 0.25 * inverse) * (1 - 2.25 * inverse)


def _for_each_row(shear: Shear, theta: Array, *shared: Any, at_point: Callable[..., Any]) -> Any:
    return over_rows(lambda row: at_point(shear, row, *shared), theta)


def _wavenumbers(ell: Any, distance: Float[Array, " n"]) -> Float[Array, "n ell"]:
    return (ell.reshape(1, -1) + 0.5) / distance[:, None]


def _plus_and_minus(both: Float[Array, "*batch pairs bins"]) -> Xi:
    plus, minus = jnp.split(both, 2, axis=-1)
    return plus, minus


def _nuisance_space(bins: int) -> Space:
    shifts = {f"delta_z_{i}": (-MAX_SHIFT, MAX_SHIFT) for i in range(bins)}
    biases = {f"m_{i}": Range(-0.5, 0.5, hint="The shear is scaled by 1 + m.") for i in range(bins)}
    return Space({"A_IA": (-10.0, 10.0), "eta_IA": (-10.0, 10.0), **shifts, **biases})


def _checked_multipoles(ell: ArrayLike) -> Any:
    ell = checked("ell", ell, 0.0, MAX_MULTIPOLE)
    if ell.ndim > 1:
        raise ValueError(f"ell must be a number or a vector; got shape {ell.shape}.")
    return ell


def _transform(edges_arcmin: Any) -> list[np.ndarray]:
    """Multipoles, and the matrix from spectra at them to xi_plus and xi_minus side by side."""
    tables = _cached_transform(hankel.checked_edges(edges_arcmin))
    return [np.array(table, float_type()) for table in tables]


@lru_cache(maxsize=16)
def _cached_transform(edges: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    fine, weight, kernel = hankel.annulus_kernels(edges, minus=True)
    ell = hankel.multipoles(fine[-1], per_decade=9)
    weighted = kernel * weight * spin_factor(fine)
    return ell, (weighted @ hankel.interpolation(ell, fine, 1.5)).T
