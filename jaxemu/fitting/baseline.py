"""Baselines: what is already known of the outputs, so that the runs need teach only the rest.

A baseline ends up as further layers of the emulator. An emulator brings its own layers. A function
is itself emulated, from as many evaluations as that needs.

The runs may also rescale the baseline's components (co-kriging). Where a simulator departs from a
baseline, it tends to do so with the nonlinear patterns that the baseline already shows. A few
runs can then learn how much of each pattern to add.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxemu._jax.tracing import AnyArray
from jaxemu.basis import expand
from jaxemu.core.function import as_model, own_parameters
from jaxemu.core.model import Model
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import checked_outputs, flat_transformed
from jaxemu.fitting.default import SMOOTH, overfit
from jaxemu.fitting.estimate import TINY, FitOptions, Training
from jaxemu.fitting.evidence import FITTED_COMPONENTS
from jaxemu.fitting.training import TAIL_MODES, LayerFit, fit_layer, reduced
from jaxemu.gp.algebra import condition, leave_one_out, log_marginal_likelihood
from jaxemu.gp.uncertainty import ANCHORS
from jaxemu.numerics.optimize import minimise

Baseline = Model | Callable[[Float[np.ndarray, "n d"]], Any]

EVALUATIONS = (128, 192, 256, 384, 512, 768, 1024)  # the sizes of design on which to try a function
ERROR_SHARE = 0.3  # its emulator may have this much of the difference's error, which adds 4% to it
# If the error is r times too large, the next design is at least r^GROWTH_EXPONENT times larger.
# That is enough if the error falls as runs^-1.4. The value is a setting, with no derivation.
GROWTH_EXPONENT = 0.7
ONE_KERNEL_RUNS = 384  # up to this size a function gets one kernel, to predict fast, and then three
ERROR_PROBES = 16  # the points over which the error of a Model is averaged

MAX_COKRIGING_RUNS = 400  # more runs learn the difference well enough by themselves
# Each of the baseline's weights is a regressor, scaled by its eigenvalue to this power, so that the
# prior favours the larger patterns. The value is a setting, with no derivation.
EIGENVALUE_EXPONENT = 0.25
_COKRIGING_GROUPS = (slice(0, 4), slice(4, 24))  # components of the difference that share a ridge
_LOG_VARIANCE_PRIOR = (-3.0, 2.0)  # mean and standard deviation, for each term of the regression


@dataclasses.dataclass(frozen=True)
class ModelAsFunction:
    """A Model that is not one emulator of the fit's parameters, and so must be emulated again."""

    model: Model
    space: Space

    def __call__(self, theta: Float[np.ndarray, "*batch d"]) -> Any:
        return self.model(self.named(theta))

    def named(self, theta: Float[np.ndarray, "*batch d"]) -> dict[str, np.ndarray]:
        """The parameters that the model takes, by name."""
        columns = dict(zip(self.space.names, np.moveaxis(theta, -1, 0), strict=True))
        return own_parameters(self.model, columns)

    def with_its_error(self, layer: Layer, transform: str | None) -> Layer:
        """The layer that emulates this model, with the model's mean error added to its own."""
        prediction = self.model.predict(self.named(self.space.sample(ERROR_PROBES)))
        outputs = len(layer.rest)
        # The error of a logarithm is the relative error.
        unit = np.reshape(prediction.mean, (-1, outputs)) if transform == "log" else np.ones((1, 1))
        modes = np.reshape(prediction.modes, (ERROR_PROBES, -1, outputs)) / unit[:, None]
        independent = np.reshape(prediction.independent_std, (-1, outputs)) / unit
        rows = np.r_[layer.tail, modes.reshape(-1, outputs) / ERROR_PROBES**0.5]
        # The covariance is rows^T rows. A rotation keeps that, and puts the largest modes first.
        scaled = rows / layer.basis.scale
        rows = np.linalg.eigh(scaled @ scaled.T)[1][:, ::-1].T @ rows
        variance = layer.rest**2 + (independent**2).mean(0) + (rows[TAIL_MODES:] ** 2).sum(0)
        return dataclasses.replace(layer, tail=rows[:TAIL_MODES], rest=np.sqrt(variance))


def checked(
    baseline: Baseline | None, space: Space, shape: tuple[int, ...], transform: str | None
) -> tuple[Layer, ...] | Callable[[np.ndarray], Any]:
    """The baseline's own layers if the fit can use them, and else a function to emulate."""
    if baseline is None:
        return ()
    if not callable(baseline):
        raise ValueError("The baseline must be a function of the parameters, or a Model.")
    model = as_model(baseline)
    if model.shape is None:
        return baseline
    if model.shape != shape:
        raise ValueError(f"The baseline has the output shape {model.shape}, but y has {shape}.")
    function = ModelAsFunction(model, space)
    try:
        model.inputs(function.named(space.corners()))
    except ValueError as error:
        raise ValueError(f"The baseline does not cover the domain: {error}") from None
    engine = model.engine
    if engine is not None and (engine.space.names, engine.transform) == (space.names, transform):
        return engine.layers
    return function


