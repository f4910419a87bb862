import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest


@pytest.fixture(scope="session")
def by_ccl():
    """The pyccl routes that the benchmarks time, as oracles."""
    path = Path(__file__).parents[2] / "benchmarks" / "_ccl_shear.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.fixture(scope="session")
def check_derivatives():
    """Compare float32 derivatives along a ray with differences of the function and of its slope.

    The curvature is forward over reverse mode, as in `jax.hessian`.
    """

    def check(function, point, direction, step=0.05, tolerance=2e-3):
        def along(t):
            return function({name: x + t * direction.get(name, 0.0) for name, x in point.items()})

        orders = jax.jit(lambda t: jax.jvp(jax.value_and_grad(along), (t,), (1.0,)))
        (_, slope), (_, curvature) = orders(0.0)
        near = np.array([orders(t * step)[0] for t in (-2, -1, 1, 2)], float)
        expected = np.array([1, -8, 8, -1]) @ near / (12 * step)
        np.testing.assert_allclose([slope, curvature], expected, rtol=tolerance)

    return check
