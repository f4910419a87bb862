"""Baselines: what is already known of the outputs, so that the runs need teach only the rest.

A baseline ends up as further layers of the emulator. An emulator brings its own layers. A function
is itself emulated, from as many evaluations as that needs.

Of several baselines, each output takes the average that its runs favour. So a large box and a
small one can each serve the scales that it gets right.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemu.basis import expand
from jaxemu.core.checks import ROUNDING, within
from jaxemu.core.function import as_model, own_parameters
from jaxemu.core.model import Model
from jaxemu.core.space import Space
from jaxemu.emulator.emulator import Emulator
from jaxemu.emulator.layer import Layer
from jaxemu.emulator.runs import checked_outputs, flat_transformed
from jaxemu.fitting import gaps, pilot
from jaxemu.fitting.default import SMOOTH
from jaxemu.fitting.estimate import TINY, FitOptions
from jaxemu.fitting.suite import Suite
from jaxemu.fitting.training import TAIL_MODES, LayerFit, fit_layer, probes_of, rms
from jaxemu.gp.hold_outs import farthest_points
from jaxemu.gp.uncertainty import ANCHORS, chosen_runs

Baseline = Model | Callable[[Float[np.ndarray, "n d"]], Any]

EVALUATIONS = (128, 192, 256, 384, 512, 768, 1024)  # the sizes of design on which to try a function
ERROR_SHARE = 0.3  # its emulator may have this much of the difference's error, which adds 4% to it
# If the error is r times too large, the next design is at least r^GROWTH_EXPONENT times larger.
# That is enough if the error falls as runs^-1.4. The value is a setting, with no derivation.
GROWTH_EXPONENT = 0.7
ONE_KERNEL_RUNS = 384  # up to this size a function gets one kernel, to predict fast, and then three
ERROR_PROBES = 16  # the points over which the error of a Model is averaged


class Known(NamedTuple):
    """One baseline as layers, which are zero in the outputs that it does not reach."""

    layers: tuple[Layer, ...]
    reached: Bool[np.ndarray, " m"]
    record: dict[str, Any]  # for `info["baseline"]`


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
        modes, independent = map(np.nan_to_num, (modes, independent))  # of empty outputs
        rows = np.r_[layer.tail, modes.reshape(-1, outputs) / ERROR_PROBES**0.5]
        # The covariance is rows^T rows. A rotation keeps that, and puts the largest modes first.
        scaled = rows / layer.basis.scale
        rows = np.linalg.eigh(scaled @ scaled.T)[1][:, ::-1].T @ rows
        variance = layer.rest**2 + (independent**2).mean(0) + (rows[TAIL_MODES:] ** 2).sum(0)
        return dataclasses.replace(layer, tail=rows[:TAIL_MODES], rest=np.sqrt(variance))


def checked(
    given: Baseline | Sequence[Baseline] | None, space: Space, suite: Suite, transform: str | None
) -> list[Known | Callable[[np.ndarray], Any]]:
    """For each baseline its own layers if the fit can use them, and else a function to emulate."""
    if not isinstance(given, list | tuple):
        return [] if given is None else [_checked(given, "The baseline", space, suite, transform)]
    return [_checked(own, f"Baseline {i}", space, suite, transform) for i, own in enumerate(given)]


def _checked(
    baseline: Any, name: str, space: Space, suite: Suite, transform: str | None
) -> Known | Callable[[np.ndarray], Any]:
    if not callable(baseline):
        raise ValueError(f"{name} must be a function of the parameters, or a Model.")
    model = as_model(baseline)
    if model.shape is None:
        return baseline
    shape = suite.y.shape[1:]
    if suite.x and model.engine and model.x is not None and model.shape[:-1] == shape[:-1]:
        model = _on_points(model.engine, np.array(suite.x), name)
    if model.shape != shape:
        raise ValueError(
            f"{name} has the output shape {model.shape}, but y has {shape}. If they differ only in "
            "the points of the last axis, give both fits their `x`."
        )
    function = ModelAsFunction(model, space)
    try:
        model.inputs(function.named(space.corners()))
    except ValueError as error:
        raise ValueError(f"{name} does not cover the domain: {error}") from None
    engine = model.engine
    if engine is None or (engine.space.names, engine.transform) != (space.names, transform):
        return function
    reached = np.ones(suite.y[0].size, bool) if engine.empty is None else ~np.asarray(engine.empty)
    return Known(engine.layers, reached, {"kind": "emulator"})


def _on_points(emulator: Emulator, x: np.ndarray, name: str) -> Emulator:
    """The emulator on the runs' coordinate. Its outputs are empty beyond its own range."""
    own = np.array(emulator.coordinate)
    if own.shape == x.shape and np.allclose(own, x, rtol=ROUNDING, atol=0):
        return emulator
    inside = within(x, (own.min(), own.max()))
    if not inside.any():
        raise ValueError(
            f"{name} has x from {own.min():g} to {own.max():g}, but the runs have it from "
            f"{x.min():g} to {x.max():g}."
        )
    moved = emulator.at(x.clip(own.min(), own.max()))
    empty = np.broadcast_to(~inside, moved.shape).ravel()
    return dataclasses.replace(moved, empty=empty if moved.empty is None else empty | moved.empty)


