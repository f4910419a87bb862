"""The pure functions that answer a call to `Shear`.

Each row of `theta` holds the spectrum's parameters and then every nuisance parameter.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.precision import matmul
from jaxemu.core.prediction import Prediction
from jaxemu.cosmo.power.terms import within
from jaxemu.cosmo.probes.limber import Geometry, pair_products

if TYPE_CHECKING:
    from jaxemu.cosmo.probes.shear import Shear, ShearVector

Xi = tuple[Float[Array, "*batch pairs angles"], Float[Array, "*batch pairs angles"]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Effects:
    """The costly nuisances that a call names. The others are neither compiled nor run."""

    alignments: bool
    shifts: bool


def spin_factor(ell: Any) -> Any:
    """(ell + 2)! / (ell - 2)! / (ell + 1/2)^4, which is zero below ell = 1."""
    inverse = 1 / (ell + 0.5) ** 2
    return (ell > 1) * (1 - 0.25 * inverse) * (1 - 2.25 * inverse)


def _kernels(
    shear: "Shear", row: Array, effects: Effects
) -> tuple[Array, Geometry, Float[Array, "bins cells"]]:
    """The spectrum's parameters, the distances, and each bin's lensing plus alignments."""
    line, count = shear.line, len(shear.space.names)
    row = row * shear.space.guard(row[:count]) * shear.nuisance.guard(row[count:])
    # One split and not slices, whose gradients are slow to compile.
    theta, (amplitude,), (slope,), shifts, biases = jnp.split(
        row, np.cumsum([count, 1, 1, line.bins])
    )
    cosmology = shear.pk.parameters.cosmology(theta)
    geometry, shares = line.geometry(cosmology), line.shares
    if effects.shifts:
        shares = shear.sources.shifted_shares(line.cell_edges, shifts)
    kernels = line.lensing(cosmology, geometry, shares)
    if effects.alignments:
        kernels += amplitude * line.alignment(cosmology, geometry, shares, slope)
    return theta, geometry, kernels * (1 + biases[:, None])


def _wavenumbers(ell: Array, distance: Float[Array, " n"]) -> Float[Array, "n ell"]:
    return (ell.reshape(1, -1) + 0.5) / distance[:, None]


def _limber(shear: "Shear", row: Array, effects: Effects, ell: Array) -> Float[Array, "pairs ell"]:
    theta, geometry, kernels = _kernels(shear, row, effects)
    power = shear.pk.along(theta, _wavenumbers(ell, geometry.nodes), shear.line.z)
    return matmul(shear.line.weights(geometry, kernels), power)


def _whole_and_beyond(
    shear: "Shear", row: Array, effects: Effects, ell: Array
) -> Float[Array, "2 pairs ell"]:
    """`_limber`, and the part of it from outside the spectrum's trained range."""
    pk, line, (theta, geometry, kernels) = shear.pk, shear.line, _kernels(shear, row, effects)
    power = pk.along(theta, _wavenumbers(ell, geometry.nodes), line.z)
    integrand = matmul(line.to_cells, power / geometry.nodes[:, None] ** 2)
    unit = pk.parameters.values(theta)["h"] if pk.units == "h/Mpc" else 1.0
    trained = within(_wavenumbers(ell, geometry.cells) / unit, pk.k_range)
    trained &= within(line.cell_z, pk.z_range)[:, None]
    both = jnp.stack([integrand, jnp.where(trained, 0, integrand)])
    return matmul(pair_products(kernels) * geometry.widths, both)


def c_ell(shear: "Shear", theta: Array, effects: Effects, ell: Array) -> Array:
    spectra = over_rows(lambda row: _limber(shear, row, effects, ell), theta)
    return (spectra * spin_factor(ell.ravel())).reshape(*spectra.shape[:-1], *ell.shape)


def xi(shear: "Shear", theta: Array, effects: Effects, ell: Array, transform: Array) -> Xi:
    both = over_rows(lambda row: matmul(_limber(shear, row, effects, ell), transform), theta)
    return _halves(both)


def extrapolated_c_ell(shear: "Shear", theta: Array, effects: Effects, ell: Array) -> Array:
    share = over_rows(lambda row: _share(*_whole_and_beyond(shear, row, effects, ell)), theta)
    return share.reshape(*share.shape[:-1], *ell.shape)


def extrapolated_xi(
    shear: "Shear", theta: Array, effects: Effects, ell: Array, transform: Array
) -> Xi:
    def share(row: Array) -> Array:
        return _share(*matmul(_whole_and_beyond(shear, row, effects, ell), transform))

    return _halves(over_rows(share, theta))


def _share(whole: Array, beyond: Array) -> Array:
    return beyond / whole


def _halves(both: Float[Array, "*batch pairs bins"]) -> Xi:
    plus, minus = jnp.split(both, 2, axis=-1)
    return plus, minus


def _flat(vector: "ShearVector", both: Xi) -> Float[Array, "*batch p"]:
    return jax.lax.collapse(jnp.stack(both, axis=-3), -3)[..., vector.keep]


def data_vector(
    vector: "ShearVector", theta: Array, effects: Effects, ell: Array, transform: Array
) -> Array:
    return _flat(vector, xi(vector.shear, theta, effects, ell, transform))


def prediction(
    vector: "ShearVector", row: Array, effects: Effects, ell: Array, transform: Array
) -> Prediction:
    shear = vector.shear
    theta, geometry, kernels = _kernels(shear, row, effects)
    power = shear.pk.predict_along(theta, _wavenumbers(ell, geometry.nodes), shear.line.z)
    weights = shear.line.weights(geometry, kernels)
    # What the basis leaves out is smooth in k and z, so it would not average away: one more mode.
    fields = jnp.concatenate([power.mean[None], power.independent_std[None], power.modes])
    both = _halves(matmul(matmul(weights, fields), transform))
    mean, modes = jnp.split(_flat(vector, both), [1])
    return Prediction.of(mean[0], jnp.ones(len(modes)), modes, jnp.zeros_like(mean[0]), False)
