"""Baselines: what is already known of the outputs, so that the runs need teach only the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemu.basis import expand
from jaxemu.core.function import Plain, as_model, own_parameters
from jaxemu.core.model import Model
from jaxemu.core.space import Space
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import Runs, checked_outputs, flat_transformed, held_out_weights
from jaxemu.fitting import cokriging as borrowing
from jaxemu.fitting.default import overfit
from jaxemu.fitting.recipe import Recipe
from jaxemu.fitting.training import TAIL_MODES, fit_layer, reduced
from jaxemu.gp.uncertainty import ANCHORS

Baseline = Model | Callable[[Float[np.ndarray, "n d"]], Any]

FREE_RUNS = (128, 192, 256, 384, 512, 768, 1024)
ERROR_SHARE = 0.3  # of the difference's error; in quadrature it adds 4%
# On so many runs each kernel costs more than all of the difference, so one is tried first.
ONE_KERNEL_RUNS = 384
ERROR_PROBES = 16  # the points over which the error of a Model is averaged
MAX_ADJUSTING_RUNS = 400  # more runs learn the difference well enough by themselves


@dataclasses.dataclass(frozen=True)
class ModelAsFunction:
    """A Model that is not one emulator of the fit's parameters, and so must be emulated again."""

    model: Model
    space: Space

    def __call__(self, theta: Float[np.ndarray, "*batch d"]) -> Any:
        return self.model(self.named(theta))

    def named(self, theta: Float[np.ndarray, "*batch d"]) -> dict[str, np.ndarray]:
        columns = dict(zip(self.space.names, np.moveaxis(theta, -1, 0), strict=True))
        return own_parameters(self.model, columns)

    def with_its_error(self, layer: Layer, transform: str | None) -> Layer:
        """The layer that emulates this model, with the model's mean error added to its own."""
        prediction = self.model.predict(self.named(self.space.sample(ERROR_PROBES)))
        outputs = len(layer.rest)
        unit = np.reshape(prediction.mean, (-1, outputs)) if transform == "log" else np.ones((1, 1))
        modes = np.reshape(prediction.modes, (ERROR_PROBES, -1, outputs)) / unit[:, None]
        independent = np.reshape(prediction.independent_std, (-1, outputs)) / unit
        rows = np.r_[layer.tail, modes.reshape(-1, outputs) / ERROR_PROBES**0.5]
        # Rotating the rows keeps the covariance that they sum to, and puts the largest first.
        scaled = rows / layer.basis.scale
        rows = np.linalg.eigh(scaled @ scaled.T)[1][:, ::-1].T @ rows
        variance = layer.rest**2 + (independent**2).mean(0) + (rows[TAIL_MODES:] ** 2).sum(0)
        return dataclasses.replace(layer, tail=rows[:TAIL_MODES], rest=np.sqrt(variance))


def checked(
    baseline: Baseline | None, space: Space, shape: tuple[int, ...], transform: str | None
) -> tuple[Layer, ...] | Callable[[np.ndarray], Any]:
    """The baseline as layers that can stand under the fit, or else as a function to emulate."""
    if baseline is None:
        return ()
    if not callable(baseline):
        raise ValueError("The baseline must be a function of the parameters, or a Model.")
    model = as_model(baseline)
    if isinstance(model, Plain):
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


def evaluate(
    function: Callable[..., Any], theta: np.ndarray, shape: tuple[int, ...], transform: str | None
) -> Float[np.ndarray, "n m"]:
    """The flat, transformed values of a function of an array (n, d), or of one row (d,)."""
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


def _squared_error(layer: Layer, runs: Runs) -> Float[np.ndarray, " m"]:
    missed = (held_out_weights(layer, runs)[0] - runs.weights) @ layer.basis.vectors
    return (missed**2).mean(0) + (layer.tail**2).sum(0) + layer.rest**2


