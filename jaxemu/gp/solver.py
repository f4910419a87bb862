"""All that a fit needs of one kernel on the runs, from one pass over them.

Up to CENTRES runs the process is exact. Beyond that its mean is a sum of kernels about so many of
the runs, the centres, with coefficients that are fitted to all of them. That is the projected
process of Rasmussen & Williams (2006, Section 8.3.4). Its time and memory are linear in the runs.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu._jax.precision import matmul
from jaxemu.gp.hold_outs import HeldOut, HoldOuts, folds_of, held_out
from jaxemu.gp.kernels import PROFILES
from jaxemu.gp.process import Hyperparameters, solve, trend_coefficients
from jaxemu.gp.uncertainty import variances
from jaxemu.numerics.linalg import cholesky, solve_lower

CENTRES = 2560
FOLDS = 5  # in which a projected process holds out its runs
_CHUNK = 1024  # the runs whose kernels are in memory at once
_LEVEL_RUNS = 2048  # the levels of a large grid are held out within random parts of this size


class Regression(NamedTuple):
    """One kernel and the runs."""

    kernel: str
    hyper: Hyperparameters
    x: Float[np.ndarray, "n f"]
    noise: Float[np.ndarray, " n"]  # its known variance
    hold_outs: HoldOuts
    centres: Int[np.ndarray, " centres"]  # the runs about which the mean has a kernel


class Solution(NamedTuple):
    """The posterior of c series of values. All but the variances are linear in the values."""

    alpha: Float[np.ndarray, "centres c"]
    coefficients: Float[np.ndarray, "terms c"]  # of the trend
    held_out: HeldOut
    variance: Float[np.ndarray, " probes"]  # with the nugget


def solution(
    problem: Regression, values: Float[np.ndarray, "n c"], probes: Float[np.ndarray, "probes f"]
) -> Solution:
    """Condition on the `values`, hold the runs out, and find the variance at the `probes`."""
    kernel, hyper, x, noise, ways, centres = problem
    if len(centres) < len(x):
        return _projected(problem, values, probes)
    solved, coefficients = solve(kernel, hyper, x, values, noise)
    variance = variances(kernel, hyper, x, solved.whitener, probes)
    left_out = HeldOut.of(solved, values, ways)
    return Solution(
        np.asarray(solved.alpha), np.asarray(coefficients), left_out, np.array(variance)
    )


def _projected(problem: Regression, values: np.ndarray, probes: np.ndarray) -> Solution:
    """`solution` as a ridge regression on the centres' kernels, whitened so that its prior is 1."""
    kernel, hyper, x, noise, ways, centres = problem
    basis = _Basis.of(kernel, hyper, x[centres])
    # What the centres' kernels cannot describe acts as further noise.
    sample = x[np.random.default_rng(0).choice(len(x), _CHUNK)]
    unexplained = float(_features(kernel, basis, sample)[1].mean())
    white = float(hyper.white(len(x))) + unexplained
    precision = 1 / (white + noise)

    # Each fold's share of the normal equations is kept apart, so that it can be left out.
    fold_of = folds_of(ways[:1], FOLDS)[0]
    shares = []
    for fold in range(FOLDS):
        share = jnp.zeros((len(centres), len(centres) + values.shape[1]))
        for rows, real in _chunks(np.flatnonzero(fold_of == fold)):
            share = _added(kernel, basis, share, x[rows], values[rows], real * precision[rows])
        shares.append(share.block_until_ready())  # or the queued chunks would fill the memory
    total = sum(shares[1:], shares[0])

    mean = np.empty_like(values)
    for fold in range(FOLDS):
        alpha, _ = _posterior(kernel, basis, total - shares.pop(0), probes[:1])
        for rows, _ in _chunks(np.flatnonzero(fold_of == fold)):
            mean[rows] = _mean(kernel, basis, alpha, x[rows])

    alpha, variance = _posterior(kernel, basis, total, probes)
    variance = np.array(variance + hyper.white(len(x)))
    # Each run's own variance would double the cost, so all get the usual one.
    at_runs = np.median(variance) + noise
    left_out = _with_levels(problem, values, HeldOut(mean[None], at_runs[None, :, None]))
    coefficients = trend_coefficients(hyper, basis.centres, alpha)
    return Solution(np.asarray(alpha), np.asarray(coefficients), left_out, variance)


