"""Cosmic shear from any power spectrum, in the Limber approximation."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxemu.arguments import unknown_name
from jaxemu.chunks import over_rows
from jaxemu.cosmo import hankel
from jaxemu.cosmo.limber import Distributions, Geometry, LineOfSight, pair_products
from jaxemu.cosmo.parameters import checked
from jaxemu.cosmo.power import PowerSpectrum
from jaxemu.cosmo.power_parameters import MEANINGS
from jaxemu.cosmo.power_terms import within
from jaxemu.covariance.matrices import kept_bins
from jaxemu.io.stored import Stored
from jaxemu.model import call
from jaxemu.moving_prediction import predict_rows
from jaxemu.precision import matmul
from jaxemu.prediction import Prediction
from jaxemu.space import Parameters, Range, Space
from jaxemu.tracing import float_type, namespace

MAX_SHIFT = 0.25
MAX_MULTIPOLE = 1e7
_NODES = 48

Xi = tuple[Float[Array, "*batch pairs angles"], Float[Array, "*batch pairs angles"]]


class Shear(Stored):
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
    line: LineOfSight
    nuisance: Space = eqx.field(static=True)

    def __init__(self, pk: PowerSpectrum, z: ArrayLike, nz: ArrayLike) -> None:
        if not isinstance(pk, PowerSpectrum):
            raise ValueError(
                f'pk must be a PowerSpectrum, as from jaxemu.load("camb"); got {type(pk).__name__}.'
            )
        self.pk = pk.extended()
        self.line = LineOfSight(Distributions(z, nz), _NODES, margin=MAX_SHIFT)
        self.nuisance = _nuisance_space(self.line.sources.bins)
        if shared := set(self.nuisance.names) & set(pk.space.names):
            raise ValueError(f"The spectrum's parameter {min(shared)} has a meaning in Shear too.")

    @property
    def space(self) -> Space:
        """The spectrum's parameters: the columns of an array given as `params`."""
        return self.pk.space

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The source bins of each row of a result."""
        bins = range(self.line.sources.bins)
        return [(i, j) for i in bins for j in bins[i:]]

    def c_ell(self, params: Parameters, ell: ArrayLike) -> Float[Array, "*batch pairs ell"]:
        """The E-mode spectra, with k = (ell + 1/2) / chi and the spin-2 prefactor."""
        return call(_c_ell, self, self.stack(params), _checked_multipoles(ell))

    def xi(self, params: Parameters, edges_arcmin: ArrayLike) -> Xi:
        """xi_plus and xi_minus on a flat sky, averaged over each annulus with weight theta."""
        return call(_xi, self, self.stack(params), *_transform(edges_arcmin))

    def extrapolated_c_ell(
        self, params: Parameters, ell: ArrayLike
    ) -> Float[Array, "*batch pairs ell"]:
        """The share of `c_ell` that comes from beyond the spectrum's trained k and z."""
        return call(_extrapolated_c_ell, self, self.stack(params), _checked_multipoles(ell))

    def extrapolated_xi(self, params: Parameters, edges_arcmin: ArrayLike) -> Xi:
        """The same for `xi`. Its kernels oscillate, so a share can be negative."""
        return call(_extrapolated_xi, self, self.stack(params), *_transform(edges_arcmin))

    def data_vector(
        self, edges_arcmin: ArrayLike, keep: Any = None, nuisance: Sequence[str] = ()
    ) -> "ShearVector":
        """xi_plus and then xi_minus as one flat model with an error, for `Likelihood`.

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
        return ShearVector(self, rows, edges, Space(ranges))

    def stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        """The spectrum's parameters and then every nuisance parameter, as one checked array."""
        given = {}
        if isinstance(params, Mapping):
            given = {name: params[name] for name in params if name in self.nuisance.names}
            params = {name: params[name] for name in params if name not in given}
            for name in params:
                if not (name in MEANINGS or name in self.space.names or self._is_held(name)):
                    raise ValueError(unknown_name(name, self.space.names + self.nuisance.names))
        parts = (
            self.pk.stack(params),
            self.nuisance.stack(dict.fromkeys(self.nuisance.names, 0.0) | given),
        )
        xp = namespace(parts)
        batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return xp.concatenate([xp.broadcast_to(x, (*batch, x.shape[-1])) for x in parts], axis=-1)

    def _is_held(self, name: str) -> bool:
        return name in dict(self.pk.parameters.fixed)

    def _nuisance_ranges(self, wanted: str) -> dict[str, Range]:
        pairs = self.nuisance.limits.items()
        ranges = {n: r for n, r in pairs if wanted in (n, n.rstrip("0123456789").rstrip("_"))}
        if not ranges:
            raise ValueError(unknown_name(wanted, self.nuisance.names))
        return ranges

    def __repr__(self) -> str:
        return f"Shear({self.line.sources.bins} source bins, {self.pk!r})"


class ShearVector(Stored):
    """The data vector of `Shear.data_vector`. It is called like an `Emulator`."""

    shear: Shear
    keep: Int[np.ndarray, " p"]
    edges: tuple[float, ...] = eqx.field(static=True)
    space: Space = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int]:
        return (len(self.keep),)

    def __call__(self, params: Parameters) -> Float[Array, "*batch p"]:
        return call(_vector, self, self._stack(params), *_transform(self.edges))

    def predict(self, params: Parameters) -> Prediction:
        """The vector, and the spectrum's emulation error carried through to it as `modes`."""
        return predict_rows(_prediction, self, self._stack(params), *_transform(self.edges))

    def _stack(self, params: Parameters) -> Float[Any, "*batch d"]:
        if not isinstance(params, Mapping):
            theta = self.space.stack(params)
            params = {name: theta[..., i] for i, name in enumerate(self.space.names)}
        return self.shear.stack(params)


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
    """Multipoles, and the matrix from `_limber` at them to xi_plus and xi_minus side by side."""
    tables = _cached_transform(hankel.checked_edges(edges_arcmin))
    return [np.array(table, float_type()) for table in tables]


