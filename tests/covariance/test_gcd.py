import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from jaxemu.covariance import gcd


def random_covariances(seed, *shape):
    root = np.random.default_rng(seed).normal(size=(*shape, 2 * shape[-1]))
    return root @ root.mT


def test_factors_are_those_of_scipys_ldl_and_of_least_squares(x64):
    matrix = random_covariances(0, 5) + 20 * np.eye(5)
    d, phi = gcd.decompose(matrix)
    lower, diagonal, _ = linalg.ldl(matrix)
    np.testing.assert_allclose(np.exp(d), np.diag(diagonal), rtol=1e-12)
    np.testing.assert_allclose(np.eye(5) - phi, np.linalg.inv(lower), atol=1e-12)
    np.testing.assert_allclose(phi[4, :4], np.linalg.solve(matrix[:4, :4], matrix[4, :4]))


@given(st.integers(0, 10**6), st.floats(-25, 10))
def test_round_trip_in_float32_at_any_scale(seed, log_scale):
    matrices = random_covariances(seed, 2, 3, 5)
    again = np.asarray(gcd.compose(gcd.decompose(matrices * 10**log_scale)), float)
    np.testing.assert_allclose(again / 10**log_scale, matrices, atol=1e-4)


@given(st.lists(st.floats(-2, 2), min_size=10, max_size=10))
def test_any_components_give_a_positive_definite_matrix(components):
    with jax.enable_x64():
        factors = gcd.unpack(jnp.array(components))
        np.testing.assert_array_equal(gcd.pack(*jax.device_get(factors)), components)
        assert np.linalg.eigvalsh(gcd.compose(factors)).min() > 0


@pytest.mark.parametrize("bins", [1, 2, 7, 270])
def test_packing_visits_each_lower_element_once(bins):
    assert sorted(zip(*gcd.lower_indices(bins), strict=True)) == list(
        zip(*np.tril_indices(bins, -1), strict=True)
    )


def test_likelihood_equals_scipy(x64):
    matrices, y = random_covariances(1, 2, 4), np.random.default_rng(2).normal(size=(2, 3, 4))
    values = gcd.log_likelihood(gcd.decompose(matrices), y.mT @ y / 3, np.array([3, 3]))
    for value, matrix, rows in zip(values, matrices, y, strict=True):
        expected = stats.multivariate_normal(cov=matrix).logpdf(rows).sum()
        assert value - 6 * np.log(2 * np.pi) == pytest.approx(expected, rel=1e-12)


def test_gradient_of_the_log_determinant_is_the_precision(x64):
    matrix = random_covariances(3, 4)
    gradient = jax.jit(jax.grad(lambda c: gcd.decompose(c).d.sum()))(matrix)
    np.testing.assert_allclose(gradient, np.linalg.inv(matrix), atol=1e-12)
