"""Covariance emulators: the speed of `log_prob`, the cost of fitting, and the accuracy."""

import os
from pathlib import Path

import jax
import numpy as np
from jax.scipy.stats import multivariate_normal

from benchmarks._problems import mocks
from benchmarks._shear_problem import SPACE, simulate, training_design
from benchmarks.harness import Row, best_time, in_new_process, time_once
from jaxemu import Space
from jaxemu.covariance import fit_covariance, kl_divergence, score

PEER = "the matrix, then jax.scipy.stats"
STEPS = 50


def in_a_loop(value_and_gradient):
    """As inside a sampler, where no step pays for a call from Python."""

    def step(state, _):
        value, gradients = value_and_gradient(*state)
        return jax.tree.map(lambda x, slope: x + 1e-30 * slope, state, gradients), value

    return jax.jit(lambda *state: jax.lax.scan(step, state, length=STEPS))


def speed(model, residual, point):
    """Gradients are in the parameters and in the residual, as a sampler needs them."""
    name, zero = f"covariance, {model.bins} bins", np.zeros(model.bins, np.float32)
    residual, point = jax.device_put((residual.astype(np.float32), point.astype(np.float32)))

    def by_matrix(residual, theta):
        return multivariate_normal.logpdf(residual, zero, model(theta))

    ours, peer = (jax.jit(jax.value_and_grad(f, (0, 1))) for f in (model.log_prob, by_matrix))
    yield Row(f"{name}: first log_prob and gradient", time_once(ours, residual, point)[1], "s")
    yield Row(
        f"{name}: log_prob and gradient",
        1e6 * best_time(ours, residual, point),
        "µs",
        PEER,
        1e6 * best_time(peer, residual, point),
        "2x",
    )
    looped = [1e6 / STEPS * best_time(in_a_loop(f), residual, point) for f in (ours, peer)]
    yield Row(f"{name}: the same in a compiled loop", looped[0], "µs", PEER, looped[1], "2x")
    rows = jax.device_put((np.tile(residual, (STEPS, 1)), SPACE.sample(STEPS).astype(np.float32)))
    mapped = [1e6 / STEPS * best_time(jax.jit(jax.vmap(f)), *rows) for f in (ours, peer)]
    yield Row(f"{name}: the same under vmap", mapped[0], "µs", PEER, mapped[1], "2x")


def accuracy_from_mocks(theta, matrices, test, truth, count, seeds, method="auto"):
    errors = []
    for seed in range(seeds):
        y = mocks(matrices, count, seed)
        model = fit_covariance(SPACE, theta, realizations=y, mean=0, method=method, progress=False)
        predicted = np.asarray(model(test), float)
        chi2 = np.einsum("nii->", np.linalg.solve(predicted, truth)) / len(test) / model.bins
        errors.append((np.median(kl_divergence(truth, predicted)), chi2))
    name = f"covariance, {model.bins} bins, {count} realizations, {model.info['method']}"
    name += f", {seeds} seeds"
    kl, chi2 = np.mean(errors, axis=0)
    yield Row(f"{name}: median KL", kl, "nats")
    yield Row(f"{name}: chi^2 per bin", chi2, "")


def quijote_split(folder, split):
    """ln P at 1,500 cosmologies to fit and 500 to test. Split 0 keeps the suite's own order."""
    data = np.load(Path(folder) / "quijote" / "quijote.npz")
    space = Space(dict(zip(data["names"].tolist(), data["bounds"].tolist(), strict=True)))
    order = np.random.default_rng(split).permutation(2000) if split else np.arange(2000)
    theta = data["theta"][order].astype(float)
    y = np.log(data["y"][order].astype(float))
    return space, theta[:1500], y[:1500], theta[1500:], y[1500:]


def held_out_scores(model, fitted_residuals, test, residuals):
    """The gain in nats over the sample covariance of `fitted_residuals`, and chi^2 per bin."""
    pooled = fitted_residuals.T @ fitted_residuals / len(fitted_residuals)
    with jax.enable_x64():
        baseline = multivariate_normal.logpdf(residuals, np.zeros(model.bins), pooled)
        ours = model.log_prob(residuals, test)
        chi2 = 2 * (model.log_prob(0 * residuals, test) - ours)
        return float((ours - baseline).mean()), float(chi2.mean() / model.bins)


