import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

from jaxemu import gp

RNG = np.random.default_rng(0)
X, Y, RHO = RNG.random((9, 2)), RNG.normal(size=(9, 2)), np.array([0.3, 0.6])
pytestmark = pytest.mark.usefixtures("x64")


def covariance(x=X, rho=RHO):
    return gp.squared_exponential(x, x, rho) + 0.01 * np.eye(len(x))


def test_the_marginal_likelihood_equals_scipys():
    expected = multivariate_normal(cov=covariance()).logpdf(Y.T)
    assert gp.log_marginal_likelihood(covariance(), Y) == pytest.approx(expected.sum())
    assert gp.log_marginal_likelihood(covariance(), Y[:, 0]) == pytest.approx(expected[0])


def test_its_derivatives_equal_those_of_the_plain_formula():
    def ours(x, y, rho):
        return gp.log_marginal_likelihood(covariance(x, rho), y)

    def plain(x, y, rho):
        return jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, covariance(x, rho))

    for derivative in (lambda f: jax.grad(f, (0, 1, 2)), lambda f: jax.hessian(f, 2)):
        found, expected = (jax.jit(derivative(f))(X, Y[:, 0], RHO) for f in (ours, plain))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8), found, expected)


def test_leave_one_out_equals_conditioning_on_the_rest():
    full = np.asarray(covariance())
    mean, variance = gp.leave_one_out(full, Y)
    for run in range(len(X)):
        rest = np.arange(len(X)) != run
        others, cross = full[rest][:, rest], full[run, rest]
        posterior = gp.condition(others, Y[rest])
        np.testing.assert_allclose(mean[run], cross @ np.linalg.solve(others, Y[rest]))
        np.testing.assert_allclose(posterior.mean(cross[None])[0], mean[run])
        np.testing.assert_allclose(posterior.variance(cross[None], 1.01), variance[run])


@pytest.mark.reference
def test_the_published_hyperparameters_give_the_released_coyote_emulator(reference):
    data = np.load(reference / "coyote_nbody/coyote37.npz")
    low, high = data["bounds"].T
    x, point = ((data[name] - low) / (high - low) for name in ("theta", "ref_theta"))
    weights = []
    for w, beta, lamz, lamws in zip(
        data["pc_weights"].T, data["beta"], data["lamz"], data["lamws"], strict=True
    ):
        rho = np.exp(-beta / 4)
        posterior = gp.condition(gp.squared_exponential(x, x, rho) / lamz + np.eye(37) / lamws, w)
        weights.append(posterior.mean(gp.squared_exponential(point[None], x, rho) / lamz)[0])
    scaled = data["pc_mean"][0] + data["pc_sd"] * np.array(weights) @ data["pc_basis"][:, 0]
    k = data["ref_k"]
    power = 10 ** np.interp(k, data["k"], scaled) * 2 * np.pi**2 / k**1.5
    np.testing.assert_allclose(power, data["ref_y_z0"], rtol=1e-6)
