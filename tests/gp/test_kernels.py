import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

from jaxemu import gp

X1, X2 = np.random.default_rng(0).random((2, 5, 3))
SCALES = np.array([0.3, 0.6, 0.9])
pytestmark = pytest.mark.usefixtures("x64")


def test_the_squared_exponential_is_equation_b2_and_a_case_of_equation_15():
    expected = (SCALES ** (4 * (X1[:, None] - X2) ** 2)).prod(-1)
    np.testing.assert_allclose(gp.squared_exponential(X1, X2, SCALES), expected)
    np.testing.assert_allclose(gp.power_exponential(X1, X2, -4 * np.log(SCALES), 2.0), expected)
    rough = np.exp(-cdist(X1, X2, "cityblock", w=SCALES))
    np.testing.assert_allclose(gp.power_exponential(X1, X2, SCALES, 1.0), rough)


@pytest.mark.parametrize(("kernel", "nu"), [(gp.matern32, 1.5), (gp.matern52, 2.5)])
def test_matern_kernels_equal_the_bessel_form_and_its_curvature_at_zero(kernel, nu):
    r = (2 * nu) ** 0.5 * cdist(X1 / SCALES, X2 / SCALES)
    np.testing.assert_allclose(
        kernel(X1, X2, SCALES), 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)
    )
    curvature = jax.hessian(lambda x: kernel(x[None], X2, SCALES)[0, 0])(X2[0])
    np.testing.assert_allclose(curvature, np.diag(-nu / (nu - 1) / SCALES**2), rtol=1e-5, atol=1e-5)


def test_the_power_exponential_has_finite_gradients_at_zero_distance():
    gradients = jax.grad(lambda *a: gp.power_exponential(a[0], a[0], *a[1:]).sum(), (0, 1, 2))
    assert all(np.isfinite(part).all() for part in gradients(X1, SCALES, 1.5))
