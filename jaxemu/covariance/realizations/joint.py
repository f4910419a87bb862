"""The joint posterior of mode amplitudes and hyperparameters (Morrison & Schneider 2013, Eq. 3.13).

The mode amplitudes are gamma for d and delta for phi (Eq. 3.7), q of them in all at each of n
design points. The paper takes its basis vectors from true matrices. Here they come from the
regression's fit to the same realizations, which also supplies the frame and the frame's error.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import block_diag

from jaxemu._jax.precision import Float64, einsum, matmul
from jaxemu.core.space import Space
from jaxemu.covariance import gcd
from jaxemu.covariance.components import PAPER_VARIANCE_CUT, JointComponents, prior_root
from jaxemu.covariance.emulator import CovarianceEmulator
from jaxemu.covariance.matrices import invert_root
from jaxemu.covariance.realizations.mocks import Mocks, Suite
from jaxemu.covariance.realizations.regression import Regression, regress
from jaxemu.covariance.realizations.select import Fold, Folds
from jaxemu.fitting.estimate import thinned
from jaxemu.fitting.paper import beta_of, log_prior
from jaxemu.gp import Hyperparameters
from jaxemu.numerics import linalg
from jaxemu.numerics import nuts as hmc
from jaxemu.numerics.optimize import laplace_factor, minimise

MOST_MODES = 4  # of d, and of phi
_NUGGET = 1e-6  # added to the diagonal of Eq. 3.10, so that it can be factorised


class _Data(NamedTuple):
    """The likelihood (Eq. 3.8) in terms of the amplitudes, and a Gaussian approximation to it."""

    x: Float[np.ndarray, "n d"]  # the design, in a unit cube about zero
    counts: Float[np.ndarray, " n"]
    d_vectors: Float[np.ndarray, "modes p"]
    squares: Float[np.ndarray, "n p a a"]  # n T_j S T_j^T / D_j, a quadratic form in (1, delta)
    information: Float[np.ndarray, "q n"]  # the inverse variance of the Gaussian
    pull: Float[np.ndarray, "q n"]  # the information times the Gaussian's mean


class _Problem(NamedTuple):
    """The components are `mean` + amplitudes @ `vectors`, in the frame of the `regression`."""

    regression: Regression
    mean: Float[np.ndarray, " m"]
    vectors: Float[np.ndarray, "q m"]
    data: _Data


def sample_jointly(
    space: Space, suite: Suite, seed: int, show_progress: bool
) -> tuple[CovarianceEmulator, dict[str, Any]]:
    """The model and its record. Needs float64."""
    theta = suite.theta
    problem = _problem(space, theta, suite.mocks)
    data = problem.data
    mode, objective = _mode(data)
    factor = block_diag(laplace_factor(objective, mode), np.eye(data.pull.size))
    target = hmc.Target(data, _padded(mode, data), factor)
    (chains,) = hmc.sample(_potential, [target], seed, rounds=3, show=show_progress)
    hyper, alpha = jax.device_get(_of_draws(thinned(chains.draws), data))
    surface = JointComponents(space, problem.mean, problem.vectors, Float64((data.x, hyper, alpha)))

    folds = Folds.of(suite, seed)
    counts = len(data.d_vectors), len(problem.vectors) - len(data.d_vectors)
    fits = np.zeros((len(theta), 2))
    for fold in folds.folds:
        fits[fold.test.used] += _score_at_mode(space, theta, fold, counts)
    record = {
        "method": "hmc",
        "components": counts,
        "diagnostics": hmc.diagnostics([chains]),
        "cross_validation": folds.summary(fits),
    }
    return dataclasses.replace(problem.regression.model(space, theta), surface=surface), record


def _score_at_mode(
    space: Space, theta: np.ndarray, fold: Fold, counts: tuple[int, int]
) -> np.ndarray:
    """The fold's `Mocks.fit_to` at the posterior's mode, with `counts` modes of d and of phi.

    The held-out points stay in the design with no data, so that nothing is compiled again.
    """
    problem = _problem(space, theta, fold.training, counts)
    tested = fold.test.used
    (_, amplitudes), _ = _value_and_gradient(
        _padded(_mode(problem.data)[0], problem.data), problem.data
    )
    components = problem.mean + np.asarray(amplitudes).T[tested] @ problem.vectors
    return fold.test.select(tested).fit_to(gcd.roots_in_frame(problem.regression.root, components))


def _problem(
    space: Space,
    theta: np.ndarray,
    mocks: Mocks,
    sizes: tuple[int | None, int | None] = (None, None),
) -> _Problem:
    """The basis and the likelihood. `sizes` fixes the numbers of modes of d and of phi."""
    *_, regression = regress(space, theta[mocks.used], mocks.select(mocks.used))
    components = regression.components(theta)
    bins = mocks.rows.shape[-1]
    mean = components.mean(0)
    (gamma, of_d), (delta, of_phi) = map(_modes, np.split(components - mean, [bins], axis=1), sizes)
    vectors = block_diag(of_d, of_phi)

    white = mocks.rows @ invert_root(regression.root).T
    # T = I - phi is linear in (1, delta), and these are its coefficients.
    t = -gcd.unpack(np.vstack([mean, vectors[len(of_d) :]])).phi
    t[0] += np.eye(bins)
    parts = white[:, None] @ t.mT
    squares = np.einsum("nark,nbrk->nkab", parts, parts)
    affine = np.c_[np.ones(len(theta)), delta]
    weights = np.exp(-gamma @ of_d)
    slopes = np.einsum("nkab,nb,nk->nka", squares, affine, weights)
    residual = np.einsum("nka,na->nk", slopes, affine)
    # The regression's variances are wider than its residuals, to allow for its uncertainty.
    # The amplitudes must not undo that, so the likelihood sees variances that match them.
    level = residual.sum(0) / mocks.counts.sum()
    squares /= level[:, None, None]

    # The Gaussian is one Fisher-scoring step from the regression's own amplitudes.
    on_gamma = 0.5 * np.outer(mocks.counts, (of_d**2).sum(1))  # Eq. 3.19
    on_delta = np.einsum("nkaa,nk->na", squares, weights)[:, 1:]  # the diagonal of Eq. 3.20
    information = np.c_[on_gamma, on_delta]
    gamma_score = 0.5 * (residual / level - mocks.counts[:, None]) @ of_d.T
    delta_score = -(slopes / level[:, None]).sum(1)[:, 1:]
    pull = information * np.c_[gamma, delta] + np.c_[gamma_score, delta_score]
    data = _Data(space.to_unit(theta) - 0.5, mocks.counts, of_d, squares, information.T, pull.T)
    return _Problem(regression, mean, vectors, data)


def _modes(centred: np.ndarray, count: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The leading amplitudes, of unit variance, and their vectors (Eq. 3.7)."""
    left, values, right = np.linalg.svd(centred, full_matrices=False)
    if count is None:
        count = min(MOST_MODES, int((values**2 > PAPER_VARIANCE_CUT * (values**2).sum()).sum()))
    root = len(centred) ** 0.5
    return left[:, :count] * root, values[:count, None] * right[:count] / root


