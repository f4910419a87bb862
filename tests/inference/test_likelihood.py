import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxemu
from jaxemu.inference import Likelihood

POINT = {"a": 0.4, "b": -0.09, "c": 2.1}
THETA = np.array(list(POINT.values()))


def gaussian(data, mean, covariance):
    """SciPy's density; its default eigenvalue cut would refuse ill-scaled matrices."""
    factor = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance))
    return stats.multivariate_normal(np.asarray(mean, float), factor).logpdf(data)


@pytest.mark.parametrize(("wide", "tolerance"), [(False, 1e-5), (True, 1e-12)])
@pytest.mark.users_compiler
def test_equals_scipy(linear, wide, tolerance):
    with jax.enable_x64(wide):
        value = linear.posterior.likelihood(POINT)
    expected = gaussian(linear.data, linear.design @ THETA, linear.covariance)
    assert value == pytest.approx(expected, rel=tolerance)


def test_leading_axes_broadcast_and_gradients_flow(linear):
    likelihood = linear.posterior.likelihood
    values = likelihood(POINT | {"a": np.array([[0.4], [0.1]]), "c": [2.1, 2, 1]})
    assert values.shape == (2, 3)
    assert values[0, 0] == pytest.approx(float(likelihood(POINT)), rel=1e-5)
    gradient = jax.grad(likelihood)(POINT)
    pull = np.linalg.solve(linear.covariance, linear.data - linear.design @ THETA)
    np.testing.assert_allclose([gradient[n] for n in "abc"], linear.design.T @ pull, rtol=1e-3)


def test_tiny_covariance_keeps_its_determinant_in_float32():
    data = np.random.default_rng(0).normal(size=100) * 1e-10
    likelihood = Likelihood(lambda p: jnp.full(100, p["a"] * 1e-10), data, 1e-20 * np.eye(100))
    expected = stats.norm(3e-11, 1e-10).logpdf(data).sum()
    assert likelihood({"a": 0.3}) == pytest.approx(expected, rel=1e-6)


def test_scale_cut_cuts_the_covariance_and_not_the_precision(linear):
    keep = np.arange(12) % 3 > 0
    likelihood = Likelihood(linear.model, linear.data, linear.covariance, keep=keep)
    mean, cut = (linear.design @ THETA)[keep], linear.covariance[np.ix_(keep, keep)]
    assert likelihood(POINT) == pytest.approx(gaussian(linear.data[keep], mean, cut), rel=1e-5)
    other = likelihood.with_data(linear.data + 1)
    assert other(POINT) == pytest.approx(gaussian(linear.data[keep] + 1, mean, cut), rel=1e-5)


@pytest.mark.parametrize("rank", [2, 15])
def test_varying_covariance_with_varying_model_error_equals_scipy(linear, rank, x64):
    modes, keep = np.random.default_rng(1).normal(size=(rank, 12)), np.arange(1, 11)

    base = linear.covariance.copy()  # JAX cannot close over one NumPy array in both precisions

    def covariance(params):
        return params["c"] * base + params["a"] * np.eye(12)

    def error(params):
        return params["a"] * modes

    likelihood = Likelihood(linear.model, linear.data, covariance, keep=keep, model_error=error)
    total = (covariance(POINT) + error(POINT).T @ error(POINT))[np.ix_(keep, keep)]
    expected = gaussian(linear.data[keep], (linear.design @ THETA)[keep], total)
    assert likelihood(POINT) == pytest.approx(expected, rel=1e-12)

    moved = gaussian(linear.data[keep], (linear.design @ (THETA + np.eye(3)[0]))[keep], total)
    assert likelihood.frozen_at(POINT)(POINT | {"a": 1.4}) == pytest.approx(moved, rel=1e-12)


def test_dominant_model_error_does_not_cancel_in_float32(linear):
    modes = 1e3 * np.random.default_rng(2).normal(size=(2, 12))
    data, total = linear.data + modes.sum(0), linear.covariance + modes.T @ modes
    expected = gaussian(data, linear.design @ THETA, total)
    for error in (modes, lambda _: modes):
        likelihood = Likelihood(linear.model, data, linear.covariance, model_error=error)
        assert likelihood(POINT) == pytest.approx(expected, abs=0.01)


def test_corrections_for_a_covariance_from_mocks(linear):
    problem, mean = (linear.model, linear.data, linear.covariance), linear.design @ THETA
    hartlap = Likelihood(*problem, mocks=30, correction="hartlap")
    expected = gaussian(linear.data, mean, linear.covariance * 29 / 16)
    assert hartlap(POINT) == pytest.approx(expected, rel=1e-5)
    student = Likelihood(*problem, mocks=30, correction="student-t")
    expected = stats.multivariate_t(mean, linear.covariance * 29 / 18, df=18).logpdf(linear.data)
    assert student(POINT) == pytest.approx(expected, rel=1e-5)
    # Only the bins that are kept count against the mocks.
    Likelihood(*problem, keep=slice(5), mocks=8, correction="hartlap")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mocks": 14, "correction": "hartlap"}, "needs 15 mocks for 12 bins"),
        ({"mocks": 12, "correction": "student-t"}, "needs 13 mocks"),
        ({"correction": "hartlap"}, "Give both"),
        ({"mocks": 100}, "Give both"),
        ({"covariance": lambda p: np.eye(12), "mocks": 99, "correction": "hartlap"}, "one sample"),
        ({"covariance": np.ones((12, 12))}, "singular.*more mocks"),
        ({"covariance": np.eye(11)}, r"shape \(12, 12\)"),
        ({"covariance": np.tri(12)}, "not symmetric"),
        ({"data": np.r_[np.zeros(11), np.nan]}, r"nan at index \[11\]"),
        ({"keep": [0, 1, 1, 0]}, "dtype bool"),
        ({"keep": np.zeros(12, bool)}, "no bins"),
        ({"keep": [True]}, "1 entries for 12"),
        ({"keep": [12]}, "outside"),
        ({"model_error": np.ones(12)}, r"shape \(r, 12\)"),
        ({"domain": {"a": (0, 1)}}, "must be a Space"),
        ({"model": np.zeros(12)}, "emulator or a function"),
    ],
)
def test_bad_problems_are_refused(linear, options, message):
    problem = {"model": linear.model, "data": linear.data, "covariance": linear.covariance}
    with pytest.raises(ValueError, match=message):
        Likelihood(**problem | options)


