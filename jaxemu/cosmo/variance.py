"""The rms of the linear density field in spheres."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.precision import einsum
from jaxemu._jax.tracing import is_traced
from jaxemu.cosmo.parameters import checked, floats
from jaxemu.numerics.quadrature import wavenumber_grid

RADIUS_LIMITS = (0.01, 200.0)  # in Mpc: what the wavenumber grid resolves


def sigma_from_table(k: ArrayLike, power: ArrayLike, radius: ArrayLike) -> Float[Array, "*shape"]:
    """The rms sigma(R) of a tabulated spectrum, in top-hat spheres of `radius` Mpc.

    `k` is in 1/Mpc and `power` in Mpc^3, of shape (..., len(k)). The result has shape
    (..., *radius.shape).
    """
    return _sigma_from_table(*checked_table(k, power), checked("radius", radius, *RADIUS_LIMITS))


@jax.jit
@jax.numpy_rank_promotion("allow")
def _sigma_from_table(k: Array, power: Array, radius: Array) -> Array:
    return jnp.sqrt(variance(dimensionless_on_grid(k, power), radius))


def variance(on_grid: Float[Array, "*z grid"], radius: Array) -> Float[Array, "*z_radius"]:
    """sigma^2(R) from Delta^2 on `wavenumber_grid()`."""
    k, weights = wavenumber_grid()
    window = _top_hat_squared(k * jnp.reshape(radius, (-1, 1)))
    result = einsum("...k,rk->...r", on_grid * weights, window)
    return result.reshape(on_grid.shape[:-1] + jnp.shape(radius))


def _top_hat_squared(x: Array) -> Array:
    """The squared top-hat window. Oscillations that the grid would alias fade to their mean."""
    small = x < 0.5
    s = jnp.where(small, x, 0.5) ** 2
    series = 1 - s / 10 * (1 - s / 28 * (1 - s / 54 * (1 - s / 88 * (1 - s / 130))))
    x = jnp.where(small, 0.5, x)
    inverse = 1 / x
    exact = (jnp.sin(x) * inverse - jnp.cos(x)) ** 2
    mean = (1 + inverse**2) / 2
    resolved = jnp.exp(-((jnp.minimum(x, 50.0) / 14) ** 6))
    return jnp.where(small, series**2, 9 * inverse**4 * (resolved * exact + (1 - resolved) * mean))


def dimensionless_on_grid(k: Array, power: Float[Array, "*z k"]) -> Float[Array, "*z grid"]:
    """Delta^2 on `wavenumber_grid()`, interpolated and extrapolated linearly in log-log."""
    ln_k = jnp.log(k)
    ln_grid = jnp.log(wavenumber_grid()[0])
    table = jnp.log(power) + 3 * ln_k - jnp.log(2 * jnp.pi**2)
    left = jnp.clip(jnp.searchsorted(ln_k, ln_grid, method="compare_all") - 1, 0, len(k) - 2)
    fraction = (ln_grid - ln_k[left]) / (ln_k[left + 1] - ln_k[left])
    return jnp.exp(table[..., left] + fraction * (table[..., left + 1] - table[..., left]))


def checked_table(k: ArrayLike, power: ArrayLike) -> tuple[Any, Any]:
    """A tabulated spectrum as floats, refused unless k increases and the power is positive."""
    wavenumbers = checked("k", k, 1e-7, 1e6)
    values = floats("the spectrum", power)
    if wavenumbers.ndim != 1 or len(wavenumbers) < 2 or values.shape[-1:] != wavenumbers.shape:
        raise ValueError(
            f"k must be a vector along the spectrum's last axis: k has shape {wavenumbers.shape} "
            f"and the spectrum {values.shape}"
        )
    if not is_traced(wavenumbers) and not (np.diff(wavenumbers) > 0).all():
        raise ValueError("k must increase")
    if not is_traced(values) and not (np.isfinite(values) & (values > 0)).all():
        raise ValueError("the spectrum must be positive and finite")
    return wavenumbers, values
