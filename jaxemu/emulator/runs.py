"""An emulator's training runs: checking them, leaving them out and replacing them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxemu._jax.precision import Float64, matmul
from jaxemu._jax.tracing import is_traced, namespace
from jaxemu.basis import Basis, dual_vectors
from jaxemu.core.checks import as_floats
from jaxemu.core.stored import Stored
from jaxemu.emulator.layer import Layer
from jaxemu.gp import GaussianProcess, Hyperparameters
from jaxemu.gp.hold_outs import NEVER, HoldOuts, held_out_of_groups, hold_outs, same_runs
from jaxemu.gp.network import Network
from jaxemu.gp.uncertainty import Uncertainty

MAX_CONDITIONED_RUNS = 10_000  # `condition` is exact, so its memory grows as their square

# The runs' weights in one layer, and the variance of their known noise
Weights = tuple[Float[np.ndarray, "n q"], Float[np.ndarray, "groups n"]]


class Runs(Stored, kind="runs"):
    """What an emulator keeps of its training, for validation and conditioning."""

    y: Float[np.ndarray, "n *shape"]  # as the user gave them
    noise: Float[np.ndarray, "n *shape"] | None  # standard deviation of the transformed outputs
    weights: Float[np.ndarray, "n q"]  # in the first layer's basis
    weight_noise: Float[np.ndarray, "groups n"]  # the variance of their known noise
    posterior: Hyperparameters | None  # with a leading axis over draws
    baseline_vectors: tuple[np.ndarray, ...] = ()  # of each baseline layer, before co-kriging
    # The `weights` and `weight_noise` of each further layer that was fitted to these runs
    further: tuple[Weights, ...] | None = None
    derived: Network | None = None  # the further inputs that the fit was given
    missing: Bool[np.ndarray, "n *shape"] | None = None  # only in a file, which cannot hold NaN

    def compact(self) -> "Runs":
        missing = np.isnan(self.y)
        if not missing.any():
            return self
        return dataclasses.replace(self, y=np.nan_to_num(self.y), missing=missing)

    def restore(self) -> "Runs":
        if self.missing is None:
            return self
        y = np.where(self.missing, np.nan, self.y)
        y.flags.writeable = False
        return dataclasses.replace(self, y=y, missing=None)

    def of_layers(self) -> dict[int, Weights]:
        """The weights and their noise, by the index of each layer that was fitted to the runs."""
        further = enumerate(self.further or (), 1 + len(self.baseline_vectors))
        return {0: (self.weights, self.weight_noise), **dict(further)}


def checked_outputs(
    y: Any, transform: str | None, shape: tuple[int, ...] | None = None, missing: bool = False
) -> Any:
    """`y` as float64, or a ValueError that names the first run and place that cannot be used.

    With `missing`, NaN and masked values are allowed, and both come out as NaN.
    """
    y = (floats_with_gaps if missing else as_floats)(y, "The outputs")
    if shape is not None and y.shape != shape:
        raise ValueError(f"The outputs must have shape {shape}; got {y.shape}.")
    if is_traced(y):
        return y
    y = np.array(y, float)
    if not missing:
        _refuse(y, np.isnan(y), "Outputs must be finite")
    require_usable(y, transform)
    return y


def floats_with_gaps(values: Any, what: str) -> Any:
    """`as_floats`, with NaN for each masked value and each None."""
    if isinstance(values, jax.Array):
        return as_floats(values, what)
    try:
        array: Any = np.ma.asarray(values)
        array = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError):
        raise ValueError(f"{what} must be numbers in rows of equal length.") from None
    floats = as_floats(np.asarray(array), what)
    return np.where(array.mask, np.nan, floats) if np.ma.is_masked(array) else floats


def require_usable(y: np.ndarray, transform: str | None, first_run: int = 0) -> None:
    """Raise ValueError for an infinite value, or under "log" for one that is not positive."""
    advice = " A value that is missing, as in an empty bin, should be NaN."
    _refuse(y, np.isinf(y), "Outputs must be finite", advice, first_run)
    if transform == "log":
        _refuse(y, y <= 0, 'With transform="log", outputs must be positive', advice, first_run)


def _refuse(y: np.ndarray, bad: np.ndarray, rule: str, advice: str = "", first: int = 0) -> None:
    if y.ndim and bad.any():
        run, *place = index = np.argwhere(bad)[0].tolist()
        runs = np.flatnonzero(bad.reshape(len(y), -1).any(1))
        where = f" at index {tuple(place)}" if place else ""
        more = f" ({len(runs)} runs are affected)" if len(runs) > 1 else ""
        value = y[tuple(index)]
        raise ValueError(f"{rule}, but run {first + run} has {value:g}{where}{more}.{advice}")


def checked_noise(noise: Any, y: np.ndarray, transform: str | None) -> np.ndarray | None:
    """The `noise` given to `fit`, as the standard deviation of each transformed output.

    It is zero where `y` is missing, whatever was given there.
    """
    if noise is None:
        return None
    std = np.asarray(floats_with_gaps(noise, "The noise"), float)
    if std.shape == y.shape[:1] and y.ndim > 1:
        if y.shape[1:] == std.shape:
            raise ValueError(
                f"Noise of shape {std.shape} could be for each run or for each output. Give it "
                f"the shape ({len(y)}, 1) for runs, or (1, {len(y)}) for outputs."
            )
        std = std.reshape(-1, *[1] * (y.ndim - 1))
    try:
        std = np.broadcast_to(std, y.shape)
    except ValueError:
        raise ValueError(f"Noise of shape {std.shape} does not fit outputs {y.shape}.") from None
    present = ~np.isnan(y)
    _refuse(std, present & ~(std >= 0), "The noise must be standard deviations, 0 or more")
    return np.where(present, std / y if transform == "log" else std, 0.0)


def flat_transformed(y: Any, transform: str | None) -> Float[Any, "n m"]:
    """One flat row for each run: of y, or under "log" of ln y."""
    return (namespace(y).log(y) if transform == "log" else y).reshape(len(y), -1)


def held_out_weights(layer: Layer, fitted: Weights | None) -> Float[np.ndarray, "2 n q"]:
    """The weights of each of the layer's runs as the others predict them, and their errors.

    A fit stores these. A layer without them, such as a conditioned one, gives them in closed form.
    """
    if layer.held_out is not None:
        return np.asarray(layer.held_out, float)
    return in_closed_form(layer, fitted, hold_outs(_design(layer)))


def in_closed_form(
    layer: Layer, fitted: Weights | None, ways: HoldOuts
) -> Float[np.ndarray, "2 n q"]:
    """`held_out_weights` for these ways of holding runs out, with the layer's own kernels.

    A network has seen the runs, so it is left out.
    """
    process = layer.process
    with jax.enable_x64():
        if fitted is None:
            # Without known noise, each run's weights are the mean there plus white * alpha.
            white = process.per_component(process.hyper.white(len(process.x))[:, None])
            weights = process.mean(np.asarray(process.x)) + white * np.hstack(process.alpha)
            noise = np.zeros((len(process.sizes), len(weights)))
        else:
            weights, noise = fitted
        kernels = process.kernel, process.hyper, process.sizes
        mean, variance = held_out_of_groups(*kernels, process.x, weights, noise, ways).hardest()
    scale = layer.uncertainty.value.scale
    # That scale is for another variance, and for the errors that a network leaves.
    if len(layer.uncertainty.value.anchors) < len(mean) or process.network is not None:
        scale = ((weights - mean) ** 2 / variance).mean(0)
    return np.array([mean, np.sqrt(scale * np.maximum(variance - process.per_component(noise), 0))])


def runs_at(layer: Layer, theta: Float[np.ndarray, "rows d"]) -> Int[np.ndarray, " rows"]:
    """For each row of `theta`, the layer's run at those parameters, or else NEVER."""
    with jax.enable_x64():
        points = layer.input_map.on_host(layer.space.to_unit(theta))[:, : theta.shape[1]]
    return same_runs(points, _design(layer))


