import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxemu
from jaxemu.inference import Discrepancy, Likelihood, Posterior, fisher, maximize, sample

AMPLITUDE = "discrepancy_log10_amplitude"
SHARED = "discrepancy_log10_shared_amplitude"
LENGTH = "discrepancy_log10_length"

X = np.linspace(0, 1, 20)
SIGMA = 0.01
NOISE = SIGMA**2 * 0.3 ** abs(np.arange(20) - np.arange(20)[:, None])
TRUTH = {"a": 2.0, "b": 1.5}
RANGES = {"a": (1, 3), "b": (0.5, 3)}
MISSING_PHYSICS = 0.1 * np.exp(-0.5 * ((X - 0.6) / 0.15) ** 2)
POINT = TRUTH | {AMPLITUDE: -1.3, LENGTH: -0.8}


def decay(params, xp=jnp):
    return params["a"] * xp.exp(-params["b"] * X.copy())


RIGHT = decay(TRUTH, np) + np.linalg.cholesky(NOISE) @ np.random.default_rng(0).normal(size=20)
WRONG = RIGHT + MISSING_PHYSICS


def kernel_covariance(x, length, kernels):
    """The covariance of a sum of normal kernels with unit variance, written out."""
    centres = np.linspace(x.min(), x.max(), kernels)
    bumps = stats.norm(centres[:, None], length * np.ptp(x)).pdf(x)
    bumps /= np.linalg.norm(bumps, axis=0)
    return bumps.T @ bumps


def delta_covariance(point):
    return 100 ** point[AMPLITUDE] * kernel_covariance(X, 10 ** point[LENGTH], 20)


def gaussian(data, mean, covariance):
    factor = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
    return stats.multivariate_normal(np.asarray(mean, float), factor).logpdf(data)


def in_units(unit, relative=False, data=WRONG, **options):
    def model(params):
        return unit * decay(params)

    discrepancy = Discrepancy(X, relative=relative)
    return Likelihood(model, unit * data, unit**2 * NOISE, discrepancy=discrepancy, **options)


@pytest.fixture(scope="module")
def posterior():
    return Posterior(in_units(1.0), RANGES)


@pytest.mark.parametrize(("unit", "relative"), [(1e-11, False), (1e5, False), (1e-11, True)])
def test_values_and_gradients_equal_scipys_in_float32_in_any_units(unit, relative):
    def expected(point):
        mean = unit * decay(point, np)
        delta = delta_covariance(point) * (np.outer(mean, mean) if relative else 1)
        return gaussian(unit * WRONG, mean, unit**2 * NOISE + delta)

    # At the last of these points a Cholesky factor of the weights fails.
    shift = 0 if relative else np.log10(unit)
    rows = (
        np.array([[2, 1.5, -1.3, -0.8], [2.1, 1.4, -3, -1.2], [1, 3, 1, 0]]) + np.eye(4)[2] * shift
    )
    columns = dict(zip(POINT, rows.T, strict=True))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(in_units(unit, relative))))(columns)
    for i, row in enumerate(rows):
        point = dict(zip(POINT, row, strict=True))
        assert values[i] == pytest.approx(expected(point), abs=2e-3)
        for name in POINT:
            up, down = (expected(point | {name: point[name] + step}) for step in (1e-4, -1e-4))
            assert slopes[name][i] == pytest.approx((up - down) / 2e-4, rel=2e-3, abs=0.01)