def emulate_function(
    function: Callable[..., Any],
    space: Space,
    theta: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, "n *shape"],
    noise: Float[np.ndarray, "n m"] | None,
    options: FitOptions,
    show: bool,
) -> tuple[Layer, dict[str, Any]]:
    """A layer that emulates `function`, and entries for `info["baseline"]`.

    The design grows until the layer's error is small beside that of the difference from `y`, and
    beside a Model's own. It starts with the real runs, so the difference holds little of this
    layer's error.
    """
    evaluate = partial(_evaluate, function, shape=y.shape[1:], transform=options.transform)
    options = options._replace(method="map")
    target = flat_transformed(y, options.transform) - evaluate(theta)
    difference = fit_layer(space, theta, target, noise, options, show)

    def mean_error(fitted: LayerFit) -> float:
        return np.mean(fitted.squared_error() * difference.layer.basis.scale**-2.0)

    def with_own_error(layer: Layer) -> Layer:
        if isinstance(function, ModelAsFunction):
            return function.with_its_error(layer, options.transform)
        return layer

    whole = difference._replace(layer=with_own_error(difference.layer))
    allowed = ERROR_SHARE**2 * mean_error(whole)
    options = options._replace(preset=None, components=None, kernel=SMOOTH)
    # A larger design is worth trying only if it adds 64 points or more.
    sizes = [size for size in EVALUATIONS if size >= len(theta) + 64] or [len(theta)]
    points = _extended_design(space, theta, sizes[-1], options.seed)
    size = sizes[0]
    values = evaluate(points[:size])
    while True:
        options = options._replace(kernels=1 if size <= ONE_KERNEL_RUNS else 3)
        # Its variance is a small part of the whole, and need not be exact.
        fitted = fit_layer(space, points[:size], values, None, options, show, exact_runs=ANCHORS)
        excess = np.sqrt(mean_error(fitted) / (allowed + TINY))
        if excess <= 1 or size == sizes[-1]:
            break
        size = next((s for s in sizes if s >= size * excess**GROWTH_EXPONENT), sizes[-1])
        values = np.r_[values, evaluate(points[len(values) : size])]
    record = {"kind": "function", "runs": size, "error_share": excess * ERROR_SHARE}
    return with_own_error(fitted.layer), record


def _evaluate(
    function: Callable[..., Any], theta: np.ndarray, shape: tuple[int, ...], transform: str | None
) -> Float[np.ndarray, "n m"]:
    """The flat, transformed values of a function that takes an array (n, d), or one row (d,)."""
    try:
        values = np.asarray(function(theta.copy()))
    except (TypeError, ValueError, IndexError):
        values = np.empty(0)
    try:
        if values.shape != (len(theta), *shape):
            values = np.array([function(row) for row in theta.copy()])
        return flat_transformed(checked_outputs(values, transform, (len(theta), *shape)), transform)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"The baseline must map an array of parameters (..., {theta.shape[1]}) to outputs of "
            f"shape (..., *{shape}) throughout the domain. {error}"
        ) from error


def _extended_design(space: Space, theta: np.ndarray, total: int, seed: int) -> np.ndarray:
    """`theta`, and then one point after another in the largest gap, up to `total` points."""
    # Beta(0.8, 0.8) puts a few more candidates near the faces, where interpolation is weakest.
    candidates = np.random.default_rng(seed).beta(0.8, 0.8, (4 * total, len(space.names)))
    to_nearest = np.full(len(candidates), np.inf)
    chosen = list(space.to_unit(theta))
    for index in range(total):
        if index >= len(chosen):
            chosen.append(candidates[to_nearest.argmax()])
        to_nearest = np.minimum(to_nearest, ((candidates - chosen[index]) ** 2).sum(1))
    return np.r_[theta, space.from_unit(np.array(chosen))[len(theta) :]]


def with_vectors(layers: Sequence[Layer], vectors: Sequence[np.ndarray]) -> tuple[Layer, ...]:
    """The layers with these basis vectors. A layer beyond the last set of vectors is left out."""
    return tuple(
        dataclasses.replace(layer, basis=dataclasses.replace(layer.basis, vectors=new))
        for layer, new in zip(layers, vectors, strict=False)
    )