def as_layers(
    given: Sequence[Known | Callable[..., Any]],
    space: Space,
    suite: Suite,
    options: FitOptions,
    show: bool,
) -> tuple[tuple[Layer, ...], dict[str, Any] | None]:
    """The `checked` baselines as one sum of layers, and `info["baseline"]`."""
    each = [
        own if isinstance(own, Known) else _emulated(own, space, suite, options, show)
        for own in given
    ]
    if not each:
        return (), None
    if len(each) == 1 and each[0].reached.all():
        return each[0].layers, each[0].record
    shares = _shares(each, space, suite, options.transform)
    layers = tuple(
        layer.mapped(partial(np.multiply, share))[0]
        for own, share in zip(each, shares, strict=True)
        for layer in own.layers
    )
    parts = [own.record | {"share": share.mean()} for own, share in zip(each, shares, strict=True)]
    return layers, parts[0] if len(parts) == 1 else {"kind": "several", "parts": parts}


def _shares(
    each: Sequence[Known], space: Space, suite: Suite, transform: str | None
) -> Float[np.ndarray, "baselines m"]:
    """Each baseline's weight in each output, which falls with the error that it leaves.

    That is the held-out error of a regression of the difference, plus the baseline's own error.
    Having no baseline competes too.
    """
    suite = suite.rows(chosen_runs(len(suite.y), pilot.MOST_RUNS))
    y = flat_transformed(suite.y, transform)
    telling = (~np.isnan(y)).sum(0) >= 3
    unit = space.to_unit(suite.theta)

    def squared_error(layers: Sequence[Layer]) -> np.ndarray:
        error = np.ones(len(telling))
        error[telling] = pilot.regress(unit, (y - outputs(layers, suite.theta))[:, telling]).error
        return error**2 + mean_error(layers, probes_of(space)) ** 2 + TINY

    errors = np.array([np.where(own.reached, squared_error(own.layers), np.inf) for own in each])
    errors = np.vstack([errors, squared_error(())])
    # The errors have much in common, so a worse choice helps less than its precision would say.
    weights = (errors.min(0) / errors) ** 2
    return (weights / weights.sum(0))[:-1]


