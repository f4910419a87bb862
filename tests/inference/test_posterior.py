import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy import stats

from jaxemu import Range, Space
from jaxemu.inference import Likelihood, Posterior, fisher, maximize

DARK_ENERGY = Space({"w_0": (-1.3, -0.7), "w_a": Range(-2.5, -0.4, plus={"w_0": 1}, hint="Hint.")})
PRIORS = {"w_a": (-1.0, 0.5), "n": dist.Normal(1.0, 2.0), "s": dist.HalfNormal(3.0), "f": 2.0}


def identity(params):
    return jnp.stack([params["w_0"], params["w_a"]])


LIKELIHOOD = Likelihood(identity, [-0.6, 1.0], 0.04 * np.eye(2), domain=DARK_ENERGY)


@pytest.fixture(scope="module")
def posterior():
    return Posterior(LIKELIHOOD, PRIORS)


@given(st.lists(st.floats(-4, 4), min_size=4, max_size=4))
def test_every_position_maps_inside_and_back(posterior, position):
    with jax.enable_x64():
        params = jax.device_get(posterior.constrain(position))
        np.testing.assert_allclose(posterior.unconstrain(params), position, atol=1e-8)
    assert DARK_ENERGY.contains([float(params["w_0"]), float(params["w_a"])])
    assert -1 <= params["w_a"] <= 0.5
    assert params["s"] > 0


def test_far_positions_stay_in_the_domain_in_float32(posterior):
    corners = 30.0 * (np.indices([2] * 4).reshape(4, -1).T - 0.5)
    assert np.isfinite(posterior.log_density(corners)).all()


def test_log_density_is_the_posterior_times_the_jacobian(posterior, x64):
    @jax.jit
    def mismatch(position):
        jacobian = jax.jacfwd(lambda u: posterior.stack(posterior.constrain(u)))(position)
        expected = posterior.log_prob(posterior.constrain(position))
        return posterior.log_density(position) - expected - jnp.linalg.slogdet(jacobian)[1]

    offsets = [mismatch(u) for u in np.random.default_rng(0).normal(size=(10, 4))]
    assert np.abs(offsets).max() < 1e-10


def test_log_prob_and_the_numpyro_model_equal_scipy(posterior):
    point = {"w_0": -0.9, "w_a": 0.2, "n": 0.5, "s": 1.0}
    expected = stats.norm([-0.9, 0.2], 0.2).logpdf([-0.6, 1.0]).sum()
    expected += stats.norm(1, 2).logpdf(0.5) + stats.halfnorm(scale=3).logpdf(1.0)
    expected -= np.log(0.6 * 1.5 - 0.2**2 / 2)  # w_0 + w_a < -0.4 cuts a corner off the box
    assert posterior.log_prob(point | {"f": 2.0}) == pytest.approx(expected, rel=1e-5)
    joint = jax.jit(lambda p: log_density(posterior.numpyro_model, (), {}, p)[0])(point)
    assert joint == pytest.approx(expected, rel=1e-5)
    assert posterior.log_prob(point | {"w_0": -0.75, "w_a": 0.45}) == -np.inf
    with pytest.raises(ValueError, match="f = 3, but it is held at 2"):
        posterior.log_prob(point | {"f": 3.0})
    traced = jax.jit(posterior.log_prob)(point | {"f": np.array([2.0, 3.0])})
    np.testing.assert_allclose(traced, [expected, -np.inf], rtol=1e-5)


CORRELATED = dist.MultivariateNormal(np.array([-0.9, 0.2]), np.array([[0.04, -0.05], [-0.05, 0.3]]))
FAR_OFF = dist.MultivariateNormal(np.array([0.5, 0.0]), np.array([[0.04, 0.02], [0.02, 0.3]]))