def test_an_emulator_brings_its_x_and_its_error_to_cut_rows_with_a_varying_covariance(x64):
    space = jaxemu.Space({"a": (0.0, 1.0), "b": (1.0, 2.0)})
    k = np.geomspace(0.01, 10, 6)
    theta = space.sample(10)
    runs = 2 + np.sin(3 * theta[:, :1] + 4 * theta[:, 1:] * np.linspace(0, 1, 12))
    emu = jaxemu.fit(space, theta, runs.reshape(10, 2, 6), x=k, method="map", progress=False)
    keep = np.array([1, 2, 3, 4, 5, 7, 8, 9])

    def covariance(params):
        assert set(params) == {"a", "b"}
        return 1e-4 * params["b"] * jnp.eye(12)

    discrepancy = Discrepancy(relative=True, name="baryons")
    likelihood = Likelihood(emu, runs[0], covariance, keep=keep, discrepancy=discrepancy)
    own = {"amplitude": -1.5, "shared_amplitude": -1.0, "length": -0.5}
    point = {"a": 0.4, "b": 1.5} | {f"baryons_log10_{name}": own[name] for name in own}
    assert likelihood.names == tuple(point)

    prediction = emu.predict([0.4, 1.5])
    mean = np.ravel(prediction.mean)[keep]
    between_rows = 1e-2 + 1e-3 * (keep // 6 == keep[:, None] // 6)
    delta = between_rows * kernel_covariance(np.log(k[keep % 6]), 10**-0.5, 5)
    rest = 1.5e-4 * np.eye(12) + np.reshape(prediction.covariance(), (12, 12))
    total = rest[np.ix_(keep, keep)] + delta * np.outer(mean, mean)
    expected = gaussian(runs[0, keep], mean, total)
    assert likelihood(point) == pytest.approx(expected, rel=1e-8)
    frozen = likelihood.frozen_at({"a": 0.4, "b": 1.5})
    assert frozen(point) == pytest.approx(expected, rel=1e-8)

    found = Posterior(likelihood).discrepancy(point)
    gain = np.linalg.solve(total, mean[:, None] * delta).T
    np.testing.assert_allclose(found.mean[keep], gain @ (runs[0, keep] - mean), rtol=1e-6)
    variance = np.diag(delta - gain @ (mean[:, None] * delta))
    np.testing.assert_allclose(found.std[keep], np.sqrt(variance), rtol=1e-6)
    assert np.isnan(np.delete([found.mean, found.std, found.draws[0]], keep, axis=1)).all()


def test_a_held_length_a_basis_of_ones_own_and_curves_end_to_end():
    def check(discrepancy, point, delta):
        likelihood = Likelihood(decay, WRONG, NOISE, discrepancy=discrepancy)
        assert likelihood.names == tuple(point)
        expected = gaussian(WRONG, decay(TRUTH, np), NOISE + delta)
        assert likelihood(TRUTH | point) == pytest.approx(expected, abs=1e-3)

    times = 1e9 + X  # float32 cannot tell these apart
    held = Discrepancy(times, length=0.04, log_x=False)
    check(held, {AMPLITUDE: -1.0}, 0.01 * kernel_covariance(X, 0.04, 26))
    basis = np.array([X, X**2])
    labels = np.where(np.arange(20) < 8, "plus", "minus")
    between = 0.01 * (labels == labels[:, None]) + 1e-4
    own = Discrepancy(basis=basis, curves=labels)
    check(own, {AMPLITUDE: -1.0, SHARED: -2.0}, between * (basis.T @ basis))
    joined = np.r_[X[:8], X[:12]]
    delta = between * kernel_covariance(joined, 0.1, 12)
    check(Discrepancy(joined, length=0.1), {AMPLITUDE: -1.0, SHARED: -2.0}, delta)
    shuffled = np.random.default_rng(0).permutation(X)
    delta = 0.01 * kernel_covariance(shuffled, 0.1, 20)
    check(Discrepancy(shuffled, length=0.1), {AMPLITUDE: -1.0}, delta)


def test_default_priors_follow_the_units_and_give_way_to_the_users(posterior):
    def log_prior(problem, point):
        return problem.log_prob(point) - problem.likelihood(point | problem.prior.fixed)

    middle = -np.log10(19) / 2
    unit_chi2 = np.trace(np.linalg.solve(NOISE, delta_covariance({AMPLITUDE: 0, LENGTH: middle})))
    amplitude = 10 ** POINT[AMPLITUDE]
    density = stats.lomax(1, scale=unit_chi2**-0.5).pdf(amplitude) * amplitude * np.log(10)
    uniform = -np.log(2 * 2.5)
    expected = uniform + np.log(density / np.log10(19))
    assert log_prior(posterior, POINT) == pytest.approx(expected, abs=1e-3)

    tiny = Posterior(in_units(1e-11), RANGES | {LENGTH: -1.0})
    point = TRUTH | {AMPLITUDE: POINT[AMPLITUDE] - 11}
    assert log_prior(tiny, point) == pytest.approx(uniform + np.log(density), abs=1e-3)
    stated = Posterior(posterior.likelihood, RANGES | {AMPLITUDE: (-3, 0)})
    expected = uniform - np.log(3 * np.log10(19))
    assert log_prior(stated, POINT) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("dof", [None, 10])
def test_the_fisher_matrix_in_float32_equals_differences_of_the_covariance(dof):
    mocks = {"mocks": 20 + dof, "correction": "student-t"} if dof else {}
    forecast = fisher(Posterior(in_units(1e-11, relative=True, **mocks), RANGES), POINT)

    def moments(point):
        mean = decay(point, np)
        noise = NOISE * (29 / 10 if dof else 1)
        return np.vstack([mean, noise + delta_covariance(point) * np.outer(mean, mean)])

    steps = [[moments(POINT | {n: POINT[n] + h}) for h in (1e-5, -1e-5)] for n in forecast.names]
    slopes = np.array([(up - down) / 2e-5 for up, down in steps])
    precision = np.linalg.inv(moments(POINT)[1:])
    changes = precision @ slopes[:, 1:]
    expected = slopes[:, 0] @ precision @ slopes[:, 0].T
    expected += np.einsum("aij,bji->ab", changes, changes) / 2
    if dof:
        traces = np.trace(changes, axis1=1, axis2=2)
        expected = (30 * expected - np.outer(traces, traces) / 2) / 32
    np.testing.assert_allclose(forecast.matrix - forecast.from_prior, expected, rtol=2e-3)


def test_mock_data_hold_a_draw_of_the_discrepancy(posterior):
    keys = jax.random.split(jax.random.key(0), 4000)
    mocks = np.asarray(jax.vmap(lambda key: posterior.likelihood.simulate(key, POINT))(keys))
    root = np.linalg.cholesky(NOISE + delta_covariance(POINT))
    white = np.linalg.solve(root, (mocks - decay(TRUTH, np)).T)
    np.testing.assert_allclose(white @ white.T / len(keys), np.eye(20), atol=0.08)


@pytest.mark.thorough
def test_a_wrong_simulator_is_forgiven_and_a_right_one_costs_little(posterior):
    # Without the term the posterior is Gaussian to high accuracy.
    plain = Posterior(Likelihood(decay, WRONG, NOISE), RANGES)
    best = maximize(plain).params
    errors = fisher(plain, best).errors
    assert abs(best["b"] - TRUTH["b"]) > 8 * errors["b"]

    chain = sample(posterior, progress=False)
    assert not chain.divergences
    for name, truth in TRUTH.items():
        low, high = chain.interval(name, 0.95)
        assert low < truth < high
    delta = posterior.discrepancy(chain.with_derived(lifetime=lambda s: 1 / s["b"]))
    assert (abs(delta.mean - MISSING_PHYSICS) < 2 * delta.std).all()
    np.testing.assert_allclose(delta.draws.std(0), delta.std, rtol=0.05)
    assert (abs(delta.draws.mean(0) - delta.mean) < 0.05 * delta.std).all()

    right = sample(posterior.with_data(RIGHT), progress=False)
    assert not right.divergences
    for name in TRUTH:
        assert np.ptp(right.interval(name)) / 2 < 1.5 * errors[name]


@pytest.mark.thorough
def test_the_chain_of_a_linear_model_equals_the_posterior_on_a_grid():
    """The sampler works in coordinates of its own, which must leave the posterior as it is."""
    data = RIGHT - decay(TRUTH, np) + 0.3 * MISSING_PHYSICS
    discrepancy = Discrepancy(X, length=0.15)
    likelihood = Likelihood(lambda p: p["a"] * X.copy(), data, NOISE, discrepancy=discrepancy)
    posterior = Posterior(likelihood, {"a": (-0.1, 0.2), AMPLITUDE: (-3, 0)})
    chain = sample(posterior, "blackjax", progress=False)
    assert not chain.divergences

    edges = {"a": np.linspace(-0.1, 0.2, 301), AMPLITUDE: np.linspace(-3, 0, 61)}
    slopes, amplitudes = ((own[1:] + own[:-1]) / 2 for own in edges.values())
    delta = kernel_covariance(X, 0.15, 20)
    residuals = data - slopes[:, None] * X
    weights = np.exp([gaussian(residuals, 0 * X, NOISE + 100**a * delta) for a in amplitudes])
    for axis, name in enumerate(edges):
        expected = weights.sum(axis).cumsum() / weights.sum()
        found = (chain[name][:, None] < edges[name][1:]).mean(0)
        assert abs(found - expected).max() < 0.04
    first = {name: draws[:5] for name, draws in chain.items()}
    np.testing.assert_allclose(chain.log_prob[0, :5], posterior.log_prob(first), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no coordinate `x`"),
        ({"x": X[:10]}, r"shape \(10,\).*before any cut"),
        ({"x": np.r_[X[1:], np.nan]}, "x is nan"),
        ({"x": np.ones(20)}, "two different values"),
        ({"x": X, "log_x": True}, "positive x"),
        ({"x": X, "length": 30}, "fraction of the range"),
        ({"x": X, "length": np.nan}, "fraction of the range"),
        ({"x": X, "length": 0.01, "kernels": 11}, "spacing, 0.1"),
        ({"x": X, "kernels": 2.5}, "whole number"),
        ({"x": X, "curves": [0, 1]}, "a label for each"),
        ({"x": X, "name": None}, "some text"),
        ({"x": X, "basis": np.ones((2, 20))}, "replaces the kernels"),
        ({"basis": np.ones(20)}, "one function to a row"),
        ({"basis": np.ones((20, 2))}, r"basis has shape \(2,\)"),
        ({"basis": np.zeros((2, 20))}, "zero in every bin"),
    ],
)
def test_bad_discrepancies_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Likelihood(decay, WRONG, NOISE, discrepancy=Discrepancy(**options))


def test_bad_uses_are_refused(posterior, linear):
    with pytest.raises(ValueError, match="must be a Discrepancy"):
        Likelihood(decay, WRONG, NOISE, discrepancy=True)
    with pytest.raises(ValueError, match="new `name`"):
        in_units(1.0, domain=jaxemu.Space({LENGTH: (0, 1)}))
    with pytest.raises(ValueError, match=f"Missing parameters of the discrepancy: {AMPLITUDE}"):
        posterior.likelihood(TRUTH)
    with pytest.raises(ValueError, match="Unknown parameter 'discrepancy_amplitude'"):
        Posterior(posterior.likelihood, RANGES | {"discrepancy_amplitude": (0, 1)})
    with pytest.raises(ValueError, match="has no discrepancy"):
        linear.posterior.discrepancy({"a": 0, "b": 0, "c": 0})
