"""Fits on grids, lines, clusters and sparse designs: refused, or with true error bars."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RectBivariateSpline

import jaxemu
from jaxemu import analysis
from jaxemu.fitting.determination import why_undetermined
from jaxemu.report import verdict

X = np.linspace(0, 1, 10)
LINE = np.linspace(0, 1, 25)


def cube(d):
    return jaxemu.Space({f"p{i}": (0, 1) for i in range(d)})


def grid(*levels):
    return np.array(list(itertools.product(*(np.linspace(0, 1, n) for n in levels))))


def one_at_a_time(d):
    steps = (0, 0.15, 0.3, 0.7, 0.85, 1)
    lines = [np.where(np.arange(d) == i, value, 0.5) for i in range(d) for value in steps]
    return np.vstack([np.full(d, 0.5), *lines])


def decay(unit):
    weights = 1 / np.arange(1, unit.shape[1])
    rate = 1 + 2 * unit[:, 1:] @ weights / weights.sum()
    return (1 + unit[:, :1]) * np.exp(-X * rate[:, None])


def waves(unit):
    return 3 + np.sin(3 * unit[:, :1] + X) * np.cos(2 * unit[:, 1:])


@pytest.mark.parametrize(
    ("theta", "cause"),
    [
        (one_at_a_time(3), "never varies p0 and p1 together"),
        (np.c_[LINE, LINE], "p0, p1 do not vary independently"),
        (np.c_[LINE, 1 - LINE, 7 * LINE % 0.99].round(3), "p0, p1 do not vary independently"),
        (np.c_[LINE, LINE**2], "p0, p1 do not vary independently"),
        (grid(9, 2), "two values of p1"),
        (cube(2).sample(30) * [1, 0.02], "only 2% of the range of p1"),
    ],
)
def test_a_design_that_cannot_determine_the_model_is_refused(theta, cause):
    with pytest.raises(ValueError, match=cause):
        jaxemu.fit(cube(theta.shape[1]), theta, decay(theta))


@given(st.integers(1, 12), st.integers(2, 10), st.integers(0, 1000))
def test_a_random_design_is_accepted(d, runs_for_each, seed):
    assert why_undetermined(cube(d), cube(d).sample(8 + d * runs_for_each, seed)) is None


@pytest.mark.parametrize("simulate", [decay, waves])
def test_a_grid_is_fitted_as_well_as_by_cubic_interpolation(simulate):
    tests, y, levels = cube(2).sample(300, seed=5), simulate(grid(5, 5)), np.linspace(0, 1, 5)
    cubic = [RectBivariateSpline(levels, levels, own.reshape(5, 5)).ev(*tests.T) for own in y.T]
    emulator, truth = jaxemu.fit(cube(2), grid(5, 5), y), simulate(tests)
    assert np.linalg.norm(emulator(tests) - truth) <= np.linalg.norm(np.transpose(cubic) - truth)


def with_copies(theta):
    return np.r_[theta, abs(theta - 1e-4)]


@pytest.mark.parametrize(
    "theta",
    [
        grid(5, 5),
        with_copies(cube(2).sample(12)),
        0.25 + cube(2).sample(24) / 2,
        np.r_[one_at_a_time(3), cube(3).sample(5)],
        jaxemu.design.generate(cube(2), 3),
        cube(50).sample(120),
    ],
    ids=["grid", "near copies", "central", "mostly one at a time", "three runs", "50 parameters"],
)
def test_the_error_bars_cover_and_the_verdict_is_not_flattering(theta):
    space = cube(theta.shape[1])
    emulator, tests = jaxemu.fit(space, theta, decay(theta), method="map"), space.sample(300, 5)
    with jax.enable_x64():
        true = analysis.on_test_set(emulator, tests, decay(tests))
        stated = verdict.accuracy(analysis.leave_one_out(emulator), analysis.over_domain(emulator))
    assert true.coverage(2) >= 0.88
    assert float(stated.answer.split("%")[0]) > 100 * true.rms / 2


@pytest.mark.thorough
def test_a_dense_design_leaves_no_bias(x64):
    def simulate(unit):
        return np.sin(6 * unit[:, 0]) * np.cos(4 * unit[:, 1]) + unit[:, 0] ** 2

    theta, tests = cube(2).sample(441), cube(2).sample(300, seed=5)
    prediction = jaxemu.fit(cube(2), theta, simulate(theta)).predict(tests)
    misses = (prediction.mean - simulate(tests)) / prediction.std
    assert abs(misses.mean()) < 0.3
    assert (abs(misses) < 2).mean() >= 0.88
