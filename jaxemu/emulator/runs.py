"""An emulator's training runs: checking them, leaving them out and replacing them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemu._jax.precision import Float64, matmul
from jaxemu._jax.tracing import is_traced, namespace
from jaxemu.basis import Basis, dual_vectors
from jaxemu.core.checks import as_floats
from jaxemu.core.stored import Stored
from jaxemu.emulator.layer import Layer
from jaxemu.gp import GaussianProcess, Hyperparameters
from jaxemu.gp.hold_outs import NEVER, HoldOuts, held_out_of_groups, hold_outs, same_runs
from jaxemu.gp.uncertainty import Uncertainty


class Runs(Stored, kind="runs"):
    """What an emulator keeps of its training, for validation and conditioning."""

    y: Float[np.ndarray, "n *shape"]
    noise: Float[np.ndarray, "n *shape"] | None  # standard deviation of the transformed outputs
    weights: Float[np.ndarray, "n q"]
    weight_noise: Float[np.ndarray, "groups n"]  # variance
    posterior: Hyperparameters | None  # with a leading axis over draws
    baseline_vectors: tuple[np.ndarray, ...] = ()  # of each layer, before these runs adjusted them


def checked_outputs(y: Any, transform: str | None, shape: tuple[int, ...] | None = None) -> Any:
    """`y` as float64, or a ValueError that names the first run and place that cannot be used."""
    y = as_floats(y, "The outputs")
    if shape is not None and y.shape != shape:
        raise ValueError(f"The outputs must have shape {shape}; got {y.shape}.")
    if is_traced(y):
        return y
    y = np.array(y, float)
    _refuse(y, ~np.isfinite(y), "Outputs must be finite")
    if transform == "log":
        _refuse(y, y <= 0, 'With transform="log", outputs must be positive')
    return y


def _refuse(y: np.ndarray, bad: np.ndarray, rule: str) -> None:
    if y.ndim and bad.any():
        run, *place = index = np.argwhere(bad)[0].tolist()
        runs = np.flatnonzero(bad.reshape(len(y), -1).any(1))
        where = f" at index {tuple(place)}" if place else ""
        more = f" ({len(runs)} runs are affected)" if len(runs) > 1 else ""
        raise ValueError(f"{rule}, but run {run} has {y[tuple(index)]:g}{where}{more}.")


def checked_noise(noise: Any, y: np.ndarray, transform: str | None) -> np.ndarray | None:
    """The standard deviation of each transformed output."""
    if noise is None:
        return None
    std = np.asarray(as_floats(noise, "The noise"), float)
    if std.shape == y.shape[:1] and y.ndim > 1:
        if y.shape[1:] == std.shape:
            raise ValueError(
                f"Noise of shape {std.shape} could be for each run or for each output. Give it "
                f"the shape ({len(y)}, 1) for runs, or (1, {len(y)}) for outputs."
            )
        std = std.reshape(-1, *[1] * (y.ndim - 1))
    if not (np.isfinite(std) & (std >= 0)).all():
        raise ValueError("The noise must be finite standard deviations, 0 or more.")
    try:
        std = np.broadcast_to(std, y.shape)
    except ValueError:
        raise ValueError(f"Noise of shape {std.shape} does not fit outputs {y.shape}.") from None
    return std / y if transform == "log" else std.copy()


def flat_transformed(y: Any, transform: str | None) -> Float[Any, "n m"]:
    """The outputs as the basis sees them."""
    return (namespace(y).log(y) if transform == "log" else y).reshape(len(y), -1)


def held_out_weights(layer: Layer, runs: Runs | None) -> Float[np.ndarray, "2 n q"]:
    """The weights of the layer's runs as the other runs predict them, and their standard deviation.

    A layer that has no record of them, such as a conditioned one, gives them in closed form.
    """
    if layer.held_out is not None:
        return np.asarray(layer.held_out, float)
    return in_closed_form(layer, runs, hold_outs(_design(layer)))


def in_closed_form(layer: Layer, runs: Runs | None, ways: HoldOuts) -> Float[np.ndarray, "2 n q"]:
    """`held_out_weights` for these ways of holding runs out, with the layer's own kernels."""
    process, uncertainty = layer.process, layer.uncertainty.value
    with jax.enable_x64():
        if runs is None:
            weights = process.mean(np.asarray(process.x)) + _white_part(process)
            noise = np.zeros((len(process.sizes), len(weights)))
        else:
            weights, noise = runs.weights, runs.weight_noise
        mean, variance = held_out_of_groups(process, weights, noise, ways).hardest()
    scale = uncertainty.scale
    if len(uncertainty.anchors) < len(mean):  # its scale then belongs to another variance
        scale = ((weights - mean) ** 2 / variance).mean(0)
    variance = variance - np.repeat(noise.T, process.sizes, axis=1)
    return np.array([mean, np.sqrt(scale * np.maximum(variance, 0.0))])


