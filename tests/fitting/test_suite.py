"""Outputs as users keep them: with a coordinate, on grids of their own, and with names."""

import jax
import numpy as np
import pytest

import jaxemu

SPACE = jaxemu.Space({"a": (0, 1), "b": (0, 1)})
THETA = np.random.default_rng(0).random((24, 2))
NEW = np.random.default_rng(1).random((50, 2))
X = np.geomspace(0.1, 10, 16)


def curve(theta, x):
    a, b = np.moveaxis(theta, -1, 0)[..., None]
    return np.exp(np.sin(2 * np.log(x) + a) + b * np.log(x) / 3)


def fit(y, **options):
    return jaxemu.fit(SPACE, THETA, y, "log", method="map", networks=False, **options)


@pytest.fixture(scope="module")
def emu():
    return fit(curve(THETA, X), x=X)


def test_between_the_points_the_error_bar_holds_the_error_of_the_spline(emu, tmp_path):
    between = np.geomspace(0.11, 9, 41)
    emu.at(between).save(tmp_path / "model.npz")
    moved = jaxemu.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(moved.x, between)
    found = moved.predict(NEW)
    missed = abs(found.mean - curve(NEW, between))
    assert np.median(missed / found.mean) < 1e-3
    assert (missed < 2 * found.std).mean() > 0.88
    assert np.median(found.std / missed) < 4


def test_the_own_points_in_any_order_change_nothing(emu):
    np.testing.assert_allclose(emu.at(X[::-1])(NEW), emu(NEW)[:, ::-1], rtol=1e-5)
    assert emu.at(1.0).shape == ()


def test_a_traced_point_has_a_gradient_and_is_nan_outside(emu):
    value = jax.jit(jax.value_and_grad(lambda x: emu.at(x)(NEW[0])))
    slope = (curve(NEW[0], 1.001) - curve(NEW[0], 0.999))[0] / 0.002
    assert value(1.0)[1] == pytest.approx(slope, abs=0.02)
    assert np.isnan(value(11.0)).all()
    with pytest.raises(ValueError, match="x = 11 is outside the range"):
        emu.at([1, 11])


def test_names_come_from_columns_and_reach_the_prediction(tmp_path):
    y = curve(THETA, X)
    fit({f"bin {i}": column for i, column in enumerate(y.T)}).save(tmp_path / "model.npz")
    found = jaxemu.load(tmp_path / "model.npz").predict(NEW)
    assert found.names[3] == "bin 3"
    np.testing.assert_array_equal(found["bin 3"].std, found.std[:, 3])
    np.testing.assert_allclose(found["bin 3"].covariance()[:, 0, 0], found.std[:, 3] ** 2, 1e-4)
    with pytest.raises(KeyError, match="No output is named 'bin3'"):
        found["bin3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[1:]}, "one number for each of the 16 points"),
        ({"x": np.r_[X[:-1], X[0]]}, "repeats the value 0.1"),
        ({"x": [X] * 3}, "24 runs, but there are 3 grids"),
        ({"x": [X] * 23 + [X[1:]]}, "The x of run 23"),
        ({"output_names": ["a"]}, "one name for each of the 16"),
        ({"output_names": ["a"] * 16}, "Two outputs have the name 'a'"),
    ],
)
def test_labels_that_do_not_fit_the_outputs_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(curve(THETA, X), **options)


def test_runs_on_grids_of_their_own_meet_on_one():
    grids = [np.geomspace(0.1, 10, 30 + run % 7)[run == 5 :] for run in range(len(THETA))]
    emulator = fit([curve(*run) for run in zip(THETA, grids, strict=True)], x=grids)
    assert emulator.info["missing"] > 0
    assert np.median(abs(emulator.at(X)(NEW) / curve(NEW, X) - 1)) < 2e-4
