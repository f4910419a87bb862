import numpy as np
import pytest
from scipy.spatial.distance import cdist

from jaxemu.gp import GaussianProcess, Hyperparameters
from jaxemu.gp.mean import Mean
from jaxemu.gp.process import InputMap


@pytest.mark.parametrize("variance", [0.0, 2.0])
def test_the_mean_is_that_of_the_textbook_formula(variance, x64):
    rng, warps = np.random.default_rng(0), np.array([0.0, 1.5, -2.0])
    unit, point, weights = rng.random((20, 3)), rng.random(3), rng.normal(size=(20, 3))
    inputs = InputMap(warps, rng.normal(size=(3, 1)))
    beta, trend = rng.uniform(1, 3, (2, 4)), rng.random((2, 3))
    hyper = Hyperparameters(beta, np.full(2, variance), trend, np.full(2, 0.01))
    x = inputs.on_host(np.vstack([unit, point]))
    process = GaussianProcess.of("matern32", hyper, (1, 2), x[:-1], weights, np.zeros((2, 20)))

    def kriging(group):
        r, product = 3**0.5 * cdist(x, x, "seuclidean", V=1 / beta[group]), 3 * x @ x.T
        covariance = variance * (1 + r) * np.exp(-r) + np.polyval(trend[group, ::-1], product)
        solved = np.linalg.solve(covariance[:-1, :-1] + 0.01 * np.eye(20), weights)
        return covariance[-1, :-1] @ solved

    expected = np.r_[kriging(0)[:1], kriging(1)[1:]]
    np.testing.assert_allclose(Mean.of(inputs, process)(point), expected, rtol=1e-7)
