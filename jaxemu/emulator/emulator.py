"""The emulator: named parameters to an array, through a basis and Gaussian processes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxemu._jax.chunks import over_rows
from jaxemu._jax.dispatch import call
from jaxemu._jax.tracing import is_traced, joined, namespace
from jaxemu.basis import Basis, expand
from jaxemu.core.checks import as_floats
from jaxemu.core.model import Model
from jaxemu.core.prediction import Prediction, in_quadrature
from jaxemu.core.space import Parameters, Space
from jaxemu.core.stored import Info
from jaxemu.emulator.coordinate import Interpolation
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import Runs, checked_outputs, leave_one_out, reconditioned
from jaxemu.gp import GaussianProcess, Hyperparameters


class Emulator(Model, kind="emulator"):
    """A fitted emulator, from `jaxemu.fit`.

    `emu(params)` has the shape (*batch, *shape) and the units of the training outputs. That output,
    or under "log" its logarithm, is the sum of the `layers`. The first layer is fitted to the
    training runs, and any others are the baseline.

    The error of `predict` holds the processes' variance, any scatter that the fit found between
    runs, the truncation of the basis and the spread of the hyperparameters. It leaves out the known
    `noise` given to `fit`.
    """

    layers: tuple[Layer, ...]
    theta: Float[np.ndarray, "n d"]  # the design
    runs: Runs | None
    space: Space = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    transform: str | None = eqx.field(static=True)
    fits_float32: bool = eqx.field(static=True, default=True)
    coordinate: tuple[float, ...] | None = eqx.field(static=True, default=None)  # `x`, as stored
    output_names: tuple[str, ...] | None = eqx.field(static=True, default=None)
    # The flat outputs that too few runs hold. They are zero in every layer, and predicted as NaN.
    empty: Bool[np.ndarray, " m"] | None = None

    def value(self, row: Float[Array, " d"], *shared: Any) -> Float[Array, "*shape"]:
        return _output(self, [layer.weights(row) for layer in self.layers])

    def error(self, row: Float[Array, " d"], *shared: Any) -> Prediction:
        return _predict(self, row)

    def predictions_at(self, theta: Float[Any, "*batch d"], *shared: Any) -> Prediction:
        # All the rows share one set of error vectors, so the whole batch is computed at once.
        return call(_predict, self, theta)

    @property
    def engine(self) -> "Emulator":
        return self

    @property
    def is_logarithmic(self) -> bool:
        return self.transform == "log"

    @property
    def x(self) -> Float[np.ndarray, " points"] | None:
        return None if self.coordinate is None else np.array(self.coordinate)

    def weights(self, theta: Parameters) -> Float[Array, "*batch q"]:
        """The weights of `basis.vectors` at these parameters."""
        return call(_weights, self, *self.inputs(theta))

    @property
    def basis(self) -> Basis:
        """The flat, transformed output is `basis.mean + weights(theta) @ basis.vectors`."""
        first, *others = bases = [layer.basis for layer in self.layers]
        mean = sum((basis.mean for basis in others), first.mean)
        return Basis(mean, first.scale, namespace(bases).vstack([basis.vectors for basis in bases]))

    @property
    def gp(self) -> GaussianProcess:
        """The processes that were fitted to the training runs."""
        return self.layers[0].process

    @property
    def y(self) -> Float[np.ndarray, "n *shape"]:
        """The training outputs."""
        return self.training_runs.y

    def condition(
        self, y: ArrayLike | None = None, hyper: Hyperparameters | None = None
    ) -> "Emulator":
        """The emulator of other training outputs `y`, or with `hyper` in place of `gp.hyper`.

        `y` has the shape of `emu.y`. Nothing is optimised again, and the error bars keep their
        calibration. The result is differentiable in both arguments, if float64 is enabled.
        """
        runs = self.training_runs
        if is_traced((self, y, hyper)) and not jax.enable_x64.value:
            raise ValueError("Tracing `condition` needs float64: enter jax.enable_x64() outermost.")
        with jax.enable_x64():
            y = None if y is None else checked_outputs(y, self.transform, runs.y.shape)
            layers, runs = reconditioned(self.layers, runs, y, hyper, self.transform)
            if not is_traced(layers):
                layers, runs = jax.device_get((layers, runs))
        info = Info({key: value for key, value in self.info.items() if key != "scores"})
        return dataclasses.replace(self, layers=layers, runs=runs, info=info)

    def leave_one_out(self) -> Prediction:
        """The prediction of each training run from the others, with known noise in its error.

        Its mean has the shape of `emu.y`. Left out with each run are its near copies, a baseline's
        run at the same parameters, and on a grid the runs on its level. The basis is not refitted.
        """
        runs = self.training_runs
        weights = leave_one_out(self.layers, runs, self.theta)
        prediction = prediction_from_weights(self, weights, runs.noise)
        return dataclasses.replace(prediction, names=self.output_names)

    def mapped(self, linear: Callable[[Any], Any]) -> "Emulator":
        """The emulator of `linear(output)`, or under a log transform of `exp(linear(ln output))`.

        `linear` is a linear map of arrays (..., *shape). It is applied to the basis here, once,
        so the result costs no more than any emulator of its size. It keeps no training outputs.
        """

        def apply(rows: Any) -> Any:
            result = linear(rows.reshape(len(rows), *self.shape))
            return namespace(result).asarray(result)

        layers, shapes = zip(*(layer.mapped(apply) for layer in self.layers), strict=True)
        empty = None
        if self.empty is not None:  # whatever draws on an empty output is empty too
            marks = np.random.default_rng(0).uniform(1, 2, (1, len(self.empty))) * self.empty
            empty = apply(marks).ravel() != 0
        unlabelled: dict[str, Any] = {"coordinate": None, "output_names": None, "runs": None}
        return dataclasses.replace(self, layers=layers, shape=shapes[0], empty=empty, **unlabelled)

    def at(self, x: ArrayLike) -> "Emulator":
        """The emulator on other points of the coordinate that was given to `fit` as `x`.

        It interpolates the basis with cubic splines, once, and adds their error to the error bars.
        The last axis of the output takes the shape of `x`. The points must lie within the range of
        `emu.x`. They may be traced, and the result is then differentiable in them.
        """
        if self.x is None:
            raise ValueError("This emulator has no coordinate to interpolate in. Give `fit` an x.")
        x = as_floats(x, "x")
        flat = (-1, len(self.x))
        known = np.ones(self.shape, bool) if self.empty is None else ~np.asarray(self.empty)
        known = known.reshape(flat)
        interpolation = Interpolation(self.x, known, x)
        shape = (*self.shape[:-1], *x.shape)

        def interpolated(rows: Any) -> Any:
            return interpolation(rows.reshape(len(rows), *flat)).reshape(len(rows), *shape)

        moved = dataclasses.replace(self, empty=None).mapped(interpolated)
        # The weights have unit variance, so the mean and the vectors are the typical curves.
        curves = np.vstack([self.basis.mean, self.basis.vectors]).reshape(-1, *known.shape)
        first, *others = moved.layers
        error = interpolation.error(curves).ravel()
        first = dataclasses.replace(first, rest=namespace(error).hypot(first.rest, error))
        reached = interpolation.reached.ravel()
        is_axis = not is_traced(x) and x.ndim == 1 and len(np.unique(x)) == len(x)
        return dataclasses.replace(
            moved,
            layers=(first, *others),
            coordinate=tuple(x.tolist()) if is_axis else None,
            empty=None if self.empty is None or (not is_traced(x) and reached.all()) else ~reached,
        )

    def without_runs(self) -> "Emulator":
        """The same predictions from a smaller file, which cannot be validated or conditioned."""
        return dataclasses.replace(self, runs=None)

    def __repr__(self) -> str:
        return (
            f"Emulator({', '.join(self.space.names)} -> shape {self.shape}, "
            f"{len(self.theta)} runs, transform={self.transform!r})"
        )

    @property
    def training_runs(self) -> Runs:
        """`runs`, or a ValueError if they were dropped."""
        if self.runs is None:
            raise ValueError("This emulator does not keep its training outputs.")
        return self.runs


def prediction_from_weights(
    emulator: Emulator, weights: list[np.ndarray], noise: np.ndarray | None = None
) -> Prediction:
    """The prediction from each layer's weights and their standard deviations, (2, rows, q).

    `noise` is a standard deviation of the transformed outputs, to add to the error.
    """
    return call(_from_weights, emulator, weights, 0.0 if noise is None else noise)


# `call` compiles each function once, so those that it takes must be defined at module level.


def _weights(emulator: Emulator, theta: Any) -> Array:
    layers = emulator.layers
    return over_rows(lambda row: jnp.concatenate([layer.weights(row) for layer in layers]), theta)


def _predict(emulator: Emulator, theta: Any) -> Prediction:
    mean = over_rows(emulator.value, theta)
    amplitudes = over_rows(lambda row: [layer.amplitudes(row) for layer in emulator.layers], theta)
    return _with_error(emulator, mean, amplitudes, 0.0)


def _from_weights(emulator: Emulator, weights: list[Array], noise: Any) -> Prediction:
    amplitudes = [
        jnp.pad(std, ((0, 0), (0, len(layer.tail))), constant_values=1)
        for (_, std), layer in zip(weights, emulator.layers, strict=True)
    ]
    mean = _output(emulator, [values for values, _ in weights])
    return _with_error(emulator, mean, amplitudes, noise)


def _output(emulator: Emulator, weights: list[Array]) -> Array:
    """The output that each layer's weights describe, in its own shape and units."""
    flat = expand(emulator.basis, joined(weights))
    flat = jnp.exp(flat) if emulator.is_logarithmic else flat
    if emulator.empty is not None:  # last of all, so that the others' gradients stay finite
        flat = jnp.where(emulator.empty, jnp.nan, flat)
    return flat.reshape(*flat.shape[:-1], *emulator.shape)


def _with_error(emulator: Emulator, mean: Array, amplitudes: list[Array], noise: Any) -> Prediction:
    """`mean` with its error, given each layer's `Layer.amplitudes`."""
    layers = emulator.layers
    vectors = jnp.vstack([rows for layer in layers for rows in (layer.basis.vectors, layer.tail)])
    vectors = vectors.reshape(len(vectors), *emulator.shape)
    independent = in_quadrature([noise, *(layer.rest.reshape(emulator.shape) for layer in layers)])
    sources = tuple(source for layer in layers for source in layer.sources)
    error = Prediction.of_error(jnp.concatenate(amplitudes, axis=-1), vectors, independent, sources)
    return error.about(mean, relative=emulator.is_logarithmic)
