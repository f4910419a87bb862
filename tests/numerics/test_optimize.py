import numpy as np
import pytest
from scipy import optimize

from jaxemu.numerics.optimize import laplace_factor, minimise


def rosenbrock(point):
    return optimize.rosen(point), optimize.rosen_der(point)


def test_the_search_finds_a_known_minimum():
    mode, _ = minimise(rosenbrock, np.array([-1.2, 1.0]), tolerance=1e-12)
    np.testing.assert_allclose(mode, 1, atol=1e-4)


def inside_a_disc(centre, beyond, dtype, refused):
    """A narrow bowl about `centre`, which is defined only within 0.5 of the origin."""
    curvature = np.array([400, 25], dtype)

    def objective(point):
        offset = point.astype(dtype) - np.array(centre, dtype)
        if np.hypot(*point) > 0.5:
            refused.append(point)
            return dtype(beyond[0]), np.full(2, beyond[1], dtype)
        return 100 + curvature @ offset**2 / 2, curvature * offset

    return objective


BEYOND = [(np.nan, np.nan), (np.inf, 0.0), (-np.inf, 0.0), (0.0, np.nan)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("beyond", BEYOND)
def test_the_search_backs_off_from_a_curved_edge_and_carries_on(beyond, dtype):
    refused = []
    objective = inside_a_disc([0.35, 0.35], beyond, dtype, refused)
    mode, value = minimise(objective, np.array([0.1, -0.4]), tolerance=1e-10)
    assert refused
    np.testing.assert_allclose(mode, 0.35, atol=2e-3)
    assert value == pytest.approx(100, abs=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_search_for_a_minimum_beyond_the_edge_ends_on_the_edge(dtype):
    objective = inside_a_disc([0.8, 0.0], BEYOND[0], dtype, [])
    mode, value = minimise(objective, np.zeros(2), tolerance=1e-10)
    np.testing.assert_allclose(mode, [0.5, 0], atol=1e-4)
    assert value == objective(mode)[0]


def test_a_start_beyond_the_edge_is_returned_with_an_infinite_value():
    mode, value = minimise(inside_a_disc([0, 0], BEYOND[0], float, []), np.ones(2))
    assert (mode == 1).all() and value == np.inf


def test_the_covariance_of_a_gaussian_is_found_in_float32():
    hessian = np.array([[1e6, 9.9e4], [9.9e4, 1e4]])
    centre = np.array([1.0, -2.0])

    def objective(point):
        offset = point.astype(np.float32) - centre.astype(np.float32)
        gradient = hessian.astype(np.float32) @ offset
        return offset @ gradient / 2, gradient

    factor = laplace_factor(objective, centre)
    np.testing.assert_allclose(factor.T @ hessian @ factor, np.eye(2), atol=1e-3)


def test_the_curvature_is_found_near_an_edge_and_a_flat_direction_has_a_finite_width():
    objective = inside_a_disc([0.0, 0.45], BEYOND[0], float, [])
    factor = laplace_factor(objective, np.array([0.0, 0.45]))
    np.testing.assert_allclose(factor @ factor.T, np.diag([1 / 400, 1 / 25]), rtol=0.01, atol=1e-9)
    flat = laplace_factor(lambda point: (0.0, np.zeros(1)), np.zeros(1))
    assert flat.item() == pytest.approx(10**0.5)
