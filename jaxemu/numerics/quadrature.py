"""Quadrature rules, a root finder and a small linear solver."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.precision import matmul


def gauss_legendre(n: int) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """The nodes and weights of n-point Gauss-Legendre quadrature on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(n)
    return (nodes + 1) / 2, weights / 2


def wavenumber_grid(n: int = 192) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Wavenumbers from 1e-4 to 1e5 /Mpc, and their weights in an integral over ln k.

    They lie closest together near 0.2 /Mpc, among the baryon acoustic oscillations.
    """
    centre = np.log(0.2)
    width = 1.5
    ends = np.arcsinh((np.log([1e-4, 1e5]) - centre) / width)
    t, step = np.linspace(ends[0], ends[1], n, retstep=True)
    return np.exp(centre + width * np.sinh(t)), width * np.cosh(t) * step


def newton(
    residual: Callable[[Array], Array], guess: Array, steps: int, max_step: float
) -> Float[Array, "*shape"]:
    """The roots of an elementwise, monotonic `residual`, by `steps` of Newton's method.

    No step is longer than `max_step`. Derivatives of every order come from the implicit function
    theorem, not from the steps.
    """

    def solve(function: Callable[[Array], Array], start: Array) -> Array:
        def step(_: int, x: Array) -> Array:
            value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
            return x - jnp.clip(value / slope, -max_step, max_step)

        return jax.lax.fori_loop(0, steps, step, start)

    def divide_by_slope(linear: Callable[[Array], Array], y: Array) -> Array:
        return y / linear(jnp.ones_like(y))

    return jax.lax.custom_root(residual, guess, solve, divide_by_slope)


def solve_without_pivoting(matrix: Float[Array, "n n"], rhs: Float[Array, " n"]) -> Array:
    """Gauss-Jordan elimination for a matrix whose leading minors are all well conditioned.

    It stands in for LAPACK, two batched calls of which can deadlock XLA's CPU threads.
    """
    rows = jnp.arange(len(matrix))[:, None]

    def eliminate(i: Array, table: Array) -> Array:
        pivot = table[i][None] / table[i, i]
        return jnp.where(rows == i, pivot, table - table[:, i][:, None] * pivot)

    start = jnp.hstack([jax.lax.stop_gradient(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)])
    inverse = jax.lax.fori_loop(0, len(matrix), eliminate, start)[:, len(matrix) :]
    return jax.lax.custom_linear_solve(
        lambda x: matmul(matrix, x),
        rhs,
        lambda _, b: matmul(inverse, b),
        lambda _, b: matmul(b, inverse),
    )
