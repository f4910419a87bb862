"""No batch of likelihoods hands LAPACK a stack of matrices, two of which can hang a CPU."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import solve_triangular

from jaxemu import Space, fit_covariance
from jaxemu.inference import Likelihood
from jaxemu.numerics import linalg


def stacked_lapack_calls(function, *arguments):
    """The calls to LAPACK on more than one matrix, in the program as lowered for a CPU."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"custom_call @(lapack_\w+).*? : \(tensor<([\dx]+)xf", text)
    assert calls
    return [(name, shape) for name, shape in calls if shape.count("x") > 1]


def ours(matrix, shared):
    basis, upper = linalg.qr(matrix)
    upper = (upper + linalg.qr_triangle(matrix)) / 2
    lower = linalg.cholesky(matrix.T @ matrix)
    solved = linalg.solve_lower(lower + upper, basis.T, transposed=True, unit_diagonal=True)
    return linalg.solve_lower(shared, solved) + linalg.solve_lower(lower, shared)[:, :1]


def jaxs(matrix, shared):
    basis, upper = jnp.linalg.qr(matrix)
    lower = jnp.linalg.cholesky(matrix.T @ matrix)
    solved = solve_triangular(lower + upper, basis.T, lower=True, trans="T", unit_diagonal=True)
    rest = solve_triangular(lower, shared, lower=True)[:, :1]
    return solve_triangular(shared, solved, lower=True) + rest


def test_values_and_two_derivatives_equal_jaxs_with_no_stack_for_lapack(x64):
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(2, 3, 4, 3))
    shared = rng.normal(size=(3, 3)) + 3 * np.eye(3)

    def batched(function):
        def total(matrix):
            return jnp.sin(function(matrix, shared)).sum()

        def results(matrix):
            return function(matrix, shared), jax.grad(total)(matrix), jax.hessian(total)(matrix)

        return jax.vmap(jax.vmap(results), in_axes=1)

    found, expected = (jax.jit(batched(function))(matrices) for function in (ours, jaxs))
    for value, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, truth, rtol=1e-9, atol=1e-10)
    assert stacked_lapack_calls(batched(jaxs), matrices)
    assert not stacked_lapack_calls(batched(ours), matrices)


def test_a_matrix_that_is_not_positive_definite_spoils_only_its_own_factor():
    factors = linalg.cholesky(np.array([[[4]], [[-1]], [[9]]]))
    np.testing.assert_array_equal(factors.ravel(), [2, np.nan, 3])


def test_no_likelihood_or_covariance_hands_lapack_a_stack():
    space = Space({"a": (1, 2)})
    mocks = np.random.default_rng(0).normal(size=(5, 8, 4))
    cut = fit_covariance(space, space.sample(5), realizations=mocks, progress=False).cut(slice(3))
    likelihood = Likelihood(
        lambda p: p["a"] * np.ones(3), np.zeros(3), cut, model_error=np.ones((2, 3))
    )

    def everything(point):
        matrices = cut.cholesky(point) + cut.predict(point, draws=2).std
        return likelihood({"a": point[0]}) + cut.log_prob(np.ones(3), point) + matrices.sum()

    assert not stacked_lapack_calls(jax.vmap(jax.value_and_grad(everything)), space.sample(3))


TWO_LIKELIHOODS = """
import faulthandler, os
if hasattr(os, "sched_setaffinity"):  # two calls at once can hold all of two cores
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jax.numpy as jnp, numpy as np
from jaxemu.inference import Likelihood

faulthandler.dump_traceback_later(120, exit=True)
x = np.linspace(0, 1, 100)
def likelihood(noise):
    def covariance(p):
        return jnp.exp(-abs(x - x[:, None]) / p["length"]) + noise * jnp.eye(100)
    return Likelihood(lambda p: p["slope"] * x, x**2, covariance)
one, two = likelihood(0.1), likelihood(0.2)
joint = jax.jit(jax.vmap(lambda p: one(p) + two(p)))
points = dict.fromkeys(["length", "slope"], np.linspace(0.5, 1, 256))
for _ in range(12):
    assert np.isfinite(joint(points)).all()
"""

ON_A_MESH = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from jaxemu.inference import Likelihood

likelihood = Likelihood(lambda p: jnp.zeros(2), np.zeros(2), lambda p: p["a"] * jnp.eye(2))
mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))
a = np.linspace(1, 2, 8)
with jax.set_mesh(mesh):
    rows = {"a": jax.device_put(a, jax.P("rows"))}
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(likelihood)))(rows)
np.testing.assert_allclose([value, slope["a"]], [-np.log(2 * np.pi * a), -1 / a], rtol=1e-5)
"""


@pytest.mark.parametrize("program", [TWO_LIKELIHOODS, ON_A_MESH], ids=["summed", "on a mesh"])
@pytest.mark.users_compiler
def test_likelihoods_finish_under_vmap(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