def _chunks(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows in chunks of one size, and which of them are not repeats that fill the last."""
    for start in range(0, len(rows), _CHUNK):
        own = rows[start : start + _CHUNK]
        yield np.resize(own, _CHUNK), np.arange(_CHUNK) < len(own)


def _with_levels(problem: Regression, values: np.ndarray, of_runs: HeldOut) -> HeldOut:
    """Add the ways of a grid. The error at a level hardly depends on how full the others are."""
    kernel, hyper, x, noise, ways, _ = problem
    if len(ways) == 1:
        return of_runs
    mean = np.repeat(of_runs.mean, len(ways), 0)
    variance = np.repeat(of_runs.variance, len(ways), 0)
    shuffled = np.random.default_rng(0).permutation(len(x))
    for rows in np.array_split(shuffled, -(-len(x) // _LEVEL_RUNS)):
        part = held_out(kernel, hyper, x[rows], values[rows], noise[rows], ways[1:, rows])
        mean[1:, rows], variance[1:, rows] = part
    return HeldOut(mean, variance)


class _Basis(NamedTuple):
    """The centres, and the Cholesky factor of their covariance."""

    hyper: Hyperparameters
    centres: Float[Array, "centres f"]
    factor: Float[Array, "centres centres"]

    @staticmethod
    @partial(jax.jit, static_argnums=0)
    def of(kernel: str, hyper: Hyperparameters, centres: Array) -> "_Basis":
        covariance = hyper.covariance(PROFILES[kernel], centres, centres)
        jitter = hyper.white(len(centres)) - hyper.nugget
        return _Basis(hyper, centres, cholesky(covariance + jitter * jnp.eye(len(centres))))


@partial(jax.jit, static_argnums=0)
def _features(
    kernel: str, basis: _Basis, points: Array
) -> tuple[Float[Array, "centres points"], Float[Array, " points"]]:
    """The whitened kernels at the points, and the prior variance that they leave out."""
    hyper = basis.hyper
    features = solve_lower(basis.factor, hyper.covariance(PROFILES[kernel], basis.centres, points))
    prior = jax.vmap(hyper.prior_variance)(points).ravel()
    return features, jnp.maximum(prior - (features**2).sum(0), 0.0)


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _added(
    kernel: str, basis: _Basis, equations: Array, x: Array, values: Array, precision: Array
) -> Array:
    """The normal equations, as their matrix beside their right-hand sides, with more runs."""
    features, _ = _features(kernel, basis, x)
    return equations + matmul(features * precision, jnp.hstack([features.T, values]))


@partial(jax.jit, static_argnums=0)
def _posterior(kernel: str, basis: _Basis, equations: Array, points: Array) -> tuple[Array, Array]:
    """The coefficients of the centres' kernels, and the variance at the points."""
    count = len(equations)
    factor = cholesky(equations[:, :count] + jnp.eye(count))
    whitened = solve_lower(factor, solve_lower(factor, equations[:, count:]), transposed=True)
    features, beyond = _features(kernel, basis, points)
    spread = (solve_lower(factor, features) ** 2).sum(0) + beyond
    return solve_lower(basis.factor, whitened, transposed=True), spread


@partial(jax.jit, static_argnums=0)
def _mean(kernel: str, basis: _Basis, alpha: Array, points: Array) -> Array:
    return matmul(basis.hyper.covariance(PROFILES[kernel], points, basis.centres), alpha)
