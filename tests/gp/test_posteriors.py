import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

from jaxemu.fitting import paper
from jaxemu.fitting.estimate import Training
from jaxemu.numerics import nuts as hmc
from jaxemu.numerics.optimize import laplace_factor, minimise

pytestmark = pytest.mark.usefixtures("x64")


def test_the_papers_posterior_equals_its_formula_in_scipy():
    rng = np.random.default_rng(0)
    unit, weights, power = rng.random((8, 2)), rng.normal(size=(8, 2)), np.array([30.0, 4.0])
    training = Training(unit, weights, power, np.zeros((8, 2)), np.arange(8)[None])
    data = paper.PaperData.of(training, outputs=40, left_out=3.0)

    def log_posterior(parameters):
        lambda_p, blocks = np.exp(parameters[0]), parameters[1:].reshape(2, 3)
        total = stats.gamma(1 + 8 * 38 / 2, scale=1 / 1.5001).logpdf(lambda_p) + parameters[0]
        for w, norm, (ln_lambda, *logit) in zip(weights.T, power, blocks, strict=True):
            u = special.expit(logit)
            rho = 1 - u**10
            covariance = (rho ** (4 * (unit[:, None] - unit) ** 2)).prod(-1) / np.exp(ln_lambda)
            total += stats.multivariate_normal(cov=covariance + np.eye(8) / lambda_p / norm).logpdf(
                w
            )
            total += stats.gamma(5, scale=1 / 5).logpdf(np.exp(ln_lambda)) + ln_lambda
            total += (stats.beta(1, 0.1).logpdf(rho) + np.log(10 * u**10 * (1 - u))).sum()
        return total

    points = np.array([4.5, 0, 2, 2, 0, 2, 2]) + 0.5 * rng.normal(size=(4, 7))
    offsets = [jax.jit(paper.potential)(point, data) + log_posterior(point) for point in points]
    assert np.ptp(offsets) < 1e-5


def test_the_optimiser_finds_a_known_minimum_and_its_curvature():
    def objective(point):
        return optimize.rosen(point), optimize.rosen_der(point)

    mode, _ = minimise(objective, np.array([-1.2, 1.0]), tolerance=1e-12)
    np.testing.assert_allclose(mode, 1, atol=1e-4)
    factor = laplace_factor(objective, mode)
    np.testing.assert_allclose(
        np.linalg.inv(factor @ factor.T), optimize.rosen_hess(mode), rtol=1e-3
    )


def log_gamma(x, shape):
    return (jax.numpy.exp(x) - shape * x).sum()


def test_chains_have_the_moments_of_a_skewed_target_and_repeat_with_their_seed():
    shape = np.array([2.0, 30.0])
    target = hmc.Target(shape, np.log(shape), np.diag(shape**-0.5))
    (chains,), (again,) = (hmc.sample(log_gamma, [target], 0, draws=2000) for _ in range(2))
    np.testing.assert_array_equal(chains.draws, again.draws)
    np.testing.assert_allclose(chains.draws.mean((0, 1)), special.digamma(shape), atol=0.07)
    np.testing.assert_allclose(chains.draws.var((0, 1)), special.polygamma(1, shape), rtol=0.15)
    assert hmc.diagnostics([chains])["r_hat"] < 1.01
    apart = chains._replace(draws=chains.draws + np.array([0, 3])[:, None, None])
    assert hmc.diagnostics([apart])["r_hat"] > 1.5