def _state(parameters: Array, data: _Data) -> tuple[Hyperparameters, Array, Array]:
    """The hyperparameters, the amplitudes (q, n), and their negative log prior with its Jacobian.

    `parameters` holds ln lambda and the logits of rho for each mode (Eq. 3.10), and then one unit
    normal for each amplitude.
    """
    q, n = data.pull.shape
    blocks = parameters[: -q * n].reshape(q, -1)
    normals = parameters[-q * n :].reshape(q, n)
    ln_lambda = blocks[:, 0]
    logit = blocks[:, 1:]
    no_trend = jnp.zeros((q, 3))
    hyper = Hyperparameters(beta_of(logit), jnp.exp(-ln_lambda), no_trend, jnp.full(q, _NUGGET))
    by_mode = jax.vmap(partial(_amplitudes, data.x))
    amplitudes, costs = by_mode(hyper, data.information, data.pull, normals)
    return hyper, amplitudes, costs.sum() - log_prior(logit, ln_lambda)  # Eqs. 3.16-3.17


def _amplitudes(
    x: Any, hyper: Hyperparameters, information: Any, pull: Any, normals: Array
) -> tuple[Array, Array]:
    """One mode's amplitudes from unit normals, and their negative log prior with its Jacobian.

    The map is through the posterior that the approximate Gaussian likelihood would give. Strong
    modes and weak ones are then equally easy to sample.
    """
    root = prior_root(hyper, x)
    inner = linalg.cholesky(matmul(root.T, information[:, None] * root) + jnp.eye(len(x)))
    half = linalg.solve_lower(inner, matmul(pull, root)[:, None])
    white = linalg.solve_lower(inner, half + normals[:, None], transposed=True)[:, 0]
    return matmul(root, white), (white**2).sum() / 2 + jnp.log(jnp.diag(inner)).sum()


def _log_likelihood(amplitudes: Float[Array, "q n"], data: _Data) -> Array:
    """Eq. 3.8, up to a constant."""
    gamma, delta = jnp.split(amplitudes.T, [len(data.d_vectors)], axis=1)
    d = matmul(gamma, data.d_vectors)
    affine = jnp.hstack([jnp.ones((len(delta), 1)), delta])
    residual = einsum("nkab,nab->nk", data.squares, affine[:, :, None] * affine[:, None])
    return -0.5 * (data.counts[:, None] * d + residual * jnp.exp(-d)).sum()


def _potential_and_amplitudes(parameters: Array, data: _Data) -> tuple[Array, Array]:
    _, amplitudes, cost = _state(parameters, data)
    return cost - _log_likelihood(amplitudes, data), amplitudes


def _potential(parameters: Array, data: _Data) -> Array:
    return _potential_and_amplitudes(parameters, data)[0]


_value_and_gradient = jax.jit(jax.value_and_grad(_potential_and_amplitudes, has_aux=True))


@jax.jit
@partial(jax.vmap, in_axes=(0, None))
def _of_draws(parameters: Array, data: _Data) -> tuple[Hyperparameters, Array]:
    """What `JointComponents` keeps of each posterior draw."""
    hyper, amplitudes, _ = _state(parameters, data)
    root = prior_root(hyper, data.x)
    half = linalg.solve_lower(root, amplitudes[..., None])
    return hyper, linalg.solve_lower(root, half, transposed=True)[..., 0]


def _padded(hyperparameters: np.ndarray, data: _Data) -> np.ndarray:
    return np.r_[hyperparameters, np.zeros(data.pull.size)]


def _mode(data: _Data) -> tuple[np.ndarray, Any]:
    """The best hyperparameters, with the amplitudes integrated out roughly, and that objective."""

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        (value, _), gradient = _value_and_gradient(_padded(point, data), data)
        return float(value), np.asarray(gradient)[: len(point)]

    start = np.tile([0.0] + [1.0] * data.x.shape[1], len(data.pull))
    return minimise(objective, start, tolerance=1e-2)[0], objective
