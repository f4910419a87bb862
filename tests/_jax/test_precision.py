import jax
import jax.numpy as jnp
import numpy as np

from jaxemu._jax.precision import Float64, in_float64

LARGE = Float64(np.array([1e9 + 0.25, 1e9]))


@jax.jit
def cancelling(large, x):
    return in_float64(lambda large, x: ((large[0] + jnp.sin(x)) - large[1]).sum())(large, x)


def test_a_float32_program_keeps_the_digits_under_every_transformation():
    x = np.random.default_rng(0).random((301, 2), np.float32)  # enough rows to be chunked
    values = jax.vmap(cancelling, (None, 0))(LARGE, x)
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, (0.25 + np.sin(x)).sum(1), rtol=1e-6)
    gradient = jax.grad(lambda x: jax.vmap(cancelling, (None, 1))(LARGE, x.T).sum())(x)
    np.testing.assert_allclose(gradient, np.cos(x), rtol=1e-6)
    curvature = jax.hessian(cancelling, 1)(LARGE, x[0])
    np.testing.assert_allclose(curvature, -np.diag(np.sin(x[0])), rtol=1e-6)
    with jax.disable_jit():
        np.testing.assert_allclose(cancelling(LARGE, x[0]), values[0], rtol=1e-6)
    assert not jax.enable_x64.value
