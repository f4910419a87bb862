"""Networks as the processes' mean and as their inputs, and designs beyond the exact process."""

import jax
import numpy as np
import pytest

import jaxemu
from benchmarks import _suites
from jaxemu import analysis
from jaxemu.fitting import conditioning


def rms(model, suite):
    return np.sqrt(np.mean((model(suite.tests) - suite.truth) ** 2))


@pytest.fixture(scope="module")
def edge():
    suite = _suites.halo_occupation(50)
    return suite, jaxemu.fit(*suite[:3], method="map")


def test_a_network_helps_where_the_outputs_have_an_edge(edge):
    suite, emulator = edge
    assert emulator.info["chosen"]["network"]
    assert rms(emulator, suite) < 0.9 * rms(
        jaxemu.fit(*suite[:3], method="map", networks=False), suite
    )
    found = emulator.predict(suite.tests)
    assert (abs(found.mean - suite.truth) < 2 * found.std).mean() > 0.88
    # The network has seen every run, and the held-out errors must not show it.
    assert emulator.info["scores"]["leave_one_out_rms"] > 0.7 * rms(emulator, suite)


def test_a_network_is_saved_differentiated_and_conditioned(edge, tmp_path):
    suite, emulator = edge
    emulator.save(tmp_path / "model.npz")
    loaded = jaxemu.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(loaded(suite.tests), emulator(suite.tests))
    with jax.enable_x64():
        point = suite.tests[0]
        differences = [
            (loaded(point + step) - loaded(point - step)) / 2e-5 for step in 1e-5 * np.eye(5)
        ]
        np.testing.assert_allclose(jax.jacfwd(loaded)(point).T, differences, atol=1e-4)
        np.testing.assert_allclose(loaded.condition(suite.y + 1)(point), loaded(point) + 1, 1e-6)


def test_derived_inputs_are_used_where_they_help_and_kept_for_a_refit():
    space = jaxemu.Space(dict.fromkeys("abcd", (0.5, 1.5)))
    theta, tests = space.sample(24), space.sample(200, seed=1)

    def amplitude(points):
        return np.log(points.prod(1))

    y, truth = (np.sin(3 * amplitude(points)) for points in (theta, tests))
    emulator = jaxemu.fit(space, theta, y, derived=amplitude, method="map")
    assert emulator.info["chosen"]["features"] == 1
    assert np.median(abs(emulator(tests) - truth)) < 0.02
    assert jaxemu.refit(emulator, np.arange(24)).info["chosen"]["features"] == 1
    with pytest.raises(ValueError, match="`derived` must map parameters of shape"):
        jaxemu.fit(space, theta, y, derived=np.sum)


@pytest.mark.slow
def test_the_fit_learns_the_combinations_that_matter():
    suite = _suites.damped_waves(120)
    emulator = jaxemu.fit(*suite[:3], method="map")
    assert emulator.info["chosen"]["features"]
    assert rms(emulator, suite) < 0.6 * rms(
        jaxemu.fit(*suite[:3], method="map", networks=False), suite
    )


@pytest.mark.thorough
def test_runs_beyond_the_centres_still_lower_the_error(
    monkeypatch, assert_error_bars_hold, tmp_path
):
    monkeypatch.setattr(conditioning, "CENTRES", 100)
    space = jaxemu.Space(dict.fromkeys("ab", (0, 1)))
    theta, tests = space.sample(1500), space.sample(500, seed=1)
    noise = 0.05 * np.random.default_rng(0).normal(size=2000)

    def truth(points):
        return np.sin(5 * points[:, 0]) * np.cos(4 * points[:, 1])

    emulator = jaxemu.fit(space, theta, truth(theta) + noise[:1500], kernel="squared_exponential")
    emulator.save(tmp_path / "model.npz")
    emulator = jaxemu.load(tmp_path / "model.npz")
    assert len(emulator.gp.x) == 100
    assert np.std(emulator(tests) - truth(tests)) < 0.012  # 100 runs alone would leave 0.025
    assert_error_bars_hold(emulator.predict(tests), truth(tests) + noise[1500:])
    with pytest.raises(ValueError, match="parameters of the model's training runs"):
        analysis.on_test_set(emulator, theta, truth(theta))
    np.testing.assert_allclose(emulator.condition(truth(theta))(tests), truth(tests), atol=0.03)