@pytest.mark.parametrize(
    ("priors", "tolerance"),
    [
        ({}, 1e-4),
        ({"w_0": (-2, -0.8), "w_a": (-1.5, 3)}, 1e-4),
        ({"w_0": dist.Normal(-0.8, 0.2)}, 1e-4),
        ({"w_0": dist.Uniform(-1.1, 0), "w_a": dist.StudentT(3.0, 0.4, 0.3)}, 1e-4),
        ({"w_0": dist.Normal(1.0, 0.2), "w_a": dist.Exponential(2.0)}, 1e-4),
        ({("w_0", "w_a"): CORRELATED}, 5e-3),
        ({("w_0", "w_a"): FAR_OFF}, 2e-2),
    ],
)
def test_the_prior_integrates_to_one_over_a_domain_that_is_not_a_box(priors, tolerance, x64):
    posterior = Posterior(LIKELIHOOD, priors, truncate=True)
    box = posterior.prior.region.box
    middles = (np.arange(1000) + 0.5) / 1000
    w_0 = box["w_0"][0] + np.ptp(box["w_0"]) * middles[:, None]
    low = np.maximum(-2.5 - w_0, box["w_a"][0])
    width = np.minimum(-0.4 - w_0, box["w_a"][1]) - low
    points = {"w_0": w_0, "w_a": low + width * middles[2::5]}
    density = np.exp(posterior.log_prob(points) - LIKELIHOOD(points))
    assert (density * width).mean() * np.ptp(box["w_0"]) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize(
    ("prior", "oracle"),
    [
        ((0, 0.5), stats.uniform(0, 0.5)),
        ((-1, 20), stats.uniform(0, 10)),
        (dist.Uniform(0, 10), stats.uniform(0, 10)),
        (dist.Normal(0.0, 1e-3), stats.halfnorm(scale=1e-3)),
        (dist.Normal(2.0, 4.0), stats.truncnorm(-0.5, 2, 2, 4)),
        (dist.LogUniform(1e-6, 100.0), stats.loguniform(1e-6, 10)),
    ],
)
def test_a_prior_on_one_parameter_has_scipys_density(prior, oracle):
    domain = Space({"a": (0, 10)})
    likelihood = Likelihood(lambda p: p["a"] * np.ones(1), [0.0], np.eye(1), domain=domain)
    point = {"a": 1e-3}
    log_prior = Posterior(likelihood, {"a": prior}, truncate=True).log_prob(point)
    assert log_prior - likelihood(point) == pytest.approx(oracle.logpdf(1e-3), abs=1e-5)


def test_fixing_one_parameter_of_a_joint_limit_bounds_the_other():
    assert Posterior(LIKELIHOOD, {"w_a": 0.5}).prior.region.box["w_0"] == pytest.approx(
        (-1.3, -0.9)
    )
    assert Posterior(LIKELIHOOD, {"w_0": -1}).prior.region.box["w_a"] == pytest.approx((-1.5, 0.6))


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"w_0": (-2, 0)}, r"wider than the model's domain: 7\d% .* w_0 outside \[-1.3, -0.7\]"),
        ({"w_0": dist.Normal(-1.0, 0.3)}, "wider than"),
        ({"w_0": (-1.3, -0.7), "w_a": (-1, 0.9)}, r"w_0 \+ w_a outside .* Hint"),
    ],
)
def test_a_prior_wider_than_the_domain_is_refused_unless_truncated(priors, message):
    with pytest.raises(ValueError, match=message):
        Posterior(LIKELIHOOD, priors)
    assert Posterior(LIKELIHOOD, priors, truncate=True).prior.region.box["w_0"] == (-1.3, -0.7)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"w_0": -2.0}, "w_0 = -2 is outside"),
        ({"w_0": (0, 1)}, "no room"),
        ({"w_0": -1.0, "w_a": 0.0}, "No parameter is free"),
        ({"x": (1, 0)}, "low < high"),
        ({"x": "uniform"}, "must be .low, high."),
        ({"x": float("nan")}, "finite number"),
        ({"x": dist.Poisson(3.0)}, "continuous"),
        ({("x", "y"): dist.Normal(0.0, 1.0)}, "has shape"),
        ({"x": 1.0, ("x", "y"): dist.Normal(np.zeros(2), 1.0)}, "two priors"),
    ],
)
def test_bad_priors_are_refused(priors, message):
    with pytest.raises(ValueError, match=message):
        Posterior(LIKELIHOOD, priors, truncate=True)


