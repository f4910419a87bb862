"""Errors and domains travel through users' own functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import trapezoid

import jaxemu
from jaxemu.inference import Likelihood, Posterior, maximize, sample

POINT = {"a": 1.2, "b": 0.1, "c": 1.5}
COSMOLOGY = {"omega_m": 0.14, "omega_b": 0.022, "h": 0.68, "n_s": 0.96, "sigma_8": 0.8}
K = np.geomspace(0.05, 2, 30)


@pytest.fixture(scope="module")
def emu(toy_emulator):
    return toy_emulator


@pytest.fixture(scope="module")
def pk():
    return jaxemu.load("mira-titan")


@jax.custom_vjp
def reverse_only(x):
    return x**2


reverse_only.defvjp(lambda x: (x**2, x), lambda x, weight: (2 * x * weight,))


def nonlinear(y):
    return jnp.tanh(jnp.cumsum(y[0]) / 20) / jnp.sqrt(y[1])


@pytest.mark.parametrize("last_step", [lambda x: x**2, reverse_only])
def test_a_nonlinear_pipeline_has_the_error_of_monte_carlo_draws(emu, last_step):
    function = jax.jit(lambda params: last_step(nonlinear(emu(params))))
    prediction = jaxemu.from_function(function, emu.space).predict(POINT)
    draws = jax.vmap(nonlinear)(emu.predict(POINT).sample(jax.random.key(0), 4000)) ** 2
    np.testing.assert_allclose(prediction.std, draws.std(0), rtol=0.05)
    correlation = prediction.covariance() / np.outer(prediction.std, prediction.std)
    np.testing.assert_allclose(correlation, np.corrcoef(draws.T), atol=0.06)


def test_errors_that_are_independent_between_outputs_average_down(toy):
    y = 5 + toy.theta[:, :1] + 0.1 * np.random.default_rng(0).normal(size=(24, 400))
    noisy = jaxemu.fit(toy.space, toy.theta, y, method="map", preset="paper", components=1)
    bins = jaxemu.from_function(lambda params: noisy(params).reshape(20, 20).mean(1), toy.space)
    draws = noisy.predict(POINT).sample(jax.random.key(0), 4000).reshape(-1, 20, 20).mean(2)
    np.testing.assert_allclose(bins.predict(POINT).std, draws.std(0), rtol=0.05)


@pytest.mark.parametrize(
    "twice",
    [
        lambda emu, params: emu(params) + emu.predict(params).mean,
        lambda emu, params: emu(params) + jax.jit(lambda own, p: own(p))(emu, params),
        lambda emu, params: jax.lax.scan(
            lambda y, _: (y + emu(params), None), 0 * emu(POINT), length=2
        )[0],
        lambda emu, params: emu(params) + emu.mapped(lambda y: y[:, ::-1])(params)[::-1],
    ],
    ids=["predict", "as an argument of jit", "scan", "mapped"],
)
def test_two_calls_of_one_model_share_one_draw_of_its_error(emu, twice):
    total = jaxemu.from_function(lambda params: twice(emu, params), emu.space)
    np.testing.assert_allclose(total.predict(POINT).std, 2 * emu.predict(POINT).std, rtol=0.02)


def test_the_errors_of_two_models_are_independent(emu, toy):
    theta = toy.space.sample(24, seed=7)
    other = jaxemu.fit(toy.space, theta, toy.run(theta), "log", method="map")
    difference = jaxemu.from_function(lambda params: emu(params) - other(params), emu.space)
    expected = np.hypot(emu.predict(POINT).std, other.predict(POINT).std)
    np.testing.assert_allclose(difference.predict(POINT).std, expected, rtol=0.02)


def test_a_spectrum_shares_its_error_with_its_grids_and_with_another_load(pk):
    on_grid = jaxemu.load("mira-titan").at(K, 0.5)
    ratio = jaxemu.from_function(lambda params: pk(params, K, 0.5) / on_grid(params), pk.space)
    row = pk.stack(COSMOLOGY)
    alone = on_grid.predict(row)
    assert abs(ratio.predict(row).modes).max() < 1e-3 * abs(alone.modes / alone.mean).max()


def test_a_factor_on_a_spectrum_brings_the_error_of_the_emulator_inside_it(emu, pk):
    product = pk.times(lambda params, k, z: emu(POINT | {"a": params["a"]})[0, 3], {"a": (1, 2)})
    found = product.predict(COSMOLOGY | {"a": 1.2}, K, 0.5)
    parts = pk.predict(COSMOLOGY, K, 0.5), jax.tree.map(np.asarray, emu.predict(POINT))
    variance = (parts[0].std / parts[0].mean) ** 2 + (parts[1].std / parts[1].mean)[0, 3] ** 2
    np.testing.assert_allclose((found.std / found.mean) ** 2, variance, rtol=1e-3)


def test_a_function_must_stay_inside_the_models_that_it_calls(emu):
    with pytest.raises(ValueError, match=r"does not cover the space: a = 4 is outside"):
        jaxemu.from_function(
            lambda params: emu(params | {"a": 2 * params["a"] ** 1}),
            jaxemu.Space({"a": (1, 2), "b": (0, 1), "c": (0, 1)}),
        )


def likelihood_of(function, emu):
    return Likelihood(function, emu(POINT), np.eye(30))


@pytest.mark.thorough
def test_the_chain_of_a_wrapped_emulator_has_the_width_of_the_direct_one(emu):
    exact = emu.predict(POINT)
    noise = np.diag(np.ravel(exact.std).astype(float) ** 2)
    priors = POINT | {"a": (0.0, 3.0)}
    direct, wrapped = (
        Posterior(Likelihood(given, exact.mean, noise), priors, truncate=True)
        for given in (emu, lambda params: emu(params))
    )
    a = 1.2 + np.linspace(-0.01, 0.01, 401)
    density = np.exp(np.asarray(direct.log_prob({"a": a}), float))
    width = np.sqrt(np.cov(a, aweights=density, ddof=0))
    assert sample(wrapped, draws=1500)["a"].std() == pytest.approx(width, rel=0.05)


def test_limits_are_found_through_renaming_scaling_and_sums(emu):
    def renamed(params):
        return emu(jnp.array([params["A"] / 100, params["u"] + params["v"], 1.5]))

    likelihood = likelihood_of(jax.jit(renamed), emu)
    priors = {"A": (0, 300), "u": (0, 1), "v": (-0.5, 0.5)}
    with pytest.raises(ValueError, match="wider than the model's domain"):
        Posterior(likelihood, priors)
    posterior = Posterior(likelihood, priors, truncate=True)
    anywhere = posterior.constrain(3 * np.random.default_rng(0).normal(size=(200, 3)))
    assert np.isfinite(posterior.log_prob(anywhere)).all()
    np.testing.assert_allclose(np.quantile(anywhere["A"], [0, 1]), [50, 200], rtol=1e-3)
    assert (anywhere["u"] + anywhere["v"]).max() == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="a = 3 is outside"):
        likelihood({"A": 300.0, "u": 0.0, "v": 0.0})


@pytest.mark.thorough
def test_a_curved_edge_cuts_the_prior_which_stays_normalised(emu):
    likelihood = likelihood_of(lambda params: emu(POINT | {"a": params["x"] ** 2}), emu)
    with pytest.raises(ValueError, match=r"6\d% of it has a outside \[0.5, 2\]"):
        Posterior(likelihood, {"x": (0, 2)})
    posterior = Posterior(likelihood, {"x": (0, 2)}, truncate=True)
    assert posterior.log_prob({"x": 1.5}) == -np.inf
    x = np.linspace(0.5**0.5 + 1e-4, 2**0.5 - 1e-4, 50)
    prior = np.exp(posterior.log_prob({"x": x}) - likelihood({"x": x}))
    assert trapezoid(prior, x) == pytest.approx(1, abs=0.06)
    assert maximize(posterior).params["x"] == pytest.approx(1.2**0.5, abs=0.01)


def test_parameters_without_a_prior_are_uniform_over_a_hidden_models_domain(emu):
    posterior = Posterior(likelihood_of(lambda params: emu(params), emu), {"b": 0.1})
    assert posterior.prior.region.box == {"a": (0.5, 2.0), "c": (0.0, 3.0)}