def function_layer(
    values: Callable[[np.ndarray], np.ndarray],
    theta: np.ndarray,
    difference: tuple[Layer, Runs],
    recipe: Recipe,
    show: bool,
) -> tuple[Layer, dict[str, Any]]:
    """Emulate a function on ever more free runs, until it adds little to the difference's error.

    The real design is among those runs, so the difference holds little of this layer's error.
    """
    space, weight = difference[0].space, difference[0].basis.scale ** -2.0
    allowed = ERROR_SHARE**2 * np.mean(_squared_error(*difference) * weight)
    recipe = recipe._replace(
        method="map", preset=None, components=None, kernel="squared_exponential"
    )
    sizes = [size for size in FREE_RUNS if size >= len(theta) + 64] or [len(theta)]
    points = _filled(space, theta, sizes[-1], recipe.seed)
    known, size = values(points[: sizes[0]]), sizes[0]
    while True:
        recipe = recipe._replace(kernels=1 if size <= ONE_KERNEL_RUNS else 3)
        # Its error is a small part of the whole, and need not be exact.
        layer, runs, _ = fit_layer(
            space, points[:size], known, None, recipe, show, exact_runs=ANCHORS
        )
        ratio = np.sqrt(np.mean(_squared_error(layer, runs) * weight) / (allowed + 1e-300))
        if ratio <= 1 or size == sizes[-1]:
            return layer, {"runs": size, "error_share": ratio * ERROR_SHARE}
        # The error of a smooth function falls at least as fast as 1 / runs.
        size = next((s for s in sizes if s >= size * ratio**0.7), sizes[-1])
        known = np.r_[known, values(points[len(known) : size])]


def with_vectors(layers: Sequence[Layer], vectors: Sequence[np.ndarray]) -> tuple[Layer, ...]:
    """The first of `layers`, one for each of the given sets of basis vectors."""
    return tuple(
        dataclasses.replace(layer, basis=dataclasses.replace(layer.basis, vectors=own))
        for layer, own in zip(layers, vectors, strict=False)
    )


def outputs(layers: Sequence[Layer], theta: np.ndarray) -> Float[np.ndarray, "n m"]:
    """The flat, transformed sum of the layers."""
    return sum(
        (np.asarray(expand(layer.basis, layer.on_host(Layer.weights, theta))) for layer in layers),
        np.zeros(1),
    )


def adjusted(
    layers: tuple[Layer, ...],
    space: Space,
    theta: np.ndarray,
    y: Float[np.ndarray, "n m"],
    recipe: Recipe,
) -> tuple[tuple[Layer, ...], float]:
    """The baseline, with its components rescaled to the runs if leave-one-out says that it helps.

    The number is how much that makes the leave-one-out variance of the difference too small.
    """
    if len(theta) > MAX_ADJUSTING_RUNS:
        return layers, 1.0
    target = y - outputs(layers, theta)
    recipe, points = recipe._replace(method="map"), space.sample(len(theta))
    basis, training = reduced(space, theta, target, None, recipe)

    vectors = np.vstack([layer.basis.vectors for layer in layers])
    trust = ((vectors / layers[0].basis.scale) ** 2).sum(1) ** 0.25  # larger patterns matter more
    features = np.hstack([layer.on_host(Layer.weights, theta) for layer in layers])
    slopes, optimism = borrowing.borrow(training, features * trust)
    vectors = vectors + (trust[:, None] * slopes) @ basis.vectors[: borrowing.COMPONENTS]
    ends = np.cumsum([len(layer.basis.vectors) for layer in layers])
    candidate = with_vectors(layers, np.split(vectors, ends[:-1]))

    def error(option: tuple[tuple[Layer, ...], float]) -> float:
        below, factor = option
        layer, runs, record = fit_layer(
            space, theta, y - outputs(below, theta), None, recipe, False
        )
        total = factor * overfit(record["freedom"], len(theta)) * _squared_error(layer, runs)
        for own in below:
            variance = (own.on_host(Layer.amplitudes, points) ** 2).mean(0)
            total += variance[: len(own.basis.vectors)] @ own.basis.vectors**2
        return float(np.mean(total / basis.scale**2))

    return min((layers, 1.0), (candidate, optimism), key=error)


def _filled(space: Space, theta: np.ndarray, total: int, seed: int) -> np.ndarray:
    """`theta`, and then one point after another wherever the largest gap is."""
    rng = np.random.default_rng(seed)
    # Candidates crowd a little towards the faces, where an interpolant is weakest.
    candidates = rng.beta(0.8, 0.8, (4 * total, len(space.names)))
    gap, chosen = np.full(len(candidates), np.inf), list(space.to_unit(theta))
    for index in range(total):
        if index >= len(chosen):
            chosen.append(candidates[gap.argmax()])
        gap = np.minimum(gap, ((candidates - chosen[index]) ** 2).sum(1))
    return np.r_[theta, space.from_unit(np.array(chosen))[len(theta) :]]