def _white_part(process: GaussianProcess) -> Float[np.ndarray, "n q"]:
    """What the mean leaves of each run's weights, if the runs had no known noise."""
    white = process.hyper.white(len(process.x))
    return np.hstack([own * alpha for own, alpha in zip(white, process.alpha, strict=True)])


def runs_at(layer: Layer, theta: Float[np.ndarray, "rows d"]) -> Int[np.ndarray, " rows"]:
    """For each row of `theta`, the layer's run at those parameters, or else NEVER."""
    inputs, _ = layer.regression.value
    with jax.enable_x64():
        points = inputs.on_host(layer.space.to_unit(theta))[:, : theta.shape[1]]
    return same_runs(points, _design(layer))


def _design(layer: Layer) -> Float[np.ndarray, "n d"]:
    """The layer's runs in the kernel's coordinates, which is all that a baseline keeps of them."""
    return np.asarray(layer.process.x)[:, : len(layer.space.names)]


def predicted_weights(
    layer: Layer, theta: Float[np.ndarray, "rows d"]
) -> Float[np.ndarray, "2 rows q"]:
    """The layer's weights at many points, and their standard deviations."""
    with jax.enable_x64():
        weights = layer.on_host(Layer.weights, theta)
        return np.array([weights, layer.on_host(Layer.amplitudes, theta)[:, : weights.shape[1]]])


def unseen_weights(
    layer: Layer, theta: Float[np.ndarray, "rows d"]
) -> Float[np.ndarray, "2 rows q"]:
    """`predicted_weights`, but where the layer has a run at a point, without that run."""
    found, run = predicted_weights(layer, theta), runs_at(layer, theta)
    if (seen := run != NEVER).any():
        found[:, seen] = held_out_weights(layer, None)[:, run[seen]]
    return found


def leave_one_out(
    layers: tuple[Layer, ...], runs: Runs, theta: Float[np.ndarray, "n d"]
) -> list[Float[np.ndarray, "2 n _q"]]:
    """Each layer's weights at the training runs, without that run, and their errors."""
    first, *baseline = layers
    return [held_out_weights(first, runs), *(unseen_weights(layer, theta) for layer in baseline)]


def reconditioned(
    layers: tuple[Layer, ...],
    runs: Runs,
    y: Any,
    hyper: Hyperparameters | None,
    transform: str | None,
) -> tuple[tuple[Layer, ...], Runs]:
    """The layers and runs for other outputs or hyperparameters. Needs float64."""
    first, *others = layers
    (inputs, process), error = first.regression.value, first.uncertainty.value
    if hyper is not None and _shapes(hyper) != _shapes(process.hyper):
        raise ValueError("The hyperparameters must have the structure and shapes of `gp.hyper`.")
    change = flat_transformed(y, transform) - flat_transformed(runs.y, transform)
    shift = change.mean(0)
    in_basis = matmul(change - shift, dual_vectors(first.basis))
    weights, noise = runs.weights + in_basis, runs.weight_noise

    process = process.conditioned(weights, noise, hyper)
    draws = [] if hyper is not None else [draw.hyper for draw in error.each_draw]
    fresh = Uncertainty.of(process, weights, noise, draws)
    first = dataclasses.replace(
        first,
        basis=dataclasses.replace(first.basis, mean=first.basis.mean + shift),
        regression=Float64((inputs, process)),
        uncertainty=Float64(dataclasses.replace(fresh, scale=error.scale)),
        held_out=None,
    ).restore()
    if y is not runs.y and len(first.basis.vectors) < change.shape[1]:
        outside = change - shift - matmul(in_basis, first.basis.vectors)
        others.append(_layer_outside_basis(first, outside, noise[-1:]))
    return (first, *others), dataclasses.replace(runs, y=y, weights=weights)


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _layer_outside_basis(first: Layer, outside: Float[Array, "n m"], noise: np.ndarray) -> Layer:
    """Interpolate, with the last group's kernel, the part of a change that the basis misses."""
    runs, outputs = outside.shape
    scale = np.broadcast_to(1.0, outputs) * first.basis.scale
    weights, vectors = (
        (np.eye(runs), outside) if runs <= outputs else (outside / scale, jnp.diag(scale))
    )
    inputs, old = first.regression.value
    process = GaussianProcess.of(old.kernel, old.hyper[-1:], [len(vectors)], old.x, weights, noise)
    silent = Uncertainty(old.x[:1], np.zeros((1, 1, 1)), np.zeros(len(vectors)), None)
    return Layer(
        first.space,
        Basis(np.zeros(outputs), np.ones(1), vectors),
        np.zeros((0, outputs)),
        np.zeros(outputs),
        Float64((inputs, process)),
        Float64(silent),
    ).restore()