@lru_cache(maxsize=16)
def _cached_transform(edges: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    fine, weight, kernel = hankel.annulus_kernels(edges, minus=True)
    ell = hankel.multipoles(fine[-1], per_decade=9)
    return ell, (kernel * weight * _spin_factor(fine) @ hankel.interpolation(ell, fine, 1.5)).T


def _spin_factor(ell: Any) -> Any:
    """(ell + 2)! / (ell - 2)! / (ell + 1/2)^4, which is zero below ell = 1."""
    inverse = 1 / (ell + 0.5) ** 2
    return (ell > 1) * (1 - 0.25 * inverse) * (1 - 2.25 * inverse)


def _kernels(shear: Shear, row: Array) -> tuple[Array, Geometry, Float[Array, "bins cells"]]:
    """The spectrum's parameters, the distances, and each bin's lensing plus alignments."""
    line, count = shear.line, len(shear.space.names)
    row = row * shear.space.guard(row[:count]) * shear.nuisance.guard(row[count:])
    theta, amplitude, slope = row[:count], row[count], row[count + 1]
    shifts, biases = row[count + 2 :].reshape(2, -1)
    cosmology = shear.pk.parameters.cosmology(theta)
    geometry, shares = line.geometry(cosmology), line.shares(shifts)
    kernels = line.lensing(cosmology, geometry, shares)
    kernels += amplitude * line.alignment(cosmology, geometry, shares, slope)
    return theta, geometry, kernels * (1 + biases[:, None])


def _wavenumbers(ell: Array, distance: Float[Array, " n"]) -> Float[Array, "n ell"]:
    return (ell.reshape(1, -1) + 0.5) / distance[:, None]


def _limber(shear: Shear, row: Array, ell: Array) -> Float[Array, "pairs ell"]:
    theta, geometry, kernels = _kernels(shear, row)
    power = shear.pk.along(theta, _wavenumbers(ell, geometry.nodes), shear.line.z)
    return matmul(shear.line.weights(geometry, kernels), power)


def _whole_and_beyond(shear: Shear, row: Array, ell: Array) -> Float[Array, "2 pairs ell"]:
    """`_limber`, and the part of it from outside the spectrum's trained range."""
    pk, line, (theta, geometry, kernels) = shear.pk, shear.line, _kernels(shear, row)
    power = pk.along(theta, _wavenumbers(ell, geometry.nodes), line.z)
    integrand = matmul(line.to_cells, power / geometry.nodes[:, None] ** 2)
    unit = pk.parameters.values(theta)["h"] if pk.units == "h/Mpc" else 1.0
    trained = within(_wavenumbers(ell, geometry.cells) / unit, pk.k_range)
    trained &= within(line.cell_z, pk.z_range)[:, None]
    both = jnp.stack([integrand, jnp.where(trained, 0, integrand)])
    return matmul(pair_products(kernels) * geometry.widths, both)


def _c_ell(shear: Shear, theta: Array, ell: Array) -> Array:
    spectra = over_rows(lambda row: _limber(shear, row, ell), theta)
    return (spectra * _spin_factor(ell.ravel())).reshape(*spectra.shape[:-1], *ell.shape)


def _xi(shear: Shear, theta: Array, ell: Array, transform: Array) -> Xi:
    return _halves(over_rows(lambda row: matmul(_limber(shear, row, ell), transform), theta))


def _extrapolated_c_ell(shear: Shear, theta: Array, ell: Array) -> Array:
    share = over_rows(lambda row: _share(*_whole_and_beyond(shear, row, ell)), theta)
    return share.reshape(*share.shape[:-1], *ell.shape)


def _extrapolated_xi(shear: Shear, theta: Array, ell: Array, transform: Array) -> Xi:
    def share(row: Array) -> Array:
        return _share(*matmul(_whole_and_beyond(shear, row, ell), transform))

    return _halves(over_rows(share, theta))


def _share(whole: Array, beyond: Array) -> Array:
    return beyond / whole


def _halves(both: Float[Array, "*batch pairs bins"]) -> Xi:
    plus, minus = jnp.split(both, 2, axis=-1)
    return plus, minus


def _flat(vector: ShearVector, both: Float[Array, "*rows pairs bins"]) -> Float[Array, "*rows p"]:
    return jnp.stack(_halves(both), axis=-3).reshape(*both.shape[:-2], -1)[..., vector.keep]


def _vector(vector: ShearVector, theta: Array, ell: Array, transform: Array) -> Array:
    def one(row: Array) -> Array:
        return _flat(vector, matmul(_limber(vector.shear, row, ell), transform))

    return over_rows(one, theta)


def _prediction(vector: ShearVector, row: Array, ell: Array, transform: Array) -> Prediction:
    shear = vector.shear
    theta, geometry, kernels = _kernels(shear, row)
    power = shear.pk.predict_along(theta, _wavenumbers(ell, geometry.nodes), shear.line.z)
    weights = shear.line.weights(geometry, kernels)
    # What the basis leaves out is smooth in k and z, so it would not average away: one more mode.
    fields = jnp.concatenate([power.mean[None], power.independent_std[None], power.modes])
    mean, modes = jnp.split(_flat(vector, matmul(matmul(weights, fields), transform)), [1])
    return Prediction.of(mean[0], jnp.ones(len(modes)), modes, jnp.zeros_like(mean[0]), False)
