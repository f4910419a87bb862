import signal
import threading
from functools import partial

import jax
import numpy as np
import pytest

import jaxemu
from jaxemu.cli import main
from jaxemu.cosmo import coyote
from jaxemu.numerics import nuts as hmc


def quick(toy, y, theta=None, **options):
    return jaxemu.fit(toy.space, toy.theta if theta is None else theta, y, method="map", **options)


def rms(emulator, theta, truth):
    return np.sqrt(np.mean((np.asarray(emulator(theta), float) / truth - 1) ** 2))


def test_the_same_seed_gives_the_same_model_and_no_setting_changes(toy, toy_emulator):
    again = jaxemu.fit(toy.space, toy.theta, toy.run(toy.theta), transform="log")
    jax.tree.map(np.testing.assert_array_equal, again, toy_emulator)
    assert not jax.enable_x64.value


def test_ctrl_c_during_sampling_stops_the_chains_and_changes_nothing(toy, monkeypatch, ctrl_c):
    y, chain, started = toy.run(toy.theta), hmc.advance, []

    def interrupted(*arguments):
        started.append(None)
        if len(started) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return chain(*arguments)

    monkeypatch.setattr(hmc, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jaxemu.fit(toy.space, toy.theta, y, transform="log")
    assert len(started) <= 2 and not jax.enable_x64.value
    assert y.flags.writeable and (y == toy.run(toy.theta)).all()


@pytest.mark.thorough
def test_the_papers_recipe_meets_the_papers_accuracy():
    _, _, training, tests = coyote.spectra()
    emulator = jaxemu.fit(coyote.SPACE, coyote.DESIGN, training, "log", preset="paper")
    assert abs(emulator(coyote.TESTS) / tests - 1).max() < 0.01
    assert emulator.gp.sizes == (1,) * 5
    assert emulator.info["diagnostics"]["r_hat"] < 1.05
    assert emulator.info["diagnostics"]["divergences"] == 0


def test_outputs_in_any_units_are_each_emulated_as_well(toy):
    units = np.geomspace(1e-25, 1e25, 15)
    plain, scaled = quick(toy, toy.run(toy.theta)), quick(toy, toy.run(toy.theta) * units)
    expected, found = plain.predict(toy.tests), scaled.predict(toy.tests)
    assert (abs(found.mean / units - expected.mean) < 0.5 * expected.std).all()
    np.testing.assert_allclose(found.std / units, expected.std, rtol=0.2)
    as_a_part = jaxemu.combine(toy.space, [scaled]).predict(toy.tests)
    np.testing.assert_allclose(as_a_part.std, found.std, rtol=1e-3)


def test_outputs_beyond_float32_are_refused_there_and_right_in_float64(toy):
    emulator = quick(toy, 1e45 * toy.run(toy.theta), transform="log")
    for model in (emulator, jaxemu.combine(toy.space, [emulator])):
        with pytest.raises(ValueError, match="beyond the range of float32"):
            model(toy.tests)
    with jax.enable_x64():
        assert rms(emulator, toy.tests, 1e45 * toy.run(toy.tests)) < 5e-3


def test_a_range_too_narrow_for_float32_is_still_resolved(toy, tmp_path):
    space = jaxemu.Space({"a": (0.5, 2.0), "b": (1e7 - 1, 1e7 + 1), "c": (0.0, 3.0)})
    shift = np.array([0, 1e7, 0])
    emulator = jaxemu.fit(space, toy.theta + shift, toy.run(toy.theta), "log", method="map")
    streamed = partial(jaxemu.batch.predict, emulator)
    for model in (emulator, jaxemu.combine(space, [emulator]), streamed):
        assert model(toy.tests + shift).dtype == np.float32
        assert rms(model, toy.tests + shift, toy.run(toy.tests)) < 5e-3

    model, table, out = (str(tmp_path / f"{name}.npz") for name in ("model", "table", "out"))
    emulator.save(model)
    np.savez(table, theta=toy.tests + shift, names=space.names)
    assert main(["predict", model, "--table", table, "--out", out]) == 0
    assert np.std(np.load(out)["output"] / toy.run(toy.tests)) < 5e-3
    likelihood = jaxemu.inference.Likelihood(emulator, emulator.y[0], np.eye(30), model_error=False)
    with pytest.raises(ValueError, match="float32 has under 1000 values"):
        likelihood(emulator.theta[0])


def test_an_exactly_linear_scalar_needs_only_the_recorded_jitter(toy):
    emulator = quick(toy, 5 + toy.theta @ [1, 2, 0.5])
    prediction = emulator.predict(toy.tests)
    assert prediction.mean.shape == (200,)
    np.testing.assert_allclose(prediction.mean, 5 + toy.tests @ [1, 2, 0.5], rtol=1e-4)
    assert ((prediction.std > 0) & (prediction.std < 1e-2)).all()
    assert 0 < emulator.info["jitter"] < 1e-6


def test_constant_outputs_come_back_exactly(toy):
    mixed = quick(toy, np.c_[toy.theta[:, 0] ** 2, np.full(24, 0.1), np.zeros(24)])
    np.testing.assert_array_equal(mixed(toy.tests[0])[1:], np.float32([0.1, 0]))
    assert np.isfinite(jax.grad(lambda t: mixed.predict(t).std.sum())(toy.tests[0])).all()
    prediction = quick(toy, np.full((24, 3), 7.0)).predict(toy.tests[0])
    np.testing.assert_array_equal(prediction.mean, 7)
    assert (prediction.std < 1e-5).all()


def test_scatter_is_found_from_replicates_and_is_in_the_error(toy):
    theta = np.r_[toy.theta[:18], toy.theta[:6]]
    y = 5 + theta[:, 0] + 0.1 * np.random.default_rng(0).normal(size=24)
    emulator = quick(toy, y, theta)
    assert rms(emulator, toy.tests, 5 + toy.tests[:, 0]) < 0.012
    assert 0.05 < np.median(emulator.predict(toy.tests).std) < 0.2


@pytest.mark.thorough
def test_known_noise_keeps_poor_runs_from_spoiling_the_fit(toy):
    noise = np.where(np.arange(24) < 3, 0.2, 1e-3)
    y = (
        10
        + toy.run(toy.theta)
        + noise[:, None, None] * np.random.default_rng(0).normal(size=(24, 2, 15))
    )
    truth = 10 + toy.run(toy.tests)
    told, untold = quick(toy, y, noise=noise), quick(toy, y)
    assert rms(told, toy.tests, truth) < 0.5 * rms(untold, toy.tests, truth)
    assert told.predict(toy.theta[0]).std.mean() < 0.1 < told.leave_one_out().std[0].mean()


def test_a_rough_kernel_follows_a_kink(toy):
    y = 2 + abs(toy.theta[:, 1])
    emulator = quick(toy, y, kernel="matern32")
    assert emulator.gp.kernel == "matern32"
    assert rms(emulator, toy.tests, 2 + abs(toy.tests[:, 1])) < 0.01


@pytest.mark.thorough
def test_a_baseline_function_is_emulated_and_saved_with_the_model(toy, tmp_path):
    def cheap(theta):
        return np.exp(0.3 * np.sin(3 * theta[0] * theta[1])) * toy.run(theta)

    def dear(theta):
        return np.array([cheap(row) * np.exp(0.03 * row[2] * np.sin(2 * row[0])) for row in theta])

    y, truth = dear(toy.theta), dear(toy.tests)
    helped = quick(toy, y, transform="log", baseline=cheap, networks=False)
    assert rms(helped, toy.tests, truth) < 0.1 * rms(
        quick(toy, y, transform="log"), toy.tests, truth
    )
    helped.save(tmp_path / "model.npz")
    np.testing.assert_array_equal(jaxemu.load(tmp_path / "model.npz")(toy.tests), helped(toy.tests))
    assert rms(jaxemu.refit(helped, np.arange(20)), toy.tests, truth) < 0.01


@pytest.mark.thorough
def test_an_emulator_of_cheap_runs_serves_as_a_baseline(toy, toy_emulator):
    def dear(theta):
        return toy.run(theta) * theta[:, 0, None, None] ** 0.1

    few = toy.theta[:8]
    helped = quick(toy, dear(few), few, transform="log", baseline=toy_emulator)
    alone = quick(toy, dear(few), few, transform="log")
    assert rms(helped, toy.tests, dear(toy.tests)) < 0.3 * rms(alone, toy.tests, dear(toy.tests))
    with pytest.raises(ValueError, match="baseline has the output shape"):
        quick(toy, dear(few)[:, 0], few, baseline=toy_emulator)


def test_a_large_design_is_optimised_and_its_error_bars_hold(toy, assert_error_bars_hold):
    theta, tests = toy.space.sample(450, seed=2), toy.tests
    noise = 0.01 * np.random.default_rng(0).normal(size=650)
    y = np.sin(3 * np.r_[theta, tests].prod(1) / 4) + noise
    emulator = jaxemu.fit(toy.space, theta, y[:450], kernel="squared_exponential", networks=False)
    assert (emulator.info["method"], emulator.info["diagnostics"]) == ("map", None)
    assert np.std(emulator(tests) - y[450:]) < 0.015
    assert_error_bars_hold(emulator.predict(tests), y[450:])


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, y: {"y": changed(y, (5, 1, 2), np.inf)}, r"run 5 has inf at index \(1, 2\)"),
        (lambda t, y: {"y": changed(y, (7, 0, 3), 0), "transform": "log"}, "positive, but run 7"),
        (lambda t, y: {"theta": changed(t, 4, t[1]), "y": changed(y, 4, y[1])}, "Rows 1 and 4"),
        (
            lambda t, y: {"theta": changed(t, (..., 1), 0.5)},
            r"Parameter b \(column 1\) is constant",
        ),
        (lambda t, y: {"theta": changed(t, (2, 0), 9)}, r"a = 9 \(row 2\)"),
        (lambda t, y: {"y": y[1:]}, "24 runs, but the outputs have shape"),
        (lambda t, y: {"y": y + 0j}, "real numbers"),
        (lambda t, y: {"theta": t[:2], "y": y[:2]}, "3 to 100,000 runs"),
        (lambda t, y: {"theta": np.tile(t, (5000, 1))}, "3 to 100,000 runs"),
        (lambda t, y: {"y": np.broadcast_to(1.0, (24, 10**9))}, "outputs for each run"),
        (lambda t, y: {"space": {"a": (0, 1)}}, "must be a Space"),
        (lambda t, y: {"transform": "sqrt"}, "transform must be"),
        (lambda t, y: {"method": "mcmc"}, "method must be"),
        (lambda t, y: {"components": 0}, "components must be"),
        (lambda t, y: {"noise": -1}, "0 or more"),
        (lambda t, y: {"noise": np.ones(7)}, "does not fit"),
        (lambda t, y: {"y": t @ t.T, "noise": np.ones(24)}, "each run or for each output"),
        (lambda t, y: {"baseline": lambda theta: np.ones(3)}, "The baseline must map"),
    ],
)
def test_bad_input_is_refused_with_the_cause(toy, change, message):
    y = toy.run(toy.theta)
    with pytest.raises(ValueError, match=message):
        jaxemu.fit(**{"space": toy.space, "theta": toy.theta, "y": y} | change(toy.theta, y))