def outputs(layers: Sequence[Layer], theta: np.ndarray) -> Float[np.ndarray, "n m"]:
    """The sum of the layers' flat, transformed outputs. It is zero if there are no layers."""
    each = (expand(layer.basis, layer.on_host(Layer.weights, theta)) for layer in layers)
    return sum(map(np.asarray, each), np.zeros(1))


def cokriged(
    layers: tuple[Layer, ...], space: Space, theta: np.ndarray, y: np.ndarray, options: FitOptions
) -> tuple[tuple[Layer, ...], float]:
    """The baseline after co-kriging to the flat, transformed `y`, or as it is if that is no better.

    Also returns the variance inflation. Co-kriging has used the runs, so held-out squared errors
    of the difference that remains are too small by that factor.
    """
    options = options._replace(method="map")
    basis, difference = reduced(space, theta, y - outputs(layers, theta), None, options)
    vectors = np.vstack([layer.basis.vectors for layer in layers])
    importance = ((vectors / layers[0].basis.scale) ** 2).sum(1) ** EIGENVALUE_EXPONENT
    regressors = np.hstack([layer.on_host(Layer.weights, theta) for layer in layers])
    slopes, inflation = _ridge_regression(difference, regressors * importance)
    # The regression is linear in the baseline's weights, so its basis vectors can absorb it.
    vectors = vectors + (importance[:, None] * slopes) @ basis.vectors[: slopes.shape[1]]
    ends = np.cumsum([len(layer.basis.vectors) for layer in layers])
    rescaled = with_vectors(layers, np.split(vectors, ends[:-1]))
    probes = space.sample(len(theta))

    def total_error(choice: tuple[tuple[Layer, ...], float]) -> float:
        """The mean squared error of a trial fit of the difference, plus the baseline's own."""
        baseline, factor = choice
        trial = fit_layer(space, theta, y - outputs(baseline, theta), None, options, show=False)
        total = factor * overfit(trial.record["freedom"], len(theta)) * trial.squared_error()
        for layer in baseline:
            variance = (layer.on_host(Layer.amplitudes, probes) ** 2).mean(0)
            total += variance[: len(layer.basis.vectors)] @ layer.basis.vectors**2
        return float(np.mean(total / basis.scale**2))

    return min((layers, 1.0), (rescaled, inflation), key=total_error)


def _ridge_regression(
    training: Training, regressors: Float[np.ndarray, "n r"]
) -> tuple[Float[np.ndarray, "r q"], float]:
    """The slopes of the leading weights on the `regressors`, and the variance inflation.

    This is a Gaussian process with four terms: the regressors, a linear trend, a quadratic trend
    and white noise. Their variances are those at the posterior mode.
    """
    x = training.unit - 0.5
    centred = regressors - regressors.mean(0)
    size = (centred**2).sum() / len(x) + TINY
    linear = x @ x.T * 12 / x.shape[1]  # of unit mean variance, as a uniform x has 1/12
    terms = np.array([centred @ centred.T / size, linear, linear**2, np.eye(len(x))])

    def held_out_error(covariance: np.ndarray, values: np.ndarray, span: slice) -> float:
        missed = np.asarray(leave_one_out(covariance, values)[0]) - values
        return (missed**2).mean(0) @ training.eigenvalues[span]

    slopes = []
    true_error = apparent_error = TINY
    for span in _COKRIGING_GROUPS:
        weights = training.weights[:, span]
        if not weights.size:
            continue
        objective = partial(_potential, terms=terms, weights=weights[:, :FITTED_COMPONENTS])
        logs, _ = minimise(objective, np.full(len(terms), -2.0))
        covariance = np.asarray(_covariance(logs, terms))
        alpha = np.asarray(condition(covariance, weights).alpha)
        slopes.append(np.exp(logs[0]) / size * centred.T @ alpha)
        # The true error holds each run out of the regression too. A later fit of the residuals
        # sees only the apparent error, for which the slopes are fixed.
        true_error += held_out_error(covariance, weights, span)
        without_regressors = covariance - np.exp(logs[0]) * terms[0]
        apparent_error += held_out_error(without_regressors, weights - centred @ slopes[-1], span)
    return np.hstack(slopes), max(1.0, true_error / apparent_error)


def _covariance(logs: AnyArray, terms: Float[AnyArray, "terms n n"]) -> Array:
    return 1 + (jnp.exp(logs)[:, None, None] * terms).sum(0)


@jax.jit
@jax.value_and_grad
def _potential(logs: Array, terms: Array, weights: Array) -> Array:
    """The negative log posterior of the terms' log variances."""
    centre, width = _LOG_VARIANCE_PRIOR
    negative_log_prior = (((logs - centre) / width) ** 2).sum() / 2
    return negative_log_prior - log_marginal_likelihood(_covariance(logs, terms), weights)
