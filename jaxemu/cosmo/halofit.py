"""Halofit (Takahashi et al. 2012), with the massive-neutrino terms of Bird et al. (2012).

The neutrino coefficients are those that CAMB pairs with Takahashi's fit.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxemu._jax.precision import matmul
from jaxemu.cosmo.background import hubble_squared, redshifts
from jaxemu.cosmo.parameters import Cosmology, Params, for_each
from jaxemu.cosmo.variance import checked_table, dimensionless_on_grid
from jaxemu.numerics.quadrature import newton, wavenumber_grid


def halofit(
    params: Params,
    k: ArrayLike,
    z: ArrayLike,
    linear: ArrayLike,
    *,
    evolving_w: bool = False,
) -> Float[Array, "*z k"]:
    """The nonlinear P(k, z) in Mpc^3 that goes with any tabulated linear spectrum.

    Args:
        params: one cosmology; omega_m, h, w_0, w_a and omega_nu matter.
        k: increasing wavenumbers in 1/Mpc. To find the nonlinear scale the table is continued as
            a power law, so it should reach 10/Mpc, and more above z = 2.
        z: a redshift, or a vector of them.
        linear: the linear spectrum in Mpc^3, of shape (*z.shape, len(k)).
        evolving_w: the fit was made for constant w. Give it w(z), as CAMB does, instead of w_0,
            as pyccl does.
    """
    cosmology = Cosmology.of(params)
    z = redshifts(z)
    k, linear = checked_table(k, linear)
    if linear.shape[:-1] != z.shape:
        raise ValueError(f"linear has shape {linear.shape}; z and k need {z.shape + k.shape}")
    if any(jnp.ndim(leaf) for leaf in jax.tree.leaves(cosmology)):
        raise ValueError("halofit takes one cosmology and its table; use jax.vmap for several")
    return for_each(_from_table, cosmology, k, z, linear, options=(bool(evolving_w),))


def _from_table(cosmology: Cosmology, k: Array, z: Array, linear: Array, evolving_w: bool) -> Array:
    volume = k**3 / (2 * jnp.pi**2)
    on_grid = dimensionless_on_grid(k, linear)
    return linear * boost(cosmology, k, z, linear * volume, on_grid, evolving_w)


def boost(
    cosmology: Cosmology,
    k: Float[Array, "*#z k"],
    z: Float[Array, "*z"],
    linear: Float[Array, "*z k"],
    on_grid: Float[Array, "*z grid"],
    evolving_w: bool = False,
    concentration: Float[Array, "*z"] | float = 1.0,
) -> Float[Array, "*z k"]:
    """P_nonlinear / P_linear, given the linear Delta^2 at `k` and on `wavenumber_grid()`.

    This is Takahashi et al. (2012), Appendix A. `concentration` multiplies halo concentrations.
    The fit's coefficient c is divided by its square root, an exponent chosen on Mira-Titan's runs.
    """
    ln_radius, n, curvature = (x[..., None] for x in nonlinear_scale(on_grid))
    ln_y = jnp.log(k) + ln_radius
    neutrinos = cosmology.omega_nu / cosmology.omega_m
    matter, dark = (x[..., None] for x in _densities(cosmology, z, evolving_w))
    ln_size = -0.5 * jnp.log(concentration)[..., None]
    one_halo = _one_halo(ln_y, n, curvature, matter, dark, ln_size) * (1 + 0.977 * neutrinos)

    alpha = abs(6.0835 + 1.3373 * n - 0.1959 * n**2 - 5.5274 * curvature)
    beta = 2.0379 - 0.7354 * n + 0.3157 * n**2 + 1.2490 * n**3 + 0.3980 * n**4 - 0.1682 * curvature
    beta += neutrinos * (1.081 + 0.395 * n**2)
    k_h = k / cosmology.h
    raised = linear * (1 + neutrinos * 47.48 * k_h**2 / (1 + 1.5 * k_h**2))
    y = jnp.exp(ln_y)
    two_halo = jnp.exp(beta * jnp.log1p(raised) - y / 4 - y**2 / 8) / (1 + alpha * raised)
    return two_halo + one_halo * jnp.exp(-jnp.log(linear))


def nonlinear_scale(on_grid: Float[Array, "*z grid"]) -> tuple[Array, Array, Array]:
    """ln R where the Gaussian-filtered variance is 1, and n_eff and C there (Eqs. A4-A5)."""
    k, weights = wavenumber_grid()
    powers = weights[:, None] * k[:, None] ** np.array([0, 2, 4])

    def moments(ln_radius: Array) -> tuple[Array, Array, Array]:
        square = jnp.exp(2 * ln_radius)
        sums = matmul(on_grid * jnp.exp(-square[..., None] * k**2), powers)
        first = square * sums[..., 1]
        second = first - square * (square * sums[..., 2])
        # This term gives a root at a tiny radius even when no scale is nonlinear yet.
        floor = jnp.exp(-2 * (ln_radius + 11))
        return sums[..., 0] + floor, 2 * (first + floor), 4 * (second - floor)

    start = jnp.zeros(on_grid.shape[:-1], on_grid.dtype)
    ln_radius = newton(lambda x: jnp.log(moments(x)[0]), start, steps=8, max_step=3.0)
    variance, first, second = moments(ln_radius)
    return ln_radius, first / variance - 3, (first / variance) ** 2 + second / variance


def _densities(cosmology: Cosmology, z: Array, evolving_w: bool) -> tuple[Array, Array]:
    """Omega_m(z) and Omega_de(z) (1 + w)."""
    w = cosmology.w_0 + (cosmology.w_a * z / (1 + z) if evolving_w else 0.0)
    total = hubble_squared(cosmology, -jnp.log1p(z))
    matter = cosmology.omega_m * (1 + z) ** 3 / total
    return matter, (1 - matter - cosmology.radiation * (1 + z) ** 4 / total) * (1 + w)


def _one_halo(
    ln_y: Array, n: Array, curvature: Array, matter: Array, dark: Array, ln_size: Array
) -> Array:
    """Delta^2_H (Eqs. A3 and A6-A14), in logarithms to stay within float32."""
    ln_10 = jnp.log(10.0)
    a = 1.5222 + 2.8553 * n + 2.3706 * n**2 + 0.9903 * n**3 + 0.2250 * n**4
    a += -0.6038 * curvature + 0.1749 * dark
    b = -0.5642 + 0.5864 * n + 0.5716 * n**2 - 1.5474 * curvature + 0.2279 * dark
    c = 0.3698 + 2.0404 * n + 0.8161 * n**2 + 0.5869 * curvature
    gamma = 0.1971 - 0.0843 * n + 0.8460 * curvature
    nu = 5.2105 + 3.6902 * n
    f1 = matter**-0.0307
    f2 = matter**-0.0585
    ln_f3 = 0.0743 * jnp.log(matter)
    denominator = jnp.logaddexp(
        jax.nn.softplus(ln_10 * b + f2 * ln_y), (3 - gamma) * (ln_10 * c + ln_f3 + ln_y + ln_size)
    )
    return jnp.exp(ln_10 * a + 3 * f1 * ln_y - denominator) * jax.nn.sigmoid(2 * ln_y - ln_10 * nu)