def _design(layer: Layer) -> Float[np.ndarray, "n d"]:
    """The layer's runs in the kernel's coordinates, which is all that a baseline keeps of them."""
    kept = layer.process.x if layer.design is None else layer.design
    return np.asarray(kept)[:, : len(layer.space.names)]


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
    """`predicted_weights`, but at a point where the layer has a run, that run is held out."""
    found = predicted_weights(layer, theta)
    run = runs_at(layer, theta)
    if (seen := run != NEVER).any():
        found[:, seen] = held_out_weights(layer, None)[:, run[seen]]
    return found


def leave_one_out(
    layers: tuple[Layer, ...], runs: Runs, theta: Float[np.ndarray, "n d"]
) -> list[Float[np.ndarray, "2 n _q"]]:
    """Each layer's weights at each training run, predicted without that run, and their errors."""
    fitted = {index: own for index, own in runs.of_layers().items() if len(own[0]) == len(theta)}
    return [
        held_out_weights(layer, fitted[i]) if i in fitted else unseen_weights(layer, theta)
        for i, layer in enumerate(layers)
    ]


def reconditioned(
    layers: tuple[Layer, ...], runs: Runs, y: Any, hyper: Any, transform: str | None
) -> tuple[tuple[Layer, ...], Runs]:
    """The layers and runs for the outputs `y` and for `hyper`, unless None. Needs float64.

    The basis vectors are held. The change in the outputs is split into its mean, a part within the
    basis of each fitted layer, and a remainder, for which a layer is added.
    """
    first = layers[0]
    if hyper is not None and _shapes(hyper) != _shapes(first.process.hyper):
        raise ValueError("The hyperparameters must have the structure and shapes of `gp.hyper`.")
    if len(runs.y) > MAX_CONDITIONED_RUNS:
        raise ValueError(f"`condition` takes at most {MAX_CONDITIONED_RUNS:,} runs. Fit again.")
    if y is None:
        first = _conditioned(first, runs.weights, runs.weight_noise, hyper)
        return (first, *layers[1:]), runs
    if not is_traced(runs.y) and np.isnan(runs.y).any():
        raise ValueError("The runs have missing values, so other outputs need a new fit.")

    change = flat_transformed(y, transform) - flat_transformed(runs.y, transform)
    shift = change.mean(0)
    remainder = change - shift
    result = list(layers)
    fitted = []
    for index, (weights, noise) in runs.of_layers().items():
        basis = layers[index].basis
        in_basis = matmul(remainder, dual_vectors(basis))
        remainder = remainder - matmul(in_basis, basis.vectors)
        fitted.append((weights + in_basis, noise))
        result[index] = _conditioned(layers[index], *fitted[-1], None if index else hyper)
    moved = dataclasses.replace(first.basis, mean=first.basis.mean + shift)
    result[0] = dataclasses.replace(result[0], basis=moved)
    if sum(weights.shape[1] for weights, _ in fitted) < change.shape[1]:
        result.append(_remainder_layer(result[index], remainder, noise[-1:]))
    (weights, _), *further = fitted
    runs = dataclasses.replace(runs, y=y, weights=weights, further=tuple(further) or None)
    return tuple(result), runs