@pytest.mark.reference
def test_the_default_on_the_coyote_design(reference, assert_error_bars_hold):
    data = np.load(reference / "coyote_halofit/coyote_halofit.npz")
    emulator = jaxemu.fit(coyote.SPACE, data["theta"], data["pk"], "log")
    assert rms(emulator, data["theta_test"], data["pk_test"]) <= 1e-3
    assert_error_bars_hold(emulator.predict(data["theta_test"]), data["pk_test"])


@pytest.mark.reference
@pytest.mark.thorough
def test_the_default_on_measured_simulations(reference, assert_error_bars_hold):
    data = np.load(reference / "mfbox/mfbox.npz")
    space = jaxemu.Space(dict(zip(data["names"], data["bounds"], strict=True)))
    y, truth = (data[name][..., data["k"] <= 6.3] for name in ("y", "y_test"))
    emulator = jaxemu.fit(space, data["theta"], y, "log")
    assert rms(emulator, data["theta_test"], truth) <= 8e-3
    assert_error_bars_hold(emulator.predict(data["theta_test"]), truth)


@pytest.mark.reference
def test_float32_is_right_for_hundreds_of_smooth_runs(reference):
    data = np.load(reference / "camb_wide/camb_wide.npz")
    theta = data["theta"][:, :8]
    limits = zip(theta.min(0), theta.max(0), strict=True)
    space = jaxemu.Space(dict(zip(data["names"], limits, strict=False)))
    emulator = jaxemu.fit(space, theta, data["linear"][:, ::5], "log", networks=False)
    points = (theta[:64] + theta[64:128]) / 2
    single = jax.device_get(emulator.predict(points))
    with jax.enable_x64():
        double = jax.device_get(emulator.predict(points))
    assert abs(single.mean / double.mean - 1).max() < 2e-4
    assert (abs(single.mean - double.mean) < 0.1 * double.std).all()
    np.testing.assert_allclose(single.std, double.std, rtol=0.1)
