"""The projected process, against its formula in Rasmussen & Williams (2006), Eqs. 8.26-27."""

import numpy as np
from scipy.spatial.distance import cdist

from jaxemu.gp import Hyperparameters
from jaxemu.gp.hold_outs import folds_of
from jaxemu.gp.solver import FOLDS, Regression, solution


def test_the_projected_process_and_its_folds_match_the_formula(x64):
    rng = np.random.default_rng(0)
    x, probes = rng.random((1100, 1)) - 0.5, rng.random((7, 1)) - 0.5
    values = rng.normal(size=(1100, 2))
    noise = rng.uniform(0.5, 2, 1100)
    centres = np.argsort(x[:, 0])[::91]
    ways = np.arange(1100)[None]
    hyper = Hyperparameters(np.array([8.0]), np.array(1.0), np.zeros(3), np.array(0.1))
    found = solution(
        Regression("squared_exponential", hyper, x, noise, ways, centres), values, probes
    )

    def kernel(points):
        return np.exp(-8 * cdist(points, x[centres], "sqeuclidean"))

    def posterior(rows, points):
        weighted = kernel(x[rows]).T / (0.1 + noise[rows])
        matrix = kernel(x[centres]) + weighted @ kernel(x[rows])
        solved = np.linalg.solve(matrix, kernel(points).T).T
        return solved @ weighted @ values[rows], (solved * kernel(points)).sum(1)

    mean, variance = posterior(slice(None), probes)
    np.testing.assert_allclose(kernel(probes) @ found.alpha, mean, atol=1e-5)
    np.testing.assert_allclose(found.variance, variance + 0.1, atol=1e-5)
    unseen = folds_of(ways, FOLDS)[0] == 2
    np.testing.assert_allclose(
        found.held_out.mean[0, unseen], posterior(~unseen, x[unseen])[0], atol=1e-5
    )