def one_mock_on_quijote(folder):
    for split in range(3):
        space, theta, y, test, held_out = quijote_split(folder, split)
        model, seconds = time_once(
            fit_covariance, space, theta, realizations=y[:, None], progress=False
        )
        residuals = held_out - np.asarray(model.mean(test))
        gain, chi2 = held_out_scores(model, y - np.asarray(model.mean(theta)), test, residuals)
        name = f"covariance, Quijote, one mock at 1,500 points, split {split}"
        yield Row(f"{name}: gain over one matrix", gain, "nats")
        yield Row(f"{name}: chi^2 per bin", chi2, "")
        yield Row(f"{name}: fit", seconds, "s")


UNIT_BOX = Space({f"p{i}": (0, 1) for i in range(5)})


def closed_form(theta, bins=20):
    """A mean that changes by about 100 times the scatter, and a covariance of correlated bins."""
    x = np.linspace(0, 1, bins)
    a, b, c, d, e = theta.T[..., None]
    bump = b * np.exp(-(((x - 0.3 - 0.4 * e) / 0.3) ** 2))
    mean = np.sin(2 * a + 3 * x) + bump + np.log1p((c + d + e) * x) + 0.05 * np.sin(25 * x + 2 * b)
    lags = abs(np.arange(bins) - np.arange(bins)[:, None])
    return 100 * mean, np.exp(2 * a - 1)[..., None] * 0.9 ** (lags * np.exp(b - 0.5)[..., None])


def one_mock_in_closed_form(points):
    """Beside each figure is that of the same mocks with their true mean given."""
    theta = UNIT_BOX.sample(points)
    test = UNIT_BOX.sample(200, seed=1)
    mean, matrices = closed_form(theta)
    y = mean[:, None] + mocks(matrices, 1, 0)
    truth = closed_form(test)[1]
    figures = []
    for given in (None, mean):
        model, seconds = time_once(
            fit_covariance, UNIT_BOX, theta, realizations=y, mean=given, progress=False
        )
        predicted = np.asarray(model(test), float)
        chi2 = np.einsum("nii", np.linalg.solve(predicted, truth)).mean() / model.bins
        figures.append((kl_divergence(truth, predicted).mean(), chi2, seconds))
    labels = ("mean KL", "nats"), ("chi^2 per bin", ""), ("fit", "s")
    for (label, unit), ours, known in zip(labels, *figures, strict=True):
        name = f"covariance, one mock at {points:,} points: {label}"
        yield Row(name, ours, unit, "the true mean given", known)


def problem(tomographic):
    theta, test = training_design(), SPACE.sample(32, seed=1)
    return theta, simulate(theta, tomographic)[1], test, simulate(test, tomographic)[1]


def run():
    for tomographic in (False, True):
        theta, matrices, test, truth = problem(tomographic)
        model = fit_covariance(SPACE, theta, matrices, method="map", progress=False)
        scores = score(model, test, truth).summary()
        name = f"covariance, {model.bins} bins, 32 matrices"
        yield Row(f"{name}: worst KL", scores["kl_worst"], "nats")
        yield Row(f"{name}: worst error on sqrt(diag)", 100 * scores["sigma_error_worst"], "%")
        yield from speed(model, mocks(truth, 1, 0)[0, 0], test[0])
        for count in () if tomographic else (8, 32):
            yield from accuracy_from_mocks(theta, matrices, test, truth, count, seeds=5)


def seconds_to_fit(theta, inputs):
    return time_once(fit_covariance, SPACE, theta, progress=False, **inputs)[1]


def run_long():
    plane, tomography = problem(False), problem(True)
    for matrices in (plane[1], tomography[1][:, :137, :137], tomography[1]):
        sources = {"matrices": matrices, "realizations": mocks(matrices, 32, 0)}
        for source, values in sources.items():
            seconds, megabytes = in_new_process(seconds_to_fit, plane[0], {source: values})
            name = f"covariance, {matrices.shape[1]} bins, fit from {source}"
            yield Row(name, seconds, "s")
            yield Row(f"{name}: peak memory of the process", megabytes, "MB")
    for count in (8, 32):
        yield from accuracy_from_mocks(*plane, count, seeds=2, method="hmc")
        yield from accuracy_from_mocks(*plane, count, seeds=2)
    yield from accuracy_from_mocks(*tomography, 32, seeds=1)
    for points in (100, 300, 1000):
        yield from one_mock_in_closed_form(points)
    if folder := os.environ.get("JAXEMU_REFERENCE_DATA"):
        yield from one_mock_on_quijote(folder)
