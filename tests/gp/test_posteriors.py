import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxemu.fitting import paper
from jaxemu.fitting.estimate import Training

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
