import jax
import numpy as np
import pytest

import jaxemu
from jaxemu import Space
from jaxemu.emulator.alignment import Alignment, locate

SPACE = Space({"centre": (-1.0, 1.0), "height": (1.0, 2.0), "tilt": (-0.3, 0.3)})
PEAK_SPACE = Space({"centre": (-1.0, 1.0), "height": (1.0, 2.0)})
X = np.linspace(-2, 2, 160)
THETA, TESTS = SPACE.sample(24), SPACE.sample(40, seed=1)
QUICK = {"method": "map", "progress": False}


def peak(theta):
    centre, height = theta[:, :1], theta[:, 1:2]
    return np.exp(height * np.exp(-(((X - centre - 0.1 * centre**2) / (0.1 * height)) ** 2)))


def slope(theta):
    return np.exp(theta[:, -1:] * X)


def rms(model, theta, truth):
    return np.sqrt(np.mean(np.log(model(theta) / truth) ** 2))


@pytest.fixture(scope="module")
def aligned():
    return jaxemu.fit_aligned(PEAK_SPACE, THETA[:, :2], peak(THETA), X, "log", **QUICK)


@pytest.fixture(scope="module")
def plain():
    return jaxemu.fit(PEAK_SPACE, THETA[:, :2], peak(THETA), "log", **QUICK)


@pytest.fixture(scope="module")
def tilt():
    space = Space({"height": (0.0, 3.0), "tilt": (-0.3, 0.3)})
    return jaxemu.fit(space, THETA[:, 1:], slope(THETA), "log", **QUICK)


@pytest.fixture(scope="module")
def product(aligned, tilt):
    return jaxemu.combine(SPACE, [aligned, tilt])


def test_locate_finds_shifts_finer_than_the_grid():
    shifts = THETA[:, 0] + 0.1 * THETA[:, 0] ** 2
    np.testing.assert_allclose(locate(X, np.log(peak(THETA))), shifts - shifts.mean(), atol=1e-3)


def test_an_alignment_with_ends_moves_the_feature_home_and_keeps_the_ends():
    positions = 3 / (1 + np.exp(-THETA[:, 0]))
    alignment = Alignment.fit(SPACE, THETA, positions, ends=(0, 3))
    shifts = alignment.shift(dict(zip(SPACE.names, THETA.T, strict=True)))
    np.testing.assert_allclose(alignment.moved(positions, -shifts), alignment.home)
    np.testing.assert_allclose(alignment.moved(np.array([0.0, 3.0]), shifts[0]), [0, 3])


def test_aligning_a_moving_peak_is_far_more_accurate(aligned, plain):
    errors = [rms(model, TESTS[:, :2], peak(TESTS)) for model in (aligned, plain)]
    assert errors[0] < 2e-3
    assert errors[0] < errors[1] / 30


def test_parts_multiply_under_a_log_transform(product):
    assert rms(product, TESTS, peak(TESTS) * slope(TESTS)) < 2e-3


def test_the_parts_errors_add_in_quadrature(product, aligned, tilt):
    whole = product.predict(TESTS)
    own = [aligned.predict(TESTS[:, :2]), tilt.predict(TESTS[:, 1:])]
    expected = np.hypot(*(p.std / p.mean for p in own))
    np.testing.assert_allclose(whole.std / whole.mean, expected, rtol=1e-3, atol=1e-6)


def test_a_batch_has_the_covariance_and_samples_of_its_rows(product):
    batch, row = product.predict(TESTS[:2]), product.predict(TESTS[1])
    covariance = np.asarray(row.covariance())
    np.testing.assert_allclose(batch.covariance()[1], covariance, atol=1e-3 * covariance.max())
    np.testing.assert_allclose(np.diag(covariance) ** 0.5, row.std, rtol=1e-3)
    draws = batch.sample(jax.random.key(0), 2000)
    np.testing.assert_allclose(np.std(np.asarray(draws, float), axis=0), batch.std, rtol=0.1)


def test_saved_and_loaded(product, tmp_path):
    product.save(tmp_path / "model.npz")
    np.testing.assert_array_equal(jaxemu.load(tmp_path / "model.npz")(TESTS), product(TESTS))


def test_outside_the_domain(product):
    outside = np.array([0.0, 2.5, 0.0])  # inside the second part's own space
    with pytest.raises(ValueError, match=r"height = 2\.5"):
        product(outside)
    value, gradient = jax.jit(jax.value_and_grad(lambda theta: product(theta).sum()))(outside)
    assert np.isnan(value) and np.isnan(gradient).all()


def test_combine_refuses_parts_that_do_not_fit(plain, tilt):
    with pytest.raises(ValueError, match="Part 1: Unknown parameter 'tilt'"):
        jaxemu.combine(PEAK_SPACE, [plain, tilt])
    with pytest.raises(ValueError, match="Part 0 does not cover"):
        jaxemu.combine(Space({"centre": (-2, 1), "height": (1, 2)}), [plain])
    with pytest.raises(ValueError, match="Part 1 has shape"):
        jaxemu.combine(SPACE, [plain, tilt.mapped(lambda y: y[..., :5])])
    with pytest.raises(ValueError, match="list of emulators"):
        jaxemu.combine(SPACE, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:-1]}, "must have shape"),
        ({"x": X[::-1]}, "increasing"),
        ({"positions": np.zeros(3)}, "one finite position"),
        ({"positions": 100 * THETA[:, 0]}, "moves by more than"),
        ({"noise": 0.1}, "takes no noise"),
    ],
)
def test_fit_aligned_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        jaxemu.fit_aligned(SPACE, THETA, peak(THETA), **{"x": X} | options)
