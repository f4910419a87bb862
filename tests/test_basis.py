import jax
import numpy as np
import pytest
from scipy.linalg import svdvals

from jaxemu import basis

Y = np.random.default_rng(0).normal(size=(7, 12))
pytestmark = pytest.mark.usefixtures("x64")


def test_the_basis_is_that_of_the_paper():
    found, weights = basis.principal_components(Y, 6)
    centred = Y - Y.mean(0)
    np.testing.assert_allclose(found.scale, centred.std())
    np.testing.assert_allclose(weights.T @ weights / 7, np.eye(6), atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(found.vectors, axis=1), svdvals(centred)[:6] / 7**0.5)
    np.testing.assert_allclose(basis.expand(found, weights), Y, atol=1e-12)
    np.testing.assert_allclose(basis.project(found, Y), weights, atol=1e-12)


def test_scaling_each_output_removes_its_units_and_spares_a_constant():
    units = np.geomspace(1e-200, 1e200, 12)
    y = np.where(np.arange(12) == 3, 0.1, Y)
    standard, _, _ = basis.standardise(y * units, each_output=True)
    expected = (y - y.mean(0)) / np.where(np.arange(12) == 3, np.inf, y.std(0))
    np.testing.assert_allclose(standard, expected, atol=1e-12)


def test_the_basis_is_differentiable_in_the_outputs():
    def loss(y):
        return (basis.principal_components(y, 2)[0].vectors ** 3).sum()

    step = np.random.default_rng(1).normal(size=Y.shape)
    expected = float(loss(Y + 1e-6 * step) - loss(Y - 1e-6 * step)) / 2e-6
    assert (jax.grad(loss)(Y) * step).sum() == pytest.approx(expected, rel=1e-6)