def _emulated(
    function: Callable[..., Any], space: Space, suite: Suite, options: FitOptions, show: bool
) -> Known:
    """A layer that emulates `function`.

    The design grows until the layer's error is small beside that of the difference from the runs,
    and beside a Model's own. It starts with the real runs, so the difference holds little of this
    layer's error.
    """
    theta = suite.theta
    evaluate = partial(_evaluate, function, shape=suite.y.shape[1:], transform=options.transform)
    options = options.for_trials
    at_runs = evaluate(theta)
    reached = ~np.isnan(at_runs).all(0)

    def known_values(values: np.ndarray) -> np.ndarray:
        if not reached.any() or np.isnan(values[:, reached]).any():
            raise ValueError(
                "The baseline gives NaN at some parameters. It may be NaN only in some of the "
                "outputs, and then throughout the domain."
            )
        return np.where(reached, values, 0.0)

    # The fullest outputs set the budget of error.
    target = flat_transformed(suite.y, options.transform) - known_values(at_runs)
    wanted = gaps.by_fullness(~np.isnan(target) & reached)[0]
    noise = None if suite.noise is None else suite.noise.reshape(target.shape)[:, wanted]
    filled = gaps.filled(space.to_unit(theta), target[:, wanted], noise, target[:, :0])
    difference = fit_layer(space, theta, filled.values, filled.noise, options, show)
    allowed = difference.rms_error() ** 2

    def with_own_error(layer: Layer) -> Layer:
        if isinstance(function, ModelAsFunction):
            return function.with_its_error(layer, options.transform)
        return layer

    def standardised(squares: np.ndarray) -> float:
        return np.mean(squares * difference.layer.basis.scale**-2.0)

    def excess_of(fitted: LayerFit) -> float:
        """How many times too large the layer's error is."""
        own = with_own_error(fitted.layer).truncation ** 2 - fitted.layer.truncation**2
        budget = ERROR_SHARE**2 * standardised(allowed + own[wanted])
        return np.sqrt(standardised(fitted.rms_error()[wanted] ** 2) / (budget + TINY))

    options = options._replace(preset=None, components=None, kernel=SMOOTH)
    # A larger design is worth trying only if it adds 64 points or more.
    sizes = [size for size in EVALUATIONS if size >= len(theta) + 64] or [len(theta)]
    points = _extended_design(space, theta, sizes[-1], options.seed)
    size = sizes[0]
    values = known_values(evaluate(points[:size]))
    while True:
        options = options._replace(kernels=1 if size <= ONE_KERNEL_RUNS else 3)
        # Its variance is a small part of the whole, and need not be exact.
        fitted = fit_layer(space, points[:size], values, None, options, show, exact_runs=ANCHORS)
        excess = excess_of(fitted)
        if excess <= 1 or size == sizes[-1]:
            break
        size = next((s for s in sizes if s >= size * excess**GROWTH_EXPONENT), sizes[-1])
        values = np.r_[values, known_values(evaluate(points[len(values) : size]))]
    record = {"kind": "function", "runs": size, "error_share": excess * ERROR_SHARE}
    return Known((with_own_error(fitted.layer),), reached, record)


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
        values = checked_outputs(values, transform, (len(theta), *shape), missing=True)
        return flat_transformed(values, transform)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"The baseline must map an array of parameters (..., {theta.shape[1]}) to outputs of "
            f"shape (..., *{shape}) throughout the domain. {error}"
        ) from error


def _extended_design(space: Space, theta: np.ndarray, total: int, seed: int) -> np.ndarray:
    """`theta`, and then one point after another in the largest gap, up to `total` points."""
    if total <= len(theta):
        return theta
    # Beta(0.8, 0.8) puts a few more candidates near the faces, where interpolation is weakest.
    candidates = np.random.default_rng(seed).beta(0.8, 0.8, (4 * total, len(space.names)))
    points = np.r_[space.to_unit(theta), space.spread(candidates)]
    added = farthest_points(points, len(theta), total)[len(theta) :]
    return np.r_[theta, space.from_unit(points[added])]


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


def mean_error(layers: Sequence[Layer], theta: np.ndarray) -> Float[np.ndarray, " m"]:
    """The error bar that the layers' processes give each output, as an rms over these points."""
    total = np.zeros(1)
    for layer in layers:
        std = rms(layer.on_host(Layer.amplitudes, theta))[: len(layer.basis.vectors)]
        total = np.hypot(total, np.hypot.reduce(std[:, None] * layer.basis.vectors))
    return total