def test_a_domain_hidden_in_a_function_is_reported_before_sampling():
    def model(params):
        theta = DARK_ENERGY.stack(params)
        return theta * DARK_ENERGY.guard(theta)

    likelihood = Likelihood(model, [-1.0, 0.0], np.eye(2))
    with pytest.raises(ValueError, match=r"70% of it has w_0 outside \[-1.3, -0.7\]"):
        Posterior(likelihood, {"w_0": (-2, 0), "w_a": (0, 0.1)})


def test_a_function_that_is_not_finite_somewhere_is_reported_before_sampling():
    likelihood = Likelihood(lambda params: params["a"][None] ** 0.5, [1.0], np.eye(1))
    with pytest.raises(ValueError, match="not finite at a = -"):
        maximize(Posterior(likelihood, {"a": (-1, 1)}))


def test_maximum_equals_the_closed_form(linear):
    best = maximize(linear.posterior)
    np.testing.assert_allclose(([*best.params.values()] - linear.mean) / linear.std, 0, atol=0.01)
    assert linear.posterior.likelihood.chi2(best.params) == pytest.approx(best.chi2, rel=1e-4)


def test_maximum_on_the_edge_of_a_domain_that_is_not_a_box():
    posterior = Posterior(LIKELIHOOD)
    best = maximize(posterior, start={"w_0": -1.0, "w_a": 0.0})
    # The foot of the perpendicular from the data to the line w_0 + w_a = -0.4.
    assert best.params == pytest.approx({"w_0": -1.0, "w_a": 0.6}, abs=2e-3)
    with pytest.raises(ValueError, match="outside"):
        maximize(posterior, start={"w_0": -1.0, "w_a": 1.0})


def test_maximum_along_a_narrow_curved_valley():
    def rosenbrock(params):
        return jnp.stack([params["x"], 1e3 * (params["y"] - params["x"] ** 2)])

    likelihood = Likelihood(rosenbrock, [1.0, 0.0], 0.01 * np.eye(2))
    best = maximize(Posterior(likelihood, {"x": (-2, 2), "y": (-1, 4)}))
    assert best.chi2 < 0.01


def test_fisher_matrix_equals_the_closed_form(linear):
    forecast = fisher(linear.posterior, {"a": 0.0, "b": 0.0, "c": 2.0})
    np.testing.assert_allclose(forecast.matrix, linear.precision, rtol=1e-4)
    np.testing.assert_allclose(list(forecast.errors.values()), linear.std, rtol=1e-4)
    assert forecast.sample(4000)["b"].std() == pytest.approx(linear.std[1], rel=0.05)


def test_fisher_matrix_counts_the_covariances_dependence(linear):
    def covariance(params):
        return params["c"] * linear.covariance + params["a"] * jnp.eye(12)

    likelihood = Likelihood(linear.model, linear.data, covariance)
    posterior = Posterior(likelihood, {"a": (0, 1), "b": 0.0, "c": (1, 3), "unused": (0, 1)})
    forecast = fisher(posterior, {"a": 0.5, "c": 2.0, "unused": 0.5})
    total = 2 * linear.covariance + 0.5 * np.eye(12)
    changes = np.linalg.solve(total, np.stack([np.eye(12), linear.covariance]))
    expected = 0.5 * np.einsum("aij,bji->ab", changes, changes)
    np.testing.assert_allclose(forecast.from_covariance[:2, :2], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="combination of unused is not constrained"):
        _ = forecast.errors
