import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemu

POINT = np.array([1.0, 0.2, 1.5])


@pytest.fixture(scope="module")
def emu(toy_emulator):
    return toy_emulator


def test_the_default_fit_is_accurate_and_its_error_bars_hold(emu, toy, assert_error_bars_hold):
    truth = toy.run(toy.tests)
    assert np.std(emu(toy.tests) / truth - 1) < 5e-3
    # The coverage of one fit to 24 runs scatters by ten points, so several designs are pooled.
    designs = [toy.space.sample(24, seed) for seed in (2, 3, 4)]
    fits = [emu, *(jaxemu.fit(toy.space, theta, toy.run(theta), "log") for theta in designs)]
    mean, std = np.stack([(p.mean, p.std) for p in (fit.predict(toy.tests) for fit in fits)], 1)
    assert_error_bars_hold(SimpleNamespace(mean=mean, std=std), truth)
    assert emu.info["method"] == "hmc"
    assert emu.info["diagnostics"]["r_hat"] < 1.1


@pytest.mark.parametrize("batch", [(), (1,), (4, 7), (0,), (301,)])
def test_leading_axes_broadcast_and_the_input_is_untouched(emu, batch):
    theta = np.tile(POINT, (*batch, 1))
    result = emu(theta)
    assert (result.shape, result.dtype) == ((*batch, 2, 15), np.float32)
    np.testing.assert_allclose(result, np.broadcast_to(emu(POINT), result.shape), rtol=2e-6)
    assert (theta == POINT).all()


def test_lists_integers_and_mappings_give_the_same_answer(emu):
    expected = emu(np.array([1.0, 0.0, 2.0]))
    for theta in ([1, 0, 2], {"c": 2, "a": 1, "b": 0}, jnp.array([1, 0, 2])):
        np.testing.assert_array_equal(emu(theta), expected)
    assert emu.predict(np.empty((0, 3))).covariance().shape == (0, 30, 30)


def test_outside_the_domain_is_an_error_or_a_nan_in_that_row_alone(emu):
    rows = np.array([POINT, [1.0, 1.01, 1.5]])
    with pytest.raises(ValueError, match=r"b = 1.01 \(row 1\) is outside the range \[-1, 1\]"):
        emu(rows)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda t: emu(t).sum())))(rows)
    np.testing.assert_array_equal(np.isnan(np.c_[values, gradients]), [[0] * 4, [1] * 4])
    assert np.isnan(jax.jit(emu.predict)(rows).std[1]).all()


def test_derivatives_match_differences_at_corners_and_training_points(emu, toy):
    def total(theta):
        prediction = emu.predict(theta)
        return prediction.mean.sum() + prediction.std.sum()

    points = np.r_[toy.space.corners(), toy.theta[:4]]
    inward = 1e-4 * (toy.space.bounds.mean(1) - points)
    derivatives = jax.jit(jax.vmap(lambda t: (total(t), jax.grad(total)(t), jax.hessian(total)(t))))
    single = derivatives(points)
    with jax.enable_x64():
        near, middle, far = (jax.device_get(derivatives(points + i * inward)) for i in range(3))
    for order, spec in ((0, "ni,ni->n"), (1, "nij,nj->ni")):
        difference = (-3 * near[order] + 4 * middle[order] - far[order]) / 2
        slope = np.einsum(spec, near[order + 1], inward)
        np.testing.assert_allclose(slope, difference, atol=2e-3 * abs(difference).max())
    for low, high in zip(single, near, strict=True):
        np.testing.assert_allclose(low, high, atol=2e-3 * abs(high).max())


def test_transformations_compose_without_leaks_or_recompiling(emu, toy):
    traces = []

    @jax.jit
    def program(model, theta):
        traces.append(None)
        gradient = jax.grad(lambda t: model(t).sum())
        return jax.lax.scan(lambda _, t: (None, jax.vmap(gradient)(t)), None, theta)[1]

    with jax.checking_leaks():
        first = program(emu, toy.tests[:6].reshape(2, 3, 3))
    second = program(emu, toy.tests[6:12].reshape(2, 3, 3))
    assert len(traces) == 1
    assert not np.allclose(first, second)
    np.testing.assert_allclose(
        first[0, 0], jax.grad(lambda t: emu(t).sum())(toy.tests[0]), rtol=1e-5
    )


def test_it_works_under_jaxs_strict_promotion_rules(emu):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert np.isfinite(emu(POINT)).all()


def test_two_models_of_one_shape_keep_their_own_answers(emu):
    doubled = emu.mapped(lambda logs: 2 * logs)
    same = emu.mapped(lambda logs: logs)
    for _ in range(2):
        np.testing.assert_allclose(doubled(POINT), same(POINT) ** 2, rtol=1e-5)
    np.testing.assert_array_equal(same(POINT), emu(POINT))


def test_an_uncorrelated_error_does_not_cancel_in_a_mapped_difference(emu):
    layer = dataclasses.replace(emu.layers[0], rest=np.full(30, 0.1))
    steps = dataclasses.replace(emu, layers=(layer,)).mapped(np.diff).predict(POINT)
    assert np.mean(steps.independent_std / steps.mean) == pytest.approx(0.1 * 2**0.5, rel=0.1)