def _conditioned(layer: Layer, weights: Any, noise: np.ndarray, hyper: Any) -> Layer:
    """The layer on other weights and, unless they are None, with other hyperparameters."""
    process = layer.process
    if layer.design is not None:
        process = dataclasses.replace(process, x=layer.design)
    process = process.conditioned(weights, noise, hyper)
    old = layer.uncertainty.value
    draws = [draw.hyper for draw in old.each_draw] if hyper is None else []
    uncertainty = Uncertainty.of(process, process.x, weights, noise, draws)
    uncertainty = uncertainty if old.learned is None else uncertainty.with_learned(old.learned)
    return dataclasses.replace(
        layer,
        regression=Float64((layer.input_map, process)),
        uncertainty=Float64(dataclasses.replace(uncertainty, scale=old.scale)),
        held_out=None,
        design=None,
    ).restore()


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _remainder_layer(first: Layer, remainder: Float[Array, "n m"], noise: np.ndarray) -> Layer:
    """A layer with no error, which interpolates `remainder` with the kernel of the last group."""
    n, m = remainder.shape
    scale = namespace(first).nan_to_num(np.ones(m) * first.basis.scale, posinf=1.0)
    # Any exact basis will do, so take the smaller: one vector for each run, or for each output.
    weights, vectors = (np.eye(n), remainder) if n <= m else (remainder / scale, jnp.diag(scale))
    old = first.process
    process = GaussianProcess.of(old.kernel, old.hyper[-1:], [len(vectors)], old.x, weights, noise)
    basis = Basis(np.zeros(m), np.ones(1), vectors)
    regression = Float64((first.input_map, process))
    no_error = Float64(Uncertainty(old.x[:1], np.zeros((1, 1, 1)), np.zeros(len(vectors)), None))
    return Layer(first.space, basis, np.zeros((0, m)), np.zeros(m), regression, no_error).restore()
