from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag

from jaxemu.covariance import fisher, gcd

POINTS, BINS, MODES = 6, 5, 2
COUNTS = np.array([20, 30, 40, 20, 30, 40])

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def model(x64):
    """Two modes of d and two of phi, not orthogonal, with amplitudes (..., points, 4)."""
    rng = np.random.default_rng(0)
    d_modes = 0.3 * rng.normal(size=(MODES, BINS))
    centre, *phi_modes = np.tril(rng.normal(size=(1 + MODES, BINS, BINS)), -1)
    phi_modes = 0.1 * np.array(phi_modes)

    def factors(w):
        return gcd.Factors(
            w[..., :MODES] @ d_modes, jnp.tensordot(w[..., MODES:], phi_modes, 1) + 0.3 * centre
        )

    def blocks(w):
        of_d = fisher.variance_block(d_modes, COUNTS)
        return of_d, fisher.regression_block(phi_modes, factors(w), COUNTS)

    x = np.linspace(0, 1, POINTS)
    prior = np.array([rho ** (4 * (x - x[:, None]) ** 2) for rho in (0.3, 0.6, 0.4, 0.7)])
    return SimpleNamespace(factors=factors, blocks=blocks, prior=prior + 1e-8 * np.eye(POINTS))


def test_blocks_equal_the_autodiff_hessian_and_the_cross_block_vanishes(model):
    amplitudes = np.random.default_rng(1).normal(size=(POINTS, 2 * MODES))
    truth = gcd.compose(model.factors(amplitudes))

    # Eq. 3.8 is linear in S, so its expected Hessian is the Hessian at S = C.
    def likelihood(w):
        return gcd.log_likelihood(model.factors(w), truth, COUNTS).sum()

    hessian = jax.jit(jax.hessian(likelihood))(amplitudes).reshape(amplitudes.size, -1)
    pairs = zip(*model.blocks(amplitudes), strict=True)
    expected = block_diag(*(block for pair in pairs for block in pair))
    np.testing.assert_allclose(-hessian, expected, rtol=1e-10, atol=1e-10)


def test_joint_errors_equal_the_inverse_of_the_whole_posterior_matrix(model):
    _, blocks = model.blocks(np.zeros((POINTS, 2 * MODES)))
    prior, observed = model.prior[MODES:] + 1e-3 * np.eye(POINTS), 4
    precision = np.einsum("kij,kl->ikjl", np.linalg.inv(prior), np.eye(MODES)).reshape(12, 12)
    precision += block_diag(*blocks[:observed], np.zeros((4, 4)))
    expected = np.sqrt(np.diag(np.linalg.inv(precision))).reshape(POINTS, MODES)
    np.testing.assert_allclose(fisher.joint_errors(blocks[:observed], prior), expected, rtol=1e-8)


def test_forecasts_match_the_scatter_of_monte_carlo_fits(model):
    rng, trials = np.random.default_rng(2), 600
    roots = np.linalg.cholesky(model.prior)
    truth = np.einsum("kij,tjk->tik", roots, rng.normal(size=(trials, POINTS, 2 * MODES)))
    mask = (np.arange(40) < COUNTS[:, None])[..., None]
    y = mask * rng.normal(size=(trials, POINTS, 40, BINS)) @ gcd.cholesky(model.factors(truth)).mT
    moments, inverse = y.mT @ y / COUNTS[:, None, None], np.linalg.inv(model.prior)

    @jax.jit
    def fit(moments, linked):
        def cost(flat):
            w = flat.reshape(POINTS, -1)
            prior = 0.5 * linked * jnp.einsum("ik,kij,jk", w, inverse, w)
            return prior - gcd.log_likelihood(model.factors(w), moments, COUNTS).sum()

        def newton(_, w):
            return w - 0.5 * jnp.linalg.solve(jax.hessian(cost)(w), jax.grad(cost)(w))

        return jax.lax.fori_loop(0, 15, newton, jnp.zeros(POINTS * 4)).reshape(POINTS, -1)

    of_d, of_phi = model.blocks(np.zeros((POINTS, 2 * MODES)))
    alone = np.hstack([fisher.independent_errors(of_d), fisher.independent_errors(of_phi)])
    joint = np.hstack(
        [fisher.joint_errors(of_d, model.prior[:2]), fisher.joint_errors(of_phi, model.prior[2:])]
    )
    assert (joint < 0.9 * alone).all()
    for linked, forecast in ((0.0, alone), (1.0, joint)):
        errors = np.array([fit(s, linked) for s in np.asarray(moments)]) - truth
        np.testing.assert_allclose(np.sqrt((errors**2).mean(0)), forecast, rtol=0.15)