def test_bad_calls_are_refused(linear):
    with pytest.raises(ValueError, match=r"shape \(3, 4\), but the data have \(4, 3\)"):
        Likelihood(lambda p: p["a"] * jnp.ones((3, 4)), np.ones((4, 3)), np.eye(12))({"a": 1.0})
    with pytest.raises(ValueError, match="asks for 'c'"):
        linear.posterior.likelihood({"a": 0.0, "b": 0.0})
    with pytest.raises(ValueError, match="mapping"):
        linear.posterior.likelihood(THETA)


def test_mock_data_have_the_whole_covariance(linear):
    modes = np.random.default_rng(3).normal(size=(2, 12))
    likelihood = Likelihood(
        linear.model, linear.data, linear.covariance, model_error=lambda _: modes
    )
    keys = jax.random.split(jax.random.key(0), 4000)
    mocks = np.asarray(jax.vmap(lambda key: likelihood.simulate(key, POINT))(keys))
    root = np.linalg.cholesky(linear.covariance + modes.T @ modes)
    white = np.linalg.solve(root, (mocks - linear.design @ THETA).T)
    np.testing.assert_allclose(white @ white.T / len(keys), np.eye(12), atol=0.08)


@pytest.fixture(scope="module")
def emulated():
    """A mean that is emulated too roughly for the data, and an emulated covariance."""
    space, x = jaxemu.Space({"a": (0.0, 1.0), "b": (1.0, 2.0)}), np.linspace(0, 1, 12)
    theta = space.sample(10)
    signal = np.sin(3 * theta[:, :1] + 4 * theta[:, 1:] * x)
    mean = jaxemu.fit(space, theta, signal, method="map", components=3, progress=False)
    other = jaxemu.Space({"c": (0.5, 2.0), "a": (0.0, 1.0)})
    design = other.sample(12)
    noise = np.random.default_rng(0).normal(size=(12, 10, 12)).cumsum(-1) * design[:, :1, None]
    covariance = jaxemu.fit_covariance(other, design, realizations=0.01 * noise, progress=False)
    return mean, covariance, np.sin(1.2 + 6 * x)


def test_emulators_bring_their_own_error_and_covariance(emulated):
    mean, covariance, data = emulated
    point, keep = {"a": 0.4, "b": 1.5, "c": 1.0}, np.arange(2, 12)
    prediction = mean.predict([0.4, 1.5])
    centre, matrix = prediction.mean[keep], np.asarray(covariance([1.0, 0.4]), float)
    total = (matrix + prediction.covariance())[np.ix_(keep, keep)]

    likelihood = Likelihood(mean, data, covariance, keep=keep)
    assert likelihood.names == ("a", "b", "c")
    assert likelihood(point) == pytest.approx(gaussian(data[keep], centre, total), abs=2e-3)
    assert likelihood([0.4, 1.5, 1.0]) == likelihood(point)
    bare = Likelihood(mean, data, covariance, keep=keep, model_error=False)
    expected = gaussian(data[keep], centre, matrix[np.ix_(keep, keep)])
    assert bare(point) == pytest.approx(expected, rel=1e-3)
    assert abs(bare(point) - likelihood(point)) > 1


def test_names_and_domains_of_emulators_are_enforced(emulated):
    mean, _, data = emulated
    likelihood = Likelihood(mean, data, np.eye(12), model_error=False)
    with pytest.raises(ValueError, match="Unknown parameter 'aa'"):
        likelihood({"a": 0.5, "b": 1.5, "aa": 1.0})
    with pytest.raises(ValueError, match=r"b = 2\.5 is outside"):
        likelihood({"a": 0.5, "b": 2.5})
    assert np.isnan(jax.jit(likelihood)({"a": 0.5, "b": 2.5}))


@pytest.mark.users_compiler
def test_a_batch_agrees_with_single_calls_where_a_sum_of_products_is_broadcast():
    """jaxlib 0.10.2 fails this, and is excluded for it."""
    epochs, bins = np.linspace(0, 1, 10), np.linspace(0, 1, 40)
    powers = epochs[:, None] ** np.arange(4)

    def model(p, xp=jnp):
        offsets = (powers * xp.array([p[f"c{i}"] for i in range(4)])).sum(-1)
        return xp.exp(-np.outer(1 + epochs, bins) * p["rate"]) + offsets[:, None]

    names = ["c0", "c1", "c2", "c3", "rate"]
    rows = np.random.default_rng(0).random((1000, 5))
    expected = [(model(dict(zip(names, row, strict=True)), np) ** 2).sum() for row in rows]
    likelihood = Likelihood(model, np.zeros((10, 40)), np.eye(400))
    batch = likelihood.chi2(dict(zip(names, rows.T, strict=True)))
    np.testing.assert_allclose(batch, expected, rtol=1e-5)
