import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from jaxemu.numerics.spline import MAX_NODES, Spline

NODES = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.4, 40))
VALUES = np.sin(np.outer([1.0, 2.0, 3.0], NODES))


@given(st.lists(st.floats(1e-3, 1.0), min_size=1, max_size=30), st.integers(0, 99))
def test_equals_scipy_on_any_nodes(gaps, seed):
    rng, nodes = np.random.default_rng(seed), np.cumsum([0.0, *gaps])
    values, x = rng.normal(size=(2, len(nodes))), np.r_[nodes, rng.uniform(0, nodes[-1], 50)]
    expected = CubicSpline(nodes, values, axis=1)(x)
    tolerance = 1e-8 * abs(expected).max()
    np.testing.assert_allclose(Spline(nodes).resample(values, x), expected, atol=tolerance)


def test_finds_pieces_that_crowd_into_one_cell():
    nodes = np.r_[0.0, 0.3, 0.5 + 1e-6 * np.arange(20), 0.8, 1.0]
    x = 0.5 + 1e-6 * np.linspace(0, 19, 77)
    values = np.cos(np.arange(len(nodes)))
    expected = CubicSpline(nodes, values)(x)
    np.testing.assert_allclose(Spline(nodes).resample(values, x), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 3), (1, 60), (3, 3), (3, 60)])
def test_traced_points_shared_or_one_row_each(shape):
    spline, x = Spline(NODES), np.random.default_rng(1).uniform(*NODES[[0, -1]], shape)
    coefficients = spline.coefficients(np.stack([VALUES, 2 * VALUES]))
    rows = zip(VALUES, np.broadcast_to(x, (3, shape[1])), strict=True)
    expected = np.array([CubicSpline(NODES, values)(own) for values, own in rows])
    result = jax.jit(Spline.__call__)(spline, coefficients, x)
    np.testing.assert_allclose(result, [expected, 2 * expected], atol=1e-5)


def test_two_derivatives_hold_at_the_nodes_and_it_is_straight_beyond(x64):
    spline, exact = Spline(NODES), CubicSpline(NODES, VALUES[0])
    coefficients = jnp.asarray(spline.coefficients(VALUES[:1]))
    slope = jax.grad(lambda x: spline(coefficients, x[None, None])[0, 0])
    both = jax.jit(jax.vmap(jax.value_and_grad(slope)))
    x = np.r_[NODES, NODES[0] - 5, NODES[-1] + 5]
    first, second = both(x)
    np.testing.assert_allclose(first, exact(x.clip(*NODES[[0, -1]]), 1), atol=1e-3)
    np.testing.assert_allclose(second, [*exact(NODES, 2), 0, 0], atol=1e-8)


def test_one_node_gives_a_constant():
    np.testing.assert_allclose(Spline([2.0]).resample(np.array([7.0]), np.array([-9.0, 2, 9])), 7)


@pytest.mark.parametrize("nodes", [[], [1, 1], [2, 1], [0, np.nan], [[0, 1]], range(MAX_NODES + 1)])
def test_refuses_bad_nodes(nodes):
    with pytest.raises(ValueError, match="nodes"):
        Spline(nodes)


@pytest.mark.parametrize("nodes", [1, 2, 3, 40])
def test_the_sum_of_squares_is_that_of_the_curves_also_beyond_the_ends(nodes, x64):
    spline, rng = Spline(NODES[:nodes]), np.random.default_rng(0)
    coefficients, factors = rng.normal(size=(5, 2, nodes)), rng.random(5)
    x = rng.uniform(NODES[0] - 1, NODES[nodes - 1] + 1, (2, 60))
    curves = np.einsum("rzn,zpn->rzp", coefficients, spline.matrix(x))
    found = jax.jit(Spline.sum_of_squares)(spline, factors, coefficients, x)
    np.testing.assert_allclose(found, np.tensordot(factors, curves**2, 1), rtol=1e-9)
