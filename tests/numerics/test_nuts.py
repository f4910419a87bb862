import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxemu.numerics import nuts

pytestmark = pytest.mark.usefixtures("x64")
SHAPE = np.array([2.0, 30.0])
TARGET = nuts.Target(SHAPE, np.log(SHAPE), np.diag(SHAPE**-0.5))


def log_gamma(x, shape):
    return (jnp.exp(x) - shape * x).sum(-1)


def test_chains_have_the_moments_of_a_skewed_target_and_repeat_with_their_seed():
    (chains,), (again,) = (nuts.sample(log_gamma, [TARGET], 0, draws=2000) for _ in range(2))
    np.testing.assert_array_equal(chains.draws, again.draws)
    np.testing.assert_allclose(chains.draws.mean((0, 1)), special.digamma(SHAPE), atol=0.07)
    np.testing.assert_allclose(chains.draws.var((0, 1)), special.polygamma(1, SHAPE), rtol=0.15)
    np.testing.assert_allclose(chains.potential, log_gamma(chains.draws, SHAPE[None, None]))
    assert nuts.diagnostics([chains])["r_hat"] < 1.01
    apart = chains._replace(draws=chains.draws + np.array([0, 3])[:, None, None])
    assert nuts.diagnostics([apart])["r_hat"] > 1.5


def two_wells(x, distance):
    return ((abs(x) - distance) ** 2).sum() / 2


def test_only_a_target_that_has_not_converged_gets_more_rounds():
    starts = np.array([[-1.0], [1.0]])
    targets = [nuts.Target(distance, distance * starts, np.eye(1)) for distance in (0.0, 50.0)]
    easy, split = nuts.sample(two_wells, targets, 0, draws=1000, rounds=2)
    assert easy.draws.shape == (2, 1000, 1)
    assert split.draws.shape == (2, 2000, 1)