def test_float32_agrees_with_float64(emu, toy):
    single = emu.predict(toy.tests)
    with jax.enable_x64():
        double = jax.device_get(emu.predict(toy.tests))
    assert double.mean.dtype == np.float64
    assert (abs(np.asarray(single.mean) - double.mean) < 0.1 * double.std).all()
    np.testing.assert_allclose(single.std, double.std, rtol=0.02)


def test_every_form_of_the_error_agrees_at_a_training_point(emu, toy):
    prediction = emu.predict(toy.theta[3])
    covariance = np.asarray(prediction.covariance())
    np.testing.assert_allclose(prediction.mean, emu(toy.theta[3]), rtol=1e-6)
    np.testing.assert_allclose(np.diag(covariance) ** 0.5, prediction.std.ravel(), rtol=1e-4)
    draws = np.asarray(prediction.sample(jax.random.key(0), 20_000), float).reshape(20_000, -1)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.05 * covariance.max())
    assert prediction.std.mean() < 0.5 * emu.predict(toy.tests).std.mean()


def test_the_error_holds_scatter_that_the_fit_finds_but_not_noise_that_was_declared(toy):
    scatter = 0.05
    theta = toy.space.sample(64, seed=5)
    y = theta.sum(1) + scatter * np.random.default_rng(0).normal(size=len(theta))
    found = jaxemu.fit(toy.space, theta, y, method="map")
    declared = jaxemu.fit(toy.space, theta, y, method="map", noise=scatter)
    assert np.median(found.predict(toy.tests).std) == pytest.approx(scatter, rel=0.2)
    # Many runs average the noise down, so the noise-free output is known better than one run is.
    assert np.median(declared.predict(toy.tests).std) < scatter / 2
    # A held-out run is compared with its noisy value, so there the noise does count.
    assert (declared.leave_one_out().std > scatter).all()


def test_a_prediction_that_comes_out_of_vmap_is_that_of_the_batch(emu, toy):
    theta, key = toy.tests[:6].reshape(2, 3, 3), jax.random.key(0)
    mapped, whole = jax.vmap(emu.predict)(theta), emu.predict(theta)
    np.testing.assert_allclose(mapped.covariance(), whole.covariance(), rtol=1e-3, atol=1e-10)
    np.testing.assert_allclose(mapped.sample(key, 4), whole.sample(key, 4), rtol=1e-5)


def test_conditioning_is_exact_and_differentiable_in_the_outputs(emu, toy, x64):
    y = emu.y
    np.testing.assert_allclose(emu.condition(y)(POINT), emu(POINT), rtol=1e-9)
    np.testing.assert_allclose(emu.condition(3 * y)(POINT), 3 * emu(POINT), rtol=1e-9)
    # A change of one output lies almost wholly outside the basis.
    tilted = y * np.exp(0.1 * toy.theta[:, 1, None, None] * (np.arange(15) == 4))
    change = np.log(emu.condition(tilted)(POINT) / emu(POINT))
    np.testing.assert_allclose(change, np.tile(0.02 * (np.arange(15) == 4), (2, 1)), atol=2e-3)

    def loss(y):
        return emu.condition(y)(POINT).sum()

    step = 1e-5 * y * np.random.default_rng(0).normal(size=y.shape)
    expected = float(loss(y + step) - loss(y - step)) / 2
    assert (jax.jit(jax.grad(loss))(y) * step).sum() == pytest.approx(expected, rel=1e-3)


def test_conditioning_is_differentiable_in_the_hyperparameters(emu, x64):
    def loss(factor):
        hyper = dataclasses.replace(emu.gp.hyper, beta=factor * emu.gp.hyper.beta)
        return emu.condition(hyper=hyper)(POINT).sum()

    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(
        float(loss(1.01) - loss(0.99)) / 0.02, rel=1e-2
    )


def test_conditioning_refuses_what_it_cannot_do(emu):
    with pytest.raises(ValueError, match="needs float64"):
        jax.grad(lambda y: emu.condition(y)(POINT).sum())(emu.y)
    with pytest.raises(ValueError, match="must have shape"):
        emu.condition(emu.y[1:])
    with pytest.raises(ValueError, match="does not keep"):
        emu.without_runs().condition(emu.y)


def test_leave_one_out_does_not_see_the_run_that_it_predicts(emu):
    held_out = emu.leave_one_out()
    rms = np.sqrt(np.mean(np.log(held_out.mean / emu.y) ** 2))
    assert rms == pytest.approx(emu.info["scores"]["leave_one_out_rms"], rel=1e-2)
    assert rms > 3 * np.std(np.log(emu(emu.theta) / emu.y))


def test_an_accelerators_program_agrees_and_lowers_for_cuda_at_full_precision(
    toy_emulator, toy, monkeypatch
):
    expected = toy_emulator(toy.tests)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    emu = dataclasses.replace(toy_emulator, info=type(toy_emulator.info)())  # to be traced anew
    np.testing.assert_allclose(emu(toy.tests), expected, rtol=1e-6)
    theta = jax.ShapeDtypeStruct((4, 3), np.float32)
    for function in (emu, lambda t: emu.predict(t).std, jax.grad(lambda t: emu(t).sum())):
        text = jax.export.export(jax.jit(function), platforms=["cuda"])(theta).mlir_module()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert products
        assert all("HIGHEST" in line for line in products)
